"""NumPy's indexing, as views, gathers and scatters. A key is a list in which tensors appear as nodes."""

from collections.abc import Sequence
from functools import reduce as fold
from math import prod
from typing import Any, NamedTuple

import numpy as np

from asyncgrad.errors import InputError, InputTypeError, OutOfRangeError, ShapeError
from asyncgrad.ir import gathers, ops, views
from asyncgrad.ir.dtypes import BOOL, I32, Array
from asyncgrad.ir.node import Node, Shape


class Selection(NamedTuple):
    view: Node  # After the integers, slices and new axes of a key.
    arrays: dict[int, Node]  # The indices along some axes of the view.
    place: int  # Where the axes of those indices go in the result.

    @property
    def picked(self) -> Shape:
        return ops.broadcast_shape(*[indices.shape for indices in self.arrays.values()])

    @property
    def others(self) -> list[int]:
        return [axis for axis in range(len(self.view.shape)) if axis not in self.arrays]

    @property
    def shape(self) -> Shape:
        sizes = [self.view.shape[axis] for axis in self.others]
        return (*sizes[: self.place], *self.picked, *sizes[self.place :])

    def arranged(self, rows: Node) -> Node:
        """Moves the axes of the indices from the front to their place."""
        count, order = len(self.picked), list(range(len(rows.shape)))
        return views.permute(rows, order[count:][: self.place] + order[:count] + order[count:][self.place :])


def get(x: Node, key: Sequence[Any]) -> Node:
    """x[key]"""
    selection = _select(x, key)
    view, arrays, _ = selection
    if not arrays:
        return view
    if view.rows and 0 not in arrays:  # The table below would not have the varying axis first.
        table, rows = _as_rows(x, _select(ops.arange(x.shape, x.rows), key))
        return views.reshape(gathers.take(table, rows), selection.shape)
    table = views.permute(view, [*arrays, *selection.others])
    if len(arrays) == 1:
        return selection.arranged(gathers.gather(table, *arrays.values()))
    lengths, rest = table.shape[: len(arrays)], table.shape[len(arrays) :]
    rows = _offsets(selection, dict(zip(arrays, views.contiguous_strides(lengths), strict=True)))
    return selection.arranged(gathers.take(views.reshape(table, (prod(lengths), *rest)), rows))


def put(x: Node, key: Sequence[Any], values: Node) -> Node:
    """What x holds after x[key] = values."""
    values = ops.cast(values, x.dtype)
    if len(key) == 1 and isinstance(mask := key[0], Node) and mask.dtype == BOOL:
        _check_mask(mask.shape, x.shape, 0)
        rest = x.shape[len(mask.shape) :]
        return ops.where(views.reshape(mask, mask.shape + (1,) * len(rest)), _fitted(values, rest), x)
    selection = _select(ops.arange(x.shape, x.rows), key)
    values = _fitted(values, selection.shape)
    if not values.size:
        return x
    if values.rows and not x.rows and (selection.place or not selection.picked):
        # Their rows fill a slice of x, so those of x vary from here on.
        views.require_rows_first(values, x.shape[0] == values.shape[0] and 0 not in selection.arrays)
        return put(ops.varying(x, values.rows), key, values)
    table, rows = _as_rows(x, selection)
    values = views.reshape(values, (*rows.shape, table.shape[1]))
    return views.reshape(gathers.put(table, rows, values), x.shape)


def _as_rows(x: Node, positions: Selection) -> tuple[Node, Node]:
    """x as a table, and the rows of it that make up a selection from x's flat positions.

    Whole rows move as one, which is faster, so they are as long as they can be.
    """
    view, arrays, place = positions
    _, strides, offset = views.layout(view)
    axes, run = positions.others, 1
    while len(axes) > place and _extends(run, view.shape[axes[-1]], strides[axes[-1]], x.shape):
        if view.rows and axes[-1] == 0:  # One long row would include the dead ones.
            break
        run *= view.shape[axes.pop()]
    terms = [_scaled(ops.arange((view.shape[at],), None if at else view.rows), strides[at]) for at in axes]
    terms.insert(place, _offsets(positions, {axis: strides[axis] for axis in arrays}, offset))
    places = ops.elementwise("floor_divide", fold(_outer_sum, terms), ops.const(run, I32))
    return views.reshape(x, (-1, run)), places


def _outer_sum(a: Node, b: Node) -> Node:
    return ops.elementwise("add", views.reshape(a, a.shape + (1,) * len(b.shape)), b)


def _extends(run: int, size: int, stride: int, shape: Shape) -> bool:
    """Whether an axis of a view is all of the axis of `shape` that steps over `run` elements."""
    axes = zip(shape, views.contiguous_strides(shape), strict=True)
    return size == 1 or (stride == run and (size, run) in axes)


def along(x: Node, indices: Node, axis: int) -> Node:
    """NumPy's take_along_axis."""
    gathers.require_integers(indices)
    if len(indices.shape) != len(x.shape) or any(
        place != axis and ours != theirs and 1 not in (ours, theirs)
        for place, (ours, theirs) in enumerate(zip(x.shape, indices.shape, strict=True))
    ):
        raise ShapeError(f"indices of shape {indices.shape} do not fit shape {x.shape} along axis {axis}")
    return along_unchecked(x, gathers.from_start(indices, x, axis), axis)


