"""What a converted function does besides computing: printing, raising, and text made for those."""

from __future__ import annotations

import contextlib
import copy
import functools
import operator
import sys
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, TypeVar

import numpy as np

from ferrule import Array, debug
from ferrule import numpy as xp
from ferrule.errors import ConcretizationError
from ferrule.extend import Dim, Source, at_source, current_source, staging
from ferrule.frontends.python import mixed
from ferrule.frontends.python.arrays import View
from ferrule.frontends.python.lists import expanded, has_rows
from ferrule.frontends.python.state import Choice, Lost, Maybe, Unusable, refusal, this_run
from ferrule.frontends.python.values import as_python, concrete, leaves, mapped, plain
from ferrule.tree_util import tree_leaves

T = TypeVar("T")


class Text(Unusable):
    """`function(*arguments)`, which has to wait until the program runs."""

    reason = (
        "this text shows a traced value, so it exists only when the program runs. It can be "
        "printed, logged or raised; for anything else, return the value and format it outside."
    )

    def __init__(self, function: Callable[..., object], arguments: object) -> None:
        def now(x: Any) -> object:
            if has_rows(x):
                return mapped(now, expanded(x))
            x = x if isinstance(x, Text) else xp.asarray(x) if isinstance(x, Dim) else plain(x)
            if not mixed.is_mixed(x):
                return x
            cases = mixed.cases_of(x)
            return Text(
                lambda value, *flags: mixed.as_python(np.asarray(value), list(cases), flags),
                [mixed.with_cases(x, {}), *(case.holds for case in cases.values())],
            )

        self.function, self.arguments = function, mapped(now, arguments)

    def arrays(self) -> list[Array]:
        found = ([x] if isinstance(x, Array) else x.arrays() for x in self._waiting())
        return [array for each in found for array in each]

    def _waiting(self) -> list[Array | Text]:
        return [leaf for leaf in leaves(self.arguments) if isinstance(leaf, (Array, Text))]

    def result(self, value_of: Callable[[Array], object]) -> object:
        def leaf(x: object) -> object:
            if isinstance(x, Text):
                return x.result(value_of)
            return value_of(x) if isinstance(x, Array) else x

        return self.function(*mapped(leaf, self.arguments))


def text(function: Callable[..., object], *arguments: object) -> Any:
    """`function(*arguments)`, now if that is possible."""
    waiting = Text(function, arguments)
    try:
        result = waiting.result(concrete)
    except ConcretizationError:
        if not waiting.arrays():
            raise
        return waiting
    if isinstance(result, str) and "Traced<" in result:  # as a dataclass's repr would have
        raise refusal("this shows an object that holds traced values. Show those one by one.")
    return result


def joined(*parts: object) -> object:
    return text(lambda *strings: "".join(strings), *parts)


def formatted(value: object, conversion: int, spec: object) -> object:
    convert = {ord("s"): str, ord("r"): repr, ord("a"): ascii}.get(conversion, lambda x: x)
    return text(lambda x, spec: format(convert(x), spec), value, spec)


def each_time(function: Callable[..., object], /, *args: object, **kwargs: object) -> None:
    """Call `function` whenever the program gets here."""
    this_run().count_operation()
    call = Text(lambda args, kwargs: function(*args, **kwargs), (args, kwargs))
    arrays = call.arrays()
    weak = [x.weak for x in arrays]

    def run(*values: np.ndarray) -> None:
        following = map(as_python, values, weak)
        call.result(lambda _: next(following))

    debug.callback(staging.Raising(run) if isinstance(function, staging.Raising) else run, *arrays)


def thrown(error: Any) -> BaseException:
    """The exception of the user's own `raise`, marked as that."""
    error = error() if isinstance(error, type) else error
    if isinstance(error, BaseException):
        vars(error)["_thrown_at"] = current_source()
    return error


def throw(error: BaseException) -> NoReturn:
    raise thrown(error)


