"""Popular text checkpoints against the reference libraries. `-m large` runs the larger ones."""

import asyncio

import numpy as np
import pytest

from asyncgrad import Embedder, Generator, Reranker, TextClassifier
from asyncgrad.checkpoint.source import find_checkpoint
from tests.references.stored import GPT2, MINILM, reference, resaved
from tests.text import CUT, assert_same_labels

pytestmark = pytest.mark.hub

STORED = reference("real_encoders")
[RERANKER], [CLASSIFIER] = STORED["rerankers"], STORED["classifiers"]


@pytest.mark.large
@pytest.mark.parametrize("expected", STORED["embedders"], ids=lambda row: row["model"])
async def test_vectors_match_sentence_transformers(expected, backend_name):
    async with await Embedder.load(expected["model"], device=backend_name) as embedder:
        with pytest.warns(match=CUT):
            vectors = await embedder.embed(STORED["texts"])
    np.testing.assert_allclose(vectors[:, ::8], expected["vectors"], rtol=0, atol=1e-4)


async def test_scores_match_cross_encoder(backend_name):
    async with await Reranker.load(RERANKER["model"], device=backend_name) as reranker:
        scores = await reranker.score(RERANKER["query"], RERANKER["documents"][:3])
    np.testing.assert_allclose(scores, RERANKER["scores"][:3], rtol=0, atol=1e-3)


async def test_a_resaved_reranker_cuts_and_scores_as_cross_encoder_does(tmp_path):
    original = await asyncio.to_thread(find_checkpoint, RERANKER["model"])
    async with await Reranker.load(resaved("reranker", original.folder, tmp_path), device="cpu") as reranker:
        with pytest.warns(match=CUT):
            scores = await reranker.score(RERANKER["query"], RERANKER["documents"])
    np.testing.assert_allclose(scores, RERANKER["scores"], rtol=0, atol=1e-3)


async def test_an_embedding_model_is_not_taken_for_a_classifier():
    with pytest.raises(ValueError, match=r"classifier\.weight"):
        await TextClassifier.load(MINILM, device="cpu")


@pytest.mark.large
async def test_labels_match_the_pipeline_with_only_a_vocab_txt(backend_name):
    async with await TextClassifier.load(CLASSIFIER["model"], device=backend_name) as classifier:
        with pytest.warns(match=CUT):
            labels = await classifier.classify(CLASSIFIER["texts"])
    assert_same_labels(labels, CLASSIFIER["labels"], 1e-4)


@pytest.mark.large
async def test_gpt2_gives_the_greedy_tokens_of_transformers(backend_name):
    """One prompt is the last row of an embedding that is too large for a binding of 128 MiB."""
    cases = reference("gpt2")["cases"]
    async with await Generator.load(GPT2, device=backend_name) as llm:
        results = await asyncio.gather(*[llm.generate(case["prompt"], max_tokens=16) for case in cases])
    assert [done.token_ids for done in results] == [case["token_ids"] for case in cases]


@pytest.mark.large
@pytest.mark.parametrize("dtype", ["float16", "int8"])
async def test_gpt2_keeps_its_first_tokens_when_its_split_embedding_is_converted(dtype, backend_name):
    case = reference("gpt2")["cases"][1]
    async with await Generator.load(GPT2, device=backend_name, dtype=dtype) as llm:
        assert (await llm.generate(case["prompt"], max_tokens=3)).token_ids == case["token_ids"][:3]
