"""A tiny checkpoint of each text architecture, against transformers and sentence-transformers."""

import asyncio

import ml_dtypes
import numpy as np
import pytest

from asyncgrad import (
    CheckpointError,
    Embedder,
    Generator,
    InputError,
    InputTypeError,
    Reranker,
    TextClassifier,
    UnsupportedError,
    nn,
)
from asyncgrad.checkpoint.source import find_checkpoint
from asyncgrad.checkpoint.weights import read_headers, untied
from asyncgrad.models import distilbert, llama
from tests.references.stored import reference
from tests.references.tiny_text import long_prompt, weights_of, write_checkpoint, write_files
from tests.text import CUT, DECODERS, ENCODERS, assert_same_labels, last_logits, on_each_backend, tiny

TEXTS = reference("tiny_encoders")["texts"]
[PAIRS] = reference("tiny_encoders")["pairs"]
MODULES = reference("tiny_modules")


def assert_close(actual, expected):
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, np.array(expected, np.float32), rtol=0, atol=1e-4, strict=True)


@pytest.mark.parametrize("name", ENCODERS)
async def test_an_encoder_embeds_as_sentence_transformers_does(name, device, tmp_path):
    async with await Embedder.load(tiny(name, tmp_path), device=device) as embedder:
        assert embedder.max_length == ENCODERS[name]["max_length"]
        with pytest.warns(match=CUT):
            assert_close(await embedder.embed(TEXTS), ENCODERS[name]["vectors"])
        assert_close(await embedder.embed(TEXTS[3]), ENCODERS[name]["vectors"][3])


@pytest.mark.parametrize("name", ENCODERS)
@on_each_backend
async def test_a_classifier_gives_the_labels_of_the_pipeline(name, device, tmp_path):
    async with await TextClassifier.load(tiny(name, tmp_path), device=device) as classifier:
        with pytest.warns(match=CUT):
            labels = await classifier.classify([*TEXTS, {"text": "a cat", "text_pair": "a dog"}])
    assert_same_labels(labels, ENCODERS[name]["labels"], 1e-4)


@pytest.mark.parametrize("name", ENCODERS)
@on_each_backend
async def test_a_reranker_scores_as_cross_encoder_does(name, device, tmp_path):
    async with await Reranker.load(tiny(name, tmp_path), device=device) as reranker:
        with pytest.warns(match=CUT):
            assert_close(await reranker.score(**PAIRS), ENCODERS[name]["scores"])


@pytest.mark.parametrize("case", MODULES["models"], ids=lambda case: case["name"])
@on_each_backend
async def test_pooling_prompts_and_dense_modules_match_sentence_transformers(case, device, tmp_path):
    dense = {file: weights_of(shapes) for file, shapes in case["shapes"].items()}
    folder = write_files(tiny("bert", tmp_path), case["files"] | dense)
    async with await Embedder.load(folder, device=device) as embedder:
        for call in case["calls"]:
            with pytest.warns(match=CUT):
                assert_close(await embedder.embed(MODULES["texts"], **call["options"]), call["vectors"])
            assert embedder.dim == len(call["vectors"][0])


@pytest.mark.parametrize("name", DECODERS)
@on_each_backend
async def test_a_decoder_gives_the_logits_of_transformers(name, device, tmp_path):
    logits = await last_logits(tiny(name, tmp_path), DECODERS[name]["length"], device)
    assert_close(logits, DECODERS[name]["logits"])


@pytest.mark.parametrize("name", ["gpt2", "llama", "qwen2", "qwen3"])
async def test_a_decoder_gives_the_greedy_tokens_of_transformers(name, device, tmp_path):
    cases = DECODERS[name]["cases"]
    async with await Generator.load(tiny(name, tmp_path), device=device) as llm:
        alone = await llm.generate(cases[1]["prompt"], max_tokens=16)
        together = await asyncio.gather(*[llm.generate(case["prompt"], max_tokens=16) for case in cases])
    assert alone.token_ids == cases[1]["token_ids"]
    assert [done.token_ids for done in together] == [case["token_ids"] for case in cases]


