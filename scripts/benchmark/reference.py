"""transformers, as the source of right answers (f32, no TF32) and as a rival."""

import functools
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from .checkpoints import DEVICE
from .inputs import Array
from .timing import Check

torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
torch.set_grad_enabled(False)
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

# By the dtype under test: the error allowed in unit vectors, and in logits as a share of the largest...
VECTOR_ERROR, LOGIT_ERROR = {None: 1e-4, "float16": 2e-3}, {None: 1e-4, "float16": 2e-2}
# ...and how far below the best logit a greedy token may lie, in units of the logits' spread.
# A token picked at random lies about 4 below.
SHORTFALL = {None: 1e-3, "float16": 0.1, "int4": 2.5}


@functools.cache
def model(folder: Path, device: str = DEVICE, dtype: str = "float32") -> Any:
    architecture = json.loads((folder / "config.json").read_text())["architectures"][0]
    return getattr(transformers, architecture).from_pretrained(folder, dtype=dtype).to(device).eval()


@functools.cache
def tokenizer(folder: Path) -> Any:
    return transformers.AutoTokenizer.from_pretrained(folder)


def embed(net: Any, ids: list[list[int]]) -> Array:
    """Mean-pooled unit vectors."""
    longest = max(map(len, ids))
    padded = torch.from_numpy(np.array([row + [0] * (longest - len(row)) for row in ids])).to(net.device)
    mask = padded != 0
    hidden = net(padded, attention_mask=mask).last_hidden_state.float()
    return np.asarray(torch.nn.functional.normalize((hidden * mask[..., None]).sum(1)).cpu())


def score(folder: Path, inputs: list[Any]) -> Array:
    """The logits of texts, or of pairs of texts."""
    batch = tokenizer(folder)(inputs, padding=True, truncation=True, return_tensors="pt")
    return np.asarray(model(folder)(**batch.to(DEVICE)).logits.cpu())


def classify(net: Any, images: Array) -> Array:
    return np.asarray(net(torch.from_numpy(images).to(net.device).to(net.dtype)).logits.float().cpu())


def attend_last(qkv: Array) -> Array:
    """The last token's attention to all, given (3, tokens, heads, size)."""
    q, k, v = torch.from_numpy(qkv).transpose(1, 2)
    return np.asarray(torch.nn.functional.scaled_dot_product_attention(q[:, -1:], k, v)[:, 0])


def generate(net: Any, prompt: list[int], count: int) -> list[int]:
    """Greedy tokens from a bare loop, which is faster than transformers' own generate()."""
    ids, cache, tokens = torch.tensor([prompt], device=net.device), None, []
    for _ in range(count):
        output = net(ids, past_key_values=cache, use_cache=True, logits_to_keep=1)
        ids, cache = output.logits.argmax(-1), output.past_key_values
        tokens.append(int(ids))
    return tokens


def transcribe(net: Any, folder: Path, clips: list[Array]) -> str:
    """The words of all the clips, which go through as one batch."""
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(folder)
    features = extractor(clips, sampling_rate=16_000, return_tensors="pt").input_features
    tokens = net.generate(features.to(net.device, net.dtype), language="en", return_timestamps=True)
    return " ".join(tokenizer(folder).batch_decode(tokens, skip_special_tokens=True))


def check_close(actual: Array, expected: Array, dtype: str | None, scale: float | None = None) -> Check:
    """For unit vectors, or else for logits and their `scale`."""
    if actual.shape != expected.shape:
        return Check(False, f"shape {actual.shape}, not {expected.shape}")
    error = float(np.abs(actual - expected).max() / (scale or 1))
    return Check(error <= (LOGIT_ERROR if scale else VECTOR_ERROR)[dtype], f"error {error:.0e}")


def shortfalls(folder: Path, prompt: list[int], tokens: list[int]) -> tuple[Any, Any]:
    """The logits before each token, and how far the token's lies below the best.

    The reference reads the tokens under test, so one near tie does not spoil all that follows it.
    """
    ids = torch.tensor([prompt + tokens], device=DEVICE)
    logits = model(folder)(ids[:, :-1], logits_to_keep=len(tokens), use_cache=False).logits[0]
    return logits, logits.amax(-1) - logits.gather(1, ids[0, len(prompt) :, None])[:, 0]


def check_greedy(folder: Path, prompt: list[int], tokens: list[int], dtype: str | None) -> Check:
    logits, behind = shortfalls(folder, prompt, tokens)
    passed = bool((behind / logits.std(-1)).max() <= SHORTFALL[dtype])
    return Check(passed, f"{int((behind == 0).sum())}/{len(tokens)} tokens equal")


def check_nucleus(
    folder: Path, prompt: list[int], tokens: list[int], temperature: float, top_p: float
) -> Check:
    logits, behind = shortfalls(folder, prompt, tokens)
    likelier = logits.amax(-1, keepdim=True) - logits < behind[:, None]
    inside = int((((logits / temperature).softmax(-1) * likelier).sum(-1) <= top_p + 1e-3).sum())
    return Check(inside == len(tokens) and bool(behind.any()), f"{inside}/{len(tokens)} tokens within top-p")
