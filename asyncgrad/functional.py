"""Operations on several tensors, and norms."""

from collections.abc import Iterable, Sequence
from functools import reduce as fold
from math import inf, isfinite, prod

import numpy as np

from asyncgrad.errors import InputError, InputTypeError, ShapeError
from asyncgrad.ir import gathers, ops, views
from asyncgrad.ir.dtypes import BOOL, FLOATS, promote
from asyncgrad.methods.base import as_node, as_pair, axis_in, integers, torch_keywords
from asyncgrad.tensor import Operand, Tensor


def where(condition: Operand, chosen: Operand, other: Operand) -> Tensor:
    return Tensor.of(ops.where(as_node(condition), *as_pair(chosen, other)))


def maximum(first: Operand, second: Operand) -> Tensor:
    return Tensor.of(ops.elementwise("maximum", *as_pair(first, second)))


def minimum(first: Operand, second: Operand) -> Tensor:
    return Tensor.of(ops.elementwise("minimum", *as_pair(first, second)))


def matmul(first: Operand, second: Operand) -> Tensor:
    return Tensor(first) @ second


@torch_keywords
def concatenate(tensors: Iterable[Operand], axis: int = 0) -> Tensor:
    if not (nodes := list(map(as_node, tensors))):
        raise InputError("there are no tensors to join; give at least one")
    dtype = fold(promote, [node.dtype for node in nodes])
    return Tensor.of(views.concat([ops.cast(node, dtype) for node in nodes], axis_in(nodes[0].shape, axis)))


cat = concatenate


@torch_keywords
def stack(tensors: Iterable[Operand], axis: int = 0) -> Tensor:
    parts = list(map(Tensor, tensors))
    for part in parts:
        if part.shape != parts[0].shape:
            raise ShapeError(f"cannot stack shapes {parts[0].shape} and {part.shape}, which differ")
    return concatenate([part.expand_dims(axis) for part in parts], axis)


@torch_keywords
def sort(x: Operand, axis: int = -1, *, descending: bool = False) -> Tensor:
    x = Tensor(x)
    return x.topk(x.shape[axis_in(x.shape, axis)], axis, descending).values


def pad(
    x: Operand,
    pad_width: int | Sequence[int] | Sequence[Sequence[int]],
    mode: str = "constant",
    *,
    constant_values: float = 0,
) -> Tensor:
    """As in NumPy, `pad_width` is a (before, after) for each axis from the first, or one for all of them."""
    x = Tensor(x)
    try:
        pairs = np.broadcast_to(np.asarray(pad_width).astype(int, casting="same_kind"), (x.ndim, 2))
    except (TypeError, ValueError):
        raise ShapeError(f"cannot pad shape {x.shape} by {pad_width}; give two integers an axis") from None
    widths = [(before, after) for before, after in pairs.tolist()]
    padded = views.pad(x.node, widths, ops.const(constant_values, x.dtype))
    if mode == "constant":
        return Tensor.of(padded)
    if mode not in ("edge", "reflect", "symmetric", "wrap"):
        raise InputError(f"mode must be 'constant', 'edge', 'reflect', 'symmetric' or 'wrap', not {mode!r}")
    for axis, (size, pair) in enumerate(zip(x.shape, widths, strict=True)):
        if any(pair) and not size:
            raise ShapeError(f"axis {axis} of shape {x.shape} has no values to pad with")
        if any(pair):
            x = x.take(np.pad(np.arange(size), pair, mode), axis)  # type: ignore[call-overload]
    return x


def layer_norm(
    x: Operand,
    normalized_shape: int | Sequence[int] | None = None,
    weight: "Operand | None" = None,
    bias: "Operand | None" = None,
    eps: float = 1e-5,
) -> Tensor:
    """Over the last axes, which have `normalized_shape`. By default that is the last axis alone."""
    wide = (x := Tensor(x))._widened()
    centred = wide - wide.mean(_last_axes(x, normalized_shape), keepdims=True)
    scaled = rms_norm(centred, normalized_shape, weight, eps)
    return x._rounded(scaled if bias is None else scaled + bias)


def rms_norm(
    x: Operand,
    normalized_shape: int | Sequence[int] | None = None,
    weight: "Operand | None" = None,
    eps: float = 2**-23,
) -> Tensor:
    wide = (x := Tensor(x))._widened()
    normed = wide * ((wide * wide).mean(_last_axes(x, normalized_shape), keepdims=True) + eps).rsqrt()
    return x._rounded(normed if weight is None else normed * weight)


def _last_axes(x: Tensor, given: int | Sequence[int] | None) -> range:
    shape = x.shape[-1:] if given is None else integers([given])
    if x.shape[-len(shape) :] != shape:
        raise ShapeError(f"an input of shape {x.shape} does not end in the norm's shape, {shape}")
    return range(-len(shape), 0)


