"""Devices by name. A backend is imported only when a device of its kind opens."""

import asyncio
import contextlib
import logging
import os
import re
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from functools import partial
from numbers import Integral
from typing import Any, ClassVar, NoReturn, Self

from asyncgrad.errors import ClosedError, DeviceError, InputError, InputTypeError, UsageError
from asyncgrad.ir.dtypes import Array
from asyncgrad.ir.node import Node, Op
from asyncgrad.runtime.allocator import Memory
from asyncgrad.runtime.backend import Backend, DeviceInfo
from asyncgrad.runtime.gil import sharing_the_gil
from asyncgrad.runtime.profile import Profile
from asyncgrad.runtime.worker import Worker, ignore_outcome, shielded

NAMES = re.compile(r"auto|cpu|(gpu|webgpu)(:\d{1,3})?")
NO_GPU = (
    "install your GPU's Vulkan driver on Linux (in a container, also pass the GPU in), "
    "or update its driver on Windows; or use device='cpu'"
)

logger = logging.getLogger("asyncgrad")


class Device:
    """Somewhere that tensors live and kernels run. Any task, thread or event loop may use or close it."""

    _shared: ClassVar[dict[str, "Device"]] = {}
    _shared_lock: ClassVar[threading.Lock] = threading.Lock()

    def __init__(
        self,
        name: str,
        *,
        memory_limit: int | None = None,
        limits: Mapping[str, int] | None = None,
        borrowed: Any = None,
    ) -> None:
        """Use `Device.open`, or pass a name wherever a device is asked for."""
        if not isinstance(limits, Mapping | None):
            raise InputTypeError(f"limits must map the names of WebGPU limits to numbers, not {limits!r:.60}")
        self.name = name if borrowed else _checked_name(name)
        self._options = check_positive("memory_limit", memory_limit), limits, borrowed
        self.host_shortcut = True  # Whether tiny expressions of host data are computed on the host.
        self.worker = Worker(f"asyncgrad {self.name}")
        self._opening: asyncio.Task[Backend] | None = None
        self._backend: Backend | None = None
        self._closed = False

    @classmethod
    async def open(
        cls, name: str = "auto", *, memory_limit: int | None = None, limits: Mapping[str, int] | None = None
    ) -> Self:
        """A device of its own, not the one that the name shares.

        `limits` asks WebGPU for those limits instead of the adapter's best, and for no optional feature.
        """
        device = cls(name, memory_limit=memory_limit, limits=limits)
        await device.synchronize()
        return device

    @classmethod
    async def from_wgpu(cls, wgpu_device: Any, *, memory_limit: int | None = None) -> Self:
        """Run on a `wgpu.GPUDevice` that the app already has. Closing this leaves that one open."""
        from asyncgrad.backends.webgpu.interop import check_device

        check_device(wgpu_device)
        device = cls("wgpu", memory_limit=memory_limit, borrowed=wgpu_device)
        await device.synchronize()
        return device

    @classmethod
    def get(cls, device: "Device | str" = "auto") -> "Device":
        """The device that the process shares under a name. It opens at its first use."""
        if isinstance(device, Device):
            return device
        name = _checked_name(device)
        with cls._shared_lock:
            shared = cls._shared.get(name)
            if shared is None or not shared.usable:
                shared = cls._shared[name] = cls(name)
            return shared

    @staticmethod
    async def available() -> list[tuple[str, DeviceInfo]]:
        """The name and description of each device on this machine, best first."""
        from asyncgrad.backends.cpu.backend import INFO
        from asyncgrad.backends.webgpu.adapters import describe, find_adapters

        # On a worker, since the exit waits for its threads and not for anyio's.
        search = partial(asyncio.to_thread, lambda: [describe(adapter) for adapter in find_adapters()])
        found = await Worker("asyncgrad devices").call(search)
        named = [
            (f"{'webgpu' if info.software else 'gpu'}:{place}", info) for place, info in enumerate(found)
        ]
        return sorted([*named, ("cpu", INFO)], key=lambda entry: entry[1].software)

    @property
    def backend(self) -> Backend:
        if self._backend is None:
            raise UsageError(f"device {self.name!r} is not open yet; first await its synchronize()")
        return self._backend

    @property
    def info(self) -> DeviceInfo:
        return self.backend.info

    @property
    def usable(self) -> bool:
        """False once it is closed or has failed."""
        return not self._closed and not (self._backend and self._backend.error)

    def runs_on(self, backend: Backend) -> bool:
        return self._backend is backend

    def on_host(self, node: Node) -> Array | None:
        """The values of a node, if it is so tiny that the device is better left out."""
        if not self.host_shortcut or node.op is Op.BUFFER:
            return None
        from asyncgrad.backends.cpu.shortcut import evaluate_if_tiny

        return evaluate_if_tiny(node)

    def memory(self) -> Memory:
        return self._backend.allocator.memory() if self._backend else Memory(0, 0, 0, 0)

    async def start_opening(self) -> None:
        """A driver takes a good part of a second to open, in which the caller can do other things.

        This waits for the backend's import, since each thread that runs Python keeps the app's loop waiting.
        """

        async def start() -> None:
            self._open()
            await asyncio.sleep(0)

        await self.worker.call(start)

    async def run[T](self, work: Callable[[Backend], Awaitable[T]]) -> T:
        """Await `work` on the device's thread, which is the only place where its backend may be used."""

        async def run() -> T:
            if self._closed:
                raise ClosedError(f"device {self.name!r} is closed; open another")
            backend = self._backend or await shielded(self._open())
            backend.check()
            return await work(backend)

        return await self.worker.call(run)

    async def synchronize(self) -> None:
        """Wait for all the work given so far. Raises if the device has failed."""
        await self.run(lambda backend: backend.synchronize())

    async def free_cache(self) -> None:
        """Give idle buffers back to the system."""

        async def free(backend: Backend) -> None:
            backend.allocator.free_cache()

        await self.run(free)

    @contextlib.asynccontextmanager
    async def profile(self) -> AsyncIterator[Profile]:
        """Time every kernel and copy on this device, whoever asks for it. This slows small kernels down."""
        profile = Profile()

        async def start(backend: Backend) -> None:
            if backend.profile:
                raise UsageError("this device is already being profiled")
            backend.profile = profile

        def stop() -> None:
            if self._backend and self._backend.profile is profile:
                self._backend.profile = None

        try:
            await self.run(start)
            yield profile
            await self.synchronize()
        finally:
            self.worker.post(stop)

    async def aclose(self) -> None:
        """Calls in flight, and any later use of its tensors and models, raise ClosedError."""
        self._closed = True

        async def close() -> None:
            if self._opening:
                await asyncio.wait([self._opening])
            if self._backend:
                self._backend.fail(ClosedError(f"device {self.name!r} is closed; open another"))
                self._backend.allocator.free_cache()

        await self.worker.call(close, cancellable=False)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        return f"<Device {self.name}{f': {self._backend.info.name}' if self._backend else ''}>"

    def __reduce__(self) -> NoReturn:
        raise InputTypeError(
            "a device, and the models and tensors on it, cannot be pickled or copied; "
            "load models in the process that uses them, and send `await tensor.numpy()`"
        )

    def _open(self) -> "asyncio.Task[Backend]":
        if self._opening is None or (self._opening.done() and not self._backend):
            self._opening = asyncio.create_task(self._connect())
            self._opening.add_done_callback(ignore_outcome)
        return self._opening

    async def _connect(self) -> Backend:
        self._backend = await _open_backend(self.name, *self._options)
        return self._backend


