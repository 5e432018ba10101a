"""The only file that touches wgpu's private layer.

The public API costs 40 us a dispatch, and its reads block every submit while they wait.
"""

import ctypes
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import wgpu
from cffi.cparser import Parser
from wgpu.backends.wgpu_native import _api, ffi, lib, lib_path, lib_version_info

from asyncgrad.ir.dtypes import Array, DType

type Grid = tuple[int, int, int]

checked = _api.libf  # Raises where `lib` would only log.
NULL = ffi.NULL


def _parse_type(text: str) -> Any:
    """cffi would parse all of wgpu's typedefs again for each new type name: half a second in all."""
    parser, known = Parser(), ffi._parser._declarations
    keys = [f"{kind} {word}" for word in re.findall(r"\w+", text) for kind in ("typedef", "struct", "enum")]
    parser._declarations = {key: known[key] for key in keys if key in known}
    return parser.parse_type(text)


ffi._parser.parse_type = _parse_type


def _keeping_the_gil(name: str) -> Any:
    """cffi drops the GIL at each call, and beside a busy thread it takes milliseconds to get back.

    With no `argtypes` a call takes half the time. An int then passes as 32 bits, and None as a word of 0.
    """
    function = getattr(ctypes.PyDLL(lib_path), name)
    function.restype = None
    return function


_set_pipeline = _keeping_the_gil("wgpuComputePassEncoderSetPipeline")
_set_bind_group = _keeping_the_gil("wgpuComputePassEncoderSetBindGroup")
_dispatch = _keeping_the_gil("wgpuComputePassEncoderDispatchWorkgroups")


def _address(pointer: Any) -> int:
    return int(ffi.cast("uintptr_t", pointer))


def trusted_module(device: Any, code: str) -> Any:
    """A module without injected bounds checks and loop counters, for code that clamps its own indices."""
    source = _api.new_struct_p("WGPUShaderSourceWGSL *", code=_api.to_c_string_view(code))
    source[0].chain.sType = lib.WGPUSType_ShaderSourceWGSL
    chain = ffi.cast("WGPUChainedStruct *", source)
    descriptor = _api.new_struct_p(
        "WGPUShaderModuleDescriptor *", nextInChain=chain, label=_api.to_c_string_view("")
    )
    return _api.GPUShaderModule(
        "", checked.wgpuDeviceCreateShaderModuleTrusted(device._internal, descriptor, 0), device
    )


def _argument(pointer: Any) -> Any:
    return ctypes.c_void_p.from_param(_address(pointer))


class Dispatch:
    """A pipeline with its buffers bound, each given as (buffer, offset, size)."""

    __slots__ = ("_owned", "group", "pipeline")

    def __init__(
        self, device: Any, pipeline: Any, layout: Any, ranges: Sequence[tuple[Any, int, int]]
    ) -> None:
        fields = [
            (NULL, place, buffer._internal, offset, size)
            for place, (buffer, offset, size) in enumerate(ranges)
        ]
        entries = ffi.new("WGPUBindGroupEntry[]", fields)
        descriptor = ffi.new(
            "WGPUBindGroupDescriptor *", (NULL, (NULL, 0), layout._internal, len(ranges), entries)
        )
        group = ffi.gc(
            checked.wgpuDeviceCreateBindGroup(device._internal, descriptor), lib.wgpuBindGroupRelease
        )
        self._owned = pipeline, group
        self.pipeline, self.group = _argument(pipeline._internal), _argument(group)


