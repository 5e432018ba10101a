"""Share decoding steps among the windows of concurrent calls, in the order in which they arrive."""

import asyncio
from collections import deque
from functools import partial

from asyncgrad.checkpoint.speech import DETECTED, SpeechSettings
from asyncgrad.device import Device
from asyncgrad.errors import own_copy
from asyncgrad.ir.dtypes import Array
from asyncgrad.runtime.worker import Reply, ignore_outcome
from asyncgrad.tasks.speech.steps import Feed, Steps
from asyncgrad.tasks.task import closed

MAX_WAITING = 1024  # Each window holds its call's spectrogram, which is a megabyte or more.
GPU_AHEAD = 3  # Steps in flight, so that the GPU never waits for a token to be read.


class Window:
    def __init__(self, mel: Array, prompt: list[int], timestamps: bool, limit: int) -> None:
        self.mel, self.prompt, self.timestamps, self.limit = mel, list(prompt), timestamps, limit
        self.tokens: list[int] = []
        self.fed = 0  # Positions submitted so far.
        self.reply: Reply[None] = Reply()


class Scheduler:
    """All but `__call__` runs on the device's thread."""

    max_waiting = MAX_WAITING

    def __init__(self, device: Device, steps: Steps, settings: SpeechSettings) -> None:
        self._device, self._settings = device, settings
        self._steps: Steps | None = steps
        self._ahead = GPU_AHEAD if device.backend.is_gpu else 1
        self._waiting: deque[Window] = deque()
        self._slots: list[Window | None] = [None] * max(steps.decoders)
        self._task: asyncio.Task[None] | None = None

    async def __call__(self, mel: Array, prompt: list[int], timestamps: bool) -> tuple[list[int], list[int]]:
        """The prompt with its language filled in, and the tokens that follow it, less the end token."""
        window = Window(mel, prompt, timestamps, self._settings.token_limit(len(prompt)))
        self._device.worker.post(partial(self._add, window))
        try:
            await window.reply.wait()
        finally:
            if not window.reply.done:
                self._device.worker.clean_up(partial(self._drop, window))
        return window.prompt, window.tokens

    def close(self) -> None:
        self._steps = None
        self._fail_all(closed())
        if self._task:
            self._task.cancel()

    def _add(self, window: Window) -> None:
        if self._steps is None:
            window.reply.fail(closed())
        else:
            self._waiting.append(window)
            self._task = self._task or asyncio.create_task(self._work(self._steps))

    def _drop(self, window: Window) -> None:
        # Steps in flight may still write to its slot, but they run before the next window's do.
        self._slots = [None if held is window else held for held in self._slots]
        if window in self._waiting:
            self._waiting.remove(window)

    def _fail_all(self, error: Exception) -> None:
        for window in filter(None, [*self._slots, *self._waiting]):
            window.reply.fail(own_copy(error))
        self._slots = [None] * len(self._slots)
        self._waiting.clear()

    async def _work(self, steps: Steps) -> None:
        flight: deque[tuple[list[tuple[Window, Feed]], asyncio.Future[Array]]] = deque()
        try:
            while self._waiting or any(self._slots):
                if self._waiting and None in self._slots:
                    slot = self._slots.index(None)
                    window = self._slots[slot] = self._waiting.popleft()
                    steps.encode(slot, window.mel)
                if fed := self._feeds():
                    flight.append((fed, steps.decode([feed for _, feed in fed])))
                    flight[-1][1].add_done_callback(ignore_outcome)
                if len(flight) >= self._ahead or not fed:
                    fed, tokens = flight.popleft()
                    for (window, feed), token in zip(fed, (await tokens).tolist(), strict=True):
                        if self._slots[feed.slot] is window:
                            self._receive(window, feed, token)
        except Exception as error:
            self._fail_all(error)
        finally:
            self._task = None
            self._fail_all(closed())  # Any are left only if this task was cancelled.

    def _feeds(self) -> list[tuple[Window, Feed]]:
        fed = []
        for slot, window in enumerate(self._slots):
            if window and window.fed + 1 < len(window.prompt) + window.limit:
                fed.append((window, Feed.at(slot, window.fed, window.prompt, window.timestamps)))
                window.fed += 1
        return fed

    def _receive(self, window: Window, feed: Feed, token: int) -> None:
        if feed.written < 0:
            if window.prompt[feed.position + 1] == DETECTED:
                window.prompt[feed.position + 1] = token
            return
        if token != self._settings.end:
            window.tokens.append(token)
        if token == self._settings.end or len(window.tokens) == window.limit:
            self._slots[feed.slot] = None
            window.reply.set(None)
