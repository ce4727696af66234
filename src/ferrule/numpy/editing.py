"""Arrays with elements put in, taken out or replaced.

NumPy does some of this in place. Those functions need `inplace=False` here, and give a new array.
"""

from __future__ import annotations

import numpy as np

from ferrule import primitives as prims
from ferrule.core import dims
from ferrule.core.array import Array, ArrayLike
from ferrule.core.source import located
from ferrule.core.types import BOOL, INDEX, ShapedArray
from ferrule.numpy.arguments import (
    Axis,
    ShapeLike,
    as_axes,
    as_shape,
    numpy_function,
    replaced,
    require_choice,
)
from ferrule.numpy.conversion import cast, to_array
from ferrule.numpy.indexing import take
from ferrule.numpy.joining import concatenate
from ferrule.numpy.logic import where
from ferrule.numpy.occurrences import known, true_positions
from ferrule.numpy.positions import position_of
from ferrule.numpy.promotion import stretch
from ferrule.numpy.reductions import cumsum
from ferrule.numpy.shapes import along, moveaxis, ravel, with_rank
from ferrule.numpy.sorting import argsort
from ferrule.primitives.checks import shape_error
from ferrule.primitives.size_checks import requiring


def _as_index(obj: ArrayLike | slice) -> Array | slice:
    if isinstance(obj, slice):
        return obj
    index = to_array(obj)
    return cast(index, INDEX) if index.size == 0 else index


@numpy_function
def delete(
    arr: ArrayLike,
    obj: ArrayLike | slice,
    axis: int | None = None,
    *,
    assume_unique_indices: bool = False,
) -> Array:
    """`arr` without the slices `obj` along `axis`."""
    x, axis = along(arr, axis)
    length = x.shape[axis]
    if not isinstance(obj, slice) and (index := to_array(obj)).dtype.kind in "iu":
        if not index.shape:
            gone = position_of(index, length, axis, None)
            places = prims.iota((dims.maximum(length - 1, 0),))
            return take(x, places + (places >= gone), axis, mode="raise")
        if assume_unique_indices:
            kept = prims.full((length,), True, BOOL).at[index].set(False, mode="raise")
            return take(x, true_positions(kept, length - index.size)[0], axis)
    kept = prims.full((length,), True, BOOL).at[_as_index(obj)].set(False, mode="raise")
    return take(x, true_positions(kept)[0], axis)


@numpy_function
def insert(
    arr: ArrayLike, obj: ArrayLike | slice, values: ArrayLike, axis: int | None = None
) -> Array:
    """`arr` with `values` put in before the places `obj` along `axis`."""
    x, axis = along(arr, axis)
    length, new = x.shape[axis], with_rank(cast(values, x.dtype), x.ndim)
    places = prims.iota((length,))[obj] if isinstance(obj, slice) else to_array(obj)
    if places.dtype == BOOL or places.size == 0:
        places = true_positions(places)[0]
    if places.ndim > 1 or places.dtype.kind not in "iu":
        raise IndexError(located(f"insert cannot use places of {places.type}. Give integers."))
    if not places.shape:
        new = moveaxis(new, 0, axis)
    count = new.shape[axis] if places.size == 1 else places.size
    places = stretch(cast(places, INDEX), (count,))
    places = where(places < 0, where(places < -length, places - 1, places + length), places)
    places = prims.check_bounds(places, length + 1, axis)
    # Each new slice moves up by the number that go in before it.
    targets = places + argsort(argsort(places))
    is_new = prims.full((length + count,), False, BOOL).at[targets].set(True)
    sources = (cumsum(~is_new) - 1).at[targets].set(length + prims.iota((count,)))
    return take(concatenate([x, stretch(new, replaced(x.shape, axis, count))], axis), sources, axis)


@numpy_function
def resize(a: ArrayLike, new_shape: ShapeLike) -> Array:
    """An array of `new_shape`, filled with the elements of `a` over and over."""
    x, shape = ravel(a), ShapedArray(as_shape(new_shape), BOOL).shape
    return prims.reshape(prims.gather(x, [prims.iota((dims.product(shape),)) % x.size]), shape)


@numpy_function
def trim_zeros(filt: ArrayLike, trim: str = "fb", axis: Axis = None) -> Array:
    """`filt` without the zeros at its front ("f"), its back ("b") or both."""
    require_choice("trim_zeros", "trim", trim.lower(), ("fb", "bf", "f", "b"))
    x = to_array(filt)
    found = np.argwhere(known(x, "trim_zeros", "Or keep the zeros."))
    window = [slice(None)] * x.ndim
    for each in as_axes(axis, x.ndim):
        start = found[:, each].min() if len(found) and "f" in trim.lower() else 0
        stop = found[:, each].max() + 1 if len(found) and "b" in trim.lower() else None
        window[each] = slice(start, stop if len(found) else 0)
    return x[tuple(window)]


