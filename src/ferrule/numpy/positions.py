"""What one entry of an index means along one axis: slices, negative indices and bounds."""

from __future__ import annotations

import numpy as np

from ferrule import primitives as prims
from ferrule.core import dims
from ferrule.core.array import Array, HostArray, concrete
from ferrule.core.dims import Dim, Size
from ferrule.core.errors import ConcretizationError
from ferrule.core.source import located
from ferrule.core.trace import Tracer
from ferrule.core.types import INDEX
from ferrule.numpy.arguments import as_integer, as_length
from ferrule.numpy.computed_sizes import computed_size
from ferrule.numpy.moving_windows import moving_span
from ferrule.numpy.selections import Span
from ferrule.primitives.size_checks import requiring
from ferrule.primitives.value_checks import index_error
from ferrule.ragged.lengths import steps_in
from ferrule.transforms.bounds import bounds_of

_LARGEST_INDEX = 2**63 - 1


def span_of(entry: slice, length: Size, axis: int, mode: str | None) -> Span:
    """The positions that a slice takes from an axis of `length`."""
    if entry.start is entry.stop is entry.step is None:
        return Span(0, length)
    step = 1 if entry.step is None else as_integer(entry.step, "the step of a slice")
    if step == 0:
        raise ValueError(located("the step of a slice is zero. Use 1 to take every element."))
    try:
        start, stop = _slice_part(entry.start), _slice_part(entry.stop)
    except ConcretizationError:
        span = moving_span(entry.start, entry.stop, step, length, axis, mode)
        return span or _traced_span(entry.start, entry.stop, step, length)
    # Each end is clamped on one side only, so that equal symbolic sizes come out in one form.
    if step > 0:
        first = 0 if start is None else dims.maximum(_from_start(start, length, step), 0)
        end = length if stop is None else dims.minimum(_from_start(stop, length, step), length)
        extent = end - first
    else:
        last = length - 1
        first = last if start is None else dims.minimum(_from_start(start, length, step), last)
        end = -1 if stop is None else dims.maximum(_from_start(stop, length, step), -1)
        extent = first - end
    size = (dims.maximum(extent, 0) + abs(step) - 1) // abs(step)
    if size in (0, 1):
        return Span(first if size else 0, size)
    return Span(first if step > 0 else first + (size - 1) * step, size, step)


def _traced_span(start: object, stop: object, step: int, length: Size) -> Span:
    """A slice whose length depends on its traced ends, which are clamped as in Python."""
    least, most = (0, length) if step > 0 else (-1, length - 1)

    def clamped(end: object, default: Size) -> Array:
        if not isinstance(end, Tracer) or end.dtype.kind not in "iu" or end.shape:
            if (size := _slice_part(end)) is None:
                return prims.scalar(default, INDEX)
            if isinstance(size, int):
                size = max(-_LARGEST_INDEX, min(size, _LARGEST_INDEX))
            end = prims.scalar(size, INDEX)
        low, high = bounds_of(end)
        position = prims.minimum(end, _LARGEST_INDEX) if end.dtype == np.uint64 else end
        position = prims.convert(position, INDEX)
        if low < 0:
            position = prims.select(prims.lt(position, 0), prims.add(position, length), position)
        elif high <= dims.lower_bound(most):
            return position
        return prims.maximum(prims.minimum(position, most), least)  # a clip, whose range is plain

    if step > 0:
        first, end = clamped(start, least), clamped(stop, most)
        size = steps_in(end if start is None else prims.sub(end, first), length, step)
        return Span(0 if start is None else first, size, step)
    first, end = clamped(start, most), clamped(stop, least)
    size = steps_in(prims.sub(first, end), length, step)
    return Span(prims.add(first, (size - 1) * step), size, step)


def _slice_part(part: object) -> Size | None:
    if isinstance(part, Tracer) and part.dtype.kind in "iu" and not part.shape:
        if (size := computed_size(part)) is not None:
            return size
        concrete(part, "the length of a slice")
    return None if part is None else as_length(part, "each part of a slice")


def _from_start(bound: Size, length: Size, step: int) -> Size:
    """An end of a slice, with a negative one counted back from `length`."""
    if dims.lower_bound(bound) >= 0:
        return bound
    if dims.upper_bound(bound) < 0:
        return bound + length
    if step > 0 and dims.lower_bound(bound + 2 - length) >= 0:
        return bound  # as in x[:n - 1]: when negative, it is clamped to 0 whichever way it counts
    return bound + length * dims.minimum(dims.maximum(-bound, 0), 1)


def position_of(index: Size | Array, length: Size, axis: int, mode: str | None) -> Size | Array:
    """`index` counted from the start of its axis, with `mode` applied to what is out of range.

    Under "fill" and "drop" such an index stays out of range, and is always given as an array.
    """
    if isinstance(index, HostArray) and not index.shape:
        index = int(index)
    if not isinstance(index, Array):
        if dims.lower_bound(index) >= 0 and dims.lower_bound(length - index) > 0:
            return index
        if dims.upper_bound(index) < 0 and dims.lower_bound(length + index) >= 0:
            return length + index
        if isinstance(index, int):
            if mode is None and isinstance(length, int):
                raise index_error(index, index, length, axis)
            index = max(-_LARGEST_INDEX, min(index, _LARGEST_INDEX))
        index = prims.scalar(index, INDEX)
    if mode is None and isinstance(index, HostArray) and not isinstance(length, Dim):
        return _checked_now(index, length, axis)
    if index.dtype == np.uint64:  # converted as it is, a huge value would turn negative
        index = prims.minimum(index, _LARGEST_INDEX)
    index = prims.convert(index, INDEX)
    if mode is None or (mode == "clip" and length == 0):
        return prims.check_bounds(index, length, axis)
    index = prims.select(prims.lt(index, 0), prims.add(index, length), index)
    if mode != "clip":
        return index
    complaint = f'axis {axis} is empty, so it has no nearest element. Use mode="fill" or "drop".'
    index = requiring(index, length - dims.minimum(index.size, 1), complaint)
    return prims.maximum(prims.minimum(index, length - 1), 0)


def _checked_now(index: HostArray, length: int, axis: int) -> Array:
    values = index.values
    lowest, highest = (int(values.min()), int(values.max())) if values.size else (0, -1)
    if lowest < -length or highest >= length:
        raise index_error(lowest, highest, length, axis)
    if lowest >= 0 and index.dtype == INDEX:
        return index
    values = values.astype(INDEX)
    return HostArray(np.where(values < 0, values + length, values))
