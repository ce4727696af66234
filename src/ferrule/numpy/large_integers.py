"""Operators on a Python integer of 2**63 or more, such as a seed, which is traced as a uint64.

Other Python integers are int64, in which such a one would be negative.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ferrule import ops
from ferrule.core.array import Array, as_array, is_weak, with_weak
from ferrule.core.types import INDEX
from ferrule.numpy.promotion import UINT64, adopt

# The low 64 bits of their results follow from those of their operands, whatever the signs.
_WRAPPING = frozenset({"add", "sub", "mul", "and", "or", "xor", "lshift", "pow"})
_DIVIDING = frozenset({"floordiv", "mod", "rshift"})


def keeping_large_integers(name: str, function: Callable[..., Array]) -> Callable[..., Array]:
    """The operator `name`, which is `function` for any other operands."""
    if name not in _WRAPPING | _DIVIDING:
        return function

    def operator(a: Any, b: Any) -> Array:
        if not (_is_large(a) or _is_large(b)) or not (_is_integer(a) and _is_integer(b)):
            return function(a, b)
        widen = adopt if name in _DIVIDING else _low_bits
        result = function(*(with_weak(widen(x, UINT64), False) for x in (a, b)))
        return ops.convert(result, INDEX) if _fits_int64(name, a, b) else result

    return operator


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


def _fits_int64(name: str, a: Any, b: Any) -> bool:
    """Whether the result is back among the usual integers, which may be negative."""
    if name == "sub":
        return not _is_small(b)
    if name == "and":
        return any(_is_small(x) and not (isinstance(x, int) and x < 0) for x in (a, b))
    if name == "mod":
        return _is_small(a) or (b <= 2**63 if isinstance(b, int) else _is_small(b))
    return name in _DIVIDING and isinstance(b, int) and b >= (1 if name == "rshift" else 2)
