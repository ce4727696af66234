"""NumPy's mutable arrays: a buffer is a cell, and a view is a buffer with steps that lead into it.

A buffer holds a NumPy array while its values are known, and an `Array` from then on. Neither is
ever changed: a write stores a new one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeGuard

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ferrule import Array
from ferrule import numpy as xp
from ferrule.extend import Dim, Size, staging
from ferrule.frontends.cells import now
from ferrule.frontends.python import masks, mixed
from ferrule.frontends.python.state import Lost, Mutable, refusal, this_run

Values: TypeAlias = np.ndarray | Array
Index: TypeAlias = tuple[Any, ...]

_WHOLE = slice(None)


class Buffer(Mutable):
    """`is_ordered` says that NumPy would surely lay it out in C's order."""

    noun = "an array"

    def __init__(self, values: Values, is_ordered: bool, is_outside: bool = False) -> None:
        super().__init__(this_run(), values, None if is_outside else now())
        self.is_ordered = is_ordered or _is_linear(values.shape)
        self.is_strided = False  # whether it may be a view, with gaps, of one of its aliases
        self._constant: tuple[np.ndarray, Array | None] | None = None

    def traceable(self, values: Values) -> Array:
        """`values`, which this holds on some path. Equal elements need no table in the program."""
        if isinstance(values, Array):
            return values
        if self._constant is None or self._constant[0] is not values:
            is_full = not self.is_outside and values.size > 8 and _is_uniform(values)
            self._constant = values, None if is_full else xp.asarray(values)
        table = self._constant[1]
        return xp.full(values.shape, values.flat[0]) if table is None else table


def _is_uniform(values: np.ndarray) -> bool:
    rows = np.ascontiguousarray(values).reshape(-1, 1).view(f"u{min(values.itemsize, 8)}")
    return bool((rows == rows[0]).all())


def _is_linear(shape: Sequence[Size]) -> bool:
    return sum(size != 1 for size in shape) <= 1


class Step(NamedTuple):
    """`get(whole)` is a part of an array, and `put(whole, part)` the array with another there."""

    get: Callable[[Any], Any]
    put: Callable[[Any, Any], Any]
    # As `get`, on an array that only has the right strides; None if they cannot be told.
    strided: Callable[[np.ndarray], np.ndarray] | None = None
    by_axis: tuple[Index, Sequence[Size]] | None = None  # an entry and a size for each axis
    permutation: Sequence[int] | None = None
    is_traced: bool = False


