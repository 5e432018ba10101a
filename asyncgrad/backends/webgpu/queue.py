"""Batch commands into few submits, and learn when they finish without ever blocking."""

import asyncio
import contextlib
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import wgpu

from asyncgrad.backends.webgpu import native
from asyncgrad.errors import AsyncgradError, DeviceLostError, own_copy
from asyncgrad.runtime.buffer import Buffer
from asyncgrad.runtime.worker import ignore_outcome

# How a wait is spent, by its age in seconds: spinning, then in short naps, then on the loop's timer.
SPIN_UNTIL, NAP_UNTIL, NAP, TICK = 1e-3, 50e-3, 30e-6, 1e-3
TURN = 100e-6  # The longest that polling keeps the device's loop to itself.
PATIENCE = 600.0  # A GPU that has faulted may just go quiet. No slow one is quiet for this many seconds.


class Queue:
    def __init__(self, device: Any, on_lost: Callable[[AsyncgradError], None], can_stall: bool) -> None:
        self.device, self._on_lost, self._can_stall = device, on_lost, can_stall
        self.borrowed = False  # Whether the device is an app's, which may destroy it.
        self.external: weakref.WeakSet[Buffer] = weakref.WeakSet()  # An app's buffers that tensors show.
        self._loop = asyncio.get_running_loop()
        self._commands: list[Any] = []
        self._encoder: native.Encoder | None = None
        self._flush_due = self._polling = False
        self._last_heard = 0.0
        self._waiting: dict[asyncio.Future[Any], tuple[float, Callable[[], Any]]] = {}
        self._finished: deque[tuple[asyncio.Future[Any], bool]] = deque()

    @property
    def encoder(self) -> native.Encoder:
        """What is recorded here is submitted by the next turn of the loop."""
        if self._encoder is None:
            self._encoder = native.Encoder(self.device)
            self.flush_soon()
        return self._encoder

    def add(self, commands: Any) -> None:
        """Queue a finished command buffer."""
        self._close_encoder()
        self._commands.append(commands)
        self.flush_soon()

    def flush_soon(self) -> None:
        if not self._flush_due:
            self._flush_due = True
            self._loop.call_soon(self._flush_later)

    def flush(self, even_if_empty: bool = False) -> None:
        self._close_encoder()
        commands, self._commands = self._commands, []
        if commands or even_if_empty:
            if self.borrowed:  # This raises on a destroyed device, where a submit would abort.
                self.guarded(native.Encoder(self.device).finish)
            if self.external and any(native.is_destroyed(buffer.handle) for buffer in self.external):
                self._on_lost(error := DeviceLostError("a buffer was destroyed after from_wgpu(copy=False)"))
                raise error
            self.guarded(native.submit, self.device, commands)

    def guarded[T](self, call: Callable[..., T], *args: Any) -> T:
        """Queued work is shared by every caller, so losing any of it fails the whole device."""
        try:
            return call(*args)
        except wgpu.GPUError as cause:
            self._on_lost(error := DeviceLostError(f"the GPU failed: {cause}"))
            raise error from cause

    def wait[T](
        self, start: Callable[[Callable[[bool], None]], None], then: Callable[[], T]
    ) -> "asyncio.Future[T]":
        """`start` asks wgpu for a callback. `then` runs after it, even if the future was cancelled."""
        future: asyncio.Future[T] = self._loop.create_future()
        future.add_done_callback(ignore_outcome)
        self._waiting[future] = time.perf_counter(), then
        start(lambda succeeded: self._finished.append((future, succeeded)))
        if not self._polling:
            self._polling = True
            self._loop.call_soon(self._poll)
        return future

    def abandon(self, error: AsyncgradError) -> None:
        self._encoder, self._commands = None, []
        for future in self._waiting:
            if not future.done():
                future.set_exception(own_copy(error))

    async def drain(self) -> None:
        """Wait for every callback that is due, since wgpu keeps the device alive until then."""
        while self._waiting:
            await asyncio.sleep(TICK)

    def _close_encoder(self) -> None:
        if encoder := self._encoder:
            self._encoder = None
            self._commands.append(self.guarded(encoder.finish))

    def _flush_later(self) -> None:
        self._flush_due = False
        with contextlib.suppress(DeviceLostError):  # Every waiter has been told.
            self.flush()

    def _poll(self) -> None:
        started = now = time.perf_counter()
        age = now - next(iter(self._waiting.values()))[0]
        native.poll(self.device)
        while not self._finished and age < NAP_UNTIL and now - started < TURN:
            # With more work queued, the GPU stays busy during a nap.
            if age > SPIN_UNTIL or len(self._waiting) > 1:
                time.sleep(NAP)
            native.poll(self.device)
            now = time.perf_counter()
        while self._finished:
            self._last_heard = now
            self._finish(*self._finished.popleft())
        if self._can_stall and min(age, now - self._last_heard) > PATIENCE:
            self._on_lost(DeviceLostError(f"the GPU has not answered for {PATIENCE:g} seconds"))
            self._waiting.clear()
        self._polling = bool(self._waiting)
        if self._polling and age < NAP_UNTIL:
            self._loop.call_soon(self._poll)
        elif self._polling:
            self._loop.call_later(TICK, self._poll)

    def _finish(self, future: "asyncio.Future[Any]", succeeded: bool) -> None:
        _, then = self._waiting[future]
        if not succeeded:
            self._on_lost(
                DeviceLostError("the GPU failed before its work was done; its driver may have reset")
            )
        else:
            try:
                result = then()
                if not future.done():
                    future.set_result(result)
            except Exception as error:  # Every other caller depends on the polling going on.
                self._on_lost(DeviceLostError(f"reading from the GPU failed: {error!r}"))
        del self._waiting[future]
