"""A query and documents in, scores out, as sentence-transformers' CrossEncoder gives them."""

from collections.abc import Iterable
from typing import Self, Unpack

from asyncgrad.checkpoint.sentence import SentenceSettings
from asyncgrad.ir.dtypes import Array
from asyncgrad.tasks.batcher import Batcher
from asyncgrad.tasks.encoding import Pair, TextJob, TextOptions, Tokens, as_list, choose_prompt
from asyncgrad.tasks.loader import Loader, LoadOptions, Source
from asyncgrad.tasks.task import Task
from asyncgrad.tasks.text_classifier import classifier_job
from asyncgrad.tasks.tokenizer import check_text


class Reranker(Task):
    _engine: Batcher[Tokens]

    def __init__(self, loader: Loader, settings: SentenceSettings, job: TextJob) -> None:
        super().__init__(loader, Batcher(loader.device, job))
        self._settings, self.max_length = settings, job.max_length

    @classmethod
    async def load(cls, source: Source, **options: Unpack[LoadOptions]) -> Self:
        """Load from a Hub id or a folder."""
        loader = await Loader.start(source, "Classifier", options)
        model = await loader.model()
        settings = await loader.read(lambda found: SentenceSettings.read(found, "CrossEncoder"))
        return cls(loader, settings, await classifier_job(loader, model, settings, settings.activation))

    async def score(
        self,
        query: str,
        documents: Iterable[str],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        truncate: bool = True,
    ) -> Array:
        """A score for each document, in their order; a row for each, if the model has several labels.

        A prompt goes before the query. An over-long pair is cut, the longer text first, with a warning.
        """
        check_text(query, "the query")
        options = TextOptions(truncate, choose_prompt(self._settings, prompt, prompt_name))
        pairs = [Pair(query, document) for document in as_list(documents, "a list of documents")]
        scores = await self._engine(pairs, options)
        options.warn(self.max_length)
        return scores[:, 0] if scores.shape[1] == 1 else scores
