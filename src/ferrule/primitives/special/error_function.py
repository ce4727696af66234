"""The error function, the normal distribution function and their inverses.

In a derivative, `z` is the function's value at `x`.
"""

from __future__ import annotations

import math
from types import ModuleType

import numpy as np

from ferrule import primitives as prims
from ferrule.core.array import Array
from ferrule.primitives import select
from ferrule.primitives.special import coefficients
from ferrule.primitives.special.building import (
    FLOAT32,
    Formula,
    Special,
    nodes_for,
    patched,
    polynomial,
    rational,
)

_ROOT_PI, _ROOT_TWO, _ROOT_TWO_PI = math.sqrt(math.pi), math.sqrt(2), math.sqrt(2 * math.pi)
_PEAK = 1 / _ROOT_TWO_PI

# Beyond this, erfcx(x) * x * sqrt(pi) is its asymptotic series in 1 / x**2.
_FAR = 50
_ASYMPTOTIC = (1, -1 / 2, 3 / 4, -15 / 8, 105 / 16, -945 / 32)


def _exp_of_square(x: Array, scale: float) -> Array:
    """`exp(scale * x**2)` for `x >= 0`, without the rounding of `x**2` that `exp` would magnify."""
    x = prims.minimum(x, _FAR)
    head = prims.convert(prims.convert(x, FLOAT32), x.dtype)  # its square is exact
    rest = scale * (x - head) * (x + head)
    return prims.exp(scale * head * head) * polynomial((1, 1, 1 / 2, 1 / 6), rest)


def _erfcx_of_positive(x: Array) -> Array:
    inverse = 1 / x
    far = polynomial(_ASYMPTOTIC, inverse * inverse) * inverse * (1 / _ROOT_PI)
    return select(x > _FAR, far, rational(coefficients.ERFCX, x))


def _upper_tail(x: Array, variance: float) -> Array:
    """`erfc(x / sqrt(2 * variance))` for `x >= 0`."""
    argument = prims.minimum(x * math.sqrt(0.5 / variance), _FAR)
    return _exp_of_square(x, -0.5 / variance) * rational(coefficients.ERFCX, argument)


def _erf(x: Array) -> Array:
    size = prims.minimum(abs(x), 7)  # from here on, the result rounds to 1
    far = 1 - prims.exp(-size * size) * rational(coefficients.ERFCX, size)
    return select(size < 1, x * polynomial(coefficients.ERF, x * x), prims.copysign(far, x))


def _erfc(x: Array) -> Array:
    tail = _upper_tail(abs(x), 0.5)
    return select(x < 0, 2 - tail, tail)


def _erfcx(x: Array) -> Array:
    mirrored = _erfcx_of_positive(abs(x))
    return select(x < -27, math.inf, select(x < 0, 2 * _exp_of_square(-x, 1) - mirrored, mirrored))


def _ndtr(x: Array) -> Array:
    tail = 0.5 * _upper_tail(abs(x), 1)
    return select(x > 0, 1 - tail, tail)


def _tail_factors(x: Array) -> tuple[Array, Array]:
    """Their product is the normal tail beyond `abs(x)`. The second is `exp(-x**2 / 2)`."""
    return 0.5 * _erfcx_of_positive(abs(x) * (1 / _ROOT_TWO)), _exp_of_square(abs(x), -0.5)


def _log_scaled_ndtr(x: Array) -> Array:
    scaled, gaussian = _tail_factors(x)
    tail = scaled * gaussian
    rest = 1 - tail  # corrected for its rounding below, so that one logarithm serves both signs
    return prims.log(select(x < 0, scaled, rest)) - select(x < 0, 0, tail - (1 - rest))


def _log_ndtr(x: Array) -> Array:
    return _log_scaled_ndtr(x) - select(x < 0, 0.5 * x * x, 0)


def _inverse(x: Array, gap: Array) -> Array:
    """`erfinv(x)`, given also `gap = 1 - abs(x)`, which the caller knows more exactly."""
    central = gap > 0.001
    w = -prims.log(select(central, gap * (2 - gap), gap))
    tail = select(gap == 0, math.inf, rational(coefficients.INVERSE_ERF_TAIL, prims.sqrt(w) - 2.5))
    return select(
        central, x * rational(coefficients.INVERSE_ERF_CENTRE, w), prims.copysign(tail, x)
    )


def _erfcinv(y: Array) -> Array:
    return _inverse(1 - y, prims.minimum(y, 2 - y))


def _ndtri(p: Array) -> Array:
    return _ROOT_TWO * _inverse(2 * p - 1, 2 * prims.minimum(p, 1 - p))


