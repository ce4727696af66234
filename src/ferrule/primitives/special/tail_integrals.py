"""One tail of a gamma or a beta distribution, as an integral at a fixed number of nodes.

In the logarithm of a gamma variable, or the logit of a beta one, the density is log-concave. So the
smaller tail falls away from `x`, and Gauss's rule integrates it in proportion to the density at
`x`, however small that is and however large the shapes. The derivative of its logarithm by a shape
is a mean over the same nodes. The nodes stay put as the operands move, so higher derivatives follow
by differentiating these formulas. Everything here is in float64.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from ferrule import primitives as prims
from ferrule.core.array import Array
from ferrule.primitives import select, stop_gradient
from ferrule.primitives.special.building import nodes_for, of_one_shape, patched, polynomial
from ferrule.primitives.special.densities import binomial_mass, poisson_mass
from ferrule.primitives.special.gamma_function import (
    LARGE,
    digamma,
    log_factorial,
    log_minus_digamma,
)
from ferrule.primitives.special.gamma_ratios import digamma_difference

_NEGLIGIBLE = 40.0  # an integrand is cut off where it has fallen by exp(-_NEGLIGIBLE)


@functools.cache
def _gauss_legendre(count: int) -> tuple[np.ndarray, np.ndarray]:
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return (nodes + 1) / 2, weights / 2


def _rough_end(rate: Array, curvature: Array) -> Array:
    """About where an exponent with these first derivatives has fallen by `_NEGLIGIBLE`.

    This solves the quadratic approximation, and shortens the answer where the true fall may be
    exponential. The fall is convex, so Newton's steps from here never cut the integral short.
    """
    root = (
        2
        * _NEGLIGIBLE
        / (rate + prims.hypot(rate, prims.sqrt(curvature) * (2 * _NEGLIGIBLE) ** 0.5))
    )
    return 3 * prims.log1p(root / 3)


class Tail:
    """The `upper` tail or the lower one, whichever the formula suits, at `(*shapes, x)`.

    It is `factor * exp(log_scaled())`, and also the density times `jacobian * integral`. The factor
    is 1, or a small shape in proportion to which the tail vanishes.
    """

    upper: Array
    factor: Array
    integral: Array
    jacobian: Array

    def log_scaled(self) -> Array:
        raise NotImplementedError

    def score(self, position: int) -> tuple[Array, Array]:
        """Whether this shape is the factor, and the derivative of `log_scaled` by it."""
        raise NotImplementedError

    def hazard_scores(self) -> list[Array]:
        """The derivatives of `log(density / tail)` by each operand, where `has_hazard`."""
        raise NotImplementedError

    @staticmethod
    def has_hazard(*operands: Array) -> Array | bool:
        return True

    @staticmethod
    def limits(*operands: Array) -> tuple[Array, Array]:
        """Where the integral is defined, and the lower tail everywhere else."""
        raise NotImplementedError

    def log_derivative(self, position: int) -> Array:
        is_factor, score = self.score(position)
        return score + select(is_factor, 1 / self.factor, 0)


class GammaTail(Tail):
    """With `t = x * exp(s)`. For a small shape and `x`, it is the lower tail's power series."""

    _NODES, _TERMS = 28, 20

    def __init__(self, a: Array, x: Array, log_x: Array | None = None) -> None:
        self.a, self.x, self.log_x = of_one_shape(a, x, prims.log(x) if log_x is None else log_x)
        a, x, self.jacobian = self.a, self.x, self.x
        self.is_summed = self._is_summed(a, x)
        self.upper = (x - a > -1) & ~self.is_summed
        self.is_small = self.upper & (a < 1)
        self.factor = select(self.is_small, a, 1)

        steps = np.arange(1.0, self._TERMS + 1)
        n, signed = nodes_for(x, steps), nodes_for(x, np.cumprod(-1 / steps))
        inverse = 1 / (a + n)
        terms = signed * prims.exp(n * select(self.is_summed, self.log_x, 0)) * inverse
        self.series, self.series_by_a = a * terms.sum(0), (terms * (n * inverse)).sum(0)

        x = select(self.is_summed, 10, x)
        end = self._end(stop_gradient(a), stop_gradient(x))
        nodes, weights = _gauss_legendre(self._NODES)
        self.s = s = end * nodes_for(x, nodes)
        self.growth = prims.expm1(s)
        self.weights = nodes_for(x, weights) * prims.exp(
            (a - x) * s - x * self._bend(s, self.growth)
        )
        self.total = self.weights.sum(0)
        summed = prims.exp(self.x) * (1 + self.series) / a
        self.integral = select(self.is_summed, summed, abs(end) * self.total)

    @staticmethod
    def _is_summed(a: Array, x: Array) -> Array:
        return (a < 4) & (x < 1.5)

    @staticmethod
    def _bend(s: Array, growth: Array) -> Array:
        """`expm1(s) - s`."""
        series = s * s * polynomial([1 / math.factorial(k) for k in range(2, 7)], s)
        return select(abs(s) < 0.003, series, growth - s)

    def _end(self, a: Array, x: Array) -> Array:
        side = select(x - a > -1, prims.scalar(1, x.dtype), -1)
        start = end = side * _rough_end(side * (x - a), x)
        for _ in range(2):
            growth = x * prims.expm1(end)
            end = end - (growth - a * end - _NEGLIGIBLE) / (growth + (x - a))
        return select(abs(start) < 1e-3, start, end)

    def _mean(self, values: Array) -> Array:
        return (self.weights * values).sum(0) / self.total

    def log_scaled(self) -> Array:
        a = self.a
        summed = a * self.log_x - log_factorial(a) + prims.log1p(self.series)
        scale = prims.log(self.integral * select(self.is_small, 1, a))
        return select(self.is_summed, summed, poisson_mass.log(a, self.x) + scale)

    def score(self, position: int) -> tuple[Array, Array]:
        a, x = self.a, self.x
        offset = patched(
            self.log_x - digamma(select(self.is_summed | self.is_small, a + 1, a)),
            (a >= LARGE) & (abs(x - a) < 0.5 * a),
            lambda: prims.log1p((x - a) / a) + log_minus_digamma(a),
        )
        summed = self.series_by_a / (1 + self.series)
        return self.is_small, offset + select(self.is_summed, summed, self._mean(self.s))

    def hazard_scores(self) -> list[Array]:
        above = (self.a - 1) / self.x * self._mean(self.growth / (1 + self.growth))
        below = self._mean(self.growth) - 1 / self.x
        return [-self._mean(self.s), select(self.upper, above, below)]

    @staticmethod
    def has_hazard(*operands: Array) -> Array:
        return ~GammaTail._is_summed(*operands)

    @staticmethod
    def limits(*operands: Array) -> tuple[Array, Array]:
        a, x = operands
        inside = (a >= 0) & (x > 0) & (a < math.inf) & (x < math.inf)
        invalid = ~((a >= 0) & (x >= 0)) | (a == x)
        return inside, select(invalid, math.nan, prims.convert(x == math.inf, x.dtype))


