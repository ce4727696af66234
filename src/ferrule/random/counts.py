"""Distributions of counts. Small means are drawn by inversion, and large ones by rejection.

The rejection methods and their constants are Hörmann's transformed rejection (1993).
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from ferrule import lax
from ferrule import numpy as xp
from ferrule.core.array import Array, ArrayLike
from ferrule.numpy.arguments import ShapeLike, as_shape
from ferrule.numpy.conversion import cast, to_array
from ferrule.numpy.promotion import FLOAT64, common_shape
from ferrule.primitives.checks import shape_error
from ferrule.primitives.special.gamma_function import gammaln
from ferrule.primitives.value_checks import checked
from ferrule.random.arguments import dtype_of_kind, parameters, require
from ferrule.random.basic import normal
from ferrule.random.continuous import exponential
from ferrule.random.keys import SECOND_DRAW, open_unit, split
from ferrule.random.rejection import repeat_while, until_accepted

_LARGE_MEAN = 10.0
# From this variance on, rounding would spoil rejection, and the skew is too small to measure.
_HUGE_VARIANCE = 2.0**53


def _is_amount(x: Array) -> Array:
    return (x >= 0) & (x < math.inf)


def _as_counts(
    name: str, counts: Array, valid: Array, dtype: DTypeLike | None, default: DTypeLike
) -> Array:
    """Invalid parameters give NaN. Integers have no such value, so then this raises."""
    dtype = dtype_of_kind(name, dtype, default, "if")
    if dtype.kind == "f":
        return cast(xp.where(valid, counts, math.nan), dtype)
    complaint = f"{name} was given an invalid parameter. To get NaN there, pass dtype=float."
    counts = checked(lambda _, valid: valid, complaint, counts, valid)
    complaint = f"a count of {name} does not fit in {dtype}. Pass dtype=float."
    limit = float(np.iinfo(dtype).max + 1)
    return cast(checked(lambda x: x < limit, complaint, counts, error=OverflowError), dtype)


def _by_inversion(key: ArrayLike, chance_of_none: Array, ratio: Callable[[Array], Array]) -> Array:
    """Walk up the distribution function; `ratio(k)` is the chance of `k` over that of `k - 1`."""

    def going(state: tuple[Array, ...]) -> Array:
        _, _, chance, left = state
        return (left > 0) & (chance > 1e-18)  # rounding may leave a little that is never used up

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        k, counts, chance, left = state
        moving, chance = going(state), chance * ratio(k)
        return k + 1, xp.where(moving, k, counts), xp.where(moving, chance, 0), left - chance

    left = open_unit(key, chance_of_none.shape) - chance_of_none
    start: tuple[Array, ...] = xp.asarray(1.0), xp.zeros_like(left), chance_of_none, left
    return repeat_while(lambda state: xp.any(going(state)), step, start)[1]


def _log_factorial_ratio(m: Array, gap: Array) -> Array:
    """`log((m + gap)! / m!) - gap * log(m + 1)`, whose terms would cancel for a large `m`."""
    k = m + gap
    stirling = (k + 0.5) * xp.log1p(gap / (m + 1)) - gap - gap / (12 * (k + 1) * (m + 1))
    return xp.where(m > 1e4, stirling, gammaln(k + 1) - gammaln(m + 1) - gap * xp.log(m + 1))


def _by_rejection(
    key: ArrayLike,
    hat: tuple[Array, Array, Array, Array],
    variance: Array,
    highest: ArrayLike,
    log_chance: Callable[[Array], Array],
) -> Array:
    """`hat` holds the parameters of Hörmann's envelope, which lies above `exp(log_chance(k))`."""
    a, b, centre, height = hat
    huge = variance > _HUGE_VARIANCE

    def propose(key: Array) -> tuple[Array, Array]:
        u, v = open_unit(key, a.shape) - 0.5, open_unit(key, a.shape, SECOND_DRAW)
        margin = 0.5 - abs(u)
        k = xp.floor((2 * a / margin + b) * u + centre)
        above = xp.log(v * height / (a / margin**2 + b)) > log_chance(k)
        return k, ((k < 0) | (k > highest) | above) & ~huge

    limit = xp.floor(centre + xp.sqrt(variance) * normal(key, a.shape))
    return xp.where(huge, limit, until_accepted(key, propose, a))


