"""Find adapters, and open a wgpu device on one. These calls block."""

import os
import threading
from collections.abc import Mapping
from typing import Any

import wgpu

from asyncgrad.errors import DeviceError
from asyncgrad.runtime.backend import DeviceInfo

KINDS = ("DiscreteGPU", "IntegratedGPU", "VirtualGPU", "Unknown", "CPU")  # Best first.
APIS = ("Vulkan", "Metal", "D3D12")  # Not OpenGL, which lacks limits that the kernels need.
TIMESTAMPS = "timestamp-query"

_lock = threading.Lock()  # wgpu makes its one instance on first use, unguarded.
_pid = os.getpid()


def find_adapters() -> list[Any]:
    """Best first, and each once: Windows offers a card through both Vulkan and D3D12."""
    if os.getpid() != _pid:  # The driver's threads are gone, and any call would wait for them for ever.
        raise DeviceError(
            "WebGPU was used before the process forked, and cannot be used in the child; "
            "load models after forking, or use the 'spawn' start method or device='cpu'"
        )
    with _lock:
        adapters = [
            found for found in wgpu.gpu.enumerate_adapters_sync() if found.info["backend_type"] in APIS
        ]
    adapters.sort(
        key=lambda found: (KINDS.index(found.info["adapter_type"]), APIS.index(found.info["backend_type"]))
    )
    apis: dict[tuple[int, int], str] = {}
    return [
        found
        for found in adapters
        if apis.setdefault((found.info["vendor_id"], found.info["device_id"]), found.info["backend_type"])
        == found.info["backend_type"]
    ]


def describe(adapter: Any, device: Any = None) -> DeviceInfo:
    info, granted = adapter.info, device or adapter
    software = info["adapter_type"] == "CPU"
    return DeviceInfo(
        info["device"], info["backend_type"], software, frozenset(granted.features), dict(granted.limits)
    )


def request_device(adapter: Any, limits: Mapping[str, int] | None) -> Any:
    features = [TIMESTAMPS] if limits is None and TIMESTAMPS in adapter.features else []
    try:
        return adapter.request_device_sync(required_features=features, required_limits=dict(limits or {}))
    except (RuntimeError, KeyError, OverflowError, TypeError, wgpu.GPUError) as error:
        raise DeviceError(f"cannot open {adapter.info['device']}: {error}") from error
