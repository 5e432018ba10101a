"""The cache of idle buffers, and memory that stays level however long a model serves."""

import copy
import gc

import numpy as np
import pytest
import wgpu
from conftest import open_device
from serving import at_rest, prompt, returns_to, text

from asyncgrad import AsyncgradError, Embedder, Generator, Tensor
from asyncgrad.runtime.buffer import LASTING, STAGING, Buffer

KIB, MIB = 1 << 10, 1 << 20


@pytest.fixture
async def allocator():
    device = await open_device("cpu", memory_limit=100 * KIB)
    yield device.backend.allocator
    await device.aclose()


def dropped(allocator, *args):
    """The handle of a buffer that was allocated and is now idle."""
    return allocator.allocate(Buffer(*args)).handle


def test_a_pool_that_is_being_collected_is_out_of_reach(allocator):
    """Shrinking it would return its buffers a second time, perhaps after they were lent again."""
    reached = []

    class Pool:
        def shrink(self):
            reached.append("shrunk")

        def __del__(self):
            reached.append("collected")
            allocator.free_cache()

    pool = Pool()
    pool.cycle = pool
    allocator.add_pool(pool)
    del pool
    gc.collect()
    assert reached == ["collected"]


def test_an_idle_buffer_is_reused_for_its_size_class_and_purpose_only(allocator):
    handle = dropped(allocator, 10_000)
    assert dropped(allocator, 10_100) is handle
    assert dropped(allocator, 20_000) is not handle
    assert dropped(allocator, 10_000, STAGING) is not handle
    assert dropped(allocator, 10_000, LASTING) is not dropped(allocator, 10_000, LASTING)


def test_the_buffer_idle_longest_is_evicted_first_and_alone(allocator):
    first, second, third = (dropped(allocator, size * KIB) for size in (20, 24, 28))
    assert dropped(allocator, 20 * KIB) is first
    dropped(allocator, 40 * KIB)
    assert allocator.memory() == (0, 88 * KIB, 88 * KIB, 0)
    assert dropped(allocator, 20 * KIB) is first
    assert dropped(allocator, 28 * KIB) is third
    assert dropped(allocator, 24 * KIB) is not second


def test_the_cache_has_a_cap(allocator):
    allocator.max_cached = 30 * KIB
    for size in (8, 10, 12, 14):
        dropped(allocator, size * KIB)
    assert allocator.memory().cached == 26 * KIB


def test_a_view_keeps_its_memory_in_use(allocator):
    view = Buffer(256).attach(allocator.allocate(Buffer(KIB)), 256)
    assert dropped(allocator, KIB) is not view.handle
    assert allocator.memory().in_use == KIB


def test_the_whole_limit_can_be_used_though_its_size_class_is_larger(allocator):
    buffer = allocator.allocate(Buffer(100 * KIB))
    assert allocator.memory().in_use == buffer.nbytes


async def test_idle_buffers_give_way_and_a_refusal_states_the_sizes(backend_name):
    device = await open_device(backend_name, memory_limit=64 * MIB)
    for size in (40, 41, 42):
        await Tensor(np.zeros(size * MIB // 4, "f4"), device=device).realize()
    with pytest.raises(MemoryError, match=r"68,157,440 bytes.*memory_limit is 67,108,864") as raised:
        await Tensor(np.zeros(65 * MIB // 4, "f4"), device=device).realize()
    assert isinstance(raised.value, AsyncgradError)
    assert await (Tensor([1.0], device=device) + 1).item() == 2
    assert device.memory().peak <= 64 * MIB


async def test_a_deep_copy_shares_memory_until_it_is_changed(serving_device):
    original = await Tensor([1.0, 2.0], device=serving_device).realize()
    start = await at_rest(serving_device)
    [twin] = copy.deepcopy([original])
    assert serving_device.memory().in_use == start
    twin[0] = 5
    assert (await twin.tolist(), await original.tolist()) == ([5, 2], [1, 2])


async def test_retained_prefixes_count_as_cached_and_give_way_to_tensors(backend_name, tiny_llama):
    device = await open_device(backend_name, memory_limit=8 * MIB)
    llm = await Generator.load(tiny_llama, device=device)
    start = device.memory().in_use
    before = await llm.generate(prompt(0, 100), max_tokens=5)
    await returns_to(device, start)
    await Tensor(np.zeros((8 * MIB - start - 70 * KIB) // 4, "f4"), device=device).realize()
    assert await llm.generate(prompt(0, 100), max_tokens=5) == before
    await returns_to(device, start)
    await device.free_cache()
    assert device.memory().cached == 0


async def test_calls_of_random_lengths_compile_nothing_and_leave_memory_level(tiny_embedder, tiny_generator):
    device, random = tiny_embedder.device, np.random.default_rng(0)

    async def serve(rounds):
        for seed in range(rounds):
            await tiny_embedder.embed([text(seed, random.integers(20))] * random.integers(1, 5))
            await tiny_generator.generate(
                prompt(seed, random.integers(1, 200)), max_tokens=2, temperature=seed % 2
            )

    compiled = device.backend.compiler.compiled
    await serve(20)
    await at_rest(device)
    warm = device.memory()
    await serve(100)
    assert device.backend.compiler.compiled == compiled
    assert await at_rest(device) == warm.in_use
    assert device.memory().buffers == warm.buffers
    assert device.memory().cached <= warm.cached + 2 * KIB  # Reads that overlap each need staging.


async def test_commands_that_were_never_submitted_are_freed(tiny_bert):
    """Each would keep the model's buffers alive, where the allocator's figures do not show them."""

    def commands():
        return wgpu.diagnostics.wgpu_native_counts.get_dict()["CommandBuffer"]["count"]

    async with await open_device("webgpu") as device:
        before = commands()
        async with await Embedder.load(tiny_bert, device=device) as embedder:
            for length in [2, 40] * 5:
                await embedder.embed_tokens([prompt(0, length)])
            assert commands() <= before + 1  # The next replay's.
        await at_rest(device)
        assert commands() <= before
