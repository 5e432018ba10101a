"""The lazy tensor. Building one is an ordinary call; reading one is awaited."""

from collections.abc import Sequence
from contextvars import ContextVar
from functools import partial
from math import prod
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from asyncgrad.device import Device, DeviceLike
from asyncgrad.engine.realize import read, realize
from asyncgrad.errors import OutOfRangeError, ShapeError
from asyncgrad.ir import ops, views
from asyncgrad.ir.dtypes import F32, FLOATS, Array, DType, as_dtype, narrow, scalar_dtype
from asyncgrad.ir.node import Node, Op, Shape

Operand: TypeAlias = "Tensor | ArrayLike"
Axes: TypeAlias = int | Sequence[int] | None

# While `jit` traces a function: each tensor that it assigns to, with the node that the tensor had before.
assignments: ContextVar[list[tuple["Tensor", Node]] | None] = ContextVar("assignments", default=None)


class Tensor:
    __slots__ = ("__weakref__", "node")
    __array_ufunc__ = None  # Makes `array + tensor` come here.

    def __init__(
        self, data: ArrayLike, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None
    ) -> None:
        """A copy of `data`. With no device, it goes wherever the tensors it meets are, or else to 'auto'."""
        array = narrow(data, dtype)
        self.node = Node(
            Op.HOST, (), array, array.shape, array.dtype, None, None if device is None else Device.get(device)
        )

    @classmethod
    def of(cls, node: Node) -> Self:
        tensor = cls.__new__(cls)
        tensor.node = node
        return tensor

    @classmethod
    def arange(cls, count: int) -> Self:
        return cls.of(ops.arange((count,)))

    @property
    def shape(self) -> Shape:
        return self.node.shape

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def ndim(self) -> int:
        return len(self.node.shape)

    @property
    def size(self) -> int:
        return self.node.size

    @property
    def device(self) -> Device:
        device: Device = self.node.device or Device.get()
        return device

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape}, dtype={self.dtype}, device={self.device.name!r})"

    # Reading

    async def realize(self) -> Self:
        """Compute it now and keep the values on its device, so that later uses do not compute it again."""
        device = self.device
        node = self.node = ops.placed(self.node, device)
        await device.run(lambda backend: realize(ops.storage(node, backend.widens), backend))
        return self

    async def numpy(self) -> Array:
        device = self.device
        return await device.run(partial(read, ops.placed(self.node, device)))

    async def tolist(self) -> Any:
        return (await self.numpy()).tolist()

    async def item(self) -> Any:
        if self.size != 1:
            raise ShapeError(f"item() needs a tensor of one element, not one of shape {self.shape}")
        return (await self.numpy()).item()

    def to(self, device: DeviceLike) -> "Tensor":
        return Tensor.of(ops.placed(self.node, Device.get(device)))

    def _assign(self, node: Node) -> None:
        """Tensors built from this one earlier keep its old value."""
        if (traced := assignments.get()) is not None:
            traced.append((self, self.node))
        self.node = node

    # Shapes

    def astype(self, dtype: DTypeLike) -> "Tensor":
        return Tensor.of(ops.cast(self.node, as_dtype(dtype)))

    def copy(self) -> "Tensor":
        """The same values. Once realised, they lie in memory in order, as a view's may not."""
        return Tensor.of(ops.copy(self.node))

    def reshape(self, *shape: int) -> "Tensor":
        return Tensor.of(views.reshape(self.node, shape))

    def transpose(self, *order: int) -> "Tensor":
        return Tensor.of(
            views.permute(self.node, [self._axis(axis) for axis in order or range(self.ndim)[::-1]])
        )

    @property
    def T(self) -> "Tensor":
        return self.transpose()

    def swapaxes(self, first: int, second: int) -> "Tensor":
        order = list(range(self.ndim))
        order[self._axis(first)], order[self._axis(second)] = second, first
        return self.transpose(*order)

    def swap_halves(self) -> "Tensor":
        """Exchange the two halves of the last axis, as rotary embeddings do."""
        return Tensor.of(views.swap_halves(self.node))

    def __getitem__(self, key: Any) -> "Tensor":
        if isinstance(key, Tensor):
            return Tensor.of(ops.gather(self.node, key.node))
        keys = list(key) if isinstance(key, tuple) else [key]
        place = keys.index(...) if ... in keys else len(keys)
        keys[place : place + 1] = [slice(None)] * (self.ndim - sum(key not in (None, ...) for key in keys))
        ranges, shape, sizes = [], [], iter(self.shape)
        for key in keys:
            picked = range(1) if key is None else range(next(sizes))[key]
            ranges += (
                [] if key is None else [picked if isinstance(picked, range) else range(picked, picked + 1)]
            )
            shape += [len(picked)] if isinstance(picked, range) else []
        return Tensor.of(views.reshape(views.select(self.node, ranges), tuple(shape)))

    def _axis(self, axis: int) -> int:
        if not -self.ndim <= axis < self.ndim:
            raise OutOfRangeError(f"there is no axis {axis} in shape {self.shape}")
        return axis % self.ndim

    # Arithmetic

    def _operand(self, other: Operand) -> Node:
        if type(other) in (bool, int, float):
            return ops.const(other, scalar_dtype(other, self.dtype))  # type: ignore[arg-type]
        return (other if isinstance(other, Tensor) else Tensor(other)).node

    def _map(self, name: str, *others: Operand) -> "Tensor":
        return Tensor.of(ops.elementwise(name, self.node, *map(self._operand, others)))

    def _rmap(self, name: str, other: Operand) -> "Tensor":
        return Tensor.of(ops.elementwise(name, self._operand(other), self.node))

    def __add__(self, other: Operand) -> "Tensor":
        return self._map("add", other)

    def __radd__(self, other: Operand) -> "Tensor":
        return self._rmap("add", other)

    def __sub__(self, other: Operand) -> "Tensor":
        return self._map("subtract", other)

    def __rsub__(self, other: Operand) -> "Tensor":
        return self._rmap("subtract", other)

    def __mul__(self, other: Operand) -> "Tensor":
        return self._map("multiply", other)

    def __rmul__(self, other: Operand) -> "Tensor":
        return self._rmap("multiply", other)

    def __truediv__(self, other: Operand) -> "Tensor":
        return self._map("divide", other)

    def __rtruediv__(self, other: Operand) -> "Tensor":
        return self._rmap("divide", other)

    def __neg__(self) -> "Tensor":
        return self._map("negative")

    def __and__(self, other: Operand) -> "Tensor":
        return self._map("bitwise_and", other)

    def __lshift__(self, other: Operand) -> "Tensor":
        return self._map("left_shift", other)

    def __rshift__(self, other: Operand) -> "Tensor":
        return self._map("right_shift", other)

    def __lt__(self, other: Operand) -> "Tensor":
        return self._map("less", other)

    def __gt__(self, other: Operand) -> "Tensor":
        return self._rmap("less", other)

    def __matmul__(self, other: "Tensor") -> "Tensor":
        if self.shape[-1] != other.shape[-2]:
            raise ShapeError(f"cannot multiply matrices of shapes {self.shape} and {other.shape}")
        return Tensor.of(ops.matmul(self.node, other.swapaxes(-1, -2).node))

    def maximum(self, other: Operand) -> "Tensor":
        return self._map("maximum", other)

    def clip(self, low: Operand, high: Operand) -> "Tensor":
        return self.maximum(low)._map("minimum", high)

    def round(self) -> "Tensor":
        return self._map("rint")

    def exp(self) -> "Tensor":
        return self._map("exp")

    def rsqrt(self) -> "Tensor":
        return self._map("rsqrt")

    def sin(self) -> "Tensor":
        return self._map("sin")

    def cos(self) -> "Tensor":
        return self._map("cos")

    def tanh(self) -> "Tensor":
        return self._map("tanh")

    def relu(self) -> "Tensor":
        return self.maximum(0)

    def sigmoid(self) -> "Tensor":
        return 1 / (1 + (-self).exp())

    def silu(self) -> "Tensor":
        return self / (1 + (-self).exp())

    def gelu(self, approximate: str = "none") -> "Tensor":
        if approximate == "none":
            return self._map("gelu")
        return self * (self * (1.5957691216 + 0.0713548163 * self * self)).sigmoid()

    # Reductions

    def _reduce(self, name: str, axis: Axes, keepdims: bool) -> "Tensor":
        axes = (
            range(self.ndim) if axis is None else [self._axis(each) for each in np.atleast_1d(axis).tolist()]
        )
        kept = [place for place in range(self.ndim) if place not in axes]
        outer = [self.shape[place] for place in kept]
        rows = self.transpose(*kept, *sorted(axes)).reshape(*outer, prod(self.shape[place] for place in axes))
        shape = [1 if place in axes else size for place, size in enumerate(self.shape)] if keepdims else outer
        return Tensor.of(ops.reduce(name, rows.node)).reshape(*shape)

    def sum(self, axis: Axes = None, *, keepdims: bool = False) -> "Tensor":
        return self._reduce("add", axis, keepdims)

    def max(self, axis: Axes = None, *, keepdims: bool = False) -> "Tensor":
        return self._reduce("maximum", axis, keepdims)

    def min(self, axis: Axes = None, *, keepdims: bool = False) -> "Tensor":
        return self._reduce("minimum", axis, keepdims)

    def mean(self, axis: Axes = None, *, keepdims: bool = False) -> "Tensor":
        total = self.astype(F32).sum(axis, keepdims=keepdims)
        return (total / (self.size // max(total.size, 1))).astype(self.dtype if self.dtype in FLOATS else F32)

    def softmax(self, axis: int = -1) -> "Tensor":
        weights = (self - self.max(axis, keepdims=True)).exp()
        return weights / weights.sum(axis, keepdims=True)
