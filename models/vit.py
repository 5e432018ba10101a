"""The Vision Transformer. A batch's patches are packed end to end, as an encoder's tokens are."""

import numpy as np

from asyncgrad import nn
from asyncgrad.checkpoint.config import Config
from asyncgrad.convolution import channels_last, per_axis
from asyncgrad.errors import InputError, UnsupportedError
from asyncgrad.functional import concatenate
from asyncgrad.ir.dtypes import F32
from asyncgrad.tensor import Tensor

from ._blocks import activation
from .bert import SelfAttention, norm


class Embeddings(nn.Module):
    def __init__(self, config: Config) -> None:
        width, patch = config.size("hidden_size"), _pair(config, "patch_size", 16)
        self.size = _pair(config, "image_size", 224)
        patches = (self.size[0] // patch[0]) * (self.size[1] // patch[1])
        self.cls_token = nn.parameter(1, 1, width)
        self.position_embeddings = nn.parameter(1, 1 + patches, width)
        projection = nn.Conv2d(config.size("num_channels", default=3), width, patch, patch)
        self.patch_embeddings = nn.Module(projection=projection)

    def forward(self, pixels: Tensor) -> Tensor:
        if pixels.shape[2:] != self.size:
            raise UnsupportedError(
                f"the model's image_size is {self.size}, but its preprocessor gives {pixels.shape[2:]}; "
                "make config.json and preprocessor_config.json agree"
            )
        images, width = pixels.shape[0], self.cls_token.size
        patches = channels_last(self.patch_embeddings.projection(pixels)).reshape(images, -1, width)
        first = self.cls_token.astype(F32) * Tensor(np.ones((images, 1, 1)))
        return concatenate([first, patches], 1) + self.position_embeddings  # (images, tokens, width)


class Layer(nn.Module):
    def __init__(self, config: Config) -> None:
        width, inner = config.size("hidden_size"), config.size("intermediate_size")
        self.layernorm_before, self.layernorm_after = norm(config), norm(config)
        attention = SelfAttention(config, bias=config.choice("qkv_bias", True, False))
        config.choice("head_dim", attention.head_size)
        self.attention = nn.Module(attention=attention, output=nn.Module(dense=nn.Linear(width, width)))
        self.intermediate = nn.Module(dense=nn.Linear(width, inner))
        self.output = nn.Module(dense=nn.Linear(inner, width))
        self.activation = activation(config, "hidden_act", "gelu")

    def forward(self, x: Tensor, ranges: Tensor) -> Tensor:
        mixed = self.attention.attention(self.layernorm_before(x), ranges)
        attended: Tensor = self.attention.output.dense(mixed)
        x = x + attended
        change: Tensor = self.output.dense(self.activation(self.intermediate.dense(self.layernorm_after(x))))
        return x + change


class ImageClassifier(nn.Module):
    def __init__(self, config: Config) -> None:
        config.choice("is_causal", False)
        encoder = nn.Module(layer=[Layer(config) for _ in range(config.size("num_hidden_layers"))])
        self.vit = nn.Module(embeddings=Embeddings(config), encoder=encoder, layernorm=norm(config))
        self.classifier = nn.Linear(config.size("hidden_size"), config.label_count)

    def forward(self, pixels: Tensor) -> Tensor:
        """(images, channels, height, width) to (images, labels)."""
        x = self.vit.embeddings(pixels)
        images, tokens, width = x.shape
        ranges = Tensor((np.arange(images).repeat(tokens)[:, None] + [0, 1]) * tokens)
        x = x.reshape(-1, width)
        for layer in self.vit.encoder.layer:
            x = layer(x, ranges)
        return self.classifier(self.vit.layernorm(x.reshape(images, tokens, width)[:, 0]))


def _pair(config: Config, key: str, default: int) -> tuple[int, ...]:
    try:
        return per_axis(key, config.get(key, default), 2)
    except InputError:
        raise config.invalid(key, "one positive integer or two") from None
