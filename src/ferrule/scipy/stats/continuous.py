"""Continuous distributions that stand on special functions, at location 0 and scale 1."""

from __future__ import annotations

import math

from ferrule import primitives as prims
from ferrule.core.array import Array
from ferrule.primitives import select
from ferrule.primitives.special import bessel, quantiles, student
from ferrule.primitives.special.building import patched, polynomial
from ferrule.primitives.special.densities import beta_density, gamma_density, gamma_term
from ferrule.primitives.special.gamma_function import log_factorial
from ferrule.primitives.special.incomplete import beta_tails, gamma_tails
from ferrule.primitives.special.logarithms import power
from ferrule.scipy.stats.distribution import (
    Condition,
    Distribution,
    FromTails,
    exponential,
    is_whole,
)

_LOG_TWO = math.log(2)


class Gamma(FromTails):
    shapes = ("a",)
    lowest = 0.0
    tails = gamma_tails

    def smooth_ends(self, *shapes: Array) -> tuple[Condition, Condition]:
        return is_whole(shapes[0]), True

    def arguments(self, x: Array, *shapes: Array) -> tuple[Array, ...]:
        return shapes[0], x

    def logpdf(self, x: Array, a: Array) -> Array:
        return gamma_density.log(a, x)

    def pdf(self, x: Array, a: Array, log_factor: Array) -> Array:
        return gamma_density.value(a, x, log_factor)

    def ppf(self, q: Array, a: Array) -> Array:
        return quantiles.gammaincinv(a, q)

    def isf(self, q: Array, a: Array) -> Array:
        return quantiles.gammainccinv(a, q)


class InverseGamma(FromTails):
    shapes = ("a",)
    lowest = 0.0
    tails, reversed = gamma_tails, True

    def smooth_ends(self, *shapes: Array) -> tuple[Condition, Condition]:
        return False, True

    def arguments(self, x: Array, *shapes: Array) -> tuple[Array, ...]:
        return shapes[0], 1 / x

    def logpdf(self, x: Array, a: Array) -> Array:
        return select(1 / x == math.inf, -math.inf, gamma_term(1).log(a, 1 / x))

    def pdf(self, x: Array, a: Array, log_factor: Array) -> Array:
        return select(1 / x == math.inf, 0, gamma_term(1).value(a, 1 / x, log_factor))


class ChiSquared(FromTails):
    shapes = ("df",)
    lowest = 0.0
    tails = gamma_tails

    def smooth_ends(self, *shapes: Array) -> tuple[Condition, Condition]:
        return is_whole(0.5 * shapes[0]), True

    def arguments(self, x: Array, *shapes: Array) -> tuple[Array, ...]:
        return 0.5 * shapes[0], 0.5 * x

    def logpdf(self, x: Array, df: Array) -> Array:
        return gamma_density.log(0.5 * df, 0.5 * x) - _LOG_TWO

    def pdf(self, x: Array, df: Array, log_factor: Array) -> Array:
        return gamma_density.value(0.5 * df, 0.5 * x, log_factor - _LOG_TWO)

    def ppf(self, q: Array, df: Array) -> Array:
        return 2 * quantiles.gammaincinv(0.5 * df, q)

    def isf(self, q: Array, df: Array) -> Array:
        return 2 * quantiles.gammainccinv(0.5 * df, q)


class Beta(FromTails):
    shapes = ("a", "b")
    lowest, highest = 0.0, 1.0
    tails = beta_tails

    def smooth_ends(self, *shapes: Array) -> tuple[Condition, Condition]:
        return is_whole(shapes[0]), is_whole(shapes[1])

    def arguments(self, x: Array, *shapes: Array) -> tuple[Array, ...]:
        return *shapes, x

    def logpdf(self, x: Array, a: Array, b: Array) -> Array:
        return beta_density.log(a, b, x)

    def pdf(self, x: Array, a: Array, b: Array, log_factor: Array) -> Array:
        return beta_density.value(a, b, x, log_factor)

    def ppf(self, q: Array, a: Array, b: Array) -> Array:
        return quantiles.betaincinv(a, b, q)


class _Symmetric(Distribution):
    """The tails follow from the mass up to a central `x`, or from that beyond `x > 0`."""

    symmetric = True

    def is_central(self, x: Array, shape: Array) -> Array:
        raise NotImplementedError

    def central_mass(self, x: Array, shape: Array) -> Array:
        raise NotImplementedError

    def log_tail(self, x: Array, shape: Array) -> Array:
        raise NotImplementedError

    def cdf(self, x: Array, shape: Array) -> Array:
        tail = exponential(self.log_tail(abs(x), shape))
        value = select(x < 0, tail, 1 - tail)
        return patched(value, self.is_central(x, shape), lambda: 0.5 + self.central_mass(x, shape))

    def logcdf(self, x: Array, shape: Array) -> Array:
        def central() -> Array:
            return prims.log(0.5 + self.central_mass(x, shape))

        log = self.log_tail(abs(x), shape)
        value = select(x < 0, log, prims.log1p(-exponential(log)))
        return patched(value, self.is_central(x, shape), central)


class Student(_Symmetric):
    shapes = ("df",)
    logarithmic = True
    narrow = ("logpdf",)

    def logpdf(self, x: Array, df: Array) -> Array:
        return student.log_kernel(x, df) + student.log_peak(df)

    def pdf(self, x: Array, df: Array, log_factor: Array) -> Array:
        return student.density.value(x, df, log_factor)

    def is_central(self, x: Array, shape: Array) -> Array:
        return student.is_central(x, shape)

    def central_mass(self, x: Array, shape: Array) -> Array:
        return student.central_mass(x, shape)

    def log_tail(self, x: Array, shape: Array) -> Array:
        return student.log_upper_tail(x, shape)


class GeneralisedNormal(_Symmetric):
    shapes = ("beta",)
    narrow = ("logpdf",)

    def _power(self, x: Array, beta: Array) -> Array:
        """`abs(x)**beta`, with the curvature of a parabola at 0, and no derivative at a cusp."""
        return select((x == 0) & (beta <= 1), 0, power(select(x < 0, -x, x), beta))

    def logpdf(self, x: Array, beta: Array) -> Array:
        return -self._power(x, beta) - (log_factorial(1 / beta) + _LOG_TWO)

    def is_central(self, x: Array, shape: Array) -> Array:
        return self._power(x, shape) < 0.01

    def central_mass(self, x: Array, shape: Array) -> Array:
        series = [1 / (math.factorial(k) * (1 + k * shape)) for k in range(8)]
        peak = 0.5 * prims.exp(-log_factorial(1 / shape))
        return x * peak * polynomial(series, -self._power(x, shape))

    def log_tail(self, x: Array, shape: Array) -> Array:
        return gamma_tails.log(1 / shape, power(x, shape), 1) - _LOG_TWO


class VonMises(Distribution):
    shapes = ("kappa",)

    def valid(self, *shapes: Array) -> Condition:
        return shapes[0] >= 0

    def logpdf(self, x: Array, kappa: Array) -> Array:
        # i0e has a kink at 0, which is the edge of the range of kappa.
        scaled = patched(
            bessel.i0e(kappa), kappa == 0, lambda: bessel.i0(kappa) * prims.exp(-kappa)
        )
        return -2 * kappa * prims.sin(x / 2) ** 2 - prims.log(2 * math.pi * scaled)
