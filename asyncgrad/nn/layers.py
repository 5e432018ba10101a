"""The common layers. Each computes in f32, however its weights are stored."""

from asyncgrad.errors import ShapeError
from asyncgrad.functional import layer_norm, rms_norm
from asyncgrad.ir import ops
from asyncgrad.ir.dtypes import F32
from asyncgrad.nn.module import Module, parameter
from asyncgrad.nn.precision import compressed
from asyncgrad.tensor import Tensor


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T, for a weight of any size."""
    if x.shape[-1:] != weight.shape[1:]:
        raise ShapeError(f"an input of shape {x.shape} does not fit a weight of shape {weight.shape}")
    rows = x.astype(F32).reshape(-1, x.shape[-1])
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
    def __init__(self, num_embeddings: int, embedding_dim: int) -> None:
        self.weight = parameter(num_embeddings, embedding_dim)

    def stored(self, parameter: Tensor, values: Tensor, dtype: str | None) -> Tensor:
        return compressed(
            values, "int8" if dtype == "int4" else dtype
        )  # Four bits here cost the most accuracy.

    def forward(self, ids: Tensor) -> Tensor:
        return Tensor.of(ops.gather(self.weight.node, ids.node)).astype(F32)

    def as_linear(self, x: Tensor) -> Tensor:
        """The output layer of a model that ties it to its embedding."""
        return linear(x, self.weight)


class LayerNorm(Module):
    def __init__(self, normalized_shape: int, eps: float = 1e-5, bias: bool = True) -> None:
        self.eps = eps
        self.weight = parameter(normalized_shape)
        self.bias = parameter(normalized_shape) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        scaled = layer_norm(x.astype(F32), self.eps) * self.weight
        return scaled if self.bias is None else scaled + self.bias


class RMSNorm(Module):
    def __init__(self, normalized_shape: int, eps: float = 2**-23) -> None:
        self.eps = eps
        self.weight = parameter(normalized_shape)

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x.astype(F32), self.eps) * self.weight
