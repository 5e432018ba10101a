"""Embed text files on a Ray cluster, with a model in each worker. Needs ray[data].

    python scripts/ray_embed.py texts/ vectors/ --workers 4 --gpus 1

Each line that is not blank becomes a Parquet row of `path`, `text` and `embedding`, in no set order.
This starts a local cluster, or joins the one at RAY_ADDRESS, whose nodes need asyncgrad and both paths.
A local cluster asks cloud metadata services where it is, unless ~/ray_bootstrap_config.yaml exists.
"""

import argparse
import asyncio
import os
from typing import Any

from asyncgrad import Embedder

# Ray reads these as it is imported. Without the second, a local cluster listens on every interface.
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
if os.environ.setdefault("RAY_ADDRESS", "local") == "local":
    os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")

import ray

Batch = dict[str, Any]


class Embed:
    """Ray builds one in each worker, and keeps several of its calls in flight."""

    def __init__(self, model: str, device: str, gpus: float) -> None:
        if gpus:
            # Ray assigns GPUs through CUDA_VISIBLE_DEVICES, which Vulkan does not read.
            device = f"gpu:{ray.get_gpu_ids()[0]}"
        # A model is tied to no event loop, so Ray's own can use it afterwards.
        self.embedder = asyncio.run(Embedder.load(model, device=device))

    async def __call__(self, batch: Batch) -> Any:
        yield batch | {"embedding": await self.embedder.embed(batch["text"].tolist())}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("input", help="a UTF-8 text file, or a folder of them")
    parser.add_argument("output", help="a folder that does not exist yet")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument(
        "--gpus", type=float, default=0, help="GPUs to reserve for each worker: 1, or a share"
    )
    parser.add_argument("--device", default="auto", help="for workers with no GPU reserved")
    args = parser.parse_args()

    ray.init(include_dashboard=False)
    lines = ray.data.read_text(args.input, encoding="utf-8-sig", include_paths=True)
    vectors = lines.map_batches(
        Embed,
        fn_constructor_args=(args.model, args.device, args.gpus),
        compute=ray.data.ActorPoolStrategy(size=args.workers),
        batch_size=1024,
        num_gpus=args.gpus,
        num_cpus=0,  # If workers reserved every core, Ray would wait for ever for one to read files with.
    )
    vectors.write_parquet(args.output, mode=ray.data.SaveMode.ERROR)


if __name__ == "__main__":
    main()
