"""Ordering that extends to complex numbers, as NumPy's does: by real part, then by imaginary."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ferrule import primitives as prims
from ferrule.core.array import Array

Operation = Callable[[Array, Array], Array]


def _comparison(compare: Operation, strictly: Operation) -> Operation:
    def function(x: Array, y: Array) -> Array:
        if x.dtype.kind != "c":
            return compare(x, y)
        a, b = prims.real(x), prims.real(y)
        ordered = prims.select(
            prims.eq(a, b), compare(prims.imag(x), prims.imag(y)), strictly(a, b)
        )
        return prims.bitwise_and(ordered, prims.bitwise_and(prims.eq(x, x), prims.eq(y, y)))

    return function


lt, le = _comparison(prims.lt, prims.lt), _comparison(prims.le, prims.lt)
gt, ge = _comparison(prims.gt, prims.gt), _comparison(prims.ge, prims.gt)


def _extreme(of_reals: Operation, wins: Operation) -> Operation:
    def function(x: Array, y: Array) -> Array:
        if x.dtype.kind != "c":
            return of_reals(x, y)
        return prims.select(prims.bitwise_or(wins(x, y), prims.ne(x, x)), x, y)

    return function


maximum, minimum = _extreme(prims.maximum, ge), _extreme(prims.minimum, le)


def ranking(x: Array, axes: Sequence[int], largest: bool) -> Array:
    """Real numbers whose extreme over `axes` lies where that of the complex `x` does."""
    reduce, worst = (prims.reduce_max, -math.inf) if largest else (prims.reduce_min, math.inf)
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    real = prims.real(x)
    leads = prims.eq(real, prims.broadcast_in_dim(reduce(real, axes), x.shape, kept))
    # Strictly better than `worst`, so that a leader beats the rest even with an infinite part.
    bound = prims.nextafter(prims.scalar(worst, real.dtype), 0)
    imag = (prims.maximum if largest else prims.minimum)(prims.imag(x), bound)
    return prims.select(prims.ne(x, x), math.nan, prims.select(leads, imag, worst))
