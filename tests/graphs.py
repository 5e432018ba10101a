"""Random expression graphs, built side by side with NumPy.

Values stay small whole numbers (or inf and NaN), which every dtype holds, so results must match exactly.
"""

import operator
import random
from typing import NamedTuple

import ml_dtypes
import numpy as np

import asyncgrad
from asyncgrad import Tensor

FLOATS = [np.dtype(name) for name in ("float32", "float16", ml_dtypes.bfloat16)]
DTYPES = [*FLOATS, *FLOATS[:1] * 3, *map(np.dtype, ("int32", "uint32", "uint8", "bool"))]
LENGTHS = [1, 2, 3, 4, 4, 5, 8, 8, 12, 33]
BINARY = ["add", "sub", "mul", "floordiv", "mod", "lt", "le", "gt", "ge", "eq", "ne", "and_", "or_", "xor"]
BINARY += BINARY[:3]


class Pair(NamedTuple):
    tensor: Tensor
    array: np.ndarray  # Always float64, so that NumPy's own narrow arithmetic plays no part.


def cancels(a, b):
    """Whether both are one value with inf or NaN in it. WGSL lets a compiler make x - x zero regardless."""
    return not np.isfinite(a).all() and np.array_equal(*np.broadcast_arrays(a, b), equal_nan=True)


