"""`try` around traced code, where values decide whether an exception is raised.

Where one may be, all that follows becomes the `else` of a branch, which stays open to the end of
the *section*: the body of the `try`, or of a traced branch or loop inside it. The other side is
traced then. It runs the handlers, or from an inner section passes the exception's number outwards.

    try:                            if x < 0:
        y = math.sqrt(x)                y = 0.0
        z = y + 1                   else:
    except ValueError:                  y = math.sqrt(x)
        y = 0.0                         z = y + 1

An exception that a handler would catch, and that cannot reach it so, is refused when it happens.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

from ferrule import Array
from ferrule import numpy as xp
from ferrule.errors import located
from ferrule.extend import staging
from ferrule.frontends.cells import known
from ferrule.frontends.python.effects import (
    is_on_some_paths,
    is_pythons,
    on_some_paths,
    raise_when_run,
    throw,
)
from ferrule.frontends.python.state import Classes, Lost, this_run
from ferrule.frontends.python.values import leaves
from ferrule.typing import ArrayLike

Thunk: TypeAlias = Callable[[], Any]
# Takes what a section raised, if anything, and whether only some paths get there.
_Finish: TypeAlias = Callable[[Exception | None, bool], None]
_Around: TypeAlias = Callable[[], contextlib.AbstractContextManager[object]]

_MOST_OPEN = 24  # branches of one section, each inside the last
_NOT_PASSED_ON = "an exception that leaves a compiled loop keeps no traced values. Use a flag."


@contextlib.contextmanager
def handling(classes: Classes) -> Iterator[None]:
    """Note that a handler around this code catches `classes`. A `finally` passes none."""
    handlers = this_run().handlers
    handlers[key := object()] = classes
    try:
        yield
    finally:
        del handlers[key]  # a generator may leave in any order


@contextlib.contextmanager
def trying(classes: Classes) -> Iterator[None]:
    """The same, and the checks inside Ferrule's own functions know it too."""
    with handling(classes), staging.excepting(classes):
        yield


def classes_of(clauses: Thunk) -> Classes:
    """Those that the handlers name. Python itself looks at them only once it has an exception."""
    try:
        return tuple(each for each in leaves(clauses()) if isinstance(each, type))
    except Exception:
        return (BaseException,)


class _Catcher:
    """One `try`. `failure` numbers the exception that is on its way there, and is 0 for none."""

    def __init__(self) -> None:
        run = this_run()
        self.failure, self.depth, self.has_caught = run.cell(0), len(run.handlers) + 1, False
        self._errors: dict[tuple[object, ...], Exception] = {}

    def pass_on(self, error: Exception | None, is_conditional: bool) -> None:
        if error is None:
            return
        if not is_conditional:
            raise error
        fields = {name: _lasting(x) for name, x in vars(error).items()}
        plain = type(error).__new__(type(error))
        plain.args = tuple(map(_lasting, error.args))
        vars(plain).update(fields)
        shown = (None if isinstance(x, Lost) else repr(x) for x in (*plain.args, *fields.values()))
        self._errors.setdefault(key := (type(error), *shown), plain)
        self.failure.value = 1 + list(self._errors).index(key)

    def raise_again(self, failure: Array) -> NoReturn:
        *others, last = self._errors.values()
        for number, error in enumerate(others, 1):
            fail_if(failure == number, functools.partial(_raise, error), type(error))
        raise last


def _lasting(value: object) -> object:
    is_plain = all(isinstance(x, str | int | float | complex | None) for x in leaves(value))
    return value if is_plain else Lost(_NOT_PASSED_ON)


def _raise(error: Exception) -> NoReturn:
    raise error


@dataclass
class _Section:
    catcher: _Catcher
    finish: _Finish
    around: _Around
    exits: contextlib.ExitStack
    depth: int  # of the bodies being traced, at its start
    opened: int = 0


def _current() -> _Section | None:
    """The innermost section, unless a `finally` or a `with` would have to run on the way to it."""
    section = (run := this_run()).section
    is_direct = isinstance(section, _Section) and section.catcher.depth == len(run.handlers)
    return section if is_direct else None  # type: ignore[return-value]


def _trace_section(
    catcher: _Catcher,
    body: Thunk,
    finish: _Finish,
    is_conditional: bool = False,
    around: _Around = contextlib.nullcontext,
) -> None:
    run, error = this_run(), None
    with contextlib.ExitStack() as exits:
        section = _Section(catcher, finish, around, exits, len(run.bodies))
        try:
            with run.setting("section", section), around():
                body()
        except Exception as raised:
            error = raised
        is_conditional |= section.opened > 0
        if error is not None and is_conditional and not _can_wait(error):
            raise error
        finish(error, is_conditional)


