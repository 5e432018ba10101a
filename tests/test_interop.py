"""Custom WGSL, and tensors from and to an app's wgpu objects."""

import asyncio

import numpy as np
import pytest
import wgpu
from conftest import open_device

from asyncgrad import (
    CompileError,
    Device,
    DeviceError,
    DeviceLostError,
    InputError,
    Tensor,
    from_wgpu,
    jit,
    to_wgpu,
    wgsl_kernel,
)
from asyncgrad.backends.webgpu.adapters import find_adapters

ADD = """\
@group(0) @binding(0) var<storage, read_write> out: array<f32>;
@group(0) @binding(1) var<storage, read> a: array<f32>;
@group(0) @binding(2) var<storage, read> b: array<f32>;
@compute @workgroup_size(64) fn main(@builtin(global_invocation_id) id: vec3u) {
  if (id.x < arrayLength(&out)) { out[id.x] += a[id.x] + 10 * b[id.x] + f32(arrayLength(&a)); }
}"""
COPY = "COPY_SRC|COPY_DST"


def add(a, b, source=ADD, **options):
    return wgsl_kernel(source, a, b, **{"shape": a.shape, "workgroups": -(-a.size // 64), **options})


@pytest.fixture(scope="module")
def gpu():
    return asyncio.run(open_device("restricted"))


@pytest.fixture(scope="module")
def app():
    return find_adapters()[0].request_device_sync()


@pytest.fixture(scope="module")
def shared(app):
    return asyncio.run(Device.from_wgpu(app))


@pytest.mark.parametrize("wrap", [lambda fn: lambda *args: fn(*args).realize(), jit], ids=["lazy", "jit"])
async def test_a_kernel_takes_views_constants_and_repeats_and_starts_from_zeros(gpu, wrap):
    def model(x, kernel):
        wide = (x[:, :, None] * x[:, None]).max(-1)  # Leaves a larger buffer to be reused.
        return kernel(kernel(kernel(x.T, wide.T * 2) + 1, x.T * 0 + 3), x.T) + kernel(x, x).T

    step = wrap(lambda x: model(x, add))
    for first in (0, 1):
        array = np.arange(first, first + 15, dtype=np.float32).reshape(3, 5)
        found = await step(Tensor(array, device=gpu))
        np.testing.assert_array_equal(await found.numpy(), model(array, lambda a, b: a + 10 * b + 15))


async def test_a_kernel_may_have_no_inputs_another_dtype_and_a_grid(gpu):
    source = """@group(0) @binding(0) var<storage, read_write> out: array<atomic<u32>>;
    @compute @workgroup_size(4) fn count(@builtin(workgroup_id) id: vec3u) { atomicAdd(&out[id.y], 1u); }"""
    options = {"dtype": "uint32", "entry_point": "count", "device": gpu}
    assert await wgsl_kernel(source, shape=3, workgroups=(5, 2), **options).tolist() == [20, 20, 0]
    assert await wgsl_kernel(source, shape=3, workgroups=(5, 0), **options).tolist() == [0, 0, 0]
    assert await wgsl_kernel(source, shape=0, workgroups=1, **options).tolist() == []


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("10 * b", "10 * typo", r"(?s)5 .*10 \* typo"),
        ("fn main", "fn other", "main"),
        ("b: array<f32>", "b: array<f32, 1000>", "size"),
        ("read> b", "read_write> b", "binding"),
        ("@binding(2)", "@binding(3)", "binding"),
        ("@group(0) @binding(2)", "@group(1) @binding(2)", "binding"),
        ("@group(0) @binding(0)", "enable f16; @group(0) @binding(0)", "f16"),
        ("@compute", "override n = 4097; var<workgroup> tile: array<f32, n>; @compute", "workgroup memory"),
        ("size(64)", "size(4096)", "4096"),
        ("@compute @workgroup_size(64)", "override n: u32; @compute @workgroup_size(n)", "compile"),
    ],
)
async def test_a_bad_kernel_says_why_and_harms_nothing(gpu, old, new, message):
    x = Tensor([1.0, 2.0], device=gpu)
    with pytest.raises(CompileError, match=message):
        await add(x, x, ADD.replace(old, new)).numpy()
    assert await add(x, x).tolist() == [13, 24]


async def test_a_kernel_may_use_all_the_workgroup_memory(gpu):
    x, tile = Tensor([1.0], device=gpu), "var<workgroup> tile: array<f32, 4096>;"
    source = ADD.replace("out[id.x] +=", "tile[4095] = 100; out[id.x] = tile[4095] +")
    assert await add(x, x, f"// {tile}\n{tile}{source}").tolist() == [112]


async def test_a_kernel_past_the_limits_is_refused(gpu):
    x = Tensor([1.0], device=gpu)
    for options in ({"workgroups": 65536}, {"workgroups": (1,) * 4}, {"workgroups": -1}, {"source": "\0"}):
        with pytest.raises(InputError):
            add(x, x, **options)
    with pytest.raises(InputError, match="empty"):
        add(x, x[:0])
    with pytest.raises(InputError, match="8 inputs"):
        await wgsl_kernel(ADD, *[x] * 8, shape=1, workgroups=1).numpy()
    with pytest.raises(DeviceError, match="cpu"):
        await add(x.to("cpu"), x.to("cpu")).numpy()
    await gpu.synchronize()


async def test_buffers_go_in_and_out_with_no_host_copy(app, shared):
    array = np.arange(8, dtype=np.float32)
    source = app.create_buffer_with_data(data=array, usage=COPY)
    async with shared.profile() as profile:
        x = await from_wgpu(source, shared, shape=(2, 3), offset=8)
        fresh = await to_wgpu(x.T * 2)
        await to_wgpu(-x[0], source, offset=4)
    assert {event.kind for event in profile.events} == {"kernel"}
    assert app.queue.read_buffer(fresh).cast("f").tolist() == [4, 10, 6, 12, 8, 14]
    assert app.queue.read_buffer(source).cast("f").tolist() == [0, -2, -3, -4, 4, 5, 6, 7]
    source.destroy()
    assert await x.tolist() == [[2, 3, 4], [5, 6, 7]]


async def test_a_shared_buffer_is_read_in_place_and_never_written(app, shared):
    source, before = app.create_buffer(size=272, usage=f"STORAGE|{COPY}"), shared.memory().buffers
    x = await from_wgpu(source, shared, offset=256, copy=False)
    assert shared.memory().buffers <= before
    step, results = jit(lambda: x * 2), []
    for value in (1, 2):
        app.queue.write_buffer(source, 256, np.full(4, value, "float32"))
        results += [await step(), await (x + 10).realize()]
    assert [await result.tolist() for result in results] == [[value] * 4 for value in (2, 11, 4, 12)]
    await jit(lambda x: x.__setitem__(0, 7))(x)
    assert await x.tolist() == [7, 2, 2, 2]
    assert app.queue.read_buffer(source, 256).cast("f").tolist() == [2] * 4


async def test_a_buffer_that_kernels_cannot_bind_is_not_shared(app, shared):
    for resource, offset, message in [
        (app.create_buffer(size=16, usage=COPY), 0, "STORAGE"),
        (app.create_buffer(size=12, usage="STORAGE|COPY_SRC"), 0, "16 bytes"),
        (app.create_buffer(size=20, usage="STORAGE|COPY_SRC"), 4, "multiple"),
        (app.create_texture(size=(4, 1, 1), format="r32float", usage=COPY), 0, "texture"),
    ]:
        with pytest.raises(InputError, match=message):
            await from_wgpu(resource, shared, offset=offset, copy=False)


async def test_destroying_a_shared_buffer_is_an_error_and_no_abort(app):
    source = app.create_buffer(size=16, usage="STORAGE|COPY_SRC")
    x = await from_wgpu(source, await Device.from_wgpu(app), copy=False)
    step = jit(lambda: x + 1)
    assert await (await step()).tolist() == [1] * 4
    source.destroy()
    with pytest.raises(DeviceLostError, match="destroyed"):
        await (await step()).numpy()


async def test_bytes_are_padded_with_zeros_and_booleans_made_whole(app, shared):
    buffer = await to_wgpu(Tensor([7, 0, 9], dtype="uint8", device=shared))
    assert bytes(app.queue.read_buffer(buffer)) == bytes([7, 0, 9, 0])
    assert await (await from_wgpu(buffer, shared, dtype=bool)).sum().item() == 2


@pytest.mark.parametrize(
    ("format", "shape", "dtype"),
    [
        ("rgba8unorm", (3, 5, 4), "uint8"),
        ("r32float", (2, 64, 1), "float32"),
        ("rg16float", (2, 3, 7, 2), "f2"),
    ],
)
async def test_textures_go_in_and_out(app, shared, format, shape, dtype):
    array = (np.arange(np.prod(shape)) % 100).astype(dtype).reshape(shape)
    size = (*shape[-2::-1], 1)[:3]
    texture = app.create_texture(size=size, format=format, usage=COPY)
    layout = {"bytes_per_row": array.strides[-3], "rows_per_image": size[1]}
    app.queue.write_texture({"texture": texture}, array, layout, size)
    x = await from_wgpu(texture, shared)
    np.testing.assert_array_equal(await x.numpy(), array, strict=True)
    await to_wgpu(x + 1, texture)
    assert bytes(app.queue.read_texture({"texture": texture}, layout, size)) == (array + 1).tobytes()


async def test_what_wgpu_would_abort_on_is_refused(app, shared):
    def buffer(device=app, size=16, usage=COPY, **options):
        return device.create_buffer(size=size, usage=usage, **options)

    def texture(format="r32float", usage=COPY):
        return app.create_texture(size=(4, 1, 1), format=format, usage=usage)

    def destroyed(resource):
        resource.destroy()
        return resource

    x = Tensor(np.ones((1, 4, 1)), device=shared)
    for resource, message in [
        (buffer(usage="STORAGE"), "lacks the usage"),
        (buffer(size=8), "do not fit"),
        (buffer(mapped_at_creation=True), "unmap"),
        (buffer(find_adapters()[0].request_device_sync()), "another wgpu device"),
        (destroyed(buffer()), "destroyed"),
        (destroyed(texture()), "destroyed"),
        (texture(usage="TEXTURE_BINDING"), "lacks the usage"),
        (texture("depth32float"), "depth32float"),
        (bytes(16), "not bytes"),
    ]:
        with pytest.raises(InputError, match=message):
            await from_wgpu(resource, shared, shape=4 if isinstance(resource, wgpu.GPUBuffer) else None)
        with pytest.raises(InputError, match=message):
            await to_wgpu(x, resource)
    with pytest.raises(InputError, match="multiple of 4"):
        await from_wgpu(buffer(), shared, offset=2)
    with pytest.raises(InputError, match="past the end"):
        await from_wgpu(buffer(), shared, offset=4096)
    for dtype in ("float64", "uint16"):
        with pytest.raises(InputError, match=dtype):
            await from_wgpu(buffer(), shared, dtype=dtype)
    with pytest.raises(InputError, match="texture takes"):
        await to_wgpu(x.T[0], texture())
    with pytest.raises(DeviceError, match="cpu"):
        await to_wgpu(x.to("cpu"))
    with pytest.raises(InputError, match="GPUDevice"):
        await Device.from_wgpu("gpu")
    assert await (await from_wgpu(await to_wgpu(x), shared)).tolist() == [1] * 4


async def test_closing_leaves_the_apps_device_open(app):
    async with await Device.from_wgpu(app) as device:
        buffer = await to_wgpu(Tensor([1.0], device=device))
    assert app.queue.read_buffer(buffer).cast("f").tolist() == [1]


async def test_an_app_that_destroys_its_device_gets_errors():
    app = find_adapters()[0].request_device_sync()
    device, step = await Device.from_wgpu(app), jit(lambda x: x + 1)
    x = await step(await Tensor([1.0], device=device).realize())
    await device.synchronize()
    app.destroy()
    with pytest.raises(DeviceLostError):
        await device.synchronize()
    with pytest.raises(DeviceLostError):
        await step(x)
