import json
import shutil

import pytest

from asyncgrad import Embedder
from asyncgrad.checkpoint.config import Config
from asyncgrad.checkpoint.generation import GenerationDefaults
from asyncgrad.checkpoint.source import find_checkpoint, weight_files
from asyncgrad.errors import CheckpointError, InputError, InputTypeError, UnsupportedError
from tests.references.stored import REFERENCES, SMOLLM2, edited, without_weights

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 90868376\n"


def write_index(folder, *shards):
    weight_map = {f"tensor{number}": shard for number, shard in enumerate(shards)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def defaults(folder, **settings):
    return GenerationDefaults.read(edited("tiny/llama", folder, {"generation_config.json": settings}))


def test_a_config_saved_on_windows_reads_the_same(tmp_path):
    (tmp_path / "config.json").write_bytes('\ufeff{\r\n"name": "é"\r\n}'.encode())
    checkpoint = find_checkpoint(tmp_path)
    assert (dict(checkpoint.config), checkpoint.revision) == ({"name": "é"}, None)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"a": ', "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b"[]", "must be a JSON object"),
        ("{}".encode("utf-16"), "not UTF-8"),
        (LFS_POINTER.encode(), "Git LFS pointer"),
    ],
    ids=["cut", "nested", "list", "utf-16", "pointer"],
)
def test_a_broken_config_is_named(content, message, tmp_path):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(CheckpointError, match=f"config.json .*{message}"):
        find_checkpoint(tmp_path)


def test_a_wrong_source_says_what_to_pass(tmp_path):
    (tmp_path / "model.safetensors").touch()
    for source, message in [
        (tmp_path, "has no config.json"),
        (tmp_path / "model.safetensors", "pass the folder"),
        (tmp_path / "absent", "neither an existing folder nor a Hub id"),
        ("./absent", "neither"),
        ("", "neither"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            find_checkpoint(source)
    with pytest.raises(InputTypeError, match="not by NoneType"):
        find_checkpoint(None)
    with pytest.raises(InputError, match="local folder"):
        find_checkpoint(tmp_path, revision="v1")


def test_config_values_are_checked_and_null_counts_as_absent():
    config = Config({"n_embd": 8, "hidden_size": None, "layers": True, "eps": "small", "act": "mish"})
    assert config.size("hidden_size", "n_embd") == 8
    assert config.size("hidden_size", default=4) == 4
    with pytest.raises(CheckpointError, match="has no 'hidden_size'"):
        config.size("hidden_size")
    with pytest.raises(CheckpointError, match=r"'layers'.*positive integer"):
        config.size("layers")
    with pytest.raises(CheckpointError, match=r"'eps'.*number"):
        config.number("eps", 1e-5)
    with pytest.raises(UnsupportedError, match=r"act='mish'.*'gelu' or 'relu'"):
        config.choice("act", "gelu", "relu")


def test_each_shard_is_listed_once(tmp_path):
    shards = [tmp_path / "a.safetensors", tmp_path / "b.safetensors"]
    for shard in shards:
        shard.touch()
    write_index(tmp_path, "b.safetensors", "a.safetensors", "b.safetensors")
    assert weight_files(tmp_path) == shards
    assert weight_files(shards[0]) == shards[:1]


def test_missing_weights_are_named(tmp_path):
    with pytest.raises(CheckpointError, match=r"neither model\.safetensors"):
        weight_files(tmp_path)
    write_index(tmp_path, "absent.safetensors")
    with pytest.raises(CheckpointError, match=r"absent\.safetensors"):
        weight_files(tmp_path)


def test_an_index_cannot_point_outside_its_folder(tmp_path):
    folder, outside = tmp_path / "model", tmp_path / "other.safetensors"
    folder.mkdir()
    outside.touch()
    for name in (str(outside), f"../{outside.name}", f"a/../../{outside.name}", "..\\a", "C:a", "a\0", 7):
        write_index(folder, name)
        with pytest.raises(CheckpointError, match="outside its folder"):
            weight_files(folder)


def test_an_lfs_pointer_is_named_with_the_remedy(tmp_path):
    (tmp_path / "model.safetensors").write_text(LFS_POINTER)
    with pytest.raises(CheckpointError, match=r"model\.safetensors is a Git LFS pointer.*git lfs pull"):
        weight_files(tmp_path)


@pytest.mark.parametrize("name", ["pytorch_model.bin", "pytorch_model-00001-of-00002.bin", "model.pt"])
def test_pickles_are_refused_and_safetensors_beside_them_are_used(name, tmp_path):
    (tmp_path / name).touch()
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(UnsupportedError, match="is a pickle"):
            weight_files(path)
    (tmp_path / "model.safetensors").touch()
    assert weight_files(tmp_path) == [tmp_path / "model.safetensors"]


@pytest.mark.hub
def test_a_checkpoint_that_is_silent_on_sampling_is_greedy_until_its_end_token():
    greedy = GenerationDefaults(frozenset([2]), 0, top_k=0, top_p=1, repetition_penalty=1, max_tokens=None)
    assert GenerationDefaults.read(without_weights(SMOLLM2)) == greedy
    assert GenerationDefaults.read(find_checkpoint(REFERENCES / "resaved" / "smollm2")) == greedy


def test_sampling_settings_are_read(tmp_path):
    settings = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.1}
    read = defaults(tmp_path, do_sample=True, eos_token_id=[2, 9], max_new_tokens=5, **settings)
    assert read == GenerationDefaults(frozenset([2, 9]), max_tokens=5, **settings)


def test_a_temperature_counts_only_with_do_sample(tmp_path):
    assert defaults(tmp_path, temperature=0.7).temperature == 0


def test_older_checkpoints_keep_generation_settings_in_their_config(tmp_path):
    checkpoint = edited("tiny/llama", tmp_path, {"config.json": {"eos_token_id": 2, "do_sample": True}})
    read = GenerationDefaults.read(checkpoint)
    assert (read.eos_ids, read.temperature, read.top_k) == ({2}, 1, 50)


@pytest.mark.parametrize(
    ("key", "value"),
    [("num_beams", 4), ("min_p", 0.1), ("top_p", 2), ("repetition_penalty", 0), ("eos_token_id", "</s>")],
)
def test_a_generation_setting_that_cannot_be_honoured_is_refused_by_name(key, value, tmp_path):
    with pytest.raises(CheckpointError, match=key):
        defaults(tmp_path, **{key: value})


@pytest.mark.parametrize("name", ["modules.json", "tokenizer_config.json", "adapter_config.json"])
async def test_a_file_out_of_reach_is_not_taken_for_absent(tiny_bert, tmp_path, name):
    folder = shutil.copytree(tiny_bert, tmp_path / "model")
    (folder / name).unlink(missing_ok=True)
    (folder / name).symlink_to(name)  # Unlike a folder's permissions, a loop stops root too.
    with pytest.raises(CheckpointError, match=f"cannot read .*{name}"):
        await Embedder.load(folder, device="cpu")
