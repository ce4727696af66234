"""Operations that rearrange elements without changing them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ferrule import primitives as prims
from ferrule.core.array import Array
from ferrule.core.dims import Shape, Size, product
from ferrule.core.memory import NEGLIGIBLE_BYTES, require_countable, require_room_for
from ferrule.core.primitive import Axes, Builtin, Operands, Tangents
from ferrule.core.types import Linear, ShapedArray
from ferrule.primitives.checks import require_axes, require_same_dtype, shape_error


def def_linear_jvp(primitive: Builtin) -> None:
    """Give the JVP of an operation that is linear in its first operand; others are indices."""

    def jvp(primals: Operands, tangents: Tangents, **params: Any) -> tuple[Array, Array]:
        return primitive(*primals, **params), primitive(tangents[0], *primals[1:], **params)

    primitive.def_jvp(jvp, symbolic_zeros=True)


def batch_size(operands: Operands, axes: Axes) -> Size:
    return next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)


def batch_at(x: Array, axis: int | None, size: Size, destination: int = 0) -> Array:
    """`x` with its batch axis at `destination`, repeated `size` times if it has none."""
    if axis is not None:
        return moveaxis(x, axis, destination)
    shape = (*x.shape[:destination], size, *x.shape[destination:])
    return broadcast_in_dim(x, shape, [a for a in range(len(shape)) if a != destination])


def past_batch(axes: Sequence[int], batch_axis: int) -> tuple[int, ...]:
    """Where `axes` lie once a batch axis is inserted."""
    return tuple(axis + (batch_axis <= axis) for axis in axes)


# --- broadcast_in_dim: axis i of the operand becomes axis broadcast_dimensions[i] of the result

broadcast_in_dim_p = Builtin("broadcast_in_dim", gives_view=True)
def_linear_jvp(broadcast_in_dim_p)


def broadcast_in_dim(x: Array, shape: Sequence[Size], dimensions: Sequence[int]) -> Array:
    if x.shape == tuple(shape) and list(dimensions) == list(range(x.ndim)):
        return x
    return broadcast_in_dim_p(x, shape=tuple(shape), broadcast_dimensions=tuple(dimensions))


def broadcast_to(x: Array, shape: Sequence[Size]) -> Array:
    return broadcast_in_dim(x, shape, range(len(shape) - x.ndim, len(shape)))


@broadcast_in_dim_p.def_impl
def _broadcast(
    x: np.ndarray, *, shape: tuple[int, ...], broadcast_dimensions: tuple[int, ...]
) -> np.ndarray:
    aligned = [1] * len(shape)
    for size, axis in zip(x.shape, broadcast_dimensions, strict=True):
        aligned[axis] = size
    try:
        return np.broadcast_to(x.reshape(aligned), shape)
    except ValueError:
        require_countable(x.itemsize * math.prod(shape), f"the array {ShapedArray(shape, x.dtype)}")
        raise


@broadcast_in_dim_p.def_abstract_eval
def _broadcast_type(
    x: ShapedArray, *, shape: Shape, broadcast_dimensions: tuple[int, ...]
) -> ShapedArray:
    kept = [axis for axis in range(len(shape)) if axis in broadcast_dimensions]
    fits = tuple(kept) == broadcast_dimensions and len(kept) == x.ndim
    if not fits or any(n not in (1, shape[axis]) for n, axis in zip(x.shape, kept, strict=True)):
        raise shape_error(
            f"an array of shape {x.shape} cannot be broadcast to {shape}. "
            "Each of its sizes must be 1 or equal the size that it lines up with."
        )
    return ShapedArray(shape, x.dtype)


def repeated_axes(
    operand_shape: Shape, shape: Shape, broadcast_dimensions: tuple[int, ...]
) -> list[int]:
    """The axes of a broadcast's result along which the operand is repeated."""
    sizes = dict(zip(broadcast_dimensions, operand_shape, strict=True))
    return [axis for axis, size in enumerate(shape) if sizes.get(axis, 1) != size]


@broadcast_in_dim_p.def_transpose
def _broadcast_transpose(cotangent: Array, x: Linear, **params: Any) -> tuple[Array]:
    return (reshape(prims.reduce_sum(cotangent, repeated_axes(x.shape, **params)), x.shape),)


@broadcast_in_dim_p.def_batching
def _broadcast_batch(
    operands: Operands, axes: Sequence[int], *, shape: Shape, broadcast_dimensions: tuple[int, ...]
) -> tuple[Array, int]:
    x = moveaxis(operands[0], axes[0], 0)
    return broadcast_in_dim(x, (x.shape[0], *shape), (0, *past_batch(broadcast_dimensions, 0))), 0


# --- reshape

reshape_p = Builtin("reshape", flow="rearranging", gives_view=True)
def_linear_jvp(reshape_p)


def reshape(x: Array, shape: Sequence[Size]) -> Array:
    return x if x.shape == tuple(shape) else reshape_p(x, shape=tuple(shape))


@reshape_p.def_impl
def _reshape(x: np.ndarray, *, shape: tuple[int, ...]) -> np.ndarray:
    if x.nbytes > NEGLIGIBLE_BYTES:
        with contextlib.suppress(ValueError):
            return x.reshape(shape, copy=False)
        require_room_for(x)
    return x.reshape(shape)


@reshape_p.def_abstract_eval
def _reshape_type(x: ShapedArray, *, shape: Shape) -> ShapedArray:
    if x.size != product(shape):
        raise shape_error(
            f"an array of shape {x.shape} has {x.size} elements, so it cannot be reshaped to "
            f"{shape}, which has {product(shape)}. Use -1 for one size to have it worked out."
        )
    return ShapedArray(shape, x.dtype)


