"""Python objects that a forward pass keeps for a backward pass, such as a factorisation.

Programs hold only arrays, so they pass an integer ticket for the object. The table of tickets is
weak. An object is held by the run of compiled code that made it, and afterwards by whichever of
that run's results contain its ticket; made eagerly, it is held by the ticket's own array.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Hashable, Iterable
from contextvars import ContextVar
from typing import Any

import numpy as np

from ferrule.core.array import Array, HostArray
from ferrule.core.types import INDEX


class _Kept:
    __slots__ = ("__weakref__", "value")

    def __init__(self, value: Any) -> None:
        self.value = value


# Far from the integers that programs compute with, so that none of those holds an object by chance.
_FIRST_TICKET = 0x4B45_5054 << 32
_tickets = itertools.count(_FIRST_TICKET)
_table: weakref.WeakValueDictionary[int, _Kept] = weakref.WeakValueDictionary()


class Keeper:
    """Holds what is kept during one run of compiled code."""

    __slots__ = ("held", "used")

    def __init__(self) -> None:
        self.held: dict[int, _Kept] = {}
        self.used: dict[Hashable, set[int]] = {}

    def hand_over(self, arrays: Iterable[np.ndarray]) -> None:
        """Leave each object to those of `arrays` that contain its ticket, and drop the rest."""
        if self.held:
            for array in arrays:
                if array.dtype == INDEX:
                    self.share_with(array, array)
            self.held.clear()

    def share_with(self, holder: object, values: np.ndarray) -> None:
        """Keep the objects whose tickets are among `values` for as long as `holder` lives."""
        held = self.held.copy()
        if found := values[np.isin(values, list(held))].tolist():
            _hold(holder, [held[ticket] for ticket in found])


current_keeper: ContextVar[Keeper | None] = ContextVar("current_keeper", default=None)


def _hold(holder: object, objects: list[_Kept]) -> None:
    weakref.finalize(holder, objects.clear)


def holders(array: np.ndarray) -> list[object]:
    """What keeps alive the objects whose tickets are in `array`."""
    if array.dtype != INDEX:
        return []
    return [_table.get(ticket) for ticket in array[array >= _FIRST_TICKET].tolist()]


def begin_forward_pass(site: Hashable) -> None:
    """Drop what this `site` kept for backward passes that have run, as in a loop of gradients."""
    if (keeper := current_keeper.get()) is not None:
        for ticket in keeper.used.pop(site, ()):
            keeper.held.pop(ticket, None)


def keep(value: Any) -> Array:
    """A ticket for `value`."""
    ticket, kept = next(_tickets), _Kept(value)
    _table[ticket] = kept
    array = np.array(ticket, INDEX)
    _hold(array, [kept])
    if (keeper := current_keeper.get()) is not None:
        keeper.held[ticket] = kept
    return HostArray(array)


def fetch(ticket: int, site: Hashable) -> Any:
    """The value that `site` kept, or None if it is gone."""
    kept = _table.get(ticket)
    if (keeper := current_keeper.get()) is not None and ticket in keeper.held:
        keeper.used.setdefault(site, set()).add(ticket)
    return None if kept is None else kept.value
