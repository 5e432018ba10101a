"""Run a kernel's steps with NumPy. Every float is held as an f32, in memory too."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from asyncgrad.backends.cpu.blocks import rowwise_tail, team, whole_sources
from asyncgrad.backends.cpu.steps import evaluator, stored_dtype
from asyncgrad.ir.dtypes import Array
from asyncgrad.ir.kernel import Kernel
from asyncgrad.ir.node import Node, Op, Shape, live
from asyncgrad.runtime.compiler import Program

MEMORY_OPS = (Op.PARAM, Op.SCATTER)  # These compute nothing.


class CPUProgram(Program):
    """A head of steps that run whole, then a tail of steps that can run a block of rows at a time."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self._tail = kernel, dict.fromkeys(sorted(rowwise_tail(kernel)))
        self._head = [at for at in range(len(kernel.steps)) if at not in self._tail]
        self._evaluators = [None if node.op in MEMORY_OPS else evaluator(node) for node in kernel.nodes]
        # A step's value is dropped after its last reader, which keeps the working set in the cache.
        last_reader = {src: at for at in (*self._head, *self._tail) for src in kernel.steps[at].srcs}
        self._finished = [
            [src for src in {*step.srcs} - {*kernel.results} if last_reader[src] == at]
            for at, step in enumerate(kernel.steps)
        ]

    def __call__(self, memories: Sequence[Array], values: Sequence[int]) -> None:
        nodes, count = self.kernel.nodes, len(self.kernel.results)
        shapes, results = [live_shape(node, values) for node in nodes], dict[int, Any]()
        outputs = [_typed(memories[n], nodes[at], shapes[at]) for n, at in enumerate(self.kernel.results)]
        for at in self._head:
            if (node := nodes[at]).op is Op.PARAM:
                results[at] = _typed(memories[count + node.arg], node, shapes[at])
            else:
                self._step(at, shapes[at], results)
        finish = partial(self._finish, shapes, results, outputs)
        if self._tail and (blocks := team().blocks(self.kernel, outputs[0])):
            team().share(finish, blocks)
        else:
            finish(None)

    def _step(self, at: int, shape: Shape, results: dict[int, Any], rows: slice | None = None) -> None:
        node, places = self.kernel.nodes[at], self.kernel.steps[at].srcs
        srcs = [results[src] for src in places]
        if rows:
            shape, whole = (rows.stop - rows.start, *shape[1:]), whole_sources(node)
            for number, src in enumerate(places):
                if src not in self._tail and number not in whole:
                    srcs[number] = srcs[number][rows]
        evaluate = self._evaluators[at]
        results[at] = evaluate(shape, srcs) if evaluate else srcs
        for src in self._finished[at]:
            del results[src]

    def _finish(
        self, shapes: list[Shape], head: dict[int, Any], outputs: list[Array], rows: slice | None
    ) -> None:
        """Run the tail and store the outputs, for some rows or for all."""
        results = head.copy() if rows else head
        for at in self._tail:
            self._step(at, shapes[at], results, rows)
        for output, at in zip(outputs, self.kernel.results, strict=True):
            if self.kernel.steps[at].op is Op.SCATTER:
                new, indices = results[at]
                clamped = indices.clip(-len(output), len(output) - 1)
                if self.kernel.steps[at].rows and not (kept := clamped == indices).all():
                    clamped, new = clamped[kept], new[kept]
                output[clamped] = new
            else:
                output[rows or ...] = results[at]


def live_shape(node: Node, values: Sequence[int]) -> Shape:
    return (live(node.shape[0], node.rows, values), *node.shape[1:]) if node.rows else node.shape


def _typed(memory: Array, node: Node, shape: Shape) -> Array:
    return np.ndarray(shape, stored_dtype(node.dtype), memory)
