"""Build a tokenizer from a checkpoint's files, as transformers' AutoTokenizer does."""

from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from asyncgrad.checkpoint.config import exists, read_json, read_text
from asyncgrad.checkpoint.vocabulary import TokenizerSettings
from asyncgrad.errors import CheckpointError

QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def build_tokenizer(folder: Path, settings: TokenizerSettings, lowercase: bool) -> Any:
    """A `tokenizers.Tokenizer`. This blocks."""
    backend = _read_vocabulary(folder, settings)
    _set_splitting(backend, settings)
    if lowercase:
        steps = [normalizers.Lowercase(), backend.normalizer]
        backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    added = settings.added_tokens + [t for t in settings.special_tokens if t["content"] not in known]
    backend.add_tokens([tokenizers.AddedToken(**token) for token in added])
    backend.encode_special_tokens = settings.config.get("split_special_tokens", False)
    _set_framing(backend, settings, from_json=exists(folder / "tokenizer.json"))
    return backend


def _read_vocabulary(folder: Path, settings: TokenizerSettings) -> Any:
    # The library's own file readers refuse a byte-order mark, or take it for part of a token.
    def lines(name: str) -> list[str]:
        return read_text(folder / name).removesuffix("\n").split("\n")

    if exists(folder / "tokenizer.json"):
        return tokenizers.Tokenizer.from_str(read_text(folder / "tokenizer.json"))
    if settings.family in ("Bert", "MPNet") and exists(folder / "vocab.txt"):
        ids = {token: token_id for token_id, token in enumerate(lines("vocab.txt"))}
        if (unknown := settings.named_tokens["unk_token"]) not in ids:
            raise CheckpointError(f"{folder / 'vocab.txt'} has no {unknown}; download or save it again")
        return tokenizers.Tokenizer(models.WordPiece(ids, unk_token=unknown))
    if settings.family in ("GPT2", "Roberta", "Qwen2") and exists(folder / "vocab.json"):
        rules = [line.partition(" ") for line in lines("merges.txt") if not line.startswith("#version")]
        merges = [(left, right) for left, _, right in rules if left]
        return tokenizers.Tokenizer(models.BPE(read_json(folder / "vocab.json"), merges))
    raise CheckpointError(
        f"{folder} has no tokenizer.json; write one with AutoTokenizer's save_pretrained() in transformers"
    )


def _set_splitting(backend: Any, settings: TokenizerSettings) -> None:
    """For the families that it knows, transformers builds these steps anew and ignores tokenizer.json's."""
    config, family = settings.config, settings.family
    prefix_space = config.get("add_prefix_space", family in ("XLMRoberta", "Llama"))
    if family in ("Bert", "MPNet"):
        backend.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=config.get("tokenize_chinese_chars", True),
            strip_accents=config.get("strip_accents"),
            lowercase=config.get("do_lower_case", True),
        )
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    elif family in ("GPT2", "Roberta"):
        backend.normalizer, backend.decoder = None, decoders.ByteLevel()
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
    elif family == "Qwen2":
        backend.normalizer, backend.decoder = normalizers.NFC(), decoders.ByteLevel()
        words = pre_tokenizers.Split(tokenizers.Regex(QWEN_WORDS), behavior="isolated")
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    elif family == "XLMRoberta":
        scheme = "always" if prefix_space else "never"
        given = backend.normalizer
        steps: Any = given if isinstance(given, normalizers.Sequence) else [given]
        backend.normalizer = next((step for step in steps if isinstance(step, normalizers.Precompiled)), None)
        marks = pre_tokenizers.Metaspace(prepend_scheme=scheme)
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), marks])
        backend.decoder = decoders.Metaspace(prepend_scheme=scheme)
    elif family == "Llama" and "ByteLevel" not in f"{backend.pre_tokenizer} {backend.decoder}":
        scheme = ("always" if config.get("legacy") else "first") if prefix_space else "never"
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        joins = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence([*joins, decoders.Strip(" ", left=int(prefix_space))])


def _set_framing(backend: Any, settings: TokenizerSettings, from_json: bool) -> None:
    """Choose the special tokens that go around a text or a pair."""
    named = settings.named_tokens

    def token(name: str) -> tuple[str, int]:
        return named[name], backend.token_to_id(named[name])

    if settings.family == "Bert":
        backend.post_processor = processors.BertProcessing(token("sep_token"), token("cls_token"))
    elif settings.family in ("MPNet", "Roberta"):
        backend.post_processor = processors.RobertaProcessing(token("sep_token"), token("cls_token"))
    elif settings.family == "XLMRoberta":
        backend.post_processor = processors.RobertaProcessing(token("eos_token"), token("bos_token"))
    elif backend.post_processor is None:
        before, after = (
            [token(name)] if not from_json and settings.config.get(f"add_{name}") and name in named else []
            for name in ("bos_token", "eos_token")
        )
        first, second = (
            [f"{piece}:{type_id}" for piece in (*dict(before), text, *dict(after))]
            for type_id, text in enumerate(("$A", "$B"))
        )
        backend.post_processor = processors.TemplateProcessing(first, first + second, before + after)