class Encoder:
    def __init__(self, device: Any) -> None:
        encoder = lib.wgpuDeviceCreateCommandEncoder(device._internal, NULL)
        self._encoder = ffi.gc(encoder, lib.wgpuCommandEncoderRelease)
        self._pass: Any = None

    def dispatch(self, dispatches: Sequence[Dispatch], grids: Sequence[Grid]) -> None:
        if self._pass is None:
            self._begin(NULL)
        target = _argument(self._pass)
        for dispatch, (x, y, z) in zip(dispatches, grids, strict=True):
            if x:
                _set_pipeline(target, dispatch.pipeline)
                _set_bind_group(target, 0, dispatch.group, None, None)
                _dispatch(target, x, y, z)

    def time(self, dispatches: Sequence[Dispatch], grids: Sequence[Grid], queries: Any, first: int) -> None:
        """Dispatch between two timestamps, which go to `first` and the query after it."""
        self._end()
        writes = ffi.new("WGPUPassTimestampWrites *", (NULL, queries._internal, first, first + 1))
        self._begin(ffi.new("WGPUComputePassDescriptor *", (NULL, (NULL, 0), writes)))
        self.dispatch(dispatches, grids)
        self._end()

    def resolve(self, queries: Any, dest: Any) -> None:
        lib.wgpuCommandEncoderResolveQuerySet(
            self._encoder, queries._internal, 0, queries.count, dest._internal, 0
        )

    def copy(self, dest: Any, dest_offset: int, src: Any, src_offset: int, nbytes: int) -> None:
        self._end()
        lib.wgpuCommandEncoderCopyBufferToBuffer(
            self._encoder, src._internal, src_offset, dest._internal, dest_offset, nbytes
        )

    def finish(self) -> Any:
        """Validation happens here. It must raise, since submitting an invalid buffer aborts the process."""
        self._end()
        commands = checked.wgpuCommandEncoderFinish(self._encoder, NULL)
        _free_even_if_unsubmitted(commands)
        return ffi.gc(commands, lib.wgpuCommandBufferRelease)

    def _begin(self, descriptor: Any) -> None:
        started = lib.wgpuCommandEncoderBeginComputePass(self._encoder, descriptor)
        self._pass = ffi.gc(started, lib.wgpuComputePassEncoderRelease)

    def _end(self) -> None:
        if self._pass is not None:
            lib.wgpuComputePassEncoderEnd(self._pass)
            self._pass = None


def _free_even_if_unsubmitted(commands: Any) -> None:
    """wgpu-native frees a released command buffer only if a submit has set a flag in it, so we set that flag.

    Otherwise unused commands live for ever, with every buffer that they name. It follows a pointer and an id.
    """
    if lib_version_info[:2] == (29, 0):
        ffi.cast("bool *", commands)[ffi.sizeof("void *") + 8] = True


def submit(device: Any, commands: Sequence[Any]) -> None:
    checked.wgpuQueueSubmit(device.queue._internal, len(commands), commands or NULL)


def write(device: Any, buffer: Any, offset: int, data: Array) -> None:
    checked.wgpuQueueWriteBuffer(
        device.queue._internal, buffer._internal, offset, ffi.from_buffer(data), data.nbytes
    )


def poll(device: Any) -> None:
    """Runs the callbacks of finished work, and never waits."""
    lib.wgpuDevicePoll(device._internal, False, NULL)


def belongs_to(resource: Any, device: Any) -> bool:
    return resource._device is device


def is_destroyed(resource: Any) -> bool:
    """For a texture or an unmapped buffer. wgpu has no such query, and a submit finds out by aborting."""
    try:
        if isinstance(resource, wgpu.GPUTexture):
            resource.create_view()
        else:
            checked.wgpuBufferUnmap(resource._internal)
    except wgpu.GPUError as error:
        return "destroyed" in str(error) or "lost" in str(error)
    return False


def timestamp_period(device: Any) -> float:
    """Seconds between two ticks."""
    return float(lib.wgpuQueueGetTimestampPeriod(device.queue._internal)) * 1e-9


# Callbacks get whether the work succeeded. They run inside any poll or submit, perhaps on the app's thread.
_callbacks: dict[int, Callable[[bool], None]] = {}
_tickets = itertools.count(1)


def _finished(status: int, message: Any, ticket: Any, _: Any) -> None:
    _callbacks.pop(_address(ticket))(status == lib.WGPUMapAsyncStatus_Success)  # Both statuses count from 1.


_on_mapped = ffi.callback("WGPUBufferMapCallback", _finished)
_on_done = ffi.callback("WGPUQueueWorkDoneCallback", _finished)


def _callback_info(function: Any, callback: Callable[[bool], None]) -> tuple[Any, ...]:
    _callbacks[ticket := next(_tickets)] = callback
    return NULL, lib.WGPUCallbackMode_AllowProcessEvents, function, ffi.cast("void *", ticket), NULL


def when_mapped(buffer: Any, nbytes: int, callback: Callable[[bool], None]) -> None:
    lib.wgpuBufferMapAsync(
        buffer._internal, wgpu.MapMode.READ, 0, nbytes, _callback_info(_on_mapped, callback)
    )


def when_idle(device: Any, callback: Callable[[bool], None]) -> None:
    lib.wgpuQueueOnSubmittedWorkDone(device.queue._internal, _callback_info(_on_done, callback))


def take_mapped(buffer: Any, nbytes: int, count: int, dtype: DType) -> Array:
    """Copy a mapped buffer's first elements out, and unmap it."""
    memory = ffi.buffer(lib.wgpuBufferGetConstMappedRange(buffer._internal, 0, nbytes), nbytes)
    array = np.frombuffer(memory, dtype, count).copy()
    lib.wgpuBufferUnmap(buffer._internal)
    return array
