"""Operations that rearrange elements and compute nothing."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod

from asyncgrad.errors import ShapeError
from asyncgrad.ir.node import Node, Op, Shape, Variable

MAX_CONCAT = 4  # Longer lists become trees, so that one node never needs more buffers than a kernel binds.


@lru_cache(maxsize=4096)
def contiguous_strides(shape: Shape) -> Shape:
    return tuple(prod(shape[axis + 1 :]) if size > 1 else 0 for axis, size in enumerate(shape))


def is_contiguous(view: Node) -> bool:
    return bool(view.arg[0] == contiguous_strides(view.shape))


def is_reshape(node: Node) -> bool:
    return node.op is Op.VIEW and is_contiguous(node) and node.size == node.srcs[0].size


def layout(x: Node) -> tuple[Node, Shape, int]:
    """The node whose elements `x` shows, with the strides and the offset at which it shows them."""
    srcs = x.srcs  # Read once: the device's thread may realise x meanwhile.
    if x.op is Op.VIEW and srcs:
        return srcs[0], x.arg[0], x.arg[1]
    return x, contiguous_strides(x.shape), 0


def merged_axes(shape: Shape, strides: Shape) -> list[tuple[int, int]]:
    """The fewest (size, stride) pairs that visit the same elements in the same order."""
    axes: list[tuple[int, int]] = []
    for size, stride in zip(shape, strides, strict=True):
        if axes and size > 1 and axes[-1][1] == size * stride:
            axes[-1] = (axes[-1][0] * size, stride)
        elif size > 1:
            axes.append((size, stride))
    return axes


def shared_rows(nodes: Sequence[Node]) -> Variable | None:
    variables = {node.rows for node in nodes if node.rows}
    if len(variables) > 1:
        raise ShapeError("these tensors have first axes of different variable lengths")
    return next(iter(variables), None)


def require_rows_first(x: Node, kept: bool) -> None:
    if x.rows and not kept:
        raise ShapeError(
            f"the first axis of shape {x.shape} varies in length, so it must stay first and whole"
        )


def _view(x: Node, base: Node, shape: Shape, strides: Sequence[int], offset: int) -> Node:
    if base.op is Op.CONST:
        return Node(Op.CONST, (), base.arg, shape, x.dtype, x.rows, x.device)
    strides = tuple([stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True)])
    if shape == base.shape and strides == contiguous_strides(shape) and base.device is x.device:
        return base
    return Node(Op.VIEW, (base,), (strides, offset), shape, x.dtype, x.rows, x.device)


def reshape(x: Node, shape: Shape) -> Node:
    if shape.count(-1) == 1 and (known := -prod(shape)) > 0 and x.size % known == 0:
        shape = tuple([x.size // known if size == -1 else size for size in shape])
    if shape == x.shape:
        return x
    if prod(shape) != x.size or min(shape, default=0) < 0:
        raise ShapeError(f"cannot reshape {x.shape} to {shape}")
    require_rows_first(x, not x.rows or (bool(shape) and shape[0] % x.rows.bound == 0))
    base, old_strides, offset = layout(x)
    axes, strides = merged_axes(x.shape, old_strides), []
    left, stride = 1, 0
    for size in reversed(shape):
        if left == 1 and axes:
            left, stride = axes.pop()
        if not size or left % size:  # A new axis straddles two old ones, which no stride can express.
            return _view(x, x, shape, contiguous_strides(shape), 0)
        strides.append(stride)
        left, stride = left // size, stride * size
    return _view(x, base, shape, strides[::-1], offset)


def permute(x: Node, order: Sequence[int]) -> Node:
    if sorted(order) != list(range(len(x.shape))):
        raise ShapeError(f"{tuple(order)} is not an order of the axes of shape {x.shape}")
    require_rows_first(x, not order or order[0] == 0)
    base, strides, offset = layout(x)
    return _view(x, base, tuple([x.shape[axis] for axis in order]), [strides[axis] for axis in order], offset)


def move_axis(x: Node, source: int, destination: int) -> Node:
    order = [axis for axis in range(len(x.shape)) if axis != source]
    order.insert(destination, source)
    return permute(x, order)


def expand(x: Node, shape: Shape) -> Node:
    if shape == x.shape:
        return x
    added = len(shape) - len(x.shape)
    fits = added >= 0 and all(old in (1, new) for old, new in zip(x.shape, shape[added:], strict=True))
    if not fits or min(shape, default=0) < 0:
        raise ShapeError(f"cannot broadcast shape {x.shape} to {shape}")
    require_rows_first(x, added == 0)
    base, strides, offset = layout(x)
    return _view(x, base, shape, (0,) * added + strides, offset)


def select(x: Node, ranges: Sequence[range]) -> Node:
    """A slice on every axis."""
    require_rows_first(x, not ranges or ranges[0] == range(x.shape[0]))
    base, strides, offset = layout(x)
    offset += sum(part.start * stride for part, stride in zip(ranges, strides, strict=True))
    steps = [part.step * stride for part, stride in zip(ranges, strides, strict=True)]
    return _view(x, base, tuple(map(len, ranges)), steps, offset)


def diagonal(x: Node) -> Node:
    """Of the last two axes."""
    require_rows_first(x, len(x.shape) > 2)
    base, (*strides, down, across), offset = layout(x)
    return _view(x, base, (*x.shape[:-2], min(x.shape[-2:])), [*strides, down + across], offset)


def windows(x: Node, axis: int, size: int, step: int, dilation: int = 1) -> Node:
    """Sliding windows: `axis` counts them, and a new last axis runs along each."""
    span = (size - 1) * dilation + 1
    if min(size, step, dilation) < 1 or span > x.shape[axis]:
        raise ShapeError(f"a window of {span} with step {step} does not fit axis {axis} of shape {x.shape}")
    require_rows_first(x, axis > 0)
    base, old, offset = layout(x)
    shape, strides = [*x.shape, size], [*old, old[axis] * dilation]
    shape[axis], strides[axis] = (x.shape[axis] - span) // step + 1, old[axis] * step
    return _view(x, base, tuple(shape), strides, offset)


def pad(x: Node, widths: Sequence[tuple[int, int]], fill: Node) -> Node:
    if len(widths) != len(x.shape) or any(min(pair) < 0 for pair in widths):
        raise ShapeError(
            f"cannot pad shape {x.shape} by {tuple(widths)}; give two widths of 0 or more an axis"
        )
    shape = tuple([before + size + after for size, (before, after) in zip(x.shape, widths, strict=True)])
    if shape == x.shape:
        return x
    require_rows_first(x, shape[0] == x.shape[0])
    if not x.size:
        return Node(Op.CONST, (), fill.arg, shape, x.dtype, x.rows, x.device)
    return Node(Op.PAD, (x, fill), tuple([before for before, _ in widths]), shape, x.dtype, x.rows)


def pad_last(x: Node, count: int, fill: Node) -> Node:
    """With `count` more elements at the end of each row."""
    return pad(x, [(0, 0)] * (len(x.shape) - 1) + [(0, count)], fill)


def concat(parts: Sequence[Node], axis: int) -> Node:
    """Joins nodes of one dtype."""
    first = parts[0]
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for part in parts:
        others = part.shape[:axis], part.shape[axis + 1 :]
        if len(part.shape) != len(first.shape) or others != (before, after):
            raise ShapeError(f"cannot join shapes {first.shape} and {part.shape} along axis {axis}")
        require_rows_first(part, axis > 0)
    parts = [part for part in parts if part.shape[axis]] or [first]
    while len(parts) > MAX_CONCAT:
        parts = [
            concat(parts[start : start + MAX_CONCAT], axis) for start in range(0, len(parts), MAX_CONCAT)
        ]
    if len(parts) == 1:
        return parts[0]
    shape = (*before, sum(part.shape[axis] for part in parts), *after)
    return Node(Op.CONCAT, tuple(parts), axis, shape, first.dtype, shared_rows(parts))


def swap_halves(x: Node) -> Node:
    if not x.shape or x.shape[-1] % 2:
        raise ShapeError(f"the last axis of shape {x.shape} does not have two halves")
    require_rows_first(x, len(x.shape) > 1)
    return x if x.op is Op.CONST else Node(Op.SWAP, (x,), None, x.shape, x.dtype, x.rows)
