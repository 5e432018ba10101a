"""Each tensor operation against plain NumPy.

A case is an expression that is evaluated on tensors and on arrays. Where NumPy spells it differently, its
spelling follows `->`.
"""

import math
import re

import numpy as np
import pytest
from ml_dtypes import bfloat16

import asyncgrad
from asyncgrad import InputError, InputTypeError, OutOfRangeError, ShapeError, Tensor, UsageError

normal = np.random.default_rng(0).normal
ARRAYS = {
    "x": normal(0, 2, (3, 4, 5)).astype("float32"),
    "y": normal(0, 2, (4, 5)).astype("float32"),
    "long": normal(0, 9, (2, 3001)).round().astype("float32"),  # With many ties.
    "edge": np.array([-np.inf, -30, -2.5, -1, -1e-6, 0, 1e-6, 0.5, 1, 1.5, 30, np.inf, np.nan], "float32"),
    "half": normal(0, 99, (3, 5)).astype("float16"),
    "brain": normal(0, 99, (3, 5)).astype(bfloat16),
    "ints": np.array([-(2**31), -7, -1, 0, 2, 33, 2**31 - 1], "int32"),
    "words": np.array([0, 1, 2, 7, 33, 2**31, 2**32 - 1], "uint32"),
    "pixels": np.array([0, 1, 2, 7, 128, 200, 255], "uint8"),
    "ids": np.array([[2, 0], [-1, 1]], "int32"),
    "mask": normal(size=(4, 5)) > 0,
    "one": np.array(1.5, "float32"),
    "empty": np.zeros((0, 5), "float32"),
}
NARROWED = {"float64": "float32", "int64": "int32", "uint64": "uint32"}


def softmax(x, axis=-1):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def erf(x):
    return np.vectorize(math.erf)(x)


def cases(text):
    return pytest.mark.parametrize("case", [line.strip() for line in text.strip().splitlines()])


@pytest.fixture
def tensors(device):
    named = {name: Tensor(array, device=device) for name, array in ARRAYS.items()}
    return named | {"xp": asyncgrad, "np": np, "Tensor": Tensor, "bfloat16": bfloat16}


@pytest.fixture
def arrays():
    named = {name: array.copy() for name, array in ARRAYS.items()}
    return named | {"xp": np, "np": np, "softmax": softmax, "erf": erf, "bfloat16": bfloat16}


@pytest.fixture
def check(device, tensors, arrays):
    async def check(case, rtol=0.0, atol=0.0):
        ours, _, theirs = case.partition(" -> ")
        with np.errstate(all="ignore"):
            results = eval(f"({ours},)", tensors), eval(f"({theirs or ours},)", arrays)
        for tensor, array in zip(*results, strict=True):
            found, expected = await tensor.to(device).numpy(), np.asarray(array)
            assert found.dtype == tensor.dtype == NARROWED.get(expected.dtype.name, expected.dtype)
            assert found.shape == tensor.shape == expected.shape
            np.testing.assert_allclose(found.astype(float), expected.astype(float), rtol, atol)

    return check


@cases("""
    x + y, 2 - x, x * y[0], -x
    abs(edge), edge.sign(), edge.relu() -> abs(edge), np.sign(edge), np.maximum(edge, 0)
    edge.floor(), edge.ceil(), edge.trunc() -> np.floor(edge), np.ceil(edge), np.trunc(edge)
    edge.round(), edge.clip(-1, 1), edge.clamp(max=0) -> edge.round(), edge.clip(-1, 1), edge.clip(max=0)
    edge.isnan(), edge.isinf(), edge.isfinite() -> np.isnan(edge), np.isinf(edge), np.isfinite(edge)
    xp.maximum(edge, edge[:, None]), xp.minimum(edge, edge[:, None])
    edge < edge[:, None], edge >= edge[:, None], edge == edge[:, None], edge != edge[:, None]
    edge // edge[:, None], edge % edge[:, None]
    ints + ints[:, None], ints * ints[:, None], ints // ints[:, None], ints % ints[:, None]
    words - words[:, None], words // words[:, None], words % words[:, None]
    pixels + 200, pixels * pixels, -pixels, ~pixels, pixels < 256, pixels > -1
    ints << ints[3:, None], ints >> ints[3:, None], words >> 1, words & 6, ints | 6, ints ^ 6
    ints[1:5] ** 3, 2 ** ints[3:5], ints[1:5].square() -> ints[1:5] ** 3, 2 ** ints[3:5], ints[1:5] ** 2
    ints[[1, 2, 4]] ** ints[1:3, None], 1 ** ints[:3] -> [[0, -1, 0], [0, -1, 0]], [1, 1, 1]
    ints < words[:, None], ints == words[:, None], pixels + ints
    mask & mask[0], mask ^ mask[0], ~mask, mask + mask[0], mask * 2
    xp.where(mask, x, 0), xp.where(mask, 1, -1), xp.where(edge, edge, 2.5)
    x.masked_fill(mask, -np.inf) -> np.where(mask, -np.inf, x)
    x.astype("int32"), abs(x).astype("uint8"), edge.astype(bool), ints.astype("uint8"), ints.astype("f4")
    (x * 2e4).astype("float16"), (x * 1e-6).astype("float16"), x.astype(bfloat16), edge.astype(bfloat16)
    half + half[0], half * 3, brain * brain[0], half + y[0]
    np.float32(2) * y, np.ones(5, "float32") - y
""")
async def test_arithmetic_is_exact(check, case):
    await check(case)


