"""Copy between our buffers and an app's buffers and textures.

Submitting a mapped or destroyed resource aborts the process. So each copy is checked and submitted on the
app's own thread with no await in between, where the app cannot change the resource under it.
"""

from typing import Any, NamedTuple

import wgpu

from asyncgrad.backends.webgpu import native
from asyncgrad.backends.webgpu.allocator import WORD
from asyncgrad.backends.webgpu.backend import WebGPUBackend
from asyncgrad.errors import DeviceError, InputError, InputTypeError, OutOfMemoryError
from asyncgrad.ir.dtypes import F16, F32, I32, U8, U32, DType
from asyncgrad.ir.node import Shape
from asyncgrad.runtime.allocator import ALIGNMENT
from asyncgrad.runtime.backend import Backend
from asyncgrad.runtime.buffer import Buffer, BufferSpec, round_up

ROW_ALIGNMENT = 256  # Of a texture's rows in a buffer.
KINDS = {
    "8unorm": U8,
    "8unorm-srgb": U8,
    "8uint": U8,
    "16float": F16,
    "32float": F32,
    "32uint": U32,
    "32sint": I32,
}
FORMATS = {
    channels + kind: (len(channels), dtype)
    for channels in ("r", "rg", "rgba", "bgra")
    for kind, dtype in KINDS.items()
}


class Texels(NamedTuple):
    """A texture as a tensor."""

    shape: Shape  # (height, width, channels), after the layers if there are several.
    dtype: DType
    pitch: int  # The elements from one row to the next, while it is in a buffer.


def check_device(device: object) -> None:
    if not isinstance(device, wgpu.GPUDevice):
        raise InputTypeError(f"from_wgpu needs a wgpu.GPUDevice, not {type(device).__name__}")


def texels(resource: Any) -> Texels | None:
    """None for a buffer."""
    if isinstance(resource, wgpu.GPUBuffer):
        return None
    if not isinstance(resource, wgpu.GPUTexture):
        raise InputTypeError(
            f"this needs a wgpu.GPUBuffer or a wgpu.GPUTexture, not {type(resource).__name__}"
        )
    if resource.format not in FORMATS or resource.sample_count != 1:
        raise InputError(
            f"a {resource.format} texture of {resource.sample_count} samples cannot be a tensor; use one "
            f"sample, and r, rg, rgba or bgra with {', '.join(KINDS)}"
        )
    (width, height, layers), (channels, dtype) = resource.size, FORMATS[resource.format]
    pitch = round_up(width * channels * dtype.itemsize, ROW_ALIGNMENT) // dtype.itemsize
    return Texels((layers, height, width, channels)[layers == 1 :], dtype, pitch)


def flush(backend: Backend) -> None:
    """On the device's thread: submit our own work, which a copy must not overtake."""
    if not isinstance(backend, WebGPUBackend):
        raise DeviceError("the cpu device has no wgpu buffers; use `await Device.from_wgpu(wgpu_device)`")
    backend.queue.flush()


def new_buffer(backend: Any, nbytes: int) -> Any:
    usage = wgpu.BufferUsage
    readable = usage.STORAGE | usage.VERTEX | usage.INDEX | usage.UNIFORM | usage.COPY_SRC
    try:
        return backend.device.create_buffer(size=nbytes, usage=readable | usage.COPY_DST)
    except wgpu.GPUError as error:
        raise OutOfMemoryError(f"cannot make a wgpu buffer of {nbytes:,} bytes: {error}") from None


def share(backend: Any, theirs: Any, offset: int, nbytes: int) -> Buffer:
    """On the device's thread: an app's buffer as one of ours. It is a view, so nothing overwrites it."""
    if texels(theirs):
        raise InputError("kernels cannot read a texture in place; leave out copy=False")
    _check_resource(theirs, backend.device, "STORAGE", "COPY_SRC")
    alignment = backend.info.limits["min-storage-buffer-offset-alignment"]
    _check_range(theirs, offset, round_up(nbytes, ALIGNMENT), alignment)
    if nbytes > backend.allocator.max_buffer:
        raise InputError(f"this device binds {backend.allocator.max_buffer:,} bytes, not {nbytes:,}")
    whole = backend.allocator.allocate(Buffer(theirs.size, BufferSpec(external_ptr=theirs)))
    backend.queue.external.add(whole)
    return Buffer(nbytes).attach(whole, offset)


def copy(backend: Any, ours: Buffer, theirs: Any, offset: int, nbytes: int, *, inward: bool) -> None:
    """`offset` and `nbytes` are for a buffer. A texture is copied whole."""
    backend.check()
    layout, device = texels(theirs), backend.device
    _check_resource(theirs, device, "COPY_SRC" if inward else "COPY_DST")
    encoder = device.create_command_encoder()
    if layout:
        rows = {
            "buffer": ours.handle,
            "offset": ours.offset,
            "bytes_per_row": layout.pitch * layout.dtype.itemsize,
            "rows_per_image": theirs.height,
        }
        if inward:
            encoder.copy_texture_to_buffer({"texture": theirs}, rows, theirs.size)
        else:
            encoder.copy_buffer_to_texture(rows, {"texture": theirs}, theirs.size)
    else:
        nbytes = round_up(nbytes, WORD)
        _check_range(theirs, offset, nbytes, WORD)
        ends = [(ours.handle, ours.offset), (theirs, offset)]
        encoder.copy_buffer_to_buffer(*ends[inward], *ends[not inward], nbytes)
    try:
        commands = encoder.finish()
    except wgpu.GPUError as error:
        raise DeviceError(f"wgpu refused the copy: {error}") from None
    device.queue.submit([commands])


def _check_resource(theirs: Any, device: Any, *usages: str) -> None:
    is_buffer = isinstance(theirs, wgpu.GPUBuffer)
    for flag in usages:
        if not theirs.usage & getattr(wgpu.BufferUsage if is_buffer else wgpu.TextureUsage, flag):
            raise InputError(
                f"this {'buffer' if is_buffer else 'texture'} lacks the usage {flag}; create it with that"
            )
    if not native.belongs_to(theirs, device):
        raise InputError(
            "it is on another wgpu device; use `await Device.from_wgpu(...)` with the one it is on"
        )
    if is_buffer and theirs.map_state != "unmapped":
        raise InputError(f"this buffer is {theirs.map_state}; unmap it first")
    if native.is_destroyed(theirs):
        raise InputError("this buffer or texture has been destroyed")


def _check_range(theirs: Any, offset: int, nbytes: int, alignment: int) -> None:
    if type(offset) is not int or offset < 0 or offset % alignment or offset + nbytes > theirs.size:
        raise InputError(
            f"{nbytes:,} bytes at offset {offset!r} do not fit a buffer of {theirs.size:,} bytes; "
            f"check the shape and dtype, and that the offset is a multiple of {alignment}"
        )
