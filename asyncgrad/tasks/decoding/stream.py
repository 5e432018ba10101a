"""The caller's side of one request: its pieces as they come, and its end."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Self

import anyio.lowlevel

from asyncgrad.errors import ClosedError, UsageError, own_copy
from asyncgrad.runtime.worker import Reply, Worker
from asyncgrad.tasks.decoding import sequence as decoding
from asyncgrad.tasks.decoding.scheduler import Scheduler
from asyncgrad.tasks.decoding.sequence import RESUME_AT, Completion
from asyncgrad.tasks.threads import in_thread


class Stream:
    """An async iterator of text. Closing it, dropping it or cancelling a read ends its request."""

    def __init__(
        self,
        worker: Worker,
        scheduler: Scheduler,
        build: Callable[[], tuple[decoding.Sequence, int]],
        keeps_pieces: bool = True,
    ) -> None:
        self._worker, self._scheduler = worker, scheduler
        self._build, self._keeps_pieces = build, keeps_pieces
        self._sequence: decoding.Sequence | None = None
        self._unread: deque[str] = deque()
        self._closed = self._busy = False

    @property
    def result(self) -> Completion:
        """What `generate` would have returned, once the stream has been read to its end."""
        outcome = self._sequence and self._sequence.outcome
        if not isinstance(outcome, Completion):
            raise UsageError("this stream did not run to its end, so it has no result")
        return outcome

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        if self._busy:
            raise UsageError("another task is already reading this stream")
        self._busy = True
        try:
            return await self._next()
        except BaseException:
            self._end()
            raise
        finally:
            self._busy = False

    async def _next(self) -> str:
        if self._closed:
            raise StopAsyncIteration
        sequence = self._sequence or await self._start()
        if self._unread:  # A reader that lags must still let other tasks, and timeouts, have their turn.
            await anyio.lowlevel.checkpoint()
        while not self._unread:
            waiter: Reply[None] = Reply()
            sequence.waiter = waiter  # Set before looking, so that no news can slip between.
            outcome = sequence.outcome
            if self._unread:
                break
            if outcome:
                raise own_copy(outcome) if isinstance(outcome, Exception) else StopAsyncIteration
            self._worker.check()
            await waiter.wait()
        piece = self._unread.popleft()
        if len(self._unread) == RESUME_AT:
            self._worker.post(partial(self._scheduler.resume, sequence))
        return piece

    async def _start(self) -> decoding.Sequence:
        if self._sequence is None:
            self._worker.check()
            with self._scheduler.place() as place:
                sequence, needed = await in_thread(self._build)
                if self._closed:
                    raise ClosedError("this stream was closed")
                sequence.unread = self._unread if self._keeps_pieces else None
                self._sequence = sequence
                accepted: Reply[None] = Reply()

                def add(scheduler: Scheduler = self._scheduler) -> None:
                    scheduler.add(sequence, needed, place)
                    if isinstance(sequence.outcome, Exception):
                        accepted.fail(own_copy(sequence.outcome))
                    accepted.set(None)

                self._worker.post(add)
                await accepted.wait()
        return self._sequence

    def _end(self) -> None:
        sequence, self._closed = self._sequence, True
        if sequence and not sequence.outcome:
            error = ClosedError("this stream was closed")
            self._worker.clean_up(partial(self._scheduler.remove, sequence, error))

    async def aclose(self) -> None:
        """End the request, and wait until its memory is free."""
        running = self._sequence and not self._sequence.outcome
        self._end()
        if running:
            done: Reply[None] = Reply()
            self._worker.post(partial(done.set, None))
            await done.wait()

    async def __aenter__(self) -> Self:
        try:
            await self._start()
        except BaseException:
            self._end()
            raise
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, Exception | None):
            await self.aclose()
        else:  # A cancelled caller must not wait for the step that the device is busy with.
            self._end()

    def __del__(self) -> None:
        if not self._closed:
            self._end()
