"""Run a model over any number of lines, in order and in constant memory."""

import asyncio
import os
import re
import sys
from argparse import Namespace
from collections.abc import Awaitable, Callable, Iterator
from itertools import chain
from typing import Any, NamedTuple

from asyncgrad.cli.common import progress_bar, shows_progress, warn
from asyncgrad.cli.files import Input
from asyncgrad.errors import InputError
from asyncgrad.tasks.threads import in_thread

CHUNK = 1024  # Lines in one call to the model.
CHUNKS_AHEAD = 3  # Enough that the device has work while we read and write.
TEXT_SUFFIXES = (".csv", ".jsonl", ".md", ".tsv", ".txt")


class Chunk(NamedTuple):
    start: int  # The index of its first line.
    texts: list[str]


class Lines:
    """A command's texts: its arguments, or else the lines of --input or stdin."""

    def __init__(self, args: Namespace) -> None:
        self._shows_progress = shows_progress(args)
        self.input: Input | None = None
        self._blocks: Iterator[list[str]] = iter([args.texts])
        if args.texts and args.input:
            raise InputError("give texts as arguments or in --input, not both")
        if args.texts in ([], ["-"]):
            self.input = Input(args.input)
            self._blocks = self.input.blocks()
            if self.input.file.isatty():
                print("Type one text on each line. End the input to finish.", file=sys.stderr)
                self._shows_progress = False
        elif os.path.isfile(args.texts[0]) and args.texts[0].lower().endswith(TEXT_SUFFIXES):
            warn(f"to read {args.texts[0]}, put --input before it")
        self._total = self.input.count_lines() if self.input and self._shows_progress else len(args.texts)

    async def first(self) -> str:
        """A look at the first text, which stays to be read."""
        block: list[str] = await in_thread(lambda: next(self._blocks, []))
        self._blocks = chain([block], self._blocks)
        return block[0] if block else ""

    async def map[T](
        self,
        compute: Callable[[list[str]], Awaitable[T]],
        write: Callable[[Chunk, T], object],
        size: int = CHUNK,
    ) -> None:
        """Compute several chunks at once, and write each as soon as it and those before it are done."""
        started: asyncio.Queue[tuple[Chunk, asyncio.Future[T]] | None] = asyncio.Queue()
        room = asyncio.Semaphore(CHUNKS_AHEAD + 1)

        async def read() -> None:
            try:
                chunks = self._chunks(size)
                while await room.acquire() and (chunk := await in_thread(lambda: next(chunks, None))):
                    started.put_nowait((chunk, asyncio.ensure_future(compute(chunk.texts))))
            finally:
                started.put_nowait(None)

        reading, bar = asyncio.create_task(read()), progress_bar(self._shows_progress, "lines", self._total)
        try:
            while entry := await started.get():
                chunk, result = entry
                answers = await self._located(chunk, result)
                with bar.external_write_mode():
                    write(chunk, answers)
                room.release()
                bar.update(len(chunk.texts))
            await reading
        finally:
            left: list[asyncio.Future[Any]] = [reading]
            while not started.empty():
                if entry := started.get_nowait():
                    left.append(entry[1])
            for work in left:
                work.cancel()
            await asyncio.gather(*left, return_exceptions=True)
            bar.close()

    def _chunks(self, size: int) -> Iterator[Chunk]:
        start = 0
        for block in self._blocks:
            for place in range(0, len(block), size):
                yield Chunk(start + place, block[place : place + size])
            start += len(block)

    async def _located[T](self, chunk: Chunk, result: Awaitable[T]) -> T:
        """The library counts a bad item from the start of its call; a user needs its line."""
        try:
            return await result
        except InputError as error:
            if not (item := re.match(r"item (\d+): (.*)", str(error), re.DOTALL)):
                raise
            where = f"{self.input.name}, line" if self.input else "input"
            raise InputError(f"{where} {chunk.start + int(item[1]) + 1}: {item[2]}") from None
