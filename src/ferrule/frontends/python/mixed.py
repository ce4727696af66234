"""Numbers whose type depends on the path taken, as that of `max(x, 0)` does.

Such a number is an array of a dtype that holds it exactly on every path. Beside it are kept its
cases: the types that Python may have for it, and when. An operation that can tell them apart is
done for each. Most cannot, and then the compiler drops the cases.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ferrule import Array, ShapedArray
from ferrule import numpy as xp
from ferrule.errors import require
from ferrule.extend import Dim, staging
from ferrule.frontends.cells import Slot
from ferrule.frontends.python.state import ConversionError, refusal, this_run

_EXACT, _MOST_CONSTANTS = 2**53, 8
_FIX = "Give it one type on every path, as by writing 0.0 for 0, or with float()."


class Type(NamedTuple):
    dtype: np.dtype
    weak: bool  # whether it is one of Python's own

    @staticmethod
    def of(value: Any) -> Type:
        slot = Slot.of(value)
        return Type(slot.type.dtype, slot.weak)

    def slot(self, shape: Any = ()) -> Slot:
        return Slot(ShapedArray(shape, self.dtype), self.weak)

    def example(self) -> Any:
        return self.dtype.type(0).item() if self.weak else self.dtype.type(0)

    def promoted(self, other: Type) -> Type:
        return Type(np.result_type(self.example(), other.example()), self.weak and other.weak)


_INT, _INT64 = Type(np.dtype(int), True), Type(np.dtype(int), False)


class Case(NamedTuple):
    holds: Any
    constants: tuple[Any, ...] = ()  # if it is known to be one of a few


Cases: TypeAlias = dict[Type, Case]


def is_mixed(value: object) -> bool:
    return isinstance(value, Array) and id(value) in this_run().mixed


def cases_of(value: Any) -> Cases:
    if is_mixed(value):
        return this_run().mixed[id(value)][1]
    is_constant = isinstance(value, (int, float, complex, np.generic))
    return {Type.of(value): Case(True, (value,) if is_constant else ())}


def with_cases(value: Array, cases: Cases) -> Array:
    """With none, it has the type of its array on every path."""
    if len(cases) == 1:
        return next(iter(cases)).slot(value.shape).fit(value)
    value = staging.with_weak(staging.with_weak(value, not value.weak), value.weak)  # a new object
    if cases:
        this_run().mixed[id(value)] = value, cases
    return value


def like(part: Any, whole: object) -> Any:
    """For some of the elements of an array."""
    return with_cases(part, cases_of(whole)) if is_mixed(whole) else part


def merged(cases: Iterable[tuple[Type, Case]]) -> Cases:
    result: Cases = {}
    for type, case in cases:
        if (old := result.get(type)) is not None:
            both = tuple({repr(x): x for x in (*old.constants, *case.constants)}.values())
            is_known = old.constants and case.constants and len(both) <= _MOST_CONSTANTS
            case = Case(_either(old.holds, case.holds), both if is_known else ())
        result[type] = case
    return result


def possible(values: Iterable[object], is_loop: bool) -> dict[Type, tuple[Any, ...]]:
    """The types that any of `values` may have, with their constants. A loop would add ever more."""
    cases = merged((t, Case(True, c.constants)) for x in values for t, c in cases_of(x).items())
    found = {type: cases[type].constants for type in in_order(cases)}
    return {type: () if is_loop and each[1:] else each for type, each in found.items()}


def in_order(types: Iterable[Type]) -> tuple[Type, ...]:
    return tuple(
        sorted(types, key=lambda t: ("buifc".index(t.dtype.kind), t.dtype.itemsize, t.weak))
    )


def holds(value: object, type: Type) -> Any:
    return cases_of(value).get(type, Case(False)).holds


def _both(a: Any, b: Any) -> Any:
    return b if a is True else a if b is True else xp.logical_and(a, b)


def _either(a: Any, b: Any) -> Any:
    return True if a is True or b is True else a if a is b else xp.logical_or(a, b)


def holder(values: Sequence[Any]) -> Type:
    """The type of the array that stands for any of `values`."""
    common = functools.reduce(Type.promoted, map(Type.of, values))
    if common.dtype.itemsize < 8 or common.dtype in (np.complex64, np.uint64):
        lost = (x for x in values if Type.of(x).weak and not fits(x, common.dtype))
        return Type(np.result_type(common.dtype, *(Type.of(x).dtype for x in lost)), False)
    return common


def fits(number: Any, dtype: np.dtype) -> bool:
    if isinstance(number, (Array, Dim)):
        return bool(np.can_cast(Type.of(number).dtype, dtype))
    with np.errstate(all="ignore"):
        return bool(np.array(number).astype(dtype).item() == number or number != number)


def held(value: Any, dtype: np.dtype, when: Any = True) -> Any:
    """`value`, which is about to be held in `dtype`. It raises if that would round an integer."""
    own = Type.of(value).dtype
    if own.kind not in "iu" or own.itemsize < 8 or dtype.kind not in "fc":
        return value
    if isinstance(value, (int, np.integer)):
        if abs(int(value)) <= _EXACT:
            return value
        is_exact: Any = False
    else:
        value = staging.with_weak(xp.asarray(value), False)
        if not value.shape and max(map(abs, staging.bounds_of(value))) <= _EXACT:
            return value
        is_exact = (value <= _EXACT) & (value >= (-_EXACT if own.kind == "i" else 0))
    message = f"this integer is beyond 2**53, and on another path it is a float. {_FIX}"
    is_sound = xp.logical_or(is_exact, xp.logical_not(when))
    return require(
        xp.asarray(float(value) if is_exact is False else value, dtype),
        is_sound,
        message,
        ConversionError,
    )


def demand(value: Array, is_sound: Any, message: str) -> Array:
    """`value`, of any dtype, unless the program has to refuse when it runs."""
    if value.dtype.kind in "fc":
        return require(value, is_sound, message, ConversionError)
    return xp.where(require(0.0, is_sound, message, ConversionError) == 0, value, ~value)


def settled(value: Any) -> Any:
    """An array where its cases cannot follow it. It raises if it has another dtype in Python."""
    if not is_mixed(value):
        return value
    own = (case.holds for type, case in cases_of(value).items() if type.dtype == value.dtype)
    message = f"this array is made of numbers whose type depends on the path taken. {_FIX}"
    return demand(value, functools.reduce(_either, own, False), message)


def as_index(value: Any) -> Any:
    """For a number that is an integer on some paths only. It raises on the others."""
    cases = cases_of(value) if is_mixed(value) else {}
    integers = {type: case for type, case in cases.items() if type.dtype.kind in "iu"}
    if len(integers) in (0, len(cases)):
        return value
    is_integer = functools.reduce(_either, (case.holds for case in integers.values()))
    message = f"this must be an integer, but on the path taken it is none. {_FIX}"
    return with_cases(
        demand(_cast(xp.where(is_integer, value, 0), _INT64), is_integer, message), integers
    )


def as_python(values: np.ndarray, types: Sequence[Type], flags: Sequence[object]) -> object:
    """What Python has, once all is known."""
    type = next(type for type, flag in zip(types, flags, strict=True) if flag)
    values = (values if type.dtype.kind == "c" else values.real).astype(type.dtype)
    return values.item() if type.weak else values if values.shape else values[()]


def _cast(value: Any, type: Type) -> Array:
    is_real = Type.of(value).dtype.kind == "c" and type.dtype.kind != "c"
    return type.slot(np.shape(value)).fit(xp.real(value) if is_real else value)


def selected(test: Array, a: Any, b: Any) -> Array:
    """`a if test else b`, for numbers."""
    slot, sides = holder([a, b]).slot(), [(a, test), (b, xp.logical_not(test))]
    result = xp.where(test, *(slot.fit(held(x, slot.type.dtype, when)) for x, when in sides))
    return with_cases(staging.with_weak(result, slot.weak), merged(_cases_when(sides)))


def _cases_when(sides: Iterable[tuple[Any, Any]]) -> Iterable[tuple[Type, Case]]:
    for value, when in sides:
        for type, case in cases_of(value).items():
            yield type, Case(_both(when, case.holds), case.constants)


def _groups(operands: Sequence[Any]) -> Cases:
    """The types that `operands` may be promoted to. Each constant has a number for each operand."""

    def paired(x: Case, y: Case) -> Case:
        constants = tuple((*xs, y) for xs, y in itertools.product(x.constants, y.constants))
        return Case(_both(x.holds, y.holds), () if constants[_MOST_CONSTANTS:] else constants)

    groups = {t: paired(Case(True, ((),)), c) for t, c in cases_of(operands[0]).items()}
    for operand in operands[1:]:
        pairs = itertools.product(groups.items(), cases_of(operand).items())
        groups = merged((a.promoted(b), paired(x, y)) for (a, x), (b, y) in pairs)
    return groups


def by_types(
    function: Callable[..., Any],
    operands: Sequence[Any],
    is_alike: Callable[[Type, Type], bool] | None = None,
) -> Any:
    """`function(*operands)`, which promotes them to one type, and gives an array or several.

    `is_alike` says whether it has the same values for the first type as for the second.
    """
    if not any(map(is_mixed, operands)):
        return function(*operands)
    groups, usual = _groups(operands), functools.reduce(Type.promoted, map(Type.of, operands))
    if len(groups) == 1 and (type := next(iter(groups))).dtype == usual.dtype:
        return function(*operands)

    if is_alike and groups.keys() == {_INT, _INT64} and not groups[_INT].constants:
        # They differ only where Python's rules raise, and an index keeps its bounds this way.
        result = function(*(_cast(x, _INT) if is_mixed(x) else x for x in operands))
        own = Type.of(result)
        cases = {own: Case(groups[_INT].holds), Type(own.dtype, False): Case(groups[_INT64].holds)}
        return with_cases(staging.with_weak(result, False), cases)

    def narrowed(x: Any, type: Type, when: Any) -> Any:
        if not is_mixed(x):
            return x
        # In another case it could raise, or give a derivative that is NaN.
        return _cast(x if len(groups) == 1 else xp.where(when, x, xp.ones_like(x)), type)

    general = function(*operands) if any(t.dtype == usual.dtype for t in groups) else None
    results, needed = [], []
    for type, (when, constants) in groups.items():
        found, is_same = [], general is not None and type == usual
        if is_alike and not is_same and constants:
            with contextlib.suppress(ArithmeticError), np.errstate(all="ignore"):
                wide = [function(*np.array(each, usual.dtype)) for each in constants]
                found = [function(*each) for each in constants]
                is_same = general is not None and all(map(_is_equal, found, wide))
        if not found or (found[1:] and not is_same):
            found = [general if is_same else function(*(narrowed(x, type, when) for x in operands))]
        is_same |= general is not None and is_alike is not None and is_alike(type, usual)
        results += [(result, when) for result in found]
        needed += [not is_same] * len(found)
    return _gathered(general, results, needed, _are_plain(groups))


def _is_equal(a: Any, b: Any) -> bool:
    return bool(a == b.item()) and repr(complex(a)) == repr(complex(b))


def _are_plain(types: Iterable[Type]) -> bool:
    return all(type.dtype in (np.int64, np.float64) for type in types)


def _gathered(
    general: Any, results: Sequence[tuple[Any, Any]], needed: Sequence[bool], are_plain: bool
) -> Any:
    """One value for the `results` of all cases. `general` serves for those not `needed`."""
    values = [value for value, _ in results]
    if isinstance(first := values[0], (tuple, list)):
        parts = [
            _gathered(general and general[n], [(x[n], w) for x, w in results], needed, are_plain)
            for n in range(len(first))
        ]
        return getattr(first, "_make", type(first))(parts)
    is_known = not any(isinstance(x, Array) for x in (general, *values))
    if is_known and len(set(map(repr, values))) == 1:
        return first
    if not all(isinstance(x, (Array, int, float, complex, np.generic)) for x in values) or (
        len({getattr(x, "shape", ()) for x in values}) > 1
    ):
        raise refusal(f"this depends on the type of a number, and that on the path taken. {_FIX}")
    cases = merged(_cases_when(results))
    dtypes = {type.dtype for type in cases}
    # Where integers give the dtype that floats do, they were made floats first.
    is_converted = are_plain and len(dtypes) == 1 and not any(type.weak for type in cases)
    if general is not None and is_converted and general.dtype in dtypes:
        return general
    chosen = [pair for pair, is_needed in zip(results, needed, strict=True) if is_needed]
    own = holder([x for x, _ in chosen] + ([] if general is None else [general]))
    slot = own.slot(np.shape(first) if not isinstance(first, Array) else first.shape)
    value = None if general is None else slot.fit(general)
    for result, when in chosen:
        result = slot.fit(held(result, own.dtype, when))
        value = result if value is None else xp.where(when, result, value)
    return with_cases(slot.fit(value), cases)


def asked(function: Callable[[Any], Any], value: Array) -> Any:
    """The answer to a question about the type of `value`, as `isinstance` gives it."""
    answers = [(function(type.example()), case.holds) for type, case in cases_of(value).items()]
    if all(answer == answers[0][0] for answer, _ in answers):
        return answers[0][0]
    if not all(isinstance(answer, bool) for answer, _ in answers):
        raise refusal(f"the type of this depends on the path taken. {_FIX}")
    flags = (xp.asarray(flag) for answer, flag in answers if answer)
    return staging.with_weak(functools.reduce(operator.or_, flags), True)


def tag_of(value: object, types: Sequence[Type]) -> Any:
    """The place of its type among `types`."""
    places = [(types.index(type), case.holds) for type, case in cases_of(value).items()]
    tag: Any = np.int8(places[0][0])
    for place, flag in places[1:]:
        tag = xp.where(flag, np.int8(place), tag)
    return tag


def tagged(value: Array, tag: Array, types: Sequence[Type]) -> Array:
    return with_cases(value, {type: Case(tag == place) for place, type in enumerate(types)})


def all_tagged(values: Array, tags: Array, types: Sequence[Type]) -> Array:
    """The array that NumPy makes of numbers with these tags."""
    cases = {Type(np.dtype(bool), False): Case(xp.asarray(tags.shape[0]) > 0)}
    for place, type in enumerate(types):
        has, before = (tags == place).any(), cases.items()
        pairs = [(t, Case(c.holds & ~has)) for t, c in before]
        pairs += [(t.promoted(Type(type.dtype, False)), Case(c.holds & has)) for t, c in before]
        cases = merged(pairs)
    if all(type.dtype != bool for type in types):
        del cases[Type(np.dtype(bool), False)]
    # With no items, it is an array of floats.
    empty = Type(np.result_type(*(t.dtype for t in cases)), False), Case(~(tags >= 0).any())
    return with_cases(values.astype(empty[0].dtype), merged([*cases.items(), empty]))
