"""What the commands share: loading a model, profiling it, and printing."""

import contextlib
import json
import sys
from argparse import Namespace
from collections.abc import AsyncIterator
from typing import Any

from asyncgrad.cli.arguments import DEFAULT_MODELS
from asyncgrad.device import Device
from asyncgrad.tasks.task import LoadOptions


def shows_progress(args: Namespace) -> bool:
    return sys.stderr.isatty() if args.progress is None else bool(args.progress)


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
