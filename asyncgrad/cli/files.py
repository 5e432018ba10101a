"""Read text in bounded blocks, and write a file whole or not at all."""

import codecs
import contextlib
import os
import shutil
import stat
import sys
from collections.abc import Iterator
from io import FileIO
from pathlib import Path
from typing import BinaryIO

from asyncgrad.errors import InputError

BLOCK = 1 << 18  # Bytes.
MAX_TEXT_BYTES = 16_000_000  # For a line or a prompt: the library's longest text, at 4 bytes a character.

_unfinished: set[Path] = set()


class Input:
    """A file, or stdin if its path is None or "-". Reads block."""

    def __init__(self, path: str | None) -> None:
        is_stdin = path in (None, "-")
        self.name = "stdin" if is_stdin else str(path)
        # Unbuffered, so that a pipe's lines are answered as they come.
        self.file = FileIO(0, closefd=False) if is_stdin else FileIO(str(path))
        self._is_file = stat.S_ISREG(os.fstat(self.file.fileno()).st_mode)

    def is_at(self, path: str) -> bool:
        return os.path.isfile(path) and os.path.samestat(os.stat(path), os.fstat(self.file.fileno()))

    def count_lines(self) -> int | None:
        """For a progress bar, before any is read. None for a pipe, which can be read only once."""
        if not self._is_file:
            return None
        start, count, unfinished = self.file.tell(), 0, False
        while data := self.file.read(BLOCK):
            count, unfinished = count + data.count(b"\n"), not data.endswith(b"\n")
        self.file.seek(start)
        return count + unfinished

    def text(self) -> str:
        """All of it, less the last line's ending."""
        lines, size = [], 0
        for block in self.blocks():
            lines += block
            size += sum(map(len, block)) + len(block)
            if size > MAX_TEXT_BYTES:
                raise InputError(f"{self.name} is over {MAX_TEXT_BYTES:,} bytes; shorten it")
        return "\n".join(lines)

    def blocks(self) -> Iterator[list[str]]:
        """The lines that each read completes. Like `wc -l`, this counts no other character than LF."""
        rest, count = b"", 0
        ready: list[str] = []
        with self.file:
            while data := self.file.read(BLOCK):
                *lines, rest = (rest + data).split(b"\n")
                ready += [self._decode(line, count := count + 1) for line in lines]
                # A file's last line stays with the others, as another batch would round differently.
                if ready and (len(data) == BLOCK or not self._is_file):
                    yield ready
                    ready = []
                if len(rest) > MAX_TEXT_BYTES:
                    raise InputError(
                        f"{self.name}, line {count + 1}: over {MAX_TEXT_BYTES:,} bytes; split it"
                    )
        if rest.removeprefix(codecs.BOM_UTF8):
            # A file with no LF at all may come from a Mac spreadsheet, which ends lines with CR.
            lines = [rest] if count else rest.splitlines()
            ready += [self._decode(line, count := count + 1) for line in lines]
        if ready:
            yield ready

    def _decode(self, line: bytes, number: int) -> str:
        if b"\0" not in line:  # UTF-16 can pass for UTF-8, but for these.
            with contextlib.suppress(UnicodeDecodeError):
                return line.rstrip(b"\r").decode("utf-8-sig" if line[:1] == b"\xef" else "utf-8")
        cause = ", as it has a NUL byte" if b"\0" in line else ""
        raise InputError(
            f"{self.name}, line {number}: this is not UTF-8 text{cause}; if it is in another encoding, "
            "such as UTF-16 or Windows-1252, save it as UTF-8"
        )


@contextlib.contextmanager
def output(path: str) -> Iterator[BinaryIO]:
    """Stdout for "-", or a file that takes the place of `path` only if the block ends without an error."""
    if path == "-":
        yield sys.stdout.buffer
    elif os.path.exists(path) and not os.path.isfile(path):  # A pipe, or the like of /dev/null.
        with open(path, "wb") as file:
            yield file
    else:
        with _replacing(Path(os.path.realpath(path)), path) as replacement:
            yield replacement


@contextlib.contextmanager
def _replacing(target: Path, name: str) -> Iterator[BinaryIO]:
    draft = target.with_name(f".asyncgrad-{os.urandom(8).hex()}.part")
    _unfinished.add(draft)
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        if error.filename == str(draft):
            error.filename = name
        raise
    finally:
        _remove(draft)
        _unfinished.discard(draft)


def remove_unfinished() -> None:
    """For a process that is about to end without unwinding."""
    for draft in _unfinished:
        _remove(draft)


def _remove(draft: Path) -> None:
    with contextlib.suppress(OSError):
        draft.unlink()
