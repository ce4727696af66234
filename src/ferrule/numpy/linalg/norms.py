"""Norms of vectors and matrices. None overflows on the way, and each has derivative 0 at 0."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ferrule import primitives as prims
from ferrule.core.array import Array, ArrayLike
from ferrule.core.source import located
from ferrule.numpy import reductions
from ferrule.numpy.arguments import Axis, as_axes, numpy_function
from ferrule.numpy.arithmetic import absolute, power
from ferrule.numpy.conversion import cast, to_array
from ferrule.numpy.linalg.decompositions import svdvals
from ferrule.numpy.linalg.operands import as_matrices
from ferrule.numpy.linalg.solving import inv
from ferrule.numpy.logic import isnan, where
from ferrule.numpy.promotion import promote_inexact
from ferrule.numpy.shapes import expand_dims, moveaxis, squeeze
from ferrule.primitives import lengths
from ferrule.primitives.checks import shape_error
from ferrule.primitives.linalg.stacks import require_matrices


def _power_norm(sizes: Array, axes: Sequence[int], order: float) -> Array:
    """Powers that could leave the range are taken relative to the size that counts most."""
    extreme, initial = (reductions.max, 0) if order > 0 else (reductions.min, math.inf)
    leading = extreme(sizes, axes, keepdims=True, initial=initial)
    scales = prims.is_finite(leading) & (leading > 0) & (not 0 < order < 1)
    unit = where(scales, prims.stop_gradient(leading), 1)
    total = reductions.sum(power(sizes / unit, order), axes, keepdims=True)
    # At the origin the root has an infinite derivative, and `leading` the kink that is wanted.
    return where(leading == 0, leading, power(total, 1 / order) * unit)


@numpy_function
def vector_norm(
    x: ArrayLike, /, *, axis: Axis = None, keepdims: bool = False, ord: float | str = 2
) -> Array:
    """`sum(abs(x) ** ord) ** (1 / ord)` over `axis`, with the usual limits at 0 and infinity."""
    (x,) = promote_inexact(to_array(x))
    if isinstance(ord, str):
        raise ValueError(located(f"{ord!r} is not a norm of vectors. Give ord as a number."))
    axes = as_axes(axis, x.ndim)
    if ord == 2:
        return reductions.keeping(lengths.norm(x, axes), x, axes, keepdims)
    sizes = absolute(x)
    if ord == math.inf:
        return reductions.max(sizes, axis, keepdims=keepdims, initial=0)
    if ord == -math.inf:
        return reductions.min(sizes, axis, keepdims=keepdims)
    if ord == 0:
        return cast(reductions.count_nonzero(x, axis, keepdims=keepdims), sizes.dtype)
    if ord == 1:
        return reductions.sum(sizes, axis, keepdims=keepdims)
    result = _power_norm(cast(sizes, np.promote_types(sizes.dtype, np.float32)), axes, float(ord))
    return cast(result if keepdims else squeeze(result, axes), sizes.dtype)


def _is_line(x: Array, axes: Sequence[int]) -> bool:
    """A single row or column has one singular value, which is its length."""
    return any(isinstance(x.shape[axis], int) and x.shape[axis] == 1 for axis in axes)


@numpy_function
def norm(
    x: ArrayLike, ord: float | str | None = None, axis: Axis = None, keepdims: bool = False
) -> Array:
    """A norm of the vectors along one axis, or of the matrices along two.

    With no `ord` it is the root of the sum of squares. For the others see `vector_norm` and
    `matrix_norm`.
    """
    (x,) = promote_inexact(to_array(x))
    axes = as_axes(axis, x.ndim)
    if len(axes) not in (1, 2) and not (axis is None and ord is None):
        raise shape_error(
            f"norm cannot take {len(axes)} axes of an array of shape {x.shape}. "
            "Name one or two with axis=, or use vector_norm()."
        )
    by_length = ("fro", "f", "nuc", 2, -2) if _is_line(x, axes) else ("fro", "f")
    if ord is None or (len(axes) == 2 and ord in by_length):
        return vector_norm(x, axis=axes, keepdims=keepdims)
    if len(axes) == 1:
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    if ord in ("nuc", 2, -2):
        values = svdvals(moveaxis(x, axes, (-2, -1)))
        result = vector_norm(values, axis=-1, ord=1 if ord == "nuc" else float(ord) * math.inf)
        return expand_dims(result, axes) if keepdims else result
    if ord not in (1, -1, math.inf, -math.inf):
        raise ValueError(
            located(f'ord={ord!r} is not a norm of matrices. Use "fro", "nuc", ±1, ±2 or ±inf.')
        )
    summed, compared = axes if abs(ord) == 1 else axes[::-1]
    sums = vector_norm(x, axis=summed, keepdims=True, ord=1)
    result = vector_norm(sums, axis=compared, keepdims=True, ord=math.copysign(math.inf, ord))
    return result if keepdims else squeeze(result, axes)


@numpy_function
def matrix_norm(x: ArrayLike, /, *, keepdims: bool = False, ord: float | str = "fro") -> Array:
    """A norm of each matrix of a stack.

    "fro" is the root of the sum of squares, and "nuc" the sum of the singular values. 1, 2 and inf
    take the largest column sum, singular value and row sum; their negatives take the smallest.
    """
    x = to_array(x)
    require_matrices("matrix_norm", x)
    return norm(x, ord, (-2, -1), keepdims)


@numpy_function
def cond(x: ArrayLike, p: float | str | None = None) -> Array:
    """The condition number in the norm `p`, by default 2. That of a singular matrix is infinite."""
    p = 2 if p is None else p
    by_svd = p in (2, -2)
    x = as_matrices("cond", x, square=not by_svd)
    if 0 in x.shape[-2:]:
        raise shape_error(f"cond is not defined for shape {x.shape}. Give it rows and columns.")
    if by_svd:
        values = svdvals(x)
        ratio = values[..., -1] / values[..., 0] if p == -2 else values[..., 0] / values[..., -1]
    else:
        ratio = matrix_norm(x, ord=p) * matrix_norm(inv(x), ord=p)
    return where(isnan(ratio) & ~reductions.any(isnan(x), (-2, -1)), math.inf, ratio)
