"""Ordering that extends to complex numbers, as NumPy's does: by real part, then by imaginary."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ferrule import ops
from ferrule.core.array import Array

Operation = Callable[[Array, Array], Array]


def _comparison(compare: Operation, strictly: Operation) -> Operation:
    def function(x: Array, y: Array) -> Array:
        if x.dtype.kind != "c":
            return compare(x, y)
        a, b = ops.real(x), ops.real(y)
        ordered = ops.select(ops.eq(a, b), compare(ops.imag(x), ops.imag(y)), strictly(a, b))
        return ops.bitwise_and(ordered, ops.bitwise_and(ops.eq(x, x), ops.eq(y, y)))

    return function


lt, le = _comparison(ops.lt, ops.lt), _comparison(ops.le, ops.lt)
gt, ge = _comparison(ops.gt, ops.gt), _comparison(ops.ge, ops.gt)


def _extreme(of_reals: Operation, wins: Operation) -> Operation:
    def function(x: Array, y: Array) -> Array:
        if x.dtype.kind != "c":
            return of_reals(x, y)
        return ops.select(ops.bitwise_or(wins(x, y), ops.ne(x, x)), x, y)

    return function


maximum, minimum = _extreme(ops.maximum, ge), _extreme(ops.minimum, le)


def ranking(x: Array, axes: Sequence[int], largest: bool) -> Array:
    """Real numbers whose extreme over `axes` lies where that of the complex `x` does."""
    reduce, worst = (ops.reduce_max, -math.inf) if largest else (ops.reduce_min, math.inf)
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    real = ops.real(x)
    leads = ops.eq(real, ops.broadcast_in_dim(reduce(real, axes), x.shape, kept))
    # Strictly better than `worst`, so that a leader beats the rest even with an infinite part.
    bound = ops.nextafter(ops.scalar(worst, real.dtype), 0)
    imag = (ops.maximum if largest else ops.minimum)(ops.imag(x), bound)
    return ops.select(ops.ne(x, x), math.nan, ops.select(leads, imag, worst))
