"""Tiny random checkpoints, a plain NumPy Llama to check them against, and ways to watch a device."""

import asyncio
import contextlib
import gc
import json
import shutil
import threading
import time

import anyio
import numpy as np
from references.stored import REFERENCES
from safetensors.numpy import save_file

from asyncgrad.runtime.allocator import HEADROOM
from asyncgrad.tasks.decoding.step import Step

VOCAB, WIDTH, HEADS, KV_HEADS, HEAD, LAYERS, CONTEXT, MAX_LENGTH = 380, 32, 4, 2, 8, 2, 512, 64
PAGE_BYTES = 2 * LAYERS * 16 * KV_HEADS * HEAD * 4
END = 2
WORDS = "On day after minutes the some maps old bridge library my aunt in Lisbon"
PATIENCE = 60  # Seconds after which a test counts as hung.


def _random(shapes):
    random = np.random.default_rng(0)
    return {
        name: (random.normal(size=shape) * shape[-1] ** -0.5 + (len(shape) == 1 and "weight" in name)).astype(
            "f4"
        )
        for name, shape in shapes.items()
    }


def _llama_weights():
    shapes = {"model.embed_tokens": (VOCAB, WIDTH), "model.norm": (WIDTH,), "lm_head": (VOCAB, WIDTH)}
    layer = {
        "input_layernorm": (WIDTH,),
        "self_attn.q_proj": (WIDTH, WIDTH),
        "self_attn.k_proj": (KV_HEADS * HEAD, WIDTH),
        "self_attn.v_proj": (KV_HEADS * HEAD, WIDTH),
        "self_attn.o_proj": (WIDTH, WIDTH),
        "post_attention_layernorm": (WIDTH,),
        "mlp.gate_proj": (64, WIDTH),
        "mlp.up_proj": (64, WIDTH),
        "mlp.down_proj": (WIDTH, 64),
    }
    shapes |= {f"model.layers.{number}.{name}": layer[name] for number in range(LAYERS) for name in layer}
    weights = _random({f"{name}.weight": shape for name, shape in shapes.items()})
    weights["lm_head.weight"] *= 3  # Spread logits make near ties rare.
    weights["lm_head.weight"][:259] *= 0.2  # So that the tokens it writes are words, not stray bytes.
    return weights


LLAMA = _llama_weights()


def _save(folder, weights, **config):
    shutil.copytree(REFERENCES / "tiny/llama", folder, dirs_exist_ok=True)
    sizes = {"vocab_size": VOCAB, "hidden_size": WIDTH, "num_attention_heads": HEADS, "intermediate_size": 64}
    (folder / "config.json").write_text(json.dumps(sizes | config))
    save_file(weights, folder / "model.safetensors")
    return folder


def save_llama(folder, **config):
    sizes = {"num_hidden_layers": LAYERS, "num_key_value_heads": KV_HEADS, "max_position_embeddings": CONTEXT}
    return _save(folder, LLAMA, **{"model_type": "llama", "eos_token_id": END} | sizes | config)


def save_bert(folder):
    tables = {"word": VOCAB, "position": MAX_LENGTH, "token_type": 2}
    shapes = {f"embeddings.{name}_embeddings.weight": (rows, WIDTH) for name, rows in tables.items()}
    layer = {f"attention.self.{name}": (WIDTH, WIDTH) for name in ("query", "key", "value")} | {
        "attention.output.dense": (WIDTH, WIDTH),
        "attention.output.LayerNorm": (WIDTH,),
        "intermediate.dense": (64, WIDTH),
        "output.dense": (WIDTH, 64),
        "output.LayerNorm": (WIDTH,),
    }
    modules = {"embeddings.LayerNorm": (WIDTH,)} | {f"encoder.layer.0.{name}": layer[name] for name in layer}
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return _save(
        folder, _random(shapes), model_type="bert", num_hidden_layers=1, max_position_embeddings=MAX_LENGTH
    )


