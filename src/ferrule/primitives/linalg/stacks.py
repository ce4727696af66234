"""What the primitives over stacks of matrices share. The last two axes are always the matrix."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ferrule import primitives as prims
from ferrule.core.array import Array, HostArray
from ferrule.core.dims import Shape, Size
from ferrule.core.memory import require_memory
from ferrule.core.primitive import Axes, Builtin, Operands
from ferrule.core.trace import EAGER, active_trace
from ferrule.core.types import Linear, ShapedArray
from ferrule.primitives.checks import INEXACT, shape_error
from ferrule.primitives.elementwise import Elementwise

INT32 = np.dtype(np.int32)


def stack_primitive(
    name: str, types: Callable[..., Any], multiple_results: bool = False
) -> Builtin:
    """A primitive whose operands and results all start with the same axes, any number of them."""
    primitive = Builtin(name, multiple_results)
    primitive.def_abstract_eval(types)

    def batch(operands: Operands, axes: Axes, **params: Any) -> tuple[Any, Any]:
        size = prims.batch_size(operands, axes)
        stacks = [prims.batch_at(x, axis, size) for x, axis in zip(operands, axes, strict=True)]
        results = primitive(*stacks, **params)
        return results, [0] * len(results) if multiple_results else 0

    primitive.def_batching(batch)
    return primitive


def def_last_transpose(primitive: Builtin, rule: Callable[..., Array]) -> None:
    """`rule(cotangent, *others, **params)`, for a primitive that is linear in its last operand."""

    @primitive.def_transpose
    def transpose(cotangent: Array, *operands: Any, **params: Any) -> list[Array | None]:
        others = operands[:-1]
        if any(isinstance(x, Linear) for x in others):
            raise prims.not_linear(primitive.name)
        return [*(None for _ in others), rule(cotangent, *others, **params)]

    primitive.linear_operands = (-1,)


def symbolic_jvp(primitive: Builtin) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator for a JVP rule that takes None for a zero tangent."""
    return lambda rule: primitive.def_jvp(rule, symbolic_zeros=True)


def type_of_last(*operands: ShapedArray, **params: Any) -> ShapedArray:
    return operands[-1]


def require_matrices(name: str, x: Array, square: bool = False) -> None:
    if x.ndim < 2:
        raise shape_error(
            f"{name} needs a matrix or a stack of them, not an array of shape {x.shape}. "
            "Give it two axes, with reshape() or x[:, None]."
        )
    if square and x.shape[-1] != x.shape[-2]:
        raise shape_error(
            f"{name} needs square matrices, not an array of shape {x.shape}. Make the last two "
            "axes equal; lstsq(), pinv(), qr() and svd() take other shapes."
        )


# --- Rearranging


def transposed(x: Array) -> Array:
    return prims.moveaxis(x, x.ndim - 1, x.ndim - 2)


def conjugated(x: Array) -> Array:
    return prims.conj(x) if x.dtype.kind == "c" else x


def real_part(x: Array) -> Array:
    return prims.real(x) if x.dtype.kind == "c" else x


def adjoint(x: Array) -> Array:
    return conjugated(transposed(x))


def as_row(vectors: Array) -> Array:
    """As a factor, it scales the columns of a matrix."""
    return prims.reshape(vectors, (*vectors.shape[:-1], 1, vectors.shape[-1]))


def as_column(vectors: Array) -> Array:
    return prims.reshape(vectors, (*vectors.shape, 1))


def spread(row: Array, height: Size) -> Array:
    """A matrix of one row, repeated."""
    return prims.broadcast_to(row, (*row.shape[:-2], height, row.shape[-1]))


def rows(x: Array, start: Size | Array, count: Size) -> Array:
    return prims.slice_axis(x, x.ndim - 2, start, count)


def columns(x: Array, start: Size | Array, count: Size) -> Array:
    return prims.slice_axis(x, x.ndim - 1, start, count)


def beside(*blocks: Array) -> Array:
    return prims.concatenate(blocks, blocks[0].ndim - 1)


def above(*blocks: Array) -> Array:
    return prims.concatenate(blocks, blocks[0].ndim - 2)


def resized(x: Array, height: Size, width: Size) -> Array:
    """`x` at the top left of a matrix of zeros that is no smaller."""
    shape = (*x.shape[:-2], height, width)
    if shape == x.shape:
        return x
    return prims.update_slice(prims.full(shape, 0, x.dtype), x, [0] * x.ndim)


# --- Triangles and diagonals


