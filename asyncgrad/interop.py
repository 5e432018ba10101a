"""Your own WGSL as a tensor operation, and tensors from and to an app's wgpu buffers and textures."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from asyncgrad.device import Device, DeviceLike
from asyncgrad.engine.jit import placeholder
from asyncgrad.engine.realize import realize
from asyncgrad.errors import InputError, InputTypeError, ShapeError
from asyncgrad.ir import ops, views
from asyncgrad.ir.dtypes import BOOL, U8, as_dtype
from asyncgrad.ir.kernel import CustomKernel
from asyncgrad.ir.node import Node, Op, Shape
from asyncgrad.methods.base import integer, integers
from asyncgrad.runtime.backend import Backend
from asyncgrad.runtime.buffer import Buffer
from asyncgrad.tensor import Tensor

MAX_WORKGROUPS = 65535  # Along each axis.


def wgsl_kernel(
    source: str,
    *inputs: Tensor,
    shape: int | Sequence[int],
    workgroups: int | Sequence[int],
    dtype: DTypeLike = "float32",
    entry_point: str = "main",
    device: DeviceLike | None = None,
) -> Tensor:
    """The lazy result of a compute shader.

    In group 0, binding 0 is the result: `read_write` storage that starts as zeros. The inputs follow as
    `read` storage, each contiguous. `device` is only needed when no input names one.
    """
    if not all(isinstance(text, str) and _is_c_string(text) for text in (source, entry_point)):
        raise InputTypeError(
            "a kernel's source and entry point are strings of valid text with no NUL in them"
        )
    counts = _sizes(workgroups, "workgroups")
    if not 1 <= len(counts) <= 3 or max(counts) > MAX_WORKGROUPS:
        raise InputError(
            f"workgroups must be one to three counts of at most {MAX_WORKGROUPS:,}, not {workgroups}; "
            "spread a larger one over two axes"
        )
    result = _sizes(shape, "shape")
    nodes: list[Node] = []
    for place, tensor in enumerate(inputs):
        if not isinstance(tensor, Tensor):
            raise InputTypeError(f"input {place} is a {type(tensor).__name__}; wrap it in Tensor()")
        if prod(result) and not tensor.size:
            raise ShapeError(
                f"input {place} has shape {tensor.shape}, and WebGPU cannot bind an empty buffer"
            )
        # A view of its own, so that a tensor which is given twice gets two bindings.
        whole = (views.contiguous_strides(tensor.shape), 0)
        nodes.append(Node(Op.VIEW, (tensor.node,), whole, tensor.shape, tensor.dtype, tensor.node.rows))
    x, y, z = (*counts, 1, 1)[:3]
    kernel = CustomKernel(source, (x, y, z), entry_point)
    target = None if device is None else Device.get(device)
    variables = {node.rows for node in nodes if node.rows and node.shape[:1] == result[:1]}
    rows = variables.pop() if len(variables) == 1 else None
    return Tensor.of(Node(Op.CUSTOM, tuple(nodes), kernel, result, as_dtype(dtype), rows, target))


async def from_wgpu(
    resource: Any,
    device: Device,
    *,
    shape: int | Sequence[int] | None = None,
    dtype: DTypeLike | None = None,
    offset: int = 0,
    copy: bool = True,
) -> Tensor:
    """A copy, made on the GPU, of a wgpu buffer or texture after the work submitted to it so far.

    A buffer is read as float32 from `offset` to its end, unless `dtype` and `shape` say otherwise.
    A texture gives (height, width, channels), in the dtype of its format.
    With `copy=False`, kernels read the buffer itself, and see what it holds when they run.
    """
    from asyncgrad.backends.webgpu import interop

    device, offset = Device.get(device), integer(offset)
    if texture := interop.texels(resource):
        if shape is not None or dtype is not None or offset:
            raise InputError("a texture has its own shape and dtype; reshape or cast the tensor afterwards")
        wanted, sizes = texture.dtype, (*texture.shape[:-2], texture.pitch)
    else:
        wanted = as_dtype("float32" if dtype is None else dtype)
        if dtype is not None and np.dtype(dtype) != wanted:  # Narrowing would misread the bytes.
            raise InputTypeError(f"a buffer cannot be read as {np.dtype(dtype)}, which no tensor holds")
        if offset > resource.size:
            raise InputError(f"offset {offset:,} lies past the end of a buffer of {resource.size:,} bytes")
        sizes = _sizes((resource.size - offset) // wanted.itemsize if shape is None else shape, "shape")
    node = placeholder(sizes, U8 if wanted == BOOL else wanted, device)

    async def allocate(backend: Backend) -> Buffer:
        interop.flush(backend)  # Reused memory may still have readers.
        if not copy:
            return interop.share(backend, resource, offset, node.nbytes)
        return backend.allocator.allocate(Buffer(node.nbytes))

    if node.size:
        node.buffer = await device.run(allocate)
    if node.size and copy:
        interop.copy(device.backend, node.buffer, resource, offset, node.nbytes, inward=True)
    tensor = Tensor.of(node)
    if texture:
        tensor = tensor[..., : prod(texture.shape[-2:])].reshape(*texture.shape)
    return tensor.astype(wanted)


async def to_wgpu(tensor: Tensor, out: Any = None, *, offset: int = 0) -> Any:
    """Copy a tensor, on the GPU, into a wgpu buffer or texture, or else into a new buffer. Returns that.

    Whatever the app submits afterwards sees the values.
    """
    from asyncgrad.backends.webgpu import interop

    if not isinstance(tensor, Tensor):
        raise InputTypeError(f"to_wgpu needs a Tensor, not {type(tensor).__name__}")
    if not tensor.size:
        raise ShapeError(f"a tensor of shape {tensor.shape} has nothing to copy")
    if out is not None and (texture := interop.texels(out)):
        if (tensor.shape, tensor.dtype) != texture[:2] or offset:
            raise ShapeError(
                f"this texture takes {texture.dtype} of shape {texture.shape} with no offset, "
                f"not {tensor.dtype} of shape {tensor.shape}"
            )
        rows = views.reshape(tensor.node, (-1, prod(texture.shape[-2:])))
        padding = texture.pitch - rows.shape[1]
    else:
        rows = views.reshape(tensor.node, (1, -1))
        padding = -rows.nbytes % 4 // rows.dtype.itemsize
        if padding and out is not None:
            raise ShapeError(
                f"WebGPU copies whole 4-byte words, but this tensor has {rows.nbytes} bytes; pad it"
            )
    device = tensor.device
    node = ops.placed(views.pad_last(rows, padding, ops.const(0, rows.dtype)), device)

    async def compute(backend: Backend) -> Buffer:
        await realize([node], backend)
        interop.flush(backend)
        buffer: Buffer = node.buffer
        return buffer

    buffer = await device.run(compute)
    out = interop.new_buffer(device.backend, node.nbytes) if out is None else out
    interop.copy(device.backend, buffer, out, offset, node.nbytes, inward=False)
    return out


def _sizes(given: int | Sequence[int], what: str) -> Shape:
    sizes = integers([given])
    if min(sizes, default=0) < 0:
        raise ShapeError(f"{what} cannot be negative, as in {given}")
    return sizes


def _is_c_string(text: str) -> bool:
    return "\0" not in text and text.encode(errors="replace").decode() == text
