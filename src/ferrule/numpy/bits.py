"""Functions that look at how numbers are stored: divisors, bits and exponents."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import DTypeLike

from ferrule import primitives as prims
from ferrule.core.array import Array, ArrayLike
from ferrule.core.source import located
from ferrule.core.types import BOOL, INDEX, as_dtype, is_inexact, real_dtype
from ferrule.numpy.arguments import numpy_function, require_choice
from ferrule.numpy.conversion import as_operand, cast, to_array
from ferrule.numpy.joining import stack
from ferrule.numpy.promotion import FLOAT64
from ferrule.numpy.reductions import sum
from ferrule.numpy.shapes import along, moveaxis
from ferrule.numpy.ufuncs import binary, elementwise, prepare, unary
from ferrule.primitives.checks import shape_error

_UINT8, _UINT64, _INT32 = np.dtype(np.uint8), np.dtype(np.uint64), np.dtype(np.int32)
_MANTISSA_BITS, _EXPONENT_BIAS = 52, 1023

_gcd = prims.Elementwise("gcd", np.gcd, "iu", None, None)


def _lcm(x: Array, y: Array) -> Array:
    return prims.mul(prims.floor_div(prims.absolute(x), _gcd(x, y)), prims.absolute(y))


def _bitwise_count(x: Array) -> Array:
    # Neighbouring counts are added in fields of 2, 4 and 8 bits; a product then sums the bytes.
    wide = cast(x, _UINT64)
    counts = prims.select(prims.lt(x, 0), prims.neg(wide), wide) if x.dtype.kind == "i" else wide
    for width in (1, 2, 4):
        fields = (2**64 - 1) // (2**width + 1)
        upper = prims.bitwise_and(prims.shift_right(counts, width), fields)
        counts = prims.add(prims.bitwise_and(counts, fields), upper)
    return cast(prims.shift_right(prims.mul(counts, (2**64 - 1) // 255), 56), _UINT8)


def _spacing(x: Array) -> Array:
    x = prims.stop_gradient(x)
    away = prims.select(prims.lt(x, 0), prims.scalar(-math.inf, x.dtype), math.inf)
    return prims.sub(prims.nextafter(x, away), x)


gcd = binary(np.gcd, _gcd)
lcm = binary(np.lcm, _lcm)
bitwise_count = unary(np.bitwise_count, _bitwise_count)
spacing = unary(np.spacing, _spacing)


def _scaled(x: Array, exponent: Array) -> Array:
    """`x * 2**exponent` in float64, in two steps, since the power itself may be out of range."""
    half = prims.shift_right(exponent, 1)
    for part in (half, prims.sub(exponent, half)):
        bits = prims.shift_left(prims.add(part, _EXPONENT_BIAS), _MANTISSA_BITS)
        x = prims.mul(x, prims.bitcast(bits, FLOAT64))
    return x


def _exponent(x: Array) -> Array:
    """The power of two that brings a float64 into [0.5, 1); 0 where there is none."""
    size = prims.absolute(prims.stop_gradient(x))
    small = prims.lt(size, 1)  # scaled up first, so that no subnormal is left
    bits = prims.bitcast(prims.select(small, prims.mul(size, 2.0**64), size), INDEX)
    bias = prims.select(small, _EXPONENT_BIAS + 63, _EXPONENT_BIAS - 1)
    exponent = prims.sub(prims.shift_right(bits, _MANTISSA_BITS), bias)
    return prims.select(prims.bitwise_and(prims.is_finite(size), prims.gt(size, 0)), exponent, 0)


@elementwise
def frexp(x: ArrayLike, /) -> tuple[Array, Array]:
    """The mantissa, of magnitude in [0.5, 1), and the exponent: `x = mantissa * 2**exponent`."""
    (x,) = prepare(np.frexp, as_operand(x))
    wide = cast(x, FLOAT64)
    exponent = _exponent(wide)
    return cast(_scaled(wide, prims.neg(exponent)), x.dtype), cast(exponent, _INT32)


def _ldexp(x: Array, power: Array) -> Array:
    # Starting from the mantissa, only the last multiplication rounds.
    wide, limit = cast(x, FLOAT64), 2 * (_EXPONENT_BIAS - 1)
    exponent = _exponent(wide)
    power = prims.maximum(prims.minimum(cast(power, INDEX), 2 * limit), -2 * limit)
    total = prims.maximum(prims.minimum(prims.add(exponent, power), limit), -limit)
    return cast(_scaled(_scaled(wide, prims.neg(exponent)), total), x.dtype)


ldexp = binary(np.ldexp, _ldexp)


def _bit_places(name: str, bitorder: str) -> np.ndarray:
    require_choice(name, "bitorder", bitorder, ("big", "little"))
    return np.arange(8, dtype=_UINT8)[:: -1 if bitorder == "big" else 1]


@numpy_function
def packbits(a: ArrayLike, /, axis: int | None = None, bitorder: str = "big") -> Array:
    """Each eight truth values along `axis` as one byte, the last one filled with zeros."""
    x, axis = along(a, axis)
    if is_inexact(x.dtype):
        raise TypeError(
            located(f"packbits takes booleans or integers, not {x.dtype}. Compare first.")
        )
    bits = cast(cast(moveaxis(x, axis, -1), BOOL), _UINT8)
    lines, count = bits.shape[:-1], (bits.shape[-1] + 7) // 8
    bits = prims.update_slice(prims.full((*lines, 8 * count), 0, _UINT8), bits, [0] * x.ndim)
    placed = prims.reshape(bits, (*lines, count, 8)) << _bit_places("packbits", bitorder)
    return moveaxis(sum(placed, -1, _UINT8), -1, axis)


@numpy_function
def unpackbits(
    a: ArrayLike, /, axis: int | None = None, count: int | None = None, bitorder: str = "big"
) -> Array:
    """Each byte along `axis` as eight zeros and ones, cut or filled to `count`."""
    x, axis = along(a, axis)
    if x.dtype != _UINT8:
        raise TypeError(located(f"unpackbits takes uint8, not {x.dtype}. Use astype()."))
    bits = (moveaxis(x, axis, -1)[..., None] >> _bit_places("unpackbits", bitorder)) & 1
    lines = bits.shape[:-2]
    bits = prims.reshape(bits, (*lines, 8 * x.shape[axis]))[..., :count]
    if count is not None and count > 0:
        bits = prims.update_slice(prims.full((*lines, count), 0, _UINT8), bits, [0] * x.ndim)
    return moveaxis(bits, -1, axis)


@numpy_function
def view(x: ArrayLike, dtype: DTypeLike | None = None) -> Array:
    """The bytes of `x` read as `dtype`; the last axis changes length if their widths differ."""
    x = to_array(x)
    if (dtype := x.dtype if dtype is None else as_dtype(dtype)) == x.dtype:
        return x
    if dtype.itemsize == x.dtype.itemsize and {dtype.kind, x.dtype.kind} <= set("iuf"):
        return prims.bitcast(x, dtype)
    if not x.shape or (x.shape[-1] * x.dtype.itemsize) % dtype.itemsize != 0:
        raise shape_error(f"{x.type} cannot be read as {dtype}. Give it a last axis that divides.")
    if x.dtype.kind == "c":
        parts = stack([prims.real(x), prims.imag(x)], -1)
        return view(prims.reshape(parts, (*x.shape[:-1], 2 * x.shape[-1])), dtype)
    if dtype.kind == "c":
        pairs = view(x, real_dtype(dtype))
        return prims.make_complex(pairs[..., ::2], pairs[..., 1::2])
    if x.dtype == BOOL:
        return view(cast(x, _UINT8), dtype)
    if dtype == BOOL:
        return cast(view(x, _UINT8), BOOL)
    # Little-endian: the first of the narrow items is the lowest part of the wide one.
    shape = (*x.shape[:-1], x.shape[-1] * x.dtype.itemsize // dtype.itemsize)
    source, target = np.dtype(f"u{x.dtype.itemsize}"), np.dtype(f"u{dtype.itemsize}")
    wide, narrow = sorted((source, target), key=lambda each: -each.itemsize)
    shifts = np.arange(0, 8 * wide.itemsize, 8 * narrow.itemsize, dtype=wide)
    bits = prims.bitcast(x, source)
    if source == wide:
        bits = prims.reshape(cast(bits[..., None] >> shifts, target), shape)
    else:
        bits = (prims.reshape(bits, (*shape, len(shifts))) << shifts).sum(-1, target)
    return prims.bitcast(bits, dtype)
