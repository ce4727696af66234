"""The gamma function and its relatives. In a derivative, `z` is the function's value.

Each formula has a fit or a recurrence for small arguments, Stirling's series for large ones, and
a reflection for negative ones.
"""

from __future__ import annotations

import math
from types import ModuleType

import numpy as np

from ferrule import primitives as prims
from ferrule.core.array import Array, as_array
from ferrule.core.types import INDEX
from ferrule.primitives import select
from ferrule.primitives.special import coefficients
from ferrule.primitives.special.building import Special, patched, polynomial, rational, trusted
from ferrule.primitives.special.coefficients import BERNOULLI
from ferrule.primitives.special.zeta import power_sum, scaled_zeta, zeta_by_s

# From here on, seven terms of Stirling's series are as accurate as float64.
LARGE = 12
LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)
# The positive root of digamma, as a float and what that float misses.
_ROOT, _ROOT_REST = 1.4616321449683622, 9.549995429965697e-17


def stirling_remainder(x: Array) -> Array:
    """What `gammaln(x)` adds to `(x - 1/2) * log(x) - x + log(2 * pi) / 2`, for large `x`."""
    inverse = 1 / x
    series = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(BERNOULLI[:7], 1)]
    return inverse * polynomial(series, inverse * inverse)


def log_minus_digamma(x: Array) -> Array:
    """`log(x) - digamma(x)`, for large `x`."""
    inverse = 1 / x
    square = inverse * inverse
    series = [b / (2 * k) for k, b in enumerate(BERNOULLI[:7], 1)]
    return 0.5 * inverse + square * polynomial(series, square)


def fraction(x: Array) -> Array:
    """`x` less the nearest integer."""
    return x - prims.rint(x)


def sin_pi(x: Array) -> Array:
    return prims.sin(math.pi * x)


def _stirling(x: Array, power: float) -> Array:
    """The logarithm of `gamma(x) * x**power`, for large `x`."""
    exponent = power - 0.5
    return (
        (x + exponent) * (prims.log(x) - 1) + (LOG_ROOT_TWO_PI + exponent) + stirling_remainder(x)
    )


def _small_log_factorial(s: Array) -> Array:
    return s * (s - 1) * rational(coefficients.LOG_GAMMA, s)


def positive_gammaln(x: Array) -> Array:
    below_one = x < 1
    small = _small_log_factorial(select(below_one, x, x - 1)) - select(below_one, prims.log(x), 0)
    return select(x < LARGE, small, _stirling(x, 0))


def _gammaln(x: Array) -> Array:
    size = abs(x)
    positive = positive_gammaln(size)
    reflected = (
        math.log(math.pi) - prims.log(abs(sin_pi(fraction(x)))) - (prims.log(size) + positive)
    )
    at_pole = (x < 0) & (x == prims.rint(x))
    finite = select(at_pole, math.inf, select(x < 0, reflected, positive))
    return select(size == math.inf, x, finite)


def gamma_sign(x: Array) -> Array:
    """The sign of `gamma(x)`; NaN at the negative integers."""
    whole = prims.floor(x)
    sign = select(x < 0, 1 - 2 * (whole % 2), prims.copysign(1, x))
    return select((x != x) | ((x < 0) & (x == whole)), math.nan, sign)


def _gamma(x: Array) -> Array:
    factorials = np.array([float(math.factorial(k)) for k in range(171)] + [math.inf])
    listed = prims.gather(as_array(factorials), [prims.convert(prims.minimum(x, 172), INDEX) - 1])
    return select((x > 0) & (x == prims.floor(x)), listed, gamma_sign(x) * prims.exp(gammaln(x)))


def _digamma(x: Array) -> Array:
    y = select(x < 0, 1 - x, x)
    below_one = y < 1
    s = select(below_one, y, y - 1)
    small = (s - (_ROOT - 1) - _ROOT_REST) * rational(coefficients.DIGAMMA, s)
    large = prims.log(y) - log_minus_digamma(y)
    positive = select(y < LARGE, small - select(below_one, 1 / y, 0), large)
    reflected = select(
        x == prims.rint(x), math.nan, positive - math.pi / prims.tan(math.pi * fraction(x))
    )
    return select(x < 0, reflected, positive)