def logits(ids):
    """The tiny Llama's logits after each of `ids`, in float64, with no cache."""
    count = len(ids)
    angles = np.arange(count)[:, None] * np.tile(10000.0 ** (-np.arange(0, HEAD, 2) / HEAD), 2)

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * LLAMA[f"{name}.weight"]

    def linear(x, name):
        return x @ LLAMA[f"{name}.weight"].T

    def heads(x, name):
        split = linear(x, name).reshape(count, -1, HEAD).swapaxes(0, 1)
        return split.repeat(HEADS // len(split), 0)

    def rotated(x):
        first, second = np.split(x, 2, -1)
        return x * np.cos(angles) + np.concatenate([-second, first], -1) * np.sin(angles)

    x = LLAMA["model.embed_tokens.weight"][ids].astype(float)
    for layer in (f"model.layers.{number}" for number in range(LAYERS)):
        normed = norm(x, f"{layer}.input_layernorm")
        q, k, v = (heads(normed, f"{layer}.self_attn.{name}_proj") for name in "qkv")
        scores = np.tril(np.exp(rotated(q) @ rotated(k).swapaxes(1, 2) / HEAD**0.5))
        mixed = (scores @ v / scores.sum(-1, keepdims=True)).swapaxes(0, 1).reshape(count, WIDTH)
        x = x + linear(mixed, f"{layer}.self_attn.o_proj")
        normed = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = linear(normed, f"{layer}.mlp.gate_proj"), linear(normed, f"{layer}.mlp.up_proj")
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down_proj")
    return linear(norm(x, "model.norm"), "lm_head")


def assert_greedy(prompt, tokens, count, penalty=1):
    """There are `count` tokens, and each is the likeliest after those before it, up to rounding."""
    assert len(tokens) == count
    ids = [*prompt, *tokens]
    for place, row in enumerate(logits(ids)[len(prompt) - 1 : -1], len(prompt)):
        seen = np.unique(ids[:place])
        row[seen] = np.where(row[seen] < 0, row[seen] * penalty, row[seen] / penalty)
        assert row[ids[place]] > row.max() - 1e-3, f"token {place} is not the likeliest"


def prompt(seed, length):
    return np.random.default_rng(seed).integers(259, VOCAB, length).tolist()


def text(seed, words):
    return " ".join(np.random.default_rng(seed).choice(WORDS.split(), words))


async def until(condition):
    with anyio.fail_after(PATIENCE):
        while not condition():
            await anyio.sleep(0.002)


async def at_rest(device):
    """The memory in use, once the work of earlier callers has let go of its own."""
    gc.collect()
    for _ in range(2):  # What the first one's end releases is released on a later turn of the device's loop.
        await device.synchronize()
    return device.memory().in_use


async def returns_to(device, in_use):
    """Work that was already under way may hold memory a little longer than its caller waits."""
    with contextlib.suppress(TimeoutError):
        await until(lambda: device.memory().in_use == in_use)
    assert device.memory().in_use == in_use


async def together(*calls):
    """Every call's result or error. A call that hangs fails the test."""
    async with asyncio.timeout(PATIENCE):
        return await asyncio.gather(*calls, return_exceptions=True)


@contextlib.contextmanager
def held(device):
    """Stop a device's thread, so that calls pile up and are all in flight together."""
    gate = threading.Event()
    device.worker.post(lambda: gate.wait(PATIENCE))
    try:
        yield
    finally:
        gate.set()


async def piled_up(device, calls):
    """Like `together`, but the device sees none of the calls until all have been made."""
    with held(device):
        tasks = [asyncio.ensure_future(call) for call in calls]
        await asyncio.sleep(0)
    return await together(*tasks)


def watch_tokenizer(monkeypatch, model):
    """A list that gains the length of each text that a model tokenises."""
    lengths, real = [], model._tokenizer._backend

    class Watched:
        def __getattr__(self, name):
            return getattr(real, name)

        def encode_batch_fast(self, texts, **options):
            lengths.extend(map(len, texts))
            return real.encode_batch_fast(texts, **options)

    monkeypatch.setattr(model._tokenizer, "_backend", Watched())
    return lengths


@contextlib.contextmanager
def no_cycle_collector():
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def watch_steps(monkeypatch, delay=0):
    """A list that gains each decoding step's (prompt length, first token, tokens) for every sequence."""
    steps, launch = [], Step.launch

    def watched(step, feeds, *rest):
        steps.append([(feed.sequence.prompt_tokens, feed.start, feed.tokens) for feed in feeds])
        time.sleep(delay)
        return launch(step, feeds, *rest)

    monkeypatch.setattr(Step, "launch", watched)
    return steps


async def leave_only(device, nbytes):
    """Lower a device's limit to what it uses now, plus `nbytes` for KV memory and the room kept for reads."""
    in_use = await at_rest(device)
    await device.free_cache()
    device.backend.allocator.limit = in_use + HEADROOM + nbytes
