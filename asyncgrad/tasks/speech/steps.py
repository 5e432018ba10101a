"""The device's work: encode a window into a slot, and choose the next token of every slot in use.

Whisper's rules for tokens and timestamps run on the device, so a step can be submitted before the last one's
token has been read.
"""

import asyncio
from collections.abc import Sequence
from enum import IntEnum
from math import prod
from typing import NamedTuple, Self

import numpy as np

from asyncgrad.checkpoint.speech import DETECTED, SpeechSettings
from asyncgrad.engine.jit import Capture, placeholder
from asyncgrad.engine.realize import realize
from asyncgrad.functional import concatenate, packed_attention, scatter, where
from asyncgrad.ir import gathers, ops
from asyncgrad.ir.dtypes import BOOL, F32, I32, U32, Array, DType
from asyncgrad.ir.node import Node, Variable
from asyncgrad.nn import Module
from asyncgrad.runtime.backend import Backend
from asyncgrad.tasks.loader import Loader
from asyncgrad.tensor import Tensor

GPU_SLOTS, OTHER_SLOTS = 8, 4  # Windows that share a step.
CACHE_BYTES = 512 << 20  # For all slots, unless one alone needs more.
BANNED = -1e30  # Finite, so that differences of logits stay numbers.


class Mask(IntEnum):
    """The tokens that a step may choose from, before the rules that depend on earlier ones."""

    LANGUAGE = 0
    FIRST = 1
    LATER = 2
    FIRST_TIMED = 3
    LATER_TIMED = 4


class Feed(NamedTuple):
    """One window's part in a step."""

    slot: int
    position: int
    token: int  # Negative for the one that the slot's last step chose.
    written: int  # New tokens so far, this one included.
    mask: Mask

    @classmethod
    def at(cls, slot: int, position: int, prompt: Sequence[int], timestamps: bool) -> Self:
        written = position + 1 - len(prompt)
        if written < 0 and prompt[position + 1] == DETECTED:
            mask = Mask.LANGUAGE
        elif timestamps:
            mask = Mask.LATER_TIMED if written else Mask.FIRST_TIMED
        else:
            mask = Mask.LATER if written else Mask.FIRST
        return cls(slot, position, prompt[position] if written <= 0 else -1, written, mask)


class SlotCache:
    """Keys and values during one step. Every pool is (slots, positions, heads, head_dim)."""

    def __init__(self, text: list[Node], audio: list[Node], slots: Tensor, positions: Tensor) -> None:
        self.text, self._audio = list(map(_by_token, text)), list(map(_by_token, audio))
        start, length = slots * text[0].shape[1], audio[0].shape[1]
        self._places = (start + positions)[:, 0]
        self._written = concatenate([start, start + positions + 1], 1)
        self._heard = (slots + Tensor.arange(2)) * length

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        for place, new in enumerate((k, v), 2 * layer):
            self.text[place] = scatter(self.text[place], self._places, new)
        return packed_attention(q, self.text[2 * layer], self.text[2 * layer + 1], self._written)

    def listen(self, layer: int, q: Tensor) -> Tensor:
        return packed_attention(q, self._audio[2 * layer], self._audio[2 * layer + 1], self._heard)


