"""NumPy uses one core for all but matrix products, so threads share a large kernel by blocks of rows."""

import os
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import ExitStack
from functools import cache
from itertools import pairwise
from threading import Lock

import numpy as np
from threadpoolctl import ThreadpoolController

from asyncgrad.ir.dtypes import Array
from asyncgrad.ir.kernel import Kernel
from asyncgrad.ir.node import Node, Op
from asyncgrad.runtime.executor import Executor

# BLAS's own threads spin after a small kernel, and with more of ours the app's loop gets no core.
MOST_THREADS = 8
# Threads pass the GIL on at each NumPy call, so a kernel of cheap calls can use fewer of them.
HEAVY_OPS, LIGHT_THREADS = (Op.MATMUL, Op.ATTENTION), 4
FEWEST_ROWS, ROWS_EACH = 768, 192  # Each thread reads all the weights.
FEWEST_ELEMENTS = 1 << 18


def rowwise_tail(kernel: Kernel) -> set[int]:
    """The last steps of a kernel, if each of their rows needs only that row of the steps before.

    With none, the kernel must run whole.
    """
    tail, needed_whole, first = set(), set[int](), kernel.outputs[0]
    for place, node in reversed(list(enumerate(kernel.nodes))):
        srcs, whole = kernel.steps[place].srcs, whole_sources(node)
        cut = [node, *[src for number, src in enumerate(node.srcs) if number not in whole]]
        as_long = all(each.shape[:1] == first.shape[:1] for each in cut)
        if as_long and place not in needed_whole and _is_rowwise(node):
            tail.add(place)
            needed_whole.update([srcs[number] for number in whole])
        else:
            needed_whole.update(srcs)
    alike = all(node.rows == first.rows for node in kernel.outputs)
    return tail if alike and tail.issuperset([*kernel.results, kernel.nodes.index(kernel.anchor)]) else set()


def whole_sources(node: Node) -> tuple[int, ...]:
    """The places of the sources that every row needs all of."""
    if node.op is Op.MATMUL and len(node.shape) == 2:
        return (1,)
    return (1, 2) if node.op is Op.ATTENTION else ()


def _is_rowwise(node: Node) -> bool:
    if len(node.shape) < 2:
        return False
    if node.op is Op.VIEW:
        (stride, *strides), offset = node.arg
        last = offset + sum(step * (size - 1) for step, size in zip(strides, node.shape[1:], strict=True))
        return bool(min(strides) >= 0 and last < stride == node.srcs[0].size // node.shape[0])
    return node.op in (Op.MAP, Op.REDUCE, Op.SWAP, Op.MATMUL, Op.ATTENTION)


class Team:
    """No more threads than BLAS may use, so that a limit such as OMP_NUM_THREADS holds for these too."""

    def __init__(self) -> None:
        self._blas = ThreadpoolController().select(user_api="blas")
        allowed = min([library["num_threads"] for library in self._blas.info()], default=1)
        self.size: int = min(allowed, MOST_THREADS)
        self._threads = Executor(self.size, "asyncgrad numpy")
        self._turn = Lock()  # BLAS may have one setting for the whole process.
        self._held = ExitStack()

    def blocks(self, kernel: Kernel, output: Array) -> list[slice]:
        """The rows for each thread, or none if the kernel is better run whole."""
        count = self.size if kernel.anchor.op in HEAVY_OPS else min(self.size, LIGHT_THREADS)
        if count == 1 or output.size < FEWEST_ELEMENTS or len(output) < max(FEWEST_ROWS, ROWS_EACH * count):
            return []
        return [slice(*ends) for ends in pairwise(len(output) * part // count for part in range(count + 1))]

    def share(self, work: Callable[[slice], None], blocks: list[slice]) -> None:
        """BLAS is kept to one thread meanwhile, or its threads and ours would fight over the cores."""

        def run(rows: slice) -> None:
            with np.errstate(all="ignore"):
                self._blas.limit(limits=1)  # Some builds have a setting for each thread.
                work(rows)

        with self._turn, self._held:
            self._held.enter_context(self._blas.limit(limits=1))
            wait(running := [self._threads.submit(run, rows) for rows in blocks])
        for block in running:
            block.result()

    def release_blas(self) -> None:
        self._held.close()


team = cache(Team)


def _disband_in_child() -> None:
    """A child has none of its parent's threads, so a kernel that they were sharing never ends there."""
    if team.cache_info().currsize:
        team().release_blas()
    team.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disband_in_child)
