"""Calls, streams, bad inputs and cancellations all at once, with little memory."""

import asyncio
import random
from collections import Counter

import anyio
import numpy as np
import pytest
from conftest import open_device
from serving import PAGE_BYTES, leave_only, prompt, returns_to, text

from asyncgrad import Embedder, Generator, InputError, OutOfMemoryError

CALLERS = 24
TEXTS = [text(seed, seed % 25) for seed in range(50)]
REQUESTS = [
    (
        prompt(seed % 3, 16 * (seed % 4)) + prompt(100 + seed, 1 + 3 * seed),  # Some start alike.
        {"max_tokens": 75 if seed % 8 == 0 else 2 + seed, "ignore_eos": True, "seed": seed}
        | [{}, {"temperature": 1, "top_p": 0.9}, {"repetition_penalty": 1.3}, {"stop": " the"}][seed % 4],
    )
    for seed in range(16)
]


class Crowd:
    """Each operation checks its own answer against the serial one."""

    def __init__(self, embedder, llms, vectors, completions):
        self.embedder, self.llms, self.vectors, self.completions = embedder, llms, vectors, completions

    def request(self, draw):
        place = draw.randrange(len(REQUESTS))
        return draw.choices(self.llms, (4, 1))[0], *REQUESTS[place], self.completions[place]

    async def embed(self, draw):
        places = draw.choices(range(len(TEXTS)), k=draw.choice((1, 1, 3, 40)))
        rows = await self.embedder.embed([TEXTS[place] for place in places])
        np.testing.assert_allclose(rows, self.vectors[places], atol=1e-5)

    async def generate(self, draw):
        llm, ids, options, expected = self.request(draw)
        assert await llm.generate(ids, **options) == expected

    async def stream(self, draw):
        llm, ids, options, expected = self.request(draw)
        async with llm.stream(ids, **options) as stream:
            await anyio.sleep(draw.choice((0, 0, 0.3)))  # Long enough to be paused.
            assert "".join([piece async for piece in stream]) == expected.text
        assert stream.result == expected

    async def abandon(self, draw):
        llm, ids, options, expected = self.request(draw)
        async for piece in llm.stream(ids, **options):
            assert expected.text.startswith(piece)
            break

    async def misuse(self, draw):
        with pytest.raises(InputError):
            await (self.embedder.embed(["a", None]) if draw.random() < 0.5 else self.llms[0].generate([-1]))

    async def overreach(self, _):
        with pytest.raises(OutOfMemoryError):
            await self.llms[0].generate([5], max_tokens=500)

    async def operate(self, seed):
        draw = random.Random(seed)
        operations = [self.embed, self.generate, self.stream, self.abandon, self.misuse, self.overreach]
        operation = draw.choices(operations, (6, 4, 3, 2, 1, 1))[0](draw)
        delay = draw.choice((0, 0.001, 0.01, 0.1)) * draw.random()
        match draw.choices(("whole", "scope", "task"), (4, 1, 1))[0]:
            case "whole":
                await operation
            case "scope":
                with anyio.move_on_after(delay) as scope:
                    await operation
                return "cancelled" if scope.cancelled_caught else "answered"
            case "task":
                try:
                    await asyncio.wait_for(asyncio.create_task(operation), delay + 1e-6)
                except TimeoutError:
                    return "cancelled"
        return "answered"


@pytest.mark.parametrize("operations", [150, pytest.param(10_000, marks=pytest.mark.large)])
@pytest.mark.parametrize(("backend_name", "as_gpu"), [("cpu", False), ("webgpu", False), ("webgpu", True)])
async def test_every_answer_equals_the_serial_one_and_memory_returns(
    operations, backend_name, as_gpu, tiny_bert, tiny_llama
):
    device = await open_device(backend_name, memory_limit=64 << 20)
    device.backend.is_gpu |= as_gpu  # Larger steps, and more of them under way.
    embedder = await Embedder.load(tiny_bert, device=device)
    llms = [await Generator.load(tiny_llama, device=device) for _ in range(2)]
    await leave_only(device, 24 * PAGE_BYTES)
    start, allocator = device.memory().in_use, device.backend.allocator
    vectors = np.stack([await embedder.embed(each) for each in TEXTS])
    crowd = Crowd(
        embedder, llms, vectors, [await llms[0].generate(ids, **options) for ids, options in REQUESTS]
    )
    seeds, outcomes = iter(range(operations)), Counter()

    async def caller():
        for seed in seeds:
            async with asyncio.timeout(300):
                outcomes.update([await crowd.operate(seed)])
            memory = device.memory()
            assert memory.in_use + memory.cached <= allocator.limit

    await asyncio.gather(*[caller() for _ in range(CALLERS)])
    print(dict(outcomes))
    assert outcomes["cancelled"] > operations / 20
    assert outcomes["answered"] > operations / 2
    await returns_to(device, start)