@pytest.mark.parametrize("name", ["llama", "llama-linear", "llama3", "qwen2"])
async def test_the_spellings_of_transformers_4_give_the_same_logits(name, tmp_path):
    scaling = dict(DECODERS[name]["config"]["rope_parameters"])
    older = {"rope_theta": scaling.pop("rope_theta"), "rope_parameters": None, "layer_types": None}
    if (kind := scaling.pop("rope_type")) != "default":
        older["rope_scaling"] = scaling | {"type" if kind == "linear" else "rope_type": kind}
    logits = await last_logits(tiny(name, tmp_path, **older), DECODERS[name]["length"], "cpu")
    assert_close(logits, DECODERS[name]["logits"])


@pytest.mark.parametrize(
    ("name", "key", "value", "named"),
    [
        ("llama", "rope_parameters", {"rope_type": "yarn", "factor": 4}, "rope_type='yarn'"),
        ("llama", "rope_scaling", {"type": "dynamic", "factor": 4}, "type='dynamic'"),
        ("llama", "rope_parameters", {"full_attention": {"rope_theta": 5}}, "full_attention"),
        ("llama", "partial_rotary_factor", 0.5, "partial_rotary_factor=0.5"),
        ("llama", "hidden_act", "xielu", "hidden_act='xielu'"),
        ("llama", "quantization_config", {"quant_method": "gptq"}, "quantization_config"),
        ("llama", "sliding_window", 4, "sliding_window=4"),
        ("llama", "attention_chunk_size", 4, "attention_chunk_size=4"),
        ("gpt2", "sliding_window", 4, "sliding_window=4"),
        ("bert", "transformers_weights", "other.safetensors", "transformers_weights"),
        ("bert", "configuration_files", ["config.4.0.0.json"], "configuration_files"),
        ("qwen3", "is_causal", False, "is_causal=False"),
        ("qwen2", "layer_types", ["full_attention", "linear_attention"], "layer_types"),
        ("gpt2", "model_type", "mamba", "'mamba' model.*gpt2.*architecture="),
        ("bert", "position_embedding_type", "relative_key", "position_embedding_type='relative_key'"),
        ("distilbert", "is_causal", True, "is_causal=True"),
        ("roberta", "is_decoder", True, "is_decoder=True"),
        ("mpnet", "relative_attention_num_buckets", 64, "relative_attention_num_buckets=64"),
        ("bert", "architectures", ["BertForTokenClassification"], "BertForTokenClassification"),
        ("distilbert", "problem_type", "ranking", "problem_type='ranking'"),
    ],
)
async def test_a_setting_that_is_not_implemented_is_refused_by_name(name, key, value, named, tmp_path):
    task = Generator if name in DECODERS else TextClassifier
    with pytest.raises(UnsupportedError, match=named):
        await task.load(tiny(name, tmp_path, **{key: value}), device="cpu")


@pytest.mark.parametrize(
    ("name", "key", "value", "named"),
    [
        ("llama", "rope_scaling", {"type": "linear", "factor": 0}, "'factor'"),
        ("llama", "num_key_value_heads", 3, "'num_key_value_heads'"),
        ("llama", "tie_word_embeddings", False, "'lm_head.weight' cannot be found"),
        ("gpt2", "n_head", 5, "'n_head'"),
        ("bert", "id2label", {"0": "a", "1": "b"}, "'classifier.weight' has shape"),
        ("bert", "id2label", {"1": "a", "2": "b", "3": "c"}, "'id2label'"),
    ],
)
async def test_a_config_that_does_not_fit_is_an_error(name, key, value, named, tmp_path):
    task = Generator if name in DECODERS else TextClassifier
    with pytest.raises(CheckpointError, match=named):
        await task.load(tiny(name, tmp_path, **{key: value}), device="cpu")


