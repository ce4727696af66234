"""Saying how a value differs from the one that a trace saw, without running any of its code."""

from __future__ import annotations

import enum
import os
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType

import numpy as np

from ferrule.core.array import Array
from ferrule.jitting.keys import attributes, exactly
from ferrule.jitting.readers import MISSING, SCALARS

_VALUES = (int, float, complex, str, bytes, np.generic, np.dtype, MethodType, BuiltinMethodType)
_SHOWN = (*SCALARS, np.dtype, enum.Enum, range, type)
_DEEPEST = 4
_MOST_LISTED = 3


def is_same(value: object, seen: object) -> bool:
    """Whether `value` is `seen` in all but identity, as when a notebook's cell is run again."""
    if value is seen or type(value) is not type(seen):
        return value is seen
    if isinstance(value, tuple) and isinstance(seen, tuple):
        return len(value) == len(seen) and all(map(is_same, value, seen))
    if isinstance(value, (float, complex, np.inexact)):
        return exactly(value) == exactly(seen)
    return isinstance(value, _VALUES) and bool(value == seen)


def is_environment(identity: int) -> bool:
    """Whether this is the id of what holds the environment, whose values do not belong in a log."""
    return identity in map(id, (os.environ, *vars(os.environ).values()))


def listed(changes: Sequence[str]) -> str:
    more = len(changes) - _MOST_LISTED
    return "; ".join(changes[:_MOST_LISTED]) + (f"; and {more} more" if more > 0 else "")


def replaced(name: str, old: object, new: object) -> str:
    """Such as "cfg.dt was 0.1 and is 0.2", for two values that are known to differ."""
    return next(_differences(name, old, new, _DEEPEST), f"{name} is another {type(new).__name__}")


def refilled(name: str, items: tuple[object, ...], container: object) -> str:
    """For a container that held `items`: in a mapping, its keys and then its values."""
    half, old = len(items) // 2, list(items)
    if isinstance(container, Mapping):
        found = _differences(name, dict(zip(old, old[half:], strict=False)), dict(container), 2)
    else:
        found = _differences(name, old, list(container), 2) if type(container) is list else iter(())
    return next(found, f"the contents of {name} have changed")


def _differences(name: str, old: object, new: object, depth: int) -> Iterator[str]:
    if is_same(new, old):
        return
    if (before := _shown(old)) != (after := _shown(new)):
        yield f"{name} was {before} and is {after}"
    elif depth and (parts := _parts(new)):
        earlier = _parts(old)
        for step in earlier | parts:
            pair = earlier.get(step, MISSING), parts.get(step, MISSING)
            yield from _differences(name + step, *pair, depth - 1)
    elif not isinstance(new, (dict, list, *_SHOWN)):
        yield f"{name} is another {'array' if isinstance(new, np.ndarray) else type(new).__name__}"


def _parts(value: object) -> dict[str, object]:
    if isinstance(value, dict):
        return {f"[{_shown(key)}]": x for key, x in dict.items(value)}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return {f".{name}": x for name, x in zip(value._fields, value, strict=False)}
    if isinstance(value, (tuple, list)):
        return {f"[{n}]": x for n, x in enumerate(value)}
    if isinstance(value, (Array, FunctionType, ModuleType, *_SHOWN)):
        return {}
    return {f".{name}": x for name, x in attributes(value).items()}


def _shown(value: object) -> str:
    if value is MISSING:
        return "absent"
    if isinstance(value, (np.ndarray, Array)):
        return f"{value.dtype}[{', '.join(map(str, value.shape))}]"
    if isinstance(value, FunctionType):
        return f"the function {value.__name__}"
    if type(value) is tuple and all(isinstance(x, _SHOWN) for x in value):
        return reprlib.repr(value)
    return reprlib.repr(value) if isinstance(value, _SHOWN) else f"a {type(value).__name__}"
