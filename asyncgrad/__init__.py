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
    from asyncgrad.contraction import einsum
    from asyncgrad.convolution import conv1d, conv2d
    from asyncgrad.creation import arange, eye, full, full_like, linspace, ones, ones_like, zeros, zeros_like
    from asyncgrad.device import Device
    from asyncgrad.functional import (
        cat,
        concatenate,
        layer_norm,
        matmul,
        maximum,
        minimum,
        normalize,
        pad,
        rms_norm,
        scaled_dot_product_attention,
        sort,
        stack,
        where,
    )
    from asyncgrad.interop import from_wgpu, to_wgpu, wgsl_kernel
    from asyncgrad.pooling import (
        adaptive_avg_pool1d,
        adaptive_avg_pool2d,
        adaptive_max_pool1d,
        adaptive_max_pool2d,
        avg_pool1d,
        avg_pool2d,
        max_pool1d,
        max_pool2d,
    )
    from asyncgrad.tasks.decoding.sequence import Completion
    from asyncgrad.tasks.decoding.stream import Stream
    from asyncgrad.tasks.embedder import Embedder
    from asyncgrad.tasks.generator import Generator
    from asyncgrad.tasks.image_classifier import ImageClassifier
    from asyncgrad.tasks.labels import Label
    from asyncgrad.tasks.reranker import Reranker
    from asyncgrad.tasks.text_classifier import TextClassifier
    from asyncgrad.tasks.transcriber import Segment, Transcriber, Transcript
    from asyncgrad.tensor import Tensor
    from asyncgrad.tracing import jit

__version__ = "0.2.0"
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
    "Segment",
    "ShapeError",
    "Stream",
    "Tensor",
    "TextClassifier",
    "Transcriber",
    "Transcript",
    "UnsupportedError",
    "UsageError",
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "arange",
    "avg_pool1d",
    "avg_pool2d",
    "cat",
    "concatenate",
    "conv1d",
    "conv2d",
    "einsum",
    "eye",
    "from_wgpu",
    "full",
    "full_like",
    "jit",
    "layer_norm",
    "linspace",
    "load_safetensors",
    "matmul",
    "max_pool1d",
    "max_pool2d",
    "maximum",
    "minimum",
    "nn",
    "normalize",
    "ones",
    "ones_like",
    "pad",
    "rms_norm",
    "scaled_dot_product_attention",
    "sort",
    "stack",
    "to_wgpu",
    "wgsl_kernel",
    "where",
    "zeros",
    "zeros_like",
]

_NAMES_IN = {
    "checkpoint.weights": ["load_safetensors"],
    "contraction": ["einsum"],
    "convolution": ["conv1d", "conv2d"],
    "creation": [
        "arange", "eye", "full", "full_like", "linspace", "ones", "ones_like", "zeros", "zeros_like",
    ],
    "device": ["Device"],
    "functional": [
        "cat", "concatenate", "layer_norm", "matmul", "maximum", "minimum", "normalize", "pad", "rms_norm",
        "scaled_dot_product_attention", "sort", "stack", "where",
    ],
    "interop": ["from_wgpu", "to_wgpu", "wgsl_kernel"],
    "pooling": [
        "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_max_pool1d", "adaptive_max_pool2d",
        "avg_pool1d", "avg_pool2d", "max_pool1d", "max_pool2d",
    ],
    "tasks.embedder": ["Embedder"],
    "tasks.decoding.sequence": ["Completion"],
    "tasks.decoding.stream": ["Stream"],
    "tasks.generator": ["Generator"],
    "tasks.image_classifier": ["ImageClassifier"],
    "tasks.labels": ["Label"],
    "tasks.reranker": ["Reranker"],
    "tasks.text_classifier": ["TextClassifier"],
    "tasks.transcriber": ["Segment", "Transcriber", "Transcript"],
    "tensor": ["Tensor"],
    "tracing": ["jit"],
}  # fmt: skip
_HOMES = {name: module for module, names in _NAMES_IN.items() for name in names}

if not TYPE_CHECKING:  # Type checkers would otherwise accept any name.

    def __getattr__(name: str) -> object:
        if name == "nn":
            return import_module("asyncgrad.nn")
        if name not in _HOMES:
            raise AttributeError(f"module 'asyncgrad' has no attribute {name!r}")
        return getattr(import_module(f"asyncgrad.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
