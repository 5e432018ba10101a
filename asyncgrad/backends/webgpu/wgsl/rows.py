"""The skeletons for elementwise work, and for reductions along rows with the work that follows them."""

from math import isqrt

from asyncgrad.backends.webgpu.wgsl import arithmetic
from asyncgrad.backends.webgpu.wgsl.arithmetic import scalar_type, widened
from asyncgrad.backends.webgpu.wgsl.index import Index, vector
from asyncgrad.backends.webgpu.wgsl.shader import Extent, ceil_div
from asyncgrad.backends.webgpu.wgsl.values import KernelShader, store_width
from asyncgrad.ir import ops
from asyncgrad.ir.dtypes import DType
from asyncgrad.ir.kernel import written
from asyncgrad.ir.node import Node, Op

THREADS = 256
UNROLL = 8
FAN_IN = 32  # The most values that one thread combines after one barrier.
MANY_ROWS = 512


def elementwise(shader: KernelShader) -> None:
    root = shader.kernel.outputs[0]
    width, threads = store_width(root), 32 if shader.kernel.find(Op.SEGMENT) else 128
    extent = Extent(written(root).size // width, written(root).rows)
    with shader.entry_point(threads, extent, threads) as (block, _, thread):
        position = block * threads + thread
        with shader.within((position, extent)):
            shader.store(0, vector(shader.index(str(position), extent.size), width))


def rows(shader: KernelShader) -> None:
    root, reductions = shader.kernel.outputs[0], shader.kernel.find(Op.REDUCE)
    extent = Extent(
        reductions[0].size, reductions[0].rows if reductions[0].rows == written(root).rows else None
    )
    length = written(root).size // extent.size
    width = 4 if store_width(root) == 4 and not length % 4 else 1
    chunks = max(length // width, *[node.srcs[0].shape[-1] // _width(node) for node in reductions])
    # With many rows, a few vectors for each thread; with few, as many threads as there is work for.
    lanes = min(THREADS, 1 << (ceil_div(chunks, 4 if extent.size >= MANY_ROWS else 1) - 1).bit_length())
    each = min(max(128 // lanes, 1), extent.size)
    with shader.entry_point(lanes * each, extent, each) as (block, _, thread):
        own = block * each + thread // lanes
        row = shader.clamped(own, extent)
        reduce_rows(shader, row, thread, lanes)
        for step in shader.steps(ceil_div(length // width, lanes), UNROLL):
            column = step * lanes + thread % lanes
            at = row * length + vector(shader.clamped(column, Extent(length // width)), width)
            shader.store(0, at, (own, extent), (column, Extent(length // width)))


def _width(reduction: Node) -> int:
    return 1 if reduction.srcs[0].shape[-1] % 4 else 4


def reduce_rows(shader: KernelShader, row: Index, thread: Index, lanes: int) -> None:
    """Each run of `lanes` threads computes its row of every reduction, which the shader is then given."""
    for place, node in enumerate(shader.kernel.find(Op.REDUCE)):
        src, name, dtype, width = node.srcs[0], node.arg, node.dtype, _width(node)
        chunks = Extent(src.shape[-1] // width)
        initial = arithmetic.constant(shader, ops.identity(name, dtype), dtype)
        total = shader.var(f"{widened(scalar_type(dtype), width)}({initial})")
        for step in shader.steps(ceil_div(chunks.size, lanes), UNROLL):
            column = step * lanes + thread % lanes
            value = shader.value(src, row * src.shape[-1] + vector(shader.clamped(column, chunks), width))
            with shader.within((column, chunks)):
                shader.line(f"{total} = {arithmetic.apply(shader, name, dtype, width, total, value)};")
        own = fold(shader, name, dtype, [f"{total}.{lane}" for lane in "xyzw"] if width == 4 else [total])
        # The branches of a merged product each repeat this, and share the array by its name.
        result = _across(shader, name, dtype, own, thread, lanes, f"reduction{place}")
        shader.given[node] = [arithmetic.narrowed(shader, result, dtype, 1)]


def fold(shader: KernelShader, name: str, dtype: DType, values: list[str], width: int = 1) -> str:
    """Combine values as a tree, which is both quicker and more accurate than a chain."""
    if len(values) == 1:
        return values[0]
    halves = (fold(shader, name, dtype, half, width) for half in (values[::2], values[1::2]))
    return shader.snapshot(arithmetic.apply(shader, name, dtype, width, *halves))


def _across(
    shader: KernelShader, name: str, dtype: DType, value: str, thread: Index, lanes: int, shared: str
) -> str:
    """Combine a value over each run of `lanes` threads, all of which get the result."""
    if lanes == 1:
        return shader.snapshot(value)
    shader.shared(scalar_type(dtype), thread.largest + 1, shared)
    shader.line(f"{shared}[thread] = {value};")
    shader.barrier()
    parts = lanes if lanes <= FAN_IN else ceil_div(lanes, max(isqrt(lanes), 8))
    if parts < lanes:  # The first few threads each combine a column of the others, in their own place.
        lane = shader.named(thread % lanes)
        nothing = arithmetic.constant(shader, ops.identity(name, dtype), dtype)
        with shader.within((lane, Extent(parts))):
            column = [f"{shared}[{thread + step}]" for step in range(0, lanes - parts + 1, parts)]
            if lanes % parts:
                column.append(last := shader.var(f"{scalar_type(dtype)}({nothing})"))
                with shader.within((lane, Extent(lanes % parts))):
                    shader.line(f"{last} = {shared}[{thread + lanes // parts * parts}];")
            shader.line(f"{shared}[thread] = {fold(shader, name, dtype, column)};")
        shader.barrier()
    first = shader.named(thread // lanes * lanes)
    return fold(shader, name, dtype, [f"{shared}[{first + place}]" for place in range(parts)])
