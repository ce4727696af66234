"""Operations that move elements: shapes, windows, gathers and scatters.

Other rules reach StableHLO's operations that name sizes only through these primitives.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ferrule import primitives as prims
from ferrule.backends.xla import syntax
from ferrule.backends.xla.builder import current_builder, operation, scalar_region
from ferrule.backends.xla.lowerings.arithmetic import Rule
from ferrule.core.array import Array
from ferrule.core.dims import Shape, Size, product
from ferrule.core.primitive import Builtin, Operands
from ferrule.core.types import BOOL, INDEX, ShapedArray
from ferrule.primitives.indexing import Combine
from ferrule.primitives.windows import Starts, Strides, last_start


def _iota(*, size: Size) -> Array:
    return operation("iota", [], ShapedArray((size,), INDEX), iota_dimension=syntax.integer(0))


def _broadcast(x: Array, *, shape: Shape, broadcast_dimensions: Sequence[int]) -> Array:
    axes = syntax.integers(broadcast_dimensions)
    return operation(
        "broadcast_in_dim", [x], ShapedArray(shape, x.dtype), broadcast_dimensions=axes
    )


def _transpose(x: Array, *, permutation: Sequence[int]) -> Array:
    result = ShapedArray([x.shape[axis] for axis in permutation], x.dtype)
    return operation("transpose", [x], result, permutation=syntax.integers(permutation))


def _concatenate(*pieces: Array, axis: int) -> Array:
    result = prims.concatenate_p.rules["abstract_eval"](*(x.type for x in pieces), axis=axis)
    return operation("concatenate", pieces, result, dimension=syntax.integer(axis))


# --- Windows


def _extents(sizes: Shape, strides: Strides) -> Shape:
    return tuple((size - 1) * stride + 1 for size, stride in zip(sizes, strides, strict=True))


def _corner(traced: Operands, starts: Starts) -> list[Array]:
    remaining = iter(traced)
    return [next(remaining) if start is None else prims.scalar(start, INDEX) for start in starts]


def _slice(x: Array, *traced: Array, starts: Starts, sizes: Shape, strides: Strides) -> Array:
    extents = _extents(sizes, strides)
    if traced:
        operands, block = [x, *_corner(traced, starts)], ShapedArray(extents, x.dtype)
        x = operation("dynamic_slice", operands, block, slice_sizes=syntax.integers(extents))
        return prims.slice(x, [0] * x.ndim, sizes, strides)
    # A start that was symbolic has not been checked, and is clamped as a traced one is.
    limits = map(last_start, x.shape, sizes, strides)
    corner = [max(0, min(int(a or 0), int(b))) for a, b in zip(starts, limits, strict=True)]
    return operation(
        "slice",
        [x],
        ShapedArray(sizes, x.dtype),
        start_indices=syntax.integers(corner),
        limit_indices=syntax.integers(a + n for a, n in zip(corner, extents, strict=True)),
        strides=syntax.integers(strides),
    )


# `pad(x, fill; shape, starts, strides)` is `x` as a window of an array that is full of `fill`.
pad_p = Builtin("pad")
pad_p.def_abstract_eval(lambda x, fill, *, shape, **window: ShapedArray(shape, x.dtype))


def _pad(x: Array, fill: Array, *, shape: Shape, starts: Shape, strides: Strides) -> Array:
    room = np.array(shape) - np.array(_extents(x.shape, strides))
    before = np.array(starts).clip(0, room)
    return operation(
        "pad",
        [x, fill],
        ShapedArray(shape, x.dtype),
        edge_padding_low=syntax.integers(before),
        edge_padding_high=syntax.integers(room - before),
        interior_padding=syntax.integers(stride - 1 for stride in strides),
    )


def _spread(x: Array, strides: Strides) -> Array:
    """`x` with zeros between its elements, so that they are `strides` apart."""
    window = {"shape": _extents(x.shape, strides), "starts": (0,) * x.ndim, "strides": strides}
    return pad_p(x, prims.scalar(0, x.dtype), **window)


def _update_slice(
    x: Array, update: Array, *traced: Array, starts: Starts, strides: Strides, combine: str
) -> Array:
    if update.size == 0:
        return x
    read = functools.partial(prims.slice_p, x, *traced, starts=starts)
    if combine == "add":
        update = prims.add(read(sizes=update.shape, strides=strides), update)
    if (extents := _extents(update.shape, strides)) != update.shape:
        written = _spread(prims.full(update.shape, True, BOOL), strides)
        between = read(sizes=extents, strides=(1,) * x.ndim)
        update = prims.select(written, _spread(update, strides), between)
    return operation("dynamic_update_slice", [x, update, *_corner(traced, starts)], x.type)


# --- Listed positions


def _check_bounds(index: Array, active: Array, *, size: Size, axis: Any) -> Array:
    """Only the position. What fails is noted in the program's status, before this."""
    position = prims.select(prims.lt(index, 0), prims.add(index, size), index)
    return prims.broadcast_to(position, index.shape or active.shape)


def _positions(shape: Shape, indices: Operands) -> Array:
    """The indices stacked on a last axis, and small enough for devices that count in 32 bits."""
    columns = [
        prims.reshape(prims.maximum(prims.minimum(index, size), -1), (*index.shape, 1))
        for index, size in zip(indices, shape, strict=False)
    ]
    return prims.concatenate(columns, indices[0].ndim)


def _inside(shape: Shape, indices: Operands) -> Array:
    fits = [prims.ge(i, 0) & prims.lt(i, size) for i, size in zip(indices, shape, strict=False)]
    return functools.reduce(prims.bitwise_and, fits)


