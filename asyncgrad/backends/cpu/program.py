"""Run a kernel's steps with NumPy. Every float is held as an f32, in memory too."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from asyncgrad.backends.cpu import routines
from asyncgrad.backends.cpu.blocks import rowwise_tail, team, whole_sources
from asyncgrad.ir import ops, views
from asyncgrad.ir.dtypes import F32, FLOATS, I32, Array, DType
from asyncgrad.ir.kernel import Kernel
from asyncgrad.ir.node import Node, Op, Shape, live
from asyncgrad.runtime.compiler import Program


def sort_key(x: Array) -> Array:
    size = np.abs(x).view(I32)
    return np.where(np.isnan(x), np.iinfo(I32).max, np.where(x < 0, -size, size))


FUNCTIONS: dict[str, Callable[..., Array]] = {
    "where": np.where,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "gelu": routines.gelu,
    "power": routines.power,
    "sort_key": sort_key,
}


def stored_dtype(dtype: DType) -> DType:
    return F32 if dtype in FLOATS else dtype


class CPUProgram(Program):
    """A head of steps that run whole, then a tail of steps that can run a block of rows at a time."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self._tail = kernel, dict.fromkeys(sorted(rowwise_tail(kernel)))
        self._head = [at for at in range(len(kernel.steps)) if at not in self._tail]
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
        results[at] = srcs if node.op is Op.SCATTER else evaluate(node, shape, srcs)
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
                inside = indices.clip(-len(output), len(output) - 1)
                if self.kernel.steps[at].rows and not (kept := inside == indices).all():
                    inside, new = inside[kept], new[kept]
                output[inside] = new
            else:
                output[rows or ...] = results[at]


def live_shape(node: Node, values: Sequence[int]) -> Shape:
    return (live(node.shape[0], node.rows, values), *node.shape[1:]) if node.rows else node.shape


def _typed(memory: Array, node: Node, shape: Shape) -> Array:
    return np.ndarray(shape, stored_dtype(node.dtype), memory)


def evaluate(node: Node, shape: Shape, srcs: Sequence[Array]) -> Array:
    """The value of a node that computes, given those of its sources."""
    if node.rows and node.op in ROW_FOR_ROW:  # A broadcast operand has every possible row.
        whole = whole_sources(node)
        srcs = [src if number in whole else src[: shape[0]] for number, src in enumerate(srcs)]
    result = np.asarray(_compute(node, shape, srcs))
    if node.dtype in FLOATS and node.dtype != F32 and node.op in ROUNDED:
        result = result.astype(node.dtype)
    return result.astype(stored_dtype(node.dtype), copy=False)


ROW_FOR_ROW = (Op.MAP, Op.CONCAT, Op.MATMUL, Op.ATTENTION)
ROUNDED = (Op.MAP, Op.REDUCE, Op.MATMUL, Op.ATTENTION)


def _compute(node: Node, shape: Shape, srcs: Sequence[Array]) -> Any:
    match node.op:
        case Op.MAP if node.arg == "cast":
            return routines.cast(srcs[0], stored_dtype(node.dtype))
        case Op.MAP:
            return (FUNCTIONS.get(node.arg) or getattr(np, node.arg))(*srcs)
        case Op.VIEW if views.is_reshape(node):
            return srcs[0].reshape(shape)
        case Op.VIEW:
            base, (strides, offset) = np.ascontiguousarray(srcs[0]), node.arg
            steps = [stride * base.itemsize for stride in strides]
            return np.ndarray(shape, base.dtype, base, offset * base.itemsize, steps)
        case Op.CONST:
            value = np.asarray(ops.const_value(node), stored_dtype(node.dtype))
            return np.ndarray(shape, value.dtype, value, 0, (0,) * len(shape))
        case Op.ARANGE:
            return np.arange(np.prod(shape), dtype=node.dtype).reshape(shape)
        case Op.MATMUL:
            return routines.matmul(*srcs)
        case Op.REDUCE:
            return getattr(np, node.arg).reduce(srcs[0], -1, srcs[0].dtype, keepdims=True)
        case Op.PAD:
            padded = np.full(shape, srcs[1])
            padded[tuple(map(slice, node.arg, np.add(node.arg, srcs[0].shape)))] = srcs[0]
            return padded
        case Op.CONCAT:
            return np.concatenate(srcs, node.arg)
        case Op.SWAP:
            return np.concatenate([srcs[0][..., shape[-1] // 2 :], srcs[0][..., : shape[-1] // 2]], -1)
        case Op.GATHER:
            return srcs[0][srcs[1].clip(-len(srcs[0]), len(srcs[0]) - 1)]
    others: dict[Op, Callable[..., Array]] = {
        Op.DEQUANTIZE: partial(routines.dequantize, node.arg),
        Op.SEGMENT: partial(routines.segment_reduce, node.arg),
        Op.ATTENTION: partial(routines.attention, node.arg),
        Op.SAMPLE: routines.sample,
    }
    return others[node.op](*srcs)