@cases("""
    edge / edge[:, None], ints / 2, edge.reciprocal() -> edge / edge[:, None], ints / 2, 1 / edge
    x**2, x**3, x**-1, abs(x) ** y, 2**x, edge ** edge[:, None]
    edge.exp(), edge.expm1(), edge.tanh() -> np.exp(edge), np.expm1(edge), np.tanh(edge)
    edge.log(), edge.log1p() -> np.log(edge), np.log1p(edge)
    edge.log2(), edge.log10() -> np.log2(edge), np.log10(edge)
    edge.sqrt(), edge.rsqrt(), words.sqrt() -> np.sqrt(edge), 1 / np.sqrt(edge), np.sqrt(words)
    (x * 999).sin(), (x * 999).cos(), edge.tan() -> np.sin(x * 999), np.cos(x * 999), np.tan(edge)
    edge.erf(), x.erf() -> erf(edge), erf(x)
    edge.sigmoid(), x.silu() -> 1 / (1 + np.exp(-edge)), x / (1 + np.exp(-x))
    edge.softplus(), x.mish() -> np.logaddexp(edge, 0), x * np.tanh(np.logaddexp(x, 0))
    edge.leaky_relu(0.2), edge.elu() -> np.maximum(edge, edge * 0.2), np.where(edge < 0, np.expm1(edge), edge)
    edge.relu6(), edge.hardsigmoid() -> edge.clip(0, 6), (edge / 6 + 0.5).clip(0, 1)
""")
async def test_functions_have_a_small_relative_error(check, case):
    await check(case, rtol=2e-5, atol=2**-126)  # WGSL may flush subnormals to zero.


@cases("""
    x.gelu(), x.hardswish() -> x * (1 + erf(x / 2**0.5)) / 2, x * (x + 3).clip(0, 6) / 6
    x.gelu("tanh") -> x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2
    x.sum(), x.sum((0, 2), keepdims=True), x.mean(1), x.prod(-1), mask.sum(), pixels.sum(), pixels.mean()
    x.max(), x.min((0, 1)), edge.max(), edge[:-1].min(), words.max(), mask.min(0), mask.any(0), mask.all()
    x.sum(dim=1, keepdim=True), x.amax(dim=0) -> x.sum(1, keepdims=True), x.max(0)
    x.var(1), x.std((0, 2), ddof=1), (y + 100).var()
    x.norm(), y.norm(1, 0), y.norm(3, 1) -> (x * x).sum() ** 0.5, abs(y).sum(0), np.linalg.norm(y, 3, 1)
    y.norm(np.inf), xp.normalize(y) -> abs(y).max(), y / np.linalg.norm(y, axis=1, keepdims=True)
    x.softmax(1), (y * 999).softmax() -> softmax(x, 1), softmax(y * 999)
    edge[:-2].softmax(), edge[:1].logsumexp() -> softmax(edge[:-2]), -np.inf
    x.log_softmax(0), x.logsumexp((0, 1)) -> np.log(softmax(x, 0)), np.log(np.exp(x).sum((0, 1)))
    xp.layer_norm(x) -> (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    xp.layer_norm(y, (4, 5), y, 1) -> (y - y.mean()) / np.sqrt(y.var() + 1e-5) * y + 1
    xp.rms_norm(x, [5], y[0], 0.5) -> x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.5) * y[0]
    xp.normalize(x) -> x / np.linalg.norm(x, axis=1, keepdims=True)
    x.round(2), (x * 99).round(decimals=-1), ints.round(1), y.cumprod(1), pixels[1:4].cumprod()
    ints[3:].sum(dtype="float32"), pixels.sum(dtype="uint8"), half.mean(0, dtype="f4"), mask.cumsum(0, "f4")
    x.cumsum(1), long.cumsum(), mask.cumsum(0)
    long.tile(1, 30).sum(1), long.tile(30).max() -> long.sum(1) * 30, long.max()
    (half * 0 + 1).tile(999).sum() -> np.float16(15 * 999)
    x @ y.T, x.mT @ x, x[:, None] @ x.mT, y[0] @ y.T, x @ y[0], y[0] @ y[1], ids @ ids
    long.tile(12) @ long.tile(12).T, xp.matmul(np.eye(4), y) -> long @ long.T * 12, y
""")
async def test_reductions_and_products(check, case):
    await check(case, rtol=1e-5, atol=1e-5)


