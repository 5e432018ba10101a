import pytest

from asyncgrad.checkpoint.sentence import Dense, Normalize, SentenceSettings
from asyncgrad.checkpoint.source import find_checkpoint
from asyncgrad.errors import CheckpointError, UnsupportedError
from tests.references.stored import MINILM, REFERENCES, edited, reference, without_weights

pytestmark = pytest.mark.hub  # Most of these read a real checkpoint's small files.

STORED = reference("sentence")
[RERANKER] = STORED["rerankers"]
POOLING = "1_Pooling/config.json"
ENCODER = {"path": "", "type": "sentence_transformers.models.Transformer"}


def read_resaved(name):
    return SentenceSettings.read(find_checkpoint(REFERENCES / "resaved" / name))


def summary(settings):
    return settings.max_length, settings.pooling, [type(module).__name__ for module in settings.modules]


@pytest.mark.parametrize("expected", STORED["embedders"], ids=lambda row: row["model"])
def test_real_models_get_the_settings_of_sentence_transformers(expected):
    settings = SentenceSettings.read(without_weights(expected["model"]))
    assert summary(settings) == (expected["max_length"], (expected["pooling"],), expected["modules"])


def test_a_resaved_model_keeps_its_settings():
    assert summary(read_resaved("minilm")) == (256, ("mean",), ["Normalize"])


def test_a_reranker_gets_the_settings_of_cross_encoder_before_and_after_resaving():
    for checkpoint in (without_weights(RERANKER["model"]), find_checkpoint(REFERENCES / "resaved/reranker")):
        settings = SentenceSettings.read(checkpoint, "CrossEncoder")
        assert (settings.max_length, settings.activation) == (RERANKER["max_length"], RERANKER["activation"])


def test_a_reranker_with_one_label_and_no_activation_uses_a_sigmoid(tmp_path):
    silent = {"sbert_ce_default_activation_function": None, "sentence_transformers": None}
    checkpoint = edited(RERANKER["model"], tmp_path, {"config.json": silent})
    assert SentenceSettings.read(checkpoint, "CrossEncoder").activation == "sigmoid"


def test_every_setting_that_sentence_transformers_saved_is_read():
    settings = read_resaved("custom")
    dense = Dense(REFERENCES / "resaved" / "custom" / "2_Dense", 768, 32, bias=False, activation="gelu")
    assert settings.modules == (dense, Normalize())
    assert (settings.pooling, settings.include_prompt) == (("max", "cls"), False)
    assert (settings.max_length, settings.truncate_dim) == (100, 16)
    assert settings.prompts[settings.default_prompt_name] == "query: "


@pytest.mark.parametrize(("mean", "modes"), [(False, ("cls",)), (True, ("cls", "mean"))])
def test_the_older_pooling_flags_are_read(mean, modes, tmp_path):
    flags = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": mean}
    assert SentenceSettings.read(edited(MINILM, tmp_path, {POOLING: flags})).pooling == modes


@pytest.mark.parametrize("model", [MINILM, "sentence-transformers/all-mpnet-base-v2"])
def test_the_length_limit_never_passes_the_last_position(model, tmp_path):
    checkpoint = edited(model, tmp_path, {"sentence_bert_config.json": {"max_seq_length": 9000}})
    assert SentenceSettings.read(checkpoint).max_length == 512


@pytest.mark.parametrize(
    ("file", "change", "error", "message"),
    [
        (POOLING, {"pooling_mode": "median"}, UnsupportedError, "pooling_mode='median'"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, UnsupportedError, "Sparse"),
        (POOLING, None, CheckpointError, "1_Pooling.config.json is missing"),
        ("sentence_bert_config.json", {"max_seq_length": "256"}, CheckpointError, "max_seq_length"),
        ("sentence_bert_config.json", {"model_args": {"a": 1}}, UnsupportedError, "model_args"),
        ("config_sentence_transformers.json", {"default_prompt_name": "x"}, CheckpointError, "its prompts"),
        (
            "modules.json",
            [ENCODER, {"path": "", "type": "custom.Pooling"}],
            UnsupportedError,
            "custom.Pooling",
        ),
        ("modules.json", [ENCODER | {"path": "../other"}], CheckpointError, "outside its folder"),
        ("modules.json", "{}", CheckpointError, "must be a JSON list"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(file, change, error, message, tmp_path):
    with pytest.raises(error, match=message):
        SentenceSettings.read(edited(MINILM, tmp_path, {file: change}))


def test_a_silent_config_has_the_usual_limit_or_is_asked_for_one(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    assert SentenceSettings.read(find_checkpoint(tmp_path)).max_length == 512
    (tmp_path / "config.json").write_text('{"model_type": "mine"}')
    with pytest.raises(CheckpointError, match="max_position_embeddings"):
        SentenceSettings.read(find_checkpoint(tmp_path))


def test_the_older_name_of_a_tokenizers_limit_is_read(tmp_path):
    changes = {"modules.json": None, "tokenizer_config.json": {"model_max_length": None, "max_len": 20}}
    assert SentenceSettings.read(edited(MINILM, tmp_path, changes)).max_length == 20