class Graph:
    def __init__(self, seed, steps, device):
        self.random, self.numbers, self.device = random.Random(seed), np.random.default_rng(seed), device
        self.pairs, self.log = [], []
        self.pairs.append(self.leaf(self.shape()))
        moves = [getattr(self, name) for name in dir(self) if name.startswith("move_")]
        moves += [self.move_binary] * 3 + [self.move_reduce, self.move_matmul, self.move_centre]
        while len(self.pairs) <= steps:
            move, x = self.random.choice(moves), self.pick()
            with np.errstate(all="ignore"):
                made = move(*x)
            if made and self.is_exact(pair := Pair(made[0], np.asarray(made[1], np.float64))):
                self.log.append(f"{move.__name__}: {x.tensor.shape} {x.tensor.dtype} -> {pair.tensor}")
                assert pair.tensor.shape == pair.array.shape, self.log
                self.pairs.append(pair)

    @staticmethod
    def is_exact(pair):
        finite = pair.array[np.isfinite(pair.array)]
        if pair.tensor.dtype not in FLOATS and finite.size < pair.array.size:
            return False
        low, high = {"u": (0, 255), "b": (0, 1)}.get(pair.tensor.dtype.kind, (-255, 255))
        return pair.array.size < 20_000 and pair.array.ndim < 6 and ((low <= finite) & (finite <= high)).all()

    def chance(self, probability):
        return self.random.random() < probability

    def shape(self):
        rank = self.random.choice([0, 1, 2, 2, 2, 3, 3, 4])
        return tuple(
            0 if self.chance(0.01) else self.random.choice(LENGTHS[: 13 - rank * 2]) for _ in range(rank)
        )

    def leaf(self, shape, dtype=None):
        dtype = dtype or self.random.choice(DTYPES)
        array = np.array(self.numbers.integers(-3 if dtype.kind not in "ub" else 0, 4, shape)).astype(dtype)
        if dtype in FLOATS and array.size and self.chance(0.1):
            array.flat[self.random.randrange(array.size)] = self.random.choice([np.inf, -np.inf, np.nan])
        if self.chance(0.05):
            return Pair(asyncgrad.ones(shape, dtype=dtype), np.ones(shape))
        return Pair(Tensor(array, device=self.device if self.chance(0.8) else None), array.astype(np.float64))

    def pick(self):
        return self.pairs[-1] if self.chance(0.7) else self.random.choice(self.pairs)

    def like(self, shape, broadcast=True):
        """An earlier value where one fits, so that inputs are shared."""
        if broadcast and self.chance(0.4):
            shape = tuple(1 if self.chance(0.3) else n for n in shape[self.random.randint(0, len(shape)) :])
        fitting = [pair for pair in self.pairs if pair.array.shape == shape]
        return self.random.choice(fitting) if fitting and self.chance(0.7) else self.leaf(shape)

    def axis(self, a):
        return self.random.randrange(-a.ndim, a.ndim)

    def key(self, shape):
        """The same index for a tensor and for an array. None repeats, so it can be assigned to."""
        keys, count = [], self.random.randint(1, 3)
        for size in shape[: self.random.randint(0, len(shape))]:
            ends = [self.random.choice([None, self.random.randint(-size - 1, size + 1)]) for _ in range(2)]
            kind = self.random.random()
            if kind < 0.15 and size:
                keys.append(self.random.randrange(-size, size))
            elif kind < 0.45 and size >= count:
                keys.append(self.numbers.permutation(size)[:count] - size * self.chance(0.3))
            else:
                part = slice(*ends, self.random.choice([1, 1, 2, 3, -1, -2]))
                keys.append(part if range(size)[part] or self.chance(0.05) else slice(None))
            keys += [None] * self.chance(0.1)
        lazy = [Tensor(k) + 0 if isinstance(k, np.ndarray) and self.chance(0.5) else k for k in keys]
        return tuple(lazy), tuple(keys)

    def move_binary(self, t, a):
        name, (u, b) = self.random.choice(BINARY), self.like(a.shape)
        kinds = t.dtype.kind + u.dtype.kind
        if name in ("and_", "or_", "xor"):
            integers = set(kinds) <= set("biu")
            apply = getattr(operator, name)
            return integers and (apply(t, u), apply(a.astype(int), b.astype(int)))
        if (
            cancels(a, b)
            or (name == "sub" and kinds == "bb")
            or (name in ("floordiv", "mod") and not b.all())
        ):
            return None
        if name == "mul" and (~np.isfinite(a * b) & ((a == 0) | (b == 0))).any():
            return None  # Likewise, a compiler may make False * inf zero.
        return getattr(operator, name)(t, u), getattr(operator, name)(a, b)

    def move_unary(self, t, a):
        return self.random.choice(
            [(abs(t), abs(a)), (t.relu(), np.maximum(a, 0)), (t.isnan(), np.isnan(a)), (2 - t, 2 - a)]
        )

    def move_cast(self, t, a):
        dtype = self.random.choice(DTYPES)
        return t.astype(dtype), a != 0 if dtype.kind == "b" else a

    def move_where(self, t, a):
        (c, condition), (u, b) = self.like(a.shape), self.like(a.shape)
        return asyncgrad.where(c, t, u), np.where(condition != 0, a, b)

    def move_reduce(self, t, a):
        axes = tuple(axis for axis in range(a.ndim) if self.chance(0.4)) or None
        name = self.random.choice(["sum", "sum", "max", "min", "any", "all"] if a.size else ["sum", "any"])
        keepdims = self.chance(0.6)
        return getattr(t, name)(axes, keepdims=keepdims), getattr(a, name)(axes, keepdims=keepdims)

    def move_centre(self, t, a):
        if a.ndim and a.size:
            axis = -1 if self.chance(0.7) else self.axis(a)
            if not cancels(a, peak := a.max(axis, keepdims=True)):
                return t * 1.0 - t.max(axis, keepdims=True), a - peak

    def move_order(self, t, a):
        if a.ndim and a.size:
            axis = self.axis(a)
            order = np.argsort(a, axis, kind="stable")
            return self.random.choice(
                [
                    (t.argmax(axis), a.argmax(axis)),
                    (t.cumsum(axis), a.cumsum(axis)),
                    (t.argsort(axis), order),
                    (t.take_along_axis(Tensor(order), axis), np.sort(a, axis)),
                ]
            )

    def move_matmul(self, t, a):
        if not a.ndim or t.dtype.kind == "b":
            return None
        if a.ndim > 1 and self.chance(0.2):
            return t @ t.mT, a @ a.swapaxes(-1, -2)
        batch = a.shape[:-2] if self.chance(0.4) else ()
        shape = (*batch, a.shape[-1], self.random.choice([a.shape[-1], *LENGTHS[3:]]))
        (u, b), (v, c) = self.like(shape, False), self.leaf(shape, FLOATS[0])
        if self.chance(0.3):  # Two products of one input, as in a gated layer or in attention.
            (x, y), join = (t @ u, a @ b), self.chance(0.5)
            if self.is_exact(Pair(x, np.asarray(y))) and self.is_exact(Pair(t @ v, np.asarray(a @ c))):
                return (asyncgrad.stack([x, t @ v]), np.stack([y, a @ c])) if join else (x - t @ v, y - a @ c)
        return t @ u, a @ b

    def move_rotate(self, t, a):
        if a.ndim and a.shape[-1] % 2 == 0:
            return t * 1.0 + t.swap_halves(), a + np.roll(a, a.shape[-1] // 2, -1)

    def move_transpose(self, t, a):
        order = self.numbers.permutation(a.ndim).tolist()
        return t.transpose(order), a.transpose(order)

    def move_reshape(self, t, a):
        first = self.random.choice([n for n in range(1, 13) if a.size % n == 0])
        shape = self.random.choice([(first, a.size // first), (a.size // first, first), a.shape[::-1]])
        return t.reshape(shape), a.reshape(shape)

    def move_broadcast(self, t, a):
        shape = [3] * self.chance(0.5) + [4 if size == 1 else size for size in a.shape]
        return t.broadcast_to(shape), np.broadcast_to(a, shape)

    def move_index(self, t, a):
        lazy, key = self.key(a.shape)
        return t[lazy], a[key]

    def move_assign(self, t, a):
        lazy, key = self.key(a.shape)
        (u, b), t, a = self.like(a[key].shape), Tensor(t), a.copy()
        t[lazy], a[key] = u, b
        return t, a

    def move_pad(self, t, a):
        if a.ndim:
            widths = self.numbers.choice([0, 0, 1, 4], (a.ndim, 2)).tolist()
            return asyncgrad.pad(t, widths, constant_values=1), np.pad(a, widths, constant_values=1)

    def move_concatenate(self, t, a):
        if a.ndim:
            axis = self.axis(a)
            others = [self.like(a.shape, False) for _ in range(self.random.choice([1, 1, 2, 9]))]
            tensors, arrays = zip((t, a), *others, strict=True)
            return asyncgrad.concatenate(tensors, axis), np.concatenate(arrays, axis)
