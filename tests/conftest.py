"""Devices for every test. A missing adapter is a failure, never a skip."""

import asyncio

import pytest

from asyncgrad import Device

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

# What the WebGPU specification guarantees of every adapter.
DEFAULT_LIMITS = {
    "max-storage-buffers-per-shader-stage": 8,
    "max-storage-buffer-binding-size": 128 << 20,
    "max-buffer-size": 256 << 20,
    "max-compute-invocations-per-workgroup": 256,
    "max-compute-workgroup-size-x": 256,
    "max-compute-workgroup-size-y": 256,
    "max-compute-workgroups-per-dimension": 65535,
    "max-compute-workgroup-storage-size": 16 << 10,
    "min-storage-buffer-offset-alignment": 256,
    "min-uniform-buffer-offset-alignment": 256,
}


async def open_device(kind, **options):
    """A fresh device that computes everything itself, however small."""
    if kind == "restricted":
        kind, options = "webgpu", {"limits": DEFAULT_LIMITS, **options}
    device = await Device.open(kind, **options)
    device.host_shortcut = False
    return device


@pytest.fixture(scope="session", params=["cpu", "webgpu", "restricted"])
def device(request):
    """Shared by the whole run, so that kernels compile once. Do not close or break it."""
    return asyncio.run(open_device(request.param))


@pytest.fixture(scope="session", params=["cpu", "webgpu"])
def backend_name(request):
    """For tests that are too slow to run three times, or that open a device of their own."""
    return request.param
