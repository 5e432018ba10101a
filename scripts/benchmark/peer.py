"""ONNX Runtime's WebGPU provider in a child process, where its crashes cost one row and no more."""

import multiprocessing
import os
import statistics
import sys
from multiprocessing.connection import Connection
from typing import Any

PATIENCE = 120  # seconds for one answer


class PeerError(Exception):
    """The peer failed, crashed or hung."""


class Peer:
    def __init__(self, allow_software: bool) -> None:
        if allow_software:
            os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"
        self.start()

    def start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs,), daemon=True)
        self.process.start()
        theirs.close()

    def ask(self, *request: object) -> Any:
        try:
            self.pipe.send(request)
            if not self.pipe.poll(PATIENCE):
                raise TimeoutError(f"no answer in {PATIENCE} s")
            return self.pipe.recv()
        except (EOFError, OSError) as error:
            self.close()
            self.start()
            raise PeerError(f"the peer stopped with {error!r}; stderr has the cause") from error

    def close(self) -> None:
        self.process.kill()
        self.process.join()


def serve(pipe: Connection) -> None:
    """Answers ("open", workload, *arguments) with the outputs and trial times of each way to do it, and
    ("time", label, seconds) with samples of one way. An error ends the process with its traceback.
    """
    from . import workloads

    ways: dict[str, workloads.Way] = {}
    while True:
        verb, name, *arguments = pipe.recv()
        if verb == "time":
            pipe.send(ways[name].sample(*arguments))
            continue
        ways.clear()
        trials = []
        try:
            for way in getattr(workloads, name)(*arguments):
                output = way.run()
                trials.append((statistics.median(way.sample(0.1, trial=True)), way.label, output))
                ways[way.label] = way
        except Exception as error:
            if not ways:
                raise
            print(f"The peer has only {list(ways)} for {name}: {error}", file=sys.stderr)
        pipe.send(trials)
