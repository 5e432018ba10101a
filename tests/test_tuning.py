import json

import numpy as np
import pytest

from asyncgrad import DeviceError, Tensor
from asyncgrad.backends.webgpu.stopwatch import Stopwatch
from asyncgrad.tuning import tune
from tests.conftest import open_device

A, B = np.random.default_rng(0).standard_normal((2, 40, 64)).astype(np.float32)


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("ASYNCGRAD_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def last_plan_wins(monkeypatch):
    async def seconds(self, kernel, plans):
        return [1.0] * (len(plans) - 1) + [0.5]

    monkeypatch.setattr(Stopwatch, "__call__", seconds)


async def source_of_product(device=None):
    """Multiply, check the result, and give the WGSL that did it."""
    device = device or await open_device("webgpu")
    async with device.profile() as profile:
        result = await (Tensor(A, device=device) @ Tensor(B).T).numpy()
    np.testing.assert_allclose(result, A @ B.T, atol=1e-4)
    return profile.source()


async def tuned(candidates=1):
    device = await open_device("webgpu")
    async with tune(device, candidates=candidates) as tuning:
        source = await source_of_product(device)
    return tuning, source


async def test_each_product_is_timed_and_its_winner_saved():
    tuning, _ = await tuned(candidates=2)
    [(name, default, best)] = tuning.results
    assert name == "matmul 40x40x64"
    assert 0 < best <= default
    assert len(json.loads(tuning.path.read_text())) == 1


async def test_a_later_device_uses_the_winner(last_plan_wins):
    default = await source_of_product()
    _, winner = await tuned()
    assert await source_of_product() == winner != default


@pytest.mark.parametrize(
    "damage",
    [
        lambda saved: saved[: len(saved) // 2],
        lambda saved: b"\xff\0" + saved,
        lambda saved: b"[1, 2]",
        lambda saved: saved.replace(b"lanes=", b"lanes=9999"),
        lambda saved: json.dumps(dict.fromkeys(json.loads(saved), 7)).encode(),
    ],
)
async def test_a_damaged_cache_is_ignored(last_plan_wins, damage):
    default = await source_of_product()
    tuning, _ = await tuned()
    tuning.path.write_bytes(damage(tuning.path.read_bytes()))
    assert await source_of_product() == default


async def test_winners_for_other_skeletons_are_ignored(last_plan_wins, monkeypatch):
    default = await source_of_product()
    await tuned()
    monkeypatch.setattr("asyncgrad.backends.webgpu.winners.SKELETON_VERSION", -1)
    assert await source_of_product() == default


async def test_a_cache_that_cannot_be_written_is_named(last_plan_wins, cache):
    cache.write_text("a file, where a folder should be")
    with pytest.raises(DeviceError, match="ASYNCGRAD_CACHE"):
        await tuned()


async def test_the_cpu_has_nothing_to_tune():
    with pytest.raises(DeviceError, match="nothing to tune"):
        async with tune("cpu"):
            pass
