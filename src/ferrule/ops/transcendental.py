"""Roots, exponentials, logarithms and trigonometry. A row gives the slope at `z = f(x)`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ferrule import ops
from ferrule.core.array import Array
from ferrule.ops.arithmetic import add, div, mul, neg, sub
from ferrule.ops.elementwise import FLOAT, INEXACT, Elementwise


def _function(
    name: str,
    impl: Callable[..., Any],
    slope: Callable[[Array, Array], Array],
    kinds: str = INEXACT,
) -> Elementwise:
    return Elementwise(name, impl, kinds, lambda t, z, x: mul(t, slope(z, x)))


def _one_minus_square(x: Array) -> Array:
    return mul(sub(1, x), add(1, x))


def _logistic(x: np.ndarray) -> np.ndarray:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def _asinh_slope(z: Array, x: Array) -> Array:
    return div(1, sqrt(add(mul(x, x), 1)) if x.dtype.kind == "c" else hypot(x, 1))


sqrt: Elementwise = _function("sqrt", np.sqrt, lambda z, x: mul(0.5, div(1, z)))
cbrt = _function("cbrt", np.cbrt, lambda z, x: div(1 / 3, mul(z, z)), FLOAT)
exp: Elementwise = _function("exp", np.exp, lambda z, x: z)
exp2 = _function("exp2", np.exp2, lambda z, x: mul(z, math.log(2)))
expm1 = _function("expm1", np.expm1, lambda z, x: exp(x))
log = Elementwise("log", np.log, INEXACT, lambda t, z, x: div(t, x))
log2 = _function("log2", np.log2, lambda z, x: div(1 / math.log(2), x))
log10 = _function("log10", np.log10, lambda z, x: div(1 / math.log(10), x))
log1p = Elementwise("log1p", np.log1p, INEXACT, lambda t, z, x: div(t, add(1, x)))
logistic = _function("logistic", _logistic, lambda z, x: mul(z, sub(1, z)), FLOAT)

sin: Elementwise = _function("sin", np.sin, lambda z, x: cos(x))
cos: Elementwise = _function("cos", np.cos, lambda z, x: neg(sin(x)))
tan = _function("tan", np.tan, lambda z, x: add(1, mul(z, z)))
asin = _function("asin", np.arcsin, lambda z, x: div(1, sqrt(_one_minus_square(x))))
acos = _function("acos", np.arccos, lambda z, x: div(-1, sqrt(_one_minus_square(x))))
atan = _function("atan", np.arctan, lambda z, x: div(1, add(1, mul(x, x))))

sinh: Elementwise = _function("sinh", np.sinh, lambda z, x: cosh(x))
cosh: Elementwise = _function("cosh", np.cosh, lambda z, x: sinh(x))
tanh = _function("tanh", np.tanh, lambda z, x: _one_minus_square(z))
asinh = _function("asinh", np.arcsinh, _asinh_slope)
acosh = _function("acosh", np.arccosh, lambda z, x: div(1, mul(sqrt(sub(x, 1)), sqrt(add(x, 1)))))
atanh = _function("atanh", np.arctanh, lambda z, x: div(1, _one_minus_square(x)))


def _over_length(side: Array, length: Array) -> Array:
    """`side / length`, taken as 0 at the origin."""
    return div(side, ops.select(ops.eq(length, 0), 1, length))


def _over_squared_length(side: Array, x: Array, y: Array) -> Array:
    length = hypot(x, y)
    return div(div(side, length), length)


hypot: Elementwise = Elementwise(
    "hypot",
    np.hypot,
    FLOAT,
    lambda t, z, x, y: mul(t, _over_length(x, z)),
    lambda t, z, x, y: mul(t, _over_length(y, z)),
)
atan2 = Elementwise(
    "atan2",
    np.arctan2,
    FLOAT,
    lambda t, z, y, x: mul(t, _over_squared_length(x, x, y)),
    lambda t, z, y, x: mul(t, _over_squared_length(neg(y), x, y)),
)
logaddexp = Elementwise(
    "logaddexp",
    np.logaddexp,
    FLOAT,
    lambda t, z, x, y: mul(t, logistic(sub(x, y))),
    lambda t, z, x, y: mul(t, logistic(sub(y, x))),
)
