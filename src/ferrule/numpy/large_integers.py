"""Arithmetic on a Python integer of 2**63 or more, such as a seed, which is traced as a uint64.

Other Python integers are int64, in which such a one would be negative.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ferrule import ops
from ferrule.core.array import Array, as_array, is_weak, with_weak
from ferrule.core.types import INDEX
from ferrule.numpy.promotion import UINT64, adopt

# The low 64 bits of their results follow from those of their operands, whatever the signs.
_BITWISE = {np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.left_shift}
_WRAPPING = {np.add, np.subtract, np.multiply, np.power, *_BITWISE}
_DIVIDING = {np.floor_divide, np.remainder, np.right_shift}


def keeping_large_integers(ufunc: np.ufunc, function: Callable[..., Array]) -> Callable[..., Array]:
    """`function`, which computes `ufunc`, extended to such integers."""
    if ufunc not in _WRAPPING | _DIVIDING:
        return function

    @functools.wraps(function)
    def extended(x1: Any, x2: Any, /) -> Array:
        if not (_is_large(x1) or _is_large(x2)) or not (_is_integer(x1) and _is_integer(x2)):
            return function(x1, x2)
        widen = adopt if ufunc in _DIVIDING else _low_bits
        result = function(*(with_weak(widen(x, UINT64), False) for x in (x1, x2)))
        return ops.convert(result, INDEX) if _fits_int64(ufunc, x1, x2) else result

    return extended


def _is_large(x: Any) -> bool:
    return isinstance(x, Array) and x.weak and x.dtype == UINT64


def _is_integer(x: Any) -> bool:
    return isinstance(x, int) or (is_weak(x) and isinstance(x, Array) and x.dtype.kind in "iu")


def _is_small(x: Any) -> bool:
    return x < 2**63 if isinstance(x, int) else not _is_large(x)


def _low_bits(x: Any, dtype: np.dtype[Any]) -> Array:
    if isinstance(x, int) and not -(2**63) <= x < 2**64:
        return adopt(x, dtype)  # which says that it does not fit
    return ops.convert(as_array(dtype.type(x % 2**64) if isinstance(x, int) else x), dtype)


def _fits_int64(ufunc: np.ufunc, a: Any, b: Any) -> bool:
    """Whether the result is back among the usual integers, which may be negative."""
    if ufunc is np.subtract:
        return not _is_small(b)
    if ufunc is np.bitwise_and:
        return any(_is_small(x) and not (isinstance(x, int) and x < 0) for x in (a, b))
    if ufunc is np.remainder:
        return _is_small(a) or (b <= 2**63 if isinstance(b, int) else _is_small(b))
    return ufunc in _DIVIDING and isinstance(b, int) and b >= (1 if ufunc is np.right_shift else 2)
