"""Methods that rearrange or pick elements."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import Any, Self

from asyncgrad.errors import InputTypeError, ShapeError
from asyncgrad.ir import gathers, indexing, ops, views
from asyncgrad.ir.dtypes import I32
from asyncgrad.methods.base import (
    Axes,
    Base,
    Operand,
    as_node,
    axis_in,
    integer,
    integers,
    torch_keywords,
    unlike_torch,
)


class Shapes(Base):
    __slots__ = ()

    def copy(self) -> Self:
        """The same values. Once realised, they lie in memory in order, as a view's may not."""
        return self._new(ops.copy(self.node))

    clone = copy

    def contiguous(self) -> Self:
        """Nothing here needs it, since any tensor can be reshaped."""
        return self

    def reshape(self, *shape: int | Sequence[int]) -> Self:
        return self._new(views.reshape(self.node, integers(shape)))

    view = reshape

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Self:
        shape = self.shape or (1,)
        start, end = axis_in(shape, start_dim), axis_in(shape, end_dim) + 1
        if start >= end:
            raise ShapeError(f"axis {start_dim} comes after axis {end_dim} in shape {shape}")
        return self.reshape(*shape[:start], prod(shape[start:end]), *shape[end:])

    ravel = flatten

    @torch_keywords
    def squeeze(self, axis: Axes = None) -> Self:
        axes = [place for place in self._axes(axis) if axis is not None or self.shape[place] == 1]
        if any(self.shape[place] != 1 for place in axes):
            raise ShapeError(f"cannot squeeze axis {axis} of shape {self.shape}, whose length is not 1")
        return self.reshape([size for place, size in enumerate(self.shape) if place not in axes])

    @torch_keywords
    def expand_dims(self, axis: int | Sequence[int]) -> Self:
        axes, shape = integers([axis]), list(self.shape)
        for place in sorted(axis_in(self.shape, place, len(axes)) for place in axes):
            shape.insert(place, 1)
        return self.reshape(shape)

    unsqueeze = expand_dims

    def transpose(self, *axes: int | Sequence[int]) -> Self:
        """Put all the axes in a new order, which by default is the reverse."""
        order = integers(axes) or range(self.ndim)[::-1]
        if len(order) != self.ndim:
            raise ShapeError(
                f"{order} is not an order of the axes of shape {self.shape}; to exchange two, use swapaxes"
            )
        return self._new(views.permute(self.node, [self._axis(axis) for axis in order]))

    permute = transpose

    @property
    def T(self) -> Self:
        return self.transpose()

    @property
    def mT(self) -> Self:
        return self.swapaxes(-1, -2)

    def swapaxes(self, first: int, second: int) -> Self:
        order = list(range(self.ndim))
        order[self._axis(first)], order[self._axis(second)] = second, first
        return self.transpose(order)

    def moveaxis(self, source: int, destination: int) -> Self:
        return self._new(views.move_axis(self.node, self._axis(source), self._axis(destination)))

    def broadcast_to(self, *shape: int | Sequence[int]) -> Self:
        return self._new(views.expand(self.node, integers(shape)))

    def expand(self, *shape: int | Sequence[int]) -> Self:
        """Like broadcast_to, where -1 keeps an axis as it is."""
        sizes = integers(shape)
        old = (-1,) * (len(sizes) - self.ndim) + self.shape
        return self.broadcast_to([was if size == -1 else size for size, was in zip(sizes, old, strict=False)])

    def repeat(self, repeats: int, axis: int | None = None) -> Self:
        """Repeat each element. PyTorch's method of this name is `tile`."""
        if axis is None:
            return self.flatten().repeat(repeats, 0)
        axis = self._axis(axis)
        before, size, after = self.shape[:axis], self.shape[axis], self.shape[axis + 1 :]
        copies = self.expand_dims(axis + 1).broadcast_to(*before, size, repeats, *after)
        return copies.reshape(*before, size * repeats, *after)

    @torch_keywords
    def repeat_interleave(self, repeats: int, axis: int | None = None) -> Self:
        return self.repeat(repeats, axis)

    def tile(self, *repeats: int | Sequence[int]) -> Self:
        counts = integers(repeats)
        result = self.expand_dims(range(len(counts) - self.ndim))
        for axis, count in enumerate(counts, result.ndim - len(counts)):
            if count != 1:
                result = result.expand_dims(axis).repeat(count, axis).flatten(axis, axis + 1)
        return result

    @torch_keywords
    def flip(self, axis: Axes = None) -> Self:
        axes = self._axes(axis)
        return self[tuple(slice(None, None, -1 if place in axes else 1) for place in range(self.ndim))]

    @torch_keywords
    def roll(self, shift: int, axis: int | None = None) -> Self:
        if axis is None:
            return self.flatten().roll(shift, 0).reshape(self.shape)
        axis = self._axis(axis)
        first, last = self.split([-integer(shift) % max(self.shape[axis], 1)], axis)
        return self._new(views.concat([last.node, first.node], axis))

    def swap_halves(self) -> Self:
        """Exchange the two halves of the last axis, as rotary embeddings do."""
        return self._new(views.swap_halves(self.node))

    @unlike_torch("it takes axis= and a number of parts, or positions, but not sizes")
    def split(self, sections: int | Sequence[int], axis: int = 0) -> list[Self]:
        """That many equal parts, or the parts between those positions."""
        length = self.shape[axis := self._axis(axis)]
        if not isinstance(sections, Iterable):
            if (count := integer(sections)) < 1 or length % count:
                raise ShapeError(f"axis {axis} of shape {self.shape} does not split into {count} equal parts")
            sections = list(accumulate([length // count] * (count - 1)))
        before = (slice(None),) * axis
        return [self[*before, start:end] for start, end in pairwise([0, *sections, length])]

    @torch_keywords
    def chunk(self, chunks: int, axis: int = 0) -> list[Self]:
        """At most that many parts, of which only the last may be shorter."""
        if integer(chunks) < 1:
            raise ShapeError(f"cannot cut shape {self.shape} into {chunks} chunks")
        length = self.shape[self._axis(axis)]
        step = max(-(-length // chunks), 1)
        return self.split(range(step, length, step), axis)

    @torch_keywords
    def unbind(self, axis: int = 0) -> list[Self]:
        return [*self.moveaxis(axis, 0)]

    def diagonal(self, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Self:
        """The diagonal of two axes becomes the last axis."""
        pair = self._axes([axis1, axis2])
        x = self.transpose(*[axis for axis in range(self.ndim) if axis not in pair], *pair)
        return self._new(views.diagonal(x[..., max(-integer(offset), 0) :, max(offset, 0) :].node))

    @torch_keywords
    def tril(self, k: int = 0) -> Self:
        """Zeros above the k-th diagonal of the last two axes."""
        return self._triangle(integer(k), lower=True)

    @torch_keywords
    def triu(self, k: int = 0) -> Self:
        return self._triangle(integer(k), lower=False)

    def _triangle(self, diagonal: int, lower: bool) -> Self:
        if self.ndim < 2:
            raise ShapeError(f"shape {self.shape} has no triangle; it needs two axes or more")
        edge = ops.elementwise("add", ops.arange((self.shape[-2], 1)), ops.const(diagonal, I32))
        columns = ops.arange(self.shape[-1:])
        kept = ops.elementwise("less_equal", *((columns, edge) if lower else (edge, columns)))
        return self._new(ops.where(kept, self.node, ops.const(0, self.dtype)))

    # Indexing

    def __len__(self) -> int:
        if not self.shape:
            raise InputTypeError("a 0-d tensor has no length, and cannot be iterated over")
        return self.shape[0]

    def __iter__(self) -> Iterator[Self]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, key: Any) -> Self:
        return self._new(indexing.get(self.node, _keys(key)))

    def __setitem__(self, key: Any, value: Operand) -> None:
        values = value.node if isinstance(value, Base) else ops.host(value, self.dtype)
        self._assign(indexing.put(self.node, _keys(key), values))

    def take(self, indices: Operand, axis: int | None = None) -> Self:
        if axis is None:
            return self.flatten().take(indices, 0)
        picked = indices.node if isinstance(indices, Base) else indexing.from_host(indices)
        gathers.require_integers(picked)
        return self._new(indexing.get(self.node, [slice(None)] * self._axis(axis) + [picked]))

    def take_along_axis(self, indices: Operand, axis: int = -1) -> Self:
        return self._new(indexing.along(self.node, as_node(indices), self._axis(axis)))

    @torch_keywords
    def gather(self, axis: int, index: Operand) -> Self:
        """Like take_along_axis, but other axes of `index` may be shorter, and are not broadcast."""
        axis, picked = self._axis(axis), as_node(index)
        spans = [slice(None if place == axis else size) for place, size in enumerate(picked.shape)]
        result = indexing.along(indexing.get(self.node, spans[: self.ndim]), picked, axis)
        if result.shape != picked.shape:
            raise ShapeError(f"an index of shape {picked.shape} is larger than the tensor, {self.shape}")
        return self._new(result)


def _keys(key: Any) -> list[Any]:
    return [part.node if isinstance(part, Base) else part for part in (key if type(key) is tuple else [key])]
