from concurrent.futures import ThreadPoolExecutor

import pytest

from asyncgrad.checkpoint.source import find_checkpoint
from asyncgrad.errors import CheckpointError, InputError, InputTypeError
from asyncgrad.tasks.tokenizer import MAX_TEXT_LENGTH, Tokenizer, check_text
from tests.references.stored import (
    GPT2,
    MINILM,
    SMOLLM2,
    edited,
    reference,
    resaved,
    tokenizer_of,
    without_weights,
)

pytestmark = pytest.mark.hub  # Most of these read a real checkpoint's small files.

STORED = reference("tokenizer")
TEXTS, PAIRS = STORED["texts"], [tuple(pair) for pair in STORED["pairs"]]
EXPECTED = {row["model"]: row for row in STORED["models"]}


def ids_of(tokenizer, texts=TEXTS, **options):
    return [encoded.ids for encoded in tokenizer.encode_batch(texts, **options)]


@pytest.mark.parametrize("model", EXPECTED)
def test_awkward_texts_get_the_ids_of_transformers(model):
    tokenizer, expected = tokenizer_of(model), EXPECTED[model]
    assert ids_of(tokenizer) == expected["ids"]
    assert [tokenizer.encode(text) for text in TEXTS] == expected["ids"]
    assert [tokenizer.decode(ids) for ids in expected["ids"]] == expected["decoded"]


@pytest.mark.parametrize("model", EXPECTED)
def test_texts_and_pairs_are_cut_and_typed_as_in_transformers(model):
    tokenizer, expected = tokenizer_of(model), EXPECTED[model]
    assert ids_of(tokenizer, [TEXTS[3]], max_length=7) == [expected["cut_ids"]]
    pairs = tokenizer.encode_batch(PAIRS, max_length=12)
    assert [pair.ids for pair in pairs] == expected["pair_ids"]
    assert [pair.type_ids for pair in pairs] == expected["pair_types"]


@pytest.mark.parametrize(("name", "model"), [("minilm", MINILM), ("smollm2", SMOLLM2)])
def test_a_resaved_model_gets_the_same_ids(name, model, tmp_path):
    checkpoint = find_checkpoint(resaved(name, without_weights(model).folder, tmp_path))
    assert ids_of(Tokenizer.load(checkpoint)) == EXPECTED[model]["ids"]


@pytest.mark.parametrize(
    "model", [GPT2, "FacebookAI/roberta-base", "sentence-transformers/all-mpnet-base-v2"]
)
def test_vocabulary_files_alone_give_the_same_ids(model, tmp_path):
    checkpoint = edited(model, tmp_path, {"tokenizer.json": None})
    plain = [
        place for place, text in enumerate(TEXTS) if "<mask>" not in text
    ]  # Its spacing is in that file.
    ids = ids_of(Tokenizer.load(checkpoint))
    assert [ids[place] for place in plain] == [EXPECTED[model]["ids"][place] for place in plain]


def test_only_the_callers_limit_cuts_a_text():
    # MiniLM's tokenizer.json asks to cut and pad to 128.
    texts = ["cat", "cat " * 254, "cat " * 255]
    results = tokenizer_of(MINILM).encode_batch(texts, max_length=256)
    assert [(len(result.ids), result.truncated) for result in results] == [
        (3, False),
        (256, False),
        (256, True),
    ]
    assert len(tokenizer_of(MINILM).encode("cat " * 600)) == 602


