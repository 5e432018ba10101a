"""Large steps on the cpu run in blocks of rows, which the small tensors of other tests never reach."""

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from asyncgrad import Embedder, Generator, OutOfMemoryError, Tensor
from asyncgrad.backends.cpu import blocks, program, routines
from tests.conftest import open_device
from tests.graphs import Graph
from tests.references.stored import reference
from tests.text import CUT, DECODERS, ENCODERS, tiny

X = np.random.default_rng(0).standard_normal((61, 61)).astype(np.float32)


@pytest.fixture
async def cpu(monkeypatch):
    """A device that shares even three rows among three threads, on any machine."""
    with threadpool_limits(3):
        team, shared = blocks.Team(), []
    team.size, share = 3, team.share
    monkeypatch.setattr(team, "share", lambda work, cuts: shared.append(cuts) or share(work, cuts))
    monkeypatch.setattr(program, "team", lambda: team)
    for name in ("FEWEST_ROWS", "ROWS_EACH", "FEWEST_ELEMENTS"):
        monkeypatch.setattr(blocks, name, 1)
    before = threadpool_info()
    async with await open_device("cpu") as device:
        yield device
    assert shared
    assert threadpool_info() == before


async def test_a_step_that_needs_other_rows_gets_them(cpu):
    for formula in [
        lambda x: x - x.mean(-1, keepdims=True),
        lambda x: x - x.mean(0, keepdims=True),
        lambda x: (x + 1).T * (x + 1),
        lambda x: (x + 1)[::-1] * x,
        lambda x: (x + 1)[:, ::-1] * x,
        lambda x: (x + 1)[:, 1::2] * x[0, :30],
        lambda x: (x + 1) @ (x + 1).T,
        lambda x: (x @ x[:50].T).clip(0, 9) + x[:, :1],
        lambda x: x[:60].reshape(4, 15, 61).max(1),
    ]:
        np.testing.assert_allclose(await formula(Tensor(X, device=cpu)).numpy(), formula(X), atol=1e-4)


async def test_random_graphs_agree_with_numpy(cpu):
    for seed in range(400):
        tensor, expected = Graph(seed, 1 + seed % 14, cpu).pairs[-1]
        np.testing.assert_array_equal((await tensor.to(cpu).numpy()).astype(np.float64), expected)


@pytest.mark.parametrize("name", ["bert", "mpnet"])
async def test_an_encoder_embeds_as_sentence_transformers_does(cpu, name, tmp_path):
    async with await Embedder.load(tiny(name, tmp_path), device=cpu) as embedder:
        with pytest.warns(match=CUT):
            vectors = await embedder.embed(reference("tiny_encoders")["texts"])
    np.testing.assert_allclose(vectors, ENCODERS[name]["vectors"], rtol=0, atol=1e-4)


async def test_a_decoder_gives_the_greedy_tokens_of_transformers(cpu, tmp_path):
    async with await Generator.load(tiny("llama", tmp_path), device=cpu) as llm:
        for case in DECODERS["llama"]["cases"]:
            assert (await llm.generate(case["prompt"], max_tokens=16)).token_ids == case["token_ids"]


@pytest.mark.filterwarnings("error")
async def test_threads_divide_by_zero_without_a_warning(cpu):
    assert np.isinf(await (Tensor(X, device=cpu) / 0).numpy()).all()


async def test_a_thread_that_runs_out_of_memory_fails_only_its_own_call(cpu, monkeypatch):
    def refuse(*_):
        raise MemoryError

    x = Tensor(X, device=cpu)
    monkeypatch.setattr(routines, "matmul", refuse)
    with pytest.raises(OutOfMemoryError):
        await (x @ x).numpy()
    np.testing.assert_array_equal(await (x + 1).numpy(), X + 1)
