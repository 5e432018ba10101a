"""Lay out tiny text checkpoints with seeded weights, so that only their expected outputs are stored."""

import json
import zlib
from pathlib import Path
from string import ascii_lowercase, digits

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

TOKENIZERS = Path(__file__).parent / "tiny"
CHARACTERS = ascii_lowercase + digits + ".,:?"
ROBERTA_TOKENS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]


def seeded(name, shape):
    """Large enough that every weight matters. RandomState's stream never changes between releases."""
    values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    if len(shape) == 1:
        return (0.2 * values + name.endswith("weight")).astype(np.float32)
    return (values * 1.2 / shape[1] ** 0.5).astype(np.float32)


def weights_of(shapes):
    """`shapes` has one entry for all the layers, with * for the layer's number."""
    names = {name.replace("*", str(layer)): shape for name, shape in shapes.items() for layer in range(2)}
    return {name: seeded(name, shape) for name, shape in names.items()}


def long_prompt(length):
    return np.random.RandomState(0).randint(3, 256, length).tolist()


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".safetensors"):
            save_file(content, folder / name, {"format": "pt"})
        else:
            (folder / name).write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return folder


def write_checkpoint(folder, config, weights):
    files = {"config.json": config, "model.safetensors": weights}
    return write_files(folder, files | _tokenizer_files(config["model_type"]))


def _tokenizer_files(model_type):
    pieces = [*CHARACTERS, *(f"##{character}" for character in CHARACTERS), "the", "cat"]
    match model_type:
        case "bert" | "distilbert":
            return {"vocab.txt": "\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *pieces])}
        case "mpnet":
            return {"vocab.txt": "\n".join([*ROBERTA_TOKENS, "[UNK]", *pieces])}
        case "roberta" | "gpt2":
            special = ROBERTA_TOKENS if model_type == "roberta" else ["<|endoftext|>"]
            tokens = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet()), "th", "the"]
            ids = {token: token_id for token_id, token in enumerate(tokens)}
            return {"vocab.json": ids, "merges.txt": "#version: 0.2\nt h\nth e\n"}
        case "xlm-roberta":
            scores = [(token, -1.0) for token in [*ROBERTA_TOKENS, "▁", "▁the", *CHARACTERS]]
            return {"tokenizer.json": Tokenizer(models.Unigram(scores, 3)).to_str()}
    stored = TOKENIZERS / ("llama" if model_type == "llama" else "qwen2")
    return {file.name: file.read_text("utf-8") for file in stored.glob("tokenizer*")}
