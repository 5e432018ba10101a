"""Devices for every test. A missing adapter is a failure, never a skip."""

import asyncio

import pytest
from serving import save_bert, save_llama

from asyncgrad import Device, Embedder, Generator
from asyncgrad.checkpoint.hub import cap_timeouts

cap_timeouts()  # Some tests call huggingface_hub themselves.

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


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def tiny_bert(tmp_path_factory):
    return save_bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="session")
def serving_device(backend_name):
    """For tests that count a device's memory, and so must leave nothing on it."""
    return asyncio.run(open_device(backend_name))


@pytest.fixture
async def tiny_generator(serving_device, tiny_llama):
    async with await Generator.load(tiny_llama, device=serving_device) as generator:
        yield generator
        serving_device.backend.allocator.limit = None


@pytest.fixture
async def tiny_embedder(serving_device, tiny_bert):
    async with await Embedder.load(tiny_bert, device=serving_device) as embedder:
        yield embedder
        serving_device.backend.allocator.limit = None
