"""A wgpu device as a backend."""

import asyncio
import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Any

from asyncgrad.backends.webgpu import native
from asyncgrad.backends.webgpu.adapters import describe
from asyncgrad.backends.webgpu.allocator import WebGPUAllocator
from asyncgrad.backends.webgpu.compiler import WebGPUCompiler
from asyncgrad.backends.webgpu.graph import WebGPUGraph
from asyncgrad.backends.webgpu.queue import Queue
from asyncgrad.backends.webgpu.wgsl.tiles import Target
from asyncgrad.errors import AsyncgradError, DeviceLostError
from asyncgrad.runtime.backend import Backend, Call, Graph
from asyncgrad.runtime.buffer import Buffer
from asyncgrad.runtime.worker import on_stop, shielded

MAX_BUFFERS = 16  # More would only make kernels that compile slowly.
UPLOAD_WINDOW = 32 << 20  # wgpu holds a copy of every write until the GPU has taken it.


class WebGPUBackend(Backend):
    allocator: WebGPUAllocator
    compiler: WebGPUCompiler

    def __init__(self, device: Any, memory_limit: int | None) -> None:
        self.device, self.info = device, describe(device.adapter, device)
        limits = self.info.limits
        self.is_gpu = not self.info.software
        self.max_buffers = min(limits["max-storage-buffers-per-shader-stage"], MAX_BUFFERS)
        self.queue = Queue(device, self.fail, can_stall=self.is_gpu)
        self.allocator = WebGPUAllocator(self, memory_limit)
        threads = min(limits["max-compute-invocations-per-workgroup"], limits["max-compute-workgroup-size-x"])
        shared, kind = limits["max-compute-workgroup-storage-size"], device.adapter.info["adapter_type"]
        self.compiler = WebGPUCompiler(device, Target(threads, shared, self.max_buffers, kind))
        self._last_window: asyncio.Future[None] | None = None
        on_stop(self.stop)

    def graph(self, calls: Sequence[Call], variables: Buffer | None = None) -> Graph:
        self.check()
        return WebGPUGraph(self, calls, variables)

    async def synchronize(self) -> None:
        await self._fence()

    async def pace(self) -> None:
        previous = None
        if self.allocator.uploaded >= UPLOAD_WINDOW:
            self.allocator.uploaded = 0
            previous, self._last_window = self._last_window, self._fence()
        await (shielded(previous) if previous else asyncio.sleep(0))

    def fail(self, error: AsyncgradError) -> None:
        super().fail(error)
        self.queue.abandon(error)

    async def stop(self) -> None:
        if not self.error:
            with contextlib.suppress(DeviceLostError):
                self._fence()  # Work that nobody reads may be running too.
        await super().stop()
        self.compiler.close()
        await self.queue.drain()

    def _fence(self) -> "asyncio.Future[None]":
        self.check()
        self.queue.flush(even_if_empty=True)
        return self.queue.wait(partial(native.when_idle, self.device), lambda: None)
