"""The examples in scripts/, each run as a user would run it."""

import asyncio
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import openai
import pyarrow.parquet
import pytest
from conftest import MINILM, SMOLLM2

from asyncgrad import Embedder, Generator
from asyncgrad.checkpoint.source import find_checkpoint

pytestmark = pytest.mark.hub

SCRIPTS = Path(__file__).parents[1] / "scripts"
QUESTION = [{"role": "user", "content": "Why is the sky blue?"}]
TEXTS = [f"Sentence number {number} is about {'very ' * (number % 7)}little." for number in range(100)]


def run(script, *arguments, **options):
    command = [sys.executable, SCRIPTS / script, *map(str, arguments), "--device", "cpu"]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=600, **options)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture(scope="module")
def vectors():
    async def embed():
        async with await Embedder.load(MINILM, device="cpu") as embedder:
            return await embedder.embed(TEXTS)

    return asyncio.run(embed())


@pytest.fixture(scope="module")
def answer():
    async def generate():
        async with await Generator.load(SMOLLM2, device="cpu") as llm:
            return await llm.generate(QUESTION, max_tokens=4)

    return asyncio.run(generate())


@pytest.fixture(scope="module")
def server():
    command = [sys.executable, SCRIPTS / "openai_server.py", "--device", "cpu", "--port", "0"]
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, encoding="utf-8"
    ) as child:
        try:
            log = ""
            while not (found := re.search(r"running on (http://127\.0\.0\.1:\d+)", log)):
                line = child.stderr.readline()
                assert line, log
                log += line
            yield found[1]
        finally:
            child.terminate()
        assert "Traceback" not in child.communicate(timeout=60)[1]


@pytest.fixture
async def client(server):
    direct = openai.DefaultAsyncHttpxClient(trust_env=False)  # Past any proxy.
    async with openai.AsyncOpenAI(
        base_url=f"{server}/v1", api_key="-", max_retries=0, http_client=direct
    ) as client:
        yield client


async def bytes_in_use(client, server):
    return (await client.get(f"{server}/health", cast_to=object))["bytes_in_use"]


async def streamed(client, **options):
    stream = await client.chat.completions.create(model=SMOLLM2, messages=QUESTION, stream=True, **options)
    chunks = [chunk async for chunk in stream]
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices), chunks


@pytest.mark.parametrize("encoding", [openai.omit, "float"], ids=["base64", "float"])
async def test_server_embeds_a_list(client, vectors, encoding):
    reply = await client.embeddings.create(model=MINILM, input=TEXTS[:3], encoding_format=encoding)
    np.testing.assert_allclose([row.embedding for row in reply.data], vectors[:3], atol=1e-5)
    assert [row.index for row in reply.data] == [0, 1, 2]


async def test_server_answers_whole_and_streamed(client, answer):
    reply = await client.chat.completions.create(model=SMOLLM2, messages=QUESTION, max_completion_tokens=4)
    text, chunks = await streamed(client, max_tokens=4, stream_options={"include_usage": True})
    assert reply.choices[0].message.content == text == answer.text
    assert reply.choices[0].finish_reason == chunks[-2].choices[0].finish_reason == "length"
    assert reply.usage == chunks[-1].usage
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (answer.prompt_tokens, 4)
    assert [model.id async for model in client.models.list()] == [MINILM, SMOLLM2]


async def test_server_gives_each_of_many_concurrent_requests_its_own_answer(client, vectors, answer):
    replies, chats = await asyncio.gather(
        asyncio.gather(*(client.embeddings.create(model=MINILM, input=text) for text in TEXTS)),
        asyncio.gather(*(streamed(client, max_tokens=4) for _ in range(8))),
    )
    np.testing.assert_allclose([reply.data[0].embedding for reply in replies], vectors, atol=1e-5)
    assert [text for text, _ in chats] == [answer.text] * 8


@pytest.mark.parametrize("stream", [True, False])
async def test_server_stops_working_for_a_client_that_leaves(client, server, answer, stream):
    async def wait_until(condition):
        async with asyncio.timeout(60):  # The answer would take far longer.
            while not condition(await bytes_in_use(client, server)):
                await asyncio.sleep(0.05)

    idle = await bytes_in_use(client, server)
    endless = {"temperature": 100, "seed": 0, "max_tokens": 8000, "stream": stream}
    request = asyncio.create_task(client.chat.completions.create(model=SMOLLM2, messages=QUESTION, **endless))
    await wait_until(lambda in_use: in_use > idle)
    if stream:
        async with await request as chunks:
            assert [(await anext(chunks)).choices[0].finish_reason for _ in range(3)] == [None] * 3
    else:
        assert request.cancel()
    await wait_until(lambda in_use: in_use <= idle)
    assert (await streamed(client, max_tokens=4))[0] == answer.text


async def test_server_takes_null_and_neutral_options_as_unset(client, answer):
    unset = {"tools": None, "response_format": None, "logprobs": False, "n": 1, "presence_penalty": 0}
    assert (await streamed(client, max_tokens=4, **unset))[0] == answer.text


async def test_server_refuses_what_it_cannot_honour(client):
    for options, cause in [
        ({"temperature": -1}, "temperature"),
        ({"n": 2}, "body.n"),
        ({"logit_bias": {"1": 5}}, "logit_bias"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause):
            await streamed(client, **options)
    for texts, cause in [
        (["fine", "word " * 300], "item 1: .* 256 tokens.* split it$"),
        ([[1, 2]], "valid string"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause):
            await client.embeddings.create(model=MINILM, input=texts)
    with pytest.raises(openai.BadRequestError):
        await client.models.list(extra_headers={"Host": "elsewhere.invalid"})


def test_search_finds_the_paragraph_that_answers_each_query(tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "pets.md").write_bytes(
        b"\xef\xbb\xbf# Pets\r\n\r\nCats purr\r\nwhen they are happy."
    )
    (tmp_path / "travel.txt").write_bytes(b"Trains leave hourly.\n\n\nParis is the capital of France.\n")
    (tmp_path / "old.txt").write_bytes("Un café".encode("cp1252"))
    done = run("semantic_search.py", ".", "Why do cats purr?", "French capital", "--top-k", 1, cwd=tmp_path)
    _, cats, _, paris = done.stdout.splitlines()
    assert cats.endswith(f"{Path('notes', 'pets.md')}:3  Cats purr when they are happy.")
    assert paris.endswith("travel.txt:4  Paris is the capital of France.")
    assert "old.txt: it is not UTF-8" in done.stderr


def test_ray_embeds_every_line_on_a_local_cluster(tmp_path, vectors):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "a.txt").write_text("\n".join(TEXTS[:50]), encoding="utf-8")
    (tmp_path / "in" / "b.txt").write_text("\n".join(TEXTS[50:]), encoding="utf-8-sig", newline="\r\n")
    # Without this file in its home, Ray asks cloud metadata services where it is, even with statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    env |= {"HOME": str(tmp_path), "USERPROFILE": str(tmp_path)}
    model = find_checkpoint(MINILM).folder
    run("ray_embed.py", tmp_path / "in", tmp_path / "out", "--model", model, "--workers", 2, env=env)
    rows = pyarrow.parquet.read_table(tmp_path / "out").to_pylist()
    rows.sort(key=lambda row: TEXTS.index(row["text"]))
    assert [(Path(row["path"]).name, row["text"]) for row in rows] == [
        ("a.txt" if place < 50 else "b.txt", text) for place, text in enumerate(TEXTS)
    ]
    np.testing.assert_allclose([row["embedding"] for row in rows], vectors, atol=1e-5)
