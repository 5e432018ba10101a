"""`asyncgrad rerank` and `asyncgrad classify`."""

from argparse import Namespace
from functools import partial

import asyncgrad
from asyncgrad.cli.common import fetch, load_options, model_name, print_json, profiled, task_name
from asyncgrad.cli.lines import Chunk, Lines
from asyncgrad.errors import InputError
from asyncgrad.ir.dtypes import Array
from asyncgrad.tasks.labels import Label

IMAGES_IN_A_CHUNK = 64
IMAGE_SUFFIXES = (".avif", ".bmp", ".gif", ".heic", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")


async def rerank(args: Namespace) -> None:
    lines = Lines(args)
    reranker = await asyncgrad.Reranker.load(model_name(args, "rerank"), **load_options(args))
    ranking: list[tuple[float, int, str]] = []  # With scores negated, so that ties keep their order.

    def add(chunk: Chunk, scores: Array) -> None:
        if scores.ndim > 1:
            raise InputError(f"{args.model} gives {scores.shape[1]} scores, not one; name a reranker")
        indices = range(chunk.start, chunk.start + len(scores))
        ranking.extend(zip((-scores).tolist(), indices, chunk.texts, strict=True))
        if args.top_k and len(ranking) > 2 * args.top_k:
            ranking[:] = sorted(ranking)[: args.top_k]

    async with profiled(reranker.device, args):
        await lines.map(partial(reranker.score, args.query, truncate=args.truncate), add)
    for negated, index, text in sorted(ranking)[: args.top_k]:
        if args.json:
            print_json({"index": index, "score": -negated, "text": text})
        else:
            print(f"{-negated:.4f}\t{text}")


async def classify(args: Namespace) -> None:
    lines = Lines(args)

    def write(chunk: Chunk, rows: list[list[Label]]) -> None:
        for index, (text, labels) in enumerate(zip(chunk.texts, rows, strict=True), chunk.start):
            if args.json:
                print_json({"index": index, "input": text, "labels": [label._asdict() for label in labels]})
            else:
                print("\t".join(f"{label}\t{score:.4f}" for label, score in labels), flush=True)

    if await _wants_images(args, lines):
        images = await asyncgrad.ImageClassifier.load(
            model_name(args, "classify-image"), **load_options(args)
        )
        async with profiled(images.device, args):
            await lines.map(lambda chunk: images.classify(chunk, top_k=args.top_k), write, IMAGES_IN_A_CHUNK)
    else:
        texts = await asyncgrad.TextClassifier.load(model_name(args, "classify"), **load_options(args))
        async with profiled(texts.device, args):
            await lines.map(
                lambda chunk: texts.classify(chunk, top_k=args.top_k, truncate=args.truncate), write
            )


async def _wants_images(args: Namespace, lines: Lines) -> bool:
    if args.image is not None:
        return bool(args.image)
    if args.model is not None:
        return task_name(fetch(args.model, args)) == "ImageClassifier"
    return (await lines.first()).lower().endswith(IMAGE_SUFFIXES)
