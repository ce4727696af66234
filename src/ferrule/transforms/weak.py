"""Giving what stands for a Python number a dtype. An integer must fit, as NumPy demands."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ferrule import primitives as prims
from ferrule.core.array import Array, with_weak
from ferrule.core.source import located
from ferrule.core.types import INDEX
from ferrule.primitives.value_checks import checked
from ferrule.transforms.origins import range_of

_KIND_RANKS = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}


def can_adopt(weak: np.dtype, partner: np.dtype) -> bool:
    """Whether a Python scalar of the `weak` dtype may take its partner's, keeping its kind."""
    return _KIND_RANKS[weak.kind] <= _KIND_RANKS[partner.kind]


def adopt(array: Array, dtype: np.dtype) -> Array:
    """`array` made strong, in `dtype` if it was weak and can take it."""
    if not array.weak:
        return array
    return with_weak(converted(array, dtype) if can_adopt(array.dtype, dtype) else array, False)


def converted(x: Array, dtype: np.dtype) -> Array:
    """`x` in `dtype`; if it is a weak integer that does not fit, that raises when it runs."""
    if x.weak and not x.shape and x.dtype.kind in "iu" and dtype.kind in "iu" and x.dtype != dtype:
        (low, high), limits = range_of(x), np.iinfo(dtype)
        if low < limits.min or high > limits.max:
            x = _narrowed(x, dtype)
    return prims.convert(x, dtype)


def _narrowed(x: Array, dtype: np.dtype) -> Array:
    if x.dtype != INDEX:
        message = (
            f"a Python integer of 2**63 or more does not fit in {dtype}. "
            "Pass it as np.uint64, or as a float."
        )
        x = checked(lambda x: prims.ge(x, 0), message, prims.convert(x, INDEX), error=OverflowError)
    if dtype == INDEX:
        return x
    if dtype == np.uint64:
        return prims.add(
            x, prims.check_bounds(prims.sub(prims.minimum(x, 0), 1), 1, _Overflow(dtype, 1))
        )
    # A bounds check accepts a range that is centred on 0, and wraps its negative half around.
    half = 2 ** (8 * dtype.itemsize - 1)
    shift = half if dtype.kind == "u" else 0
    wrapped = prims.check_bounds(prims.sub(x, shift), half, _Overflow(dtype, shift))
    return prims.add(wrapped, prims.select(prims.lt(x, shift), shift - half, shift))


@dataclass(frozen=True)
class _Overflow:
    dtype: np.dtype
    shift: int

    def __call__(self, shifted: int) -> Exception:
        value = (shifted + self.shift + 2**63) % 2**64 - 2**63
        return OverflowError(
            located(f"{value} does not fit in {self.dtype}. Use a wider dtype, with astype().")
        )
