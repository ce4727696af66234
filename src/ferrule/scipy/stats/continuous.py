"""Continuous distributions of one variable, at location 0 and scale 1."""

from __future__ import annotations

import math
from typing import Any

from ferrule import nn
from ferrule import numpy as xp
from ferrule.core.array import Array
from ferrule.scipy import special
from ferrule.scipy.stats.distribution import Distribution

_LOG_TWO, _LOG_PI = math.log(2), math.log(math.pi)
_LOG_ROOT_TWO_PI = (_LOG_TWO + _LOG_PI) / 2


def _log_normal_mass(a: Array, b: Array) -> Array:
    """`log(ndtr(b) - ndtr(a))`, worked out in the left tail, where `ndtr` keeps its digits."""
    a, b = xp.where(a > 0, -b, a), xp.where(a > 0, -a, b)
    upper = xp.where(b == math.inf, 0, special.log_ndtr(b))
    return upper + xp.where(a == -math.inf, 0, nn.log1mexp(upper - special.log_ndtr(a)))


class Normal(Distribution):
    symmetric = True

    def logpdf(self, x: Array) -> Array:
        return -0.5 * x * x - _LOG_ROOT_TWO_PI

    def cdf(self, x: Array) -> Array:
        return special.ndtr(x)

    def logcdf(self, x: Array) -> Array:
        return special.log_ndtr(x)

    def ppf(self, q: Array) -> Array:
        return special.ndtri(q)


class TruncatedNormal(Distribution):
    shapes = ("a", "b")

    def valid(self, *shapes: Any) -> Array:
        a, b = shapes
        return a < b

    def support(self, *shapes: Any) -> tuple[Any, Any]:
        a, b = shapes
        return a, b

    def logpdf(self, x: Array, a: Array, b: Array) -> Array:
        return -0.5 * x * x - _LOG_ROOT_TWO_PI - _log_normal_mass(a, b)

    def logcdf(self, x: Array, a: Array, b: Array) -> Array:
        return _log_normal_mass(a, x) - _log_normal_mass(a, b)

    def logsf(self, x: Array, a: Array, b: Array) -> Array:
        return _log_normal_mass(x, b) - _log_normal_mass(a, b)


class HalfNormal(Distribution):
    lowest = 0.0

    def logpdf(self, x: Array) -> Array:
        return -0.5 * x * x + (_LOG_TWO - _LOG_ROOT_TWO_PI)

    def cdf(self, x: Array) -> Array:
        return special.erf(x * math.sqrt(0.5))

    def sf(self, x: Array) -> Array:
        return special.erfc(x * math.sqrt(0.5))


class LogNormal(Distribution):
    shapes = ("s",)
    lowest = 0.0

    def logpdf(self, x: Array, s: Array) -> Array:
        log = xp.log(x)
        return xp.where(
            x == 0, -math.inf, -0.5 * (log / s) ** 2 - log - xp.log(s) - _LOG_ROOT_TWO_PI
        )

    def logcdf(self, x: Array, s: Array) -> Array:
        return special.log_ndtr(xp.log(x) / s)

    def logsf(self, x: Array, s: Array) -> Array:
        return special.log_ndtr(-xp.log(x) / s)

    def ppf(self, q: Array, s: Array) -> Array:
        return xp.exp(s * special.ndtri(q))


class GeneralisedNormal(Distribution):
    shapes = ("beta",)
    symmetric = True

    def logpdf(self, x: Array, beta: Array) -> Array:
        return xp.log(beta / 2) - special.gammaln(1 / beta) - abs(x) ** beta

    def cdf(self, x: Array, beta: Array) -> Array:
        tail = 0.5 * special.gammaincc(1 / beta, abs(x) ** beta)
        at_centre = 0.5 + x * beta / (2 * special.gamma(1 / beta))  # keeps the slope there
        return xp.where(x == 0, at_centre, xp.where(x < 0, tail, 1 - tail))


