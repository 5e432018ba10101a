"""ResNet, with basic or bottleneck blocks."""

from collections.abc import Callable

from asyncgrad import nn
from asyncgrad.checkpoint.config import Config
from asyncgrad.pooling import adaptive_avg_pool2d
from asyncgrad.tensor import Tensor

from ._blocks import activation

REDUCTION = 4  # How much narrower a bottleneck is than its block's output.


class ConvLayer(nn.Module):
    def __init__(self, inputs: int, outputs: int, size: int, stride: int = 1) -> None:
        self.convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        self.normalization = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.normalization(self.convolution(x))


class Block(nn.Module):
    def __init__(self, config: Config, inputs: int, outputs: int, stride: int) -> None:
        self.activation: Callable[[Tensor], Tensor] = activation(config, "hidden_act", "relu")
        self.shortcut = ConvLayer(inputs, outputs, 1, stride) if inputs != outputs or stride > 1 else None
        if config.choice("layer_type", "bottleneck", "basic") == "basic":
            self.layer = [ConvLayer(inputs, outputs, 3, stride), ConvLayer(outputs, outputs, 3)]
        else:
            early, narrow = config.choice("downsample_in_bottleneck", False, True), outputs // REDUCTION
            self.layer = [
                ConvLayer(inputs, narrow, 1, stride if early else 1),
                ConvLayer(narrow, narrow, 3, 1 if early else stride),
                ConvLayer(narrow, outputs, 1),
            ]

    def forward(self, x: Tensor) -> Tensor:
        residual = x if self.shortcut is None else self.shortcut(x)
        for layer in self.layer[:-1]:
            x = layer(x).relu()  # Whatever hidden_act says, as in transformers.
        return self.activation(self.layer[-1](x) + residual)


class ResNet(nn.Module):
    def __init__(self, config: Config) -> None:
        widths, depths = _sizes(config, "hidden_sizes"), _sizes(config, "depths")
        if len(widths) != len(depths):
            raise config.invalid("depths", "as long as hidden_sizes")
        width, stages = config.size("embedding_size", default=64), []
        self.activation: Callable[[Tensor], Tensor] = activation(config, "hidden_act", "relu")
        self.embedder = nn.Module(
            embedder=ConvLayer(config.size("num_channels", default=3), width, 7, 2),
            pooler=nn.MaxPool2d(3, 2, 1),
        )
        stride = 2 if config.choice("downsample_in_first_stage", False, True) else 1
        for outputs, depth in zip(widths, depths, strict=True):
            rest = [Block(config, outputs, outputs, 1) for _ in range(depth - 1)]
            stages.append(nn.Module(layers=[Block(config, width, outputs, stride), *rest]))
            width, stride = outputs, 2
        self.encoder, self.width = nn.Module(stages=stages), width

    def forward(self, pixels: Tensor) -> Tensor:
        x = self.embedder.pooler(self.activation(self.embedder.embedder(pixels)))
        for stage in self.encoder.stages:
            for block in stage.layers:
                x = block(x)
        return adaptive_avg_pool2d(x, 1).reshape(-1, self.width)


class ImageClassifier(nn.Module):
    def __init__(self, config: Config) -> None:
        self.resnet = ResNet(config)
        self.classifier = (None, nn.Linear(self.resnet.width, config.label_count))  # It is "classifier.1".

    def forward(self, pixels: Tensor) -> Tensor:
        """(images, channels, height, width) to (images, labels)."""
        return self.classifier[1](self.resnet(pixels))


def _sizes(config: Config, key: str) -> list[int]:
    sizes = config[key]
    if not isinstance(sizes, list) or not sizes or not all(type(size) is int and size > 0 for size in sizes):
        raise config.invalid(key, "a list of positive integers")
    return sizes
