"""Repeating an array along axes, and summing over axes. Each is the transpose of the other."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ferrule.core.array import Array
from ferrule.core.dims import Shape, Size
from ferrule.core.memory import require_countable
from ferrule.core.primitive import Axes, Builtin, Operands
from ferrule.core.types import Linear, ShapedArray
from ferrule.primitives.checks import NUMBER, require_axes, require_kind, shape_error
from ferrule.primitives.shapes import def_linear_jvp, moveaxis, past_batch, reshape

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
    return (reshape(reduce_sum(cotangent, repeated_axes(x.shape, **params)), x.shape),)


@broadcast_in_dim_p.def_batching
def _broadcast_batch(
    operands: Operands, axes: Sequence[int], *, shape: Shape, broadcast_dimensions: tuple[int, ...]
) -> tuple[Array, int]:
    x = moveaxis(operands[0], axes[0], 0)
    return broadcast_in_dim(x, (x.shape[0], *shape), (0, *past_batch(broadcast_dimensions, 0))), 0


def batch_size(operands: Operands, axes: Axes) -> Size:
    return next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)


def batch_at(x: Array, axis: int | None, size: Size, destination: int = 0) -> Array:
    """`x` with its batch axis at `destination`, repeated `size` times if it has none."""
    if axis is not None:
        return moveaxis(x, axis, destination)
    shape = (*x.shape[:destination], size, *x.shape[destination:])
    return broadcast_in_dim(x, shape, [a for a in range(len(shape)) if a != destination])


# --- reduce_sum, and what the other reductions have in common with it


def kept_axes(rank: int, axes: Sequence[int]) -> list[int]:
    return [axis for axis in range(rank) if axis not in axes]


def def_reduction(primitive: Builtin, kinds: str) -> None:
    """Give the type and batching rules of an operation that removes the `axes` of its operand."""

    @primitive.def_abstract_eval
    def result_type(x: ShapedArray, *, axes: tuple[int, ...]) -> ShapedArray:
        require_kind(primitive.name, x, kinds)
        require_axes(primitive.name, x, axes)
        return ShapedArray([x.shape[axis] for axis in kept_axes(x.ndim, axes)], x.dtype)

    @primitive.def_batching
    def batch(
        operands: Operands, batch_axes: Sequence[int], *, axes: tuple[int, ...]
    ) -> tuple[Array, int]:
        (x,), (batch_axis,) = operands, batch_axes
        reduced = past_batch(axes, batch_axis)
        return primitive(x, axes=reduced), kept_axes(x.ndim, reduced).index(batch_axis)


def over_axes(primitive: Builtin) -> Callable[[Array, Iterable[int]], Array]:
    def reduce(x: Array, axes: Iterable[int]) -> Array:
        ordered = tuple(sorted(axes))
        return primitive(x, axes=ordered) if ordered else x

    return reduce


reduce_sum_p = Builtin("reduce_sum", flow="rearranging")
reduce_sum = over_axes(reduce_sum_p)
def_reduction(reduce_sum_p, NUMBER + "O")
def_linear_jvp(reduce_sum_p)

_BLOCK = 64  # the most terms that are added one after another


@reduce_sum_p.def_impl
def _sum(x: np.ndarray, *, axes: tuple[int, ...]) -> np.ndarray:
    if x.dtype.kind in "fc":
        return accurate_sum(x, axes)
    return np.add.reduce(x, axes, x.dtype, initial=0)


def accurate_sum(x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """NumPy sums pairwise only along contiguous memory, so other axes are summed in blocks."""
    dtype, wide = x.dtype, np.promote_types(x.dtype, np.float32)
    is_pairwise = x.flags.c_contiguous and axes == tuple(range(x.ndim - len(axes), x.ndim))
    if is_pairwise or math.prod(x.shape[axis] for axis in axes) <= _BLOCK:
        return np.add.reduce(x, axes, wide, initial=0).astype(dtype, copy=False)
    for axis in reversed(axes):
        x = np.moveaxis(x, axis, 0)
        while len(x) > _BLOCK:
            count = len(x) // _BLOCK
            blocks, rest = x[: count * _BLOCK], x[count * _BLOCK :]
            x = np.add.reduce(blocks.reshape(_BLOCK, count, *x.shape[1:]), 0, wide)
            x[0] += np.add.reduce(rest, 0, wide)
        x = np.add.reduce(x, 0, wide, initial=0)
    return x.astype(dtype, copy=False)


@reduce_sum_p.def_transpose
def _sum_transpose(cotangent: Array, x: Linear, *, axes: tuple[int, ...]) -> tuple[Array]:
    return (broadcast_in_dim(cotangent, x.shape, kept_axes(x.ndim, axes)),)
