"""The graph that lazy tensors build."""

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from enum import StrEnum, auto
from math import prod
from typing import Any, NamedTuple

from asyncgrad.errors import InputError, ShapeError
from asyncgrad.ir.dtypes import DType

type Shape = tuple[int, ...]

MAX_ELEMENTS = 2**31 - 1  # Kernels index with 32 bits.
MAX_VARIABLES = 16

current_layer: ContextVar[str] = ContextVar("current_layer", default="")


class Op(StrEnum):
    """Each comment gives the sources, then the argument."""

    BUFFER = auto()  # Device memory, in `Node.buffer`. If it has none, the argument says why.
    HOST = auto()  # (); an array that is yet to be uploaded.
    PARAM = auto()  # (); the position among a kernel's inputs.
    CONST = auto()  # (); the bytes of the one value.
    ARANGE = auto()  # Each element's flat position.
    VIEW = auto()  # (x); strides and an offset into the flattened x.
    PAD = auto()  # (x, fill); the elements before x on each axis.
    CONCAT = auto()  # (x, ...); the axis.
    SWAP = auto()  # (x). Exchanges the halves of the last axis, as rotary embeddings do.
    GATHER = auto()  # (x, indices). Picks along the first axis, with indices clamped to it.
    DEQUANTIZE = auto()  # (packed words, scales); the bits of each value.
    MAP = auto()  # (x, ...) of one shape; a NumPy ufunc's name, or cast, where, rsqrt, gelu or sort_key.
    REDUCE = auto()  # (x); add, multiply, maximum or minimum. The last axis shrinks to 1.
    SEGMENT = auto()  # (x, ranges); add or maximum. Row i reduces x[ranges[i, 0] : ranges[i, 1]].
    MATMUL = auto()  # (a[batch, m, k], b[batch, n, k]), with or without the batch axis.
    ATTENTION = auto()  # (q, k, v, ranges, optional bias); the scale. See `ops.attention`.
    SAMPLE = auto()  # (logits, settings). See `ops.sample`.
    SCATTER = auto()  # (values, indices, target). The target with those rows replaced. See `gathers.put`.
    CUSTOM = auto()  # (x, ...); a CustomKernel.
    COPY = auto()  # (); a node on another device, or one that `jit` hides behind a stand-in.


class Variable(NamedTuple):
    """A length from 1 to `bound` that is given at each replay.

    It only ever scales a first axis. Shapes show the bound, and the rows past the value hold no data.
    """

    slot: int
    bound: int


class Node:
    """One operation. Its value never changes, but realising it makes it a BUFFER, and see `pick_early`."""

    __slots__ = (
        "__weakref__", "arg", "buffer", "check", "device", "dtype", "layer", "op", "rows", "shape", "size",
        "srcs",
    )  # fmt: skip

    def __init__(
        self,
        op: Op,
        srcs: tuple["Node", ...],
        arg: Any,
        shape: Shape,
        dtype: DType,
        rows: Variable | None = None,
        device: Any = None,
    ) -> None:
        for src in srcs:
            if device is None:
                device = src.device
            elif src.device is not None and src.device is not device:
                raise InputError(f"these tensors are on {device} and {src.device}; move one with .to(device)")
        self.size = prod(shape)
        if self.size > MAX_ELEMENTS:
            raise ShapeError(f"shape {shape} has over {MAX_ELEMENTS:,} elements; work on it in parts")
        if not self.size:  # So that no backend ever meets an empty tensor.
            op, srcs, arg = Op.CONST, (), bytes(dtype.itemsize)
        self.op, self.srcs, self.arg, self.shape, self.dtype, self.rows = op, srcs, arg, shape, dtype, rows
        self.device: Any = device  # None goes with any device.
        self.buffer: Any = None
        self.check: Node | None = None  # A boolean that is true if an index of this node is out of range.
        self.layer = current_layer.get()

    def become(self, buffer: Any) -> None:
        # Other threads may be building on this node, so a view keeps its argument: see `views.layout`.
        arg = self.arg if self.op is Op.VIEW else None
        self.buffer, self.op, self.srcs, self.arg, self.check = buffer, Op.BUFFER, (), arg, None

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __repr__(self) -> str:
        return f"<{self.op} {self.shape} {self.dtype}>"


def live(count: int, rows: Variable | None, values: Sequence[int]) -> int:
    """How many of `count` rows or elements hold data, given the values of the variables."""
    return count if rows is None else count // rows.bound * values[rows.slot]


def toposort(roots: Iterable[Node], sources: Callable[[Node], Sequence[Node]] | None = None) -> list[Node]:
    """Every node under `roots`, each after its sources. Iterative, since graphs can be very deep."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, finished = stack.pop()
        if finished:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack += [(src, False) for src in reversed(sources(node) if sources else node.srcs)]
    return order
