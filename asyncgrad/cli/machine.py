"""`asyncgrad devices`, `download` and `tune`, which get a machine ready."""

from argparse import Namespace

from asyncgrad.cli.common import print_json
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