class BetaTail(Tail):
    """As the lower tail of `x` with the shapes `own` and `other`, after a swap for the upper one.

    With small shapes the integrand is level for hundreds of units of the logit, turns within one,
    and then decays over `1 / own`. So the nodes crowd at that knee, and Laguerre's rule takes over
    where only an exponential is left.
    """

    _NODES, _LAST_NODES = 56, 4

    def __init__(self, a: Array, b: Array, x: Array) -> None:
        self.operands = a, b, x = of_one_shape(a, b, x)
        y = 1 - x
        self.jacobian, excess = x * y, b * x - a * y
        # The mean of the logit is `digamma(a) - digamma(b)`, of which this is a rough form.
        beyond = x * (b + 0.5) * prims.exp(1 / a - 1 / b) > y * (a + 0.5)
        self.upper = upper = select(prims.minimum(a, b) < LARGE, beyond, excess > 0)
        self.own, self.other = own, other = select(upper, b, a), select(upper, a, b)
        self.x, self.y = select(upper, y, x), select(upper, x, y)
        self.rate = select(upper, excess, -excess)
        self.is_small = other < 1
        self.factor = select(self.is_small, other, 1)

        self.s, weights = self._rule(*map(stop_gradient, (own, other, self.x, self.y, self.rate)))
        self.drops = self._drops(self.x, self.y, self.s)
        exponent = -(own * self.drops[0] + other * self.drops[1])
        is_close = (self.s < 0.01) & (prims.minimum(a, b) > LARGE)
        self.weights = weights * prims.exp(patched(exponent, is_close, self._exponent_nearby))
        self.integral = self.weights.sum(0)

    @staticmethod
    def _drops(x: Array, y: Array, s: Array) -> tuple[Array, Array]:
        """How far `log(x)` and `log(y)` fall when the logit falls by `s`."""
        change = x * prims.expm1(-s)
        of_y = select(change > -0.5, prims.log1p(change), prims.log(y + x * prims.exp(-s)))
        return select(s < 700, prims.log1p(y * prims.expm1(prims.minimum(s, 700))), s + of_y), of_y

    def _exponent_nearby(self) -> Array:
        """The weighted sum of `_drops` as a series, since its terms cancel for large shapes.

        The coefficients are the cumulants of a Bernoulli variable.
        """
        v, skew = self.jacobian, self.x - self.y
        cumulants: list[Array | float] = [
            1,
            skew,
            1 - 6 * v,
            skew * (1 - 12 * v),
            1 - 30 * v * (1 - 4 * v),
        ]
        cumulants.append(skew * (1 - 60 * v * (1 - 6 * v)))
        s = prims.minimum(self.s, 0.01)
        series = polynomial([c * (1 / math.factorial(k)) for k, c in enumerate(cumulants, 2)], s)
        return -s * (self.rate + (self.own + self.other) * v * s * series)

    def _rule(self, a: Array, b: Array, x: Array, y: Array, rate: Array) -> tuple[Array, Array]:
        total = a + b
        to_knee = prims.log(x * (b + 1)) - prims.log(y * (a + 1))
        has_knee = (to_knee > 0) & (prims.minimum(a, b) < LARGE)
        to_knee = select(has_knee, to_knee, 0)
        x, y = (select(has_knee, (shape + 1) / (total + 2), z) for shape, z in ((a, x), (b, y)))
        rate = select(has_knee, (a - b) / (total + 2), rate)
        start = end = prims.minimum(_rough_end(rate, total * x * y), _NEGLIGIBLE)
        for _ in range(2):
            of_x, of_y = self._drops(x, y, end)
            end = end - (a * of_x + b * of_y - _NEGLIGIBLE) / (
                rate - total * x * prims.expm1(-of_x)
            )
            end = select(end > 0, prims.minimum(end, _NEGLIGIBLE), _NEGLIGIBLE)
        end = select(start < 0.01, start, end)

        low = -prims.asinh(0.5 * to_knee)
        span = prims.asinh(0.5 * end) - low
        nodes, weights, last_nodes, last_weights = (nodes_for(x, v) for v in self._table())
        stretch = prims.sinh(low + span * nodes)
        s = to_knee + 2 * stretch + last_nodes / a
        return s, 2 * span * weights * prims.sqrt(1 + stretch * stretch) + last_weights / a

    @classmethod
    @functools.cache
    def _table(cls) -> list[np.ndarray]:
        nodes, weights = _gauss_legendre(cls._NODES)
        last, last_weights = np.polynomial.laguerre.laggauss(cls._LAST_NODES)
        after, before = (0, last.size), (nodes.size, 0)
        first = np.pad(nodes, after, constant_values=1), np.pad(weights, after)
        return [*first, np.pad(last, before), np.pad(last_weights * np.exp(last), before)]

    def _mean(self, values: Array) -> Array:
        return (self.weights * values).sum(0) / self.integral

    @functools.cached_property
    def _mean_drops(self) -> list[Array]:
        """Those of `log(x)` and `log(1 - x)`, as they were before the swap."""
        own, other = map(self._mean, self.drops)
        return [select(self.upper, other, own), select(self.upper, own, other)]

    def log_scaled(self) -> Array:
        scale = prims.log(self.integral * select(self.is_small, 1, self.other))
        return binomial_mass.log(*self.operands) + (scale - prims.log1p(self.other / self.own))

    def score(self, position: int) -> tuple[Array, Array]:
        a, b, x = self.operands
        shape, rest, log, excess = a, b, prims.log(x), b * x - a * (1 - x)
        if position:
            shape, rest, log, excess = b, a, prims.log1p(-x), -excess
        is_factor = self.is_small & (self.upper != bool(position))
        offset = digamma_difference(select(is_factor, shape + 1, shape), rest)
        least = prims.minimum(a, b)
        offset = patched(
            log + offset - select(is_factor, 1 / (a + b), 0),
            (least >= LARGE) & (abs(excess) < 0.5 * least),
            lambda: (
                prims.log1p(excess / shape) + log_minus_digamma(shape) - log_minus_digamma(a + b)
            ),
        )
        return is_factor, offset - self._mean_drops[position]

    def hazard_scores(self) -> list[Array]:
        fall = 1 / self.x - (self.other - 1) / self.y * self._mean(prims.expm1(-self.s))
        return [*self._mean_drops, select(self.upper, fall, -fall)]

    @staticmethod
    def limits(*operands: Array) -> tuple[Array, Array]:
        a, b, x = operands
        inside = (a > 0) & (b > 0) & (a + b < math.inf) & (x > 0) & (x < 1)
        limitless = (a == b) & ((a == 0) | (a == math.inf))
        valid = (a >= 0) & (b >= 0) & (x >= 0) & (x <= 1) & ~limitless
        is_one = (x == 1) | ((x > 0) & ((a == 0) | (b == math.inf)))
        return inside, select(valid, prims.convert(is_one, x.dtype), math.nan)
