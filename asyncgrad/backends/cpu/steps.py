"""The NumPy function for a node. Choosing it costs more than a small step does, so it is done once."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from asyncgrad.backends.cpu import routines
from asyncgrad.backends.cpu.blocks import whole_sources
from asyncgrad.ir import ops, views
from asyncgrad.ir.dtypes import F32, FLOATS, I32, Array, DType
from asyncgrad.ir.node import Node, Op, Shape

type Evaluator = Callable[[Shape, Sequence[Array]], Any]  # From a node's live shape and its sources' values.

ROW_FOR_ROW = (Op.MAP, Op.CONCAT, Op.MATMUL, Op.ATTENTION)
ROUNDED = (Op.MAP, Op.REDUCE, Op.MATMUL, Op.ATTENTION)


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


def evaluator(node: Node) -> Evaluator:
    compute, stored = _computation(node), stored_dtype(node.dtype)
    precision = node.dtype if node.op in ROUNDED else stored  # A 16-bit result is rounded, then widened.
    # A broadcast operand has every possible row.
    fixed = [place for place, src in enumerate(node.srcs) if node.rows and not src.rows]
    too_long = [place for place in fixed if node.op in ROW_FOR_ROW and place not in whole_sources(node)]

    def evaluate(shape: Shape, srcs: Sequence[Array]) -> Array:
        if too_long:
            srcs = [src[: shape[0]] if place in too_long else src for place, src in enumerate(srcs)]
        return np.asarray(np.asarray(compute(shape, srcs), precision), stored)

    return evaluate


def _computation(node: Node) -> Evaluator:
    match node.op:
        case Op.VIEW if views.is_reshape(node):
            return lambda shape, srcs: srcs[0].reshape(shape)
        case Op.VIEW:
            size, (strides, offset) = stored_dtype(node.dtype).itemsize, node.arg
            return partial(_view, [stride * size for stride in strides], offset * size)
        case Op.CONST:
            value = np.asarray(ops.const_value(node), stored_dtype(node.dtype))
            strides = (0,) * len(node.shape)
            return lambda shape, _: np.ndarray(shape, value.dtype, value, 0, strides)
        case Op.ARANGE:
            return lambda shape, _: np.arange(np.prod(shape), dtype=node.dtype).reshape(shape)
        case Op.PAD:
            return partial(_pad, node.arg)
        case Op.CONCAT:
            return lambda _, srcs: np.concatenate(srcs, node.arg)
    function = _function(node)
    return lambda _, srcs: function(*srcs)


def _function(node: Node) -> Callable[..., Any]:
    """For the nodes that need only their sources."""
    match node.op:
        case Op.MAP if node.arg == "cast":
            return partial(routines.cast, dtype=stored_dtype(node.dtype))
        case Op.MAP:
            return FUNCTIONS.get(node.arg) or getattr(np, node.arg)
        case Op.REDUCE:
            dtype = stored_dtype(node.srcs[0].dtype)
            return partial(getattr(np, node.arg).reduce, axis=-1, dtype=dtype, keepdims=True)
    others: dict[Op, Callable[..., Array]] = {
        Op.MATMUL: routines.matmul,
        Op.SWAP: lambda x: np.concatenate([x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]], -1),
        Op.GATHER: lambda x, indices: x[indices.clip(-len(x), len(x) - 1)],
        Op.DEQUANTIZE: partial(routines.dequantize, node.arg),
        Op.SEGMENT: partial(routines.segment_reduce, node.arg),
        Op.ATTENTION: partial(routines.attention, node.arg),
        Op.SAMPLE: routines.sample,
    }
    return others[node.op]


def _view(strides: list[int], offset: int, shape: Shape, srcs: Sequence[Array]) -> Array:
    base = np.ascontiguousarray(srcs[0])
    return np.ndarray(shape, base.dtype, base, offset, strides)


def _pad(before: Shape, shape: Shape, srcs: Sequence[Array]) -> Array:
    padded = np.full(shape, srcs[1])
    padded[tuple(map(slice, before, np.add(before, srcs[0].shape)))] = srcs[0]
    return padded
