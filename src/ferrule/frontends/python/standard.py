"""The builtins and the standard library's functions that take traced values, or have effects."""

from __future__ import annotations

import bisect
import cmath
import copy
import dataclasses
import functools
import math
import operator
import time
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ferrule import Array, ShapeDtypeStruct, io_callback
from ferrule import numpy as xp
from ferrule.errors import ConcretizationError, located
from ferrule.extend import Dim, load_module, staging
from ferrule.frontends.python import flow, lists, mixed, operators
from ferrule.frontends.python.arithmetic import COMPARISONS, checked, weak
from ferrule.frontends.python.arrays import View, fresh, lifted
from ferrule.frontends.python.catching import raise_unless
from ferrule.frontends.python.effects import each_time, kept_if_tried, load, text
from ferrule.frontends.python.functions import call, special
from ferrule.frontends.python.lists import NUMBERS, has_rows
from ferrule.frontends.python.native import adopted
from ferrule.frontends.python.operators import asked, binary, example, truth, unpacked
from ferrule.frontends.python.state import (
    UNSET,
    Choice,
    Fields,
    Maybe,
    blank,
    fields_of,
    is_plain_object,
    refusal,
    this_run,
)
from ferrule.frontends.python.values import concrete, is_traced, plain, tuple_like

# By the id of the function that each stands for.
HANDLERS: dict[int, Callable[..., Any]] = {}


def _handles(*functions: object) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """The handler gets the function, and then its arguments."""

    def register(handler: Callable[..., Any]) -> Callable[..., Any]:
        HANDLERS.update((id(each), functools.partial(handler, each)) for each in functions)
        return handler

    return register


def _scalar(x: object) -> Array:
    this_run().count_operation()
    array = xp.asarray(plain(x, True))
    if array.shape:
        raise TypeError(located(f"a number is needed here, but this is {array.type}. Index it."))
    return array


def _real(x: object) -> Array:
    if (array := _scalar(x)).dtype.kind == "c":
        raise TypeError(located("a real number is needed here, but this is complex. Take .real."))
    return array.astype(float)


@_handles(float, complex, int, math.floor, math.ceil, math.trunc, round, operator.index)
def _convert(function: Any, *args: Any, **kwargs: Any) -> Any:
    if args and (method := special(args[0], f"__{function.__name__}__")):
        return call(method, *args, **kwargs)
    args = (*args, *kwargs.values()) if function is round else args
    if not is_traced(args):
        return function(*plain(args), **({} if function is round else kwargs))
    if function is float:
        return weak(_real(*args))
    if function is complex:
        return weak(_scalar(args[0]).astype(complex) + (_scalar(args[1]) * 1j if args[1:] else 0))
    if function is round and args[1:] and args[1] is not None:
        number, digits = plain(args)
        return mixed.by_types(
            lambda x: staging.with_weak(xp.round(x, digits), getattr(x, "weak", False)), [number]
        )
    if isinstance(args[0], Dim):
        return args[0]
    if (x := _scalar(args[0])).dtype.kind in "biu":
        return weak(x if x.dtype == np.uint64 else x.astype(int))
    if function is operator.index:
        return function(x)
    whole = getattr(xp, {int: "trunc", round: "rint"}.get(function, function.__name__))(_real(x))
    if this_run().checks_domains:
        raise_unless(lambda: ~xp.isnan(x), ValueError, "cannot convert float NaN to integer")
        raise_unless(
            lambda: ~xp.isinf(x), OverflowError, "cannot convert float infinity to integer"
        )
    whole = checked(whole, abs(whole) < 2.0**63, "this number is NaN, or too large for an int.")
    return weak(whole.astype(int))


@_handles(bool, operator.truth)
def _bool(_: object, x: object = False) -> object:
    return truth(x)


@_handles(abs, operator.abs, operator.neg, operator.pos, operator.invert)
def _unary(function: Any, x: object) -> object:
    return operators.unary(function.__name__, x)


_OPERATORS = "add sub mul truediv floordiv mod pow matmul and_ or_ xor lshift rshift"


@_handles(pow, *(getattr(operator, name) for name in (*_OPERATORS.split(), *COMPARISONS)))
def _binary(function: Any, *args: object) -> object:
    name = function.__name__.rstrip("_")
    return binary(name, *args) if len(args) == 2 else function(*concrete(args))


@_handles(divmod)
def _divmod(_: object, a: object, b: object) -> object:
    return binary("floordiv", a, b), binary("mod", a, b)


