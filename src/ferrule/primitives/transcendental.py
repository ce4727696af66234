"""Roots, exponentials, logarithms and trigonometry. A row gives the derivative at `z = f(x)`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from ferrule import primitives as prims
from ferrule.core.array import Array
from ferrule.primitives.arithmetic import add, div, mul, neg, sub
from ferrule.primitives.complex_functions import as_impl
from ferrule.primitives.elementwise import FLOAT, INEXACT, Composite, Elementwise
from ferrule.primitives.lengths import hypot_tangent

# (result, operand) -> the derivative there
Derivative: TypeAlias = Callable[[Array, Array], Array]


def _function(
    name: str, impl: Callable[..., Any], derivative: Derivative, kinds: str = INEXACT
) -> Elementwise:
    return Elementwise(name, impl, kinds, lambda t, z, x: mul(t, derivative(z, x)))


def _logistic(x: np.ndarray) -> np.ndarray:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


# --- Derivatives that are operations of their own. Each formula keeps its digits where the function
# levels off or has a branch point, but differentiated as written it would cancel near 0.


def _derivative(name: str, formula: Callable[[Array], Array], second: Derivative) -> Elementwise:
    return Composite(name, formula, INEXACT, lambda t, z, x: mul(t, second(z, x)))


def _plus(x: Array, offset: int) -> Array:
    """`x + offset`, keeping the sign of a zero imaginary part, which names the side of a cut."""
    if x.dtype.kind != "c":
        return add(x, offset)
    return prims.make_complex(add(prims.real(x), offset), prims.imag(x))


def _times_i(z: Array) -> Array:
    return prims.make_complex(neg(prims.imag(z)), prims.real(z))


def _sech_squared(x: Array) -> Array:
    far = exp(prims.select(prims.lt(prims.real(x), 0), x, neg(x)))  # where cosh would overflow
    sech = prims.select(prims.gt(prims.absolute(prims.real(x)), 20), add(far, far), div(1, cosh(x)))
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
    decay = exp(neg(prims.absolute(x)))
    return div(decay, prims.integer_pow(add(1, decay), y=2))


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

sqrt: Elementwise = _function("sqrt", np.sqrt, lambda z, x: mul(0.5, div(1, z)))
cbrt = _function("cbrt", np.cbrt, lambda z, x: div(1 / 3, mul(z, z)), FLOAT)
exp: Elementwise = _function("exp", np.exp, lambda z, x: z)
exp2 = _function("exp2", np.exp2, lambda z, x: mul(z, math.log(2)))
expm1 = _function("expm1", as_impl("expm1", np.expm1), lambda z, x: exp(x))
log = Elementwise("log", np.log, INEXACT, lambda t, z, x: div(t, x))
log2 = _function("log2", np.log2, lambda z, x: div(1 / math.log(2), x))
log10 = _function("log10", np.log10, lambda z, x: div(1 / math.log(10), x))
log1p = Elementwise("log1p", as_impl("log1p", np.log1p), INEXACT, lambda t, z, x: div(t, add(1, x)))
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


def _over_squared_length(side: Array, x: Array, y: Array) -> Array:
    length = hypot(x, y)
    return mul(div(side, length), div(1, length))  # XLA would merge two divisors, and overflow


hypot: Elementwise = Elementwise("hypot", np.hypot, FLOAT, None, None)
hypot.def_jvp(lambda sides, t: (hypot(*sides), hypot_tangent(sides, t)), symbolic_zeros=True)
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
    gap = prims.select(prims.is_finite(gap), gap, prims.stop_gradient(gap), local=True)
    return prims.select(prims.eq(x, -math.inf), 0, mul(t, logistic(gap)))


logaddexp = Elementwise(
    "logaddexp",
    np.logaddexp,
    FLOAT,
    lambda t, z, x, y: _logaddexp_term(t, x, y),
    lambda t, z, x, y: _logaddexp_term(t, y, x),
)