def _can_wait(error: Exception) -> bool:
    """Whether what only some paths raise can be left for the program to raise."""
    if not is_pythons(error):
        on_some_paths(error)
    return not is_on_some_paths(error)


def _touch_variables() -> None:
    for variable in list(this_run().variables.values()):
        variable.touch()


def fail_if(test: ArrayLike, raising: Thunk, kind: type[BaseException]) -> None:
    """`if test: raising()`, which raises an exception of this `kind`."""
    if (answer := known(test)) is None:
        _branch_off(test, raising, kind)
    elif answer:
        raising()


def _branch_off(test: ArrayLike, raising: Thunk, kind: type[BaseException]) -> None:
    run, section = this_run(), _current()
    run.count_operation()
    is_innermost = section is not None and len(run.bodies) == section.depth + section.opened
    if not (section and is_innermost and section.opened < _MOST_OPEN and run.is_handled(kind)):
        run.branch(test, functools.partial(_raise_later, raising))
        return
    checks_domains = run.checks_domains

    def instead() -> None:
        _touch_variables()
        with run.setting("checks_domains", checks_domains):
            _trace_section(section.catcher, raising, section.finish, True, section.around)

    section.exits.enter_context(run.unless(test, instead))
    section.opened += 1
    section.catcher.has_caught = True
    _touch_variables()


def _raise_later(raising: Thunk) -> None:
    try:
        with this_run().tentatively(keep=False), handling(()):
            raising()
    except Exception as error:
        if not is_pythons(error):
            raise
        raise_when_run(error)


def raise_unless(holds: Callable[[], ArrayLike], kind: type[Exception], message: str) -> None:
    """Goes before an operation for which Python raises just so, in case a handler catches that."""
    if this_run().is_trying:
        fails = xp.logical_not(xp.all(holds()))
        fail_if(fails, functools.partial(throw, kind(located(message))), kind)


def as_section(body: Callable[..., object]) -> Callable[..., object]:
    """For a side of a traced branch, or a step of a compiled loop. `resume` must follow those."""
    if (outer := _current()) is None:
        return body

    def traced(*arguments: object) -> None:
        outer.catcher.failure.value = 0
        _trace_section(outer.catcher, lambda: body(*arguments), outer.catcher.pass_on)

    return traced


def failure_test() -> Callable[[], bool | Array] | None:
    """What tells a loop that an exception is on its way to a handler, if one can be."""
    if (section := _current()) is None:
        return None
    return lambda: section.catcher.failure.value != 0


def resume() -> None:
    """Skip what follows a branch or a loop, if an exception has left it."""
    if section := _current():
        failure, section.catcher.failure.value = section.catcher.failure.value, 0
        # To raise at once would look to a loop as if it had failed to compile.
        if known(failure != 0) is not False:
            raising = functools.partial(section.catcher.raise_again, failure)
            _branch_off(failure != 0, raising, BaseException)


def attempt(
    body: Thunk, clauses: Thunk, handle: Callable[[BaseException], object], otherwise: Thunk
) -> None:
    """`try: body()`, with the handlers that `handle` has, and `else: otherwise()`."""
    around = functools.partial(trying, classes_of(clauses))

    def catch() -> bool:
        def finish(error: Exception | None, is_conditional: bool) -> None:
            rest = otherwise if error is None else functools.partial(handle, error)
            _conclude(rest) if is_conditional else rest()

        _trace_section(catcher := _Catcher(), body, finish, around=around)
        return catcher.has_caught

    if this_run().constant_steps is None and _succeeds(catch):
        catch()
        resume()
        return
    try:
        with around():
            body()
    except BaseException as error:
        handle(error)
    else:
        otherwise()


def _conclude(rest: Thunk) -> None:
    """Trace a handler or an `else`, on the paths that get there."""
    if outer := _current():
        _trace_section(outer.catcher, rest, outer.catcher.pass_on, True)
        return
    try:
        rest()
    except Exception as error:
        if not _can_wait(error):
            raise
        raise_when_run(error)


def _succeeds(catch: Callable[[], bool]) -> bool:
    """A rehearsal: whether there is anything to catch, and branches can express the outcome."""
    run = this_run()
    sound = [x for x in run.variables.values() if not isinstance(x.value, Lost)]
    with (
        contextlib.suppress(Exception),
        staging.Block("a try").recording(),
        run.tentatively(keep=False),
    ):
        _touch_variables()
        return catch() and not any(isinstance(x.value, Lost) for x in sound)
    return False
