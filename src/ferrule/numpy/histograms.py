"""Counting values into bins."""

from __future__ import annotations

import builtins
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ferrule import primitives as prims
from ferrule.core import dims
from ferrule.core.array import Array, ArrayLike
from ferrule.core.dims import Shape
from ferrule.core.source import located
from ferrule.core.types import BOOL, INDEX
from ferrule.numpy.arguments import (
    SizeLike,
    as_integer,
    as_length,
    as_pair,
    as_tuple,
    is_sequence,
    numpy_function,
)
from ferrule.numpy.conversion import are_eager, cast, to_array
from ferrule.numpy.creation import linspace
from ferrule.numpy.joining import diff, stack
from ferrule.numpy.occurrences import known
from ferrule.numpy.promotion import FLOAT64, promote, promote_inexact
from ferrule.numpy.reductions import max, min, sum
from ferrule.numpy.searching import LONGEST_COMPARED, searchsorted
from ferrule.numpy.shapes import ravel
from ferrule.primitives.checks import shape_error
from ferrule.primitives.logic import except_where
from ferrule.primitives.size_checks import conformed, with_valid_shape
from ferrule.primitives.value_checks import checked
from ferrule.system.loading import load


def _tally(name: str, shape: Shape, places: Sequence[Array], weights: ArrayLike | None) -> Array:
    """The count or total weight at each place; those outside `shape` are left out."""
    amounts = prims.full(places[0].shape, 1, INDEX) if weights is None else to_array(weights)
    if (amounts := conformed(amounts, places[0].shape)).shape != places[0].shape:
        raise shape_error(
            f"{name} has weights of shape {amounts.shape} for values of shape {places[0].shape}. "
            "Give one weight for each value."
        )
    amounts = cast(amounts, INDEX) if amounts.dtype == BOOL else amounts
    return prims.scatter(
        with_valid_shape(prims.full(shape, 0, amounts.dtype)), amounts, places, "add"
    )


def _negative_value(value: int) -> Exception:
    return ValueError(located(f"bincount cannot count {value + 1}. Give integers from 0 up."))


@numpy_function
def bincount(
    x: ArrayLike,
    /,
    weights: ArrayLike | None = None,
    minlength: int = 0,
    *,
    length: SizeLike | None = None,
) -> Array:
    """How often each integer from 0 up occurs. With `length`, larger ones are left out."""
    values = to_array(x)
    if values.ndim != 1 or (values.dtype.kind not in "biu" and values.size != 0):
        raise TypeError(
            located(f"bincount takes a vector of integers, not {values.type}. Use histogram().")
        )
    if (minlength := as_integer(minlength, "minlength")) < 0:
        raise ValueError(located(f"minlength is {minlength}. Give 0 or more."))
    if length is None:
        seen = known(values, "bincount", "Or pass length= for a fixed one.")
        length = builtins.max(int(seen.max()) + 1 if seen.size else 0, minlength)
    values = cast(values, INDEX)
    zero = prims.check_bounds(min(values, initial=0) - 1, 1, _negative_value)
    if weights is not None:
        weights = promote(to_array(weights), prims.scalar(0, FLOAT64))[0]
    return _tally("bincount", (as_length(length, "length"),), [values + zero], weights)


