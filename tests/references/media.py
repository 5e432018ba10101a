"""Seeded inputs and tiny image and speech checkpoints, for scripts/make_media_references.py and tests."""

import json
import re
import zlib
from functools import cache
from math import prod
from pathlib import Path

import numpy as np
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from .tiny_text import write_files

FOLDER = Path(__file__).parent / "media_outputs"
RESNET, VIT, WHISPER = "microsoft/resnet-50", "google/vit-base-patch16-224", "openai/whisper-tiny"

# The function's name in PyTorch, the shapes of its tensors, and its options.
OPERATIONS = [
    ("conv1d", [(2, 3, 11), (5, 3, 3), (5,)], {"stride": 2, "padding": 1}),
    ("conv1d", [(4, 9), (6, 2, 4)], {"padding": "same", "groups": 2}),
    ("conv1d", [(1, 2, 50), (2, 1, 40)], {"groups": 2}),
    ("conv2d", [(2, 4, 5, 6), (8, 4, 3, 3), (8,)], {"padding": 1}),
    ("conv2d", [(1, 3, 9, 8), (5, 3, 2, 3)], {"stride": (2, 1), "padding": (0, 2), "dilation": (3, 2)}),
    ("conv2d", [(2, 6, 5, 5), (9, 2, 3, 3), (9,)], {"groups": 3, "padding": "valid"}),
    ("conv2d", [(2, 4, 6, 5), (4, 1, 3, 3), (4,)], {"groups": 4, "stride": 2, "padding": 1}),
    ("conv2d", [(1, 2, 4, 4), (6, 1, 2, 2)], {"groups": 2}),
    ("conv2d", [(3, 5, 5), (1, 3, 1, 1)], {"stride": 2}),
    ("conv2d", [(0, 2, 4, 4), (3, 2, 3, 3)], {}),
    ("max_pool1d", [(2, 3, 10)], {"kernel_size": 3, "stride": 2, "dilation": 2, "ceil_mode": True}),
    ("max_pool2d", [(2, 4, 7, 6)], {"kernel_size": 3, "stride": 2, "padding": 1}),
    ("max_pool2d", [(3, 5, 5)], {"kernel_size": 2, "padding": 1, "ceil_mode": True}),
    ("max_pool2d", [(1, 2, 9, 8)], {"kernel_size": (7, 6), "stride": 1}),
    ("avg_pool1d", [(2, 9)], {"kernel_size": 2}),
    ("avg_pool2d", [(1, 2, 6, 7)], {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True}),
    ("avg_pool2d", [(2, 2, 5, 4)], {"kernel_size": 3, "stride": 1, "padding": 1, "count_include_pad": False}),
    ("adaptive_avg_pool1d", [(2, 3, 4)], {"output_size": 7}),
    ("adaptive_avg_pool2d", [(2, 4, 7, 7)], {"output_size": 1}),
    ("adaptive_avg_pool2d", [(1, 2, 7, 5)], {"output_size": (3, None)}),
    ("adaptive_max_pool1d", [(3, 8)], {"output_size": 2}),
    ("adaptive_max_pool2d", [(1, 2, 5, 7)], {"output_size": (2, 3)}),
]

