"""Arrays as sets. The length of a result depends on values, unless it is given as `size`."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple, overload

from ferrule import primitives as prims
from ferrule.core import dims
from ferrule.core.array import Array, ArrayLike
from ferrule.core.types import BOOL, INDEX
from ferrule.numpy.arguments import SizeLike, numpy_function, require_choice
from ferrule.numpy.conversion import cast, to_array
from ferrule.numpy.indexing import take
from ferrule.numpy.joining import concatenate
from ferrule.numpy.logic import isnan, where
from ferrule.numpy.occurrences import true_positions
from ferrule.numpy.promotion import FLOAT64, common_dtype, promote
from ferrule.numpy.reductions import any, cumsum
from ferrule.numpy.searching import searchsorted
from ferrule.numpy.shapes import along, moveaxis, ravel
from ferrule.numpy.sorting import argsort, lexsort, sort


class UniqueAll(NamedTuple):
    values: Array
    indices: Array
    inverse_indices: Array
    counts: Array


class UniqueCounts(NamedTuple):
    values: Array
    counts: Array


class UniqueInverse(NamedTuple):
    values: Array
    inverse_indices: Array


def _run_starts(ordered: Array, equal_nan: bool = True) -> Array:
    """Which of the sorted items, along the first axis, differ from the one before."""
    later, earlier = ordered[1:], ordered[:-1]
    differs = later != earlier
    if equal_nan:
        differs &= ~(isnan(later) & isnan(earlier))
    first = prims.full(ordered[:1].shape[:1], True, BOOL)
    return concatenate([first, any(differs, tuple(range(1, ordered.ndim)))])


def _kept(items: Array, keep: Array, size: SizeLike | None, fill_value: ArrayLike | None) -> Array:
    """The `items` marked in `keep`. Spare places get `fill_value`, or else the first of them."""
    positions, found = true_positions(keep, size)
    result = take(items, positions, 0, mode="fill", fill_value=0)
    if found is None:
        return result
    fill = result[:1] if fill_value is None else cast(fill_value, result.dtype)
    return where(prims.broadcast_in_dim(found, result.shape, (0,)), result, fill)


def _unique(
    a: ArrayLike,
    axis: int | None,
    equal_nan: bool,
    size: SizeLike | None,
    fill_value: ArrayLike | None,
) -> UniqueAll:
    items, place = along(a, axis)
    items = moveaxis(items, place, 0)
    count = items.shape[0]
    keys = prims.reshape(items, (count, dims.product(items.shape[1:]))).T
    order = lexsort(keys[::-1]) if keys.shape[0] != 0 else prims.iota((count,))
    ordered = items[order]
    starts = _run_starts(ordered, equal_nan and items.ndim == 1)
    values = _kept(ordered, starts, size, fill_value)
    numbers = cumsum(starts) - 1
    inverse = prims.scatter(prims.zeros_like(order), numbers, [order], "set", unique=True)
    no_counts = prims.full(values.shape[:1], 0, INDEX)
    return UniqueAll(
        moveaxis(values, 0, place),
        _kept(order, starts, size, None),
        prims.reshape(inverse, to_array(a).shape) if axis is None else inverse,
        prims.scatter(no_counts, prims.full((count,), 1, INDEX), [numbers], "add"),
    )


@overload
def unique(
    ar: ArrayLike,
    *,
    axis: int | None = None,
    equal_nan: bool = True,
    sorted: bool = True,
    size: SizeLike | None = None,
    fill_value: ArrayLike | None = None,
) -> Array: ...
@overload
def unique(
    ar: ArrayLike,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
    size: SizeLike | None = None,
    fill_value: ArrayLike | None = None,
) -> Any: ...
@numpy_function
def unique(
    ar: ArrayLike,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
    size: SizeLike | None = None,
    fill_value: ArrayLike | None = None,
) -> Array | tuple[Array, ...]:
    """The distinct elements, or slices along `axis`, in order, and what else is asked for.

    With `size`, they are cut to that many, or filled with `fill_value` or else the smallest.
    """
    wanted = (True, return_index, return_inverse, return_counts)
    results = tuple(itertools.compress(_unique(ar, axis, equal_nan, size, fill_value), wanted))
    return results if len(results) > 1 else results[0]


@numpy_function
def unique_all(
    x: ArrayLike, /, *, size: SizeLike | None = None, fill_value: ArrayLike | None = None
) -> UniqueAll:
    """The distinct elements, where each first occurs, which each element is, and their counts."""
    return _unique(x, None, False, size, fill_value)


@numpy_function
def unique_counts(
    x: ArrayLike, /, *, size: SizeLike | None = None, fill_value: ArrayLike | None = None
) -> UniqueCounts:
    """The distinct elements, and how often each occurs."""
    found = _unique(x, None, False, size, fill_value)
    return UniqueCounts(found.values, found.counts)


@numpy_function
def unique_inverse(
    x: ArrayLike, /, *, size: SizeLike | None = None, fill_value: ArrayLike | None = None
) -> UniqueInverse:
    """The distinct elements, and which of them each element is."""
    found = _unique(x, None, False, size, fill_value)
    return UniqueInverse(found.values, found.inverse_indices)


@numpy_function
def unique_values(
    x: ArrayLike, /, *, size: SizeLike | None = None, fill_value: ArrayLike | None = None
) -> Array:
    """The distinct elements. Every NaN is distinct."""
    return _unique(x, None, False, size, fill_value).values


@numpy_function
def isin(
    element: ArrayLike,
    test_elements: ArrayLike,
    assume_unique: bool = False,
    invert: bool = False,
    *,
    kind: str | None = None,
) -> Array:
    """Whether each of `element` is among `test_elements`."""
    require_choice("isin", "kind", kind, (None, "sort", "table"))
    x, table = to_array(element), ravel(test_elements)
    if {x.dtype.kind, table.dtype.kind} == {"i", "u"} and common_dtype(x, table) == FLOAT64:
        # No dtype holds both, so they are looked up by their bits, and then compared exactly.
        table = table[argsort(cast(table, INDEX))]
        places = searchsorted(cast(table, INDEX), cast(x, INDEX))
    else:
        table = sort(table)
        places = searchsorted(table, x)
    found = (places < table.shape[0]) & (prims.gather(table, [places]) == x)
    return ~found if invert else found


@numpy_function
def union1d(
    ar1: ArrayLike,
    ar2: ArrayLike,
    *,
    size: SizeLike | None = None,
    fill_value: ArrayLike | None = None,
) -> Array:
    """The distinct elements that are in either array."""
    return unique(concatenate([ar1, ar2], None), size=size, fill_value=fill_value)


@overload
def intersect1d(
    ar1: ArrayLike,
    ar2: ArrayLike,
    assume_unique: bool = False,
    *,
    size: SizeLike | None = None,
    fill_value: ArrayLike | None = None,
) -> Array: ...
@overload
def intersect1d(
    ar1: ArrayLike,
    ar2: ArrayLike,
    assume_unique: bool = False,
    return_indices: bool = False,
    *,
    size: SizeLike | None = None,
    fill_value: ArrayLike | None = None,
) -> Any: ...
@numpy_function
def intersect1d(
    ar1: ArrayLike,
    ar2: ArrayLike,
    assume_unique: bool = False,
    return_indices: bool = False,
    *,
    size: SizeLike | None = None,
    fill_value: ArrayLike | None = None,
) -> Array | tuple[Array, ...]:
    """The distinct elements that are in both arrays, and where they first occur in each."""
    x, y = promote(ravel(ar1), ravel(ar2))
    order = argsort(x)
    keep = _run_starts(x[order]) & isin(x[order], y)
    values = _kept(x[order], keep, size, fill_value)
    if not return_indices:
        return values
    other = argsort(y)
    in_other = prims.gather(other, [searchsorted(y[other], values)])
    return values, _kept(order, keep, size, None), in_other


@numpy_function
def setdiff1d(
    ar1: ArrayLike,
    ar2: ArrayLike,
    assume_unique: bool = False,
    *,
    size: SizeLike | None = None,
    fill_value: ArrayLike | None = None,
) -> Array:
    """The distinct elements of the first array that are not in the second."""
    x = ravel(ar1) if assume_unique else sort(ar1, None)
    keep = isin(x, ar2, invert=True)
    return _kept(x, keep if assume_unique else keep & _run_starts(x), size, fill_value)


@numpy_function
def setxor1d(
    ar1: ArrayLike,
    ar2: ArrayLike,
    assume_unique: bool = False,
    *,
    size: SizeLike | None = None,
    fill_value: ArrayLike | None = None,
) -> Array:
    """The distinct elements that are in just one of the arrays."""
    both = sort(concatenate([ar1, ar2], None))
    keep = _run_starts(both) & ~(isin(both, ar1) & isin(both, ar2))
    return _kept(both, keep, size, fill_value)
