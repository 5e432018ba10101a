"""Operations on several tensors."""

from collections.abc import Sequence

from asyncgrad.ir import ops, views
from asyncgrad.ir.dtypes import F32
from asyncgrad.tensor import Operand, Tensor


def where(condition: Tensor, chosen: Operand, other: Operand) -> Tensor:
    beside = chosen if isinstance(chosen, Tensor) else other if isinstance(other, Tensor) else condition
    return Tensor.of(ops.where(condition.node, beside._operand(chosen), beside._operand(other)))


def concatenate(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    return Tensor.of(views.concat([tensor.node for tensor in tensors], tensors[0]._axis(axis)))


def layer_norm(x: Tensor, eps: float = 1e-5) -> Tensor:
    centred = x.astype(F32) - x.astype(F32).mean(-1, keepdims=True)
    return rms_norm(centred, eps).astype(x.dtype)


def rms_norm(x: Tensor, eps: float = 1e-6) -> Tensor:
    wide = x.astype(F32)
    return (wide * ((wide * wide).mean(-1, keepdims=True) + eps).rsqrt()).astype(x.dtype)


def packed_attention(
    q: Tensor, k: Tensor, v: Tensor, ranges: Tensor, *, bias: Tensor | None = None, scale: float | None = None
) -> Tensor:
    """Attention over sequences laid end to end: query i sees the keys from ranges[i, 0] up to ranges[i, 1].

    q is (queries, heads, size); k and v are (keys, kv_heads, size). bias[i, head, j] is added to the score of
    the j-th key in the range.
    """
    scale = q.shape[-1] ** -0.5 if scale is None else scale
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
    return Tensor.of(ops.scatter(target.node, indices.node, values.node))
