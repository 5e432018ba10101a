"""Device names, moves between devices, the host shortcut and the profiler."""

import gc
import json
import logging
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import open_device

from asyncgrad import (
    ClosedError,
    Device,
    DeviceError,
    InputError,
    OutOfRangeError,
    Tensor,
    UsageError,
    jit,
    nn,
    scaled_dot_product_attention,
)
from asyncgrad.backends.webgpu import adapters
from asyncgrad.runtime.profile import Profile


@pytest.fixture
def machine(monkeypatch):
    """Makes the machine seem to have adapters of the given kinds, each backed by a real one."""
    real = adapters.find_adapters()[0]

    def adapter(kind):
        def request(**options):
            device = real.request_device_sync(**options)
            device._adapter = fake
            return device

        info = {**real.info, "adapter_type": kind, "device": kind}
        fake = SimpleNamespace(info=info, features=real.features, limits=real.limits)
        fake.request_device_sync = request
        return fake

    monkeypatch.delenv("ASYNCGRAD_DEVICE", raising=False)
    monkeypatch.setattr(Device, "_shared", {})
    return lambda *kinds: monkeypatch.setattr(adapters, "find_adapters", lambda: list(map(adapter, kinds)))


@pytest.mark.parametrize("kinds", [(), ("CPU",)], ids=["no adapter", "software"])
async def test_without_a_gpu_auto_says_it_chose_the_cpu_and_gpu_refuses(machine, kinds, caplog):
    machine(*kinds)
    with caplog.at_level(logging.INFO, "asyncgrad"):
        assert await (Tensor([1]) + 1).item() == 2
        assert await (Tensor([2]) + 1).item() == 3
    assert Tensor(0).device.info.backend == "NumPy"
    assert ["cpu" in record.message for record in caplog.records if record.name == "asyncgrad"] == [True]
    with pytest.raises(DeviceError, match=r"no GPU was found.*driver"):
        await Tensor([1], device="gpu").numpy()


async def test_webgpu_takes_a_software_adapter_and_says_so(machine):
    machine()
    with pytest.raises(DeviceError, match="no WebGPU adapter"):
        await Device.open("webgpu")
    machine("CPU")
    assert (await Device.open("webgpu")).info.software
    assert [name for name, _ in await Device.available()] == ["cpu", "webgpu:0"]


async def test_numbers_pick_among_gpus(machine):
    machine("DiscreteGPU", "IntegratedGPU", "CPU")
    found = [(await Device.open(name)).info.name for name in ("auto", "gpu", "gpu:1", "webgpu:2")]
    assert found == ["DiscreteGPU", "DiscreteGPU", "IntegratedGPU", "CPU"]
    with pytest.raises(DeviceError, match="only 2"):
        await Device.open("gpu:2")


async def test_the_environment_overrides_auto_alone(machine, monkeypatch):
    monkeypatch.setenv("ASYNCGRAD_DEVICE", "cpu")
    assert Tensor(0).device is Device.get("cpu")
    assert Device.get("gpu:0") is Device.get("gpu") is not Device.get("cpu")
    monkeypatch.setenv("ASYNCGRAD_DEVICE", "cuda")
    with pytest.raises(InputError, match=r"'cuda' \(from ASYNCGRAD_DEVICE\)"):
        Device.get()


async def test_a_closed_name_opens_afresh(machine):
    old, step = Tensor([1], device="cpu"), jit(lambda: Tensor([1], device="cpu") + 1)
    await step()
    await old.device.aclose()
    with pytest.raises(ClosedError):
        await old.numpy()
    assert await (await step()).item() == 2


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "float16", "bfloat16", "float32"])
async def test_tensors_move_between_devices(device, dtype):
    other, array = await open_device("cpu"), np.arange(6).reshape(2, 3).astype(dtype)
    there = (await Tensor(array, device=device).realize()).T.to(other)
    back = there[::-1].to(device)
    assert (there.device, back.device) == (other, device)
    np.testing.assert_array_equal(await back.numpy(), array.T[::-1], strict=True)
    with pytest.raises(InputError, match=r"\.to\("):
        there * back


