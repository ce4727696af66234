"""Writes to the windows of a blank array, such as the cotangents of slices, in forms that fuse.

XLA stores an updated array, and makes one update after another. A padded or a concatenated array
it computes in one pass, often as part of whatever reads it.
"""

from __future__ import annotations

from typing import Any

from ferrule import primitives as prims
from ferrule.backends.simplify import origin_of
from ferrule.backends.xla.lowerings.moving import pad_p
from ferrule.core.array import Array
from ferrule.core.primitive import Params
from ferrule.primitives.size_checks import is_symbolic

# A window of under this fraction of a large array is cheaper to add in place than to pad and add.
_LEAST_PADDED_FRACTION, _LARGE = 1 / 2, 1024
_MOST_TILE_WRITES = 16


def without_update(x: Array, update: Array, *traced: Array, **params: Any) -> Array | None:
    """The result of `update_slice`, if there is a better way to it."""
    if traced or is_symbolic(x.shape, update.shape, params["starts"]) or update.size == 0:
        return None
    return (_as_tiles if _fill_of(x) is None else _as_padding)(x, update, params)


def _fill_of(x: Array) -> Array | None:
    """The scalar that `x` is full of, if it is blank."""
    origin = origin_of(x, prims.broadcast_in_dim_p)
    return None if origin is None or origin[0][0].shape else origin[0][0]


def _as_padding(x: Array, update: Array, params: Params) -> Array | None:
    is_slight = x.size > _LARGE and update.size < _LEAST_PADDED_FRACTION * x.size
    if is_slight or params["combine"] != "set":
        return None
    window = {"starts": params["starts"], "strides": params["strides"]}
    return pad_p(update, _fill_of(x), shape=x.shape, **window)


def _as_tiles(x: Array, update: Array, params: Params) -> Array | None:
    """If this is the last of some writes whose equal windows lie side by side, and cover `x`."""
    cut = [axis for axis in range(x.ndim) if update.shape[axis] != x.shape[axis]]
    if len(cut) != 1 or x.size % update.size:
        return None
    (axis,), writes = cut, [(update, params)]
    while (fill := _fill_of(x)) is None:
        origin = origin_of(x, prims.update_slice_p)
        if origin is None or len(origin[0]) > 2 or len(writes) == _MOST_TILE_WRITES:
            return None
        (x, earlier), window = origin
        writes.insert(0, (earlier, window))
    starts = range(0, int(x.shape[axis]), int(update.shape[axis]))
    if any(each.shape != update.shape or set(window["strides"]) != {1} for each, window in writes):
        return None
    if len(starts) > len(writes) or {window["starts"][axis] for _, window in writes} != set(starts):
        return None
    tiles = dict.fromkeys(starts, fill)
    for each, window in writes:
        start = window["starts"][axis]
        tiles[start] = each if window["combine"] == "set" else prims.add(tiles[start], each)
    return prims.concatenate(list(tiles.values()), axis)
