"""Functions that the program calls back as they are, with NumPy's arrays, when it runs."""

from __future__ import annotations

import dis
import functools
from collections.abc import Sequence
from types import CellType, FunctionType
from typing import Any

import numpy as np

from ferrule import Array, debug, io_callback, pure_callback
from ferrule.errors import ConcretizationError
from ferrule.frontends.python.arrays import View
from ferrule.frontends.python.entry import sealed
from ferrule.frontends.python.native import Keywords, on_tracers
from ferrule.frontends.python.source import nested_codes
from ferrule.frontends.python.state import UNSET, Unusable, Variable, refusal, this_run
from ferrule.frontends.python.values import concrete, tuple_like

CALLING_BACK = (debug.callback, io_callback, pure_callback)


def call_back(function: Any, args: Sequence[Any], kwargs: Keywords) -> Any:
    """One of `CALLING_BACK`."""
    kwargs = dict(kwargs)
    callback, *args = args or [kwargs.pop("callback", None)]
    try:
        callback = _Snapshot().of(callback)
    except ConcretizationError:
        if function is not pure_callback:
            raise
        callback = sealed(callback)  # with no effects, it may as well be converted
    return on_tracers(functools.partial(function, callback), args, kwargs, once=True)


class _Snapshot:
    """A callback runs after the converted function has gone on, so it gets its variables now."""

    def __init__(self) -> None:
        self._functions: dict[FunctionType, FunctionType] = {}

    def of(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            return self._functions.get(value) or self._function(value)
        if isinstance(value, functools.partial):
            keywords = {name: self.of(x) for name, x in value.keywords.items()}
            return functools.partial(self.of(value.func), *self.of(value.args), **keywords)
        if isinstance(value, tuple):
            return tuple_like(value, list(map(self.of, value)))
        if isinstance(value, View) and not value.is_traced:
            # One from outside is the user's own, to write to. Any other is read-only.
            is_outside = value.buffer.is_outside
            return value.read() if is_outside else np.broadcast_to(value.read(), value.shape)
        owner = getattr(value, "__self__", value) if callable(value) else value
        if this_run().birth(owner) is not None:
            raise refusal(
                f"this callback refers to an object of type {type(owner).__name__} that the "
                "function has made. Make that outside, or pass its values as arguments."
            )
        if not isinstance(value, View | Array | Unusable):
            return value
        try:
            return concrete(value)
        except ConcretizationError:
            raise refusal(
                "this callback refers to a traced value. Pass it as an argument."
            ) from None

    def _function(self, old: FunctionType) -> FunctionType:
        variables, names = this_run().variables, old.__code__.co_freevars
        own: dict[str, Variable] = {}
        cells = list(old.__closure__ or ())
        for place, name in enumerate(names):
            if variable := variables.get(id(cells[place])):
                own[name], cells[place] = variable, CellType()
        defaults, keywords = old.__defaults__, old.__kwdefaults__ or {}
        if not (own or defaults or keywords):
            return old
        for code in nested_codes(old.__code__):
            for step in dis.get_instructions(code):
                if step.opname == "STORE_DEREF" and step.argval in own.keys() & code.co_freevars:
                    raise refusal(
                        f"this callback assigns {step.argval}, a variable of the function around "
                        "it. Return the value from io_callback instead."
                    )
        new = FunctionType(old.__code__, old.__globals__, old.__name__, None, tuple(cells))
        self._functions[old] = new
        new.__defaults__ = self.of(defaults)
        new.__kwdefaults__ = {name: self.of(x) for name, x in keywords.items()}
        for name, variable in own.items():
            if variable.value is not UNSET:
                cells[names.index(name)].cell_contents = self.of(variable.value)
        return new
