"""Logarithms that would cancel or give NaN as written. In a derivative, `z` is the value."""

from __future__ import annotations

import math

import numpy as np

from ferrule import primitives as prims
from ferrule.core.array import Array
from ferrule.primitives import Elementwise, select
from ferrule.primitives.checks import FLOAT
from ferrule.primitives.elementwise import Composite
from ferrule.primitives.special.building import Derivative, Formula, Special, polynomial


def elementary(name: str, formula: Formula, *derivatives: Derivative) -> Elementwise:
    """A short formula with better derivatives than its own, in the precision of its operands."""

    def rule(derivative: Derivative) -> Derivative:
        if derivative is None:
            return None
        return lambda tangent, *values: prims.mul(tangent, derivative(*values))

    return Composite(name, formula, FLOAT, *map(rule, derivatives))


def over(x: Array, y: Array) -> Array:
    """The quotient, with 0 for 0 / 0: the derivative of `xlogy` by `y`."""
    return x / select((x == 0) & (y == 0), 1, y)


def _times_logarithm(name: str, log: Elementwise, offset: int) -> Special:
    return Special(
        name,
        lambda z, x, y: log(y),
        lambda z, x, y: over(x, y + offset),
        formula=lambda x, y: select((x == 0) & (y == y), 0, x * log(y)),
        narrow=True,
    )


xlogy = _times_logarithm("xlogy", prims.log, 0)
xlog1py = _times_logarithm("xlog1py", prims.log1p, 1)


def log1p_minus_x(x: Array, log1p: Array) -> Array:
    """`log1p(x) - x`, given that logarithm. Near 0 it is a series, as are its derivatives."""
    series = x * x * polynomial([(-1) ** (k + 1) / k for k in range(2, 8)], x)
    return select(abs(x) < float(np.finfo(x.dtype).eps) ** (1 / 6), series, log1p - x)


def _log_ratio(x: Array, y: Array) -> Array:
    excess = (x - y) / y
    near = (excess > -0.9) & (excess < math.inf)
    return select(near, prims.log1p(excess), prims.log(x) - prims.log(y))


log_ratio = elementary("log_ratio", _log_ratio, lambda z, x, y: 1 / x, lambda z, x, y: -1 / y)


def _within_domain(p: Array, q: Array, value: Array) -> Array:
    outside = (p < 0) | (q < 0) | (((q == 0) | (p == math.inf)) & (p > q))
    return select((p != p) | (q != q), math.nan, select(outside, math.inf, value))


def _inside(p: Array, q: Array, derivative: Array) -> Array:
    return select((p < 0) | (q < 0), 0, derivative)


def _kl_div(p: Array, q: Array) -> Array:
    excess = (q - p) / p
    near = -p * log1p_minus_x(excess, prims.log1p(excess))
    far = select((p == 0) | (q == math.inf), 0, p * log_ratio(p, q)) - p + q
    return _within_domain(p, q, select(abs(excess) < 0.5, near, far))


rel_entr = elementary(
    "rel_entr",
    lambda p, q: _within_domain(p, q, select(p == 0, 0, p * log_ratio(p, q))),
    lambda z, p, q: _inside(p, q, log_ratio(p, q) + 1),
    lambda z, p, q: _inside(p, q, -over(p, q)),
)
kl_div = elementary(
    "kl_div",
    _kl_div,
    lambda z, p, q: _inside(p, q, log_ratio(p, q)),
    lambda z, p, q: _inside(p, q, 1 - over(p, q)),
)


def _power_by_exponent(z: Array, x: Array, c: Array) -> Array:
    return z * prims.log(select(z == 0, 1, x))


def _second_derivative(z: Array, x: Array, c: Array) -> Array:
    at_zero = select(c == 1, 0, c * ((c - 1) * x ** (c - 2)))
    return select((x == 0) | (z < 1e-30), at_zero, (c - 1) * z / x)


_power_derivative = elementary(
    "power_derivative",
    lambda x, c: c * x ** (c - 1),
    _second_derivative,
    lambda z, x, c: x ** (c - 1) + _power_by_exponent(z, x, c),
)
# `x**c` for `c > 0`, whose second derivative does not overflow ahead of its factor `c`
power = elementary(
    "power", prims.power, lambda z, x, c: _power_derivative(x, c), _power_by_exponent
)

# `(x**2 - y**2) / 2`
half_square_difference = elementary(
    "half_square_difference",
    lambda x, y: (x - y) * (0.5 * x + 0.5 * y),
    lambda z, x, y: x,
    lambda z, x, y: -y,
)

# `log(1 - exp(x))` for `x <= 0`
log_complement = elementary(
    "log_complement",
    lambda x: select(x > -math.log(2), prims.log(-prims.expm1(x)), prims.log1p(-prims.exp(x))),
    lambda z, x: prims.exp(x) / prims.expm1(x),
)
