"""Diagonals and triangles."""

from __future__ import annotations

from typing import TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from ferrule import primitives as prims
from ferrule.core import dims
from ferrule.core.array import Array, ArrayLike
from ferrule.core.dims import Dim, Size
from ferrule.core.types import as_dtype
from ferrule.numpy.arguments import (
    SizeLike,
    as_axes,
    as_integer,
    as_length,
    as_shape,
    numpy_function,
)
from ferrule.numpy.conversion import cast, to_array
from ferrule.numpy.logic import equal, less_equal, where
from ferrule.numpy.reductions import sum
from ferrule.numpy.shapes import moveaxis, ravel
from ferrule.primitives.checks import shape_error
from ferrule.primitives.size_checks import with_valid_shape

Offset: TypeAlias = int | Dim | np.integer | Array  # of a diagonal, above the main one


def _diagonal_numbers(rows: SizeLike, columns: SizeLike | None) -> Array:
    """For each entry of a matrix, how far above the main diagonal it lies."""
    shape = as_shape((rows, rows if columns is None else columns))
    return with_valid_shape(prims.sub(prims.iota(shape, 1), prims.iota(shape, 0)))


@numpy_function
def eye(
    N: SizeLike,
    M: SizeLike | None = None,
    k: Offset = 0,
    dtype: DTypeLike | None = None,
    *,
    device: object = None,
) -> Array:
    """An N by M matrix with ones on the diagonal `k` above the main one."""
    return cast(equal(_diagonal_numbers(N, M), k), as_dtype(dtype))


@numpy_function
def identity(n: SizeLike, dtype: DTypeLike | None = None) -> Array:
    """The n by n identity matrix."""
    return eye(n, dtype=dtype)


@numpy_function
def tri(
    N: SizeLike, M: SizeLike | None = None, k: Offset = 0, dtype: DTypeLike | None = None
) -> Array:
    """An N by M matrix with ones on and below the diagonal `k`."""
    return cast(less_equal(_diagonal_numbers(N, M), k), as_dtype(dtype))


def _lower_mask(x: Array, k: Offset) -> Array:
    if not x.shape:
        raise shape_error("a scalar has no triangle. Give it axes with x[None, None].")
    return tri(x.shape[-2:][0], x.shape[-1], k, bool)


@numpy_function
def tril(m: ArrayLike, k: Offset = 0) -> Array:
    """Each matrix with zeros above the diagonal `k`."""
    x = to_array(m)
    return where(_lower_mask(x, k), x, prims.scalar(0, x.dtype))


@numpy_function
def triu(m: ArrayLike, k: Offset = 0) -> Array:
    """Each matrix with zeros below the diagonal `k`."""
    x = to_array(m)
    return where(_lower_mask(x, k - 1), prims.scalar(0, x.dtype), x)


@numpy_function
def diagonal(a: ArrayLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """The entries `[i, i + offset]` of two axes, along a new last axis."""
    x, offset = to_array(a), as_integer(offset, "offset")
    x = moveaxis(x, as_axes((axis1, axis2), x.ndim), (-2, -1))
    *batch, rows, columns = x.shape
    row, column = max(-offset, 0), max(offset, 0)
    count = dims.maximum(dims.minimum(rows - row, columns - column), 0)
    if isinstance(columns, int):  # in the flattened matrix, a diagonal is a strided slice
        start = 0 if count == 0 else row * columns + column
        flat = prims.reshape(x, (*batch, rows * columns))
        starts, strides = [*[0] * len(batch), start], [*[1] * len(batch), columns + 1]
        return prims.slice(flat, starts, (*batch, count), strides)
    steps = prims.iota((count,))
    picked = prims.gather(
        moveaxis(x, (-2, -1), (0, 1)), [prims.add(steps, row), prims.add(steps, column)]
    )
    return moveaxis(picked, 0, -1)


@numpy_function
def diagflat(v: ArrayLike, k: Size = 0) -> Array:
    """A square matrix with the elements of `v` on the diagonal `k`."""
    x, k = ravel(v), as_length(k, "k")
    side = x.size + dims.maximum(k, -k)
    by_column = prims.update_slice(prims.full((side,), 0, x.dtype), x, [dims.maximum(k, 0)])
    return where(eye(side, k=k, dtype=bool), by_column, prims.scalar(0, x.dtype))


@numpy_function
def diag(v: ArrayLike, k: int = 0) -> Array:
    """The diagonal `k` of a matrix, or a matrix with a vector on that diagonal."""
    x = to_array(v)
    if x.ndim not in (1, 2):
        raise shape_error(
            f"diag takes a vector or a matrix, not an array of shape {x.shape}. "
            "Use diagonal() or vmap for a stack of them."
        )
    return diagflat(x, k) if x.ndim == 1 else diagonal(x, k)


@numpy_function
def trace(
    a: ArrayLike,
    offset: int = 0,
    axis1: int = 0,
    axis2: int = 1,
    dtype: DTypeLike | None = None,
    out: None = None,
) -> Array:
    """The sum along a diagonal."""
    return sum(diagonal(a, offset, axis1, axis2), -1, dtype)
