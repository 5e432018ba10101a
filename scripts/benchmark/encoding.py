"""Jobs of one forward pass: embedding texts and classifying images."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import asyncgrad

from . import inputs, reference
from .context import TITLES, Bench, Rows
from .inputs import Array
from .timing import Check, Row, blocking, timed

Size = tuple[int, int]  # texts, and tokens in each


def batch(bench: Bench, model: str, size: Size) -> tuple[list[str], list[list[int]]]:
    """Texts of exactly this size, and their token ids."""
    folder = bench.checkpoint(model)
    texts = [bench.text(folder, size[1]) for _ in range(bench.size(size[0], min(size[0], 2)))]
    return texts, reference.tokenizer(folder)(texts)["input_ids"]


async def embed(
    bench: Bench, model: str, sizes: dict[Size, int | None], dtype: str | None = None, from_text: bool = False
) -> Rows:
    folder = bench.checkpoint(model)
    async with await bench.load(asyncgrad.Embedder, model, dtype) as embedder:
        for size, target in sizes.items():
            texts, ids = batch(bench, model, size)
            call = partial(embedder.embed, texts) if from_text else partial(embedder.embed_tokens, ids)
            expected = reference.embed(reference.model(folder), ids)
            check = partial(reference.check_close, expected=expected, dtype=dtype)
            name = f"{TITLES[model]}, {len(ids)} x {size[1]} tokens{', from text' if from_text else ''}"
            workload = ("embed", folder, ids, texts if from_text else None)
            row = await bench.versus_peer(name, timed(call), dtype, workload, check)
            row.checks.insert(0, check(await call()))
            row.target = target
            if not from_text:
                row.pytorch = await bench.pytorch(folder, partial(reference.embed, ids=ids))
            yield row


def check_corpus(bench: Bench, vectors: Array) -> Check:
    """Compares 200 or so of the corpus's vectors, spread evenly over it."""
    if len(vectors) != len(bench.sentences):
        return Check(False, f"{len(vectors)} vectors for {len(bench.sentences)} sentences")
    folder, step = bench.checkpoint("minilm"), bench.size(50, 5)
    ids = reference.tokenizer(folder)(bench.sentences[::step], truncation=True, max_length=256)["input_ids"]
    return reference.check_close(vectors[::step], reference.embed(reference.model(folder), ids), None)


async def corpus(bench: Bench) -> Rows:
    texts, check = bench.sentences, partial(check_corpus, bench)
    async with await bench.load(asyncgrad.Embedder, "minilm") as embedder:
        call = partial(embedder.embed, texts)
        workload = ("corpus", bench.checkpoint("minilm"), texts, embedder.max_length)
        row = await bench.versus_peer(f"MiniLM, {len(texts):,} sentences", timed(call), None, workload, check)
        row.checks.insert(0, check(await call()))
        row.target = 2
        yield row


def check_labels(folder: Path, results: list[Any], logits: Array) -> Check:
    """Compares the best scores as logits, in which an error is the same size for every label."""
    expected, scale = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True), np.abs(logits).max()
    names = np.array([name for _, name in sorted(reference.model(folder).config.id2label.items())])
    for row, labels in zip(expected, results, strict=True):
        for label, score in labels:  # ImageNet has two labels of one name.
            if not np.isclose(row[names == label], np.log(score), 0, 1e-4 * scale).any():
                return Check(False, f"{label} does not have the score {score}")
    actual = np.log([[score for _, score in labels] for labels in results])
    return reference.check_close(actual, np.sort(expected)[:, :-6:-1], None, scale)


async def classify(
    bench: Bench, model: str, sizes: dict[int, int | None], dtype: str | None = None, from_files: bool = False
) -> Rows:
    folder = bench.checkpoint(model)
    preprocess = inputs.Preprocessor(folder)
    async with await bench.load(asyncgrad.ImageClassifier, model, dtype) as classifier:
        for count, target in sizes.items():
            paths = inputs.photos(bench.work / "photos", bench.size(count, min(count, 2)))
            images = preprocess(paths)
            logits = reference.classify(reference.model(folder), images)
            check = partial(reference.check_close, expected=logits, dtype=dtype, scale=np.abs(logits).max())
            if from_files:
                call = partial(classifier.classify, paths, top_k=5)
            else:
                call = partial(classifier.logits, np.stack([preprocess.pixels(path) for path in paths]))
            name = f"{TITLES[model]}, batch {len(paths)}{', from JPEG files' if from_files else ''}"
            workload = ("classify", folder, paths, from_files)
            row = await bench.versus_peer(name, timed(call), dtype, workload, check)
            ours = await call()
            row.checks.insert(0, check_labels(folder, ours, logits) if from_files else check(ours))
            row.target = target
            if not from_files:
                row.pytorch = await bench.pytorch(folder, partial(reference.classify, images=images))
            yield row


async def on_cpu(bench: Bench) -> Rows:
    folder = bench.checkpoint("minilm")
    net = reference.model(folder, "cpu")
    async with await asyncgrad.Embedder.load(str(folder), device="cpu") as embedder:
        for size in (1, 16), (32, 128):
            _, ids = batch(bench, "minilm", size)
            call, theirs = partial(embedder.embed_tokens, ids), partial(reference.embed, net, ids)
            ours, rival = await bench.race(timed(call), blocking(theirs), seconds=0.3)
            checks = [reference.check_close(await call(), theirs(), None)]
            name = f"cpu: MiniLM, {len(ids)} x {size[1]} tokens"
            yield Row(name, ours, rival, "PyTorch CPU f32", target=0.5, checks=checks)
