"""The arithmetic and the memory traffic of one call of a kernel, for the profiler."""

from collections.abc import Sequence

import numpy as np

from asyncgrad.ir import views
from asyncgrad.ir.dtypes import I32, Array
from asyncgrad.ir.kernel import Kernel, written
from asyncgrad.ir.node import Node, Op, live
from asyncgrad.runtime.profile import Estimates, Watched


def watched_ranges(kernel: Kernel) -> Watched:
    """Where a call of attention says which keys each query sees."""
    if kernel.anchor.op is not Op.ATTENTION:
        return Watched()
    base = views.layout(kernel.anchor.srcs[3])[0]
    return Watched(len(kernel.results) + base.arg, base.nbytes) if base.op is Op.PARAM else Watched()


def estimate(kernel: Kernel, values: Sequence[int], ranges: Array) -> Estimates:
    """`ranges` holds the bytes that `watched_ranges` names."""
    tables = {node.srcs[0]: node for node in kernel.find(Op.GATHER)}  # Only the rows picked are read.
    touched = [tables.get(node, node) for node in (*kernel.find(Op.PARAM), *map(written, kernel.outputs))]
    flops = sum(live(_flops(node), node.rows, values) for node in kernel.nodes)
    for node in kernel.find(Op.ATTENTION):
        (_, heads, size), value_size = node.srcs[0].shape, node.shape[2]
        flops += 2 * _pairs(node, values, ranges) * heads * (size + value_size)
    return Estimates(flops, sum(live(node.nbytes, node.rows, values) for node in touched))


def _flops(node: Node) -> int:
    if node.op is Op.MATMUL:
        return 2 * node.size * node.srcs[0].shape[-1]
    if node.op in (Op.REDUCE, Op.SEGMENT, Op.SAMPLE):
        return node.srcs[0].size
    return node.size if node.op is Op.MAP else 0


def _pairs(attention: Node, values: Sequence[int], ranges: Array) -> int:
    """How many scores each head computes. Ranges that lie in no one buffer count as every key."""
    queries, keys = live(attention.shape[0], attention.rows, values), attention.srcs[1].shape[0]
    if not ranges.size:
        return queries * keys
    _, (down, across), offset = views.layout(attention.srcs[3])
    starts, words = offset + np.arange(queries) * down, ranges.view(I32)
    return int((words[starts + across].clip(0, keys) - words[starts].clip(0, keys)).clip(0).sum())
