"""A software adapter picks the plainest skeletons, so these tests ask for the ones that GPUs get."""

import random
import re

import ml_dtypes
import numpy as np
import pytest

from asyncgrad import CompileError, Tensor
from asyncgrad.backends.webgpu.wgsl import choose
from asyncgrad.backends.webgpu.wgsl.tiles import Split, Tile
from asyncgrad.engine.realize import read, realize
from asyncgrad.functional import layer_norm, packed_attention, rms_norm
from asyncgrad.ir.node import Op
from asyncgrad.nn.precision import compressed
from tests.conftest import open_device
from tests.test_precision import rounded

rng = np.random.default_rng(0)
KINDS = {
    "tile": lambda plan: isinstance(plan, Tile) and plan.parts == 1,
    "parts": lambda plan: isinstance(plan, Tile) and plan.parts > 1,
    "split": lambda plan: isinstance(plan, Split),
}
STAGED = {"staged": lambda plan: isinstance(plan, Split) and plan.staged}


def normal(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def declared_bytes(code):
    arrays = re.findall(r"<workgroup>.*<(\w+), (\d+)>", code)
    return sum({"f32": 4, "vec4f": 16}[kind] * int(count) for kind, count in arrays)


async def with_random_plans(monkeypatch, kind, seed):
    ranked, picker = choose.plans, random.Random(seed)

    def plans(kernel, target):
        return [picker.choice([plan for plan in ranked(kernel, target) if (KINDS | STAGED)[kind](plan)])]

    monkeypatch.setattr(choose, "plans", plans)
    return await open_device("webgpu")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("batch", "rows", "columns", "depth"),
    [((), 130, 200, 96), ((), 67, 33, 51), ((3,), 5, 12, 40), ((), 2, 1, 19)],
)
async def test_any_plan_multiplies_odd_shapes(monkeypatch, kind, batch, rows, columns, depth):
    device = await with_random_plans(monkeypatch, kind, rows)
    a, b, bias = normal(*batch, rows, depth), normal(*batch, depth, columns), normal(columns)
    result = await (Tensor(a, device=device) @ Tensor(b) + Tensor(bias)).numpy()
    np.testing.assert_allclose(result, a @ b + bias, atol=1e-4)


@pytest.mark.parametrize(("kind", "rows"), [("tile", 70), ("parts", 70), ("split", 7), ("split", 1)])
@pytest.mark.parametrize("seed", range(2))
async def test_any_plan_runs_merged_products(monkeypatch, kind, rows, seed):
    device = await with_random_plans(monkeypatch, kind, seed)
    x = normal(rows, 72)
    weights = [normal(count, 72).astype(ml_dtypes.bfloat16) for count in (48, 40, 40, 24)]
    normed = rms_norm(Tensor(x, device=device), eps=1e-6)
    q, gate, up, v = (normed @ Tensor(weight).T for weight in weights)
    heads = q.reshape(rows, 3, 16)
    nodes = [(heads + 2 * heads.swap_halves()).node, (gate.relu() * up).node, v.node]
    async with device.profile() as profile:
        await device.run(lambda backend: realize(nodes, backend))
    assert sum(event.kind == "kernel" for event in profile.events) == (1 if rows == 1 else 2)

    normed = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)
    q, gate, up, v = (normed @ weight.astype(np.float32).T for weight in weights)
    heads = q.reshape(rows, 3, 16)
    for node, expected in zip(nodes, [heads + 2 * np.roll(heads, 8, -1), gate.clip(0) * up, v], strict=True):
        result = await device.run(lambda backend, node=node: read(node, backend))
        np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("dtype", ["int4", "int8"])