async def test_memory_freed_by_the_cycle_collector_can_be_reused(device):
    cycle = [await Tensor(np.zeros(777), device=device).realize()]
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert await Tensor(np.ones(777), device=device).sum().item() == 777


async def test_tiny_host_expressions_leave_the_device_alone():
    device, array = await Device.open("webgpu"), np.arange(6, dtype=np.float16).reshape(2, 3)
    x = Tensor(array, device=device)
    np.testing.assert_array_equal(await (x @ x.T + 1)[::-1].numpy(), (array @ array.T + 1)[::-1], strict=True)
    (await x.numpy()).fill(9)
    assert await x.sum().item() == 15
    assert (device.backend.compiler.compiled, device.memory().peak) == (0, 0)
    assert await (Tensor(np.ones(5000), device=device) + 1).max().item() == 2
    assert device.backend.compiler.compiled
    with pytest.raises(OutOfRangeError):
        await x[Tensor([1]) + 1].numpy()


class Block(nn.Module):
    def __init__(self):
        self.layers = [nn.Linear(32, 32, bias=False) for _ in range(2)]

    def forward(self, x):
        return self.layers[1](self.layers[0](x))


@pytest.mark.parametrize("replayed", [False, True])
async def test_the_profile_has_each_kernel_and_copy(device, replayed, tmp_path):
    model, weight = Block(), await Tensor(np.eye(32), device=device).realize()
    model.load_state_dict({"layers.0.weight": weight, "layers.1.weight": weight})
    step = jit(model) if replayed else lambda x: model(x).realize()
    await step(Tensor(np.ones((8, 32))))
    async with device.profile() as profile:
        assert (await (await step(Tensor(np.ones((8, 32))))).numpy()).sum() == 256
    kernels = [event for event in profile.events if event.kind == "kernel"]
    assert [(event.layer, event.flops, event.nbytes) for event in kernels] == [
        (f"layers.{number}", 2 * 8 * 32 * 32, 4 * 32 * (8 + 32 + 8)) for number in range(2)
    ]
    copies = sorted((event.kind, event.nbytes) for event in profile.events if event.kind != "kernel")
    assert copies == [("download", 1024), ("upload", 1024)]
    timed = device.name == "cpu" or "timestamp-query" in device.info.features
    assert all((event.duration > 0) == timed for event in kernels)
    [row] = [line for line in profile.table().splitlines() if "matmul 8x32x32 (layers.*)" in line]
    assert (row.split()[1], row.split()[3] != "-") == ("2", timed)
    assert ("matmul" if device.name == "cpu" else "@compute") in profile.source()
    profile.save_trace(tmp_path / "trace.json")
    spans = [
        each for each in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if "ts" in each
    ]
    assert len(spans) == 4
    assert all(span["ph"] == "X" and span["ts"] >= 0 for span in spans)


@pytest.mark.parametrize(("causal", "pairs", "keys"), [(False, 4 * 6, 6), (True, 1 + 2 + 3 + 4, 4)])
async def test_the_profile_counts_the_keys_that_attention_sees(device, causal, pairs, keys):
    q, k = (Tensor(np.ones((3, length, 8)), device=device) for length in (4, 6))
    async with device.profile() as profile:
        await jit(scaled_dot_product_attention)(q, k, k, is_causal=causal)
    [event] = [event for event in profile.events if "attention" in event.name]
    assert event.flops == pairs * 3 * 2 * (8 + 8)
    assert event.nbytes // (3 * 8 * 4) == 4 + 2 * keys + 4  # Rows of queries, keys, values and results.


def test_overlapping_downloads_follow_one_another_in_the_trace():
    profile = Profile()
    for start in (1, 2):
        profile.add_copy("download", 4, start, 3)
    assert [(event.start, event.duration) for event in profile.events] == [(1, 3), (4, 1)]


async def test_profiling_is_exclusive_and_ends_with_its_block(device):
    async with device.profile() as profile:
        with pytest.raises(UsageError, match="already"):
            await device.profile().__aenter__()
    await (Tensor([1.0], device=device) + 1).numpy()
    assert profile.events == []
