"""Finding where only one end of a sorted array is read, as in `top_k`, for both back ends."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ferrule import primitives as prims
from ferrule.backends.simplify import origin_of
from ferrule.core.array import Array
from ferrule.core.dims import Shape

# `selected(order, axis, start, size)` is that window of what a sort gave, found without the sort.
# It is None if no sort gave `order`, or if sorting is as cheap.
Window: TypeAlias = Callable[[Array, int, int, int], Array | None]

_MOST_BETWEEN = 4


def end_of_sorted(
    selected: Window,
    x: Array,
    *traced: Array,
    starts: Sequence[Any],
    sizes: Shape,
    strides: Sequence[int],
) -> Array | None:
    """What `slice_p` gives, if it cuts one axis of an order, or of what that order gathered."""
    cut = [axis for axis, size in enumerate(sizes) if size != x.shape[axis]]
    if traced or len(cut) != 1 or strides[cut[0]] != 1:
        return None
    window = cut[0], starts[cut[0]], sizes[cut[0]]
    if not all(isinstance(number, int) for number in (*window, x.shape[cut[0]])):
        return None
    if not 0 <= starts[cut[0]] <= x.shape[cut[0]] - sizes[cut[0]]:
        return None  # A start that was symbolic is yet to be clamped.
    if (origin := origin_of(x, prims.gather_p)) is None:
        return _window_of_order(selected, x, *window)
    (source, *indices), params = origin
    if len(indices) != source.ndim or any(index.shape != x.shape for index in indices):
        return None
    if all(_window_of_order(selected, index, *window) is None for index in indices):
        return None
    return prims.gather_p(
        source, *(prims.slice_axis(index, *window) for index in indices), **params
    )


def _window_of_order(
    selected: Window, x: Array, axis: int, start: Any, size: Any, depth: int = 0
) -> Array | None:
    """The window, taken before the few operations that lie between a sort and `x`."""
    if depth > _MOST_BETWEEN:
        return None
    if origin := origin_of(x, prims.rev_p):
        axes = origin[1]["axes"]
        start = x.shape[axis] - start - size if axis in axes else start
        window = _window_of_order(selected, origin[0][0], axis, start, size, depth + 1)
        return None if window is None else prims.rev(window, axes)
    if origin := origin_of(x, prims.transpose_p):
        axes = origin[1]["permutation"]
        window = _window_of_order(selected, origin[0][0], axes[axis], start, size, depth + 1)
        return None if window is None else prims.transpose(window, axes)
    if (origin := origin_of(x, prims.sub)) and not origin[0][0].shape:
        window = _window_of_order(selected, origin[0][1], axis, start, size, depth + 1)
        return None if window is None else prims.sub(origin[0][0], window)
    return selected(x, axis, start, size)


def from_nearer_end(least: Callable[[Array], Array], keys: Array, start: int, size: int) -> Array:
    """A window of the order of integers along their last axis. `least` gives an order's start."""
    last, n = keys.ndim - 1, keys.shape[-1]
    if start <= (from_end := int(n) - start - size):
        return prims.slice_axis(least(keys), last, start, size)
    # Of equal keys, the later ones are nearer the end.
    backwards = least(prims.bitwise_not(prims.rev(keys, [last])))
    return prims.sub(n - 1, prims.rev(prims.slice_axis(backwards, last, from_end, size), [last]))