@pytest.mark.parametrize(("kind", "rows"), [("staged", 1), ("split", 3), ("tile", 40)])
@pytest.mark.parametrize("depth", [32, 96, 608, 2048])
async def test_any_plan_multiplies_by_quantised_weights(monkeypatch, kind, rows, depth, dtype):
    device = await with_random_plans(monkeypatch, kind, depth)
    x, weights = normal(rows, depth), [normal(37, depth) for _ in range(2)]
    gate, up = [await compressed(Tensor(weight, device=device), dtype).realize() for weight in weights]
    normed = rms_norm(Tensor(x, device=device), eps=1e-6)
    result = await ((normed @ gate.T).relu() + normed @ up.T).numpy()

    normed = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)
    gate, up = (normed @ rounded(weight, dtype).T for weight in weights)
    np.testing.assert_allclose(result, gate.clip(0) + up, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(("rows", "depth"), [(1, 2048), (1, 3584), (40, 256)])
async def test_no_plan_declares_more_workgroup_memory_than_a_device_has(rows, depth):
    """A software adapter runs such a kernel, and a GPU may never finish it."""
    async with await open_device("restricted") as device:
        weight = await compressed(Tensor(normal(8, depth), device=device), "int4").realize()
        await (rms_norm(Tensor(normal(rows, depth), device=device), eps=1e-6) @ weight.T).numpy()
        compiler = device.backend.compiler
    [kernel] = [kernel for kernel in compiler._cache if kernel.anchor.op is Op.MATMUL]
    plans = choose.plans(kernel, compiler.target)
    largest = sorted(plans, key=lambda plan: plan.shared_floats)[-8:]
    for plan in largest:
        assert 0 < declared_bytes(choose.get_kernel(kernel, compiler.target, plan).code) <= 16384
    with pytest.raises(CompileError, match="workgroup memory, and this device has 4,096"):
        choose.get_kernel(kernel, compiler.target._replace(shared=4096), largest[-1])


@pytest.mark.parametrize("depth", [1024, 2048, 3072])
async def test_merged_products_share_the_workgroup_memory_of_their_norm(depth):
    x, weights = normal(1, depth), [normal(8, depth) for _ in range(3)]
    async with await open_device("webgpu") as device:
        narrow = [await compressed(Tensor(weight, device=device), "int4").realize() for weight in weights]
        normed = layer_norm(Tensor(x, device=device), eps=1e-6)
        await device.run(lambda backend: realize([(normed @ weight.T).node for weight in narrow], backend))
        compiler = device.backend.compiler
    [kernel] = [kernel for kernel in compiler._cache if kernel.anchor.op is Op.MATMUL]
    assert len(kernel.outputs) == 3 and len(kernel.find(Op.REDUCE)) == 2
    target = compiler.target._replace(shared=16384, kind="DiscreteGPU")
    for plan in sorted(choose.plans(kernel, target), key=lambda plan: plan.shared_floats)[-8:]:
        assert declared_bytes(choose.get_kernel(kernel, target, plan).code) <= 16384


@pytest.mark.parametrize("dtypes", [(np.float16, np.float16), (np.float16, ml_dtypes.bfloat16)])
async def test_tiles_widen_each_weight_by_its_own_dtype(monkeypatch, dtypes):
    device = await with_random_plans(monkeypatch, "tile", 0)
    x, (a, b) = normal(50, 64), [normal(20, 64).astype(dtype) for dtype in dtypes]
    left = Tensor(x, device=device)
    result = await (left @ Tensor(a).T - left @ Tensor(b).T).numpy()
    np.testing.assert_allclose(result, x @ (a.astype(np.float32) - b.astype(np.float32)).T, atol=1e-4)


@pytest.mark.parametrize(
    ("queries", "keys", "size", "value_size"),
    [(1, 700, 64, 64), (2, 2500, 12, 20), (9, 40, 128, 128), (150, 170, 32, 32), (131, 60, 20, 72)],
)
async def test_attention_sees_each_range_of_keys(device, queries, keys, size, value_size):
    q, k, v = normal(queries, 4, size), normal(keys, 2, size), normal(keys, 2, value_size)
    bias = normal(queries, 4, keys)
    ranges = np.sort(rng.integers(0, keys + 1, (queries, 2)))
    ranges[0], ranges[1::7] = (3, keys), 5
    tensors = [Tensor(array, device=device) for array in (q, k, v, ranges)]
    result = await packed_attention(*tensors, bias=Tensor(bias)).numpy()

    expected = np.zeros((queries, 4, value_size))
    for row, (start, end) in enumerate(ranges):
        for head in range(4 if end > start else 0):
            scores = k[start:end, head // 2] @ q[row, head] / size**0.5 + bias[row, head, : end - start]
            weights = np.exp(scores - scores.max())
            expected[row, head] = weights @ v[start:end, head // 2] / weights.sum()
    np.testing.assert_allclose(result, expected, atol=2e-5)
