"""Reference values, in mpmath, smooth enough in their arguments to be differenced.

mpmath's incomplete gamma and beta functions do not finish for large shapes. Here they are series,
continued fractions and, for large shapes, quadratures; a test holds these against mpmath's own.
"""

import functools

import mpmath
from mpmath import exp, expm1, inf, log, log1p, loggamma, mp, mpf, sqrt

_LARGE = 300.25
# Points that differ only by a step of the differencing must not fall to different methods.
_PAST = mpmath.fadd(1, 1e-22, exact=True)


def log_beta(a, b):
    return log_gamma(a) + log_gamma(b) - log_gamma(a + b)


@functools.lru_cache(256)
def log_gamma(x):
    return loggamma(x).real


def power_of_e(x):
    """`exp`, which would take very long to find that a number is out of all range."""
    return exp(x) if abs(x) < 1e6 else mpf(0) if x < 0 else inf


def log_complement(x):
    return log1p(-power_of_e(x)) if x < -1 else log(-expm1(x))


def _series(a, factor):
    term = total = 1 / a
    k = 0
    while term > mp.eps * total:
        term *= factor(k) / (a + k + 1)
        total, k = total + term, k + 1
    return total


def _fraction(first, terms):
    """`first + a1 / (b1 + a2 / (b2 + ...))`, by Lentz's method."""
    value = c = first
    d, k = 0, 0
    while True:
        k += 1
        a, b = terms(k)
        c, d = b + a / c, 1 / (b + a * d)
        value *= c * d
        if abs(c * d - 1) < mp.eps**0.85:
            return value


@functools.cache
def _rule():
    """Gauss and Legendre's, on [0, 1]."""
    with mp.workdps(80):
        pairs = mpmath.calculus.quadrature.GaussLegendre(mp).calc_nodes(6, mp.prec)
        return [((1 + x) / 2, w / 2) for x, w in pairs]


def _integral(exponent, rate, curvature):
    """Of `exp(exponent(s))` from 0 on, where that falls much as a parabola does."""
    end = 300 / (rate + sqrt(rate * rate + 300 * curvature))
    return end * mpmath.fsum(w * exp(exponent(end * x)) for x, w in _rule())


def probabilities(log_lower, log_upper):
    """The larger has as many more digits as its derivatives need."""
    smaller = power_of_e(min(log_lower, log_upper))
    return (smaller, mpmath.fsub(1, smaller, dps=3 * mp.dps))[:: 1 if log_lower < log_upper else -1]


def _both(log_tail, is_lower):
    return (log_tail, log_complement(log_tail))[:: 1 if is_lower else -1]


def gamma_tails(a, x):
    """The logarithms of the lower tail and of the upper."""
    weight = a * log(x) - x - log_gamma(a)
    if a > _LARGE and a / 2 < x < 2 * a:
        side = 1 if x > a * _PAST else -1
        total = _integral(lambda s: a * side * s - x * (exp(side * s) - 1), side * (x - a), x)
        return _both(weight + log(total), side < 0)
    if x < a + 60:
        return _both(weight + log(_series(a, lambda k: x)), True)
    fraction = _fraction(x + 1 - a, lambda k: (k * (a - k), x + 1 - a + 2 * k))
    return _both(weight - log(fraction), False)


def log_beta_weight(a, b, x, y):
    log_x, log_y = (log(x), log1p(-x)) if x < y else (log1p(-y), log(y))
    return a * log_x + b * log_y - log_beta(a, b)


def beta_tails(a, b, x, y):
    is_large = min(a, b) > _LARGE
    weight = log_beta_weight(a, b, x, y)
    if not is_large and min(x, y) < 0.1 and (x * b - a if x < y else y * a - b) < 60:
        own, least = (a, x) if x < y else (b, y)
        return _both(weight + log(_series(own, lambda k: (a + b + k) * least)), x < y)
    is_lower = x * b < y * a * _PAST if is_large else x * (b + 1) < y * (a + 1)
    if not is_lower:
        a, b, x, y = b, a, y, x
    if is_large and a * y - b * x < min(a, b) / 2:
        exponent = lambda s: -a * s - (a + b) * log(y + x * exp(-s))  # noqa: E731
        return _both(weight + log(_integral(exponent, a * y - b * x, (a + b) * x * y)), is_lower)

    def terms(k):
        m = k // 2
        top = m * (b - m) if k % 2 == 0 else -(a + m) * (a + b + m)
        return top * x / ((a + k - 1) * (a + k)), 1

    return _both(weight - log(a * _fraction(mpf(1), terms)), is_lower)


def log_ndtr(x):
    if x > 0:
        return log_complement(log_ndtr(-x))
    if x > -30:
        return log(mpmath.erfc(-x / sqrt(2)) / 2)
    return log(erfcx(-x / sqrt(2)) / 2) - x * x / 2


def erfcx(x):
    if x < 20:
        return power_of_e(x * x) * mpmath.erfc(max(x, -100))
    return 1 / (sqrt(mp.pi) * _fraction(x, lambda k: (mpf(k) / 2, x)))


def log_normal_mass(a, b):
    a, b = (-b, -a) if a + b > 0 else (a, b)
    return log_ndtr(b) + log_complement(log_ndtr(a) - log_ndtr(b))


def _root(tails, log_weight, p, upper, t):
    """Newton's method on the logarithm of the smaller tail, which is concave in `t`."""
    if p > 0.5:
        p, upper = 1 - p, not upper
    for _ in range(300):
        log_tail = tails(t)[upper]
        step = (log(p) - log_tail) * exp(log_tail - log_weight(t)) * (-1 if upper else 1)
        t += max(min(step, 2 + 4 * abs(t)), -2 - 4 * abs(t))
        if abs(step) < mp.eps**0.6 * (1 + abs(t)) or abs(t) > 5000:
            return t
    raise ArithmeticError("Newton's method did not settle")


_last_root = {}


def _from_last(key, start, solve):
    """Differencing asks for many roots that are all but equal."""
    key = tuple(map(float, key))
    t = _last_root[key] = solve(_last_root.get(key, start))
    return t if abs(t) < 5000 else mpmath.sign(t) * inf


def gamma_quantile(a, p, upper):
    def solve(t):
        return _root(
            lambda t: gamma_tails(a, exp(t)), lambda t: a * t - exp(t) - log_gamma(a), p, upper, t
        )

    z = ndtri(p) * (-1 if upper else 1)
    return exp(_from_last((a, p, upper), log(a + 1) + z / sqrt(a + 10), solve))


def beta_quantile(a, b, p):
    def at(t):
        return a, b, 1 / (1 + exp(-t)), 1 / (1 + exp(t))

    def solve(t):
        return _root(lambda t: beta_tails(*at(t)), lambda t: log_beta_weight(*at(t)), p, False, t)

    start = log((a + 1) / (b + 1)) + ndtri(p) * sqrt(1 / (a + 10) + 1 / (b + 10))
    return 1 / (1 + exp(-_from_last((a, b, p), start, solve)))


def ndtri(p):
    def tails(t):
        return log_ndtr(t), log_ndtr(-t)

    def solve(t):
        return _root(tails, lambda t: -t * t / 2 - log(2 * mp.pi) / 2, p, False, t)

    return _from_last((p,), mpmath.sign(p - 0.5) * sqrt(-2 * log(2 * min(p, 1 - p))), solve)
