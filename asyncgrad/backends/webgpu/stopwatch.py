"""Time a matmul kernel under several plans."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

import numpy as np

from asyncgrad.backends.webgpu.backend import WebGPUBackend
from asyncgrad.backends.webgpu.wgsl.choose import get_kernel
from asyncgrad.backends.webgpu.wgsl.tiles import MAX_SCRATCH, Plan
from asyncgrad.ir.dtypes import U32
from asyncgrad.ir.kernel import Kernel
from asyncgrad.ir.node import MAX_VARIABLES, Op, live
from asyncgrad.runtime.backend import Call
from asyncgrad.runtime.buffer import LASTING, Buffer
from asyncgrad.runtime.profile import Estimates, Label, Metadata

ROTATION_BYTES = 128 << 20  # A model's weights do not stay in the GPU's cache, so these must not either.
MOST_CALLS = 128
ROUND_SECONDS = 0.02
WARM_UP_SECONDS = 0.15  # An idle GPU slows its clock to a fraction.
ROUNDS = 3


class Stopwatch:
    def __init__(self, backend: WebGPUBackend) -> None:
        self._backend = backend
        self._turn = asyncio.Lock()

    async def __call__(self, kernel: Kernel, plans: Sequence[Plan]) -> list[float]:
        """The seconds that one call takes under each plan, with all its rows live."""
        compiler = self._backend.compiler
        programs = await asyncio.gather(
            *[compiler.build(get_kernel(kernel, compiler.target, plan), kernel.name) for plan in plans]
        )
        values = [1] * MAX_VARIABLES
        if rows := kernel.anchor.rows:
            values[rows.slot] = rows.bound
        async with self._turn:
            variables = self._zeros(4 * MAX_VARIABLES)
            self._backend.allocator.copyin(variables, 0, np.array(values, U32))
            sets = self._operands(kernel, values)
            label = Label(None, Metadata("tuning"), lambda *_: Estimates(), str)
            scratch, runs = [self._zeros(MAX_SCRATCH)], []
            for program in programs:
                calls = [Call(program, buffers + scratch * bool(program.scratch), label) for buffers in sets]
                runs.append(partial(self._run, calls, variables, values))
            return await _compare(runs)

    def _zeros(self, nbytes: int) -> Buffer:
        return self._backend.allocator.allocate(Buffer(nbytes, LASTING))

    def _operands(self, kernel: Kernel, values: Sequence[int]) -> list[list[Buffer]]:
        """Sets of buffers that share the activations, which are the ones with a variable length."""
        nodes = [*kernel.outputs, *kernel.find(Op.PARAM)]
        shared = {node: self._zeros(live(node.nbytes, node.rows, values)) for node in nodes if node.rows}
        weights = sum(node.nbytes for node in nodes if not node.rows)
        count = min(max(ROTATION_BYTES // max(weights, 1), 1), MOST_CALLS)
        return [[shared.get(node) or self._zeros(node.nbytes) for node in nodes] for _ in range(count)]

    async def _run(self, calls: list[Call], variables: Buffer, values: Sequence[int], count: int) -> float:
        self._backend.graph([calls[place % len(calls)] for place in range(count)], variables)(values)
        self._backend.queue.flush()
        started = time.perf_counter()
        await self._backend.synchronize()
        return time.perf_counter() - started


async def _compare(runs: Sequence[Callable[[int], Awaitable[float]]]) -> list[float]:
    """Each of `runs` gives the seconds for that many calls, with the wait for the GPU."""
    for run in runs:
        await run(1)  # Drivers finish compiling at the first dispatch.
    count = min(max(int(ROUND_SECONDS / await runs[0](1)), 2), MOST_CALLS)
    spent = 0.0
    while spent < WARM_UP_SECONDS:
        spent += await runs[0](count)
    wait = min([await run(0) for run in runs])
    rounds = [[await run(count) for run in runs] for _ in range(ROUNDS)]
    return [max(min(seconds) - wait, 1e-9) / count for seconds in zip(*rounds, strict=True)]
