"""What all of Tensor's methods build on: a node, and the reading of arguments."""

from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from operator import index
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from asyncgrad.errors import InputError, InputTypeError, OutOfRangeError
from asyncgrad.ir import ops
from asyncgrad.ir.dtypes import F32, FLOATS, DType, as_dtype, scalar_dtype
from asyncgrad.ir.node import Node, Shape

type Operand = Base | ArrayLike
type Axes = int | Sequence[int] | None


NUMPY_KEYWORDS = {"dim": "axis", "dims": "axis", "keepdim": "keepdims", "diagonal": "k"}


class Base:
    __slots__ = ("__weakref__", "node")
    node: Node

    def _new(self, node: Node) -> Self:
        raise NotImplementedError

    def _assign(self, node: Node) -> None:
        raise NotImplementedError

    @property
    def shape(self) -> Shape:
        return self.node.shape

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def ndim(self) -> int:
        return len(self.node.shape)

    @property
    def size(self) -> int:
        return self.node.size

    @property
    def nbytes(self) -> int:
        return self.node.nbytes

    def astype(self, dtype: DTypeLike) -> Self:
        return self._new(ops.cast(self.node, as_dtype(dtype)))

    def _as(self, dtype: DTypeLike | None) -> Self:
        return self if dtype is None else self.astype(dtype)

    def _widened(self) -> Self:
        """In f32, so that a formula of several steps neither overflows nor rounds on the way."""
        return self._new(ops.cast(self.node, F32))

    def _rounded(self, result: "Base") -> Self:
        """The result of such a formula, in this tensor's dtype if that is a float."""
        return self._new(ops.cast(result.node, self.dtype if self.dtype in FLOATS else F32))

    def _axis(self, axis: int) -> int:
        return axis_in(self.shape, axis)

    def _axes(self, axes: Axes) -> list[int]:
        if axes is None:
            return list(range(self.ndim))
        found = [self._axis(axis) for axis in integers([axes])]
        if len(set(found)) < len(found):
            raise InputError(f"axes {axes} name one axis twice")
        return found


def as_node(value: Operand, beside: DType | None = None) -> Node:
    """A Python number takes the dtype `beside` it where it can, as in NumPy."""
    if isinstance(value, Base):
        return value.node
    if isinstance(value, np.generic):
        return ops.const(value.item(), as_dtype(value.dtype))
    if isinstance(value, int | float):
        return ops.const(value, as_dtype(type(value)) if beside is None else scalar_dtype(value, beside))
    return ops.host(value)


def as_pair(first: Operand, second: Operand) -> tuple[Node, Node]:
    if isinstance(first, int | float):
        node = as_node(second)
        return as_node(first, node.dtype), node
    node = as_node(first)
    return node, as_node(second, node.dtype)


def integer(value: Any) -> int:
    try:
        return index(value)
    except TypeError:
        raise InputTypeError(f"expected an integer, not {value!r}") from None


def integers(values: Sequence[Any]) -> Shape:
    """From f(2, 3) or f((2, 3)) alike."""
    if len(values) == 1 and isinstance(values[0], Iterable) and not isinstance(values[0], Base | str):
        values = np.atleast_1d(values[0]).tolist() if isinstance(values[0], np.ndarray) else list(values[0])
    return tuple(map(integer, values))


def axis_in(shape: Shape, axis: int, added: int = 0) -> int:
    """The position of an axis that may count from the end, once `added` more have been inserted."""
    count = len(shape) + added
    if not -count <= (axis := integer(axis)) < count:
        raise OutOfRangeError(f"axis {axis} is out of range for shape {shape}")
    return axis % count


def torch_keywords[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Also accept dim= and keepdim=. Only for functions that mean the same in PyTorch as in NumPy."""

    @wraps(function)
    def renaming(*args: Any, **options: Any) -> T:
        renamed = {NUMPY_KEYWORDS.get(name, name): value for name, value in options.items()}
        if len(renamed) < len(options):
            raise InputTypeError(f"{list(options)} name one option twice")
        return function(*args, **renamed)

    return renaming


def unlike_torch[**P, T](advice: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Refuse PyTorch's keywords, which show that the caller expects its meaning of a function."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @wraps(function)
        def refusing(*args: Any, **options: Any) -> T:
            if foreign := options.keys() & {*NUMPY_KEYWORDS, "unbiased", "correction"}:
                raise InputTypeError(
                    f"{function.__name__} follows NumPy, and has no {min(foreign)}=; {advice}"
                )
            return function(*args, **options)

        return refusing

    return decorate
