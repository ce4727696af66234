"""`pad`: an array with a border around it, made of a constant or of its own elements."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ferrule import primitives as prims
from ferrule.core import dims
from ferrule.core.array import Array, ArrayLike
from ferrule.core.dims import Size
from ferrule.core.source import located
from ferrule.core.types import is_inexact
from ferrule.numpy import reductions
from ferrule.numpy.arguments import (
    as_axis,
    as_length,
    as_tuple,
    numpy_function,
    replaced,
    require_choice,
)
from ferrule.numpy.arithmetic import rint
from ferrule.numpy.conversion import cast, to_array
from ferrule.numpy.creation import linspace
from ferrule.numpy.indexing import take
from ferrule.numpy.logic import where
from ferrule.numpy.quantiles import median
from ferrule.primitives.checks import shape_error
from ferrule.primitives.size_checks import requiring, with_valid_shape

_STATISTICS: dict[str, Callable[..., Array]] = {
    "maximum": reductions.max,
    "minimum": reductions.min,
    "mean": reductions.mean,
    "median": median,
}
# Each mode, and the one keyword that it takes.
_OPTIONS = {
    "constant": "constant_values",
    "empty": None,
    "edge": None,
    "wrap": None,
    "reflect": "reflect_type",
    "symmetric": "reflect_type",
    "linear_ramp": "end_values",
} | dict.fromkeys(_STATISTICS, "stat_length")


@numpy_function
def pad(
    array: ArrayLike,
    pad_width: ArrayLike | dict[int, ArrayLike],
    mode: str = "constant",
    *,
    constant_values: ArrayLike | None = None,
    end_values: ArrayLike | None = None,
    stat_length: ArrayLike | None = None,
    reflect_type: str | None = None,
) -> Array:
    """`array` with `pad_width` more elements before and after it, along each axis.

    `mode` fills them with a "constant" (0 unless given), the nearest "edge", the far end ("wrap"),
    a mirror image that leaves the edge out ("reflect") or repeats it ("symmetric"), a
    "linear_ramp" to `end_values`, or the "maximum", "minimum", "mean" or "median" of the nearest
    `stat_length` elements. With `reflect_type="odd"`, a mirror image is also turned upside down.
    """
    require_choice("pad", "mode", mode, list(_OPTIONS))
    require_choice("pad", "reflect_type", reflect_type, (None, "even", "odd"))
    options = {
        "constant_values": constant_values,
        "end_values": end_values,
        "stat_length": stat_length,
        "reflect_type": reflect_type,
    }
    for keyword, value in options.items():
        if value is not None and keyword != _OPTIONS[mode]:
            raise ValueError(located(f'mode="{mode}" has no use for {keyword}. Leave it out.'))
    x = to_array(array)
    widths = _widths(pad_width, x.ndim)
    x = with_valid_shape(x, [width for pair in widths for width in pair])
    if mode in ("constant", "empty"):
        return _pad_constant(x, widths, 0 if constant_values is None else constant_values)
    ends = _pair_per_axis("end_values", 0 if end_values is None else end_values, x.ndim)
    lengths = _pair_per_axis("stat_length", stat_length, x.ndim)
    for axis, (before, after) in enumerate(widths):
        if (before, after) == (0, 0):
            continue
        complaint = f'axis {axis} is empty, so it has nothing to pad with. Use "constant".'
        x = requiring(x, x.shape[axis] - 1, complaint)
        if mode == "linear_ramp":
            x = _pad_with_ramps(x, axis, (before, after), ends[axis])
        elif mode in _STATISTICS:
            x = _pad_with_statistic(x, axis, (before, after), lengths[axis], _STATISTICS[mode])
        elif reflect_type == "odd":
            x = _pad_odd(x, axis, before, after, mode)
        else:
            x = _pad_from_itself(x, axis, before, after, mode)
    return x


def _widths(pad_width: ArrayLike | dict[int, ArrayLike], rank: int) -> list[tuple[Size, Size]]:
    if isinstance(pad_width, dict):
        by_axis = {as_axis(axis, rank): as_tuple(each) for axis, each in pad_width.items()}
        pad_width = [by_axis.get(axis, (0,)) for axis in range(rank)]
    widths = [
        (as_length(before, "pad_width"), as_length(after, "pad_width"))
        for before, after in _pair_per_axis("pad_width", pad_width, rank)
    ]
    if any(dims.upper_bound(width) < 0 for pair in widths for width in pair):
        raise ValueError(located(f"pad_width {pad_width} is negative. Slice to remove elements."))
    return widths


def _pair_per_axis(name: str, given: ArrayLike | None, rank: int) -> list[tuple[Any, ...]]:
    """One value, one (before, after) pair, or either for each axis, as a pair for each axis."""
    rows = as_tuple(given)
    nested = any(isinstance(row, (tuple, list)) or getattr(row, "ndim", 0) for row in rows)
    pairs = list(map(as_tuple, rows)) if nested else [rows]
    if len(pairs) not in (1, rank) or any(len(pair) not in (1, 2) for pair in pairs):
        raise shape_error(
            f"{name} is {given!r:.60}, for an array of {rank} axes. "
            "Give one value, one (before, after) pair, or a pair for each axis."
        )
    return [(pair[0], pair[-1]) for pair in (pairs if len(pairs) == rank else pairs * rank)]


def _pad_constant(x: Array, widths: list[tuple[Size, Size]], constants: ArrayLike) -> Array:
    if not isinstance(constants, (tuple, list)) and not getattr(constants, "ndim", 0):
        shape = [before + n + after for n, (before, after) in zip(x.shape, widths, strict=True)]
        border = prims.broadcast_to(cast(constants, x.dtype), shape)
        return prims.update_slice(border, x, [before for before, _ in widths])
    for axis, values in enumerate(_pair_per_axis("constant_values", constants, x.ndim)):
        before, after = (
            prims.broadcast_to(cast(value, x.dtype), replaced(x.shape, axis, width))
            for value, width in zip(values, widths[axis], strict=True)
        )
        x = prims.concatenate([before, x, after], axis)
    return x


def _pad_with_ramps(x: Array, axis: int, widths: tuple[Size, Size], ends: tuple[Any, ...]) -> Array:
    before, after = (
        linspace(end, take(x, edge, axis), width, endpoint=False, dtype=x.dtype, axis=axis)
        for end, edge, width in zip(ends, (0, -1), widths, strict=True)
    )
    return prims.concatenate([before, x, prims.rev(after, [axis])], axis)


def _pad_with_statistic(
    x: Array,
    axis: int,
    widths: tuple[Size, Size],
    lengths: tuple[Any, ...],
    statistic: Callable[..., Array],
) -> Array:
    borders, whole = [], x.shape[axis]
    for at_start, width, length in zip((True, False), widths, lengths, strict=True):
        count = whole if length is None else dims.minimum(as_length(length, "stat_length"), whole)
        value = statistic(
            prims.slice_axis(x, axis, 0 if at_start else whole - count, count), axis, keepdims=True
        )
        value = rint(value) if is_inexact(value.dtype) and x.dtype.kind in "iu" else value
        borders.append(prims.broadcast_to(cast(value, x.dtype), replaced(x.shape, axis, width)))
    return prims.concatenate([borders[0], x, borders[1]], axis)


def _pad_odd(x: Array, axis: int, before: Size, after: Size, mode: str) -> Array:
    """Two reflections, through the two ends, move the array along and raise it by a step."""
    length, even = x.shape[axis], _pad_from_itself(x, axis, before, after, mode)
    first, last = (take(x, [edge], axis) for edge in (0, -1))
    positions = prims.iota(even.shape, axis) - before
    turns = positions // (length if mode == "symmetric" else dims.maximum(length - 1, 1))
    # Each end is left out of the places that it does not reach, since it may be infinite or NaN.
    lifts = (
        where(count == 0, 0, cast(2 * count, x.dtype) * end)
        for count, end in ((-(turns // 2), first), ((turns + 1) // 2, last))
    )
    border = sum(lifts, where(turns % 2 == 0, even, -even))
    return where((positions >= 0) & (positions < length), even, border)


def _pad_from_itself(x: Array, axis: int, before: Size, after: Size, mode: str) -> Array:
    length = x.shape[axis]
    skipped = int(mode == "reflect")
    needed = 1 if mode == "edge" else dims.maximum(before, after) + skipped
    if dims.lower_bound(length - needed) < 0:
        positions = prims.sub(prims.iota((before + length + after,)), before)
        return take(x, folded(positions, length, mode), axis, mode="raise")

    def border(width: Size, at_start: bool) -> Array:
        if mode == "edge":
            edge = prims.slice_axis(x, axis, 0 if at_start else length - 1, 1)
            return prims.broadcast_to(edge, replaced(x.shape, axis, width))
        if mode == "wrap":
            return prims.slice_axis(x, axis, length - width if at_start else 0, width)
        start = skipped if at_start else length - skipped - width
        return prims.rev(prims.slice_axis(x, axis, start, width), [axis])

    pieces = [border(before, True), x, border(after, False)]
    return prims.concatenate([piece for piece in pieces if piece.shape[axis] != 0], axis)


def folded(positions: Array, length: Size, mode: str) -> Array:
    """`positions` brought into the axis, for a border that may be wider than the array."""
    if mode == "edge":
        return prims.maximum(prims.minimum(positions, length - 1), 0)
    if mode == "wrap":
        return prims.mod(positions, length)
    period = 2 * length if mode == "symmetric" else dims.maximum(2 * length - 2, 1)
    phase = prims.mod(positions, period)
    return prims.minimum(phase, prims.sub(period - (mode == "symmetric"), phase))
