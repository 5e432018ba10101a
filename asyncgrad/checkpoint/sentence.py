"""What sentence-transformers does around an encoder: length limit, prompts, pooling and what follows it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from asyncgrad.checkpoint.config import Config
from asyncgrad.checkpoint.hub import read_modules
from asyncgrad.checkpoint.source import Checkpoint, inside
from asyncgrad.errors import CheckpointError, UnsupportedError

# Each mode with its flag in the older layout, in the order in which flagged modes are concatenated.
POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
ACTIVATIONS = ("Identity", "Tanh", "Sigmoid", "ReLU", "GELU", "SiLU")
PADDED_POSITIONS = ("roberta", "xlm-roberta", "camembert", "mpnet")  # Positions start after the padding id.
NO_LIMIT = 2**31 - 1


@dataclass(frozen=True)
class Dense:
    """A linear layer, stored in `folder` as linear.weight and linear.bias, and then an activation."""

    folder: Path
    in_features: int
    out_features: int
    bias: bool
    activation: str  # One of ACTIVATIONS, in lower case.


@dataclass(frozen=True)
class Normalize:
    """Scaling to unit length."""


@dataclass(frozen=True)
class SentenceSettings:
    pooling: tuple[str, ...]  # Keys of POOLING_FLAGS, whose results are concatenated in this order.
    include_prompt: bool
    modules: tuple[Dense | Normalize, ...]
    max_length: int
    do_lower_case: bool
    prompts: Mapping[str, str]
    default_prompt_name: str | None
    truncate_dim: int | None
    activation: str  # What CrossEncoder applies to the logits: one of ACTIVATIONS, in lower case.

    @classmethod
    def read(cls, checkpoint: Checkpoint, kind: str | None = "SentenceTransformer") -> "SentenceSettings":
        """As the class named `kind` reads them. None stands for transformers, which ignores them all."""
        entries = read_modules(checkpoint.folder) if kind else []
        # Without modules.json, or if another class saved them, the library ignores its other files too.
        model = checkpoint.read("config_sentence_transformers.json") if entries else Config({})
        if model.choice("model_type", "SentenceTransformer", "CrossEncoder") != kind:
            entries, model = [], Config({})
        encoder = _encoder_settings(checkpoint) if entries else Config({})
        pooling, modules = _modules(checkpoint, entries)
        prompts = {name: str(text) for name, text in model.section("prompts").items()}
        default_prompt_name = model.get("default_prompt_name")
        if default_prompt_name not in (None, *prompts):
            raise model.invalid("default_prompt_name", f"one of its prompts, {list(prompts)}")
        return cls(
            pooling=_default_pooling(checkpoint.config) if pooling is None else _pooling_modes(pooling),
            include_prompt=pooling is None or pooling.choice("include_prompt", True, False),
            modules=modules,
            max_length=_max_length(checkpoint, encoder),
            do_lower_case=encoder.choice("do_lower_case", False, True),
            prompts=prompts,
            default_prompt_name=default_prompt_name,
            truncate_dim=model.size("truncate_dim") if "truncate_dim" in model else None,
            activation=_score_activation(checkpoint.config, model),
        )


def _encoder_settings(checkpoint: Checkpoint) -> Config:
    # The first releases named this file after the architecture.
    names = sorted(path.name for path in checkpoint.folder.glob("sentence_*_config.json"))
    config = (
        checkpoint.read("sentence_bert_config.json") or checkpoint.read(names[0]) if names else Config({})
    )
    config.choice("transformer_task", "feature-extraction", "sequence-classification")
    config.choice("module_output_name", "token_embeddings", "scores")
    modalities = config.section("modality_config")
    modalities.choice("message", None)
    modalities.section("text").choice("method", "forward")
    modalities.section("text").choice("method_output_name", "last_hidden_state", "logits")
    for key in ("query_length", "document_length", "query_expansion", "tokenizer_name_or_path"):
        config.choice(key, None)
    for key in ("model", "tokenizer", "config", "processor", "processing"):
        config.choice(f"{key}_args", None, {})
        config.choice(f"{key}_kwargs", None, {})
    return config


def _modules(
    checkpoint: Checkpoint, entries: list[Config]
) -> tuple[Config | None, tuple[Dense | Normalize, ...]]:
    """The pooling module's settings, and the modules after it."""
    pooling: Config | None = None
    modules: list[Dense | Normalize] = []
    for position, entry in enumerate(entries):
        package, _, kind = str(entry["type"]).rpartition(".")
        folder = inside(checkpoint.folder, entry.get("path", ""), entry.origin)
        match package.partition(".")[0], kind, position:
            case "sentence_transformers", "Transformer", 0:
                entry.choice("path", "", ".")
            case "sentence_transformers", "Pooling", 1:
                pooling = Config.read(folder / "config.json")
                if not pooling:
                    raise CheckpointError(f"{pooling.origin} is missing or empty; download the model again")
            case "sentence_transformers", "Dense", _ if pooling:
                config = _vector_module(folder)
                config.choice("use_residual", False)
                sizes = config.size("in_features"), config.size("out_features")
                activation = _activation(config, "activation_function") or "tanh"
                modules.append(Dense(folder, *sizes, config.choice("bias", True, False), activation))
            case "sentence_transformers", "Normalize", _ if pooling:
                _vector_module(folder)
                modules.append(Normalize())
            case _:
                raise UnsupportedError(
                    f"module {position} of {checkpoint.name} is {entry['type']}, which is not supported "
                    "there; use a model made of Transformer, then Pooling, then any Dense and Normalize"
                )
    return pooling, tuple(modules)


