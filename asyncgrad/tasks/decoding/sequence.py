"""One request: its tokens so far, its pages, and the text that waits for its reader."""

import asyncio
import time
from collections import deque
from dataclasses import dataclass
from math import inf
from typing import Literal, NamedTuple, Protocol

import numpy as np

from asyncgrad.ir.dtypes import U32, Array
from asyncgrad.runtime.worker import Reply
from asyncgrad.tasks.detokenizer import Detokenizer

type FinishReason = Literal["stop", "length"]

MAX_UNREAD = 64  # Pieces. A stream with this many is paused, until its reader has taken half.
RESUME_AT = MAX_UNREAD // 2
GATHER = 8e-3  # Seconds. Waking a reader more often than this slows the steps, and no person can tell.


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]  # The new ones, with the end token if there was one.
    prompt_tokens: int
    finish_reason: FinishReason  # "length" if max_tokens or the end of the context was reached.


class Constraint(Protocol):
    def allowed(self) -> Array:
        """A bit for each token that may come next, in uint32 words."""

    def advance(self, token: int) -> None: ...


class Sampling(NamedTuple):
    temperature: float
    top_p: float
    top_k: int
    repetition_penalty: float
    seed: int


class Sequence:
    """The reader's thread only takes from `unread`, sets `waiter`, and looks at `outcome`."""

    def __init__(
        self,
        prompt: list[int],
        max_length: int,
        sampling: Sampling,
        end_tokens: frozenset[int],
        detokenizer: Detokenizer,
        constraint: Constraint | None,
    ) -> None:
        self.tokens, self.prompt_tokens, self.max_length = prompt, len(prompt), max_length
        self.sampling, self.constraint = sampling, constraint
        # Masks are made outside the step, so that a constraint that fails ends its own request alone.
        self.banned = ~constraint.allowed() if constraint else None
        self._end_tokens, self._detokenizer = end_tokens, detokenizer
        self._pieces: list[str] = []
        self._seen: Array | None = None
        self.unread: deque[str] | None = None  # Only a stream has one.
        self.waiter: Reply[None] | None = None
        self._woken = -inf
        self._alarm: asyncio.TimerHandle | None = None
        self.outcome: Completion | Exception | None = None
        self.pages: list[int] = []
        self.fed = 0  # Tokens whose keys and values are in the pages, or will be before any later step runs.
        self.published, self.serial = 0, 0  # Pages offered for reuse, and the number of that prefix.
        self.pending = 0  # Tokens being sampled, which the host has not seen yet.
        self.latest = 0  # Where on the device the last of those will be.

    @property
    def length(self) -> int:
        return len(self.tokens) + self.pending

    @property
    def stalled(self) -> bool:
        return self.unread is not None and len(self.unread) >= MAX_UNREAD

    @property
    def masked(self) -> bool:
        return self.constraint is not None or self.sampling.repetition_penalty != 1

    @property
    def ready(self) -> bool:
        """Whether it can be in the next step. Masks and paused sequences need every token on the host."""
        return self.length < self.max_length and not (self.pending and (self.masked or not self.pages))

    def seen(self, words: int) -> Array:
        """A bit for each token so far."""
        if self._seen is None:
            flags = np.zeros(32 * words, bool)
            flags[self.tokens] = True
            self._seen = np.packbits(flags, bitorder="little").view(U32)
        return self._seen

    def accept(self, token: int) -> Completion | None:
        """Take in a sampled token. Gives the result if it was the last."""
        self.pending -= 1
        self.tokens.append(token)
        if token in self._end_tokens:
            return self._finish("stop")
        if self._seen is not None:
            self._seen[token // 32] |= 1 << token % 32
        if self.constraint:
            self.constraint.advance(token)
            self.banned = ~self.constraint.allowed()
        self._emit(self._detokenizer.push(token))
        if self.unread and not self._can_gather(len(self.unread)):
            self._wake()
        elif self.unread and not self._alarm:  # Other callers' work may hold the next token up.
            self._alarm = asyncio.get_running_loop().call_later(2 * GATHER, self._wake)
        if self._detokenizer.stopped:
            return self._finish("stop")
        return self._finish("length") if len(self.tokens) >= self.max_length else None

    def end(self, outcome: Completion | Exception) -> None:
        self.outcome = self.outcome or outcome
        self._wake()

    def _emit(self, piece: str) -> None:
        if piece:
            self._pieces.append(piece)
            if self.unread is not None:
                self.unread.append(piece)

    def _finish(self, reason: FinishReason) -> Completion:
        self._emit(self._detokenizer.flush())
        return Completion(
            "".join(self._pieces), self.tokens[self.prompt_tokens :], self.prompt_tokens, reason
        )

    def _can_gather(self, unread: int) -> bool:
        """Whether the reader can hear of these pieces with the next token, which must be under way."""
        return self.pending > 0 and unread < RESUME_AT and time.perf_counter() - self._woken < GATHER

    def _wake(self) -> None:
        self._woken = time.perf_counter()
        if self._alarm:
            self._alarm.cancel()
            self._alarm = None
        if waiter := self.waiter:
            waiter.set(None)
