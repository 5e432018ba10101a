"""A random model knows no JSON, so whatever structure its output has comes from the constraint."""

import asyncio
import json
import re
import sys

import pytest

from asyncgrad import CheckpointError, Generator, InputError, InputTypeError, MissingExtraError
from tests.references.stored import SMOLLM2
from tests.text import DECODERS, on_each_backend, tiny

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 18, "maximum": 99},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "minItems": 1, "maxItems": 2},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
    "$defs": {"pet": {"enum": ["🦊", "the cat", "</s>", "<|endoftext|>", None]}},
}
CODE = {"type": "string", "pattern": "^[a-c]{3}-[0-9]$"}


def assert_person(done):
    person = json.loads(done.text)
    assert done.finish_reason == "stop" and list(person) == PERSON["required"]
    assert len(person["name"]) <= 6 and person["age"] in range(18, 100) and len(person["pets"]) in (1, 2)
    assert set(person["pets"]) <= set(PERSON["$defs"]["pet"]["enum"])


def chain(length):
    links = {str(link): {"properties": {"a": {"$ref": f"#/$defs/{link + 1}"}}} for link in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}}


@pytest.fixture
async def llm(tmp_path):
    async with await Generator.load(tiny("qwen3", tmp_path), device="cpu") as llm:
        yield llm


@pytest.mark.parametrize("name", ["gpt2", "llama", "qwen3"])
async def test_finished_output_is_valid_with_each_kind_of_tokenizer(name, tmp_path):
    llm = await Generator.load(tiny(name, tmp_path), device="cpu")
    calls = [llm.generate("the cat", json_schema=PERSON, temperature=2, seed=seed) for seed in range(24)]
    for done in await asyncio.gather(*calls):
        assert_person(done)


@on_each_backend
async def test_each_request_in_a_batch_keeps_to_its_own_schema(device, tmp_path):
    case = DECODERS["qwen3"]["cases"][0]
    async with await Generator.load(tiny("qwen3", tmp_path), device=device) as llm:
        person, free, code = await asyncio.gather(
            llm.generate("a", json_schema=PERSON, repetition_penalty=1.3),
            llm.generate(case["prompt"], max_tokens=16),
            llm.generate("b", json_schema=CODE, temperature=1, top_k=3, top_p=0.5, seed=1),
        )
    assert_person(person)
    assert free.token_ids == case["token_ids"]
    assert re.fullmatch(CODE["pattern"], json.loads(code.text))


async def test_a_stream_joins_to_the_same_json(llm):
    pieces = [piece async for piece in llm.stream("a", json_schema=PERSON)]
    assert "".join(pieces) == (await llm.generate("a", json_schema=PERSON)).text


async def test_a_schema_cannot_change_the_layout_of_json(llm):
    schema = {"const": [2**53, 2], "x-guidance": {"item_separator": ";"}}
    assert json.loads((await llm.generate("a", json_schema=schema)).text) == schema["const"]


async def test_json_that_runs_out_of_tokens_says_so(llm):
    done = await llm.generate("a", json_schema=PERSON, max_tokens=3)
    assert done.finish_reason == "length" and done.text.startswith("{")


async def test_an_end_token_that_is_also_text_cannot_cut_the_json_short(tmp_path):
    folder = tiny("gpt2", tmp_path)
    ids = json.loads((folder / "vocab.json").read_bytes())
    llm = await Generator.load(tiny("gpt2", tmp_path, eos_token_id=[0, ids["a"]]), device="cpu")
    for seed in range(8):
        done = await llm.generate("x", json_schema=CODE, temperature=5, seed=seed)
        assert re.fullmatch(CODE["pattern"], json.loads(done.text))
    with pytest.raises(InputError, match="no token"):
        await llm.generate("x", json_schema={"const": "a"})


@pytest.mark.parametrize(
    ("schema", "error", "message"),
    [
        ({"type": "array", "uniqueItems": True}, InputError, "uniqueItems"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, InputError, "uniqueItems"),
        ({"type": "string", "format": "postcode"}, InputError, "postcode"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, InputError, "cannot be enforced"),
        ({"$ref": "#/$defs/absent"}, InputError, "absent"),
        ({"type": "string", "pattern": "(?=a)a"}, InputError, "look-ahead"),
        ({"enum": [2**53 + 1]}, InputError, "9007199254740993"),
        ({"type": "object", "minProperties": 2}, InputError, "minProperties=2"),
        ({"$ref": "#"}, InputError, "json_schema"),
        ({"enum": {1, 2}}, InputError, "not valid JSON"),
        ({"const": "\ud800"}, InputError, "surrogate"),
        ({"enum": list(range(50_000))}, InputError, "100,000 characters"),
        ({"prefixItems": [{}] * 2000}, InputError, "2,000 objects"),
        (chain(200), InputError, "500 objects"),
        ('{"type": "null"}', InputTypeError, "must be a dict"),
    ],
)
async def test_a_schema_that_cannot_be_enforced_raises_and_the_model_goes_on(schema, error, message, llm):
    with pytest.raises(error, match=message):
        await llm.generate("a", json_schema=schema, max_tokens=20)
    assert (await llm.generate("a", json_schema={"type": "null"})).text == "null"


async def test_the_longest_chain_of_references_within_the_limit_works(llm):
    assert (await llm.generate("a", json_schema=chain(165) | {"type": "object"}, max_tokens=1)).text[0] == "{"


@pytest.mark.parametrize("options", [{"stop": "}"}, {"ignore_eos": True}])
async def test_options_that_would_move_the_end_of_the_json_are_refused(options, llm):
    with pytest.raises(InputError, match=f"leave out {next(iter(options))}"):
        await llm.generate("a", json_schema=PERSON, **options)


async def test_a_model_with_no_end_token_is_refused(tmp_path):
    llm = await Generator.load(tiny("qwen3", tmp_path, eos_token_id=None), device="cpu")
    with pytest.raises(CheckpointError, match="eos_token_id"):
        await llm.generate("a", json_schema=PERSON)


async def test_a_missing_library_names_the_install_command(llm, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(MissingExtraError, match=r"asyncgrad\[json\]"):
        await llm.generate("a", json_schema=PERSON)


@pytest.mark.hub
async def test_a_chat_model_fills_in_a_schema():
    schema = {"properties": {"capital": {"type": "string"}}, "required": ["capital"], "type": "object"}
    question = [{"role": "user", "content": "What is the capital of France? Answer in JSON."}]
    async with await Generator.load(SMOLLM2, device="cpu") as llm:
        done = await llm.generate(
            question, json_schema=schema | {"additionalProperties": False}, max_tokens=30
        )
    assert json.loads(done.text) == {"capital": "Paris"}