class Uniform(Distribution):
    lowest, highest = 0.0, 1.0

    def logpdf(self, x: Array) -> Array:
        return xp.where(xp.isnan(x), x, 0)

    def cdf(self, x: Array) -> Array:
        return x

    def sf(self, x: Array) -> Array:
        return 1 - x

    def ppf(self, q: Array) -> Array:
        return q


class Exponential(Distribution):
    lowest = 0.0

    def logpdf(self, x: Array) -> Array:
        return -x

    def logsf(self, x: Array) -> Array:
        return -x

    def ppf(self, q: Array) -> Array:
        return -xp.log1p(-q)

    def isf(self, q: Array) -> Array:
        return -xp.log(q)


class Laplace(Distribution):
    symmetric = True

    def logpdf(self, x: Array) -> Array:
        return -abs(x) - _LOG_TWO

    def logcdf(self, x: Array) -> Array:
        return xp.where(x < 0, x - _LOG_TWO, xp.log1p(-0.5 * xp.exp(-x)))

    def ppf(self, q: Array) -> Array:
        return xp.where(q < 0.5, xp.log(2 * q), -xp.log(2 * (1 - q)))


class Logistic(Distribution):
    symmetric = True

    def logpdf(self, x: Array) -> Array:
        return nn.log_sigmoid(x) + nn.log_sigmoid(-x)

    def cdf(self, x: Array) -> Array:
        return special.expit(x)

    def logcdf(self, x: Array) -> Array:
        return nn.log_sigmoid(x)

    def ppf(self, q: Array) -> Array:
        return special.logit(q)


class Cauchy(Distribution):
    symmetric = True

    def logpdf(self, x: Array) -> Array:
        return -2 * xp.log(xp.hypot(x, 1)) - _LOG_PI

    def cdf(self, x: Array) -> Array:
        return xp.arctan2(1, -x) / math.pi

    def ppf(self, q: Array) -> Array:
        tail = 1 / xp.tan(math.pi * xp.minimum(q, 1 - q))
        return xp.where(abs(q - 0.5) < 0.25, xp.tan(math.pi * (q - 0.5)), xp.sign(q - 0.5) * tail)


class Student(Distribution):
    shapes = ("df",)
    symmetric = True

    def logpdf(self, x: Array, df: Array) -> Array:
        value = -0.5 * ((df + 1) * xp.log1p(x * x / df) + xp.log(df)) - special.betaln(df / 2, 0.5)
        return xp.where(df == math.inf, -0.5 * x * x - _LOG_ROOT_TWO_PI, value)

    def cdf(self, x: Array, df: Array) -> Array:
        tail = 0.5 * special.betainc(df / 2, 0.5, df / (df + x * x))
        middle = 0.5 + 0.5 * xp.sign(x) * special.betainc(0.5, df / 2, x * x / (df + x * x))
        # At 0 both are singular, and this series gives the first six derivatives.
        series = x * (1 - x * x * (1 + 1 / df) * (1 / 6 - x * x * (1 + 3 / df) / 40))
        at_centre = 0.5 + series * xp.exp(self.logpdf(xp.zeros_like(x), df))
        value = xp.where(
            abs(x) < 1, xp.where(x == 0, at_centre, middle), xp.where(x < 0, tail, 1 - tail)
        )
        return xp.where(df == math.inf, special.ndtr(x), value)


class Gamma(Distribution):
    shapes = ("a",)
    lowest = 0.0

    def logpdf(self, x: Array, a: Array) -> Array:
        return special.xlogy(a - 1, x) - x - special.gammaln(a)

    def cdf(self, x: Array, a: Array) -> Array:
        return special.gammainc(a, x)

    def sf(self, x: Array, a: Array) -> Array:
        return special.gammaincc(a, x)

    def ppf(self, q: Array, a: Array) -> Array:
        return special.gammaincinv(a, q)

    def isf(self, q: Array, a: Array) -> Array:
        return special.gammainccinv(a, q)