def _where(compare: Elementwise, shape: Shape) -> Array:
    """Whether `compare(row, column)` holds at each entry."""
    matrix = height, width = shape[-2:]
    if active_trace.get() is EAGER:  # Making the mask would take longer than the factorisation.
        require_memory(int(height) * int(width), "the mask of this matrix")
        mask = compare.rules["impl"](np.arange(int(height))[:, None], np.arange(int(width)))
        return prims.broadcast_to(HostArray(mask), shape)
    return prims.broadcast_to(compare(prims.iota(matrix, 0), prims.iota(matrix, 1)), shape)


def on_diagonal(shape: Shape) -> Array:
    return _where(prims.eq, shape)


def identity(shape: Shape, dtype: np.dtype[Any]) -> Array:
    return prims.convert(on_diagonal(shape), dtype)


def lower_part(x: Array, strict: bool = False) -> Array:
    return prims.select(_where(prims.gt if strict else prims.ge, x.shape), x, 0, local=True)


def upper_part(x: Array, strict: bool = False) -> Array:
    return prims.select(_where(prims.lt if strict else prims.le, x.shape), x, 0, local=True)


def diagonal_part(x: Array) -> Array:
    return prims.select(on_diagonal(x.shape), x, 0, local=True)


def diagonal_of(square: Array) -> Array:
    return prims.reduce_sum(diagonal_part(square), [square.ndim - 1])


def with_diagonal(square: Array, values: Array) -> Array:
    return prims.select(on_diagonal(square.shape), per_matrix(values, square.shape), square)


def hermitian_from_lower(x: Array) -> Array:
    """The matrix that a routine sees when it reads only the lower triangle."""
    below = lower_part(x, strict=True)
    return below + adjoint(below) + diagonal_part(real_part(x))


def hermitian_part(x: Array) -> Array:
    return x * 0.5 + adjoint(x) * 0.5


def matrix_sums(x: Array) -> Array:
    return prims.reduce_sum(x, [x.ndim - 2, x.ndim - 1])


def largest_entry(x: Array) -> Array:
    """The largest magnitude in each matrix, as a constant."""
    return prims.reduce_max(prims.absolute(prims.stop_gradient(x)), [x.ndim - 2, x.ndim - 1])


# --- Failure


def not_a_number(dtype: np.dtype[Any]) -> Array:
    return prims.scalar(complex(math.nan, math.nan) if dtype.kind == "c" else math.nan, dtype)


def is_finite(x: Array) -> Array:
    if x.dtype.kind != "c":
        return prims.is_finite(x)
    return prims.bitwise_and(prims.is_finite(prims.real(x)), prims.is_finite(prims.imag(x)))


def all_finite(x: Array) -> Array:
    return prims.reduce_min(is_finite(x), [x.ndim - 2, x.ndim - 1])


def per_matrix(values: Array, shape: Shape) -> Array:
    """One value for each matrix, repeated over its entries."""
    return prims.broadcast_in_dim(values, shape, range(values.ndim))


def sanitized(x: Array) -> tuple[Array, Array]:
    """Which matrices are finite, and `x` with zeros for the rest, on which LAPACK may hang."""
    if isinstance(x, HostArray) and np.isfinite(x.values).all():
        return HostArray(np.ones(x.values.shape[:-2], bool)), x
    finite = all_finite(x)
    return finite, prims.select(per_matrix(finite, x.shape), x, 0)


def nan_unless(valid: Array, x: Array) -> Array:
    if isinstance(valid, HostArray) and valid.values.all():
        return x
    return prims.select(per_matrix(valid, x.shape), x, not_a_number(x.dtype))


def nan_on_failure(finite: Array, status: Array, results: Sequence[Array]) -> list[Array]:
    valid = prims.bitwise_and(finite, prims.eq(status, 0))
    return [nan_unless(valid, x) for x in results]


# --- Rounding

# Values closer than this many roundings of the largest have a gap that is only noise.
_ROUNDINGS = 16

# `unreliable(mask, t)` turns the entries of a tangent or cotangent under `mask` into NaN, except
# for zeros: an operand that does not vary spoils nothing.
unreliable: Elementwise = Elementwise(
    "unreliable",
    lambda mask, t: np.where(mask & (t != 0), t * np.nan, t),
    INEXACT,
    None,
    lambda dt, z, mask, t: unreliable(mask, dt),
    predicates=1,
).linear(None, lambda g, mask, t: unreliable(mask, g))
unreliable.def_lowering(
    lambda mask, t: prims.select(prims.bitwise_and(mask, prims.ne(t, 0)), prims.mul(t, math.nan), t)
)


def noise_level(dtype: np.dtype[Any]) -> float:
    return _ROUNDINGS * float(np.finfo(dtype).eps)