@_handles(len)
def _len(_: object, x: Any) -> object:
    if method := special(x, "__len__"):
        return call(method, x)
    if isinstance(x := lifted(x), View) and x.shape:
        return x.shape[0]
    if isinstance(x, flow.TracedRange):
        return x.steps.length
    if has_rows(x):
        return lists.length_of(x)
    return len(example(x) if isinstance(x, (View, Array)) else x)


@_handles(range)
def _range(_: object, *args: object) -> object:
    args = tuple(map(mixed.as_index, args))
    try:
        return range(*concrete(args))
    except ConcretizationError:
        range(*map(example, args[:2]))  # which checks their types
    start, stop, step = (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]
    if isinstance(step, Array):
        raise_unless(lambda: step != 0, ValueError, message := "the step of a range is zero.")
        step = checked(_real(step), step != 0, message).astype(int)
    ends = (
        weak(_scalar(x).astype(int)) if isinstance(x, (Array, View)) else x
        for x in (start, stop, step)
    )
    return flow.TracedRange(*(int(x) if isinstance(x, np.integer) else x for x in ends))


def _whole(items: Any) -> tuple[Array, bool] | None:
    """A long or traced sequence as an array, and whether its items are Python's numbers."""
    if has_rows(items) and (rows := lists.rows_of(items)).form.tree.is_leaf():
        return rows.as_array(), rows.form.slots[0].weak
    if isinstance(items := lifted(items), View) and items.is_traced:
        this_run().count_operation()
        return items.read(), False
    return None


@_handles(sum, math.fsum, math.prod)
def _sum(function: Any, items: Any, start: Any = UNSET) -> object:
    name, identity = ("mul", 1) if function is math.prod else ("add", 0)
    start = identity if start is UNSET else start
    total: Any
    if whole := _whole(items):
        values, is_weak = whole
        reduce = xp.prod if function is math.prod else xp.sum

        def reduced(x: Array) -> Array:
            total = reduce(x, 0, int if x.dtype == bool else x.dtype)
            if is_weak and x.dtype.kind == "i":  # Python's integers do not wrap around
                message = "this is too large for a traced integer, which has 64 bits."
                fits = abs(reduce(x.astype(float), 0)) < 2.0**63 * (1 - 1e-9)
                total = mixed.demand(total, fits, message)
            return staging.with_weak(total, is_weak)

        total = binary(name, start, fresh(mixed.by_types(reduced, [values])))
    elif is_traced([items := list(unpacked(items)), start]) or not _are_numbers(items):
        total = functools.reduce(functools.partial(binary, name), items, start)
    else:  # Python compensates its sums
        total = function(items) if function is math.fsum else function(items, start=start)
    return _convert(float, total) if function is math.fsum else total


def _are_numbers(items: Iterable[object]) -> bool:
    return all(isinstance(x, NUMBERS) for x in items)


@_handles(min, max)
def _extreme(function: Any, *args: Any, key: Any = None, **options: Any) -> object:
    if len(args) == 1 and key is None and (whole := _whole(args[0])) and whole[0].ndim == 1:
        values, is_weak = whole
        # Python keeps what it has unless the next item is better, which a NaN never is.
        if mixed.is_mixed(values):
            place = (xp.nanargmax if function is max else xp.nanargmin)(values)
            return operators.item(args[0], xp.where(xp.isnan(values[0]), 0, place))
        found = (xp.nanmax if function is max else xp.nanmin)(values)
        return staging.with_weak(xp.where(xp.isnan(values[0]), values[0], found), is_weak)
    items = list(unpacked(args[0])) if len(args) == 1 else list(args)
    if not items:
        return function(items, **options)
    if key and items[1:] and all(map(flow.is_lasting, items)):
        scores = [call(key, item) for item in items]
        at: Any = _extreme(
            function, range(len(items)), key=functools.partial(operator.getitem, scores)
        )
        return load(Choice(items, at)) if isinstance(at, Array) else items[at]
    best, score = items[0], call(key, items[0]) if key else items[0]
    for other in items[1:]:
        other_score = call(key, other) if key else other
        is_better = truth(binary("gt" if function is max else "lt", other_score, score))
        best = _either(is_better, other, best)
        score = _either(is_better, other_score, score) if key else best
    return best


def _either(test: bool | Array, a: Any, b: Any) -> object:
    if isinstance(test, Array) and _are_numbers([a, b]):
        return mixed.selected(test, a, b)
    return flow.choose(test, lambda: a, lambda: b)


