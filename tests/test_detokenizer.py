import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncgrad.errors import InputError, InputTypeError
from asyncgrad.tasks.detokenizer import Detokenizer
from tests.references.stored import GPT2, SMOLLM2, reference, tokenizer_of

pytestmark = pytest.mark.hub  # Most of these read a real checkpoint's small files.

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)


def stream(model, ids, prompt=(), stop=()):
    detokenizer = Detokenizer(tokenizer_of(model), prompt, stop)
    return [*map(detokenizer.push, ids), detokenizer.flush()]


def encode(model, text):
    return tokenizer_of(model).encode(text, special_tokens=False)


@pytest.mark.parametrize("model", [GPT2, SMOLLM2, "tiny/llama", "tiny/qwen2"])
def test_characters_split_between_tokens_arrive_whole(model):
    ids = encode(model, "a🦊語b")
    assert len(ids) > 4
    assert [piece for piece in stream(model, ids) if piece] == ["a", "🦊", "語", "b"]


@pytest.mark.parametrize("model", [GPT2, "tiny/llama"])
@seeded
@given(text=st.text(st.characters(codec="utf-8", exclude_characters="▁<")).filter(lambda t: t[:1] != " "))
def test_pieces_join_to_the_text(model, text):
    assert "".join(stream(model, encode(model, text))) == text


def test_generated_tokens_give_the_text_of_transformers():
    for case in reference("smollm2")["cases"]:
        assert "".join(stream(SMOLLM2, case["token_ids"], case["prompt_ids"])) == case["text"]


def test_a_sentencepiece_continuation_keeps_its_leading_space():
    prompt, ids = tokenizer_of("tiny/llama").encode("On day"), encode("tiny/llama", "the baker")
    assert "".join(stream("tiny/llama", ids, prompt)) == " the baker"
    assert "".join(stream("tiny/llama", ids, prompt[:1])) == "the baker"


def test_a_character_begun_in_the_prompt_is_completed():
    ids = encode("tiny/qwen2", "a🦊b")  # One token for each byte.
    for end in (2, 3, 4):
        assert "".join(stream("tiny/qwen2", ids[end:], ids[:end])) == "🦊b"


def test_an_unfinished_character_is_dropped():
    assert "".join(stream(GPT2, encode(GPT2, "a🦊")[:-1])) == "a"


def test_ids_in_the_padding_of_the_embedding_add_no_text():
    assert stream(GPT2, [50300]) == ["", ""]


@seeded
@given(text=st.text("ab \n🦊", max_size=20), stop=st.text("ab \n🦊", min_size=1, max_size=4))
def test_text_ends_just_before_a_stop_string(text, stop):
    detokenizer = Detokenizer(tokenizer_of(GPT2), [], [stop])
    pieces = [*map(detokenizer.push, encode(GPT2, text)), detokenizer.flush()]
    assert "".join(pieces) == text.partition(stop)[0]
    assert detokenizer.stopped == (stop in text)


def test_only_what_could_begin_a_stop_string_is_held_back():
    ids = encode(GPT2, "one two three two")
    assert stream(GPT2, ids, stop=["two four"]) == ["one", " ", "two three", " ", "two"]


def test_the_earliest_of_several_stop_strings_wins():
    assert "".join(stream(GPT2, encode(GPT2, "one three"), stop=["ee", "hr"])) == "one t"


def test_one_stop_string_is_not_taken_for_its_letters():
    assert "".join(stream(GPT2, encode(GPT2, "one two"), stop="two")) == "one "


@pytest.mark.parametrize(
    ("stop", "error"),
    [([""], InputError), (["a"] * 257, InputError), ([7], InputTypeError), (7, InputTypeError)],
)
def test_unusable_stop_strings_are_refused(stop, error):
    with pytest.raises(error, match="stop"):
        Detokenizer(tokenizer_of(GPT2), [], stop)
