"""GPT-2, over the new tokens of many sequences at once."""

from asyncgrad import nn
from asyncgrad.checkpoint.config import Config
from asyncgrad.tensor import Tensor

from ._blocks import Table, activation, head_size, output_layer, split_heads


class Conv1D(nn.Linear):
    """A linear layer whose weight the checkpoint has as (inputs, outputs). It is turned once, at load."""

    def __init__(self, inputs: int, outputs: int) -> None:
        self.weight, self.bias = nn.parameter(inputs, outputs), nn.parameter(outputs)

    def stored(self, parameter: Tensor, values: Tensor, dtype: str | None) -> Tensor:
        return super().stored(parameter, values.T.copy() if parameter is self.weight else values, dtype)


def norm(config: Config) -> nn.LayerNorm:
    return nn.LayerNorm(config.size("n_embd"), config.number("layer_norm_epsilon", 1e-5))


class Attention(nn.Module):
    def __init__(self, config: Config, number: int, size: int) -> None:
        width = config.size("n_embd")
        self.number, self.size = number, size
        self.c_attn, self.c_proj = Conv1D(width, 3 * width), Conv1D(width, width)
        self.scale = size**-0.5 if config.choice("scale_attn_weights", True, False) else 1.0
        if config.choice("scale_attn_by_inverse_layer_idx", False, True):
            self.scale /= number + 1

    def forward(self, x: Tensor, cache: nn.KVCache) -> Tensor:
        together = self.c_attn(x).reshape(x.shape[0], 3, -1)
        q, k, v = (split_heads(together[:, part], self.size) for part in range(3))
        return self.c_proj(cache.attend(self.number, q, k, v, self.scale).reshape(*x.shape))


class Layer(nn.Module):
    def __init__(self, config: Config, attention: Attention) -> None:
        width = config.size("n_embd")
        inner = config.size("n_inner", default=4 * width)
        self.ln_1, self.attn, self.ln_2 = norm(config), attention, norm(config)
        self.mlp = nn.Module(c_fc=Conv1D(width, inner), c_proj=Conv1D(inner, width))
        self.activation = activation(config, "activation_function", "gelu_new")

    def forward(self, x: Tensor, cache: nn.KVCache) -> Tensor:
        x = x + self.attn(self.ln_1(x), cache)
        change: Tensor = self.mlp.c_proj(self.activation(self.mlp.c_fc(self.ln_2(x))))
        return x + change


class Decoder(nn.Module):
    prefix = "transformer."

    def __init__(self, config: Config) -> None:
        config.choice("is_causal", True)
        config.choice("sliding_window", None)
        width, heads = config.size("n_embd"), config.size("num_attention_heads", "n_head")
        layers = config.size("num_hidden_layers", "n_layer")
        size = head_size(config, width, heads, "n_head")
        self.vocab_size, self.context = config.size("vocab_size"), config.size("n_positions", default=1024)
        self.cache_shape = layers, heads, size
        self.transformer = nn.Module(
            wte=nn.Embedding(self.vocab_size, width),
            wpe=Table(self.context, width),
            h=[Layer(config, Attention(config, number, size)) for number in range(layers)],
            ln_f=norm(config),
        )
        self.lm_head = output_layer(self.transformer.wte, config.choice("tie_word_embeddings", True, False))

    def forward(self, ids: Tensor, positions: Tensor, cache: nn.KVCache, last: Tensor) -> Tensor:
        x = self.transformer.wte(ids) + self.transformer.wpe(positions)  # (tokens, n_embd)
        for layer in self.transformer.h:
            x = layer(x, cache)
        return self.lm_head(self.transformer.ln_f(x[last]))
