"""Convolution, batch normalisation and pooling layers. They take (batch, channels, *space)."""

from collections.abc import Callable, Sequence
from typing import Any

from asyncgrad import pooling
from asyncgrad.convolution import Padding, Sizes, channels_first, channels_last, convolve, padded, per_axis
from asyncgrad.errors import InputError, ShapeError
from asyncgrad.ir.dtypes import F32
from asyncgrad.nn.module import Module, parameter
from asyncgrad.nn.precision import compressed
from asyncgrad.tensor import Tensor


class _Deriving(Module):
    """A layer that keeps what it computes from its weights, for as long as they and its settings stay."""

    _kept: tuple[list[object], Sequence[Tensor]] = [], ()

    def derive(self) -> Sequence[Tensor]:
        raise NotImplementedError

    def derived(self) -> Sequence[Tensor]:
        # A plain tensor in a weight's place has no version, so it counts as changed at each call.
        state = [
            getattr(value, "version", object()) if isinstance(value, Tensor) else value
            for name, value in vars(self).items()
            if name != "_kept"
        ]
        if state != self._kept[0]:
            self._kept = state, self.derive()
        return self._kept[1]


class _Conv(_Deriving):
    rank: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise InputError(f"groups={groups} must divide both {in_channels} and {out_channels} channels")
        size = per_axis("kernel_size", kernel_size, self.rank)
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups
        self.weight = parameter(out_channels, in_channels // groups, *size)
        self.bias = parameter(out_channels) if bias else None
        # Overlapping windows read each pixel many times, so it pays to make RGB a vector of four first.
        self._widens = in_channels == 3 and groups == 1 and size > per_axis("stride", stride, self.rank)

    def stored(self, parameter: Tensor, values: Tensor, dtype: str | None) -> Tensor:
        if parameter is not self.weight:
            return values
        # Convolutions are bound by arithmetic, not by the weights' size, so fewer than 16 bits gain little.
        return channels_first(compressed(channels_last(values), dtype and "float16").copy())

    def derive(self) -> Sequence[Tensor]:
        return [_with_fourth_channel(channels_last(self.weight))] if self._widens else []

    def forward(self, x: Tensor) -> Tensor:
        x, weight = Tensor(x, dtype=F32), self.weight
        if self._widens and x.ndim == weight.ndim and x.shape[1] == 3:
            x, weight = (
                channels_first(_with_fourth_channel(channels_last(x))),
                channels_first(*self.derived()),
            )
        return convolve(
            self.rank, x, weight, self.bias, self.stride, self.padding, self.dilation, self.groups
        )


def _with_fourth_channel(x: Tensor) -> Tensor:
    return padded(x, [(0, 0)] * (x.ndim - 1) + [(0, 1)]).copy()


class Conv1d(_Conv):
    rank = 1


class Conv2d(_Conv):
    rank = 2


class _BatchNorm(_Deriving):
    """Normalises with the running statistics, as PyTorch does in eval mode."""

    ignored = ("num_batches_tracked",)

    def __init__(self, num_features: int, eps: float = 1e-5, *, affine: bool = True) -> None:
        self.eps = eps
        self.weight = parameter(num_features) if affine else None
        self.bias = parameter(num_features) if affine else None
        self.running_mean, self.running_var = parameter(num_features), parameter(num_features)

    def derive(self) -> Sequence[Tensor]:
        """The whole layer as one scale and one shift."""
        weight, bias = (1, 0) if self.weight is None or self.bias is None else (self.weight, self.bias)
        scale = (self.running_var.astype(F32) + self.eps).rsqrt() * weight
        return scale, -self.running_mean * scale + bias

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1:2] != self.running_mean.shape:
            raise ShapeError(f"shape {x.shape} does not have {self.running_mean.size} channels on axis 1")
        scale, shift = self.derived()
        return channels_first(channels_last(Tensor(x, dtype=F32)) * scale + shift)


class BatchNorm1d(_BatchNorm):
    pass


class BatchNorm2d(_BatchNorm):
    pass


class _Pool(Module):
    """Takes the arguments of its function, less the input."""

    function: Callable[..., Tensor]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._args, self._kwargs = args, kwargs

    def forward(self, x: Tensor) -> Tensor:
        return type(self).function(x, *self._args, **self._kwargs)


class MaxPool1d(_Pool):
    function = pooling.max_pool1d


class MaxPool2d(_Pool):
    function = pooling.max_pool2d


class AvgPool1d(_Pool):
    function = pooling.avg_pool1d


class AvgPool2d(_Pool):
    function = pooling.avg_pool2d


class AdaptiveMaxPool1d(_Pool):
    function = pooling.adaptive_max_pool1d


class AdaptiveMaxPool2d(_Pool):
    function = pooling.adaptive_max_pool2d


class AdaptiveAvgPool1d(_Pool):
    function = pooling.adaptive_avg_pool1d


class AdaptiveAvgPool2d(_Pool):
    function = pooling.adaptive_avg_pool2d
