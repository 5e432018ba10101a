"""Layers load PyTorch's names and compute its formulas."""

import numpy as np
import pytest
from test_windows import assert_close, convolved, normal

from asyncgrad import CheckpointError, ShapeError, Tensor, UsageError, jit, nn, zeros


def loaded(layer, weights, device):
    layer.load_state_dict({name: Tensor(array, device=device) for name, array in weights.items()})
    return layer


def standardized(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


async def test_a_sequence_of_layers_is_numbered_as_in_pytorch(device):
    x, filters, matrix, mean = normal(2, 3, 5, 5), normal(4, 3, 3, 3), normal(6, 4), normal(4)
    net = nn.Sequential(
        nn.Conv2d(3, 4, 3, bias=False),
        nn.BatchNorm2d(4),
        Tensor.relu,
        nn.AdaptiveAvgPool2d(1),
        lambda x: x.flatten(1),
        nn.Linear(4, 6),
    )
    norm = {"weight": mean + 1, "bias": -mean, "running_mean": mean, "running_var": mean**2 + 1}
    weights = {"0.weight": filters, "1.num_batches_tracked": 9, "5.weight": matrix, "5.bias": normal(6)}
    loaded(net, weights | {f"1.{name}": array for name, array in norm.items()}, device)
    hidden = (convolved(x, filters).transpose(0, 2, 3, 1) - mean) / np.sqrt(mean**2 + 1 + 1e-5)
    expected = (hidden * (mean + 1) - mean).clip(0).mean((1, 2)) @ matrix.T + normal(6)
    await assert_close(await jit(net)(Tensor(x)), expected)


async def test_norms(device):
    x, weight, scale = normal(2, 6, 5), normal(6, 5), normal(6)
    layer = loaded(nn.LayerNorm((6, 5)), {"weight": weight, "bias": -weight}, device)
    await assert_close(layer(Tensor(x)), standardized(x, (1, 2)) * weight - weight)
    layer = loaded(nn.GroupNorm(2, 6), {"weight": scale, "bias": -scale}, device)
    expected = standardized(x.reshape(2, 2, 15), 2).reshape(x.shape)
    await assert_close(layer(Tensor(x)), (expected - 1) * scale[:, None])
    layer = nn.RMSNorm(5, elementwise_affine=False)
    await assert_close(layer(Tensor(x, device=device)), x / np.sqrt((x * x).mean(2, keepdims=True)))


@pytest.mark.parametrize("layer", [nn.Linear(4, 2), nn.LayerNorm(4), nn.GroupNorm(2, 4), nn.BatchNorm1d(4)])
def test_an_input_of_another_width_is_not_broadcast(layer):
    with pytest.raises(ShapeError, match=r"\(3, 1\).*4"):
        layer(zeros(3, 1))


async def test_weights_are_loaded_strictly():
    layer, good = nn.Linear(2, 3), {"weight": normal(3, 2), "bias": normal(3)}
    for weights, message in [
        ({"weight": normal(3, 2)}, "'bias' cannot be found"),
        (good | {"scale": normal(3)}, "no parameter for 'scale'"),
        (good | {"weight": normal(2, 3)}, r"\(2, 3\).*\(3, 2\)"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            loaded(layer, weights, "cpu")
    with pytest.raises(UsageError, match="before its weights were loaded"):
        await layer(zeros(1, 2, device="cpu")).numpy()


@pytest.mark.parametrize("replayed", [False, True])
async def test_a_weight_that_is_changed_after_loading_takes_effect(device, replayed):
    net = nn.Sequential(nn.Conv2d(3, 1, 3, bias=False), nn.BatchNorm2d(1, eps=0))
    norm = {f"1.{name}": np.ones(1) for name in ("weight", "bias", "running_mean", "running_var")}
    loaded(net, norm | {"0.weight": np.ones((1, 3, 3, 3))}, device)
    step, found = jit(net) if replayed else lambda x: net(x).realize(), []
    for change in ("pass", "net[0].weight *= 2", "net[1].bias[0] = 3", "net[1].weight = -net[1].weight"):
        exec(change)
        found += [await (await step(np.ones((1, 3, 3, 3)))).item() for _ in range(3)]
    assert found == pytest.approx(np.repeat([27, 54, 56, -50], 3))


async def test_layers_may_be_kept_in_a_dict_and_take_arrays(device):
    table, matrix = normal(5, 4), normal(3, 4)
    net = nn.Module(parts={"wte": nn.Embedding(5, 4, padding_idx=0), "head": nn.Linear(4, 3, bias=False)})
    net.load_state_dict({"parts.wte.weight": table, "parts.head.weight": matrix})
    await assert_close(net.parts["head"](net.parts["wte"]([4, 0]).to(device)), table[[4, 0]] @ matrix.T)
