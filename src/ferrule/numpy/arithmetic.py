"""Elementwise arithmetic, rounding and the parts of complex numbers."""

from __future__ import annotations

import builtins
import functools
import math

import numpy as np

from ferrule import primitives as prims
from ferrule.core.array import Array, ArrayLike, is_python_scalar
from ferrule.core.source import located
from ferrule.core.types import real_dtype
from ferrule.numpy import complex_order
from ferrule.numpy.arguments import as_integer, numpy_function
from ferrule.numpy.conversion import as_operand, cast, to_array
from ferrule.numpy.promotion import FLOAT64, align, precision_of, promote, ufunc_dtypes
from ferrule.numpy.python_integers import keeping_large_integers
from ferrule.numpy.ufuncs import binary, binary_ufunc, elementwise, only_for, prepare, unary
from ferrule.primitives.value_checks import checked
from ferrule.transforms.origins import range_of

# Repeated multiplication loses a little accuracy with each step, so higher powers use pow.
_LARGEST_MULTIPLIED_POWER = 64

add = binary(np.add, prims.add)
subtract = binary(np.subtract, prims.sub)
multiply = binary(np.multiply, prims.mul)
divide = binary(np.divide, prims.div)
floor_divide = binary(np.floor_divide, prims.floor_div)
remainder = binary(np.remainder, prims.mod)
fmod = binary(np.fmod, prims.rem)
negative = unary(np.negative, prims.neg)
positive = unary(np.positive, lambda x: x)
absolute = unary(np.absolute, only_for("ifc", prims.absolute))
fabs = unary(np.fabs, prims.absolute)
sign = unary(np.sign, prims.sign)
copysign = binary(np.copysign, prims.copysign)
nextafter = binary(np.nextafter, prims.nextafter)
square = unary(np.square, lambda x: prims.integer_pow(x, y=2))
float_power = binary(np.float_power, prims.power)
maximum = binary(np.maximum, complex_order.maximum)
minimum = binary(np.minimum, complex_order.minimum)
floor = unary(np.floor, only_for("f", prims.floor))
ceil = unary(np.ceil, only_for("f", prims.ceil))
trunc = unary(np.trunc, only_for("f", prims.trunc))
conjugate = unary(np.conjugate, only_for("c", prims.conj))


def _rint(x: Array) -> Array:
    if x.dtype.kind == "c":
        return prims.make_complex(prims.rint(prims.real(x)), prims.rint(prims.imag(x)))
    return prims.rint(x)


def _reciprocal(x: Array) -> Array:
    return (
        prims.div(1, x)
        if x.dtype.kind in "fc"
        else prims.select(prims.eq(prims.absolute(x), 1), x, 0)
    )


def _heaviside(x: Array, at_zero: Array) -> Array:
    return prims.select(prims.eq(x, 0), at_zero, prims.maximum(prims.sign(x), 0))


def _unless_nan(x: Array, otherwise: Array) -> Array:
    return prims.select(prims.ne(x, x), otherwise, x)


rint = unary(np.rint, _rint)
reciprocal = unary(np.reciprocal, _reciprocal)
heaviside = binary(np.heaviside, _heaviside)
fmax = binary(np.fmax, lambda x, y: complex_order.maximum(_unless_nan(x, y), _unless_nan(y, x)))
fmin = binary(np.fmin, lambda x, y: complex_order.minimum(_unless_nan(x, y), _unless_nan(y, x)))


