"""Operations that compute, with their rules for shapes and dtypes."""

from collections.abc import Sequence
from functools import lru_cache
from functools import reduce as fold
from math import inf

import numpy as np
from numpy.typing import DTypeLike

from asyncgrad.errors import InputTypeError, ShapeError
from asyncgrad.ir import views
from asyncgrad.ir.dtypes import BOOL, F32, FLOATS, I32, U8, U32, DType, narrow, promote
from asyncgrad.ir.node import Node, Op, Shape, Variable

COMPARISONS = frozenset(("equal", "not_equal", "less", "less_equal", "isnan"))
FLOAT_ONLY = frozenset(("divide", "exp", "log", "sqrt", "rsqrt", "sin", "cos", "tanh", "gelu"))
BITWISE = frozenset(("bitwise_and", "bitwise_or", "bitwise_xor", "invert", "left_shift", "right_shift"))
ROUNDINGS = frozenset(("floor", "ceil", "trunc", "rint"))
ON_BOOLEANS = {
    "add": "bitwise_or",
    "maximum": "bitwise_or",
    "multiply": "bitwise_and",
    "minimum": "bitwise_and",
}

# Longer sums are done in two stages: one workgroup would be slow, and some drivers cut long loops short.
LONGEST_SUM = 32768
STAGE = 4096
SMALLEST_BINDING = 128 << 20  # A larger joined tensor is used part by part, since it may not fit a kernel.


def const(value: float, dtype: DType, shape: Shape = ()) -> Node:
    return Node(Op.CONST, (), _encoded(value, str(value), dtype), shape, dtype)


@lru_cache(maxsize=1024)
def _encoded(value: float, text: str, dtype: DType) -> bytes:
    """The text is there to tell -0.0 from 0.0."""
    return narrow(float(value) if dtype in FLOATS else value, dtype).tobytes()


def host(values: object, dtype: DTypeLike | None = None, device: object = None) -> Node:
    array = narrow(values, dtype)
    return Node(Op.HOST, (), array, array.shape, array.dtype, None, device)


def const_value(node: Node) -> np.generic:
    value: np.generic = np.frombuffer(node.arg, node.dtype)[0]
    return value


def arange(shape: Shape, rows: Variable | None = None) -> Node:
    return Node(Op.ARANGE, (), None, shape, I32, rows)


def identity(name: str, dtype: DType) -> float:
    """The value that leaves a reduction unchanged."""
    if name in ("add", "multiply"):
        return int(name == "multiply")
    if dtype == BOOL:
        return name == "minimum"
    lowest, highest = (-inf, inf) if dtype in FLOATS else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return lowest if name == "maximum" else highest


def broadcast_shape(*shapes: Shape) -> Shape:
    if len(distinct := set(shapes) - {()}) < 2:
        return next(iter(distinct), ())
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ShapeError(f"shapes {' and '.join(map(str, shapes))} cannot be broadcast together") from None


def cast(x: Node, dtype: DType) -> Node:
    return x if x.dtype == dtype else _map("cast", [x], dtype)


def copy(x: Node) -> Node:
    """The same values, laid out in order in memory of their own once realised."""
    return Node(Op.MAP, (x,), "cast", x.shape, x.dtype, x.rows)


def varying(x: Node, rows: Variable | None) -> Node:
    """`x`, with as many live rows as `rows` gives, unless its own vary already."""
    return x if x.rows or not rows else Node(Op.MAP, (x,), "cast", x.shape, x.dtype, rows)


def varying_together(*nodes: Node) -> list[Node]:
    """If the rows of one of them vary, those of all do."""
    rows = views.shared_rows(nodes)
    return [varying(node, rows) for node in nodes]


