"""The `asyncgrad` command, run as a process. Values are compared with the library's."""

import contextlib
import io
import json
import os
import signal
import subprocess
import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from conftest import MINILM, SMOLLM2
from PIL import Image

import asyncgrad
from asyncgrad.cli.arguments import DEFAULT_MODELS, parse
from tests.references import media

COMMAND = [sys.executable, "-m", "asyncgrad"]
ENV = os.environ | {"ASYNCGRAD_DEVICE": "cpu"}
hub = pytest.mark.hub


def run(*arguments, stdin="", status=0, env=None, **options):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        env=ENV | (env or {}),
        timeout=600,
        **options,
    )
    assert done.returncode == status, done.stderr
    return done


def records(*arguments, **options):
    return [json.loads(line) for line in run(*arguments, "--json", **options).stdout.splitlines()]


def error(*arguments, status=1, **options):
    """An expected error is one line, and nothing else."""
    done = run(*arguments, status=status, **options)
    [line] = done.stderr.splitlines()
    assert line.startswith("asyncgrad: error: ") and not done.stdout
    return line


@contextlib.contextmanager
def started(*arguments):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    hang_up = partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)  # Even if the tests run under nohup.
    command = [*COMMAND, *map(str, arguments)]
    with subprocess.Popen(command, env=ENV, bufsize=0, preexec_fn=hang_up, **pipes) as child:
        try:
            yield child
        finally:
            child.kill()


@hub
async def test_embed_writes_a_row_for_each_line_as_npy_or_json(tmp_path):
    texts = ["a cat", "", "語 café", *map(str, range(1100))]
    async with await asyncgrad.Embedder.load(MINILM, device="cpu") as embedder:
        expected = await embedder.embed(texts)
    (tmp_path / "in.txt").write_text("\n".join(texts), encoding="utf-8-sig", newline="\r\n")
    done = run("embed", "--input", tmp_path / "in.txt", "--output", tmp_path / "out.npy")
    assert done.stdout == done.stderr == ""
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected, atol=1e-5, strict=True)
    rows = records("embed", "a cat", "--model", MINILM, "", "語 café")
    assert [row["index"] for row in rows] == [0, 1, 2]
    np.testing.assert_allclose([row["embedding"] for row in rows], expected[:3], atol=1e-5)


def test_the_progress_bar_knows_how_many_lines_a_file_has(tmp_path, tiny_bert):
    (tmp_path / "in.txt").write_text("a\n\nb")
    done = run("embed", "-m", tiny_bert, "-i", tmp_path / "in.txt", "--progress")
    assert "0/3" in done.stderr and len(done.stdout.splitlines()) == 3


@hub
def test_embed_of_nothing_is_an_array_with_no_rows(tmp_path):
    run("embed", "-o", tmp_path / "out.npy")
    assert np.load(tmp_path / "out.npy").shape == (0, 384)


@hub
def test_long_text_is_cut_with_one_warning_or_refused_by_line(tmp_path):
    text, out = f"short\n{'word ' * 300}\nshort", tmp_path / "out.jsonl"
    [warning] = run("embed", "-o", out, stdin=text).stderr.splitlines()
    assert warning.startswith("asyncgrad: warning: ") and "--no-truncate" in warning
    good = out.read_text()
    assert len(good.splitlines()) == 3
    assert "stdin, line 2: the text has over 256 tokens" in error(
        "embed", "-o", out, "--no-truncate", stdin=text
    )
    assert out.read_text() == good and list(tmp_path.iterdir()) == [out]


@hub
def test_embed_answers_each_line_as_it_comes_and_ends_quietly_when_its_reader_goes():
    with started("embed") as child:
        child.stdin.write(b"a cat\n")
        assert json.loads(child.stdout.readline())["index"] == 0
        child.stdout.close()
        child.stdin.write(b"a dog\n")
        assert (child.wait(60), child.stderr.read()) == (141, b"")


@hub
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupted_embed_leaves_the_old_file(tmp_path, number):
    out = tmp_path / "out.npy"
    out.write_bytes(b"good")
    with started("embed", "-o", out) as child:
        child.stdin.write(b"a few words to embed\n" * 5000)  # More than a pipe holds, so work has begun.
        assert len(list(tmp_path.iterdir())) == 2
        child.send_signal(number)
        assert (child.wait(60), child.stderr.read()) == (128 + number, b"")
    assert out.read_bytes() == b"good" and list(tmp_path.iterdir()) == [out]


@hub
def test_profile_prints_a_table_and_saves_a_trace_and_the_kernels(tmp_path):
    done = run(
        "embed", "a", "-d", "webgpu", "--profile", "--trace", "t.json", "--wgsl", "k.wgsl", cwd=tmp_path
    )
    assert len(json.loads(done.stdout)["embedding"]) == 384
    assert "GFLOP/s" in done.stderr and "attention" in done.stderr
    assert any(event["ph"] == "X" for event in json.loads((tmp_path / "t.json").read_text())["traceEvents"])
    assert "@compute" in (tmp_path / "k.wgsl").read_text()


