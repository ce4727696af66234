"""The gamma function and its relatives. In a derivative, `z` is the function's value.

Each formula has a fit or a recurrence for small arguments, Stirling's series for large ones, and
a reflection for negative ones.
"""

from __future__ import annotations

import math

from ferrule import ops
from ferrule.core.array import Array
from ferrule.ops import Elementwise, select
from ferrule.ops.special import coefficients
from ferrule.ops.special.building import no_derivative, polynomial, rational, special_function

_LARGE = 12
# The Bernoulli numbers B2, B4, ..., as many as float64 needs from `_LARGE` on.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
# The positive root of digamma, as a float and what that float misses.
_ROOT, _ROOT_REST = 1.4616321449683622, 9.549995429965697e-17


def stirling_rest(x: Array) -> Array:
    """What `gammaln(x)` adds to `(x - 1/2) * log(x) - x + log(2 * pi) / 2`, for large `x`."""
    inverse = 1 / x
    series = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI[:-1], 1)]
    return inverse * polynomial(series, inverse * inverse)


def _angle(x: Array) -> Array:
    """`pi * x`, less the nearest multiple of pi."""
    return math.pi * (x - ops.rint(x))


def _gammaln(x: Array) -> Array:
    size = abs(x)
    below_one, log = size < 1, ops.log(size)
    s = select(below_one, size, size - 1)
    small = s * (s - 1) * rational(coefficients.LOG_GAMMA, s) - select(below_one, log, 0)
    large = (size - 0.5) * (log - 1) + (0.5 * math.log(2 * math.pi) - 0.5) + stirling_rest(size)
    positive = select(size < _LARGE, small, large)
    reflected = math.log(math.pi) - ops.log(abs(ops.sin(_angle(x)))) - (log + positive)
    at_pole = (x < 0) & (x == ops.rint(x))
    finite = select(at_pole, math.inf, select(x < 0, reflected, positive))
    return select(size == math.inf, x, finite)


def _digamma(x: Array) -> Array:
    y = select(x < 0, 1 - x, x)
    below_one, inverse = y < 1, 1 / y
    s, square = select(below_one, y, y - 1), inverse * inverse
    small = (s - (_ROOT - 1) - _ROOT_REST) * rational(coefficients.DIGAMMA, s)
    series = [b / (2 * k) for k, b in enumerate(_BERNOULLI[:-1], 1)]
    large = ops.log(y) - 0.5 * inverse - square * polynomial(series, square)
    positive = select(y < _LARGE, small - select(below_one, inverse, 0), large)
    reflected = select(x == ops.rint(x), math.nan, positive - math.pi / ops.tan(_angle(x)))
    return select(x < 0, reflected, positive)


def _trigamma(x: Array) -> Array:
    y = select(x < 0, 1 - x, x)
    inverse = 1 / (y + _LARGE)
    square = inverse * inverse
    total = inverse + square * (0.5 + inverse * polynomial(_BERNOULLI, square))
    for step in reversed(range(_LARGE)):
        total = total + 1 / (y + step) ** 2
    return select(x < 0, (math.pi / ops.sin(_angle(x))) ** 2 - total, total)


def _betaln(a: Array, b: Array) -> Array:
    small, large = ops.minimum(a, b), ops.maximum(a, b)
    total = a + b
    # Stirling's series for gammaln(large) - gammaln(total), whose leading terms cancel.
    series = small - small * ops.log(total) - (large - 0.5) * ops.log1p(small / large)
    series = series + (stirling_rest(large) - stirling_rest(total))
    series = select(large == math.inf, -small * math.inf, series)
    plain = gammaln(large) - gammaln(total)
    return gammaln(small) + select(ops.minimum(large, total) >= _LARGE, series, plain)


gammaln: Elementwise = special_function("gammaln", lambda z, x: digamma(x), formula=_gammaln)
digamma: Elementwise = special_function("digamma", lambda z, x: trigamma(x), formula=_digamma)
trigamma: Elementwise = special_function(
    "trigamma",
    lambda z, x: polygamma(2, x),
    formula=_trigamma,
    impl=lambda scipy, x: scipy.zeta(2, x),
)
polygamma: Elementwise = special_function("polygamma", None, lambda z, n, x: polygamma(n + 1, x))
gamma = special_function("gamma", lambda z, x: z * digamma(x))
betaln = special_function(
    "betaln",
    lambda z, a, b: digamma(a) - digamma(a + b),
    lambda z, a, b: digamma(b) - digamma(a + b),
    formula=_betaln,
)
zeta: Elementwise = special_function(
    "zeta", no_derivative("zeta", "its first argument"), lambda z, s, q: -s * zeta(s + 1, q)
)
riemann_zeta = special_function("zeta", no_derivative("zeta", "its first argument"))
