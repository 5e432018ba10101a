"""Layers with PyTorch's weight names, layouts and defaults."""

from asyncgrad.nn.conv import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AdaptiveMaxPool1d,
    AdaptiveMaxPool2d,
    AvgPool1d,
    AvgPool2d,
    BatchNorm1d,
    BatchNorm2d,
    Conv1d,
    Conv2d,
    MaxPool1d,
    MaxPool2d,
)
from asyncgrad.nn.layers import Embedding, GroupNorm, LayerNorm, Linear, RMSNorm, Sequential
from asyncgrad.nn.module import Module, parameter
from asyncgrad.nn.paged import KVCache

__all__ = [
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d",
    "AvgPool1d",
    "AvgPool2d",
    "BatchNorm1d",
    "BatchNorm2d",
    "Conv1d",
    "Conv2d",
    "Embedding",
    "GroupNorm",
    "KVCache",
    "LayerNorm",
    "Linear",
    "MaxPool1d",
    "MaxPool2d",
    "Module",
    "RMSNorm",
    "Sequential",
    "parameter",
]
