"""`x[i:i + 3]` with a traced `i`: a slice whose length is known, and whose place is not."""

from __future__ import annotations

from dataclasses import dataclass

from ferrule import primitives as prims
from ferrule.core import dims
from ferrule.core.array import Array, ArrayLike, HostArray
from ferrule.core.dims import Size
from ferrule.core.source import located
from ferrule.core.trace import Tracer
from ferrule.core.types import INDEX
from ferrule.numpy.distances import distance
from ferrule.numpy.selections import Span
from ferrule.transforms.batch import whole_batch
from ferrule.transforms.origins import origin_of

# Marks a window that has one end on either side of 0, by moving it out of any array's range.
_FAR = 2**62


def moving_span(
    start: ArrayLike | None,
    stop: ArrayLike | None,
    step: int,
    length: Size,
    axis: int,
    mode: str | None,
) -> Span | None:
    """The positions from `start` to `stop`; None if their number depends on traced values."""
    if not (isinstance(start, Tracer) and isinstance(stop, Tracer)):
        return None
    if any(x.shape or x.dtype.kind not in "iu" for x in (start, stop)):
        return None
    if (width := distance(start, stop)) is None:
        return None
    size = (dims.maximum(width if step > 0 else -width, 0) + abs(step) - 1) // abs(step)
    if size == 0:  # unless the ends differ in sign, as in `x[i:i - 3]` at 1
        return Span(0, 0) if width == 0 else None
    if mode is None and _is_seen_not_to_fit(start, stop, (size - 1) * step, length):
        return None
    start, stop = prims.convert(start, INDEX), prims.convert(stop, INDEX)
    if mode is not None:
        from_end = prims.bitwise_and(prims.lt(start, 0), prims.lt(stop, 0))
        first = prims.select(from_end, prims.add(start, length), start)
        positions = prims.add(first, prims.mul(prims.iota((size,)), step))
        if mode == "clip":
            positions = prims.maximum(prims.minimum(positions, length - 1), 0)
        return Span(0, size, step, positions)
    extent = (size - 1) * abs(step) + 1
    if dims.upper_bound(length - extent) < 0:
        raise _misfit(f"of {extent} elements", length, axis)
    lowest = start if step > 0 else prims.sub(start, extent - 1)
    # Counted from the end, a window is known by its last element, as an index is by itself.
    place = prims.select(prims.lt(lowest, 0), prims.add(lowest, extent - 1), lowest)
    straddles = prims.ne(prims.lt(start, 0), prims.lt(stop, 0))
    place = prims.select(straddles, prims.sub(prims.minimum(lowest, _FAR // 4), _FAR), place)
    room = dims.maximum(length - extent + 1, 0)
    return Span(prims.check_bounds(place, room, _WindowComplaint(axis, length, extent)), size, step)


def _all_examples(x: Array) -> Array:
    """Looks through interpreters as well as `vmap`, as `distance` does."""
    inner = origin_of(whole_batch(x))[0]
    return x if inner is x else _all_examples(inner)


def _is_seen_not_to_fit(start: Array, stop: Array, reach: Size, length: Size) -> bool:
    """Where `vmap` has the values of both ends, their distance may be fixed only by chance."""
    starts, stops = _all_examples(start), _all_examples(stop)
    if not (isinstance(starts, HostArray) and isinstance(stops, HostArray)):
        return False
    if not (isinstance(length, int) and isinstance(reach, int)):
        return False
    first = starts.values
    width = int(stops.values.flat[0]) - int(first.flat[0])
    leaves = (first < -length - min(reach, 0)) | (first >= length - max(reach, 0))
    return bool((leaves | ((first < 0) != (first < -width))).any())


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
