"""Reading and writing by index, and operations that make indices."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, TypeGuard

import numpy as np
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op

from ferrule import Array, lax
from ferrule import numpy as xp
from ferrule.bridges.pytensor.rules import rule
from ferrule.bridges.pytensor.shapes import refuse_undeclared_broadcast
from ferrule.bridges.pytensor.values import (
    Value,
    WrongGuess,
    cast,
    current_trace,
    is_known,
    known,
    measured,
    pads,
    require,
)
from ferrule.extend import Size

# A slice at a traced place: its axis, start and length.
Window = tuple[int, Value, int]
# A part of an index. The bounds of a slice are values too.
Entry = Value | slice | None


@rule("MakeSlice")
def _slice(node: Apply, start: Value, stop: Value, step: Value) -> slice:
    return slice(start, stop, step)


@rule("Subtensor", "AdvancedSubtensor", "AdvancedSubtensor1")
def _read(node: Apply, x: Value, *operands: Value) -> Value:
    index, windows = _settled(x.shape, _index(node.op, operands))
    for axis, start, length in windows:
        x = lax.dynamic_slice_in_dim(x, start, length, axis)
    return xp.asarray(x)[index]


@rule("IncSubtensor", "AdvancedIncSubtensor", "AdvancedIncSubtensor1")
def _write(node: Apply, x: Value, y: Value, *operands: Value) -> Value:
    op, x, y = node.op, xp.asarray(x), cast(y, x.dtype)
    entries = _index(op, operands)
    if (mask := _lone_mask(x, y, entries)) is not None:
        return xp.where(mask, y if op.set_instead_of_inc else x + y, x)
    index, windows = _settled(x.shape, entries)
    if len(index) == 1 and np.ndim(index[0]) == 1 and index[0].dtype != bool:
        target = (index[0].shape[0], *x.shape[1:])
        refuse_undeclared_broadcast(node.inputs[1].type.shape, y.shape, target)

    def updated(x: Array, windows: Sequence[Window]) -> Array:
        if windows:
            axis, start, length = windows[0]
            part = updated(lax.dynamic_slice_in_dim(x, start, length, axis), windows[1:])
            return lax.dynamic_update_slice_in_dim(x, part, start, axis)
        if op.set_instead_of_inc:
            return x.at[index].set(y)
        if getattr(op, "ignore_duplicates", False):
            return x.at[index].set(x[index] + y)
        return x.at[index].add(y)

    return updated(x, windows)


def _index(op: Op, operands: Sequence[Value]) -> list[Entry]:
    """The index as NumPy would take it. `idx_list` has a mark for each operand, in order."""
    if not hasattr(op, "idx_list"):
        return list(operands)
    remaining = iter(operands)

    def filled(entry: object) -> Entry:
        if isinstance(entry, slice):
            return slice(filled(entry.start), filled(entry.stop), filled(entry.step))
        if entry is None:
            return None
        return operands[entry] if isinstance(entry, int) else next(remaining)

    return list(map(filled, op.idx_list))


def _is_mask(entry: Entry) -> TypeGuard[Value]:
    return getattr(entry, "dtype", None) == np.bool_


def _with_axes(entries: Sequence[Entry]) -> Iterator[tuple[int, Entry]]:
    axis = 0
    for entry in entries:
        yield axis, entry
        axis += 0 if entry is None else entry.ndim if _is_mask(entry) else 1


def _lone_mask(x: Value, y: Value, entries: Sequence[Entry]) -> Value | None:
    """A mask to choose with, if it is the whole index and every hit gets the same values."""
    masks = [(axis, entry) for axis, entry in _with_axes(entries) if _is_mask(entry)]
    whole = sum(isinstance(e, slice) and is_known(e) and e == slice(None) for e in entries)
    if len(masks) != 1 or whole != len(entries) - 1:
        return None
    ((axis, mask),) = masks
    _check_mask(x.shape, axis, mask)
    trailing = x.ndim - axis - mask.ndim
    if any(size != 1 for size in y.shape[: max(y.ndim - trailing, 0)]):
        return None
    return mask.reshape(mask.shape + (1,) * trailing)


def _check_mask(shape: Sequence[Size], axis: int, mask: Value) -> None:
    if mask.shape != tuple(shape[axis : axis + mask.ndim]):
        raise IndexError(
            f"a boolean index of shape {mask.shape} does not match an array of shape {shape} "
            f"from axis {axis}."
        )


def _settled(
    shape: Sequence[Size], entries: Sequence[Entry]
) -> tuple[tuple[Any, ...], list[Window]]:
    """An index whose result has a known shape, to apply to the windows."""
    index: list[Any] = []
    windows = []
    for axis, entry in _with_axes(entries):
        if isinstance(entry, slice):
            ends, step = (entry.start, entry.stop), known(entry.step)
            if pads() or any(map(is_known, ends)) or step not in (None, 1):
                bounds = (*(ends if pads() else map(known, ends)), step)
                index.append(slice(*(x if x is None else _as_index(x) for x in bounds)))
            else:
                windows.append((axis, *_window(shape[axis], entry.start, entry.stop)))
                index.append(slice(None))
        elif _is_mask(entry):
            _check_mask(shape, axis, entry)
            index += _positions(entry) if entry.ndim else [bool(measured(entry))]
        elif entry is None:
            index.append(None)
        else:
            index.append(_as_index(entry))
    return tuple(index), windows


def _as_index(value: Value) -> Value | int:
    return int(value) if is_known(value) and not value.ndim else cast(value, int)


def _window(size: Size, start: Value, stop: Value) -> tuple[Any, int]:
    """Where `start:stop` begins, and its length: only that needs a compilation of its own."""
    start, stop = cast(start, int), cast(stop, int)
    trace = current_trace.get()
    if trace.depth and trace.may_guess:
        # In a loop no length can be measured. That of `i:i + 3` is 3, unless it meets an end.
        try:
            length = len(xp.zeros(size)[start:stop])
        except (TypeError, IndexError):
            pass
        else:
            require((start >= 0) & (start <= stop) & (stop <= size), WrongGuess)
            return start, length
    start, stop = (xp.clip(xp.where(i < 0, i + size, i), 0, size) for i in (start, stop))
    return start, int(measured(xp.maximum(stop - start, 0)))


@rule("Nonzero")
def _nonzero(node: Apply, x: Value) -> list[Value]:
    return _positions(x)


def _positions(x: Value) -> list[Value]:
    if is_known(x):
        return list(np.nonzero(x))
    return list(xp.nonzero(x, size=None if pads() else int(measured(xp.count_nonzero(x)))))


@rule("Choose")
def _choose(node: Apply, index: Value, choices: Value) -> Value:
    mode = node.op.mode
    if mode == "raise":
        valid = (index >= 0) & (index < len(choices))
        require(valid, lambda: ValueError("invalid entry in choice array."))
    return xp.choose(index, list(choices), mode="clip" if mode == "raise" else mode)


@rule("PermuteRowElements")
def _permute_rows(node: Apply, x: Value, order: Value) -> Value:
    x, order = xp.broadcast_arrays(x, order)
    return xp.take_along_axis(x, xp.argsort(order) if node.op.inverse else order, -1)


@rule("UnravelIndex")
def _unravel(node: Apply, index: Value, sizes: Value) -> list[Value]:
    valid = (index >= 0) & (index < sizes.prod())
    require(valid, lambda: ValueError("an index is out of bounds for unravel_index."))
    strides = _strides(sizes, node.op.order)
    return [index // stride % size for stride, size in zip(strides, sizes, strict=True)]


@rule("RavelMultiIndex")
def _ravel(node: Apply, *operands: Value) -> Value | int:
    *indices, sizes = operands
    total: Value | int = 0
    for index, size, stride in zip(indices, sizes, _strides(sizes, node.op.order), strict=True):
        if node.op.mode == "raise":
            valid = (index >= 0) & (index < size)
            require(valid, lambda: ValueError("invalid entry in coordinates array."))
        total += stride * (index % size if node.op.mode == "wrap" else xp.clip(index, 0, size - 1))
    return total


def _strides(sizes: Value, order: str) -> list[Value]:
    sizes = cast(sizes, int)
    return [(sizes[i + 1 :] if order == "C" else sizes[:i]).prod() for i in range(len(sizes))]
