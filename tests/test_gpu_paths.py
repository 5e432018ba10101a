"""Whole models on the software adapter, with the plans, batch sizes and look-ahead that a GPU gets."""

import asyncio
from collections import deque

import numpy as np
import pytest

from asyncgrad import Embedder, Generator, Reranker
from asyncgrad.backends.webgpu.wgsl import choose
from asyncgrad.backends.webgpu.wgsl.tiles import Tile
from asyncgrad.runtime.worker import Reply
from asyncgrad.tasks.decoding import sequence
from tests.conftest import open_device
from tests.references.stored import reference
from tests.serving import PATIENCE
from tests.text import CUT, DECODERS, ENCODERS, tiny


@pytest.fixture(params=["discrete", "integrated", "split depth"])
async def gpu(request, monkeypatch):
    """Tiny models are too shallow to choose a split depth, so the last case asks for it wherever it fits."""
    ranked, split = choose.plans, []

    def plans(kernel, target):
        every = ranked(kernel, target)
        split.extend(found := [plan for plan in every if isinstance(plan, Tile) and plan.parts > 1])
        return found or every

    if request.param == "split depth":
        monkeypatch.setattr(choose, "plans", plans)
    integrated = request.param == "integrated"
    async with await open_device("restricted" if integrated else "webgpu") as device:
        compiler, device.backend.is_gpu = device.backend.compiler, True
        compiler.target = compiler.target._replace(kind="IntegratedGPU" if integrated else "DiscreteGPU")
        yield device
    assert split or request.param != "split depth"


async def test_an_encoder_embeds_as_sentence_transformers_does(gpu, tmp_path):
    texts, expected = reference("tiny_encoders")["texts"], ENCODERS["bert"]["vectors"]
    async with await Embedder.load(tiny("bert", tmp_path), device=gpu) as embedder:
        with pytest.warns(match=CUT):
            np.testing.assert_allclose(await embedder.embed(texts), expected, rtol=0, atol=1e-4)
        np.testing.assert_allclose(await embedder.embed(texts[0]), expected[0], rtol=0, atol=1e-4)


async def test_a_large_batch_that_keeps_only_first_tokens_scores_as_cross_encoder_does(gpu, tmp_path):
    [pairs] = reference("tiny_encoders")["pairs"]
    async with await Reranker.load(tiny("bert", tmp_path), device=gpu) as reranker:
        with pytest.warns(match=CUT):
            scores = await reranker.score(pairs["query"], pairs["documents"] * 8)
    np.testing.assert_allclose(scores, np.tile(ENCODERS["bert"]["scores"], (8, 1)), rtol=0, atol=1e-4)


async def test_a_decoder_gives_the_greedy_tokens_of_transformers(gpu, tmp_path):
    cases = DECODERS["llama"]["cases"]
    async with await Generator.load(tiny("llama", tmp_path), device=gpu) as llm:
        alone = await llm.generate(cases[1]["prompt"], max_tokens=16)
        together = await asyncio.gather(*[llm.generate(case["prompt"], max_tokens=16) for case in cases])
    assert alone.token_ids == cases[1]["token_ids"]
    assert [done.token_ids for done in together] == [case["token_ids"] for case in cases]


@pytest.mark.parametrize("penalty", [1, 1.2])
async def test_pieces_gather_only_while_another_token_is_under_way(tiny_llama, monkeypatch, penalty):
    """A penalty needs each token on the host before the next step, so nothing may be held back."""
    woken, wake = [], sequence.Sequence._wake
    monkeypatch.setattr(sequence, "GATHER", 1e6)
    monkeypatch.setattr(sequence.Sequence, "_wake", lambda self: woken.append(len(self.tokens)) or wake(self))
    async with await open_device("webgpu") as device:
        device.backend.is_gpu = True
        async with await Generator.load(tiny_llama, device=device) as llm:
            stream = llm.stream([300], max_tokens=80, ignore_eos=True, repetition_penalty=penalty)
            pieces = [piece async for piece in stream]
    assert "".join(pieces) == stream.result.text
    assert woken[0] == 2
    assert len(woken) < len(pieces) / 2 if penalty == 1 else len(woken) >= len(pieces) - 1


async def test_a_gathered_piece_arrives_though_the_next_token_is_held_up():
    class Digits:
        stopped, push = False, str

    request = sequence.Sequence([1], 9, sequence.Sampling(0, 1, 0, 1, 0), frozenset(), Digits(), None)
    request.unread, request.pending = deque(), 3
    request.accept(4)
    request.waiter = Reply()
    request.accept(5)
    await asyncio.wait_for(request.waiter.wait(), PATIENCE)
    assert list(request.unread) == ["4", "5"]
