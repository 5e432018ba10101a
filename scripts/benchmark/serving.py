"""Jobs that a server cares about: many callers, reused prefixes and level memory."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import numpy as np

import asyncgrad
from asyncgrad.functional import packed_attention

from . import reference
from .context import Bench, Rows
from .decoding import Decoding
from .encoding import batch
from .probes import anonymous_memory
from .timing import Check, Row, elapsed, self_timed, timed

MIB = 2**20


async def callers(bench: Bench) -> Rows:
    texts, ids = batch(bench, "minilm", (256, 128))
    expected = reference.embed(reference.model(bench.checkpoint("minilm")), ids)
    async with await bench.load(asyncgrad.Embedder, "minilm") as embedder:

        async def crowd() -> list[Any]:
            return await asyncio.gather(*map(embedder.embed, texts))

        samples = await bench.race(timed(crowd), timed(partial(embedder.embed, texts)))
        check = reference.check_close(np.stack(await crowd()), expected, None)
    yield Row(f"MiniLM, {len(texts)} callers of 128 tokens", *samples, "one call", target=0.8, checks=[check])


async def streams(bench: Bench) -> Rows:
    async with await bench.load(asyncgrad.Generator, "135m") as llm:
        lone, *crowd = (Decoding(bench, llm) for _ in range(1 + bench.size(32, 3)))

        async def together() -> float:
            seconds = await elapsed(lambda: asyncio.gather(*(stream.run() for stream in crowd)))
            return seconds / sum(stream.count for stream in crowd)

        samples = await bench.race(self_timed(together), self_timed(lone.run))
    right = sum(stream.check("135m").passed for stream in crowd)
    check = Check(right == len(crowd), f"{right}/{len(crowd)} streams right")
    yield Row(
        f"Decode 135M, {len(crowd)} streams, a token", *samples, "one stream", target=10, checks=[check]
    )


async def second_turn(bench: Bench) -> Rows:
    folder, length = bench.checkpoint("135m"), bench.size(2000, 80)
    checks = []
    async with await bench.load(asyncgrad.Generator, "135m") as llm:
        generate = partial(llm.generate, temperature=0, ignore_eos=True)

        async def first_token(warm: bool) -> float:
            chat = [{"role": "user", "content": bench.text(folder, length)}]
            reply = (await generate(chat, max_tokens=8)).text if warm else bench.text(folder, 8)
            chat += [{"role": "assistant", "content": reply}, {"role": "user", "content": "Why is that?"}]
            seconds = await elapsed(partial(generate, chat, max_tokens=1))
            if warm and not checks:
                ids = reference.tokenizer(folder).apply_chat_template(chat, add_generation_prompt=True)
                tokens = list((await generate(chat, max_tokens=8)).token_ids)
                checks.append(reference.check_greedy(folder, ids["input_ids"], tokens, None))
            return seconds

        samples = await bench.race(*(self_timed(partial(first_token, warm)) for warm in (True, False)))
    yield Row(
        f"135M, first token of turn 2 after {length:,} tokens", *samples, "cold", target=5, checks=checks
    )


async def steady(bench: Bench) -> Rows:
    longest, calls = bench.size(256, 32), bench.size(200, 10)

    async def measure(title: str, device: Any, call: Callable[[list[int]], Awaitable[object]]) -> list[Row]:
        for power in range(longest.bit_length()):
            await call(bench.ids(2**power))
        await device.synchronize()
        compiled, before = device.backend.compiler.compiled, device.memory()
        host = anonymous_memory()
        for length in bench.rng.integers(1, longest + 1, calls):
            await call(bench.ids(length))
        await device.synchronize()
        name, after = f"{title}, {calls} calls of random lengths", device.memory()
        cached = Check(True, f"cached memory grew {(after.cached - before.cached) / MIB:.1f} MiB")
        growth = (after.in_use - before.in_use) / MIB
        return [
            Row(f"{name}: compilations", [device.backend.compiler.compiled - compiled], at_most=0, unit=""),
            Row(f"{name}: growth of memory in use", [growth], at_most=0, unit="MiB", checks=[cached]),
            Row(f"{name}: growth of host memory", [(anonymous_memory() - host) / MIB], unit="MiB"),
        ]

    async with await bench.load(asyncgrad.Embedder, "minilm") as embedder:
        for row in await measure("MiniLM", embedder.device, lambda ids: embedder.embed_tokens([ids])):
            yield row
    async with await bench.load(asyncgrad.Generator, "135m") as llm:
        for row in await measure("135M", llm.device, partial(llm.generate, max_tokens=4, temperature=0)):
            yield row


async def attention_memory(bench: Bench) -> Rows:
    """Four times the length takes about 4 times the memory if growth is linear, and 16 if it is quadratic."""
    length, peaks, checks = bench.size(4096, 256), [], []
    for tokens in length, 4 * length:
        arrays = bench.rng.standard_normal((3, tokens, 8, 64), np.float32)
        ranges = np.array([(0, end + 1) for end in range(tokens)], np.int32)
        async with await asyncgrad.Device.open(bench.device) as device:  # so that the peak is this call's
            tensors = [asyncgrad.Tensor(array, device=device) for array in (*arrays, ranges)]
            last = await (await packed_attention(*tensors).realize())[-1].numpy()
            peaks.append(device.memory().peak / MIB)
        checks.append(reference.check_close(last, reference.attend_last(arrays), None))
    checks.append(Check(True, f"{peaks[0]:.0f} and {peaks[1]:.0f} MiB, with the inputs and the result"))
    name = f"Attention, peak memory at {4 * length:,} tokens over that at {length:,}"
    yield Row(name, [peaks[1] / peaks[0]], at_most=5, unit="times", checks=checks)
