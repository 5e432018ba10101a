"""Put a graph's kernels in order, and plan the buffers between them. Nothing here calls a device."""

from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from operator import attrgetter
from typing import NamedTuple

from asyncgrad.engine.fusion import Group, fold_norm, fuse, is_alias, merge_products
from asyncgrad.errors import UsageError
from asyncgrad.ir import ops
from asyncgrad.ir.dtypes import Array
from asyncgrad.ir.kernel import Kernel
from asyncgrad.ir.node import Node, Op, toposort
from asyncgrad.runtime.buffer import PLAIN, Buffer, BufferSpec

LEAVES = (Op.BUFFER, Op.HOST, Op.COPY)
_size = attrgetter("nbytes")


class ScheduleItem(NamedTuple):
    work: Kernel | Array | Node | None  # Run it; upload it; fetch it from its device; or make a view.
    buffers: tuple[Buffer, ...]  # The outputs, then the inputs.
    layer: str = ""


class Schedule(NamedTuple):
    items: list[ScheduleItem]
    buffers: dict[Node, Buffer]  # Of the roots, the checks and the leaves.
    checks: list[Node]  # Booleans that are true if an index was out of range.


def schedule(
    roots: Sequence[Node],
    *,
    max_buffers: int,
    nbytes: Callable[[Node], int],
    is_resident: Callable[[Node], bool],
    state: Collection[Node] = (),
    spec: BufferSpec = PLAIN,
) -> Schedule:
    """The work that computes `roots`, whose buffers get `spec`. Scatters may overwrite leaves in `state`."""
    order = toposort(roots, lambda node: (*node.srcs, node.check) if node.check else node.srcs)
    checks = [node.check for node in order if node.check]
    kept = {*roots, *checks}
    stored = set(kept)
    groups = fuse([node for node in order if node.op not in LEAVES], stored, max_buffers)
    plan = _Plan(nbytes, is_resident, state, spec, kept)
    for group in plan.track(_in_order(order, groups, stored, max_buffers)):
        plan.add(group)
    for node in (*roots, *checks):
        plan.provide(node)
    wanted = {node: buffer for node, buffer in plan.buffers.items() if node in kept or node.op in LEAVES}
    return Schedule(plan.items, wanted, checks)


def _needs(group: Group) -> list[Node]:
    return [*group.inputs, *[root.srcs[2] for root in group.roots if root.op is Op.SCATTER]]


def _in_order(
    order: list[Node], groups: dict[Node, Group], stored: set[Node], max_buffers: int
) -> list[Group]:
    """Groups by their distance from the leaves, so that those at one distance are free to merge."""
    depths: dict[Node, int] = {}
    levels: dict[int, list[Group]] = defaultdict(list)
    for node in order:
        if group := groups.get(node):
            depths[node] = 1 + max([depths.get(src, 0) for src in _needs(group)], default=0)
            levels[depths[node]].append(group)
        elif is_alias(node):
            depths[node] = depths.get(node.srcs[0], 0)
    merged = [group for depth in sorted(levels) for group in merge_products(levels[depth], max_buffers)]
    readers = Counter([src for group in merged for src in _needs(group)])
    folded = set()
    for reader in merged:
        for src in list(reader.inputs) if reader.products else ():
            private = readers[src] == 1 and src in groups and src not in stored
            if private and fold_norm(groups[src], reader, max_buffers):
                folded.add(groups[src])
    return [group for group in merged if group not in folded]


def _home(node: Node) -> Node:
    """The node that owns the memory which `node` shows."""
    while is_alias(node):
        node = node.srcs[0]
    return node


class _Plan:
    """Gives each stored node a buffer, reusing those whose last reader has run."""

    def __init__(
        self,
        nbytes: Callable[[Node], int],
        is_resident: Callable[[Node], bool],
        state: Collection[Node],
        spec: BufferSpec,
        kept: set[Node],
    ) -> None:
        self.nbytes, self.is_resident, self.state, self.spec = nbytes, is_resident, state, spec
        self.items: list[ScheduleItem] = []
        self.buffers: dict[Node, Buffer] = {}
        self.kept = set(map(_home, kept))
        self.readers: Counter[Node] = Counter()
        self.temporary: set[Buffer] = set()
        self.free: list[Buffer] = []

    def track(self, groups: list[Group]) -> list[Group]:
        self.readers.update([_home(src) for group in groups for src in _needs(group)])
        return groups

    def add(self, group: Group) -> None:
        kernel, inputs = Kernel.extract(group.roots, group.members)
        sources = [self.provide(node) for node in inputs]
        outputs = [self._output(root) for root in group.roots]
        layer = next((root.layer for root in (*group.products, *group.roots) if root.layer), "")
        self.items.append(ScheduleItem(kernel, (*outputs, *sources), layer))
        for home in map(_home, _needs(group)):
            self.readers[home] -= 1
            buffer = self.buffers[home]
            if not self.readers[home] and buffer in self.temporary and buffer not in outputs:
                insort(self.free, buffer, key=_size)

    def provide(self, node: Node) -> Buffer:
        """The buffer of a node that is computed by now, or is a leaf, or is a reshape of either."""
        if node not in self.buffers:
            if node.op in LEAVES and self.is_resident(node):
                self.buffers[node] = node.buffer
            elif node.op is Op.BUFFER:
                raise UsageError(node.arg or "this tensor belongs to a traced function, and has no values")
            elif is_alias(node) and node.rows:  # The very same buffer, since it may be resized.
                self.buffers[node] = self.provide(node.srcs[0])
            else:
                sources = [self.provide(src) for src in node.srcs]
                self.buffers[node] = Buffer(self.nbytes(node), self.spec if node in self.kept else PLAIN)
                self.items.append(ScheduleItem(None if sources else node.arg, (self.buffers[node], *sources)))
        return self.buffers[node]

    def _output(self, root: Node) -> Buffer:
        if root.op is not Op.SCATTER:
            self.buffers[root] = self._new(root)
            return self.buffers[root]
        home, old = _home(root.srcs[2]), self.provide(root.srcs[2])
        expendable = home in self.state or (home.op not in LEAVES and home not in self.kept)
        if expendable and self.readers[home] == 1:
            self.buffers[root] = self.buffers[home]
            if root in self.kept:
                self.temporary.discard(self.buffers[root])
        else:
            self.buffers[root] = self._new(root)
            self.items.append(copy_item(root.srcs[2], self.buffers[root], old))
        return self.buffers[root]

    def _new(self, node: Node) -> Buffer:
        size = self.nbytes(node)
        if node in self.kept:
            return Buffer(size, self.spec)
        if not self.free:
            self.temporary.add(buffer := Buffer(size))
            return buffer
        # The smallest that fits, or else the largest: none has memory yet, so it can still grow.
        buffer = self.free.pop(min(bisect_left(self.free, size, key=_size), len(self.free) - 1))
        buffer.nbytes = max(buffer.nbytes, size)
        return buffer


def copy_item(like: Node, dest: Buffer, src: Buffer) -> ScheduleItem:
    """A copy as a kernel, which unlike a transfer can be replayed."""
    copy = ops.copy(like)
    return ScheduleItem(Kernel.extract([copy], {copy})[0], (dest, src), like.layer)
