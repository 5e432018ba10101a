"""Operators, and the functions that are one step of a kernel."""

from collections.abc import Callable
from math import inf
from typing import Any, Self

import numpy as np

from asyncgrad.errors import InputError, InputTypeError, ShapeError
from asyncgrad.ir import ops
from asyncgrad.ir.dtypes import BOOL, F32, FLOATS
from asyncgrad.methods.base import Base, Operand, as_node, as_pair, integer


def _unary[T: Arithmetic](name: str) -> Callable[[T], T]:
    return lambda self: self._new(ops.elementwise(name, self.node))


def _binary[T: Arithmetic](name: str, reflected: bool = False) -> Callable[[T, Operand], T]:
    def method(self: T, other: Operand) -> T:
        beside = self.dtype
        # Neither `pixels / 256` nor `pixels < 256` needs the number to fit in a byte.
        if name == "divide" and beside not in FLOATS:
            beside = F32
        elif name in ops.COMPARISONS and (side := self._beyond(other)):
            other = side * inf
        node = as_node(other, beside)
        return self._new(ops.elementwise(name, *((node, self.node) if reflected else (self.node, node))))

    return method


def _in_place[T: Arithmetic](operator: Callable[[T, Operand], T]) -> Callable[[T, Operand], T]:
    def method(self: T, other: Operand) -> T:
        result = operator(self, other)
        if result.shape != self.shape:
            raise ShapeError(
                f"a result of shape {result.shape} cannot go into a tensor of shape {self.shape}"
            )
        if self.dtype not in FLOATS and (result.dtype in FLOATS or self.dtype == BOOL != result.dtype):
            raise InputTypeError(f"a result of {result.dtype} cannot go into a tensor of {self.dtype}")
        self._assign(ops.cast(result.node, self.dtype))
        return self

    return method


class Arithmetic(Base):
    __slots__ = ()

    def _beyond(self, value: Operand) -> int:
        """1 or -1 for a Python integer above or below all that this tensor's dtype holds, or else 0."""
        if type(value) is not int or self.dtype.kind not in "iu":
            return 0
        bounds = np.iinfo(self.dtype)
        return (value > bounds.max) - (value < bounds.min)

    __add__, __radd__ = _binary("add"), _binary("add", reflected=True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", reflected=True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", reflected=True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", reflected=True)
    __floordiv__, __rfloordiv__ = _binary("floor_divide"), _binary("floor_divide", reflected=True)
    __mod__, __rmod__ = _binary("remainder"), _binary("remainder", reflected=True)
    __and__ = __rand__ = _binary("bitwise_and")
    __or__ = __ror__ = _binary("bitwise_or")
    __xor__ = __rxor__ = _binary("bitwise_xor")
    __lshift__, __rlshift__ = _binary("left_shift"), _binary("left_shift", reflected=True)
    __rshift__, __rrshift__ = _binary("right_shift"), _binary("right_shift", reflected=True)
    __rpow__ = _binary("power", reflected=True)

    def __pow__(self, exponent: Operand) -> Self:
        if type(exponent) in (int, float) and self.dtype in FLOATS and exponent in (2, 3):
            wide = self._widened()  # Faster and more exact than a GPU's pow, which goes through a logarithm.
            return self._rounded(wide * wide if exponent == 2 else wide * wide * wide)
        if type(exponent) is int and exponent < 0 and self.dtype not in FLOATS:
            raise InputError(f"integers have no power {exponent}; cast them to 'float32' first")
        return self._new(ops.elementwise("power", *as_pair(self, exponent)))

    pow = power = __pow__

    __iadd__, __isub__, __imul__ = _in_place(__add__), _in_place(__sub__), _in_place(__mul__)
    __itruediv__, __ifloordiv__ = _in_place(__truediv__), _in_place(__floordiv__)
    __imod__, __ipow__ = _in_place(__mod__), _in_place(__pow__)
    __iand__, __ior__, __ixor__ = _in_place(__and__), _in_place(__or__), _in_place(__xor__)
    __ilshift__, __irshift__ = _in_place(__lshift__), _in_place(__rshift__)

    __lt__, __gt__ = _binary("less"), _binary("less", reflected=True)
    __le__, __ge__ = _binary("less_equal"), _binary("less_equal", reflected=True)
    _equal, _not_equal = _binary("equal"), _binary("not_equal")

    def __eq__(self, other: Any) -> Self:  # type: ignore[override]
        return self._equal(other) if _is_numeric(other) else NotImplemented

    def __ne__(self, other: Any) -> Self:  # type: ignore[override]
        return self._not_equal(other) if _is_numeric(other) else NotImplemented

    def __hash__(self) -> int:
        return id(self)

    __neg__, __invert__ = _unary("negative"), _unary("invert")
    __abs__ = abs = _unary("absolute")
    floor, ceil, trunc, _rint = _unary("floor"), _unary("ceil"), _unary("trunc"), _unary("rint")
    exp, log, sqrt, rsqrt = _unary("exp"), _unary("log"), _unary("sqrt"), _unary("rsqrt")
    sin, cos, tanh, isnan = _unary("sin"), _unary("cos"), _unary("tanh"), _unary("isnan")
    maximum, minimum = _binary("maximum"), _binary("minimum")

    def __pos__(self) -> Self:
        return self._new(self.node)

    def round(self, decimals: int = 0) -> Self:
        """Halves go to the even neighbour."""
        if not integer(decimals) or (self.dtype not in FLOATS and decimals > 0):
            return self._rint()
        if self.dtype not in FLOATS or abs(decimals) > 38:
            raise InputError(
                f"cannot round {self.dtype} to {decimals} decimals; it takes floats, and -38 to 38"
            )
        x, scale = self._widened(), 10.0 ** abs(decimals)
        return self._rounded((x * scale)._rint() / scale if decimals > 0 else (x / scale)._rint() * scale)

    def isinf(self) -> Self:
        return self._widened().abs()._equal(inf)

    def isfinite(self) -> Self:
        return ~(self.isinf() | self.isnan())

    def square(self) -> Self:
        return self * self

    def reciprocal(self) -> Self:
        return 1 / self

    def sign(self) -> Self:
        return (self > 0)._select(1, (self < 0)._select(-1, self) if self.dtype.kind != "u" else self)

    def clip(self, min: "Operand | None" = None, max: "Operand | None" = None) -> Self:
        result = +self
        if min is not None and self._beyond(min) >= 0:
            result = result.maximum(min)
        if max is not None and self._beyond(max) <= 0:
            result = result.minimum(max)
        return result

    clamp = clip

    def masked_fill(self, mask: Operand, value: Operand) -> Self:
        """`value` where the mask is true, and this tensor elsewhere."""
        return self._new(
            ops.where(as_node(mask), ops.cast(as_node(value, self.dtype), self.dtype), self.node)
        )

    def _select(self, chosen: Operand, other: Operand) -> Self:
        return self._new(ops.where(self.node, *as_pair(chosen, other)))


def _is_numeric(value: object) -> bool:
    return isinstance(value, Base | int | float | list | tuple | np.ndarray | np.generic)