def _nesting(item: ArrayLike) -> int:
    if isinstance(item, tuple) or (isinstance(item, list) and not item):
        raise TypeError(located("block cannot use a tuple or an empty list. Use lists of arrays."))
    if not isinstance(item, list):
        return 0
    if len(depths := set(map(_nesting, item))) > 1:
        raise ValueError(located("the lists given to block differ in depth. Nest them all alike."))
    return 1 + depths.pop()


@numpy_function
def block(arrays: ArrayLike) -> Array:
    """One array from nested lists of them; the innermost lists run along the last axis."""

    def joined(item: ArrayLike, depth: int) -> Array:
        if not isinstance(item, list):
            return to_array(item)
        pieces = [joined(each, depth - 1) for each in item]
        rank = max(depth, *(x.ndim for x in pieces))
        return concatenate([with_rank(x, rank) for x in pieces], -depth)

    return joined(arrays, _nesting(arrays))


def _require_copy(name: str, inplace: bool) -> None:
    if inplace:
        raise ValueError(
            located(f"arrays are immutable. Write x = ferrule.numpy.{name}(x, ..., inplace=False).")
        )


@numpy_function
def put(
    a: ArrayLike, ind: ArrayLike, v: ArrayLike, mode: str | None = None, *, inplace: bool = True
) -> Array:
    """`a` with the values `v`, repeated as needed, at the flat positions `ind`."""
    _require_copy("put", inplace)
    require_choice("put", "mode", mode, (None, "raise", "wrap", "clip"))
    x, index, values = to_array(a), ravel(ind), ravel(v)
    if index.size == 0 or values.size == 0:
        return x
    if mode in ("wrap", "clip"):
        index, mode = index % x.size if mode == "wrap" else index.clip(0, x.size - 1), None
    return prims.reshape(ravel(x).at[index].set(resize(values, index.shape), mode=mode), x.shape)


@numpy_function
def put_along_axis(
    arr: ArrayLike,
    indices: ArrayLike,
    values: ArrayLike,
    axis: int | None,
    inplace: bool = True,
    *,
    mode: str | None = None,
) -> Array:
    """`arr` with `values` at the places that `take_along_axis` would read."""
    _require_copy("put_along_axis", inplace)
    x, axis = along(arr, axis)
    if (index := to_array(indices)).ndim != x.ndim:
        raise shape_error(
            f"put_along_axis has indices of shape {index.shape} for an array of shape {x.shape}. "
            "Give them as many axes."
        )
    lines = [
        prims.iota(tuple(n if b == a else 1 for b in range(x.ndim)), a)
        for a, n in enumerate(x.shape)
    ]
    updated = x.at[(*lines[:axis], index, *lines[axis + 1 :])].set(values, mode=mode)
    return prims.reshape(updated, to_array(arr).shape)


@numpy_function
def place(arr: ArrayLike, mask: ArrayLike, vals: ArrayLike, *, inplace: bool = True) -> Array:
    """`arr` with the values `vals`, in turn and repeated as needed, where `mask` holds."""
    _require_copy("place", inplace)
    x, chosen = to_array(arr), cast(mask, BOOL)
    values = ravel(cast(vals, x.dtype))
    values = requiring(values, values.size - 1, "place has no values. Give it one or more.")
    turn = (cumsum(chosen) - 1) % values.size
    return where(prims.reshape(chosen, x.shape), prims.reshape(values[turn], x.shape), x)


@numpy_function
def fill_diagonal(
    a: ArrayLike, val: ArrayLike, wrap: bool = False, *, inplace: bool = True
) -> Array:
    """`a` with `val` along its main diagonal; with `wrap`, again and again down a tall matrix."""
    _require_copy("fill_diagonal", inplace)
    x = to_array(a)
    if x.ndim < 2 or (x.ndim > 2 and len(set(x.shape)) > 1):
        raise shape_error(f"shape {x.shape} has no main diagonal. Give a matrix, or equal axes.")
    stride = 1 + sum(dims.product(x.shape[first:]) for first in range(1, x.ndim))
    count = -(-x.size // stride) if wrap else dims.minimum(x.shape[0], x.shape[1])
    return put(x, prims.iota((count,)) * stride, val, inplace=False)
