"""New arrays: constants, ranges and grids."""

from __future__ import annotations

import math
from typing import Any, Literal, overload

import numpy as np
from numpy.typing import DTypeLike

from ferrule import primitives as prims
from ferrule.core import dims
from ferrule.core.array import Array, ArrayLike, HostArray
from ferrule.core.dims import Dim, Size
from ferrule.core.errors import ConcretizationError, UndecidedDimensionError
from ferrule.core.memory import require_room_for
from ferrule.core.source import located
from ferrule.core.types import INDEX, ShapedArray, as_dtype, real_dtype
from ferrule.numpy.arguments import (
    ShapeLike,
    SizeLike,
    as_length,
    as_shape,
    numpy_function,
    require_choice,
)
from ferrule.numpy.arithmetic import add, divide, floor, multiply, power, sign, subtract
from ferrule.numpy.computed_sizes import computed_size
from ferrule.numpy.conversion import cast, to_array
from ferrule.numpy.logic import equal, greater, where
from ferrule.numpy.promotion import FLOAT64, common_shape, promote_inexact, stretch
from ferrule.numpy.shapes import moveaxis, ravel
from ferrule.numpy.transcendental import log10
from ferrule.primitives.linalg.scaling import times
from ferrule.primitives.linalg.stacks import is_finite
from ferrule.primitives.size_checks import with_valid_shape
from ferrule.primitives.value_checks import checked
from ferrule.ragged.lengths import GIVE_A_BOUND, count_of_range

# Arithmetic on sizes and multiples of one part in this many is exact in floating point.
_FINEST_FRACTION = 2**10


def _filled(x: Array) -> Array:
    """It is only a broadcast, but one that could never be stored is refused now, as in NumPy."""
    if isinstance(x, HostArray):
        require_room_for(x)
    return with_valid_shape(x)


@numpy_function
def full(
    shape: ShapeLike,
    fill_value: ArrayLike,
    dtype: DTypeLike | None = None,
    *,
    device: object = None,
) -> Array:
    """An array of `fill_value`, which is broadcast if it is an array."""
    value = to_array(fill_value) if dtype is None else cast(fill_value, as_dtype(dtype))
    return _filled(stretch(value, as_shape(shape)))


@numpy_function
def zeros(shape: ShapeLike, dtype: DTypeLike | None = None, *, device: object = None) -> Array:
    """An array of zeros, float64 unless `dtype` is given."""
    return _filled(prims.full(as_shape(shape), 0, as_dtype(dtype)))


@numpy_function
def ones(shape: ShapeLike, dtype: DTypeLike | None = None, *, device: object = None) -> Array:
    """An array of ones, float64 unless `dtype` is given."""
    return _filled(prims.full(as_shape(shape), 1, as_dtype(dtype)))


@numpy_function
def empty(shape: ShapeLike, dtype: DTypeLike | None = None, *, device: object = None) -> Array:
    """Zeros: no array is ever left uninitialised."""
    return zeros(shape, dtype)


@numpy_function
def full_like(
    a: ArrayLike | ShapedArray,
    fill_value: ArrayLike,
    dtype: DTypeLike | None = None,
    *,
    shape: ShapeLike | None = None,
    device: object = None,
) -> Array:
    """`full`, with the shape and dtype of `a` unless others are given."""
    like = a if isinstance(a, (np.ndarray, ShapedArray)) else to_array(a)
    return full(
        like.shape if shape is None else shape, fill_value, like.dtype if dtype is None else dtype
    )


@numpy_function
def zeros_like(
    a: ArrayLike | ShapedArray,
    dtype: DTypeLike | None = None,
    *,
    shape: ShapeLike | None = None,
    device: object = None,
) -> Array:
    """Zeros, with the shape and dtype of `a` unless others are given."""
    return full_like(a, 0, dtype, shape=shape)


@numpy_function
def ones_like(
    a: ArrayLike | ShapedArray,
    dtype: DTypeLike | None = None,
    *,
    shape: ShapeLike | None = None,
    device: object = None,
) -> Array:
    """Ones, with the shape and dtype of `a` unless others are given."""
    return full_like(a, 1, dtype, shape=shape)


@numpy_function
def empty_like(
    prototype: ArrayLike | ShapedArray,
    /,
    dtype: DTypeLike | None = None,
    *,
    shape: ShapeLike | None = None,
    device: object = None,
) -> Array:
    """`zeros_like`: no array is ever left uninitialised."""
    return full_like(prototype, 0, dtype, shape=shape)


