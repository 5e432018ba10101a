"""Read what scripts/make_references.py stored, and lay out checkpoints for tests."""

import json
import shutil
from functools import cache
from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download

from asyncgrad.checkpoint.source import find_checkpoint
from asyncgrad.tasks.tokenizer import Tokenizer

REFERENCES = Path(__file__).parent
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"


def reference(name):
    return json.loads((REFERENCES / f"{name}.json").read_text(encoding="utf-8"))


@cache
def without_weights(model):
    """The settings and tokenizer files of a Hub model, or of a stored one such as tiny/llama."""
    if model.startswith("tiny/"):
        return find_checkpoint(REFERENCES / model)
    wanted, exports = ["*.json", "*.txt", "*.jinja"], ["onnx/*", "openvino/*"]
    commit = Path(hf_hub_download(model, "config.json")).parent.name
    folder = snapshot_download(model, revision=commit, allow_patterns=wanted, ignore_patterns=exports)
    return find_checkpoint(folder)


@cache
def tokenizer_of(model):
    return Tokenizer.load(without_weights(model))


def resaved(name, original, folder):
    """Fill `folder` with the settings in resaved/`name`, and the weights and vocabulary in `original`."""
    shutil.copytree(REFERENCES / "resaved" / name, folder, dirs_exist_ok=True)
    for file in ("model.safetensors", "tokenizer.json"):
        if (original / file).exists():
            (folder / file).symlink_to(original / file)
    return folder


def edited(model, folder, changes):
    """A copy, less weights. A dict in `changes` updates a file, None deletes it, others replace it."""
    large = shutil.ignore_patterns("*.safetensors")
    shutil.copytree(without_weights(model).folder, folder, ignore=large, dirs_exist_ok=True)
    for name, change in changes.items():
        path = folder / name
        if change is None:
            path.unlink()
            continue
        if isinstance(change, dict) and path.exists():
            change = json.loads(path.read_bytes()) | change
        path.parent.mkdir(exist_ok=True)
        path.write_text(change if isinstance(change, str) else json.dumps(change), encoding="utf-8")
    return find_checkpoint(folder)
