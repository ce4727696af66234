"""Student's t distribution. In a derivative, `z` is the value.

With many degrees of freedom it is all but normal, so its derivatives by them are differences of
nearly equal terms unless the normal part is taken out first.
"""

from __future__ import annotations

import math

from ferrule import primitives as prims
from ferrule.core.array import Array
from ferrule.primitives import select
from ferrule.primitives.special.building import Special, patched, polynomial, trusted
from ferrule.primitives.special.densities import Term, by_shape, term_of
from ferrule.primitives.special.error_function import log_ndtr
from ferrule.primitives.special.gamma_function import (
    LARGE,
    LOG_ROOT_TWO_PI,
    digamma,
    positive_gammaln,
)
from ferrule.primitives.special.gamma_ratios import digamma_difference
from ferrule.primitives.special.incomplete import beta_tails
from ferrule.primitives.special.logarithms import elementary, log1p_minus_x

# `gammaln(h + 1/2) - gammaln(h) - log(h) / 2` in the odd powers of `1 / h`
_HALF_STEP = (-1 / 8, 1 / 192, -1 / 640, 17 / 14336, -31 / 18432, 691 / 180224, -5461 / 425984)


def _log_peak(df: Array) -> Array:
    half, inverse = 0.5 * df, 2 / df
    plain = positive_gammaln(half + 0.5) - positive_gammaln(half) - 0.5 * prims.log(half)
    series = inverse * polynomial(_HALF_STEP, inverse * inverse)
    return select(half < LARGE, plain, series) - LOG_ROOT_TWO_PI


def _log_peak_derivative(z: Array, df: Array) -> Array:
    def series() -> Array:
        square = (2 / df) ** 2
        return square * polynomial([-(k + 0.5) * c for k, c in enumerate(_HALF_STEP)], square)

    plain = 0.5 * digamma_difference(0.5 * df, 0.5) - 0.5 / df
    return patched(plain, df >= 2 * LARGE, series)


# The logarithm of the density at 0
log_peak = Special(
    "student_log_peak",
    _log_peak_derivative,
    formula=_log_peak,
    impl=lambda scipy, df: trusted(df < 200, -scipy.betaln(df / 2, 0.5) - scipy.xlogy(0.5, df)),
)


def _spread(x: Array, df: Array) -> tuple[Array, Array, Array]:
    """`x**2 / df`; its `log1p`; and whether it is so large that it may have overflowed."""
    root = abs(x) * (1 / prims.sqrt(df))
    is_far = root > 1e16
    log = prims.log1p(select(is_far, root, root * root))
    return root * root, select(is_far, log + log, log), is_far


def _kernel(x: Array, df: Array) -> Array:
    return select(df == math.inf, -0.5 * x * x, -0.5 * (df + 1) * _spread(x, df)[1])


def _parts(x: Array, df: Array) -> tuple[Array, Array]:
    """`df / (df + x**2)` and its complement."""
    ratio, _, is_far = _spread(x, df)
    rest = 1 / (1 + ratio)
    return rest, select(is_far, 1, ratio * rest)


def _kernel_by_x(x: Array, df: Array) -> Array:
    ratio, _, is_far = _spread(x, df)
    return select(is_far, -(df + 1), -(1 + 1 / df) * x) / select(is_far, x, 1 + ratio)


def _kernel_by_df(x: Array, df: Array) -> Array:
    fraction = _parts(x, df)[1]
    return 0.5 * (log1p_minus_x(-fraction, -_spread(x, df)[1]) + fraction / df)


def _by_x_twice(z: Array, x: Array, df: Array) -> Array:
    rest, fraction = _parts(x, df)
    return select(fraction == 1, -z / x, (1 + 1 / df) * rest * (fraction - rest))


def _by_x_and_df(z: Array, x: Array, df: Array) -> Array:
    length = prims.hypot(x, prims.sqrt(df))
    return z / (df + 1) * ((x - 1) / length * ((x + 1) / length))


