"""Log-densities of vectors."""

from __future__ import annotations

import math
from typing import Any

from ferrule import lax
from ferrule import numpy as xp
from ferrule.core.array import Array
from ferrule.numpy.promotion import promote_inexact
from ferrule.ops.checks import shape_error
from ferrule.scipy import special


def normal_logpdf(x: Any, mean: Any = 0.0, cov: Any = 1.0) -> Array:
    # The last axis holds the coordinates, unless both `mean` and `cov` are scalars.
    x, mean, cov = promote_inexact(x, mean, cov)
    offset = x - mean
    if not mean.shape and not cov.shape:
        return -0.5 * (offset * offset / cov + xp.log(2 * math.pi * cov))
    offset = xp.atleast_1d(offset)
    size = offset.shape[-1]
    if cov.shape[-2:] not in ((), (size,), (size, size)):
        raise shape_error(
            f"a covariance of shape {cov.shape} does not fit points of {size} coordinates. "
            "Give a square matrix, its diagonal, or one variance."
        )
    if cov.ndim < 2:
        return -0.5 * xp.sum(offset * offset / cov + xp.log(2 * math.pi * cov), -1)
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


def _sums_to_one(shares: Array, axis: int) -> Array:
    return abs(xp.sum(shares, axis) - 1) <= max(1e-6, 8 * float(xp.finfo(shares.dtype).eps))


def dirichlet_logpdf(x: Any, alpha: Any) -> Array:
    # As in SciPy, the first axis of `x` holds the shares, and the last share may be left out.
    x, alpha = promote_inexact(x, alpha)
    if alpha.ndim != 1 or not x.shape or x.shape[0] not in (alpha.shape[0], alpha.shape[0] - 1):
        raise shape_error(
            f"shares of shape {x.shape} do not fit an alpha of shape {alpha.shape}. Give a vector "
            "alpha, with the shares along the first axis of x."
        )
    if x.shape[0] != alpha.shape[0]:
        x = xp.concatenate([x, 1 - xp.sum(x, 0, keepdims=True)])
    powers = xp.expand_dims(alpha - 1, tuple(range(1, x.ndim)))
    constant = special.gammaln(xp.sum(alpha)) - xp.sum(special.gammaln(alpha))
    inside = (xp.all(x >= 0, 0) & _sums_to_one(x, 0)) | xp.any(xp.isnan(x), 0)
    value = xp.where(inside, xp.sum(special.xlogy(powers, x), 0) + constant, -math.inf)
    return xp.where(xp.all(alpha > 0), value, math.nan)


def multinomial_logpmf(x: Any, n: Any, p: Any) -> Array:
    x, n, p = promote_inexact(x, n, p)
    value = special.gammaln(n + 1) + xp.sum(special.xlogy(x, p) - special.gammaln(x + 1), -1)
    inside = xp.all((x >= 0) & (x == xp.floor(x)), -1) & (xp.sum(x, -1) == n)
    valid = xp.all(p >= 0, -1) & _sums_to_one(p, -1) & ~xp.any(xp.isnan(x), -1)
    return xp.where(valid, xp.where(inside, value, -math.inf), math.nan)
