"""Decide which nodes share a kernel.

One pass runs from the outputs to the leaves. Each node knows how every kernel that wants it will index it,
and either joins those kernels or gets one of its own.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from enum import IntEnum
from math import gcd
from typing import NamedTuple

from asyncgrad.ir import views
from asyncgrad.ir.kernel import written
from asyncgrad.ir.node import Node, Op, toposort

MAX_MEMBERS = 96  # Bounds a shader's length, and the recursion that renders it.
MAX_REDUCTIONS = 4
MAX_BRANCHES = 4
GENERATED = (Op.CONST, Op.ARANGE)
ALONE = (Op.ATTENTION, Op.SAMPLE, Op.SCATTER, Op.CUSTOM)


class Access(IntEnum):
    """Which elements of a node one element of a kernel's output needs."""

    SAME = 0  # The one at the same flat position.
    SWAPPED = 1  # That one, and its partner in the other half of the row.
    LOCAL = 2  # Only those in the same block, when both are cut into `Reach.blocks` equal blocks.
    ANY = 3  # Any, but each about once.
    REPEATED = 4  # Each many times, so recomputing it would be slow.


class Group:
    """The nodes of one kernel."""

    def __init__(self, root: Node) -> None:
        self.roots = [root]
        self.members: set[Node] = set()
        self.inputs: set[Node] = set()
        self.products: list[Node] = []
        self.reductions: list[Node] = []
        self.swapped = False

    def fits(self, node: Node, max_buffers: int) -> bool:
        inputs = self.inputs.union([src for src in node.srcs if src.op not in GENERATED])
        scratch = self.roots[0].op is Op.ATTENTION
        return len(self.members) < MAX_MEMBERS and len(inputs - {node}) + 1 + scratch <= max_buffers

    def absorb(self, other: "Group") -> None:
        self.members |= other.members
        self.inputs = (self.inputs | other.inputs) - self.members


class Reach(NamedTuple):
    group: Group
    access: Access
    blocks: int = 0
    via: object = None  # The SWAP crossed, or a token that tells one scrambled order from any other.


def fuse(order: list[Node], stored: set[Node], max_buffers: int) -> dict[Node, Group]:
    """A group for each node of `order` that needs a kernel. Those in `stored` must end up in memory."""
    reaches: dict[Node, set[Reach]] = defaultdict(set)
    groups: dict[Node, Group] = {}

    def join(node: Node, reach: Reach) -> None:
        group = reach.group
        group.members.add(node)
        group.inputs.discard(node)
        if node.op is Op.MATMUL:
            group.products.append(node)
            group.swapped = reach.access is Access.SWAPPED
        elif node.op is Op.REDUCE:
            group.reductions.append(node)
        for src, onward in _onward(node, reach):
            if src.op in GENERATED:
                group.members.add(src)
            else:
                group.inputs.add(src)
                reaches[src].add(onward)

    for node in reversed(order):
        found = reaches.pop(node, set())
        if _is_free(node):
            takers = {reach.group for reach in found if reach.group.fits(node, max_buffers)}
            for reach in [reach for reach in found if reach.group in takers]:
                join(node, reach)
                found.remove(reach)
        elif node not in stored and (only := _merge(found)) and _can_join(node, only, max_buffers):
            join(node, only)
            continue
        if found or node in stored:
            if is_alias(node):
                stored.add(node.srcs[0])
                stored.add(node)
                continue
            stored.update(
                node.srcs if node.op is Op.CUSTOM else node.srcs[2:] if node.op is Op.SCATTER else ()
            )
            groups[node] = Group(node)
            join(node, Reach(groups[node], Access.SAME, written(node).size))
    return groups


def is_alias(node: Node) -> bool:
    """Whether a node can share its source's buffer."""
    return views.is_reshape(node)


def _is_free(node: Node) -> bool:
    """Whether a node is so cheap that every kernel which wants it may compute it again."""
    if node.op is Op.MAP:
        return node.arg == "cast" and not views.layout(node.srcs[0])[0].srcs
    if node.op is Op.CONCAT:
        return not any(src.srcs for src in node.srcs)
    return node.op in (Op.VIEW, Op.PAD, Op.DEQUANTIZE)


def _merge(found: Collection[Reach]) -> Reach | None:
    """One reach that covers them all, if computing the node there does not repeat much work."""
    if len(found) < 2:
        return next(iter(found), None)
    access = max(reach.access for reach in found)
    groups = {reach.group for reach in found}
    if len(groups) > 1 or access > Access.LOCAL:
        return None
    vias = {reach.via for reach in found if reach.access is Access.SWAPPED}
    if access is Access.SWAPPED and len(vias) > 1:
        access = Access.LOCAL
    return Reach(groups.pop(), access, gcd(*[reach.blocks for reach in found]), next(iter(vias), None))