def placed(x: Node, device: object) -> Node:
    """`x` on a device: moved there if it is on another."""
    if x.device is device:
        return x
    array = x.arg
    if x.op in (Op.HOST, Op.CONST) and array is not None:
        return Node(
            Op.HOST if isinstance(array, np.ndarray) else Op.CONST, (), array, x.shape, x.dtype, None, device
        )
    if parts := row_parts(x):
        return views.concat([placed(part, device) for part in parts], 0)
    if x.device is None:
        return Node(Op.VIEW, (x,), (views.contiguous_strides(x.shape), 0), x.shape, x.dtype, x.rows, device)
    if x.rows:
        raise ShapeError(f"the first axis of shape {x.shape} varies in length, so it cannot leave {x.device}")
    return Node(Op.COPY, (), x, x.shape, x.dtype, None, device)


def _operand(x: Node, dtype: DType) -> Node:
    """Kernels hold every float as an f32, so floats need no widening."""
    return x if x.dtype in FLOATS and dtype in FLOATS else cast(x, dtype)


def elementwise(name: str, *srcs: Node) -> Node:
    dtype = fold(promote, [src.dtype for src in srcs])
    if name in FLOAT_ONLY and dtype not in FLOATS:
        dtype = F32
    elif name in BITWISE and dtype in FLOATS:
        raise InputTypeError(f"{name} needs booleans or integers, not {dtype}")
    elif (dtype not in FLOATS and name in ROUNDINGS) or (dtype == BOOL and name == "absolute"):
        return srcs[0]
    elif dtype == BOOL:
        name = ON_BOOLEANS.get(name, name)
        if name in ("subtract", "negative"):
            raise InputTypeError("booleans cannot be subtracted or negated; use ^ or ~, or cast them first")
        if name not in BITWISE or name.endswith("shift"):
            dtype = I32
    result = _map(name, [_operand(src, dtype) for src in srcs], BOOL if name in COMPARISONS else dtype)
    if name == "power" and dtype == I32 and srcs[1].dtype == I32:
        # Backends ignore a negative exponent. As in PyTorch, the result is truncated: 0, but for 1 and -1.
        base, exponent = cast(srcs[0], I32), srcs[1]
        unit = elementwise("equal", elementwise("absolute", base), const(1, I32))
        odd = elementwise("bitwise_and", exponent, const(1, I32))
        inverse = where(unit, where(odd, base, const(1, I32)), const(0, I32))
        return where(elementwise("less", exponent, const(0, I32)), inverse, result)
    if name in COMPARISONS and len(srcs) == 2 and dtype == I32 and any(src.dtype == U32 for src in srcs):
        # An unsigned value of 2**31 or more turned negative above, yet exceeds every signed one.
        second = srcs[1].dtype == U32
        huge = elementwise("less", const(2**31 - 1, U32), srcs[second])
        return where(huge, const(name == "not_equal" or (name != "equal" and second), BOOL), result)
    return result


def where(condition: Node, chosen: Node, other: Node) -> Node:
    dtype = promote(chosen.dtype, other.dtype)
    return _map("where", [cast(condition, BOOL), _operand(chosen, dtype), _operand(other, dtype)], dtype)


def sort_key(x: Node) -> Node:
    """Integers that are in the same order as the values, with NaN after infinity."""
    return _map("sort_key", [x], I32) if x.dtype in FLOATS else x if x.dtype == U32 else cast(x, I32)


def _map(name: str, srcs: Sequence[Node], dtype: DType) -> Node:
    shape = srcs[0].shape
    if any(src.shape != shape for src in srcs):
        shape = broadcast_shape(*[src.shape for src in srcs])
        srcs = [views.expand(src, shape) for src in srcs]
    # Work in the order in which an operand is produced, and transpose the result instead. That lets the
    # operation join its producer's kernel, and keeps a chain of convolutions channels-last.
    if len(shape) > 2 and (order := next(filter(None, map(_production_order, srcs)), None)):
        srcs = [views.permute(src, order) for src in srcs]
        result = Node(Op.MAP, tuple(srcs), name, srcs[0].shape, dtype, views.shared_rows(srcs))
        return views.permute(result, [order.index(axis) for axis in range(len(order))])
    return Node(Op.MAP, tuple(srcs), name, shape, dtype, views.shared_rows(srcs))