def _range_argument(value: ArrayLike) -> Any:
    """An argument of `arange` as a Python number or a symbolic size."""
    if isinstance(value, (int, Dim)):
        return value
    x = to_array(value)
    if x.shape or x.dtype.kind == "c":
        raise TypeError(located(f"arange takes real scalars, not {x.type}. Try linspace()."))
    try:
        return x._constant("the length of arange()").item()
    except ConcretizationError as error:
        if (size := computed_size(x)) is not None:
            return size
        raise ConcretizationError(
            f"{error} For a fixed length and a traced start, write start + arange(length). "
            f"{GIVE_A_BOUND}"
        ) from None


def _traced_range(start: ArrayLike, stop: ArrayLike, step: ArrayLike) -> Array | None:
    """The integers between traced ends; None unless their number has a known bound."""
    first, end, stride = to_array(start), to_array(stop), _range_argument(step)
    if any(x.shape or x.dtype.kind not in "iu" for x in (first, end)):
        return None
    if not isinstance(stride, int) or stride == 0:
        return None
    if (count := count_of_range(first, end, stride)) is None:
        return None
    values = prims.iota((count,))
    return prims.add(values if stride == 1 else prims.mul(values, stride), cast(first, INDEX))


def _symbolic_count(start: float | Dim, stop: float | Dim, step: float | Dim) -> Size:
    """The length of a range of sizes and floats, which are scaled until all are whole."""
    given = (start, stop, step)
    ratios = [x.as_integer_ratio() if isinstance(x, float) else (x, 1) for x in given]
    if (scale := max(below for _, below in ratios)) > _FINEST_FRACTION:
        raise UndecidedDimensionError(
            located(
                f"the length of arange{given} depends on rounding. "
                "Write start + step * arange(length), or use linspace()."
            )
        )
    first, last, stride = (above * (scale // below) for above, below in ratios)
    return -((first - last) // stride)


@numpy_function
def arange(
    start: ArrayLike | None = None,
    stop: ArrayLike | None = None,
    step: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    *,
    device: object = None,
) -> Array:
    """`start`, `start + step` and so on, short of `stop`. One argument is the stop."""
    if stop is None:
        start, stop = None, start
    if stop is None:
        raise TypeError(located("None is not an array or a number. Give a stop, as in arange(5)."))
    given = (0 if start is None else start, stop, 1 if step is None else step)
    try:
        start, stop, step = map(_range_argument, given)
    except ConcretizationError:
        if (traced := _traced_range(*given)) is None:
            raise
        return traced if dtype is None else cast(traced, as_dtype(dtype))
    if step == 0:
        raise ZeroDivisionError(located("the step of arange is zero. Use 1 to count."))
    if all(isinstance(value, (int, Dim)) for value in (start, stop, step)):
        count = -((start - stop) // step)
        wide = any(dims.lower_bound(value) >= 2**63 for value in (start, stop - 1))
        natural = FLOAT64 if wide else INDEX
    elif any(isinstance(value, Dim) for value in (start, stop, step)):
        count, natural = _symbolic_count(start, stop, step), FLOAT64
    else:
        steps = (float(stop) - float(start)) / float(step)
        if not math.isfinite(steps):
            raise ValueError(located(f"arange from {start} to {stop} has no end. Make it finite."))
        count, natural = math.ceil(steps), FLOAT64
        step = (start + step) - start  # the step that the first two values really take
    dtype = natural if dtype is None else as_dtype(dtype)
    if dtype.kind in "iu" and natural == FLOAT64:
        start, step = int(start), int(start + step) - int(start)
        natural = dtype if start >= 2**63 and step > 0 else INDEX
    values = cast(prims.iota((dims.maximum(count, 0),)), natural)
    values = values if step == 1 else multiply(values, step)
    return cast(values if start == 0 else add(values, start), dtype)


def _without_overflow(start: Array, stop: Array) -> tuple[Array, Array, Array | None]:
    """`start` and `stop - start` in a unit of 2 where the latter overflows; None if all are 1."""
    distance = subtract(stop, start)
    if isinstance(distance, HostArray) and np.isfinite(distance.values).all():
        return start, distance, None
    unit = prims.select(is_finite(distance), prims.scalar(1, real_dtype(distance.dtype)), 2)
    first, last = (times(stretch(end, unit.shape), 1 / unit) for end in (start, stop))
    return first, subtract(last, first), unit


@overload
def linspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: SizeLike = 50,
    endpoint: bool = True,
    retstep: Literal[False] = False,
    dtype: DTypeLike | None = None,
    axis: int = 0,
    *,
    device: object = None,
) -> Array: ...
@overload
def linspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: SizeLike = 50,
    endpoint: bool = True,
    *,
    retstep: Literal[True],
    dtype: DTypeLike | None = None,
    axis: int = 0,
    device: object = None,
) -> tuple[Array, Array]: ...
@overload
def linspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: SizeLike = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: DTypeLike | None = None,
    axis: int = 0,
    *,
    device: object = None,
) -> Array | tuple[Array, Array]: ...
@numpy_function
def linspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: SizeLike = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: DTypeLike | None = None,
    axis: int = 0,
    *,
    device: object = None,
) -> Array | tuple[Array, Array]:
    """`num` evenly spaced values from `start` to `stop`; with `retstep`, the spacing too."""
    num = as_length(num, "num")
    if dims.upper_bound(num) < 0:
        raise ValueError(located(f"linspace cannot give {num} values. Ask for 0 or more."))
    start, stop = promote_inexact(start, stop)
    shape = (num, *common_shape(start.shape, stop.shape))
    intervals = num - 1 if endpoint else num
    first, distance, unit = _without_overflow(start, stop)
    step = divide(distance, dims.maximum(intervals, 1))
    position = prims.iota(shape)
    values = add(multiply(cast(position, start.dtype), step), first)
    if unit is not None:
        values, step = times(values, stretch(unit, shape)), times(step, unit)
    if endpoint:  # rounding must not move the last value
        values = where(equal(position, dims.maximum(intervals, 1)), stop, values)
    values = moveaxis(with_valid_shape(values), 0, axis)
    if dtype is not None:
        dtype = as_dtype(dtype)
        values = cast(floor(values) if dtype.kind in "iu" else values, dtype)
    return (values, where(greater(intervals, 0), step, math.nan)) if retstep else values


