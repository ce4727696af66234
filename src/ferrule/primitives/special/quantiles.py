"""The inverses of the incomplete gamma and beta functions.

A primitive takes the shapes, a probability, and then 1 if that is of the upper tail. Its
derivatives hold the tail fixed. With large shapes a float is too coarse for that, since one step of
it moves the tail visibly; the quantile is then a series in the normal one (Cornish and Fisher).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import ModuleType

import numpy as np

from ferrule import primitives as prims
from ferrule.core.array import Array
from ferrule.primitives import select
from ferrule.primitives.special.building import FLOAT64, Special, on_numpy, patched, trusted
from ferrule.primitives.special.error_function import ndtri
from ferrule.primitives.special.incomplete import Tails, beta_tails, by_side, gamma_tails

_NEARLY_NORMAL = 1e7
_NEWTON_STEPS, _MOST_STEPS = 8, 140


def _solved(tails: Tails, highest: float, start: np.ndarray, *operands: np.ndarray) -> np.ndarray:
    """Newton's steps in `log(x)` or `logit(x)`, in which the logarithm of a tail is concave.

    They keep within a bracket. If they are slow, every other step halves that instead.
    """
    *shapes, p, upper = operands
    p, upper = np.where(p > 0.5, 1 - p, p), np.where(p > 0.5, 1 - upper, upper)
    x = np.clip(np.nan_to_num(start), np.nextafter(0, 1), np.nextafter(highest, 0))
    low, high, going = np.zeros_like(x), np.full_like(x, highest), np.arange(x.size)
    for step in range(_MOST_STEPS):
        at, here = [shape[going] for shape in shapes], x[going]
        log = on_numpy(tails.log, *at, here, upper[going])
        gap = (log - np.log(p[going])) * (1 - 2 * upper[going])
        low[going] = below = np.where(gap < 0, here, low[going])
        high[going] = above = np.where(gap > 0, here, high[going])
        room = 1 - here / highest
        change = -gap * np.exp(log - on_numpy(tails.density.log, *at, here) - np.log(here * room))
        growth = np.expm1(np.minimum(change, 700))
        newton = np.where(
            abs(change) < 1,
            here + here * room * growth / (1 + growth * here / highest),
            here / (here / highest + room * np.exp(-change)),
        )
        # Floats are ordered as their bits are, so this halves the number of them in the bracket.
        count = above.view(np.int64) - below.view(np.int64)
        middle = (below.view(np.int64) + count // 2).view(FLOAT64)
        inside = np.clip(newton, np.nextafter(below, highest), np.nextafter(above, 0))
        halves = np.isnan(newton) | (step >= _NEWTON_STEPS and step % 2 == 0)
        settled = (np.maximum(abs(gap), abs(change)) < 1e-9) | (count <= 1) | ~(abs(gap) > 0)
        last = np.where(gap == 0, here, np.clip(np.nan_to_num(newton), below, above))
        last[np.isnan(gap)] = np.nan
        x[going] = np.where(settled, last, np.where(halves, middle, inside))
        if not (going := going[~settled]).size:
            break
    return x


def _checked(tails: Tails, highest: float, guess: np.ndarray, *operands: np.ndarray) -> np.ndarray:
    """SciPy's `guess` at ordinary operands, and the solution from there at the others."""
    *shapes, p, _ = operands
    is_ordinary, is_inside = (p > 1e-9) & (guess > 1e-100), (p > 0) & (p < 1)
    for shape in shapes:
        is_ordinary = is_ordinary & (shape > 0.01) & (shape < 1000)
        is_inside = is_inside & (shape > 0) & (shape < math.inf)
    if (doubtful := is_inside & ~is_ordinary).any():
        guess = np.array(guess)
        chosen = (np.broadcast_to(x, guess.shape)[doubtful] for x in operands)
        guess[doubtful] = _solved(tails, highest, guess[doubtful], *chosen)
    return guess


def _gamma_on_the_host(
    scipy: ModuleType, a: np.ndarray, p: np.ndarray, upper: np.ndarray
) -> np.ndarray:
    guess = by_side(upper, scipy.gammaincinv, scipy.gammainccinv, a, p)
    return _checked(gamma_tails, math.inf, guess, a, p, upper)


def _beta_on_the_host(
    scipy: ModuleType, a: np.ndarray, b: np.ndarray, p: np.ndarray, upper: np.ndarray
) -> np.ndarray:
    # Far out, SciPy's search may take very long.
    is_safe = (np.minimum(a, b) > 1e-3) & (np.maximum(a, b) < 1e9) & (p > 1e-30)
    asked = trusted(is_safe | (p == 0) | (p == 1), p)
    guess = by_side(upper, scipy.betaincinv, scipy.betainccinv, a, b, asked)
    guess = np.where(np.isnan(guess) & (p > 0) & (p < 1) & (a > 0) & (b > 0), a / (a + b), guess)
    return _checked(beta_tails, 1, guess, a, b, p, upper)


