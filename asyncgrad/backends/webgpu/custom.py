"""A check on a user's shader that wgpu leaves out."""

import re
from typing import Any

import wgpu

from asyncgrad.errors import CompileError

COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
SHARED = re.compile(r"\bvar\s*<\s*workgroup\s*,?\s*>([^;]+);")
OVERRIDE = re.compile(r"(@id\s*\([^)]*\)\s*)?\boverride\b")


def check_workgroup_memory(device: Any, code: str) -> None:
    """A driver may crash on more than its limit. WGSL has no sizeof, but it rejects too small a @size."""
    code = OVERRIDE.sub("const", COMMENT.sub(" ", code))  # A struct's arrays need constant lengths.
    if not (members := SHARED.findall(code)):
        return
    limit = device.limits["max-compute-workgroup-storage-size"]
    probe = (
        f"struct asyncgrad_shared {{ {', '.join(members)} }}"
        f"struct asyncgrad_probe {{ @size({limit}) all: asyncgrad_shared }}"
    )
    try:
        device.create_shader_module(code=f"{code}\n{probe}")
    except wgpu.GPUError as error:  # Any other fault shows, with its right line, in the real compilation.
        if "size must be at least" in str(error):
            raise CompileError(
                f"a kernel's workgroup memory exceeds this device's {limit:,} bytes; use smaller tiles"
            ) from None
