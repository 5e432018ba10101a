"""`asyncgrad devices`, `download` and `tune`, which get a machine ready."""

from argparse import Namespace

import asyncgrad
from asyncgrad.cli.arguments import DEFAULT_MODELS
from asyncgrad.cli.common import fetch, load_options, print_json, task_name
from asyncgrad.device import Device


async def devices(args: Namespace) -> None:
    for name, info in await Device.available():
        if args.json:
            details = {"features": sorted(info.features), "limits": dict(info.limits)}
            print_json(
                {"device": name, "name": info.name, "backend": info.backend, "software": info.software}
                | details
            )
        else:
            print(f"{name:10}{info.name} ({info.backend}{', software' * info.software})")


async def download(args: Namespace) -> None:
    for name in _models(args):
        checkpoint = fetch(name, args)
        if args.json:
            print_json({"model": name, "revision": checkpoint.revision, "path": str(checkpoint.folder)})
        else:
            print(checkpoint.folder, flush=True)


async def tune(args: Namespace) -> None:
    from asyncgrad import tuning  # It imports wgpu, which `download` must not need.

    async with tuning.tune(args.device) as tuned:
        for name in _models(args):
            task = getattr(asyncgrad, task_name(fetch(name, args)))
            await (await task.load(name, **load_options(args))).aclose()
    if args.json:
        for kernel, default, best in tuned.results:
            print_json({"kernel": kernel, "default_seconds": default, "best_seconds": best})
        return
    faster = [
        (default / best, kernel, default, best) for kernel, default, best in tuned.results if best < default
    ]
    if faster:
        print(f"{'default us':>11} {'best us':>11} {'gain':>6}  kernel")
    for gain, kernel, default, best in sorted(faster, reverse=True):
        print(f"{default * 1e6:11.1f} {best * 1e6:11.1f} {gain:5.2f}x  {kernel}")
    print(f"{len(faster)} of {len(tuned.results)} kernels got faster. Later runs read them from {tuned.path}")


def _models(args: Namespace) -> list[str]:
    names = [*args.models, *args.model] or ["embed", "generate"]
    return list(dict.fromkeys(DEFAULT_MODELS.get(name, name) for name in names))
