"""Tracing for a cache: a program, and the conditions under which a later call may reuse it."""

from __future__ import annotations

import contextlib
import copy
import functools
import mmap
import operator
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ferrule.arguments import FlatFunction
from ferrule.core.array import Array
from ferrule.core.program import Program
from ferrule.core.trace import Tracer
from ferrule.jitting.borrowing import Lender, is_large, leads_to
from ferrule.jitting.bytecode import Step
from ferrule.jitting.changes import is_environment, is_same, refilled, replaced
from ferrule.jitting.hints import Hints
from ferrule.jitting.keys import instance_dict, static_parts
from ferrule.jitting.observer import Observer, current_observer
from ferrule.jitting.readers import MISSING, Reader, reader_of
from ferrule.jitting.survey import Survey
from ferrule.transforms.stage import Borrowed

_Key: TypeAlias = tuple[int, Hashable]  # the id of an object, and what is read of it
References: TypeAlias = dict[_Key, tuple[Reader, object]]

_layout = operator.attrgetter("shape", "strides", "dtype")


class Guards:
    """What a trace may have read from outside its arguments, as it was then."""

    __slots__ = (
        "_contents",
        "_holders",
        "_keys",
        "_large",
        "_names",
        "_parts",
        "_reads",
        "_references",
        "_watched",
    )

    def __init__(
        self, survey: Survey, references: References, contents: Sequence[Collection[object]]
    ) -> None:
        self._references = list(references.values())
        self._contents = list(map(_watcher, contents))
        self._keys, self._watched = list(references), contents
        self._names, self._holders = survey.names, survey.holders
        self._large, self._reads = list(filter(is_large, contents)), survey.reads
        # For each object of which only some parts were read, what those were.
        self._parts: dict[int, list[tuple[Step, object]]] = {key: [] for key in survey.read_in_part}
        for (owner, step), (_, seen) in references.items():
            if owner in self._parts and isinstance(step, Step):
                self._parts[owner].append((step, seen))

    def hold(self) -> bool:
        """Whether all is as it was. This runs on every call."""
        try:
            for read, seen in self._references:
                if read() is not seen and not self._agrees(read(), seen):
                    return False
        except (IndexError, ValueError):  # the item, or the variable, is gone
            return False
        for is_unchanged in self._contents:  # noqa: SIM110
            if not is_unchanged():
                return False
        return True

    def _agrees(self, value: object, seen: object, enclosing: tuple[int, ...] = ()) -> bool:
        """Whether the trace could not have told them apart, as when it read only a shape."""
        if is_same(value, seen):
            return True
        if type(value) is not type(seen) or id(seen) not in self._parts or id(seen) in enclosing:
            return False
        return all(
            (read := reader_of(value, step)) and self._agrees(read(), part, (*enclosing, id(seen)))
            for step, part in self._parts[id(seen)]
        )

    def changes(self) -> list[str]:
        """Each thing that is not as it was, in the user's terms."""
        entries = list(zip(self._keys, self._references, strict=True))
        reached_by = {id(seen): key for key, (_, seen) in reversed(entries)}
        found = []
        for key, (read, seen) in entries:
            try:
                value = read()
            except (IndexError, ValueError):
                value = MISSING
            if not self._agrees(value, seen):
                found.append((key[0], replaced(self._path(key, reached_by), seen, value)))
        for container, is_unchanged in zip(self._watched, self._contents, strict=True):
            if not is_unchanged():
                name = self._path(id(container), reached_by)
                if isinstance(is_unchanged, functools.partial):
                    change = refilled(name, is_unchanged.args[1], container)
                else:
                    change = f"{name} has been changed in place"
                found.append((id(container), change))
        hidden = "an environment variable has changed"
        return list(dict.fromkeys(hidden if is_environment(x) else text for x, text in found))

    def _path(self, key: _Key | int, reached_by: Mapping[int, _Key], depth: int = 8) -> str:
        """Such as "the global grid.dx", for a reference or for the id of an object."""
        if key in self._names or not depth:
            return self._names.get(key, "an object")
        if isinstance(key, int):
            if key in reached_by:
                return self._path(reached_by[key], reached_by, depth - 1)
            if holders := self._holders.get(key):
                return self._path(min(holders), reached_by, depth - 1) + "[...]"
            return "an object"
        owner, step = self._path(key[0], reached_by, depth - 1), key[1]
        kind, name = step if isinstance(step, Step) else ("attribute", step)
        if kind in ("item", "get"):
            return f"{owner}[{name!r}]"
        if kind != "attribute":
            return f"the {'length' if kind == 'length' else 'layout'} of {owner}"
        return f"{owner}.{name}" if isinstance(name, str) else f"a part of {owner}"

    def pass_on(self) -> None:
        """Tell a trace that reuses this one what has been read."""
        if observer := current_observer():
            observer.include(self._reads, self._large)


