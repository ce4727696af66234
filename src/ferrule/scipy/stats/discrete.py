"""Distributions on the integers, at location 0."""

from __future__ import annotations

from typing import Any

from ferrule import numpy as xp
from ferrule.core.array import Array
from ferrule.scipy import special
from ferrule.scipy.stats.distribution import Distribution


def _log_choose(n: Array, k: Array) -> Array:
    return -xp.log1p(n) - special.betaln(n - k + 1, k + 1)


def _is_count(n: Array) -> Array:
    return (n >= 0) & (n == xp.floor(n))


class Bernoulli(Distribution):
    shapes = ("p",)
    discrete = True
    lowest, highest = 0.0, 1.0

    def valid(self, *shapes: Any) -> Array:
        (p,) = shapes
        return (p >= 0) & (p <= 1)

    def logpmf(self, k: Array, p: Array) -> Array:
        return special.xlogy(k, p) + special.xlog1py(1 - k, -p)

    def cdf(self, k: Array, p: Array) -> Array:
        return xp.where(xp.isnan(k), k, 1 - p)

    def sf(self, k: Array, p: Array) -> Array:
        return xp.where(xp.isnan(k), k, p)


class Binomial(Distribution):
    shapes = ("n", "p")
    discrete = True

    def valid(self, *shapes: Any) -> Array:
        n, p = shapes
        return _is_count(n) & (p >= 0) & (p <= 1)

    def support(self, *shapes: Any) -> tuple[Any, Any]:
        n, _ = shapes
        return 0, n

    def logpmf(self, k: Array, n: Array, p: Array) -> Array:
        return _log_choose(n, k) + special.xlogy(k, p) + special.xlog1py(n - k, -p)

    def cdf(self, k: Array, n: Array, p: Array) -> Array:
        return special.betainc(n - k, k + 1, 1 - p)

    def sf(self, k: Array, n: Array, p: Array) -> Array:
        return special.betainc(k + 1, n - k, p)


class BetaBinomial(Distribution):
    shapes = ("n", "a", "b")
    discrete = True

    def valid(self, *shapes: Any) -> Array:
        n, a, b = shapes
        return _is_count(n) & (a > 0) & (b > 0)

    def support(self, *shapes: Any) -> tuple[Any, Any]:
        n, _, _ = shapes
        return 0, n

    def logpmf(self, k: Array, n: Array, a: Array, b: Array) -> Array:
        return _log_choose(n, k) + special.betaln(k + a, n - k + b) - special.betaln(a, b)


class NegativeBinomial(Distribution):
    shapes = ("n", "p")
    discrete = True
    lowest = 0.0

    def valid(self, *shapes: Any) -> Array:
        n, p = shapes
        return (n > 0) & (p > 0) & (p <= 1)

    def logpmf(self, k: Array, n: Array, p: Array) -> Array:
        ways = -xp.log(n + k) - special.betaln(n, k + 1)
        return ways + n * xp.log(p) + special.xlog1py(k, -p)

    def cdf(self, k: Array, n: Array, p: Array) -> Array:
        return special.betainc(n, k + 1, p)

    def sf(self, k: Array, n: Array, p: Array) -> Array:
        return special.betainc(k + 1, n, 1 - p)


class Geometric(Distribution):
    shapes = ("p",)
    discrete = True
    lowest = 1.0

    def valid(self, *shapes: Any) -> Array:
        (p,) = shapes
        return (p > 0) & (p <= 1)

    def logpmf(self, k: Array, p: Array) -> Array:
        return special.xlog1py(k - 1, -p) + xp.log(p)

    def logsf(self, k: Array, p: Array) -> Array:
        return special.xlog1py(k, -p)


class Poisson(Distribution):
    shapes = ("mu",)
    discrete = True
    lowest = 0.0

    def valid(self, *shapes: Any) -> Array:
        (mu,) = shapes
        return mu >= 0

    def logpmf(self, k: Array, mu: Array) -> Array:
        return special.xlogy(k, mu) - mu - special.gammaln(k + 1)

    def cdf(self, k: Array, mu: Array) -> Array:
        return special.gammaincc(k + 1, mu)

    def sf(self, k: Array, mu: Array) -> Array:
        return special.gammainc(k + 1, mu)
