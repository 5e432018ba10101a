"""What the two matmul skeletons share: the products in a kernel, and how their results are stored."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from asyncgrad.backends.webgpu.wgsl import arithmetic
from asyncgrad.backends.webgpu.wgsl.index import Index
from asyncgrad.backends.webgpu.wgsl.shader import Extent, ceil_div
from asyncgrad.backends.webgpu.wgsl.values import KernelShader, store_width
from asyncgrad.ir import ops, views
from asyncgrad.ir.kernel import Kernel
from asyncgrad.ir.node import Node, Op, toposort
from asyncgrad.runtime.buffer import round_up


@dataclass(frozen=True)
class Branch:
    """The work for one output. Each of its columns is one dot product, or two that are needed together:
    of two weights, as gate and up are, or of one weight's rows on both sides of a SWAP."""

    output: int
    products: Sequence[Node]
    half: int  # The distance across the SWAP, or 0.
    width: int  # 4 if four neighbouring columns can be stored at once.

    @property
    def sides(self) -> int:
        return 2 if self.half else len(self.products)

    @property
    def columns(self) -> int:
        return self.products[0].shape[-1] // (2 if self.half else 1)

    def place(self, column: Index, side: Index) -> Index:
        """The column of the product that a side of one of this branch's columns is."""
        return (column // self.half * 2 + side) * self.half + column % self.half if self.half else column

    def right(self, side: int) -> Node:
        return self.products[0 if self.half else side].srcs[1]

    def store(self, shader: KernelShader, row: Index, column: Index, totals: Sequence[str]) -> None:
        """Finish and write a column of a row, given the dot product of each side."""
        nodes = [*self.products] * 2 if self.half else self.products
        totals = [
            arithmetic.narrowed(shader, total, node.dtype, column.width)
            for total, node in zip(totals, nodes, strict=True)
        ]
        for side in range(2 if self.half else 1):
            if self.half:
                shader.given[nodes[0]] = totals[side], totals[1 - side]
            else:
                shader.given |= {node: [total] for node, total in zip(nodes, totals, strict=True)}
            shader.store(
                self.output, row * nodes[0].shape[-1] + shader.named(self.place(column, Index(constant=side)))
            )


class Products:
    """Every product in a kernel has the same left operand, of shape (batch, m, k)."""

    def __init__(self, kernel: Kernel) -> None:
        self.branches = [_branch(place, root) for place, root in enumerate(kernel.outputs)]
        product = self.branches[0].products[0]
        self.left, self.batched = product.srcs[0], len(product.shape) == 3
        self.batch = Extent(product.shape[0], product.rows) if self.batched else Extent(1)
        self.rows = Extent(product.shape[-2], None if self.batched else product.rows)
        self.depth = self.left.shape[-1]
        self.columns = sum(branch.columns * branch.sides for branch in self.branches)

    @contextmanager
    def entry_point(
        self, shader: KernelShader, threads: int, rows: int, columns: int
    ) -> Iterator[tuple[Index, Index, Index, Iterator[tuple[Branch, Index]]]]:
        """A workgroup for each block of `rows` by `columns` dot products.

        Yields the batch, the block's first row, the thread, and each branch with the block's first column.
        """
        counts = [ceil_div(branch.columns * branch.sides, columns) for branch in self.branches]

        def branches(block: Index) -> Iterator[tuple[Branch, Index]]:
            for place, (branch, count) in enumerate(zip(self.branches, counts, strict=True)):
                own = shader.let(f"{shader.let(str(block))} - {sum(counts[:place])}u")
                with shader.block(f"if ({own} < {count}u)" if len(counts) > 1 else ""):
                    yield branch, Index.of(own, count) * (columns // branch.sides)

        if self.batched:
            with shader.entry_point(threads, self.batch, 1, ceil_div(self.rows.size, rows) * sum(counts)) as (
                batch,
                block,
                thread,
            ):
                yield batch, shader.named(block // sum(counts)) * rows, thread, branches(block % sum(counts))
        else:
            with shader.entry_point(threads, self.rows, rows, sum(counts)) as (row_block, block, thread):
                yield Index(), row_block * rows, thread, branches(block)


def padded(operand: Node, step: int) -> Node:
    """With zeros after each row up to a multiple of `step`, so that no skeleton needs a last, partial step."""
    widths = [(0, 0)] * (len(operand.shape) - 1) + [
        (0, round_up(operand.shape[-1], step) - operand.shape[-1])
    ]
    return views.pad(operand, widths, ops.const(0, operand.dtype))


def element(operand: Node, batch: Index, row: Index, depth: Index) -> Index:
    return (batch * operand.shape[-2] + row) * operand.shape[-1] + depth


def _branch(output: int, root: Node) -> Branch:
    def under(node: Node) -> list[Node]:
        return toposort([node], lambda node: () if node.op is Op.MATMUL else node.srcs)

    nodes = under(root)
    products = [node for node in nodes if node.op is Op.MATMUL]
    swaps = [node for node in nodes if node.op is Op.SWAP and products[0] in under(node)]
    half = swaps[0].shape[-1] // 2 if swaps else 0
    return Branch(output, products, half, 1 if products[0].shape[-1] % 4 or half % 4 else store_width(root))
