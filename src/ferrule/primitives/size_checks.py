"""What an operation needs of symbolic sizes, checked when the function is called.

`x[1:]` has `max(n - 1, 0)` rows and `zeros(n - 1)` has `n - 1`. The two are the same wherever
NumPy would accept them together, so they are let through, on a condition.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ferrule.core import dims
from ferrule.core.array import Array
from ferrule.core.dims import Dim, Size
from ferrule.core.errors import ShapeError
from ferrule.core.source import located
from ferrule.core.types import is_inexact
from ferrule.primitives.conversion import convert
from ferrule.primitives.elementwise import dimension_p
from ferrule.primitives.logic import bitwise_xor, eq, select
from ferrule.primitives.windows import slice_axis


def requiring(x: Array, slack: Size, complaint: str) -> Array:
    """`x`, provided that `slack` is not negative; otherwise the `complaint` is raised.

    A symbolic `slack` is checked before a compiled function starts, if it makes any use of `x`.
    """
    if dims.lower_bound(slack) >= 0:
        return x
    if dims.upper_bound(slack) < 0:
        raise ShapeError(located(complaint))
    zero = dimension_p.bind(size=dims.condition(slack, located(complaint)))
    if is_inexact(x.dtype):
        return select(eq(zero, 0), x, math.nan)
    return bitwise_xor(x, convert(zero, x.dtype))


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
    return requiring(slice_axis(x, axis, 0, size), -abs(own - size), complaint)


def reconciled(
    arrays: Sequence[Array], free_axis: int | None = None, broadcasting: bool = False
) -> list[Array]:
    """`arrays`, lined up from the last axis, with one form for sizes that are meant alike."""
    results = list(arrays)
    for back in range(1, max(x.ndim for x in arrays) + 1):
        sizes = [x.shape[-back] for x in arrays if x.ndim >= back]
        sizes.sort(key=lambda size: len(str(size)))  # the simplest form is the one to keep
        for number, x in enumerate(results):
            if x.ndim >= back and x.ndim - back != free_axis:
                results[number] = _like(x, x.ndim - back, sizes, broadcasting)
    return results


def conformed(x: Array, shape: Sequence[Size], broadcasting: bool = False) -> Array:
    """`x`, lined up with `shape` from the last axis, with its form for sizes meant alike."""
    for back in range(1, min(x.ndim, len(shape)) + 1):
        x = _like(x, x.ndim - back, [shape[-back]], broadcasting)
    return x


def _like(x: Array, axis: int, candidates: Sequence[Size], broadcasting: bool) -> Array:
    own = x.shape[axis]
    if broadcasting:
        candidates = [size for size in candidates if size != 1]
        spreads = any(dims.when_large(size) != 1 for size in candidates)
        if own == 1 or (spreads and dims.when_large(own) == 1):  # as in x - x[:1]
            return with_size(x, axis, 1)
    for size in candidates:
        if _may_be_meant_alike(size, own):
            return with_size(x, axis, size)
    return x


def _may_be_meant_alike(a: Size, b: Size) -> bool:
    """Whether two sizes agree for large arrays, up to rounding, as `x[::2]` and `x[1::2]` do.

    They need agree in only one case of a minimum or maximum: `x[:m]` and `zeros(m)` do if `m` is
    the smaller. A length that depends on values may turn out to be any size.
    """
    if any(dims.lengths_in(a, b)):
        return not dims.never_equal(a, b)
    return any(
        -math.inf < dims.lower_bound(gap) <= 0 <= dims.upper_bound(gap) < math.inf
        for gap in dims.forms_by_case(dims.when_large(a) - dims.when_large(b))
    )


def is_symbolic(*shapes: Sequence[Size]) -> bool:
    return any(isinstance(size, Dim) for shape in shapes for size in shape)
