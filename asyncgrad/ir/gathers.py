"""Reading and replacing rows by their indices, and the checks that those are in range."""

from asyncgrad.errors import InputTypeError, OutOfRangeError
from asyncgrad.ir import views
from asyncgrad.ir.dtypes import I32
from asyncgrad.ir.node import Node, Op
from asyncgrad.ir.ops import cast, const, copy, elementwise, reduce, row_parts, varying_together, where


def gather(x: Node, indices: Node) -> Node:
    """x[indices], where a negative index counts from the end."""
    require_integers(indices)
    return _checked(take(x, cast(indices, I32)), indices, _length(x))


def take(x: Node, indices: Node) -> Node:
    """A gather by int32 indices that are known to be in range."""
    shape = (*indices.shape, *x.shape[1:])
    if not (parts := row_parts(x)):
        return Node(Op.GATHER, (x, indices), None, shape, x.dtype, indices.rows)
    indices = elementwise("remainder", indices, const(x.shape[0], I32))
    column = views.reshape(indices, indices.shape + (1,) * (len(x.shape) - 1))
    result, start = take(parts[0], indices), parts[0].shape[0]
    for part in parts[1:]:
        rows = take(part, elementwise("subtract", indices, const(start, I32)))
        result = where(elementwise("less", column, const(start, I32)), result, rows)
        start += part.shape[0]
    return result


def scatter(target: Node, indices: Node, values: Node) -> Node:
    """A copy of `target` after `target[indices] = values`."""
    require_integers(indices)
    length = _length(target)
    values = views.expand(cast(values, target.dtype), (*indices.shape, *target.shape[1:]))
    return _checked(put(target, cast(indices, I32), values), indices, length) if values.size else target


def put(target: Node, indices: Node, values: Node) -> Node:
    """A scatter by int32 indices, of values that fit.

    An index out of range is clamped, but skipped if the target's rows vary.
    """
    views.require_rows_first(values, bool(indices.shape))
    values, indices = varying_together(values, indices)
    return Node(Op.SCATTER, (values, indices, target), None, target.shape, target.dtype, target.rows)


def from_start(indices: Node, x: Node, axis: int) -> Node:
    """Checked indices into an axis of x, as int32, with the negative ones counted from the start instead.

    If the axis varies they stay negative, as does the flat position: only a kernel knows where that ends.
    """
    require_integers(indices)
    counted, length = cast(indices, I32), x.shape[axis]
    varies = x.rows and axis == 0
    if not varies:
        counted = elementwise("remainder", counted, const(length, I32))
    return _checked(copy(counted), indices, length)  # A view would lose the check when viewed in turn.


def require_integers(indices: Node) -> None:
    if indices.dtype.kind not in "iu":
        raise InputTypeError(f"indices must be integers, not {indices.dtype}")


def check_index(index: int, length: int) -> None:
    if not -length <= index < length:
        raise OutOfRangeError(f"index {index} is out of range for an axis of length {length}")


def _length(x: Node) -> int:
    if not x.shape:
        raise OutOfRangeError("a 0-d tensor has no axis to index")
    return x.shape[0]


def _checked(result: Node, indices: Node, length: int) -> Node:
    """Indices on the host are checked now. Others get a check that runs when they have been computed."""
    array = indices.arg
    if indices.op is Op.HOST and array is not None:
        check_index(int(array.min()), length)
        check_index(int(array.max()), length)
    elif indices.size and not length:
        raise OutOfRangeError("an axis of length 0 has nothing to index")
    elif indices.size and not indices.rows:
        below = elementwise("less", indices, const(-length, I32))
        above = elementwise("less", const(length - 1, I32), indices)
        result.check = reduce("maximum", views.reshape(elementwise("bitwise_or", below, above), (-1,)))
    return result