@hub
async def test_generate_and_chat_give_the_answers_of_the_library():
    system, first, second = (
        {"role": role, "content": text}
        for role, text in [("system", "Be brief."), ("user", "Name a fruit."), ("user", "And its colour?")]
    )
    async with await asyncgrad.Generator.load(SMOLLM2, device="cpu") as llm:
        raw = await llm.generate("Count:\n\n1, 2,", max_tokens=4, temperature=0.8, seed=3)
        opening = await llm.generate([system, first], max_tokens=4)
        reply = {"role": "assistant", "content": opening.text}
        following = await llm.generate([system, first, reply, second], max_tokens=4)
    options = "--max-tokens", 4, "--system", "Be brief."
    done = run("generate", "Name", "a fruit.", *options)
    assert (done.stdout, done.stderr) == (f"{opening.text}\n", "")
    sampling = "--max-tokens", 4, "--temperature", 0.8, "--seed", 3
    assert records("generate", "--raw", "Count:", "-i", "-", *sampling, stdin="1, 2,\r\n") == [asdict(raw)]
    typed = "Name a fruit.\n\nAnd its colour?\n/clear\nName a fruit.\n/exit\nUnheard\n"
    assert records("chat", *options, stdin=typed) == [asdict(opening), asdict(following), asdict(opening)]


@hub
def test_chat_forgets_the_oldest_turns_when_the_context_is_full():
    done = run("chat", "--max-context", 48, "--max-tokens", 2, "--json", stdin="Say something nice.\n" * 2)
    first, second = done.stdout.splitlines()
    assert first == second and "oldest turns" in done.stderr


@hub
def test_a_typed_chat_goes_on_after_a_message_that_is_too_long():
    keyboard, terminal = os.openpty()
    with open(keyboard, "wb", buffering=0) as keys, open(terminal, "rb") as stdin:
        keys.write(b"word " * 100 + b"\nHello\n/exit\n")
        command = [*COMMAND, "chat", "--max-context", "64", "--max-tokens", "1", "--json"]
        done = subprocess.run(command, stdin=stdin, capture_output=True, env=ENV, timeout=600, check=True)
    assert b"but the context is 64" in done.stderr and b"forgotten" not in done.stderr
    assert len(json.loads(done.stdout)["token_ids"]) == 1


@hub
def test_generate_ends_quietly_when_its_reader_goes():
    with started("generate", "Write a long story.") as child:
        child.stdout.read(1)
        child.stdout.close()
        assert (child.wait(60), child.stderr.read()) == (141, b"")


@hub
def test_generate_warns_of_json_that_is_cut_short():
    schema = json.dumps({"const": "far more than two tokens"})
    assert "cut short" in run("generate", "hi", "--json-schema", "-", "--max-tokens", 2, stdin=schema).stderr


@hub
def test_generate_follows_a_schema(tmp_path):
    schema = {"type": "array", "items": {"enum": ["red", "blue"]}, "minItems": 1, "maxItems": 1}
    (tmp_path / "schema.json").write_text(json.dumps(schema), encoding="utf-8-sig")
    done = run("generate", "--json-schema", tmp_path / "schema.json", stdin="Name a colour.")
    assert json.loads(done.stdout) in (["red"], ["blue"])


@hub
async def test_rerank_prints_the_best_first():
    query, documents = (
        "capital of France?",
        ["Cats purr.", "Lyon is in France.", "", "Paris is its capital.", "Rain"],
    )
    async with await asyncgrad.Reranker.load(DEFAULT_MODELS["rerank"], device="cpu") as reranker:
        scores = await reranker.score(query, documents)
    order = np.argsort(-scores).tolist()
    assert records("rerank", query, "--top-k", 2, stdin="\n".join(documents)) == [
        {"index": index, "score": pytest.approx(scores[index], abs=1e-4), "text": documents[index]}
        for index in order[:2]
    ]


@hub
def test_rerank_refuses_a_model_with_several_labels():
    assert "gives 2 scores" in error("rerank", "query", "document", "--model", DEFAULT_MODELS["classify"])


@hub
def test_classify_labels_texts():
    lines = run("classify", "--top-k", 1, stdin="I loved it.\nWhat a dreadful film.").stdout.splitlines()
    assert [line.split("\t")[0] for line in lines] == ["POSITIVE", "NEGATIVE"]


@hub
async def test_classify_knows_an_image_by_its_suffix_or_its_model(tmp_path):
    path, model = tmp_path / "a.PNG", DEFAULT_MODELS["classify-image"]
    Image.linear_gradient("L").save(path)
    async with await asyncgrad.ImageClassifier.load(model, device="cpu") as classifier:
        expected = await classifier.classify(path, top_k=2)
    labels = [{"label": label, "score": pytest.approx(score, abs=1e-4)} for label, score in expected]
    assert records("classify", path, "--top-k", 2) == [{"index": 0, "input": str(path), "labels": labels}]
    assert "input 2: " in error("classify", "--model", model, tmp_path / "a.PNG", tmp_path / "missing")


