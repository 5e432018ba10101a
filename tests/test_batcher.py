"""Concurrent calls share steps, and never each other's results or errors."""

import asyncio
import itertools
import time

import numpy as np
import pytest
from serving import (
    MAX_LENGTH,
    VOCAB,
    WIDTH,
    at_rest,
    piled_up,
    returns_to,
    text,
    together,
    until,
    watch_tokenizer,
)

from asyncgrad import Embedder, InputError, OverloadedError
from asyncgrad.tasks.encoding import TextJob

pytestmark = pytest.mark.filterwarnings("ignore:text beyond")


@pytest.fixture
def embedder(tiny_embedder):
    return tiny_embedder


@pytest.fixture
def steps(monkeypatch):
    """The number of texts in each step."""
    sizes, run = [], TextJob.run

    def watched(job, prepared):
        sizes.append(len(prepared))
        time.sleep(0.001)
        return run(job, prepared)

    monkeypatch.setattr(TextJob, "run", watched)
    return sizes


async def test_concurrent_calls_share_steps_and_equal_serial_ones(embedder, steps):
    texts = [text(seed, 3 * MAX_LENGTH if seed % 7 == 0 else seed % 12) for seed in range(200)]
    crowd = await piled_up(embedder.device, map(embedder.embed, texts))
    assert len(steps) < 40
    np.testing.assert_allclose(crowd, [await embedder.embed(each) for each in texts], atol=1e-5)


async def test_a_long_list_keeps_its_order(embedder):
    texts = [text(seed, 1 + seed) for seed in range(30)]
    order = np.random.default_rng(0).integers(0, 30, 1500)
    rows = await embedder.embed([texts[place] for place in order])
    np.testing.assert_allclose(rows, (await embedder.embed(texts))[order], atol=1e-5)


async def test_empty_inputs_give_finite_vectors(embedder):
    for given, shape in [("", (WIDTH,)), (["a", "", " "], (3, WIDTH)), ([], (0, WIDTH)), ("a", (WIDTH,))]:
        vectors = await embedder.embed(given)
        assert vectors.shape == shape
        assert np.isfinite(vectors).all()


async def test_a_huge_call_starves_nobody_and_stops_when_cancelled(embedder, steps):
    start = await at_rest(embedder.device)
    huge = asyncio.create_task(embedder.embed([text(0, 40)] * 1_000_000))
    await until(lambda: steps)
    await embedder.embed("small")
    assert not huge.done()
    huge.cancel()
    await asyncio.wait([huge])
    await embedder.device.synchronize()
    launched = len(steps)
    for _ in range(5):
        await embedder.embed("small")
    assert steps[launched:] == [1] * 5
    await returns_to(embedder.device, start)


async def test_little_of_a_huge_text_is_tokenised(embedder, monkeypatch):
    start, lengths = text(0, 2 * MAX_LENGTH), watch_tokenizer(monkeypatch, embedder)
    vector = await embedder.embed(start + " maps" * 700_000)
    assert sum(lengths) < 10_000
    np.testing.assert_allclose(vector, await embedder.embed(start), atol=1e-5)


class OddIds:
    """Token ids that fail in ways that nobody planned for."""

    def size(self):
        return 2

    def __iter__(self):
        raise ZeroDivisionError


async def test_a_bad_item_fails_only_its_caller_and_gives_its_index(embedder):
    expected = await embedder.embed("good")
    bad = [
        embedder.embed(["a", "b", None]),
        embedder.embed(["a", "\ud800"]),
        embedder.embed(["a " * 500], truncate=False),
        embedder.embed_tokens([[1], [1], [1], [VOCAB]]),
        embedder.embed_tokens([[1], itertools.repeat(1)]),
        embedder.embed_tokens([[1], {1, 2}]),
        embedder.embed_tokens(np.ones((1, MAX_LENGTH + 1), int)),
        embedder.embed_tokens([OddIds()]),
        embedder.embed_tokens([(1 // 0 for _ in "a")]),
    ]
    outcomes = await piled_up(
        embedder.device, [call for each in bad for call in (embedder.embed("good"), each)]
    )
    np.testing.assert_allclose(outcomes[::2], [expected] * len(bad), atol=1e-5)
    errors = outcomes[1::2]
    for error, index in zip(errors, (2, 1, 0, 3, 1, 1, 0), strict=False):
        assert isinstance(error, InputError)
        assert f"item {index}:" in str(error)
    assert all(isinstance(error, ZeroDivisionError) for error in errors[7:])


async def test_a_full_queue_refuses_more_and_recovers(serving_device, tiny_bert):
    async with await Embedder.load(tiny_bert, device=serving_device, max_waiting=3) as embedder:
        outcomes = await piled_up(embedder.device, [embedder.embed("a") for _ in range(5)])
        assert [isinstance(each, OverloadedError) for each in outcomes] == [False] * 3 + [True] * 2
        np.testing.assert_allclose(await embedder.embed("a"), outcomes[0], atol=1e-5)


async def test_steps_shrink_when_there_is_little_room_to_read_them(embedder):
    device, expected = embedder.device, await embedder.embed("a")
    device.backend.allocator.limit = await at_rest(device) + 1024
    await device.free_cache()
    for rows in await together(*[embedder.embed(["a"] * 100) for _ in range(3)]):
        np.testing.assert_allclose(rows, [expected] * 100, atol=1e-5)
