"""Arithmetic and rounding. In a row, `t` is a tangent, `g` a cotangent and `z` the result."""

from __future__ import annotations

from typing import Any

import numpy as np

from ferrule import primitives as prims
from ferrule.core.array import Array
from ferrule.core.types import real_dtype
from ferrule.primitives.complex_functions import as_impl
from ferrule.primitives.elementwise import ANY, FLOAT, INEXACT, NUMBER, ORDERED, REAL, Elementwise
from ferrule.primitives.lengths import abs_tangent


def unchanged(t: Array, *others: Any) -> Array:
    return t


def _negated(t: Array, *others: Any) -> Array:
    return neg(t)


neg: Elementwise = Elementwise("neg", np.negative, NUMBER, _negated).linear(_negated)
add = Elementwise("add", np.add, ANY, unchanged, unchanged).linear(unchanged, unchanged)
sub = Elementwise("sub", np.subtract, NUMBER, unchanged, _negated).linear(unchanged, _negated)

# The sum of two derivatives. The sign of a zero means nothing there, so a compiler may skip zeros.
add_any = Elementwise("add_any", np.add, ANY, unchanged, unchanged).linear(unchanged, unchanged)

mul: Elementwise = Elementwise(
    "mul", np.multiply, ANY, lambda t, z, x, y: mul(t, y), lambda t, z, x, y: mul(x, t)
).linear(lambda g, x, y: mul(g, y), lambda g, x, y: mul(x, g), jointly=False)


def _divide(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    if x.dtype.kind != "c":
        return np.divide(x, y)
    try:
        with np.errstate(over="raise", under="raise"):
            return np.divide(x, y)
    except FloatingPointError:  # NumPy left the range, perhaps only on the way
        return as_impl("div", np.divide)(x, y)


div: Elementwise = Elementwise(
    "div",
    _divide,
    INEXACT,
    lambda t, z, x, y: div(t, y),
    lambda t, z, x, y: mul(t, neg(mul(z, div(1, y)))),
).linear(lambda g, x, y: div(g, y), None)

floor = Elementwise("floor", np.floor, FLOAT, None)
ceil = Elementwise("ceil", np.ceil, FLOAT, None)
trunc = Elementwise("trunc", np.trunc, FLOAT, None)
rint = Elementwise("round", np.rint, FLOAT, None)
floor_div = Elementwise("floor_div", np.floor_divide, REAL, None, None)
nextafter = Elementwise("nextafter", np.nextafter, FLOAT, unchanged, None)


def _remainder_slope(t: Array, z: Array, x: Array, y: Array) -> Array:
    return mul(t, rint(div(sub(z, x), y)))


mod = Elementwise("mod", np.remainder, REAL, unchanged, _remainder_slope)
rem = Elementwise("rem", np.fmod, REAL, unchanged, _remainder_slope)


def _sign_slope(t: Array, z: Array, x: Array) -> Array | None:
    if x.dtype.kind != "c":
        return None
    turn = div(prims.imag(mul(t, prims.conj(z))), absolute(x))
    return mul(prims.convert(turn, x.dtype), mul(z, 1j))


sign = Elementwise("sign", as_impl("sign", np.sign), NUMBER, _sign_slope)
absolute = Elementwise("abs", np.abs, NUMBER, lambda t, z, x: abs_tangent(t, x), result=real_dtype)
copysign: Elementwise = Elementwise(
    "copysign", np.copysign, FLOAT, lambda t, z, x, y: mul(abs_tangent(t, x), copysign(1, y)), None
)


def _unless_beaten(t: Array, beaten: Array, x: Array, y: Array) -> Array:
    """A tie shares the slope equally. The loser is cut off by `select`, and so cannot poison."""
    share = prims.select(prims.eq(x, y), prims.scalar(0.5, t.dtype), 1)
    return prims.select(beaten, 0, mul(t, share), local=True)


maximum = Elementwise(
    "max",
    np.maximum,
    ORDERED,
    lambda t, z, x, y: _unless_beaten(t, prims.lt(x, y), x, y),
    lambda t, z, x, y: _unless_beaten(t, prims.lt(y, x), x, y),
)
minimum = Elementwise(
    "min",
    np.minimum,
    ORDERED,
    lambda t, z, x, y: _unless_beaten(t, prims.gt(x, y), x, y),
    lambda t, z, x, y: _unless_beaten(t, prims.gt(y, x), x, y),
)


def _integer_pow(x: np.ndarray, *, y: int) -> np.ndarray:
    if y < 0 and x.dtype.kind in "iu":
        return _power(x, np.array(y))
    return x**y


def _integer_pow_slope(t: Array, z: Array, x: Array, *, y: int) -> Array | None:
    if y == 0:
        return None
    return mul(t, mul(y, x if y == 2 else integer_pow(x, y=y - 1)))


def _power(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    if x.dtype.kind != "i":
        # A scalar exponent would take NumPy's shortcuts, which differ at -0 and -inf.
        return np.power(x, np.array(np.broadcast_to(y, np.broadcast_shapes(x.shape, y.shape))))
    # As in lax.pow, a negative power is truncated; `numpy.power` checks for one first.
    whole = np.power(x, np.where(y < 0, y & 1, y).astype(x.dtype))
    return np.where((y < 0) & (np.abs(x) != 1), 0, whole)


def _pow_base_slope(t: Array, z: Array, x: Array, y: Array) -> Array:
    # x**0 is flat at 0, where the plain formula gives 0 * inf.
    flat = prims.bitwise_and(prims.eq(x, 0), prims.eq(y, 0))
    return mul(t, mul(y, power(x, prims.select(flat, 0, sub(y, 1)))))


def _pow_exponent_slope(t: Array, z: Array, x: Array, y: Array) -> Array:
    return mul(t, mul(z, prims.log(prims.select(prims.eq(z, 0), 1, x))))


integer_pow = Elementwise("integer_pow", _integer_pow, NUMBER, _integer_pow_slope)
power = Elementwise("pow", _power, NUMBER, _pow_base_slope, _pow_exponent_slope)