def _by_df_twice(z: Array, x: Array, df: Array) -> Array:
    rest, fraction = _parts(x, df)
    return 0.5 * fraction / df * (fraction - (1 + rest) / df)


_by_x = elementary("student_kernel_by_x", _kernel_by_x, _by_x_twice, _by_x_and_df)
_by_df = elementary(
    "student_kernel_by_df",
    _kernel_by_df,
    lambda z, x, df: _by_x_and_df(_by_x(x, df), x, df),
    _by_df_twice,
)
# `-(df + 1) / 2 * log1p(x**2 / df)`
log_kernel = elementary(
    "student_kernel", _kernel, lambda z, x, df: _by_x(x, df), lambda z, x, df: _by_df(x, df)
)


def _log_by_df(z: Array, x: Array, df: Array) -> Array:
    return _by_df(x, df) + _log_peak_derivative(z, df)


def _score(x: Array, df: Array) -> tuple[Array, Array]:
    def without_df() -> Array:
        gammas = digamma(0.5 * df + 0.5) - digamma(0.5 * df + 1)
        return 0.5 * (gammas - prims.log1p(x * x / df) + (x * x - 1) / (df + x * x))

    vanishes = (df < 0.01) & (df < x * x) & (abs(x) < 1e100)
    return vanishes, patched(_log_by_df(x, x, df), vanishes, without_df)


density: Term = term_of(
    Special(
        "log_student_density",
        lambda z, x, df: _by_x(x, df),
        _log_by_df,
        formula=lambda x, df: log_kernel(x, df) + log_peak(df),
        impl=lambda scipy, x, df: trusted(
            (abs(x) < 1e100) & (df > 1e-100),
            log_peak.on_the_host(df) - scipy.xlog1py((df + 1) / 2, x * x / df),
        ),
    ),
    lambda z, x, df, log_factor: select(z == 0, 0, z * _by_x(x, df)),
    by_shape(lambda: density, 1, _score),
)


def is_central(x: Array, df: Array) -> Array:
    return x * x * (1 + 1 / df) < 0.001


def central_mass(x: Array, df: Array) -> Array:
    """The density's power series, integrated from 0 to an `x` that `is_central`."""
    term = total = x
    for k in range(1, 6):
        term = term * (x * x) * ((1 + (2 * k - 1) / df) * (-0.5 / k))
        total = total + term / (2 * k + 1)
    return total * prims.exp(log_peak(df))


def _nearly_normal(x: Array, df: Array) -> Array:
    """The normal deviate that has the same tail, by Hill's expansion."""
    ratio = x * (x / df)
    series = ratio * polynomial([(-1) ** k / k for k in range(2, 18)], ratio)
    z, v = x * prims.sqrt((1 - series) * (1 - 0.5 / df)), 1 / (df - 0.5)
    w = z * v * z
    second = (w * w * (4 * w + 33 * v) + v * v * (240 * w + 855 * v)) * (1 / 23040)
    return log_ndtr(-z * (1 + v * ((w + 3 * v) * (1 / 48) - second)))


def log_upper_tail(x: Array, df: Array) -> Array:
    """For `x > 0`, in float64."""
    # Beyond `last` the tail is a power of `x`, whose square might overflow.
    last = 1e12 * prims.sqrt(df)
    is_far = x > last
    ratio = select(is_far, 1e24, x * (x / df))
    is_outer, half = ratio > 1, 0.5 * df
    is_normal = (df > 200) & (ratio < 0.05)
    fraction = select(is_outer, 1, ratio) / (1 + ratio)
    shapes = select(is_outer, half, 0.5), select(is_outer, 0.5, half)
    fraction = select(is_normal, math.nan, fraction)
    log = beta_tails.log(*shapes, fraction, prims.convert(~is_outer, x.dtype)) - math.log(2)
    value = patched(log, is_far, lambda: log - df * (prims.log(x) - prims.log(last)))
    return patched(value, is_normal, lambda: _nearly_normal(x, df))
