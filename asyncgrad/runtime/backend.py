"""What a backend provides. All of it is used on the device's own thread only."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from asyncgrad.errors import AsyncgradError, ClosedError, own_copy
from asyncgrad.ir.dtypes import DType
from asyncgrad.ir.node import Node
from asyncgrad.runtime.allocator import LRUAllocator
from asyncgrad.runtime.buffer import Buffer
from asyncgrad.runtime.compiler import Compiler, Program
from asyncgrad.runtime.profile import Label, Profile

type Graph = Callable[[Sequence[int]], None]  # Queues its calls, given the values of the variables.


@dataclass(frozen=True)
class DeviceInfo:
    name: str
    backend: str  # Vulkan, Metal, D3D12 or NumPy.
    software: bool  # A WebGPU adapter that runs on the processor.
    features: frozenset[str] = field(default=frozenset(), repr=False)
    limits: Mapping[str, int] = field(default_factory=dict, repr=False)


class Call(NamedTuple):
    program: Program
    buffers: Sequence[Buffer]
    label: Label


class Backend(ABC):
    info: DeviceInfo
    allocator: LRUAllocator
    compiler: Compiler
    max_buffers: int  # For one kernel.
    is_gpu: bool  # False where large steps only add latency.
    widens = False  # Whether every float is stored as f32, and quantised weights are expanded at load.
    threads = 1  # Of the host, that can share a step's rows.
    profile: Profile | None = None
    error: AsyncgradError | None = None  # Why the device can no longer be used.

    @abstractmethod
    def graph(self, calls: Sequence[Call], variables: Buffer | None = None) -> Graph:
        """Prepare calls to be run in order, any number of times. `variables` makes it worth more effort."""

    @abstractmethod
    async def synchronize(self) -> None:
        """Wait for all the work given so far."""

    @abstractmethod
    async def pace(self) -> None:
        """Call between the chunks of a long upload: waits until few are left in the queue."""

    def fail(self, error: AsyncgradError) -> None:
        """Refuse all further work with `error`."""
        self.error = self.error or error
        self.allocator.max_cached = 0

    async def stop(self) -> None:
        """Refuse further work, and give back idle memory. Backends also wait for what is running."""
        self.fail(ClosedError("this device has shut down"))
        self.allocator.free_cache()

    def check(self) -> None:
        if self.error:
            raise own_copy(self.error)

    def itemsize(self, dtype: DType) -> int:
        return dtype.itemsize

    def nbytes(self, node: Node) -> int:
        return node.size * self.itemsize(node.dtype)
