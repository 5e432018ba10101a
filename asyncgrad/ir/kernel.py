"""A description of one kernel that names no buffer, so that equal work shares one program."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from asyncgrad.ir.dtypes import DType
from asyncgrad.ir.node import Node, Op, Shape, Variable, toposort

# The first of these that a kernel has decides its skeleton.
ANCHORS = (Op.CUSTOM, Op.SAMPLE, Op.ATTENTION, Op.MATMUL, Op.REDUCE)


class CustomKernel(NamedTuple):
    """A user's WGSL. The output is binding 0 and the inputs follow."""

    source: str
    workgroups: tuple[int, int, int]
    entry_point: str


class Step(NamedTuple):
    """A node whose sources are positions in the kernel's list of steps."""

    op: Op
    srcs: tuple[int, ...]
    arg: Any
    shape: Shape
    dtype: DType
    rows: Variable | None


@dataclass(frozen=True)
class Kernel:
    """A small graph over PARAM leaves. It is called with a buffer for each output, then for each PARAM."""

    steps: tuple[Step, ...]
    results: tuple[int, ...]

    @classmethod
    def extract(cls, roots: Sequence[Node], members: set[Node]) -> tuple["Kernel", list[Node]]:
        """The kernel that computes `members`, and the nodes that it reads from memory."""

        def sources(node: Node) -> tuple[Node, ...]:
            # A scatter's target is its output buffer, not an input.
            return () if node not in members else node.srcs[:2] if node.op is Op.SCATTER else node.srcs

        inputs: list[Node] = []
        steps: dict[Step, int] = {}
        places: dict[Node, int] = {}
        for node in toposort(roots, sources):
            if node in members:
                op, arg = node.op, node.arg
            else:
                op, arg = Op.PARAM, len(inputs)
                inputs.append(node)
            srcs = tuple([places[src] for src in sources(node)])
            places[node] = steps.setdefault(
                Step(op, srcs, arg, node.shape, node.dtype, node.rows), len(steps)
            )
        return cls(tuple(steps), tuple([places[root] for root in roots])), inputs

    @cached_property
    def nodes(self) -> list[Node]:
        nodes: list[Node] = []
        for op, srcs, arg, shape, dtype, rows in self.steps:
            nodes.append(Node(op, tuple([nodes[src] for src in srcs]), arg, shape, dtype, rows))
        return nodes

    @property
    def outputs(self) -> list[Node]:
        return [self.nodes[place] for place in self.results]

    def find(self, op: Op) -> list[Node]:
        return [node for node in self.nodes if node.op is op]

    @cached_property
    def anchor(self) -> Node:
        """The node that the kernel is built around."""
        return next((found[0] for op in ANCHORS if (found := self.find(op))), self.outputs[0])

    @cached_property
    def name(self) -> str:
        anchor = self.anchor
        shape = (*anchor.shape, anchor.srcs[0].shape[-1]) if anchor.op is Op.MATMUL else anchor.shape
        count = len(self.find(Op.MATMUL))
        kind = anchor.arg if anchor.op is Op.MAP else anchor.op
        return f"{kind} {'x'.join(map(str, shape))}{f' and {count - 1} more' if count > 1 else ''}".strip()


def written(root: Node) -> Node:
    """The node whose every element a kernel stores for the output `root`."""
    return root.srcs[0] if root.op is Op.SCATTER else root
