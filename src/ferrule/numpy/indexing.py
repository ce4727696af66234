"""Reading by index, `x[i]`, and updating by index, `x.at[i].set(y)`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ferrule import primitives as prims
from ferrule.core.array import Array, ArrayLike, HostArray
from ferrule.core.dims import Shape
from ferrule.core.source import located
from ferrule.core.trace import EAGER, active_trace
from ferrule.core.types import INDEX, is_inexact
from ferrule.core.updates import mark_view
from ferrule.numpy.arguments import as_axis, numpy_function, refuse, replaced, require_choice
from ferrule.numpy.arithmetic import negative
from ferrule.numpy.conversion import are_eager, as_operand, cast, to_array
from ferrule.numpy.lenient import is_lenient
from ferrule.numpy.positions import position_of
from ferrule.numpy.promotion import common_dtype, common_shape, inexact_dtype, stretch
from ferrule.numpy.selections import COMBINERS, Points, Update, Window
from ferrule.numpy.subscripts import are_adjacent, entries_of, is_mask, selection_of
from ferrule.primitives.checks import shape_error
from ferrule.system.loading import load

_REFUSALS = (IndexError, OverflowError, TypeError, ValueError)


def _as_mode(mode: str | None, if_lenient: str) -> str | None:
    """None where an index out of range raises. A promise that there is none is still checked."""
    choices = (None, "raise", "clip", "fill", "drop", "promise_in_bounds")
    require_choice("indexing", "mode", mode, choices)
    if mode in (None, "promise_in_bounds"):
        return if_lenient if is_lenient.get() else None
    return None if mode == "raise" else mode


def _default_fill(dtype: np.dtype[Any]) -> Any:
    """The value that is least likely to pass for data."""
    if is_inexact(dtype):
        return np.nan
    return prims.identity("max" if dtype.kind == "i" else "min", dtype)


def get_item(x: Array, index: object) -> Array:
    """`x[index]`. Outside any trace NumPy does it directly, and we only explain its refusals."""
    result: Array | None = None
    if isinstance(x, HostArray) and active_trace.get() is EAGER:
        try:  # noqa: SIM105, as this is quicker
            result = HostArray(np.asarray(x._concrete("indexing")[_plain(index)]))
        except _REFUSALS:
            pass
    if result is None:
        result = read(x, index, "clip" if is_lenient.get() else None)
    if result.type.shape and all(map(_is_basic, index if type(index) is tuple else [index])):
        mark_view(result, x)
    return result


def _is_basic(entry: object) -> bool:
    """Whether NumPy gives a view for it."""
    return not isinstance(entry, (list, tuple)) and not getattr(entry, "ndim", 0)


def _plain(index: object) -> Any:
    """An index that NumPy reads just as we do; raises TypeError for any other."""
    return tuple(map(_plain_entry, index)) if type(index) is tuple else _plain_entry(index)


def _plain_entry(entry: object) -> Any:
    kind = type(entry)
    if kind is int or kind is slice or entry is None or entry is Ellipsis or kind is np.int64:
        return entry
    values = entry._concrete("indexing") if isinstance(entry, HostArray) else entry
    if type(values) is np.ndarray and values.dtype.kind in "bi" and values.size:
        return values
    raise TypeError


def read(
    x: Array, index: object, mode: str | None = None, fill_value: ArrayLike | None = None
) -> Array:
    selection = selection_of(entries_of(index, x.shape), x.shape, mode)
    return _filled(selection.read(to_array(x)), selection, mode, fill_value)


def _filled(
    result: Array, selection: Window | Points, mode: str | None, fill_value: ArrayLike | None
) -> Array:
    if mode not in ("fill", "drop"):
        if fill_value is not None:
            raise ValueError(located('fill_value is used only with mode="fill". Pass that too.'))
        return result
    if isinstance(selection, Window):  # a traced index of this mode gives points
        return result
    fill = cast(_default_fill(result.dtype) if fill_value is None else fill_value, result.dtype)
    return prims.select(selection.in_range(), result, stretch(fill, result.shape))


def _fitted(values: Array, shape: Shape) -> Array:
    """`values` broadcast to `shape`; as in NumPy, spare leading axes of size 1 are dropped."""
    spare = max(values.ndim - len(shape), 0)
    if all(size == 1 for size in values.shape[:spare]):
        values = prims.reshape(values, values.shape[spare:])
    return stretch(values, shape)


def _result_axes(entries: Sequence[Any]) -> int:
    return sum(entry is None or isinstance(entry, slice) for entry in entries)


def _is_array(entry: object) -> bool:
    """Whether `entry` is a mask, or lists any number of positions."""
    return isinstance(entry, Array) and (entry.ndim > 0 or is_mask(entry))


def _update(x: Array, index: object, values: Array, combine: Update, mode: str | None) -> Array:
    if combine == "set" and are_eager(x, values):
        with contextlib.suppress(*_REFUSALS):
            plain, result = _plain(index), np.array(x)
            result[plain] = np.asarray(values)
            return HostArray(result)
    entries = entries_of(index, x.shape)
    arrays = [place for place, entry in enumerate(entries) if _is_array(entry)]
    if len(arrays) == 1 and is_mask(entries[place := arrays[0]]):
        before, mask, after = entries[:place], entries[place], entries[place + 1 :]
        first, last = _result_axes(before), _result_axes(after)
        # In `x[index]` the mask has one axis, which goes first unless any integers are beside it.
        later = last if are_adjacent(entries) else first + last
        if values.ndim <= later or values.shape[-later - 1] == 1:
            # The values do not vary along the mask, so its count is not needed, and may be traced.
            whole = selection_of([*before, *[slice(None)] * mask.ndim, *after], x.shape, mode)
            others = (*whole.shape[:first], *whole.shape[first + mask.ndim :])
            place = len(others) - later
            values = _fitted(values, (*others[:place], 1, *others[place:]))
            other_axes = [*range(first), *range(first + mask.ndim, len(whole.shape))]
            new = prims.broadcast_in_dim(prims.reshape(values, others), whole.shape, other_axes)
            chosen = prims.broadcast_in_dim(mask, whole.shape, range(first, first + mask.ndim))
            old = whole.read(x)
            new = new if combine == "set" else COMBINERS[combine](old, new)
            return whole.update(x, prims.select(chosen, new, old), "set")
    selection = selection_of(entries, x.shape, mode)
    return selection.update(x, _fitted(values, selection.shape), combine)


def _repeatedly(step: Callable[[Array], Array], x: Array, times: Array | None) -> Array:
    """`step`, a function of scalars, applied to each element so many `times`; None is once."""

    def repeated(value: Array, count: Array) -> Array:
        return load("ferrule.control.loops").fori_loop(0, count, lambda _, y: step(y), value)

    if times is None:
        return load("ferrule.transforms.vmap").vmap(step)(x.ravel()).reshape(x.shape)
    return load("ferrule.transforms.vmap").vmap(repeated)(x.ravel(), times.ravel()).reshape(x.shape)


def _apply(x: Array, index: object, step: Callable[[Array], Array], mode: str | None) -> Array:
    entries = entries_of(index, x.shape)

    def hits() -> Array:
        return _update(prims.full(x.shape, 0, INDEX), index, to_array(1), "add", mode)

    if any(map(is_mask, entries)):  # what it selects has no shape if it is traced
        return _repeatedly(step, x, hits())
    selection = selection_of(entries, x.shape, mode)
    times = selection.read(hits()) if isinstance(selection, Points) else None
    return selection.update(x, _repeatedly(step, selection.read(x), times), "set")


class At:
    """`x.at`: index it, and then say what to do there."""

    __slots__ = ("_array",)

    def __init__(self, array: Array) -> None:
        self._array = array

    def __getitem__(self, index: object) -> Place:
        return Place(to_array(self._array), index)


class Place:
    """`x.at[index]`. An update gives a new array of the dtype of `x`, and leaves `x` as it is.

    Repeated indices accumulate; under `set`, the last one stays. An index out of range raises
    IndexError, unless `mode` is "clip" (use the nearest element), or "fill" or "drop" (a read
    gives `fill_value` and a write is skipped). `unique_indices` and `indices_are_sorted` are
    promises that never change a result.
    """

    __slots__ = ("_array", "_index")

    def __init__(self, array: Array, index: object) -> None:
        self._array, self._index = array, index

    def __repr__(self) -> str:
        return f"<{self._array.type}.at[{self._index!r}]: call get(), set(), add() or the like>"

    def get(
        self, *, mode: str | None = None, fill_value: ArrayLike | None = None, **promises: bool
    ) -> Array:
        """`x[index]`."""
        _check_promises("get", promises)
        mode = _as_mode(mode, "clip" if fill_value is None else "fill")
        return read(self._array, self._index, mode, fill_value)

    def set(self, values: ArrayLike, *, mode: str | None = None, **promises: bool) -> Array:
        """`x[index] = values`."""
        return self._update(self._values("set", values, promises), "set", mode)

    def add(self, values: ArrayLike, *, mode: str | None = None, **promises: bool) -> Array:
        """`x[index] += values`."""
        return self._update(self._values("add", values, promises), "add", mode)

    def subtract(self, values: ArrayLike, *, mode: str | None = None, **promises: bool) -> Array:
        """`x[index] -= values`."""
        return self._update(negative(self._values("subtract", values, promises)), "add", mode)

    def multiply(self, values: ArrayLike, *, mode: str | None = None, **promises: bool) -> Array:
        """`x[index] *= values`."""
        return self._update(self._values("multiply", values, promises), "mul", mode)

    mul = multiply

    def divide(self, values: ArrayLike, *, mode: str | None = None, **promises: bool) -> Array:
        """`x[index] /= values`."""
        return self._update(self._values("divide", values, promises), "div", mode)

    def power(self, values: ArrayLike, *, mode: str | None = None, **promises: bool) -> Array:
        """`x[index] **= values`."""
        return self._update(self._values("power", values, promises), "pow", mode)

    def min(self, values: ArrayLike, *, mode: str | None = None, **promises: bool) -> Array:
        """`x[index] = minimum(x[index], values)`."""
        return self._update(self._values("min", values, promises), "min", mode)

    def max(self, values: ArrayLike, *, mode: str | None = None, **promises: bool) -> Array:
        """`x[index] = maximum(x[index], values)`."""
        return self._update(self._values("max", values, promises), "max", mode)

    def apply(
        self, func: Callable[[Array], Any], *, mode: str | None = None, **promises: bool
    ) -> Array:
        """`func`, which takes a scalar, applied to each element as often as `index` names it."""
        if not callable(func):
            raise TypeError(located(f".at[].apply takes a function, not {func!r:.60}. Try set()."))

        def step(value: Array) -> Array:
            if (result := self._values("apply", func(value), promises)).shape:
                raise shape_error(
                    f"the function of .at[].apply turned a scalar into shape {result.shape}. "
                    "Return one element."
                )
            return result

        return _apply(self._array, self._index, step, _as_mode(mode, "drop"))

    def _update(self, values: Array, combine: Update, mode: str | None) -> Array:
        return _update(self._array, self._index, values, combine, _as_mode(mode, "drop"))

    def _values(self, name: str, values: ArrayLike, promises: dict[str, bool]) -> Array:
        """`values` in the array's dtype. Only `set` may drop fractions, as assignment does."""
        _check_promises(name, promises)
        dtype, values = self._array.dtype, as_operand(values)
        needed = common_dtype(self._array, values)
        needed = inexact_dtype(needed) if name == "divide" else needed
        drops_imaginary = needed.kind == "c" and dtype.kind != "c"
        if drops_imaginary or (name != "set" and not np.can_cast(needed, dtype, "same_kind")):
            raise TypeError(
                located(
                    f".at[].{name} would lose part of {needed} values in an array of {dtype}. "
                    "Convert the array or the values with astype() first."
                )
            )
        if name in ("min", "max") and needed != dtype and dtype.kind in "iu":
            # A value that cannot win must not wrap around to one that does.
            values = COMBINERS[name](cast(values, needed), prims.identity(name, dtype))
        return to_array(cast(values, dtype))


