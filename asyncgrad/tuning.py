"""Find the fastest matmul tiles for a model on this adapter, and keep them for later runs."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path

from asyncgrad.backends.webgpu.backend import WebGPUBackend
from asyncgrad.backends.webgpu.stopwatch import Stopwatch
from asyncgrad.backends.webgpu.wgsl.choose import plans
from asyncgrad.backends.webgpu.wgsl.tiles import Plan, Split, Tile
from asyncgrad.device import Device, DeviceLike
from asyncgrad.errors import DeviceError
from asyncgrad.ir.kernel import Kernel
from asyncgrad.runtime.backend import Backend

NOISE = 0.03  # The default stays unless another plan beats it by this much.


@dataclass
class Tuning:
    path: Path
    results: list[tuple[str, float, float]] = field(default_factory=list)  # Name, default and best seconds.


@contextlib.asynccontextmanager
async def tune(device: DeviceLike = "auto", *, candidates: int = 12) -> AsyncIterator[Tuning]:
    """Each matmul that compiles inside the block is timed with this many plans of each skeleton."""
    target = Device.get(device)

    async def start(backend: Backend) -> tuple[WebGPUBackend, Tuning]:
        if not isinstance(backend, WebGPUBackend):
            raise DeviceError("the cpu device has nothing to tune; use device 'gpu'")
        winners, stopwatch = await backend.compiler.winners, Stopwatch(backend)
        tuning = Tuning(winners.path)

        async def tuner(kernel: Kernel) -> Plan:
            ranked = plans(kernel, backend.compiler.target)
            tried = [ranked[0]]
            for kind in (Tile, Split):
                tried += [plan for plan in ranked[1:] if isinstance(plan, kind)][:candidates]
            seconds = await stopwatch(kernel, tried)
            best = seconds.index(min(seconds)) if min(seconds) < seconds[0] * (1 - NOISE) else 0
            winners.add(kernel, tried[best])
            tuning.results.append((kernel.name, seconds[0], seconds[best]))
            return tried[best]

        backend.compiler.tuner = tuner
        return backend, tuning

    async def save(_: Backend) -> None:
        try:
            await asyncio.to_thread((await backend.compiler.winners).save)
        except OSError as error:
            raise DeviceError(
                f"cannot write {tuning.path}: {error}; set ASYNCGRAD_CACHE to a folder"
            ) from error

    backend, tuning = await target.run(start)
    try:
        yield tuning
    finally:
        backend.compiler.tuner = None
    await target.run(save)
