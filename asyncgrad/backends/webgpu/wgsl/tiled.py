"""The matmul skeleton for many rows: a workgroup stages both operands in shared memory, a slab at a time."""

from collections.abc import Callable
from itertools import product

from asyncgrad.backends.webgpu.wgsl.index import LANE, Index, vector
from asyncgrad.backends.webgpu.wgsl.products import Branch, Products, element, padded
from asyncgrad.backends.webgpu.wgsl.shader import Extent
from asyncgrad.backends.webgpu.wgsl.tiles import Tile
from asyncgrad.backends.webgpu.wgsl.values import KernelShader


class Slab:
    """`count` rows of an operand by `tile.depth`, on their way from memory to the threads that use them."""

    def __init__(self, shader: KernelShader, tile: Tile, name: str, count: int, thread: Index) -> None:
        self.shader, self.tile, self.count = shader, tile, count
        self.pitch = tile.pitch(count)
        self.size = tile.depth * self.pitch
        self.shared = shader.shared("f32", self.size * tile.buffers, name)
        self.quads = tile.depth // 4
        loads = range(0, count * self.quads, tile.threads)
        self.places = [
            (shader.named((thread + load) // self.quads), shader.named(thread % self.quads)) for load in loads
        ]
        self.staged = [shader.var("vec4f()", "next") for _ in self.places]

    def fetch(self, step: Index, value: Callable[[Index, Index], str]) -> None:
        for staged, (row, quad) in zip(self.staged, self.places, strict=True):
            self.shader.line(f"{staged} = {value(row, step * self.tile.depth + quad * 4 + LANE)};")

    def publish(self, buffer: Index) -> None:
        # Depth comes first in shared memory. Its order there is scrambled so that these writes miss each
        # other's banks, which does no harm, since both operands scramble it alike.
        for staged, (row, quad) in zip(self.staged, self.places, strict=True):
            for place, lane in enumerate("xyzw"):
                slot = buffer * self.size + (quad + place * self.quads) * self.pitch + row
                self.shader.line(f"{self.shared}[{slot}] = {staged}.{lane};")

    def read(self, buffer: Index, depth: int, row: Index) -> str:
        start = buffer * self.size + row + depth * self.pitch
        return self.shader.snapshot(
            f"vec4({', '.join(f'{self.shared}[{start + lane}]' for lane in range(4))})"
        )


def tiled(shader: KernelShader, products: Products, tile: Tile) -> None:
    with products.entry_point(shader, tile.threads, tile.rows, tile.columns) as (
        batch,
        top,
        thread,
        branches,
    ):
        # Each thread owns 4 x 4 squares, spread so that neighbouring threads read neighbouring memory.
        across, down = tile.columns // tile.thread_columns, tile.rows // tile.thread_rows
        wide = min(across, 8)  # A warp covers 4 by 8 threads, which reads less than a flatter shape would.
        x = shader.named(thread // (wide * down) * wide + thread % wide)
        y = shader.named(thread // wide % down)
        rows = [y * 4 + start for start in range(0, tile.rows, down * 4)]
        columns = [x * 4 + start for start in range(0, tile.columns, across * 4)]
        for branch, first in branches:
            totals = _multiply(shader, products, tile, branch, batch, top, first, thread, rows, columns)
            each = len(columns) // branch.sides
            for (square, start), offset, place in product(enumerate(rows), range(4), range(each)):
                sums = [totals[square * 4 + offset][place + side * each] for side in range(branch.sides)]
                _store(shader, products, branch, batch, top + start + offset, first + columns[place], sums)


def _multiply(
    shader: KernelShader,
    products: Products,
    tile: Tile,
    branch: Branch,
    batch: Index,
    top: Index,
    first: Index,
    thread: Index,
    rows: list[Index],
    columns: list[Index],
) -> list[list[str]]:
    """The thread's results: for each of its rows, a vec4 for each of its runs of columns."""
    left, rights = (
        padded(products.left, tile.depth),
        [padded(branch.right(side), tile.depth) for side in range(branch.sides)],
    )
    a, b = Slab(shader, tile, "left", tile.rows, thread), Slab(shader, tile, "right", tile.columns, thread)
    each, steps = tile.columns // branch.sides, left.shape[-1] // tile.depth
    totals = [[shader.var("vec4f()") for _ in columns] for _ in range(tile.thread_rows)]

    def from_left(row: Index, depth: Index) -> str:
        return shader.value(left, element(left, batch, shader.clamped(top + row, products.rows), depth))

    def from_right(row: Index, depth: Index) -> str:
        side, column = shader.named(row // each), shader.clamped(first + row % each, Extent(branch.columns))
        place = shader.named(branch.place(column, side))
        if branch.half or not side.terms:
            right = rights[side.constant]
            return shader.value(right, element(right, batch, place, depth))
        value = shader.var("vec4f()")
        for number, right in enumerate(rights):
            with shader.block(f"if ({side} == {number}u)"):
                shader.line(f"{value} = {shader.value(right, element(right, batch, place, depth))};")
        return value

    a.fetch(Index(), from_left)
    b.fetch(Index(), from_right)
    with shader.loop(f"{steps}u", steps) as step:
        buffer = shader.named(step % tile.buffers)
        a.publish(buffer)
        b.publish(buffer)
        shader.barrier()
        following = shader.clamped(step + 1, Extent(steps))  # It arrives while this one is multiplied.
        a.fetch(following, from_left)
        b.fetch(following, from_right)
        for depth in range(tile.depth):
            lefts, others = (
                [a.read(buffer, depth, row) for row in rows],
                [b.read(buffer, depth, column) for column in columns],
            )
            for (value, lane), sums in zip(product(lefts, "xyzw"), totals, strict=True):
                shader.line(
                    " ".join(
                        f"{total} = fma(vec4({value}.{lane}), {other}, {total});"
                        for total, other in zip(sums, others, strict=True)
                    )
                )
        if tile.buffers == 1:
            shader.barrier()
    return [list(map(shader.snapshot, sums)) for sums in totals]


def _store(
    shader: KernelShader,
    products: Products,
    branch: Branch,
    batch: Index,
    row: Index,
    start: Index,
    sums: list[str],
) -> None:
    for lane in range(4 // branch.width):
        column = start + lane
        with shader.within((row, products.rows), (column + (branch.width - 1), Extent(branch.columns))):
            at = vector(
                shader.index(str(column // branch.width), branch.columns // branch.width), branch.width
            )
            totals = sums if branch.width == 4 else [f"{total}.{'xyzw'[lane]}" for total in sums]
            branch.store(
                shader, batch * products.rows.size + shader.index(str(row), products.rows.size), at, totals
            )
