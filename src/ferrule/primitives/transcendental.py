"""Powers, exponentials, logarithms and trigonometry. A row gives the derivative at `z = f(x)`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import numpy as np

from ferrule.core.array import Array
from ferrule.primitives.arithmetic import add, div, integer_pow, mul, neg, numpy_power, sqrt, sub
from ferrule.primitives.checks import FLOAT, INEXACT, NUMBER
from ferrule.primitives.conversion import imag, make_complex
from ferrule.primitives.elementwise import Composite, Elementwise, real
from ferrule.primitives.lengths import absolute, hypot
from ferrule.primitives.logic import bitwise_and, eq, gt, is_finite, lt, select, stop_gradient

# (result, operand) -> the derivative there
Derivative: TypeAlias = Callable[[Array, Array], Array]
Values = TypeVar("Values", Array, np.ndarray)


def _function(
    name: str, impl: Callable[..., Any], derivative: Derivative, kinds: str = INEXACT
) -> Elementwise:
    return Elementwise(name, impl, kinds, lambda t, z, x: mul(t, derivative(z, x)))


def _logistic(x: np.ndarray) -> np.ndarray:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def _expm1(x: np.ndarray) -> np.ndarray:
    if x.dtype.kind != "c":
        return np.expm1(x)
    return np.where(abs(x.real) < 1, np.expm1(x), np.exp(x) - 1)  # NumPy's overflows on the way


def _log1p(x: np.ndarray) -> np.ndarray:
    if x.dtype.kind != "c":
        return np.log1p(x)
    # NumPy's rounds `1 + x`, and so loses the real part where the modulus of that is near 1.
    result = np.array(x)
    result.real += 1
    is_near_one = abs(abs(result) - 1.06) < 0.35
    np.log(result, out=result)
    sizes = abs(x.real), abs(x.imag)
    squares = plus_squares(2 * x.real, np.maximum(*sizes), np.minimum(*sizes))
    np.copyto(result.real, np.log1p(squares) / 2, where=is_near_one)
    return result


def plus_squares(total: Values, larger: Values, smaller: Values) -> Values:
    """`total + larger**2 + smaller**2`. Only squares of half the digits cancel, which are exact."""
    splitter = 2.0 ** (np.finfo(larger.dtype).nmant // 2 + 1) + 1
    rests = []
    for x in (larger, smaller):
        raised = x * splitter
        head = raised - (raised - x)
        total = total + head * head
        rests.append((x - head) * (x + head))
    return total + (rests[0] + rests[1])


# --- Derivatives that are operations of their own. Each formula keeps its digits where the function
# levels off or has a branch point, but differentiated as written it would cancel near 0.


def _derivative(name: str, formula: Callable[[Array], Array], second: Derivative) -> Elementwise:
    return Composite(name, formula, INEXACT, lambda t, z, x: mul(t, second(z, x)))


def _plus(x: Array, offset: int) -> Array:
    """`x + offset`, keeping the sign of a zero imaginary part, which names the side of a cut."""
    if x.dtype.kind != "c":
        return add(x, offset)
    return make_complex(add(real(x), offset), imag(x))


def _times_i(z: Array) -> Array:
    return make_complex(neg(imag(z)), real(z))


def _sech_squared(x: Array) -> Array:
    far = exp(select(lt(real(x), 0), x, neg(x)))  # where cosh would overflow
    sech = select(gt(absolute(real(x)), 20), add(far, far), div(1, cosh(x)))
    return mul(sech, sech)


def _asin_derivative(x: Array) -> Array:
    if x.dtype.kind != "c":
        return div(1, sqrt(mul(sub(1, x), add(1, x))))
    return div(div(1, sqrt(_plus(neg(x), 1))), sqrt(_plus(x, 1)))


def _acosh_derivative(x: Array) -> Array:
    return div(div(1, sqrt(_plus(x, -1))), sqrt(_plus(x, 1)))


def _atanh_derivative(x: Array) -> Array:
    return div(div(1, sub(1, x)), add(1, x))


def _times_cube(z: Array, x: Array) -> Array:
    return mul(mul(mul(x, z), z), z)


def _tanh_curvature(z: Array, x: Array) -> Array:
    return mul(mul(tanh(x), -2), z)


def _logistic_derivative(x: Array) -> Array:
    decay = exp(neg(absolute(x)))
    return div(decay, integer_pow(add(1, decay), y=2))


logistic_derivative = _derivative(
    "logistic_derivative", _logistic_derivative, lambda z, x: mul(neg(tanh(mul(x, 0.5))), z)
)
tanh_derivative = _derivative(
    "tanh_derivative", lambda x: mul(_logistic_derivative(mul(x, 2)), 4), _tanh_curvature
)
sech_squared = _derivative("sech_squared", _sech_squared, _tanh_curvature)  # of a complex number
asin_derivative = _derivative("asin_derivative", _asin_derivative, _times_cube)
acosh_derivative = _derivative(
    "acosh_derivative", _acosh_derivative, lambda z, x: neg(_times_cube(z, x))
)
atanh_derivative = _derivative(
    "atanh_derivative", _atanh_derivative, lambda z, x: mul(mul(mul(x, z), z), 2)
)
atan_derivative = _derivative(
    "atan_derivative",
    lambda x: _atanh_derivative(_times_i(x)) if x.dtype.kind == "c" else div(1, add(1, mul(x, x))),
    lambda z, x: mul(mul(mul(x, z), z), -2),
)


def _tan_derivative(z: Array, x: Array) -> Array:
    return sech_squared(_times_i(x)) if x.dtype.kind == "c" else add(1, mul(z, z))


def _tanh_derivative(z: Array, x: Array) -> Array:
    return sech_squared(x) if x.dtype.kind == "c" else tanh_derivative(x)


def _asinh_derivative(z: Array, x: Array) -> Array:
    return asin_derivative(_times_i(x)) if x.dtype.kind == "c" else div(1, hypot(x, 1))


# --- The functions

cbrt = _function("cbrt", np.cbrt, lambda z, x: div(1 / 3, mul(z, z)), FLOAT)
exp: Elementwise = _function("exp", np.exp, lambda z, x: z)
exp2 = _function("exp2", np.exp2, lambda z, x: mul(z, math.log(2)))
expm1 = _function("expm1", _expm1, lambda z, x: exp(x))
log = Elementwise("log", np.log, INEXACT, lambda t, z, x: div(t, x))
log2 = _function("log2", np.log2, lambda z, x: div(1 / math.log(2), x))
log10 = _function("log10", np.log10, lambda z, x: div(1 / math.log(10), x))
log1p = Elementwise("log1p", _log1p, INEXACT, lambda t, z, x: div(t, add(1, x)))
logistic = _function("logistic", _logistic, lambda z, x: logistic_derivative(x), FLOAT)

sin: Elementwise = _function("sin", np.sin, lambda z, x: cos(x))
cos: Elementwise = _function("cos", np.cos, lambda z, x: neg(sin(x)))
tan = _function("tan", np.tan, _tan_derivative)
asin = _function("asin", np.arcsin, lambda z, x: asin_derivative(x))
acos = _function("acos", np.arccos, lambda z, x: neg(asin_derivative(x)))
atan = _function("atan", np.arctan, lambda z, x: atan_derivative(x))

sinh: Elementwise = _function("sinh", np.sinh, lambda z, x: cosh(x))
cosh: Elementwise = _function("cosh", np.cosh, lambda z, x: sinh(x))
tanh: Elementwise = _function("tanh", np.tanh, _tanh_derivative)
asinh = _function("asinh", np.arcsinh, _asinh_derivative)
acosh = _function("acosh", np.arccosh, lambda z, x: acosh_derivative(x))
atanh = _function("atanh", np.arctanh, lambda z, x: atanh_derivative(x))


def _pow_base_tangent(t: Array, z: Array, x: Array, y: Array) -> Array:
    # x**0 is flat at 0, where the plain formula gives 0 * inf.
    flat = bitwise_and(eq(x, 0), eq(y, 0))
    return mul(t, mul(y, power(x, select(flat, 0, sub(y, 1)))))


def _pow_exponent_tangent(t: Array, z: Array, x: Array, y: Array) -> Array:
    return mul(t, mul(z, log(select(eq(z, 0), 1, x))))


power = Elementwise("pow", numpy_power, NUMBER, _pow_base_tangent, _pow_exponent_tangent)


def _over_squared_length(side: Array, x: Array, y: Array) -> Array:
    length = hypot(x, y)
    return mul(div(side, length), div(1, length))  # XLA would merge two divisors, and overflow


atan2 = Elementwise(
    "atan2",
    np.arctan2,
    FLOAT,
    lambda t, z, y, x: mul(t, _over_squared_length(x, x, y)),
    lambda t, z, y, x: mul(t, _over_squared_length(neg(y), x, y)),
)


def _logaddexp_term(t: Array, x: Array, other: Array) -> Array:
    """An operand of -inf is cut off by `select`, since its own tangent may not be finite."""
    gap = sub(x, other)
    gap = select(is_finite(gap), gap, stop_gradient(gap), local=True)
    return select(eq(x, -math.inf), 0, mul(t, logistic(gap)))


logaddexp = Elementwise(
    "logaddexp",
    np.logaddexp,
    FLOAT,
    lambda t, z, x, y: _logaddexp_term(t, x, y),
    lambda t, z, x, y: _logaddexp_term(t, y, x),
)
