"""Turn kernels into programs, off the device's thread and once each."""

import asyncio
import contextvars
from abc import ABC, abstractmethod
from collections import OrderedDict

from asyncgrad.ir.kernel import Kernel
from asyncgrad.runtime.worker import ignore_outcome

MAX_PROGRAMS = 1024


class Program:
    """A compiled kernel. Only the backend that made it knows how to run it."""

    scratch = 0  # Bytes of working memory, passed as one more buffer after the inputs.


class Compiler(ABC):
    def __init__(self, cachekey: str) -> None:
        self.cachekey = cachekey  # Names the hardware and driver, for what is kept on disk.
        self.compiled = 0
        self._cache: OrderedDict[Kernel, asyncio.Task[Program]] = OrderedDict()

    @abstractmethod
    async def compile(self, kernel: Kernel) -> Program: ...

    @abstractmethod
    def disassemble(self, kernel: Kernel) -> str:
        """The source that runs for a kernel."""

    def compile_cached(self, kernel: Kernel) -> "asyncio.Task[Program]":
        """Starts compiling at once. The task is shared, so shield it from cancellation."""
        task = self._cache.pop(kernel, None)
        if task is None or (task.done() and (task.cancelled() or task.exception())):
            self.compiled += 1
            # The cache outlives the caller, whose context may hold a capture and all of its buffers.
            task = asyncio.create_task(self.compile(kernel), context=contextvars.Context())
            task.add_done_callback(ignore_outcome)
        self._cache[kernel] = task
        if len(self._cache) > MAX_PROGRAMS:
            self._cache.popitem(last=False)
        return task