class View:
    """What a converted function has in place of an `ndarray`. `operators` adds the operators."""

    __array_priority__ = 1000

    def __init__(self, buffer: Buffer, steps: Sequence[Step] = (), read_only: str = "") -> None:
        self.buffer, self.steps, self.read_only = buffer, tuple(steps), read_only
        self.born, self.is_flat = now(), False
        self._first: tuple[object, Any] = None, None
        self._first = buffer.value, self.read()
        self.shape, self.dtype = self._first[1].shape, self._first[1].dtype
        capacities = this_run().capacities
        if staging.is_ragged(self.shape[:1]) and (length := self.shape[0]) not in capacities:
            capacities[length] = staging.bounds_of(xp.asarray(length))[1]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return math.prod(self.shape)

    @property
    def is_traced(self) -> bool:
        return isinstance(self.buffer.value, Array) or any(step.is_traced for step in self.steps)

    @property
    def is_ordered(self) -> bool:
        """Whether its strides surely descend, so that results made of it are in C's order."""
        in_order = all(step.strided and not step.permutation for step in self.steps)
        return _is_linear(self.shape) or (self.buffer.is_ordered and in_order)

    def read(self, traced: bool = False, stored: Values | Lost | None = None) -> Any:
        """Its values, as an `Array` if `traced`; if `stored` is given, when the buffer has that."""
        stored = self.buffer.value if stored is None else stored
        if isinstance(stored, Lost):
            stored.refuse()
        if stored is self._first[0] and (not traced or isinstance(self._first[1], Array)):
            return self._first[1]
        traced = traced or isinstance(stored, Array) or any(step.is_traced for step in self.steps)
        if traced and self.steps:
            this_run().count_operation()
        values = self.buffer.traceable(stored) if traced else stored
        for step in self.steps:
            values = step.get(values)
        return mixed.like(values, stored) if self.steps else values

    def write(self, index: Index, values: object) -> None:
        """`self[index] = values`, where neither holds a view."""
        if self.read_only:
            raise refusal(self.read_only)
        self.buffer.prepare_write()
        old, is_whole = self.buffer.value, not self.steps and len(index) == 1 and index[0] is ...
        if is_whole and _is_like(values, self) and not mixed.is_mixed(old):
            values = mixed.with_cases(values, {}) if mixed.is_mixed(values) else values
            self.buffer.value = staging.with_weak(values, False)
            return
        steps = self._followed_by(index)
        traced = self.is_traced or steps[-1].is_traced or holds_traced(values)
        if traced:
            this_run().count_operation()
        wholes = [View(self.buffer).read(traced)]
        for step in steps[:-1]:
            wholes.append(step.get(wholes[-1]))
        for step, whole in zip(reversed(steps), reversed(wholes), strict=True):
            values = step.put(whole, values)
        if mixed.is_mixed(old):  # its dtype decides what a write keeps
            values = mixed.settled(mixed.like(values, old))
        is_known = isinstance(values, np.ndarray) and self.buffer.is_ordered
        self.buffer.value = np.asarray(values, order="C") if is_known else values

    def followed_by(self, step: Step, read_only: str = "") -> View:
        return View(self.buffer, (*self.steps, step), self.read_only or read_only)

    def indexed(self, index: Index) -> object:
        """`self[index]`: a view, a copy or a scalar, as in NumPy."""
        is_basic = all(map(_is_basic, index))
        is_element = len(index) == self.ndim and all(map(_is_integer, index))
        if is_basic and not is_element and not self.is_flat:
            return View(self.buffer, self._followed_by(index), self.read_only)
        step = _indexing(index, self.shape)
        if traced := self.is_traced or step.is_traced:
            this_run().count_operation()
        result = mixed.like(step.get(self.read(traced)), self.buffer.value)
        if isinstance(result, np.ndarray):
            return fresh(np.array(result) if is_basic else result, self.is_ordered)
        return fresh(result, self.is_ordered and len(index) == 1)

    def _followed_by(self, index: Index) -> tuple[Step, ...]:
        """The steps to `self[index]`. `a[i][j]` is one step, so that a write copies no row."""
        step = _indexing(index, self.shape)
        if not self.steps or step.by_axis is None:
            return (*self.steps, step)
        *others, last = self.steps
        entries = step.by_axis[0]
        if last.permutation and all(map(_is_integer, entries)):
            moved = tuple(entries[axis] for axis in np.argsort(last.permutation))
            return View(self.buffer, others)._followed_by(moved)
        if last.by_axis and (composed := _composed(*last.by_axis, entries)) is not None:
            return (*others, _indexing(composed, last.by_axis[1]))
        return (*self.steps, step)

    def transposed(self, permutation: Sequence[int]) -> View:
        def get(whole: Any) -> Any:
            return whole.transpose(permutation)

        inverse = np.argsort(permutation).tolist()
        return self.followed_by(
            Step(get, lambda _, x: x.transpose(inverse), get, None, permutation)
        )

    def reshaped(self, shape: Sequence[Size]) -> View:
        """A view, whatever NumPy would make."""
        return self.followed_by(
            Step(
                lambda whole: whole.reshape(shape),
                lambda whole, part: part.reshape(whole.shape),
                lambda whole: np.reshape(whole, shape, copy=False),
            )
        )

    def strided(self) -> np.ndarray | None:
        """An array with no memory, and the strides that NumPy's would have, if they are known."""
        shape = View(self.buffer).shape
        if not self.buffer.is_ordered or holds_traced([shape, self.shape]):
            return None
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        layout = as_strided(np.empty(1, np.int8), shape, strides, writeable=False)
        for step in self.steps:
            if step.strided is None or (self.is_flat and step is self.steps[-1]):
                return None
            layout = step.strided(layout)
        return layout

    def copy_of(self) -> View:
        return View(
            Buffer(self.read(), True) if self.is_traced else Buffer(self.read().copy(), True)
        )

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


def _is_like(values: object, view: View) -> TypeGuard[Array]:
    return isinstance(values, Array) and (values.shape, values.dtype) == (view.shape, view.dtype)


