"""`pad`: an array with a border around it, made of a constant or of its own elements."""

from __future__ import annotations

from typing import Any

from ferrule import ops
from ferrule.core import dims
from ferrule.core.array import Array
from ferrule.core.dims import Size
from ferrule.core.source import located
from ferrule.numpy.arguments import as_length, as_tuple, numpy_function, replaced, require_choice
from ferrule.numpy.conversion import cast, to_array
from ferrule.numpy.indexing import take
from ferrule.ops.checks import shape_error


@numpy_function
def pad(
    array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = None
) -> Array:
    """`array` with `pad_width` more elements before and after it, along each axis.

    `mode` fills them with a "constant" (0 unless given), the nearest "edge", the far end ("wrap"),
    or a mirror image that leaves the edge out ("reflect") or repeats it ("symmetric").
    """
    require_choice("pad", "mode", mode, ("constant", "edge", "wrap", "reflect", "symmetric"))
    x = to_array(array)
    widths = [
        (as_length(before, "pad_width"), as_length(after, "pad_width"))
        for before, after in _pair_per_axis("pad_width", pad_width, x.ndim)
    ]
    if any(dims.upper_bound(width) < 0 for pair in widths for width in pair):
        raise ValueError(located(f"pad_width {pad_width} is negative. Slice to remove elements."))
    if mode == "constant":
        return _pad_constant(x, widths, 0 if constant_values is None else constant_values)
    if constant_values is not None:
        raise ValueError(located(f'mode="{mode}" has no use for constant_values. Leave them out.'))
    for axis, (before, after) in enumerate(widths):
        if (before, after) != (0, 0):
            x = _pad_from_itself(x, axis, before, after, mode)
    return x


def _pair_per_axis(name: str, given: Any, rank: int) -> list[tuple[Any, ...]]:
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


def _pad_constant(x: Array, widths: list[tuple[Size, Size]], constants: Any) -> Array:
    if not isinstance(constants, (tuple, list)) and not getattr(constants, "ndim", 0):
        shape = [before + n + after for n, (before, after) in zip(x.shape, widths, strict=True)]
        border = ops.broadcast_to(cast(constants, x.dtype), shape)
        return ops.update_slice(border, x, [before for before, _ in widths])
    for axis, values in enumerate(_pair_per_axis("constant_values", constants, x.ndim)):
        before, after = (
            ops.broadcast_to(cast(value, x.dtype), replaced(x.shape, axis, width))
            for value, width in zip(values, widths[axis], strict=True)
        )
        x = ops.concatenate([before, x, after], axis)
    return x


def _pad_from_itself(x: Array, axis: int, before: Size, after: Size, mode: str) -> Array:
    length = x.shape[axis]
    if length == 0:
        raise shape_error(f'axis {axis} is empty, so it has nothing to pad with. Use "constant".')
    skipped = int(mode == "reflect")
    needed = 1 if mode == "edge" else dims.maximum(before, after) + skipped
    if dims.lower_bound(length - needed) < 0:
        positions = ops.sub(ops.iota((before + length + after,)), before)
        return take(x, _folded(positions, length, mode), axis)

    def border(width: Size, at_start: bool) -> Array:
        if mode == "edge":
            edge = ops.slice_axis(x, axis, 0 if at_start else length - 1, 1)
            return ops.broadcast_to(edge, replaced(x.shape, axis, width))
        if mode == "wrap":
            return ops.slice_axis(x, axis, length - width if at_start else 0, width)
        start = skipped if at_start else length - skipped - width
        return ops.rev(ops.slice_axis(x, axis, start, width), [axis])

    pieces = [border(before, True), x, border(after, False)]
    return ops.concatenate([piece for piece in pieces if piece.shape[axis] != 0], axis)


def _folded(positions: Array, length: Size, mode: str) -> Array:
    """`positions` brought into the axis, for a border that may be wider than the array."""
    if mode == "edge":
        return ops.maximum(ops.minimum(positions, length - 1), 0)
    if mode == "wrap":
        return ops.mod(positions, length)
    period = 2 * length if mode == "symmetric" else dims.maximum(2 * length - 2, 1)
    phase = ops.mod(positions, period)
    return ops.minimum(phase, ops.sub(period - (mode == "symmetric"), phase))
