"""What the commands share: loading a model, profiling it, and printing."""

import contextlib
import json
import logging
import sys
from argparse import Namespace
from collections.abc import AsyncIterator
from typing import Any

from asyncgrad.checkpoint.config import exists
from asyncgrad.checkpoint.source import Checkpoint, find_checkpoint
from asyncgrad.cli.arguments import DEFAULT_MODELS
from asyncgrad.device import Device
from asyncgrad.tasks.loader import LoadOptions
from asyncgrad.tasks.progress import ProgressBars, bar_class

TASKS = {
    "ForCausalLM": "Generator",
    "LMHeadModel": "Generator",
    "ForImageClassification": "ImageClassifier",
    "ForSequenceClassification": "TextClassifier",
    "Whisper": "Transcriber",
}

warn = logging.getLogger("asyncgrad").warning


def shows_progress(args: Namespace) -> bool:
    return sys.stderr.isatty() if args.progress is None else bool(args.progress)


def progress_bar(shown: bool, unit: str, total: int | None = None) -> Any:
    return bar_class()(total=total, unit=f" {unit}", leave=False, disable=not shown)


def model_name(args: Namespace, command: str) -> str:
    return DEFAULT_MODELS[command] if args.model is None else str(args.model)


def load_options(args: Namespace) -> LoadOptions:
    return {
        "device": args.device,
        "dtype": args.dtype,
        "revision": args.revision,
        "refresh": args.refresh,
        "progress": shows_progress(args),
    }


def fetch(name: str, args: Namespace) -> Checkpoint:
    """Find or download a checkpoint, with no device. This blocks."""
    progress = ProgressBars() if shows_progress(args) else None
    return find_checkpoint(name, revision=args.revision, refresh=args.refresh, progress=progress)


def task_name(checkpoint: Checkpoint) -> str:
    """The class that runs a checkpoint, going by the class that saved it."""
    saved_as = str(checkpoint.config.get("architectures"))
    if exists(checkpoint.folder / "modules.json") and "Classification" not in saved_as:
        return "Embedder"  # Some are built on a language model.
    return next((task for hint, task in TASKS.items() if hint in saved_as), "Embedder")


@contextlib.asynccontextmanager
async def profiled(device: Device, args: Namespace) -> AsyncIterator[None]:
    if not (args.profile or args.trace or args.wgsl):
        yield
        return
    async with device.profile() as profile:
        yield
    if args.profile:
        print(profile.table(), file=sys.stderr)
    if args.trace:
        profile.save_trace(args.trace)
    if args.wgsl:
        with open(args.wgsl, "w", encoding="utf-8") as file:
            print(profile.source(), file=file)


def print_json(record: dict[str, Any]) -> None:
    print(json.dumps(record, ensure_ascii=False), flush=True)
