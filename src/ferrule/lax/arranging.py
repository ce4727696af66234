"""Making, slicing, reshaping and padding arrays, with JAX's explicit signatures."""

from __future__ import annotations

import builtins
import itertools
from collections.abc import Sequence
from typing import Any

from ferrule import numpy as xp
from ferrule import primitives as prims
from ferrule.core import dims
from ferrule.core.array import Array
from ferrule.core.dims import Size
from ferrule.lax.operations import dynamic_slice, dynamic_update_slice, of_one_dtype
from ferrule.numpy.arguments import as_axes, as_axis, as_integer, as_length, as_shape, replaced
from ferrule.numpy.conversion import to_array
from ferrule.primitives.checks import shape_error
from ferrule.primitives.size_checks import requiring, with_valid_shape

# --- Making


def full(shape: Any, fill_value: Any, dtype: Any = None) -> Array:
    """An array of one value."""
    return xp.full(shape, fill_value, dtype)


def full_like(x: Any, fill_value: Any, dtype: Any = None, shape: Any = None) -> Array:
    """An array of one value, with the shape and dtype of `x` by default."""
    x = to_array(x)
    return full(
        x.shape if shape is None else shape, fill_value, x.dtype if dtype is None else dtype
    )


def iota(dtype: Any, size: Any) -> Array:
    """The numbers from 0 up to `size`."""
    return broadcasted_iota(dtype, (size,), 0)


def broadcasted_iota(dtype: Any, shape: Any, dimension: int) -> Array:
    """Each element's own position along `dimension`."""
    shape = as_shape(shape)
    return prims.iota(shape, as_axis(dimension, len(shape))).astype(dtype)


# --- Shapes


def broadcast(operand: Any, sizes: Any) -> Array:
    """`operand` repeated along new leading axes of these `sizes`."""
    x = to_array(operand)
    return prims.broadcast_to(x, (*as_shape(sizes), *x.shape))


def broadcast_in_dim(operand: Any, shape: Any, broadcast_dimensions: Sequence[int]) -> Array:
    """`operand` stretched to `shape`, with its axes at the positions `broadcast_dimensions`."""
    shape = as_shape(shape)
    return prims.broadcast_in_dim(
        to_array(operand), shape, as_axes(broadcast_dimensions, len(shape))
    )


def reshape(operand: Any, new_sizes: Any, dimensions: Sequence[int] | None = None) -> Array:
    """`operand` in a new shape, after its axes are put in the order `dimensions`."""
    return xp.reshape(operand if dimensions is None else transpose(operand, dimensions), new_sizes)


def collapse(operand: Any, start_dimension: int, stop_dimension: int | None = None) -> Array:
    """`operand` with a run of axes merged into one."""
    x = to_array(operand)
    start, stop, _ = builtins.slice(start_dimension, stop_dimension).indices(x.ndim)
    return prims.reshape(x, (*x.shape[:start], dims.product(x.shape[start:stop]), *x.shape[stop:]))


def transpose(operand: Any, permutation: Sequence[int]) -> Array:
    """`operand` with its axes in the order `permutation`."""
    return xp.transpose(operand, permutation)


def squeeze(array: Any, dimensions: Sequence[int]) -> Array:
    """`array` without these axes, each of size 1."""
    return xp.squeeze(array, tuple(dimensions))


def expand_dims(array: Any, dimensions: Sequence[int]) -> Array:
    """`array` with new axes of size 1 at these positions of the result."""
    return xp.expand_dims(array, tuple(dimensions))


def rev(operand: Any, dimensions: Sequence[int]) -> Array:
    """`operand` reversed along these axes."""
    return xp.flip(operand, tuple(dimensions))


def concatenate(operands: Sequence[Any], dimension: int) -> Array:
    """Arrays of one dtype, joined along `dimension`."""
    arrays = of_one_dtype("concatenate", *operands) if len(operands) else []
    return xp.concatenate(arrays, dimension)


