"""Whisper: an encoder over one window of log-mel frames, and a decoder that attends to it."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import numpy as np

from asyncgrad import nn
from asyncgrad.checkpoint.config import Config
from asyncgrad.functional import packed_attention
from asyncgrad.tensor import Tensor

from ._blocks import Table, activation, head_size, output_layer, split_heads


class Cache(Protocol):
    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Keep the new keys and values, and attend to all of the window's so far."""

    def listen(self, layer: int, q: Tensor) -> Tensor:
        """Attend to the keys and values that `encode` gave for the window."""


class Attention(nn.Module):
    def __init__(self, config: Config, side: str) -> None:
        width, key = config.size("d_model"), f"{side}_attention_heads"
        self.head_size = head_size(config, width, config.size(key), key)
        self.q_proj, self.v_proj, self.out_proj = (nn.Linear(width, width) for _ in range(3))
        self.k_proj = nn.Linear(width, width, bias=False)

    def heads(self, x: Tensor, *projections: nn.Linear) -> list[Tensor]:
        return [split_heads(project(x), self.head_size) for project in projections]

    def forward(self, x: Tensor, attend: Callable[..., Tensor], cross: bool = False) -> Tensor:
        own = self.heads(x, self.q_proj) if cross else self.heads(x, self.q_proj, self.k_proj, self.v_proj)
        return self.out_proj(attend(*own).reshape(*x.shape))


class Layer(nn.Module):
    def __init__(self, config: Config, side: str) -> None:
        width, inner = config.size("d_model"), config.size(f"{side}_ffn_dim")
        self.self_attn, self.self_attn_layer_norm = Attention(config, side), nn.LayerNorm(width)
        if side == "decoder":
            self.encoder_attn, self.encoder_attn_layer_norm = Attention(config, side), nn.LayerNorm(width)
        self.fc1, self.fc2 = nn.Linear(width, inner), nn.Linear(inner, width)
        self.final_layer_norm = nn.LayerNorm(width)
        self.activation = activation(config, "activation_function", "gelu")

    def forward(
        self, x: Tensor, attend: Callable[..., Tensor], listen: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        x = x + self.self_attn(self.self_attn_layer_norm(x), attend)
        if listen:
            x = x + self.encoder_attn(self.encoder_attn_layer_norm(x), listen, cross=True)
        return x + self.fc2(self.activation(self.fc1(self.final_layer_norm(x))))


class AudioEncoder(nn.Module):
    def __init__(self, config: Config, bands: int, positions: int) -> None:
        width = config.size("d_model")
        self.conv1 = nn.Conv1d(bands, width, 3, padding=1)
        self.conv2 = nn.Conv1d(width, width, 3, stride=2, padding=1)
        self.embed_positions = nn.Module(weight=nn.parameter(positions, width))
        layers = config.size("num_hidden_layers", "encoder_layers")
        self.layers = [Layer(config, "encoder") for _ in range(layers)]
        self.layer_norm = nn.LayerNorm(width)

    def forward(self, mel: Tensor) -> Tensor:
        positions = self.embed_positions.weight
        x = self.conv2(self.conv1(mel).gelu()).gelu().swapaxes(1, 2).reshape(*positions.shape) + positions
        everything = Tensor(np.tile([0, x.shape[0]], (x.shape[0], 1)))
        for layer in self.layers:
            x = layer(x, partial(packed_attention, ranges=everything))
        return self.layer_norm(x)


class SpeechToText(nn.Module):
    prefix = "model."

    def __init__(self, config: Config) -> None:
        config.choice("is_causal", None)  # transformers would apply it to the encoder and the decoder alike.
        width, heads = config.size("d_model"), config.size("decoder_attention_heads")
        self.vocab_size, self.bands = config.size("vocab_size"), config.size("num_mel_bins", default=80)
        self.audio_positions = config.size("max_source_positions", default=1500)
        self.text_positions = config.size("max_target_positions", default=448)
        self.cache_shape = config.size("decoder_layers"), heads, width // heads
        self.encoder = AudioEncoder(config, self.bands, self.audio_positions)
        self.decoder = nn.Module(
            embed_tokens=nn.Embedding(self.vocab_size, width),
            embed_positions=Table(self.text_positions, width),
            layers=[Layer(config, "decoder") for _ in range(config.size("decoder_layers"))],
            layer_norm=nn.LayerNorm(width),
        )
        tied = config.choice("tie_word_embeddings", True, False)
        self.proj_out = output_layer(self.decoder.embed_tokens, tied)

    def encode(self, mel: Tensor) -> list[Tensor]:
        """From (1, bands, frames), the keys and then the values that each decoder layer listens to."""
        heard = self.encoder(mel)  # (audio_positions, width)
        attentions = [layer.encoder_attn for layer in self.decoder.layers]
        return [each for cross in attentions for each in cross.heads(heard, cross.k_proj, cross.v_proj)]

    def forward(self, ids: Tensor, positions: Tensor, cache: Cache) -> Tensor:
        """The logits after one more token of each window."""
        x = self.decoder.embed_tokens(ids) + self.decoder.embed_positions(positions)
        for number, layer in enumerate(self.decoder.layers):
            x = layer(x, partial(cache.attend, number), partial(cache.listen, number))
        return self.proj_out(self.decoder.layer_norm(x))