@numpy_function
def histogram_bin_edges(
    a: ArrayLike,
    bins: ArrayLike | str = 10,
    range: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> Array:
    """The edges of `bins` equal bins over `range`, or over the data; or the edges given."""
    x = ravel(a)
    if x.dtype.kind == "c":
        raise TypeError(located("complex numbers cannot be binned. Use histogram2d on the parts."))
    if isinstance(bins, str):  # a rule for the number of bins
        values = known(x, "histogram", "Or give the number of bins.")
        options: dict[str, Any] = {"bins": bins, "range": range, "weights": weights}
        return to_array(np.histogram_bin_edges(values, **options))
    if is_sequence(bins):
        edges = to_array(bins)
        complaint = "the edges of the bins must be one rising vector. Sort them."
        if edges.ndim != 1 or edges.size == 0:
            raise ValueError(located(complaint))
        return checked(lambda e: e[1:] >= e[:-1], complaint, edges)
    if dims.upper_bound(count := as_length(bins, "bins")) < 1:
        raise ValueError(located(f"a histogram cannot have {count} bins. Ask for 1 or more."))
    if range is None:
        range = (0, 1) if x.size == 0 else (min(x), max(x))
    low, high, _ = promote_inexact(*as_pair(range, "range"), prims.scalar(0, x.dtype))
    low = checked(
        lambda low, high: (-math.inf < low) & (low <= high) & (high < math.inf),
        "bins cannot run over a range that falls or is not finite. Give a finite, rising range=.",
        low,
        high,
    )
    margin = cast(low == high, low.dtype) / 2
    return linspace(low - margin, high + margin, count + 1)


def _searched_bins(x: Array, edges: Array) -> Array:
    """The last bin includes its upper edge."""
    return searchsorted(edges, x, "right") - 1 - cast(x == edges[-1], INDEX)


def _even_bins(x: Array, edges: Array) -> Array:
    """Division finds a value's bin, or near an edge a neighbour, unless bins are roundings wide."""
    count, limits = edges.shape[0] - 1, np.finfo(edges.dtype)
    if are_eager(x, edges) or not isinstance(count, int) or not LONGEST_COMPARED <= count < 2**31:
        return _searched_bins(x, edges)
    x, edges = map(prims.stop_gradient, promote(x, edges))
    low, high = edges[0], edges[-1]
    width = (high - low) / count

    noise = 16 * float(limits.eps) * prims.maximum(abs(low), abs(high)) + float(limits.tiny)

    def divided() -> Array:
        inside = (low <= x) & (x <= high)
        place = prims.select(inside, (x - low) * (1 / width), -0.5)
        whole = prims.floor(place)
        guess = cast(cast(whole, np.dtype(np.int32)), INDEX)

        def compared() -> Array:
            near = prims.maximum(prims.minimum(guess, count - 1), 0)
            below, above = x < prims.gather(edges, [near]), x >= prims.gather(edges, [near + 1])
            found = prims.minimum(near - cast(below, INDEX) + cast(above, INDEX), count - 1)
            return prims.select(inside, found, -1)

        return except_where(abs(place - whole - 0.5) > 0.5 - 2 * noise / width, guess, compared)

    is_wide = (noise < width) & (width < math.inf)
    return load("ferrule.control.branches").cond(is_wide, divided, lambda: _searched_bins(x, edges))


def _histogram(
    name: str,
    columns: Sequence[Array],
    edges: Sequence[Array],
    bins: Sequence[object],
    weights: ArrayLike | None,
    density: bool,
) -> Array:
    places = [
        (_searched_bins if is_sequence(given) or isinstance(given, str) else _even_bins)(x, each)
        for x, each, given in zip(columns, edges, bins, strict=True)
    ]
    counts = _tally(name, tuple(each.shape[0] - 1 for each in edges), places, weights)
    if not density:
        return counts
    result = counts / sum(counts)
    for axis, each in enumerate(edges):
        result = result / prims.broadcast_in_dim(diff(each), counts.shape, (axis,))
    return result


@numpy_function
def histogram(
    a: ArrayLike,
    bins: ArrayLike | str = 10,
    range: ArrayLike | None = None,
    density: bool = False,
    weights: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """How many values, or how much weight, each bin holds; and the edges of the bins."""
    x, edges = to_array(a), histogram_bin_edges(a, bins, range, weights)
    return _histogram("histogram", [x], [edges], [bins], weights, density), edges


@numpy_function
def histogramdd(
    sample: ArrayLike,
    bins: ArrayLike | str = 10,
    range: ArrayLike | None = None,
    density: bool = False,
    weights: ArrayLike | None = None,
) -> tuple[Array, list[Array]]:
    """`histogram` of points: the rows of an array, or a sequence of coordinates."""
    points = to_array(sample)
    if points.ndim not in (1, 2):
        raise shape_error(
            f"histogramdd cannot bin shape {points.shape}. Give a row for each point."
        )
    by_axis = points if isinstance(sample, (list, tuple)) else points.T
    columns = [points] if points.ndim == 1 else list(by_axis)
    every_bins = as_tuple(bins) if is_sequence(bins) else (bins,) * len(columns)
    ranges = (None,) * len(columns) if range is None else as_tuple(range)
    if not len(every_bins) == len(ranges) == len(columns):
        raise shape_error(f"the points have {len(columns)} axes. Give bins and a range for each.")
    edges = list(map(histogram_bin_edges, columns, every_bins, ranges))
    counts = _histogram("histogramdd", columns, edges, every_bins, weights, density)
    return cast(counts, FLOAT64), edges


@numpy_function
def histogram2d(
    x: ArrayLike,
    y: ArrayLike,
    bins: ArrayLike | str = 10,
    range: ArrayLike | None = None,
    density: bool = False,
    weights: ArrayLike | None = None,
) -> tuple[Array, Array, Array]:
    """`histogram` of points in the plane, with the edges along each axis."""
    if len(as_tuple(bins)) > 2:
        bins = [bins, bins]
    counts, (x_edges, y_edges) = histogramdd(stack([x, y], 1), bins, range, density, weights)
    return counts, x_edges, y_edges
