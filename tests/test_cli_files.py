"""How the command line reads text and writes files."""

import asyncio
import os
import stat
from argparse import Namespace

import pytest

from asyncgrad import InputError
from asyncgrad.cli import files
from asyncgrad.cli.files import Input, output
from asyncgrad.cli.lines import CHUNKS_AHEAD, Lines

BOM = b"\xef\xbb\xbf"
LINES = ["café", "", " a🦊語 ", "last"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "lines.txt"


def read(path, data):
    path.write_bytes(data)
    return [line for block in Input(str(path)).blocks() for line in block]


def lines_of(path, count):
    path.write_text("".join(f"{number}\n" for number in range(count)))
    return Lines(Namespace(texts=[], input=str(path), progress=False))


@pytest.mark.parametrize("block", [1, 5, files.BLOCK])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_line_endings_and_a_byte_order_mark_change_nothing(path, monkeypatch, ending, block):
    monkeypatch.setattr(files, "BLOCK", block)
    for start in b"", BOM:
        for end in "", ending:
            assert read(path, start + (ending.join(LINES) + end).encode()) == LINES


def test_a_last_line_with_no_ending_is_in_the_same_batch(path):
    path.write_bytes(b"a\nb")
    assert list(Input(str(path)).blocks()) == [["a", "b"]]


def test_only_a_line_feed_ends_a_line(path):
    line = "a\rb\x0bc\x0cd\x85e\u2028f"
    assert read(path, f"{line}\n{line}".encode()) == [line, line]


@pytest.mark.parametrize(("data", "lines"), [(b"", []), (BOM, []), (b"\n", [""]), (b"a\n\n", ["a", ""])])
def test_blank_lines_count_and_an_empty_file_has_none(path, data, lines):
    assert read(path, data) == lines


@pytest.mark.parametrize(
    ("encoding", "line"), [("cp1252", 2), ("utf-16", 1), ("utf-16-le", 1), ("utf-16-be", 1), ("utf-32", 1)]
)
def test_another_encoding_is_refused_with_its_line(path, encoding, line):
    with pytest.raises(InputError, match=f"lines.txt, line {line}: this is not UTF-8"):
        read(path, "plain\ncafé\n".encode(encoding))


def test_a_stray_nul_is_named(path):
    with pytest.raises(InputError, match=r"line 2: .* NUL byte"):
        read(path, b"plain\nstray\0\n")


def test_an_endless_line_or_prompt_is_refused(path, monkeypatch):
    monkeypatch.setattr(files, "MAX_TEXT_BYTES", 100)
    with pytest.raises(InputError, match="line 2: over 100 bytes"):
        read(path, b"short\n" + b"x" * 101)
    assert len(read(path, b"x\n" * 101)) == 101
    with pytest.raises(InputError, match="is over 100 bytes"):
        Input(str(path)).text()


def test_a_failed_write_leaves_the_old_file_and_nothing_else(path):
    path.write_bytes(b"good")
    with pytest.raises(ZeroDivisionError), output(str(path)) as file:
        file.write(b"half")
        raise ZeroDivisionError
    assert [(found, found.read_bytes()) for found in path.parent.iterdir()] == [(path, b"good")]


def test_a_replaced_file_keeps_its_permissions_and_links(path):
    path.write_bytes(b"old")
    path.chmod(0o600)
    mode, link = stat.S_IMODE(path.stat().st_mode), path.with_name("link")
    link.symlink_to(path)
    with output(str(link)) as file:
        file.write(b"new")
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode), link.is_symlink()) == (b"new", mode, True)


def test_a_named_pipe_is_written_to_and_not_replaced(path):
    os.mkfifo(path)
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        with output(str(path)) as file:
            file.write(b"rows")
        assert reader.read() == b"rows"


async def test_chunks_overlap_within_a_bound_and_are_written_in_order(path):
    written, unwritten = [], []
    all_started = asyncio.Event()

    async def compute(texts):
        unwritten.append(int(texts[-1]) + 1 - len(written))
        if len(unwritten) > CHUNKS_AHEAD:
            all_started.set()
        elif texts[0] == "0":
            await all_started.wait()  # The first finishes last.
        return texts

    await lines_of(path, 500).map(compute, lambda _, texts: written.extend(texts), 10)
    assert written == [str(number) for number in range(500)]
    assert max(unwritten) == 10 * (CHUNKS_AHEAD + 1)


async def test_a_bad_item_is_named_by_its_line(path):
    async def compute(texts):
        if "37" in texts:
            raise InputError(f"item {texts.index('37')}: too long")

    with pytest.raises(InputError, match=r"lines.txt, line 38: too long$"):
        await lines_of(path, 100).map(compute, lambda *_: None, 10)
    assert asyncio.all_tasks() == {asyncio.current_task()}
