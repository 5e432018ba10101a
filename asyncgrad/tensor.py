"""The lazy tensor. Building one is an ordinary call; reading one is awaited.

This file makes, reads and assigns tensors. Their other methods are in `asyncgrad.methods`.
"""

import asyncio
import copy
from contextvars import ContextVar
from functools import partial
from typing import Any, NoReturn, Self

import anyio.lowlevel
from numpy.typing import DTypeLike

from asyncgrad.device import Device, DeviceLike
from asyncgrad.engine.realize import read, realize
from asyncgrad.errors import InputError, ShapeError, UsageError
from asyncgrad.ir import ops
from asyncgrad.ir.dtypes import Array, as_dtype
from asyncgrad.ir.node import Node
from asyncgrad.methods.base import Operand as Operand
from asyncgrad.methods.reductions import Reductions

# While `jit` traces a function: each tensor that it assigns to, with the node that the tensor had before.
assignments: ContextVar[list[tuple["Tensor", Node]] | None] = ContextVar("assignments", default=None)


class Tensor(Reductions):
    __slots__ = ()
    __array_ufunc__ = None  # Makes `array + tensor` come here.

    def __init__(
        self, data: Operand, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None
    ) -> None:
        """A copy of `data`. With no device, it goes wherever the tensors it meets are, or else to 'auto'."""
        home = None if device is None else Device.get(device)
        if isinstance(data, Tensor):
            node = data.node if dtype is None else ops.cast(data.node, as_dtype(dtype))
            self.node = node if home is None else ops.placed(node, home)
        else:
            self.node = ops.host(data, dtype, home)

    @classmethod
    def of(cls, node: Node) -> Self:
        tensor = cls.__new__(cls)
        tensor.node = node
        return tensor

    def _new(self, node: Node) -> Any:
        return Tensor.of(node)  # Not a subclass: what is computed from a parameter is no parameter.

    @classmethod
    def arange(cls, count: int) -> Self:
        return cls.of(ops.arange((count,)))

    @property
    def device(self) -> Device:
        device: Device = self.node.device or Device.get()
        return device

    def to(self, device: DeviceLike) -> "Tensor":
        return Tensor.of(ops.placed(self.node, Device.get(device)))

    def _assign(self, node: Node) -> None:
        """Tensors built from this one earlier keep its old value."""
        if (traced := assignments.get()) is not None:
            traced.append((self, self.node))
        self.node = node

    def __deepcopy__(self, _: object) -> Self:
        return copy.copy(self)  # A node's values never change, so two tensors can share one.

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

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        """`np.asarray(tensor)`, the blocking read for scripts."""
        if copy is False:
            raise InputError("a tensor's values cannot be read without a copy")
        if _in_event_loop():
            raise UsageError(
                "reading a tensor as an array would block the event loop; use `await tensor.numpy()`, "
                "or asyncgrad.stack() to join tensors"
            )
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:  # Leaves the thread's loop alone.
            return runner.run(self.numpy()).astype(dtype or self.dtype, copy=False)

    def __bool__(self) -> NoReturn:
        raise UsageError(
            "a tensor is lazy, so it cannot act as a Python bool or number; "
            "use `await tensor.item()`, or where() to choose between tensors"
        )

    __float__ = __int__ = __bool__


def _in_event_loop() -> bool:
    try:
        anyio.lowlevel.current_token()
    except RuntimeError:
        return False
    return True
