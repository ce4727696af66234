"""Polynomials, as vectors of coefficients with the highest power first."""

from __future__ import annotations

import functools
from typing import Any, Literal, overload

import numpy as np

from ferrule import primitives as prims
from ferrule.core import dims
from ferrule.core.array import Array, ArrayLike
from ferrule.core.dims import Dim
from ferrule.core.source import located
from ferrule.core.types import INDEX
from ferrule.numpy.arguments import SizeLike, as_axis, as_integer, as_length, numpy_function
from ferrule.numpy.conversion import cast, to_array
from ferrule.numpy.convolution import convolve
from ferrule.numpy.creation import arange, zeros
from ferrule.numpy.editing import trim_zeros
from ferrule.numpy.joining import concatenate, stack
from ferrule.numpy.logic import where
from ferrule.numpy.matrices import eye
from ferrule.numpy.promotion import FLOAT64, common_shape, promote, promote_inexact, stretch
from ferrule.numpy.reductions import sum
from ferrule.numpy.shapes import with_rank
from ferrule.primitives.checks import shape_error
from ferrule.primitives.size_checks import requiring
from ferrule.system.loading import load

_LONGEST_UNROLLED = 32


def _coefficients(name: str, p: ArrayLike) -> Array:
    x = with_rank(to_array(p), 1)
    if x.ndim > 1:
        raise shape_error(f"{name} takes a vector, not shape {x.shape}. Use vmap for a batch.")
    return x


def _order(name: str, m: int) -> int:
    if (order := as_integer(m, f"the order of {name}")) < 0:
        raise ValueError(located(f"{name} cannot have the order {order}. Give 0 or more."))
    return order


@numpy_function
def polyval(p: ArrayLike, x: ArrayLike) -> Array:
    """The polynomial at each of `x`, by Horner's rule."""
    coefficients, x = promote(to_array(p), x)
    count = coefficients.shape[as_axis(0, coefficients.ndim)]
    total = prims.full(common_shape(x.shape, coefficients.shape[1:]), 0, x.dtype)
    if isinstance(count, Dim) or count > _LONGEST_UNROLLED:
        return load("ferrule.control.loops").scan(
            lambda total, c: (total * x + c, None), total, coefficients
        )[0]
    return functools.reduce(lambda total, c: total * x + c, coefficients, total)


@numpy_function
def polyadd(a1: ArrayLike, a2: ArrayLike) -> Array:
    """The sum of two polynomials."""
    return prims.add(*_of_one_length("polyadd", a1, a2))


@numpy_function
def polysub(a1: ArrayLike, a2: ArrayLike) -> Array:
    """The difference of two polynomials."""
    return prims.sub(*_of_one_length("polysub", a1, a2))


def _of_one_length(name: str, a1: ArrayLike, a2: ArrayLike) -> list[Array]:
    pair = promote(_coefficients(name, a1), _coefficients(name, a2))
    length = dims.maximum(pair[0].size, pair[1].size)
    return [concatenate([zeros(length - p.size, p.dtype), p]) for p in pair]


@numpy_function
def polymul(a1: ArrayLike, a2: ArrayLike) -> Array:
    """The product of two polynomials. Leading zeros are kept."""
    return convolve(a1, a2)


@numpy_function
def polydiv(u: ArrayLike, v: ArrayLike) -> tuple[Array, Array]:
    """The quotient and the remainder. Leading zeros are kept."""
    rest, divisor = promote_inexact(_coefficients("polydiv", u), _coefficients("polydiv", v))
    width, terms = len(divisor), []
    for place in range(len(rest) - width + 1):
        terms.append(rest[place] / divisor[0])
        rest = rest.at[place : place + width].subtract(terms[-1] * divisor)
    return stack(terms) if terms else zeros(1, rest.dtype), rest[-max(width - 1, 1) :]


@numpy_function
def polyder(p: ArrayLike, m: int = 1) -> Array:
    """The `m`-th derivative."""
    x = _coefficients("polyder", p)
    for _ in range(_order("polyder", m)):
        x = x[:-1] * arange(x.size - 1, 0, -1)
    return x


@numpy_function
def polyint(p: ArrayLike, m: int = 1, k: ArrayLike | None = None) -> Array:
    """The `m`-th antiderivative, with a constant of `k` for each step."""
    x, order = _coefficients("polyint", p), _order("polyint", m)
    constants = stretch(to_array(0.0 if k is None else k), (order,))
    for step in range(order):
        x = concatenate([x / arange(x.size, 0, -1), constants[step : step + 1]])
    return x


