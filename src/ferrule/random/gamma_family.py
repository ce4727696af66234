"""The gamma distribution, and those made of it, with derivatives by their shape parameters.

A draw is kept as its logarithm, since for a small shape the draw itself underflows. Its derivative
is that of the quantile at which it lies (Figurnov, Mohamed and Mnih, 2018).
"""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import DTypeLike

from ferrule import lax
from ferrule import numpy as xp
from ferrule.core.array import Array, ArrayLike
from ferrule.numpy.arguments import ShapeLike, SizeLike, as_length, as_shape
from ferrule.numpy.conversion import to_array
from ferrule.primitives.checks import shape_error
from ferrule.primitives.special.incomplete import log_quantile_derivative
from ferrule.random.arguments import as_floats, positive
from ferrule.random.basic import normal, uniform
from ferrule.random.continuous import exponential
from ferrule.random.keys import split
from ferrule.random.rejection import until_accepted
from ferrule.transforms.custom.functions import custom_jvp

# Below this shape a draw is 0 and so is its derivative, while that of its log may overflow.
_TINY = 1e-140


@custom_jvp
def _at_fixed_quantile(a: Array, log_x: Array) -> Array:
    return log_x


@_at_fixed_quantile.defjvp
def _at_fixed_quantile_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    log_x = _at_fixed_quantile(*primals)
    return log_x, tangents[0] * log_quantile_derivative(primals[0], log_x)


def _log_draw(key: ArrayLike, a: Array) -> Array:
    """Marsaglia and Tsang's method (2000). A shape below 1 is raised by 1, then scaled back."""
    fixed = lax.stop_gradient(a)
    d = xp.where(fixed < 1, fixed + 1, fixed) - 1 / 3

    def propose(key: Array) -> tuple[Array, Array]:
        first, second = split(key)
        x = normal(first, a.shape)
        y = x / (3 * xp.sqrt(d))
        log_cube = 3 * xp.log1p(y)
        # For a large shape, the terms of the log of the odds cancel down to this series.
        series = d * y**4 * (-3 / 4 + y * (3 / 5 - y / 2))
        odds = xp.where(abs(y) < 1e-3, series, x * x / 2 + d * (log_cube - y * (3 + y * (3 + y))))
        return log_cube, (y <= -1) | (-exponential(second, a.shape) > odds)

    first, second = split(key)
    log_x = xp.log(d) + until_accepted(first, propose, d)
    log_x = log_x - xp.where(fixed < 1, exponential(second, a.shape) / fixed, 0)
    return _at_fixed_quantile(a, log_x)


def _log_draw_for_exp(key: ArrayLike, a: Array) -> Array:
    """A draw that will be exponentiated. Where it is then surely 0, it has no derivative."""
    log_x = _log_draw(key, a)
    return xp.where(a < _TINY, lax.stop_gradient(log_x), log_x)


def _draw(key: ArrayLike, a: Array) -> Array:
    return xp.exp(_log_draw_for_exp(key, a))


def loggamma(
    key: ArrayLike, a: ArrayLike, shape: ShapeLike | None = None, dtype: DTypeLike | None = None
) -> Array:
    """The logarithm of what `gamma` draws, which does not underflow for small `a`."""
    return as_floats("loggamma", _log_draw(key, *positive("loggamma", shape, a)), dtype)


def gamma(
    key: ArrayLike, a: ArrayLike, shape: ShapeLike | None = None, dtype: DTypeLike | None = None
) -> Array:
    """Values with a density in proportion to `x**(a - 1) * exp(-x)`."""
    return as_floats("gamma", _draw(key, *positive("gamma", shape, a)), dtype)


def _proportions(key: ArrayLike, alpha: Array) -> Array:
    # If all are tiny, one proportion is 1, with odds that only their ratios decide.
    all_tiny = xp.max(alpha, -1, keepdims=True, initial=0) < _TINY**2
    logs = _log_draw_for_exp(key, xp.where(all_tiny, alpha / _TINY, alpha))
    weights = xp.exp(logs - lax.stop_gradient(xp.max(logs, -1, keepdims=True, initial=-math.inf)))
    return weights / xp.sum(weights, -1, keepdims=True)


def dirichlet(
    key: ArrayLike, alpha: ArrayLike, shape: ShapeLike | None = None, dtype: DTypeLike | None = None
) -> Array:
    """Proportions with the concentrations `alpha`, along a last axis after `shape`."""
    alpha = to_array(alpha)
    if not alpha.shape:
        raise shape_error("dirichlet was given a scalar alpha. Give one for each class.")
    shape = None if shape is None else (*as_shape(shape), alpha.shape[-1])
    return as_floats("dirichlet", _proportions(key, *positive("dirichlet", shape, alpha)), dtype)


def beta(
    key: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    shape: ShapeLike | None = None,
    dtype: DTypeLike | None = None,
) -> Array:
    """Values in [0, 1] with a density in proportion to `x**(a - 1) * (1 - x)**(b - 1)`."""
    alpha = xp.stack(positive("beta", shape, a, b), -1)
    return as_floats("beta", _proportions(key, alpha)[..., 0], dtype)


def chisquare(
    key: ArrayLike, df: ArrayLike, shape: ShapeLike | None = None, dtype: DTypeLike | None = None
) -> Array:
    """Chi-squared values with `df` degrees of freedom."""
    (df,) = positive("chisquare", shape, df)
    return as_floats("chisquare", 2 * _draw(key, df / 2), dtype)


def _log_mean_square(key: ArrayLike, df: Array) -> Array:
    """The logarithm of a chi-squared value over its degrees of freedom."""
    return xp.where(df == math.inf, 0, _log_draw(key, df / 2) - xp.log(df / 2))


def t(
    key: ArrayLike, df: ArrayLike, shape: ShapeLike | None = None, dtype: DTypeLike | None = None
) -> Array:
    """Student's t with `df` degrees of freedom."""
    (df,), (first, second) = positive("t", shape, df), split(key)
    values = normal(first, df.shape) * xp.exp(-0.5 * _log_mean_square(second, df))
    return as_floats("t", values, dtype)


def f(
    key: ArrayLike,
    dfnum: ArrayLike,
    dfden: ArrayLike,
    shape: ShapeLike | None = None,
    dtype: DTypeLike | None = None,
) -> Array:
    """Fisher's F: the ratio of two mean squares with these degrees of freedom."""
    above, below = map(_log_mean_square, split(key), positive("f", shape, dfnum, dfden))
    return as_floats("f", xp.exp(above - below), dtype)


def generalized_normal(
    key: ArrayLike, p: ArrayLike, shape: ShapeLike | None = None, dtype: DTypeLike | None = None
) -> Array:
    """Values with a density in proportion to `exp(-abs(x)**p)`."""
    (p,), (first, second) = positive("generalized_normal", shape, p), split(key)
    values = uniform(first, p.shape, None, -1, 1) * xp.exp(_log_draw(second, 1 + 1 / p) / p)
    return as_floats("generalized_normal", values, dtype)


def ball(
    key: ArrayLike,
    d: SizeLike,
    p: float | np.ndarray | Array = 2,
    shape: ShapeLike = (),
    dtype: DTypeLike | None = None,
) -> Array:
    """Points spread evenly in the unit ball of the `p`-norm in `d` dimensions (Barthe et al.)."""
    first, second = split(key)
    x = generalized_normal(first, p, (*as_shape(shape), as_length(d)))
    radius = (xp.sum(abs(x) ** p, -1) + exponential(second, shape)) ** (1 / p)
    return as_floats("ball", x / radius[..., None], dtype)
