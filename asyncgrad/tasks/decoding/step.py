"""One pass of a decoder over some tokens of many sequences, ending in a sampled token for each."""

import asyncio
import struct
from collections.abc import Sequence as List
from math import inf
from typing import NamedTuple

import numpy as np

from asyncgrad.device import Device
from asyncgrad.engine.jit import Capture, placeholder
from asyncgrad.functional import scatter, where
from asyncgrad.ir import ops
from asyncgrad.ir.dtypes import F32, I32, U32, Array
from asyncgrad.ir.node import MAX_ELEMENTS, Node, Variable
from asyncgrad.nn import KVCache, Module
from asyncgrad.nn.paged import PAGE
from asyncgrad.tasks.decoding.pages import PagePool, pages_for
from asyncgrad.tasks.decoding.sequence import Sequence
from asyncgrad.tensor import Tensor

MAX_SEQUENCES = 64  # In one step.
MAX_PROMPTS = 16  # In a step too large for decoding, where few rows need logits.
MAX_LISTED = 1 << 16  # Pages in one step, unless one context has more.
HISTORY = 4  # Steps whose sampled tokens stay on the device, for the steps that are submitted ahead.
# `ops.SAMPLING`, the last token's row, its place in the history, and whether the masks apply.
SEQUENCE_ROW = struct.Struct("<ffIIQIII")


class Feed(NamedTuple):
    """The next tokens of a sequence, from `start`."""

    sequence: Sequence
    start: int
    tokens: int


class Step(NamedTuple):
    capture: Capture
    tokens: int
    sequences: int
    pages: int
    words: int  # In a mask with a bit for each token of the vocabulary.

    @classmethod
    async def record(
        cls, device: Device, model: Module, pool: PagePool, history: Node, context: int, size: int
    ) -> "Step":
        count, words = size if size <= MAX_SEQUENCES else MAX_PROMPTS, -(-model.vocab_size // 32)
        listed = min(
            count * pages_for(context),
            max(MAX_LISTED, pages_for(context)),
            MAX_ELEMENTS // (pool.pools[0].size // pool.most),
        )
        rows = Variable(1, count)
        inputs = [
            placeholder((size, 5), I32, device, Variable(0, size)),
            placeholder((count, SEQUENCE_ROW.size // 4), U32, device, rows),
            placeholder((count, 1), F32, device, rows),
            placeholder((listed,), I32, device, Variable(2, listed)),
            placeholder((count, 2, words), U32, device, rows),
        ]
        tokens, sequences, penalty, pages, masks = map(Tensor.of, inputs)
        given = tokens[:, 0]  # A negative one points into the history.
        ids = where(given < 0, Tensor.of(history)[given.clip(-history.size, -1)], given)
        cache = KVCache(list(map(Tensor.of, pool.pools)), tokens[:, 2], pages, tokens[:, 3:])
        logits = model(ids, tokens[:, 1], cache, sequences[:, 6])

        def flags(mask: Tensor) -> Tensor:
            bits = (mask[:, :, None] >> Tensor.arange(32).astype(U32)) & 1
            return bits.reshape(count, -1)[:, : model.vocab_size] & sequences[:, 8:]

        logits = where(flags(masks[:, 0]), where(logits < 0, logits * penalty, logits / penalty), logits)
        sampled = Tensor.of(ops.sample(where(flags(masks[:, 1]), -inf, logits).node, sequences[:, :6].node))
        updates = {old: new.node for old, new in zip(pool.pools, cache.pools, strict=True)}
        updates[history] = scatter(Tensor.of(history), sequences[:, 7], sampled).node
        capture = await Capture.record(device.backend, inputs, [sampled.node], updates)
        pool.on_resize.append(capture.unbind)
        return cls(capture, size, count, listed, words)

    def launch(self, feeds: List[Feed], number: int, pool_size: int) -> "asyncio.Future[Array]":
        """Submit the `number`-th step. Gives a token for each feed; it counts if the feed left none over."""
        tokens: list[int] = []  # Id, position, slot, and the range of keys, for each token.
        pages: list[int] = []
        rows, masks = [], None
        for row, (sequence, start, count) in enumerate(feeds):
            base, own = len(pages) * PAGE, sequence.pages
            ids = sequence.tokens[start : start + count] or [sequence.latest - HISTORY * MAX_SEQUENCES]
            for position, token in enumerate(ids, start):
                slot = own[position // PAGE] * PAGE + position % PAGE
                tokens += token, position, slot, base, base + position + 1
            pages += own[: pages_for(start + count)]
            sequence.latest = number % HISTORY * MAX_SEQUENCES + row
            temperature, top_p, top_k, _, seed = sequence.sampling
            last, masked = len(tokens) // 5 - 1, sequence.masked
            rows.append(
                SEQUENCE_ROW.pack(
                    temperature, top_p, top_k, start + count, seed, last, sequence.latest, masked
                )
            )
            if masked:
                masks = np.zeros((len(feeds), 2, self.words), U32) if masks is None else masks
                masks[row, 0] = sequence.seen(self.words)
                if sequence.banned is not None:
                    masks[row, 1] = sequence.banned
        penalties = None
        if masks is not None:
            penalties = np.array([feed.sequence.sampling.repetition_penalty for feed in feeds], F32)
        settings = np.frombuffer(b"".join(rows), U32)
        inputs = [np.array(tokens, I32), settings, penalties, np.array(pages, I32), masks]
        self.capture(inputs, (len(tokens) // 5, len(feeds), len(pages), pool_size))
        return self.capture.read(rows=len(feeds))
