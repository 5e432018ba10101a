"""Decide who is in each step. Sequences join and leave between steps, and the oldest come first."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Self

import numpy as np

from asyncgrad.engine.realize import realize
from asyncgrad.errors import AsyncgradError, OutOfMemoryError, own_copy
from asyncgrad.ir.dtypes import I32, Array
from asyncgrad.nn import Module
from asyncgrad.nn.paged import PAGE
from asyncgrad.runtime.backend import Backend
from asyncgrad.runtime.buffer import STAGING, Buffer
from asyncgrad.tasks.decoding.pages import PagePool, pages_for
from asyncgrad.tasks.decoding.sequence import Sequence
from asyncgrad.tasks.decoding.step import HISTORY, MAX_SEQUENCES, Feed, Step
from asyncgrad.tasks.loader import Loader
from asyncgrad.tasks.task import MAX_WAITING, closed, overloaded
from asyncgrad.tensor import Tensor

GPU_SIZES = (1, 8, 64, 512, 2048)  # Tokens in a step. Each size has kernels that suit it.
OTHER_SIZES = (1, 64)
CPU_SIZES = (64, 256)  # NumPy works on the live rows alone.
SHARED_CHUNK = 512  # Of a prompt, while others are decoding.
RETRY = 5e-3  # Seconds between looks at memory that another model is using.


class Scheduler:
    max_waiting = MAX_WAITING

    def __init__(self, backend: Backend, steps: list[Step], pool: PagePool, history: Buffer) -> None:
        self._allocator, self._steps, self._pool, self._history = backend.allocator, steps, pool, history
        self._ahead = HISTORY - 1 if backend.is_gpu else 1 if backend.widens else 2  # Steps under way.
        self._retry: asyncio.TimerHandle | None = None
        self._sequences: dict[Sequence, None] = {}  # In order of arrival. Only the first can have pages.
        self._stalled: set[Sequence] = set()  # Waiting for their readers.
        self._arriving: set[object] = set()  # The places of requests that are still being tokenised.
        self._flying: deque[tuple[list[tuple[int, Sequence]], asyncio.Future[Array]]] = deque()
        self._launched = 0
        self._prompts_next = True
        self._due = False

    @classmethod
    async def start(cls, loader: Loader, model: Module, context: int, backend: Backend) -> Self:
        pool = PagePool(loader.device, model.cache_shape)
        history = Tensor(np.zeros(HISTORY * MAX_SEQUENCES, I32), device=loader.device).node
        await realize([history], backend)
        record = partial(Step.record, loader.device, model, pool, history, context)
        sizes = GPU_SIZES if backend.is_gpu else CPU_SIZES if backend.widens else OTHER_SIZES
        steps = await loader.record(sorted({*sizes, 1, 8}) if backend.allocator.limit else sizes, 1, record)
        pool.reserve(context)
        return cls(backend, list(steps.values()), pool, history.buffer)

    @contextlib.contextmanager
    def place(self) -> Iterator[object]:
        """On any thread: hold a place until `add`, so that a flood is refused before it is tokenised."""
        if len(self._arriving) + len(self._sequences) + len(self._stalled) >= self.max_waiting:
            raise overloaded(self.max_waiting)
        self._arriving.add(place := object())
        try:
            yield place
        finally:
            self._arriving.discard(place)

    def add(self, sequence: Sequence, needed: int, place: object) -> None:
        """Take on a sequence, unless `needed` tokens of it could not fit even if it were alone."""
        self._arriving.discard(place)
        if not self._steps:
            sequence.end(closed())
        elif pages_for(needed) > self._pool.size and pages_for(needed) > self._pool.capacity:
            sequence.end(self._too_long(needed))
        else:
            self._sequences[sequence] = None
            self.wake()

    def resume(self, sequence: Sequence) -> None:
        """Its reader has caught up. It goes last, so that a slow reader displaces nobody."""
        if sequence in self._stalled:
            self._stalled.remove(sequence)
            self._sequences[sequence] = None
            self.wake()

    def remove(self, sequence: Sequence, error: Exception | None = None) -> None:
        self._stalled.discard(sequence)
        if sequence in self._sequences:
            del self._sequences[sequence]
            self._pause(sequence)
            self._pool.refused = False  # Worth another try, though not at every step.
            self.wake()
        if error:
            sequence.end(error)

    def wake(self) -> None:
        """Launch on the next turn of the loop, so that everyone who arrives together shares a step."""
        if not self._due:
            self._due = True
            asyncio.get_running_loop().call_soon(self._advance)

    def close(self) -> None:
        self._fail(closed())
        self._steps, self._history = [], Buffer(0)
        self._pool.on_resize.clear()
        self._pool.shrink()

    def _fail(self, error: Exception) -> None:
        for sequence in [*self._sequences, *self._stalled]:
            self.remove(sequence, own_copy(error))
        # A step that failed may have left its pages and its tokens unwritten.
        self._pool.forget()
        if self._steps:
            with contextlib.suppress(AsyncgradError):
                self._allocator.copyin(self._history, 0, np.zeros(HISTORY * MAX_SEQUENCES, I32))

    def _wake_later(self) -> None:
        if self._retry:
            self._retry.cancel()
        self._retry = asyncio.get_running_loop().call_later(RETRY, self.wake)

    def _advance(self) -> None:
        self._due = False
        if not self._sequences or len(self._flying) >= self._ahead:
            return
        try:
            if self._allocator.limit and self._allocator.room(STAGING) < MAX_SEQUENCES * I32.itemsize:
                self._wake_later()  # Other reads have all the staging memory for a moment.
            elif feeds := self._choose():
                self._launch(feeds)
                self.wake()
        except Exception as error:
            self._fail(error)

    def _choose(self) -> list[Feed]:
        """Prompts and decoding take turns, so that neither holds the other up."""
        active = list(islice(self._sequences, MAX_SEQUENCES))
        decoding = [each for each in active if each.pages and each.length - each.fed == 1]
        prompts = [each for each in active if not each.pages or each.length - each.fed > 1]
        small = [step for step in self._steps if step.tokens <= MAX_SEQUENCES][-1]
        large = [step for step in self._steps if step.tokens <= SHARED_CHUNK or not decoding][-1]
        turns = [(prompts, large), (decoding, small)]
        for sequences, step in turns if self._prompts_next else turns[::-1]:
            if feeds := self._fill(sequences, step):
                self._prompts_next = sequences is decoding
                return feeds
        return []

    def _fill(self, sequences: list[Sequence], step: Step) -> list[Feed]:
        feeds: list[Feed] = []
        tokens, pages, admitting = step.tokens, step.pages, True
        for sequence in sequences:
            if not tokens or len(feeds) == step.sequences or pages_for(sequence.length) > pages:
                break
            if sequence.ready and (admitting or sequence.pages):
                if not self._give_pages(sequence):
                    admitting = False  # No newcomer may take the memory that it waits for.
                    continue
                feeds.append(Feed(sequence, sequence.fed, min(sequence.length - sequence.fed, tokens)))
                sequence.fed += feeds[-1].tokens
                self._publish(sequence)
                tokens, pages = tokens - feeds[-1].tokens, pages - pages_for(sequence.fed)
        return feeds

    def _give_pages(self, sequence: Sequence) -> bool:
        """Pages for every token that it has. One that is under way may pause newer ones for them."""
        pool, newcomer = self._pool, not sequence.pages
        if newcomer:  # The last token is always fed again, for its logits.
            sequence.pages, sequence.serial = pool.match(sequence.tokens[:-1])
            sequence.published, sequence.fed = len(sequence.pages), len(sequence.pages) * PAGE
        needed = pages_for(sequence.length) - len(sequence.pages)
        while needed and not pool.make_room(needed):
            holders = [each for each in islice(self._sequences, MAX_SEQUENCES) if each.pages]
            if not newcomer and holders[-1] is not sequence:
                self._pause(holders[-1])
                continue
            if holders in ([], [sequence]):
                pool.refused = False  # The refusal may have been of a larger request.
                if pool.make_room(needed):
                    break
                self._starve(sequence)
            elif newcomer:
                self._pause(sequence)
            return False
        sequence.pages += [pool.take() for _ in range(needed)]
        return True

    def _starve(self, sequence: Sequence) -> None:
        """It does not fit though it is alone here. If another model has the memory, wait for that."""
        if self._pool.refused or pages_for(sequence.length) > self._pool.capacity:
            self.remove(sequence, self._too_long(sequence.length))
        else:
            self._pause(sequence)  # Or two models could wait for each other's pages.
            self._wake_later()

    def _pause(self, sequence: Sequence) -> None:
        """Take its pages away. What is not evicted by the time it goes on is found again as a prefix."""
        self._pool.release(sequence.pages)
        sequence.pages, sequence.fed = [], 0

    def _publish(self, sequence: Sequence) -> None:
        while (end := (sequence.published + 1) * PAGE) <= min(sequence.fed, len(sequence.tokens)):
            page = sequence.pages[sequence.published]
            sequence.serial = self._pool.publish(page, sequence.serial, sequence.tokens[end - PAGE : end])
            sequence.published += 1

    def _launch(self, feeds: list[Feed]) -> None:
        tokens = sum(feed.tokens for feed in feeds)
        pages = sum(pages_for(feed.start + feed.tokens) for feed in feeds)
        step = next(
            step
            for step in self._steps
            if step.tokens >= tokens and step.sequences >= len(feeds) and step.pages >= pages
        )
        sampled = step.launch(feeds, self._launched, self._pool.size)
        self._launched += 1
        sampling = [
            (row, sequence) for row, (sequence, _, _) in enumerate(feeds) if sequence.fed == sequence.length
        ]
        for _, sequence in sampling:
            sequence.pending += 1
        self._flying.append((sampling, sampled))
        sampled.add_done_callback(self._land)

    def _land(self, _: object) -> None:
        while self._flying and self._flying[0][1].done():
            sampling, sampled = self._flying.popleft()
            try:
                tokens = sampled.result().tolist()
            except Exception as error:
                self._fail(error)
                continue
            for row, sequence in sampling:
                if not sequence.outcome:
                    self._accept(sequence, tokens[row])
        if not self._due:
            self._advance()

    def _accept(self, sequence: Sequence, token: int) -> None:
        try:
            outcome = sequence.accept(token)
        except Exception as error:
            return self.remove(sequence, error)
        self._publish(sequence)
        if outcome:  # Its memory is back before its caller hears of it.
            self.remove(sequence)
            sequence.end(outcome)
        elif sequence.stalled:  # Its reader may never return, so its pages are there for whoever needs them.
            self.remove(sequence)
            self._stalled.add(sequence)

    def _too_long(self, tokens: int) -> OutOfMemoryError:
        pool = self._pool
        room = pool.bytes_for(pool.size if pool.refused else pool.capacity)
        return OutOfMemoryError(
            f"{tokens:,} tokens need {pool.bytes_for(pages_for(tokens)):,} bytes of KV memory, but there is "
            f"room for {room:,}; shorten the prompt, lower max_tokens, or free memory or raise memory_limit"
        )
