"""The terms of which the densities of the gamma and beta families are made.

Written as sums of log-gammas, their logarithms cancel once a shape is large. Near the mode they are
written instead as a deviance, which is small there, and a remainder of Stirling's series. Their
first derivatives do not cancel, and are given in closed form.

A term is named by how its powers and factorials are offset from its shapes, so that no small shape
is lost by adding 1 to it. In a derivative, `z` is the value.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import numpy as np

from ferrule import primitives as prims
from ferrule.core.array import Array
from ferrule.primitives import select
from ferrule.primitives.special.building import Formula, Special, patched, trusted
from ferrule.primitives.special.gamma_function import (
    LARGE,
    LOG_ROOT_TWO_PI,
    digamma,
    log_factorial,
    positive_gammaln,
    stirling_remainder,
)
from ferrule.primitives.special.gamma_ratios import (
    MODERATE,
    betaln_on_the_host,
    digamma_difference,
    digamma_second_difference,
    integral,
    is_short,
    positive_betaln,
)
from ferrule.primitives.special.logarithms import over


class Term(NamedTuple):
    """Two primitives: `log(*operands)`, and a `value` that is `exp` of that plus a last operand.

    The value has its own derivatives, which are finite even where it is 0 and `log` is infinite.
    """

    log: Special
    value: Special


def term_of(log: Special, *derivatives: Formula) -> Term:
    """The `derivatives` are those of the value, by the operands of the logarithm."""

    def impl(scipy: ModuleType, *operands: np.ndarray) -> np.ndarray:
        return np.exp(log.on_the_host(*operands[:-1]) + operands[-1])

    value = Special(
        log.name.removeprefix("log_"),
        *derivatives,
        lambda z, *operands: z,
        formula=lambda *operands: prims.exp(log(*operands[:-1]) + operands[-1]),
        impl=impl,
    )
    return Term(log, value)


def by_shape(
    term: Callable[[], Term], position: int, score: Callable[..., tuple[Array, Array]]
) -> Formula:
    """The derivative of a term by a shape parameter, of which the term may have a factor.

    `score(*operands)` gives where it has one, and the derivative of the logarithm without it.
    With that factor, the second derivative would be a difference of terms in `1 / shape**2`.
    """

    def by_other(other: int) -> Formula:
        def derivative(quotient: Array, z: Array, *operands: Array) -> Array:
            if other == position:
                return quotient * score(*operands[:-1])[1]
            rule = term().value.derivatives[other]
            assert rule is not None
            return rule(z, *operands) / operands[position]

        return derivative

    @functools.cache
    def quotient() -> Special:
        return Special(
            "over_shape",
            None,
            *map(by_other, range(len(term().value.derivatives))),
            formula=lambda z, *operands: z * (1 / operands[position]),
            impl=lambda scipy, z, *operands: z / operands[position],
        )

    def derivative(z: Array, *operands: Array) -> Array:
        vanishes, rest = score(*operands[:-1])
        product = z * rest
        total = patched(product, vanishes, lambda: product + quotient()(z, *operands))
        return select(z == 0, 0, total)

    return derivative


def _power_rule(exponent: Array, lowered: Array) -> Array:
    """`exponent * lowered`, which is 0 for an exponent of 0 even where `lowered` overflows."""
    held = prims.stop_gradient(select(lowered == math.inf, 0, lowered))
    return exponent * select((exponent == 0) & (lowered > 1e100), held, lowered)


def _times(exponent: Array, logarithm: Array, zero: Array | int = 0) -> Array:
    """`exponent * logarithm`, or `zero` for an exponent of 0. Pass `0 * base` to keep its NaN."""
    return select(exponent == 0, zero, exponent * logarithm)


def _finite(logarithm: Array) -> Array:
    return select(logarithm == -math.inf, 0, logarithm)


def _plus(x: Array, offset: int) -> Array:
    return x + offset if offset else x


def _plus_multiple(x: Array, count: int, y: Array) -> Array:
    return x if count == 0 else x - y if count == -1 else x + count * y


# --- The gamma family


def _gamma_base(a: Array, x: Array) -> tuple[Array, Array]:
    """Whether `x` is near the mode of a large shape; and there `x / a`, or else `x`."""
    excess = (x - a) * (1 / a)
    near = abs(excess) < select(a < LARGE, prims.scalar(0, a.dtype), 0.5)
    return near, select(near, 1 + excess, x)


def _gamma_log(a: Array, x: Array) -> Array:
    near, base = _gamma_base(a, x)
    return prims.log(base) + select(near, prims.log(a), 0)


# `log(x)`, written so that compiled code reuses the logarithm that it takes for the term itself
_shared_log = Special(
    "gamma_term_log",
    None,
    lambda z, a, x: 1 / x,
    formula=_gamma_log,
    impl=lambda scipy, a, x: np.log(np.broadcast_arrays(a, x)[1]),
)


@functools.cache
def gamma_term(power: int, factorial: bool = False) -> Term:
    """`x**(a + power) * exp(-x) / gamma(a + factorial)`, as a function of `a` and `x`."""

    def formula(a: Array, x: Array) -> Array:
        near, base = _gamma_base(a, x)
        saddle = (power - factorial + 0.5) * prims.log(a) - LOG_ROOT_TWO_PI - stirling_remainder(a)
        plain = log_factorial(a) if factorial else positive_gammaln(a)
        excess = select(near, base - 1, 0)
        rest = select(near, _plus_multiple(saddle, power, excess), -plain - x)
        return _times(_plus(a, power), prims.log(base) - excess) + rest

    def impl(scipy: ModuleType, a: np.ndarray, x: np.ndarray) -> np.ndarray:
        return trusted(a < MODERATE, scipy.xlogy(a + power, x) - x - scipy.gammaln(a + factorial))

    def by_x(z: Array, a: Array, x: Array, log_factor: Array) -> Array:
        exponent = _plus(a, power)
        lowered = gamma_term(power - 1, factorial).value(a, x, log_factor)
        return select(exponent == 0, _power_rule(exponent, lowered) - z, (exponent - x) * lowered)

    def score(a: Array, x: Array) -> tuple[Array, Array]:
        vanishes = (a < 1) & (not factorial)
        shifted = select(vanishes | factorial, a + 1, a)
        return vanishes, _finite(_shared_log(a, x)) - digamma(shifted)

    log = Special(
        f"log_gamma_term_{power}_{factorial:d}",
        lambda z, a, x: _shared_log(a, x) - digamma(_plus(a, factorial)),
        lambda z, a, x: over(_plus(a, power), x) - 1,
        formula=formula,
        impl=impl,
    )
    return term_of(log, by_shape(lambda: gamma_term(power, factorial), 0, score), by_x)


gamma_density = gamma_term(-1)
poisson_mass = gamma_term(0, factorial=True)

# --- The beta family


def _beta_bases(a: Array, b: Array, x: Array) -> tuple[Array, Array, Array]:
    """Whether `x` is near the mode of large shapes; and the bases of the powers.

    Those are `x` and `1 - x`, the second less 1. If it is near, each is divided by its mean first.
    """
    excess, least = b * x - a * (1 - x), prims.minimum(a, b)
    near = abs(excess) < select(least < LARGE, 0, 0.5 * least)
    return near, select(near, 1 + excess * (1 / a), x), select(near, excess * (-1 / b), -x)


def _shared_beta_log(side: int) -> Special:
    """`log(x)` or `log1p(-x)`, from the logarithms that compiled code takes for the term itself."""

    def formula(a: Array, b: Array, x: Array) -> Array:
        near, left, right = _beta_bases(a, b, x)
        log = prims.log1p(right) if side else prims.log(left)
        return log - select(near, prims.log1p(a / b if side else b / a), 0)

    def impl(scipy: ModuleType, *operands: np.ndarray) -> np.ndarray:
        x = np.broadcast_arrays(*operands)[2]
        return np.log1p(-x) if side else np.log(x)

    return Special(
        f"beta_term_log_{side}",
        None,
        None,
        lambda z, a, b, x: 1 / (x - 1 if side else x),
        formula=formula,
        impl=impl,
    )


_SHARED_LOGS = _shared_beta_log(0), _shared_beta_log(1)


def _log_coefficient(factorials: tuple[bool, bool], a: Array, b: Array) -> Array:
    plain = -positive_betaln(_plus(a, factorials[0]), _plus(b, factorials[1]))
    if not any(factorials):
        return plain
    is_one = ((a == 0) & factorials[0]) | ((b == 0) & factorials[1])
    return select(is_one, 0, plain - prims.log(_plus(a + b, all(factorials))))


def _log_coefficient_on_the_host(
    scipy: ModuleType, factorials: tuple[bool, bool], a: np.ndarray, b: np.ndarray
) -> np.ndarray:
    plain = -betaln_on_the_host(scipy, a + factorials[0], b + factorials[1])
    if not any(factorials):
        return plain
    is_one = ((a == 0) & factorials[0]) | ((b == 0) & factorials[1])
    return np.where(is_one, 0, plain - np.log(a + b + all(factorials)))


@functools.cache
def beta_term(powers: tuple[int, int], factorials: tuple[bool, bool] = (False, False)) -> Term:
    """`x**(a + powers[0]) * (1 - x)**(b + powers[1])` times a ratio of gamma functions.

    Below are those of `a` and `b`, each a factorial if `factorials` says so. Above is that of
    `a + b`, which is a factorial if both are.
    """
    both = all(factorials)

    def log_at_mean(a: Array, b: Array) -> Array:
        total = a + b
        shapes = zip((a, b), powers, factorials, strict=True)
        logs = [(power - factorial + 0.5) * prims.log(x) for x, power, factorial in shapes]
        value = logs[0] + logs[1] + (both - sum(powers) - 0.5) * prims.log(total) - LOG_ROOT_TWO_PI
        return value + (stirling_remainder(total) - stirling_remainder(a) - stirling_remainder(b))

    def formula(a: Array, b: Array, x: Array) -> Array:
        near, left, right = _beta_bases(a, b, x)
        # Times the shapes, these two excesses add up to 0. Taken out, they leave the deviance.
        first, second = select(near, left - 1, 0), select(near, right, 0)
        saddle = _plus_multiple(log_at_mean(a, b), powers[0], first)
        saddle = _plus_multiple(saddle, powers[1], second)
        value = _times(_plus(a, powers[0]), prims.log(left) - first, 0 * x)
        value = value + _times(_plus(b, powers[1]), prims.log1p(right) - second)
        return value + select(near, saddle, _log_coefficient(factorials, a, b))

    def impl(scipy: ModuleType, a: np.ndarray, b: np.ndarray, x: np.ndarray) -> np.ndarray:
        constant = _log_coefficient_on_the_host(scipy, factorials, a, b)
        return scipy.xlogy(a + powers[0], x) + scipy.xlog1py(b + powers[1], -x) + constant

    def coefficient_by(side: int, own: Array, other: Array, shifted: Array | None = None) -> Array:
        """The logarithmic derivative of the ratio, without its term `1 / own` where `shifted`."""
        if both or (shifted is None and not factorials[side]):
            return digamma_difference(_plus(own, both), other)
        if shifted is None:
            return digamma_difference(own + 1, other) - 1 / (own + other)
        difference = digamma_difference(select(shifted, own + 1, own), other)
        return difference - select(shifted, 1 / (own + other), 0)

    def log_by_shape(side: int) -> Formula:
        return lambda z, *operands: (
            _SHARED_LOGS[side](*operands) + coefficient_by(side, operands[side], operands[1 - side])
        )

    def value_by_shape(side: int) -> Formula:
        def score(*operands: Array) -> tuple[Array, Array]:
            own, other = operands[side], operands[1 - side]
            vanishes = (own < 1) & (own < other) & (not factorials[side])
            ratio = coefficient_by(side, own, other, None if factorials[side] else vanishes)
            return vanishes, _finite(_SHARED_LOGS[side](*operands)) + ratio

        return by_shape(lambda: beta_term(powers, factorials), side, score)

    def log_by_x(z: Array, a: Array, b: Array, x: Array) -> Array:
        return over(_plus(a, powers[0]), x) - over(_plus(b, powers[1]), 1 - x)

    def value_by_x(z: Array, a: Array, b: Array, x: Array, log_factor: Array) -> Array:
        left = beta_term((powers[0] - 1, powers[1]), factorials).value(a, b, x, log_factor)
        right = beta_term((powers[0], powers[1] - 1), factorials).value(a, b, x, log_factor)
        plain = _power_rule(_plus(a, powers[0]), left) - _power_rule(_plus(b, powers[1]), right)
        near = (prims.minimum(a, b) >= LARGE) & (z > 0)
        return patched(plain, near, lambda: z * log_by_x(z, a, b, x))

    log = Special(
        "log_beta_term_{}_{}_{:d}{:d}".format(*powers, *factorials),
        log_by_shape(0),
        log_by_shape(1),
        log_by_x,
        formula=formula,
        impl=impl,
    )
    return term_of(log, value_by_shape(0), value_by_shape(1), value_by_x)


beta_density = beta_term((-1, -1))
# These take the numbers of successes and of failures.
binomial_mass = beta_term((0, 0), (True, True))
negative_binomial_mass = beta_term((0, 0), (False, True))

# The logarithm of the number of ways to order `k` successes and `j` failures
log_binomial_coefficient = Special(
    "log_binomial_coefficient",
    lambda z, k, j: digamma_difference(k + 1, j),
    lambda z, k, j: digamma_difference(j + 1, k),
    formula=lambda k, j: _log_coefficient((True, True), k, j),
    impl=lambda scipy, k, j: _log_coefficient_on_the_host(scipy, (True, True), k, j),
)

# --- The beta-binomial distribution, of `k` successes and `j` failures with the shapes `a` and `b`


def _log_beta_binomial(k: Array, j: Array, a: Array, b: Array) -> Array:
    """Bayes's rule holds at any probability. At the posterior's mean, no term of it is large."""
    swap = a + k > b + j
    k, j, a, b = select(swap, j, k), select(swap, k, j), select(swap, b, a), select(swap, a, b)
    p, weight = (a + k) / ((a + k) + (b + j)), beta_term((0, 0)).log
    value = binomial_mass.log(k, j, p) + (weight(a, b, p) - weight(a + k, b + j, p))
    # Where `k = 0` is almost certain, that sum cancels to near 0 and loses its digits.
    short, long = prims.minimum(a, j), prims.maximum(a, j)
    is_certain = (k == 0) & is_short(b, short)
    value = patched(value, is_certain, lambda: -integral(digamma_difference, b, short, long))
    return select(k + j == 0, 0, value)


def _log_beta_binomial_on_the_host(scipy: ModuleType, *operands: np.ndarray) -> np.ndarray:
    k, j, a, b = operands
    ratio = betaln_on_the_host(scipy, k + a, j + b) - scipy.betaln(a, b)
    value = ratio - scipy.betaln(k + 1, j + 1) - np.log1p(k + j)
    return trusted(value < -0.01, value)


def _by_count(k: Array, j: Array, a: Array, b: Array) -> Array:
    return digamma_difference(k + 1, j) - digamma_difference(k + a, j + b)


def _by_own_shape(k: Array, j: Array, a: Array, b: Array) -> Array:
    return -digamma_second_difference(a, k, b) - digamma_difference(a + b + k, j)


def _score(k: Array, j: Array, a: Array, b: Array) -> tuple[Array, Array]:
    def without_shape() -> Array:
        return digamma_difference(a + 1, k - 1) - digamma_difference(a + b, k + j)

    vanishes = (a < 0.01) & (a < b) & (k >= 1)
    return vanishes, patched(_by_own_shape(k, j, a, b), vanishes, without_shape)


beta_binomial_mass: Term = term_of(
    Special(
        "log_beta_binomial",
        lambda z, k, j, a, b: _by_count(k, j, a, b),
        lambda z, k, j, a, b: _by_count(j, k, b, a),
        lambda z, k, j, a, b: _by_own_shape(k, j, a, b),
        lambda z, k, j, a, b: _by_own_shape(j, k, b, a),
        formula=_log_beta_binomial,
        impl=_log_beta_binomial_on_the_host,
    ),
    lambda z, k, j, a, b, log_factor: z * _by_count(k, j, a, b),
    lambda z, k, j, a, b, log_factor: z * _by_count(j, k, b, a),
    by_shape(lambda: beta_binomial_mass, 2, _score),
    by_shape(lambda: beta_binomial_mass, 3, lambda k, j, a, b: _score(j, k, b, a)),
)
