"""Jobs that score real sentences: reranking and text classification."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import numpy as np

import asyncgrad

from . import reference
from .context import Bench, Rows
from .inputs import Array
from .timing import Check, Row, timed

QUERY = "How do I read the lines of a file?"


def check_logits(bench: Bench, model: str, inputs: list[Any], logits: Array) -> Check:
    """Compares 100 or so of the rows, spread evenly. Those of several labels may be off by a constant."""
    if len(logits) != len(inputs):
        return Check(False, f"{len(logits)} results for {len(inputs)} inputs")
    step = max(len(inputs) // 100, 1)
    actual, expected = logits[::step], reference.score(bench.checkpoint(model), inputs[::step])
    scale = np.abs(expected).max()
    if expected.shape[1] > 1:
        actual, expected = (each - each.mean(1, keepdims=True) for each in (actual, expected))
    return reference.check_close(actual, expected, None, scale)


def as_logits(results: list[Any]) -> Array:
    """From each text's labels and scores, in any order."""
    return np.log([[score for _, score in sorted(labels)] for labels in results])


async def versus_peer(
    bench: Bench,
    name: str,
    model: str,
    inputs: list[Any],
    call: Callable[[], Awaitable[Any]],
    to_logits: Callable[[Any], Array],
) -> Row:
    check = partial(check_logits, bench, model, inputs)
    workload = ("corpus", bench.checkpoint(model), inputs, 512)
    row = await bench.versus_peer(name, timed(call), None, workload, check)
    row.checks.insert(0, check(to_logits(await call())))
    return row


async def rerank(bench: Bench) -> Rows:
    async with await bench.load(asyncgrad.Reranker, "reranker") as reranker:
        for documents in bench.sentences[:10], bench.sentences[:1000]:
            name, pairs = f"Rerank {len(documents):,} sentences", [(QUERY, each) for each in documents]
            call = partial(reranker.score, QUERY, documents)
            yield await versus_peer(bench, name, "reranker", pairs, call, lambda scores: scores[:, None])


async def classify(bench: Bench) -> Rows:
    async with await bench.load(asyncgrad.TextClassifier, "classifier") as classifier:
        for texts in bench.sentences[:3], bench.sentences[:1000]:
            name, call = f"Classify {len(texts):,} sentences", partial(classifier.classify, texts)
            yield await versus_peer(bench, name, "classifier", texts, call, as_logits)
