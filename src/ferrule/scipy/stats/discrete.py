"""Distributions on the integers, at location 0."""

from __future__ import annotations

from ferrule import primitives as prims
from ferrule.core.array import Array
from ferrule.primitives import select
from ferrule.primitives.special import densities
from ferrule.primitives.special.building import patched
from ferrule.primitives.special.incomplete import beta_tails, gamma_tails
from ferrule.primitives.special.logarithms import xlog1py, xlogy
from ferrule.scipy.stats.distribution import (
    EVERY_FUNCTION,
    Condition,
    Distribution,
    End,
    FromTails,
    complement,
    exponential,
    log_cdf_of_hazard,
)


def _is_count(n: Array) -> Array:
    return (n >= 0) & (n == prims.floor(n))


class Bernoulli(Distribution):
    shapes = ("p",)
    discrete = True
    lowest, highest = 0.0, 1.0
    narrow = EVERY_FUNCTION

    def valid(self, *shapes: Array) -> Condition:
        (p,) = shapes
        return (p >= 0) & (p <= 1)

    def logpmf(self, k: Array, p: Array) -> Array:
        return xlogy(k, p) + xlog1py(1 - k, -p)

    def pmf(self, k: Array, p: Array) -> Array:
        return k * p + (1 - k) * (1 - p)

    def cdf(self, k: Array, p: Array) -> Array:
        return select(k != k, k, 1 - p)

    def sf(self, k: Array, p: Array) -> Array:
        return select(k != k, k, p)

    def logcdf(self, k: Array, p: Array) -> Array:
        return prims.log1p(-self.sf(k, p))

    def logsf(self, k: Array, p: Array) -> Array:
        return prims.log(self.sf(k, p))


class Binomial(FromTails):
    shapes = ("n", "p")
    discrete = True
    tails, reversed = beta_tails, True

    def valid(self, *shapes: Array) -> Condition:
        n, p = shapes
        return _is_count(n) & (p >= 0) & (p <= 1)

    def support(self, *shapes: Array) -> tuple[End, End]:
        return 0, shapes[0]

    def arguments(self, x: Array, *shapes: Array) -> tuple[Array, ...]:
        n, p = shapes
        return x + 1, n - x, p

    def tail(self, upper: bool, in_logs: bool, *operands: Array) -> Array:
        def of_no_success() -> Array:  # whose second derivatives would cancel in the general form
            first = Geometric()
            return ((first.sf, first.logsf), (first.cdf, first.logcdf))[upper][in_logs](n, p)

        k, n, p = operands
        return patched(super().tail(upper, in_logs, k, n, p), k == 0, of_no_success)

    def logpmf(self, k: Array, n: Array, p: Array) -> Array:
        return densities.binomial_mass.log(k, n - k, p)

    def pmf(self, k: Array, n: Array, p: Array) -> Array:
        return densities.binomial_mass.value(k, n - k, p, 0)


class BetaBinomial(Distribution):
    shapes = ("n", "a", "b")
    discrete = True

    def valid(self, *shapes: Array) -> Condition:
        n, a, b = shapes
        return _is_count(n) & (a > 0) & (b > 0)

    def support(self, *shapes: Array) -> tuple[End, End]:
        return 0, shapes[0]

    def logpmf(self, k: Array, n: Array, a: Array, b: Array) -> Array:
        return densities.beta_binomial_mass.log(k, n - k, a, b)

    def pmf(self, k: Array, n: Array, a: Array, b: Array) -> Array:
        return densities.beta_binomial_mass.value(k, n - k, a, b, 0)


class NegativeBinomial(FromTails):
    shapes = ("n", "p")
    discrete = True
    lowest = 0.0
    tails = beta_tails

    def valid(self, *shapes: Array) -> Condition:
        n, p = shapes
        return (n > 0) & (p > 0) & (p <= 1)

    def arguments(self, x: Array, *shapes: Array) -> tuple[Array, ...]:
        n, p = shapes
        return n, x + 1, p

    def logpmf(self, k: Array, n: Array, p: Array) -> Array:
        return densities.negative_binomial_mass.log(n, k, p)

    def pmf(self, k: Array, n: Array, p: Array) -> Array:
        return densities.negative_binomial_mass.value(n, k, p, 0)


class Geometric(Distribution):
    shapes = ("p",)
    discrete = True
    lowest = 1.0
    narrow = ("logpmf", "logsf")

    def valid(self, *shapes: Array) -> Condition:
        (p,) = shapes
        return (p > 0) & (p <= 1)

    def logpmf(self, k: Array, p: Array) -> Array:
        return xlog1py(k - 1, -p) + prims.log(p)

    def pmf(self, k: Array, p: Array) -> Array:
        return p * self.sf(k - 1, p)

    def logsf(self, k: Array, p: Array) -> Array:
        return xlog1py(k, -p)

    def sf(self, k: Array, p: Array) -> Array:
        # A power has derivatives at 0, which its logarithm lacks.
        return patched(exponential(self.logsf(k, p)), p > 0.5, lambda: (1 - p) ** k)

    def cdf(self, k: Array, p: Array) -> Array:
        return patched(complement(self.logsf(k, p)), p > 0.5, lambda: 1 - (1 - p) ** k)

    def logcdf(self, k: Array, p: Array) -> Array:
        value = log_cdf_of_hazard(
            -self.logsf(k, p), lambda: prims.log(k) + prims.log(-prims.log1p(-p))
        )
        return patched(value, p > 0.5, lambda: prims.log1p(-((1 - p) ** k)))


class Poisson(FromTails):
    shapes = ("mu",)
    discrete = True
    lowest = 0.0
    tails, reversed = gamma_tails, True

    def valid(self, *shapes: Array) -> Condition:
        return shapes[0] >= 0

    def arguments(self, x: Array, *shapes: Array) -> tuple[Array, ...]:
        return x + 1, shapes[0]

    def logpmf(self, k: Array, mu: Array) -> Array:
        return densities.poisson_mass.log(k, mu)

    def pmf(self, k: Array, mu: Array) -> Array:
        return densities.poisson_mass.value(k, mu, 0)
