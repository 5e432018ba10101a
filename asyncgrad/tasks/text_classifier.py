"""Texts in, labels out, as transformers' text-classification pipeline gives them."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Self, Unpack, overload

from asyncgrad.checkpoint.sentence import SentenceSettings
from asyncgrad.errors import InputError, UnsupportedError
from asyncgrad.nn import Module
from asyncgrad.tasks.batcher import Batcher
from asyncgrad.tasks.encoding import Pair, TextJob, TextOptions, Tokens, activated, as_list
from asyncgrad.tasks.labels import Label, Labels, check_top_k
from asyncgrad.tasks.loader import Loader, LoadOptions, Source
from asyncgrad.tasks.task import Task
from asyncgrad.tasks.threads import in_thread

type Input = str | Mapping[str, str]

MANY_LOGITS = 1000  # More are ranked on a thread.
# Their weights have the names of a classifier's, and mean something else.
OTHER_HEADS = ("ForTokenClassification", "ForMultipleChoice")


class TextClassifier(Task):
    _engine: Batcher[Tokens]

    def __init__(self, loader: Loader, labels: Labels, job: TextJob) -> None:
        super().__init__(loader, Batcher(loader.device, job))
        self._labels, self.labels, self.max_length = labels, labels.names, job.max_length

    @classmethod
    async def load(cls, source: Source, **options: Unpack[LoadOptions]) -> Self:
        """Load from a Hub id or a folder."""
        loader = await Loader.start(source, "Classifier", options)
        model, labels = await loader.model(), Labels.read(loader.checkpoint.config)
        settings = await loader.read(lambda found: SentenceSettings.read(found, None))
        job = await classifier_job(loader, model, settings)
        labels.check_width(job.width)
        return cls(loader, labels, job)

    @overload
    async def classify(  # type: ignore[overload-overlap]
        self, texts: Input, *, top_k: int | None = 5, truncate: bool = True
    ) -> list[Label]: ...

    @overload
    async def classify(
        self, texts: Iterable[Input], *, top_k: int | None = 5, truncate: bool = True
    ) -> list[list[Label]]: ...

    async def classify(
        self, texts: Input | Iterable[Input], *, top_k: int | None = 5, truncate: bool = True
    ) -> list[Label] | list[list[Label]]:
        """The best labels for one text, or a list of them for each of many. `top_k=None` gives all.

        A pair, such as a premise and a hypothesis, is written {"text": ..., "text_pair": ...}.
        Over-long text is cut, with a warning.
        """
        check_top_k(top_k)
        options, single = TextOptions(truncate), isinstance(texts, str | Mapping)
        given = [texts] if single else as_list(texts, "a text or a list of texts")
        items = [_pair(item) if isinstance(item, Mapping) else item for item in given]
        logits = await self._engine(items, options, not single)
        options.warn(self.max_length)
        rank = partial(self._labels.ranked, logits, top_k)
        ranked = await in_thread(rank) if logits.size > MANY_LOGITS else rank()
        return ranked[0] if single else ranked


def _pair(item: Mapping[str, object]) -> Pair:
    if item.keys() != {"text", "text_pair"}:
        raise InputError(f"a pair of texts has the keys 'text' and 'text_pair', not {list(item)!r:.60}")
    return Pair(item["text"], item["text_pair"])


async def classifier_job(
    loader: Loader, model: Module, settings: SentenceSettings, activation: str = "identity"
) -> TextJob:
    """Load a sequence classifier, which gives `activation` of its logits for each text or pair."""
    checkpoint = loader.checkpoint
    for name in map(str, checkpoint.config.get("architectures", [])):
        if name.endswith(OTHER_HEADS):
            raise UnsupportedError(f"{checkpoint.name} is a {name}; use a model for sequence classification")
    tokenizer = await loader.tokenizer(settings.do_lower_case)
    await loader.weights(model)
    return await TextJob.record(
        loader,
        tokenizer,
        model.vocab_size,
        settings.max_length,
        lambda batch: activated(activation, model(*batch)),
    )