class Steps(NamedTuple):
    """Use it on the device's thread."""

    encoder: Capture
    decoders: dict[int, Capture]  # By the most windows that each takes.

    @classmethod
    async def record(cls, loader: Loader, model: Module, settings: SpeechSettings, backend: Backend) -> Self:
        device, (layers, *head_shape), slots = loader.device, model.cache_shape, _slots(model, backend)

        def zeros(*shape: int, dtype: DType = F32) -> Node:
            return ops.copy(ops.placed(ops.const(0, dtype, (slots, *shape)), device))

        text = [zeros(model.text_positions, *head_shape) for _ in range(2 * layers)]
        audio = [zeros(model.audio_positions, *head_shape) for _ in range(2 * layers)]
        history = zeros(3, dtype=I32)  # The token chosen last, the one before it, and the latest timestamp.
        masks = Tensor(_masks(settings, model.vocab_size), device=device)
        await realize([*text, *audio, history, masks.node], backend)

        async def encoder() -> Capture:
            one = Variable(0, 1)
            mel = placeholder((1, 2 * model.audio_positions, model.bands), F32, device, one)
            slot = placeholder((1,), I32, device, one)
            heard = model.encode(Tensor.of(mel).swapaxes(1, 2))
            updates = {
                pool: gathers.scatter(pool, slot, new.reshape(1, *new.shape).node)
                for pool, new in zip(audio, heard, strict=True)
            }
            return await Capture.record(backend, [mel, slot], [], updates)

        async def decoder(size: int) -> Capture:
            feeds = Tensor.of(placeholder((size, len(Feed._fields)), I32, device, Variable(0, size)))
            slot, position, given, written, mask = (feeds[:, n : n + 1] for n in range(len(Feed._fields)))
            last, before, latest = (Tensor.of(history)[slot[:, 0]][:, n : n + 1] for n in range(3))
            token = where(given < 0, last, given)
            cache = SlotCache(text, audio, slot, position)
            logits = where(masks[mask[:, 0]], model(token[:, 0], position[:, 0], cache), BANNED)
            timed = mask > Mask.LATER.value
            logits, latest = _timestamp_rules(settings, logits, timed, written, token, before, latest)
            greedy = ops.const(0, U32, (size, ops.SAMPLING.itemsize // 4))
            chosen = Tensor.of(ops.sample(logits.node, greedy))
            updates = {old: new.reshape(*old.shape).node for old, new in zip(text, cache.text, strict=True)}
            remembered = concatenate([chosen[:, None], token, latest], 1)
            updates[history] = gathers.scatter(history, slot[:, 0].node, remembered.node)
            return await Capture.record(backend, [feeds.node], [chosen.node], updates)

        sizes = sorted({0, 1, slots} if backend.is_gpu else {0, slots})  # 0 stands for the encoder.
        captures = await loader.record(sizes, slots, lambda size: decoder(size) if size else encoder())
        return cls(captures.pop(0), captures)

    def encode(self, slot: int, mel: Array) -> None:
        self.encoder([mel, np.array([slot], I32)], (1,))

    def decode(self, feeds: Sequence[Feed]) -> "asyncio.Future[Array]":
        """Submit a step, which gives a token for each feed."""
        capture = next(capture for size, capture in self.decoders.items() if size >= len(feeds))
        capture([np.array(feeds, I32)], (len(feeds),))
        return capture.read(rows=len(feeds))


def _by_token(pool: Node) -> Tensor:
    return Tensor.of(pool).reshape(-1, *pool.shape[2:])


def _slots(model: Module, backend: Backend) -> int:
    each = 2 * prod(model.cache_shape) * (model.text_positions + model.audio_positions) * F32.itemsize
    allocator = backend.allocator
    room = CACHE_BYTES if allocator.limit is None else min(CACHE_BYTES, allocator.room_now() // 4)
    return int(max(min(room // each, GPU_SLOTS if backend.is_gpu else OTHER_SLOTS), 1))


def _masks(settings: SpeechSettings, vocab_size: int) -> Array:
    allowed, first = np.ones((len(Mask), vocab_size), BOOL), settings.first_timestamp
    allowed[:, settings.suppressed] = False
    allowed[Mask.FIRST, settings.suppressed_first] = False
    allowed[Mask.FIRST_TIMED, settings.suppressed_first] = False
    allowed[Mask.FIRST_TIMED, :first] = allowed[Mask.FIRST_TIMED, first + settings.latest_start + 1 :] = False
    allowed[Mask.LATER_TIMED, first - 1] = False  # This is <|notimestamps|>.
    allowed[Mask.LANGUAGE] = np.isin(np.arange(vocab_size), list(settings.languages.values()))
    return allowed


def _timestamp_rules(
    settings: SpeechSettings,
    logits: Tensor,
    timed: Tensor,
    written: Tensor,
    token: Tensor,
    before: Tensor,
    latest: Tensor,
) -> tuple[Tensor, Tensor]:
    """The logits less what may not follow `token`, and the new latest timestamp. The rest are columns."""
    first, vocab_size = settings.first_timestamp, logits.shape[1]
    is_stamp = timed & (written > 0) & (token > first - 1)
    closes = is_stamp & (written > 1) & (before < first)  # A segment. Any other timestamp opens one.
    latest = where(is_stamp, token, where(timed & (written > 0), latest, first - 1))
    # Time never runs back. Text follows an opening timestamp; another or the end follows a closing one.
    lowest_stamp = where(closes, latest, where(is_stamp, vocab_size, latest + 1))
    lowest_text = where(closes, settings.end, 0).astype(I32)
    ids = Tensor.arange(vocab_size)
    logits = where(ids < where(ids < first, lowest_text, lowest_stamp), BANNED, logits)
    # A timestamp is due once all of them together are likelier than any one other token.
    odds = (logits[:, first:] - logits[:, :first].max(-1, keepdims=True)).clip(-80, 1).exp()
    due = timed & (odds.sum(-1, keepdims=True) > 1)
    return where(due & (ids < first), BANNED, logits), latest