@binary_ufunc
@functools.partial(keeping_large_integers, np.power)
def power(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 ** x2`. A whole-number Python exponent multiplies, and 0.5 takes the square root."""
    base, exponent = as_operand(x1), as_operand(x2)
    if is_python_scalar(exponent) and not isinstance(exponent, complex):
        dtype, _ = ufunc_dtypes(np.power, precision_of(base), precision_of(exponent))
        if exponent == 0.5:
            return prims.sqrt(cast(base, dtype))
        allowed = exponent >= 0 or dtype.kind in "fc"
        if allowed and abs(exponent) <= _LARGEST_MULTIPLIED_POWER and exponent == int(exponent):
            return prims.integer_pow(cast(base, dtype), y=int(exponent))
    base, exponent = prepare(np.power, base, exponent)
    if base.dtype.kind == "i" and (exponent.shape or range_of(exponent)[0] < 0):
        message = "an integer to a negative power is not an integer. Make the base a float."
        exponent = checked(lambda y: prims.ge(y, 0), message, exponent)
    return prims.power(*align([base, exponent]))


@elementwise
def divmod(x1: ArrayLike, x2: ArrayLike, /) -> tuple[Array, Array]:
    """`(x1 // x2, x1 % x2)`."""
    return floor_divide(x1, x2), remainder(x1, x2)


@elementwise
def modf(x: ArrayLike, /) -> tuple[Array, Array]:
    """The fractional and whole parts, each with the sign of `x`."""
    (x,) = prepare(np.modf, as_operand(x))
    whole = prims.trunc(x)
    fraction = prims.select(prims.eq(prims.absolute(x), math.inf), 0, prims.sub(x, whole))
    return prims.select(prims.eq(fraction, 0), _signed_zero(fraction, x), fraction), whole


def _signed_zero(zero: Array, like: Array) -> Array:
    """`zero` with the sign of `like`, keeping the derivative of `zero`."""
    constant = prims.stop_gradient(zero)
    return prims.sub(prims.copysign(constant, like), prims.sub(constant, zero))


@numpy_function
def round(a: ArrayLike, decimals: int = 0, out: None = None) -> Array:
    """`a` rounded to `decimals` places; a half goes to the even neighbour."""
    x, decimals = to_array(a), as_integer(decimals, "decimals")
    if x.dtype.kind in "iu":
        return x if decimals >= 0 else cast(round(cast(x, FLOAT64), decimals), x.dtype)
    if decimals == 0:
        return rint(x)
    if x.dtype.kind == "c":
        return prims.make_complex(round(prims.real(x), decimals), round(prims.imag(x), decimals))
    scale = 10.0 ** builtins.min(abs(decimals), 308)
    if decimals > 0:
        return divide(rint(multiply(x, scale)), scale)
    return multiply(rint(divide(x, scale)), scale)


@numpy_function
def fix(x: ArrayLike, out: None = None) -> Array:
    """`x` rounded towards zero."""
    return trunc(x)


@numpy_function
def clip(
    a: ArrayLike,
    min: ArrayLike | None = None,
    max: ArrayLike | None = None,
    out: None = None,
    *,
    a_min: ArrayLike | None = None,
    a_max: ArrayLike | None = None,
) -> Array:
    """`a` held between two bounds, either of which may be None."""
    if (a_min is not None and min is not None) or (a_max is not None and max is not None):
        raise ValueError(
            located("clip was given a bound twice. Use a_min and a_max, or min and max.")
        )
    x = to_array(a)
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    if x.dtype.kind in "iu":  # a Python bound beyond the dtype's range holds nothing back
        limits = np.iinfo(x.dtype)
        low = None if isinstance(low, int) and low <= limits.min else low
        high = None if isinstance(high, int) and high >= limits.max else high
    x, *bounds = promote(x, *(bound for bound in (low, high) if bound is not None))
    if low is not None:
        x = maximum(x, bounds[0])
    return x if high is None else minimum(x, bounds[-1])


@numpy_function
def real(val: ArrayLike) -> Array:
    """The real part."""
    x = to_array(val)
    return prims.real(x) if x.dtype.kind == "c" else x


@numpy_function
def imag(val: ArrayLike) -> Array:
    """The imaginary part."""
    x = to_array(val)
    return prims.imag(x) if x.dtype.kind == "c" else prims.zeros_like(x)


def squared_magnitude(x: Array) -> Array:
    """`abs(x) ** 2`, smooth at zero."""
    if x.dtype.kind == "c":
        return prims.add(squared_magnitude(prims.real(x)), squared_magnitude(prims.imag(x)))
    return prims.integer_pow(x, y=2)


@numpy_function
def nan_to_num(
    x: ArrayLike,
    copy: bool = True,
    nan: ArrayLike = 0.0,
    posinf: ArrayLike | None = None,
    neginf: ArrayLike | None = None,
) -> Array:
    """`x` with NaN replaced, and infinities too: by default, by the largest finite values."""
    if not copy:
        raise ValueError(located("arrays are immutable. Drop copy=False and use the result."))
    x = to_array(x)
    if x.dtype.kind == "c":
        parts = (nan_to_num(part, True, nan, posinf, neginf) for part in (real(x), imag(x)))
        return prims.make_complex(*parts)
    if x.dtype.kind != "f":
        return x
    largest = float(np.finfo(real_dtype(x.dtype)).max)
    result = x
    for found, replacement in (
        (prims.ne(x, x), nan),
        (prims.eq(x, math.inf), largest if posinf is None else posinf),
        (prims.eq(x, -math.inf), -largest if neginf is None else neginf),
    ):
        result = prims.select(*align([found, cast(replacement, x.dtype), result]))
    return result
