"""Which kind of tokenizer a checkpoint has, and its special tokens, gathered as transformers 5 does."""

from dataclasses import dataclass
from typing import Any

from asyncgrad.checkpoint.config import Config, exists
from asyncgrad.checkpoint.source import Checkpoint

Token = dict[str, Any]  # The content of an added token, and how it is matched.
TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")

# A family is the name of a transformers class, less "Tokenizer".
FAMILY_OF_MODEL = {
    "bert": "Bert",
    "distilbert": "DistilBert",
    "gpt2": "GPT2",
    "mpnet": "MPNet",
    "qwen2": "Qwen2",
    "qwen3": "Qwen2",
    "roberta": "Roberta",
    "whisper": "Whisper",
    "xlm-roberta": "XLMRoberta",
}
BUILT_LIKE = {"DistilBert": "Bert", "Whisper": "GPT2"}  # Whisper's only ever decodes.
_END = "<|endoftext|>"
_LLAMA = {"bos": "<s>", "eos": "</s>", "unk": "<unk>"}
_ROBERTA = {**_LLAMA, "sep": "</s>", "cls": "<s>", "pad": "<pad>", "mask": "<mask>"}
DEFAULT_TOKENS = {
    "Bert": {"unk": "[UNK]", "sep": "[SEP]", "pad": "[PAD]", "cls": "[CLS]", "mask": "[MASK]"},
    "GPT2": {"bos": _END, "eos": _END, "unk": _END},
    "Llama": _LLAMA,
    "MPNet": {**_ROBERTA, "unk": "[UNK]"},
    "Qwen2": {"eos": _END, "unk": _END, "pad": _END},
    "Roberta": _ROBERTA,
    "XLMRoberta": _ROBERTA,
}
WITH_TYPE_IDS = ("Bert", "Electra", "MobileBert", "SqueezeBert")
ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")


@dataclass(frozen=True)
class TokenizerSettings:
    config: Config
    gives_type_ids: bool  # If not, both texts of a pair have type 0.
    family: str  # One that is not in DEFAULT_TOKENS is defined by its tokenizer.json alone.
    named_tokens: dict[str, str]
    added_tokens: list[Token]  # In the order of their ids. These override tokenizer.json's.
    special_tokens: list[Token]  # To be added where they are not yet.

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "TokenizerSettings":
        config = checkpoint.read("tokenizer_config.json")
        config.choice("fast_tokenizer_files", None)
        declared = _declared_family(checkpoint.config, config)
        family = BUILT_LIKE.get(declared, declared)
        inputs = config.get("model_input_names", ["token_type_ids"] if declared in WITH_TYPE_IDS else [])
        defaults = DEFAULT_TOKENS.get(family, {})
        listed = config.section("added_tokens_decoder")
        older = {} if listed else checkpoint.read("special_tokens_map.json")
        given = {**config, **older}
        named: dict[str, Token] = {}
        for role in ROLES:
            key = f"{role}_token"
            if value := given.get(key, None if key in config.nulls else defaults.get(role)):
                named[key] = _token(value, config) | {"special": True}
        extra = given.get("extra_special_tokens") or given.get("additional_special_tokens") or []
        extra = [*(extra.values() if isinstance(extra, dict) else extra)]
        # Any other key such as "image_token" names one too.
        extra += [text for key, text in given.items() if key.endswith("_token") and isinstance(text, str)]
        special = [*named.values(), *(_token(value, config) | {"special": True} for value in extra)]
        added = [_token(listed[key], config) for key in sorted(listed, key=lambda key: (len(key), key))]
        if not listed and not exists(checkpoint.folder / "tokenizer.json"):
            ids, by_content = checkpoint.read("added_tokens.json"), {t["content"]: t for t in special}
            added = [by_content.get(text, {"content": text}) for text in sorted(ids, key=ids.__getitem__)]
        contents = {key: token["content"] for key, token in named.items()}
        return cls(config, "token_type_ids" in inputs, family, contents, added, special)


def _declared_family(model: Config, tokenizer: Config) -> str:
    usual = FAMILY_OF_MODEL.get(str(model.get("model_type")), "")
    declared = tokenizer.get("tokenizer_class") or model.get("tokenizer_class")
    if not declared or model.get("model_type") == "qwen2":  # Many Qwen2 checkpoints declare the wrong class.
        return usual
    return str(declared).removesuffix("Fast").removesuffix("Tokenizer")


def _token(value: object, config: Config) -> Token:
    token = Config({"content": value} if isinstance(value, str) else value, f"a token in {config.origin}")
    return {"content": token["content"]} | {key: token[key] for key in TOKEN_FIELDS if key in token}
