"""What every task shares: how it is closed, and how its calls fail."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import wraps
from typing import Any, Protocol, Self

import anyio

from asyncgrad.errors import (
    AsyncgradError,
    ClosedError,
    OverloadedError,
    UsageError,
)
from asyncgrad.tasks.loader import Loader

MAX_WAITING = 65536  # Unfinished calls to one model, unless `max_waiting` says otherwise.


class Engine(Protocol):
    max_waiting: int

    def close(self) -> None:
        """On the device's thread: fail every call in flight with `closed()`, and drop all device memory."""


def closed() -> ClosedError:
    return ClosedError("this model is closed; load it again to use it")


def overloaded(limit: int) -> OverloadedError:
    return OverloadedError(
        f"too many requests are waiting for this model (max_waiting is {limit:,}); retry later"
    )


def _keeping_nothing[T](load: Callable[..., Awaitable[T]]) -> Callable[..., Awaitable[T]]:
    """The traceback of a failed load would hold its weights, just when the caller tries a smaller model."""

    @wraps(load)
    async def guarded(*args: Any, **options: Any) -> T:
        try:
            return await load(*args, **options)
        except (AsyncgradError, anyio.get_cancelled_exc_class()) as error:
            error.__traceback__ = None
            raise

    return guarded


class Task:
    """Any number of tasks, threads and event loops may share one, and any of them may close it."""

    def __new__(cls, loader: object = None, *_: object, **__: object) -> Self:
        if not isinstance(loader, Loader):
            raise UsageError(f"use `await {cls.__name__}.load(source)` to make one")
        return super().__new__(cls)

    def __init__(self, loader: Loader, engine: Engine) -> None:
        self.device, self.revision = loader.device, loader.checkpoint.revision
        self._name, self._engine = loader.checkpoint.name, engine
        engine.max_waiting = loader.max_waiting or engine.max_waiting

    def __init_subclass__(cls) -> None:
        if load := vars(cls).get("load"):
            setattr(cls, "load", classmethod(_keeping_nothing(load.__func__)))  # noqa: B010

    async def aclose(self) -> None:
        """Free the model's memory. Calls in flight raise ClosedError. The device stays open."""

        async def close() -> None:
            self._engine.close()
            await asyncio.sleep(0)  # The steps that it cancelled let go on the loop's next turn.

        await self.device.worker.call(close, cancellable=False)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._name} on {self.device.name}>"
