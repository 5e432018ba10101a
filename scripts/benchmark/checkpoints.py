"""Checkpoints with the real shapes and tokenizers, and random weights, so that no weights are downloaded."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import hf_hub_download

from asyncgrad.checkpoint.hub import cap_timeouts

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MINILM, SMOLLM = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
RESNET, VIT, WHISPER = "microsoft/resnet-50", "google/vit-base-patch16-224", "openai/whisper-tiny"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
FILES = {  # besides config.json
    MINILM: (*TOKENIZER, "modules.json", "sentence_bert_config.json", "1_Pooling/config.json"),
    RERANKER: TOKENIZER,
    SMOLLM: (*TOKENIZER, "generation_config.json"),
    RESNET: ("preprocessor_config.json",),
    VIT: ("preprocessor_config.json",),
    WHISPER: (*TOKENIZER, "generation_config.json", "preprocessor_config.json"),
}
# Each model's source of settings and tokenizer, and its class in transformers.
MODELS = {
    "minilm": (MINILM, "BertModel"),
    "bert-base": (MINILM, "BertModel"),
    "reranker": (RERANKER, "BertForSequenceClassification"),
    "classifier": (RERANKER, "BertForSequenceClassification"),
    "135m": (SMOLLM, "LlamaForCausalLM"),
    "1b": (SMOLLM, "LlamaForCausalLM"),
    "resnet": (RESNET, "ResNetForImageClassification"),
    "vit": (VIT, "ViTForImageClassification"),
    "whisper": (WHISPER, "WhisperForConditionalGeneration"),
}
SHAPES: dict[str, dict[str, Any]] = {
    "bert-base": {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12},
    "classifier": {"num_labels": 3},
    "1b": {  # Llama-3.2-1B
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "vocab_size": 128256,
    },
}
SMALL_SHAPES: dict[str, dict[str, Any]] = {
    "1b": {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 8},
    "resnet": {"depths": [1, 2, 1, 1]},
    "whisper": {"encoder_layers": 1, "decoder_layers": 1},
}
TRANSCRIPT_TOKENS = 96  # about what 30 seconds of speech come to


def fetch(source: str, tokenizers: Path) -> Path:
    """The folder of a model's settings and tokenizer. Only missing files are downloaded."""
    cap_timeouts()
    folder = tokenizers / source.split("/")[1]
    for name in ("config.json", *FILES[source]):
        if not (path := folder / name).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(hf_hub_download(source, name), path)
    return folder


def make(name: str, work: Path, tokenizers: Path, small: bool) -> Path:
    """The model's folder under `work`, made on first use."""
    folder = work / name
    if folder.exists():
        return folder
    source, architecture = MODELS[name]
    settings = fetch(source, tokenizers)
    shape = SHAPES.get(name, {}) | (SMALL_SHAPES.get(name, {"num_hidden_layers": 2}) if small else {})
    config = transformers.AutoConfig.from_pretrained(settings, **shape)
    torch.manual_seed(0)
    with torch.device(DEVICE), torch.no_grad():
        model = getattr(transformers, architecture)(config)
        randomise(model)

    draft = work / f"{name}.partial"  # an interrupted run must leave nothing that looks finished
    model.to(torch.bfloat16 if source == SMOLLM else torch.float32).save_pretrained(draft)
    shutil.copytree(settings, draft, dirs_exist_ok=True, copy_function=shutil.copyfile)
    config.save_pretrained(draft)
    if name == "1b":
        grow_vocabulary(draft / "tokenizer.json", config.vocab_size)
    if name == "bert-base":
        update(draft / "1_Pooling" / "config.json", word_embedding_dimension=config.hidden_size)
        update(draft / "sentence_bert_config.json", max_seq_length=512)
    return draft.rename(folder)


def randomise(model: Any) -> None:
    """Improves on the default initialisation, whose zero biases hide faults and whose decoders repeat."""
    decodes = model.config.model_type in ("llama", "whisper")
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            weight += 0.02 * torch.randn_like(weight)
        elif decodes:
            weight.normal_(std=1 if "embed_" in name else weight[0].numel() ** -0.5)
        # Damped residual branches keep activations within f16, and keep rounding errors from growing.
        if name.endswith(("o_proj.weight", "out_proj.weight", "layer.2.normalization.weight")):
            weight *= 0.3
        # With tied embeddings a token predicts itself, unless the last norm flips signs. Logits get std 3.
        if name in ("model.norm.weight", "model.decoder.layer_norm.weight"):
            weight.normal_(std=3 * len(weight) ** -0.5)
    if model.config.model_type == "whisper":
        decoder = model.model.decoder
        tokens, end = decoder.embed_tokens.weight, model.config.eos_token_id
        tokens[end + 1 :] *= 0.1  # text outweighs timestamps, so the clip is one segment
        # Late positions point at the end token, so the transcript has a natural length.
        tokens[end].normal_()
        decoder.embed_positions.weight[TRANSCRIPT_TOKENS:] = (
            8 * tokens[end] * decoder.layer_norm.weight.sign()
        )


def grow_vocabulary(path: Path, size: int) -> None:
    """Gives every token id some text, so that streaming has the usual work to do."""
    model = json.loads(path.read_bytes())["model"]
    model["vocab"] |= {f"Ġword{index}": index for index in range(len(model["vocab"]), size)}
    update(path, model=model)


def update(path: Path, **values: object) -> None:
    path.write_text(json.dumps(json.loads(path.read_bytes()) | values))
