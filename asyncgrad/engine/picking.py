"""Compute only the rows that a gather keeps.

A decoder keeps each prompt's last token, and a classifier each text's first. Whatever follows their final
attention treats rows separately, so the gather can move in front of it.
"""

from collections import defaultdict
from collections.abc import Sequence

from asyncgrad.ir import views
from asyncgrad.ir.node import Node, Op, toposort


def pick_early(roots: Sequence[Node]) -> None:
    """Edits gathers in place, which is safe since one over varying rows is built anew for each capture."""
    for gather, work in _private_work(roots).items():
        if any(node.op is Op.MATMUL for node in work):
            _move(gather, work)


def _private_work(roots: Sequence[Node]) -> dict[Node, list[Node]]:
    """For each gather that drops rows, the row-by-row nodes that nothing else needs, readers first."""
    work: dict[Node, list[Node]] = defaultdict(list)
    # The gathers through which each node is read. None stands for a reader of every row.
    takers: dict[Node, set[Node | None]] = defaultdict(set, {root: {None} for root in roots})
    for node in reversed(toposort(roots)):
        taker, *others = takers[node]
        if taker and not others and _by_row(node, taker.srcs[0]):
            work[taker].append(node)
            inherited: Node | None = taker
        else:
            inherited = node if _drops_rows(node) else None
        for src in node.srcs:
            takers[src].add(inherited if src in _row_sources(node) else None)
    return work


def _drops_rows(node: Node) -> bool:
    if node.op is not Op.GATHER:
        return False
    x, indices = node.srcs
    return x.rows is not None and len(indices.shape) == 1 and indices.size < x.shape[0]


def _row_sources(node: Node) -> tuple[Node, ...]:
    """Not a gather's indices, nor a product's weights."""
    return node.srcs[:1] if node.op in (Op.GATHER, Op.MATMUL) else node.srcs


def _by_row(node: Node, like: Node) -> bool:
    """Whether a node has the rows of `like`, and each depends on the same row of its sources alone."""

    def alike(other: Node) -> bool:
        return other.rows == like.rows and other.shape[0] == like.shape[0]

    if not alike(node):
        return False
    match node.op:
        case Op.MAP | Op.REDUCE:
            return all(alike(src) or _repeats_one_row(src) for src in node.srcs)
        case Op.MATMUL:
            return len(node.shape) == 2
        case Op.VIEW:
            return alike(base := node.srcs[0]) and _row_stride(node) == base.size // base.shape[0]
    return False


def _repeats_one_row(node: Node) -> bool:
    return node.op is Op.CONST or (node.op is Op.VIEW and not node.rows and _row_stride(node) == 0)


def _row_stride(view: Node) -> int:
    return views.layout(view)[1][0]


def _move(gather: Node, work: list[Node]) -> None:
    x, indices = gather.srcs
    shorter: dict[Node, Node] = {}

    def shorten(node: Node, op: Op, srcs: tuple[Node, ...], arg: object) -> None:
        rows = indices.rows if node.rows else None
        shorter[node] = Node(op, srcs, arg, (indices.size, *node.shape[1:]), node.dtype, rows)
        shorter[node].layer = node.layer

    for node in reversed(work):
        sources = _row_sources(node)
        for src in [src for src in sources if src not in shorter]:
            if _repeats_one_row(src):
                shorten(src, src.op, src.srcs, src.arg)
            else:
                shorten(src, Op.GATHER, (src, indices), None)
        shorten(node, node.op, (*[shorter[src] for src in sources], *node.srcs[len(sources) :]), node.arg)
    gather.op, gather.srcs, gather.arg = Op.MAP, (shorter[x],), "cast"
