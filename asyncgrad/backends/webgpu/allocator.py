"""GPU buffers, and copies to, from and between them."""

import asyncio
import time
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import wgpu

from asyncgrad.backends.webgpu import native
from asyncgrad.ir.dtypes import U8, Array, DType
from asyncgrad.runtime.allocator import ALIGNMENT, LRUAllocator
from asyncgrad.runtime.buffer import STAGING, Buffer, BufferSpec, round_up

if TYPE_CHECKING:
    from asyncgrad.backends.webgpu.backend import WebGPUBackend

Usage = wgpu.BufferUsage
DEVICE_USAGE = Usage.STORAGE | Usage.UNIFORM | Usage.COPY_SRC | Usage.COPY_DST | Usage.QUERY_RESOLVE
HOST_USAGE = Usage.MAP_READ | Usage.COPY_DST
WORD = 4  # WebGPU rejects copies that end partway through one.


class WebGPUAllocator(LRUAllocator):
    def __init__(self, backend: "WebGPUBackend", limit: int | None) -> None:
        super().__init__(limit)
        self._backend, self._queue, self._device = backend, backend.queue, backend.device
        limits = backend.info.limits
        self.max_buffer = (
            min(limits["max-buffer-size"], limits["max-storage-buffer-binding-size"]) & -ALIGNMENT
        )
        self.uploaded = 0

    def alloc(self, size: int, spec: BufferSpec) -> Any:
        self._backend.check()
        try:
            return self._device.create_buffer(size=size, usage=HOST_USAGE if spec.host else DEVICE_USAGE)
        except wgpu.GPUError as error:  # Running out of memory is reported as a validation error.
            self._queue.flush(even_if_empty=True)  # Lets wgpu free what was dropped, before another try.
            raise MemoryError(str(error)) from error

    def copyin(self, buffer: Buffer, offset: int, array: Array) -> None:
        self._backend.check()
        data = array.view(U8)
        if data.size % WORD:
            data = np.pad(data, (0, -data.size % WORD))
        self._queue.flush()  # A write would overtake commands that are recorded but not submitted.
        self._queue.guarded(native.write, self._device, buffer.handle, buffer.offset + offset, data)
        self.uploaded += data.size

    def copyout(self, buffer: Buffer, offset: int, count: int, dtype: DType) -> "asyncio.Future[Array]":
        self._backend.check()
        nbytes = round_up(count * dtype.itemsize, WORD)
        started, profile = time.perf_counter(), self._backend.profile
        staging = self.allocate(Buffer(nbytes, STAGING))
        self._queue.encoder.copy(staging.handle, 0, buffer.handle, buffer.offset + offset, nbytes)
        self._queue.flush()

        def take() -> Array:  # Holds the staging buffer, which must not be reused until it is unmapped.
            if profile:
                profile.add_copy("download", nbytes, started, time.perf_counter() - started)
            return native.take_mapped(staging.handle, nbytes, count, dtype)

        return self._queue.wait(partial(native.when_mapped, staging.handle, nbytes), take)

    def transfer(self, dest: Buffer, src: Buffer, nbytes: int) -> None:
        self._backend.check()
        self._queue.encoder.copy(dest.handle, dest.offset, src.handle, src.offset, round_up(nbytes, WORD))