_NAMED = {"id2label": {str(label): f"kind {label}" for label in range(7)}}
_RESNET = {"model_type": "resnet", "embedding_size": 8, "hidden_sizes": [16, 32], "depths": [2, 1], **_NAMED}
_VIT = {"model_type": "vit", "hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24, **_NAMED}
# Each checkpoint's config.json and preprocessor_config.json.
CLASSIFIERS = {
    "resnet": (
        _RESNET,
        {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 32, "image_mean": [0.4, 0.5, 0.6]},
    ),
    "resnet-basic": (
        _RESNET | {"layer_type": "basic", "downsample_in_first_stage": True, "hidden_act": "gelu"},
        {"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 21}, "crop_pct": 0.6},
    ),
    "resnet-early": (
        _RESNET | {"downsample_in_bottleneck": True},
        {"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 384}, "resample": 1},
    ),
    "vit": (_VIT | {"num_hidden_layers": 2, "image_size": 32, "patch_size": 8}, {"size": 32}),
    "vit-cropped": (
        _VIT | {"num_hidden_layers": 1, "image_size": [20, 27], "patch_size": 5, "qkv_bias": False},
        {
            "image_processor_type": "ViTImageProcessor",
            "size": {"shortest_edge": 24},
            "do_center_crop": True,
            "crop_size": {"height": 20, "width": 27},
            "do_normalize": False,
            "rescale_factor": 0.01,
        },
    ),
}
PICTURE_SIZES = [(48, 64), (101, 37), (5, 3), (1, 1), (300, 401)]

CONTROLS = ["endoftext", "startoftranscript", "en", "de", "fr", "translate", "transcribe", "notimestamps"]
_IDS = {"decoder_start_token_id": 257, "eos_token_id": 256, "pad_token_id": 256, "bos_token_id": 256}
_WHISPER = {
    **{"model_type": "whisper", "vocab_size": 315, "num_mel_bins": 20, "d_model": 32, **_IDS},
    **{"max_source_positions": 50, "max_target_positions": 20},  # A window of one second.
    **{f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "attention_heads")},
    **{"encoder_ffn_dim": 48, "decoder_ffn_dim": 40, "tie_word_embeddings": False},
}
_DECODING = {
    **{"no_timestamps_token_id": 263, "max_initial_timestamp_index": 5, "max_length": 20, **_IDS},
    **{"suppress_tokens": [*range(94, 256), *range(257, 263)], "begin_suppress_tokens": [*range(40), 256]},
}
_MULTILINGUAL = _DECODING | {
    "lang_to_id": {"<|en|>": 258, "<|de|>": 259, "<|fr|>": 260},
    "task_to_id": {"translate": 261, "transcribe": 262},
    "is_multilingual": True,
}
# Each checkpoint's config.json and generation_config.json.
TRANSCRIBERS = {
    "whisper": (_WHISPER, _MULTILINGUAL | {"forced_decoder_ids": [[1, None], [2, 262]]}),
    "whisper-tuned": (_WHISPER, _MULTILINGUAL | {"language": "german", "max_new_tokens": 9}),
    "whisper-english": (
        _WHISPER | {"tie_word_embeddings": True},
        _DECODING | {"is_multilingual": False, "forced_decoder_ids": [[1, 263]]},
    ),
}
# A checkpoint, the seconds of `sound`, and the options of the call.
SOUNDS = [
    *[("whisper", seconds, {}) for seconds in (0.001, 0.3, 0.55, 1, 1.005, 2.5, 4.321)],
    ("whisper", 1.7, {"language": "fr"}),
    ("whisper", 0.8, {"language": "German", "task": "translate"}),
    ("whisper", 0.9, {"timestamps": False}),
    ("whisper-tuned", 2.2, {}),
    ("whisper-english", 1.6, {}),
    ("whisper-english", 0.5, {"timestamps": False}),
]
RECORDINGS = [("english", {}), ("english", {"timestamps": False}), ("german", {}), ("long", {})]


@cache
def arrays():
    with np.load(FOLDER / "arrays.npz") as stored:
        return dict(stored)


@cache
def values():
    return json.loads((FOLDER / "values.json").read_text("utf-8"))


def assert_transcript(actual, stored):
    assert actual.token_ids == stored["token_ids"]
    assert (actual.text, actual.language) == (stored["text"], stored["language"])
    assert [[round(start, 2), round(end, 2), text] for start, end, text in actual.segments] == stored[
        "segments"
    ]


def normal(seed, shape):
    return np.random.RandomState(zlib.crc32(str(seed).encode())).standard_normal(shape).astype(np.float32)


def operands(shapes):
    return [normal(place, shape) for place, shape in enumerate(shapes)]


def picture(height, width):
    """Blobs of colour with some grain, so that both the crop and the filter matter."""
    blobs = normal((height, width), (6, 6, 3)) * 70 + 128
    spread = blobs[np.arange(height) * 6 // height][:, np.arange(width) * 6 // width]
    return (spread + normal("grain", (height, width, 3)) * 12).clip(0, 255).astype(np.uint8)


def sound(seconds):
    """A tone whose pitch and loudness jump every tenth of a second."""
    count = round(seconds * 16000)
    pitch, level = np.exp(normal(seconds, (2, count // 1600 + 1)).astype(float)).repeat(1600, 1)[:, :count]
    return (0.05 * level * np.sin(np.cumsum(pitch * 0.3)) + 0.002 * normal("hiss", count)).astype(np.float32)


def recording(name):
    """Speech from the eSpeak NG synthesiser, at 16 kHz. The long one has a sentence across its first cut."""
    import av  # Only tests of files need it.

    if name == "long":
        return np.tile(np.pad(recording("english"), (0, 24000)), 6)
    with av.open(FOLDER / f"{name}.opus") as container:
        resampler = av.AudioResampler("flt", "mono", 16000)
        frames = [out for frame in [*container.decode(audio=0), None] for out in resampler.resample(frame)]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames])


def weight(name, shape):
    drawn = normal(name, shape)
    if name.endswith("num_batches_tracked"):
        return np.array(7)
    if len(shape) == 1:
        return np.exp(0.3 * drawn) if re.search("(weight|running_var)$", name) else 0.2 * drawn
    if (
        name == "proj_out.weight"
    ):  # With this seed, the sounds get every language, and windows end in every way.
        return 0.3 * normal(f"{name}5", shape)
    gain = 3 if re.search(r"conv\d|encoder_attn\.(q|out)_proj", name) else 1.5  # So that the sound matters.
    return drawn * (0.5 if "embed_" in name or "position" in name else gain / prod(shape[1:]) ** 0.5)


def write_tiny(name, folder, shapes=None, changes=None):
    """`changes` maps the name of a settings file to keys that replace its own."""
    config, settings = (CLASSIFIERS | TRANSCRIBERS)[name]
    files = {"config.json": config, "preprocessor_config.json": settings}
    if name in TRANSCRIBERS:
        features = {
            "feature_extractor_type": "WhisperFeatureExtractor",
            "feature_size": 20,
            "chunk_length": 1,
        }
        files |= {"generation_config.json": settings, "preprocessor_config.json": features}
        files["tokenizer.json"] = _whisper_tokenizer()
    for file, keys in (changes or {}).items():
        files[file] = files.get(file, {}) | keys
    shapes = values()[f"shapes of {name}"] if shapes is None else shapes
    weights = {key: weight(key, shape) for key, shape in shapes.items()}
    return write_files(folder, files | {"model.safetensors": weights})


def _whisper_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: place for place, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.add_special_tokens([f"<|{control}|>" for control in CONTROLS])
    tokenizer.add_tokens([AddedToken(f"<|{tick / 50:.2f}|>") for tick in range(51)])
    return tokenizer.to_str()
