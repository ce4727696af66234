"""Tracing for a cache: a program, and the conditions under which a later call may reuse it."""

from __future__ import annotations

import functools
import mmap
import operator
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from types import BuiltinMethodType, MethodType
from typing import NamedTuple

import numpy as np

from ferrule.core.array import Array
from ferrule.core.program import Program
from ferrule.core.trace import Tracer
from ferrule.jitting.borrowing import Lender, is_large, note_read
from ferrule.jitting.keys import exactly, static_parts
from ferrule.jitting.survey import MISSING, Hints, Reader, Survey
from ferrule.transforms.arguments import FlatFunction
from ferrule.transforms.stage import Borrowed

_VALUES = (int, float, complex, str, bytes, np.generic, np.dtype, MethodType, BuiltinMethodType)
_layout = operator.attrgetter("shape", "strides", "dtype")


class Guards:
    """What a trace may have read from outside its arguments, as it was then."""

    __slots__ = ("_contents", "_large", "_references")

    def __init__(
        self,
        references: Sequence[tuple[Reader, object]],
        contents: Sequence[Callable[[], bool]],
        large: Sequence[np.ndarray],
    ) -> None:
        self._references, self._contents, self._large = references, contents, large

    def hold(self) -> bool:
        """Whether all is as it was. This runs on every call."""
        try:
            for read, seen in self._references:
                if read() is not seen and not _is_same(read(), seen):
                    return False
        except (IndexError, ValueError):  # the item, or the variable, is gone
            return False
        for is_unchanged in self._contents:  # noqa: SIM110
            if not is_unchanged():
                return False
        return True

    def pass_on(self) -> None:
        """Tell any trace that reuses this one which large arrays it has read."""
        note_read(self._large)


def _is_same(value: object, seen: object) -> bool:
    """Whether `value` is `seen` in all but identity, as when a notebook's cell is run again."""
    if value is seen or type(value) is not type(seen):
        return value is seen
    if isinstance(value, tuple) and isinstance(seen, tuple):
        return len(value) == len(seen) and all(map(_is_same, value, seen))
    if isinstance(value, (float, complex, np.inexact)):
        return exactly(value) == exactly(seen)
    return isinstance(value, _VALUES) and bool(value == seen)


def _items(container: Collection[object]) -> tuple[object, ...]:
    return (*container, *container.values()) if isinstance(container, Mapping) else (*container,)


def _has_items(container: Collection[object], seen: tuple[object, ...]) -> bool:
    items = _items(container)
    return len(items) == len(seen) and (
        all(map(operator.is_, items, seen)) or all(map(_is_same, items, seen))
    )


class _Snapshot:
    """The values of a NumPy array, shared by all the traces that saw them."""

    def __init__(self, array: np.ndarray) -> None:
        self._array, self._layout = array, _layout(array)
        self._bytes = bytearray(self._memory())

    def _memory(self) -> memoryview | bytes:
        array = self._array.T if self._array.flags.fnc else self._array
        return (
            array.data
            if array.flags.c_contiguous and array.dtype.kind in "biufc"
            else array.tobytes()
        )

    def is_unchanged(self) -> bool:
        return _layout(self._array) == self._layout and self._bytes == self._memory()


_snapshots: weakref.WeakValueDictionary[int, _Snapshot] = weakref.WeakValueDictionary()


def _watcher(container: Collection[object]) -> Callable[[], bool]:
    """Tells whether `container` still holds what it holds now."""
    if not isinstance(container, np.ndarray):
        return functools.partial(_has_items, container, _items(container))
    array = container.view(np.ndarray) if type(container) is not np.ndarray else container
    snapshot = _snapshots.get(id(array))
    if snapshot is None or not snapshot.is_unchanged():
        snapshot = _snapshots[id(array)] = _Snapshot(array)
    return snapshot.is_unchanged


def _can_change(container: object) -> bool:
    if not isinstance(container, np.ndarray):
        return not isinstance(container, (tuple, frozenset))
    if not is_large(container):
        return True  # comparing is cheap, and a read-only flag can be lifted
    while isinstance(container, np.ndarray) and not container.flags.writeable:
        container = container.base
    if isinstance(container, (bytes, memoryview, mmap.mmap)):
        return not memoryview(container).readonly
    return container is not None


class Guarded(NamedTuple):
    """`program` takes the `captures` first: tracers, and NumPy arrays to pass at each call."""

    program: Program
    captures: list[Array | np.ndarray]
    guards: Guards


def trace_guarded(
    call: FlatFunction, record: Callable[[], tuple[Program, list[Array]]], borrow: bool = False
) -> Guarded:
    """Run `record`, which stages `call`. With `borrow`, large arrays become inputs if they can."""

    def survey(hints: Hints) -> Survey:
        return Survey(call.function, call.static, static_parts(call.in_tree), hints)

    before = survey(Hints())
    changeable = {key: x for key, x in before.contents.items() if _can_change(x)}
    was_unchanged = {key: _watcher(x) for key, x in changeable.items() if not is_large(x)}
    with Lender(before, list(filter(is_large, changeable.values())) if borrow else []) as lender:
        program, captures = record()
    after = survey(Hints.of(program))

    # What the trace itself changes, such as a count of calls, says nothing of the next call.
    references = []
    for key, (read, value) in after.references.items():
        earlier = before.references.get(key, (read, value))[1]
        filled_in = (earlier is None or earlier is MISSING) and not isinstance(value, Tracer)
        if filled_in or _is_same(value, earlier):
            references.append((read, value))
    passed = [lender.source_of(x) if isinstance(x, Borrowed) else x for x in captures]
    live = {id(x): x for x in passed if isinstance(x, np.ndarray)}
    references += [(functools.partial(_layout, x), _layout(x)) for x in live.values()]
    watched = [
        x
        for key, x in after.contents.items()
        if key not in live and _can_change(x) and (key not in was_unchanged or was_unchanged[key]())
    ]
    guards = Guards(references, list(map(_watcher, watched)), list(filter(is_large, watched)))
    return Guarded(program, passed, guards)
