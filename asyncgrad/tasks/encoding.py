"""Run an encoder over texts packed end to end: what Embedder, Reranker and TextClassifier have in common."""

import asyncio
import reprlib
import warnings
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from asyncgrad.checkpoint.sentence import SentenceSettings
from asyncgrad.engine.jit import Capture, placeholder
from asyncgrad.errors import InputError, InputTypeError
from asyncgrad.ir.dtypes import I32, Array
from asyncgrad.ir.node import Variable
from asyncgrad.runtime.backend import Backend
from asyncgrad.tasks.loader import Loader
from asyncgrad.tasks.tokenizer import Encoded, Tokenizer, check_text
from asyncgrad.tensor import Tensor

GPU_SIZES = (32, 128, 512, 2048, 8192)  # Tokens in a step. Each size has kernels that suit it.
THREAD_SIZE = 512  # Without a GPU, a step has this many tokens for each thread.
MAX_SEQUENCES = 1024
QUICK_CHARACTERS = 1000
CHARACTERS_IN_A_TOKEN = 4


class Batch(NamedTuple):
    """One step's tokens. The first four have a row for each token, as an encoder takes them."""

    ids: Tensor
    positions: Tensor
    type_ids: Tensor
    ranges: Tensor
    spans: Tensor  # The start and end of each sequence, less any prompt that pooling leaves out.


class TokenIds(NamedTuple):
    """Marks an item as ids that a caller has already made."""

    ids: Any


class Pair(NamedTuple):
    first: Any
    second: Any


class Tokens(NamedTuple):
    ids: "array[int]"
    type_ids: list[int] | None
    skipped: int


@dataclass
class TextOptions:
    truncate: bool = True
    prompt: str = ""
    skipped: int = 0  # Leading tokens that pooling leaves out.
    cut: bool = False  # Set once an item turns out too long.

    def warn(self, limit: int) -> None:
        if self.cut:
            message = (
                f"text beyond this model's limit of {limit} tokens was cut off; truncate=False raises instead"
            )
            warnings.warn(message, stacklevel=3)


def as_list(items: Any, what: str, most: int | None = None) -> list[Any]:
    """A snapshot, since the caller may change its list while we work."""
    if type(items) is list:
        return items[:most]
    if not np.iterable(items) or isinstance(items, str | bytes | bytearray | Mapping | set | frozenset):
        raise InputTypeError(f"expected {what}, not {type(items).__name__}")
    return list(items if most is None else islice(items, most))


def choose_prompt(settings: SentenceSettings, prompt: str | None, name: str | None) -> str:
    if prompt is not None:
        if name is not None:
            raise InputError("pass prompt or prompt_name, not both")
        return check_text(prompt, "prompt")
    name, names = settings.default_prompt_name if name is None else name, list(settings.prompts)
    if name is not None and name not in names:
        raise InputError(f"this model has no prompt named {name!r}, only {names}; pass its text as prompt=")
    return "" if name is None else settings.prompts[name]


def activated(name: str, x: Tensor) -> Tensor:
    """Apply an activation that the sentence settings name."""
    result: Tensor = x if name == "identity" else getattr(x, name)()
    return result


def check_ids(ids: list[Any], vocab_size: int) -> "array[int]":
    try:
        checked, highest = array("I", ids), max(ids, default=0)
    except TypeError:
        raise InputTypeError(f"token ids must be a list of integers, not {reprlib.repr(ids)}") from None
    except OverflowError:
        checked, highest = array("I"), vocab_size
    if not ids:
        raise InputError("the list of token ids is empty")
    if highest >= vocab_size:
        raise InputError(
            f"token ids must be from 0 to {vocab_size - 1}, but {reprlib.repr(ids)} has one outside that"
        )
    return checked