class InverseGamma(Distribution):
    shapes = ("a",)
    lowest = 0.0

    def logpdf(self, x: Array, a: Array) -> Array:
        return xp.where(x == 0, -math.inf, -(a + 1) * xp.log(x) - 1 / x - special.gammaln(a))

    def cdf(self, x: Array, a: Array) -> Array:
        return special.gammaincc(a, 1 / x)

    def sf(self, x: Array, a: Array) -> Array:
        return special.gammainc(a, 1 / x)


class ChiSquared(Distribution):
    shapes = ("df",)
    lowest = 0.0

    def logpdf(self, x: Array, df: Array) -> Array:
        return Gamma().logpdf(x / 2, df / 2) - _LOG_TWO

    def cdf(self, x: Array, df: Array) -> Array:
        return special.gammainc(df / 2, x / 2)

    def sf(self, x: Array, df: Array) -> Array:
        return special.gammaincc(df / 2, x / 2)

    def ppf(self, q: Array, df: Array) -> Array:
        return 2 * special.gammaincinv(df / 2, q)

    def isf(self, q: Array, df: Array) -> Array:
        return 2 * special.gammainccinv(df / 2, q)


class Beta(Distribution):
    shapes = ("a", "b")
    lowest, highest = 0.0, 1.0

    def logpdf(self, x: Array, a: Array, b: Array) -> Array:
        return special.xlogy(a - 1, x) + special.xlog1py(b - 1, -x) - special.betaln(a, b)

    def cdf(self, x: Array, a: Array, b: Array) -> Array:
        return special.betainc(a, b, x)

    def sf(self, x: Array, a: Array, b: Array) -> Array:
        return special.betainc(b, a, 1 - x)

    def ppf(self, q: Array, a: Array, b: Array) -> Array:
        return special.betaincinv(a, b, q)


class Pareto(Distribution):
    shapes = ("b",)
    lowest = 1.0

    def logpdf(self, x: Array, b: Array) -> Array:
        return xp.log(b) - (b + 1) * xp.log(x)

    def logsf(self, x: Array, b: Array) -> Array:
        return -b * xp.log(x)

    def ppf(self, q: Array, b: Array) -> Array:
        return xp.exp(-xp.log1p(-q) / b)


class Weibull(Distribution):
    shapes = ("c",)
    lowest = 0.0

    def logpdf(self, x: Array, c: Array) -> Array:
        return xp.log(c) + special.xlogy(c - 1, x) - x**c

    def logsf(self, x: Array, c: Array) -> Array:
        return -(x**c)

    def ppf(self, q: Array, c: Array) -> Array:
        return (-xp.log1p(-q)) ** (1 / c)


class RightGumbel(Distribution):
    def logpdf(self, x: Array) -> Array:
        return -x - xp.exp(-x)

    def logcdf(self, x: Array) -> Array:
        return -xp.exp(-x)

    def ppf(self, q: Array) -> Array:
        return -xp.log(-xp.log(q))


class LeftGumbel(Distribution):
    def logpdf(self, x: Array) -> Array:
        return x - xp.exp(x)

    def logsf(self, x: Array) -> Array:
        return -xp.exp(x)

    def ppf(self, q: Array) -> Array:
        return xp.log(-xp.log1p(-q))


class VonMises(Distribution):
    shapes = ("kappa",)

    def valid(self, *shapes: Any) -> Array:
        (kappa,) = shapes
        return kappa >= 0

    def logpdf(self, x: Array, kappa: Array) -> Array:
        # i0e has a kink at 0, which is the edge of the range of kappa.
        scaled = xp.where(kappa == 0, special.i0(kappa) * xp.exp(-kappa), special.i0e(kappa))
        return -2 * kappa * xp.sin(x / 2) ** 2 - xp.log(2 * math.pi * scaled)
