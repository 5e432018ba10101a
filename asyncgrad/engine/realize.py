"""Lower a schedule to runners, and run them. All of this happens on the device's thread."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from asyncgrad.engine.estimates import estimate, watched_ranges
from asyncgrad.engine.schedule import Schedule, ScheduleItem, schedule
from asyncgrad.errors import InputError, OutOfRangeError
from asyncgrad.ir import ops
from asyncgrad.ir.dtypes import BOOL, Array
from asyncgrad.ir.kernel import Kernel
from asyncgrad.ir.node import Node, Op
from asyncgrad.runtime.backend import Backend, Call
from asyncgrad.runtime.buffer import PLAIN, Buffer, BufferSpec
from asyncgrad.runtime.compiler import Program
from asyncgrad.runtime.profile import Label, Metadata
from asyncgrad.runtime.worker import shielded

CHUNK = 8 << 20  # Bytes in one copy to or from the host, which bounds staging memory.
PACE = 32  # Items between pauses, in which other callers get a turn and a cancelled one stops.

capturing: ContextVar[list[Call] | None] = ContextVar("capturing", default=None)  # Kernels go here instead.


class Runner(ABC):
    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    @abstractmethod
    async def __call__(self, buffers: Sequence[Buffer], layer: str) -> None: ...


class CompiledRunner(Runner):
    def __init__(self, backend: Backend, kernel: Kernel, program: Program) -> None:
        super().__init__(backend)
        self.kernel, self.program = kernel, program

    async def __call__(self, buffers: Sequence[Buffer], layer: str) -> None:
        kernel = self.kernel
        estimates, source = partial(estimate, kernel), partial(self.backend.compiler.disassemble, kernel)
        label = Label(kernel, Metadata(kernel.name, layer), estimates, source, watched_ranges(kernel))
        call = Call(self.program, [self.backend.allocator.allocate(buffer) for buffer in buffers], label)
        if (recorded := capturing.get()) is None:
            self.backend.graph([call])(())
        else:
            recorded.append(call)


class ViewOp(Runner):
    """Shows one buffer as another, with no copy."""

    async def __call__(self, buffers: Sequence[Buffer], layer: str) -> None:
        buffers[0].attach(buffers[1])


class BufferCopy(Runner):
    """Brings a leaf in from the host, or through it from another device."""

    def __init__(self, backend: Backend, origin: Array | Node) -> None:
        super().__init__(backend)
        self.origin = origin

    async def __call__(self, buffers: Sequence[Buffer], layer: str) -> None:
        origin, backend = self.origin, self.backend
        if isinstance(origin, Node):
            if origin.device is None or origin.device.runs_on(backend):  # One of `jit`'s stand-ins.
                await realize([origin], backend)
                await BufferXfer(backend)([buffers[0], origin.buffer])
                return
            origin = await origin.device.run(partial(read, origin))
        await upload(backend, backend.allocator.allocate(buffers[0]), origin)


class BufferXfer(Runner):
    """Copies within the device."""

    async def __call__(self, buffers: Sequence[Buffer], layer: str = "") -> None:
        dest, src = map(self.backend.allocator.allocate, buffers)
        self.backend.allocator.transfer(dest, src, min(dest.nbytes, src.nbytes))


class ExecItem(NamedTuple):
    runner: Runner
    buffers: Sequence[Buffer]
    layer: str

    async def run(self) -> None:
        await self.runner(self.buffers, self.layer)


async def get_runner(backend: Backend, kernel: Kernel) -> CompiledRunner:
    if kernel.anchor.op is Op.CUSTOM and (count := len(kernel.anchor.srcs)) >= backend.max_buffers:
        raise InputError(
            f"a kernel has {count} inputs, but this device binds {backend.max_buffers - 1}; concatenate some"
        )
    task = backend.compiler.compile_cached(kernel)
    return CompiledRunner(backend, kernel, await shielded(task))


async def lower_schedule(backend: Backend, items: Sequence[ScheduleItem]) -> AsyncIterator[ExecItem]:
    """Compiles every kernel side by side, and yields each item as soon as it and all before it are ready."""
    for item in items:
        if isinstance(item.work, Kernel):
            backend.compiler.compile_cached(item.work)
    scratch = cache(Buffer)  # Kernels run one at a time, so those that need about as much can share.
    for work, buffers, layer in items:
        match work:
            case Kernel():
                runner = await get_runner(backend, work)
                if size := runner.program.scratch:
                    buffers = (*buffers, scratch(1 << (size - 1).bit_length()))
                yield ExecItem(runner, buffers, layer)
            case None:
                yield ExecItem(ViewOp(backend), buffers, layer)
            case _:
                yield ExecItem(BufferCopy(backend, work), buffers, layer)


async def run_schedule(backend: Backend, items: Sequence[ScheduleItem]) -> None:
    count = 0
    async for item in lower_schedule(backend, items):
        backend.check()
        await item.run()
        if not (count := count + 1) % PACE:
            await (backend.pace() if capturing.get() is None else asyncio.sleep(0))


def is_resident(node: Node, backend: Backend) -> bool:
    """A node that names no device stays as it is, and keeps the buffer of the device that used it last."""
    return node.buffer is not None and (node.op is Op.BUFFER or node.buffer.owner is backend.allocator)


def plan(backend: Backend, roots: Sequence[Node], **options: Any) -> Schedule:
    resident = partial(is_resident, backend=backend)
    return schedule(
        roots, max_buffers=backend.max_buffers, nbytes=backend.nbytes, is_resident=resident, **options
    )


async def realize(roots: Sequence[Node], backend: Backend, spec: BufferSpec = PLAIN) -> None:
    """Compute nodes, and turn them into buffers. A node is left as it was if this fails or is cancelled."""
    if roots := [root for root in roots if root.size and not is_resident(root, backend)]:
        work = plan(backend, roots, spec=spec)
        await run_schedule(backend, work.items)
        await raise_if_flagged(backend, [work.buffers[check] for check in work.checks])
        settle(backend, work.buffers)


def settle(backend: Backend, buffers: dict[Node, Buffer]) -> None:
    for node, buffer in buffers.items():
        if node.device is not None:
            node.become(buffer)
        else:
            node.buffer = buffer


async def raise_if_flagged(backend: Backend, flags: Sequence[Buffer]) -> None:
    if flags and any(await asyncio.gather(*[backend.allocator.copyout(flag, 0, 1, BOOL) for flag in flags])):
        raise OutOfRangeError("a tensor of indices holds one that is out of range for the axis it picks from")


async def read(node: Node, backend: Backend) -> Array:
    """The values of a node, as a new array."""
    if not node.size:
        return np.empty(node.shape, node.dtype)
    if parts := ops.row_parts(node):
        return await asyncio.to_thread(np.concatenate, [await read(part, backend) for part in parts])
    if node.device and not backend.profile and (array := node.device.on_host(node)) is not None:
        return np.asarray(array)
    await realize([node], backend)
    buffer, itemsize, step = node.buffer, backend.itemsize(node.dtype), chunk_size(backend)
    if node.size * itemsize <= step:
        return (await backend.allocator.copyout(buffer, 0, node.size, node.dtype)).reshape(node.shape)
    result, step = np.empty(node.size, node.dtype), step // itemsize
    for start in range(0, node.size, step):
        part = result[start : start + step]
        part[:] = await backend.allocator.copyout(buffer, start * itemsize, part.size, node.dtype)
    return result.reshape(node.shape)


async def upload(backend: Backend, buffer: Buffer, array: Array, start: int = 0) -> None:
    """Write an array `start` elements in, a chunk at a time, so that other work can get in between."""
    flat, itemsize, began = array.reshape(-1), backend.itemsize(array.dtype), time.perf_counter()
    step = chunk_size(backend) // itemsize
    for first in range(0, flat.size, step):
        if first:
            await backend.pace()
        backend.allocator.copyin(buffer, (start + first) * itemsize, flat[first : first + step])
    if backend.profile:
        backend.profile.add_copy("upload", array.nbytes, began, time.perf_counter() - began)


def chunk_size(backend: Backend) -> int:
    return min(CHUNK, max(backend.allocator.room() // 4 & -1024, 1024))
