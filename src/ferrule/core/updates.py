"""Catching an update in place that would be lost.

`x *= 2` makes a new array and rebinds `x`, which JAX programs rely on. NumPy would also change
every other name for that memory. If the new array dies unused, and the old one is an argument or is
read afterwards, the user meant NumPy's update, and going on would give a wrong result.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from types import FrameType
from typing import NamedTuple, Protocol

from ferrule.core.liveness import Fate, fate_of
from ferrule.core.source import Source, current_source
from ferrule.core.types import ShapedArray

# The updates whose results are unused so far. While there are none, nothing need be noted.
unused_updates: set[weakref.ref[Update]] = set()


class Storage:
    """Stands for the memory that an array and its views would share in NumPy."""

    __slots__ = ("__weakref__", "is_argument", "updates")

    def __init__(self) -> None:
        self.is_argument = False
        self.updates: list[Update] = []


class Update:
    """An augmented assignment at `source`, to an array in `storage`."""

    def __init__(self, source: Source, operator: str, storage: Storage, fate: Fate) -> None:
        self.source, self.operator = source, operator
        self.storage = weakref.ref(storage)
        # A result that is passed on may be dropped on purpose, as in `q, _ = leapfrog(q, p)`.
        self.of_argument = storage.is_argument and fate != "live"
        self.read_at: Source | None = None
        self.result: Callable[[], _Result | None] = lambda: None
        self._entry = weakref.ref(self, unused_updates.discard)
        unused_updates.add(self._entry)
        storage.updates.append(self)

    @property
    def is_unused(self) -> bool:
        return self._entry in unused_updates

    def forget(self) -> None:
        if self.is_unused:
            unused_updates.discard(self._entry)
            if (storage := self.storage()) is not None:
                storage.updates = [update for update in storage.updates if update is not self]

    def require_kept(self) -> None:
        """Raise if the result is gone unused, while the old array still matters."""
        if not self.is_unused or self.result() is not None:
            return
        if self.read_at is not None:
            old = f"{self.read_at} reads the old values"
        elif self.of_argument:
            old = f"the old array is an argument of the function called at {current_source()}"
        else:
            return
        self.forget()
        raise RuntimeError(
            f"{self.source}: this {self.operator} is lost: nothing uses its result, and {old}. "
            "Arrays are immutable, so it only gives the name a new array. Use or return that, or "
            "update part of an array with x = x.at[index].set(...)."
        )


class _Result:
    """Lives as long as the result of `update`, or one that further updates made of it."""

    def __init__(self, update: Update) -> None:
        self.update, update.result = update, weakref.ref(self)


class History(NamedTuple):
    """The augmented assignments that led to an array, and the memory that NumPy would update."""

    lines: frozenset[Source]
    results: tuple[_Result, ...]
    origin: Callable[[], Storage | None]


class Tracked(Protocol):
    """An `Array`, which has the last two attributes only once they are needed."""

    type: ShapedArray
    _history: History
    _storage: Storage


_NO_HISTORY = History(frozenset(), (), lambda: None)


def storage_of(x: Tracked) -> Storage:
    storage = getattr(x, "_storage", None)
    if storage is None:
        storage = x._storage = Storage()
    return storage


def mark_view(view: Tracked, base: Tracked) -> None:
    if view.type.shape:  # NumPy's scalars are copies
        view._storage = storage_of(base)


def detach_history(x: Tracked) -> History:
    """Take the history off `x`, so that updating it does not count as using it."""
    history, x._history = getattr(x, "_history", _NO_HISTORY), _NO_HISTORY
    return history


def record_update(old: Tracked, new: Tracked, operator: str, frame: FrameType) -> Update | None:
    """Note the augmented assignment that `frame` is making."""
    source = Source(frame.f_code.co_filename, frame.f_lineno)
    fate, history = fate_of(frame.f_code, frame.f_lasti), getattr(old, "_history", _NO_HISTORY)
    origin = history.origin() or storage_of(old)
    results = tuple(r for r in history.results if r.update.is_unused and r.update.storage())
    update = None
    # A line that feeds itself, as `x += v` in a loop does, need not use its last result.
    if fate != "carried" and source not in history.lines:
        update = Update(source, operator, origin if fate == "dead" else storage_of(old), fate)
        results += () if fate == "dead" else (_Result(update),)
    new._history = History(history.lines | {source}, results, weakref.ref(origin))
    return update


def note_uses(values: Iterable[object]) -> None:
    """Call this with what is about to be read, if there are `unused_updates`."""
    for x in values:
        for result in getattr(x, "_history", _NO_HISTORY).results:
            result.update.forget()
        if (storage := getattr(x, "_storage", None)) is not None:
            for update in storage.updates:
                update.read_at = update.read_at or current_source()
                update.require_kept()