type DeviceLike = Device | str

if hasattr(os, "register_at_fork"):  # A child lacks the threads of its parent's devices, so names open anew.
    os.register_at_fork(after_in_child=Device._shared.clear)


def _checked_name(name: object) -> str:
    if not isinstance(name, str):
        raise InputTypeError(f"name a device with a str such as 'gpu' or 'cpu', not {type(name).__name__}")
    origin = ""
    if name == "auto" and (override := os.environ.get("ASYNCGRAD_DEVICE")):
        name, origin = override, " (from ASYNCGRAD_DEVICE)"
    if not NAMES.fullmatch(name):
        raise InputError(
            f"there is no device {name!r}{origin}; use 'auto', 'gpu', 'gpu:1', 'webgpu' or 'cpu'"
        )
    return name.removesuffix(":0")


def check_positive(name: str, value: Any) -> int | None:
    if value is not None and (not isinstance(value, Integral) or value is True or int(value) < 1):
        raise InputError(f"{name} must be a positive integer or None, not {value!r:.60}")
    return None if value is None else int(value)


async def _open_backend(
    name: str, memory_limit: int | None, limits: Mapping[str, int] | None, borrowed: Any
) -> Backend:
    kind, _, number = name.partition(":")
    if kind != "cpu":
        with sharing_the_gil():  # Importing wgpu parses its C header.
            from asyncgrad.backends.webgpu.adapters import describe, find_adapters, request_device
            from asyncgrad.backends.webgpu.backend import WebGPUBackend

        if borrowed is not None:
            backend = WebGPUBackend(borrowed, memory_limit)
            backend.queue.borrowed = True
            return backend
        adapters = await asyncio.to_thread(find_adapters)
        adapters = [adapter for adapter in adapters if kind == "webgpu" or not describe(adapter).software]
        if int(number or 0) < len(adapters):
            device = await asyncio.to_thread(request_device, adapters[int(number or 0)], limits)
            return WebGPUBackend(device, memory_limit)
        if adapters:
            raise DeviceError(
                f"there is no device {name!r}, only {len(adapters)}; `asyncgrad devices` lists them"
            )
        if kind != "auto":
            raise DeviceError(f"no {'GPU' if kind == 'gpu' else 'WebGPU adapter'} was found; {NO_GPU}")
        logger.warning("asyncgrad found no GPU, so it runs on the cpu; pass device='cpu' to skip the search")
    from asyncgrad.backends.cpu.backend import CPUBackend

    return CPUBackend(memory_limit)
