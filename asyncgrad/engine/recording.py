"""A capture for any graph of one structure, whichever tensors are at its leaves."""

import asyncio
import threading
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from enum import Enum, auto
from itertools import count
from typing import Any, NamedTuple, Protocol

import numpy as np

from asyncgrad.engine.jit import PACKED, Capture, placeholder
from asyncgrad.engine.realize import BufferXfer, is_resident, raise_if_flagged, realize
from asyncgrad.engine.schedule import LEAVES
from asyncgrad.ir import ops
from asyncgrad.ir.dtypes import Array
from asyncgrad.ir.kernel import Step
from asyncgrad.ir.node import Node, Op, toposort
from asyncgrad.runtime.backend import Backend
from asyncgrad.runtime.buffer import Buffer
from asyncgrad.runtime.worker import ignore_outcome, shielded

# Tracing swaps tensors' nodes for a moment, and a replay gives them new ones. Never held across an await.
swapping = threading.RLock()
_turns: weakref.WeakKeyDictionary[Backend, asyncio.Lock] = weakref.WeakKeyDictionary()


class Holder(Protocol):
    """A tensor that a replay assigns to."""

    node: Node


class Role(Enum):
    """How a leaf's values reach the kernels."""

    FED = auto()  # Copied in, for what differs at each call.
    BOUND = auto()  # Read where it lies. Another buffer means binding the kernels again.
    STATE = auto()  # Bound, and overwritten.


class Structure(NamedTuple):
    """A graph without its data. Each leaf is a PARAM step with a Role. Numbers are places of steps."""

    steps: tuple[Step, ...]
    layers: tuple[str, ...]
    outputs: tuple[int, ...]
    checks: tuple[int, ...]
    updates: tuple[tuple[int, int], ...]  # A leaf, and its next value.

    @classmethod
    def of(
        cls,
        outputs: Sequence[Node],
        updates: Mapping[Node, Node],
        is_fed: Callable[[Node], bool],
        varying: Collection[int] = (),
    ) -> tuple["Structure", list[Node]]:
        """The structure of a graph, and its leaves in order.

        `varying` counts among its constants. Those become leaves, so that the kernels suit any value.
        """
        seen: dict[Node, tuple[tuple[Node, ...], Any, Node | None, Op]] = {}
        constants = count()

        def sources(node: Node) -> Sequence[Node]:
            # A device's thread may realise the node meanwhile. That changes `op` first, so it is read last.
            srcs, arg, check, op = seen[node] = node.srcs, node.arg, node.check, node.op
            if op is Op.CONST and next(constants) in varying:
                srcs = (ops.host(np.frombuffer(arg, node.dtype)[0]),)
                seen[node] = srcs, ((0,) * len(node.shape), 0), None, Op.VIEW
            return () if op in LEAVES else (*srcs, check) if check else srcs

        order = toposort([*outputs, *updates, *updates.values()], sources)
        places = {node: place for place, node in enumerate(order)}
        steps, leaves, checks = [], [], []
        for node in order:
            srcs, arg, check, op = seen[node]
            if op in LEAVES:
                leaves.append(node)
                role = Role.STATE if node in updates else Role.FED if is_fed(node) else Role.BOUND
                op, srcs, arg = Op.PARAM, (), role
            elif check:
                checks.append(places[check])
            steps.append(Step(op, tuple([places[src] for src in srcs]), arg, node.shape, node.dtype, None))
        layers = tuple([node.layer for node in order])
        changes = tuple([(places[old], places[new]) for old, new in updates.items()])
        results = tuple([places[node] for node in outputs])
        return cls(tuple(steps), layers, results, tuple(checks), changes), leaves

    def without_constants(self) -> tuple["Structure", list[bytes]]:
        """What it shares with graphs that differ only in their numbers, and those numbers."""
        steps = tuple([step._replace(arg=None) if step.op is Op.CONST else step for step in self.steps])
        return self._replace(steps=steps), [step.arg for step in self.steps if step.op is Op.CONST]


