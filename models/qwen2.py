"""Qwen2 and Qwen2.5: Llama with biased queries, keys and values, and sliding windows in some layers."""

from asyncgrad.checkpoint.config import Config

from . import llama

LAYER_TYPES = ("full_attention", "sliding_attention")


def sliding_window(config: Config, number: int) -> int | None:
    """transformers 4 gives the first layer that slides, and 5 lists the type of each."""
    in_use = config.choice("use_sliding_window", False, True) and "sliding_window" not in config.nulls
    slides = number >= config.number("max_window_layers", 28)
    if "layer_types" in config:
        types, layers = config["layer_types"], config.size("num_hidden_layers")
        if not isinstance(types, list) or len(types) != layers:
            raise config.invalid("layer_types", f"a list of {layers} names")
        allowed = LAYER_TYPES if in_use else LAYER_TYPES[:1]
        if types[number] not in allowed:
            raise config.unsupported("layer_types", *allowed)
        slides = types[number] == "sliding_attention"
    return config.size("sliding_window", default=4096) if in_use and slides else None


class Attention(llama.Attention):
    sliding_window = staticmethod(sliding_window)

    def biases(self, config: Config) -> tuple[bool, bool]:
        return True, False


class Decoder(llama.Decoder):
    attention = Attention
    default_context = 32768