def _can_join(node: Node, reach: Reach, max_buffers: int) -> bool:
    group, access = reach.group, reach.access
    if node.op in ALONE or not group.fits(node, max_buffers):
        return False
    if node.op is Op.MATMUL:
        if group.reductions or group.swapped or written(group.roots[0]).rows != node.rows:
            return False
        if group.products:  # A second product shares the first one's loads, as gate and up do.
            [first, *others] = group.products
            return (
                access is Access.SAME
                and not others
                and first.shape == node.shape
                and _left(first) == _left(node)
            )
        swap = reach.via
        return access is Access.SAME or (
            access is Access.SWAPPED and isinstance(swap, Node) and node.shape[-1] % swap.shape[-1] == 0
        )
    if node.op is Op.REDUCE:
        # One workgroup takes a whole row of the output, so that row must not dwarf the sum.
        short = written(group.roots[0]).size <= node.size * max(node.srcs[0].shape[-1], 1024)
        alike = all(other.size == node.size for other in group.reductions)
        room = not group.products and len(group.reductions) < MAX_REDUCTIONS
        return access <= Access.LOCAL and reach.blocks == node.size and short and alike and room
    if node.op is Op.SEGMENT:
        return access is Access.SAME and not group.products
    return access is not Access.REPEATED or node.op is Op.GATHER


def _onward(node: Node, reach: Reach) -> Iterator[tuple[Node, Reach]]:
    """How the kernel reaches each source of a node that has joined it."""
    group, access = reach.group, reach.access
    for place, src in enumerate(node.srcs):
        # Reaches that merged here would hide that a node is computed twice, which in a chain is exponential.
        repeated = Reach(group, Access.REPEATED, via=object())
        scrambled = repeated._replace(access=max(access, Access.ANY))
        match node.op:
            case Op.MAP:
                yield src, reach
            case Op.VIEW if views.is_reshape(node):
                yield src, reach
            case Op.VIEW if access <= Access.LOCAL and _repeats_each_element(node):
                yield src, Reach(group, Access.LOCAL, gcd(reach.blocks, src.size))
            case Op.SWAP if access is Access.SAME:
                yield src, Reach(group, Access.SWAPPED, node.size // node.shape[-1], node)
            case Op.REDUCE:
                yield src, Reach(group, Access.LOCAL, node.size)
            case Op.SCATTER:
                if place < 2:
                    yield src, scrambled if place else reach
            case Op.ATTENTION:
                yield src, repeated if place < 4 else scrambled
            case Op.MATMUL | Op.SEGMENT | Op.SAMPLE:
                yield src, repeated
            case Op.CUSTOM:  # It reads memory, so nothing can join it.
                group.inputs.add(src)
            case _:
                yield src, scrambled


def _repeats_each_element(view: Node) -> bool:
    """Whether a view only broadcasts along its last axes."""
    size = view.srcs[0].size
    axes = [axis for axis in views.merged_axes(view.shape, view.arg[0]) if axis[1]]
    return size == 1 or (axes == [(size, 1)] and views.merged_axes(view.shape, view.arg[0])[0] == (size, 1))


def _left(product: Node) -> object:
    """Equal for products of the same left operand, even through separate views of it."""
    left = product.srcs[0]
    return views.layout(left), left.shape, product.rows


def merge_products(level: list[Group], max_buffers: int) -> list[Group]:
    """Among independent groups, put products of one input, such as QKV, in one kernel."""
    hosts: dict[object, Group] = {}
    kept = []
    for group in level:
        host = hosts.setdefault(_left(group.products[0]), group) if group.products else group
        buffers = len(host.inputs | group.inputs) + len(host.roots) + 1
        if host is group:
            kept.append(group)
        elif buffers > max_buffers or len(host.roots) == MAX_BRANCHES:
            kept.append(group)
            hosts[_left(group.products[0])] = group
        else:
            host.roots += group.roots
            host.absorb(group)
    return kept


def fold_norm(norm: Group, reader: Group, max_buffers: int) -> bool:
    """Move a norm into the product that alone reads it, if it has one row. This saves a dispatch."""
    if not reader.products or reader.reductions or norm.products or not norm.reductions:
        return False
    root, left = norm.roots[0], reader.products[0].srcs[0]
    one_row = left.size == left.shape[-1] == root.size and norm.reductions[0].size == 1
    buffers = len(reader.inputs | norm.inputs) - 1 + len(reader.roots)
    if not one_row or views.layout(left)[0] is not root or root.op is Op.SCATTER or buffers > max_buffers:
        return False
    # The kernel loads weights before it has the norm, so they must not depend on it, as in h @ h.T.
    weights = [node.srcs[1] for node in reader.members if node.op is Op.MATMUL]
    if root in toposort(weights, lambda node: node.srcs if node in reader.members else ()):
        return False
    reader.absorb(norm)
    reader.reductions = norm.reductions
    return True
