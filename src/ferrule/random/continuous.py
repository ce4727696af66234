"""Distributions that are a formula of uniform or normal values, and so are differentiable.

Each is worked out in float64 and then rounded, so a narrower dtype keeps the tails.
"""

from __future__ import annotations

import math

from numpy.typing import DTypeLike

from ferrule import numpy as xp
from ferrule.core.array import Array, ArrayLike
from ferrule.numpy.arguments import ShapeLike, SizeLike, as_length, as_shape, require_choice
from ferrule.numpy.conversion import cast
from ferrule.numpy.promotion import FLOAT64, common_shape, stretch
from ferrule.primitives.checks import shape_error
from ferrule.primitives.special.error_function import erfcx, log_ndtr, ndtri
from ferrule.random.arguments import (
    as_floats,
    dtype_of_kind,
    float_dtype,
    parameters,
    positive,
    require,
)
from ferrule.random.basic import normal
from ferrule.random.keys import open_unit


def exponential(key: ArrayLike, shape: ShapeLike = (), dtype: DTypeLike | None = None) -> Array:
    """Exponential values of mean 1."""
    return as_floats("exponential", -xp.log(open_unit(key, as_shape(shape))), dtype)


def gumbel(key: ArrayLike, shape: ShapeLike = (), dtype: DTypeLike | None = None) -> Array:
    """Values with the distribution function `exp(-exp(-x))`."""
    return as_floats("gumbel", -xp.log(exponential(key, shape)), dtype)


def laplace(key: ArrayLike, shape: ShapeLike = (), dtype: DTypeLike | None = None) -> Array:
    """Values with the density `exp(-abs(x)) / 2`."""
    u = 2 * open_unit(key, as_shape(shape)) - 1
    return as_floats("laplace", xp.copysign(xp.log1p(-abs(u)), u), dtype)


def logistic(key: ArrayLike, shape: ShapeLike = (), dtype: DTypeLike | None = None) -> Array:
    """Values whose distribution function is the sigmoid."""
    u = open_unit(key, as_shape(shape))
    return as_floats("logistic", xp.log(u / (1 - u)), dtype)


def cauchy(key: ArrayLike, shape: ShapeLike = (), dtype: DTypeLike | None = None) -> Array:
    """Values with the density `1 / (pi * (1 + x**2))`."""
    return as_floats("cauchy", xp.tan(math.pi * (open_unit(key, as_shape(shape)) - 0.5)), dtype)


def maxwell(key: ArrayLike, shape: ShapeLike = (), dtype: DTypeLike | None = None) -> Array:
    """The lengths of normal vectors in three dimensions."""
    return as_floats("maxwell", xp.sqrt(xp.sum(normal(key, (3, *as_shape(shape))) ** 2, 0)), dtype)


def lognormal(
    key: ArrayLike,
    sigma: ArrayLike = 1.0,
    shape: ShapeLike | None = None,
    dtype: DTypeLike | None = None,
) -> Array:
    """Values whose logarithm is normal, with mean 0 and standard deviation `sigma`."""
    sigma = require("lognormal", "sigma >= 0", lambda spread: spread >= 0, sigma)
    (sigma,) = parameters("lognormal", shape, sigma)
    sigma = xp.where(sigma >= 0, sigma, math.nan)
    return as_floats("lognormal", xp.exp(sigma * normal(key, sigma.shape)), dtype)


def pareto(
    key: ArrayLike, b: ArrayLike, shape: ShapeLike | None = None, dtype: DTypeLike | None = None
) -> Array:
    """Values from 1 up, with the density `b / x**(b + 1)`."""
    (b,) = positive("pareto", shape, b)
    return as_floats("pareto", xp.exp(exponential(key, b.shape) / b), dtype)


def rayleigh(
    key: ArrayLike, scale: ArrayLike, shape: ShapeLike | None = None, dtype: DTypeLike | None = None
) -> Array:
    """The lengths of normal vectors in two dimensions, times `scale`."""
    (scale,) = positive("rayleigh", shape, scale)
    return as_floats("rayleigh", scale * xp.sqrt(2 * exponential(key, scale.shape)), dtype)


def weibull_min(
    key: ArrayLike,
    scale: ArrayLike,
    concentration: ArrayLike,
    shape: ShapeLike | None = None,
    dtype: DTypeLike | None = None,
) -> Array:
    """Values with the survival function `exp(-(x / scale)**concentration)`."""
    scale, power = positive("weibull_min", shape, scale, concentration)
    return as_floats("weibull_min", scale * exponential(key, scale.shape) ** (1 / power), dtype)


