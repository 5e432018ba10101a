"""Jobs that start a process: start-up, the heartbeat and weight streaming."""

import asyncio
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

import asyncgrad

from . import reference
from .context import TITLES, Bench, Rows
from .encoding import batch
from .timing import Check, Row

TASKS = {"minilm": "Embedder", "135m": "Generator"}


async def python(*arguments: object) -> str:
    """What a new interpreter prints. It imports the same asyncgrad as this one."""
    path = [str(Path(file).parents[1]) for file in (asyncgrad.__file__, __file__)]
    env = os.environ | {"PYTHONPATH": os.pathsep.join([*path, *filter(None, [os.getenv("PYTHONPATH")])])}
    pipe = asyncio.subprocess.PIPE
    child = await asyncio.create_subprocess_exec(
        sys.executable,
        "-P",
        *map(str, arguments),
        env=env,
        stdin=asyncio.subprocess.DEVNULL,
        stdout=pipe,
        stderr=pipe,
    )
    try:
        output, errors = await child.communicate()
    finally:
        if child.returncode is None:
            child.kill()
    if child.returncode:
        print(errors.decode(), file=sys.stderr)
        raise RuntimeError(f"exit status {child.returncode}: {errors.decode()[-150:]}")
    return output.decode()


async def probe(name: str, *arguments: object) -> Any:
    return json.loads(await python("-m", "benchmark.probes", name, json.dumps(arguments, default=str)))


def check_answer(bench: Bench, model: str, prompt: Any, result: list[Any]) -> Check:
    folder = bench.checkpoint(model)
    if model == "135m":
        return reference.check_greedy(folder, prompt, result, None)
    expected = reference.embed(reference.model(folder), reference.tokenizer(folder)(prompt[:1])["input_ids"])
    return reference.check_close(np.array([result]), expected, None)


async def startup(bench: Bench) -> Rows:
    """The first run of each warms the files and the driver's cache, and does not count."""
    for line, most in ("import asyncgrad", 0.2), ("from asyncgrad import Embedder, Generator", None):
        code = f"import time; start = time.perf_counter(); {line}; print(time.perf_counter() - start)"
        yield Row(line, [float(await python("-c", code)) for _ in range(4)][1:], at_most=most)
    for model, prompt, limit in ("minilm", ["a cat"], 1.5), ("135m", bench.ids(16), 2.5):
        folder, samples = bench.checkpoint(model), []
        for _ in range(3):
            start = time.time()
            found = await probe("first_result", TASKS[model], folder, bench.device, prompt)
            samples.append(found["at"] - start)
        check = check_answer(bench, model, prompt, found["result"])
        yield Row(
            f"{TITLES[model]}, process start to first result", samples[1:], at_most=limit, checks=[check]
        )


async def heartbeat(bench: Bench, device: str | None = None) -> Rows:
    prompts = {"minilm": batch(bench, "minilm", (32, 128))[0], "135m": bench.ids(bench.size(200, 16))}
    for model, prompt in prompts.items():
        folder, count = bench.checkpoint(model), bench.size(16, 4)
        found = await probe("heartbeat", TASKS[model], folder, device or bench.device, prompt, count)
        title, waits = f"{f'{device}: ' if device else ''}{TITLES[model]}", found["waits"]
        parsing = Check(True, f"{waits['tokenizer'] * 1000:.0f} ms while tokenizer.json is parsed")
        check = check_answer(bench, model, prompt, found["result"])
        yield Row(f"{title}, longest heartbeat wait: opening", [waits["opening"]], checks=[parsing])
        for phase in "weights", "compile", "inference":
            name, checks = f"{title}, longest heartbeat wait: {phase}", [check] * (phase == "inference")
            yield Row(name, [waits[phase]], at_most=0.02, checks=checks)
        yield Row(f"{title}, idle", [100 * found["idle"]], at_most=1, unit="% of a core")


async def weights(bench: Bench) -> Rows:
    folder, tensor = bench.checkpoint("1b"), "model.layers.1.mlp.down_proj.weight"
    path = folder / "model.safetensors"
    found = await probe("weights", path, bench.device, tensor)
    expected = reference.model(folder).get_parameter(tensor)[-1].tolist()
    size, check = path.stat().st_size / 1e9, Check(found["row"] == expected, "a row read back")
    rates = [size / seconds for seconds in found["seconds"]]
    yield Row(f"Streaming {size:.2g} GB of weights", rates, at_least=3, unit="GB/s", checks=[check])
    yield Row("Anonymous host memory that streaming adds", [found["added"] / 2**20], at_most=256, unit="MiB")
