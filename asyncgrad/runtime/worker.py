"""A device's thread, and how callers on any event loop talk to it.

The thread runs a private asyncio loop that owns all of the device's state. Callers only post work and wait,
so cancelling one can never strand another.
"""

import asyncio
import atexit
import contextlib
import contextvars
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any

import anyio
import anyio._backends._asyncio  # Or the first call would import it, and hold up its loop for 20 ms.
import anyio.lowlevel

from asyncgrad.errors import ClosedError, UsageError
from asyncgrad.runtime.executor import Executor, join_late_threads

THREADS = min((os.cpu_count() or 1) + 4, 32)  # For blocking work, as asyncio would choose.
EXIT_GRACE = 3.0  # Seconds that the interpreter's exit waits for a device, whose driver may hang.

_exiting = threading.Event()
_local = threading.local()
_serving: dict[threading.Thread, Callable[[], None]] = {}  # Each worker's thread, and what stops it.
_unhurried = weakref.WeakSet[threading.Thread]()


class Inbox:
    """Runs callbacks on one event loop, from any thread. A burst of them costs a single wake-up."""

    def __init__(self, loop: Any) -> None:
        self.loop = loop  # An asyncio loop, or a trio token.
        self._wake = getattr(loop, "call_soon_threadsafe", None) or loop.run_sync_soon
        self._callbacks: deque[Callable[[], object]] = deque()
        self._awake = False

    @classmethod
    def current(cls) -> "Inbox":
        loop = anyio.lowlevel.current_token().native_token
        inbox: Inbox | None = getattr(_local, "inbox", None)
        if inbox is None or inbox.loop is not loop:
            inbox = _local.inbox = cls(loop)
        return inbox

    def post(self, callback: Callable[[], object]) -> None:
        self._callbacks.append(callback)
        if not self._awake:
            self._rouse()

    def _rouse(self) -> None:
        self._awake = True
        with contextlib.suppress(RuntimeError):  # The loop is closed, so nobody is waiting.
            self._wake(self._drain)

    def _drain(self) -> None:
        self._awake = False
        try:
            for _ in range(len(self._callbacks)):
                self._callbacks.popleft()()
        except BaseException:  # Such as KeyboardInterrupt. The other callers must still hear.
            self._rouse()
            raise


class Reply[T]:
    """One answer, awaited on the loop that made this and given from any thread. The first one stands."""

    __slots__ = ("_error", "_event", "_inbox", "_value", "done")
    _value: T

    def __init__(self) -> None:
        self._event, self._inbox = anyio.Event(), Inbox.current()
        self._error: BaseException | None = None
        self.done = False

    def set(self, value: T) -> None:
        if not self.done:
            self._value, self.done = value, True
            self._inbox.post(self._event.set)

    def fail(self, error: BaseException) -> None:
        if not self.done:
            self._error, self.done = error, True
            self._inbox.post(self._event.set)

    async def wait(self) -> T:
        await self._event.wait()
        if self._error is None:
            return self._value
        try:
            raise self._error
        finally:
            self._error = None  # The traceback holds this frame: a cycle would keep buffers alive.


