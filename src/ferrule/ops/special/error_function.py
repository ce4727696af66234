"""The error function, the normal distribution function and their inverses.

In a derivative, `z` is the function's value at `x`.
"""

from __future__ import annotations

import math

from ferrule import ops
from ferrule.core.array import Array
from ferrule.ops import Elementwise, select
from ferrule.ops.special import coefficients
from ferrule.ops.special.building import FLOAT32, polynomial, rational, special_function

_ROOT_PI, _ROOT_TWO, _ROOT_TWO_PI = math.sqrt(math.pi), math.sqrt(2), math.sqrt(2 * math.pi)

# Beyond this, erfcx(x) * x * sqrt(pi) is its asymptotic series in 1 / x**2.
_FAR = 50
_ASYMPTOTIC = (1, -1 / 2, 3 / 4, -15 / 8, 105 / 16, -945 / 32)


def _exp_of_square(x: Array, scale: float) -> Array:
    """`exp(scale * x**2)` for `x >= 0`, without the rounding of `x**2` that `exp` would magnify."""
    x = ops.minimum(x, _FAR)
    head = ops.convert(ops.convert(x, FLOAT32), x.dtype)  # its square is exact
    rest = scale * (x - head) * (x + head)
    return ops.exp(scale * head * head) * polynomial((1, 1, 1 / 2, 1 / 6), rest)


def _erfcx_of_positive(x: Array) -> Array:
    inverse = 1 / x
    far = polynomial(_ASYMPTOTIC, inverse * inverse) * inverse * (1 / _ROOT_PI)
    return select(x > _FAR, far, rational(coefficients.ERFCX, x))


def _upper_tail(x: Array, variance: float) -> Array:
    """`erfc(x / sqrt(2 * variance))` for `x >= 0`."""
    argument = ops.minimum(x * math.sqrt(0.5 / variance), _FAR)
    return _exp_of_square(x, -0.5 / variance) * rational(coefficients.ERFCX, argument)


def _erf(x: Array) -> Array:
    size = ops.minimum(abs(x), 7)  # from here on, the result rounds to 1
    far = 1 - ops.exp(-size * size) * rational(coefficients.ERFCX, size)
    return select(size < 1, x * polynomial(coefficients.ERF, x * x), ops.copysign(far, x))


def _erfc(x: Array) -> Array:
    tail = _upper_tail(abs(x), 0.5)
    return select(x < 0, 2 - tail, tail)


def _erfcx(x: Array) -> Array:
    mirrored = _erfcx_of_positive(abs(x))
    return select(x < -27, math.inf, select(x < 0, 2 * _exp_of_square(-x, 1) - mirrored, mirrored))


def _ndtr(x: Array) -> Array:
    tail = 0.5 * _upper_tail(abs(x), 1)
    return select(x > 0, 1 - tail, tail)


def _log_ndtr(x: Array) -> Array:
    scaled = 0.5 * _erfcx_of_positive(abs(x) * (1 / _ROOT_TWO))
    right = ops.log1p(-scaled * _exp_of_square(x, -0.5))
    return select(x > 0, right, ops.log(scaled) - 0.5 * x * x)


def _inverse(x: Array, gap: Array) -> Array:
    """`erfinv(x)`, given also `gap = 1 - abs(x)`, which the caller knows more exactly."""
    central = gap > 0.001
    w = -ops.log(select(central, gap * (2 - gap), gap))
    tail = select(gap == 0, math.inf, rational(coefficients.INVERSE_ERF_TAIL, ops.sqrt(w) - 2.5))
    return select(central, x * rational(coefficients.INVERSE_ERF_CENTRE, w), ops.copysign(tail, x))


def _erfcinv(y: Array) -> Array:
    return _inverse(1 - y, ops.minimum(y, 2 - y))


def _ndtri(p: Array) -> Array:
    return _ROOT_TWO * _inverse(2 * p - 1, 2 * ops.minimum(p, 1 - p))


def _erfcx_derivative(z: Array, x: Array) -> Array:
    # The closed form cancels for large x, where the series is differentiated instead.
    far = x > _FAR
    inverse = 1 / select(far, x, _FAR)
    series = [-(2 * k + 1) * c / _ROOT_PI for k, c in enumerate(_ASYMPTOTIC)]
    square = inverse * inverse
    return select(far, square * polynomial(series, square), 2 * x * z - 2 / _ROOT_PI)


def _log_ndtr_derivative(z: Array, x: Array) -> Array:
    left = x < 0
    ratio = math.sqrt(2 / math.pi) / erfcx(select(left, x, 0) * (-1 / _ROOT_TWO))
    return select(left, ratio, ops.exp(select(left, 0, -0.5 * x * x - z)) / _ROOT_TWO_PI)


erf = special_function("erf", lambda z, x: 2 / _ROOT_PI * ops.exp(-x * x), formula=_erf)
erfc = special_function("erfc", lambda z, x: -2 / _ROOT_PI * ops.exp(-x * x), formula=_erfc)
erfcx: Elementwise = special_function("erfcx", _erfcx_derivative, formula=_erfcx)
erfinv = special_function(
    "erfinv", lambda z, x: _ROOT_PI / 2 * ops.exp(z * z), formula=lambda x: _inverse(x, 1 - abs(x))
)
erfcinv = special_function("erfcinv", lambda z, y: -_ROOT_PI / 2 * ops.exp(z * z), formula=_erfcinv)
ndtr = special_function("ndtr", lambda z, x: ops.exp(-0.5 * x * x) / _ROOT_TWO_PI, formula=_ndtr)
log_ndtr = special_function("log_ndtr", _log_ndtr_derivative, formula=_log_ndtr)
ndtri = special_function("ndtri", lambda z, p: _ROOT_TWO_PI * ops.exp(0.5 * z * z), formula=_ndtri)
dawsn = special_function("dawsn", lambda z, x: 1 - 2 * x * z)
