"""NumPy uses one core for all but matrix products, so threads share the other steps by blocks of rows."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import numpy as np

from asyncgrad.ir.kernel import Kernel
from asyncgrad.ir.node import Node, Op

BLOCK = 1 << 16  # Elements: enough to outweigh taking the GIL, while the temporaries fit in a core's cache.
THREADS = min(os.cpu_count() or 1, 8)  # More only queue for the GIL.


def rowwise_tail(kernel: Kernel) -> set[int]:
    """The last steps of a kernel, if each of their rows needs only that row of their sources."""
    tail, needed_whole, first = set(), set[int](), kernel.outputs[0]
    for place, node in reversed(list(enumerate(kernel.nodes))):
        as_long = all(each.shape[:1] == first.shape[:1] for each in (node, *node.srcs))
        if as_long and place not in needed_whole and _is_rowwise(node):
            tail.add(place)
        else:
            needed_whole.update(kernel.steps[place].srcs)
    alike = all(node.rows == first.rows for node in kernel.outputs)
    return tail if alike and tail.issuperset(kernel.results) else set()


def _is_rowwise(node: Node) -> bool:
    if len(node.shape) < 2:
        return False
    if node.op is Op.VIEW:
        (stride, *strides), offset = node.arg
        last = offset + sum(step * (size - 1) for step, size in zip(strides, node.shape[1:], strict=True))
        return bool(min(strides) >= 0 and last < stride == node.srcs[0].size // node.shape[0])
    return node.op in (Op.MAP, Op.REDUCE)


def in_blocks(work: Callable[[slice], None], rows: int, blocks: int) -> None:
    height = -(-rows // blocks)
    list(
        _pool(os.getpid()).map(work, [slice(top, min(top + height, rows)) for top in range(0, rows, height)])
    )


@cache
def _pool(pid: int) -> ThreadPoolExecutor:
    """One for each process, since a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(THREADS, "asyncgrad numpy", partial(np.seterr, all="ignore"))