@_handles(sorted)
def _sorted(_: object, items: Any, *, key: Any = None, reverse: bool = False) -> object:
    items = list(unpacked(items))
    scores = [call(key, item) for item in items] if key else items
    fields = [x if isinstance(x, tuple) else (x,) for x in scores]
    is_table = len(set(map(len, fields))) == 1 and all(map(_are_numbers, fields))
    if not (is_table and is_traced(scores)):
        places = sorted(range(len(items)), key=scores.__getitem__, reverse=reverse)
        return this_run().made([items[place] for place in places])
    this_run().count_operation()
    order = xp.arange(len(items))[:: -1 if reverse else 1]
    for column in reversed(list(zip(*fields, strict=True))):
        values = xp.asarray(column)
        # Where a NaN would go depends on the steps of Python's algorithm.
        values = mixed.demand(values, ~xp.isnan(values).any(), "sorted() meets a NaN. Use np.sort.")
        order = order[xp.argsort(values[order])]
    order = order[:: -1 if reverse else 1]
    if all(map(flow.is_lasting, items)) or all(isinstance(item, str) for item in items):
        return this_run().made([Choice(items, place) for place in order])
    rows = lists.rows_of(items)
    return this_run().made([rows.item(place) for place in order])


@_handles(bisect.bisect_left, bisect.bisect_right)
def _bisect(function: Any, table: object, x: object, *ends: object, **options: object) -> object:
    if ends or options or not is_traced([table, x]):
        return function(*concrete([table, x, *ends]), **options)
    return weak(
        xp.searchsorted(plain(table, True), _scalar(x), function.__name__.partition("_")[2])
    )


@_handles(any, all)
def _any(function: Any, items: Any) -> object:
    if (whole := _whole(items)) and whole[0].ndim == 1:
        return weak(getattr(xp, function.__name__)(whole[0]))
    traced = []
    for test in map(truth, unpacked(items)):
        if test is (function is any):
            return test
        traced += [test] if isinstance(test, Array) else []
    return weak(getattr(xp, function.__name__)(xp.asarray(traced))) if traced else function is all


@_handles(isinstance, type, hasattr, callable, np.isscalar, np.iterable)
def _ask(function: Any, x: Any, *args: Any) -> object:
    if function is hasattr and isinstance(field := fields_of(x).get(args[0]), Maybe):
        return weak(field.is_set)
    return asked(lambda y: function(y, *args), range(0) if isinstance(x, flow.TracedRange) else x)


@_handles(getattr)
def _getattr(_: object, owner: object, name: str, default: object = UNSET) -> object:
    if default is UNSET:
        return operators.attribute(owner, name)
    has_it = _ask(hasattr, owner, name)
    return flow.choose(has_it, lambda: operators.attribute(owner, name), lambda: default)


@_handles(vars)
def _vars(_: object, owner: object) -> object:
    return operators.attribute(owner, "__dict__")


@_handles(setattr)
def _setattr(_: object, owner: object, name: str, value: object) -> None:
    operators.Attributes(owner)[name] = value


@_handles(str, repr, format)
def _text(function: Any, *args: object) -> object:
    method = special(args[0], f"__{function.__name__}__") if args else None
    return call(method, *args) if method else text(function, *args)


@_handles(print, warnings.warn)
def show(function: Any, *args: object, **kwargs: object) -> None:
    if function is warnings.warn:
        kwargs = {name: value for name, value in kwargs.items() if name == "category"}

    def now(x: Any) -> object:
        """The user's objects may have changed by the time that the program runs."""
        return _text(str, x) if is_plain_object(x) and function is print else x

    each_time(function, *map(now, args), **kwargs)


@_handles(time.time, time.perf_counter, time.monotonic, time.process_time)
def _clock(function: Callable[[], float]) -> Array:
    this_run().count_operation()
    return weak(io_callback(function, ShapeDtypeStruct((), float)))


