"""The matmul skeleton for few rows, down to a matrix times a vector: threads share out each dot product.

Every weight is read once, straight from memory, and all the threads of the card have work to do.
"""

from itertools import product

from asyncgrad.backends.webgpu.wgsl.index import LANE, Index
from asyncgrad.backends.webgpu.wgsl.products import Branch, Products, element, padded
from asyncgrad.backends.webgpu.wgsl.rows import fold, reduce_rows
from asyncgrad.backends.webgpu.wgsl.shader import Extent, ceil_div
from asyncgrad.backends.webgpu.wgsl.tiles import Split
from asyncgrad.backends.webgpu.wgsl.values import KernelShader
from asyncgrad.ir.dtypes import F32
from asyncgrad.ir.node import Op

UNROLLED_VECTORS = 64  # Of weights, in one thread.


def direct(shader: KernelShader, products: Products, split: Split) -> None:
    with products.entry_point(shader, split.threads, split.rows, split.teams * split.columns) as (
        batch,
        top,
        thread,
        branches,
    ):
        sums = shader.shared("f32", split.shared_floats)
        for branch, first in branches:
            totals = _accumulate(shader, products, split, branch, batch, top, first, thread)
            for place, total in enumerate(totals):
                slot = (thread // split.lanes * len(totals) + place) * split.pitch + thread % split.lanes
                shader.line(f"{sums}[{slot}] = {total};")
            shader.barrier()
            _finish(shader, products, split, branch, batch, top, first, thread, sums)


def _accumulate(
    shader: KernelShader,
    products: Products,
    split: Split,
    branch: Branch,
    batch: Index,
    top: Index,
    first: Index,
    thread: Index,
) -> list[str]:
    """Each thread's part of its team's dot products, by row, column and side."""
    stride, each = split.lanes * split.run, split.columns // branch.sides
    left = padded(products.left, stride)
    rows = [shader.clamped(top + row, products.rows) for row in range(split.rows)]
    columns = [
        shader.clamped(first + thread // split.lanes * each + column, Extent(branch.columns))
        for column in range(each)
    ]
    operands = [padded(branch.right(side), stride) for side in range(branch.sides)]
    rights = [
        (operands[side], shader.named(branch.place(column, Index(constant=side))))
        for column in columns
        for side in range(branch.sides)
    ]
    totals = [[shader.var("0.0") for _ in rights] for _ in rows]
    steps, unroll = (
        left.shape[-1] // stride,
        max(UNROLLED_VECTORS // (len(rights) * ceil_div(split.run, 4) * split.rows), 1),
    )

    def depths(step: Index) -> list[Index]:
        start = shader.named((step * split.lanes + thread % split.lanes) * split.run)
        return [start + offset + LANE for offset in range(0, split.run, 4)]

    def weights(step: Index) -> list[list[str]]:
        return [
            [shader.value(right, element(right, batch, column, depth)) for right, column in rights]
            for depth in depths(step)
        ]

    if shader.kernel.find(Op.REDUCE):  # A norm of the one row. Weights can be on their way meanwhile.
        for step in range(steps if steps <= unroll else 0):
            weights(Index(constant=step))
        reduce_rows(shader, Index(), thread, split.threads)
    for step in shader.steps(steps, unroll):
        for depth, loaded in zip(depths(step), weights(step), strict=True):
            values = [shader.value(left, element(left, batch, row, depth)) for row in rows]
            for (value, sums), (place, weight) in product(
                zip(values, totals, strict=True), enumerate(loaded)
            ):
                shader.line(f"{sums[place]} = {chained(value, weight, sums[place])};")
    return [total for sums in totals for total in sums]


def chained(first: str, second: str, total: str) -> str:
    """total + dot(first, second) in four instructions, where `dot` would take five."""
    for lane in "xyzw":
        total = f"fma({first}.{lane}, {second}.{lane}, {total})"
    return total


def _finish(
    shader: KernelShader,
    products: Products,
    split: Split,
    branch: Branch,
    batch: Index,
    top: Index,
    first: Index,
    thread: Index,
    sums: str,
) -> None:
    """One thread for each result adds up its parts, and stores it."""
    each = split.columns // branch.sides
    results = Extent(split.teams * split.rows * each)
    for step in shader.steps(ceil_div(results.size, split.threads), 1):
        with shader.within((step * split.threads + thread, results)):
            result = shader.index(str(step * split.threads + thread), results.size)
            row, column = (
                top + result // each % split.rows,
                first + result // (each * split.rows) * each + result % each,
            )
            with shader.within((row, products.rows), (column, Extent(branch.columns))):
                starts = [(result * branch.sides + side) * split.pitch for side in range(branch.sides)]
                totals = [
                    fold(shader, "add", F32, [f"{sums}[{start + lane}]" for lane in range(split.lanes)])
                    for start in starts
                ]
                row, column = (
                    shader.index(str(row), products.rows.size),
                    shader.index(str(column), branch.columns),
                )
                branch.store(
                    shader, batch * products.rows.size + row, column, list(map(shader.snapshot, totals))
                )
