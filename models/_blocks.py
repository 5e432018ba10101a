"""Parts that several architectures share."""

from collections.abc import Callable
from functools import partial

from asyncgrad import nn
from asyncgrad.checkpoint.config import Config
from asyncgrad.functional import concatenate, packed_attention, segment_sum, where
from asyncgrad.ir.dtypes import F32, I32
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
    return ACTIVATIONS[config.choice(key, default, *ACTIVATIONS)]


def head_size(config: Config, width: int, heads: int, key: str = "num_attention_heads") -> int:
    if width % heads:
        raise config.invalid(key, f"a divisor of the hidden size, {width}")
    return width // heads


def split_heads(x: Tensor, size: int) -> Tensor:
    return x.reshape(x.shape[0], -1, size)  # (tokens, heads, size)


def attend(q: Tensor, k: Tensor, v: Tensor, size: int, ranges: Tensor, bias: Tensor | None = None) -> Tensor:
    """An encoder's attention, with heads of `size`. The inputs and the result are (tokens, hidden_size)."""
    q, k, v = (split_heads(x, size) for x in (q, k, v))
    return packed_attention(q, k, v, ranges, bias=bias).reshape(q.shape[0], -1)


def positions_after_padding(ids: Tensor, positions: Tensor, ranges: Tensor, padding_id: int) -> Tensor:
    """RoBERTa's positions, which start after the padding id and skip any padding token inside a text."""
    real = ((ids < padding_id) + (ids > padding_id))[:, None]
    start = ranges[:, :1]
    so_far = segment_sum(real.astype(F32), concatenate([start, start + positions[:, None] + 1], 1))
    return where(real, so_far.astype(I32), 0)[:, 0] + padding_id


def output_layer(embedding: nn.Embedding, tied: bool) -> Callable[[Tensor], Tensor]:
    vocab_size, width = embedding.weight.shape
    return embedding.as_linear if tied else nn.Linear(width, vocab_size, bias=False)


class Table(nn.Embedding):
    """An embedding of positions or token types. Fewer bits would save little, and harm every token."""

    def stored(self, parameter: Tensor, values: Tensor, dtype: str | None) -> Tensor:
        return values


class ClassificationHead(nn.Module):
    def __init__(self, config: Config) -> None:
        width = config.size("hidden_size")
        self.dense, self.out_proj = nn.Linear(width, width), nn.Linear(width, config.label_count)

    def forward(self, first_tokens: Tensor) -> Tensor:
        return self.out_proj(self.dense(first_tokens).tanh())
