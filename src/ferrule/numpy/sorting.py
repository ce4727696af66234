"""Sorting, which is always stable and puts NaN last."""

from __future__ import annotations

from typing import Any

from ferrule import ops
from ferrule.core.array import Array
from ferrule.numpy.arguments import numpy_function, require_choice
from ferrule.numpy.shapes import along

# A stable sort is a valid answer for each of them.
_KINDS = (None, "quicksort", "mergesort", "heapsort", "stable")


@numpy_function
def argsort(
    a: Any,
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
        return ops.argsort_p(x, axis=axis)
    from_the_end = ops.argsort_p(ops.rev(x, [axis]), axis=axis)
    return ops.sub(x.shape[axis] - 1, ops.rev(from_the_end, [axis]))


@numpy_function
def sort(
    a: Any,
    axis: int | None = -1,
    kind: str | None = None,
    *,
    stable: bool | None = None,
    descending: bool = False,
) -> Array:
    """`a` in order along `axis`, or flattened if that is None."""
    x, axis = along(a, axis)
    order = argsort(x, axis, kind, descending=descending)
    return ops.gather(x, [order if n == axis else ops.iota(x.shape, n) for n in range(x.ndim)])