@cases("""
    xp.einsum("bij,kj->bik", x, y), xp.einsum("bij,bkj", x, x), xp.einsum("i,j", y[0], y[:, 0])
    xp.einsum("...ij,...ij->...i", x, y), xp.einsum("...i,...i->...", x[:, :1], y), xp.einsum("b...->...b", x)
    xp.einsum("ii", y[:, :4]), xp.einsum("iji->ji", x[..., :3]), xp.einsum("iii->i", x[:, :3, :3])
    xp.einsum("ij,kj,bkl->lb", y, y, x), xp.einsum("ij,->", y, one), xp.einsum("ij,jk", ids, ids)
    xp.einsum("ij,kj", empty, y), xp.einsum("ij,ik", empty, empty), xp.einsum("ij->j", mask)
""")
async def test_einsum(check, case):
    await check(case, rtol=1e-5, atol=1e-4)


@cases("""
    x.argmax(), x.argmin(1, keepdims=True), long.argmax(1), edge.argmax(), edge.argmin(), mask.argmax(0)
    *y.topk(2) -> -np.sort(-y)[:, :2], np.argsort(-y)[:, :2]
    *y.topk(3, dim=0, largest=False) -> np.sort(y, 0)[:3], np.argsort(y, 0)[:3]
    long.topk(9).indices -> np.argsort(-long, kind="stable")[:, :9]
    long.argsort(), xp.sort(edge[::-1]) -> long.argsort(kind="stable"), np.sort(edge)
    xp.sort(words, descending=True), xp.sort(mask) -> words[::-1], np.sort(mask)
""")
async def test_orders_are_stable_and_put_nan_last(check, case):
    await check(case)


@cases("""
    x[1], x[-1, 2, 3], x[::2, ::-1, 1:9:3], x[..., None, -2:], half[1:, ::-2], pixels[1::2]
    y[ids], x[:, ids], x[ids, :, ids], x[1, :, [0, 4]], x[[0, 2], [1, 3]], y[ids + 1], y[y[:, 0].argmax()]
    x[:, np.eye(4, 5, dtype=bool)], y[[True, False, True, True]]
    x.take(ids), x.take([3, -1], 1)
    y.gather(0, ids), y[:2].take_along_axis(ids) -> y[ids, [0, 1]], y[[[0], [1]], ids]
    x.T.reshape(-1, 6), x.transpose(1, 2, 0), x.swapaxes(0, 1).flatten(), x[:1].squeeze(), x.copy()
    x.permute(2, 0, 1).view(5, -1), x.flatten(1) -> x.transpose(2, 0, 1).reshape(5, -1), x.reshape(3, 20)
    y.unsqueeze(1).expand(-1, 2, -1), x.moveaxis(0, -1) -> y[:, None].repeat(2, 1), np.moveaxis(x, 0, -1)
    y.repeat(2, 0), y.tile(2, 1, 3), y.flip(0) -> y.repeat(2, 0), np.tile(y, (2, 1, 3)), y[::-1]
    y.roll(7), y.roll(-1, 0) -> np.roll(y, 7), np.roll(y, -1, 0)
    y.diagonal(), x.diagonal(-1, 2, 1), y[::-1].diagonal(2), y.diagonal(9), x.ravel(), xp.eye(3, k=1)
    *ids.unbind(dim=1), y.flip(dims=[0]), y.triu(diagonal=1) -> *ids.T, y[::-1], np.triu(y, 1)
    xp.linspace(-1, 1, 9), xp.linspace(0, 9, 4, endpoint=False, dtype="int32")
    x.tril(), y.triu(1) -> np.tril(x), np.triu(y, 1)
    *y.split(2), *y.split([1], 1), *y.chunk(2, 1) -> y[:2], y[2:], y[:, :1], y[:, 1:], y[:, :3], y[:, 3:]
    *ids, *y.split(np.array([1, 3])) -> *ids, y[:1], y[1:3], y[3:]
    xp.max_pool1d(mask, 2, padding=1) -> np.pad(mask, [(0, 0), (1, 0)]).reshape(4, 3, 2).any(2)
    xp.pad(np.eye(2), 1), xp.sort(np.eye(2)), xp.zeros_like(np.eye(2))
    xp.conv1d([[1, 2, 3]], [[[1.0, 2]]]), xp.avg_pool1d([[1, 2]], 2) -> [[5.0, 8]], [[1.5]]
    xp.concatenate([x, x[:, :1] * 2], 1), xp.concatenate([pixels, ints]), xp.stack([y, x[0], -y], -1)
    xp.cat([y, y], dim=1) -> np.tile(y, 2)
    xp.pad(y, 1), xp.pad(mask, [(0, 2), (3, 0)], constant_values=True), xp.pad(y, (1, 2), "edge")
    xp.pad(y, 6, "reflect"), xp.pad(y, 2, "symmetric"), xp.pad(y, 2, "wrap")
    xp.arange(5), xp.arange(9, -4, -3), xp.arange(0, 2, 0.25), xp.eye(2, 3), xp.full((2, 3), 7)
    xp.zeros((2, 3)), xp.ones(3, dtype="uint8"), xp.ones_like(mask), xp.full_like(half, 2), xp.zeros_like(ids)
""")
async def test_picking_rearranging_and_making(check, case):
    await check(case)


