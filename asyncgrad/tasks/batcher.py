"""Share device steps among concurrent calls. A lone call waits for nobody, and a huge one starves nobody."""

import asyncio
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np

from asyncgrad.device import Device
from asyncgrad.errors import InputError, OutOfMemoryError, own_copy
from asyncgrad.ir.dtypes import F32, Array
from asyncgrad.runtime.worker import Reply
from asyncgrad.tasks.task import MAX_WAITING, closed, overloaded


class Job[Prepared](Protocol):
    """How a task turns each item into one row of floats."""

    width: int  # Of a row.
    budget: int  # The cost of one full step.

    def cost(self, item: object) -> int:
        """A quick guess, which must not fail whatever the item is."""

    def is_quick(self, items: Sequence[object]) -> bool:
        """Whether preparing them takes less time than a trip to another thread."""

    def prepare(self, items: Sequence[object], options: Sequence[Any]) -> Sequence[Prepared | Exception]:
        """Check and convert items, each with the options of its call. A bad item gives its error."""

    async def run(self, prepared: Sequence[Prepared]) -> Array:
        """On the device's thread: a row for each."""


class Request:
    def __init__(self, items: Sequence[object], options: object, width: int, listed: bool) -> None:
        self.items, self.options, self.listed = items, options, listed
        self.rows = np.empty((len(items), width), F32)
        self.taken = self.answered = 0
        self.reply: Reply[Array] = Reply()


class Batcher[Prepared]:
    max_waiting = MAX_WAITING

    def __init__(self, device: Device, job: Job[Prepared]) -> None:
        self._device, self._width = device, job.width
        self._job: Job[Prepared] | None = job
        # With several steps under way, one is prepared while another runs.
        self._most_steps = 4 if device.backend.is_gpu else 2
        self._steps: set[asyncio.Task[None]] = set()
        self._queue: deque[Request] = deque()
        self._open: set[Request] = set()

    async def __call__(self, items: Sequence[object], options: object = None, listed: bool = True) -> Array:
        """The rows for `items`. If they are `listed`, the error of a bad one gives its index."""
        request = Request(items, options, self._width, listed)
        self._device.worker.post(partial(self._add, request))
        try:
            return await request.reply.wait()
        finally:
            if not request.reply.done:
                self._device.worker.clean_up(partial(self._end, request))

    def close(self) -> None:
        self._job = None
        for request in list(self._open):
            self._end(request, closed())
        self._queue.clear()
        while self._steps:
            self._steps.pop().cancel()

    def _add(self, request: Request) -> None:
        if self._job is None:
            request.reply.fail(closed())
        elif len(self._open) >= self.max_waiting:
            request.reply.fail(overloaded(self.max_waiting))
        elif not request.items:
            request.reply.set(request.rows)
        else:
            self._open.add(request)
            self._queue.append(request)
            self._start_step()

    def _end(self, request: Request, error: BaseException | None = None) -> None:
        self._open.discard(request)
        if error:
            request.reply.fail(error)

    def _start_step(self) -> None:
        if self._job and self._queue and len(self._steps) < self._most_steps:
            self._steps.add(asyncio.create_task(self._work(self._job)))

    async def _work(self, job: Job[Prepared]) -> None:
        try:
            while taken := self._take(job):
                self._start_step()
                try:
                    await self._step(job, taken)
                except Exception as error:
                    for request, _ in taken:
                        self._end(request, own_copy(error))
        finally:
            self._steps.discard(asyncio.current_task())

    def _take(self, job: Job[Prepared]) -> list[tuple[Request, int]]:
        """One item from each request in turn, until the step is full."""
        taken: list[tuple[Request, int]] = []
        left = job.budget
        while self._queue:
            request = self._queue[0]
            if request in self._open:
                try:
                    left -= job.cost(request.items[request.taken])
                except Exception:  # It goes alone, and preparing it says what is wrong.
                    left = -1
                if left < 0 and taken:
                    break
                taken.append((request, request.taken))
                request.taken += 1
                if request.taken < len(request.items):
                    self._queue.append(request)
            self._queue.popleft()
        return taken

    async def _step(self, job: Job[Prepared], taken: list[tuple[Request, int]]) -> None:
        items = [request.items[place] for request, place in taken]
        prepare = partial(_prepare, job, items, [request.options for request, _ in taken])
        outcomes = prepare() if job.is_quick(items) else await asyncio.to_thread(prepare)
        ready = []
        for (request, place), outcome in zip(taken, outcomes, strict=True):
            if isinstance(outcome, InputError) and request.listed:
                outcome = type(outcome)(f"item {place}: {outcome}")
            if isinstance(outcome, Exception):
                self._end(request, outcome)
            elif request in self._open:
                ready.append((request, place, outcome))
        if ready:
            rows = await self._run(job, [prepared for _, _, prepared in ready])
            for (request, place, _), row in zip(ready, rows, strict=True):
                request.rows[place] = row
                request.answered += 1
                if request.answered == len(request.items):
                    self._end(request)
                    request.reply.set(request.rows)

    async def _run(self, job: Job[Prepared], prepared: list[Prepared]) -> Array:
        """When memory is short, wait for other reads to end, and go on in halves."""
        backend = self._device.backend
        while True:
            try:
                return await job.run(prepared)
            except OutOfMemoryError:
                if len(prepared) == 1 and not backend.allocator.staging:
                    raise
            await backend.synchronize()
            if half := len(prepared) // 2:
                return np.concatenate(
                    [await self._run(job, part) for part in (prepared[:half], prepared[half:])]
                )


def _prepare[Prepared](
    job: Job[Prepared], items: list[object], options: list[object]
) -> Sequence[Prepared | Exception]:
    """An item that fails in a way the job did not foresee must still fail alone."""
    try:
        return job.prepare(items, options)
    except Exception as error:
        if len(items) == 1:
            return [error.with_traceback(None)]
    return [_prepare(job, [item], [chosen])[0] for item, chosen in zip(items, options, strict=True)]