def along_unchecked(x: Node, indices: Node, axis: int = -1) -> Node:
    """For indices that are known to lie between 0 and the length of the axis."""
    axis %= len(x.shape)
    inner = prod(x.shape[axis + 1 :])
    # Where each run along the axis starts: the position of its block, plus its position in the block.
    blocks = ops.arange(x.shape[:axis] + (1,) * (len(x.shape) - axis), x.rows if axis else None)
    starts = ops.elementwise("add", _scaled(blocks, x.shape[axis] * inner), ops.arange(x.shape[axis + 1 :]))
    return gathers.take(views.reshape(x, (x.size,)), ops.elementwise("add", starts, _scaled(indices, inner)))


def from_host(indices: Any) -> Node:
    array = np.asarray(indices)
    return ops.host(array if array.size else array.astype(I32))


def _scaled(x: Node, factor: int) -> Node:
    return x if factor == 1 else ops.elementwise("multiply", x, ops.const(factor, I32))


def _offsets(selection: Selection, strides: dict[int, int], start: int = 0) -> Node:
    """The flat position that each combination of the selection's indices stands for."""
    total = ops.const(start, I32, selection.picked)
    for axis, indices in selection.arrays.items():
        steps = _scaled(gathers.from_start(indices, selection.view, axis), strides[axis])
        total = ops.elementwise("add", total, steps)
    return total


def _fitted(values: Node, shape: Shape) -> Node:
    spare = max(len(values.shape) - len(shape), 0)
    if prod(values.shape[:spare]) == 1:
        values = views.reshape(values, values.shape[spare:])
    return views.expand(values, shape)


def _select(x: Node, key: Sequence[Any]) -> Selection:
    parts = list(map(_parsed, key))
    used = sum(part.ndim if isinstance(part, np.ndarray) else part not in (None, ...) for part in parts)
    if used > len(x.shape):
        raise OutOfRangeError(f"{used} indices are too many for shape {x.shape}")
    if (ellipses := sum(part is ... for part in parts)) > 1:
        raise OutOfRangeError("an index can hold only one ellipsis")
    ranges: list[range] = []
    shape: list[int] = []
    arrays: dict[int, Node] = {}
    together: list[tuple[int, int]] = []  # Of each array or integer: its place in the key, and in the view.
    for place, part in enumerate(parts if ellipses else [*parts, ...]):
        axis = len(ranges)
        if part is None:
            shape.append(1)
        elif isinstance(part, slice):
            ranges.append(_sliced(part, x.shape[axis]))
            shape.append(len(ranges[-1]))
        elif isinstance(part, int):
            gathers.check_index(part, x.shape[axis])
            ranges.append(range(x.shape[axis])[part:][:1])
            together.append((place, len(shape)))
        else:
            count = len(x.shape) - used if part is ... else 1 if isinstance(part, Node) else part.ndim
            if part is not ...:
                together.append((place, len(shape)))
                found = [part] if isinstance(part, Node) else _unmasked(part, x.shape, axis)
                arrays |= dict(enumerate(found, len(shape)))
            ranges += map(range, x.shape[axis : axis + count])
            shape += x.shape[axis : axis + count]
    adjacent = arrays and together[-1][0] - together[0][0] < len(together)
    view = views.reshape(views.select(x, ranges), tuple(shape))
    return Selection(view, arrays, together[0][1] if adjacent else 0)


def _parsed(part: Any) -> Any:
    """None, an ellipsis, a slice, an int, a node of integers, or a NumPy array of booleans."""
    if part is None or part is ... or type(part) in (int, slice):
        return part
    if isinstance(part, np.integer):
        return int(part)
    if isinstance(part, list | tuple | range | np.ndarray):
        part = np.asarray(part)
        if part.dtype == BOOL and part.ndim:
            return part
        part = from_host(part)
    if not isinstance(part, Node):
        raise InputTypeError(f"cannot index with {part!r}; use integers, slices, None, ... or arrays")
    if part.dtype == BOOL:
        raise InputTypeError(
            "the shape that a boolean tensor selects is not known until it is computed; "
            "use where() or masked_fill(), or index with `await mask.numpy()`"
        )
    gathers.require_integers(part)
    return part


def _sliced(part: slice, length: int) -> range:
    try:
        return range(length)[part]
    except TypeError:
        raise InputTypeError(f"the bounds of a slice must be integers, not those of {part}") from None
    except ValueError:
        raise InputError("the step of a slice cannot be 0") from None


def _unmasked(mask: Array, shape: Shape, axis: int) -> list[Node]:
    _check_mask(mask.shape, shape, axis)
    return list(map(ops.host, mask.nonzero()))


def _check_mask(mask: Shape, shape: Shape, axis: int) -> None:
    if mask != shape[axis : axis + len(mask)]:
        raise OutOfRangeError(f"a mask of shape {mask} does not fit shape {shape} at axis {axis}")