def _trigamma(x: Array) -> Array:
    y = select(x < 0, 1 - x, x)
    inverse = 1 / (y + LARGE)
    square = inverse * inverse
    total = inverse + square * (0.5 + inverse * polynomial(BERNOULLI[:8], square))
    for step in reversed(range(LARGE)):
        total = total + 1 / (y + step) ** 2
    return select(x < 0, (math.pi / sin_pi(fraction(x))) ** 2 - total, total)


def _polygamma(n: Array, x: Array) -> Array:
    least, total = scaled_zeta(n + 1, x)
    # The factorial may overflow, and the power underflow, while their product does neither.
    value = prims.exp(
        gammaln(n + 1) - (n + 1) * prims.log(least) + prims.log(abs(total))
    ) * prims.sign(total)
    signed = select(n % 2 == 0, -value, value)
    return select(n < 0, math.nan, patched(signed, n == 0, lambda: digamma(x)))


def _polygamma_on_the_host(scipy: ModuleType, n: np.ndarray, x: np.ndarray) -> np.ndarray:
    # For a negative `x`, SciPy adds a term for each unit up to 0.
    value = scipy.polygamma(n, np.where(x < -100, np.nan, x))
    return trusted((abs(value) > 1e-100) & (n < 100), value)


gammaln: Special = Special("gammaln", lambda z, x: digamma(x), formula=_gammaln, narrow=True)
digamma: Special = Special("digamma", lambda z, x: trigamma(x), formula=_digamma, narrow=True)
trigamma: Special = Special(
    "trigamma",
    lambda z, x: polygamma(2, x),
    formula=_trigamma,
    impl=lambda scipy, x: scipy.zeta(2, np.where(x < -100, np.nan, x)),
    narrow=True,
)
polygamma: Special = Special(
    "polygamma",
    None,
    lambda z, n, x: polygamma(n + 1, x),
    formula=_polygamma,
    impl=_polygamma_on_the_host,
    inline=False,
)
gamma = Special("gamma", lambda z, x: z * digamma(x), formula=_gamma, inline=False)

# `gammaln(1 + x)` for `x >= 0`, which keeps its digits near 0
log_factorial = Special(
    "log_factorial",
    lambda z, x: digamma(1 + x),
    formula=lambda x: select(x < LARGE - 1, _small_log_factorial(x), _stirling(x, 1)),
    impl=lambda scipy, x: trusted((x == 0) | (x > 0.01), scipy.gammaln(1 + x)),
)


# --- Riemann's zeta function, whose reflection has the gamma function in it

_REFLECTED_BELOW = -0.1


def _reflection(s: Array) -> tuple[Array, Array, Array]:
    """`zeta(s) / zeta(1 - s)` is `size * sin(pi * s / 2)`. Gives the size, sine and cosine."""
    turns = prims.rint(s / 2)
    sign, turn = 1 - 2 * (turns % 2), math.pi * (s / 2 - turns)
    size = 2 * prims.exp(gammaln(1 - s) - (1 - s) * (2 * LOG_ROOT_TWO_PI))
    return size, sign * prims.sin(turn), sign * prims.cos(turn)


def _riemann_zeta(s: Array) -> Array:
    left = s < _REFLECTED_BELOW
    right = power_sum(select(left, 1 - s, s), prims.scalar(1, s.dtype))
    size, sine, _ = _reflection(s)
    return select(left, select(sine == 0, 0, size * sine * right), right)


def _riemann_zeta_derivative(z: Array, s: Array) -> Array:
    left, one = s < _REFLECTED_BELOW, prims.scalar(1, s.dtype)
    right = zeta_by_s(select(left, 1 - s, s), one)

    def reflected() -> Array:
        size, sine, cosine = _reflection(s)
        rate = sine * (2 * LOG_ROOT_TWO_PI - digamma(1 - s)) + math.pi / 2 * cosine
        return size * (rate * power_sum(1 - s, one) - sine * right)

    return patched(right, left, reflected)


riemann_zeta = Special(
    "riemann_zeta",
    _riemann_zeta_derivative,
    formula=_riemann_zeta,
    impl=lambda scipy, s: scipy.zeta(s),
    inline=False,
)
