"""MPNet: RoBERTa with no token types, and a learned bias on attention for the distance between tokens."""

import numpy as np

from asyncgrad import nn
from asyncgrad.checkpoint.config import Config
from asyncgrad.ir.views import windows
from asyncgrad.tensor import Tensor

from . import bert
from ._blocks import ClassificationHead, Table, attend, head_size, positions_after_padding

# transformers uses these whatever config.json says.
PADDING_ID = 1
BUCKETS = 32


class DistanceBias(nn.Module):
    def __init__(self, config: Config, longest: int) -> None:
        config.choice("relative_attention_num_buckets", BUCKETS)
        self.weight, self.longest = nn.parameter(BUCKETS, config.size("num_attention_heads")), longest

    def stored(self, parameter: Tensor, values: Tensor, dtype: str | None) -> Tensor:
        """For each head, the bias at every distance from a query to a key."""
        offsets = np.arange(1 - self.longest, self.longest)
        # In each direction, distances below 8 have a bucket each. From there, every doubling has two.
        starts = [*range(1, 8), *8 * 2 ** (np.arange(8) / 2)]
        buckets = np.searchsorted(starts, abs(offsets), "right") + (offsets > 0) * BUCKETS // 2
        return values[Tensor(buckets)].T.copy()  # (heads, 2 * longest - 1)

    def forward(self, positions: Tensor) -> Tensor:
        # Each query reads a window of the distances, straight from the attention kernel.
        by_query = Tensor.of(windows(self.weight.node, 1, self.longest, 1)).swapaxes(0, 1)
        return by_query[self.longest - 1 - positions]  # (tokens, heads, longest)


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        width = config.size("hidden_size")
        self.head_size = head_size(config, width, config.size("num_attention_heads"))
        self.attn = nn.Module(**{name: nn.Linear(width, width) for name in "qkvo"})
        self.LayerNorm = bert.norm(config)

    def forward(self, x: Tensor, ranges: Tensor, bias: Tensor) -> Tensor:
        mixed = attend(self.attn.q(x), self.attn.k(x), self.attn.v(x), self.head_size, ranges, bias)
        return self.LayerNorm(self.attn.o(mixed) + x)


class Encoder(nn.Module):
    prefix = "mpnet."

    def __init__(self, config: Config) -> None:
        width, self.vocab_size = config.size("hidden_size"), config.size("vocab_size")
        longest = config.size("max_position_embeddings", default=512)
        self.embeddings = nn.Module(
            word_embeddings=nn.Embedding(self.vocab_size, width),
            position_embeddings=Table(longest, width),
            LayerNorm=bert.norm(config),
        )
        self.encoder = nn.Module(
            layer=[bert.Layer(config, Attention(config)) for _ in range(config.size("num_hidden_layers"))],
            relative_attention_bias=DistanceBias(config, longest),
        )

    def forward(self, ids: Tensor, positions: Tensor, type_ids: Tensor, ranges: Tensor) -> Tensor:
        counted = positions_after_padding(ids, positions, ranges, PADDING_ID)
        embedded = self.embeddings.word_embeddings(ids) + self.embeddings.position_embeddings(counted)
        x: Tensor = self.embeddings.LayerNorm(embedded)  # (tokens, hidden_size)
        for layer in self.encoder.layer:
            # A bias that the layers shared would be written to memory, so each gets its own.
            x = layer(x, ranges, self.encoder.relative_attention_bias(positions))
        return x


class Classifier(nn.Module):
    prefix = Encoder.prefix

    def __init__(self, config: Config) -> None:
        self.vocab_size = config.size("vocab_size")
        self.mpnet, self.classifier = Encoder(config), ClassificationHead(config)

    def forward(
        self, ids: Tensor, positions: Tensor, type_ids: Tensor, ranges: Tensor, spans: Tensor
    ) -> Tensor:
        return self.classifier(self.mpnet(ids, positions, type_ids, ranges)[spans[:, 0]])