@hub
def test_transcribe_gives_the_words_of_each_file_in_order():
    english, german = (media.values()[f"recording {number}"] for number in (0, 2))
    files, model = ["english.opus", "german.opus"], ["--model", media.WHISPER]
    assert run("transcribe", *files, *model, "--timestamps", cwd=media.FOLDER).stdout.splitlines() == [
        f"{name}\t{start:.2f}\t{end:.2f}\t{text}"
        for name, stored in zip(files, [english, german], strict=True)
        for start, end, text in stored["segments"]
    ]
    with started("transcribe", *model, "--json") as child:
        piped = json.loads(child.communicate((media.FOLDER / "german.opus").read_bytes(), 600)[0])
    assert (piped["text"], piped["language"]) == (german["text"], "de")


def test_devices_lists_names_that_open():
    found = records("devices")
    assert {"cpu"} < {entry["device"] for entry in found}
    assert [line.split()[0] for line in run("devices").stdout.splitlines()] == [
        entry["device"] for entry in found
    ]


@hub
def test_download_prints_the_folder_and_loads_no_backend():
    done = run("download", "embed", "--json", env={"PYTHONPROFILEIMPORTTIME": "1"})
    found = json.loads(done.stdout)
    assert found["model"] == MINILM and Path(found["path"], "model.safetensors").is_file()
    assert "asyncgrad.errors" in done.stderr
    assert "wgpu" not in done.stderr and "asyncgrad.backends" not in done.stderr


def test_help_imports_nothing_slow():
    done = run("--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "transcribe" in done.stdout and "numpy" not in done.stderr


@pytest.mark.parametrize(
    "name", [*sorted(DEFAULT_MODELS.keys() - {"classify-image"}), "devices", "tune", "download"]
)
def test_every_option_is_in_the_manual(name):
    manual = (Path(__file__).parents[1] / "docs" / "cli.md").read_text(encoding="utf-8")
    with contextlib.redirect_stdout(io.StringIO()) as text, pytest.raises(SystemExit):
        parse([name, "--help"])
    options = {word.strip("[],") for word in text.getvalue().split() if word.strip("[").startswith("--")}
    assert {option for option in options if option not in manual} == set()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["embed", "-i", "absent.txt"], "absent.txt: No such file"),
        (["embed", "-i", "in.txt", "-o", "in.txt"], "in.txt is also the input"),
        (["embed", "a", "-i", "in.txt"], "not both"),
        (["embed", "a", "-m", "./absent"], "neither an existing folder nor a Hub id"),
        (["embed", "a", "-d", "cuda"], "there is no device 'cuda'"),
        (["generate"], "the prompt is empty"),
        (["generate", "hi", "--json-schema", "in.txt"], "in.txt is not valid JSON"),
        (["generate", "hi", "--json-schema", "-"], "must hold a JSON object"),
        (["transcribe", "in.txt", "absent.wav"], "absent.wav: No such file"),
        (["tune"], "the cpu device has nothing to tune"),
    ],
)
def test_an_expected_error_is_one_line(tmp_path, arguments, cause):
    (tmp_path / "in.txt").write_text("some text")
    assert cause in error(*arguments, cwd=tmp_path, stdin="null" * ("-" in arguments))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["some text"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["generate", "--max-tokens", 0], "see `asyncgrad generate --help`"),
        (["--device", "cpu", "embed"], "the command goes before its options"),
        (["embed", "--prompt", "a", "--prompt-name", "b"], "not allowed with"),
        (["embed", "-i", ""], "name is empty"),
        (["embed", "-o", ""], "name is empty"),
        (["embed", "-o", "absent/"], "absent/ is a folder"),
        (["embed", "-o", "absent/out.npy"], "there is no folder absent"),
        (["embed", "--trace", "absent/trace.json"], "there is no folder absent"),
    ],
)
def test_a_wrong_option_is_one_line_too(tmp_path, arguments, cause):
    assert cause in error(*arguments, status=2, cwd=tmp_path)
    assert not any(tmp_path.iterdir())


def test_everything_after_two_dashes_is_text():
    args = parse(["rerank", "query", "--top-k", "1", "--", "-5", "--json", "--"])
    assert (args.query, args.texts, args.top_k, args.json) == ("query", ["-5", "--json", "--"], 1, False)


@pytest.mark.parametrize("closed", [0, 1, 2])
def test_a_closed_stream_is_like_an_empty_one(tmp_path, tiny_bert, closed):
    done = run("embed", "-m", tiny_bert, "-o", tmp_path / "out.npy", preexec_fn=lambda: os.close(closed))
    assert len(np.load(tmp_path / "out.npy")) == 0 and not done.stderr


def test_the_version_is_the_latest_in_the_changelog():
    changelog = (Path(__file__).parents[1] / "CHANGELOG.md").read_text(encoding="utf-8")
    assert run("--version").stdout.split() == ["asyncgrad", changelog.split("## ")[1].split()[0]]
