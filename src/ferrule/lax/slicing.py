"""Reading and updating slices, at fixed places or at traced ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from ferrule import numpy as xp
from ferrule import primitives as prims
from ferrule.core import dims
from ferrule.core.array import Array, ArrayLike, HostArray
from ferrule.core.dims import Shape, Size
from ferrule.core.source import located
from ferrule.core.types import INDEX
from ferrule.lax.elementwise import of_one_dtype
from ferrule.numpy.arguments import (
    ShapeLike,
    SizeLike,
    as_axis,
    as_integer,
    as_length,
    as_shape,
    as_tuple,
    replaced,
)
from ferrule.numpy.conversion import to_array
from ferrule.numpy.positions import position_of
from ferrule.primitives.checks import shape_error
from ferrule.primitives.size_checks import requiring

Starts: TypeAlias = Sequence[ArrayLike] | ArrayLike  # an integer for each axis

# --- At fixed places


def slice(
    operand: ArrayLike,
    start_indices: ShapeLike,
    limit_indices: ShapeLike,
    strides: Sequence[int] | None = None,
) -> Array:
    """`operand[start:limit:stride]` along every axis. The bounds must lie within the array."""
    x, starts, limits = to_array(operand), as_shape(start_indices), as_shape(limit_indices)
    steps = [1] * x.ndim if strides is None else [as_integer(s, "a stride") for s in strides]
    rows = list(zip(starts, limits, steps, x.shape, strict=False))
    slacks = [
        n
        for start, limit, step, length in rows
        for n in (start, limit - start, length - limit, step - 1)
    ]
    complaint = (
        f"a slice from {starts} to {limits} in steps of {tuple(steps)} does not fit an array "
        f"of shape {x.shape}. Each axis needs 0 <= start <= limit <= size, and a step above 0."
    )
    if not len(starts) == len(limits) == len(steps) == x.ndim:
        raise shape_error(complaint)
    for slack in slacks:
        x = requiring(x, slack, complaint)
    sizes = [(limit - start + step - 1) // step for start, limit, step, _ in rows]
    return prims.slice(x, starts, sizes, steps)


def _from_start(index: SizeLike, length: Size) -> Size:
    index = as_length(index, "an index")
    return index + length if dims.upper_bound(index) < 0 else index


def slice_in_dim(
    operand: ArrayLike,
    start_index: SizeLike | None,
    limit_index: SizeLike | None,
    stride: int = 1,
    axis: int = 0,
) -> Array:
    """`slice` along one axis. None is an end, and a negative bound counts from the last."""
    x = to_array(operand)
    axis = as_axis(axis, x.ndim)
    length = x.shape[axis]
    start = 0 if start_index is None else _from_start(start_index, length)
    limit = length if limit_index is None else _from_start(limit_index, length)
    starts, strides = replaced((0,) * x.ndim, axis, start), [1] * x.ndim
    strides[axis] = stride
    return slice(x, starts, replaced(x.shape, axis, limit), strides)


def index_in_dim(
    operand: ArrayLike, index: SizeLike, axis: int = 0, keepdims: bool = True
) -> Array:
    """The elements at a fixed `index` along `axis`."""
    row = xp.take(operand, as_length(index, "an index"), axis)
    return xp.expand_dims(row, axis) if keepdims else row


# --- At places that may be traced


def _clamped_starts(
    name: str, starts: Starts, sizes: Shape, shape: Shape, wraps: bool
) -> list[Size | Array]:
    starts = as_tuple(starts)
    fits = all(dims.upper_bound(n - size) >= 0 for n, size in zip(shape, sizes, strict=False))
    if not fits or not len(starts) == len(sizes) == len(shape):
        raise shape_error(
            f"{name} was given {len(starts)} starts and a window of shape {sizes} for an array of "
            f"shape {shape}. Give a start for each axis, and a window no larger than the array."
        )
    clamped: list[Size | Array] = []
    for axis, (start, size, length) in enumerate(zip(starts, sizes, shape, strict=True)):
        if not isinstance(start, (int, dims.Dim)):
            start = to_array(start)
            if start.shape or start.dtype.kind not in "iu":
                raise TypeError(
                    located(
                        f"{name} needs integer scalars as starts, not {start.type}. Use astype()."
                    )
                )
        if size == length:
            clamped.append(0)
            continue
        # The operation itself clamps a traced start.
        first = position_of(start, length, axis, "drop") if wraps else _not_wrapped(start)
        clamped.append(first if isinstance(first, Array) else dims.minimum(first, length - size))
    return clamped


def _not_wrapped(start: Size | Array) -> Size | Array:
    if isinstance(start, HostArray):
        start = int(start)
    if not isinstance(start, Array):
        return dims.maximum(start, 0)
    return prims.convert(xp.minimum(start, 2**63 - 1) if start.dtype == "u8" else start, INDEX)


def dynamic_slice(
    operand: ArrayLike,
    start_indices: Starts,
    slice_sizes: ShapeLike,
    *,
    allow_negative_indices: bool = True,
) -> Array:
    """A window of fixed size whose starts may be traced. It is moved as needed to fit.

    With `allow_negative_indices`, a negative start first counts from the end.
    """
    x, sizes = to_array(operand), as_shape(slice_sizes)
    starts = _clamped_starts("dynamic_slice", start_indices, sizes, x.shape, allow_negative_indices)
    return if_it_fits(prims.slice(x, starts, sizes), sizes, x.shape)


def dynamic_update_slice(
    operand: ArrayLike,
    update: ArrayLike,
    start_indices: Starts,
    *,
    allow_negative_indices: bool = True,
) -> Array:
    """`operand` with `update` written at starts that may be traced, moved as needed to fit."""
    x, update = of_one_dtype("dynamic_update_slice", operand, update)
    starts = _clamped_starts(
        "dynamic_update_slice", start_indices, update.shape, x.shape, allow_negative_indices
    )
    return prims.update_slice(x, if_it_fits(update, update.shape, x.shape), starts)


def if_it_fits(window: Array, sizes: Shape, shape: Shape) -> Array:
    """`window`, on a condition that is checked once symbolic sizes are known."""
    for size, length in zip(sizes, shape, strict=True):
        complaint = f"a window of {size} does not fit an axis of {length}. Pass a longer array."
        window = requiring(window, length - size, complaint)
    return window


def _starts(x: Array, axis: int, start: ArrayLike) -> list[ArrayLike]:
    return [start if each == as_axis(axis, x.ndim) else 0 for each in range(x.ndim)]


def dynamic_slice_in_dim(
    operand: ArrayLike, start_index: ArrayLike, slice_size: SizeLike, axis: int = 0
) -> Array:
    """`dynamic_slice` along one axis."""
    x = to_array(operand)
    sizes = replaced(x.shape, as_axis(axis, x.ndim), as_length(slice_size))
    return dynamic_slice(x, _starts(x, axis, start_index), sizes)


def dynamic_index_in_dim(
    operand: ArrayLike, index: ArrayLike, axis: int = 0, keepdims: bool = True
) -> Array:
    """The elements at `index` along `axis`. The index is clamped to fit."""
    row = dynamic_slice_in_dim(operand, index, 1, axis)
    return row if keepdims else xp.squeeze(row, axis)


def dynamic_update_slice_in_dim(
    operand: ArrayLike, update: ArrayLike, start_index: ArrayLike, axis: int
) -> Array:
    """`dynamic_update_slice` along one axis."""
    return dynamic_update_slice(operand, update, _starts(to_array(operand), axis, start_index))


def dynamic_update_index_in_dim(
    operand: ArrayLike, update: ArrayLike, index: ArrayLike, axis: int
) -> Array:
    """`operand` with `update` written at `index` along `axis`. The index is clamped to fit."""
    x, update = of_one_dtype("dynamic_update_index_in_dim", operand, update)
    row = update if update.ndim == x.ndim else xp.expand_dims(update, axis)
    return dynamic_update_slice_in_dim(x, row, index, axis)
