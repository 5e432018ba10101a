"""Texts in, vectors out, as sentence-transformers gives them."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Self, Unpack

import numpy as np

from asyncgrad import functional, nn
from asyncgrad.checkpoint.sentence import Dense, Normalize, SentenceSettings
from asyncgrad.functional import concatenate, segment_max, segment_sum
from asyncgrad.ir.dtypes import F32, Array
from asyncgrad.tasks.batcher import Batcher
from asyncgrad.tasks.encoding import (
    Batch,
    TextJob,
    TextOptions,
    TokenIds,
    Tokens,
    activated,
    as_list,
    choose_prompt,
)
from asyncgrad.tasks.loader import Loader, LoadOptions, Source
from asyncgrad.tasks.task import Task
from asyncgrad.tasks.threads import in_thread
from asyncgrad.tasks.tokenizer import check_text
from asyncgrad.tensor import Tensor

LARGE_RESULT = 1 << 20  # Elements, above which the last touches are made on a thread.


class Embedder(Task):
    _engine: Batcher[Tokens]

    def __init__(self, loader: Loader, settings: SentenceSettings, job: TextJob) -> None:
        super().__init__(loader, Batcher(loader.device, job))
        self._settings, self._tokenizer = settings, job.tokenizer
        self._normalizes = settings.modules[-1:] == (Normalize(),)
        self.dim, self.max_length = min(job.width, settings.truncate_dim or job.width), job.max_length

    @classmethod
    async def load(cls, source: Source, **options: Unpack[LoadOptions]) -> Self:
        """Load from a Hub id or a folder."""
        loader = await Loader.start(source, "Encoder", options)
        encoder = await loader.model()
        settings = await loader.read(SentenceSettings.read)
        tokenizer = await loader.tokenizer(settings.do_lower_case)
        await loader.weights(encoder)
        # A last Normalize is left to the host, where each call can choose.
        modules = settings.modules[:-1] if settings.modules[-1:] == (Normalize(),) else settings.modules
        after = [
            await _dense(loader, module) if isinstance(module, Dense) else functional.normalize
            for module in modules
        ]

        def forward(batch: Batch) -> Tensor:
            hidden = encoder(*batch[:4])
            vectors = concatenate([_pooled(mode, hidden, batch) for mode in settings.pooling], 1)
            for module in after:
                vectors = module(vectors)
            return vectors

        job = await TextJob.record(loader, tokenizer, encoder.vocab_size, settings.max_length, forward)
        return cls(loader, settings, job)

    async def embed(
        self,
        texts: str | Iterable[str],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        normalize: bool | None = None,
        truncate: bool = True,
    ) -> Array:
        """A vector for one text, or a row for each of many.

        `prompt` goes before each text; `prompt_name` picks one of the checkpoint's. `normalize` overrides
        whether the checkpoint scales vectors to unit length. Over-long text is cut, with a warning.
        """
        options = TextOptions(truncate, choose_prompt(self._settings, prompt, prompt_name))
        if options.prompt and not self._settings.include_prompt:
            options.skipped = await in_thread(partial(self._prompt_length, options.prompt))
        single = isinstance(texts, str)
        items = [texts] if single else as_list(texts, "a text or a list of texts")
        rows = await self._engine(items, options, not single)
        options.warn(self.max_length)
        vectors = await self._finished(rows, normalize)
        return vectors[0] if single else vectors

    async def embed_tokens(self, ids: Iterable[Iterable[int]], *, normalize: bool | None = None) -> Array:
        """A row for each list of token ids, which must include the model's special tokens."""
        items = list(map(TokenIds, as_list(ids, "a list of lists of token ids")))
        return await self._finished(await self._engine(items), normalize)

    async def count_tokens(self, text: str) -> int:
        """The tokens in a text before any cut, special ones included."""
        return len(await in_thread(lambda: self._tokenizer.encode(check_text(text))))

    def _prompt_length(self, prompt: str) -> int:
        """The tokens at the start of a text that belong to its prompt, so not a closing special one."""
        ids = self._tokenizer.encode(prompt)
        return len(ids) - any(map(self._tokenizer.is_special, ids[-1:]))

    async def _finished(self, rows: Array, normalize: bool | None) -> Array:
        def finish() -> Array:
            # The checkpoint normalises before it shortens the vectors; a caller means after.
            vectors = rows[:, : self.dim] if normalize else rows
            if self._normalizes if normalize is None else normalize:
                vectors /= np.maximum(np.sqrt(np.vecdot(vectors, vectors)), 1e-12)[:, None]
            return np.ascontiguousarray(vectors[:, : self.dim])

        return await in_thread(finish) if rows.size > LARGE_RESULT else finish()


def _pooled(mode: str, hidden: Tensor, batch: Batch) -> Tensor:
    spans = batch.spans
    count = (spans[:, 1:] - spans[:, :1]).astype(F32).maximum(1e-9)
    match mode:
        case "cls":
            return hidden[spans[:, 0]]
        case "lasttoken":
            return hidden[spans[:, 1] - 1]
        case "max":
            return segment_max(hidden, spans)
        case "weightedmean":
            weights = batch.positions[:, None] + 1.0
            return segment_sum(hidden * weights, spans) / segment_sum(weights, spans).maximum(1e-9)
        case "mean_sqrt_len_tokens":
            return segment_sum(hidden, spans) * count.rsqrt()
    return segment_sum(hidden, spans) / count


async def _dense(loader: Loader, dense: Dense) -> Callable[[Tensor], Tensor]:
    module = nn.Module(linear=nn.Linear(dense.in_features, dense.out_features, dense.bias))
    await loader.weights(module, dense.folder)
    return lambda vectors: activated(dense.activation, module.linear(vectors))
