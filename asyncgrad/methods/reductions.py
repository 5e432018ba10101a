"""Methods that combine the elements along axes: sums, products of matrices, softmax and sorting."""

from math import inf, prod
from typing import NamedTuple, Self

from numpy.typing import DTypeLike

from asyncgrad.errors import InputError, InputTypeError, ShapeError
from asyncgrad.ir import ops, scans, views
from asyncgrad.ir.dtypes import BOOL
from asyncgrad.ir.node import Node
from asyncgrad.methods.base import Axes, Operand, as_node, integer, torch_keywords, unlike_torch
from asyncgrad.methods.formulas import Formulas
from asyncgrad.methods.shapes import Shapes

BESSEL = "use axis= and keepdims=, with ddof=1 for PyTorch's default"


class TopK[T](NamedTuple):
    values: T
    indices: T


class Reductions(Formulas, Shapes):
    __slots__ = ()

    def _rows(self, axis: Axes) -> Node:
        """With the given axes made into one, which comes last."""
        axes = self._axes(axis)
        kept = [place for place in range(self.ndim) if place not in axes]
        shape = (*[self.shape[place] for place in kept], self._count(axes))
        return views.reshape(views.permute(self.node, kept + sorted(axes)), shape)

    def _count(self, axis: Axes) -> int:
        return prod([self.shape[place] for place in self._axes(axis)])

    def _shrunk(self, result: Node, axis: Axes, keepdims: bool) -> Self:
        """Gives its shape to a result that has one element for each of `_rows`."""
        if keepdims not in (False, True):  # NumPy has dtype in this place.
            raise InputTypeError(
                f"keepdims must be True or False, not {keepdims!r}; name a dtype with dtype="
            )
        axes = self._axes(axis)
        ones = tuple([1 if place in axes else size for place, size in enumerate(self.shape)])
        return self._new(views.reshape(result, ones if keepdims else result.shape[:-1]))

    def _reduce(self, name: str, axis: Axes, keepdims: bool) -> Self:
        return self._shrunk(ops.reduce(name, self._rows(axis)), axis, keepdims)

    @torch_keywords
    def sum(self, axis: Axes = None, keepdims: bool = False, *, dtype: DTypeLike | None = None) -> Self:
        return self._as(dtype)._reduce("add", axis, keepdims)._as(dtype)

    @torch_keywords
    def prod(self, axis: Axes = None, keepdims: bool = False, *, dtype: DTypeLike | None = None) -> Self:
        return self._as(dtype)._reduce("multiply", axis, keepdims)._as(dtype)

    @unlike_torch("use amax for the values and argmax for the indices")
    def max(self, axis: Axes = None, keepdims: bool = False) -> Self:
        return self._reduce("maximum", axis, keepdims)

    @unlike_torch("use amin for the values and argmin for the indices")
    def min(self, axis: Axes = None, keepdims: bool = False) -> Self:
        return self._reduce("minimum", axis, keepdims)

    amax, amin = torch_keywords(max), torch_keywords(min)

    @torch_keywords
    def any(self, axis: Axes = None, keepdims: bool = False) -> Self:
        return self.astype(BOOL).sum(axis, keepdims) > 0

    @torch_keywords
    def all(self, axis: Axes = None, keepdims: bool = False) -> Self:
        return ~(~self.astype(BOOL)).any(axis, keepdims)

    @torch_keywords
    def mean(self, axis: Axes = None, keepdims: bool = False, *, dtype: DTypeLike | None = None) -> Self:
        x = self._as(dtype)
        return x._rounded(x._widened().sum(axis, keepdims) / self._count(axis))._as(dtype)

    @unlike_torch(BESSEL)
    def var(self, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Self:
        """Divides by the count less `ddof`."""
        x = self._widened()
        squares = (x - x.mean(axis, keepdims=True)).square()
        return self._rounded(squares.sum(axis, keepdims) / max(self._count(axis) - ddof, 0))

    @unlike_torch(BESSEL)
    def std(self, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Self:
        return self._rounded(self._widened().var(axis, ddof=ddof, keepdims=keepdims).sqrt())

    @torch_keywords
    def norm(self, p: float = 2, axis: Axes = None, keepdims: bool = False) -> Self:
        """The p-norm of the elements along the axes, taken as one vector."""
        if not isinstance(p, int | float) or not p > 0:
            raise InputError(f"p must be a positive number or inf, not {p!r}")
        x = self._widened().abs()
        if p == inf:
            return self._rounded(x.max(axis, keepdims))
        total = (x if p == 1 else x**p).sum(axis, keepdims)
        return self._rounded(total if p == 1 else total.sqrt() if p == 2 else total ** (1 / p))

    def _peak(self, axis: Axes) -> Self:
        """What to subtract so that exp cannot overflow."""
        return self.max(axis, keepdims=True) if self.size else self.sum(axis, keepdims=True)

    @torch_keywords
    def softmax(self, axis: Axes = -1) -> Self:
        x = self._widened()
        weights = (x - x._peak(axis)).exp()
        return self._rounded(weights / weights.sum(axis, keepdims=True))

    @torch_keywords
    def log_softmax(self, axis: int = -1) -> Self:
        x = self._widened()
        shifted = x - x._peak(axis)
        return self._rounded(shifted - shifted.exp().sum(axis, keepdims=True).log())

    @torch_keywords
    def logsumexp(self, axis: Axes = None, keepdims: bool = False) -> Self:
        x = self._widened()
        peak = x._peak(axis)
        peak = peak.masked_fill(peak.isinf(), 0)
        total = (x - peak).exp().sum(axis, keepdims)
        return self._rounded(total.log() + peak.reshape(total.shape))

    @torch_keywords
    def argmax(self, axis: int | None = None, keepdims: bool = False) -> Self:
        """The first of the largest. NaN counts as the largest."""
        return self._shrunk(scans.first_extreme("maximum", self._rows(axis)), axis, keepdims)

    @torch_keywords
    def argmin(self, axis: int | None = None, keepdims: bool = False) -> Self:
        return self._shrunk(scans.first_extreme("minimum", self._rows(axis)), axis, keepdims)

    def _running(self, name: str, axis: int | None) -> Self:
        x, axis = (self.flatten(), 0) if axis is None else (self, self._axis(axis))
        return self._new(scans.running(name, x.node, axis))

    @torch_keywords
    def cumsum(self, axis: int | None = None, dtype: DTypeLike | None = None) -> Self:
        return self._as(dtype)._running("add", axis)._as(dtype)

    @torch_keywords
    def cumprod(self, axis: int | None = None, dtype: DTypeLike | None = None) -> Self:
        return self._as(dtype)._running("multiply", axis)._as(dtype)

    @torch_keywords
    def topk(self, k: int, axis: int = -1, largest: bool = True) -> TopK[Self]:
        """Best first. Of equal values the earliest wins, and NaN counts as the largest."""
        if not 0 <= (k := integer(k)) <= self.shape[axis := self._axis(axis)]:
            raise ShapeError(f"cannot take the top {k} along axis {axis} of shape {self.shape}")
        found = map(self._new, scans.top(self._rows(axis), k, largest))
        return TopK(*[part.moveaxis(-1, axis) for part in found])

    @torch_keywords
    def argsort(self, axis: int = -1, *, descending: bool = False) -> Self:
        """A stable order."""
        return self.topk(self._count(axis), axis, descending).indices

    def __matmul__(self, other: Operand) -> Self:
        a, b = self, self._new(as_node(other))
        if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
            raise ShapeError(f"cannot multiply matrices of shapes {a.shape} and {b.shape}")
        left, right = a[None] if a.ndim == 1 else a, b[None] if b.ndim == 1 else b.mT
        pairs = zip(left.shape[-3::-1], right.shape[-3::-1], strict=False)
        if any(first != second and 1 not in (first, second) for first, second in pairs):
            raise ShapeError(f"the batch axes of shapes {a.shape} and {b.shape} cannot be broadcast together")
        product = self._new(ops.matmul(left.node, right.node))
        return product.squeeze([axis for axis, x in ((-2, a), (-1, b)) if x.ndim == 1])

    def __rmatmul__(self, other: Operand) -> Self:
        return self._new(as_node(other)) @ self

    matmul = __matmul__
