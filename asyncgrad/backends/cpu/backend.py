"""Memory and an in-order queue for NumPy, on a thread of its own so that the device stays responsive."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from threading import Thread

import numpy as np

from asyncgrad.backends.cpu.blocks import team
from asyncgrad.backends.cpu.program import CPUProgram
from asyncgrad.backends.cpu.steps import stored_dtype
from asyncgrad.errors import AsyncgradError, DeviceError, DeviceLostError, OutOfMemoryError
from asyncgrad.ir.dtypes import U8, Array, DType
from asyncgrad.ir.kernel import Kernel
from asyncgrad.ir.node import Op
from asyncgrad.runtime.allocator import LRUAllocator
from asyncgrad.runtime.backend import Backend, Call, DeviceInfo, Graph
from asyncgrad.runtime.buffer import Buffer, BufferSpec
from asyncgrad.runtime.compiler import Compiler
from asyncgrad.runtime.worker import on_stop

INFO = DeviceInfo("CPU", "NumPy", software=False)


class Block:
    """Host memory. If the kernel that should have filled it failed, whoever reads it gets the error."""

    def __init__(self, size: int) -> None:
        self.data = np.zeros(size, U8)
        self.error: tuple[type[AsyncgradError], str] | None = None


def _memory(buffer: Buffer) -> Array:
    data: Array = buffer.handle.data[buffer.offset : buffer.offset + buffer.nbytes]
    return data


class MallocAllocator(LRUAllocator):
    max_buffer = 1 << 40

    def __init__(self, backend: "CPUBackend", limit: int | None) -> None:
        super().__init__(limit)
        self._backend = backend

    def alloc(self, size: int, spec: BufferSpec) -> Block:
        return Block(size)

    def copyin(self, buffer: Buffer, offset: int, array: Array) -> None:
        block, dest = buffer.handle, _elements(buffer, offset, array.size, array.dtype)

        def copy() -> None:
            dest[:], block.error = array, None

        self._backend.enqueue(copy)

    def copyout(self, buffer: Buffer, offset: int, count: int, dtype: DType) -> "asyncio.Future[Array]":
        block, src, profile = buffer.handle, _elements(buffer, offset, count, dtype), self._backend.profile

        def copy() -> Array:
            if block.error:
                raise block.error[0](block.error[1])
            start, result = time.perf_counter(), src.astype(dtype)
            if profile:
                profile.add_copy("download", result.nbytes, start, time.perf_counter() - start)
            return result

        return self._backend.request(copy)

    def transfer(self, dest: Buffer, src: Buffer, nbytes: int) -> None:
        target, origin, written, read = dest.handle, src.handle, _memory(dest), _memory(src)

        def copy() -> None:
            written[:nbytes], target.error = read[:nbytes], origin.error

        self._backend.enqueue(copy)


def _elements(buffer: Buffer, offset: int, count: int, dtype: DType) -> Array:
    stored = stored_dtype(dtype)
    return _memory(buffer)[offset : offset + count * stored.itemsize].view(stored)


class CPUCompiler(Compiler):
    async def compile(self, kernel: Kernel) -> CPUProgram:
        if kernel.anchor.op is Op.CUSTOM:
            raise DeviceError("a WGSL kernel cannot run on the cpu device; use 'gpu' or 'webgpu'")
        return CPUProgram(kernel)

    def disassemble(self, kernel: Kernel) -> str:
        steps = (
            f"%{place} = {step.op}{list(step.srcs)} {step.arg} {step.shape}"
            for place, step in enumerate(kernel.steps)
        )
        return "\n".join([f"# {kernel.name}", *steps])


class CPUBackend(Backend):
    info, max_buffers, is_gpu, widens = INFO, 64, False, True

    def __init__(self, memory_limit: int | None) -> None:
        self.allocator, self.compiler = MallocAllocator(self, memory_limit), CPUCompiler("cpu")
        self.threads = team().size
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        # An executor's threads would hold up the interpreter's exit until their queue is empty.
        self._thread = Thread(target=_work, args=(self._jobs,), name="asyncgrad numpy", daemon=True)
        self._thread.start()
        on_stop(self.stop, always_ends=True)

    def itemsize(self, dtype: DType) -> int:
        return stored_dtype(dtype).itemsize

    def enqueue(self, job: Callable[[], None]) -> None:
        self.check()
        self._jobs.put(job)

    def request[T](self, job: Callable[[], T]) -> "asyncio.Future[T]":
        outcome: Future[T] = Future()

        def run() -> None:
            if outcome.set_running_or_notify_cancel():
                try:
                    self.check()
                    outcome.set_result(job())
                except Exception as error:
                    outcome.set_exception(error.with_traceback(None))

        self.enqueue(run)
        return asyncio.wrap_future(outcome)

    def graph(self, calls: Sequence[Call], variables: Buffer | None = None) -> Graph:
        bound = [
            ([buffer.handle for buffer in call.buffers], list(map(_memory, call.buffers))) for call in calls
        ]
        steps = [(call.program, call.label) for call in calls]

        def launch(values: Sequence[int]) -> None:
            profile = self.profile

            def run() -> None:
                for (program, label), (blocks, memories) in zip(steps, bound, strict=True):
                    if self.error:
                        return
                    assert isinstance(program, CPUProgram)
                    start = time.perf_counter()
                    self._run(program, blocks, memories, values)
                    if profile:
                        watched = memories[label.watched.place][: label.watched.nbytes]
                        profile.add_kernel(label, values, watched, start, time.perf_counter() - start)

            self.enqueue(run)

        return launch

    def _run(
        self, program: CPUProgram, blocks: list[Block], memories: list[Array], values: Sequence[int]
    ) -> None:
        outputs = len(program.kernel.results)
        error = next((block.error for block in blocks[outputs:] if block.error), None)
        try:
            if not error:
                program(memories, values)
        except MemoryError as failure:
            error = OutOfMemoryError, f"the host ran out of memory in {program.kernel.name}: {failure}"
        except Exception as failure:
            self.fail(DeviceLostError(f"{program.kernel.name} failed on the cpu: {failure!r}"))
        for block in blocks[:outputs]:
            block.error = error

    async def synchronize(self) -> None:
        await self.request(lambda: None)

    async def pace(self) -> None:
        await self.synchronize()

    async def stop(self) -> None:
        await super().stop()
        self._jobs.put(None)
        self._thread.join()
        await asyncio.sleep(0)  # Lets the refused reads reach their callbacks, or asyncio logs each one.


def _work(jobs: "SimpleQueue[Callable[[], None] | None]") -> None:
    with np.errstate(all="ignore"):  # Like a GPU, give inf and NaN without a warning.
        while job := jobs.get():
            job()
            del job  # Or its memory would be held until the next one.
