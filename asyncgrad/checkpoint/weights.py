"""Stream safetensors files onto a device: threads read the next chunks while the last one uploads."""

import asyncio
import json
import os
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from itertools import cycle, islice, pairwise
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors

from asyncgrad.checkpoint.config import Config
from asyncgrad.checkpoint.source import weight_files
from asyncgrad.device import Device, DeviceLike
from asyncgrad.engine.realize import CHUNK, realize, upload
from asyncgrad.errors import CheckpointError, InputError, InputTypeError, UnsupportedError
from asyncgrad.ir import ops, views
from asyncgrad.ir.dtypes import BF16, FLOATS, U8, Array, DType, as_dtype, narrow
from asyncgrad.ir.node import Node, Op, Shape
from asyncgrad.nn.module import Module, check_shapes
from asyncgrad.runtime.backend import Backend
from asyncgrad.runtime.buffer import LASTING, Buffer
from asyncgrad.runtime.worker import ignore_outcome
from asyncgrad.tensor import Tensor

READ_AHEAD = 6
DTYPES: dict[str, DType] = {
    "BOOL": np.dtype(bool),
    "BF16": BF16,
    **{f"F{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    **{f"{kind}{bits}": np.dtype(f"<{kind.lower()}{bits // 8}") for kind in "IU" for bits in (8, 16, 32, 64)},
}


class Stored(NamedTuple):
    """Where a tensor lies on disk."""

    name: str
    path: Path
    offset: int
    shape: Shape
    kind: str

    @property
    def dtype(self) -> DType:
        if self.kind not in DTYPES:
            raise UnsupportedError(
                f"{self.name!r} in {self.path} is {self.kind}; use F32, F16 or BF16 weights"
            )
        return DTYPES[self.kind]

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def read(self, start: int, count: int, memory: Array) -> Array:
        array = np.ndarray(count, self.dtype, memory)
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset + start * array.itemsize)
                complete = file.readinto(array.view(U8).data) == array.nbytes
            if not complete:
                raise OSError("it has been cut short")
            return array if as_dtype(array.dtype) == array.dtype else narrow(array)
        except (OSError, InputError) as error:
            raise CheckpointError(f"cannot read {self.name!r} from {self.path}: {error}") from error


def read_headers(path: Path) -> dict[str, Stored]:
    """Every tensor in a file, or in a folder's weights. This blocks."""
    tensors = {}
    for shard in weight_files(path):
        try:
            with safetensors.safe_open(shard, "numpy"):  # It checks the header, but tells no offsets.
                pass
        except (safetensors.SafetensorError, OSError) as error:
            raise CheckpointError(
                f"{shard} is not a whole safetensors file ({error}); download or save it again"
            ) from None
        with shard.open("rb") as file:
            header = json.loads(file.read(length := int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            tensors[name] = Stored(
                name, shard, 8 + length + entry["data_offsets"][0], tuple(entry["shape"]), entry["dtype"]
            )
    return tensors


def untied(config: Config, found: Mapping[str, Stored]) -> Config:
    """config.json, less a tie that the weights contradict: transformers then trusts them. This blocks."""
    head = found.get("lm_head.weight") or found.get("proj_out.weight")
    table = next(
        (found[name] for name in found if name.endswith(("embed_tokens.weight", "wte.weight"))), None
    )
    if not (head and table and config.get("tie_word_embeddings", True)) or _equal(head, table):
        return config
    return Config(dict.fromkeys(config.nulls) | {**config, "tie_word_embeddings": False}, config.origin)


def _equal(first: Stored, second: Stored) -> bool:
    if (first.shape, first.kind) != (second.shape, second.kind):
        return False
    left, right = np.empty((2, CHUNK), U8)
    return all(
        np.array_equal(first.read(*chunk, left).view(U8), second.read(*chunk, right).view(U8))
        for chunk in _chunks(first, 0, first.shape)
    )


async def load_safetensors(path: str | os.PathLike[str], *, device: DeviceLike = "auto") -> dict[str, Tensor]:
    """The tensors of a file, or of a folder with model.safetensors or its index, on a device."""
    if not isinstance(path, str | os.PathLike):
        raise InputTypeError(f"path must name a safetensors file or its folder, not be {type(path).__name__}")
    target = Device.get(device)

    async def load(backend: Backend) -> dict[str, Tensor]:
        found = await asyncio.to_thread(read_headers, Path(os.path.expanduser(path)))
        return {stored.name: tensor async for stored, tensor in stream(list(found.values()), target)}

    return await target.run(load)


async def load_module(
    module: Module,
    found: Mapping[str, Stored],
    device: Device,
    dtype: str | None,
    report: Callable[[int, int], None],
) -> None:
    """Fill a module's parameters, converting each as it arrives. Call this on the device's thread."""
    wanted, backend = list(module.weights()), device.backend
    sources = {
        name: found[other] for name, _, _ in wanted for other in _spellings(name, module) if other in found
    }
    origin = str(next(iter(found.values())).path.parent) if found else "the empty weights file"
    check_shapes(
        {name: weight.shape for name, weight, _ in wanted},
        {name: sources[name].shape for name in sources},
        origin,
    )
    for stored in sources.values():
        if as_dtype(stored.dtype) not in FLOATS:
            raise UnsupportedError(
                f"{stored.name!r} in {origin} is {stored.kind}; use a checkpoint that is not quantised"
            )
    done, total, targets = 0, sum(stored.nbytes for stored in sources.values()), iter(wanted)
    report(done, total)
    async for stored, tensor in stream([sources[name] for name, _, _ in wanted], device):
        _, weight, owner = next(targets)
        weight.node = owner.stored(weight, tensor, dtype).node
        await realize(ops.storage(weight.node, backend.widens), backend, LASTING)
        report(done := done + stored.nbytes, total)
    owners = dict.fromkeys(owner for _, _, owner in wanted)
    await realize([tensor.node for owner in owners for tensor in owner.derived()], backend, LASTING)


def _spellings(name: str, module: Module) -> Iterable[str]:
    """What checkpoints call a weight, the usual name last.

    A model saved with a head has a prefix that the bare one lacks, and the first BERTs had gamma and beta.
    """
    prefix = getattr(module, "prefix", "")
    for full in (prefix + name, name.removeprefix(prefix), name):
        yield from (
            full.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta"),
            full,
        )


async def stream(tensors: list[Stored], device: Device) -> AsyncIterator[tuple[Stored, Tensor]]:
    backend = device.backend
    parts = [(stored, _parts(stored, backend)) for stored in tensors]
    jobs = (
        (stored, *chunk) for stored, pieces in parts for piece in pieces for chunk in _chunks(stored, *piece)
    )
    reading: deque[asyncio.Future[Array]] = deque()
    # Reused, since malloc would keep a freed chunk or two for every thread that ever read one.
    loop, memories = asyncio.get_running_loop(), cycle([np.empty(CHUNK, U8) for _ in range(READ_AHEAD)])
    for stored, pieces in parts:
        nodes = [
            Node(Op.BUFFER, (), None, shape, as_dtype(stored.dtype), None, device) for _, shape in pieces
        ]
        for node, (first, shape) in zip(nodes, pieces, strict=True):
            for start, _ in _chunks(stored, first, shape):
                for job in islice(jobs, READ_AHEAD - len(reading)):
                    reading.append(loop.run_in_executor(None, Stored.read, *job, next(memories)))
                    reading[-1].add_done_callback(ignore_outcome)
                node.buffer = node.buffer or backend.allocator.allocate(Buffer(backend.nbytes(node), LASTING))
                await upload(backend, node.buffer, await reading.popleft(), start - first)
                await backend.pace()
        yield stored, Tensor.of(views.concat(nodes, 0) if len(nodes) > 1 else nodes[0])


def _parts(stored: Stored, backend: Backend) -> list[tuple[int, Shape]]:
    """The first element and the shape of equal blocks of rows that each fit in one buffer."""
    rows, inner = (stored.shape or (1,))[0], prod(stored.shape[1:])
    fitting = backend.allocator.max_buffer // max(inner * backend.itemsize(as_dtype(stored.dtype)), 1)
    if rows <= fitting or not fitting:
        return [(0, stored.shape)]
    count = -(-rows // fitting)
    cuts = [rows * part // count for part in range(count + 1)]
    return [(start * inner, (end - start, *stored.shape[1:])) for start, end in pairwise(cuts)]


def _chunks(stored: Stored, first: int, shape: Shape) -> Iterator[tuple[int, int]]:
    step, end = CHUNK // stored.dtype.itemsize, first + prod(shape)
    return ((start, min(step, end - start)) for start in range(first, end, step))
