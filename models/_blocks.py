"""Parts that several architectures share."""

from collections.abc import Callable
from functools import partial

from asyncgrad.checkpoint.config import Config
from asyncgrad.tensor import Tensor

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": Tensor.gelu,
    "gelu_python": Tensor.gelu,
    "gelu_new": partial(Tensor.gelu, approximate="tanh"),
    "gelu_fast": partial(Tensor.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(Tensor.gelu, approximate="tanh"),
    "relu": Tensor.relu,
    "silu": Tensor.silu,
    "swish": Tensor.silu,
    "tanh": Tensor.tanh,
}


def activation(config: Config, key: str, default: str) -> Callable[[Tensor], Tensor]:
    return ACTIVATIONS[config.choice(key, default, *[name for name in ACTIVATIONS if name != default])]


def head_size(config: Config, width: int, heads: int, key: str = "num_attention_heads") -> int:
    if width % heads:
        raise config.invalid(key, f"a divisor of the hidden size, {width}")
    return width // heads
