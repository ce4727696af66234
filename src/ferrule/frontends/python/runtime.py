"""All that rewritten code calls."""

# ruff: noqa: F401

from __future__ import annotations

import ast
import contextlib
from collections.abc import Callable
from types import FunctionType, TracebackType
from typing import Any, NoReturn, TypeVar

from ferrule.frontends.python.arrays import View, lifted
from ferrule.frontends.python.calls import call
from ferrule.frontends.python.catching import attempt, classes_of, handling, trying
from ferrule.frontends.python.effects import (
    formatted,
    joined,
    load,
    screen_exception,
    throw,
    thrown,
)
from ferrule.frontends.python.flow import (
    branch,
    by_cases,
    choose,
    collected,
    compare,
    for_each,
    for_loop,
    iterable,
    short_circuit,
    while_loop,
)
from ferrule.frontends.python.functions import special
from ferrule.frontends.python.operators import (
    Attributes,
    Items,
    attribute,
    binary,
    in_place,
    item,
    negated,
    truth,
    unary,
    unpacked,
    updater,
)
from ferrule.frontends.python.source import definition_of
from ferrule.frontends.python.state import UNSET, Maybe, Variable, closure_of, refusal, this_run
from ferrule.frontends.python.values import concrete, leaves

T = TypeVar("T")

# The user's module may have its own of these names.
slice, assertion_error = slice, AssertionError

attribute, item, call = by_cases(attribute), by_cases(item), by_cases(call)
binary, compare, truth = by_cases(binary), by_cases(compare), by_cases(truth)
formatted, joined = by_cases(formatted), by_cases(joined)


def enter(own: Callable[[], object], outer: Callable[[], object]) -> None:
    """A function starts, with these variables, and may assign those of `outer` functions."""
    variables = (run := this_run()).variables
    variables.update((id(cell), Variable(run, name, cell)) for name, cell in closure_of(own))
    for name, cell in closure_of(outer):
        if id(cell) not in variables:
            assign_global(name)
        variables[id(cell)].touch()


def assign_global(name: str) -> NoReturn:
    raise refusal(
        f"this assigns {name}, which lives outside the function, and would do so only while "
        "tracing. Return the value instead."
    )


def returned(result: Callable[[], object], may_be_none: bool) -> object:
    value = next(Variable(this_run(), *pair) for pair in closure_of(result)).value
    if isinstance(value, Maybe) and value.otherwise is UNSET:  # no `return` with a value ran
        is_set, value = value.is_set, load(value.value, may_be_none=True)
        if isinstance(value, Maybe):
            is_set, value = is_set & value.is_set, value.value
        elif value is None or not may_be_none:
            return value
        return Maybe("the result", value, is_set, None)
    return None if value is UNSET else load(value, may_be_none=True)


def made(container: T) -> T:
    return this_run().made(container)


def matched(subject: object) -> object:
    """Patterns look at types and values themselves."""
    if any(isinstance(lifted(leaf), View) for leaf in leaves(subject)):
        raise refusal("`match` cannot look at an array. Use `if`.")
    return concrete(subject)


def _may_return_true(function: FunctionType) -> bool:
    node, _ = definition_of(function)
    results = (
        [x.value for x in ast.walk(node) if isinstance(x, ast.Return) and x.value]
        if isinstance(node, ast.FunctionDef)
        else [node.body]
    )
    return any(not isinstance(x, ast.Constant) or x.value for x in results)


class Managed:
    """The context manager of a `with`."""

    def __init__(self, manager: Any) -> None:
        self._manager, self._trying = manager, contextlib.ExitStack()

    def __enter__(self) -> object:
        manager, handlers = self._manager, this_run().handlers
        method, outer = special(manager, "__enter__"), set(handlers)
        value = call(method, manager) if method else manager.__enter__()
        # A generator that waits inside a `try` has added its handlers.
        classes = [each for key in handlers.keys() - outer for each in handlers[key]]
        if isinstance(manager, contextlib.suppress):
            classes += vars(manager)["_exceptions"]
        elif (leave := special(manager, "__exit__")) and _may_return_true(leave):
            classes.append(BaseException)
        if classes or method or hasattr(manager, "gen"):
            self._trying.enter_context(trying(tuple(classes)))
        return value

    def __exit__(
        self, kind: type | None, error: BaseException | None, at: TracebackType | None
    ) -> bool:
        self._trying.close()
        method = special(self._manager, "__exit__")
        leave = self._manager.__exit__
        suppresses = call(leave, kind, error, at) if method else leave(kind, error, at)
        if error is not None and suppresses:
            screen_exception(error)
        return bool(suppresses)
