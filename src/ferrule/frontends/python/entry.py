"""The boundary of a converted function: a pure function of values, seen from outside."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from ferrule import numpy as xp
from ferrule.frontends.python.arrays import View
from ferrule.frontends.python.effects import load
from ferrule.frontends.python.functions import is_users, module_of
from ferrule.frontends.python.joining import JoiningRun
from ferrule.frontends.python.lists import expanded
from ferrule.frontends.python.state import (
    CONTAINERS,
    Choice,
    Fields,
    Items,
    Run,
    Unusable,
    current,
    this_run,
)
from ferrule.frontends.python.values import concrete, mapped


def pure(
    function: Callable[..., object], runtime: Any, gives_numpy: bool = False
) -> Callable[..., Any]:
    """`function`, converted. Each call is a run of its own, to which all else is from outside."""

    def run_converted(*args: object, **kwargs: object) -> object:
        token = current.set(run := JoiningRun(runtime))
        try:
            result = runtime.call(function, *args, **kwargs)
            return concrete(result) if gives_numpy else _exported(result, run, set())
        finally:
            current.reset(token)

    # Solvers read a callback's signature, and `jit` reads `__wrapped__` for what to guard.
    return functools.wraps(function, updated=())(run_converted)


def unwrapped(function: Any) -> Any:
    """What `pure` was given, if it made `function`."""
    code = getattr(function, "__code__", None)
    is_pure = isinstance(function, FunctionType) and code in pure.__code__.co_consts
    return function.__wrapped__ if is_pure else function


def sealed(function: Any, gives_numpy: bool = False) -> Any:
    """A callback made pure, for a library to call as often as it likes; else `function`."""
    return pure(function, this_run().runtime, gives_numpy) if is_callback(function) else function


def is_callback(x: object) -> bool:
    if isinstance(x, (type, View, Unusable)) or not callable(x):
        return False
    is_operator = hasattr(x, "shape")  # as SciPy's LinearOperator is
    return not is_operator and not module_of(x).startswith("ferrule")


def _exported(value: object, run: Run, seen: set[int]) -> Any:
    def leaf(x: Any) -> object:
        if isinstance(x := load(run.require_current(x)), Choice) and run.runtime:
            x = load(run.runtime.by_cases(lambda option: option)(x))  # type: ignore[attr-defined]
        if isinstance(x, View):
            return x.read(x.dtype.kind in "biufc")
        if isinstance(x, Unusable):
            x.refuse()
        if isinstance(x, list):
            return mapped(leaf, expanded(x))
        if is_users(x.__func__ if isinstance(x, MethodType) else x) and x.__closure__:
            return pure(x, run.runtime)  # it may hold views
        if run.birth(x) is not None and id(x) not in seen:
            seen.add(id(x))
            cell = run.contents(Items if isinstance(x, CONTAINERS) else Fields, x)
            if not isinstance(x, set) and (held := cell.load()):
                cell.store(mapped(lambda y: y if type(y) is np.ndarray else leaf(y), held))
        return xp.asarray(x) if type(x) is np.ndarray and x.dtype.kind in "biufc" else x

    return mapped(leaf, value)