@cases("""
    one + 1, one * y, one.sum(), one.max(), one[None], one[...], one.T, one.reshape(1, 1), one.argmax()
    one.cumsum(), xp.stack([one, one * 2]), one > 1, one.var()
    empty + y[0], empty.sum(0), empty.prod(), empty.max(1), empty.any(), empty.all(0), empty.cumsum(0)
    empty @ y.T, empty.T @ empty, y[2:2], y[[]], empty[:, ids], empty.reshape(5, 0, 9), empty.argmax(1)
    xp.concatenate([empty, y]), xp.pad(empty, 1, constant_values=2), xp.stack([empty, empty]), xp.arange(0)
    empty.softmax(0), empty.mean(0), y.topk(0).values -> empty, np.full(5, np.nan), y[:, :0]
""")
async def test_zero_size_and_0d_tensors(check, case):
    await check(case)


@cases("""
    x[1] = y; x[:, ::-2, 1:3] = 7; x[..., 0] = y[:, 1]
    x[1:] = x[:-1]; x[0, 0, 0] = x.max()
    x[ids[0]] = y; x[:, [0, 3], [1, 2]] = [5, 6]; x[2:2] = 1
    x[x > 0] = 0; x[:, np.eye(4, 5, dtype=bool)] = 1
    x[:, 1] += y[0]; x *= 2; x -= y
    pixels[1::2] = 9; half[:, 1] = y[0, :3]; mask[1, 1:4] = True; ints[:2] = y[0, :2]; one[...] = 4
""")
async def test_assignment(tensors, arrays, case):
    exec(case, tensors)
    exec(case, arrays)
    for name in ARRAYS:
        np.testing.assert_array_equal(await tensors[name].numpy(), arrays[name], strict=True)


async def test_assignment_changes_no_other_tensor_or_array(device):
    array = np.zeros(3)
    x = await Tensor(array, device=device).realize()
    lazy, view, copied = x + 1, x[:2], Tensor(array, device=device)
    x[0], array[1] = 5, 6
    assert [await each.tolist() for each in (x, lazy, view, copied)] == [[5, 0, 0], [1] * 3, [0] * 2, [0] * 3]


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        (1.5, "float32"),
        ([-(2**31), 2**31 - 1], "int32"),
        ([True], "bool"),
        ([], "float32"),
        (np.array([-3], "int8"), "int32"),
        (np.array([2**32 - 1], "uint64"), "uint32"),
        (np.arange(6, dtype=">f4").reshape(2, 3).T, "float32"),
        (np.array([1, -2.5, 131072], bfloat16), bfloat16),
    ],
)
async def test_values_are_narrowed_on_the_way_in(device, values, dtype):
    found = await Tensor(values, device=device).numpy()
    np.testing.assert_array_equal(found, np.array(values, dtype), strict=True)


