"""Layers with PyTorch's weight names, layouts and defaults."""

from asyncgrad.nn.layers import Embedding, LayerNorm, Linear, RMSNorm
from asyncgrad.nn.module import Module, parameter
from asyncgrad.nn.paged import KVCache

__all__ = ["Embedding", "KVCache", "LayerNorm", "Linear", "Module", "RMSNorm", "parameter"]
