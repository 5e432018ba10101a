"""Jobs that time a command, from the start of its process to the end."""

import json
import wave
from pathlib import Path

import numpy as np

from . import inputs, reference
from .context import Bench, Rows
from .decoding import check_transcript
from .encoding import check_corpus, check_labels
from .processes import python
from .scoring import QUERY, as_logits, check_logits
from .timing import Check, Row, elapsed


async def command(bench: Bench, verb: str, model: str, *arguments: object) -> tuple[str, list[float]]:
    """What the command prints, and the time of a second run, for which the caches are warm."""
    line = "-m", "asyncgrad", verb, "--model", bench.checkpoint(model), "--device", bench.device, *arguments
    return await python(*line), [await elapsed(lambda: python(*line))]


def lines(bench: Bench) -> Path:
    path = bench.work / "lines.txt"
    path.write_text("".join(f"{text}\n" for text in bench.sentences), encoding="utf-8")
    return path


def labels(printed: str) -> list[list[tuple[str, float]]]:
    rows = [json.loads(line)["labels"] for line in printed.splitlines()]
    return [[(each["label"], each["score"]) for each in row] for row in rows]


async def embed(bench: Bench) -> Rows:
    vectors = bench.work / "vectors.npy"
    vectors.unlink(missing_ok=True)
    _, seconds = await command(bench, "embed", "minilm", "--input", lines(bench), "--output", vectors)
    name = f"asyncgrad embed, {len(bench.sentences):,} lines"
    yield Row(name, seconds, checks=[check_corpus(bench, np.load(vectors))])


async def generate(bench: Bench) -> Rows:
    folder, question, count = bench.checkpoint("135m"), "Why is the sky blue?", bench.size(128, 6)
    printed, seconds = await command(bench, "generate", "135m", "--max-tokens", count, "--json", question)
    messages, tokens = [{"role": "user", "content": question}], json.loads(printed)["token_ids"]
    chat = reference.tokenizer(folder).apply_chat_template(messages, add_generation_prompt=True)
    check = reference.check_greedy(folder, chat["input_ids"], tokens, None)
    yield Row(f"asyncgrad generate, 135M, {len(tokens)} tokens", seconds, checks=[check])


async def rerank(bench: Bench) -> Rows:
    printed, seconds = await command(bench, "rerank", "reranker", QUERY, "--input", lines(bench), "--json")
    rows, pairs = list(map(json.loads, printed.splitlines())), [(QUERY, each) for each in bench.sentences]
    scores = np.array([[row["score"]] for row in rows])
    order = Check(bool((np.diff(scores[:, 0]) <= 0).all()), "best first")
    check = check_logits(bench, "reranker", pairs, scores[np.argsort([row["index"] for row in rows])])
    yield Row(f"asyncgrad rerank, {len(pairs):,} lines", seconds, checks=[check, order])


async def classify(bench: Bench) -> Rows:
    printed, seconds = await command(bench, "classify", "classifier", "--input", lines(bench), "--json")
    check = check_logits(bench, "classifier", bench.sentences, as_logits(labels(printed)))
    yield Row(f"asyncgrad classify, {len(bench.sentences):,} lines", seconds, checks=[check])

    folder, paths = bench.checkpoint("resnet"), inputs.photos(bench.work / "photos", bench.size(100, 2))
    printed, seconds = await command(bench, "classify", "resnet", "--json", *paths)
    logits = reference.classify(reference.model(folder), inputs.Preprocessor(folder)(paths))
    name = f"asyncgrad classify, ResNet-50, {len(paths)} JPEG files"
    yield Row(name, seconds, checks=[check_labels(folder, labels(printed), logits)])


async def transcribe(bench: Bench) -> Rows:
    folder, path, audio = bench.checkpoint("whisper"), bench.work / "noise.wav", bench.audio(25)
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes((audio * 2**15).astype("<i2").tobytes())
    text, seconds = await command(bench, "transcribe", "whisper", "--language", "en", path)
    check = check_transcript(text, reference.transcribe(reference.model(folder), folder, [audio]))
    yield Row("asyncgrad transcribe, Whisper tiny, 25 s of audio", seconds, checks=[check])