@pytest.mark.parametrize("name", ["gpt2-options", "qwen3"])
async def test_an_output_layer_of_its_own_is_used_though_the_config_ties_it(name, tmp_path):
    logits = await last_logits(tiny(name, tmp_path, tie_word_embeddings=True), 100, "cpu")
    assert_close(logits, DECODERS[name]["logits"])


def test_an_output_layer_stays_tied_only_while_it_is_an_exact_copy(tmp_path, monkeypatch):
    monkeypatch.setattr("asyncgrad.checkpoint.weights.CHUNK", 1024)
    weights = weights_of(DECODERS["llama"]["shapes"])
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].copy()
    for tied in (True, False):
        folder = write_checkpoint(tmp_path, DECODERS["llama"]["config"], weights)
        assert untied(find_checkpoint(folder).config, read_headers(folder))["tie_word_embeddings"] is tied
        weights["lm_head.weight"][-1, -1] += 1


async def test_the_common_names_of_sizes_override_an_architectures_own(tmp_path):
    common = {"num_attention_heads": 4, "num_hidden_layers": 2}
    logits = await last_logits(tiny("gpt2", tmp_path / "a", n_head=2, n_layer=1, **common), 100, "cpu")
    assert_close(logits, DECODERS["gpt2"]["logits"])
    embedder = await Embedder.load(
        tiny("distilbert", tmp_path / "b", n_heads=2, n_layers=1, **common), device="cpu"
    )
    assert_close(await embedder.embed(TEXTS[0]), ENCODERS["distilbert"]["vectors"][0])


@pytest.mark.parametrize("task", [Embedder, Reranker, TextClassifier, Generator])
async def test_an_unknown_architecture_is_named_before_the_settings_that_it_lacks(task, tmp_path):
    write_files(tmp_path, {"config.json": {"model_type": "t5"}, "model.safetensors": weights_of({"a": (1,)})})
    with pytest.raises(UnsupportedError, match="'t5' model"):
        await task.load(tmp_path, device="cpu")


async def test_an_adapter_beside_the_weights_is_refused(tmp_path):
    folder = write_files(tiny("llama", tmp_path), {"adapter_config.json": {"peft_type": "LORA"}})
    with pytest.raises(UnsupportedError, match="merge_and_unload"):
        await Generator.load(folder, device="cpu")


async def test_sentence_settings_count_only_for_the_class_that_saved_them(tmp_path):
    def saved_by(kind):
        settings = {"model_type": kind, "prompts": {"query": "so "}, "default_prompt_name": "query"}
        files = {
            "config_sentence_transformers.json": settings,
            "sentence_bert_config.json": {"max_seq_length": 4},
        }
        files["modules.json"] = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
        return write_files(tiny("bert", tmp_path / kind), files)

    embedder = await Embedder.load(saved_by("CrossEncoder"), device="cpu")
    assert_close(await embedder.embed(TEXTS[0]), ENCODERS["bert"]["vectors"][0])
    reranker = await Reranker.load(saved_by("SentenceTransformer"), device="cpu")
    assert_close(await reranker.score(PAIRS["query"], PAIRS["documents"][:1]), ENCODERS["bert"]["scores"][:1])
    assert (await Reranker.load(saved_by("CrossEncoder"), device="cpu")).max_length == 4
    assert (await TextClassifier.load(saved_by("CrossEncoder"), device="cpu")).max_length == 160


async def test_an_architecture_that_does_not_fit_its_task_is_refused(tmp_path):
    class OneOfTwo(distilbert.Classifier):
        def forward(self, *batch):
            return super().forward(*batch)[:, :1]

    folder = tiny("distilbert", tmp_path)
    with pytest.raises(CheckpointError, match=r"1 logits.*2 labels"):
        await TextClassifier.load(folder, device="cpu", architecture=OneOfTwo)
    with pytest.raises(InputTypeError, match="must be a model class"):
        await TextClassifier.load(folder, device="cpu", architecture=nn.Linear(2, 2))


