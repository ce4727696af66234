"""Products of vectors, matrices and tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import SupportsIndex

from numpy.typing import DTypeLike

from ferrule import primitives as prims
from ferrule.core import dims
from ferrule.core.array import Array, ArrayLike
from ferrule.core.types import as_dtype
from ferrule.numpy.arguments import (
    Axis,
    PrecisionLike,
    as_axes,
    as_axis,
    as_integer,
    as_pair,
    check_precision,
    numpy_function,
)
from ferrule.numpy.arithmetic import multiply, subtract
from ferrule.numpy.conversion import cast, to_array
from ferrule.numpy.indexing import read
from ferrule.numpy.joining import stack
from ferrule.numpy.promotion import common_shape, promote
from ferrule.numpy.shapes import expand_dims, moveaxis, ravel, squeeze, with_rank
from ferrule.primitives.checks import shape_error
from ferrule.primitives.linalg.stacks import conjugated
from ferrule.primitives.size_checks import conformed, is_symbolic, with_size


def _factors(a: ArrayLike, b: ArrayLike, dtype: DTypeLike | None = None) -> list[Array]:
    """The operands in the dtype of their product; JAX calls that `preferred_element_type`."""
    factors = promote(to_array(a), to_array(b))
    return factors if dtype is None else [cast(x, as_dtype(dtype)) for x in factors]


def _lined_up(a: Array, b: Array, axis: int) -> Array:
    """`a` with its last size in the form that `axis` of `b` has."""
    return conformed(a, [b.shape[axis]]) if is_symbolic(a.shape, b.shape) else a


@numpy_function
def matmul(
    x1: ArrayLike,
    x2: ArrayLike,
    /,
    *,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
) -> Array:
    """`x1 @ x2`: the matrix product over the last two axes, the others broadcasting."""
    level = check_precision("a product", precision)
    a, b = _factors(x1, x2, preferred_element_type)
    if not a.shape or not b.shape:
        raise shape_error(f"@ cannot multiply shapes {a.shape} and {b.shape}. Use * for a scalar.")
    summed = [a.ndim - 1], [max(b.ndim - 2, 0)]
    a = _lined_up(a, b, summed[1][0])
    if a.shape[-1] != b.shape[summed[1][0]]:
        raise shape_error(
            f"@ cannot multiply shapes {a.shape} and {b.shape}: rows of {a.shape[-1]} meet "
            f"columns of {b.shape[summed[1][0]]}. Transpose or reshape one of them."
        )
    if a.ndim == 1 or b.ndim <= 2:
        return prims.dot_general(a, b, summed, precision=level)
    if a.ndim == 2:  # one large product, with no copies of `a`
        return moveaxis(prims.dot_general(a, b, summed, precision=level), 0, -2)
    batch = common_shape(a.shape[:-2], b.shape[:-2])
    a, b = (prims.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b))
    leading = range(len(batch))
    return prims.dot_general(a, b, ([len(batch) + 1], [len(batch)]), (leading, leading), level)


@numpy_function
def dot(
    a: ArrayLike,
    b: ArrayLike,
    out: None = None,
    *,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
) -> Array:
    """The sum over the last axis of `a` and the last but one (or the only one) of `b`."""
    level = check_precision("a product", precision)
    a, b = _factors(a, b, preferred_element_type)
    if not a.shape or not b.shape:
        return multiply(a, b)
    axis = max(b.ndim - 2, 0)
    return prims.dot_general(_lined_up(a, b, axis), b, ([a.ndim - 1], [axis]), precision=level)


@numpy_function
def inner(
    a: ArrayLike,
    b: ArrayLike,
    /,
    *,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
) -> Array:
    """The sum over the last axis of each."""
    level = check_precision("a product", precision)
    a, b = _factors(a, b, preferred_element_type)
    if not a.shape or not b.shape:
        return multiply(a, b)
    return prims.dot_general(_lined_up(a, b, -1), b, ([a.ndim - 1], [b.ndim - 1]), precision=level)


@numpy_function
def vdot(
    a: ArrayLike,
    b: ArrayLike,
    /,
    *,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
) -> Array:
    """The inner product of the flattened arrays, the first one conjugated."""
    a, b = _factors(a, b, preferred_element_type)
    return dot(conjugated(ravel(a)), ravel(b), precision=precision)


@numpy_function
def vecdot(
    x1: ArrayLike,
    x2: ArrayLike,
    /,
    *,
    axis: int = -1,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
) -> Array:
    """Inner products along `axis`, the first operand conjugated; the other axes broadcast."""
    level = check_precision("a product", precision)
    a, b = (moveaxis(x, axis, -1) for x in _factors(x1, x2, preferred_element_type))
    batch = common_shape(a.shape[:-1], b.shape[:-1])
    a, b = (prims.broadcast_to(x, batch + x.shape[-1:]) for x in (conjugated(a), b))
    leading, last = range(len(batch)), [len(batch)]
    return prims.dot_general(a, b, (last, last), (leading, leading), level)


@numpy_function
def matvec(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Each matrix times its vector; the other axes broadcast."""
    as_axis(-2, to_array(x1).ndim)
    return squeeze(matmul(x1, expand_dims(x2, -1)), -1)


