"""What an operation needs of symbolic sizes, checked when the function is called.

`x[1:]` has `max(n - 1, 0)` rows and `zeros(n - 1)` has `n - 1`. The two are the same wherever
NumPy would accept them together, so they are let through, on a condition.
"""

from __future__ import annotations

from collections.abc import Sequence

from ferrule import ops
from ferrule.core import dims
from ferrule.core.array import Array
from ferrule.core.dims import Dim, Size
from ferrule.ops.creation import requiring


def with_valid_shape(x: Array, sizes: Sequence[Size] | None = None) -> Array:
    """`x`, provided that none of `sizes`, by default its own, turns out to be negative."""
    for size in x.shape if sizes is None else sizes:
        if isinstance(size, Dim):
            x = requiring(x, size, f"the size {size} is negative. Sizes start at 0.")
    return x


def with_size(x: Array, axis: int, size: Size) -> Array:
    """`x` with that axis taken to have `size`, provided that it turns out to."""
    own = x.shape[axis]
    if own == size:
        return x
    complaint = f"the sizes {own} and {size} must be equal here. Pass arrays for which they are."
    resized = ops.slice_axis(x, axis, 0, size)
    return requiring(resized, -abs(own - size), complaint)


def reconciled(arrays: Sequence[Array], free_axis: int | None = None) -> list[Array]:
    """`arrays`, lined up from the last axis, with one form for sizes that agree when large."""
    results = list(arrays)
    for back in range(1, max(x.ndim for x in arrays) + 1):
        sizes = [x.shape[-back] for x in arrays if x.ndim >= back]
        for number, x in enumerate(results):
            if x.ndim >= back and x.ndim - back != free_axis:
                results[number] = _like(x, x.ndim - back, sorted(sizes, key=lambda s: len(str(s))))
    return results


def conformed(x: Array, shape: Sequence[Size]) -> Array:
    """`x`, lined up with `shape` from the last axis, with its form for sizes that agree."""
    for back in range(1, min(x.ndim, len(shape)) + 1):
        x = _like(x, x.ndim - back, [shape[-back]])
    return x


def _like(x: Array, axis: int, candidates: Sequence[Size]) -> Array:
    own = x.shape[axis]
    for size in candidates:
        if size == own:
            break
        if dims.when_large(size) == dims.when_large(own):
            return with_size(x, axis, size)
    return x


def is_symbolic(*shapes: Sequence[Size]) -> bool:
    return any(isinstance(size, Dim) for shape in shapes for size in shape)
