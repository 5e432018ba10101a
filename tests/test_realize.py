"""The stages between a schedule and a result."""

import asyncio

import numpy as np
from conftest import open_device

from asyncgrad import Tensor
from asyncgrad.engine import realize
from asyncgrad.runtime import compiler


async def test_a_schedule_is_lowered_in_order_and_compiled_side_by_side(backend_name):
    device = await open_device(backend_name)
    x = Tensor(np.eye(4), device=device)
    node = (x @ x @ x).reshape(-1).node

    async def lower(backend):
        work, seen = realize.plan(backend, [node]), []
        async for item in realize.lower_schedule(backend, work.items):
            seen.append((type(item.runner).__name__, backend.compiler.compiled))
            await item.run()
        return seen, await backend.allocator.copyout(work.buffers[node], 0, 16, node.dtype)

    seen, values = await device.run(lower)
    assert [name for name, _ in seen] == ["BufferCopy", "CompiledRunner", "CompiledRunner", "ViewOp"]
    assert seen[0][1] == seen[-1][1] > 0
    assert values.tolist() == np.eye(4).ravel().tolist()


async def test_callers_share_a_compilation_and_the_cache_is_bounded(backend_name, monkeypatch):
    monkeypatch.setattr(compiler, "MAX_PROGRAMS", 2)
    device = await open_device(backend_name)

    async def compiled_after(*factors):
        found = await asyncio.gather(*[(Tensor(1, device=device) * factor).item() for factor in factors])
        assert found == list(factors)
        return device.backend.compiler.compiled

    assert await compiled_after(2, 2, 2) == 1
    assert [await compiled_after(factor) for factor in (3, 2, 4, 2, 3)] == [2, 2, 3, 3, 4]
