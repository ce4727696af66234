"""Sums, extremes and statistics over axes, and their running forms."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Sequence
from typing import Any, Literal, overload

import numpy as np
from numpy.typing import DTypeLike

from ferrule import primitives as prims
from ferrule.core import dims
from ferrule.core.array import Array, ArrayLike
from ferrule.core.dims import Size
from ferrule.core.primitive import Primitive
from ferrule.core.source import located
from ferrule.core.types import BOOL, INDEX, as_dtype, is_inexact, real_dtype
from ferrule.numpy import complex_order
from ferrule.numpy.arguments import Axis, as_axes, numpy_function, replaced
from ferrule.numpy.arithmetic import divide, maximum, multiply, squared_magnitude, subtract
from ferrule.numpy.conversion import cast, to_array
from ferrule.numpy.indexing import take_along_axis
from ferrule.numpy.logic import equal, isclose, isnan, logical_and, logical_or
from ferrule.numpy.promotion import UINT64, inexact_dtype, stretch
from ferrule.numpy.shapes import along, merged_last, with_rank
from ferrule.numpy.transcendental import sqrt
from ferrule.numpy.ufuncs import as_mask
from ferrule.primitives import lengths
from ferrule.primitives.checks import shape_error
from ferrule.primitives.linalg.scaling import times
from ferrule.primitives.linalg.stacks import is_finite
from ferrule.primitives.logic import with_derivative_of
from ferrule.primitives.size_checks import conformed, is_symbolic, reconciled, requiring

# A sum that overflows is taken again, of terms divided by this.
_MOST_TERMS = 2.0**40
_REDUCERS = {
    "add": (prims.reduce_sum, prims.add),
    "mul": (prims.reduce_prod, prims.mul),
    "max": (prims.reduce_max, prims.maximum),
    "min": (prims.reduce_min, prims.minimum),
}


def _mask(where: ArrayLike | None, x: Array) -> Array | None:
    mask = as_mask(where)
    return None if mask is None else stretch(mask, x.shape)


def keeping(result: Array, x: Array, axes: Sequence[int], keepdims: bool) -> Array:
    if not keepdims:
        return result
    return prims.reshape(result, [1 if axis in axes else n for axis, n in enumerate(x.shape)])


def _reduce(
    operation: str,
    x: Array,
    axis: Axis,
    keepdims: bool,
    initial: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Array:
    axes, dtype = as_axes(axis, x.ndim), x.dtype
    if dtype == BOOL:
        operation = {"add": "max", "mul": "min"}.get(operation, operation)
    reduce, combine = _REDUCERS[operation]
    if (mask := _mask(where, x)) is not None:
        x = prims.select(mask, x, prims.identity(operation, dtype))
    result = reduce(cast(x, _working_dtype(dtype)), axes)
    if initial is not None:
        result = combine(result, stretch(cast(initial, result.dtype), ()))
    return keeping(cast(result, dtype), x, axes, keepdims)


def _working_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Half precision would stop counting at 2048, so it is summed in single."""
    return np.dtype(np.float32) if dtype == np.float16 else dtype


def _accumulated(a: ArrayLike, dtype: DTypeLike | None) -> Array:
    """`a` in the dtype of its sum: small integers widen to 64 bits."""
    x = to_array(a)
    if dtype is None:
        dtype = {"b": INDEX, "i": INDEX, "u": UINT64}.get(x.dtype.kind, x.dtype)
    return cast(x, as_dtype(dtype))


