"""A capture computes only the rows that a gather keeps, and gives what NumPy gives for all of them."""

from types import SimpleNamespace

import numpy as np
import pytest

from asyncgrad import Tensor
from asyncgrad.engine.jit import Capture, placeholder
from asyncgrad.ir.dtypes import F32, I32
from asyncgrad.ir.node import Op, Variable

ROWS, KEPT, WIDTH = 24, 4, 8
rng = np.random.default_rng(0)
X, W, BIAS = (rng.normal(size=shape).astype(F32) for shape in [(ROWS, WIDTH), (WIDTH, WIDTH), WIDTH])
PICKS = np.array([17, 0, 17], I32)


def centred(x):
    return x - x.mean(-1, keepdims=True)


def block(o, x):
    x = x + x @ o.w
    return [(x + (centred(x) @ o.w + o.bias) * 0.5)[o.picks]]


def heads(o, x):
    return [(centred((x @ o.w).reshape(-1, 2, 4))[:, ::-1, 1:] * 2)[o.picks]]


def also_an_output(o, x):
    hidden = x @ o.w
    return [(hidden @ o.w)[o.picks], hidden]


def two_gathers(o, x):
    hidden = x @ o.w
    return [(hidden @ o.w)[o.picks] + (hidden @ o.w * 2)[o.picks // 2]]


def gather_of_a_gather(o, x):
    return [((x @ o.w)[o.picks] @ o.w)[o.first]]


def rows_cut_in_two(o, x):
    return [((x @ o.w).reshape(-1, WIDTH // 2) @ o.w[: WIDTH // 2])[o.picks]]


def rows_cut_and_joined(o, x):
    return [(centred((x @ o.w).reshape(-1, WIDTH // 2)).reshape(-1, WIDTH) @ o.w)[o.picks]]


def a_number_for_each_row(o, x):
    return [((x @ o.w + o.numbers) @ o.w)[o.picks]]


def a_product_within_each_row(o, x):
    halves = (x @ o.w).reshape(-1, 2, 4)
    return [(halves @ halves.swapaxes(1, 2))[o.picks]]


def a_table_of_indices(o, x):
    return [(x @ o.w)[o.picks[:, None]]]


def rows_that_do_not_vary(o, x):
    return [(o.w @ o.w)[o.picks // 3]]


def from_the_live_end(o, x):
    return [(x @ o.w)[-1 - o.picks]]


# With each, the rows of its products.
CASES = {
    block: [KEPT, KEPT],
    heads: [KEPT],
    from_the_live_end: [KEPT],
    also_an_output: [ROWS, KEPT],
    two_gathers: [ROWS, KEPT, KEPT],
    gather_of_a_gather: [KEPT, 1],
    rows_cut_in_two: [ROWS, KEPT],
    rows_cut_and_joined: [ROWS, KEPT],
    a_number_for_each_row: [ROWS, KEPT],
    a_product_within_each_row: [ROWS, ROWS],
    a_table_of_indices: [ROWS],
    rows_that_do_not_vary: [WIDTH],
}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
async def test_products_shrink_to_the_rows_that_are_kept(device, case):
    live, constants = 19, {"w": W, "bias": BIAS, "first": np.zeros(1, I32), "numbers": X[:, :1]}
    expected = case(SimpleNamespace(**constants | {"numbers": X[:live, :1]}, picks=PICKS), X[:live])

    async def replay(backend):
        x = placeholder(X.shape, F32, device, Variable(0, ROWS))
        picks = placeholder((KEPT,), I32, device, Variable(1, KEPT))
        tensors = {name: Tensor(array, device=device) for name, array in constants.items()}
        outputs = case(SimpleNamespace(**tensors, picks=Tensor.of(picks)), Tensor.of(x))
        capture = await Capture.record(backend, [x, picks], [output.node for output in outputs])
        capture([X[:live], PICKS], (live, len(PICKS)))
        products = [node for call in capture.calls for node in call.label.kernel.find(Op.MATMUL)]
        reads = [await capture.read(place, len(each)) for place, each in enumerate(expected)]
        return [node.shape[0] for node in products], reads

    heights, results = await device.run(replay)
    assert heights == CASES[case]
    for result, right in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, right.ravel(), rtol=1e-4, atol=1e-4)
