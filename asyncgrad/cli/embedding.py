"""`asyncgrad embed`."""

import os
from argparse import Namespace
from functools import partial
from typing import BinaryIO

from numpy.lib.format import write_array_header_1_0

from asyncgrad.cli.common import load_options, model_name, profiled
from asyncgrad.cli.files import output
from asyncgrad.cli.lines import Chunk, Lines
from asyncgrad.errors import InputError
from asyncgrad.ir.dtypes import Array
from asyncgrad.tasks.embedder import Embedder


async def embed(args: Namespace) -> None:
    lines, path = Lines(args), args.output or "-"
    as_npy = path.lower().endswith(".npy")
    if as_npy and args.json:
        raise InputError(f"--json cannot be written to {path}; leave it out, or name a .jsonl file")
    if lines.input and lines.input.is_at(path):
        raise InputError(f"{path} is also the input, and would be lost; choose another --output")
    with output(path) as file:
        if as_npy and not file.seekable():
            raise InputError(f"{path} is a pipe, but a .npy file starts with its row count; use JSONL")
        embedder = await Embedder.load(model_name(args, "embed"), **load_options(args))
        compute = partial(
            embedder.embed,
            prompt=args.prompt,
            prompt_name=args.prompt_name,
            normalize=args.normalize,
            truncate=args.truncate,
        )
        writer = (NpyWriter if as_npy else JsonWriter)(file, embedder.dim)
        async with profiled(embedder.device, args):
            await lines.map(compute, writer)


class JsonWriter:
    def __init__(self, file: BinaryIO, dim: int) -> None:
        # Nine digits give back the same float32, in half the space and time of json.dumps.
        self._file, self._row = file, b'{"index": %%d, "embedding": [%s]}\n' % b", ".join([b"%.9g"] * dim)

    def __call__(self, chunk: Chunk, vectors: Array) -> None:
        for index, vector in enumerate(vectors, chunk.start):
            self._file.write(self._row % (index, *vector.tolist()))
        self._file.flush()


class NpyWriter:
    def __init__(self, file: BinaryIO, dim: int) -> None:
        self._file, self._dim = file, dim
        self._write_header(0)

    def __call__(self, chunk: Chunk, vectors: Array) -> None:
        self._file.write(vectors.data)
        self._write_header(chunk.start + len(vectors))

    def _write_header(self, rows: int) -> None:
        """NumPy pads the header so that it keeps its size as the row count grows."""
        self._file.seek(0)
        write_array_header_1_0(
            self._file, {"descr": "<f4", "fortran_order": False, "shape": (rows, self._dim)}
        )
        self._file.seek(0, os.SEEK_END)