@reshape_p.def_transpose
def _reshape_transpose(cotangent: Array, x: Linear, *, shape: Shape) -> tuple[Array]:
    return (reshape(cotangent, x.shape),)


@reshape_p.def_batching
def _reshape_batch(operands: Operands, axes: Sequence[int], *, shape: Shape) -> tuple[Array, int]:
    x = moveaxis(operands[0], axes[0], 0)
    return reshape(x, (x.shape[0], *shape)), 0


# --- transpose: axis i of the result is axis permutation[i] of the operand

transpose_p = Builtin("transpose", flow="rearranging", gives_view=True)
def_linear_jvp(transpose_p)


def transpose(x: Array, permutation: Sequence[int]) -> Array:
    if list(permutation) == list(range(x.ndim)):
        return x
    return transpose_p(x, permutation=tuple(permutation))


def moveaxis(x: Array, source: int, destination: int) -> Array:
    order = [axis for axis in range(x.ndim) if axis != source]
    order.insert(destination, source)
    return transpose(x, order)


def inverse_permutation(permutation: Sequence[int]) -> list[int]:
    return sorted(range(len(permutation)), key=permutation.__getitem__)


@transpose_p.def_impl
def _transpose(x: np.ndarray, *, permutation: tuple[int, ...]) -> np.ndarray:
    return x.transpose(permutation)


@transpose_p.def_abstract_eval
def _transpose_type(x: ShapedArray, *, permutation: tuple[int, ...]) -> ShapedArray:
    if sorted(permutation) != list(range(x.ndim)):
        raise shape_error(
            f"{permutation} is not an order for the axes of an array of shape {x.shape}. "
            "Name each axis once."
        )
    return ShapedArray([x.shape[axis] for axis in permutation], x.dtype)


@transpose_p.def_transpose
def _transpose_back(cotangent: Array, x: Linear, *, permutation: tuple[int, ...]) -> tuple[Array]:
    return (transpose(cotangent, inverse_permutation(permutation)),)


@transpose_p.def_batching
def _transpose_batch(
    operands: Operands, axes: Sequence[int], *, permutation: tuple[int, ...]
) -> tuple[Array, int]:
    return transpose(operands[0], (axes[0], *past_batch(permutation, axes[0]))), 0


# --- rev

rev_p = Builtin("rev", flow="rearranging", gives_view=True)
def_linear_jvp(rev_p)


def rev(x: Array, axes: Sequence[int]) -> Array:
    return rev_p(x, axes=tuple(axes)) if axes else x


@rev_p.def_impl
def _rev(x: np.ndarray, *, axes: tuple[int, ...]) -> np.ndarray:
    return np.flip(x, axes)


@rev_p.def_abstract_eval
def _rev_type(x: ShapedArray, *, axes: tuple[int, ...]) -> ShapedArray:
    require_axes("flip", x, axes)
    return x


@rev_p.def_transpose
def _rev_transpose(cotangent: Array, x: Linear, *, axes: tuple[int, ...]) -> tuple[Array]:
    return (rev(cotangent, axes),)


@rev_p.def_batching
def _rev_batch(
    operands: Operands, batch_axes: Sequence[int], *, axes: tuple[int, ...]
) -> tuple[Array, int]:
    return rev(operands[0], past_batch(axes, batch_axes[0])), batch_axes[0]


# --- concatenate

concatenate_p = Builtin("concatenate", flow="rearranging")


def concatenate(pieces: Operands, axis: int) -> Array:
    return pieces[0] if len(pieces) == 1 else concatenate_p(*pieces, axis=axis)


@concatenate_p.def_impl
def _concatenate(*pieces: np.ndarray, axis: int) -> np.ndarray:
    return np.concatenate(pieces, axis)


@concatenate_p.def_abstract_eval
def _concatenate_type(*pieces: ShapedArray, axis: int) -> ShapedArray:
    require_same_dtype("concatenate", pieces)
    require_axes("concatenate", pieces[0], [axis])
    before, after = pieces[0].shape[:axis], pieces[0].shape[axis + 1 :]
    for piece in pieces:
        if piece.ndim <= axis or piece.shape != (*before, piece.shape[axis], *after):
            raise shape_error(
                f"arrays of shapes {pieces[0].shape} and {piece.shape} cannot be joined along "
                f"axis {axis}. Make their other axes match."
            )
    length = sum(piece.shape[axis] for piece in pieces)
    return ShapedArray((*before, length, *after), pieces[0].dtype)


def _concatenate_jvp(primals: Operands, tangents: Tangents, *, axis: int) -> tuple[Array, Array]:
    filled = list(map(prims.instantiate, tangents, primals))
    return concatenate(primals, axis), concatenate(filled, axis)


concatenate_p.def_jvp(_concatenate_jvp, symbolic_zeros=True)


@concatenate_p.def_transpose
def _concatenate_transpose(
    cotangent: Array, *pieces: Array | Linear, axis: int
) -> list[Array | None]:
    cotangents: list[Array | None] = []
    start: Size = 0
    for piece in pieces:
        size, linear = piece.shape[axis], isinstance(piece, Linear)
        cotangents.append(prims.slice_axis(cotangent, axis, start, size) if linear else None)
        start += size
    return cotangents


@concatenate_p.def_batching
def _concatenate_batch(operands: Operands, axes: Axes, *, axis: int) -> tuple[Array, int]:
    size = batch_size(operands, axes)
    pieces = [batch_at(x, a, size) for x, a in zip(operands, axes, strict=True)]
    return concatenate(pieces, axis + 1), 0
