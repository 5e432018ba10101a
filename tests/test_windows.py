"""Convolution, pooling and attention against their definitions, written as plain loops."""

import numpy as np
import pytest

import asyncgrad
from asyncgrad import InputError, InputTypeError, ShapeError, Tensor, scaled_dot_product_attention, zeros


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("float32")


async def assert_close(tensor, expected):
    np.testing.assert_allclose(await tensor.numpy(), expected.astype("float32"), 1e-4, 1e-5, strict=True)


def convolved(x, weight, stride=1, padding=0, dilation=1, groups=1):
    size = np.array(weight.shape[2:])
    reach = (size - 1) * dilation
    before, after = (reach // 2, reach - reach // 2) if padding == "same" else (size * 0 + padding,) * 2
    x = np.pad(x.astype(float), [(0, 0), (0, 0), *zip(before, after, strict=True)])
    result = np.zeros((len(x), len(weight), *(x.shape[2:] - reach - 1) // stride + 1))
    for output, *place in np.ndindex(result.shape[1:]):
        first = output // (len(weight) // groups) * weight.shape[1]
        for channel, *tap in np.ndindex(weight.shape[1:]):
            at = np.multiply(place, stride) + np.multiply(tap, dilation)
            result[:, output, *place] += x[:, first + channel, *at] * weight[output, channel, *tap]
    return result


@pytest.mark.parametrize(
    ("shape", "filters", "options"),
    [
        ((2, 3, 11), (4, 3, 3), {}),
        ((1, 4, 17), (6, 2, 4), {"stride": 3, "padding": 5, "dilation": 2, "groups": 2}),
        ((2, 4, 9), (4, 1, 4), {"padding": "same", "groups": 4}),
        ((2, 3, 7, 6), (5, 3, 3, 2), {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 3)}),
        ((1, 8, 5, 5), (4, 8, 1, 1), {"stride": 2}),
        ((2, 6, 5, 6), (9, 2, 2, 3), {"padding": "same", "dilation": 2, "groups": 3}),
        ((1, 4, 7, 7), (4, 1, 3, 3), {"stride": 2, "padding": 1, "groups": 4}),
        ((1, 2, 7, 7), (4, 1, 7, 7), {"padding": 1, "groups": 2}),
        ((0, 2, 4, 4), (4, 1, 3, 3), {"groups": 2}),
    ],
)
async def test_convolution(device, shape, filters, options):
    x, weight, bias = normal(*shape), normal(*filters), normal(filters[0])
    conv = asyncgrad.conv1d if len(shape) == 3 else asyncgrad.conv2d
    found = conv(Tensor(x, device=device), Tensor(weight), Tensor(bias), **options)
    await assert_close(found, convolved(x, weight, **options) + bias.reshape(-1, *[1] * (x.ndim - 2)))


async def test_convolutions_chain_and_need_no_batch_axis(device):
    x, weight = normal(4, 6, 5), normal(4, 4, 3, 3) / 6
    hidden = asyncgrad.conv2d(Tensor(x, device=device), Tensor(weight), padding=1).relu() + x
    expected = convolved(convolved(x[None], weight, padding=1).clip(0) + x, weight)[0]
    await assert_close(asyncgrad.conv2d(hidden, Tensor(weight)), expected)


def pooled(x, combine, windows):
    """`windows` lists, for each spatial axis, the positions in each window. Outside x there are zeros."""
    for axis, parts in enumerate(windows, x.ndim - len(windows)):
        x = np.concatenate([x, np.zeros_like(x)], axis)
        x = np.stack([combine(x.take(part, axis), axis) for part in parts], axis)
    return x


@pytest.mark.parametrize(
    ("name", "options", "windows"),
    [
        ("max_pool", {"kernel_size": 2}, [[0, 1], [2, 3], [4, 5]]),
        ("max_pool", {"kernel_size": 2, "ceil_mode": True}, [[0, 1], [2, 3], [4, 5], [6]]),
        ("max_pool", {"kernel_size": 3, "stride": 3, "padding": 1}, [[0, 1], [2, 3, 4], [5, 6]]),
        ("max_pool", {"kernel_size": 2, "stride": 2, "dilation": 3}, [[0, 3], [2, 5]]),
        ("max_pool", {"kernel_size": 6, "stride": 1}, [range(6), range(1, 7)]),
        ("avg_pool", {"kernel_size": 3, "padding": 1}, [[-1, 0, 1], [2, 3, 4], [5, 6, 7]]),
        (
            "avg_pool",
            {"kernel_size": 3, "padding": 1, "count_include_pad": False},
            [[0, 1], [2, 3, 4], [5, 6]],
        ),
        ("avg_pool", {"kernel_size": 3, "ceil_mode": True}, [[0, 1, 2], [3, 4, 5], [6]]),
        ("adaptive_avg_pool", {"output_size": 1}, [range(7)]),
        ("adaptive_avg_pool", {"output_size": 3}, [[0, 1, 2], [2, 3, 4], [4, 5, 6]]),
        ("adaptive_max_pool", {"output_size": 2}, [[0, 1, 2, 3], [3, 4, 5, 6]]),
    ],
)
async def test_pooling(device, name, options, windows):
    for rank, x in ((1, normal(3, 7) - 1), (2, normal(2, 3, 7, 7) - 1)):
        found = getattr(asyncgrad, f"{name}{rank}d")(Tensor(x, device=device), **options)
        await assert_close(found, pooled(x, np.max if "max" in name else np.mean, [windows] * rank))


def attended(q, k, v, attn_mask=True, is_causal=False, scale=None):
    if k.ndim > 2:
        k, v = (x.repeat(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q.astype(float) @ k.mT * (scale or q.shape[-1] ** -0.5)
    scores += np.where(attn_mask, 0, -np.inf) if np.asarray(attn_mask).dtype == bool else attn_mask
    weights = np.exp(scores) * (np.tri(*scores.shape[-2:]) if is_causal else 1)
    return weights / weights.sum(-1, keepdims=True).clip(1e-99) @ v


@pytest.mark.parametrize(
    ("queries", "keys", "options"),
    [
        ((5, 3), (7, 3), {"scale": 0.1}),
        ((2, 4, 5, 8), (2, 2, 7, 8), {"is_causal": True}),
        ((2, 3, 5, 8), (2, 3, 7, 8), {"attn_mask": normal(2, 1, 1, 7) > 0}),
        ((2, 3, 5, 8), (1, 1, 7, 8), {"attn_mask": normal(3, 5, 7)}),
        ((2, 5, 8), (2, 7, 8), {"attn_mask": normal(5, 7) > 0, "is_causal": True}),
        ((2, 130, 8), (2, 70, 8), {"attn_mask": np.where(normal(130, 1) > 0, normal(70), -np.inf)}),
        ((2, 5, 8), (2, 0, 8), {}),
    ],
)
async def test_attention(device, queries, keys, options):
    q, k, v = normal(*queries), normal(*keys), normal(*keys[:-1], 6)
    found = scaled_dot_product_attention(*(Tensor(x, device=device) for x in (q, k, v)), **options)
    await assert_close(found, attended(q, k, v, **options))


async def test_a_wholly_masked_row_gives_zeros_and_changes_no_other(device):
    q, mask = normal(4, 4), np.arange(4)[:, None].repeat(4, 1) != 2
    x = Tensor(q, device=device)
    await assert_close(scaled_dot_product_attention(x, x, x, mask), attended(q, q, q) * mask)


async def test_a_mask_of_the_lowest_float_acts_as_in_pytorch(device):
    """It swamps the scores, so a row of it weighs every key alike. Many models make their masks this way."""
    q, mask = normal(4, 4), np.triu(np.full((4, 4), np.finfo("float32").min))
    x, expected = Tensor(q, device=device), attended(q, q, q, mask == 0)
    expected[0] = q.mean(0)
    await assert_close(scaled_dot_product_attention(x, x, x, mask), expected)


def test_what_does_not_fit_is_refused():
    x = zeros(1, 4, 5, 5)
    with pytest.raises(ShapeError, match=r"\(1, 4, 5, 5\).*\(2, 3, 1, 1\)"):
        asyncgrad.conv2d(x, zeros(2, 3, 1, 1))
    with pytest.raises(ShapeError, match=r"\(3, 3\).*\(1, 4, 5, 5\)"):
        asyncgrad.conv2d(x, zeros(2, 4, 3, 3), dilation=3)
    with pytest.raises(InputError, match="stride"):
        asyncgrad.conv2d(x, zeros(2, 4, 3, 3), stride=0)
    with pytest.raises(InputError, match="half"):
        asyncgrad.max_pool2d(x, 2, padding=2)
    with pytest.raises(ShapeError, match=r"\(1, 4, 5, 5\).*\(1, 3, 5, 5\)"):
        scaled_dot_product_attention(x, x[:, :3], x[:, :3])
    with pytest.raises(ShapeError, match=r"\(4, 4\) to \(1, 4, 5, 5\)"):
        scaled_dot_product_attention(x, x, x, zeros(4, 4))
    with pytest.raises(InputTypeError, match="int32"):
        scaled_dot_product_attention(x, x, x, zeros(5, 5, dtype=int))