@pytest.mark.parametrize(
    ("case", "error", "words"),
    [
        ("x + y.T", ShapeError, "(3, 4, 5) and (5, 4)"),
        ("x @ y", ShapeError, "(3, 4, 5) and (4, 5)"),
        ("x @ x[:2].mT", ShapeError, "(3, 4, 5) and (2, 5, 4)"),
        ("xp.where(mask.T, y, 0)", ShapeError, "(5, 4) and (4, 5)"),
        ("xp.concatenate([y, y.T])", ShapeError, "(4, 5) and (5, 4)"),
        ("xp.stack([y, x])", ShapeError, "(4, 5) and (3, 4, 5)"),
        ("y.reshape(3, -1)", ShapeError, "(4, 5) to (3, -1)"),
        ("y[1:] = y", ShapeError, "(4, 5) to (3, 5)"),
        ("y += x", ShapeError, "(3, 4, 5) cannot go into a tensor of shape (4, 5)"),
        ("x.transpose(0, 1)", ShapeError, "swapaxes"),
        ("y.split(3)", ShapeError, "(4, 5)"),
        ("y.split(2, dim=0)", InputTypeError, "not sizes"),
        ("y.max(dim=0)", InputTypeError, "amax"),
        ("y.var(1, unbiased=False)", InputTypeError, "ddof"),
        ("y.sum(0, 'float32')", InputTypeError, "dtype="),
        ("y.sum(axis=0, dim=1)", InputTypeError, "twice"),
        ("ints.round(-1)", InputError, "floats"),
        ("xp.layer_norm(y, 4)", ShapeError, "(4, 5) does not end in the norm's shape, (4,)"),
        ("xp.einsum('ij,jk', y, y)", ShapeError, "(4, 5), (4, 5)"),
        ("xp.einsum('ij', x)", ShapeError, "(3, 4, 5)"),
        ("xp.einsum('ij->ik', y)", InputError, "label"),
        ("xp.einsum('i.j', y)", InputError, "not an einsum"),
        ("y.topk(6)", ShapeError, "(4, 5)"),
        ("empty.max(0)", ShapeError, "empty axis"),
        ("xp.pad(y, -1)", ShapeError, "(4, 5)"),
        ("xp.zeros(2**16, 2**16)", ShapeError, "elements"),
        ("y[4]", OutOfRangeError, "index 4"),
        ("y[:, [0, -6]]", OutOfRangeError, "index -6"),
        ("y[:2][ids]", OutOfRangeError, "index 2"),
        ("y[0, 5] = 1", OutOfRangeError, "index 5"),
        ("y[0, 0, 0]", OutOfRangeError, "too many"),
        ("empty[ids + 1]", OutOfRangeError, "length 0"),
        ("y.sum(2)", OutOfRangeError, "axis 2"),
        ("y[y]", InputTypeError, "integers"),
        ("y[mask]", InputTypeError, "where()"),
        ("y & 1", InputTypeError, "float32"),
        ("ints += 0.5", InputTypeError, "int32"),
        ("Tensor([1j])", InputTypeError, "complex"),
        ("Tensor([2**31])", InputError, "2147483648 does not fit"),
        ("Tensor([2**70])", InputError, "does not fit"),
        ("Tensor([-1], dtype='uint32')", InputError, "-1 does not fit"),
        ("pixels + 256", InputError, "256 does not fit"),
        ("Tensor([[1], [1, 2]])", InputError, "array"),
        ("bool(one)", UsageError, "item()"),
    ],
)
def test_a_mistake_is_raised_where_it_is_written(case, error, words):
    named = {name: Tensor(array) for name, array in ARRAYS.items()}
    with pytest.raises(error, match=re.escape(words)):
        exec(case, named | {"xp": asyncgrad, "Tensor": Tensor})


@cases("""
    y = y[ids + 2]
    y = y[ids - 4].T[1:].sum()
    y = y[0, words * 1]
    y = x[ids * 1, ids + 2]
    y = y.gather(0, ids * 2)
    y[ids + 2] = 0
    y = y[ids + 2].swapaxes(0, 1) * 2
""")
@pytest.mark.parametrize("shortcut", [False, True])
async def test_a_computed_index_out_of_range_raises_at_every_read(
    device, tensors, monkeypatch, shortcut, case
):
    monkeypatch.setattr(device, "host_shortcut", shortcut)
    exec(case, tensors)
    for _ in range(2):
        with pytest.raises(OutOfRangeError):
            await tensors["y"].numpy()


def test_scripts_can_read_without_an_event_loop(device):
    assert np.asarray(Tensor([1, 2], device=device) * 2).tolist() == [2, 4]


async def test_the_blocking_read_is_refused_in_an_event_loop():
    with pytest.raises(UsageError, match="await"):
        np.asarray(Tensor([1]))
