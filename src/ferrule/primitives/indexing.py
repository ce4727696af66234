"""Reading and writing by arrays of indices.

`gather` and `scatter` take one int64 array for each of the operand's leading axes, all of one
shape. They never fail: out of range, a read gives zero and a write is dropped. Raising is the job
of `value_checks.check_bounds`, an equation of its own.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from ferrule.core.array import Array
from ferrule.core.dims import Shape, product
from ferrule.core.primitive import Axes, Builtin, Operands, Tangents
from ferrule.core.types import INDEX, Linear, ShapedArray
from ferrule.primitives.arithmetic import div, mul, sub
from ferrule.primitives.broadcasting import batch_at, batch_size, broadcast_in_dim
from ferrule.primitives.checks import require_indices, require_same_dtype, shape_error
from ferrule.primitives.conversion import convert
from ferrule.primitives.creation import full, instantiate, iota
from ferrule.primitives.elementwise import not_linear
from ferrule.primitives.logic import eq, select
from ferrule.primitives.shapes import def_linear_jvp, moveaxis, reshape

Combine: TypeAlias = Literal["set", "add", "mul", "min", "max"]

# --- gather: the result's shape is that of the indices, then the operand's other axes

gather_p = Builtin("gather")
def_linear_jvp(gather_p)


def gather(x: Array, indices: Operands) -> Array:
    return gather_p(x, *indices)


def _in_range(shape: Shape, indices: Sequence[np.ndarray]) -> np.ndarray:
    # Read as unsigned, a negative index is larger than any size.
    inside = [i.view(np.uint64) < size for i, size in zip(indices, shape, strict=False)]
    return functools.reduce(np.logical_and, inside)


@gather_p.def_impl
def _gather(x: np.ndarray, *indices: np.ndarray) -> np.ndarray:
    inside = _in_range(x.shape, indices)
    if inside.all():
        return x[indices]
    result = np.zeros(inside.shape + x.shape[len(indices) :], x.dtype)
    result[inside] = x[tuple(index[inside] for index in indices)]
    return result


@gather_p.def_abstract_eval
def _gather_type(x: ShapedArray, *indices: ShapedArray) -> ShapedArray:
    require_indices("gather", indices)
    if not 0 < len(indices) <= x.ndim:
        raise shape_error(
            f"an array of shape {x.shape} cannot take {len(indices)} indices. "
            "Give at least one, and at most one for each axis."
        )
    return ShapedArray(indices[0].shape + x.shape[len(indices) :], x.dtype)


@gather_p.def_transpose
def _gather_transpose(cotangent: Array, x: Linear, *indices: Array) -> list[Array | None]:
    zeros = full(x.shape, 0, cotangent.dtype)
    return [scatter(zeros, cotangent, indices, "add")] + [None] * len(indices)


@gather_p.def_batching
def _gather_batch(operands: Operands, axes: Axes) -> tuple[Array, int]:
    (x, *indices), (axis, *index_axes) = operands, axes
    if axis is not None and all(a is None for a in index_axes):
        return gather(moveaxis(x, axis, len(indices)), indices), indices[0].ndim
    size = batch_size(operands, axes)
    indices = [batch_at(index, a, size) for index, a in zip(indices, index_axes, strict=True)]
    if axis is None:
        return gather(x, indices), 0
    return gather(moveaxis(x, axis, 0), [iota(indices[0].shape), *indices]), 0


# --- scatter: updates apply in row-major order, so under "set" the last of a repeat stays

scatter_p = Builtin("scatter")
_UFUNCS = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}
# By the bits of a float: how many updates of one element eager code adds one after another.
_MOST_TERMS = {16: 8, 32: 256, 64: 8192}


def scatter(
    x: Array, update: Array, indices: Operands, combine: Combine, unique: bool = False
) -> Array:
    """`x` with `update` combined into it. `unique` promises that no position repeats."""
    return scatter_p(x, update, *indices, combine=combine, unique=unique)


@scatter_p.def_impl
def _scatter(
    x: np.ndarray, update: np.ndarray, *indices: np.ndarray, combine: Combine, unique: bool
) -> np.ndarray:
    inside = _in_range(x.shape, indices)
    if inside.ndim != 1 or not inside.all():
        indices, update = tuple(index[inside] for index in indices), update[inside]
    if combine == "add" and not unique and x.dtype.kind in "fc" and _has_long_sums(x, indices):
        return _add_accurately(x, update, indices)
    result = x.copy()
    if combine == "set":
        result[indices] = update
    else:
        _UFUNCS[combine].at(result, indices, update)
    return result


def _has_long_sums(x: np.ndarray, indices: Sequence[np.ndarray]) -> bool:
    """Whether some element of `x` may get too many terms to add them one after another."""
    count, limit = len(indices[0]), _MOST_TERMS[np.finfo(x.dtype).bits]
    if count <= limit:
        return False
    sizes = x.shape[: len(indices)]
    flat = indices[0] if len(indices) == 1 else np.ravel_multi_index(indices, sizes)
    if math.prod(sizes) > 4 * count:  # count in a smaller table, which can only overestimate
        flat = flat % (count | 1)
    return count > limit * math.prod(sizes) or np.bincount(flat).max() > limit


def _add_accurately(x: np.ndarray, update: np.ndarray, indices: Sequence[np.ndarray]) -> np.ndarray:
    """Sums in double precision or, where that is no wider, block by block."""
    total, block = x.astype(np.promote_types(x.dtype, np.float64)), _MOST_TERMS[64]
    if total.dtype != x.dtype:
        np.add.at(total, tuple(indices), update.astype(total.dtype))
        return total.astype(x.dtype)
    zero = -np.zeros((), x.dtype)  # adding -0 leaves the sign of any zero as it is
    sums, is_small = np.full_like(x, zero), math.prod(x.shape[: len(indices)]) <= 4 * block
    for start in range(0, len(update), block):
        positions = tuple(index[start : start + block] for index in indices)
        np.add.at(sums, positions, update[start : start + block])
        touched = () if is_small else positions
        total[touched] += sums[touched]
        sums[touched] = zero
    return total


@scatter_p.def_abstract_eval
def _scatter_type(
    x: ShapedArray, update: ShapedArray, *indices: ShapedArray, combine: Combine, unique: bool
) -> ShapedArray:
    require_same_dtype("scatter", (x, update))
    selected = _gather_type(x, *indices)
    if update.shape != selected.shape:
        raise shape_error(
            f"the indices select an array of shape {selected.shape}, but the update has shape "
            f"{update.shape}. Broadcast it first."
        )
    return x


def _scatter_jvp(
    primals: Operands, tangents: Tangents, *, combine: Combine, unique: bool
) -> tuple[Array, Array]:
    x, update, *indices = primals
    out = scatter(x, update, indices, combine, unique)
    dx, d_update = map(instantiate, tangents[:2], primals[:2])
    if combine in ("set", "add"):
        return out, scatter(dx, d_update, indices, combine, unique)
    if combine == "mul":
        dx = mul(dx, scatter(full(x.shape, 1, x.dtype), update, indices, "mul"))
        if tangents[1] is None:
            return out, dx
        derivative = mul(gather(x, indices), _product_of_others(x, update, indices))
        return out, scatter(dx, mul(d_update, derivative), indices, "add")
    x_wins, update_wins = eq(x, out), eq(update, gather(out, indices))
    ties = scatter(convert(x_wins, x.dtype), convert(update_wins, x.dtype), indices, "add")
    total = scatter(select(x_wins, dx, 0), select(update_wins, d_update, 0), indices, "add")
    return out, div(total, ties)


scatter_p.def_jvp(_scatter_jvp, symbolic_zeros=True)


def _product_of_others(x: Array, update: Array, indices: Operands) -> Array:
    """For each update, the product of the others at its position, without dividing by zero."""

    def per_position(values: Array, combine: Combine) -> Array:
        start = full(x.shape, combine == "mul", values.dtype)
        return gather(scatter(start, values, indices, combine), indices)

    def over_others(values: Array) -> Array:
        return sub(per_position(values, "add"), values)

    is_zero = eq(update, 0)
    nonzero, zero = select(is_zero, 1, update), select(is_zero, update, 0)
    # The product of other zeros is kept as a polynomial in them, for higher derivatives.
    count, total = over_others(convert(is_zero, INDEX)), over_others(zero)
    pair = mul(sub(mul(total, total), over_others(mul(zero, zero))), 0.5)
    zeros = select(eq(count, 1), total, select(eq(count, 2), pair, 0))
    zeros = select(eq(count, 0), 1, zeros)
    return mul(div(per_position(nonzero, "mul"), nonzero), zeros)


@scatter_p.def_transpose
def _scatter_transpose(
    cotangent: Array,
    x: Array | Linear,
    update: Array | Linear,
    *indices: Array,
    combine: Combine,
    unique: bool,
) -> list[Array | None]:
    results: list[Array | None] = [None] * (2 + len(indices))
    if combine == "mul" and not isinstance(update, Linear):
        results[0] = scatter(cotangent, update, indices, "mul", unique)
        return results
    if combine not in ("set", "add"):
        raise not_linear(f".at[].{combine}")
    if isinstance(update, Linear):
        read = gather(cotangent, indices)
        if combine == "set" and not unique and indices[0].shape:
            read = select(_written_last(x.shape, update.shape, indices), read, 0)
        results[1] = read
    if isinstance(x, Linear):
        results[0] = cotangent
        if combine == "set":
            zeros = full(update.shape, 0, cotangent.dtype)
            results[0] = scatter(cotangent, zeros, indices, "set", unique)
    return results


def _written_last(shape: Shape, update_shape: Shape, indices: Operands) -> Array:
    order = reshape(iota((product(indices[0].shape),)), indices[0].shape)
    last = gather(scatter(full(shape[: len(indices)], 0, INDEX), order, indices, "set"), indices)
    return broadcast_in_dim(eq(last, order), update_shape, range(order.ndim))


@scatter_p.def_batching
def _scatter_batch(operands: Operands, axes: Axes, **params: Any) -> tuple[Array, int]:
    size = batch_size(operands, axes)
    if all(axis is None for axis in axes[2:]):
        indices = operands[2:]
        x = batch_at(operands[0], axes[0], size, len(indices))
        update = batch_at(operands[1], axes[1], size, indices[0].ndim)
        return scatter_p(x, update, *indices, **params), len(indices)
    x, update, *indices = (batch_at(a, axis, size) for a, axis in zip(operands, axes, strict=True))
    return scatter_p(x, update, iota(indices[0].shape), *indices, **params), 0