def _check_promises(name: str, promises: dict[str, bool]) -> None:
    for keyword in promises.keys() - {"unique_indices", "indices_are_sorted"}:
        refuse(f".at[].{name}", keyword, promises[keyword])


def _as_indices(indices: ArrayLike) -> Any:
    """An argument that lists positions, in which booleans are 0 and 1 and not a mask."""
    if isinstance(indices, (list, tuple)) and not indices:
        return to_array(np.zeros(0, INDEX))
    indices = to_array(indices)
    return cast(indices, INDEX) if is_mask(indices) else indices


@numpy_function
def take(
    a: ArrayLike,
    indices: ArrayLike,
    axis: int | None = None,
    out: None = None,
    mode: str | None = None,
    unique_indices: bool = False,
    indices_are_sorted: bool = False,
    fill_value: ArrayLike | None = None,
) -> Array:
    """The elements at `indices` along `axis`, or of the flattened array.

    Out of range, `mode` may "raise" (the default), "wrap", "clip" (negative indices to 0) or
    "fill".
    """
    require_choice("take", "mode", mode, (None, "raise", "wrap", "clip", "fill"))
    x, indices = to_array(a), _as_indices(indices)
    if axis is None:
        x, axis = prims.reshape(x, (x.size,)), 0
    axis = as_axis(axis, x.ndim)
    if mode == "wrap" and indices.dtype.kind in "iu":
        indices = cast(indices, indices.dtype if indices.dtype == np.uint64 else INDEX)
        indices = prims.mod(indices, x.shape[axis])
    elif mode == "clip":
        indices = prims.maximum(indices, 0)
    index = (*[slice(None)] * axis, indices)
    return read(x, index, None if mode == "wrap" else _as_mode(mode, "fill"), fill_value)