@numpy_function
def logspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: SizeLike = 50,
    endpoint: bool = True,
    base: ArrayLike = 10.0,
    dtype: DTypeLike | None = None,
    axis: int = 0,
) -> Array:
    """`base ** linspace(start, stop, num)`."""
    start, stop, base = promote_inexact(start, stop, base)
    start = stretch(start, common_shape(start.shape, base.shape))
    values = moveaxis(power(base, linspace(start, stop, num, endpoint)), 0, axis)
    return values if dtype is None else cast(values, as_dtype(dtype))


@numpy_function
def geomspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: SizeLike = 50,
    endpoint: bool = True,
    dtype: DTypeLike | None = None,
    axis: int = 0,
) -> Array:
    """`num` values from `start` to `stop`, each a constant multiple of the one before."""
    start, stop, _ = promote_inexact(start, stop, prims.scalar(0, FLOAT64))
    complaint = "a geometric sequence cannot include 0. Use linspace()."
    start, stop = (checked(lambda end: end != 0, complaint, end) for end in (start, stop))
    turn = sign(start)
    first, last = (log10(divide(end, turn)) for end in (start, stop))
    values = multiply(turn, logspace(first, last, num, endpoint))
    position = prims.iota(values.shape)
    if endpoint:  # rounding must not move either end
        values = where(equal(position, values.shape[0] - 1), stop, values)
    values = moveaxis(where(equal(position, 0), start, values), 0, axis)
    return values if dtype is None else cast(values, as_dtype(dtype))


@numpy_function
def meshgrid(
    *xi: ArrayLike, copy: bool = True, sparse: bool = False, indexing: str = "xy"
) -> tuple[Array, ...]:
    """Each vector spread over the grid of them all; "xy" exchanges the first two axes."""
    require_choice("meshgrid", "indexing", indexing, ("xy", "ij"))
    vectors = list(map(ravel, xi))
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    shape = [vectors[axis].size for axis in axes]
    return tuple(
        prims.broadcast_in_dim(
            vector, [1 if sparse and a != axis else n for a, n in enumerate(shape)], (axis,)
        )
        for vector, axis in zip(vectors, axes, strict=True)
    )


@overload
def indices(
    dimensions: ShapeLike, dtype: DTypeLike = int, sparse: Literal[False] = False
) -> Array: ...
@overload
def indices(
    dimensions: ShapeLike, dtype: DTypeLike = int, sparse: bool = False
) -> Array | tuple[Array, ...]: ...
@numpy_function
def indices(
    dimensions: ShapeLike, dtype: DTypeLike = int, sparse: bool = False
) -> Array | tuple[Array, ...]:
    """For each axis of a grid, every element's position along it."""
    shape = as_shape(dimensions)
    grids = meshgrid(*(arange(n, dtype=dtype) for n in shape), sparse=sparse, indexing="ij")
    return grids if sparse else cast(grids, as_dtype(dtype))