@pytest.mark.parametrize("spelling", ["bare", "gamma"])
async def test_older_and_bare_weight_names_give_the_same_vectors(spelling, tmp_path):
    def renamed(name):
        if spelling == "bare":
            return name.removeprefix("bert.")
        return name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    bert = ENCODERS["bert"]
    weights = {renamed(name): values for name, values in weights_of(bert["shapes"]).items()}
    embedder = await Embedder.load(write_checkpoint(tmp_path, bert["config"], weights), device="cpu")
    assert_close(await embedder.embed(TEXTS[0]), bert["vectors"][0])


@pytest.mark.parametrize("name", ["gpt2", "qwen3"])
@on_each_backend
async def test_bfloat16_weights_compute_as_their_float32_copies_do(name, device, tmp_path):
    narrow = {key: x.astype(ml_dtypes.bfloat16) for key, x in weights_of(DECODERS[name]["shapes"]).items()}
    wide = {key: x.astype(np.float32) for key, x in narrow.items()}
    expected = await last_logits(write_checkpoint(tmp_path, DECODERS[name]["config"], wide), 100, "cpu")
    folder = write_checkpoint(tmp_path, DECODERS[name]["config"], narrow)
    assert_close(await last_logits(folder, 100, device), expected)


async def test_a_prompt_beyond_the_context_is_an_error_and_its_end_is_a_finish_reason(tmp_path):
    llm = await Generator.load(tiny("gpt2", tmp_path), device="cpu")
    with pytest.raises(InputError, match=r"161 tokens.*160"):
        await llm.generate(long_prompt(161))
    done = await llm.generate(long_prompt(157), ignore_eos=True)
    assert (len(done.token_ids), done.finish_reason) == (3, "length")


async def test_a_checkpoints_max_length_counts_the_prompt_and_gives_way_to_max_tokens(tmp_path):
    folder = write_files(tiny("gpt2", tmp_path), {"generation_config.json": {"max_length": 12}})
    llm = await Generator.load(folder, device="cpu")
    assert len((await llm.generate(long_prompt(9), ignore_eos=True)).token_ids) == 3
    assert len((await llm.generate(long_prompt(12), ignore_eos=True, max_tokens=5)).token_ids) == 5
    with pytest.raises(InputError, match="max_length=12; pass max_tokens"):
        await llm.generate(long_prompt(12))


@on_each_backend
async def test_empty_texts_and_lists_give_finite_results(device, tmp_path):
    folder = tiny("roberta", tmp_path)
    async with await Embedder.load(folder, device=device) as embedder:
        for texts, shape in (("", (32,)), (["a", "", " "], (3, 32)), ([], (0, 32))):
            vectors = await embedder.embed(texts)
            assert vectors.shape == shape and np.isfinite(vectors).all()
        assert_close(await embedder.embed(TEXTS[0]), ENCODERS["roberta"]["vectors"][0])
    async with await Reranker.load(folder, device=device) as reranker:
        assert (await reranker.score("", [])).shape == (0,)
    async with await TextClassifier.load(folder, device=device) as classifier:
        assert await classifier.classify([]) == []


@pytest.mark.parametrize(
    ("task", "call"),
    [
        (Embedder, lambda model, text, **options: model.embed(text, **options)),
        (TextClassifier, lambda model, text, **options: model.classify(text, **options)),
        (Reranker, lambda model, text, **options: model.score("query", [text], **options)),
    ],
)
async def test_a_cut_warns_at_the_callers_line_or_raises_on_request(task, call, tmp_path):
    model = await task.load(tiny("bert", tmp_path), device="cpu")
    with pytest.warns(match=CUT) as caught:
        await call(model, "cat " * 159)
    assert [warning.filename for warning in caught] == [__file__]
    with pytest.raises(InputError, match="over 160 tokens"):
        await call(model, "cat " * 159, truncate=False)
    await call(model, "cat " * 150, truncate=False)


