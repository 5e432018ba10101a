"""The arithmetic and the memory traffic of one call of a kernel, for the profiler."""

from collections.abc import Sequence

import numpy as np

from asyncgrad.ir import views
from asyncgrad.ir.dtypes import I32, Array
from asyncgrad.ir.kernel import Kernel, written
from asyncgrad.ir.node import Node, Op, live, toposort
from asyncgrad.runtime.profile import Estimates, Watched


def watched_ranges(kernel: Kernel) -> Watched:
    """Where a call of attention says which keys each query sees."""
    if kernel.anchor.op is not Op.ATTENTION:
        return Watched()
    base = views.layout(kernel.anchor.srcs[3])[0]
    return Watched(len(kernel.results) + base.arg, base.nbytes) if base.op is Op.PARAM else Watched()


def estimate(kernel: Kernel, values: Sequence[int], ranges: Array) -> Estimates:
    """`ranges` holds the bytes that `watched_ranges` names."""
    tables = {views.layout(node.srcs[0])[0]: node for node in kernel.find(Op.GATHER)}  # Read only in part.
    stored = [*kernel.find(Op.PARAM), *map(written, kernel.outputs)]
    flops, nbytes = sum(live(_flops(node), node.rows, values) for node in kernel.nodes), 0
    if kernel.anchor.op is Op.ATTENTION:
        q, k, v = kernel.anchor.srcs[:3]
        starts, ends = _key_ranges(kernel.anchor, values, ranges)
        flops += 2 * int((ends - starts).sum()) * q.shape[1] * (q.shape[2] + v.shape[2])
        # Of keys and values, only the rows in some range are read. Sorted apart, ranges cover the same rows.
        starts, ends = np.sort(starts), np.sort(ends)
        seen = int((np.minimum(ends, [*starts[1:], ends[-1]]) - starts).sum())
        nbytes = seen * (k.nbytes + v.nbytes) // k.shape[0]
        counted = set(toposort([k, v])) - set(toposort([q]))
        stored = [node for node in stored if node not in counted]
    touched = [tables.get(node, node) for node in stored]
    return Estimates(flops, nbytes + sum(live(node.nbytes, node.rows, values) for node in touched))


def _flops(node: Node) -> int:
    if node.op is Op.MATMUL:
        return 2 * node.size * node.srcs[0].shape[-1]
    if node.op in (Op.REDUCE, Op.SEGMENT, Op.SAMPLE):
        return node.srcs[0].size
    return node.size if node.op is Op.MAP else 0


def _key_ranges(attention: Node, values: Sequence[int], ranges: Array) -> tuple[Array, Array]:
    """Where each live query's keys start and end. Ranges that lie in no one buffer count as every key."""
    queries, keys = live(attention.shape[0], attention.rows, values), attention.srcs[1].shape[0]
    if not ranges.size:
        return np.zeros(queries, int), np.full(queries, keys)
    _, (down, across), offset = views.layout(attention.srcs[3])
    places, words = offset + np.arange(queries) * down, ranges.view(I32)
    ends = words[places + across].clip(0, keys)
    return words[places].clip(0, ends), ends
