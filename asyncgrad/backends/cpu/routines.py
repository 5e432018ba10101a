"""The operations that take more than one NumPy call."""

from itertools import pairwise

import numpy as np

from asyncgrad.ir.dtypes import F32, I32, U8, U32, Array, DType
from asyncgrad.ir.formulas import ERFC, ERFC_SLOPE, HASH_STEPS
from asyncgrad.ir.ops import SAMPLING

BLOCK = 1 << 17  # Elements: few enough for a core's cache, but not for threads to queue for the GIL.
QUERY_BLOCK = 256  # Keeps attention's memory linear in the length.
FEW_ROWS = 128


def cast(x: Array, dtype: DType) -> Array:
    if x.dtype == F32 and dtype == U8:
        x = x.astype(I32)  # So that it wraps, as on a GPU.
    return x.astype(dtype, copy=False)


def power(base: Array, exponent: Array) -> Array:
    result: Array = np.power(base, np.maximum(exponent, 0) if base.dtype == I32 else exponent)
    return result


def matmul(a: Array, b: Array) -> Array:
    # BLAS is about twice as fast with the larger operand first, when the other has few rows.
    if a.ndim == 2 and 1 < len(a) <= FEW_ROWS < len(b):
        return np.ascontiguousarray((b @ a.T).T)
    result: Array = a @ b.swapaxes(-1, -2)
    return result


def gelu(x: Array) -> Array:
    """max(x, 0) - |x| erfc(|x| / sqrt 2) / 2, in place and in blocks, since NumPy has no erf."""
    flat = x.reshape(-1)
    result = flat.clip(0, np.inf)  # With both bounds, it is far faster than maximum.
    for start in range(0, flat.size, BLOCK):
        size = np.abs(flat[start : start + BLOCK]).clip(0, 10)
        t = size * (ERFC_SLOPE * 0.5**0.5)
        t += 1
        np.reciprocal(t, out=t)
        tail = t * (ERFC[-1] / 2)
        for coefficient in ERFC[-2::-1]:
            tail += coefficient / 2
            tail *= t
        tail *= size
        size *= size
        size *= -0.5
        tail *= np.exp(size, out=size)
        result[start : start + BLOCK] -= tail
    return result.reshape(x.shape)


def dequantize(bits: int, packed: Array, scales: Array) -> Array:
    codes = (packed[..., None] >> np.arange(0, 32, bits, dtype=U32)) & (2**bits - 1)
    values: Array = (codes.astype(F32).reshape(*scales.shape, -1) - 2 ** (bits - 1)) * scales[..., None]
    return values.reshape(*packed.shape[:-1], -1)


def segment_reduce(name: str, x: Array, ranges: Array) -> Array:
    initial = 0 if name == "add" else -np.inf
    return np.stack([getattr(np, name).reduce(x[start:end], initial=initial) for start, end in ranges])


def attention(scale: float, q: Array, k: Array, v: Array, ranges: Array, bias: Array | None = None) -> Array:
    heads, kv_heads = q.shape[1], k.shape[1]
    result = np.zeros((len(q), heads, v.shape[2]), F32)
    starts, ends = ranges[: len(q)].clip(0, len(k)).T
    # Neighbours that start at the same key share one product.
    cuts = {0, len(q), *(np.flatnonzero(np.diff(starts)) + 1).tolist()}
    for first, last in pairwise(sorted(cuts)):
        for rows in (slice(row, min(row + QUERY_BLOCK, last)) for row in range(first, last, QUERY_BLOCK)):
            keys, count = slice(starts[first], ends[rows].max()), rows.stop - rows.start
            if (length := keys.stop - keys.start) <= 0:
                continue
            queries = (q[rows] * F32.type(scale)).swapaxes(0, 1).reshape(kv_heads, -1, q.shape[2])
            columns = k[keys].transpose(1, 2, 0)
            if count > k.shape[2]:  # BLAS has a quick path for small products, but not for transposed ones.
                columns = np.ascontiguousarray(columns)
            scores = (queries @ columns).reshape(heads, count, length)
            if bias is not None:
                scores += bias[rows, :, :length].swapaxes(0, 1)
            if ends[rows].min() < keys.stop:
                np.copyto(scores, -np.inf, where=np.arange(keys.start, keys.stop) >= ends[rows, None])
            scores -= np.maximum(scores.max(-1, keepdims=True), -3e38)
            totals = np.einsum("hqk->hq", np.exp(scores, out=scores))[..., None]
            mixed = (scores.reshape(kv_heads, -1, length) @ v[keys].swapaxes(0, 1)).reshape(heads, count, -1)
            result[rows] = (mixed / np.maximum(totals, 1e-30)).swapaxes(0, 1)
    return result


def sample(logits: Array, settings: Array) -> Array:
    rows = np.ascontiguousarray(settings).view(SAMPLING).reshape(-1)
    return np.array([_sample(*pair) for pair in zip(logits, rows[: len(logits)], strict=True)], I32)


def _sample(logits: Array, settings: np.void) -> int:
    if not settings["temperature"]:
        return int(logits.argmax())
    scores = (logits - logits.max()) / settings["temperature"]
    if 0 < (top_k := int(settings["top_k"])) < len(scores):
        scores[logits < np.partition(logits, -top_k)[-top_k]] = -np.inf
    if settings["top_p"] < 1:
        ordered = np.sort(scores)[::-1]
        mass = np.cumsum(np.exp(ordered), dtype=np.float64)
        scores[scores < ordered[np.searchsorted(mass, settings["top_p"] * mass[-1])]] = -np.inf
    low, high = settings["seed"][:, None]
    key = _hash(low ^ _hash(high ^ _hash(settings["position"][None])))
    bits = _hash(key + _hash(np.arange(len(scores), dtype=U32)))
    uniform = ((bits >> 9).astype(F32) + 0.5) * 2**-23
    return int((scores - np.log(-np.log(uniform))).argmax())


def _hash(words: Array) -> Array:
    for shift, factor in HASH_STEPS:
        words = (words ^ (words >> shift)) * U32.type(factor)
    return words
