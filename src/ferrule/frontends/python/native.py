"""Calling code that is not converted, and taking over the arrays and objects that it makes."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from ferrule import Array
from ferrule.frontends.python.arrays import View, fresh, lifted
from ferrule.frontends.python.entry import sealed
from ferrule.frontends.python.matrices import like_operands
from ferrule.frontends.python.state import Unusable, this_run
from ferrule.frontends.python.values import (
    concrete,
    leaves,
    mapped,
    on_mixed,
    plain,
    tuple_like,
    views_in,
)
from ferrule.tree_util import tree_leaves

Keywords: TypeAlias = Mapping[str, Any]
_ATOMS = (type(None), str, bytes, range, type, Unusable, int, float, complex, np.generic)


def _references(holder: Any, key: object) -> int:
    return sys.getrefcount(holder[key])


_ALONE = _references([object()], 0)


class Adoption:
    """Makes what a call returns the function's own, as far as nothing else refers to it.

    `lent` has the views that the call was given, each with the array that stood for it. The results
    of an `is_trusted` call are new, unless they share memory with one of those.
    """

    def __init__(
        self, lent: Sequence[tuple[View, np.ndarray]] = (), is_trusted: bool = False
    ) -> None:
        self.lent, self.is_trusted, self.is_ordered = lent, is_trusted, True

    def of(self, holder: Any, key: object = 0) -> Any:
        """For `holder[key]`, to which the caller must have no other reference."""
        is_alone = _references(holder, key) == _ALONE
        value = holder[key]
        if isinstance(value, _ATOMS):
            return value
        if type(value) is np.ndarray:
            return self._array(value, is_alone)
        if not is_alone and not (self.is_trusted and isinstance(value, (Array, tuple, list))):
            return value
        if isinstance(value, Array):
            return fresh(value, self.is_ordered)
        if isinstance(value, tuple):
            return tuple_like(value, [self.of(value, place) for place in range(len(value))])
        if isinstance(value, (list, dict)):
            for part in list(value) if isinstance(value, dict) else range(len(value)):
                value[part] = self.of(value, part)
        return value if isinstance(value, View) else this_run().made(value)

    def _array(self, value: np.ndarray, is_alone: bool) -> object:
        shared = [(view, array) for view, array in self.lent if np.may_share_memory(value, array)]
        if shared:
            same = [view for view, array in shared if array is value]
            return same[0] if same else fresh(value, False, [view for view, _ in shared])
        if value.base is not None:  # one reference to that is the view's
            is_alone &= getattr(value.base, "base", ...) is None
            is_alone &= _references([value.base], 0) == _ALONE + 1
        return fresh(value, self.is_ordered) if is_alone or self.is_trusted else value


def adopted(holder: list[Any]) -> Any:
    """The one item of `holder`, which was made just now."""
    return Adoption().of(holder)


def on_values(
    function: Callable[..., Any], args: Sequence[object], kwargs: Keywords, is_numpys: bool = False
) -> Any:
    """Call `function` now, on NumPy's arrays. It raises if a value depends on an argument."""
    lent: dict[int, tuple[View, np.ndarray]] = {}

    def leaf(x: object) -> object:
        if not isinstance(x := lifted(x), View):
            return concrete(sealed(x, gives_numpy=True))
        if id(x) not in lent:
            values = np.asarray(x.read())
            # NumPy's ways to write to an array are known. Other code gets a copy to write to.
            lent[id(x)] = x, values.view() if is_numpys else values.copy("K")
            lent[id(x)][1].setflags(write=not is_numpys)
        return lent[id(x)][1]

    args, kwargs = mapped(leaf, (args, dict(kwargs)))
    holder = [function(*args, **kwargs)]
    for view, array in () if is_numpys else lent.values():
        if array.tobytes() != np.asarray(view.read()).tobytes():
            view.write((...,), array.copy())
    adoption = Adoption(list(lent.values()), is_numpys)
    adoption.is_ordered = all(view.is_ordered or not view.steps for view, _ in lent.values())
    adoption.is_ordered &= all(view.buffer.is_ordered for view, _ in lent.values())
    return adoption.of(holder)


def on_tracers(
    function: Callable[..., Any],
    args: Sequence[object],
    kwargs: Keywords,
    is_ordered: bool = True,
    once: bool = False,
) -> Any:
    """Call one of Ferrule's own functions: for each type that its numbers may have, or `once`."""
    this_run().count_operation()
    adoption = Adoption(is_trusted=True)
    adoption.is_ordered = is_ordered and all(v.is_ordered for v in views_in((args, dict(kwargs))))
    args, kwargs = plain(mapped(sealed, (args, dict(kwargs))), traced=True)
    result = adoption.of([function(*args, **kwargs) if once else on_mixed(function, args, kwargs)])
    if isinstance(result, Mapping) and not isinstance(result, dict):  # a solver's
        for field in tree_leaves(result):
            if isinstance(view := fresh(field, False), View):
                this_run().cells.setdefault((id(field), View), view)
    operands = leaves([args, getattr(function, "__self__", None)])
    return like_operands(result, getattr(function, "__name__", ""), operands)
