"""`if`, `while` and `for`: in Python where the values are known, and through the builder if not.

A loop is first tried in Python, until it meets a traced value or proves long. Then it is compiled.
If that fails, its first steps are peeled off, since they often give variables their final types,
and at last it is unrolled, as it must be if Python needs its index.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import logging
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import BuiltinMethodType, FunctionType, GeneratorType, MethodDescriptorType, MethodType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ferrule import Array
from ferrule.errors import ConcretizationError
from ferrule.extend import Dim
from ferrule.frontends.cells import known
from ferrule.frontends.python import lists
from ferrule.frontends.python.arrays import View, lifted
from ferrule.frontends.python.catching import Thunk, as_section, fail_if, failure_test, resume
from ferrule.frontends.python.effects import is_pythons, load, on_some_paths
from ferrule.frontends.python.functions import call
from ferrule.frontends.python.mixed import selected
from ferrule.frontends.python.operators import (
    attribute,
    binary,
    item,
    negated,
    relation,
    truth,
    unpacked,
)
from ferrule.frontends.python.state import (
    UNSET,
    Changes,
    Choice,
    ConversionError,
    NotConstant,
    fields_of,
    is_plain_object,
    refusal,
    this_run,
)

Test: TypeAlias = bool | Array

_MOST_CONSTANT_STEPS = 2000  # a loop that takes more steps in Python is compiled instead
_READING = "keys", "values", "items"
_METHODS = FunctionType, MethodDescriptorType
_MOST_PEELED = 2
_MOST_UNROLLED_OPERATIONS = 30_000
# An innermost loop this short is unrolled, so that the one around it can be vectorised.
_SHORT_LOOP, _SHORT_LIST, _MOST_COPIES = 4, 16, 16


def _nothing() -> None:
    pass


def branch(
    test: Test,
    then: Thunk,
    otherwise: Thunk = _nothing,
    live: Thunk | None = None,
    dead: Thunk | None = None,
) -> None:
    _branch(test, then, otherwise, lambda: Changes.of(live, dead))


def _branch(test: Test, then: Thunk, otherwise: Thunk, changes: Callable[[], Changes]) -> None:
    if (answer := known(test)) is not None:
        (then if answer else otherwise)()
        return
    run, sides, raised = this_run(), [then, otherwise], dict[int, type[Exception]]()
    run.count_operation()

    def trace(side: int) -> None:
        try:
            changes().tracked(as_section(sides[side]))()
        except Exception as error:
            raised.update({side: type(error)} if is_pythons(error) else {})
            raise

    try:
        run.branch(test, lambda: trace(0), lambda: trace(1))
    except Exception as error:
        if not raised:
            on_some_paths(error)
            raise
    if not raised:
        resume()
        return
    # One side raises when the program runs, so the other needs no branch around it.
    side, kind = raised.popitem()
    fail_if(negated(test) if side else test, changes().tracked(sides[side]), kind)
    sides[1 - side]()


def choose(test: Test, then: Thunk, otherwise: Thunk) -> Any:
    """`then() if test else otherwise()`."""
    if isinstance(test, bool):
        return then() if test else otherwise()
    cell = this_run().cell(UNSET)  # type: ignore[arg-type]
    branch(
        test, lambda: setattr(cell, "value", then()), lambda: setattr(cell, "value", otherwise())
    )
    return load(cell.value, may_be_none=True)


def by_cases(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, which branches on the options of any argument that is a `Choice`."""

    def extended(*args: Any, **kwargs: Any) -> Any:
        place = next((n for n, x in enumerate(args) if type(x) is Choice), None)
        if place is None:
            return function(*args, **kwargs)
        options, index = args[place].options, args[place].index

        def on(number: int) -> Any:
            return extended(*args[:place], options[number], *args[place + 1 :], **kwargs)

        def among(low: int, high: int) -> Any:
            if (middle := (low + high) // 2) == low:
                return on(low)
            return choose(index < middle, lambda: among(low, middle), lambda: among(middle, high))

        if function is attribute and type(options[0]) is dict and args[1] in _READING:
            return attribute(by_cases(lambda option: option)(args[0]), args[1])
        if function in (item, attribute) and not any(type(x) is Choice for x in args[place + 1 :]):
            parts = [_stored(function, *args[:place], x, *args[place + 1 :]) for x in options]
            if all(map(is_lasting, parts)):  # which can then be written to
                return Choice(parts, index)
        return among(0, len(options))

    return extended


def _stored(function: object, owner: Any, key: Any, *_: object) -> object:
    """An item, an attribute or a method, if no code need run to find it."""
    if function is item:
        return owner.get(key) if type(owner) is dict and isinstance(key, (str, int)) else None
    method = inspect.getattr_static(type(owner), key, None)
    if key not in getattr(owner, "__dict__", ()) and isinstance(method, _METHODS):
        return getattr(owner, key) if is_lasting(owner) else None
    return fields_of(owner).get(key) if is_lasting(owner) and method is None else None


def is_lasting(value: Any) -> bool:
    """Whether it is a dict or an object, or a method of one, that a `Choice` can refer to."""
    run = this_run()
    value = value.__self__ if isinstance(value, (MethodType, BuiltinMethodType)) else value
    if type(value) is not dict and not is_plain_object(value):
        return False
    return (born := run.birth(value)) is not None and (not run.bodies or run.is_older(born))


def short_circuit(is_or: bool, first: Thunk, *others: Thunk) -> Any:
    value = first()
    if not others:
        return value
    sides: list[Thunk] = [lambda: value, functools.partial(short_circuit, is_or, *others)]
    return choose(truth(value), *(sides if is_or else sides[::-1]))


def compare(names: Sequence[str], left: object, right: object, *others: Thunk) -> Any:
    """`a < b < c`."""
    holds = relation(names[0], left, right)
    if not others:
        return holds
    return short_circuit(
        False, lambda: holds, lambda: compare(names[1:], right, others[0](), *others[1:])
    )


def while_loop(test: Callable[[], Test], body: Thunk, live: Thunk, dead: Thunk) -> None:
    changes, run = Changes.of(live, dead), this_run()

    def in_python() -> None:
        while known_test(test()):
            _take_constant_steps(1)
            body()

    def known_test(answer: Test) -> bool:
        if isinstance(answer, Array):
            raise NotConstant
        return answer

    if _ran_in_python(in_python, changes):
        return

    def compile_from(first: Test, is_strict: bool = False) -> None:
        changes.clear_dead()
        tests = functools.partial(_first_then, [first], _unless_failed(changes.tracked(test)))
        with run.setting("is_strict", is_strict):
            run.while_loop(tests, changes.tracked(as_section(body)))
        resume()

    budget = _Budget(None)
    for done in itertools.count():
        if (runs := known(first := test())) is None:
            return _if_it_runs(
                functools.partial(truth, first), functools.partial(compile_from, first), changes
            )
        if not runs:
            return None
        try:
            if done <= _MOST_PEELED:
                return compile_from(first, done == 0)
        except RecursionError:
            raise
        except Exception as error:
            budget = _Budget(error)
        budget.check()
        body()
    return None


def _if_it_runs(runs: Callable[[], Test], compile_loop: Thunk, changes: Changes) -> None:
    """For a loop that may take no step, in which case Python would not raise what its body does."""
    try:
        compile_loop()
    except Exception as error:
        if not is_pythons(error):
            on_some_paths(error)
            raise
        _branch(runs(), compile_loop, _nothing, lambda: changes)


def _unless_failed(test: Callable[[], Test]) -> Callable[[], Test]:
    """The test of a `while`, which an exception on its way to a handler makes false."""
    if (has_failed := failure_test()) is None:
        return test

    def tested() -> Test:
        answer = this_run().cell(False)
        section = as_section(lambda: setattr(answer, "value", test()))
        this_run().branch(has_failed(), _nothing, section)
        return answer.value

    return tested


def _first_then(first: list[Test], test: Callable[[], Test]) -> Test:
    return first.pop() if first else test()


def _ran_in_python(loop: Thunk, changes: Changes) -> bool:
    """Run `loop` if it is short and involves no traced value, and otherwise undo it."""
    run = this_run()
    if run.constant_steps is not None:
        loop()
        return True
    with (
        contextlib.suppress(NotConstant, Exception),
        run.setting("constant_steps", _MOST_CONSTANT_STEPS),
        run.tentatively(keep=True),
    ):
        changes.tracked(loop)()
        return True
    return False


def _take_constant_steps(count: int) -> None:
    if (run := this_run()).constant_steps is not None:
        run.constant_steps -= count
        if run.constant_steps < 0:
            raise NotConstant


class _Budget:
    """Limits the program that unrolling makes. `cause` is why the loop was not compiled."""

    def __init__(self, cause: Exception | None) -> None:
        self._cause, self._start, self._steps = cause, this_run().operations, 0

    def check(self, steps: int | None = None) -> None:
        """Before each step, of this many in all."""
        spent = this_run().operations - self._start
        expected = spent * steps // self._steps if steps and self._steps >= 8 else spent
        self._steps += 1
        if self._cause is not None and self._steps == 8:
            logging.getLogger("ferrule.jit").info("unrolling a loop, because: %s", self._cause)
        if expected <= _MOST_UNROLLED_OPERATIONS:
            return
        if self._cause is None:
            raise refusal("this loop is too long to unroll. Loop over a range or an array.")
        raise ConversionError(
            f"{self._cause} The loop is too long to unroll instead."
        ) from self._cause


class Indexed(NamedTuple):
    """`item(i) for i in range(start, stop, step)`, where any of the three may be traced."""

    start: Any
    stop: Any
    step: Any = 1
    item: Callable[[Any], object] = lambda index: index
    in_python: Thunk | None = None  # makes what Python would have had

    @property
    def span(self) -> range | None:
        is_known = all(isinstance(x, int) for x in self[:3])
        return range(*self[:3]) if is_known else None

    @property
    def length(self) -> Any:
        if self.span is not None:
            return len(self.span)
        is_plain = all(isinstance(x, int) for x in (self.start, self.step))
        if is_plain and (self.start, self.step) == (0, 1) and isinstance(self.stop, Dim):
            return self.stop
        count = -binary("floordiv", binary("sub", self.start, self.stop), self.step)
        return selected(count > 0, count, 0)

    def at(self, position: Any) -> object:
        is_plain = self.span is not None and (self.start, self.step) == (0, 1)
        return self.item(
            position if is_plain else binary("add", self.start, binary("mul", position, self.step))
        )


class TracedRange:
    """What `range` gives for traced arguments."""

    def __init__(self, start: Any, stop: Any, step: Any) -> None:
        self.steps = Indexed(start, stop, step)

    def __iter__(self) -> Iterator[int]:
        return iter(range(*self.steps[:3]))  # which says that it needs the values


def _indexed(source: Any) -> Indexed | None:
    if isinstance(source := lifted(source), Indexed):
        return source
    if isinstance(source, TracedRange):
        return source.steps
    if isinstance(source, range):
        return Indexed(source.start, source.stop, source.step)
    if isinstance(source, View) and source.shape and source.dtype.kind in "biufc":
        return Indexed(0, source.shape[0], 1, functools.partial(item, source))
    if not isinstance(source, (list, tuple)):
        return None
    if not lists.has_rows(source) and (len(source) <= _SHORT_LIST or not lists.form_of([source])):
        return None
    size = len(source)

    def element(index: Any) -> object:
        if len(source) != size:
            raise refusal("this list changes its length while a loop runs over it. Copy it first.")
        return item(source, index)

    return Indexed(0, lists.length_of(source), 1, element)


def iterable(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A call in the header of a loop."""

    def in_python() -> object:
        made = (x.in_python() if isinstance(x, Indexed) and x.in_python else x for x in args)
        if function is np.ndenumerate and steps and steps.span:
            return this_run().made(map(steps.item, steps.span))
        return call(function, *made, **kwargs)

    steps = _combined(function, args, kwargs)
    return in_python() if steps is None else steps._replace(in_python=in_python)


def _combined(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Indexed | None:
    if function is itertools.count and all(isinstance(x, int) for x in args) and not kwargs:
        start, step = list(args) + [0, 1][len(args) :]
        return Indexed(start, start + step * 2**40, step) if step else None
    if function is np.ndenumerate and isinstance(array := lifted(args[0]), View):
        places = _combined(np.ndindex, [array.shape], {})
        return places and places._replace(item=lambda k: (at := places.item(k), item(array, at)))
    if function is np.ndindex:
        function, args = (
            itertools.product,
            [call(range, n) for n in (args[0] if args and isinstance(args[0], tuple) else args)],
        )
    if not any(function is each for each in (enumerate, reversed, zip, itertools.product)):
        return None
    parts: list[Any] = list(map(_indexed, args[:1] if function is enumerate else args))
    if not parts or any(part is None for part in parts):
        return None
    counts, first = [part.length for part in parts], parts[0]
    if function is enumerate:
        start = args[1] if args[1:] else kwargs.get("start", 0)
        is_zero = isinstance(start, int) and start == 0
        return Indexed(
            0, counts[0], 1, lambda k: (k if is_zero else binary("add", start, k), first.at(k))
        )
    if function is reversed:
        return Indexed(binary("sub", counts[0], 1), -1, -1, first.at)
    is_known = all(isinstance(count, int) for count in counts)
    if kwargs and not (function is zip and is_known and len(set(counts)) == 1):
        return None
    if function is zip:
        return Indexed(0, call(min, counts), 1, lambda k: tuple(part.at(k) for part in parts))
    if not is_known or not all(isinstance(x, range) for x in args):
        return None
    strides = [math.prod(counts[axis + 1 :]) for axis in range(len(counts))]

    def point(k: Any) -> tuple[object, ...]:
        return tuple(p.at(k // s % n) for p, s, n in zip(parts, strides, counts, strict=True))

    return Indexed(0, math.prod(counts), 1, point)


def for_loop(
    source: Any,
    body: Callable[[Any], object],
    until: Callable[[], Test] | None,
    live: Thunk | None,
    dead: Thunk | None,
    is_innermost: bool,
    short: int = _SHORT_LOOP,
) -> None:
    loop, run = _For(body, until, Changes.of(live, dead)), this_run()
    if (steps := _indexed(source)) is None:
        return loop.unroll(unpacked(source), _Budget(None))
    with contextlib.suppress(ConcretizationError):
        steps = Indexed(*map(operator.index, steps[:3]), *steps[3:])  # type: ignore[arg-type, call-arg]
    if (span := steps.span) is None:
        compile_loop = functools.partial(loop.compile, steps, False)
        return _if_it_runs(lambda: truth(steps.length), compile_loop, loop.changes)

    def in_python() -> None:
        if until is None and len(span) > _MOST_CONSTANT_STEPS:
            _take_constant_steps(len(span))
        loop.unroll(map(steps.item, span), _Budget(None))

    copies = run.copies * len(span)
    if len(span) <= 1 or (is_innermost and len(span) <= short and copies <= _MOST_COPIES):
        with run.setting("copies", copies):
            return in_python()
    if _ran_in_python(in_python, loop.changes):
        return None
    for done, index in enumerate(span[: _MOST_PEELED + 1]):
        try:
            rest = functools.partial(loop.compile, steps._replace(start=index), done == 0)
            return loop.unless_stopped(rest) if done else rest()
        except RecursionError:
            raise
        except Exception as error:
            budget = _Budget(error)
        loop.unless_stopped(functools.partial(loop.step, steps.item, index))
    rest_of_span = span[_MOST_PEELED + 1 :]
    return loop.unroll(map(steps.item, rest_of_span), budget, None if until else len(rest_of_span))


class _For(NamedTuple):
    body: Callable[[Any], object]
    until: Callable[[], Test] | None
    changes: Changes

    def step(self, item: Callable[[Any], object], index: object) -> None:
        self.body(item(index))

    def compile(self, steps: Indexed, is_strict: bool) -> None:
        run = this_run()
        run.count_operation()
        body = self.changes.tracked(as_section(functools.partial(self.step, steps.item)))
        self.changes.clear_dead()
        ends = [end for end in (self.until, failure_test()) if end]

        def until() -> Test:
            return functools.reduce(operator.or_, (end() for end in ends))

        with run.setting("is_strict", is_strict):
            run.for_loop(steps.start, steps.stop, body, steps.step, until if ends else None)
        resume()

    def unless_stopped(self, action: Thunk) -> None:
        _branch(self.until() if self.until else False, _nothing, action, lambda: self.changes)

    def unroll(self, items: Iterable[object], budget: _Budget, count: int | None = None) -> None:
        following = iter(items)
        while (stopped := self.until() if self.until else False) is not True:
            if isinstance(following, GeneratorType) and known(stopped) is None:
                raise refusal("a traced test cannot stop a generator. Make a list of it first.")
            if isinstance(stopped, Array) and known(stopped):
                break
            if (value := next(following, UNSET)) is UNSET:
                break
            budget.check(count)
            _take_constant_steps(1)
            self.unless_stopped(functools.partial(self.body, value))


def for_each(source: Any, body: Callable[[Any], object]) -> None:
    """A `for` of a list comprehension."""
    for_loop(source, body, None, None, None, True, _SHORT_LIST)


def collected(fill: Callable[[list[object]], object]) -> list[object]:
    items = this_run().made(list[object]())
    fill(items)
    return items
