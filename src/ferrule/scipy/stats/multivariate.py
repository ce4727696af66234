"""Densities of vectors."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from ferrule import lax
from ferrule import numpy as xp
from ferrule import primitives as prims
from ferrule.core.array import Array
from ferrule.numpy.promotion import align, promote_inexact
from ferrule.primitives.checks import require_kind, shape_error
from ferrule.primitives.special.building import FLOAT64, patched
from ferrule.primitives.special.densities import gamma_density, poisson_mass
from ferrule.primitives.special.gamma_function import log_factorial
from ferrule.primitives.special.gamma_ratios import log_rising
from ferrule.primitives.special.logarithms import elementary
from ferrule.scipy import special
from ferrule.scipy.stats.distribution import exponential
from ferrule.typing import ArrayLike


def _independent_logpdf(offset: Array, variance: Array) -> Array:
    white = offset / xp.sqrt(variance)  # the square of the offset itself may overflow
    return -0.5 * white * white - 0.5 * (xp.log(variance) + math.log(2 * math.pi))


def normal_logpdf(x: ArrayLike, mean: ArrayLike = 0.0, cov: ArrayLike = 1.0) -> Array:
    # The last axis holds the coordinates, unless both `mean` and `cov` are scalars.
    x, mean, cov = promote_inexact(x, mean, cov)
    offset = x - mean
    if not mean.shape and not cov.shape:
        return _independent_logpdf(offset, cov)
    offset = xp.atleast_1d(offset)
    size = offset.shape[-1]
    if cov.shape[-2:] not in ((), (size,), (size, size)):
        raise shape_error(
            f"a covariance of shape {cov.shape} does not fit points of {size} coordinates. "
            "Give a square matrix, its diagonal, or one variance."
        )
    if cov.ndim < 2:
        return xp.sum(_independent_logpdf(offset, cov), -1)
    factor = lax.linalg.cholesky(cov)
    if cov.ndim == 2:  # one solve serves all the points
        rows = offset.reshape(math.prod(offset.shape[:-1]), size)
    else:
        batch = xp.broadcast_shapes(offset.shape[:-1], cov.shape[:-2])
        offset = xp.broadcast_to(offset, (*batch, size))
        rows, factor = offset[..., None, :], xp.broadcast_to(factor, (*batch, size, size))
    white = lax.linalg.triangular_solve(factor, rows, lower=True, transpose_a=True)
    white = white.reshape(offset.shape)
    log_scales = xp.log(xp.diagonal(factor, 0, -2, -1))
    return -0.5 * xp.sum(white * white + math.log(2 * math.pi), -1) - xp.sum(log_scales, -1)


def normal_pdf(x: ArrayLike, mean: ArrayLike = 0.0, cov: ArrayLike = 1.0) -> Array:
    return exponential(normal_logpdf(x, mean, cov))


# --- On the simplex

# The first operand, with the derivatives of the second
_with_derivatives_of = elementary(
    "with_derivatives_of", lambda value, model: value, None, lambda z, *_: prims.scalar(1, z.dtype)
)


class _Product(NamedTuple):
    """`exp(log_constant) * prod(bases**powers)` along `axis`, whose logarithm is `log`.

    That is computed apart, since with large powers the plain sum cancels. Its derivatives do not.
    """

    log: Array
    bases: Array
    powers: Array
    log_constant: Array
    axis: int

    def _plain(self, bases: Array) -> Array:
        return xp.sum(special.xlogy(self.powers, bases), self.axis) + self.log_constant

    def logarithm(self) -> Array:
        return _with_derivatives_of(*xp.broadcast_arrays(self.log, self._plain(self.bases)))

    def value(self) -> Array:
        def at_edge() -> Array:  # a power has derivatives at 0, which its logarithm lacks
            factors = xp.where(is_zero, self.bases**self.powers, 1)
            return xp.prod(factors, self.axis) * xp.exp(
                self._plain(xp.where(is_zero, 1, self.bases))
            )

        is_zero, usual = self.bases == 0, exponential(self.logarithm())
        return patched(usual, xp.broadcast_to(xp.any(is_zero, self.axis), usual.shape), at_edge)


def _sums_to_one(proportions: Array, axis: int) -> Array:
    tolerance = max(1e-6, 8 * float(xp.finfo(proportions.dtype).eps))
    return abs(xp.sum(proportions, axis) - 1) <= tolerance


def _dirichlet(x: ArrayLike, alpha: ArrayLike, in_logs: bool) -> Array:
    # As in SciPy, the first axis of `x` holds the proportions, and the last may be left out.
    x, alpha = promote_inexact(x, alpha)
    require_kind("dirichlet", x.type, "f")
    if alpha.ndim != 1 or not x.shape or x.shape[0] not in (alpha.shape[0], alpha.shape[0] - 1):
        raise shape_error(
            f"proportions of shape {x.shape} do not fit an alpha of shape {alpha.shape}. "
            "Give a vector alpha, with the proportions along the first axis of x."
        )
    if x.shape[0] != alpha.shape[0]:
        x = xp.concatenate([x, 1 - xp.sum(x, 0, keepdims=True)])
    inside = (xp.all(x >= 0, 0) & _sums_to_one(x, 0)) | xp.any(xp.isnan(x), 0)
    dtype, x, alpha = x.dtype, x.astype(FLOAT64), alpha.astype(FLOAT64)
    shapes = xp.expand_dims(alpha, tuple(range(1, x.ndim)))

    # The proportions are those of independent gamma variables, given their sum.
    fixed, total = prims.stop_gradient(shapes), prims.stop_gradient(xp.sum(alpha))
    scale = xp.maximum(total, 1)
    log = xp.sum(gamma_density.log(*align([fixed, scale * prims.stop_gradient(x)])), 0)
    log = log - gamma_density.log(total, scale) + (x.shape[0] - 1) * xp.log(scale)

    # The largest shape may be nearly the total, so their log-gammas are subtracted in one step. The
    # density is proportional to each small shape, which is kept as a factor for its derivatives.
    is_largest = xp.arange(alpha.shape[0]) == xp.argmax(alpha)
    largest, rest = (xp.sum(xp.where(chosen, alpha, 0)) for chosen in (is_largest, ~is_largest))
    is_factor = (alpha < 1) & ~is_largest & (not in_logs)
    factors = xp.where(is_factor, alpha, 1)
    gammas = xp.where(is_factor, log_factorial(alpha) - xp.log(prims.stop_gradient(alpha)), 0)
    gammas = xp.where(is_factor | is_largest, gammas, special.gammaln(alpha))
    product = _Product(log, x, shapes - 1, log_rising(largest, rest) - xp.sum(gammas), 0)
    if in_logs:
        value = xp.where(inside, product.logarithm(), -math.inf)
    else:
        value = xp.where(
            inside, product.value() * xp.prod(factors / prims.stop_gradient(factors)), 0
        )
    return xp.where(xp.all(alpha > 0), value, math.nan).astype(dtype)


def dirichlet_logpdf(x: ArrayLike, alpha: ArrayLike) -> Array:
    return _dirichlet(x, alpha, in_logs=True)


def dirichlet_pdf(x: ArrayLike, alpha: ArrayLike) -> Array:
    return _dirichlet(x, alpha, in_logs=False)


def _multinomial(
    operands: list[Array], function: Callable[[_Product], Array], outside: float
) -> Array:
    x, n, p = operands
    require_kind("multinomial", x.type, "f")
    valid = xp.all(p >= 0, -1) & _sums_to_one(p, -1) & ~xp.any(xp.isnan(x), -1)
    dtype, (x, n, p) = x.dtype, (each.astype(FLOAT64) for each in operands)
    inside = xp.all((x >= 0) & (x == xp.floor(x)), -1) & (xp.sum(x, -1).astype(dtype) == n)
    # The counts are independent Poisson variables, given their sum.
    counts, total, proportions = map(prims.stop_gradient, (x, n, p))
    log = xp.sum(poisson_mass.log(*align([counts, total[..., None] * proportions])), -1)
    constant = log_factorial(n) - xp.sum(log_factorial(x), -1)
    value = function(_Product(log - poisson_mass.log(total, total), p, x, constant, -1))
    return xp.where(valid, xp.where(inside, value, outside), math.nan).astype(dtype)


def multinomial_logpmf(x: ArrayLike, n: ArrayLike, p: ArrayLike) -> Array:
    return _multinomial(promote_inexact(x, n, p), _Product.logarithm, -math.inf)


def multinomial_pmf(x: ArrayLike, n: ArrayLike, p: ArrayLike) -> Array:
    return _multinomial(promote_inexact(x, n, p), _Product.value, 0)
