"""Llama, over the new tokens of many sequences at once."""

import numpy as np

from asyncgrad import nn
from asyncgrad.checkpoint.config import Config
from asyncgrad.functional import concatenate
from asyncgrad.tensor import Tensor

from ._blocks import activation


class Rotary(nn.Module):
    def __init__(self, config: Config, size: int) -> None:
        # transformers 4 keeps the base at the top and the rest in rope_scaling; 5 has rope_parameters.
        rope = config.section("rope_scaling") or config.section("rope_parameters")
        base = rope.number("rope_theta", config.number("rope_theta", 10000))
        for place in (config, rope):
            place.choice("partial_rotary_factor", 1)
        frequencies = 1 / np.float32(base) ** (np.arange(0, size, 2, dtype=np.float32) / size)
        kind = rope.choice("rope_type" if "rope_type" in rope else "type", "default", "linear", "llama3")
        if kind == "linear":
            frequencies /= rope["factor"]
        elif kind == "llama3":  # Slow waves are stretched, fast ones kept, and those between blended.
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            turns = rope.size("original_max_position_embeddings") * frequencies / (2 * np.pi)
            kept = np.clip((turns - low) / (high - low), 0, 1)
            frequencies = (1 - kept) * frequencies / rope["factor"] + kept * frequencies
        self.frequencies = Tensor(
            np.concatenate([-frequencies, frequencies])
        )  # The first half turns backwards.

    def forward(self, positions: Tensor) -> Tensor:
        angles = positions[:, None, None] * self.frequencies
        return concatenate([angles.cos(), angles.sin()], 1)  # (tokens, 2, head_dim)


def rotate(x: Tensor, turns: Tensor) -> Tensor:
    return x * turns[:, :1] + x.swap_halves() * turns[:, 1:]


class Attention(nn.Module):
    def __init__(self, config: Config, number: int, kv_heads: int, size: int) -> None:
        width, heads = config.size("hidden_size"), config.size("num_attention_heads")
        bias = config.choice("attention_bias", False, True)
        self.number, self.size = number, size
        self.q_proj = nn.Linear(width, heads * size, bias)
        self.k_proj = nn.Linear(width, kv_heads * size, bias)
        self.v_proj = nn.Linear(width, kv_heads * size, bias)
        self.o_proj = nn.Linear(heads * size, width, bias)

    def forward(self, x: Tensor, turns: Tensor, cache: nn.KVCache) -> Tensor:
        q, k, v = (
            project(x).reshape(x.shape[0], -1, self.size)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        mixed = cache.attend(self.number, rotate(q, turns), rotate(k, turns), v)  # (tokens, heads, head_dim)
        return self.o_proj(mixed.reshape(x.shape[0], -1))


class MLP(nn.Module):
    def __init__(self, config: Config) -> None:
        width, inner = config.size("hidden_size"), config.size("intermediate_size")
        bias = config.choice("mlp_bias", False, True)
        self.gate_proj, self.up_proj = nn.Linear(width, inner, bias), nn.Linear(width, inner, bias)
        self.down_proj = nn.Linear(inner, width, bias)
        self.activation = activation(config, "hidden_act", "silu")

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.activation(self.gate_proj(x)) * self.up_proj(x))


def norm(config: Config) -> nn.RMSNorm:
    return nn.RMSNorm(config.size("hidden_size"), config.number("rms_norm_eps", 1e-6))


class Layer(nn.Module):
    def __init__(self, config: Config, attention: nn.Module) -> None:
        self.input_layernorm, self.self_attn = norm(config), attention
        self.post_attention_layernorm, self.mlp = norm(config), MLP(config)

    def forward(self, x: Tensor, turns: Tensor, cache: nn.KVCache) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), turns, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Decoder(nn.Module):
    prefix = "model."

    def __init__(self, config: Config) -> None:
        width, heads = config.size("hidden_size"), config.size("num_attention_heads")
        self.vocab_size, self.context = (
            config.size("vocab_size"),
            config.size("max_position_embeddings", default=2048),
        )
        kv_heads, size = (
            config.size("num_key_value_heads", default=heads),
            config.size("head_dim", default=width // heads),
        )
        self.cache_shape = config.size("num_hidden_layers"), kv_heads, size
        self.rotary = Rotary(config, size)
        self.model = nn.Module(
            embed_tokens=nn.Embedding(self.vocab_size, width),
            layers=[
                Layer(config, Attention(config, number, kv_heads, size))
                for number in range(self.cache_shape[0])
            ],
            norm=norm(config),
        )
        tied = config.choice("tie_word_embeddings", False, True)
        self.lm_head = (
            self.model.embed_tokens.as_linear if tied else nn.Linear(width, self.vocab_size, bias=False)
        )

    def forward(self, ids: Tensor, positions: Tensor, cache: nn.KVCache, last: Tensor) -> Tensor:
        """The logits after the tokens at `last`, one row for each sequence."""
        x, turns = self.model.embed_tokens(ids), self.rotary(positions)  # (tokens, hidden_size)
        for layer in self.model.layers:
            x = layer(x, turns, cache)
        return self.lm_head(self.model.norm(x[last]))