def is_pythons(error: BaseException) -> bool:
    """Whether Python would raise it too, if it got there, and only for some values."""
    if "_thrown_at" in vars(error) or isinstance(error, (ArithmeticError, LookupError)):
        return True
    is_unbound = isinstance(error, NameError) and " variable " in str(error)
    return is_unbound or (type(error) is ValueError and _raised_in(error).endswith(".standard"))


def _raised_in(error: BaseException) -> str:
    """The name of the module."""
    traceback, name = error.__traceback__, ""
    while traceback:
        name, traceback = traceback.tb_frame.f_globals.get("__name__", ""), traceback.tb_next
    return name


def on_some_paths(error: BaseException) -> None:
    """Mark what left a traced branch or loop. A handler of it would run on every path."""
    vars(error)["_is_conditional"] = True


def is_on_some_paths(error: BaseException) -> bool:
    return "_is_conditional" in vars(error)


def screen_exception(error: BaseException | None = None) -> None:
    """Starts each of the user's handlers, which must not catch what only Ferrule would raise."""
    error = error or sys.exception()
    if error is not None and is_on_some_paths(error):
        raise error
    if error is None or is_pythons(error):
        return
    module = _raised_in(error)
    is_ferrules = module.startswith("ferrule.") and not module.startswith(__package__ or "")
    if is_ferrules or not isinstance(error, Exception):
        raise error
    if isinstance(error, (ConcretizationError, RecursionError)):
        raise error


def kept_if_tried(value: T) -> T:
    """For the result of an operation that may raise when the program runs."""
    return kept(value) if this_run().is_trying else value


def kept(value: T) -> T:
    """What a `try` computes, perhaps only to see whether that raises. Its checks must be made."""
    parts = tree_leaves(value) if isinstance(value, Mapping) else leaves(value)
    arrays = [x.read() if isinstance(x, View) and x.is_traced else x for x in parts]
    for x in filter(staging.is_traced, arrays):
        # An effect that never happens keeps `x` in the program, for less than a callback costs.
        x = x if x.dtype.kind in "fc" else xp.sqrt(x.astype(float))
        never = xp.any(xp.isnan(x)) & xp.all(xp.equal(x, x))
        this_run().branch(never, functools.partial(each_time, staging.Raising(int)))
    return value


def raise_when_run(error: BaseException) -> None:
    where = vars(error).get("_thrown_at") or _users_line(error)
    if isinstance(error, NameError):
        error = UnboundLocalError(f"{error}. Give it a value before the branch or loop.")
    is_handled = this_run().is_handled(type(error)) and not isinstance(error, ConcretizationError)

    def fail(*arguments: object) -> NoReturn:
        again = type(error).__new__(type(error))
        again.args = arguments
        vars(again).update(copy.copy(vars(error)), __notes__=[f"Raised at {where}."])
        with at_source(where):
            raise staging.missed_handler(again) if is_handled else again

    arguments = (x.reason if isinstance(x, Lost) else x for x in error.args)
    each_time(staging.Raising(fail), *arguments)


def _users_line(error: BaseException) -> Source:
    traceback, where = error.__traceback__, current_source()
    while traceback:
        if "_ferrule" in (code := traceback.tb_frame.f_code).co_freevars:
            where = where._replace(file=code.co_filename, line=traceback.tb_lineno)
        traceback = traceback.tb_next
    return where


def load(value: Any, may_be_none: bool = False) -> Any:
    """The value of a variable, an attribute or an item."""
    if not isinstance(value, Unusable) or isinstance(value, Text):
        return value
    if isinstance(value, Choice):
        with contextlib.suppress(ConcretizationError):
            return value.options[operator.index(value.index)]
        return value
    if not isinstance(value, Maybe):
        value.refuse()
    if may_be_none and value.otherwise is None:
        return value
    this_run().count_operation()
    this_run().branch(value.is_set, lambda: None, lambda: raise_when_run(refusal(value.reason)))
    return load(value.value, may_be_none)
