"""load_safetensors, on files as they really come."""

import json

import ml_dtypes
import numpy as np
import pytest
from conftest import open_device
from safetensors.numpy import save_file

from asyncgrad import CheckpointError, InputTypeError, Tensor, jit, load_safetensors
from asyncgrad.checkpoint import weights


@pytest.fixture
def saved(tmp_path):
    def save(tensors, name="model.safetensors"):
        save_file(tensors, tmp_path / name, metadata={"format": "pt"})
        return tmp_path / name

    return save


async def test_every_dtype_and_shape_comes_back_exact(device, saved):
    kept = {
        "bf16": np.array([1, -2.5, 131072], ml_dtypes.bfloat16),
        "f16": np.array([[65504, 2**-14, -1]], np.float16),
        "bool": np.array([True, False, True]),
        "u8": np.arange(251, 256, dtype=np.uint8),
        "0-d": np.array(3.5, np.float32),
        "empty": np.zeros((0, 4), np.float32),
        "no columns": np.zeros((4, 0), np.int32),
    }
    wide = {
        "f64": np.array([0.1, 1e30]),
        "i64": np.array([-(2**31), 2**31 - 1]),
        "i8": np.array([-128], "i1"),
    }
    loaded = await load_safetensors(saved(kept | wide), device=device)
    expected = kept | {name: array.astype(f"{array.dtype.kind}4") for name, array in wide.items()}
    assert loaded.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(await loaded[name].numpy(), array, strict=True)
    assert await (loaded["bf16"].astype("float32") + 0.25).tolist() == [1.25, -2.25, 131072.25]


async def test_shards_load_by_their_index_in_chunks(device, saved, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "CHUNK", 64)
    arrays = {"a": np.arange(1001, dtype=np.float16), "b": np.arange(77.0)}
    files = {name: saved({name: array}, f"{name}.safetensors").name for name, array in arrays.items()}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    loaded = await load_safetensors(tmp_path, device=device)
    assert {name: await loaded[name].tolist() for name in loaded} == {
        n: a.tolist() for n, a in arrays.items()
    }


async def test_a_path_may_start_from_home(saved, tmp_path, monkeypatch):
    saved({"a": np.arange(3.0)})
    monkeypatch.setenv("HOME", str(tmp_path))
    loaded = await load_safetensors("~/model.safetensors", device="cpu")
    assert await loaded["a"].tolist() == [0, 1, 2]


async def test_an_integer_that_does_not_fit_is_an_error(saved):
    with pytest.raises(CheckpointError, match=r"'ids'.*2147483648 does not fit"):
        await load_safetensors(saved({"ids": np.array([2**31])}), device="cpu")


@pytest.mark.parametrize("kept", [0, 5, 40, -1])
async def test_a_truncated_file_is_named(saved, kept):
    path = saved({"a": np.ones(100)})
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(CheckpointError, match=r"model\.safetensors.*again"):
        await load_safetensors(path, device="cpu")


@pytest.mark.parametrize("path", [None, 3, b"the bytes of a file"])
async def test_what_is_not_a_path_is_refused(path):
    with pytest.raises(InputTypeError, match=f"safetensors file.*{type(path).__name__}"):
        await load_safetensors(path, device="cpu")


async def test_an_lfs_pointer_or_a_missing_file_is_named(tmp_path):
    path = tmp_path / "model.safetensors"
    with pytest.raises(CheckpointError, match=r"model\.safetensors"):
        await load_safetensors(path, device="cpu")
    path.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 90868376\n")
    with pytest.raises(CheckpointError, match=r"model\.safetensors.*pointer.*git lfs"):
        await load_safetensors(tmp_path, device="cpu")


async def test_a_tensor_above_the_binding_limit_is_split_unseen(saved):
    table = np.arange(50257, dtype=np.float32)[:, None] + np.arange(768, dtype=np.float32) / 64  # As GPT-2's.
    path = saved({"wte": table})
    async with await open_device("restricted") as device:
        loaded = (await load_safetensors(path, device=device))["wte"]
        path.unlink()
        ids = [50256, 0, 25127, 25128, -1]
        np.testing.assert_array_equal(await loaded[Tensor(ids)].numpy(), table[ids])
        np.testing.assert_array_equal(await loaded[50256].numpy(), table[50256])
        picked = await jit(lambda ids: loaded[ids])(Tensor(ids))
        np.testing.assert_array_equal(await picked.numpy(), table[ids])