@numpy_function
def take_along_axis(
    arr: ArrayLike,
    indices: ArrayLike,
    axis: int | None = -1,
    mode: str | None = None,
    fill_value: ArrayLike | None = None,
) -> Array:
    """For each line along `axis`, the elements at that line's own `indices`."""
    x, indices = to_array(arr), to_array(indices)
    if axis is None:
        x, axis = prims.reshape(x, (x.size,)), 0
    axis = as_axis(axis, x.ndim)
    if indices.ndim != x.ndim:
        raise shape_error(
            f"take_along_axis needs indices with as many axes as the array, but has shapes "
            f"{indices.shape} and {x.shape}. Use keepdims=True or add an axis with None."
        )
    if indices.dtype.kind not in "iu":
        raise IndexError(located("take_along_axis needs integer indices. Use astype(int)."))
    mode = _as_mode(mode, "fill")
    lines = common_shape(replaced(x.shape, axis, 1), replaced(indices.shape, axis, 1))
    shape = replaced(lines, axis, indices.shape[axis])
    positions = [
        position_of(indices, size, axis, mode)
        if other == axis
        else prims.broadcast_in_dim(prims.iota((size,)), shape, (other,))
        for other, size in enumerate(x.shape)
    ]
    points = Points(x.shape, [stretch(cast(p, INDEX), shape) for p in positions], shape)
    return _filled(points.read(x), points, mode, fill_value)
