"""Render a kernel as WGSL, and compile that into pipelines."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import wgpu

from asyncgrad.backends.webgpu import native
from asyncgrad.backends.webgpu.custom import check_workgroup_memory
from asyncgrad.backends.webgpu.wgsl.choose import get_kernel
from asyncgrad.backends.webgpu.wgsl.shader import Source
from asyncgrad.backends.webgpu.wgsl.tiles import Plan, Target
from asyncgrad.backends.webgpu.winners import Winners
from asyncgrad.errors import CompileError
from asyncgrad.ir.kernel import Kernel
from asyncgrad.ir.node import Op
from asyncgrad.runtime.compiler import Compiler, Program
from asyncgrad.runtime.executor import Executor


@dataclass
class WebGPUProgram(Program):
    source: Source
    layout: Any
    pipelines: list[Any]  # One for each of the source's launches.
    scratch: int


class WebGPUCompiler(Compiler):
    def __init__(self, device: Any, target: Target) -> None:
        info = device.adapter.info
        super().__init__(f"{info['device']} {info['backend_type']} {info['description']}")
        self.device, self.target = device, target
        self._threads = Executor(min(os.cpu_count() or 1, 16), "asyncgrad compiler")
        self.tuner: Callable[[Kernel], Awaitable[Plan]] | None = None
        self.winners = asyncio.get_running_loop().run_in_executor(self._threads, Winners, self.cachekey)

    async def compile(self, kernel: Kernel) -> WebGPUProgram:
        plan, winners = None, await self.winners
        if kernel.anchor.op is Op.MATMUL:
            plan = await self.tuner(kernel) if self.tuner else winners.get(kernel, self.target)
        return await self.build(get_kernel(kernel, self.target, plan), kernel.name)

    async def build(self, source: Source, name: str) -> WebGPUProgram:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, self._build, source)
        except wgpu.GPUError as error:  # Its message shows the line.
            raise CompileError(f"the kernel {name!r} did not compile: {error}") from None

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def disassemble(self, kernel: Kernel) -> str:
        plan = self.winners.result().get(kernel, self.target) if self.winners.done() else None
        return f"// {kernel.name}\n{get_kernel(kernel, self.target, plan).code}"

    def _build(self, source: Source) -> WebGPUProgram:
        device = self.device
        if not source.trusted:
            check_workgroup_memory(device, source.code)
        module = (
            native.trusted_module(device, source.code)
            if source.trusted
            else device.create_shader_module(code=source.code)
        )
        # An automatic layout would drop the bindings that an entry point does not use.
        entries: list[dict[str, Any]] = [
            {"binding": place, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
            for place, kind in enumerate(source.bindings)
        ]
        # A shader that needs more than these then fails here, and not in a submit that others share.
        for entry, size in zip(entries, source.sizes, strict=False):
            entry["buffer"]["min_binding_size"] = size
        layout = device.create_bind_group_layout(entries=entries)
        shared = device.create_pipeline_layout(bind_group_layouts=[layout])
        pipelines = [
            device.create_compute_pipeline(
                layout=shared, compute={"module": module, "entry_point": launch.entry_point}
            )
            for launch in source.launches
        ]
        return WebGPUProgram(source, layout, pipelines, source.scratch)
