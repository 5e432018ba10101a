"""BERT, over sequences packed end to end with no padding."""

from asyncgrad import nn
from asyncgrad.checkpoint.config import Config
from asyncgrad.tensor import Tensor

from ._blocks import Table, activation, attend, head_size


def norm(config: Config) -> nn.LayerNorm:
    return nn.LayerNorm(config.size("hidden_size"), config.number("layer_norm_eps", 1e-12))


class Embeddings(nn.Module):
    def __init__(self, config: Config) -> None:
        width, self.types = config.size("hidden_size"), config.size("type_vocab_size", default=2)
        self.word_embeddings = nn.Embedding(config.size("vocab_size"), width)
        self.position_embeddings = Table(config.size("max_position_embeddings", default=512), width)
        self.token_type_embeddings = Table(self.types, width)
        self.LayerNorm = norm(config)

    def forward(self, ids: Tensor, positions: Tensor, type_ids: Tensor) -> Tensor:
        types = self.token_type_embeddings(type_ids.clip(0, self.types - 1))  # Some models have only one.
        return self.LayerNorm(self.word_embeddings(ids) + types + self.position_embeddings(positions))


class SelfAttention(nn.Module):
    def __init__(self, config: Config, bias: bool = True) -> None:
        width = config.size("hidden_size")
        self.head_size = head_size(config, width, config.size("num_attention_heads"))
        self.query, self.key, self.value = (nn.Linear(width, width, bias) for _ in range(3))

    def forward(self, x: Tensor, ranges: Tensor) -> Tensor:
        return attend(self.query(x), self.key(x), self.value(x), self.head_size, ranges)


class Output(nn.Module):
    def __init__(self, config: Config, inputs: int) -> None:
        self.dense, self.LayerNorm = nn.Linear(inputs, config.size("hidden_size")), norm(config)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return self.LayerNorm(self.dense(x) + residual)


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        self.self, self.output = SelfAttention(config), Output(config, config.size("hidden_size"))

    def forward(self, x: Tensor, ranges: Tensor) -> Tensor:
        return self.output(self.self(x, ranges), x)


class Layer(nn.Module):
    def __init__(self, config: Config, attention: nn.Module) -> None:
        width, inner = config.size("hidden_size"), config.size("intermediate_size")
        self.attention = attention
        self.intermediate = nn.Module(dense=nn.Linear(width, inner))
        self.output = Output(config, inner)
        self.activation = activation(config, "hidden_act", "gelu")

    def forward(self, x: Tensor, *attention_inputs: Tensor) -> Tensor:
        x = self.attention(x, *attention_inputs)
        return self.output(self.activation(self.intermediate.dense(x)), x)


class Encoder(nn.Module):
    prefix = "bert."
    pooler: nn.Module  # Only a classifier gives it one.

    def __init__(self, config: Config) -> None:
        config.choice("position_embedding_type", "absolute")
        config.choice("is_decoder", False)
        config.choice("is_causal", False)
        self.vocab_size = config.size("vocab_size")
        self.embeddings = Embeddings(config)
        layers = [Layer(config, Attention(config)) for _ in range(config.size("num_hidden_layers"))]
        self.encoder = nn.Module(layer=layers)

    def forward(self, ids: Tensor, positions: Tensor, type_ids: Tensor, ranges: Tensor) -> Tensor:
        """Each argument has a row for each token. `ranges` holds the start and end of its sequence."""
        x = self.embeddings(ids, positions, type_ids)  # (tokens, hidden_size)
        for layer in self.encoder.layer:
            x = layer(x, ranges)
        return x


class Classifier(nn.Module):
    prefix = Encoder.prefix

    def __init__(self, config: Config) -> None:
        width = config.size("hidden_size")
        self.bert, self.vocab_size = Encoder(config), config.size("vocab_size")
        self.bert.pooler = nn.Module(dense=nn.Linear(width, width))
        self.classifier = nn.Linear(width, config.label_count)

    def forward(
        self, ids: Tensor, positions: Tensor, type_ids: Tensor, ranges: Tensor, spans: Tensor
    ) -> Tensor:
        """`spans` holds the start and end of each sequence, and the result a row of logits for each."""
        first_tokens = self.bert(ids, positions, type_ids, ranges)[spans[:, 0]]
        return self.classifier(self.bert.pooler.dense(first_tokens).tanh())
