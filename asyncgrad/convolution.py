"""Convolution, with PyTorch's names and its layout of (batch, channels, *space).

The work is done channels-last, and each result is a transposed view of that. A chain of these therefore
moves no data to change layout, and reads neighbouring channels as vectors.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import product
from math import prod

import numpy as np

from asyncgrad.errors import InputError, ShapeError
from asyncgrad.ir import ops, views
from asyncgrad.ir.dtypes import F32
from asyncgrad.ir.node import Shape
from asyncgrad.tensor import Tensor

type Sizes = int | Sequence[int]  # One for every spatial axis, or one for each.
type Padding = Sizes | str
type Widths = Sequence[tuple[int, int]]

MAX_UNROLLED = 32  # A window of up to this many elements is combined elementwise, which fuses.


def conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """x is (batch, channels, length), and weight is (outputs, channels / groups, size)."""
    return convolve(1, x, weight, bias, stride, padding, dilation, groups)


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """x is (batch, channels, height, width), and weight is (outputs, channels / groups, height, width)."""
    return convolve(2, x, weight, bias, stride, padding, dilation, groups)


def convolve(
    rank: int,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    groups: int,
) -> Tensor:
    x, weight, bias = Tensor(x), Tensor(weight), None if bias is None else Tensor(bias)
    if x.ndim == rank + 1:
        return convolve(rank, x[None], weight, bias, stride, padding, dilation, groups)[0]
    fits = x.ndim == weight.ndim == rank + 2 and weight.size and groups >= 1
    if not fits or x.shape[1] != weight.shape[1] * groups or weight.shape[0] % groups:
        raise ShapeError(
            f"conv{rank}d cannot take an input of shape {x.shape} with a weight of shape {weight.shape} "
            f"and groups={groups}; the weight is (outputs, channels / groups, *size)"
        )
    outputs, size = weight.shape[0], weight.shape[2:]
    if bias is not None and bias.shape != (outputs,):
        raise ShapeError(f"a bias of shape {bias.shape} does not fit a weight of shape {weight.shape}")
    stride, dilation = per_axis("stride", stride, rank), per_axis("dilation", dilation, rank)
    patches = sliding_windows(x, size, stride, conv_widths(padding, size, stride, dilation), dilation)
    places = patches.shape[: rank + 1]
    filters = channels_last(weight).reshape(outputs, weight.size // outputs)
    if groups == 1:
        result = patches.reshape(prod(places), filters.shape[1]) @ filters.T
    elif groups == outputs == x.shape[1] and prod(size) <= MAX_UNROLLED and x.dtype == F32:
        terms = [tap * filters[:, place] for place, tap in enumerate(taps(patches))]
        result = reduce(Tensor.__add__, terms)
    else:
        batch, area = places[0], prod(places[1:])
        split = patches.reshape(batch, area, prod(size), groups, weight.shape[1]).transpose(0, 3, 1, 2, 4)
        rows = split.reshape(batch, groups, area, filters.shape[1])
        result = (rows @ filters.reshape(groups, -1, filters.shape[1]).swapaxes(1, 2)).swapaxes(1, 2)
    result = result.reshape(*places, outputs)
    return channels_first(result if bias is None else result + bias)


def conv_widths(padding: Padding, size: Shape, stride: Shape, dilation: Shape) -> Widths:
    """The zeros before and after each spatial axis."""
    if not isinstance(padding, str):
        return [(width, width) for width in per_axis("padding", padding, len(size), least=0)]
    if padding not in ("same", "valid") or (padding == "same" and max(stride) > 1):
        raise InputError(f"padding must be sizes, 'valid', or 'same' with a stride of 1, not {padding!r}")
    totals = [(length - 1) * gap * (padding == "same") for length, gap in zip(size, dilation, strict=True)]
    return [(total // 2, total - total // 2) for total in totals]


def channels_last(x: Tensor) -> Tensor:
    return x.transpose(0, *range(2, x.ndim), 1)


def channels_first(x: Tensor) -> Tensor:
    return x.transpose(0, x.ndim - 1, *range(1, x.ndim - 1))


def padded(x: Tensor, widths: Widths, fill: float = 0) -> Tensor:
    return Tensor.of(views.pad(x.node, widths, ops.const(fill, x.dtype)))


def per_axis(name: str, sizes: Sizes, rank: int, least: int = 1) -> Shape:
    each = tuple(sizes) if isinstance(sizes, list | tuple) else (sizes,) * rank
    if len(each) != rank or not all(isinstance(size, int | np.integer) and size >= least for size in each):
        raise InputError(f"{name} must be an integer of {least} or more, or {rank} of them, not {sizes!r}")
    return tuple(np.array(each).tolist())


def sliding_windows(
    x: Tensor, size: Shape, stride: Shape, widths: Widths, dilation: Shape, fill: float = 0
) -> Tensor:
    """A view of shape (batch, *places, *size, channels)."""
    rank = len(size)
    node = padded(channels_last(x), [(0, 0), *widths, (0, 0)], fill).node
    for axis in range(rank):
        if (size[axis] - 1) * dilation[axis] >= node.shape[axis + 1]:
            raise ShapeError(f"a window of {size} with dilation {dilation} does not fit shape {x.shape}")
        node = views.windows(node, axis + 1, size[axis], stride[axis], dilation[axis])
    return Tensor.of(node).transpose(*range(rank + 1), *range(rank + 2, 2 * rank + 2), rank + 1)


def taps(windows: Tensor) -> list[Tensor]:
    """For each element of a window, its value at every place: (batch, *places, channels)."""
    size = windows.shape[windows.ndim // 2 : -1]
    return [windows[..., *tap, :] for tap in product(*map(range, size))]
