"""Tensors that are made from a few numbers."""

from collections.abc import Sequence
from math import ceil, isfinite
from numbers import Integral, Real

import numpy as np
from numpy.typing import DTypeLike

from asyncgrad.device import DeviceLike
from asyncgrad.errors import InputError, InputTypeError, ShapeError
from asyncgrad.ir import ops
from asyncgrad.ir.dtypes import F32, I32, U32, as_dtype, narrow
from asyncgrad.methods.base import integer, integers
from asyncgrad.tensor import Operand, Tensor


def full(
    shape: int | Sequence[int],
    fill_value: Operand,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
) -> Tensor:
    if min(sizes := integers([shape]), default=0) < 0:
        raise ShapeError(f"shape {sizes} has a negative length")
    if isinstance(fill_value, int | float):
        kind = as_dtype(type(fill_value) if dtype is None else dtype)
        fill_value = Tensor.of(ops.const(fill_value, kind))
    return Tensor(fill_value, dtype=dtype, device=device).broadcast_to(sizes)


def zeros(*shape: int | Sequence[int], dtype: DTypeLike = F32, device: DeviceLike | None = None) -> Tensor:
    return full(integers(shape), 0.0, dtype=dtype, device=device)


def ones(*shape: int | Sequence[int], dtype: DTypeLike = F32, device: DeviceLike | None = None) -> Tensor:
    return full(integers(shape), 1.0, dtype=dtype, device=device)


def full_like(x: Operand, fill_value: Operand, *, dtype: DTypeLike | None = None) -> Tensor:
    x = Tensor(x)
    result = full(x.shape, fill_value, dtype=x.dtype if dtype is None else dtype, device=x.node.device)
    return Tensor.of(ops.varying(result.node, x.node.rows))


def zeros_like(x: Operand, *, dtype: DTypeLike | None = None) -> Tensor:
    return full_like(x, 0, dtype=dtype)


def ones_like(x: Operand, *, dtype: DTypeLike | None = None) -> Tensor:
    return full_like(x, 1, dtype=dtype)


def arange(
    start: float,
    stop: float | None = None,
    step: float = 1,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
) -> Tensor:
    start, stop = (0, start) if stop is None else (start, stop)
    if not all(isinstance(value, Real) for value in (start, stop, step)):
        raise InputTypeError(f"arange takes numbers, not {start!r}, {stop!r} and {step!r}")
    if not step or not isfinite(span := (stop - start) / step):
        raise InputError(f"steps of {step} never lead from {start} to {stop}")
    values = Tensor.arange(count := max(ceil(span), 0))
    whole = all(isinstance(value, Integral) for value in (start, stop, step))
    kind = as_dtype(dtype if dtype is not None else I32 if whole else F32)
    narrow([start, start + (count - 1) * step][:count], kind)  # Raises if an end does not fit.
    if not whole or kind.kind not in "iu":
        values = values * float(step) + float(start)
    elif (start, step) != (0, 1):  # Wrapping on the way does no harm, since the ends fit.
        values = values.astype(U32) * (int(step) % 2**32) + int(start) % 2**32
    return Tensor(values, dtype=kind, device=device)


def linspace(
    start: float,
    stop: float,
    num: int = 50,
    endpoint: bool = True,
    *,
    dtype: DTypeLike = F32,
    device: DeviceLike | None = None,
) -> Tensor:
    if integer(num) < 0:
        raise ShapeError(f"cannot space out {num} values")
    return Tensor(np.linspace(start, stop, num, endpoint, dtype=as_dtype(dtype)), device=device)


def eye(
    rows: int,
    columns: int | None = None,
    k: int = 0,
    *,
    dtype: DTypeLike = F32,
    device: DeviceLike | None = None,
) -> Tensor:
    return ones(rows, rows if columns is None else columns, dtype=dtype, device=device).tril(k).triu(k)
