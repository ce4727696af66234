"""Continuous distributions whose functions are all elementary, at location 0 and scale 1."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import ClassVar

from ferrule import nn
from ferrule import primitives as prims
from ferrule.core.array import Array
from ferrule.primitives import select
from ferrule.primitives.special import student
from ferrule.primitives.special.building import patched
from ferrule.primitives.special.logarithms import elementary, power, xlogy
from ferrule.scipy import special
from ferrule.scipy.stats.distribution import (
    BUT_LOGCDF,
    EVERY_FUNCTION,
    Condition,
    Distribution,
    complement,
    exponential,
    is_whole,
    log_cdf_of_hazard,
)

_LOG_TWO, _LOG_PI = math.log(2), math.log(math.pi)


class Uniform(Distribution):
    lowest, highest = 0.0, 1.0
    narrow = BUT_LOGCDF

    def logpdf(self, x: Array) -> Array:
        return select(x != x, x, 0)

    def cdf(self, x: Array) -> Array:
        return x

    def sf(self, x: Array) -> Array:
        return 1 - x

    def logcdf(self, x: Array) -> Array:
        return prims.log(x)

    def logsf(self, x: Array) -> Array:
        return prims.log1p(-x)

    def ppf(self, q: Array) -> Array:
        return q


class Laplace(Distribution):
    symmetric = True
    narrow = EVERY_FUNCTION

    def logpdf(self, x: Array) -> Array:
        return -abs(x) - _LOG_TWO

    def logcdf(self, x: Array) -> Array:
        return select(x < 0, x - _LOG_TWO, prims.log1p(-0.5 * prims.exp(-x)))

    def ppf(self, q: Array) -> Array:
        return select(q < 0.5, prims.log(2 * q), -prims.log(2 * (1 - q)))


_logistic_logpdf = elementary(
    "logistic_logpdf",
    lambda x: -abs(x) - 2 * prims.log1p(prims.exp(-abs(x))),
    lambda z, x: prims.tanh(-0.5 * x),
)


class Logistic(Distribution):
    symmetric = True
    narrow = EVERY_FUNCTION

    def logpdf(self, x: Array) -> Array:
        return _logistic_logpdf(x)

    def cdf(self, x: Array) -> Array:
        return prims.logistic(x)

    def logcdf(self, x: Array) -> Array:
        return nn.log_sigmoid(x)

    def ppf(self, q: Array) -> Array:
        return special.logit(q)


class Cauchy(Distribution):
    symmetric = logarithmic = True
    narrow = ("logpdf",)

    def logpdf(self, x: Array) -> Array:
        return student.log_kernel(x, 1) - _LOG_PI

    def cdf(self, x: Array) -> Array:
        return prims.atan2(1, -x) / math.pi

    def logcdf(self, x: Array) -> Array:
        tail = self.cdf(select(x < 0, x, -x))
        value = select(x < 0, prims.log(tail), prims.log1p(-tail))
        return patched(value, x < -1e9, lambda: -prims.log(-x) - _LOG_PI)

    def ppf(self, q: Array) -> Array:
        tail = 1 / prims.tan(math.pi * prims.minimum(q, 1 - q))
        return select(
            abs(q - 0.5) < 0.25, prims.tan(math.pi * (q - 0.5)), prims.sign(q - 0.5) * tail
        )


class _ByHazard(Distribution):
    """The tails follow from `logsf`, and from the logarithm of minus that."""

    narrow: ClassVar[Iterable[str]] = ("logpdf", "logsf")

    def logsf(self, x: Array, *shapes: Array) -> Array:
        raise NotImplementedError

    def log_hazard(self, x: Array, *shapes: Array) -> Array:
        raise NotImplementedError

    def cdf(self, *operands: Array) -> Array:
        return complement(self.logsf(*operands))

    def logcdf(self, *operands: Array) -> Array:
        return log_cdf_of_hazard(-self.logsf(*operands), lambda: self.log_hazard(*operands))


class Exponential(_ByHazard):
    lowest = 0.0
    narrow = BUT_LOGCDF

    def logpdf(self, x: Array) -> Array:
        return -x

    def logsf(self, x: Array, *shapes: Array) -> Array:
        return -x

    def log_hazard(self, x: Array, *shapes: Array) -> Array:
        return prims.log(x)

    def ppf(self, q: Array) -> Array:
        return -prims.log1p(-q)

    def isf(self, q: Array) -> Array:
        return -prims.log(q)


class Pareto(_ByHazard):
    shapes = ("b",)
    lowest = 1.0
    logarithmic = True

    def smooth_ends(self, *shapes: Array) -> tuple[Condition, Condition]:
        return shapes[0] < math.inf, True

    def logpdf(self, x: Array, b: Array) -> Array:
        return prims.log(b) - (b + 1) * prims.log(x)

    def pdf(self, x: Array, b: Array, log_factor: Array) -> Array:
        return b * exponential(log_factor - (b + 1) * prims.log(x))

    def logsf(self, x: Array, *shapes: Array) -> Array:
        return -shapes[0] * prims.log(x)

    def log_hazard(self, x: Array, *shapes: Array) -> Array:
        return prims.log(shapes[0]) + prims.log(prims.log(x))

    def ppf(self, q: Array, b: Array) -> Array:
        return prims.exp(-prims.log1p(-q) / b)


_gumbel_logpdf = elementary(
    "gumbel_logpdf", lambda x: x - prims.expm1(x) - 1, lambda z, x: -prims.expm1(x)
)


def _gumbel_pdf(z: Array, x: Array) -> Array:
    return exponential(_gumbel_logpdf(x))


_gumbel_cdf = elementary("gumbel_cdf", lambda x: -prims.expm1(-prims.exp(x)), _gumbel_pdf)
_gumbel_sf = elementary(
    "gumbel_sf", lambda x: prims.exp(-prims.exp(x)), lambda z, x: -_gumbel_pdf(z, x)
)


class Weibull(_ByHazard):
    shapes = ("c",)
    lowest = 0.0
    logarithmic = True

    def smooth_ends(self, *shapes: Array) -> tuple[Condition, Condition]:
        return is_whole(shapes[0]), True

    def logpdf(self, x: Array, c: Array) -> Array:
        return prims.log(c) + xlogy(c - 1, x) - power(x, c)

    def pdf(self, x: Array, c: Array, log_factor: Array) -> Array:
        def near_zero() -> Array:  # a power has derivatives at 0, which its logarithm lacks
            return x ** (c - 1) * prims.exp(log_factor - power(x, c))

        log = prims.log(x)
        value = exponential(_gumbel_logpdf(c * log) - log + log_factor)
        return c * patched(value, self._is_near_zero(x, c), near_zero)

    def _is_near_zero(self, x: Array, c: Array) -> Array:
        return (c * prims.log(x) < -2) & ((c < 8) | (x == 0))

    def cdf(self, *operands: Array) -> Array:
        x, c = operands
        value = _gumbel_cdf(c * prims.log(x))
        return patched(value, self._is_near_zero(x, c), lambda: complement(-power(x, c)))

    def sf(self, x: Array, c: Array) -> Array:
        value = _gumbel_sf(c * prims.log(x))
        return patched(value, self._is_near_zero(x, c), lambda: prims.exp(-power(x, c)))

    def logsf(self, x: Array, *shapes: Array) -> Array:
        return -power(x, shapes[0])

    def log_hazard(self, x: Array, *shapes: Array) -> Array:
        return shapes[0] * prims.log(x)

    def ppf(self, q: Array, c: Array) -> Array:
        return (-prims.log1p(-q)) ** (1 / c)


class LeftGumbel(_ByHazard):
    narrow = EVERY_FUNCTION

    def logpdf(self, x: Array) -> Array:
        return _gumbel_logpdf(x)

    def cdf(self, *operands: Array) -> Array:
        return _gumbel_cdf(*operands)

    def sf(self, x: Array) -> Array:
        return _gumbel_sf(x)

    def logsf(self, x: Array, *shapes: Array) -> Array:
        return -prims.exp(x)

    def log_hazard(self, x: Array, *shapes: Array) -> Array:
        return x

    def ppf(self, q: Array) -> Array:
        return prims.log(-prims.log1p(-q))


class RightGumbel(Distribution):
    narrow = EVERY_FUNCTION

    def logpdf(self, x: Array) -> Array:
        return _gumbel_logpdf(-x)

    def cdf(self, x: Array) -> Array:
        return _gumbel_sf(-x)

    def sf(self, x: Array) -> Array:
        return _gumbel_cdf(-x)

    def logcdf(self, x: Array) -> Array:
        return -prims.exp(-x)

    def logsf(self, x: Array) -> Array:
        return LeftGumbel().logcdf(-x)

    def ppf(self, q: Array) -> Array:
        return -prims.log(-prims.log(q))