class Recording:
    """Any thread may make one. It is run on its device's thread, and records itself at the first run."""

    held_bytes = used_bytes = 0  # As a Pool it shares out nothing, and only wants to hear of a shortage.

    def __init__(self, structure: Structure, device: object) -> None:
        self._device = device
        self._checker: Recording | None = None
        if structure.updates and structure.checks:  # A bad index must show before anything is overwritten.
            self._checker = Recording(structure._replace(outputs=(), updates=()), device)
            structure = structure._replace(checks=())
        self._structure = structure
        self._roles = [step.arg for step in structure.steps if step.op is Op.PARAM]
        self._replayer: asyncio.Task[_Replayer] | None = None
        self._is_pool = False

    def shrink(self) -> None:
        """Memory is short, so let the capture go. It is recorded again if it is needed."""
        if self._replayer and self._replayer.done():
            self._replayer = None

    async def run(self, leaves: Sequence[Node | Holder], backend: Backend) -> list[Node]:
        """The outputs, in buffers of their own. Each STATE leaf is given as a Holder."""
        if not self._structure.updates:
            return await self._run(leaves, backend)
        async with _turns.setdefault(backend, asyncio.Lock()):
            return await self._run(leaves, backend)

    async def _run(self, leaves: Sequence[Node | Holder], backend: Backend) -> list[Node]:
        state = {place: leaf for place, leaf in enumerate(leaves) if not isinstance(leaf, Node)}
        while True:
            with swapping:
                for holder in state.values():
                    holder.node = ops.placed(holder.node, self._device)
                nodes = [leaf if isinstance(leaf, Node) else leaf.node for leaf in leaves]
            if self._checker:
                await self._checker.run(nodes, backend)
            values = await self._values(nodes, backend)
            replayer = await self._recorded(values, backend)
            results = [backend.allocator.allocate(Buffer(size)) for size in replayer.sizes]
            with swapping:
                # If a tensor was assigned to in the meantime, start again from its new value.
                if all(holder.node is nodes[place] for place, holder in state.items()):
                    nodes.clear()  # Our own references must not count as readers of the state.
                    for place, holder in state.items():
                        del values[place]
                        values.insert(place, _take_over(holder, backend))
                    replayer(values)
                    break
        for buffers in zip(results, replayer.capture.outputs, strict=False):
            await BufferXfer(backend)(buffers)  # It never suspends, so no other replay comes first.
        await raise_if_flagged(backend, replayer.capture.outputs[len(results) :])
        steps = [self._structure.steps[place] for place in self._structure.outputs]
        return [_showing(buffer, step, self._device) for buffer, step in zip(results, steps, strict=True)]

    async def _values(self, nodes: Sequence[Node], backend: Backend) -> list[Array | Buffer]:
        direct = {
            place: node.arg
            for place, (node, role) in enumerate(zip(nodes, self._roles, strict=True))
            if role is Role.FED and node.op is Op.HOST and node.nbytes <= PACKED
        }
        rest = [node for place, node in enumerate(nodes) if place not in direct]
        # A node that names no device may be claimed by another one, so this can take a second round.
        while missing := [node for node in rest if not is_resident(node, backend)]:
            await realize(missing, backend)
        return [direct.get(place, node.buffer) for place, node in enumerate(nodes)]

    async def _recorded(self, values: Sequence[Array | Buffer], backend: Backend) -> "_Replayer":
        task = self._replayer
        if task is None or (task.done() and (task.cancelled() or task.exception())):
            if not self._is_pool:
                self._is_pool = True
                backend.allocator.add_pool(self)
            task = self._replayer = asyncio.create_task(_Replayer().record(self._structure, values, backend))
            task.add_done_callback(ignore_outcome)
        return await shielded(task)


class _Replayer:
    """A capture whose bound leaves can be pointed at other memory."""

    capture: Capture
    sizes: list[int]  # Of the outputs. The checks come after them.

    def __init__(self) -> None:
        self._fed: list[int] = []
        self._views: dict[int, list[Buffer]] = {}  # For a leaf, each buffer in the capture that shows it.
        self._held: dict[int, Any] = {}

    async def record(self, structure: Structure, values: Sequence[Any], backend: Backend) -> "_Replayer":
        nodes: list[Node] = []
        inputs: list[Node] = []
        homes: dict[Buffer, int] = {}
        for (op, srcs, arg, shape, dtype, _), layer in zip(structure.steps, structure.layers, strict=True):
            place = len(inputs) + len(homes)
            if op is not Op.PARAM:
                node = Node(op, tuple([nodes[src] for src in srcs]), arg, shape, dtype)
            elif arg is Role.FED:
                inputs.append(node := placeholder(shape, dtype, None))
                self._fed.append(place)
            else:
                node = placeholder(shape, dtype, None)
                node.buffer = Buffer(backend.nbytes(node)).attach(values[place])
                homes[node.buffer], self._views[place] = place, [node.buffer]
                if arg is Role.BOUND:  # State is not held, or it would always seem to have another reader.
                    self._held[place] = values[place]
            node.layer = layer
            nodes.append(node)
        self.sizes = [backend.nbytes(nodes[place]) for place in structure.outputs]
        outputs = [nodes[place] for place in (*structure.outputs, *structure.checks)]
        updates = {nodes[old]: nodes[new] for old, new in structure.updates}
        self.capture = await Capture.record(backend, inputs, outputs, updates)
        for view in {buffer for call in self.capture.calls for buffer in call.buffers}:
            home = view
            while home not in homes and home.base:
                home = home.base
            if home in homes:
                self._views[homes[home]].append(view)
        for home in homes:
            home.base = None
        return self

    def __call__(self, values: Sequence[Any]) -> None:
        for place, views in self._views.items():
            given = values[place]
            if place in self._held:
                self._held[place] = given
            if views[0].handle is not given.handle:
                self.capture.unbind()
                for view in views:
                    view.handle, view.offset = given.handle, given.offset
        self.capture([values[place] for place in self._fed])


def _take_over(holder: Holder, backend: Backend) -> Buffer:
    """Give a tensor a buffer that nothing else reads: its own memory if it has no other user, or a copy."""
    old = holder.node.buffer
    heir = Buffer(0)
    if not old.base:
        heir.swap(old)
        old.attach(heir).nbytes = heir.nbytes
        holder.node = _showing(heir, holder.node, holder.node.device)
        watched = weakref.ref(old)
        del old
        if not (old := watched()):
            return heir
    copy = backend.allocator.allocate(Buffer(backend.nbytes(holder.node)))
    backend.allocator.transfer(copy, old, copy.nbytes)
    holder.node = _showing(copy, holder.node, holder.node.device)
    return copy


def _showing(buffer: Buffer, like: Node | Step, device: object) -> Node:
    node = placeholder(like.shape, like.dtype, device)
    node.buffer = buffer
    return node
