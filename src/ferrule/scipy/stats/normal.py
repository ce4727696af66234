"""The normal distribution and those cut from it, at location 0 and scale 1."""

from __future__ import annotations

import math
from typing import NamedTuple

from ferrule import primitives as prims
from ferrule.core.array import Array
from ferrule.primitives import select
from ferrule.primitives.special.building import patched
from ferrule.primitives.special.error_function import (
    erf,
    erfc,
    log_ndtr,
    log_scaled_ndtr,
    ndtr,
    ndtri,
)
from ferrule.primitives.special.gamma_function import LOG_ROOT_TWO_PI
from ferrule.primitives.special.logarithms import elementary, half_square_difference
from ferrule.scipy.stats.distribution import (
    BUT_LOGCDF,
    EVERY_FUNCTION,
    Condition,
    Distribution,
    End,
    exponential,
)


class Normal(Distribution):
    symmetric = True
    narrow = EVERY_FUNCTION

    def logpdf(self, x: Array) -> Array:
        return -0.5 * x * x - LOG_ROOT_TWO_PI

    def cdf(self, x: Array) -> Array:
        return ndtr(x)

    def logcdf(self, x: Array) -> Array:
        return log_ndtr(x)

    def ppf(self, q: Array) -> Array:
        return ndtri(q)


class HalfNormal(Distribution):
    lowest = 0.0
    narrow = BUT_LOGCDF

    def logpdf(self, x: Array) -> Array:
        return -0.5 * x * x + (math.log(2) - LOG_ROOT_TWO_PI)

    def cdf(self, x: Array) -> Array:
        return erf(x * math.sqrt(0.5))

    def sf(self, x: Array) -> Array:
        return erfc(x * math.sqrt(0.5))

    def logcdf(self, x: Array) -> Array:
        return select(x < 1, prims.log(self.cdf(x)), prims.log1p(-self.sf(x)))

    def logsf(self, x: Array) -> Array:
        return select(x < 1, prims.log1p(-self.cdf(x)), log_ndtr(-x) + math.log(2))


def _lognormal(x: Array, s: Array) -> Array:
    log = prims.log(x)
    return -0.5 * (log / s) ** 2 - log - (prims.log(s) + LOG_ROOT_TWO_PI)


_lognormal_logpdf = elementary(
    "lognormal_logpdf",
    _lognormal,
    lambda z, x, s: -(prims.log(x) / s * (1 / s) + 1) / x,
    lambda z, x, s: ((prims.log(x) / s) ** 2 - 1) / s,
)


class LogNormal(Distribution):
    shapes = ("s",)
    lowest = 0.0
    logarithmic = True
    narrow = ("logpdf",)

    def smooth_ends(self, *shapes: Array) -> tuple[Condition, Condition]:
        return False, True

    def logpdf(self, x: Array, s: Array) -> Array:
        return select(x == 0, -math.inf, _lognormal_logpdf(x, s))

    def cdf(self, x: Array, s: Array) -> Array:
        return ndtr(prims.log(x) / s)

    def sf(self, x: Array, s: Array) -> Array:
        return ndtr(-prims.log(x) / s)

    def logcdf(self, x: Array, s: Array) -> Array:
        return log_ndtr(prims.log(x) / s)

    def logsf(self, x: Array, s: Array) -> Array:
        return log_ndtr(-prims.log(x) / s)

    def ppf(self, q: Array, s: Array) -> Array:
        return prims.exp(s * ndtri(q))


class _Mass(NamedTuple):
    """The normal probability of an interval, as `factor * exp(log_rest - anchor**2 / 2)`."""

    factor: Array
    log_rest: Array
    anchor: Array


def _mass_between(a: Array, b: Array) -> _Mass:
    # Mirrored if need be, the interval lies mostly in the left tail, where `ndtr` keeps its digits.
    mirrored = a + b > 0
    low, high = select(mirrored, -b, a), select(mirrored, -a, b)
    anchor, width = select(high < 0, high, 0), high - low
    upper = select(high == math.inf, 0, log_scaled_ndtr(high))
    gap = log_scaled_ndtr(low) - upper - half_square_difference(low, anchor)
    is_narrow, half = width * (1 + abs(low)) < 0.04, 0.5 * width

    def about_the_middle() -> Array:
        p, q = (half * (high - half)) ** 2, half * half
        series = (p - q) * (1 / 6) + (p * (p - 6 * q) + 3 * q * q) * (1 / 120)
        return series + (p * p * (p - 15 * q) + 15 * q * q * (3 * p - q)) * (1 / 5040)

    leading = patched(upper, is_narrow, lambda: half * (high - 0.5 * half) - LOG_ROOT_TWO_PI)
    rest = patched(select(low == -math.inf, 0, -prims.exp(gap)), is_narrow, about_the_middle)
    factor, anchor = select(is_narrow, width, 1), select(is_narrow, high, anchor)
    return _Mass(factor, leading + prims.log1p(rest), anchor)


class TruncatedNormal(Distribution):
    shapes = ("a", "b")

    def valid(self, *shapes: Array) -> Condition:
        a, b = shapes
        return a < b

    def support(self, *shapes: Array) -> tuple[End, End]:
        a, b = shapes
        return a, b

    def logpdf(self, x: Array, a: Array, b: Array) -> Array:
        mass = _mass_between(a, b)
        constant = mass.log_rest + prims.log(mass.factor) + LOG_ROOT_TWO_PI
        return -half_square_difference(x, mass.anchor) - constant

    def _tail(self, lower: bool, in_logs: bool, x: Array, a: Array, b: Array) -> Array:
        """The smaller tail is a ratio of masses, and the other is its complement."""
        mode = prims.minimum(prims.maximum(a, 0), b)
        reach = 1.4 / (1 + abs(mode))
        is_lower = 2 * (x - mode) < prims.maximum(a - mode, -reach) + prims.minimum(b - mode, reach)
        if in_logs:  # far out, the outer tail is nearly exponential, which a complement would hide
            is_lower = is_lower | (mode < -30) if lower else is_lower & (mode < 30)
        part = _mass_between(select(is_lower, a, x), select(is_lower, x, b))
        whole = _mass_between(a, b)
        log = (part.log_rest - whole.log_rest) - half_square_difference(part.anchor, whole.anchor)
        factor = part.factor / whole.factor
        ratio = factor * exponential(log)
        if in_logs:
            return select(is_lower == lower, prims.log(factor) + log, prims.log1p(-ratio))
        return select(is_lower == lower, ratio, 1 - ratio)

    def cdf(self, x: Array, a: Array, b: Array) -> Array:
        return self._tail(True, False, x, a, b)

    def sf(self, x: Array, a: Array, b: Array) -> Array:
        return self._tail(False, False, x, a, b)

    def logcdf(self, x: Array, a: Array, b: Array) -> Array:
        return self._tail(True, True, x, a, b)

    def logsf(self, x: Array, a: Array, b: Array) -> Array:
        return self._tail(False, True, x, a, b)
