"""Medians and quantiles: statistics that are read off the sorted elements."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from ferrule import primitives as prims
from ferrule.core.array import Array, ArrayLike
from ferrule.core.source import located
from ferrule.core.types import INDEX, is_inexact
from ferrule.numpy.arguments import Axis, as_axes, numpy_function, require_choice
from ferrule.numpy.arithmetic import ceil, clip, floor, rint
from ferrule.numpy.conversion import as_operand, cast, to_array
from ferrule.numpy.logic import isnan, where
from ferrule.numpy.promotion import FLOAT64, common_dtype, inexact_dtype
from ferrule.numpy.reductions import any, cumsum, spread_weights, sum
from ferrule.numpy.shapes import merged_last
from ferrule.numpy.sorting import argsort
from ferrule.primitives.size_checks import requiring
from ferrule.primitives.value_checks import checked

# Hyndman and Fan's continuous estimates: the k-th of n stands for (k - a) / (n + 1 - a - b).
_PLOTTING_POSITIONS = {
    "interpolated_inverted_cdf": (0, 1),
    "hazen": (1 / 2, 1 / 2),
    "weibull": (0, 0),
    "median_unbiased": (1 / 3, 1 / 3),
    "normal_unbiased": (3 / 8, 3 / 8),
}


def _halfway(low: Array, high: Array) -> Array:
    return (low + high) / 2


def _closest_observation(n: Array, q: Array) -> Array:
    return rint(n * q) - 1


# For each method, the place among `n` sorted elements at which the quantile `q` lies.
_BETWEEN: dict[str, Callable[[Any, Array], Array]] = {
    "linear": lambda n, q: (n - 1) * q,
    "midpoint": lambda n, q: _halfway(floor((n - 1) * q), ceil((n - 1) * q)),
    "averaged_inverted_cdf": lambda n, q: _halfway(ceil(n * q) - 1, floor(n * q)),
}
_AT_AN_ELEMENT: dict[str, Callable[[Any, Array], Array]] = {
    "lower": lambda n, q: floor((n - 1) * q),
    "higher": lambda n, q: ceil((n - 1) * q),
    "nearest": lambda n, q: rint((n - 1) * q),
    "inverted_cdf": lambda n, q: ceil(n * q) - 1,
    "closest_observation": _closest_observation,
}


def _place(method: str, n: Array, q: Array) -> Array:
    if method in _PLOTTING_POSITIONS:
        a, b = _PLOTTING_POSITIONS[method]
        return n * q + (a + q * (1 - a - b)) - 1
    return (_BETWEEN | _AT_AN_ELEMENT)[method](n, q)


def _along_lines(lines: Array, places: Array) -> Array:
    """From each line along the last axis, the element at its own place; zero if there is none."""
    first = places.ndim - (lines.ndim - 1)
    return prims.gather(
        lines, [*(prims.iota(places.shape, a) for a in range(first, places.ndim)), places]
    )


def _weighted_place(
    weights: ArrayLike, x: Array, axes: Sequence[int], order: Array, q: Array
) -> Array:
    w = spread_weights(cast(weights, FLOAT64), x, axes)
    w = checked(
        lambda w: (w >= 0) & (w < math.inf) & any(w > 0, axes, keepdims=True),
        "a weight is negative or not finite, or all are 0. Give weights from 0 up, not all 0.",
        w,
    )
    w = merged_last(where(isnan(x), 0, w), axes)
    running = cumsum(
        prims.gather(w, [*(prims.iota(w.shape, a) for a in range(w.ndim - 1)), order]), -1
    )
    fraction = running / running[..., -1:]
    return cast(sum((fraction < q[..., None]) | (fraction == 0), -1), FLOAT64)


def _quantile(
    a: ArrayLike,
    q: ArrayLike,
    whole: int,
    axis: Axis,
    method: str,
    keepdims: bool,
    weights: ArrayLike | None,
    skip: bool,
) -> Array:
    """`q` is a fraction of `whole`. NaN is left out if `skip`, and otherwise spoils its line."""
    require_choice("quantile", "method", method, [*_BETWEEN, *_AT_AN_ELEMENT, *_PLOTTING_POSITIONS])
    if weights is not None and method != "inverted_cdf":
        raise ValueError(located(f'"{method}" takes no weights. Use method="inverted_cdf".'))
    x, q = to_array(a), as_operand(q)
    if common_dtype(x, q).kind == "c":
        raise TypeError(located("complex numbers have no quantiles. Use real() or abs() first."))
    dtype = x.dtype if method in _AT_AN_ELEMENT else inexact_dtype(common_dtype(x, q))
    complaint = f"q is outside the distribution. Keep it in [0, {whole}]."
    q = checked(lambda q: (q >= 0) & (q <= whole), complaint, cast(q, FLOAT64)) / whole
    axes = as_axes(axis, x.ndim)
    lines = merged_last(x, axes)
    order = argsort(lines)
    shape = (*q.shape, *lines.shape[:-1])
    q = prims.broadcast_in_dim(q, shape, range(q.ndim))
    count = sum(~isnan(lines), -1) if skip else prims.scalar(lines.shape[-1], INDEX)
    if weights is None:
        place = _place(method, count, q)
    else:
        place = _weighted_place(weights, x, axes, order, q)
    place = clip(place, 0, count - 1) if method != "linear" else place

    def element(rank: Array) -> Array:
        return cast(_along_lines(lines, _along_lines(order, cast(rank, INDEX))), dtype)

    if method in _AT_AN_ELEMENT:
        result = element(place)
    else:
        # The last element is reached from below, so that the derivative by `q` holds there too.
        below = clip(floor(place), 0, (count - 2).clip(0))
        low, high = element(below), element(clip(below + 1, 0, count - 1))
        result = _between(low, high, cast(place - below, dtype))
    if not is_inexact(dtype):
        complaint = "an empty axis of integers has no quantile. Check the size first."
        result = requiring(result, lines.shape[-1] - 1, complaint)
    else:
        valid = count > 0
        result = where(valid if skip else valid & ~any(isnan(lines), -1), result, math.nan)
    kept = [1 if axis in axes else n for axis, n in enumerate(x.shape)]
    return prims.reshape(result, (*shape[: q.ndim - lines.ndim + 1], *kept)) if keepdims else result


def _between(low: Array, high: Array, fraction: Array) -> Array:
    """Exact at both ends, and monotonic; beside an infinity, the limit."""
    gap = high - low
    mixed = where(fraction < 0.5, low + gap * fraction, high - gap * (1 - fraction))
    return where(
        prims.is_finite(gap),
        mixed,
        where(fraction < 1, low, 0) * (1 - fraction) + where(fraction > 0, high, 0) * fraction,
    )


def _quantile_function(name: str, whole: int, skip: bool) -> Callable[..., Array]:
    def function(
        a: ArrayLike,
        q: ArrayLike,
        axis: Axis = None,
        out: None = None,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: bool = False,
        *,
        weights: ArrayLike | None = None,
    ) -> Array:
        return _quantile(a, q, whole, axis, method, keepdims, weights, skip)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"The values below which `q` parts in {whole} lie{', ignoring NaN' * skip}."
    return numpy_function(function)


quantile = _quantile_function("quantile", 1, skip=False)
percentile = _quantile_function("percentile", 100, skip=False)
nanquantile = _quantile_function("nanquantile", 1, skip=True)
nanpercentile = _quantile_function("nanpercentile", 100, skip=True)


@numpy_function
def median(
    a: ArrayLike,
    axis: Axis = None,
    out: None = None,
    overwrite_input: bool = False,
    keepdims: bool = False,
) -> Array:
    """The middle element, or the mean of the middle two."""
    return quantile(a, 0.5, axis, keepdims=keepdims)


@numpy_function
def nanmedian(
    a: ArrayLike,
    axis: Axis = None,
    out: None = None,
    overwrite_input: bool = False,
    keepdims: bool = False,
) -> Array:
    """`median`, ignoring NaN."""
    return nanquantile(a, 0.5, axis, keepdims=keepdims)
