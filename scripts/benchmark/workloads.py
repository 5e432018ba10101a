"""What the peer does for each job. This runs in the peer's own process.

A workload yields every way to do its job: with and without graph capture, or at several batch sizes.
"""

import functools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
import onnxruntime_ep_webgpu as webgpu
from tokenizers import Tokenizer

from . import graphs
from .inputs import Array, Preprocessor

DTYPES = {"tensor(int32)": np.int32, "tensor(float)": np.float32, "tensor(float16)": np.float16}


@dataclass
class Way:
    label: str
    run: Callable[[], Any]
    per: int = 1
    trial: Callable[[], Any] | None = None  # a shorter run that is enough to compare ways

    def sample(self, seconds: float, trial: bool = False) -> list[float]:
        run = self.trial if trial and self.trial else self.run
        samples: list[float] = []
        while not samples or sum(samples) < seconds:
            start = time.perf_counter()
            run()
            samples.append(time.perf_counter() - start)
        return [sample / self.per for sample in samples]


@functools.cache
def adapter() -> Any:
    ort.register_execution_provider_library("webgpu", webgpu.get_library_path())
    for device in ort.get_ep_devices():
        if device.ep_name == webgpu.get_ep_name():
            return device
    raise RuntimeError("ONNX Runtime finds no GPU; pass --small for a software adapter, or --no-peer")


def open_session(path: Path, capture: bool) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.enable_mem_pattern = not capture
    settings = {"validationMode": "disabled", "powerPreference": "high-performance"}
    options.add_provider_for_devices([adapter()], settings | {"enableGraphCapture": str(int(capture))})
    return ort.InferenceSession(path, sess_options=options)


class Session:
    """Host arrays in, the first output out. Buffers stay in place, as capture and KV caches need."""

    def __init__(self, path: Path, capture: bool) -> None:
        self.session, self.capture = open_session(path, capture), capture
        self.label = "captured" if capture else "uncaptured"
        self.inputs = {value.name: self.allocate(value) for value in self.session.get_inputs()}
        result, *presents = self.session.get_outputs()
        self.result = self.allocate(result)
        self.host = ort.OrtValue.ortvalue_from_numpy(np.zeros(result.shape, DTYPES[result.type]))
        self.binding = self.session.io_binding()
        for name, buffer in self.inputs.items():
            self.binding.bind_ortvalue_input(name, buffer)
        self.binding.bind_ortvalue_output(result.name, self.result)
        pasts = [buffer for name, buffer in self.inputs.items() if name.startswith("past")]
        for present, past in zip(presents, pasts, strict=True):
            self.binding.bind_ortvalue_output(present.name, past)
        self.plain = not capture and not pasts

    def allocate(self, value: Any) -> Any:
        return self.session.create_ortvalue_from_shape_and_type(value.shape, DTYPES[value.type], "webgpu")

    def __call__(self, **feed: Array) -> Array:
        if self.plain:
            return np.asarray(self.session.run(None, feed)[0], np.float32)
        for name, array in feed.items():
            if name == "total" and not self.capture:  # attention reads it on the host, unless captured
                self.binding.bind_cpu_input(name, array)
            else:
                ort.copy_tensors([ort.OrtValue.ortvalue_from_numpy(array)], [self.inputs[name]])
        self.session.run_with_iobinding(self.binding)
        ort.copy_tensors([self.result], [self.host])
        return np.array(self.host.numpy(), np.float32)


def sessions(path: Path) -> Iterator[Session]:
    return (Session(path, capture) for capture in (False, True))


def next_token(session: Session, ids: list[int], total: int) -> int:
    lengths = {"last": np.array([total - 1], np.int32), "total": np.array(total, np.int32)}
    return int(session(ids=np.array([ids], np.int32), **lengths).argmax())


def decode(folder: Path, dtype: str, prompt: list[int], count: int) -> Iterator[Way]:
    """The prompt is read once and never timed, which favours the peer a little."""

    def run(session: Session, steps: int) -> list[int]:
        tokens = prompt[-1:]
        for step in range(steps):
            tokens.append(next_token(session, tokens[-1:], len(prompt) + step))
        return tokens[1:]

    for session in sessions(graphs.llama(graphs.Graph(folder, dtype), 1, len(prompt) + count)):
        for total, token in enumerate(prompt[:-1], 1):
            next_token(session, [token], total)
        steps = functools.partial(run, session)
        yield Way(session.label, functools.partial(steps, count), count, functools.partial(steps, 4))


def prefill(folder: Path, dtype: str, prompt: list[int]) -> Iterator[Way]:
    def run(session: Session) -> list[int]:
        return [next_token(session, prompt, len(prompt))]

    for session in sessions(graphs.llama(graphs.Graph(folder, dtype), len(prompt), len(prompt))):
        yield Way(session.label, functools.partial(run, session))


def unit(pooled: Array) -> Array:
    return np.asarray(pooled[:, 0] / np.linalg.norm(pooled, axis=2))


def open_tokenizer(folder: Path, limit: int) -> Any:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(limit)
    return tokenizer


def embed(folder: Path, dtype: str, ids: list[list[int]], texts: list[str] | None) -> Iterator[Way]:
    """A batch of one length, from its texts where they are given."""
    tokenizer, prepared = open_tokenizer(folder, len(ids[0])), np.array(ids, np.int32)

    def run(session: Session) -> Array:
        batch = np.array([e.ids for e in tokenizer.encode_batch_fast(texts)], np.int32) if texts else prepared
        return unit(session(ids=batch))

    for session in sessions(graphs.bert(graphs.Graph(folder, dtype), (len(ids), len(ids[0])))):
        yield Way(session.label, functools.partial(run, session))


def corpus(folder: Path, dtype: str, texts: list[Any], limit: int) -> Iterator[Way]:
    """Texts or pairs, sorted by length into padded batches. Their shapes vary, which rules out capture."""
    tokenizer, graph = open_tokenizer(folder, limit), graphs.Graph(folder, dtype)
    session = open_session(graphs.bert(graph, None), capture=False)

    def padded(rows: list[list[int]]) -> Array:
        table = np.zeros((len(rows), len(rows[-1])), np.int32)
        for into, row in zip(table, rows, strict=True):
            into[: len(row)] = row
        return table

    def run(size: int) -> Array:
        encodings = tokenizer.encode_batch_fast(texts)
        order, results = np.argsort([len(encoding) for encoding in encodings]).tolist(), []
        for batch in batched(order, size):
            ids = padded([encodings[index].ids for index in batch])
            keep, positions = (ids != 0).astype(dtype)[:, None], np.arange(ids.shape[1], dtype=np.int32)
            feed = {"ids": ids, "keep": keep, "positions": positions}
            if graph.classifies:
                feed["types"] = padded([encodings[index].type_ids for index in batch])
            results += session.run(None, feed)
        rows = np.concatenate(results, dtype=np.float32)[np.argsort(order)]
        return rows if graph.classifies else unit(rows)

    for size in (64, 256):
        yield Way(f"batches of {size}", functools.partial(run, size))


def classify(folder: Path, dtype: str, paths: list[Path], from_files: bool) -> Iterator[Way]:
    """From pixels, the peer is handed floats that are already normalised."""
    graph, preprocess = graphs.Graph(folder, dtype), Preprocessor(folder)
    build = {"resnet": graphs.resnet, "vit": graphs.vit}[graph.config["model_type"]]
    prepared = preprocess(paths, dtype)

    def run(session: Session) -> Array:
        return session(images=preprocess(paths, dtype) if from_files else prepared)

    for session in sessions(build(graph, len(paths))):
        yield Way(session.label, functools.partial(run, session))