def poisson(
    key: ArrayLike, lam: ArrayLike, shape: ShapeLike | None = None, dtype: DTypeLike | None = None
) -> Array:
    """Poisson counts of mean `lam`; int64 by default."""
    lam = require("poisson", "a finite lam >= 0", _is_amount, lam)
    (lam,) = lax.stop_gradient(parameters("poisson", shape, lam))
    valid, (first, second) = _is_amount(lam), split(key)
    is_large = valid & (lam >= _LARGE_MEAN)
    small, large = xp.where(valid & ~is_large, lam, 0), xp.where(is_large, lam, math.nan)
    b = 0.931 + 2.53 * xp.sqrt(large)
    hat = -0.059 + 0.02483 * b, b, large + 0.43, 1.1239 + 1.1328 / (b - 3.4)
    mode = xp.floor(large)
    at_mode = xp.where(
        mode > 1e4,
        mode * xp.log1p((large - mode) / mode)
        - (large - mode)
        - (0.5 * xp.log(2 * math.pi * mode) + 1 / (12 * mode)),
        mode * xp.log(large) - large - gammaln(mode + 1),
    )

    def log_chance(k: Array) -> Array:
        return (
            at_mode + (k - mode) * xp.log(large / (mode + 1)) - _log_factorial_ratio(mode, k - mode)
        )

    many = _by_rejection(first, hat, large, math.inf, log_chance)
    few = _by_inversion(second, xp.exp(-small), lambda k: small / k)
    return _as_counts("poisson", xp.where(is_large, many, few), valid, dtype, np.int64)


def binomial(
    key: ArrayLike,
    n: ArrayLike,
    p: ArrayLike,
    shape: ShapeLike | None = None,
    dtype: DTypeLike | None = None,
) -> Array:
    """The successes in `n` trials of chance `p`; float64 by default, as in JAX."""
    n = require("binomial", "a finite n >= 0", _is_amount, n)
    p = require("binomial", "0 <= p <= 1", lambda p: (p >= 0) & (p <= 1), p)
    n, p = lax.stop_gradient(parameters("binomial", shape, n, p))
    valid, (first, second) = _is_amount(n) & (p >= 0) & (p <= 1), split(key)
    n, rarer = xp.floor(n), xp.minimum(p, 1 - p)
    odds, is_large = rarer / (1 - rarer), valid & (n * rarer >= _LARGE_MEAN)
    small, large = xp.where(valid & ~is_large, n, 0), xp.where(is_large, n, math.nan)
    spread = xp.sqrt(large * rarer * (1 - rarer))
    b = 1.15 + 2.53 * spread
    hat = -0.0873 + 0.0248 * b + 0.01 * rarer, b, large * rarer + 0.5, (2.83 + 5.1 / b) * spread
    mode = xp.floor((large + 1) * rarer)

    def log_chance(k: Array) -> Array:  # relative to that of the mode
        rest = _log_factorial_ratio(mode, k - mode) + _log_factorial_ratio(n - mode, mode - k)
        return (k - mode) * xp.log(odds * (n - mode + 1) / (mode + 1)) - rest

    many = _by_rejection(first, hat, spread**2, n, log_chance)
    none = xp.exp(small * xp.log1p(-rarer))
    few = xp.minimum(_by_inversion(second, none, lambda k: odds * (small - k + 1) / k), n)
    counts = xp.where(is_large, many, few)
    return _as_counts("binomial", xp.where(p > 0.5, n - counts, counts), valid, dtype, FLOAT64)


def geometric(
    key: ArrayLike, p: ArrayLike, shape: ShapeLike | None = None, dtype: DTypeLike | None = None
) -> Array:
    """The number of trials of chance `p` up to and including the first success."""
    p = require("geometric", "0 < p <= 1", lambda p: (p > 0) & (p <= 1), p)
    (p,) = parameters("geometric", shape, p)
    trials = xp.floor(-exponential(key, p.shape) / xp.log1p(-p)) + 1
    return _as_counts("geometric", trials, (p > 0) & (p <= 1), dtype, np.int64)


def multinomial(
    key: ArrayLike,
    n: ArrayLike,
    p: ArrayLike,
    *,
    shape: ShapeLike | None = None,
    dtype: DTypeLike | None = None,
) -> Array:
    """How `n` trials fall into the classes along the last axis of `p`; `shape` includes that."""
    n, p = to_array(n), to_array(p)
    if not p.shape:
        raise shape_error("multinomial was given a scalar p. Give a chance for each class.")
    shape = common_shape((*n.shape, 1), p.shape) if shape is None else as_shape(shape)
    (p,), (n,) = parameters("multinomial", shape, p), parameters("multinomial", shape[:-1], n)
    chances = xp.moveaxis(p, -1, 0)
    remaining = lax.cumsum(chances, reverse=True)

    def step(left: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        count = binomial(row[0], left, row[1])
        return left - count, count

    conditional = xp.where(remaining == 0, 0, chances / remaining)
    left, counts = lax.scan(step, xp.floor(n), (split(key, shape[-1]), conditional))
    valid = ((left == 0) & xp.all(p >= 0, -1))[..., None]
    return _as_counts("multinomial", xp.moveaxis(counts, 0, -1), valid, dtype, FLOAT64)
