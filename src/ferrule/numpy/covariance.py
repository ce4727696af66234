"""Covariance and correlation matrices."""

from __future__ import annotations

import numpy as np
from numpy.typing import DTypeLike

from ferrule import primitives as prims
from ferrule.core.array import Array, ArrayLike
from ferrule.core.types import as_dtype, real_dtype
from ferrule.numpy.arguments import numpy_function
from ferrule.numpy.arithmetic import clip, maximum
from ferrule.numpy.conversion import cast, to_array
from ferrule.numpy.joining import concatenate
from ferrule.numpy.matrices import diagonal
from ferrule.numpy.promotion import FLOAT64, stretch
from ferrule.numpy.reductions import sum
from ferrule.numpy.shapes import with_rank
from ferrule.numpy.transcendental import sqrt
from ferrule.primitives.checks import shape_error
from ferrule.primitives.linalg.scaling import exponent, ldexp
from ferrule.primitives.value_checks import checked


def _variables(a: ArrayLike, rowvar: bool) -> Array:
    """A row for each variable."""
    x = to_array(a)
    if x.ndim > 2:
        raise shape_error(f"cov takes a vector or a matrix, not shape {x.shape}. Use vmap.")
    return with_rank(x if rowvar else x.T, 2)


def _weights(given: ArrayLike, x: Array) -> Array:
    w = cast(given, real_dtype(x.dtype))
    if w.shape != x.shape[1:]:
        raise shape_error(f"cov has {x.shape[1]} observations. Give each one weight, from 0 up.")
    return checked(lambda w: ~(w < 0), "cov has a negative weight. Give weights from 0 up.", w)


@numpy_function
def cov(
    m: ArrayLike,
    y: ArrayLike | None = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: float | Array | None = None,
    fweights: ArrayLike | None = None,
    aweights: ArrayLike | None = None,
    *,
    dtype: DTypeLike | None = None,
) -> Array:
    """The covariance of each pair of variables, which are rows unless `rowvar` is false."""
    x = concatenate([_variables(each, rowvar) for each in (m, y) if each is not None])
    x = cast(x, np.result_type(x.dtype, FLOAT64) if dtype is None else as_dtype(dtype))
    ddof = int(not bias) if ddof is None else ddof
    frequency, reliability = (
        _weights(stretch(to_array(1), x.shape[1:]) if w is None else w, x)
        for w in (fweights, aweights)
    )
    w = frequency * reliability
    total = sum(w)
    centred = x - (x @ w / total)[:, None]
    freedom = total - ddof * (1 if aweights is None else sum(w * reliability) / total)
    result = centred @ (centred * w).conj().T / maximum(freedom, 0)
    return result.squeeze()


@numpy_function
def corrcoef(
    x: ArrayLike, y: ArrayLike | None = None, rowvar: bool = True, *, dtype: DTypeLike | None = None
) -> Array:
    """Pearson's correlation of each pair of variables."""
    rows = concatenate([_variables(each, rowvar) for each in (x, y) if each is not None])
    rows = cast(rows, np.result_type(rows.dtype, FLOAT64) if dtype is None else as_dtype(dtype))
    # The units of a variable cancel, but their squares could leave the range.
    largest = prims.reduce_max(abs(prims.stop_gradient(rows)), [1])
    covariance = cov(ldexp(rows, prims.neg(exponent(largest))), dtype=dtype)
    if not covariance.shape:
        return covariance / covariance
    spread = sqrt(diagonal(covariance).real)
    result = covariance / spread[:, None] / spread
    if result.dtype.kind == "c":
        return prims.make_complex(_within_one(result.real), _within_one(result.imag))
    return _within_one(result)


def _within_one(x: Array) -> Array:
    """Clips only rounding errors, so the derivatives stay those of `x`."""
    fixed = prims.stop_gradient(x)
    clipped = clip(fixed, -1, 1)
    return prims.select(prims.is_finite(fixed), x - (fixed - clipped), clipped)