class TextJob:
    """Items are texts, pairs of texts, or TokenIds."""

    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, max_length: int, captures: dict[int, Capture], width: int
    ) -> None:
        self.tokenizer, self.vocab_size, self.max_length = tokenizer, vocab_size, max_length
        self.captures, self.width, self.budget = captures, width, max(captures)

    @classmethod
    async def record(
        cls,
        loader: Loader,
        tokenizer: Tokenizer,
        vocab_size: int,
        max_length: int,
        forward: Callable[[Batch], Tensor],
    ) -> "TextJob":
        """`forward` gives a row for each sequence."""
        widths = set()

        async def record_size(size: int) -> Capture:
            tokens = Tensor.of(placeholder((size, 5), I32, loader.device, Variable(0, size)))
            sequences = min(size, MAX_SEQUENCES)
            spans = Tensor.of(placeholder((sequences, 2), I32, loader.device, Variable(1, sequences)))
            rows = forward(Batch(tokens[:, 0], tokens[:, 1], tokens[:, 2], tokens[:, 3:], spans))
            widths.add(rows.shape[1])
            return await Capture.record(loader.device.backend, [tokens.node, spans.node], [rows.node])

        async def record_all(backend: Backend) -> dict[int, Capture]:
            usual = GPU_SIZES if backend.is_gpu else (THREAD_SIZE * backend.threads,)
            sizes = sorted(
                {*usual, max_length} if backend.allocator.limit or max_length > usual[-1] else usual
            )
            return await loader.record(sizes, min(size for size in sizes if size >= max_length), record_size)

        return cls(tokenizer, vocab_size, max_length, await loader.device.run(record_all), widths.pop())

    def cost(self, item: object) -> int:
        if isinstance(item, TokenIds):
            count = len(item.ids) if isinstance(item.ids, list | tuple) else getattr(item.ids, "size", 1)
            return max(min(count, self.max_length), 1)
        count = _characters(item) // CHARACTERS_IN_A_TOKEN + 2
        # A text may be tokenised whole before it is cut, so a huge one must weigh more than its kept part.
        return min(count, self.max_length + count // 64)

    def is_quick(self, items: Sequence[object]) -> bool:
        return sum(map(_characters, items)) <= QUICK_CHARACTERS

    def prepare(self, items: Sequence[object], options: Sequence[TextOptions]) -> list[Tokens | Exception]:
        outcomes: list[Any] = []
        texts: dict[int, str | tuple[str, str]] = {}
        for place, (item, chosen) in enumerate(zip(items, options, strict=True)):
            outcomes.append(None)
            try:
                if isinstance(item, TokenIds):
                    outcomes[place] = self._from_ids(item.ids)
                elif isinstance(item, Pair):
                    texts[place] = chosen.prompt + check_text(item[0]), check_text(item[1])
                else:
                    texts[place] = chosen.prompt + check_text(item)
            except Exception as error:  # Reading a caller's own iterable can raise anything.
                outcomes[place] = error.with_traceback(None)
        if texts:
            encodings = self.tokenizer.encode_batch(list(texts.values()), max_length=self.max_length)
            for place, encoded in zip(texts, encodings, strict=True):
                outcomes[place] = self._from_text(encoded, options[place])
        return outcomes

    def _from_text(self, encoded: Encoded, options: TextOptions) -> Tokens | InputError:
        ids, type_ids, truncated = encoded
        if truncated and not options.truncate:
            return InputError(
                f"the text has over {self.max_length} tokens, this model's limit; "
                "split it, or pass truncate=True"
            )
        if not ids:
            return InputError("the text has no tokens, and this model adds none of its own")
        if self.tokenizer.size > self.vocab_size and max(ids) >= self.vocab_size:
            token = self.tokenizer.decode([max(ids)], special_tokens=True)
            return InputError(
                f"the model has no weights for its tokenizer's {token!r}; remove it from the text"
            )
        if truncated:
            options.cut = True
        typed = self.tokenizer.gives_type_ids and any(type_ids)
        return Tokens(array("I", ids), type_ids if typed else None, min(options.skipped, len(ids) - 1))

    def _from_ids(self, ids: object) -> Tokens:
        most = self.max_length + 1  # This runs on the device's thread, and the ids may never end.
        if isinstance(ids, np.ndarray) and ids.ndim == 1:
            ids = ids[:most].tolist()
        if len(listed := as_list(ids, "a list of token ids", most)) == most:
            raise InputError(f"the token ids are over this model's limit of {self.max_length}; split them")
        return Tokens(check_ids(listed, self.vocab_size), None, 0)

    async def run(self, prepared: Sequence[Tokens]) -> Array:
        reads, first, count = [], 0, 0
        # The costs were guesses, so one step may not hold them all.
        for place, tokens in enumerate(prepared):
            if count + len(tokens.ids) > self.budget or place - first == MAX_SEQUENCES:
                reads.append(self._launch(prepared[first:place], count))
                first, count = place, 0
            count += len(tokens.ids)
        reads.append(self._launch(prepared[first:], count))
        rows = await reads[0] if len(reads) == 1 else np.concatenate(await asyncio.gather(*reads))
        return rows.reshape(-1, self.width)

    def _launch(self, sequences: Sequence[Tokens], count: int) -> "asyncio.Future[Array]":
        spans, lengths, end = [], [len(tokens.ids) for tokens in sequences], 0
        for length in lengths:
            spans.append((0, -end, 0, end, end := end + length))
        table: Array = np.array(spans, I32).repeat(lengths, 0)  # A token's id, position, type, start, end.
        table[:, 0] = np.frombuffer(b"".join([tokens.ids for tokens in sequences]), I32)
        table[:, 1] += np.arange(count, dtype=I32)
        pooled = []
        for (*_, start, end), tokens in zip(spans, sequences, strict=True):
            pooled.append((start + tokens.skipped, end))
            if tokens.type_ids:
                table[start:end, 2] = tokens.type_ids
        capture = next(capture for size, capture in self.captures.items() if size >= count)
        capture([table, np.array(pooled, I32)], (count, len(sequences)))
        return capture.read(rows=len(sequences))


def _characters(item: object) -> int:
    if isinstance(item, Pair):
        return sum(len(text) for text in item if isinstance(text, str))
    return len(item) if isinstance(item, str) else 0
