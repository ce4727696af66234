"""From what stands between the brackets of `x[...]` to the selection that it means."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any, TypeGuard

import numpy as np

from ferrule import primitives as prims
from ferrule.core.array import Array
from ferrule.core.dims import Dim, Shape, Size
from ferrule.core.errors import ShapeError
from ferrule.core.source import located
from ferrule.core.types import BOOL, INDEX
from ferrule.numpy.conversion import to_array
from ferrule.numpy.occurrences import nonzero
from ferrule.numpy.positions import position_of, span_of
from ferrule.numpy.promotion import common_shape
from ferrule.numpy.selections import Points, Span, Window
from ferrule.primitives.size_checks import conformed, is_symbolic, reconciled


def is_mask(entry: object) -> TypeGuard[Array]:
    return isinstance(entry, Array) and entry.dtype == BOOL


def _is_positional(entry: object) -> bool:
    return not (entry is None or entry is Ellipsis or isinstance(entry, slice))


def are_adjacent(entries: Sequence[Any]) -> bool:
    """Whether no slice, None or ellipsis stands between two of the other entries."""
    return sum(key for key, _ in itertools.groupby(entries, _is_positional)) == 1


def _axes_taken(entry: object) -> int:
    return entry.ndim if is_mask(entry) else int(entry is not None and entry is not Ellipsis)


def _as_entry(entry: Any) -> Any:
    if not _is_positional(entry) or type(entry) is int or isinstance(entry, Dim):
        return entry
    has_axes = hasattr(entry, "__array__") and len(getattr(entry, "shape", ())) > 0
    if not (has_axes or isinstance(entry, (Array, np.ndarray, bool, np.bool_, list, tuple, range))):
        if not hasattr(entry, "__index__"):
            raise _not_an_index(entry)
        return operator.index(entry)
    try:
        array = to_array(entry)
    except TypeError:
        raise _not_an_index(entry) from None
    if array.dtype.kind in "biu":
        return array
    if array.size == 0 and not isinstance(entry, (Array, np.ndarray)):
        return prims.convert(array, INDEX)  # an empty list has no dtype of its own
    raise _not_an_index(array.type)


def _not_an_index(entry: object) -> IndexError:
    return IndexError(
        located(
            f"{entry!s:.40} cannot be an index. Use integers, slices, None, ... or arrays of "
            "integers or booleans; convert floats with astype(int)."
        )
    )


def entries_of(index: object, shape: Shape) -> list[Any]:
    """The entries of `index`, with a slice for each axis that it leaves out.

    An ellipsis stays, after its slices: even with none, it separates index arrays.
    """
    entries = list(map(_as_entry, index if isinstance(index, tuple) else (index,)))
    ellipses = [place for place, entry in enumerate(entries) if entry is Ellipsis]
    if len(ellipses) > 1:
        raise IndexError(located("an index has two ellipses. Write all but one as slices."))
    spare = len(shape) - sum(map(_axes_taken, entries))
    if spare < 0:
        raise IndexError(
            located(
                f"an array of shape {shape} was given {len(shape) - spare} indices. "
                "Give at most one for each axis."
            )
        )
    place = ellipses[0] if ellipses else len(entries)
    entries[place:place] = [slice(None)] * spare
    axis = 0
    for place, entry in enumerate(entries):
        covered = shape[axis : axis + _axes_taken(entry)]
        if is_mask(entry):
            entry = entries[place] = conformed(entry, covered)
        if is_mask(entry) and entry.shape != covered:
            raise IndexError(
                located(
                    f"a mask of shape {entry.shape} indexes axes of shape {covered}. "
                    "Give it one boolean for each element of those axes."
                )
            )
        axis += len(covered)
    return entries


def _without_masks(entries: Sequence[Any], shape: Shape) -> tuple[list[Any], Shape]:
    """Masks as index arrays. A lone boolean indexes a new axis, which joins the shape."""
    plain: list[Any] = []
    for entry in entries:
        if not is_mask(entry):
            plain.append(entry)
            continue
        if entry.ndim == 0:
            axis = sum(map(_axes_taken, plain))
            shape = (*shape[:axis], 1, *shape[axis:])
        plain += nonzero(prims.reshape(entry, entry.shape or (1,)))
    return plain, shape


def selection_of(entries: Sequence[Any], shape: Shape, mode: str | None) -> Window | Points:
    """What `entries`, from `entries_of`, select from an array of `shape`."""
    entries, shape = _without_masks(entries, shape)
    picks: list[Span | Size | Array] = []  # one for each axis
    sliced: list[Size] = []  # the sizes that slices and Nones give the result
    regular = True
    for entry in entries:
        axis = len(picks)
        if entry is None:
            sliced.append(1)
        elif isinstance(entry, slice):
            span = span_of(entry, shape[axis], axis, mode)
            regular &= span.positions is None
            picks.append(span)
            sliced.append(span.size)
        elif entry is not Ellipsis:
            position = position_of(entry, shape[axis], axis, mode)
            picks.append(position)
            if isinstance(position, Array):
                # An empty axis has no window, and the only window of an axis of one element would
                # leave the index unused, and so unchecked.
                movable = shape[axis] not in (0, 1) and mode not in ("fill", "drop")
                regular &= movable and not position.shape
    if regular:
        spans = [pick if isinstance(pick, Span) else Span(pick, 1) for pick in picks]
        return Window(shape, spans, tuple(sliced))
    return _points(entries, picks, sliced, shape)


def _points(
    entries: Sequence[Any], picks: Sequence[Any], sliced: Sequence[Size], shape: Shape
) -> Points:
    arrays = [pick for pick in picks if isinstance(pick, Array)]
    if is_symbolic(*(x.shape for x in arrays)):
        alike = iter(reconciled(arrays, broadcasting=True))
        picks = [next(alike) if isinstance(pick, Array) else pick for pick in picks]
    try:
        block = common_shape(*(pick.shape for pick in picks if isinstance(pick, Array)))
    except ShapeError as error:
        raise IndexError(f"{error} These are the shapes of the index arrays.") from None
    # The index arrays' axes take their place if they are adjacent, and go first otherwise.
    leading = itertools.takewhile(lambda entry: not _is_positional(entry), entries)
    before = [entry for entry in leading if entry is not Ellipsis] if are_adjacent(entries) else []
    result_shape = (*sliced[: len(before)], *block, *sliced[len(before) :])

    # Whole axes at the end need no index; the other slices count their own positions.
    count = len(picks)
    while _is_whole(picks[count - 1], shape[count - 1]):
        count -= 1
    sizes = [pick.size for pick in picks[:count] if isinstance(pick, Span)]
    start = sum(entry is not None for entry in before)
    end = start + len(block)
    index_shape = (*sizes[:start], *block, *sizes[start:])
    span_axes = iter([*range(start), *range(end, len(index_shape))])
    indices = []
    for pick in picks[:count]:
        if isinstance(pick, Span):
            index, axes = _positions_in(pick), [next(span_axes)]
        else:
            index = pick if isinstance(pick, Array) else prims.scalar(pick, INDEX)
            axes = list(range(end - index.ndim, end))
        indices.append(prims.broadcast_in_dim(index, index_shape, axes))
    return Points(shape, indices, result_shape)


def _is_whole(pick: Span | Size | Array, length: Size) -> bool:
    if not isinstance(pick, Span) or pick.positions is not None or isinstance(pick.lowest, Array):
        return False
    return pick == Span(0, length)


def _positions_in(span: Span) -> Array:
    if span.positions is not None:
        return span.positions
    positions = prims.iota((span.size,))
    if span.step != 1:
        positions = prims.mul(positions, abs(span.step))
    if isinstance(span.lowest, Array) or span.lowest != 0:
        positions = prims.add(positions, span.lowest)
    return prims.rev(positions, [0] if span.step < 0 else [])
