"""The steps by which a task gets from the name of a checkpoint to a model that is ready on a device."""

import asyncio
import inspect
import logging
import os
import threading
from collections.abc import Awaitable, Callable, Sequence
from functools import cached_property, partial
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from typing import Self, TypedDict

from asyncgrad.checkpoint.config import Config
from asyncgrad.checkpoint.source import Checkpoint, Progress, find_checkpoint
from asyncgrad.checkpoint.weights import Stored, load_module, read_headers, untied
from asyncgrad.device import Device, DeviceLike, check_positive
from asyncgrad.errors import (
    InputTypeError,
    OutOfMemoryError,
    UnsupportedError,
)
from asyncgrad.nn import Module
from asyncgrad.nn.precision import check_dtype
from asyncgrad.runtime.gil import sharing_the_gil
from asyncgrad.runtime.worker import Inbox
from asyncgrad.tasks.progress import ProgressBars
from asyncgrad.tasks.threads import in_thread
from asyncgrad.tasks.tokenizer import Tokenizer

type Source = str | os.PathLike[str]
type Architecture = Callable[[Config], Module]

logger = logging.getLogger("asyncgrad")


class LoadOptions(TypedDict, total=False):
    device: DeviceLike
    dtype: str | None
    revision: str | None
    refresh: bool
    progress: bool | Progress | None
    architecture: Architecture | None
    max_waiting: int | None


class Loader:
    """The steps of a task's `load`. Progress is reported on the caller's event loop."""

    checkpoint: Checkpoint
    _build: Architecture

    def __init__(
        self,
        device: DeviceLike = "auto",
        dtype: str | None = None,
        revision: str | None = None,
        refresh: bool = False,
        progress: bool | Progress | None = None,
        architecture: Architecture | None = None,
        max_waiting: int | None = None,
    ) -> None:
        check_dtype(dtype)
        if not (progress is None or isinstance(progress, bool) or callable(progress)):
            raise InputTypeError(
                f"progress must be True or a function of (stage, done, total), not {progress!r}"
            )
        if inspect.iscoroutinefunction(progress):
            raise InputTypeError("progress is called and never awaited, so define it with a plain def")
        if isinstance(architecture, Module) or not (architecture is None or callable(architecture)):
            raise InputTypeError(f"architecture must be a model class, not {architecture!r:.60}")
        self.max_waiting = check_positive("max_waiting", max_waiting)
        self.device, self.dtype = Device.get(device), dtype
        self._find = partial(find_checkpoint, revision=revision, refresh=refresh)
        self._progress = ProgressBars() if progress is True else progress or None
        self._architecture, self._inbox = architecture, Inbox.current()

    @classmethod
    async def start(cls, source: Source, role: str, options: LoadOptions) -> Self:
        """Find or download the checkpoint, while the device opens. `role` names a class in models/."""
        if unknown := options.keys() - LoadOptions.__annotations__.keys():
            raise InputTypeError(f"load() has no option {unknown.pop()!r}")
        loader, cancelled = cls(**options), threading.Event()
        loader._build = partial(_build, loader._architecture, source, role)
        await loader.device.start_opening()
        find = partial(loader._find, source, progress=loader.report, cancelled=cancelled, check=loader._build)
        try:
            loader.checkpoint = await in_thread(find)
        finally:
            cancelled.set()
        return loader

    def report(self, stage: str, done: int, total: int) -> None:
        if self._progress:
            self._inbox.post(partial(self._tell, stage, done, total))

    def _tell(self, stage: str, done: int, total: int) -> None:
        try:
            if self._progress:
                self._progress(stage, done, total)
        except Exception:
            self._progress = None
            logger.exception("the progress callback failed, and will not be called again")

    async def read[T](self, reader: Callable[[Checkpoint], T]) -> T:
        return await in_thread(partial(reader, self.checkpoint))

    @cached_property
    def _stored(self) -> dict[str, Stored]:
        """The checkpoint's own tensors. This blocks."""
        return read_headers(self.checkpoint.folder)

    async def model(self) -> Module:
        """The architecture, built from config.json, with no weights yet."""
        return await in_thread(lambda: self._build(untied(self.checkpoint.config, self._stored)))

    async def tokenizer(self, lowercase: bool = False) -> Tokenizer:
        self._tell("tokenizer", 0, 1)
        tokenizer = await self.read(partial(Tokenizer.load, lowercase=lowercase))
        self._tell("tokenizer", 1, 1)
        return tokenizer

    async def weights(self, module: Module, folder: Path | None = None) -> None:
        found = await in_thread(lambda: read_headers(folder) if folder else self._stored)
        report = partial(self.report, "weights")
        await self.device.run(lambda _: load_module(module, found, self.device, self.dtype, report))

    async def record[T](
        self, sizes: Sequence[int], required: int, record: Callable[[int], Awaitable[T]]
    ) -> dict[int, T]:
        """On the device's thread: a capture for each size, so that no later call compiles anything.

        Sizes above `required` only make large batches faster, so under a memory limit they must fit easily.
        """
        allocator, captures = self.device.backend.allocator, {}
        self.report("compile", 0, len(sizes))

        async def one(size: int) -> None:
            captures[size] = await record(size)
            self.report("compile", len(captures), len(sizes))

        async def side_by_side() -> None:
            tasks = [asyncio.create_task(one(size)) for size in sizes]
            try:
                await asyncio.gather(*tasks)
            finally:
                while tasks:  # A failed task holds this frame, through its traceback.
                    tasks.pop().cancel()

        async def while_they_fit() -> None:
            each = 0.0
            for size in sizes:
                before = allocator.room_now()
                if size <= required or each * size < before / 4:
                    try:
                        await one(size)
                    except OutOfMemoryError:
                        if size <= required:
                            raise
                        break
                    each = (before - allocator.room_now()) / size
            self.report("compile", len(sizes), len(sizes))

        with sharing_the_gil():
            await (while_they_fit() if allocator.limit else side_by_side())
        return dict(sorted(captures.items()))


def _build(architecture: Architecture | None, source: Source, role: str, config: Config) -> Module:
    for key in ("quantization_config", "transformers_weights", "configuration_files", "per_layer_config"):
        config.choice(key, None, {})
    return (architecture or _architecture(source, role, config))(config)


def _architecture(source: Source, role: str, config: Config) -> Architecture:
    if "pretrained_cfg" in config or config.get("model_type") == "timm_wrapper":
        raise UnsupportedError(
            f"{source} is in timm's format, which is not read; use a checkpoint in transformers' format, "
            "such as microsoft/resnet-50 or google/vit-base-patch16-224"
        )
    kind, files = str(config["model_type"]), iter_modules(import_module("asyncgrad.models").__path__)
    names = [file.name for file in files if file.name[0] != "_"]

    def class_in(name: str) -> Architecture | None:
        return getattr(import_module(f"asyncgrad.models.{name}"), role, None)

    if (wanted := kind.replace("-", "_")) in names and (found := class_in(wanted)):
        return found
    known = [name.replace("_", "-") for name in names if class_in(name)]
    raise UnsupportedError(
        f"{source} is a {kind!r} model, which this task cannot run; "
        f"use one of type {', '.join(known)}, or pass your own class as architecture="
    )