def split(operand: Any, sizes: Sequence[Any], axis: int = 0) -> list[Array]:
    """`operand` cut along `axis` into pieces of these `sizes`."""
    x, lengths = to_array(operand), as_shape(sizes)
    axis = as_axis(axis, x.ndim)
    if sum(lengths) != x.shape[axis]:
        raise shape_error(f"split needs sizes that add up to {x.shape[axis]}, not {lengths}.")
    starts, x = itertools.accumulate(lengths, initial=0), with_valid_shape(x, lengths)
    return [prims.slice_axis(x, axis, start, n) for start, n in zip(starts, lengths, strict=False)]


def pad(operand: Any, padding_value: Any, padding_config: Sequence[Sequence[int]]) -> Array:
    """For each axis, `(before, after, between)` copies of a value; a negative count trims."""
    x, value = of_one_dtype("pad", operand, padding_value)
    config = [tuple(map(as_length, counts)) for counts in padding_config]
    if value.shape or len(config) != x.ndim or any(len(c) != 3 or c[2] < 0 for c in config):
        raise shape_error(
            f"pad was given {config} and a value of shape {value.shape} for an array of shape "
            f"{x.shape}. Give a scalar, and (before, after, between >= 0) for each axis."
        )
    starts, strides, padded, trimmed, sizes = [], [], [], [], []
    for length, (before, after, between) in zip(x.shape, config, strict=True):
        spread = length + dims.maximum(length - 1, 0) * between
        starts.append(dims.maximum(before, 0))
        strides.append(as_integer(between + 1, "the padding between elements"))
        padded.append(starts[-1] + spread + dims.maximum(after, 0))
        trimmed.append(starts[-1] - before)
        sizes.append(before + spread + after)
    if tuple(padded) != x.shape:
        x = prims.update_slice(prims.broadcast_to(value, padded), x, starts, strides)
    return prims.slice(x, trimmed, sizes)


# --- Slices at fixed places


def slice(
    operand: Any, start_indices: Any, limit_indices: Any, strides: Sequence[int] | None = None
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


def _from_start(index: Any, length: Size) -> Size:
    index = as_length(index, "an index")
    return index + length if dims.upper_bound(index) < 0 else index


def slice_in_dim(
    operand: Any, start_index: Any, limit_index: Any, stride: int = 1, axis: int = 0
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


def index_in_dim(operand: Any, index: Any, axis: int = 0, keepdims: bool = True) -> Array:
    """The elements at a fixed `index` along `axis`."""
    row = xp.take(operand, as_length(index, "an index"), axis)
    return xp.expand_dims(row, axis) if keepdims else row


# --- Slices at places that may be traced


def _starts(x: Array, axis: int, start: Any) -> list[Any]:
    return [start if each == as_axis(axis, x.ndim) else 0 for each in range(x.ndim)]


def dynamic_slice_in_dim(operand: Any, start_index: Any, slice_size: Any, axis: int = 0) -> Array:
    """`dynamic_slice` along one axis."""
    x = to_array(operand)
    sizes = replaced(x.shape, as_axis(axis, x.ndim), slice_size)
    return dynamic_slice(x, _starts(x, axis, start_index), sizes)


def dynamic_index_in_dim(operand: Any, index: Any, axis: int = 0, keepdims: bool = True) -> Array:
    """The elements at `index` along `axis`. The index is clamped to fit."""
    row = dynamic_slice_in_dim(operand, index, 1, axis)
    return row if keepdims else xp.squeeze(row, axis)


def dynamic_update_slice_in_dim(operand: Any, update: Any, start_index: Any, axis: int) -> Array:
    """`dynamic_update_slice` along one axis."""
    return dynamic_update_slice(operand, update, _starts(to_array(operand), axis, start_index))


def dynamic_update_index_in_dim(operand: Any, update: Any, index: Any, axis: int) -> Array:
    """`operand` with `update` written at `index` along `axis`. The index is clamped to fit."""
    x, update = of_one_dtype("dynamic_update_index_in_dim", operand, update)
    row = update if update.ndim == x.ndim else xp.expand_dims(update, axis)
    return dynamic_update_slice_in_dim(x, row, index, axis)
