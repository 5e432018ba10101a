"""Blocking work, kept off the caller's event loop."""

from collections.abc import Callable

import anyio.lowlevel
import anyio.to_thread

THREADS = 16  # For the blocking work of one event loop's calls.

_limiter = anyio.lowlevel.RunVar[anyio.CapacityLimiter]("asyncgrad threads")


async def in_thread[T](work: Callable[[], T]) -> T:
    """A cancelled caller returns at once, and the thread's result is dropped."""
    # Not anyio's default limiter: a web app's sync endpoints can hold all of that while they wait for us.
    if (limiter := _limiter.get(None)) is None:
        _limiter.set(limiter := anyio.CapacityLimiter(THREADS))
    return await anyio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=limiter)
