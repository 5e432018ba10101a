"""DistilBERT: BERT under other names, with no token types."""

from asyncgrad import nn
from asyncgrad.checkpoint.config import Config
from asyncgrad.tensor import Tensor

from ._blocks import Table, activation, attend, head_size

EPS = 1e-12  # Its config has no setting for this.


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        width = config.size("dim")
        self.head_size = head_size(config, width, config.size("num_attention_heads", "n_heads"), "n_heads")
        self.q_lin, self.k_lin, self.v_lin, self.out_lin = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x: Tensor, ranges: Tensor) -> Tensor:
        return self.out_lin(attend(self.q_lin(x), self.k_lin(x), self.v_lin(x), self.head_size, ranges))


class Layer(nn.Module):
    def __init__(self, config: Config) -> None:
        width, inner = config.size("dim"), config.size("hidden_dim")
        self.attention, self.sa_layer_norm = Attention(config), nn.LayerNorm(width, EPS)
        self.ffn = nn.Module(lin1=nn.Linear(width, inner), lin2=nn.Linear(inner, width))
        self.output_layer_norm = nn.LayerNorm(width, EPS)
        self.activation = activation(config, "activation", "gelu")

    def forward(self, x: Tensor, ranges: Tensor) -> Tensor:
        x = self.sa_layer_norm(self.attention(x, ranges) + x)
        return self.output_layer_norm(self.ffn.lin2(self.activation(self.ffn.lin1(x))) + x)


class Encoder(nn.Module):
    prefix = "distilbert."

    def __init__(self, config: Config) -> None:
        config.choice("is_causal", False)
        width, self.vocab_size = config.size("dim"), config.size("vocab_size")
        self.embeddings = nn.Module(
            word_embeddings=nn.Embedding(self.vocab_size, width),
            # A checkpoint with sinusoidal_pos_embds stores its waves here too.
            position_embeddings=Table(config.size("max_position_embeddings", default=512), width),
            LayerNorm=nn.LayerNorm(width, EPS),
        )
        layers = config.size("num_hidden_layers", "n_layers")
        self.transformer = nn.Module(layer=[Layer(config) for _ in range(layers)])

    def forward(self, ids: Tensor, positions: Tensor, type_ids: Tensor, ranges: Tensor) -> Tensor:
        embedded = self.embeddings.word_embeddings(ids) + self.embeddings.position_embeddings(positions)
        x: Tensor = self.embeddings.LayerNorm(embedded)  # (tokens, dim)
        for layer in self.transformer.layer:
            x = layer(x, ranges)
        return x


class Classifier(nn.Module):
    prefix = Encoder.prefix

    def __init__(self, config: Config) -> None:
        width = config.size("dim")
        self.distilbert, self.vocab_size = Encoder(config), config.size("vocab_size")
        self.pre_classifier, self.classifier = nn.Linear(width, width), nn.Linear(width, config.label_count)

    def forward(
        self, ids: Tensor, positions: Tensor, type_ids: Tensor, ranges: Tensor, spans: Tensor
    ) -> Tensor:
        first_tokens = self.distilbert(ids, positions, type_ids, ranges)[spans[:, 0]]
        return self.classifier(self.pre_classifier(first_tokens).relu())
