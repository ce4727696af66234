"""Operations that rearrange elements without changing them: `reshape`, `transpose` and `rev`."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from ferrule.core.array import Array
from ferrule.core.dims import Shape, Size, product
from ferrule.core.memory import NEGLIGIBLE_BYTES, require_room_for
from ferrule.core.primitive import Builtin, Operands, Tangents
from ferrule.core.types import Linear, ShapedArray
from ferrule.primitives.checks import require_axes, shape_error


def def_linear_jvp(primitive: Builtin) -> None:
    """Give the JVP of an operation that is linear in its first operand; others are indices."""

    def jvp(primals: Operands, tangents: Tangents, **params: Any) -> tuple[Array, Array]:
        return primitive(*primals, **params), primitive(tangents[0], *primals[1:], **params)

    primitive.def_jvp(jvp, symbolic_zeros=True)


def past_batch(axes: Sequence[int], batch_axis: int) -> tuple[int, ...]:
    """Where `axes` lie once a batch axis is inserted."""
    return tuple(axis + (batch_axis <= axis) for axis in axes)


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
