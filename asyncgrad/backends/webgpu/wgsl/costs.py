"""Guess the nanoseconds that a plan takes, to choose one without timing it.

A kernel is bound by the instructions that each core must issue, or by the wait of threads that run one after
another. The factors were fitted to thousands of timed plans on one large GPU. Only their ratios matter, and
`asyncgrad tune` replaces the guess with a measurement.
"""

from math import ceil, hypot

from asyncgrad.backends.webgpu.wgsl.products import Products
from asyncgrad.backends.webgpu.wgsl.shader import ceil_div
from asyncgrad.backends.webgpu.wgsl.tiles import Plan, Split, Target, Tile

REGISTERS = 65536  # Of one core, shared by the workgroups on it.
SPARE_REGISTERS = 24  # Of a thread, for its indices.
STAGED_LOADS, STAGED_WAIT = 0.5, 0.6  # What is left of each, once the row is in shared memory.


def cost(plan: Plan, products: Products, target: Target) -> float:
    """For all the rows and for half of them, since one kernel serves a range of lengths."""
    size, variable = products.rows
    counts = (size, size // 2) if variable and variable.bound > 1 else (size,)
    if isinstance(plan, Tile):
        return sum(_tiled(plan, products, rows, target.cores) for rows in counts)
    return sum(_direct(plan, products, rows, target.cores) for rows in counts)


def _tiled(tile: Tile, products: Products, rows: int, cores: int) -> float:
    groups = products.count(rows, tile.rows, tile.columns) * tile.parts
    steps, results = ceil_div(products.depth, tile.depth) / tile.parts, tile.thread_rows * tile.thread_columns
    reads = tile.thread_rows + tile.thread_columns
    staged = (tile.rows + tile.columns) * tile.depth / tile.threads
    warps, waves = _crowding(groups / cores, tile.threads, results + staged + 2 * reads)
    issuing = steps * (tile.depth * (0.54 * results + 0.057 * reads) + 9.9 * staged) + 28 * results
    waiting = steps * (0.78 * tile.depth * results + 230) + 3.5 * results
    return 2700 + 2800 * (tile.parts > 1) + hypot(warps * issuing, waves * waiting)


def _direct(split: Split, products: Products, rows: int, cores: int) -> float:
    groups = products.count(rows, split.rows, split.teams * split.columns)
    steps, results = ceil_div(products.depth, split.lanes * split.run), split.rows * split.columns
    each, batch, words = steps * split.run, split.batch(steps), 4 * split.columns / products.packing
    warps, waves = _crowding(
        groups / cores, split.threads, results + batch * split.run * words + 4 * split.rows
    )
    lines = max(8 * products.packing / (split.lanes * split.run), 1)  # A narrow team wastes part of each.
    norm = products.has_norm * ceil_div(products.depth, 4 * split.threads)
    loads = (STAGED_LOADS if split.staged else split.rows * split.run / 4) + 0.85 * words * lines
    issuing = each * (0.75 * results + loads) + 11 * results + 28 * norm
    waiting = 680 * steps / batch + 5.7 * each * (split.rows + split.columns)
    waiting *= STAGED_WAIT if split.staged else 1
    weights = products.depth * sum(products.blocks(1)) / products.packing / cores
    return 2400 + hypot(warps * issuing, waves * waiting, 0.41 * weights)


def _crowding(groups: float, threads: int, registers: float) -> tuple[float, float]:
    """Given a core's mean share of workgroups: the warps for each of its four schedulers, and the rounds."""
    most, resident = ceil(groups), min(REGISTERS // (registers + SPARE_REGISTERS), 2048) // threads
    return (groups + most) / 2 * ceil_div(threads, 32) / 4, ceil(most / max(resident, 1))
