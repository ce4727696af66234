"""Reading what an object holds without running any of its code, now and again at each call."""

from __future__ import annotations

import array
import collections
import functools
import gc
import inspect
import operator
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from itertools import chain, islice
from types import FunctionType, MappingProxyType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ferrule.core.array import Array
from ferrule.core.primitive import Builtin
from ferrule.core.program import Program
from ferrule.jitting.bytecode import Step
from ferrule.jitting.keys import attributes, instance_dict

Reader: TypeAlias = Callable[[], object]

MISSING = object()
SCALARS = (int, float, complex, str, bytes, type(None), np.number, np.bool_)
ATOMS = (*SCALARS, np.dtype, Array, Builtin, Program)  # nothing in these can change
CONTAINERS: tuple[type[Any], ...] = (
    *(dict, MappingProxyType, list, tuple, set, frozenset, collections.deque),
    *(bytearray, array.array, type({}.keys()), type({}.values()), type({}.items())),
)
_FIXED_PACKAGES = {"ferrule", "numpy", "scipy", *sys.stdlib_module_names}
_ARRAY_LAYOUT = {"shape", "ndim", "size", "dtype", "itemsize", "nbytes"}
_shape_and_dtype = operator.attrgetter("shape", "dtype")
_BINDING = (FunctionType, staticmethod, classmethod, MemberDescriptorType)

# How far to look into a library's object: to the options of a pipeline's stage, and to the
# columns of a data frame. Further in, there is mostly the library's own bookkeeping.
_DEEPEST_SCALAR, _DEEPEST_ARRAY, _MOST_LINKS = 4, 7, 1000


def is_ours(value: object) -> bool:
    return str(type(value).__module__).startswith("ferrule.")


def is_fixed(value: object) -> bool:
    """Whether it is a module whose attributes nobody rebinds."""
    return isinstance(value, ModuleType) and value.__name__.partition(".")[0] in _FIXED_PACKAGES


def reader_of(owner: Any, step: Step) -> Reader | None:
    """What takes `step` from `owner`; None if that would run code, or cannot be told."""
    kind, key = type(owner), step.key
    if step.kind == "attribute":
        is_plain = _is_plain_attribute(owner, str(key))
        return functools.partial(getattr, owner, key, MISSING) if is_plain else None
    if step.kind == "layout":
        is_array = kind is np.ndarray or isinstance(owner, Array)
        return functools.partial(_shape_and_dtype, owner) if is_array else None
    if step.kind == "length":
        is_plain = kind in CONTAINERS or kind is np.ndarray or isinstance(owner, Array)
        return owner.__len__ if is_plain and getattr(owner, "shape", None) != () else None
    if isinstance(owner, dict) and (kind.__getitem__, kind.get) == (dict.__getitem__, dict.get):
        is_plain = step.kind == "get" or key in owner or not hasattr(kind, "__missing__")
        return functools.partial(owner.get, key, MISSING) if is_plain else None
    if step.kind == "item" and (kind in (list, tuple) or kind is np.ndarray):
        index = key if isinstance(key, tuple) and kind is np.ndarray else (key,)
        shape = owner.shape if kind is np.ndarray else (len(owner),)
        if len(index) == len(shape) and all(map(_is_within, index, shape)):
            return functools.partial(operator.getitem, owner, key)
    return None


def _is_within(index: object, size: int) -> bool:
    return type(index) is int and -size <= index < size


def _is_plain_attribute(owner: object, name: str) -> bool:
    kind = type(owner)
    if isinstance(owner, (np.ndarray, Array)) and name in _ARRAY_LAYOUT:
        return True
    if isinstance(owner, tuple) and name in getattr(kind, "_fields", ()):
        return True
    found = inspect.getattr_static(owner, name, MISSING)
    if found is MISSING:
        has_hook = any("__getattr__" in instance_dict(x) for x in (owner, *kind.__mro__))
        is_usual = isinstance(owner, (type, ModuleType, threading.local))
        return not has_hook and (is_usual or not _redirects(kind))
    is_held = not isinstance(owner, type) and name in instance_dict(owner)
    return is_held or not hasattr(type(found), "__get__") or isinstance(found, _BINDING)


def _redirects(kind: type) -> bool:
    """Whether it may look for attributes elsewhere, as a proxy does."""
    return kind.__module__ != "types" and kind.__getattribute__ is not object.__getattribute__


def getter_of(owner: object, step: Step) -> object:
    """The function that computes this attribute, if it is a property."""
    found = step.kind == "attribute" and inspect.getattr_static(type(owner), str(step.key), None)
    if isinstance(found, functools.cached_property):
        return found.func
    return found.fget if isinstance(found, property) else None


def target_reader(value: object) -> Reader | None:
    """For an object that only leads to another."""
    if isinstance(value, ContextVar):
        return functools.partial(value.get, MISSING)
    if type(value) in weakref.ProxyTypes:
        return weakref.ref(value.__repr__.__self__)  # type: ignore[attr-defined]
    if isinstance(value, np.void):  # a record is a view of its array
        return functools.partial(getattr, value, "base")
    if isinstance(value, memoryview):
        return functools.partial(getattr, value, "obj", None)
    return value if isinstance(value, weakref.ref) else None


class Link(NamedTuple):
    """`reader` gives `part` of `owner`, or tells that `owner` still holds it."""

    owner: object
    key: Hashable
    reader: Reader
    part: object


def library_state(root: object, is_leaf: Callable[[object], bool]) -> Iterator[Link]:
    """The links from a library's object to the numbers, arrays and other leaves that it holds.

    Its code is not surveyed, so any of those may be read.
    """
    found: dict[int, Link | None] = {id(root): None}  # each part's link, until it is given
    level, allowance = [root], _MOST_LINKS
    for depth in range(1, _DEEPEST_ARRAY + 1):
        links = list(islice(chain.from_iterable(map(_links, level)), allowance))
        allowance -= len(links)
        level = []
        for link in links:
            part = link.part
            is_scalar = isinstance(part, SCALARS) or (isinstance(part, (dict, list)) and not part)
            if depth <= _DEEPEST_SCALAR if is_scalar else is_leaf(part):
                step: Link | None = link
                while step is not None:
                    yield step
                    owner = id(step.owner)
                    step, found[owner] = found[owner], None
            elif id(part) not in found and not isinstance(part, (*ATOMS, type, ModuleType)):
                found[id(part)] = link
                level.append(part)


def _links(owner: object) -> Iterator[Link]:
    if isinstance(owner, (dict, list, tuple)):
        keys = owner if isinstance(owner, dict) else range(len(owner))
        for key in list(islice(keys, _MOST_LINKS)):
            if reader := reader_of(owner, step := Step("item", key)):
                yield Link(owner, step, reader, reader())
    held = attributes(owner)
    for name, part in held.items():
        if not name.startswith("__"):
            reader = functools.partial(getattr, owner, name, MISSING)
            yield Link(owner, Step("attribute", name), reader, part)
    named = {*map(id, held.values()), id(instance_dict(owner))}
    # The fields of a class that is written in C.
    for part in () if isinstance(owner, (dict, list, tuple)) else gc.get_referents(owner):
        if id(part) not in named and not isinstance(part, SCALARS):
            yield Link(owner, id(part), functools.partial(_holds, owner, part), part)


def _holds(owner: object, part: object) -> bool:
    return id(part) in map(id, gc.get_referents(owner))
