"""Sorting, which is always stable and puts NaN last."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import SupportsIndex

import numpy as np

from ferrule import primitives as prims
from ferrule.core import dims
from ferrule.core.array import Array, ArrayLike
from ferrule.core.source import located
from ferrule.numpy.arguments import as_integer, as_tuple, numpy_function, require_choice
from ferrule.numpy.conversion import cast, to_array
from ferrule.numpy.indexing import take_along_axis
from ferrule.numpy.shapes import along
from ferrule.primitives.checks import shape_error

# A stable sort is a valid answer for each of them.
_KINDS = (None, "quicksort", "mergesort", "heapsort", "stable")


@numpy_function
def argsort(
    a: ArrayLike,
    axis: int | None = -1,
    kind: str | None = None,
    *,
    stable: bool | None = None,
    descending: bool = False,
) -> Array:
    """The indices that put `a` in order along `axis`; equal elements keep their own order."""
    require_choice("sort", "kind", kind, _KINDS)
    x, axis = along(a, axis)
    if not descending:
        return prims.argsort_p(x, axis=axis)
    from_the_end = prims.argsort_p(prims.rev(x, [axis]), axis=axis)
    return prims.sub(x.shape[axis] - 1, prims.rev(from_the_end, [axis]))


@numpy_function
def sort(
    a: ArrayLike,
    axis: int | None = -1,
    kind: str | None = None,
    *,
    stable: bool | None = None,
    descending: bool = False,
) -> Array:
    """`a` in order along `axis`, or flattened if that is None."""
    x, axis = along(a, axis)
    order = argsort(x, axis, kind, descending=descending)
    return prims.gather(x, [order if n == axis else prims.iota(x.shape, n) for n in range(x.ndim)])


@numpy_function
def sort_complex(a: ArrayLike) -> Array:
    """`a` as complex numbers, sorted by real part and then by imaginary."""
    x = sort(a)
    if x.dtype.kind == "c":
        return x
    return cast(x, np.dtype("c8" if x.dtype.kind in "iu" and x.dtype.itemsize < 4 else "c16"))


@numpy_function
def lexsort(keys: Iterable[ArrayLike], axis: int = -1) -> Array:
    """The indices that sort by the last of `keys`, with ties settled by those before it."""
    rows = list(map(to_array, keys))
    if not rows or any(row.shape != rows[0].shape for row in rows):
        raise shape_error("lexsort needs one key or more, all of one shape. Broadcast them first.")
    if not rows[0].shape:
        return to_array(0)
    order = argsort(rows[0], axis)
    for row in rows[1:]:
        order = take_along_axis(order, argsort(take_along_axis(row, order, axis), axis), axis)
    return order


def _check_ranks(
    a: ArrayLike, kth: SupportsIndex | Sequence[SupportsIndex], axis: int | None, kind: str
) -> None:
    require_choice("partition", "kind", kind, ("introselect",))
    x, axis = along(a, axis)
    for rank in (as_integer(each, "kth") for each in as_tuple(kth)):
        if dims.upper_bound(x.shape[axis] - max(rank + 1, -rank)) < 0:
            raise ValueError(
                located(f"kth={rank} is outside an axis of {x.shape[axis]}. Choose one inside.")
            )


@numpy_function
def partition(
    a: ArrayLike,
    kth: SupportsIndex | Sequence[SupportsIndex],
    axis: int | None = -1,
    kind: str = "introselect",
) -> Array:
    """`a` with no larger element before place `kth` and no smaller after: in fact, sorted."""
    _check_ranks(a, kth, axis, kind)
    return sort(a, axis)


@numpy_function
def argpartition(
    a: ArrayLike,
    kth: SupportsIndex | Sequence[SupportsIndex],
    axis: int | None = -1,
    kind: str = "introselect",
) -> Array:
    """The indices that `partition` would take."""
    _check_ranks(a, kth, axis, kind)
    return argsort(a, axis)