def _vector_module(folder: Path) -> Config:
    config = Config.read(folder / "config.json")
    config.choice("module_input_name", "sentence_embedding")
    config.choice("module_output_name", "sentence_embedding")
    return config


def _pooling_modes(config: Config) -> tuple[str, ...]:
    flagged = [mode for mode, flag in POOLING_FLAGS.items() if config.get(flag)]
    named = config.get("pooling_mode") or flagged or "mean"
    modes = tuple(map(str, named if isinstance(named, list) else [named]))
    if not set(modes) <= set(POOLING_FLAGS):
        raise config.unsupported("pooling_mode", *POOLING_FLAGS)
    return modes


def _default_pooling(config: Config) -> tuple[str, ...]:
    causal = any(str(name).endswith("ForCausalLM") for name in config.get("architectures", []))
    return ("lasttoken",) if causal and config.get("is_causal", True) else ("mean",)


def _max_length(checkpoint: Checkpoint, encoder: Config) -> int:
    config = checkpoint.config
    kind = config.get("model_type")
    usual = 512 if kind in ("bert", "distilbert", *PADDED_POSITIONS) else NO_LIMIT
    positions = config.size("max_position_embeddings", "n_positions", default=usual)
    if kind in PADDED_POSITIONS:
        positions -= 2 if kind == "mpnet" else int(config.number("pad_token_id", 1)) + 1
    tokenizer = checkpoint.read("tokenizer_config.json")
    key = "model_max_length" if "model_max_length" in tokenizer else "max_len"
    limit = tokenizer.number(key, NO_LIMIT, most=float("inf"))  # One with no limit stores 1e30.
    length = min(encoder.size("max_seq_length", default=int(min(limit, NO_LIMIT))), positions)
    if not 0 < length < NO_LIMIT:
        raise config.invalid("max_position_embeddings", "the most tokens that the model takes")
    return length


def _score_activation(config: Config, model: Config) -> str:
    return (
        _activation(model, "activation_fn")
        or _activation(config.section("sentence_transformers"), "activation_fn")
        or _activation(config, "sbert_ce_default_activation_function")
        or ("sigmoid" if config.label_count == 1 else "identity")
    )


def _activation(config: Config, key: str) -> str | None:
    if key not in config:
        return None
    package, _, name = str(config[key]).rpartition(".")
    if not package.startswith("torch.nn") or name not in ACTIVATIONS:
        raise config.unsupported(key, *(f"torch.nn.{name}" for name in ACTIVATIONS))
    return name.lower()
