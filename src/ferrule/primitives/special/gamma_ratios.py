"""Ratios of gamma functions, as logarithms, and the differences that are their derivatives.

`gammaln(a + h) - gammaln(a)` loses every digit once `h` is small beside `a`. Here each term of the
recurrence and of Stirling's series is differenced on its own. In a derivative, `z` is the value.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from types import ModuleType

import numpy as np

from ferrule import primitives as prims
from ferrule.core.array import Array
from ferrule.primitives import select
from ferrule.primitives.special.building import Formula, Special, patched, trusted
from ferrule.primitives.special.coefficients import BERNOULLI
from ferrule.primitives.special.gamma_function import (
    LARGE,
    digamma,
    fraction,
    gamma_sign,
    polygamma,
    positive_gammaln,
    sin_pi,
    stirling_remainder,
    trigamma,
)

# Up to here, a plain sum of SciPy's log-gammas cancels to no worse than 1e-12.
MODERATE = 1000
_STEPS = 10


def _divided_difference(coefficients: Sequence[float], u: Array, v: Array) -> Array:
    """`(p(u) - p(v)) / (u - v)`, for the polynomial with these coefficients of `u`, `u**2`, ..."""
    at_u = difference = prims.scalar(coefficients[-1], u.dtype)
    for coefficient in reversed(coefficients[:-1]):
        at_u = at_u * u + coefficient if coefficient else at_u * u
        difference = difference * v + at_u
    return difference


def _polygamma_difference(order: int, a: Array, h: Array) -> Array:
    def of_power(u: Array, v: Array) -> Array:
        return _divided_difference([0] * order + [math.factorial(order)], u, v)

    total = a + h
    u, v = 1 / a, 1 / total
    first = (h * v) * u * of_power(u, v)
    # The next terms of the recurrence go over a common denominator, which saves divisions.
    u, v = 1 / (a + 1), 1 / (total + 1)
    numerator, denominator = of_power(u, v), prims.scalar(1, a.dtype)
    for step in range(1, _STEPS - 1):
        p, q = 1 + step * u, 1 + step * v
        power, above = ((p * q) ** (order + 1), of_power(u * q, v * p)) if order else (p * q, None)
        numerator = numerator * power + (denominator if above is None else denominator * above)
        denominator = denominator * power
    middle = (h * v) * u * (numerator / denominator)
    u, v = 1 / (a + _STEPS), 1 / (total + _STEPS)
    series = [0.0] * (order - 1) + [math.factorial(order - 1)] if order else []
    series.append(math.factorial(order) / 2)
    for k, number in enumerate(BERNOULLI[:7], 1):
        series += [number * math.factorial(2 * k + order - 1) / math.factorial(2 * k), 0]
    rest = (h * v) * u * _divided_difference(series[:-1], u, v)
    size = first + middle + (rest if order else rest + prims.log1p(h * u))
    return -size if order % 2 else size


def _polygamma(order: int, x: Array) -> Array:
    return trigamma(x) if order == 1 else polygamma(order, x)


def _difference_on_the_host(
    order: int, scipy: ModuleType, a: np.ndarray, h: np.ndarray
) -> np.ndarray:
    ends = trusted((a > 0) & (h >= 0), a + h), trusted(a > 0, a)
    if order:
        factor = -((-1) ** order) * math.factorial(order)
        high, low = (factor * scipy.zeta(order + 1, x) for x in ends)
    else:
        high, low = map(scipy.digamma, ends)
    return trusted((h == 0) | (2000 * abs(high - low) > abs(low) + (order == 0)), high - low)


@functools.cache
def polygamma_difference(order: int) -> Special:
    """`polygamma(order, a + h) - polygamma(order, a)`, for `a > 0` and `h >= 0`."""
    return Special(
        f"polygamma{order}_difference",
        lambda z, a, h: polygamma_difference(order + 1)(a, h),
        lambda z, a, h: _polygamma(order + 1, a + h),
        formula=functools.partial(_polygamma_difference, order),
        impl=functools.partial(_difference_on_the_host, order),
    )


digamma_difference = polygamma_difference(0)


def digamma_second_difference(a: Array, g: Array, h: Array) -> Array:
    """`digamma_difference(a + g, h) - digamma_difference(a, h)`: symmetric in the steps."""
    g, h = select(g < h, g, h), select(g < h, h, g)
    direct = digamma_difference(a + g, h) - digamma_difference(a, h)
    return patched(direct, is_short(a, g), lambda: integral(polygamma_difference(1), a, g, h))


def is_short(a: Array, g: Array) -> Array:
    """Whether a step from `a` to `a + g` is better integrated over than differenced."""
    return g < 0.002 * a


def integral(difference: Formula, a: Array, g: Array, h: Array) -> Array:
    """That of `difference(t, h)` over a short step from `a` to `a + g`, by Gauss's rule."""
    low, high = (difference(a + g * (0.5 + side / math.sqrt(12)), h) for side in (-1, 1))
    return 0.5 * g * (low + high)