def _implicit_gradient(
    tails: Tails, x: Array, wanted: Sequence[bool], *operands: Array
) -> list[Array | None]:
    *shapes, _, upper = operands
    gradient: list[Array | None] = [None] * len(operands)
    if wanted[-2]:
        log_density = select(x == math.inf, -math.inf, tails.density.log(*shapes, x))
        size = select(log_density == math.inf, 0, prims.exp(-log_density))
        gradient[-2] = select(upper == 1, -size, size)
    if any(wanted[:-2]):
        tail, inside, limit = tails.integrated(*shapes, x)
        ratio = select(tail.upper, tail.integral, -tail.integral)
        for position in np.flatnonzero(wanted[:-2]).tolist():
            derivative = tail.jacobian * (ratio * tail.log_derivative(position))
            gradient[position] = select(inside, derivative, 0 * limit)
    return gradient


def _beta_gradient(x: Array, wanted: Sequence[bool], *operands: Array) -> list[Array | None]:
    """Near 1, the digits of `1 - x` are those of the mirrored distribution's quantile."""
    (a, b, p, upper), mirrored = operands, x > 0.9999
    x = patched(x, mirrored, lambda: beta_quantile(b, a, select(mirrored, p, math.nan), 1 - upper))
    a, b, upper = (select(mirrored, *pair) for pair in ((b, a), (a, b), (1 - upper, upper)))
    by_shapes = any(wanted[:2])
    first, second, by_p, _ = _implicit_gradient(
        beta_tails, x, [by_shapes, by_shapes, *wanted[2:]], a, b, p, upper
    )
    pairs = (second, first), (first, second), (by_p, by_p)
    return [*(None if u is None else select(mirrored, -u, v) for u, v in pairs), None]


gamma_quantile = Special(
    "gamma_quantile",
    *[None] * 3,
    impl=_gamma_on_the_host,
    gradient=lambda x, wanted, *operands: _implicit_gradient(gamma_tails, x, wanted, *operands),
)
beta_quantile: Special = Special(
    "beta_quantile", *[None] * 4, impl=_beta_on_the_host, gradient=_beta_gradient
)


def _cornish_fisher(z: Array, third: Array, fourth: Array, fifth: Array) -> Array:
    """The quantile at `ndtr(z)`, given mean 0, variance 1 and these next cumulants."""
    s = z * z
    second_order = fourth * (s - 3) / 24 - third * third * (2 * s - 5) / 36
    third_order = fifth * (s * (s - 6) + 3) / 120 - third * fourth * (s * (s - 5) + 2) / 24
    third_order = third_order + third**3 * (s * (12 * s - 53) + 17) / 324
    return z + (third * (s - 1) / 6 + (z * second_order + third_order))


def _nearly_normal(least: Array, total: Array, p: Array) -> Array:
    return (least > _NEARLY_NORMAL) & (total < math.inf) & (p > 0) & (p < 1)


def _gamma_inverse(a: Array, p: Array, upper: int) -> Array:
    def series() -> Array:
        root, z = prims.sqrt(a), (1 - 2 * upper) * ndtri(p)
        return a + root * _cornish_fisher(z, 2 / root, 6 / a, 24 / a / root)

    dtype, a, p = a.dtype, prims.convert(a, FLOAT64), prims.convert(p, FLOAT64)
    is_large = _nearly_normal(a, a, p)
    usual = gamma_quantile(a, select(is_large, math.nan, p), upper)
    return prims.convert(patched(usual, is_large, series), dtype)


def gammaincinv(a: Array, p: Array) -> Array:
    return _gamma_inverse(a, p, 0)


def gammainccinv(a: Array, p: Array) -> Array:
    return _gamma_inverse(a, p, 1)


def betaincinv(a: Array, b: Array, p: Array) -> Array:
    def series() -> Array:
        # The smaller shape comes first, so that neither the mean nor its derivatives cancel.
        small, large, n = select(a < b, a, b), select(a < b, b, a), a + b
        mean, z = small / n, select(a < b, ndtri(p), -ndtri(p))
        spread, lean = mean * (1 - mean), (large - small) / n
        width = 1 / prims.sqrt(spread * (n + 1))
        second, third, fourth = ((n + 1) / (n + k) for k in (2, 3, 4))
        skew = 2 * lean * second * width
        kurtosis = 6 * (lean * lean * second - spread) * third * width**2
        fifth = 24 * lean * (lean * lean * second - 3 * spread) * third * fourth * width**3
        x = mean + spread * width * _cornish_fisher(z, skew, kurtosis, fifth)
        return select(a < b, x, 1 - x)

    dtype, (a, b, p) = a.dtype, (prims.convert(x, FLOAT64) for x in (a, b, p))
    is_large = _nearly_normal(prims.minimum(a, b), a + b, p)
    usual = beta_quantile(a, b, select(is_large, math.nan, p), 0)
    return prims.convert(patched(usual, is_large, series), dtype)
