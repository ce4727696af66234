"""Assignments between views of one array, where NumPy may read what it has just written.

It copies the source first, except into a vector whose stride has the same sign, through a mask, and
through `flat`. Equal strides do no harm, since it then picks a direction that is safe.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ferrule import Array
from ferrule import numpy as xp
from ferrule.frontends.python.arrays import Index, View, holds_traced, lifted
from ferrule.frontends.python.mixed import demand
from ferrule.frontends.python.state import refusal
from ferrule.frontends.python.values import plain

_MESSAGE = (
    "the two sides of this assignment may overlap, so that NumPy overwrites elements before it "
    "reads them. Assign a .copy() of the source."
)


def source_values(owner: View, index: Index, source: object) -> Any:
    """The values of `source`, for `owner[index] = source`."""
    values = plain(source, owner.is_traced)
    if not isinstance(source := lifted(source), View) or source.size == 1:
        return values
    may_alias = source.buffer in owner.buffer.aliases
    if source.buffer is not owner.buffer and not may_alias:
        return values
    if owner.is_flat or (len(index) == 1 and getattr(index[0], "dtype", None) == np.bool_):
        raise refusal(_MESSAGE)
    target = owner.indexed(index)
    if not isinstance(target, View) or target.buffer is not owner.buffer or target.ndim != 1:
        return values
    is_parallel = (along := _direction(target)) is not None and along == _direction(source)
    if may_alias and (not is_parallel or source.buffer.is_strided or owner.buffer.is_strided):
        raise refusal(_MESSAGE)
    if is_parallel or target.size in (0, 1) or _are_mirrored(target, source):
        return values
    is_sound = _is_sound(target, source)
    if isinstance(is_sound, Array):
        return demand(xp.asarray(values), is_sound, _MESSAGE)
    if not is_sound:
        raise refusal(_MESSAGE)
    return values


def _direction(vector: View) -> tuple[int, int] | None:
    """The axis of its buffer along which it runs, and its step, if those are plain to see."""
    if not vector.steps:
        return 0, 1
    if vector.ndim != 1 or vector.steps[1:] or (by_axis := vector.steps[0].by_axis) is None:
        return None
    axis, span = next(pair for pair in enumerate(by_axis[0]) if isinstance(pair[1], slice))
    return None if holds_traced(span.step) else (axis, span.step or 1)


def _are_mirrored(a: View, b: View) -> bool:
    """As `m[i:, i]` and `m[i, i:]` are, which can share only an element that stays as it is."""

    def key(view: View) -> list[tuple[object, ...]] | None:
        if not (view.steps and _direction(view) and (by_axis := view.steps[0].by_axis)):
            return None
        entries, shape = by_axis
        parts = ((x.start, x.stop, x.step) if isinstance(x, slice) else (x,) for x in entries)
        is_square = len(shape) == 2 and shape[0] == shape[1]
        found = [tuple(x if isinstance(x, int | None) else [id(x)] for x in p) for p in parts]
        return [*found] if is_square else None

    return (first := key(a)) is not None and first[::-1] == key(b)


def _is_sound(target: View, source: View) -> Any:
    """Whether each element that both have is read before it is written."""
    shape = View(target.buffer).shape
    is_traced = holds_traced(shape) or any(s.is_traced for s in (*target.steps, *source.steps))
    library: Any = xp if is_traced else np

    def places(view: View) -> Any:
        if view.steps and _direction(view) and (by_axis := view.steps[0].by_axis):
            pairs = enumerate(zip(*by_axis, strict=True))
            return sum(library.arange(n)[at] * math.prod(shape[k + 1 :]) for k, (at, n) in pairs)
        found = library.arange(math.prod(shape)).reshape(shape)
        for step in view.steps:
            found = step.get(found)
        return found.ravel()

    def line(found: Any) -> tuple[Any, Any]:
        first, second = (library.where(library.arange(found.size) == n, found, 0) for n in (0, 1))
        return first.sum(), second.sum() - first.sum()

    written, read = places(target), places(source)
    (start, stride), (source_start, source_stride) = line(written), line(read)
    turn, rest = library.divmod(read - start, library.where(stride == 0, 1, stride))
    lag = (library.arange(read.size) - turn) * library.sign(stride)
    last = library.asarray(read.size) - 1
    is_shared = (rest == 0) & (turn >= 0) & (turn <= last)
    # It goes up through memory, unless the source starts below the target and reaches it.
    lowest = library.minimum(start, start + last * stride)
    source_lowest = library.minimum(source_start, source_start + last * source_stride)
    is_late = library.where(source_lowest < lowest, lag < 0, lag > 0)
    if not target.buffer.is_ordered or target.buffer.is_strided:
        is_late = lag != 0
    is_safe = (stride == source_stride) | (stride * source_stride < 0) | (last < 1)
    return is_safe | ~(is_shared & is_late).any()
