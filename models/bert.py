"""BERT, over sequences packed end to end with no padding."""

from asyncgrad import nn
from asyncgrad.checkpoint.config import Config
from asyncgrad.functional import packed_attention
from asyncgrad.tensor import Tensor

from ._blocks import activation, head_size


class Embeddings(nn.Module):
    def __init__(self, config: Config) -> None:
        width = config.size("hidden_size")
        self.word_embeddings = nn.Embedding(config.size("vocab_size"), width)
        self.position_embeddings = nn.Embedding(config.size("max_position_embeddings", default=512), width)
        self.token_type_embeddings = nn.Embedding(config.size("type_vocab_size", default=2), width)
        self.LayerNorm = nn.LayerNorm(width, config.number("layer_norm_eps", 1e-12))

    def forward(self, ids: Tensor, positions: Tensor, type_ids: Tensor) -> Tensor:
        summed = (
            self.word_embeddings(ids)
            + self.token_type_embeddings(type_ids)
            + self.position_embeddings(positions)
        )
        return self.LayerNorm(summed)


class SelfAttention(nn.Module):
    def __init__(self, config: Config) -> None:
        width = config.size("hidden_size")
        self.head_size = head_size(config, width, config.size("num_attention_heads"))
        self.query, self.key, self.value = (nn.Linear(width, width) for _ in range(3))

    def forward(self, x: Tensor, ranges: Tensor) -> Tensor:
        q, k, v = (
            project(x).reshape(x.shape[0], -1, self.head_size)
            for project in (self.query, self.key, self.value)
        )
        return packed_attention(q, k, v, ranges).reshape(*x.shape)


class Output(nn.Module):
    def __init__(self, config: Config, inputs: int) -> None:
        self.dense = nn.Linear(inputs, config.size("hidden_size"))
        self.LayerNorm = nn.LayerNorm(config.size("hidden_size"), config.number("layer_norm_eps", 1e-12))

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return self.LayerNorm(self.dense(x) + residual)


class Layer(nn.Module):
    def __init__(self, config: Config) -> None:
        width, inner = config.size("hidden_size"), config.size("intermediate_size")
        self.attention = nn.Module(self=SelfAttention(config), output=Output(config, width))
        self.intermediate = nn.Module(dense=nn.Linear(width, inner))
        self.output = Output(config, inner)
        self.activation = activation(config, "hidden_act", "gelu")

    def forward(self, x: Tensor, ranges: Tensor) -> Tensor:
        x = self.attention.output(self.attention.self(x, ranges), x)
        return self.output(self.activation(self.intermediate.dense(x)), x)


class Encoder(nn.Module):
    prefix = "bert."

    def __init__(self, config: Config) -> None:
        config.choice("position_embedding_type", "absolute")
        config.choice("is_decoder", False)
        self.vocab_size, self.hidden_size = config.size("vocab_size"), config.size("hidden_size")
        self.embeddings = Embeddings(config)
        self.encoder = nn.Module(layer=[Layer(config) for _ in range(config.size("num_hidden_layers"))])

    def forward(self, ids: Tensor, positions: Tensor, type_ids: Tensor, ranges: Tensor) -> Tensor:
        """Each argument has a row for each token. `ranges` holds the start and end of the token's sequence."""
        x = self.embeddings(ids, positions, type_ids)  # (tokens, hidden_size)
        for layer in self.encoder.layer:
            x = layer(x, ranges)
        return x