def _items(container: Collection[object]) -> tuple[object, ...]:
    return (*container, *container.values()) if isinstance(container, Mapping) else (*container,)


def _has_items(container: Collection[object], seen: tuple[object, ...]) -> bool:
    items = _items(container)
    return len(items) == len(seen) and (
        all(map(operator.is_, items, seen)) or all(map(is_same, items, seen))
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
    # A broadcast, or a sliding window, is larger than the memory that it shows.
    array = np.asarray(min(_bases(container), key=lambda x: x.nbytes))
    snapshot = _snapshots.get(id(array))
    if snapshot is None or not snapshot.is_unchanged():
        snapshot = _snapshots[id(array)] = _Snapshot(array)
    return snapshot.is_unchanged


def _can_change(container: object) -> bool:
    if not isinstance(container, np.ndarray):
        return not isinstance(container, (tuple, frozenset))
    *_, owner = _bases(container)  # an array's own read-only flag can be lifted
    return not (isinstance(owner.base, (bytes, mmap.mmap)) and memoryview(owner.base).readonly)


def _bases(array: np.ndarray) -> Iterator[np.ndarray]:
    """`array`, and those that it is a view of."""
    link: object = array
    while link is not None:
        if isinstance(link, np.ndarray):
            yield link
        link = link.base if isinstance(link, np.ndarray) else instance_dict(link).get("base")


class Guarded(NamedTuple):
    """`program` takes the `captures` first: tracers, and NumPy arrays to pass at each call."""

    program: Program
    captures: list[Array | np.ndarray]
    guards: Guards


def trace_guarded(
    call: FlatFunction,
    record: Callable[[], tuple[Program, list[Array]]],
    again: bool,
    borrow: bool = False,
) -> Guarded:
    """Run `record`, which stages `call`; `again` if the guards of an earlier trace have failed.

    With `borrow`, large arrays become inputs if they can.
    """
    survey = functools.partial(Survey, call.function, call.static, list(static_parts(call.in_tree)))
    before = survey(Hints())
    earlier = {
        key: (_watcher(x), copy.copy(x) if type(x) in (dict, list) else ())
        for key, x in before.contents.items()
        if not isinstance(x, (np.ndarray, tuple))
    }
    large = [x for x in before.contents.values() if is_large(x) and _can_change(x)]
    lender = Lender(large if borrow else [])
    observer = Observer(before.objects, leads_to(lender.arrays, before.holders))
    # An observer slows tracing several times over, so use one only where the survey is too coarse.
    is_observed = again or large or before.has_lost_track
    with lender, observer if is_observed else contextlib.nullcontext():
        program, captures = record()
    after = survey(Hints.of(program), observer if observer.is_complete else None)

    # What the trace itself changes, such as a timer, says nothing of the next call.
    references = _unchanged_references(after.references, before.references)
    contents = {key: x for key, x in after.contents.items() if _can_change(x)}
    for key, (is_unchanged, items) in earlier.items():
        if key in contents and not is_unchanged():
            references |= _unchanged_items(contents.pop(key), items)

    passed: list[Array | np.ndarray] = list(captures)
    for place, x in enumerate(captures):
        if isinstance(x, Borrowed):
            array, passed[place] = lender.settle(x, observer.arrays_read | after.unobserved)
            contents[id(array)] = array
            if isinstance(passed[place], np.ndarray):
                references[id(array), Step("layout", "in memory")] = (
                    functools.partial(_layout, array),
                    _layout(array),
                )
                del contents[id(array)]
    return Guarded(program, passed, Guards(after, references, list(contents.values())))


def _unchanged_references(now: References, earlier: References) -> References:
    """The references that tracing left alone, or only filled in, as with a lazy attribute."""
    found: References = {}
    for key, (read, value) in now.items():
        seen = earlier[key][1] if key in earlier else value
        is_filled_in = (seen is None or seen is MISSING) and not isinstance(value, Tracer)
        if is_filled_in or is_same(value, seen):
            found[key] = read, value
    return found


def _unchanged_items(table: Collection[object], earlier: Collection[object]) -> References:
    """The items that tracing left alone, in a dict or a list that it changed."""
    found: References = {}
    for key, seen in earlier.items() if isinstance(earlier, dict) else enumerate(earlier):
        read = reader_of(table, step := Step("item", key))
        if read and read() is seen:
            found[id(table), step] = read, seen
    return found
