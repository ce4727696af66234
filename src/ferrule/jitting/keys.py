"""Cache keys that tell apart all that a trace could: 2 from 2.0, and a dict's order.

Python's `==` is too coarse for that. An object that is compared by identity stands for itself
here, and `guards` watches what it holds.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator, Mapping
from decimal import Decimal
from enum import Enum
from types import FunctionType, MemberDescriptorType, SimpleNamespace
from typing import Any

import numpy as np

from ferrule.core.array import HostArray
from ferrule.tree_util import PyTreeDef

_PLAIN = frozenset([str, bytes, type(None), type])
_SPELLED = (float, complex, np.inexact, Decimal, range)


def exactly(value: object, enclosing: tuple[int, ...] = ()) -> Hashable:
    """Equal for two values only if their types and contents are the same throughout."""
    kind: Any = type(value)
    if kind in _PLAIN:
        return value
    if kind is int or kind is bool or isinstance(value, Enum):
        return kind, value
    if isinstance(value, _SPELLED):
        return kind, repr(value)
    if kind.__eq__ is object.__eq__ and kind.__hash__ is not None:
        return value
    if id(value) in enclosing:
        return enclosing.index(id(value))
    enclosing = (*enclosing, id(value))
    if isinstance(value, (np.ndarray, HostArray)):
        values = np.asarray(value)
        return kind, values.shape, values.dtype, values.tobytes()
    parts: list[object] = list(attributes(value).items())
    if isinstance(value, Mapping):
        parts += value.items()
    elif isinstance(value, (tuple, list, set, frozenset)):
        parts += value
    elif not (parts and isinstance(kind.__eq__, FunctionType)) and kind is not SimpleNamespace:
        # It may hold more than its attributes show, as a dtype or a bound method does.
        return kind, _ByEquality(value), *(exactly(part, enclosing) for part in parts)
    return kind, *(exactly(part, enclosing) for part in parts)


def attributes(value: object) -> dict[str, object]:
    """What an instance holds in its `__dict__` and its slots."""
    found = dict(instance_dict(value))
    for cls in type(value).__mro__:
        for name, slot in vars(cls).items() if "__slots__" in vars(cls) else ():
            if isinstance(slot, MemberDescriptorType):
                with contextlib.suppress(AttributeError):  # the slot is empty
                    found[name] = slot.__get__(value)
    return found


def instance_dict(value: object) -> Mapping[str, object]:
    """`vars(value)`, without asking a `__getattribute__` of its own."""
    try:
        return object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else {}
    except AttributeError:  # a class that is written in C may hide it
        return {}


class _ByEquality:
    """Lets a value serve in a key whether or not it has a hash."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return hash(self.value if isinstance(self.value, Hashable) else type(self.value))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByEquality) and (
            self.value is other.value or bool(self.value == other.value)
        )


class StaticKeys:
    """The keys of one function's static arguments.

    An object that a trace was made with stands for itself from then on, since guards watch what
    the trace read of it. So its other attributes may change, and need no look at each call.
    """

    def __init__(self) -> None:
        self._watched: dict[int, object] = {}

    def of(self, static: Mapping[int | str, object]) -> Hashable:
        return tuple(
            [
                (place, None, id(x)) if id(x) in self._watched else (place, exactly(x))
                for place, x in static.items()
            ]
        )

    def adopt(self, static: Mapping[int | str, object]) -> Hashable:
        """The key of these arguments, now that a trace has been made with them."""
        self._watched |= {id(x): x for x in static.values() if attributes(x)}
        return self.of(static)


def _nodes(tree: PyTreeDef) -> list[tuple[Any, ...]]:
    """optree shows the order of a dict only in its pickled state, with a record for each node."""
    state: Any = tree.__getstate__()
    return state[0]


def structure_key(tree: PyTreeDef) -> Hashable:
    """`tree`, with each dict's keys in their own order and all static data `exactly`."""
    key: list[Hashable] = []
    for kind, arity, data, _, cls, _, _, order in _nodes(tree):
        key += kind, arity
        if order is not None:
            key += order if _PLAIN.issuperset(map(type, order)) else map(exactly, order)
            if type(data) is tuple:  # a defaultdict's factory, and its keys
                key.append(data[0])
        elif data is not None or cls is not None:
            key += cls, exactly(data)
    return tuple(key)


def static_parts(tree: PyTreeDef) -> Iterator[object]:
    """The classes of the containers in `tree`, and their static data."""
    for _, _, data, _, cls, _, _, order in _nodes(tree):
        yield from (data, cls) if order is None else order