def _dawsn(x: Array) -> Array:
    """Rybicki's sum of Gaussians, between a power series and an asymptotic one."""
    odd_factorials = [math.prod(range(1, 2 * k + 2, 2)) for k in range(18)]
    near = x * polynomial([(-2.0) ** k / f for k, f in enumerate(odd_factorials)], x * x)
    far = 0.5 / x * polynomial([1, 1, 3, 15, 105], 0.5 / (x * x))
    spacing, offsets = 0.25, nodes_for(x, range(-27, 28, 2))
    centre = 2 * prims.rint(x / (2 * spacing))
    gaps = (x - centre * spacing) - offsets * spacing
    sampled = (prims.exp(-gaps * gaps) / (centre + offsets)).sum(0) / _ROOT_PI
    return select(abs(x) < 0.75, near, select(abs(x) > 1000, far, sampled))


# --- Derivatives. Their closed forms cancel far out, where a series is differentiated instead.

_SERIES_FROM = 25


def _asymptotic_derivative(x: Array, sign: int) -> Array:
    """That of `1 / x + sign / (2 * x**3) + 3 / (4 * x**5) + ...`."""
    square = (1 / x) ** 2
    series = [-math.prod(range(1, 2 * k + 2, 2)) * (sign / 2) ** k for k in range(8)]
    return square * polynomial(series, square)


def _erfcx_derivative(z: Array, x: Array) -> Array:
    closed = 2 * x * z - 2 / _ROOT_PI
    return patched(closed, x > _SERIES_FROM, lambda: _asymptotic_derivative(x, -1) * (1 / _ROOT_PI))


def _dawsn_derivative(z: Array, x: Array) -> Array:
    return patched(1 - 2 * x * z, abs(x) > _SERIES_FROM, lambda: 0.5 * _asymptotic_derivative(x, 1))


def _mills(x: Array) -> Array:
    scaled, gaussian = _tail_factors(x)
    return select(x < 0, 1, gaussian) / select(x < 0, scaled, 1 - scaled * gaussian) * _PEAK


def _mills_on_the_host(scipy: ModuleType, x: np.ndarray) -> np.ndarray:
    scaled, gaussian = 0.5 * scipy.erfcx(abs(x) / _ROOT_TWO), np.exp(-0.5 * x * x)
    return np.where(x < 0, 1 / scaled, gaussian / (1 - scaled * gaussian)) * _PEAK


def _mean_shortfall(mills: Array, x: Array) -> Array:
    """`mills + x`: how far below `x` a normal variable is expected, given that it is below."""

    def series() -> Array:
        return polynomial((-1, 2, -10, 74, -706, 8162, -110410, 1708394), (1 / x) ** 2) / x

    return patched(mills + x, x < -_SERIES_FROM, series)


def _log_scaled_ndtr_derivative(z: Array, x: Array) -> Array:
    mills = inverse_mills_ratio(x)
    return select(x < 0, _mean_shortfall(mills, x), mills)


def _narrow(name: str, derivative: Formula, formula: Formula) -> Special:
    return Special(name, derivative, formula=formula, narrow=True)


erf = _narrow("erf", lambda z, x: 2 / _ROOT_PI * prims.exp(-x * x), _erf)
erfc = _narrow("erfc", lambda z, x: -2 / _ROOT_PI * prims.exp(-x * x), _erfc)
ndtr = _narrow("ndtr", lambda z, x: prims.exp(-0.5 * x * x) / _ROOT_TWO_PI, _ndtr)
erfinv = _narrow(
    "erfinv", lambda z, x: _ROOT_PI / 2 * prims.exp(z * z), lambda x: _inverse(x, 1 - abs(x))
)
erfcinv = _narrow("erfcinv", lambda z, y: -_ROOT_PI / 2 * prims.exp(z * z), _erfcinv)
ndtri = _narrow("ndtri", lambda z, p: _ROOT_TWO_PI * prims.exp(0.5 * z * z), _ndtri)
erfcx = Special("erfcx", _erfcx_derivative, formula=_erfcx)
dawsn = Special("dawsn", _dawsn_derivative, formula=_dawsn, inline=False)

# The normal density over `ndtr`
inverse_mills_ratio = Special(
    "inverse_mills_ratio",
    lambda z, x: select(z == 0, 0, -z * _mean_shortfall(z, x)),
    formula=_mills,
    impl=_mills_on_the_host,
)
log_ndtr = Special("log_ndtr", lambda z, x: inverse_mills_ratio(x), formula=_log_ndtr)
# `log_ndtr(x) + minimum(x, 0)**2 / 2`
log_scaled_ndtr = Special(
    "log_scaled_ndtr",
    _log_scaled_ndtr_derivative,
    formula=_log_scaled_ndtr,
    impl=lambda scipy, x: np.where(
        x < 0, np.log(0.5 * scipy.erfcx(abs(x) / _ROOT_TWO)), scipy.log_ndtr(x)
    ),
)
