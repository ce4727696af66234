"""Window functions, for tapering a signal before its spectrum is taken."""

from __future__ import annotations

import math

import numpy as np

from ferrule.core import dims
from ferrule.core.array import Array, ArrayLike
from ferrule.core.source import located
from ferrule.numpy.arguments import SizeLike, as_length, numpy_function
from ferrule.numpy.conversion import cast, to_array
from ferrule.numpy.creation import arange
from ferrule.numpy.promotion import FLOAT64, promote_inexact
from ferrule.numpy.transcendental import cos, cosh, sqrt

# Enough for double precision up to where the result overflows.
_I0_NODES = 64


@numpy_function
def i0(x: ArrayLike) -> Array:
    """The modified Bessel function of the first kind and order 0."""
    (x,) = promote_inexact(to_array(x))
    if x.dtype.kind == "c":
        raise TypeError(located("i0 takes real numbers. Use real() or abs() first."))
    # It is the mean of cosh(x cos t). Over a period, the midpoint rule converges geometrically.
    nodes = np.cos((np.arange(_I0_NODES) + 0.5) * (math.pi / 2 / _I0_NODES))
    return cast((cosh(x[..., None] * nodes) / _I0_NODES).sum(-1), x.dtype)


def _offsets(M: SizeLike) -> Array:
    """`M` evenly spaced points from -1 to 1; one point lies at 0."""
    count = as_length(M, "the length of a window")
    return (2 * arange(count) - (count - 1)) / dims.maximum(count - 1, 1)


@numpy_function
def bartlett(M: SizeLike) -> Array:
    """The triangular window of `M` points."""
    return 1 - abs(_offsets(M))


@numpy_function
def hanning(M: SizeLike) -> Array:
    """The raised cosine window of `M` points."""
    return 0.5 + 0.5 * cos(math.pi * _offsets(M))


@numpy_function
def hamming(M: SizeLike) -> Array:
    """Hamming's window of `M` points."""
    return 0.54 + 0.46 * cos(math.pi * _offsets(M))


@numpy_function
def blackman(M: SizeLike) -> Array:
    """Blackman's window of `M` points."""
    phase = math.pi * _offsets(M)
    return 0.42 + 0.5 * cos(phase) + 0.08 * cos(2 * phase)


@numpy_function
def kaiser(M: SizeLike, beta: ArrayLike) -> Array:
    """Kaiser's window of `M` points, which narrows as `beta` grows."""
    beta = cast(beta, FLOAT64)
    return i0(beta * sqrt(1 - _offsets(M) ** 2)) / i0(beta)
