"""Running sums and orders, composed from reductions and gathers so that they need no kernels of their own."""

from math import isqrt

from asyncgrad.ir import gathers, indexing, ops, views
from asyncgrad.ir.dtypes import BOOL, F32, FLOATS, I32, U8, U32
from asyncgrad.ir.node import Node
from asyncgrad.ir.ops import elementwise as apply

MAX_PAIRS = 1 << 23  # Comparing every pair takes two kernels, and is the quickest way up to about here.
SHORT_ROW = 16  # Rows this short are quickest that way however many there are.


def running(name: str, x: Node, axis: int) -> Node:
    """Running sums or products. Each step takes in the totals from twice as far back."""
    dtype = {BOOL: I32, U8: U32}.get(x.dtype, x.dtype)
    total, length, distance = ops.cast(x, F32 if dtype in FLOATS else dtype), x.shape[axis], 1
    neutral = ops.const(ops.identity(name, dtype), total.dtype)
    while distance < length:
        earlier = indexing.get(total, [slice(None)] * axis + [slice(-distance)])
        widths = [(distance * (place == axis), 0) for place in range(len(x.shape))]
        total = apply(name, total, views.pad(earlier, widths, neutral))
        distance *= 2
    return ops.cast(total, dtype)


def first_extreme(name: str, rows: Node) -> Node:
    """The position of the first maximum or minimum of each row, or of its first NaN."""
    found = apply("equal", rows, ops.reduce(name, rows))
    if rows.dtype in FLOATS:
        found = apply("bitwise_or", found, apply("isnan", rows))
    length = rows.shape[-1]
    return ops.reduce("minimum", ops.where(found, ops.arange((length,)), ops.const(length - 1, I32)))


def top(rows: Node, count: int, largest: bool) -> tuple[Node, Node]:
    """The `count` best values of each row, best first, and their positions."""
    keys = ops.sort_key(rows)
    positions = _best(keys if largest else apply("invert", keys), count)
    return indexing.along_unchecked(rows, positions), positions


def _best(keys: Node, count: int) -> Node:
    """The positions of the largest keys in each row, in order."""
    *outer, length = keys.shape
    block = isqrt(length // max(count, 1))
    if block < 4 or length <= 256 or not count:
        return _ordered(keys, ops.arange((length,)), count)
    # They all lie in the `count` blocks with the largest maxima, so only those blocks need sorting.
    keys = _extended(keys, length + -length % block)
    maxima = ops.reduce("maximum", views.reshape(keys, (*outer, keys.shape[-1] // block, block)))
    blocks = _best(views.reshape(maxima, maxima.shape[:-1]), count)
    starts = apply("multiply", views.reshape(blocks, (*outer, count, 1)), ops.const(block, I32))
    positions = views.reshape(apply("add", starts, ops.arange((block,))), (*outer, count * block))
    return _ordered(indexing.along_unchecked(keys, positions), positions, count)


def _extended(x: Node, length: int, lowest: bool = True) -> Node:
    fill = ops.const(ops.identity("maximum" if lowest else "minimum", x.dtype), x.dtype)
    return views.pad_last(x, length - x.shape[-1], fill)


def _precedes(key: Node, label: Node, other_key: Node, other_label: Node) -> Node:
    return ops.where(
        apply("equal", key, other_key), apply("less", label, other_label), apply("less", other_key, key)
    )


def _ordered(keys: Node, labels: Node, count: int) -> Node:
    """The labels of the `count` largest keys in each row. The lower label breaks a tie."""
    length = keys.shape[-1]
    if length > SHORT_ROW and keys.size * length > MAX_PAIRS:
        return indexing.get(_bitonic(keys, labels), [..., slice(count)])
    across = [indexing.get(x, [..., None, slice(None)]) for x in (keys, labels)]
    down = [indexing.get(x, [..., None]) for x in (keys, labels)]
    ranks = views.reshape(ops.reduce("add", _precedes(*across, *down)), across[0].shape)
    chosen = ops.where(apply("equal", ranks, ops.arange((count, 1))), across[1], ops.const(0, I32))
    return views.reshape(ops.reduce("add", chosen), (*keys.shape[:-1], count))


def _bitonic(keys: Node, labels: Node) -> Node:
    """A sorting network. Its steps differ only in data, so that they all share a few compiled kernels."""
    length = 1 << (keys.shape[-1] - 1).bit_length()
    labels = _extended(views.expand(labels, keys.shape), length, lowest=False)
    keys = _extended(keys, length)
    shape, positions = keys.shape, ops.arange((keys.size,))
    keys, labels = views.reshape(keys, (-1,)), views.reshape(labels, (-1,))
    for stage in range(1, length.bit_length()):
        # Each stage first compares mirror images within blocks, then neighbours that are ever closer.
        for mask in (2**stage - 1, *[2**bit for bit in reversed(range(stage - 1))]):
            partners = apply("bitwise_xor", positions, ops.host(mask))
            others = gathers.take(keys, partners), gathers.take(labels, partners)
            stays = apply("equal", _precedes(keys, labels, *others), apply("less", positions, partners))
            keys, labels = ops.where(stays, keys, others[0]), ops.where(stays, labels, others[1])
    return views.reshape(labels, shape)
