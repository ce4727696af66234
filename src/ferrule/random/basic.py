"""Uniform floats and integers, normal values and coin flips, straight from random bits."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ferrule import numpy as xp
from ferrule import primitives as prims
from ferrule.core import dims
from ferrule.core.array import Array, ArrayLike
from ferrule.core.source import located
from ferrule.core.types import real_dtype
from ferrule.numpy.arguments import ShapeLike, as_shape
from ferrule.numpy.conversion import cast, to_array
from ferrule.numpy.promotion import FLOAT64, stretch
from ferrule.primitives.value_checks import checked
from ferrule.random.arguments import dtype_of_kind, float_dtype, require, require_ordered
from ferrule.random.keys import SECOND_DRAW, UINT32, UINT64, draw, to_unit

_FLOAT32 = np.dtype(np.float32)
_LOW_WORD = 2**32 - 1


def _is_range(low: Array, high: Array) -> Array:
    return (-math.inf < low) & (low <= high) & (high < math.inf)


def uniform(
    key: ArrayLike,
    shape: ShapeLike = (),
    dtype: DTypeLike | None = None,
    minval: ArrayLike = 0.0,
    maxval: ArrayLike = 1.0,
) -> Array:
    """Floats from `minval` up to but never reaching `maxval`; float64 by default."""
    dtype, shape = float_dtype("uniform", dtype), as_shape(shape)
    unit = to_unit(draw(key, shape), dtype)
    if isinstance(minval, (int, float)) and isinstance(maxval, (int, float)):
        require_ordered("uniform", not maxval < minval, minval, maxval)
        if (minval, maxval) == (0, 1):
            return unit
    minval = require("uniform", "finite bounds in rising order", _is_range, minval, maxval)
    low, high = cast(minval, dtype), cast(maxval, dtype)
    # `high - low` could overflow. A weighted mean cannot, but may round onto either bound.
    values = stretch(low, shape) * (1 - unit) + stretch(high, shape) * unit
    values = xp.where(values >= high, xp.nextafter(high, -math.inf), values)
    return xp.where(_is_range(low, high), xp.where(values < low, low, values), math.nan)


def normal(key: ArrayLike, shape: ShapeLike = (), dtype: DTypeLike | None = None) -> Array:
    """Normal values of mean 0 and variance 1, real or complex; float64 by default."""
    dtype, shape = dtype_of_kind("normal", dtype, FLOAT64, "fc"), as_shape(shape)
    # Box and Muller's transform. In single precision, one draw has bits enough for both numbers.
    words = draw(key, shape)
    if real_dtype(dtype) == FLOAT64:
        tail = 1 - to_unit(words, FLOAT64)
        turn = to_unit(draw(key, shape, SECOND_DRAW), FLOAT64)
    else:
        tail = (prims.convert(prims.convert(words, UINT32), _FLOAT32) + 0.5) * 2.0**-32
        turn = to_unit(words, _FLOAT32)
    angle = 2 * math.pi * turn
    if dtype.kind == "c":
        radius = prims.sqrt(-prims.log(tail))
        return prims.make_complex(radius * prims.cos(angle), radius * prims.sin(angle))
    return prims.convert(prims.sqrt(-2 * prims.log(tail)) * prims.cos(angle), dtype)


def bernoulli(key: ArrayLike, p: ArrayLike = 0.5, shape: ShapeLike | None = None) -> Array:
    """Booleans, each true with probability `p`; of the shape of `p` by default.

    An array may hold ratios above 1, as in Metropolis's test, and those are always true.
    """
    p = cast(require("bernoulli", "0 <= p <= 1", lambda p: (p >= 0) & (p <= 1), p), FLOAT64)
    complaint = "bernoulli was given a chance that is negative or NaN. Replace it with where()."
    p = checked(lambda p: p >= 0, complaint, p)
    shape = p.shape if shape is None else as_shape(shape)
    return uniform(key, shape) < stretch(p, shape)


def _high_product(a: Array, b: Array) -> Array:
    """The top half of the 128-bit product of two uint64s."""
    a_high, a_low, b_high, b_low = a >> 32, a & _LOW_WORD, b >> 32, b & _LOW_WORD
    first = a_high * b_low + ((a_low * b_low) >> 32)
    second = a_low * b_high + (first & _LOW_WORD)
    return a_high * b_high + (first >> 32) + (second >> 32)


def _integer_bound(bound: ArrayLike, less: int, dtype: np.dtype[Any]) -> Array:
    """`bound - less` in `dtype`. A Python integer must fit; an array is clipped to fit."""
    if isinstance(bound, int):
        return cast(bound - less, dtype)
    x = to_array(bound)
    if x.dtype.kind not in "iu":
        raise TypeError(located(f"randint takes integer bounds, not {x.dtype}. Use astype(int)."))
    limits = np.iinfo(dtype)
    lowered = xp.maximum(x, int(np.iinfo(x.dtype).min) + less) - less
    return cast(xp.clip(lowered, int(limits.min), int(limits.max)), dtype)


def randint(
    key: ArrayLike,
    shape: ShapeLike,
    minval: ArrayLike,
    maxval: ArrayLike,
    dtype: DTypeLike | None = None,
) -> Array:
    """Integers from `minval` up to but not including `maxval`; int64 by default."""
    dtype, shape = dtype_of_kind("randint", dtype, np.int64, "iu"), as_shape(shape)
    if isinstance(minval, int) and isinstance(maxval, int):
        require_ordered("randint", minval < maxval, minval, maxval)
    first = _integer_bound(minval, 0, dtype)
    last = xp.maximum(_integer_bound(maxval, 1, dtype), first)
    if not (isinstance(minval, int) and isinstance(maxval, int)):
        usable = xp.less(minval, maxval) | (to_array(dims.product(shape)) == 0)
        complaint = "randint has nothing to draw from an empty range. Raise maxval."
        first = checked(lambda _, usable: usable, complaint, first, usable)
    count = cast(last, UINT64) - cast(first, UINT64) + 1  # 0 stands for 2**64
    # `count` times a fraction of 128 bits, rounded down: no value is measurably favoured.
    high, low = draw(key, shape), draw(key, shape, SECOND_DRAW)
    partial = high * stretch(count, shape)
    carry = partial + _high_product(low, count) < partial
    offset = xp.where(count == 0, high, _high_product(high, count) + carry)
    return first + cast(offset, dtype)


def rademacher(key: ArrayLike, shape: ShapeLike = (), dtype: DTypeLike | None = None) -> Array:
    """1 or -1, with equal chances; int64 by default."""
    dtype = dtype_of_kind("rademacher", dtype, np.int64, "if")
    return cast(xp.where(bernoulli(key, 0.5, shape), 1, -1), dtype)
