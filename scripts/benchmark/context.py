"""What every job is handed: the settings of the run, its inputs and the peer."""

import os
import statistics
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

import asyncgrad

from . import checkpoints, inputs, reference
from .peer import Peer, PeerError
from .timing import Check, Contender, Row, blocking, race

Rows = AsyncIterator[Row]
TITLES = {
    "minilm": "MiniLM",
    "bert-base": "BERT-base",
    "135m": "135M",
    "1b": "1B",
    "resnet": "ResNet-50",
    "vit": "ViT-base",
}


@dataclass
class Bench:
    device: str
    work: Path
    tokenizers: Path
    small: bool
    peer: Peer | None
    rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    async def describe(self) -> str:
        """The hardware and the versions that the figures hold for."""
        async with await asyncgrad.Device.open(self.device) as device:
            hardware = f"{device.info.name} ({device.info.backend}), {os.cpu_count()} CPU cores"
        packages = ["wgpu", "torch", "transformers"]
        packages += ["onnxruntime", "onnxruntime-ep-webgpu"] if self.peer else []
        shrunk = " Models and inputs are shrunk, so only the checks count." if self.small else ""
        return f"{hardware}; {', '.join(f'{name} {version(name)}' for name in packages)}.{shrunk}"

    def size(self, full: int, small: int) -> int:
        return small if self.small else full

    def checkpoint(self, name: str) -> Path:
        return checkpoints.make(name, self.work, self.tokenizers, self.small)

    async def load(self, task: Any, model: str, dtype: str | None = None) -> Any:
        return await task.load(str(self.checkpoint(model)), device=self.device, dtype=dtype)

    @cached_property
    def sentences(self) -> list[str]:
        return inputs.sentences(self.tokenizers / "sentences.txt")[: self.size(10_000, 100)]

    def ids(self, count: int) -> list[int]:
        """Ordinary tokens of every vocabulary here. They differ each time, so no prefix cache helps."""
        return list(self.rng.integers(1000, 30000, count).tolist())

    def text(self, folder: Path, tokens: int) -> str:
        """New prose that comes to exactly so many tokens, special ones included."""
        tokenizer = reference.tokenizer(folder)
        while True:
            picks = self.rng.integers(len(self.sentences), size=tokens // 4 + 1)
            text = " ".join(self.sentences[pick] for pick in picks)
            spans = tokenizer(text, truncation=True, max_length=tokens, return_offsets_mapping=True)
            text = text[: max(end for _, end in spans["offset_mapping"])]
            if len(tokenizer(text)["input_ids"]) == tokens:
                return text

    def audio(self, seconds: int) -> inputs.Array:
        """Noise at 16 kHz, whose samples a 16-bit file holds exactly."""
        return (self.rng.normal(0, 3000, seconds * 16_000).round() / 2**15).astype(np.float32)

    async def race(self, *contenders: Contender, seconds: float = 0.15) -> list[list[float]]:
        return await race(*contenders, rounds=self.size(3, 1), seconds=0 if self.small else seconds)

    async def pytorch(self, folder: Path, run: Callable[[Any], object], per: int = 1) -> float | None:
        """The seconds that `run` takes on the eager f16 model under CUDA, where there is CUDA."""
        if checkpoints.DEVICE != "cuda":
            return None
        net = reference.model(folder, "cuda", "float16")
        [samples] = await race(blocking(lambda: run(net), per), rounds=1, seconds=0.05)
        return statistics.median(samples)

    async def versus_peer(
        self,
        name: str,
        ours: Contender,
        dtype: str | None,
        workload: tuple[Any, ...],
        check: Callable[[Any], Check],
    ) -> Row:
        """Races the peer's fastest way to do a workload (name, folder, *arguments) that passes `check`."""
        name, failures = f"{name}, {dtype}" if dtype else name, []
        if peer := self.peer:
            try:
                trials = peer.ask("open", *workload[:2], dtype or "float32", *workload[2:])
                checked = [(check(output), seconds, label) for seconds, label, output in trials]
                verdict, _, label = min(checked, key=lambda way: (not way[0].passed, way[1]))

                async def theirs(seconds: float) -> list[float]:
                    return list(peer.ask("time", label, seconds))

                mine, rival = await self.race(ours, theirs)
                wrong = "".join(f" ({way} is wrong)" for result, _, way in checked if not result.passed)
                checks = [Check(verdict.passed, f"peer: {verdict.note}{wrong}")]
                return Row(name, mine, rival, f"peer {'f16' if dtype else 'f32'}, {label}", checks=checks)
            except PeerError as error:
                failures.append(Check(False, str(error)))
        [mine] = await self.race(ours)
        return Row(name, mine, checks=failures)
