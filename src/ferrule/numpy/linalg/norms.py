"""Norms of vectors and matrices. Each has slope 0 at the origin."""

from __future__ import annotations

import math
from typing import Any

from ferrule import ops
from ferrule.core.array import Array
from ferrule.core.source import located
from ferrule.numpy import reductions
from ferrule.numpy.arguments import Axis, as_axes, numpy_function
from ferrule.numpy.arithmetic import absolute, power, squared_magnitude
from ferrule.numpy.conversion import cast, to_array
from ferrule.numpy.promotion import promote_inexact
from ferrule.numpy.shapes import squeeze
from ferrule.ops.checks import shape_error


def _root(total: Array, order: float) -> Array:
    """`total ** (1 / order)`, with a slope of 0 at 0 and not an infinite one."""
    at_origin = ops.eq(total, 0)
    root = power(ops.select(at_origin, 1, total), 1 / order)
    return ops.select(at_origin, 0 if order > 0 else math.inf, root)


@numpy_function
def vector_norm(x: Any, /, *, axis: Axis = None, keepdims: bool = False, ord: Any = 2) -> Array:
    """`sum(abs(x) ** ord) ** (1 / ord)` over `axis`, with the usual limits at 0 and infinity."""
    (x,) = promote_inexact(to_array(x))
    if isinstance(ord, str):
        raise ValueError(located(f"{ord!r} is not a norm of vectors. Give ord as a number."))
    if ord == 2:
        return _root(reductions.sum(squared_magnitude(x), axis, keepdims=keepdims), 2)
    sizes = absolute(x)
    if ord == math.inf:
        return reductions.max(sizes, axis, keepdims=keepdims, initial=0)
    if ord == -math.inf:
        return reductions.min(sizes, axis, keepdims=keepdims)
    if ord == 0:
        return cast(reductions.count_nonzero(x, axis, keepdims=keepdims), sizes.dtype)
    if ord == 1:
        return reductions.sum(sizes, axis, keepdims=keepdims)
    return _root(reductions.sum(power(sizes, float(ord)), axis, keepdims=keepdims), float(ord))


@numpy_function
def norm(x: Any, ord: Any = None, axis: Axis = None, keepdims: bool = False) -> Array:
    """A norm of the vectors along one axis, or of the matrices along two.

    With no `ord` it is the root of the sum of squares. Matrices also take "fro", 1, -1 and ±inf.
    """
    (x,) = promote_inexact(to_array(x))
    axes = as_axes(axis, x.ndim)
    if len(axes) not in (1, 2) and not (axis is None and ord is None):
        raise shape_error(
            f"norm cannot take {len(axes)} axes of an array of shape {x.shape}. "
            "Name one or two with axis=, or use vector_norm()."
        )
    if ord is None or (len(axes) == 2 and ord == "fro"):
        return vector_norm(x, axis=axes, keepdims=keepdims)
    if len(axes) == 1:
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    if ord not in (1, -1, math.inf, -math.inf):
        raise ValueError(
            located(f'norm does not support ord={ord!r} for matrices. Use "fro", 1, -1 or ±inf.')
        )
    summed, compared = axes if abs(ord) == 1 else axes[::-1]
    sums = vector_norm(x, axis=summed, keepdims=True, ord=1)
    result = vector_norm(sums, axis=compared, keepdims=True, ord=math.copysign(math.inf, ord))
    return result if keepdims else squeeze(result, axes)
