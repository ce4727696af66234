"""Making, reshaping and padding arrays, with JAX's explicit signatures."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from numpy.typing import DTypeLike

from ferrule import numpy as xp
from ferrule import primitives as prims
from ferrule.core import dims
from ferrule.core.array import Array, ArrayLike
from ferrule.lax.elementwise import of_one_dtype
from ferrule.numpy.arguments import (
    ShapeLike,
    SizeLike,
    as_axes,
    as_axis,
    as_integer,
    as_length,
    as_shape,
)
from ferrule.numpy.conversion import to_array
from ferrule.primitives.checks import shape_error
from ferrule.primitives.size_checks import with_valid_shape

# --- Making


def full(shape: ShapeLike, fill_value: ArrayLike, dtype: DTypeLike | None = None) -> Array:
    """An array of one value."""
    return xp.full(shape, fill_value, dtype)


def full_like(
    x: ArrayLike,
    fill_value: ArrayLike,
    dtype: DTypeLike | None = None,
    shape: ShapeLike | None = None,
) -> Array:
    """An array of one value, with the shape and dtype of `x` by default."""
    x = to_array(x)
    return full(
        x.shape if shape is None else shape, fill_value, x.dtype if dtype is None else dtype
    )


def iota(dtype: DTypeLike, size: SizeLike) -> Array:
    """The numbers from 0 up to `size`."""
    return broadcasted_iota(dtype, (size,), 0)


def broadcasted_iota(dtype: DTypeLike, shape: ShapeLike, dimension: int) -> Array:
    """Each element's own position along `dimension`."""
    shape = as_shape(shape)
    return prims.iota(shape, as_axis(dimension, len(shape))).astype(dtype)


# --- Shapes


def broadcast(operand: ArrayLike, sizes: ShapeLike) -> Array:
    """`operand` repeated along new leading axes of these `sizes`."""
    x = to_array(operand)
    return prims.broadcast_to(x, (*as_shape(sizes), *x.shape))


def broadcast_in_dim(
    operand: ArrayLike, shape: ShapeLike, broadcast_dimensions: Sequence[int]
) -> Array:
    """`operand` stretched to `shape`, with its axes at the positions `broadcast_dimensions`."""
    shape = as_shape(shape)
    return prims.broadcast_in_dim(
        to_array(operand), shape, as_axes(broadcast_dimensions, len(shape))
    )


def reshape(
    operand: ArrayLike, new_sizes: ShapeLike, dimensions: Sequence[int] | None = None
) -> Array:
    """`operand` in a new shape, after its axes are put in the order `dimensions`."""
    return xp.reshape(operand if dimensions is None else transpose(operand, dimensions), new_sizes)


def collapse(operand: ArrayLike, start_dimension: int, stop_dimension: int | None = None) -> Array:
    """`operand` with a run of axes merged into one."""
    x = to_array(operand)
    start, stop, _ = slice(start_dimension, stop_dimension).indices(x.ndim)
    return prims.reshape(x, (*x.shape[:start], dims.product(x.shape[start:stop]), *x.shape[stop:]))


def transpose(operand: ArrayLike, permutation: Sequence[int]) -> Array:
    """`operand` with its axes in the order `permutation`."""
    return xp.transpose(operand, permutation)


def squeeze(array: ArrayLike, dimensions: Sequence[int]) -> Array:
    """`array` without these axes, each of size 1."""
    return xp.squeeze(array, tuple(dimensions))


def expand_dims(array: ArrayLike, dimensions: Sequence[int]) -> Array:
    """`array` with new axes of size 1 at these positions of the result."""
    return xp.expand_dims(array, tuple(dimensions))


def rev(operand: ArrayLike, dimensions: Sequence[int]) -> Array:
    """`operand` reversed along these axes."""
    return xp.flip(operand, tuple(dimensions))


def concatenate(operands: Sequence[ArrayLike], dimension: int) -> Array:
    """Arrays of one dtype, joined along `dimension`."""
    arrays = of_one_dtype("concatenate", *operands) if len(operands) else []
    return xp.concatenate(arrays, dimension)


def split(operand: ArrayLike, sizes: ShapeLike, axis: int = 0) -> list[Array]:
    """`operand` cut along `axis` into pieces of these `sizes`."""
    x, lengths = to_array(operand), as_shape(sizes)
    axis = as_axis(axis, x.ndim)
    if sum(lengths) != x.shape[axis]:
        raise shape_error(f"split needs sizes that add up to {x.shape[axis]}, not {lengths}.")
    starts, x = itertools.accumulate(lengths, initial=0), with_valid_shape(x, lengths)
    return [prims.slice_axis(x, axis, start, n) for start, n in zip(starts, lengths, strict=False)]


def pad(
    operand: ArrayLike, padding_value: ArrayLike, padding_config: Sequence[Sequence[SizeLike]]
) -> Array:
    """For each axis, `(before, after, between)` copies of a value; a negative count trims."""
    x, value = of_one_dtype("pad", operand, padding_value)
    config = [tuple(map(as_length, counts)) for counts in padding_config]
    if value.shape or len(config) != x.ndim or any(len(c) != 3 or c[2] < 0 for c in config):
        raise shape_error(
            f"pad was given {config} and a value of shape {value.shape} for an array of shape "
            f"{x.shape}. Give a scalar, and (before, after, between >= 0) for each axis."
        )
    gaps = (as_integer(between, "the padding between elements") for _, _, between in config)
    return prims.pad(x, value, [(c[0], c[1], gap) for c, gap in zip(config, gaps, strict=True)])
