"""Jobs that generate tokens."""

import asyncio
import time
from functools import partial
from typing import Any

import asyncgrad

from . import checkpoints, reference
from .context import TITLES, Bench, Rows
from .timing import Check, Row, blocking, self_timed, timed

PROMPT = 16


class Decoding:
    """Streams from a new prompt each time, and keeps the last result to be checked."""

    def __init__(
        self, bench: Bench, llm: Any, length: int = PROMPT, count: int = 128, **sampling: Any
    ) -> None:
        self.bench, self.llm, self.length = bench, llm, length
        self.count = bench.size(count, min(count, 6))
        self.options = {"max_tokens": self.count, "ignore_eos": True, "temperature": 0} | sampling
        self.prompt: list[int] = []
        self.tokens: list[int] = []

    async def run(self, with_prompt: bool = True) -> float:
        """Seconds a token, from the call or else from the first piece."""
        self.prompt = self.bench.ids(self.length)
        start, first = time.perf_counter(), 0.0
        async with self.llm.stream(self.prompt, **self.options) as stream:
            async for _ in stream:
                first = first or time.perf_counter()
        end, self.tokens = time.perf_counter(), list(stream.result.token_ids)
        if len(self.tokens) != self.count:
            raise RuntimeError(f"asked for {self.count} tokens and got {len(self.tokens)}")
        return (end - start) / self.count if with_prompt else (end - first) / (self.count - 1)

    def check(self, model: str, dtype: str | None = None) -> Check:
        return reference.check_greedy(self.bench.checkpoint(model), self.prompt, self.tokens, dtype)


async def decode(bench: Bench, model: str, dtype: str | None = None) -> Rows:
    folder, prompt = bench.checkpoint(model), bench.ids(PROMPT)
    async with await bench.load(asyncgrad.Generator, model, dtype) as llm:
        ours = Decoding(bench, llm)
        check = partial(reference.check_greedy, folder, prompt, dtype=dtype)
        name, workload = f"Decode {TITLES[model]}, a token", ("decode", folder, prompt, ours.count)
        row = await bench.versus_peer(name, self_timed(ours.run), dtype, workload, check)
    row.checks.insert(0, ours.check(model, dtype))
    row.target = 10
    row.pytorch = await bench.pytorch(folder, partial(reference.generate, prompt=prompt, count=12), per=12)
    yield row


async def prefill(bench: Bench, model: str) -> Rows:
    folder = bench.checkpoint(model)
    async with await bench.load(asyncgrad.Generator, model) as llm:
        for length in bench.size(512, 32), bench.size(2048, 96):
            ours, prompt = Decoding(bench, llm, length, count=1), bench.ids(length)
            check = partial(reference.check_greedy, folder, prompt, dtype=None)
            name, workload = f"Prefill {TITLES[model]}, {length:,} tokens", ("prefill", folder, prompt)
            row = await bench.versus_peer(name, self_timed(ours.run), None, workload, check)
            row.checks.insert(0, ours.check(model))
            row.target = 2
            row.pytorch = await bench.pytorch(folder, partial(reference.generate, prompt=prompt, count=1))
            yield row


async def long_context(bench: Bench) -> Rows:
    length = bench.size(4096, 128)
    for model in "135m", "1b":
        async with await bench.load(asyncgrad.Generator, model) as llm:
            long, short = Decoding(bench, llm, length), Decoding(bench, llm)
            samples = await bench.race(
                *(self_timed(partial(way.run, with_prompt=False)) for way in (long, short))
            )
        name = f"Decode {TITLES[model]} after {length:,} tokens, a token"
        yield Row(name, *samples, "short context", target=0.6, checks=[long.check(model)])


async def sampling(bench: Bench) -> Rows:
    settings = {"temperature": 0.8, "top_p": 0.9}
    for model in "135m", "1b":
        async with await bench.load(asyncgrad.Generator, model) as llm:
            sampled, greedy = Decoding(bench, llm, seed=0, **settings), Decoding(bench, llm)
            samples = await bench.race(self_timed(sampled.run), self_timed(greedy.run))
        check = reference.check_nucleus(bench.checkpoint(model), sampled.prompt, sampled.tokens, **settings)
        name = f"Decode {TITLES[model]} with top-p, a token"
        yield Row(name, *samples, "greedy", target=1 / 1.15, checks=[check])


async def int4(bench: Bench) -> Rows:
    async with (
        await bench.load(asyncgrad.Generator, "1b", "int4") as narrow,
        await bench.load(asyncgrad.Generator, "1b", "float16") as wide,
    ):
        ours = Decoding(bench, narrow)
        samples = await bench.race(self_timed(ours.run), self_timed(Decoding(bench, wide).run))
    yield Row("Decode 1B, a token, int4", *samples, "float16", target=1.4, checks=[ours.check("1b", "int4")])


def check_transcript(actual: str, expected: str) -> Check:
    words, right = actual.split(), expected.split()
    return Check(words == right != [], f"{sum(map(str.__eq__, words, right))}/{len(right)} words equal")


async def whisper(bench: Bench) -> Rows:
    """The peer has no fused graph for Whisper here, so the rival is transformers."""
    folder, rival = bench.checkpoint("whisper"), f"PyTorch {checkpoints.DEVICE.upper()} f32"
    async with await bench.load(asyncgrad.Transcriber, "whisper") as transcriber:
        for count in 1, bench.size(8, 2):
            clips = [bench.audio(25) for _ in range(count)]

            async def ours(clips: list[Any] = clips) -> list[Any]:
                return await asyncio.gather(*[transcriber.transcribe(clip, language="en") for clip in clips])

            theirs = partial(reference.transcribe, reference.model(folder), folder, clips)
            samples = await bench.race(timed(ours), blocking(theirs))
            check = check_transcript(" ".join(done.text for done in await ours()), theirs())
            yield Row(f"Whisper tiny, {count} x 25 s of audio", *samples, rival, checks=[check])


async def on_cpu(bench: Bench) -> Rows:
    folder = bench.checkpoint("135m")
    async with await asyncgrad.Generator.load(str(folder), device="cpu") as llm:
        ours = Decoding(bench, llm, count=24)
        theirs = partial(reference.generate, reference.model(folder, "cpu"), bench.ids(PROMPT), ours.count)
        samples = await bench.race(self_timed(ours.run), blocking(theirs, per=ours.count))
    yield Row(
        "cpu: decode 135M, a token", *samples, "PyTorch CPU f32", target=0.5, checks=[ours.check("135m")]
    )
