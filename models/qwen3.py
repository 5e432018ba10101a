"""Qwen3: Llama with a norm on each head's query and key, and Qwen2's sliding windows."""

from asyncgrad.checkpoint.config import Config
from asyncgrad.tensor import Tensor

from . import llama, qwen2


class Attention(llama.Attention):
    sliding_window = staticmethod(qwen2.sliding_window)

    def __init__(self, config: Config, number: int, kv_heads: int, size: int) -> None:
        super().__init__(config, number, kv_heads, size)
        self.q_norm, self.k_norm = llama.norm(config, size), llama.norm(config, size)

    def project(self, x: Tensor) -> list[Tensor]:
        q, k, v = super().project(x)
        return [self.q_norm(q), self.k_norm(k), v]


class Decoder(llama.Decoder):
    attention = Attention
    default_context = 32768
    default_head_size = 128
