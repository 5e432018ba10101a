"""Pooling, with PyTorch's names and its layout of (batch, channels, *space). The batch axis is optional."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from math import prod

import numpy as np

from asyncgrad.convolution import (
    MAX_UNROLLED,
    Sizes,
    Widths,
    channels_first,
    per_axis,
    sliding_windows,
    taps,
)
from asyncgrad.errors import InputError, ShapeError
from asyncgrad.functional import concatenate
from asyncgrad.ir import ops
from asyncgrad.ir.dtypes import F32, FLOATS
from asyncgrad.ir.node import Shape
from asyncgrad.tensor import Tensor


def max_pool(
    rank: int,
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The largest value in each window. The stride defaults to the window's size."""
    if _lacks_batch(x := Tensor(x), rank):
        return max_pool(rank, x[None], kernel_size, stride, padding, dilation, ceil_mode)[0]
    dilation = per_axis("dilation", dilation, rank)
    size, stride, widths = _geometry(x, kernel_size, stride, padding, dilation, ceil_mode)
    windows = sliding_windows(x, size, stride, widths, dilation, ops.identity("maximum", x.dtype))
    return channels_first(_combined(windows, Tensor.maximum, Tensor.max))


def avg_pool(
    rank: int,
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window. The stride defaults to the window's size."""
    if _lacks_batch(x := Tensor(x), rank):
        return avg_pool(rank, x[None], kernel_size, stride, padding, ceil_mode, count_include_pad)[0]
    dilation = (1,) * rank
    size, stride, widths = _geometry(x, kernel_size, stride, padding, dilation, ceil_mode)
    totals = _combined(
        sliding_windows(x.astype(F32), size, stride, widths, dilation), Tensor.__add__, Tensor.sum
    )
    counts = np.ones((), F32)
    for axis, (width, _) in enumerate(widths):
        starts, margin = np.arange(totals.shape[axis + 1]) * stride[axis] - width, width * count_include_pad
        ends = np.minimum(starts + size[axis], x.shape[axis + 2] + margin)
        counts = np.multiply.outer(counts, ends - np.maximum(starts, -margin))
    means = totals / (prod(size) if (counts == prod(size)).all() else Tensor(counts[..., None], dtype=F32))
    return channels_first(means.astype(x.dtype if x.dtype in FLOATS else F32))


def adaptive_pool(
    pool: Callable[..., Tensor], rank: int, x: Tensor, output_size: int | Sequence[int | None]
) -> Tensor:
    """Pool with whatever windows give `output_size`. A size of None keeps that axis as it is."""
    if _lacks_batch(x := Tensor(x), rank):
        return adaptive_pool(pool, rank, x[None], output_size)[0]
    lengths = x.shape[2:]
    if isinstance(output_size, list | tuple) and len(output_size) == rank:
        output_size = [old if new is None else new for new, old in zip(output_size, lengths, strict=True)]
    counts = per_axis("output_size", output_size, rank)  # type: ignore[arg-type]
    if not any(length % count for length, count in zip(lengths, counts, strict=True)):
        return pool(rank, x, [length // count for length, count in zip(lengths, counts, strict=True)])
    for axis, (length, count) in enumerate(zip(lengths, counts, strict=True)):  # Windows differ in size.
        parts = []
        for place in range(count):
            start, end = place * length // count, -(-(place + 1) * length // count)
            size = [end - start if other == axis else 1 for other in range(rank)]
            parts.append(pool(rank, x[*[slice(None)] * (axis + 2), start:end], size))
        x = concatenate(parts, axis + 2)
    return x


max_pool1d, max_pool2d = partial(max_pool, 1), partial(max_pool, 2)
avg_pool1d, avg_pool2d = partial(avg_pool, 1), partial(avg_pool, 2)
adaptive_max_pool1d, adaptive_max_pool2d = (partial(adaptive_pool, max_pool, rank) for rank in (1, 2))
adaptive_avg_pool1d, adaptive_avg_pool2d = (partial(adaptive_pool, avg_pool, rank) for rank in (1, 2))


def _lacks_batch(x: Tensor, rank: int) -> bool:
    if x.ndim not in (rank + 1, rank + 2) or 0 in x.shape[-rank:]:
        space = "length" if rank == 1 else "height, width"
        raise ShapeError(f"cannot pool shape {x.shape}; give (batch, channels, {space})")
    return x.ndim == rank + 1


def _geometry(
    x: Tensor, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, dilation: Shape, ceil_mode: bool
) -> tuple[Shape, Shape, Widths]:
    """The size and stride of the windows, and the padding on both sides of each axis."""
    rank = len(dilation)
    size = per_axis("kernel_size", kernel_size, rank)
    stride = size if stride is None else per_axis("stride", stride, rank)
    widths = []
    for axis, width in enumerate(per_axis("padding", padding, rank, least=0)):
        if 2 * width > size[axis]:
            raise InputError(f"padding={padding} is over half of kernel_size={kernel_size}; use less")
        length, span = x.shape[axis + 2], (size[axis] - 1) * dilation[axis] + 1
        slack = length + 2 * width - span
        extra = -slack % stride[axis]
        # A last, partial window counts only if it starts before the padding at the end.
        widths.append((width, width + extra * (ceil_mode and slack + extra < length + width)))
    return size, stride, widths


def _combined(
    windows: Tensor, pair: Callable[[Tensor, Tensor], Tensor], along: Callable[..., Tensor]
) -> Tensor:
    axes = tuple(range(windows.ndim // 2, windows.ndim - 1))
    if prod(windows.shape[axis] for axis in axes) <= MAX_UNROLLED:
        return reduce(pair, taps(windows))
    return along(windows, axes)