def _production_order(x: Node) -> list[int] | None:
    base, strides, _ = views.layout(x)
    if base is x or not base.srcs or base.size != x.size or views.is_contiguous(x):
        return None
    order = [0, *sorted(range(1, len(x.shape)), key=lambda axis: -strides[axis])]
    ordered = views.contiguous_strides(tuple([x.shape[axis] for axis in order]))
    return order if tuple([strides[axis] for axis in order]) == ordered else None


def reduce(name: str, x: Node) -> Node:
    """Reduces the last axis to length 1."""
    *outer, length = x.shape
    views.require_rows_first(x, bool(outer))
    if name in ("maximum", "minimum"):
        if not length:
            raise ShapeError(f"an empty axis has no {name}, in shape {x.shape}")
        if x.dtype == BOOL:
            return cast(reduce(name, cast(x, I32)), BOOL)
    elif x.dtype in (BOOL, U8):
        x = cast(x, I32 if x.dtype == BOOL else U32)
    if not length:
        return varying(placed(const(identity(name, x.dtype), x.dtype, (*outer, 1)), x.device), x.rows)
    dtype = x.dtype
    if length > LONGEST_SUM:
        stages = _staged(cast(x, F32) if dtype in FLOATS else x, identity(name, dtype))
        x = views.reshape(reduce(name, stages), stages.shape[:-1])
    return Node(Op.REDUCE, (x,), name, (*outer, 1), dtype, x.rows)


