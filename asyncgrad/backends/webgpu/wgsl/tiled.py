"""The matmul skeleton for many rows: a workgroup stages both operands in shared memory, a slab at a time."""

from collections.abc import Callable
from functools import partial
from itertools import batched, product

from asyncgrad.backends.webgpu.wgsl import memory
from asyncgrad.backends.webgpu.wgsl.index import LANE, Index
from asyncgrad.backends.webgpu.wgsl.products import Block, Branch, Products, padded
from asyncgrad.backends.webgpu.wgsl.rows import fold
from asyncgrad.backends.webgpu.wgsl.shader import Extent
from asyncgrad.backends.webgpu.wgsl.tiles import Tile
from asyncgrad.backends.webgpu.wgsl.values import KernelShader
from asyncgrad.ir.dtypes import F32, DType
from asyncgrad.ir.node import Op


class Slab:
    """`count` rows of an operand by `tile.depth`, on their way from memory to the threads that use them.

    Values of dtype `raw` travel as their bits. Widening them at once would wait for the load.
    """

    def __init__(self, block: Block, tile: Tile, name: str, count: int, raw: DType | None = None) -> None:
        self.raw, self.zero = raw, "vec2u()" if raw is not None else "vec4f()"
        self.shader, self.depth, self.quads = block.shader, tile.depth, tile.depth // 4
        self.pitch = tile.pitch(count)
        self.shared = self.shader.shared("f32", tile.depth * self.pitch, name)
        self.quad = self.shader.named(block.thread % self.quads)
        loads = range(0, count * self.quads, tile.threads)
        self.rows = [self.shader.named((block.thread + load) // self.quads) for load in loads]
        self.staged = [self.shader.var(self.zero, "next") for _ in self.rows]

    def fetch(self, step: Index, value: Callable[[Index, Index], str]) -> None:
        for staged, row in zip(self.staged, self.rows, strict=True):
            self.shader.line(f"{staged} = {value(row, step * self.depth + self.quad * 4 + LANE)};")

    def publish(self) -> None:
        # Depth comes first in shared memory. Its order there is scrambled so that these writes miss each
        # other's banks, which does no harm, since both operands scramble it alike.
        for staged, row in zip(self.staged, self.rows, strict=True):
            value = memory.decode(self.shader, staged, self.raw, LANE) if self.raw is not None else staged
            for place in range(4):
                slot = (self.quad + place * self.quads) * self.pitch + row
                self.shader.line(f"{self.shared}[{slot}] = {value}[{place}];")

    def read(self, depth: int, rows: list[Index]) -> list[str]:
        """Four values from each of `rows` on."""
        slots = [row + (depth * self.pitch + lane) for row in rows for lane in range(4)]
        return [self.shader.snapshot(f"{self.shared}[{slot}]") for slot in slots]


def tiled(shader: KernelShader, products: Products, tile: Tile) -> None:
    with products.entry_point(shader, tile.threads, tile.rows, tile.columns, tile.parts) as block:
        rows, columns = _squares(block, tile)
        totals = _multiply(block, tile, rows, columns)
        if tile.parts == 1:
            _store(block, [row + offset for row in rows for offset in range(4)], columns, totals)
            return
        scratch = shader.scratch("vec4f", tile.scratch_bytes(products))
        for row, run in product(range(tile.thread_rows), range(len(columns))):
            slot = _slot(block, tile, Index.of("id.z", tile.parts), Index(constant=row), run)
            shader.line(f"{scratch}[{slot}] = {totals[row][run]};")
    _merge_parts(shader, products, tile)


def _squares(block: Block, tile: Tile) -> tuple[list[Index], list[Index]]:
    """Each thread owns 4 x 4 squares, spread so that neighbouring threads read neighbouring memory."""
    across, down = tile.columns // tile.thread_columns, tile.rows // tile.thread_rows
    x, y = block.shader.grid_place(block.thread, across)
    rows = [y * 4 + start for start in range(0, tile.rows, down * 4)]
    return rows, [x * 4 + start for start in range(0, tile.columns, across * 4)]


def _store(block: Block, rows: list[Index], columns: list[Index], totals: list[list[str]]) -> None:
    for branch, first in block.branches():
        each = len(columns) // branch.sides
        for row, sums in zip(rows, totals, strict=True):
            for place, lane in product(range(each), range(0, 4, branch.width)):
                sides = [total if branch.width == 4 else f"{total}[{lane}]" for total in sums[place::each]]
                block.store(branch, row, first + columns[place] + lane, branch.width, sides)


def _slot(block: Block, tile: Tile, part: Index, row: Index, run: int) -> Index:
    """Where in the scratch a part keeps one of a thread's vectors."""
    rows = (Index.of("group", tile.blocks(block.products)) * tile.parts + part) * tile.thread_rows + row
    return (rows * (tile.thread_columns // 4) + run) * tile.threads + block.thread


def _merge_parts(shader: KernelShader, products: Products, tile: Tile) -> None:
    """A second launch adds the parts up, with a workgroup for each row that a thread had."""
    with products.entry_point(shader, tile.threads, tile.rows, tile.columns, tile.thread_rows) as block:
        (top, *_), columns = _squares(block, tile)
        number, totals = Index.of("id.z", tile.thread_rows), []
        for run in range(len(columns)):
            slots = [_slot(block, tile, Index(constant=part), number, run) for part in range(tile.parts)]
            totals.append(fold(shader, "add", F32, [f"scratch[{slot}]" for slot in slots], 4))
        row = top + number // 4 * (4 * tile.rows // tile.thread_rows) + number % 4
        _store(block, [shader.named(row)], columns, [totals])


def _multiply(block: Block, tile: Tile, rows: list[Index], columns: list[Index]) -> list[list[str]]:
    """The thread's results: for each of its rows, a vec4 for each of its runs of columns.

    Branches share this loop. A copy for each would not fit the instruction cache, and runs at half speed.
    """
    shader, left = block.shader, padded(block.products.left, tile.depth)
    lefts = Slab(block, tile, "left", tile.rows)
    rights = Slab(block, tile, "right", tile.columns, _narrow_weights(block.products, tile))
    totals = [[shader.var("0.0") for _ in range(tile.thread_columns)] for _ in range(tile.thread_rows)]
    steps = Extent(left.shape[-1] // tile.depth // tile.parts)

    def fetch(step: Index) -> None:
        step += Index.of("id.z", tile.parts) * steps.size
        lefts.fetch(step, lambda row, depth: block.load(left, block.row(row), depth))
        for branch, first in block.branches():
            rights.fetch(step, partial(_right, block, tile, rights, branch, first))

    fetch(Index())
    with shader.loop(f"{steps.size}u", steps.size) as step:
        lefts.publish()
        rights.publish()
        shader.barrier()
        fetch(shader.clamped(step + 1, steps))  # The next slabs arrive while these are multiplied.
        for depth in range(tile.depth):
            pairs = list(zip(lefts.read(depth, rows), totals, strict=True))
            for column, right in enumerate(rights.read(depth, columns)):
                for value, sums in pairs:
                    shader.line(f"{sums[column]} = fma({value}, {right}, {sums[column]});")
                pairs.reverse()  # So each product shares an operand with the last, which a GPU keeps at hand.
        shader.barrier()
    return [[shader.snapshot(f"vec4({', '.join(run)})") for run in batched(sums, 4)] for sums in totals]


def _narrow_weights(products: Products, tile: Tile) -> DType | None:
    """The dtype of the right operands, if all are plain inputs with the same 16 bits."""
    rights = [padded(node.srcs[1], tile.depth) for branch in products.branches for node in branch.products]
    dtype = rights[0].dtype
    plain = all(right.op is Op.PARAM and right.dtype == dtype for right in rights)
    return dtype if plain and dtype.itemsize == 2 else None


def _right(
    block: Block, tile: Tile, slab: Slab, branch: Branch, first: Index, row: Index, depth: Index
) -> str:
    """A vector for the right slab, whose rows hold all of one side and then all of the other."""
    shader, each = block.shader, tile.columns // branch.sides
    side, column = shader.named(row // each), shader.clamped(first + row % each, Extent(branch.columns))
    place = shader.named(branch.place(column, side))

    def load(number: int) -> str:
        return block.load(padded(branch.right(number), tile.depth), place, depth, slab.raw is not None)

    if branch.half or not side.terms:
        return load(side.constant)
    value = shader.var(slab.zero)
    for number in range(branch.sides):
        with shader.block(f"if ({side} == {number}u)"):
            shader.line(f"{value} = {load(number)};")
    return value
