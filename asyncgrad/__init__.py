"""A minimal, async-first inference runtime. Names are imported on first use, so importing this is instant."""

from importlib import import_module
from typing import TYPE_CHECKING

from asyncgrad.errors import (
    AsyncgradError,
    CheckpointError,
    ClosedError,
    CompileError,
    DeviceError,
    DeviceLostError,
    InputError,
    InputTypeError,
    MissingExtraError,
    OutOfMemoryError,
    OutOfRangeError,
    OverloadedError,
    ShapeError,
    UnsupportedError,
    UsageError,
)

if TYPE_CHECKING:
    from asyncgrad import nn
    from asyncgrad.checkpoint.weights import load_safetensors
    from asyncgrad.device import Device
    from asyncgrad.tasks.embedder import Embedder
    from asyncgrad.tasks.generator import Completion, Generator, Stream
    from asyncgrad.tasks.image_classifier import ImageClassifier
    from asyncgrad.tasks.labels import Label
    from asyncgrad.tasks.reranker import Reranker
    from asyncgrad.tasks.text_classifier import TextClassifier
    from asyncgrad.tensor import Tensor

__all__ = [
    "AsyncgradError",
    "CheckpointError",
    "ClosedError",
    "CompileError",
    "Completion",
    "Device",
    "DeviceError",
    "DeviceLostError",
    "Embedder",
    "Generator",
    "ImageClassifier",
    "InputError",
    "InputTypeError",
    "Label",
    "MissingExtraError",
    "OutOfMemoryError",
    "OutOfRangeError",
    "OverloadedError",
    "Reranker",
    "ShapeError",
    "Stream",
    "Tensor",
    "TextClassifier",
    "UnsupportedError",
    "UsageError",
    "load_safetensors",
    "nn",
]

_HOMES = {
    "Completion": "tasks.generator",
    "Device": "device",
    "Embedder": "tasks.embedder",
    "Generator": "tasks.generator",
    "ImageClassifier": "tasks.image_classifier",
    "Label": "tasks.labels",
    "Reranker": "tasks.reranker",
    "Stream": "tasks.generator",
    "Tensor": "tensor",
    "TextClassifier": "tasks.text_classifier",
    "load_safetensors": "checkpoint.weights",
}

if not TYPE_CHECKING:  # Type checkers would otherwise accept any name.

    def __getattr__(name: str) -> object:
        if name == "nn":
            return import_module("asyncgrad.nn")
        if name not in _HOMES:
            raise AttributeError(f"module 'asyncgrad' has no attribute {name!r}")
        return getattr(import_module(f"asyncgrad.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
