"""Measurements that need a fresh process, with nothing compiled and no PyTorch in it.

Usage: python -m benchmark.probes NAME ARGUMENTS_AS_JSON. It prints one line of JSON.
"""

import asyncio
import json
import re
import sys
import threading
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import asyncgrad

PHASES = ("opening", "weights", "compile", "inference")


async def answer(task: Any, prompt: Any, count: int) -> list[Any]:
    if isinstance(prompt[0], str):
        return list((await task.embed(prompt))[0].tolist())
    return list((await task.generate(prompt, max_tokens=count, temperature=0, ignore_eos=True)).token_ids)


async def first_result(task: str, folder: str, device: str, prompt: Any) -> dict[str, Any]:
    result = await answer(await getattr(asyncgrad, task).load(folder, device=device), prompt, 1)
    return {"at": time.time(), "result": result}


async def heartbeat(task: str, folder: str, device: str, prompt: Any, count: int) -> dict[str, Any]:
    """The longest wait of a 1 ms heartbeat in each phase, and the share of a core used when idle."""
    load = getattr(asyncgrad, task).load  # as `from asyncgrad import ...` does, before a program's loop runs
    beats, events = [time.perf_counter()], []

    async def beat() -> None:
        while True:
            await asyncio.sleep(0.001)
            beats.append(time.perf_counter())

    def progress(stage: str, done: int, total: int) -> None:
        events.append((time.perf_counter(), stage))

    beating = asyncio.create_task(beat())
    async with await load(folder, device=device, progress=progress) as model:
        loaded = time.perf_counter()
        await asyncio.sleep(0.005)  # so that no wait spans both phases
        for _ in range(2):
            result = await answer(model, prompt, count)
        await asyncio.sleep(0.005)  # lets the beat after the last call land
        beating.cancel()
        await asyncio.sleep(0.2)  # lets BLAS threads stop spinning
        used = time.process_time()
        await asyncio.sleep(0.5)
        idle = (time.process_time() - used) / 0.5

    # Parsing lasts from the stage's first report to its last, or to the next stage if it reports once.
    parsing = [at for at, stage in events if stage == "tokenizer"]
    if len(parsing) == 1:
        parsing.append(next((at for at, _ in events if at > parsing[0]), loaded))
    began = {stage: at for at, stage in reversed(events)} | {"opening": 0.0, "inference": loaded}
    waits = dict.fromkeys(("tokenizer", *PHASES), 0.0)
    for start, end in pairwise(beats):
        excused = max(0, min(end, parsing[-1]) - max(start, parsing[0])) if parsing else 0
        phase = [phase for phase in PHASES if began[phase] <= (start + end) / 2][-1]
        waits[phase] = max(waits[phase], end - start - excused)
        waits["tokenizer"] = max(waits["tokenizer"], excused)
    return {"waits": waits, "idle": idle, "result": result}


def anonymous_memory() -> int:
    return int(re.findall(r"RssAnon:\s+(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024


async def weights(path: str, name: str, tensor: str) -> dict[str, Any]:
    """The seconds of three loads, the host memory that they add, and the end of one tensor."""
    seconds, done = [], threading.Event()
    async with await asyncgrad.Device.open(name) as device:
        sizes = [anonymous_memory()]

        def watch() -> None:
            while not done.wait(0.005):
                sizes.append(anonymous_memory())

        threading.Thread(target=watch, daemon=True).start()
        for _ in range(3):
            tensors, start = {}, time.perf_counter()
            tensors = await asyncgrad.load_safetensors(path, device=device)
            await device.synchronize()
            seconds.append(time.perf_counter() - start)
        done.set()
        row = (await tensors[tensor].numpy())[-1].astype(float).tolist()
    return {"seconds": seconds, "added": max(sizes) - sizes[0], "row": row}


if __name__ == "__main__":
    print(json.dumps(asyncio.run(globals()[sys.argv[1]](*json.loads(sys.argv[2])))))
