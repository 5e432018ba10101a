"""The matmul skeleton for few rows, down to a matrix times a vector: threads share out each dot product.

Weights are read straight from memory, and even a small product gives the whole card work to do.
"""

from collections.abc import Callable
from functools import partial
from itertools import product

from asyncgrad.backends.webgpu.wgsl.index import LANE, Index
from asyncgrad.backends.webgpu.wgsl.products import Block, Branch, Products, add_dot, padded
from asyncgrad.backends.webgpu.wgsl.rows import fold, reduce_rows
from asyncgrad.backends.webgpu.wgsl.shader import Extent, ceil_div
from asyncgrad.backends.webgpu.wgsl.tiles import Split
from asyncgrad.backends.webgpu.wgsl.values import KernelShader
from asyncgrad.ir.dtypes import F32
from asyncgrad.ir.node import Node

STAGING_UNROLL = 16


def direct(shader: KernelShader, products: Products, split: Split) -> None:
    with products.entry_point(shader, split.threads, split.rows, split.teams * split.columns) as block:
        sums = shader.shared("f32", split.sums)
        team, lane = shader.named(block.thread // split.lanes), shader.named(block.thread % split.lanes)
        for branch, first in block.branches():
            totals = _accumulate(block, split, branch, first + team * (split.columns // branch.sides), lane)
            for place, total in enumerate(totals):
                shader.line(f"{sums}[{(team * len(totals) + place) * split.pitch + lane}] = {total};")
            shader.barrier()
            _finish(block, split, branch, first, sums)


def _accumulate(block: Block, split: Split, branch: Branch, first: Index, lane: Index) -> list[str]:
    """A thread's part of each of its team's dot products, by row, column and side."""
    shader, stride = block.shader, split.lanes * split.run
    left = padded(block.products.left, stride)
    operands = [padded(branch.right(side), stride) for side in range(branch.sides)]
    rows = [block.row(Index(constant=row)) for row in range(split.rows)]
    rights = []
    for column, side in product(range(split.columns // branch.sides), range(branch.sides)):
        place = branch.place(shader.clamped(first + column, Extent(branch.columns)), Index(constant=side))
        rights.append((operands[side], shader.named(place)))
    totals = [[shader.var("0.0") for _ in rights] for _ in rows]
    steps = left.shape[-1] // stride
    batch = split.batch(steps)

    def weights(turn: Index) -> list[tuple[Index, list[str]]]:
        """All of a turn's loads come first, so that they wait for memory together."""
        starts = [((turn * batch + step) * split.lanes + lane) * split.run for step in range(batch)]
        depths = [start + offset + LANE for start in starts for offset in range(0, split.run, 4)]
        return [(depth, [block.load(right, place, depth) for right, place in rights]) for depth in depths]

    if batch == steps and (block.products.has_norm or split.staged):
        weights(Index())  # They can be on their way while the left is prepared.
    if block.products.has_norm:
        reduce_rows(shader, Index(), block.thread, split.threads)
    load = _staged(block, split, left) if split.staged else partial(block.load, left)
    for turn in shader.steps(steps // batch, 1):
        for depth, loaded in weights(turn):
            values = [load(row, depth) for row in rows]
            for value, sums in zip(values, totals, strict=True):
                shader.line(*[add_dot(value, *pair) for pair in zip(loaded, sums, strict=True)])
    return [total for sums in totals for total in sums]


def _staged(block: Block, split: Split, left: Node) -> Callable[[Index, Index], str]:
    """Put the lone row in shared memory, and give its reader. Long runs read it slowly from anywhere else."""
    shader, quads, vectors = block.shader, split.run // 4, Extent(split.staged // 4)
    stage = shader.shared("vec4f", quads * split.stage_pitch, "stage")

    def slot(vector: Index) -> str:
        """Neighbouring threads get neighbouring slots, in different banks."""
        return f"{stage}[{vector % quads * split.stage_pitch + vector // quads}]"

    for step in shader.steps(ceil_div(vectors.size, split.threads), STAGING_UNROLL):
        own = step * split.threads + block.thread
        value = block.load(left, Index(), shader.clamped(own, vectors) * 4 + LANE)
        with shader.within((own, vectors)):
            shader.line(f"{slot(own)} = {value};")
    shader.barrier()
    return lambda _, depth: shader.snapshot(slot(depth // 4))


def _finish(block: Block, split: Split, branch: Branch, first: Index, sums: str) -> None:
    """One thread for each result adds up its parts, and stores it."""
    shader, each = block.shader, split.columns // branch.sides
    results = Extent(split.teams * split.rows * each)
    for step in shader.steps(ceil_div(results.size, split.threads), 1):
        with shader.within((step * split.threads + block.thread, results)):
            result = shader.index(str(step * split.threads + block.thread), results.size)
            totals = []
            for side in range(branch.sides):
                start = (result * branch.sides + side) * split.pitch
                parts = [f"{sums}[{start + lane}]" for lane in range(split.lanes)]
                totals.append(shader.snapshot(fold(shader, "add", F32, parts)))
            column = first + result // (each * split.rows) * each + result % each
            block.store(branch, shader.named(result // each % split.rows), shader.named(column), 1, totals)
