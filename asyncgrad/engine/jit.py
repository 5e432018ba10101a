"""Record a graph's kernels once, and replay them in one submit."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from math import prod
from types import MappingProxyType

import numpy as np

from asyncgrad.engine.picking import pick_early
from asyncgrad.engine.realize import capturing, plan, run_schedule, settle
from asyncgrad.engine.schedule import LEAVES, copy_item
from asyncgrad.ir import ops, views
from asyncgrad.ir.dtypes import U8, U32, Array, DType
from asyncgrad.ir.node import Node, Op, Shape, Variable
from asyncgrad.runtime.backend import Backend, Call, Graph
from asyncgrad.runtime.buffer import Buffer, round_up

BINDING_ALIGNMENT = 256
PACKED = 64 << 10  # Inputs that start within this many bytes reach the device in one write.


class Capture:
    """Use it on the device's thread. A replay has no `await`, so no other can start inside it."""

    def __init__(self, backend: Backend, inputs: Sequence[Node]) -> None:
        """`inputs` are placeholders: BUFFER nodes with no buffer yet."""
        self.backend = backend
        self.calls: list[Call] = []
        self.outputs: list[Buffer] = []
        self.checks: list[Buffer] = []
        self._graph: Graph | None = None
        self._layouts: list[tuple[Shape, DType]] = []
        # The variables, then the inputs from the smallest up, so that a write can stop at the last live byte.
        offsets, end = {}, BINDING_ALIGNMENT
        for node in sorted(inputs, key=backend.nbytes):
            if end <= PACKED:
                offsets[node], end = end, end + round_up(backend.nbytes(node), BINDING_ALIGNMENT)
        self._arena = backend.allocator.allocate(Buffer(end))
        for node in inputs:
            buffer = Buffer(backend.nbytes(node))
            node.buffer = (
                buffer.attach(self._arena, offsets[node])
                if node in offsets
                else backend.allocator.allocate(buffer)
            )
        self.inputs: list[Buffer] = [node.buffer for node in inputs]

    @classmethod
    async def record(
        cls,
        backend: Backend,
        inputs: Sequence[Node],
        outputs: Sequence[Node],
        updates: Mapping[Node, Node] = MappingProxyType({}),
    ) -> "Capture":
        """Each replay computes `outputs`, then gives every realised node in `updates` its new value."""
        capture = cls(backend, inputs)
        capture._layouts = [(node.shape, node.dtype) for node in outputs]
        # Whatever shows a leaf gets memory of its own, since that leaf may be about to change.
        outputs = [_detached(node) for node in outputs]
        updates = {old: _detached(new) for old, new in updates.items()}
        roots, state = [*outputs, *updates.values()], set(updates)
        pick_early(roots)
        while True:
            work = plan(backend, roots, state=state)
            moved = [(old, work.buffers[new]) for old, new in updates.items()]
            moved = [(old, buffer) for old, buffer in moved if buffer is not old.buffer]
            # A result that was scattered into a leaf's memory would be lost when that leaf gets its value.
            results = {work.buffers[root] for root in roots}
            if not (clashing := {old for old, _ in moved if old.buffer in results}):
                break
            state -= clashing
        token = capturing.set(capture.calls)
        try:
            await run_schedule(backend, work.items + [copy_item(old, old.buffer, new) for old, new in moved])
        finally:
            capturing.reset(token)
        settle(backend, {node: buffer for node, buffer in work.buffers.items() if node.op in LEAVES})
        capture.outputs = [work.buffers[node] for node in outputs]
        capture.checks = [work.buffers[node] for node in work.checks]
        capture._bind()
        return capture

    def unbind(self) -> None:
        """Call this when a buffer that the kernels use changes its memory."""
        self._graph = None

    def _bind(self) -> Graph:
        self._graph = self._graph or self.backend.graph(
            self.calls, Buffer(BINDING_ALIGNMENT).attach(self._arena)
        )
        return self._graph

    def __call__(self, inputs: Sequence[Array | Buffer | None], values: Sequence[int] = ()) -> None:
        """Queue a replay. An array may hold only the live rows; None is for an input that will not matter."""
        backend, allocator = self.backend, self.backend.allocator
        backend.check()
        began = time.perf_counter() if backend.profile else 0
        packed = [(0, np.array(values, U32))]
        separate = []
        for buffer, given in zip(self.inputs, inputs, strict=True):
            if (
                isinstance(given, np.ndarray)
                and buffer.base
                and given.nbytes <= PACKED
                and not backend.widens
            ):
                packed.append((buffer.offset, given))
            elif given is not None:
                separate.append((buffer, given))
        data = np.zeros(max([offset + array.nbytes for offset, array in packed]), U8)
        for offset, array in packed:
            data[offset : offset + array.nbytes] = array.reshape(-1).view(U8)
        if data.size:
            allocator.copyin(self._arena, 0, data)
        for buffer, given in separate:
            if isinstance(given, Buffer):
                allocator.transfer(buffer, given, min(buffer.nbytes, given.nbytes))
            else:
                allocator.copyin(buffer, 0, given.reshape(-1))
        if profile := backend.profile:
            sent = sum(given.nbytes for given in inputs if isinstance(given, np.ndarray))
            profile.add_copy("upload", sent, began, time.perf_counter() - began)
        self._bind()(values)

    def read(self, output: int = 0, rows: int | None = None) -> "asyncio.Future[Array]":
        """An output of the last replay, flattened, or its first `rows`. Later replays do not affect it."""
        shape, dtype = self._layouts[output]
        count = prod(shape) if rows is None else rows * prod(shape[1:])
        return self.backend.allocator.copyout(self.outputs[output], 0, count, dtype)


def _detached(node: Node) -> Node:
    while views.is_reshape(node):  # So that nodes which share memory also share a Buffer.
        node = node.srcs[0]
    return ops.copy(node) if views.layout(node)[0].op in LEAVES or node.op is Op.CONST else node


def placeholder(shape: Shape, dtype: DType, device: object, rows: Variable | None = None) -> Node:
    """Stands for an input while a function is traced."""
    return Node(Op.BUFFER, (), None, shape, dtype, rows, device)