@numpy_function
def vecmat(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Each vector, conjugated, times its matrix; the other axes broadcast."""
    as_axis(-2, to_array(x2).ndim)
    return squeeze(matmul(expand_dims(conjugated(to_array(x1)), -2), x2), -2)


@numpy_function
def outer(a: ArrayLike, b: ArrayLike, out: None = None) -> Array:
    """Every element of `a` times every element of `b`, as a matrix."""
    column = ravel(a)
    return multiply(prims.reshape(column, (column.size, 1)), ravel(b))


@numpy_function
def tensordot(
    a: ArrayLike,
    b: ArrayLike,
    axes: SupportsIndex | Sequence[Axis] = 2,
    *,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
) -> Array:
    """The sum over two lists of axes, or over the last `axes` of `a` and the first of `b`."""
    level = check_precision("a product", precision)
    a, b = _factors(a, b, preferred_element_type)
    if not isinstance(axes, (tuple, list)) and getattr(axes, "ndim", 0) == 0:
        count = as_integer(axes, "axes")
        axes = range(-count, 0), range(count)
    ours, theirs = as_pair(axes, "axes")
    return prims.dot_general(
        a, b, (as_axes(ours, a.ndim), as_axes(theirs, b.ndim)), precision=level
    )


@numpy_function
def kron(a: ArrayLike, b: ArrayLike) -> Array:
    """The Kronecker product: a block for each element of `a`, holding that multiple of `b`."""
    a, b = _factors(a, b)
    a, b = with_rank(a, b.ndim), with_rank(b, a.ndim)
    pairs = list(zip(a.shape, b.shape, strict=True))
    blocks = [size for pair in pairs for size in pair]
    a = prims.broadcast_in_dim(a, blocks, range(0, len(blocks), 2))
    b = prims.broadcast_in_dim(b, blocks, range(1, len(blocks), 2))
    return prims.reshape(prims.mul(a, b), [m * n for m, n in pairs])


@numpy_function
def cross(
    a: ArrayLike,
    b: ArrayLike,
    axisa: int = -1,
    axisb: int = -1,
    axisc: int = -1,
    axis: int | None = None,
) -> Array:
    """The cross product of vectors of three components; the other axes broadcast."""
    if axis is not None:
        axisa = axisb = axisc = axis
    a, b = _factors(a, b)
    u, v = _components(a, axisa), _components(b, axisb)
    pairs = (1, 2), (2, 0), (0, 1)
    return stack([subtract(multiply(u[i], v[j]), multiply(u[j], v[i])) for i, j in pairs], axisc)


def _components(x: Array, axis: int) -> list[Array]:
    axis = as_axis(axis, x.ndim)
    if dims.when_large(x.shape[axis]) != 3:
        raise shape_error(
            f"cross needs vectors of 3 components, but axis {axis} of shape {x.shape} has "
            f"{x.shape[axis]}. In the plane, write a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]."
        )
    x = with_size(x, axis, 3)
    return [read(x, (*[slice(None)] * axis, n)) for n in range(3)]
