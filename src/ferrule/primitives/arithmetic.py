"""Arithmetic and rounding. In a row, `t` is a tangent, `g` a cotangent and `z` the result."""

from __future__ import annotations

import numpy as np

from ferrule.core.array import Array
from ferrule.primitives.checks import ANY, FLOAT, INEXACT, NUMBER, ORDERED, REAL
from ferrule.primitives.elementwise import Elementwise, scalar, unchanged
from ferrule.primitives.logic import eq, gt, lt, select


def _negated(t: Array, *others: object) -> Array:
    return neg(t)


neg: Elementwise = Elementwise("neg", np.negative, NUMBER, _negated).linear(_negated)
add = Elementwise("add", np.add, ANY, unchanged, unchanged).linear(unchanged, unchanged)
sub = Elementwise("sub", np.subtract, NUMBER, unchanged, _negated).linear(unchanged, _negated)

mul: Elementwise = Elementwise(
    "mul", np.multiply, ANY, lambda t, z, x, y: mul(t, y), lambda t, z, x, y: mul(x, t)
).linear(lambda g, x, y: mul(g, y), lambda g, x, y: mul(x, g), jointly=False)


def numpy_ldexp(x: np.ndarray, power: np.ndarray) -> np.ndarray:
    """`x * 2**power`, for complex numbers too."""
    if x.dtype.kind != "c":
        return np.ldexp(x, power)
    result = np.empty(x.shape or power.shape, x.dtype)
    result.real, result.imag = np.ldexp(x.real, power), np.ldexp(x.imag, power)
    return result


def _divide(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    if x.dtype.kind != "c":
        return np.divide(x, y)
    try:
        with np.errstate(over="raise", under="raise"):
            return np.divide(x, y)
    except FloatingPointError:  # NumPy left the range, perhaps only on the way
        # Scale both alike: up if there is room, and down if a sum of parts could overflow.
        limits, size = np.finfo(x.dtype), abs(x.real) + abs(x.imag) + abs(y.real) + abs(y.imag)
        up, top = limits.nmant + 3, limits.max / 16
        power = np.select([size < np.ldexp(top, -up), size > top], [up, -4])
        return np.divide(numpy_ldexp(x, power), numpy_ldexp(y, power))


div: Elementwise = Elementwise(
    "div",
    _divide,
    INEXACT,
    lambda t, z, x, y: div(t, y),
    lambda t, z, x, y: mul(t, neg(mul(z, div(1, y)))),
).linear(lambda g, x, y: div(g, y), None)

sqrt = Elementwise("sqrt", np.sqrt, INEXACT, lambda t, z, x: mul(t, mul(0.5, div(1, z))))

floor = Elementwise("floor", np.floor, FLOAT, None)
ceil = Elementwise("ceil", np.ceil, FLOAT, None)
trunc = Elementwise("trunc", np.trunc, FLOAT, None)
rint = Elementwise("round", np.rint, FLOAT, None)
floor_div = Elementwise("floor_div", np.floor_divide, REAL, None, None)
nextafter = Elementwise("nextafter", np.nextafter, FLOAT, unchanged, None)


def _remainder_tangent(t: Array, z: Array, x: Array, y: Array) -> Array:
    return mul(t, rint(div(sub(z, x), y)))


mod = Elementwise("mod", np.remainder, REAL, unchanged, _remainder_tangent)
rem = Elementwise("rem", np.fmod, REAL, unchanged, _remainder_tangent)


def _unless_beaten(t: Array, beaten: Array, x: Array, y: Array) -> Array:
    """Tied operands count half each. `select` cuts the loser off, even if its tangent is NaN."""
    weight = select(eq(x, y), scalar(0.5, t.dtype), 1)
    return select(beaten, 0, mul(t, weight), local=True)


maximum = Elementwise(
    "max",
    np.maximum,
    ORDERED,
    lambda t, z, x, y: _unless_beaten(t, lt(x, y), x, y),
    lambda t, z, x, y: _unless_beaten(t, lt(y, x), x, y),
)
minimum = Elementwise(
    "min",
    np.minimum,
    ORDERED,
    lambda t, z, x, y: _unless_beaten(t, gt(x, y), x, y),
    lambda t, z, x, y: _unless_beaten(t, gt(y, x), x, y),
)


def _integer_pow(x: np.ndarray, *, y: int) -> np.ndarray:
    if y < 0 and x.dtype.kind in "iu":
        return numpy_power(x, np.array(y))
    return x**y


def _integer_pow_tangent(t: Array, z: Array, x: Array, *, y: int) -> Array | None:
    if y == 0:
        return None
    return mul(t, mul(y, x if y == 2 else integer_pow(x, y=y - 1)))


def numpy_power(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    if x.dtype.kind != "i":
        # A scalar exponent would take NumPy's shortcuts, which differ at -0 and -inf.
        return np.power(x, np.array(np.broadcast_to(y, np.broadcast_shapes(x.shape, y.shape))))
    # As in lax.pow, a negative power is truncated; `numpy.power` checks for one first.
    whole = np.power(x, np.where(y < 0, y & 1, y).astype(x.dtype))
    return np.where((y < 0) & (np.abs(x) != 1), 0, whole)


integer_pow = Elementwise("integer_pow", _integer_pow, NUMBER, _integer_pow_tangent)
