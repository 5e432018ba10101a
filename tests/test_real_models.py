"""MiniLM and SmolLM2 against stored outputs of sentence-transformers and transformers."""

import asyncio

import numpy as np
import pytest
from references.stored import MINILM, SMOLLM2, reference, resaved

from asyncgrad import Embedder, Generator
from asyncgrad.checkpoint.source import find_checkpoint

pytestmark = pytest.mark.hub
layouts = pytest.mark.parametrize("layout", ["published", "resaved"])


def source(model, name, layout, folder):
    return model if layout == "published" else resaved(name, find_checkpoint(model).folder, folder)


@layouts
async def test_minilm_matches_sentence_transformers_alone_and_batched(layout, serving_device, tmp_path):
    texts, vectors = reference("minilm").values()
    async with await Embedder.load(
        source(MINILM, "minilm", layout, tmp_path), device=serving_device
    ) as embedder:
        assert (embedder.dim, embedder.max_length) == (384, 256)
        with pytest.warns(UserWarning, match="256 tokens"):
            alone = [await embedder.embed(text) for text in texts]
            batched = await embedder.embed(texts)
    assert batched.dtype == np.float32
    np.testing.assert_allclose(alone, vectors, atol=1e-4, rtol=0)
    np.testing.assert_allclose(batched, vectors, atol=1e-4, rtol=0)


@layouts
@pytest.mark.parametrize("extent", ["usual", pytest.param("full", marks=pytest.mark.large)])
async def test_smollm2_writes_the_greedy_tokens_of_transformers(layout, extent, serving_device, tmp_path):
    cases, count = reference("smollm2")["cases"], 24
    if serving_device.info.software and extent == "usual":  # A software adapter takes a second a token.
        cases, count = [cases[1 if layout == "resaved" else 3]], 3
    async with await Generator.load(
        source(SMOLLM2, "smollm2", layout, tmp_path), device=serving_device
    ) as llm:
        alone = await llm.generate(cases[0]["prompt"], max_tokens=count)
        crowd = await asyncio.gather(*[llm.generate(case["prompt"], max_tokens=count) for case in cases[1:]])
    for done, case in zip([alone, *crowd], cases, strict=True):
        assert (done.prompt_tokens, done.token_ids) == (len(case["prompt_ids"]), case["token_ids"][:count])
        assert done.text == case["text"] if count == 24 else case["text"].startswith(done.text)
