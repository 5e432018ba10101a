"""The common layers. Each computes in f32, however its weights are stored."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from asyncgrad.errors import InputError, ShapeError
from asyncgrad.functional import layer_norm, rms_norm
from asyncgrad.ir import gathers, ops
from asyncgrad.ir.dtypes import F32
from asyncgrad.methods.base import integer, integers
from asyncgrad.nn.module import Module, parameter
from asyncgrad.nn.precision import compressed
from asyncgrad.tensor import Tensor


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T, for a weight of any size."""
    if x.shape[-1:] != weight.shape[1:]:
        raise ShapeError(f"an input of shape {x.shape} does not fit a weight of shape {weight.shape}")
    rows = Tensor(x, dtype=F32).reshape(-1, x.shape[-1])
    return Tensor.of(ops.matmul(rows.node, weight.node)).reshape(*x.shape[:-1], weight.shape[0])


class Linear(Module):
    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.weight = parameter(out_features, in_features)
        self.bias = parameter(out_features) if bias else None

    def stored(self, parameter: Tensor, values: Tensor, dtype: str | None) -> Tensor:
        return compressed(values, dtype) if parameter is self.weight else values

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight) if self.bias is None else linear(x, self.weight) + self.bias


class Embedding(Module):
    def __init__(self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None) -> None:
        """`padding_idx` only matters in training: the checkpoint holds that row like any other."""
        self.weight = parameter(num_embeddings, embedding_dim)

    def stored(self, parameter: Tensor, values: Tensor, dtype: str | None) -> Tensor:
        # Four bits here would cost the most accuracy.
        return compressed(values, "int8" if dtype == "int4" else dtype)

    def forward(self, ids: Tensor) -> Tensor:
        return Tensor.of(gathers.gather(self.weight.node, Tensor(ids).node)).astype(F32)

    def as_linear(self, x: Tensor) -> Tensor:
        """The output layer of a model that ties it to its embedding."""
        return linear(x, self.weight)


class LayerNorm(Module):
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        self.shape, self.eps = integers([normalized_shape]), eps
        self.weight = parameter(*self.shape) if elementwise_affine else None
        self.bias = parameter(*self.shape) if elementwise_affine and bias else None

    def forward(self, x: Tensor) -> Tensor:
        return layer_norm(x.astype(F32), self.shape, self.weight, self.bias, self.eps)


class RMSNorm(Module):
    def __init__(
        self, normalized_shape: int | Sequence[int], eps: float = 2**-23, elementwise_affine: bool = True
    ) -> None:
        self.shape, self.eps = integers([normalized_shape]), eps
        self.weight = parameter(*self.shape) if elementwise_affine else None

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x.astype(F32), self.shape, self.weight, self.eps)


class GroupNorm(Module):
    def __init__(self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise InputError(f"num_groups={num_groups} must divide {num_channels} channels")
        self.num_groups, self.num_channels, self.eps = num_groups, num_channels, eps
        self.weight = parameter(num_channels) if affine else None
        self.bias = parameter(num_channels) if affine else None

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1:2] != (self.num_channels,):
            raise ShapeError(f"shape {x.shape} does not have {self.num_channels} channels on axis 1")
        groups = x.astype(F32).reshape(len(x), self.num_groups, prod(x.shape[1:]) // self.num_groups)
        normed = layer_norm(groups, eps=self.eps).reshape(x.shape)
        if self.weight is None or self.bias is None:
            return normed
        return (normed.moveaxis(1, -1) * self.weight + self.bias).moveaxis(-1, 1)


class Sequential(Module):
    """Calls layers in turn. A function such as `Tensor.relu` stands for one that has no weights."""

    def __init__(self, *layers: Callable[[Tensor], Tensor]) -> None:
        self._count = len(layers)
        super().__init__(**{str(place): layer for place, layer in enumerate(layers)})

    def __getitem__(self, place: int) -> Any:
        return getattr(self, str(range(self._count)[integer(place)]))

    def forward(self, x: Tensor) -> Tensor:
        for place in range(self._count):
            x = self[place](x)
        return x
