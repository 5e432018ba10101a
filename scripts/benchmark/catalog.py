"""Every job by name. A size maps to its target: the least ratio of the peer's time to ours."""

import importlib
from collections.abc import AsyncGenerator
from typing import Any

from .timing import Row

MINILM = {(1, 16): 4, (32, 128): 2}
RESNET = {1: 3, 32: 2}
CORE = ["decode", "embed"]
# Functions go by name, so that listing the jobs imports neither PyTorch nor asyncgrad.
JOBS: dict[str, tuple[Any, ...]] = {
    "decode": ("decoding.decode", "135m"),
    "embed": ("encoding.embed", "minilm", MINILM),
    "resnet": ("encoding.classify", "resnet", RESNET),
    "decode-1b": ("decoding.decode", "1b"),
    "decode-f16": ("decoding.decode", "135m", "float16"),
    "embed-f16": ("encoding.embed", "minilm", MINILM, "float16"),
    "resnet-f16": ("encoding.classify", "resnet", RESNET, "float16"),
    "decode-1b-f16": ("decoding.decode", "1b", "float16"),
    "prefill": ("decoding.prefill", "135m"),
    "prefill-1b": ("decoding.prefill", "1b"),
    "long-context": ("decoding.long_context",),
    "sampling": ("decoding.sampling",),
    "int4": ("decoding.int4",),
    "embed-text": ("encoding.embed", "minilm", dict.fromkeys(MINILM), None, True),
    "resnet-files": ("encoding.classify", "resnet", dict.fromkeys(RESNET), None, True),
    "corpus": ("encoding.corpus",),
    "rerank": ("scoring.rerank",),
    "classify-text": ("scoring.classify",),
    "embed-odd": ("encoding.embed", "minilm", dict.fromkeys([(3, 77), (100, 77)])),
    "bert-base": ("encoding.embed", "bert-base", dict.fromkeys([(3, 500), (100, 77)])),
    "resnet-odd": ("encoding.classify", "resnet", dict.fromkeys([3, 100])),
    "vit": ("encoding.classify", "vit", dict.fromkeys([1, 32])),
    "whisper": ("decoding.whisper",),
    "callers": ("serving.callers",),
    "streams": ("serving.streams",),
    "second-turn": ("serving.second_turn",),
    "steady": ("serving.steady",),
    "attention-memory": ("serving.attention_memory",),
    "heartbeat": ("processes.heartbeat",),
    "heartbeat-cpu": ("processes.heartbeat", "cpu"),
    "weights": ("processes.weights",),
    "startup": ("processes.startup",),
    "cli-embed": ("commands.embed",),
    "cli-generate": ("commands.generate",),
    "cli-rerank": ("commands.rerank",),
    "cli-classify": ("commands.classify",),
    "cli-transcribe": ("commands.transcribe",),
    "cpu-embed": ("encoding.on_cpu",),
    "cpu-decode": ("decoding.on_cpu",),
}


def start(name: str, bench: object) -> AsyncGenerator[Row, None]:
    function, *arguments = JOBS[name]
    module, function = function.split(".")
    return getattr(importlib.import_module(f".{module}", __package__), function)(bench, *arguments)
