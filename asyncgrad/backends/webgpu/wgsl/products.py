"""What the two matmul skeletons share: the products in a kernel, and how their results are stored."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from asyncgrad.backends.webgpu.wgsl import arithmetic
from asyncgrad.backends.webgpu.wgsl.index import Index, vector
from asyncgrad.backends.webgpu.wgsl.shader import Extent, ceil_div
from asyncgrad.backends.webgpu.wgsl.values import KernelShader, store_width
from asyncgrad.ir import ops, views
from asyncgrad.ir.kernel import Kernel
from asyncgrad.ir.node import Node, Op, toposort


@dataclass(frozen=True)
class Branch:
    """The work for one output.

    Each of its columns is one dot product, or two sides that are needed together: those of two weights,
    as gate and up are, or those of one weight on both sides of a SWAP.
    """

    output: int
    products: Sequence[Node]
    half: int  # The distance across the SWAP, or 0.
    width: int  # 4 if four neighbouring columns can be stored at once.

    @classmethod
    def of(cls, output: int, root: Node) -> "Branch":
        def under(node: Node) -> list[Node]:
            return toposort([node], lambda node: () if node.op is Op.MATMUL else node.srcs)

        nodes = under(root)
        products = [node for node in nodes if node.op is Op.MATMUL]
        swaps = [node for node in nodes if node.op is Op.SWAP and products[0] in under(node)]
        half = swaps[0].shape[-1] // 2 if swaps else 0
        return cls(output, products, half, 1 if products[0].shape[-1] % 4 or half % 4 else store_width(root))

    @property
    def sides(self) -> int:
        return 2 if self.half else len(self.products)

    @property
    def columns(self) -> int:
        return self.products[0].shape[-1] // (2 if self.half else 1)

    def right(self, side: int) -> Node:
        return self.products[0 if self.half else side].srcs[1]

    def place(self, column: Index, side: Index) -> Index:
        """The column of the product that a side of one of this branch's columns is."""
        return (column // self.half * 2 + side) * self.half + column % self.half if self.half else column


class Products:
    """Every product in a kernel has the same left operand, of shape (batch, rows, depth)."""

    def __init__(self, kernel: Kernel) -> None:
        self.branches = [Branch.of(place, root) for place, root in enumerate(kernel.outputs)]
        product = self.branches[0].products[0]
        self.left, self.batched = product.srcs[0], len(product.shape) == 3
        self.batch = Extent(product.shape[0], product.rows) if self.batched else Extent(1)
        self.rows = Extent(product.shape[-2], None if self.batched else product.rows)
        self.depth = self.left.shape[-1]
        self.sides = max(branch.sides for branch in self.branches)
        self._widths = [branch.columns * branch.sides for branch in self.branches]
        self.buffers = len(kernel.results) + len(kernel.find(Op.PARAM))
        weights = views.layout(product.srcs[1])[0]
        bits = weights.arg if weights.op is Op.DEQUANTIZE else 8 * weights.dtype.itemsize
        self.packing: int = 128 // bits  # The weights in one 16-byte load.
        self.reductions = len(kernel.find(Op.REDUCE))  # Those of a folded norm.
        self.has_norm = self.reductions > 0

    def blocks(self, columns: int) -> list[int]:
        """For each branch, how many blocks of that many dot products one of its rows takes."""
        return [ceil_div(width, columns) for width in self._widths]

    def count(self, live_rows: int, rows: int, columns: int) -> int:
        """How many blocks of `rows` by `columns` dot products there are."""
        return self.batch.size * ceil_div(live_rows, rows) * sum(self.blocks(columns))

    @contextmanager
    def entry_point(
        self, shader: KernelShader, threads: int, rows: int, columns: int, layers: int = 1
    ) -> Iterator["Block"]:
        """`layers` workgroups for each block of `rows` by `columns` dot products."""
        across = sum(self.blocks(columns))
        if self.batched:
            count = ceil_div(self.rows.size, rows) * across
            with shader.entry_point(threads, self.batch, 1, count, layers) as (batch, block, thread):
                top = shader.named(block // across) * rows
                yield Block(shader, self, batch, top, shader.named(block % across), columns, thread)
        else:
            with shader.entry_point(threads, self.rows, rows, across, layers) as (down, block, thread):
                yield Block(shader, self, Index(), down * rows, block, columns, thread)


@dataclass(frozen=True)
class Block:
    """The part of the products that one workgroup computes."""

    shader: KernelShader
    products: Products
    batch: Index
    top: Index
    number: Index  # Along the row, through every branch.
    columns: int
    thread: Index

    def branches(self) -> Iterator[tuple[Branch, Index]]:
        """Each branch with the block's first column in it. What is written meanwhile runs only there."""
        shader, counts = self.shader, self.products.blocks(self.columns)
        for place, (branch, count) in enumerate(zip(self.products.branches, counts, strict=True)):
            own = shader.let(f"{shader.let(str(self.number))} - {sum(counts[:place])}u")
            with shader.block(f"if ({own} < {count}u)" if len(counts) > 1 else ""):
                yield branch, Index.of(own, count) * (self.columns // branch.sides)

    def row(self, offset: Index) -> Index:
        return self.shader.clamped(self.top + offset, self.products.rows)

    def load(self, operand: Node, row: Index, depth: Index, raw: bool = False) -> str:
        *_, rows, length = operand.shape
        read = self.shader.words if raw else self.shader.value
        return read(operand, (self.batch * rows + row) * length + depth)

    def store(self, branch: Branch, offset: Index, column: Index, width: int, totals: Sequence[str]) -> None:
        """Finish and write `width` columns of one of the block's rows, given each side's dot products."""
        shader, rows = self.shader, self.products.rows
        nodes = [*branch.products] * 2 if branch.half else branch.products
        totals = [
            arithmetic.narrowed(shader, total, node.dtype, width)
            for total, node in zip(totals, nodes, strict=True)
        ]
        run, runs = column // width, Extent(branch.columns // width)
        start = (self.batch * rows.size + self.row(offset)) * nodes[0].shape[-1]
        for side in range(2 if branch.half else 1):
            if branch.half:
                shader.given[nodes[0]] = totals[side], totals[1 - side]
            else:
                shader.given |= {node: [total] for node, total in zip(nodes, totals, strict=True)}
            place = branch.place(vector(shader.clamped(run, runs), width), Index(constant=side))
            shader.store(branch.output, start + shader.named(place), (self.top + offset, rows), (run, runs))


def padded(operand: Node, step: int) -> Node:
    """With zeros after each row up to a multiple of `step`, so that no skeleton has a last, partial step."""
    return views.pad_last(operand, -operand.shape[-1] % step, ops.const(0, operand.dtype))


def add_dot(first: str, second: str, total: str) -> str:
    """A statement that adds a dot product to `total` in four instructions, where `dot` would take five."""
    value = total
    for lane in "xyzw":
        value = f"fma({first}.{lane}, {second}.{lane}, {value})"
    return f"{total} = {value};"
