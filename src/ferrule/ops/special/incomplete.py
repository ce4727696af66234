"""The incomplete gamma and beta functions, and the products with logarithms in their densities."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from ferrule import ops
from ferrule.core.array import Array
from ferrule.ops import Elementwise, select
from ferrule.ops.special.building import FLOAT64, no_derivative, special_function
from ferrule.ops.special.gamma_function import betaln, digamma, gammaln


def _times_logarithm(name: str, log: Elementwise, offset: int) -> Elementwise:
    """`x * log(offset + y)`, which is 0 wherever `x` is."""
    return special_function(
        name,
        lambda z, x, y: log(y),
        lambda z, x, y: x / select((x == 0) & (y == -offset), 1, y + offset),
        formula=lambda x, y: select((x == 0) & (y == y), 0, x * log(y)),
    )


xlogy = _times_logarithm("xlogy", ops.log, 0)
xlog1py = _times_logarithm("xlog1py", ops.log1p, 1)

# --- How a quantile of the gamma distribution moves with the shape `a`

_SERIES_BELOW, _SERIES_TERMS = 2.0, 24
_NODES = 40
_NEGLIGIBLE = 40.0  # an integrand is cut off where it has fallen by exp(-_NEGLIGIBLE)


def log_quantile_slope(a: Array, log_x: Array) -> Array:
    """The derivative of `log(x)` by `a` that holds `gammainc(a, x)` fixed, for float64s.

    It takes a fixed number of ordinary operations, so it has derivatives of its own.
    """
    shape = a.shape or log_x.shape
    a, log_x = ops.broadcast_to(a, shape), ops.broadcast_to(log_x, shape)
    small = log_x < float(np.log(_SERIES_BELOW))
    series = _slope_by_series(a, select(small, log_x, 0))
    return select(small, series, _slope_by_quadrature(select(small, 1, a), select(small, 1, log_x)))


def _slope_by_series(a: Array, log_x: Array) -> Array:
    """The power series of `gammainc`, differentiated term by term and divided by the density."""
    x = ops.exp(log_x)
    term, weight = 1 / a, digamma(a + 1) - log_x
    total = term * weight
    for k in range(1, _SERIES_TERMS):
        inverse = 1 / (a + k)
        term, weight = term * x * inverse, weight + inverse
        total = total + term * weight
    return total


@functools.cache
def _gauss_legendre() -> tuple[np.ndarray, np.ndarray]:
    nodes, weights = np.polynomial.legendre.leggauss(_NODES)
    return (nodes + 1) / 2, weights / 2


def _slope_by_quadrature(a: Array, log_x: Array) -> Array:
    """The integral of `abs(log(t) - digamma(a))` over the tail beyond `x`, with `t = x * exp(s)`.

    The tail is the one in which that difference keeps its sign, so nothing cancels.
    """
    x, offset = ops.exp(log_x), log_x - digamma(a)
    side = select(offset < 0, ops.scalar(-1, FLOAT64), 1)
    # Newton's steps towards the end of the range, from the root of the exponent's parabola.
    excess = side * (x - a)
    end = side * 2 * _NEGLIGIBLE / (excess + ops.sqrt(excess * excess + 2 * _NEGLIGIBLE * x))
    for _ in range(4):
        growth = x * ops.expm1(end)
        end = end - (growth - a * end - _NEGLIGIBLE) / (growth + x - a)
    end = ops.stop_gradient(end)
    nodes, weights = _gauss_legendre()
    s = end[..., None] * nodes
    density = ops.exp(a[..., None] * s - x[..., None] * ops.expm1(s))
    return end * ops.reduce_sum(density * (offset[..., None] + s) * weights, [a.ndim])


def _in_float64(function: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    return lambda a, x: ops.convert(function(*(ops.convert(v, FLOAT64) for v in (a, x))), x.dtype)


@_in_float64
def _gamma_density(a: Array, x: Array) -> Array:
    return select(x == np.inf, 0, ops.exp(xlogy(a - 1, x) - x - gammaln(a)))


@_in_float64
def _quantile_slope(a: Array, x: Array) -> Array:
    return x * log_quantile_slope(a, ops.log(select(x == 0, 1, x)))


@_in_float64
def _gammainc_by_shape(a: Array, x: Array) -> Array:
    at_end = (x == 0) | (x == np.inf)
    x = select(at_end, 1, x)
    return select(at_end, 0, -_gamma_density(a, x) * _quantile_slope(a, x))


gammainc = special_function(
    "gammainc", lambda z, a, x: _gammainc_by_shape(a, x), lambda z, a, x: _gamma_density(a, x)
)
gammaincc = special_function(
    "gammaincc", lambda z, a, x: -_gammainc_by_shape(a, x), lambda z, a, x: -_gamma_density(a, x)
)
gammaincinv = special_function(
    "gammaincinv", lambda z, a, p: _quantile_slope(a, z), lambda z, a, p: 1 / _gamma_density(a, z)
)
gammainccinv = special_function(
    "gammainccinv", lambda z, a, p: _quantile_slope(a, z), lambda z, a, p: -1 / _gamma_density(a, z)
)


def _beta_density(a: Array, b: Array, x: Array) -> Array:
    return ops.exp(xlogy(a - 1, x) + xlog1py(b - 1, -x) - betaln(a, b))


betainc = special_function(
    "betainc",
    no_derivative("betainc", "a"),
    no_derivative("betainc", "b"),
    lambda z, a, b, x: _beta_density(a, b, x),
)
betaincinv = special_function(
    "betaincinv",
    no_derivative("betaincinv", "a"),
    no_derivative("betaincinv", "b"),
    lambda z, a, b, p: 1 / _beta_density(a, b, z),
)
