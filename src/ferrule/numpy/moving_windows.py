"""`x[i:i + 3]` with a traced `i`: a slice whose length is known, and whose place is not."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ferrule import ops
from ferrule.core import dims
from ferrule.core.dims import Size
from ferrule.core.source import located
from ferrule.core.types import INDEX
from ferrule.numpy.conversion import to_array
from ferrule.numpy.distances import distance
from ferrule.numpy.selections import Span

# Marks a window that has one end on either side of 0, by moving it out of any array's range.
_FAR = 2**62


def moving_span(
    start: Any, stop: Any, step: int, length: Size, axis: int, mode: str | None
) -> Span | None:
    """The positions from `start` to `stop`; None if their number depends on traced values."""
    if start is None or stop is None:
        return None
    start, stop = to_array(start), to_array(stop)
    if any(x.shape or x.dtype.kind not in "iu" for x in (start, stop)):
        return None
    if (width := distance(start, stop)) is None:
        return None
    size = (dims.maximum(width if step > 0 else -width, 0) + abs(step) - 1) // abs(step)
    if size == 0:
        return Span(0, 0)
    start, stop = ops.convert(start, INDEX), ops.convert(stop, INDEX)
    if mode is not None:
        from_end = ops.bitwise_and(ops.lt(start, 0), ops.lt(stop, 0))
        first = ops.select(from_end, ops.add(start, length), start)
        positions = ops.add(first, ops.mul(ops.iota((size,)), step))
        if mode == "clip":
            positions = ops.maximum(ops.minimum(positions, length - 1), 0)
        return Span(0, size, step, positions)
    extent = (size - 1) * abs(step) + 1
    if dims.upper_bound(length - extent) < 0:
        raise _misfit(f"of {extent} elements", length, axis)
    lowest = start if step > 0 else ops.sub(start, extent - 1)
    # Counted from the end, a window is known by its last element, as an index is by itself.
    place = ops.select(ops.lt(lowest, 0), ops.add(lowest, extent - 1), lowest)
    straddles = ops.ne(ops.lt(start, 0), ops.lt(stop, 0))
    place = ops.select(straddles, ops.sub(ops.minimum(lowest, _FAR // 4), _FAR), place)
    room = dims.maximum(length - extent + 1, 0)
    return Span(ops.check_bounds(place, room, _WindowComplaint(axis, length, extent)), size, step)


@dataclass(frozen=True)
class _WindowComplaint:
    axis: int
    length: Size
    extent: Size

    def __call__(self, place: int) -> Exception:
        if abs(place + _FAR) < _FAR // 2:
            return _misfit(
                f"from {place + _FAR}, whose ends differ in sign,", self.length, self.axis
            )
        lowest = place if place >= 0 else place - self.extent + 1
        return _misfit(f"of {self.extent} elements from {lowest}", self.length, self.axis)


def _misfit(window: str, length: Size, axis: int) -> IndexError:
    return IndexError(
        located(
            f"a window {window} does not fit axis {axis}, which has size {length}. With a traced "
            'start it cannot be shortened: use .at[] with mode="clip", "fill" or "drop", or '
            "lax.dynamic_slice, which moves it to fit."
        )
    )
