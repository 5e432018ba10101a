"""The seven dtypes, which are NumPy's own, and how other values are narrowed to them."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from asyncgrad.errors import InputError, InputTypeError

type Array = NDArray[Any]
type DType = np.dtype[Any]

BOOL: DType = np.dtype(np.bool_)
U8: DType = np.dtype(np.uint8)
I32: DType = np.dtype(np.int32)
U32: DType = np.dtype(np.uint32)
F16: DType = np.dtype(np.float16)
BF16: DType = np.dtype(ml_dtypes.bfloat16)
F32: DType = np.dtype(np.float32)

FLOATS = frozenset((F16, BF16, F32))
DTYPES = frozenset((BOOL, U8, I32, U32, *FLOATS))
WIDEST_OF_KIND = {"f": F32, "i": I32, "u": U32}


def as_dtype(name: DTypeLike) -> DType:
    """The dtype that holds values of `name`: float64 becomes float32, and int64 becomes int32."""
    try:
        dtype = np.dtype(name).newbyteorder("=")
    except TypeError:
        raise InputTypeError(f"{name!r} is not a dtype; use one such as 'float32' or 'int32'") from None
    if dtype in DTYPES:
        return np.dtype(dtype.name)
    if dtype.kind not in WIDEST_OF_KIND:
        raise InputTypeError(f"a tensor holds booleans, integers of up to 32 bits or floats, not {dtype}")
    return WIDEST_OF_KIND[dtype.kind]


def narrow(values: object, dtype: DTypeLike | None = None) -> Array:
    """A new contiguous array of a supported dtype. An integer that does not fit is an error."""
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise InputError(f"these values do not form an array: {error}") from None
    huge = array.dtype == object and all(type(value) is int for value in array.flat)  # Beyond 64 bits.
    natural = I32 if huge else as_dtype(array.dtype)
    target = natural if dtype is None else as_dtype(dtype)
    if target.kind in "iu" and array.size and not np.can_cast(array.dtype, target):
        bounds = np.iinfo(target)
        for extreme in array.flat[[array.argmin(), array.argmax()]].tolist():
            if not bounds.min - 1 < extreme < bounds.max + 1:
                raise InputError(f"{extreme} does not fit in {target}; use dtype='float32' for such values")
    with np.errstate(over="ignore"):
        return np.array(array, target, order="C")


def promote(first: DType, second: DType) -> DType:
    """The dtype of arithmetic between two tensors: NumPy's choice, narrowed."""
    if first == second:
        return first
    if BF16 in (first, second):
        return BF16 if BOOL in (first, second) or U8 in (first, second) else F32
    return as_dtype(np.promote_types(first, second))


def scalar_dtype(value: float, beside: DType) -> DType:
    """A Python number takes the dtype of the tensor beside it, if that is of its kind or a higher one."""
    if isinstance(value, bool) or beside in FLOATS:
        return beside
    if isinstance(value, int):
        return I32 if beside == BOOL else beside
    return F32