@torch_keywords
def normalize(x: Operand, p: float = 2, axis: int = 1, eps: float = 1e-12) -> Tensor:
    """Scale each vector along an axis to a norm of 1."""
    wide = (x := Tensor(x))._widened()
    return x._rounded(wide / wide.norm(p, axis, keepdims=True).maximum(eps))


def scaled_dot_product_attention(
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: "Operand | None" = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = True,
) -> Tensor:
    """Each is (..., heads, length, size), and keys and values may have fewer heads than queries.

    A boolean mask is true where a query may see a key; a float one is added to the scores. A query that sees
    no key gives zeros. The scores are never stored.
    """
    query, key, value = Tensor(query), Tensor(key), Tensor(value)
    mismatch = ShapeError(f"cannot attend from {query.shape} to keys {key.shape} and values {value.shape}")
    if min(query.ndim, key.ndim, value.ndim) < 2:
        raise mismatch
    rank = max(query.ndim, key.ndim, value.ndim)
    q, k, v = (x.expand_dims(range(max(rank, 3) - x.ndim)) for x in (query, key, value))
    batch = ops.broadcast_shape(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    heads, kv_heads = max(q.shape[-3], k.shape[-3], v.shape[-3]), max(k.shape[-3], v.shape[-3])
    queries, keys = q.shape[-2], k.shape[-2]
    grouped = kv_heads in (1, heads) or (enable_gqa and not heads % kv_heads)
    if not grouped or q.shape[-3] not in (1, heads) or q.shape[-1] != k.shape[-1] or v.shape[-2] != keys:
        raise mismatch

    def packed(x: Tensor, count: int) -> Tensor:
        """The batch joins the heads, so a mask that all queries or heads share is never copied."""
        x = x.broadcast_to(*batch, count, *x.shape[-2:])
        return x.reshape(prod(batch) * count, *x.shape[-2:]).swapaxes(0, 1)

    bias = None
    if attn_mask is not None:
        mask = Tensor(attn_mask)
        if mask.dtype != BOOL and mask.dtype not in FLOATS:
            raise InputTypeError(f"a mask holds booleans or floats, not {mask.dtype}; cast it to 'bool'")
        mask.broadcast_to(*batch, heads, queries, keys)  # Raises if it does not fit.
        mask = mask.expand_dims(range(2 - mask.ndim))
        if mask.dtype == BOOL:
            mask = where(mask, 0.0, -inf)
        else:  # Kernels would take the very lowest floats for -inf, which PyTorch does not.
            mask = where(mask == -inf, -inf, mask._widened().maximum(-1e30))
        bias = packed(mask.broadcast_to(*mask.shape[:-1], keys), heads)
    # Each range is (0, the number of keys), or (0, the query's position + 1) if causal.
    seen = Tensor.arange(queries)[:, None] + 1 if is_causal else Tensor.of(as_node(keys))
    ranges = (seen * Tensor.arange(2)).broadcast_to(queries, 2)
    mixed = packed_attention(
        packed(q, heads), packed(k, kv_heads), packed(v, kv_heads), ranges, bias=bias, scale=scale
    )
    return mixed.swapaxes(0, 1).reshape((*batch, heads, queries, v.shape[-1])[-rank:])


def packed_attention(
    q: Tensor, k: Tensor, v: Tensor, ranges: Tensor, *, bias: Tensor | None = None, scale: float | None = None
) -> Tensor:
    """Attention over sequences laid end to end: query i sees the keys from ranges[i, 0] up to ranges[i, 1].

    q is (queries, heads, size); k and v are (keys, kv_heads, size). bias[i, head, j] is added to the score of
    the j-th key in the range.
    """
    scale = max(q.shape[-1], 1) ** -0.5 if scale is None else float(scale)
    if not isfinite(scale):
        raise InputError(f"scale must be finite, not {scale}")
    return Tensor.of(
        ops.attention(q.node, k.node, v.node, ranges.node, None if bias is None else bias.node, scale)
    )


def segment_sum(x: Tensor, ranges: Tensor) -> Tensor:
    """Row i is the sum of x[ranges[i, 0] : ranges[i, 1]]."""
    return Tensor.of(ops.segment_reduce("add", x.node, ranges.node))


def segment_max(x: Tensor, ranges: Tensor) -> Tensor:
    return Tensor.of(ops.segment_reduce("maximum", x.node, ranges.node))


def scatter(target: Tensor, indices: Tensor, values: Tensor) -> Tensor:
    """What `target` would hold after `target[indices] = values`."""
    return Tensor.of(gathers.scatter(target.node, indices.node, values.node))
