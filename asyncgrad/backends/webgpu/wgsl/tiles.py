"""The sizes that matmul skeletons can be built with, and which of them fit a shape and an adapter."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from asyncgrad.backends.webgpu.wgsl.products import Products
from asyncgrad.backends.webgpu.wgsl.shader import ceil_div

SKELETON_VERSION = 2  # Raise it when a change to the skeletons outdates what users have tuned.
PARTS = (2, 3, 4, 6, 8, 9, 12, 16)
MAX_SCRATCH = 16 << 20
LONG_RUN = 32  # Quantised weights that share a scale.
MOST_STAGED = 4096  # A longer row crowds other workgroups out of shared memory.
LONGEST_STEP = 512  # Multiplications in one turn of `direct`'s loop. More overflow the instruction cache.


class Target(NamedTuple):
    threads: int  # In one workgroup.
    shared: int  # Bytes, in one workgroup.
    buffers: int  # In one kernel.
    kind: str  # As wgpu names it.

    @property
    def cores(self) -> int:
        """A guess at how many workgroups run side by side, which WebGPU does not tell."""
        return 128 if self.kind == "DiscreteGPU" else 16


class Tile(NamedTuple):
    """For `tiled`: the block of a workgroup, and the part of it that each thread computes."""

    rows: int
    columns: int
    depth: int
    thread_rows: int
    thread_columns: int
    parts: int = 1  # Workgroups that share a block's depth, when there are too few blocks to fill the GPU.

    @property
    def threads(self) -> int:
        return self.rows // self.thread_rows * self.columns // self.thread_columns

    @property
    def shared_floats(self) -> int:
        return (self.pitch(self.rows) + self.pitch(self.columns)) * self.depth

    def pitch(self, count: int) -> int:
        return count + 128 // self.depth

    def blocks(self, products: Products) -> int:
        return products.count(products.rows.size, self.rows, self.columns)

    def scratch_bytes(self, products: Products) -> int:
        return 4 * self.blocks(products) * self.parts * self.rows * self.columns


class Split(NamedTuple):
    """For `direct`: teams of `lanes` threads, each team with `rows` by `columns` dot products."""

    lanes: int
    teams: int
    rows: int
    columns: int
    run: int  # The neighbouring values that a thread takes at each step.
    staged: int = 0  # The length of a lone left row, if the workgroup first puts it in shared memory.

    @property
    def threads(self) -> int:
        return self.lanes * self.teams

    @property
    def pitch(self) -> int:
        return self.lanes | 1  # Odd, so that threads which add up different results use different banks.

    @property
    def sums(self) -> int:
        return self.teams * self.rows * self.columns * self.pitch

    @property
    def stage_pitch(self) -> int:
        return self.staged // self.run | 1 if self.staged else 0  # Odd, for the same reason.

    @property
    def shared_floats(self) -> int:
        return self.sums + self.stage_pitch * self.run

    def batch(self, steps: int) -> int:
        """How many of its steps a thread unrolls, and loads at once."""
        most = min(16 // self.columns, LONGEST_STEP // (self.rows * self.columns * self.run))
        return max(count for count in range(1, max(most, 1) + 1) if not steps % count)


type Plan = Tile | Split

TILES = [
    Tile(128, 64, 16, 8, 8),
    Tile(64, 128, 16, 8, 8),
    Tile(64, 96, 16, 4, 12),
    Tile(64, 64, 16, 4, 8),
    Tile(32, 128, 32, 4, 8),
    Tile(32, 64, 16, 4, 8),
    Tile(32, 64, 32, 4, 4),
    Tile(32, 32, 32, 4, 4),
]


def candidates(products: Products, target: Target) -> list[Plan]:
    """Every plan that can run a kernel."""

    def fits(plan: Plan) -> bool:
        floats = plan.shared_floats + products.reductions * plan.threads
        return plan.threads <= target.threads and 4 * floats <= target.shared

    plans: list[Plan] = [*_splits(products), *_tiles(products, target)]
    return list(filter(fits, plans))


def _tiles(products: Products, target: Target) -> Iterator[Tile]:
    for tile in () if products.has_norm else TILES:
        if not tile.thread_columns % (4 * products.sides):
            yield tile
            steps, most = ceil_div(products.depth, tile.depth), 8 * target.cores // tile.blocks(products)
            shared = [tile._replace(parts=parts) for parts in PARTS if parts <= most and not steps % parts]
            if products.buffers < target.buffers:  # The parts meet in one more.
                yield from (each for each in shared if each.scratch_bytes(products) <= MAX_SCRATCH)


def _splits(products: Products) -> Iterator[Split]:
    depth, count = products.depth, products.rows.size
    blocks = [(1, 1), (1, 2), (1, 4), (1, 8)] if count == 1 else [(2, 4), (4, 4), (4, 8), (8, 4)]
    runs = [8 if products.packing >= 8 and not depth % 8 else 4]
    if count == 1 and products.packing > 8 and depth <= MOST_STAGED and not depth % LONG_RUN:
        runs.append(LONG_RUN)
    for run in runs:
        chunks = ceil_div(depth, run)
        exact = [lanes for lanes in range(4, 129) if not chunks % lanes]
        choices = exact if len(exact) > 1 else [1 << bits for bits in range(7) if 1 << bits <= chunks]
        for lanes, (rows, columns), threads in product(choices, blocks, (64, 128, 256)):
            teams = threads // lanes
            staged = ceil_div(chunks, lanes) * lanes * run if run == LONG_RUN else 0
            if staged and (teams < 4 or threads == 64):
                continue  # Too few share the staged row to repay copying it.
            if columns >= products.sides and rows < 2 * count and teams:
                yield Split(lanes, teams, rows, columns, run, staged)
