"""Weights in fewer bits: how far they move, that every layer computes with them, and what they save."""

import numpy as np
import pytest

from asyncgrad import Embedder, Generator, InputError, Tensor
from asyncgrad.nn.layers import linear
from asyncgrad.nn.precision import compressed
from asyncgrad.tasks.loader import Loader
from tests.conftest import open_device
from tests.references.tiny_text import seeded, weights_of, write_checkpoint
from tests.text import DECODERS, ENCODERS, last_logits, on_each_backend, tiny

DTYPES = ["float16", "int8", "int4"]


def rounded(weight, dtype):
    """The values that docs/models.md describes."""
    if dtype == "float16" or weight.shape[1] % 32:
        return weight.astype(np.float16).astype(np.float32)
    groups, half = weight.reshape(-1, 32), {"int8": 128, "int4": 8}[dtype]
    largest = np.take_along_axis(groups, abs(groups).argmax(1, keepdims=True), 1)
    steps = (largest / -half).astype(np.float16).astype(np.float32)
    return ((groups / np.where(steps, steps, 1)).round().clip(-half, half - 1) * steps).reshape(weight.shape)


def rounded_model(row, dtype):
    weights = weights_of(row["shapes"])
    for name, values in weights.items():
        if name.endswith(("wte.weight", "embed_tokens.weight", "word_embeddings.weight")):
            weights[name] = rounded(values, dtype.replace("int4", "int8"))
        elif ".c_" in name and values.ndim == 2:
            weights[name] = rounded(values.T.copy(), dtype).T.copy()
        elif values.ndim == 2 and not any(part in name for part in ("wpe", "_embeddings", "attention_bias")):
            weights[name] = rounded(values, dtype)
    return weights


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(70, 96), (5, 40)])
async def test_products_and_lookups_see_the_rounded_weights(shape, dtype, device):
    values = seeded("weight", shape)
    values[0], values[1], values[2] = 0, abs(values[1]) * 1000, -abs(values[2])
    weight, expected = (
        await compressed(Tensor(values, device=device), dtype).realize(),
        rounded(values, dtype),
    )
    np.testing.assert_array_equal(await weight[Tensor([2, 0, 1, 4])].numpy(), expected[[2, 0, 1, 4]])
    for rows in (1, 5, 70):
        x = seeded("x", (rows, shape[1]))
        actual = await linear(Tensor(x, device=device), weight).numpy()
        np.testing.assert_allclose(actual, x @ expected.T, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("name", "dtype"), [("gpt2", "float16"), ("gpt2", "int4"), ("qwen3", "int8")])
@on_each_backend
async def test_a_decoder_computes_as_its_rounded_copy_does(name, dtype, device, tmp_path):
    copy = write_checkpoint(tmp_path / "copy", DECODERS[name]["config"], rounded_model(DECODERS[name], dtype))
    actual = await last_logits(tiny(name, tmp_path / "original"), 40, device, dtype)
    np.testing.assert_allclose(actual, await last_logits(copy, 40, "cpu"), atol=1e-4)


@on_each_backend
async def test_four_bit_models_generate_and_embed_as_their_rounded_copies_do(device, tmp_path):
    async def both(task, name, row):
        copy = write_checkpoint(tmp_path / name / "copy", row["config"], rounded_model(row, "int4"))
        small = await task.load(tiny(name, tmp_path / name), device=device, dtype="int4")
        return small, await task.load(copy, device="cpu")

    small, copy = await both(Generator, "llama", DECODERS["llama"])
    async with small:
        assert await small.generate("the cat", max_tokens=8) == await copy.generate("the cat", max_tokens=8)
    small, copy = await both(Embedder, "mpnet", ENCODERS["mpnet"])
    async with small:
        np.testing.assert_allclose(await small.embed("the cat"), await copy.embed("the cat"), atol=1e-4)


@pytest.mark.parametrize(("dtype", "bits"), [("float16", 16), ("int8", 8.5), ("int4", 4.5)])
async def test_a_gpu_never_holds_the_whole_model_in_its_original_size(dtype, bits, tmp_path):
    row = DECODERS["llama"]
    shapes = {key: [8192 if ".mlp." in key and n == 64 else n for n in x] for key, x in row["shapes"].items()}
    weights = weights_of(shapes)
    write_checkpoint(tmp_path, row["config"] | {"intermediate_size": 8192}, weights)
    original, largest = sum(x.nbytes for x in weights.values()), max(x.nbytes for x in weights.values())
    async with await open_device("webgpu") as device:
        loader = await Loader.start(tmp_path, "Decoder", {"device": device, "dtype": dtype})
        model = await loader.model()
        await loader.weights(model)
        await device.synchronize()
        memory = device.memory()
    assert memory.in_use <= 1.1 * original * bits / 32
    assert memory.peak <= memory.in_use + 3 * largest


async def test_an_unknown_dtype_lists_the_known_ones(tmp_path):
    with pytest.raises(InputError, match="'float16', 'int8' or 'int4'"):
        await Embedder.load(tiny("bert", tmp_path), device="cpu", dtype="int2")