def triangular(
    key: ArrayLike,
    left: ArrayLike,
    mode: ArrayLike,
    right: ArrayLike,
    shape: ShapeLike | None = None,
    dtype: DTypeLike | None = None,
) -> Array:
    """Values whose density rises from `left` to `mode` and falls to `right`."""
    left = require(
        "triangular",
        "left <= mode <= right",
        lambda a, b, c: (a <= b) & (b <= c),
        left,
        mode,
        right,
    )
    left, mode, right = parameters("triangular", shape, left, mode, right)
    u, width = open_unit(key, left.shape), right - left
    rising = left + xp.sqrt(u * width * (mode - left))
    falling = right - xp.sqrt((1 - u) * width * (right - mode))
    values = xp.where(u * width < mode - left, rising, falling)
    values = xp.where((left > mode) | (mode > right), math.nan, values)
    return as_floats("triangular", values, dtype)


def _normal_quantile(log_p: Array) -> Array:
    """`ndtri(exp(log_p))`, also where `exp` would underflow."""
    far = log_p < -600
    target = xp.where(far, log_p, -600)
    x = -xp.sqrt(-2 * target - xp.log(-4 * math.pi * target))
    for _ in range(2):  # Newton's steps from the asymptote
        x = x - (log_ndtr(x) - target) * math.sqrt(math.pi / 2) * erfcx(x * -math.sqrt(0.5))
    return xp.where(far, x, ndtri(xp.exp(log_p)))


def truncated_normal(
    key: ArrayLike,
    lower: ArrayLike,
    upper: ArrayLike,
    shape: ShapeLike | None = None,
    dtype: DTypeLike | None = None,
) -> Array:
    """Normal values strictly between `lower` and `upper`, however far out in a tail those lie."""
    lower = require("truncated_normal", "lower < upper", lambda a, b: a < b, lower, upper)
    dtype = float_dtype("truncated_normal", dtype)
    lower, upper = parameters("truncated_normal", shape, lower, upper)
    # Mirror the range into the left tail, where the distribution function keeps its digits.
    mirrored = lower > -upper
    u = open_unit(key, lower.shape)
    u = xp.where(mirrored, 1 - u, u)
    low, high = xp.where(mirrored, -upper, lower), xp.where(mirrored, -lower, upper)
    log_low = xp.where(low == -math.inf, -math.inf, log_ndtr(low))
    log_high = xp.where(high == math.inf, 0, log_ndtr(high))
    x = _normal_quantile(log_high + xp.log(u + (1 - u) * xp.exp(log_low - log_high)))
    x = xp.where(high < -1e100, high, x)  # the density there is below what a logarithm can hold
    x = cast(xp.where(lower < upper, xp.where(mirrored, -x, x), math.nan), dtype)
    first = xp.nextafter(cast(lower, dtype), math.inf)
    last = xp.nextafter(cast(upper, dtype), -math.inf)
    return xp.where(x < first, first, xp.where(x > last, last, x))


def multivariate_normal(
    key: ArrayLike,
    mean: ArrayLike,
    cov: ArrayLike,
    shape: ShapeLike | None = None,
    dtype: DTypeLike | None = None,
    method: str = "cholesky",
) -> Array:
    """Normal vectors along a last axis after `shape`. A singular `cov` needs "svd" or "eigh"."""
    require_choice("multivariate_normal", "method", method, ("cholesky", "svd", "eigh"))
    (mean,), (cov,) = (parameters("multivariate_normal", None, x) for x in (mean, cov))
    if not mean.shape or cov.shape[-2:] != mean.shape[-1:] * 2:
        raise shape_error(
            f"a mean of shape {mean.shape} does not fit a covariance of shape {cov.shape}. "
            "Give shapes (..., n) and (..., n, n)."
        )
    batch = common_shape(mean.shape[:-1], cov.shape[:-2]) if shape is None else as_shape(shape)
    if method == "cholesky":
        factor = xp.linalg.cholesky(cov)
    else:
        variances, directions = xp.linalg.eigh(cov)
        rounding = 1e-6 * variances[..., -1:]  # a variance further below 0 gives NaN
        variances = xp.where((variances < 0) & (variances >= -rounding), 0, variances)
        factor = directions * xp.sqrt(variances)[..., None, :]
    noise = normal(key, (*batch, mean.shape[-1]))
    values = mean + xp.einsum("...ij,...j->...i", factor, noise)
    return as_floats("multivariate_normal", stretch(values, noise.shape), dtype)


def orthogonal(
    key: ArrayLike,
    n: SizeLike,
    shape: ShapeLike = (),
    dtype: DTypeLike | None = None,
    m: SizeLike | None = None,
) -> Array:
    """Uniformly drawn `n` by `m` matrices, whose rows or columns, the fewer, are orthonormal."""
    dtype = dtype_of_kind("orthogonal", dtype, FLOAT64, "fc")
    n, m = as_length(n), as_length(n if m is None else m)
    noise = normal(key, (*as_shape(shape), max(n, m), min(n, m)), xp.result_type(dtype, FLOAT64))
    q, r = xp.linalg.qr(noise)
    q = q * xp.sign(xp.diagonal(r, 0, -2, -1))[..., None, :]  # undo the factorisation's choice
    return cast(q if n >= m else xp.matrix_transpose(q), dtype)