def _staged(x: Node, fill: float) -> Node:
    """Splits the last axis into rows of STAGE."""
    *outer, length = x.shape
    padded = views.pad_last(x, -length % STAGE, const(fill, x.dtype))
    return views.reshape(padded, (*outer, padded.shape[-1] // STAGE, STAGE))


def segment_reduce(name: str, x: Node, ranges: Node) -> Node:
    return Node(Op.SEGMENT, (x, ranges), name, (ranges.shape[0], *x.shape[1:]), F32, ranges.rows)


def row_parts(x: Node) -> Sequence[Node]:
    """The blocks of rows that a huge tensor was joined from. Empty for any other."""
    return x.srcs if x.op is Op.CONCAT and x.arg == 0 and x.nbytes > SMALLEST_BINDING else ()


def storage(x: Node, widens: bool) -> list[Node]:
    """What must be in memory for `x` to cost nothing more. Views and packed weights stay as they are."""
    if x.op is Op.VIEW and x.srcs[0].device is not None and x.size >= x.srcs[0].size:
        return storage(x.srcs[0], widens)
    parts = x.srcs if x.op is Op.DEQUANTIZE and not widens else row_parts(x)
    return [node for part in parts for node in storage(part, widens)] or [x]


def matmul(a: Node, b: Node) -> Node:
    """a[..., m, k] times the transpose of b[..., n, k]."""
    dtype = promote(a.dtype, b.dtype)
    (m, k), n = a.shape[-2:], b.shape[-2]
    batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
    shape = (*batch, m, n)
    if not a.size or not b.size:
        zeros = placed(const(0, dtype, shape), a.device or b.device)
        return varying(zeros, views.expand(a, (*batch, m, k)).rows)
    if len(b.shape) == 2 and (parts := row_parts(b)):
        return views.concat([matmul(a, part) for part in parts], len(shape) - 1)
    if dtype not in FLOATS:  # Exact, which a product in f32 would not be.
        rows, columns = views.reshape(a, (*a.shape[:-1], 1, k)), views.reshape(b, (*b.shape[:-2], 1, n, k))
        return cast(views.reshape(reduce("add", elementwise("multiply", rows, columns)), shape), dtype)
    a, b = _operand(a, dtype), _operand(b, dtype)
    if k > LONGEST_SUM and not a.rows and not b.rows:
        a, b = (_stages_first(views.expand(cast(x, F32), (*batch, *x.shape[-2:]))) for x in (a, b))
        partial = views.permute(matmul(a, b), [*range(1, len(shape) + 1), 0])
        return cast(views.reshape(reduce("add", partial), shape), dtype)
    if b.size == n * k:
        views.require_rows_first(b, False)
        a, b = views.reshape(a, (-1, k)), views.reshape(b, (n, k))
    else:
        a, b = (views.reshape(views.expand(x, (*batch, *x.shape[-2:])), (-1, *x.shape[-2:])) for x in (a, b))
    product = Node(Op.MATMUL, (a, b), None, (*a.shape[:-1], n), dtype, views.shared_rows((a, b)))
    return views.reshape(product, shape)


def _stages_first(x: Node) -> Node:
    last = len(x.shape)
    return views.permute(_staged(x, 0), [last - 1, *range(last - 1), last])


def dequantize(packed: Node, scales: Node, bits: int) -> Node:
    """Each word of `packed` holds 32 // bits values, lowest first, offset by half their range.

    Each scale multiplies an equal run of them along the last axis.
    """
    shape = (*packed.shape[:-1], packed.shape[-1] * 32 // bits)
    return Node(Op.DEQUANTIZE, (packed, scales), bits, shape, F32)


def attention(q: Node, k: Node, v: Node, ranges: Node, bias: Node | None, scale: float) -> Node:
    """Attention over packed sequences: query i sees the keys from ranges[i, 0] up to ranges[i, 1].

    q is (queries, heads, size); k and v are (keys, kv_heads, size). bias[i, head, j] is added to the score
    of the j-th key in the range. A query that sees no key gives zeros.
    """
    fits = len(q.shape) == len(k.shape) == len(v.shape) == 3 and ranges.shape == (q.shape[0], 2)
    if not fits or q.shape[2] != k.shape[2] or k.shape[:2] != v.shape[:2] or q.shape[1] % max(k.shape[1], 1):
        raise ShapeError(
            f"cannot attend from {q.shape} to keys {k.shape} and values {v.shape} by {ranges.shape}"
        )
    dtype = fold(promote, [x.dtype if x.dtype in FLOATS else F32 for x in (q, k, v)])
    queries, heads, size = *q.shape[:2], v.shape[2]
    if not k.size:
        return Node(Op.CONST, (), bytes(dtype.itemsize), (queries, heads, size), dtype, q.rows, q.device)
    # Kernels read four values at a time.
    srcs = [views.pad_last(_operand(x, dtype), -x.shape[2] % 4, const(0, dtype)) for x in (q, k, v)]
    srcs.append(cast(ranges, I32))
    if bias is not None:
        srcs.append(views.expand(_operand(bias, F32), (queries, heads, bias.shape[-1])))
    srcs[1:3] = varying_together(*srcs[1:3])
    shape, rows = (queries, heads, srcs[2].shape[2]), views.shared_rows((q, *srcs[3:]))
    result = Node(Op.ATTENTION, tuple(srcs), scale, shape, dtype, rows)
    return views.select(result, [range(queries), range(heads), range(size)])


SAMPLING = np.dtype(
    [("temperature", "f4"), ("top_p", "f4"), ("top_k", "u4"), ("position", "u4"), ("seed", "u4", 2)]
)


def sample(logits: Node, settings: Node) -> Node:
    """A token for each row of logits. Each row of `settings` is a SAMPLING record, as uint32 words.

    A temperature of 0 is greedy, and a top_k of 0 is off. Otherwise the winner is the token with the highest
    logit plus Gumbel noise, which is a hash of the seed, the position and the token alone.
    """
    return Node(Op.SAMPLE, (logits, settings), None, logits.shape[:1], I32, logits.rows)