async def test_one_text_gives_its_best_labels(tmp_path):
    classifier = await TextClassifier.load(tiny("bert", tmp_path), device="cpu")
    assert classifier.labels == ("red", "green", "blue")
    best = await classifier.classify(TEXTS[0], top_k=2)
    assert_same_labels([best], [ENCODERS["bert"]["labels"][0][:2]], 1e-4)


async def test_bad_arguments_are_refused_with_the_reason(tmp_path):
    folder = tiny("bert", tmp_path)
    classifier, reranker = [await task.load(folder, device="cpu") for task in (TextClassifier, Reranker)]
    for call, error, message in [
        (classifier.classify("a", top_k=0), InputError, "top_k"),
        (classifier.classify("a", top_k=1.5), InputTypeError, "top_k"),
        (classifier.classify(["a", None]), InputTypeError, "item 1"),
        (classifier.classify({"premise": "a"}), InputError, "text_pair"),
        (reranker.score("a", "one document"), InputTypeError, "a list of documents"),
        (reranker.score(None, []), InputTypeError, "the query"),
        (reranker.score("a", ["b", 3]), InputTypeError, "item 1"),
        (reranker.score("a", ["b"], prompt_name="query"), InputError, "no prompt named"),
    ]:
        with pytest.raises(error, match=message):
            await call


async def test_a_token_that_the_model_lacks_is_refused(tmp_path):
    folder = write_files(
        tiny("bert", tmp_path), {"vocab.txt": "\n".join(["[UNK]", "[CLS]", "[SEP]", *map(str, range(400))])}
    )
    embedder = await Embedder.load(folder, device="cpu")
    with pytest.raises(InputError, match="no weights for its tokenizer's '399'"):
        await embedder.embed("7 399")


async def test_a_tokenizer_that_gives_no_token_types_leaves_a_pair_untyped(tmp_path):
    """transformers then passes none, and the model takes every token for type 0."""
    bert = ENCODERS["bert"]
    weights = weights_of(bert["shapes"])
    settings = {"tokenizer_config.json": {"tokenizer_class": "DistilBertTokenizer"}}
    untyped = write_files(write_checkpoint(tmp_path / "untyped", bert["config"], weights), settings)
    types = weights["bert.embeddings.token_type_embeddings.weight"]
    types[1] = types[0]
    alike = write_checkpoint(tmp_path / "alike", bert["config"], weights)
    scores = [await (await Reranker.load(each, device="cpu")).score("a", ["b"]) for each in (untyped, alike)]
    assert_close(*scores)


class BagOfWords(nn.Module):
    def __init__(self, config):
        self.vocab_size = config.size("vocab_size")
        self.words = nn.Embedding(self.vocab_size, config.size("width"))

    def forward(self, ids, positions, type_ids, ranges):
        return self.words(ids).tanh()


@on_each_backend
async def test_an_encoder_defined_outside_the_package_embeds(device, tmp_path):
    weights = weights_of({"words.weight": (100, 8)})
    files = {
        "config.json": {"model_type": "bag", "vocab_size": 100, "width": 8, "max_position_embeddings": 64},
        "tokenizer_config.json": {"tokenizer_class": "BertTokenizer"},
        "vocab.txt": "[UNK]\n[CLS]\n[SEP]\ncat",
        "model.safetensors": weights,
    }
    async with await Embedder.load(
        write_files(tmp_path, files), device=device, architecture=BagOfWords
    ) as bag:
        assert_close(await bag.embed("cat"), np.tanh(weights["words.weight"][[1, 3, 2]]).mean(0))


async def test_a_decoder_passed_as_architecture_runs_an_unknown_model_type(tmp_path):
    config, case = DECODERS["llama"]["config"] | {"model_type": "alpaca"}, DECODERS["llama"]["cases"][0]
    folder = write_files(tiny("llama", tmp_path), {"config.json": config})
    llm = await Generator.load(folder, device="cpu", architecture=llama.Decoder)
    assert (await llm.generate(case["prompt"], max_tokens=16)).token_ids == case["token_ids"]