def _log_rising(a: Array, h: Array) -> Array:
    total = a + h
    series = h * (prims.log(total) - 1) + (a - 0.5) * prims.log1p(h / a)
    series = series + (stirling_remainder(total) - stirling_remainder(a))
    series = select(a == math.inf, h * math.inf, series)
    return select(a >= LARGE, series, positive_gammaln(total) - positive_gammaln(a))


# `gammaln(a + h) - gammaln(a)`, for `a > 0` and `h >= 0`
log_rising = Special(
    "log_rising",
    lambda z, a, h: digamma_difference(a, h),
    lambda z, a, h: digamma(a + h),
    formula=_log_rising,
    impl=lambda scipy, a, h: trusted(a < MODERATE, scipy.gammaln(a + h) - scipy.gammaln(a)),
)


def positive_betaln(a: Array, b: Array) -> Array:
    small, large = prims.minimum(a, b), prims.maximum(a, b)
    return positive_gammaln(small) - _log_rising(large, small)


def betaln_on_the_host(scipy: ModuleType, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return trusted((abs(a) < MODERATE) & (abs(b) < MODERATE), scipy.betaln(a, b))


def _poles_cancel(a: Array, b: Array) -> Array:
    """Whether one operand is a pole of `gamma`, the other is not, and their sum is."""
    return (fraction(a) == 0) & (fraction(b) == 0) & (prims.maximum(a, b) > 0) & (a + b <= 0)


def _betaln(a: Array, b: Array) -> Array:
    """Reflecting the gamma functions of negative numbers leaves a beta function again."""
    small, large, total = prims.minimum(a, b), prims.maximum(a, b), a + b
    is_positive, is_inverse = small > 0, (large <= 0) | ((small <= 0) & (total > 0))
    first = select(is_inverse, 1 - small, select(is_positive, small, 1 - total))
    log = positive_betaln(first, select(is_inverse, select(large > 0, total, 1 - large), large))

    def reflected() -> Array:
        below = sin_pi(fraction(small)) * select(large > 0, 1, sin_pi(fraction(large)))
        above = select(total > 0, 1, sin_pi(fraction(fraction(a) + fraction(b))))
        below = below * select(is_inverse, select(large > 0, large, 1 - total) * (1 / math.pi), 1)
        factor = above / below
        factor = select(_poles_cancel(a, b), 1, select(below == 0, math.inf, factor))
        return prims.log(abs(factor))

    log_factor = patched(prims.scalar(0, a.dtype), small <= 0, reflected)
    return select(is_inverse, -log, log) + log_factor


def _signed_difference(order: int, a: Array, b: Array) -> Array:
    """The difference of order 0 or 1 between `a + b` and `a`, which may be negative.

    A negative `x` is reflected to `1 - x`, and what that adds is differenced in closed form.
    """
    total = a + b
    start, end = select(a < 0, 1 - a, a), select(total < 0, 1 - total, total)
    both = (a < 0) & (total < 0)
    step = select(both, -b, select((a < 0) | (total < 0), end - start, b))
    size = polygamma_difference(order)(select(step < 0, end, start), select(step < 0, -step, step))
    difference = select(step < 0, -size, size)

    def reflected() -> Array:
        low = select(a < 0, fraction(a), 0.5)
        high = select(total < 0, fraction(fraction(a) + fraction(b)), 0.5)
        # `fraction` may take a whole number off `high - low`; an odd one flips `sin(pi * gap)`.
        gap = fraction(select(both, b, high - low))
        gap = select(abs(high - low - gap) > 0.5, -gap, gap)
        cotangents = math.pi * sin_pi(gap) / (sin_pi(low) * sin_pi(high))
        if order == 0:
            return difference + cotangents
        cosecants = -math.pi * cotangents * sum(1 / prims.tan(math.pi * x) for x in (low, high))
        return select(both, cosecants - difference, _trigamma_of_sum(a, b) - trigamma(a))

    return patched(difference, (a < 0) | (total < 0), reflected)


def _trigamma_of_sum(a: Array, b: Array) -> Array:
    def reflected() -> Array:  # from the fractions, which the sum may have rounded away
        return (math.pi / sin_pi(fraction(fraction(a) + fraction(b)))) ** 2 - value

    value = trigamma(select(a + b < 0, 1 - (a + b), a + b))
    return patched(value, a + b < 0, reflected)


_betaln_derivative = Special(
    "betaln_derivative",
    lambda z, a, b: -_signed_difference(1, a, b),
    lambda z, a, b: -_trigamma_of_sum(a, b),
    formula=lambda a, b: -_signed_difference(0, a, b),
    impl=lambda scipy, a, b: -_difference_on_the_host(0, scipy, a, b),
)
betaln = Special(
    "betaln",
    lambda z, a, b: _betaln_derivative(a, b),
    lambda z, a, b: _betaln_derivative(b, a),
    formula=_betaln,
    impl=betaln_on_the_host,
)


def beta_sign(a: Array, b: Array) -> Array:
    """That of the beta function; 1 where it is 0 or infinite."""
    sign = gamma_sign(a) * gamma_sign(b) * gamma_sign(a + b)
    return select(
        _poles_cancel(a, b), 1 - 2 * (prims.maximum(a, b) % 2), select(sign == sign, sign, 1)
    )
