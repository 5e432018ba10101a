"""Store a weight matrix in fewer bits."""

from asyncgrad.errors import InputError
from asyncgrad.functional import concatenate, where
from asyncgrad.ir import ops
from asyncgrad.ir.dtypes import F16, F32, U32
from asyncgrad.tensor import Tensor

DTYPES = (None, "float16", "int8", "int4")
GROUP = 32  # Neighbours along a row that share one scale.
F16_MAX = 65504


def check_dtype(dtype: object) -> None:
    if not any(dtype is known or (isinstance(dtype, str) and dtype == known) for known in DTYPES):
        raise InputError(f"dtype must be None, 'float16', 'int8' or 'int4', not {dtype!r}")


def compressed(weight: Tensor, dtype: str | None) -> Tensor:
    """A lazy tensor of nearly the same values. Rows that do not divide into groups get 16 bits."""
    if dtype is None:
        return weight
    if parts := ops.row_parts(weight.node):
        return concatenate([compressed(Tensor.of(part), dtype) for part in parts])
    if dtype == "float16" or weight.shape[-1] % GROUP:
        return weight if weight.dtype.itemsize == 2 else weight.clip(-F16_MAX, F16_MAX).astype(F16)
    bits, outer = int(dtype[3:]), weight.shape[:-1]
    groups, half = weight.astype(F32).reshape(*outer, -1, GROUP), 2 ** (bits - 1)
    # Codes run from -half to half - 1, so the value of largest size takes -half, whatever its sign.
    high, low = groups.max(-1), groups.min(-1)
    scales = (where(high > -low, high, low) / -half).astype(F16)
    divisors = scales.astype(F32)[..., None]
    codes = (where(divisors, groups / divisors, 0).round() + half).clip(0, 2 * half - 1).astype(U32)
    words = (codes.reshape(*outer, -1, 32 // bits) << (Tensor.arange(32 // bits) * bits).astype(U32)).sum(-1)
    return Tensor.of(ops.dequantize(words.node, scales.node, bits))
