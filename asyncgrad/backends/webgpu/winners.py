"""The plans that `asyncgrad tune` found fastest on an adapter, kept on disk."""

import json
import os
import tempfile
from hashlib import sha256
from pathlib import Path

from asyncgrad.backends.webgpu.wgsl.choose import plans
from asyncgrad.backends.webgpu.wgsl.tiles import SKELETON_VERSION, Plan, Target
from asyncgrad.ir.kernel import Kernel


class Winners:
    """Opening and saving block. A new driver or new skeletons get a new file, so none is ever stale."""

    def __init__(self, adapter: str) -> None:
        folder = os.environ.get("ASYNCGRAD_CACHE") or Path("~/.cache/asyncgrad").expanduser()
        self.path = Path(folder, f"tiles-{_digest((adapter, SKELETON_VERSION))}.json")
        try:
            self._plans = dict(json.loads(self.path.read_bytes()))
        except (OSError, ValueError, TypeError, RecursionError):
            self._plans = {}

    def get(self, kernel: Kernel, target: Target) -> Plan | None:
        """The file only picks among the plans that can run the kernel, so a damaged entry does no harm."""
        if not self._plans or not (name := self._plans.get(_key(kernel))):
            return None
        return next((plan for plan in plans(kernel, target) if repr(plan) == name), None)

    def add(self, kernel: Kernel, plan: Plan) -> None:
        self._plans[_key(kernel)] = repr(plan)

    def save(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=self.path.parent, delete=False) as file:
            json.dump(self._plans, file, indent=1)
        os.replace(file.name, self.path)


def _key(kernel: Kernel) -> str:
    return f"{kernel.name} {_digest(kernel)}"


def _digest(value: object) -> str:
    return sha256(repr(value).encode()).hexdigest()[:16]
