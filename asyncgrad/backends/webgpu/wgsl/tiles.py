"""The sizes that matmul skeletons can be built with, and which of them suit a shape and an adapter."""

from collections.abc import Iterator
from itertools import product
from math import log2
from typing import NamedTuple, TypeAlias

from asyncgrad.backends.webgpu.wgsl.products import Products
from asyncgrad.backends.webgpu.wgsl.shader import ceil_div
from asyncgrad.ir import views
from asyncgrad.ir.node import Node, Op


class Target(NamedTuple):
    threads: int  # In one workgroup.
    shared: int  # Bytes, in one workgroup.
    kind: str  # As wgpu names it.

    @property
    def cores(self) -> int:
        """A guess at how many workgroups run side by side, which WebGPU does not tell."""
        return {"DiscreteGPU": 128, "CPU": 4}.get(self.kind, 16)


class Tile(NamedTuple):
    """For `tiled`: the block of a workgroup, and the part of it that each thread computes."""

    rows: int
    columns: int
    depth: int
    thread_rows: int
    thread_columns: int
    buffers: int  # With two, a step needs one barrier.

    @property
    def threads(self) -> int:
        return self.rows // self.thread_rows * self.columns // self.thread_columns

    @property
    def shared_floats(self) -> int:
        return (self.pitch(self.rows) + self.pitch(self.columns)) * self.depth * self.buffers

    def pitch(self, count: int) -> int:
        return count + max(128 // self.depth, 4)


class Split(NamedTuple):
    """For `direct`: teams of `lanes` threads, each team with `rows` by `columns` dot products."""

    lanes: int
    teams: int
    rows: int
    columns: int
    run: int  # The neighbouring values that a thread takes at each step.

    @property
    def threads(self) -> int:
        return self.lanes * self.teams

    @property
    def pitch(self) -> int:
        return self.lanes | 1  # Odd, so that threads which add up different results use different banks.

    @property
    def shared_floats(self) -> int:
        return self.teams * self.rows * self.columns * self.pitch


Plan: TypeAlias = Tile | Split

SKELETON_VERSION = 1  # Raise it when a change to the skeletons outdates what users have tuned.

TILES = [
    Tile(*shape, depth, *each, buffers)
    for shape, each in [
        ((128, 128), (8, 8)),
        ((128, 64), (8, 8)),
        ((64, 128), (8, 8)),
        ((64, 64), (8, 8)),
        ((64, 64), (4, 8)),
        ((64, 64), (4, 4)),
        ((32, 64), (4, 8)),
        ((32, 64), (4, 4)),
        ((32, 32), (4, 4)),
    ]
    for depth in (8, 16, 32)
    for buffers in (1, 2)
]
NORM_BYTES = 4096  # Shared memory for the reductions of a folded norm.


def candidates(products: Products, target: Target, has_norm: bool) -> list[Plan]:
    """Every plan that can run a kernel, the most promising first."""
    sides = max(branch.sides for branch in products.branches)
    plans: list[Plan] = [*_splits(products, sides)]
    if not has_norm:
        plans += [
            tile
            for tile in TILES
            if tile.thread_columns >= 4 * sides
            and min(tile.rows, tile.columns) * tile.depth >= 4 * tile.threads
        ]
    room = target.shared - NORM_BYTES * has_norm
    plans = [plan for plan in plans if plan.threads <= target.threads and plan.shared_floats * 4 <= room]
    plans.sort(key=lambda plan: _cost(plan, products, target))
    if target.kind == "CPU":  # A processor gains nothing from shared memory, or from splitting a sum.
        plans.insert(0, Split(1, 64, min(products.rows.size, 8), 4, 4))
    return plans


def _run(operand: Node) -> int:
    """The values in 16 bytes of a weight."""
    base = views.layout(operand)[0]
    return 128 // base.arg if base.op is Op.DEQUANTIZE else 16 // base.dtype.itemsize


def _splits(products: Products, sides: int) -> Iterator[Split]:
    depth, m = products.depth, products.rows.size
    run = next(
        (run for run in (32, 16, 8) if run <= _run(products.branches[0].right(0)) and not depth % run), 4
    )
    chunks = ceil_div(depth, run)
    exact = [lanes for lanes in range(4, 129) if not chunks % lanes]
    choices = exact if len(exact) > 1 else [lanes for lanes in (1, 2, 4, 8, 16, 32, 64) if lanes <= chunks]
    heights = [rows for rows in (1, 2, 4, 8) if rows < 2 * m and rows * 8 >= min(m, 16) * (m > 1)]
    for lanes, rows, columns, threads in product(choices, heights, (1, 2, 4, 8), (64, 128, 256)):
        if columns >= sides and rows * columns <= 32 and lanes <= threads:
            yield Split(lanes, threads // lanes, rows, columns, run)


def _cost(plan: Plan, products: Products, target: Target) -> float:
    m, depth = products.rows.size, products.depth
    if isinstance(plan, Tile):
        groups = products.batch.size * ceil_div(m, plan.rows) * ceil_div(products.columns, plan.columns)
        work = (
            plan.rows
            * plan.columns
            * depth
            / 128
            * (1 + 4 / plan.thread_rows + 4 / plan.thread_columns + 16 / plan.rows + 16 / plan.columns)
        )
        latency = depth * (plan.thread_rows * plan.thread_columns * 2 + 500 / plan.depth)
        return (
            max(ceil_div(groups, target.cores) * work, latency)
            * (1 + abs(log2(plan.depth / 16)) / 20)
            / (1 + plan.buffers / 50)
        )
    groups = (
        products.batch.size * ceil_div(m, plan.rows) * ceil_div(products.columns, plan.columns * plan.teams)
    )
    each = ceil_div(depth, plan.lanes * plan.run) * plan.run
    instructions = (
        each * (plan.rows * plan.columns + 4 * plan.rows + 4 * plan.columns * 4 / plan.run)
        + 12 * plan.rows * plan.columns
        + 60
    )
    latency = instructions * 4 + plan.lanes * 8 + 100 * each / plan.run
    return ceil_div(groups, target.cores) * ceil_div(plan.threads, 32) / 4 * instructions * 1.5 + latency
