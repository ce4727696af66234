"""Hurwitz's zeta function, by Euler and Maclaurin's formula."""

from __future__ import annotations

import math
from types import ModuleType

import numpy as np

from ferrule import primitives as prims
from ferrule.core.array import Array
from ferrule.primitives import select
from ferrule.primitives.special.building import Special, nodes_for, of_one_shape, patched, trusted
from ferrule.primitives.special.coefficients import BERNOULLI

_SUMMED = 16


def _corrections(s: Array, base: Array) -> tuple[Array, Array]:
    """The sum from `base` on less its integral, over its first term; and its derivative."""
    total, factor = prims.scalar(0.5, s.dtype), s / base
    total_by_s, factor_by_s = prims.scalar(0, s.dtype), 1 / base
    for k, number in enumerate(BERNOULLI, 1):
        coefficient = number / math.factorial(2 * k)
        total, total_by_s = total + coefficient * factor, total_by_s + coefficient * factor_by_s
        low, high = (s + (2 * k - 1)) / base, (s + 2 * k) / base
        factor_by_s = factor_by_s * (low * high) + factor * ((low + high) / base)
        factor = factor * (low * high)
    return total, total_by_s


def power_sum(s: Array, q: Array) -> Array:
    """The sum of `(1 + k / q) ** -s` over `k >= 0`."""
    s, q = of_one_shape(s, q)
    terms = prims.exp(-s * prims.log1p(nodes_for(q, range(1, _SUMMED)) / q))
    base, last = q + _SUMMED, prims.exp(-s * prims.log1p(_SUMMED / q))
    rest = last * (base / (s - 1) + _corrections(s, base)[0])
    return 1 + (terms.sum(0) + select(last == 0, 0, rest))


def zeta_by_s(s: Array, q: Array) -> Array:
    s, q = of_one_shape(s, q)
    logs, base = prims.log(nodes_for(q, range(_SUMMED)) + q), q + _SUMMED
    log, (total, total_by_s) = prims.log(base), _corrections(s, base)
    integral = prims.exp((1 - s) * log) / (s - 1)
    rest = prims.exp(-s * log) * (total_by_s - log * total) - integral * (log + 1 / (s - 1))
    return select(integral == 0, 0, rest) - (logs * prims.exp(-s * logs)).sum(0)


def scaled_zeta(s: Array, q: Array) -> tuple[Array, Array]:
    """The base of the largest term of `zeta(s, q)`, and the sum in proportion to that term.

    The terms below zero are those of one sum less those of another.
    """

    def part(start: Array) -> Array:
        return (least / start) ** s * power_sum(s, start)

    def with_negative_terms() -> Array:
        below = part(prims.ceil(q) - q) - part(1 - q)
        return select(s == prims.floor(s), total + select(s % 2 == 0, below, -below), math.nan)

    least = select(q < 0, abs(q - prims.rint(q)), q)
    total = part(select(q < 0, q - prims.floor(q), q))
    total = patched(total, q < 0, with_negative_terms)
    return least, select((least == 0) | (q == math.inf), 1, total)


def _zeta(s: Array, q: Array) -> Array:
    least, total = scaled_zeta(s, q)
    root = least ** (-0.5 * s)  # a large sum may lift its first term out of underflow
    return select(s < 1, math.nan, select(s == 1, math.inf, root * total * root))


def _zeta_on_the_host(scipy: ModuleType, s: np.ndarray, q: np.ndarray) -> np.ndarray:
    # For a negative `q`, SciPy adds a term for each unit up to 0. For a tiny or a huge one it
    # stops too soon.
    value = scipy.zeta(s, np.where(q < -100, np.nan, q))
    return trusted((abs(value) > 1e-200) & (abs(q) > 1e-6) & (q < 1e8), value)


hurwitz_zeta: Special = Special(
    "zeta",
    lambda z, s, q: select(s > 1, zeta_by_s(s, q), math.nan),
    lambda z, s, q: -s * hurwitz_zeta(s + 1, q),
    formula=_zeta,
    impl=_zeta_on_the_host,
    inline=False,
)