@numpy_function
def vander(x: ArrayLike, N: SizeLike | None = None, increasing: bool = False) -> Array:
    """A row for each of `x`, of its first `N` powers: falling, unless `increasing`."""
    x = to_array(x)
    if x.ndim != 1:
        raise shape_error(f"vander takes a vector, not shape {x.shape}. Use ravel() or vmap.")
    x = cast(x, np.result_type(x.dtype, INDEX))
    shape = (x.size, x.size if N is None else as_length(N, "N"))
    powers = prims.cumprod(where(prims.iota(shape, 1) == 0, 1, x[:, None]), 1)
    return powers if increasing else powers[:, ::-1]


@numpy_function
def poly(seq_of_zeros: ArrayLike) -> Array:
    """The monic polynomial with these roots, or a square matrix's characteristic polynomial.

    Complex roots give complex coefficients, even if they come in conjugate pairs.
    """
    (given,) = promote_inexact(with_rank(to_array(seq_of_zeros), 1))
    found = (
        load("ferrule.numpy.linalg").eigvals(given)
        if given.ndim == 2
        else _coefficients("poly", given)
    )
    result = prims.full((1,), 1, found.dtype)
    for root in found:
        zero = zeros(1, found.dtype)
        result = concatenate([result, zero]) - root * concatenate([zero, result])
    return cast(result, given.dtype) if found.size != 0 else cast(result[0], FLOAT64)


@numpy_function
def roots(p: ArrayLike, *, strip_zeros: bool = True) -> Array:
    """The roots, as complex numbers. Under `jit`, pass `strip_zeros=False`: `p[0]` is not 0."""
    (x,) = promote_inexact(_coefficients("roots", p))
    x = trim_zeros(x, "f") if strip_zeros else x
    if (degree := len(x) - 1) < 1:
        return zeros(0, np.result_type(x.dtype, np.complex64))
    return load("ferrule.numpy.linalg").eigvals(
        eye(degree, k=-1, dtype=x.dtype).at[0].set(-x[1:] / x[0])
    )


@overload
def polyfit(
    x: ArrayLike,
    y: ArrayLike,
    deg: int,
    rcond: ArrayLike | None = None,
    *,
    w: ArrayLike | None = None,
) -> Array: ...
@overload
def polyfit(
    x: ArrayLike,
    y: ArrayLike,
    deg: int,
    rcond: ArrayLike | None = None,
    full: bool = False,
    w: ArrayLike | None = None,
    cov: bool | Literal["unscaled"] = False,
) -> Any: ...
@numpy_function
def polyfit(
    x: ArrayLike,
    y: ArrayLike,
    deg: int,
    rcond: ArrayLike | None = None,
    full: bool = False,
    w: ArrayLike | None = None,
    cov: bool | Literal["unscaled"] = False,
) -> Array | tuple[ArrayLike, ...]:
    """The polynomial of degree `deg` that fits the points best, in the least squares."""
    x, y = promote_inexact(to_array(x), to_array(y))
    terms = _order("polyfit", deg) + 1
    if x.ndim != 1 or y.ndim not in (1, 2) or y.shape[0] != x.size or x.size == 0:
        raise shape_error(
            f"polyfit has x of shape {x.shape} and y of shape {y.shape}. "
            "Give a vector of points, and a value or a row of y for each."
        )
    design, per_row = vander(x, terms), (..., *[None] * (y.ndim - 1))
    if w is not None:
        w = stretch(to_array(w), x.shape)
        design, y = design * w[:, None], y * w[per_row]
    # Columns of one length are better conditioned.
    scale = load("ferrule.numpy.linalg").norm(design, axis=0)
    design = design / scale
    rcond = x.size * float(np.finfo(x.dtype).eps) if rcond is None else rcond
    solution, residuals, rank, singular = load("ferrule.numpy.linalg").lstsq(design, y, rcond)
    coefficients = solution / scale[per_row]
    if full:
        return coefficients, residuals, rank, singular, rcond
    if not cov:
        return coefficients
    covariance = (load("ferrule.numpy.linalg").inv(design.T @ design) / (scale[:, None] * scale))[
        per_row
    ]
    if cov == "unscaled":
        return coefficients, covariance
    misfit = sum(abs(design @ solution - y) ** 2, 0)
    misfit = requiring(
        misfit, x.size - terms - 1, "polyfit has too few points for cov=True. Add some."
    )
    return coefficients, covariance * misfit / (x.size - terms)