@numpy_function
def sum(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """The sum over `axis`, or over all axes."""
    return _reduce("add", _accumulated(a, dtype), axis, keepdims, initial, where)


@numpy_function
def prod(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """The product over `axis`, or over all axes."""
    return _reduce("mul", _accumulated(a, dtype), axis, keepdims, initial, where)


def _extreme(
    name: str,
    a: ArrayLike,
    axis: Axis,
    keepdims: bool,
    initial: ArrayLike | None,
    where: ArrayLike | None,
) -> Array:
    x = to_array(a)
    if initial is None and as_mask(where) is not None:
        raise ValueError(located(f"{name} with where= may have no elements. Pass initial=."))
    axes = as_axes(axis, x.ndim)
    if x.dtype.kind == "c":
        result = _complex_extreme(name, x, axes, initial, where)
    else:
        result = _reduce(name, x, axes, False, initial, where)
    if initial is None:
        result = _unless_empty(result, name, x, axes, "Pass initial=.")
    return keeping(result, x, axes, keepdims)


def _unless_empty(result: Array, name: str, x: Array, axes: Sequence[int], remedy: str) -> Array:
    for axis in axes:
        complaint = f"{name} over an empty axis of shape {x.shape} has no answer. {remedy}"
        result = requiring(result, x.shape[axis] - 1, complaint)
    return result


def _complex_extreme(
    name: str, x: Array, axes: Sequence[int], initial: ArrayLike | None, where: ArrayLike | None
) -> Array:
    if initial is None:
        lines = merged_last(_unless_empty(x, name, x, axes, "Pass initial=."), axes)
    else:
        first, mask = cast(initial, x.dtype), _mask(where, x)
        lines = merged_last(x if mask is None else prims.select(mask, x, first), axes)
        lines = prims.concatenate([stretch(first, (*lines.shape[:-1], 1)), lines], lines.ndim - 1)
    best = (argmax if name == "max" else argmin)(lines, -1, keepdims=True)
    return prims.reshape(take_along_axis(lines, best), lines.shape[:-1])


@numpy_function
def max(
    a: ArrayLike,
    axis: Axis = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """The largest element, or NaN if there is one. Ties get equal parts of the gradient."""
    return _extreme("max", a, axis, keepdims, initial, where)


@numpy_function
def min(
    a: ArrayLike,
    axis: Axis = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """The smallest element, or NaN if there is one. Ties get equal parts of the gradient."""
    return _extreme("min", a, axis, keepdims, initial, where)


@numpy_function
def ptp(a: ArrayLike, axis: Axis = None, out: None = None, keepdims: bool = False) -> Array:
    """The largest element less the smallest."""
    return subtract(max(a, axis, keepdims=keepdims), min(a, axis, keepdims=keepdims))


@numpy_function
def any(
    a: ArrayLike,
    axis: Axis = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: ArrayLike | None = None,
) -> Array:
    """Whether some element is true."""
    return _reduce("max", cast(a, BOOL), axis, keepdims, where=where)


@numpy_function
def all(
    a: ArrayLike,
    axis: Axis = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: ArrayLike | None = None,
) -> Array:
    """Whether every element is true."""
    return _reduce("min", cast(a, BOOL), axis, keepdims, where=where)


@numpy_function
def count_nonzero(a: ArrayLike, axis: Axis = None, *, keepdims: bool = False) -> Array:
    """How many elements are not zero."""
    return sum(cast(a, BOOL), axis, keepdims=keepdims)


@numpy_function
def allclose(
    a: ArrayLike,
    b: ArrayLike,
    rtol: ArrayLike = 1e-5,
    atol: ArrayLike = 1e-8,
    equal_nan: bool = False,
) -> Array:
    """Whether `isclose` holds everywhere."""
    return all(isclose(a, b, rtol, atol, equal_nan))


@numpy_function
def array_equal(a1: ArrayLike, a2: ArrayLike, equal_nan: bool = False) -> Array:
    """Whether two arrays have the same shape and elements."""
    x, y = to_array(a1), to_array(a2)
    if x.ndim == y.ndim and is_symbolic(x.shape, y.shape):
        if x.shape != y.shape and builtins.any(dims.lengths_in(*x.shape, *y.shape)):
            shared = list(map(dims.minimum, x.shape, y.shape))
            a, b = (prims.slice(each, [0] * x.ndim, shared) for each in (x, y))
            return all(equal(x.shape, y.shape)) & array_equal(a, b, equal_nan)
        x, y = reconciled([x, y])
    if x.shape != y.shape:
        if x.ndim != y.ndim:
            return to_array(False)
        apart = builtins.sum(abs(m - n) for m, n in zip(x.shape, y.shape, strict=True))
        complaint = (
            f"array_equal was traced for different shapes, {x.shape} and {y.shape}. "
            "Give sizes that may be equal one name in shapes=."
        )
        return requiring(to_array(False), apart - 1, complaint)
    same = equal(x, y)
    return all(logical_or(same, logical_and(isnan(x), isnan(y))) if equal_nan else same)


@numpy_function
def array_equiv(a1: ArrayLike, a2: ArrayLike) -> Array:
    """Whether two arrays broadcast together, and are then equal."""
    x, y = to_array(a1), to_array(a2)
    pairs = zip(x.shape[::-1], y.shape[::-1], strict=False)
    if builtins.any(dims.never_equal(m, n) and 1 not in (m, n) for m, n in pairs):
        return to_array(False)
    return all(equal(x, y))


def _count(
    x: Array, axis: Axis, keepdims: bool, where: ArrayLike | None, dtype: np.dtype[Any]
) -> Array | Size:
    """How many elements go into each result."""
    if (mask := _mask(where, x)) is not None:
        return cast(sum(mask, axis, keepdims=keepdims), real_dtype(dtype))
    return dims.product(x.shape[each] for each in as_axes(axis, x.ndim))


@numpy_function
def mean(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: ArrayLike | None = None,
) -> Array:
    """The average; NaN over no elements."""
    x = to_array(a)
    dtype = inexact_dtype(x.dtype) if dtype is None else as_dtype(dtype)
    wide = _working_dtype(dtype)
    count = _count(x, axis, keepdims, where, wide)

    def averaged(terms: Array) -> Array:
        return divide(sum(terms, axis, wide, keepdims=keepdims, where=where), count)

    return cast(_within_range(averaged, x), dtype)


def _within_range(averaged: Callable[[Array], Array], x: Array) -> Array:
    """`averaged(x)`, taken again from smaller terms where their sum overflows."""
    result = averaged(x)
    if not (is_inexact(x.dtype) and is_inexact(result.dtype)) or x.dtype == np.float16:
        return result
    if prims.surely_none(lost := prims.bitwise_not(is_finite(result))):
        return result
    shrunk = averaged(times(prims.stop_gradient(x), 1 / _MOST_TERMS))
    value = prims.except_where(
        lost, prims.stop_gradient(result), lambda: times(shrunk, _MOST_TERMS)
    )
    return with_derivative_of(value, result)


_mean = mean  # for the functions that have an argument of that name


def spread_weights(w: Array, x: Array, axes: Sequence[int]) -> Array:
    """A weight for each element of `x`, from those or from one for each place along `axes`."""
    if w.ndim == x.ndim and (whole := conformed(w, x.shape)).shape == x.shape:
        return whole
    along_axes = tuple(x.shape[axis] for axis in axes)
    if (w := conformed(w, along_axes)).shape != along_axes:
        raise shape_error(
            f"weights of shape {w.shape} do not fit an array of shape {x.shape}. "
            "Give them its shape, or the shape of the axes named by axis=."
        )
    order = sorted(range(w.ndim), key=axes.__getitem__)
    return prims.broadcast_in_dim(prims.transpose(w, order), x.shape, sorted(axes))


@overload
def average(
    a: ArrayLike,
    axis: Axis = None,
    weights: ArrayLike | None = None,
    returned: Literal[False] = False,
    *,
    keepdims: bool = False,
) -> Array: ...
@overload
def average(
    a: ArrayLike,
    axis: Axis = None,
    weights: ArrayLike | None = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Any: ...
@numpy_function
def average(
    a: ArrayLike,
    axis: Axis = None,
    weights: ArrayLike | None = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Array | tuple[Array, Array]:
    """The weighted mean; with `returned`, the sum of the weights too."""
    x = to_array(a)
    if weights is None:
        result = mean(x, axis, keepdims=keepdims)
        total = cast(_count(x, axis, keepdims, None, result.dtype), result.dtype)
    else:
        w = spread_weights(to_array(weights), x, as_axes(axis, x.ndim))
        dtype = np.result_type(inexact_dtype(x.dtype), w.dtype)
        wide = _working_dtype(dtype)
        total = sum(w, axis, wide, keepdims=keepdims)
        result = _within_range(
            lambda terms: divide(
                sum(multiply(cast(terms, wide), w), axis, keepdims=keepdims), total
            ),
            x,
        )
        result, total = cast(result, dtype), cast(total, dtype)
    return (result, stretch(total, result.shape)) if returned else result


def _deviations(
    a: ArrayLike,
    axis: Axis,
    dtype: DTypeLike | None,
    ddof: ArrayLike,
    keepdims: bool,
    where: ArrayLike | None,
    mean: ArrayLike | None,
    correction: ArrayLike | None,
) -> tuple[Array, Array, np.dtype[Any]]:
    """The distances from the mean that count, the degrees of freedom, and the result's dtype."""
    if correction is not None:
        if ddof != 0:
            raise ValueError(located("ddof and correction are the same thing. Pass only one."))
        ddof = correction
    x = to_array(a)
    dtype = inexact_dtype(x.dtype) if dtype is None else as_dtype(dtype)
    x = cast(x, np.result_type(inexact_dtype(x.dtype), _working_dtype(dtype)))
    distances = subtract(x, _mean(x, axis, keepdims=True, where=where) if mean is None else mean)
    if (mask := _mask(where, distances)) is not None:
        distances = prims.select(mask, distances, 0)
    count = cast(_count(x, axis, keepdims, where, x.dtype), real_dtype(distances.dtype))
    return distances, maximum(subtract(count, ddof), 0), real_dtype(dtype)


@numpy_function
def var(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    ddof: ArrayLike = 0,
    keepdims: bool = False,
    *,
    where: ArrayLike | None = None,
    mean: ArrayLike | None = None,
    correction: ArrayLike | None = None,
) -> Array:
    """The sum of squared distances from the mean, over their count less `ddof`."""
    distances, freedom, dtype = _deviations(a, axis, dtype, ddof, keepdims, where, mean, correction)
    total = sum(squared_magnitude(distances), axis, keepdims=keepdims)
    return cast(divide(total, freedom), dtype)


@numpy_function
def std(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    ddof: ArrayLike = 0,
    keepdims: bool = False,
    *,
    where: ArrayLike | None = None,
    mean: ArrayLike | None = None,
    correction: ArrayLike | None = None,
) -> Array:
    """The square root of `var`, with no overflow on the way."""
    distances, freedom, dtype = _deviations(a, axis, dtype, ddof, keepdims, where, mean, correction)
    axes = as_axes(axis, distances.ndim)
    length = keeping(lengths.norm(distances, axes), distances, axes, keepdims)
    return cast(divide(length, sqrt(freedom)), dtype)


def _position(primitive: Primitive, a: ArrayLike, axis: int | None, keepdims: bool) -> Array:
    x = to_array(a)
    line, line_axis = along(x, axis)
    if x.dtype.kind == "c":
        line = complex_order.ranking(line, [line_axis], primitive is prims.argmax_p)
    found = primitive(line, axis=line_axis)
    found = _unless_empty(found, primitive.name, line, [line_axis], "Check the size first.")
    return keeping(found, x, as_axes(axis, x.ndim), keepdims)


@numpy_function
def argmax(
    a: ArrayLike, axis: int | None = None, out: None = None, *, keepdims: bool = False
) -> Array:
    """The position of the first largest element, or of the first NaN."""
    return _position(prims.argmax_p, a, axis, keepdims)


@numpy_function
def argmin(
    a: ArrayLike, axis: int | None = None, out: None = None, *, keepdims: bool = False
) -> Array:
    """The position of the first smallest element, or of the first NaN."""
    return _position(prims.argmin_p, a, axis, keepdims)


@numpy_function
def cumsum(
    a: ArrayLike, axis: int | None = None, dtype: DTypeLike | None = None, out: None = None
) -> Array:
    """The running sum along `axis`, or of the flattened array."""
    return prims.cumsum(*along(with_rank(_accumulated(a, dtype), 1), axis))


@numpy_function
def cumprod(
    a: ArrayLike, axis: int | None = None, dtype: DTypeLike | None = None, out: None = None
) -> Array:
    """The running product along `axis`, or of the flattened array."""
    return prims.cumprod(*along(with_rank(_accumulated(a, dtype), 1), axis))


def _cumulative(running: Array, x: Array, axis: int | None, first: int | None) -> Array:
    if axis is None and x.ndim > 1:
        raise shape_error(f"an array of shape {x.shape} has several axes. Choose one with axis=.")
    if first is None:
        return running
    running, axis = along(running, axis)
    start = prims.full(replaced(running.shape, axis, 1), first, running.dtype)
    return prims.concatenate([start, running], axis)


@numpy_function
def cumulative_sum(
    x: ArrayLike,
    /,
    *,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
) -> Array:
    """The running sum, starting from 0 if `include_initial`."""
    x = to_array(x)
    return _cumulative(cumsum(x, axis, dtype), x, axis, 0 if include_initial else None)


@numpy_function
def cumulative_prod(
    x: ArrayLike,
    /,
    *,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
) -> Array:
    """The running product, starting from 1 if `include_initial`."""
    x = to_array(x)
    return _cumulative(cumprod(x, axis, dtype), x, axis, 1 if include_initial else None)
