"""Conversions between dtypes, as `astype` does them.

Without F16C's instructions, float16 is converted through its bits. On many processors LLVM would
call a runtime library for it, which the process may not have.
"""

from __future__ import annotations

import math

import numpy as np

from ferrule.backends.cpu.math.lanes import Lanes, where
from ferrule.backends.llvm.builder import scalar_type
from ferrule.backends.llvm.target import target

_HALF_SIGN = 0x8000
_HALF_INFINITY = 0x7C00
_HALF_NAN = 0x7E00
_HALF_SMALLEST_NORMAL = 0x0400


def convert(x: Lanes, target: np.dtype) -> Lanes:
    scalar = scalar_type(target)
    if x.type.scalar == scalar:
        return x
    if x.type.scalar == "half":
        return convert(x.cast("fpext", "float") if _has_f16c() else _from_half(x), target)
    if scalar == "half":
        if x.type.scalar == "float" and _has_f16c():
            return x.cast("fptrunc", scalar)
        return _to_half(convert(x, np.dtype(np.float64)))
    if target.kind == "b":
        return x.differs(0)
    is_wider = 8 * target.itemsize > x.type.bits
    if target.kind == "f":
        if x.is_float:
            return x.cast("fpext" if is_wider else "fptrunc", scalar)
        return x.cast("sitofp" if x.signed else "uitofp", scalar)
    if x.is_float:
        return _to_integer(x, target)
    return x.cast(("sext" if x.signed else "zext") if is_wider else "trunc", scalar)


def _has_f16c() -> bool:
    return "f16c" in target().processor.features


def _to_integer(x: Lanes, target: np.dtype) -> Lanes:
    """As on x86: NaN and whatever is out of range become the most negative int32 or int64."""
    bits = 32 if np.can_cast(target, np.int32) else 64
    limit = 2 ** (bits - 1)
    whole = where(abs(x) < limit, x.cast("fptosi", f"i{bits}"), -limit)
    if target == np.uint64:
        return where((x >= limit) & (x < 2 * limit), x.cast("fptoui", "i64"), whole)
    return whole.cast("trunc", scalar_type(target))


def _from_half(x: Lanes) -> Lanes:
    """Widen to float32, which has 13 more bits of fraction and a bias of 127 rather than 15."""
    bits = x.as_bits().cast("zext", "i32")
    magnitude = bits & (_HALF_SIGN - 1)
    aligned = magnitude << 13
    subnormal = magnitude.cast("sitofp", "float") * 2.0**-24
    special = aligned | subnormal.like(math.inf).as_bits()
    wide = where(magnitude >= _HALF_INFINITY, special, aligned + ((127 - 15) << 23))
    wide = where(magnitude < _HALF_SMALLEST_NORMAL, subnormal.as_bits(), wide)
    return (wide | ((bits & _HALF_SIGN) << 16)).as_float()


def _to_half(x: Lanes) -> Lanes:
    """Round a float64, which has 42 more bits of fraction and a bias of 1023, to nearest even."""
    size = abs(x)
    rebiased = size.as_bits() - ((1023 - 15) << 52)
    normal = (rebiased + ((1 << 41) - 1) + ((rebiased >> 42) & 1)) >> 42
    # The spacing of float64 at 2**28 is that of float16's subnormals, so the addition rounds.
    subnormal = (size + 2.0**28).as_bits()
    bits = where(size < 2.0**-14, subnormal, normal.intrinsic("umin", _HALF_INFINITY))
    bits = where(x.is_nan(), _HALF_NAN, bits) | ((x.as_bits() >> 48) & _HALF_SIGN)
    return bits.cast("trunc", "i16").as_float()
