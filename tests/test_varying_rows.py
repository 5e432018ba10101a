"""A capture replayed with fewer rows than it holds gives what NumPy gives for those rows alone."""

import numpy as np
import pytest
from conftest import open_device

import asyncgrad
from asyncgrad import ShapeError, Tensor
from asyncgrad.engine.jit import Capture, placeholder
from asyncgrad.functional import packed_attention
from asyncgrad.ir import ops
from asyncgrad.ir.dtypes import F32, I32
from asyncgrad.ir.node import Variable

ROWS, KEPT = 24, 4
rng = np.random.default_rng(0)
X, W = (rng.normal(size=shape).astype(F32) for shape in [(ROWS, 8), (8, 8)])
PICKS = {24: [23, 4, 9, 1], 19: [17, 2, 5], 3: [1], 1: [0]}  # For each number of live rows.


def assigned(x, key, values):
    x = x * 1
    x[key] = values
    return x


def along(x, indices, axis):
    return (Tensor.take_along_axis if isinstance(x, Tensor) else np.take_along_axis)(x, indices, axis)


def attended(keys, values, starts, count=1, bias=None):
    """A query that sees one key gets its value, and one that sees equal keys gets the mean."""
    queries, ranges = asyncgrad.ones(len(starts), 1, 8), asyncgrad.stack([starts, starts + count], 1)
    return packed_attention(queries, keys[:, None], values[:, None], ranges, bias=bias)


def doubled(x):
    source = """
    @group(0) @binding(0) var<storage, read_write> result: array<f32>;
    @group(0) @binding(1) var<storage, read> x: array<f32>;
    @compute @workgroup_size(1) fn main(@builtin(workgroup_id) id: vec3u) { result[id.x] = 2 * x[id.x]; }"""
    return asyncgrad.wgsl_kernel(source, x, shape=x.shape, workgroups=x.size)


def traced(expression, device=None):
    x = placeholder(X.shape, F32, device, Variable(0, ROWS))
    picks = placeholder((KEPT,), I32, device, Variable(1, KEPT))
    return [x, picks], evaluated(expression, asyncgrad, Tensor.of(x), Tensor.of(picks), Tensor(W))


def evaluated(expression, library, x, picks, w):
    names = {"lib": library, "x": x, "picks": picks, "w": w, "key": np.s_}
    return eval(expression, globals() | names)


async def assert_replays_as_numpy(device, expression, reference=None):
    async def replay(backend):
        inputs, output = traced(expression, device)
        capture = await Capture.record(backend, inputs, [output.node])
        for live, picks in PICKS.items():
            x, picks = X[:live] + live % 5, np.array(picks, I32)  # No replay can pass on stale rows.
            expected = evaluated(reference or expression, np, x, picks, W)
            capture([x, picks], (live, len(picks)))
            result = await capture.read(0, len(expected))
            np.testing.assert_allclose(result, expected.ravel(), rtol=1e-4, atol=1e-4)

    await device.run(replay)


@pytest.mark.parametrize(
    "expression",
    [
        "x[-1 - picks, picks % 5]",
        "along(x, -1 - picks[:, None], 0)",
        "along(x, np.array([[3, -1]]), 1)[-1 - picks]",
        "x[:, [5, -1]]",
        "x.reshape(-1, 2, 4)[:, [1, 0, 1], ::-2]",
        "x.reshape(-1, 2, 4)[:, [1, 0], [3, -2]]",
        "assigned(x, [-1], 7)",
        "assigned(x, key[[-1], 1:3], 9)",
        "assigned(x, picks, 7)",
        "assigned(x, key[-1 - picks, ::-2], x[picks, :4])",
        "assigned(x, key[:, 0], 7)",
        "assigned(x, key[:, :4], w[0, :4])",
        "assigned(x, key[:, :4], x[:, 4:])",
        "assigned(x, key[:, [1, 2]], 7)",
        "assigned(x, key[:], x * 2)",
        "assigned(x, key[lib.arange(len(x)), 0], 7)",
        "assigned(w, picks % 8, 7)",
        "assigned(lib.zeros_like(x), -1 - picks, 1)",
        "assigned(lib.zeros(len(x)), key[:], x[:, 0])",
        "assigned(lib.zeros(x.shape), key[:, :4], x[:, 4:])[-1 - picks]",
        "w @ x[:, :, None]",
        "x.reshape(-1, 2, 1, 4) @ w.reshape(2, 4, 8)",
        "lib.einsum('ij,kj->ik', x, w)",
    ],
)
async def test_only_live_rows_count(device, expression):
    await assert_replays_as_numpy(device, expression)


@pytest.mark.parametrize("index", [20, -21])
async def test_assigning_past_the_live_rows_changes_none(device, index):
    assignment = f"assigned(x, [{index}], 7)"
    await assert_replays_as_numpy(device, assignment, f"{assignment} if len(x) > 20 else x")


@pytest.mark.parametrize(
    ("expression", "reference"),
    [
        ("attended(x, x, picks)", "x[picks]"),
        ("attended(lib.ones(x.shape), x, Tensor([0]), ROWS)", "x.mean(0, keepdims=True)"),
        ("attended(w, w, Tensor([3] * ROWS), bias=x[:, None])[-1 - picks]", "w[picks * 0 + 3]"),
    ],
)
async def test_attention_whose_operands_do_not_all_vary(device, expression, reference):
    await assert_replays_as_numpy(device, expression, reference)


async def test_the_rows_of_a_shaders_result_vary_with_its_input():
    async with await open_device("webgpu") as device:
        await assert_replays_as_numpy(device, "doubled(x)[-1 - picks]", "2 * x[-1 - picks]")


def test_varying_rows_cannot_change_device(device):
    with pytest.raises(ShapeError, match="cannot leave"):
        ops.placed(placeholder(X.shape, F32, device, Variable(0, ROWS)), object())


@pytest.mark.parametrize(
    "expression",
    [
        "assigned(x, -2, 0)",
        "assigned(x, key[-2:], 0)",
        "assigned(x.reshape(-1, 2, 2, 2), key[:, [0], :, [1]], 0)",
        "assigned(lib.zeros((2, len(x))), 0, x[:, 0])",
        "assigned(lib.zeros((len(x) + 1, 8)), key[1:], x)",
        "lib.ones_like(x).sum(0)",
        "x[:, :0].sum(1).sum(0)",
        "(x[:, :0] @ w[:0]).sum(0)",
        "lib.pad(x[:, :0], [(0, 0), (1, 1)]).sum(0)",
        "along(x, np.array([[3, -1]]), 1).mean(0)",
    ],
)
def test_what_would_involve_dead_rows_is_refused(expression):
    with pytest.raises(ShapeError, match="varies in length"):
        traced(expression)
