"""Print the memory that each dtype saves and the accuracy that it costs, as a Markdown table.

python scripts/measure_precision.py --embedder NAME --generator NAME [--device DEVICE]

The text is Python's own language reference, as pydoc ships it, so nothing more is downloaded.
"""

import argparse
import asyncio
from pydoc_data.topics import topics

import numpy as np

from asyncgrad import Device, Embedder, Tensor, nn
from asyncgrad.nn.paged import PAGE
from asyncgrad.nn.precision import DTYPES
from asyncgrad.tasks.loader import Loader

PARAGRAPHS = 200
WINDOWS, WINDOW = 8, 256  # Of tokens, each with no earlier context.


def prose():
    blocks = (block for _, text in sorted(topics.items()) for block in text.split("\n\n"))
    paragraphs = (" ".join(block.split()) for block in blocks if block[:1].isupper())
    return list(dict.fromkeys(text for text in paragraphs if 150 < len(text) < 600))[:PARAGRAPHS]


async def load_weights(name, role, dtype, device):
    loader = await Loader.start(name, role, {"device": device, "dtype": dtype})
    model = await loader.model()
    await loader.weights(model)
    return loader, model


async def weight_bytes(name, role, dtype):
    async with await Device.open("webgpu") as device:
        _kept = await load_weights(name, role, dtype, device)
        await device.synchronize()
        return device.memory().in_use


async def embeddings(name, dtype, device):
    async with await Embedder.load(name, dtype=dtype, device=device) as embedder:
        return await embedder.embed(prose(), normalize=True)


async def log_likelihoods(name, dtype, device):
    loader, model = await load_weights(name, "Decoder", dtype, device)
    ids = (await loader.tokenizer()).encode("\n\n".join(prose()))
    (layers, *head), places, found = model.cache_shape, np.arange(WINDOW), []
    positions, ranges = Tensor(places, device=device), Tensor(np.stack([0 * places, places + 1], 1))
    for window in np.reshape(ids[: WINDOWS * (WINDOW + 1)], (WINDOWS, -1)):
        pools = [Tensor(np.zeros((WINDOW, *head), np.float32), device=device) for _ in range(2 * layers)]
        cache = nn.KVCache(pools, positions, Tensor.arange(WINDOW // PAGE), ranges)
        logits = await model(Tensor(window[:-1]), positions, cache, positions).numpy()
        logits -= logits.max(-1, keepdims=True)
        found.append(logits[places, window[1:]] - np.log(np.exp(logits).sum(-1)))
    return np.concatenate(found)


def cosines(vectors, original):
    each = np.vecdot(vectors, original)
    return f"cosine {each.mean():.5f}, worst {each.min():.5f}"


def perplexity(found, original):
    return f"perplexity {np.exp(-found.mean()):.2f} ({np.expm1(original.mean() - found.mean()):+.1%})"


async def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--embedder", action="append", default=[])
    parser.add_argument("--generator", action="append", default=[])
    parser.add_argument("--device", default="auto", help="for accuracy; memory is measured on webgpu")
    args = parser.parse_args()
    jobs = [(name, "Encoder", embeddings, cosines) for name in args.embedder]
    jobs += [(name, "Decoder", log_likelihoods, perplexity) for name in args.generator]
    print("| Model | `dtype` | Weights | Accuracy |\n|---|---|---|---|")
    for name, role, measure, compare in jobs:
        results = {}
        for dtype in DTYPES:
            results[dtype] = await measure(name, dtype, args.device)
            size = await weight_bytes(name, role, dtype) / 2**20
            print(
                f"| {name} | {dtype} | {size:.0f} MiB | {compare(results[dtype], results[None])} |",
                flush=True,
            )


if __name__ == "__main__":
    asyncio.run(main())
