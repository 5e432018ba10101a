"""The edges of a GPU's arithmetic, and of what WebGPU guarantees."""

import numpy as np
import pytest
from conftest import DEFAULT_LIMITS, open_device

from asyncgrad import CompileError, OutOfMemoryError, Tensor, concatenate, layer_norm, ones, wgsl_kernel


async def test_tanh_and_gelu_saturate(device):
    assert await Tensor([-1000.0, -90, 90, 1000], device=device).tanh().tolist() == [-1, -1, 1, 1]
    for form in ("tanh", "none"):
        found = await Tensor([-20.0, 20, -1e20, 1e20], device=device).gelu(form).numpy()
        np.testing.assert_allclose(found, [0, 20, 0, 1e20], 1e-6, 1e-6)


async def test_float16_does_not_overflow_inside_a_norm_or_a_mean(device):
    x = Tensor([800, -800, 0, 0], dtype="float16", device=device)
    np.testing.assert_allclose(await layer_norm(x).numpy(), [2**0.5, -(2**0.5), 0, 0], 1e-3)
    assert await (abs(x) * 80).mean().item() == 32000


async def test_more_inputs_than_a_kernel_binds(device):
    arrays = np.arange(32 * 3, dtype="float32").reshape(32, 3)
    tensors = [Tensor(array, device=device) for array in arrays]
    np.testing.assert_array_equal(await concatenate(tensors).numpy(), arrays.ravel())
    np.testing.assert_array_equal(await sum(tensors).numpy(), arrays.sum(0))


async def test_more_elements_than_one_axis_of_workgroups_covers(device):
    array = np.arange(-(2**23), 2**23 + 1, dtype="float32")
    assert np.array_equal(await (Tensor(array, device=device) + 1).numpy(), array + 1)
    await device.free_cache()


async def test_more_products_and_rows_than_one_axis_of_workgroups_covers(device):
    a, b = np.random.default_rng(0).integers(-9, 9, (2, 70_000, 2, 2)).astype("float32")
    np.testing.assert_array_equal(await (Tensor(a, device=device) @ b).numpy(), a @ b)
    rows = Tensor(a, device=device).reshape(-1, 4).tile(128)
    np.testing.assert_array_equal(await rows.sum(1).numpy(), a.sum((1, 2)) * 128)


async def test_the_restricted_device_has_only_what_webgpu_guarantees():
    template = """{} @group(0) @binding(0) var<storage, read_write> out: array<f32>;
    @compute @workgroup_size(1) fn main() {{ out[0] = {}; }}"""

    async with await open_device("restricted") as device:

        async def run(*parts):
            return await wgsl_kernel(template.format(*parts), shape=1, workgroups=1, device=device).item()

        assert not device.info.features
        assert DEFAULT_LIMITS.items() <= device.info.limits.items()
        assert await run("", "2.0") == 2
        for parts, feature in [
            (("enable f16;", "f32(2h)"), "f16"),
            (("", "subgroupAdd(2.0)"), "SUBGROUP"),
            (("var<immediate> given: f32;", "given"), "IMMEDIATES"),
        ]:
            with pytest.raises(CompileError, match=feature):
                await run(*parts)
        with pytest.raises(OutOfMemoryError, match="largest buffer"):
            await (ones(2**25 + 1, device=device) * 2).realize()