class Worker:
    """A daemon thread that sleeps when idle, and ends once nothing refers to it."""

    def __init__(self, name: str) -> None:
        self._loop = asyncio.SelectorEventLoop()  # Not the app's choice of loop: uvloop's timers are coarse.
        self._loop.set_default_executor(Executor(THREADS, name))
        self._inbox = Inbox(self._loop)
        self._pid = os.getpid()
        self._calls: set[asyncio.Task[Any]] = set()
        stopping = asyncio.Event()
        self._thread = threading.Thread(target=_serve, args=(self._loop, stopping), name=name, daemon=True)
        _serving[self._thread] = stop = partial(self._inbox.post, stopping.set)
        self._thread.start()
        weakref.finalize(self, stop).atexit = False
        if _exiting.is_set():  # Checked last, so that the exit either knows of this thread or refuses it.
            raise ClosedError("no device can open, because the interpreter is exiting")

    def check(self) -> None:
        """Raises if the thread is gone, since whoever waited for it would hang."""
        if os.getpid() != self._pid:
            raise UsageError(
                "this device was opened before the process forked, and cannot be used in the child; "
                "load models after forking, or use the 'spawn' start method"
            )
        if self._thread not in _serving:
            raise ClosedError("this device has shut down, because the interpreter is exiting")

    def post(self, callback: Callable[[], object]) -> None:
        """Run a callback, which must not raise, on the thread."""
        self.check()
        self._inbox.post(callback)

    def clean_up(self, callback: Callable[[], object]) -> None:
        """Like `post`, for `finally` blocks and finalizers: it does nothing if the thread is gone."""
        with contextlib.suppress(UsageError):
            self.post(callback)

    async def call[T](self, work: Callable[[], Coroutine[Any, Any, T]], *, cancellable: bool = True) -> T:
        """Await `work()` on the thread.

        A cancelled caller returns at once. The work is cancelled too, unless it is not `cancellable`.
        """
        if threading.current_thread() is self._thread and os.getpid() == self._pid:
            return await work()
        reply: Reply[T] = Reply()
        started: list[asyncio.Task[T]] = []

        def start() -> None:
            started.append(self._loop.create_task(work(), context=contextvars.Context()))
            self._calls.add(started[0])
            started[0].add_done_callback(finish)

        def finish(task: "asyncio.Task[T]") -> None:
            self._calls.discard(task)
            started.clear()
            if task.cancelled():
                reply.fail(ClosedError("the device was closed during this call"))
            elif error := task.exception():
                reply.fail(error)
            else:
                reply.set(task.result())

        self.post(start)
        try:
            return await reply.wait()
        finally:
            if cancellable and not reply.done:
                self.clean_up(lambda: [task.cancel() for task in started])


def ignore_outcome(future: "asyncio.Future[Any]") -> None:
    """Keeps asyncio from logging an error whose caller has gone away."""
    if not future.cancelled():
        future.exception()


async def shielded[T](future: "asyncio.Future[T]") -> T:
    """Like `asyncio.shield`, which in Python 3.14 logs an error that comes after its caller was cancelled."""
    if not future.done():
        done = asyncio.Event()  # `asyncio.wait` leaves a cancelled task in a cycle, with all its buffers.
        future.add_done_callback(lambda _: done.set())
        await done.wait()
    return future.result()


def on_stop(cleanup: Callable[[], Awaitable[None]], *, always_ends: bool = False) -> None:
    """On a worker's thread: await `cleanup()` when the worker is dropped, or the interpreter exits.

    If it `always_ends`, the exit waits for it however long it takes.
    """
    if always_ends:
        _unhurried.add(threading.current_thread())
    vars(_local).setdefault("cleanups", []).append(cleanup)


def _serve(loop: asyncio.AbstractEventLoop, stopping: asyncio.Event) -> None:
    with contextlib.closing(loop):
        loop.run_until_complete(_run_until(stopping))
    del _serving[threading.current_thread()]


async def _run_until(stopping: asyncio.Event) -> None:
    # Held by this frame too, so that a forked child, which drops `_local`, never tears a driver down.
    cleanups: list[Callable[[], Awaitable[None]]] = vars(_local).setdefault("cleanups", [])
    await stopping.wait()
    for cleanup in cleanups:
        await cleanup()
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)


@atexit.register
def _stop_all() -> None:
    """A thread that is inside a driver or BLAS while the process ends can crash it."""
    _exiting.set()
    serving, deadline = _serving.copy(), time.monotonic() + EXIT_GRACE
    for stop in serving.values():
        stop()
    for thread in serving:
        thread.join(None if thread in _unhurried else max(deadline - time.monotonic(), 0))
    join_late_threads()