def _gather(x: Array, *indices: Array) -> Array:
    count, rank = len(indices), indices[0].ndim
    result = ShapedArray(indices[0].shape + x.shape[count:], x.dtype)
    if x.size == 0:
        return prims.zeros_like(result)
    numbers = syntax.record(
        "gather",
        offset_dims=range(rank, result.ndim),
        collapsed_slice_dims=range(count),
        start_index_map=range(count),
        index_vector_dim=rank,
    )
    nearest = operation(
        "gather",
        [x, _positions(x.shape, indices)],
        result,
        dimension_numbers=numbers,
        slice_sizes=syntax.integers((1,) * count + x.shape[count:]),
    )
    inside = _inside(x.shape, indices)
    return prims.select(prims.broadcast_in_dim(inside, result.shape, range(rank)), nearest, 0)


def _extreme(on_reals: Rule, beats: Rule) -> Rule:
    """NumPy orders complex numbers by their real parts first, and keeps the first NaN."""

    def combine(old: Array, new: Array) -> Array:
        if old.dtype.kind != "c":
            return on_reals(old, new)
        wins = prims.select(
            new.real == old.real, beats(new.imag, old.imag), beats(new.real, old.real)
        )
        return prims.select((old == old) & (wins | (new != new)), new, old)

    return combine


_COMBINERS: dict[str, Rule] = {
    "set": lambda old, new: new,
    "add": prims.add,
    "mul": prims.mul,
    "min": _extreme(prims.minimum, prims.lt),
    "max": _extreme(prims.maximum, prims.gt),
}


# Up to this many updates are compared in pairs, which takes no memory.
_MOST_PAIRED = 1024
# Filling this many entries of a table for each update costs about what sorting the updates does.
_MOST_ENTRIES_EACH = 16
# A GPU passes over about this many complex numbers in the time of one trip of a loop.
_ELEMENTS_A_TRIP = 2**18


def _is_last_of_repeats(shape: Shape, indices: Operands) -> Array:
    """For each update, whether no later one has its position. The cost follows their number."""
    count, places = product(indices[0].shape), product(shape[: len(indices)])
    is_known = isinstance(count, int) and isinstance(places, int)
    position = functools.reduce(
        lambda flat, axis: flat * shape[axis] + indices[axis], range(1, len(indices)), indices[0]
    )
    position = prims.reshape(prims.select(_inside(shape, indices), position, -1), (count,))
    if is_known and count <= _MOST_PAIRED:
        pairs = count, count
        same = prims.eq(*(prims.broadcast_in_dim(position, pairs, [axis]) for axis in (0, 1)))
        is_last = ~prims.reduce_max(same & (prims.iota(pairs, 0) < prims.iota(pairs, 1)), [1])
    elif is_known and places > _MOST_ENTRIES_EACH * count:
        order = prims.argsort_p(position, axis=0)
        rising = prims.gather(position, [order])
        ends = prims.concatenate([rising[:-1] != rising[1:], prims.full((1,), True, BOOL)], 0)
        is_last = prims.scatter(prims.zeros_like(ends), ends, [order], "set", unique=True)
    else:
        dtype = np.dtype(np.int32) if is_known and count < 2**31 else INDEX
        order = prims.convert(prims.iota((count,)), dtype)
        latest = prims.scatter(prims.full((places,), 0, dtype), order, [position], "max")
        is_last = prims.gather(latest, [position]) == order
    return prims.reshape(is_last, indices[0].shape)


def _scatter(x: Array, update: Array, *given: Array, combine: Combine, unique: bool) -> Array:
    if update.size == 0:
        return x
    indices, platform = list(given), current_builder().platform
    # Only XLA's CPU device applies updates in order.
    if combine == "set" and not unique and given[0].shape and platform != "cpu":
        indices[0] = prims.select(_is_last_of_repeats(x.shape, given), given[0], -1)
    # For elements of over 64 bits, XLA gives a GPU a loop with one trip for each update.
    is_serial = platform == "cuda" and x.dtype == np.complex128 and combine in ("set", "add")
    if is_serial and x.size < _ELEMENTS_A_TRIP * (given[0].size - 1):
        parts = (_scattered(f(x), f(update), indices, combine) for f in (prims.real, prims.imag))
        return prims.make_complex(*parts)
    return _scattered(x, update, indices, combine)


def _scattered(x: Array, update: Array, indices: Operands, combine: Combine) -> Array:
    count, rank = len(indices), indices[0].ndim
    numbers = syntax.record(
        "scatter",
        update_window_dims=range(rank, update.ndim),
        inserted_window_dims=range(count),
        scatter_dims_to_operand_dims=range(count),
        index_vector_dim=rank,
    )
    return operation(
        "scatter",
        [x, _positions(x.shape, indices), update],
        x.type,
        scalar_region([x.dtype] * 2, _COMBINERS[combine]),
        scatter_dimension_numbers=numbers,
    )


LOWERINGS: dict[str, Callable[..., Any]] = {
    "iota": _iota,
    "dimension": lambda *, size: prims.scalar(int(size), INDEX),
    "broadcast_in_dim": _broadcast,
    "reshape": lambda x, *, shape: operation("reshape", [x], ShapedArray(shape, x.dtype)),
    "transpose": _transpose,
    "rev": lambda x, *, axes: operation("reverse", [x], x.type, dimensions=syntax.integers(axes)),
    "concatenate": _concatenate,
    "slice": _slice,
    "pad": _pad,
    "update_slice": _update_slice,
    "check_bounds": _check_bounds,
    "gather": _gather,
    "scatter": _scatter,
}