def fresh(result: Any, is_ordered: bool = True, may_be: Sequence[View] = ()) -> Any:
    """An array in new memory, or perhaps in that of the views that it `may_be`; else `result`."""
    if type(result) is np.ndarray:
        is_ordered &= result.flags.c_contiguous
    elif not (isinstance(result, Array) and result.shape):
        return result
    buffer = Buffer(result, is_ordered)
    buffer.is_strided = any(view.steps or view.buffer.is_strided for view in may_be)
    for view in may_be:
        buffer.may_alias([view.buffer, *view.buffer.aliases])
    return View(buffer)


def lifted(value: Any) -> Any:
    """A view of a bare array, which can only have come from outside; else `value`."""
    is_numpys = type(value) in (np.ndarray, np.memmap)
    if not is_numpys and not (isinstance(value, Array) and value.shape):
        return value
    cells = this_run().cells
    if (key := (id(value), View)) not in cells:
        cells[key] = View(Buffer(value, not is_numpys or value.flags.c_contiguous, is_outside=True))
    return cells[key]


def holds_traced(value: object) -> bool:
    """For an index or a value that holds no view."""
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    if isinstance(value, (tuple, list)):
        return any(map(holds_traced, value))
    return isinstance(value, (Array, Dim))


def _is_integer(entry: object) -> bool:
    if isinstance(entry, (Array, np.ndarray)):
        return not entry.shape and entry.dtype.kind in "iu"
    return hasattr(entry, "__index__") and not isinstance(entry, (bool, np.bool_))


def _is_basic(entry: object) -> bool:
    return entry is None or entry is ... or isinstance(entry, (slice, str)) or _is_integer(entry)


def _indexing(index: Index, shape: Sequence[Size]) -> Step:
    entries = _by_axis(index, len(shape))
    if entries is not None:
        entries = tuple(map(_shortened, entries, shape))
        index = (*entries, ...) if any(entry is ... for entry in index) else entries
    key = index[0] if len(index) == 1 else index

    def put(whole: Values, part: Any) -> Values:
        if isinstance(whole, Array):
            return masks.write(whole, key, part)
        whole = whole.copy("K")
        whole[key] = part
        return whole

    def strided(whole: np.ndarray) -> np.ndarray:
        known = tuple(0 if holds_traced(entry) else entry for entry in index)
        return whole[known]

    by_axis = None if entries is None else (entries, shape)
    is_window = any(isinstance(x, slice) and holds_traced(x) for x in index)
    return Step(
        lambda whole: masks.read(whole, key) if isinstance(whole, Array) else whole[key],
        put,
        None if is_window else strided,
        by_axis,
        None,
        holds_traced(index),
    )


def _by_axis(index: Index, ndim: int) -> Index | None:
    """An integer or a slice for each axis, if `index` is no more than that."""
    places = [place for place, entry in enumerate(index) if entry is ...]
    entries = [entry for entry in index if entry is not ...]
    if len(places) > 1 or len(entries) > ndim:
        return None
    if not all(isinstance(entry, slice) or _is_integer(entry) for entry in entries):
        return None
    place = places[0] if places else len(entries)
    return (*entries[:place], *[_WHOLE] * (ndim - len(entries)), *entries[place:])


def _shortened(entry: Any, size: Size) -> object:
    """`x[i:i + 8]` has a fixed length, unless a loop takes it past the end, as over blocks."""
    if not (isinstance(entry, slice) and isinstance(entry.stop, Array) and isinstance(size, int)):
        return entry
    if _is_integer(entry.stop) and size < staging.bounds_of(entry.stop)[1] < 2**31:
        return slice(entry.start, xp.minimum(entry.stop, size), entry.step)
    return entry


def _composed(outer: Index, shape: Sequence[Size], inner: Index) -> Index | None:
    entries, following = [], iter(inner)
    for entry, size in zip(outer, shape, strict=True):
        if not isinstance(entry, slice) or _is_whole(part := next(following)):
            entries.append(entry)
        elif _is_whole(entry):
            entries.append(part)
        elif holds_traced([entry, size]) or (isinstance(part, slice) and holds_traced(part)):
            return None
        elif holds_traced(part):
            span = range(int(size))[entry]
            entries.append(xp.arange(len(span))[part] * span.step + span.start)
        elif isinstance(span := range(int(size))[entry][part], range):
            stop = None if span.stop < 0 else span.stop
            entries.append(slice(span.start, stop, span.step) if span else slice(0, 0))
        else:
            entries.append(span)
    return tuple(entries)


def _is_whole(entry: object) -> bool:
    return isinstance(entry, slice) and entry.start is entry.stop is entry.step is None
