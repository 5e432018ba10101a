"""Llama, over the new tokens of many sequences at once."""

import numpy as np

from asyncgrad import nn
from asyncgrad.checkpoint.config import Config
from asyncgrad.functional import concatenate
from asyncgrad.tensor import Tensor

from ._blocks import activation, output_layer, split_heads


class Rotary(nn.Module):
    def __init__(self, config: Config, size: int, context: int) -> None:
        # transformers 4 keeps the base at the top and the rest in rope_scaling; 5 has rope_parameters.
        rope = config.section("rope_scaling") or config.section("rope_parameters")
        for key in ("full_attention", "sliding_attention"):  # Settings for each kind of layer.
            rope.choice(key, None)
        for place in (config, rope):
            place.choice("partial_rotary_factor", 1)
        base = rope.positive("rope_theta", config.positive("rope_theta", 10000))
        frequencies = 1 / np.float32(base) ** (np.arange(0, size, 2, dtype=np.float32) / size)
        kind = rope.choice("rope_type" if "rope_type" in rope else "type", "default", "linear", "llama3")
        if kind == "linear":
            frequencies /= rope.positive("factor")
        elif kind == "llama3":  # Slow waves are stretched, fast ones kept, and those between blended.
            low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
            key = "original_max_position_embeddings"
            turns = config.size(key, default=rope.size(key, default=context)) * frequencies / (2 * np.pi)
            kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
            frequencies = (1 - kept) * frequencies / rope.positive("factor") + kept * frequencies
        # The first half turns backwards.
        self.frequencies = Tensor(np.concatenate([-frequencies, frequencies]))

    def forward(self, positions: Tensor) -> Tensor:
        angles = positions[:, None, None] * self.frequencies
        return concatenate([angles.cos(), angles.sin()], 1)  # (tokens, 2, head_dim)


def rotate(x: Tensor, turns: Tensor) -> Tensor:
    return x * turns[:, :1] + x.swap_halves() * turns[:, 1:]


def norm(config: Config, size: int) -> nn.RMSNorm:
    return nn.RMSNorm(size, config.number("rms_norm_eps", 1e-6))


class Attention(nn.Module):
    def __init__(self, config: Config, number: int, kv_heads: int, size: int) -> None:
        width, heads = config.size("hidden_size"), config.size("num_attention_heads")
        input_bias, output_bias = self.biases(config)
        self.number, self.size, self.window = number, size, self.sliding_window(config, number)
        self.q_proj = nn.Linear(width, heads * size, input_bias)
        self.k_proj = nn.Linear(width, kv_heads * size, input_bias)
        self.v_proj = nn.Linear(width, kv_heads * size, input_bias)
        self.o_proj = nn.Linear(heads * size, width, output_bias)

    def biases(self, config: Config) -> tuple[bool, bool]:
        """Whether the projections into and out of the heads have one."""
        bias = config.choice("attention_bias", False, True)
        return bias, bias

    def sliding_window(self, config: Config, number: int) -> int | None:
        """Llama has none, yet transformers would drop older keys from its cache while it generates."""
        context = config.size("max_position_embeddings", default=Decoder.default_context)
        for key in ("sliding_window", "attention_chunk_size"):
            if config.number(key, context) < context:
                raise config.unsupported(key, None)
        return None

    def project(self, x: Tensor) -> list[Tensor]:
        return [split_heads(layer(x), self.size) for layer in (self.q_proj, self.k_proj, self.v_proj)]

    def forward(self, x: Tensor, turns: Tensor, cache: nn.KVCache) -> Tensor:
        q, k, v = self.project(x)  # (tokens, heads or kv_heads, head_dim)
        mixed = cache.attend(self.number, rotate(q, turns), rotate(k, turns), v, window=self.window)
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


class Layer(nn.Module):
    def __init__(self, config: Config, attention: Attention) -> None:
        width = config.size("hidden_size")
        self.input_layernorm, self.self_attn = norm(config, width), attention
        self.post_attention_layernorm, self.mlp = norm(config, width), MLP(config)

    def forward(self, x: Tensor, turns: Tensor, cache: nn.KVCache) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), turns, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Decoder(nn.Module):
    prefix = "model."
    attention = Attention
    default_context = 2048
    default_head_size: int | None = None

    def __init__(self, config: Config) -> None:
        config.choice("is_causal", True)
        width, heads = config.size("hidden_size"), config.size("num_attention_heads")
        layers, kv_heads = config.size("num_hidden_layers"), config.size("num_key_value_heads", default=heads)
        if heads % kv_heads:
            raise config.invalid("num_key_value_heads", f"a divisor of the number of heads, {heads}")
        size = config.size("head_dim", default=self.default_head_size or width // heads)
        self.vocab_size = config.size("vocab_size")
        self.context = config.size("max_position_embeddings", default=self.default_context)
        self.cache_shape = layers, kv_heads, size
        self.rotary = Rotary(config, size, self.context)
        self.model = nn.Module(
            embed_tokens=nn.Embedding(self.vocab_size, width),
            layers=[
                Layer(config, self.attention(config, number, kv_heads, size)) for number in range(layers)
            ],
            norm=norm(config, width),
        )
        self.lm_head = output_layer(
            self.model.embed_tokens, config.choice("tie_word_embeddings", False, True)
        )

    def forward(self, ids: Tensor, positions: Tensor, cache: nn.KVCache, last: Tensor) -> Tensor:
        """The logits after the tokens at `last`, one row for each sequence."""
        x, turns = self.model.embed_tokens(ids), self.rotary(positions)  # (tokens, hidden_size)
        for layer in self.model.layers:
            x = layer(x, turns, cache)
        return self.lm_head(self.model.norm(x[last]))
