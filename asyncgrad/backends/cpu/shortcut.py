"""Compute a tiny expression of host data where it already is, which beats compiling it for a GPU."""

import numpy as np

from asyncgrad.backends.cpu.steps import evaluator, stored_dtype
from asyncgrad.ir.dtypes import Array
from asyncgrad.ir.node import Node, Op, toposort

MAX_NODES, MAX_SIZE = 64, 1024
NEED_A_DEVICE = (Op.BUFFER, Op.COPY, Op.SCATTER, Op.CUSTOM)


def evaluate_if_tiny(root: Node) -> Array | None:
    """None if it is not tiny, needs a device, or has a bad index, which the usual path reports."""
    suitable: list[bool] = []

    def sources(node: Node) -> tuple[Node, ...]:
        suitable.append(len(suitable) < MAX_NODES and node.size <= MAX_SIZE and node.op not in NEED_A_DEVICE)
        return () if not suitable[-1] else (*node.srcs, node.check) if node.check else node.srcs

    order = toposort([root], sources)
    if not all(suitable):
        return None
    values: dict[Node, Array] = {}
    with np.errstate(all="ignore"):
        for node in order:
            if node.check and values[node.check].any():
                return None
            if node.op is Op.HOST:
                values[node] = node.arg.astype(stored_dtype(node.dtype), copy=False)
            else:
                values[node] = evaluator(node)(node.shape, [values[src] for src in node.srcs])
        return np.array(values[root], root.dtype, order="C")