@_handles(copy.copy, copy.deepcopy)
def _copy(function: Any, value: object) -> object:
    copies: dict[int, object] = {}

    def part(x: Any) -> Any:
        return of(x) if function is copy.deepcopy else x

    def of(x: Any) -> Any:
        new: Any
        if id(x) in copies:
            return copies[id(x)]
        if isinstance(view := lifted(x), View):
            new = copies[id(x)] = view.copy_of()
            new.buffer.is_ordered = view.is_ordered
        elif isinstance(x, Choice):
            return Choice(list(map(part, x.options)), x.index)
        elif isinstance(x, tuple):
            return tuple_like(x, list(map(part, x)))
        elif type(x) is list:
            new = copies[id(x)] = this_run().made([])
            new += map(part, lists.expanded(x) if function is copy.deepcopy else x)
        elif type(x) is dict:
            new = copies[id(x)] = this_run().made({})
            new.update((key, part(item)) for key, item in x.items())
        elif is_plain_object(x) and not hasattr(x, f"__{function.__name__}__"):
            new = copies[id(x)] = this_run().made(blank(type(x)))
            fields = {name: part(field) for name, field in fields_of(x).items()}
            this_run().contents(Fields, new).store(fields)
        else:
            return adopted([function(this_run().require_current(x))])
        return new

    return of(value)


@_handles(dataclasses.replace)
def _replace(_: object, old: Any, /, **changes: object) -> object:
    names = (field.name for field in dataclasses.fields(old) if field.init)
    return call(type(old), **{name: operators.attribute(old, name) for name in names} | changes)


@_handles(eval, exec, locals, input, open, breakpoint)
def _refuse(function: Any, *args: object, **kwargs: object) -> None:
    raise refusal(f"{function.__name__}() cannot be compiled. Call it outside the function.")


# For each of `math`'s functions that may raise, where it does not. Others are checked by results.
_DOMAINS: dict[str, Callable[..., Array] | None] = {
    "sqrt": lambda x: ~(x < 0),
    **dict.fromkeys(["log", "log2", "log10"], lambda x: ~(x <= 0)),
    **dict.fromkeys(["asin", "acos"], lambda x: ~(abs(x) > 1)),
    **dict.fromkeys("sin cos tan atan atan2 tanh asinh erf erfc fabs copysign cbrt".split()),  # noqa: SIM905
    **dict.fromkeys("hypot degrees radians isnan isinf isfinite nextafter".split()),  # noqa: SIM905
}
_OVERFLOWING = ("exp", "exp2", "expm1", "sinh", "cosh", "ldexp")
_OTHER_NAMES = {"lgamma": "gammaln", "phase": "angle"}


def call_math(function: Any, args: Iterable[object], kwargs: dict[str, Any]) -> object:
    """A function of `math` or `cmath`."""
    name, args = function.__name__, list(args)
    if not is_traced([args, kwargs]):
        return function(*plain(args), **plain(kwargs))
    if name == "isclose":
        a, b = map(_scalar, args)
        room = xp.maximum(
            xp.maximum(abs(a), abs(b)) * kwargs.get("rel_tol", 1e-9), kwargs.get("abs_tol", 0.0)
        )
        return weak((a == b) | ((abs(a - b) <= room) & xp.isfinite(a - b)))
    if name == "dist":
        return weak(xp.linalg.norm(xp.subtract(*plain(args, True)).astype(float)))
    if name == "log" and args[1:]:
        return binary("truediv", *(call_math(function, [x], {}) for x in args))
    is_special = name in ("erf", "erfc", "gamma", "lgamma")
    library = load_module("ferrule.scipy.special") if is_special else xp
    ours = getattr(library, _OTHER_NAMES.get(name, name), None)
    if ours is None or name in ("modf", "frexp", "remainder", "gcd", "lcm"):
        try:
            return function(*concrete(args), **concrete(kwargs))
        except ConcretizationError:
            raise refusal(f"{name} cannot take a traced number. Use NumPy's or SciPy's.") from None
    is_complex = function.__self__ is cmath
    values = [_scalar(x).astype(complex) if is_complex else _real(x) for x in args]
    values[1:] = map(_scalar, args[1:]) if name == "ldexp" else values[1:]
    result: Any = functools.reduce(ours, values, 0.0) if name == "hypot" else ours(*values)
    if name in _DOMAINS and (_DOMAINS[name] is None or (is_complex and name == "sqrt")):
        return weak(result)
    if (domain := _DOMAINS.get(name)) and not is_complex:
        holds = domain(*values)
    else:
        holds = xp.isfinite(result) | ~functools.reduce(operator.and_, map(xp.isfinite, values))
    error = OverflowError if name in _OVERFLOWING else ValueError
    message = f"the argument is outside the domain of math.{name}."
    if is_complex or name not in (*_DOMAINS, *_OVERFLOWING, "acosh", "atanh", "log1p", "fmod"):
        return kept_if_tried(checked(result, holds, message, error))  # Python has either error
    if this_run().checks_domains:
        raise_unless(lambda: holds, error, message)
    return checked(result, holds, message, error)