@pytest.mark.parametrize("model", EXPECTED)
def test_huge_texts_are_cut_as_if_all_of_them_were_tokenised(model, monkeypatch):
    tokenizer, prose = tokenizer_of(model), " ".join(TEXTS)
    huge = (prose * (30_000 // len(prose) + 1))[:30_000]
    texts = [huge, huge[7:], " " * 9000 + huge, "語の" * 9000, "a" * 30_000 + " cat"]
    texts += [("cat", huge), (huge, prose), (huge, huge[:20_000]), (huge[:20_000], huge)]
    assert len(tokenizer.head(huge, 33)) < 10_000
    found = tokenizer.encode_batch(texts, max_length=33)
    monkeypatch.setattr(Tokenizer, "head", lambda _, text, count: text)
    assert found == tokenizer.encode_batch(texts, max_length=33)


def test_little_of_a_huge_text_with_no_spaces_is_tokenised():
    assert len(tokenizer_of(MINILM)._before_cut("語" * 1_000_000, 33)) < 10_000


def test_truncation_side_left_keeps_the_end(tmp_path):
    checkpoint = edited(MINILM, tmp_path, {"tokenizer_config.json": {"truncation_side": "left"}})
    assert ids_of(Tokenizer.load(checkpoint), ["a b c d"], max_length=4) == [
        tokenizer_of(MINILM).encode("c d")
    ]


def test_any_token_that_the_settings_name_is_special(tmp_path):
    checkpoint = edited(MINILM, tmp_path, {"tokenizer_config.json": {"image_token": "[unused0]"}})
    assert Tokenizer.load(checkpoint).encode("a[unused0]") == [101, 1037, 1, 102]


def test_a_vocabulary_that_lacks_its_unknown_token_is_refused_at_load(tmp_path):
    with pytest.raises(CheckpointError, match=r"vocab\.txt has no \[UNK\]"):
        Tokenizer.load(edited(MINILM, tmp_path, {"tokenizer.json": None, "vocab.txt": ""}))


def test_a_limit_below_the_special_tokens_is_refused():
    with pytest.raises(InputError, match="max_length=1"):
        tokenizer_of(MINILM).encode_batch(["cat"], max_length=1)


def test_threads_with_different_limits_do_not_disturb_each_other():
    tokenizer, limits = tokenizer_of(MINILM), range(3, 203)
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda limit: ids_of(tokenizer, ["cat " * 300], max_length=limit), limits)
    assert [len(ids) for [ids] in results] == list(limits)


def test_lowercase_applies_to_a_cased_vocabulary():
    lowering = Tokenizer.load(without_weights(GPT2), lowercase=True)
    assert lowering.encode("Hello ÉCOLE") == tokenizer_of(GPT2).encode("hello école")


def test_text_that_cannot_be_tokenised_is_refused_by_name():
    with pytest.raises(InputTypeError, match=r"texts\[2\] must be a str, not bytes"):
        check_text(b"cat", "texts[2]")
    with pytest.raises(InputError, match="lone surrogate at character 1"):
        check_text("a\ud83e")
    with pytest.raises(InputError, match="limit"):
        check_text("a" * (MAX_TEXT_LENGTH + 1))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tokenizer.json": None}, "no tokenizer.json"),
        ({"tokenizer.json": '{"version": '}, "broken"),
        ({"tokenizer.json": "version https://git-lfs.github.com/spec/v1\n"}, "tokenizer.json is a Git LFS"),
        ({"tokenizer_config.json": {"fast_tokenizer_files": ["other.json"]}}, "fast_tokenizer_files"),
        ({"tokenizer_config.json": {"bos_token": 5}}, "tokenizer_config.json"),
        ({"tokenizer_config.json": {"additional_special_tokens": 5}}, "broken"),
    ],
)
def test_broken_tokenizer_files_are_named(changes, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        Tokenizer.load(edited("tiny/llama", tmp_path, changes))


def test_tokenizer_files_saved_on_windows_give_the_same_ids(tmp_path):
    model = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    for name in (model, GPT2, "tiny/llama"):
        checkpoint = edited(name, tmp_path / name, {"tokenizer.json": None} if name == GPT2 else {})
        for path in [*checkpoint.folder.glob("*.json"), *checkpoint.folder.glob("*.txt")]:
            path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
        assert ids_of(Tokenizer.load(checkpoint)) == EXPECTED[name]["ids"]
