"""Turning what users pass (numbers, nested lists, NumPy arrays) into arrays of a chosen dtype."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from os import PathLike
from typing import IO, Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from ferrule import primitives as prims
from ferrule.core.array import (
    Array,
    ArrayLike,
    HostArray,
    as_array,
    copied,
    has_own_arithmetic,
    is_python_scalar,
    with_weak,
)
from ferrule.core.dims import Dim
from ferrule.core.guests import guest_types
from ferrule.core.source import located
from ferrule.core.trace import EAGER, Tracer, active_trace
from ferrule.core.types import as_dtype
from ferrule.numpy.arguments import numpy_function
from ferrule.primitives.checks import shape_error
from ferrule.system.loading import load as load_module
from ferrule.transforms.weak import converted

# An array, or a Python number or symbolic size that has yet to be given a dtype.
Operand: TypeAlias = Array | Dim | complex

# What NumPy cannot read from a list, or would read wrongly and in silence.
_CONVERTED_ONE_BY_ONE = (Tracer, Dim, type(None), str, bytes)


def as_operand(value: ArrayLike) -> Operand:
    if isinstance(value, (Array, Dim)) or is_python_scalar(value):
        return value
    return to_array(value)


def to_array(value: ArrayLike) -> Array:
    """A strong array of `value`, which may be nested lists that hold traced values."""
    if isinstance(value, Array):
        return with_weak(value, False) if value.weak else as_array(value)
    if isinstance(value, (list, tuple)):
        return _from_list(value, None)
    return with_weak(as_array(value), False)


def are_eager(*arrays: Array) -> bool:
    """Whether nothing is being traced, so that the values of `arrays` can be looked at."""
    return active_trace.get() is EAGER and all(isinstance(x, HostArray) for x in arrays)


def cast(value: ArrayLike, dtype: np.dtype[Any]) -> Array:
    """`value` in `dtype`. A Python number, or what stands for one, must fit."""
    if isinstance(value, Array):
        return value if value.type.dtype == dtype else converted(value, dtype)
    if isinstance(value, (list, tuple)):
        return _from_list(value, dtype)
    if type(value) is np.ndarray and value.dtype.kind == "O":  # as tables of mixed columns give
        return cast(value.tolist(), dtype)
    if isinstance(value, Dim):
        return converted(as_array(value), dtype)
    if not is_python_scalar(value):
        return prims.convert(to_array(value), dtype)
    try:
        return prims.scalar(value, dtype)
    except (OverflowError, TypeError, ValueError) as error:
        message = f"{value!r:.40} does not fit in {dtype}. Use a wider dtype, with astype()."
        raise type(error)(located(message)) from None


def _leaf_types(items: Sequence[Any]) -> set[type]:
    types = set(map(type, items))
    if nested := {each for each in types if issubclass(each, (list, tuple))}:
        return (types - nested).union(*(_leaf_types(x) for x in items if type(x) in nested))
    return types


def _from_list(items: Sequence[Any], dtype: np.dtype[Any] | None) -> Array:
    # Subclasses of NumPy's array are looked at too, since NumPy would drop a mask or a unit.
    kinds = _leaf_types(items) - {np.ndarray}
    one_by_one = (*_CONVERTED_ONE_BY_ONE, np.ndarray, *guest_types.get())
    if not any(issubclass(each, one_by_one) or has_own_arithmetic(each) for each in kinds):
        try:
            with np.errstate(over="ignore"):
                values = np.array(items, dtype, order="C")
        except (OverflowError, TypeError, ValueError) as error:
            message = f"this list is not an array ({error}). Give rows of one shape, of numbers."
            raise type(error)(located(message)) from None
        return HostArray(values.astype(as_dtype(values.dtype), copy=False))
    rows = [to_array(item) if dtype is None else cast(item, dtype) for item in items]
    if any(row.shape != rows[0].shape for row in rows):
        raise shape_error(
            f"a list of items of shapes {', '.join(str(row.shape) for row in rows)} is not an "
            "array. Give rows of one shape, or join them with concatenate()."
        )
    common = as_dtype(np.result_type(*{row.dtype for row in rows}))
    return prims.concatenate([prims.reshape(cast(row, common), (1, *row.shape)) for row in rows], 0)


@numpy_function
def asarray(
    a: ArrayLike, dtype: DTypeLike | None = None, *, copy: bool | None = None, device: object = None
) -> Array:
    """An array of `a`. Anything but an `Array` is copied, so later changes do not reach it."""
    result = to_array(a) if dtype is None else cast(a, as_dtype(dtype))
    if copy is False and not (isinstance(a, Array) and a.dtype == result.dtype):
        raise ValueError(
            located("this conversion needs a copy, since arrays are immutable. Drop copy=False.")
        )
    return result


@numpy_function
def array(
    object: ArrayLike,
    dtype: DTypeLike | None = None,
    *,
    copy: bool | None = True,
    ndmin: int = 0,
    device: object = None,
) -> Array:
    """As `asarray`, with leading axes added until there are `ndmin`."""
    result = asarray(object, dtype, copy=copy)
    result = copied(result) if copy and result is object else result
    return prims.reshape(result, (1,) * (ndmin - result.ndim) + result.shape)


@numpy_function
def astype(
    x: ArrayLike, dtype: DTypeLike | None, /, *, copy: bool = True, device: object = None
) -> Array:
    """`x` converted to `dtype`. A real dtype keeps only the real part."""
    result = prims.convert(to_array(x), as_dtype(dtype))
    return copied(result) if copy and result is x else result


@numpy_function
def copy(a: ArrayLike) -> Array:
    """An array with the values of `a`. Arrays are immutable, so the two share their memory."""
    return array(a)


# DLPack's numbers for the CPU's memory: ordinary, and pinned for CUDA or for ROCm.
_IN_HOST = (1, 3, 11)


@numpy_function
def from_dlpack(x: Any, /, *, copy: bool | None = None, device: object = None) -> Array:
    """An array with the values of another library's array, on the device where that is."""
    if isinstance(x, (Array, np.ndarray)):
        return asarray(x, copy=copy)
    if copy is False or not hasattr(x, "__dlpack_device__") or x.__dlpack_device__()[0] in _IN_HOST:
        return asarray(np.from_dlpack(x), copy=copy)
    return load_module("ferrule.backends.xla.arrays").from_dlpack(x)


@numpy_function
def ascontiguousarray(a: ArrayLike, dtype: DTypeLike | None = None) -> Array:
    """`asarray`, with at least one axis. Memory order is the compiler's concern."""
    return array(a, dtype, ndmin=1)


@numpy_function
def frombuffer(buffer: Any, dtype: DTypeLike = float, count: int = -1, offset: int = 0) -> Array:
    """A vector of the values that these bytes encode."""
    return to_array(np.frombuffer(buffer, dtype, count, offset))


@numpy_function
def fromiter(iter: Iterable[ArrayLike], dtype: DTypeLike, count: int = -1) -> Array:
    """A vector of the items of an iterable: the first `count`, or all."""
    items = list(iter if count < 0 else itertools.islice(iter, count))
    if len(items) < count:
        raise ValueError(located(f"fromiter found {len(items)} items, not {count}. Lower count."))
    return asarray(items, dtype)


@numpy_function
def load(file: str | PathLike[str] | IO[bytes]) -> Any:
    """The array in a .npy file, or a dictionary of those in a .npz file."""
    found = np.load(file, allow_pickle=False)
    if isinstance(found, np.ndarray):
        return to_array(found)
    with found:
        return {name: to_array(values) for name, values in found.items()}
