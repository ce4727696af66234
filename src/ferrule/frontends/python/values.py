"""Passing values out of a converted function, to code that knows nothing of views and rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ferrule import Array
from ferrule.extend import Dim
from ferrule.frontends.python import mixed
from ferrule.frontends.python.arrays import View, lifted
from ferrule.frontends.python.lists import has_rows, rows_of
from ferrule.frontends.python.state import DRAW_FIRST, Unusable, this_run

GENERATORS = (np.random.Generator, np.random.RandomState)


def names_in(text: str) -> frozenset[str]:
    return frozenset(text.split())


def leaves(value: object) -> Iterator[Any]:
    """Inside tuples, lists, dicts and slices. A list with rows is a leaf."""
    if isinstance(value, (tuple, list)) and not has_rows(value):
        for item in value:
            yield from leaves(item)
    elif type(value) is dict:
        yield from leaves(list(value.values()))
    elif isinstance(value, slice):
        yield from (value.start, value.stop, value.step)
    else:
        yield value


def mapped(function: Callable[[Any], object], value: Any) -> Any:
    """`value` with `function` of each of its leaves."""
    if isinstance(value, tuple):
        return tuple_like(value, [mapped(function, item) for item in value])
    if isinstance(value, list) and not has_rows(value):
        return [mapped(function, item) for item in value]
    if type(value) is dict:
        return {key: mapped(function, item) for key, item in value.items()}
    if isinstance(value, slice):
        return slice(function(value.start), function(value.stop), function(value.step))
    return function(value)


def tuple_like(old: Any, items: list[object]) -> Any:
    if all(new is item for new, item in zip(items, old, strict=True)):
        return old
    if type(old) is tuple:
        return tuple(items)
    new = tuple.__new__(type(old), items)
    getattr(new, "__dict__", {}).update(getattr(old, "__dict__", {}))
    return new


def is_traced(value: object) -> bool:
    """Whether any of it is for Ferrule to compute with, and not NumPy or Python."""
    return any(map(_is_traced, leaves(value)))


def _is_traced(leaf: object) -> bool:
    if isinstance(leaf, View):
        return leaf.is_traced
    is_ours = type(leaf).__module__.startswith("ferrule.scipy")  # a sparse array or a spline
    return is_ours or isinstance(leaf, (Array, Dim)) or has_rows(leaf)


def views_in(value: object) -> list[View]:
    return [view for view in map(lifted, leaves(value)) if isinstance(view, View)]


def plain(value: Any, traced: bool = False) -> Any:
    """With the present values of each array, as an `Array` if `traced` and if it can be one."""

    def leaf(x: object) -> object:
        if isinstance(x := lifted(x), View):
            return x.read(traced and x.dtype.kind in "biufc")
        if isinstance(x, Unusable):
            x.refuse()
        return rows_of(x).as_array() if isinstance(x, list) else x

    return mapped(leaf, value)


def concrete(value: Any) -> Any:
    """With NumPy's and Python's own values only. It raises for what depends on an argument."""

    def leaf(x: object) -> object:
        if isinstance(x, Array) and mixed.is_mixed(x):
            cases = mixed.cases_of(x)
            return mixed.as_python(np.asarray(x), list(cases), [c.holds for c in cases.values()])
        if isinstance(x, Array):
            return as_python(np.asarray(x), x.weak)
        if isinstance(x, GENERATORS):  # a library may draw from it
            this_run().require_own(this_run().require_current(x), "a random draw", DRAW_FIRST)
        return x.__index__() if isinstance(x, Dim) else x

    return mapped(leaf, plain(value))


def on_mixed(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call one of NumPy's functions, for each type that its plain arguments may have."""

    def matters(x: object) -> bool:
        """Python's float and NumPy's differ to a function only beside a narrower dtype."""
        dtypes = {type.dtype for type in mixed.cases_of(x)} if mixed.is_mixed(x) else set()
        return len(dtypes) > 1 or (bool(dtypes) and has_narrow)

    def call(*numbers: object) -> object:
        following = iter(numbers)
        new = mapped(lambda x: next(following) if matters(x) else x, given)
        return function(*new[0], **new[1])

    given = list(args), dict(kwargs)
    arrays = (x for x in leaves(given) if isinstance(x, (Array, np.generic)))
    has_narrow = any(x.dtype not in (bool, int, float, complex) for x in arrays)
    return mixed.by_types(call, list(filter(matters, leaves(given))))


def as_python(values: np.ndarray, weak: bool) -> object:
    return values.item() if weak else values if values.shape else values[()]
