"""Expressions: the value of one element, as a function of loop counters.

Equal expressions are one object, so sharing is found by construction and `is` compares them.
Every expression is total. A load outside its buffer gives zero, because it carries a guard
unless its indices are proved to be in range. So an expression may be moved, or computed in
vector lanes that nobody reads, and no index can touch memory that it should not.

Besides the elementwise primitives, an `op` is one of

    constant      `payload` is its value
    counter       runs over range(extent), or over the part of that below its limit
    affine        sum(coefficient * arg) + offset, in int64; `payload` is (coefficients, offset)
    nonnegative   whether its int64 argument is at least 0
    clamp         its first argument, moved into the range from 0 to its second
    term          a product that is about to be summed, and may share that sum's rounding
    load          args are (guard, *indices), and `payload` is the buffer
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from operator import attrgetter
from typing import Any, TypeAlias, TypeVar, TypeVarTuple

import numpy as np

from ferrule import primitives as prims
from ferrule.backends.cpu.ir.buffers import Buffer, is_small
from ferrule.core import dims
from ferrule.core.dims import Size
from ferrule.core.types import BOOL, INDEX

Bounds: TypeAlias = "tuple[Size, Size] | None"
Indices: TypeAlias = "tuple[Expr, ...]"

_IMPLS = {p.name: p.rules["impl"] for p in vars(prims).values() if isinstance(p, prims.Elementwise)}
# Marks a remainder by the length of an axis. Were that 0, the guard of any access would fail.
_OF_AN_INDEX = "of an index"
_MOST_CASES = 3
_by_age = attrgetter("serial")
_pool: ContextVar[dict[Any, Expr]] = ContextVar("expression_pool")
_answers: ContextVar[dict[Any, Any]] = ContextVar("answers")
_NO_COUNTERS: frozenset[Expr] = frozenset()

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class Expr:
    """Made only by the functions below. An expression is younger than its arguments."""

    __slots__ = ("args", "bounds", "counters", "dtype", "op", "payload", "serial")

    op: str
    args: tuple[Expr, ...]
    dtype: np.dtype[Any]
    payload: Any
    serial: int
    counters: frozenset[Expr]
    bounds: Bounds  # the least and greatest value of an int64, if known

    @property
    def extent(self) -> Size:
        """Of a counter."""
        return self.payload[1]

    @property
    def limit(self) -> Expr | None:
        """Where a counter stops, if that may be short of its extent."""
        return self.payload[2] if self.op == "counter" else None

    @property
    def step(self) -> int:
        """How far a counter advances at a time."""
        return self.payload[3]

    @property
    def is_constant(self) -> bool:
        return self.op == "constant"


@contextlib.contextmanager
def expression_pool() -> Iterator[None]:
    """The scope of one compilation, within which equal expressions are shared."""
    tokens = _pool.set({}), _answers.set({})
    try:
        yield
    finally:
        _pool.reset(tokens[0])
        _answers.reset(tokens[1])


def remembered(function: Callable[[*Arguments], T]) -> Callable[[*Arguments], T]:
    """Like `functools.cache`, for as long as the current `expression_pool` lasts."""

    @functools.wraps(function)
    def answer(*arguments: *Arguments) -> T:
        answers, key = _answers.get(), (function, arguments)
        found = answers.get(key)
        if found is None:
            found = answers[key] = function(*arguments)
        return found

    return answer


def node(op: str, args: Indices, dtype: np.dtype[Any], payload: Any = None) -> Expr:
    """The expression exactly as given, with nothing simplified."""
    pool = _pool.get()
    key = (op, args, dtype, repr(payload) if op == "constant" else payload)
    expr = pool.get(key)
    if expr is None:
        expr = pool[key] = Expr()
        expr.op, expr.args, expr.dtype, expr.payload = op, args, dtype, payload
        expr.serial = len(pool)
        counters = frozenset([expr]) if op == "counter" else _NO_COUNTERS
        for arg in args:
            if not arg.counters <= counters:
                counters = counters | arg.counters if counters else arg.counters
        expr.counters = counters
        expr.bounds = _bounds(expr) if dtype == INDEX else None
    return expr


def constant(value: Any, dtype: np.dtype[Any]) -> Expr:
    kind = dtype.kind
    number = float(value) if kind == "f" else bool(value) if kind == "b" else int(value)
    return node("constant", (), dtype, number)


def counter(
    extent: Size, position: int | None = None, limit: Expr | None = None, step: int = 1
) -> Expr:
    """A new counter; or the one that every nest shares for this `position` and extent."""
    name = -len(_pool.get()) - 1 if position is None else position
    return node("counter", (), INDEX, (name, extent, limit, step))


def counter_below(limit: Expr) -> Expr:
    """A new counter over range(limit), where `limit` is an `is_index`."""
    assert limit.bounds is not None
    low, high = limit.bounds  # even one that sizes alone decide, as `n % 4`, may be below `high`
    return counter(dims.maximum(high, 0), limit=limit if limit.counters or low != high else None)


def is_index(expr: Expr) -> bool:
    """Whether it is a bounded integer that counters and sizes alone decide."""
    expr = expr if expr.dtype == INDEX else _widened(expr) or expr
    return bool(expr.bounds) and all(part.op != "load" for part in walk([expr]))


# --- Index arithmetic


def affine(terms: Iterable[tuple[Expr, Size]], offset: Size = 0) -> Expr:
    """`sum(coefficient * expr) + offset`, flattened and with like terms collected."""
    totals: dict[Expr, Size] = {}
    for expr, scale in terms:
        if expr.op == "affine":
            coefficients, shift = expr.payload
            offset += scale * shift
            for atom, coefficient in zip(expr.args, coefficients):  # noqa: B905
                totals[atom] = totals.get(atom, 0) + scale * coefficient
        elif expr.op == "constant":
            offset += scale * expr.payload
        else:
            totals[expr] = totals.get(expr, 0) + scale
    atoms, scales, offset = [], [], _wrapped(offset)
    for atom in sorted(totals, key=_by_age) if len(totals) > 1 else totals:
        if (scale := _wrapped(totals[atom])) != 0:
            atoms.append(atom)
            scales.append(scale)
    if not atoms and isinstance(offset, int):
        return node("constant", (), INDEX, offset)
    if len(atoms) == 1 and offset == 0 and scales[0] == 1:
        return atoms[0]
    return node("affine", tuple(atoms), INDEX, (tuple(scales), offset))


def _wrapped(size: Size) -> Size:
    return (size + 2**63) % 2**64 - 2**63 if isinstance(size, int) else size


def linear_parts(expr: Expr) -> tuple[dict[Expr, Size], Size]:
    """The coefficient of each atom in `expr`, and its offset."""
    if expr.op == "affine":
        return dict(zip(expr.args, expr.payload[0])), expr.payload[1]  # noqa: B905
    return ({}, expr.payload) if expr.op == "constant" else ({expr: 1}, 0)


def size(value: Size) -> Expr:
    return affine((), value)


def scaled(expr: Expr, scale: Size = 1, offset: Size = 0) -> Expr:
    return expr if scale == 1 and offset == 0 else affine([(expr, scale)], offset)


def step_along(expr: Expr, along: Expr) -> Size | None:
    """How much `expr` grows when the counter `along` does by one; None if that varies."""
    if along not in expr.counters:
        return 0
    parts, _ = linear_parts(expr)
    if any(atom is not along and along in atom.counters for atom in parts):
        return None
    return parts[along]


def divide(expr: Expr, divisor: Size) -> tuple[Expr, Expr]:
    """The floor quotient and remainder by a size, with whatever divides evenly taken out."""
    if divisor == 0:
        return size(0), size(0)
    parts, offset = linear_parts(expr)
    whole = {atom: c // divisor for atom, c in parts.items() if c % divisor == 0}
    shift = offset // divisor if isinstance(divisor, int) else 0
    rest = affine([(a, c) for a, c in parts.items() if a not in whole], offset - shift * divisor)
    if within(rest, divisor) is true():
        return affine(whole.items(), shift), rest
    quotient = node("floor_div", (rest, size(divisor)), INDEX)
    return affine([*whole.items(), (quotient, 1)], shift), node(
        "mod", (rest, size(divisor)), INDEX, _OF_AN_INDEX
    )


def _bounds(expr: Expr) -> Bounds:
    op, args = expr.op, expr.args
    if op == "constant":
        return (expr.payload, expr.payload) if abs(expr.payload) < 2**61 else None
    if op == "counter":
        return 0, expr.extent - 1 if expr.step == 1 else (expr.extent - 1) // expr.step * expr.step
    if op == "convert" and args[0].op == "load":  # a narrow table of indices
        return _bounds(args[0])
    if op == "load":
        known = expr.payload.bounds
        if known is None or args[0].is_constant:
            return known
        return dims.minimum(known[0], 0), dims.maximum(known[1], 0)
    if op == "affine":
        return _affine_bounds(expr)
    if op in ("clamp", "mod") and (b := args[1].bounds) and (op == "clamp" or _at_least(b[0], 0)):
        return 0, dims.maximum(b[1] - (op == "mod"), 0)
    if op == "floor_div" and args[0].bounds and not args[1].args and args[1].bounds:
        divisor = args[1].bounds[0]
        if isinstance(divisor, int) and divisor > 0:
            return args[0].bounds[0] // divisor, args[0].bounds[1] // divisor
    if op in ("select", "min", "max") and (a := args[-2].bounds) and (b := args[-1].bounds):
        low = dims.maximum if op == "max" else dims.minimum
        high = dims.minimum if op == "min" else dims.maximum
        return low(a[0], b[0]), high(a[1], b[1])
    is_clipped = op == "max" and args[0].op == "min"
    if is_clipped and (a := args[1].bounds) and (b := args[0].args[1].bounds):
        return a[0], dims.maximum(a[1], b[1])
    is_clipped = op == "min" and args[0].op == "max"
    if is_clipped and (a := args[1].bounds) and (b := args[0].args[1].bounds):
        return dims.minimum(a[0], b[0]), a[1]
    return None


def _affine_bounds(expr: Expr) -> Bounds:
    if limited := [atom for atom in expr.args if atom.limit]:
        return _bounds_at_ends(expr, limited[-1])
    coefficients, low = expr.payload
    high = low
    for atom, coefficient in zip(expr.args, coefficients, strict=True):
        rising = _at_least(coefficient, 0)
        if atom.bounds is None or not (rising or _at_least(0, coefficient)):
            return None
        low += coefficient * atom.bounds[not rising]
        high += coefficient * atom.bounds[rising]
    return None if _may_wrap(low) or _may_wrap(high) else _by_cases(expr, low, high)


def _by_cases(expr: Expr, low: Size, high: Size) -> Bounds:
    """A minimum is at most either argument, which bounds `min(n, i + 3) - max(0, i - 3)` by 6."""
    parts, offset = linear_parts(expr)
    extremes = [x for x in parts if x.op in ("min", "max") and all(a.bounds for a in x.args)]
    if not extremes or len(parts) == 1 or len(extremes) > _MOST_CASES:
        return low, high
    scale = parts.pop(extreme := extremes[-1])
    for arg in extreme.args if is_index(extreme) else ():
        case = affine([*parts.items(), (arg, scale)], offset).bounds
        if case and _at_least(scale, 0) == (extreme.op == "min"):
            high = case[1] if _at_least(high, case[1]) else high
        elif case:
            low = case[0] if _at_least(case[0], low) else low
    return low, high


def _bounds_at_ends(expr: Expr, innermost: Expr) -> Bounds:
    """Putting a counter's limit in its place lets outer counters cancel, as in a triangle."""
    assert innermost.limit is not None
    parts, offset = linear_parts(expr)
    step = parts.pop(innermost)
    first = affine(parts.items(), offset).bounds
    last = affine([*parts.items(), (innermost.limit, step)], offset - step).bounds
    if first is None or last is None or not (_at_least(step, 0) or _at_least(0, step)):
        return None
    return (first[0], last[1]) if _at_least(step, 0) else (last[0], first[1])


def _may_wrap(bound: Size) -> bool:
    """Whether int64 might not hold it. No size, or product of two, is taken to pass 2**45."""
    if isinstance(bound, int):
        return abs(bound) >= 2**61
    if any(len(monomial) > 2 for monomial, _ in bound.terms):
        return True
    return sum(abs(c) << 45 * bool(monomial) for monomial, c in bound.terms) >= 2**61


def _at_least(a: Size, b: Size) -> bool:
    return dims.lower_bound(a - b) >= 0


# --- Conditions


def true() -> Expr:
    return node("constant", (), BOOL, True)


def nonnegative(expr: Expr) -> Expr:
    if expr.is_constant:
        return constant(expr.payload >= 0, BOOL)
    if expr.bounds is not None:
        if _at_least(expr.bounds[0], 0):
            return true()
        if _at_least(-1, expr.bounds[1]):
            return constant(False, BOOL)
    return node("nonnegative", (expr,), BOOL)


@remembered
def within(index: Expr, length: Size) -> Expr:
    """Whether `0 <= index < length`."""
    if index.op == "counter" and index.extent == length:
        return true()
    return all_of([nonnegative(index), nonnegative(scaled(index, -1, length - 1))])


def never_equal(a: Indices, b: Indices) -> bool:
    """Whether two elements of one buffer are proved to be different ones."""
    gaps = (affine([(i, 1), (j, -1)]).bounds for i, j in zip(a, b, strict=True))
    return any(gap and (_at_least(gap[0], 1) or _at_least(-1, gap[1])) for gap in gaps)


def all_of(conditions: Iterable[Expr]) -> Expr:
    result = always = true()
    for condition in conditions:
        if condition is not always:
            result = apply("and", (result, condition), BOOL)
    return result


def clamp(index: Expr, limit: Size) -> Expr:
    """`index` moved into 0..limit; 0 if that range is empty."""
    return apply("clamp", (index, size(limit)), INDEX)


# --- Values


def load(buffer: Buffer, indices: Indices) -> Expr:
    return guarded_load(buffer, in_range(buffer, indices), indices)


def in_range(buffer: Buffer, indices: Indices) -> Expr:
    return all_of(map(within, indices, buffer.shape))


def guarded_load(buffer: Buffer, guard: Expr, indices: Indices) -> Expr:
    if guard.is_constant:
        if not guard.payload:
            return constant(0, buffer.dtype)
        values = buffer.values
        if values is not None and is_small(values) and all(index.is_constant for index in indices):
            return constant(values[tuple(i.payload for i in indices)], buffer.dtype)
    return node("load", (guard, *indices), buffer.dtype, buffer)


def select(condition: Expr, on_true: Expr, on_false: Expr) -> Expr:
    return apply("select", (condition, on_true, on_false), on_true.dtype)


def apply(op: str, args: Indices, dtype: np.dtype[Any]) -> Expr:
    """An elementwise operation, simplified only in ways that change no bit of the result."""
    simpler = _SIMPLIFIERS[op](*args) if op in _SIMPLIFIERS else None
    if op == "convert" and dtype == INDEX and args[0].dtype.kind in "iu":
        simpler, limits = _widened(args[0]), np.iinfo(args[0].dtype)
        low, high = (simpler and simpler.bounds) or (-(2**64), 0)
        simpler = simpler if _at_least(low, limits.min) and _at_least(limits.max, high) else None
    if simpler is not None:
        return simpler
    if op in _IMPLS and all(arg.is_constant for arg in args):
        params = {"new_dtype": dtype} if op in ("convert", "bitcast") else {}
        with np.errstate(all="ignore"):
            value = _IMPLS[op](*(np.array(arg.payload, arg.dtype) for arg in args), **params)
        return constant(value, dtype)
    return node(op, args, dtype)


def _widened(narrow: Expr, depth: int = 6) -> Expr | None:
    """Index arithmetic that was done in a narrower dtype, as it would be had nothing wrapped."""
    if narrow.is_constant:
        return size(narrow.payload)
    if narrow.op == "convert":
        return narrow.args[0] if narrow.args[0].dtype == INDEX else None
    if narrow.op not in ("add", "sub", "mul", "neg") or not depth:
        return None
    wide = tuple(filter(None, (_widened(arg, depth - 1) for arg in narrow.args)))
    return apply(narrow.op, wide, INDEX) if len(wide) == len(narrow.args) else None


def _is(expr: Expr, number: float) -> bool:
    return expr.is_constant and expr.payload == number


def _sum(a: Expr, b: Expr, sign: int = 1) -> Expr | None:
    if a.dtype == BOOL and _is(a, 0):  # as when the mask of a cotangent is added to a window
        return b
    return affine([(a, 1), (b, sign)]) if a.dtype == INDEX and a.bounds and b.bounds else None


def _add_any(a: Expr, b: Expr) -> Expr:
    if a.op == b.op == "select" and a.args[0] is b.args[0]:
        # The two shares of a `where` whose choices both depend on one value.
        pairs = list(zip(a.args[1:], b.args[1:], strict=True))
        if all(_is(x, 0) or _is(y, 0) for x, y in pairs):
            return select(a.args[0], *(_add_any(x, y) for x, y in pairs))
    return b if _is(a, 0) else a if _is(b, 0) else apply("add", (a, b), a.dtype)


def _mul(a: Expr, b: Expr) -> Expr | None:
    for factor, other in ((a, b), (b, a)):
        if _is(factor, 1):
            return other
        if other.bounds and factor.bounds and not factor.args and factor.op != "counter":
            return scaled(other, factor.bounds[0])
    return None


def _div(a: Expr, b: Expr) -> Expr | None:
    has_exact_inverse = b.is_constant and math.frexp(b.payload)[0] in (0.5, -0.5)
    if has_exact_inverse and 2**-14 <= abs(b.payload) <= 2**14:
        return apply("mul", (a, constant(1 / b.payload, b.dtype)), a.dtype)
    return None


def _select(condition: Expr, a: Expr, b: Expr) -> Expr | None:
    if a.op == "select" and a.args[0] is condition:
        return select(condition, a.args[1], b)
    if b.op == "select" and b.args[0] is condition:
        return select(condition, a, b.args[2])
    return _seldom(condition, a, b)


def _seldom(condition: Expr, a: Expr, b: Expr) -> Expr | None:
    if condition.is_constant or a is b:
        return a if a is b or condition.payload else b
    if a.dtype == BOOL and a.is_constant and b.is_constant and a.payload:
        return condition
    is_zero_otherwise = a is condition or (a.op == "load" and a.args[0] is condition)
    if is_zero_otherwise and b is constant(0, b.dtype):
        return a
    return None


def _and(a: Expr, b: Expr) -> Expr | None:
    if a.dtype != BOOL:
        return None
    for known, other in ((a, b), (b, a)):
        if known.is_constant:
            return other if known.payload else known
    is_implied = a.op in ("lt", "gt") and b.op == "ne" and a.args == b.args  # as in a remainder
    return a if a is b or is_implied else None


def _ordered(low: Expr, high: Expr, gap: int) -> Expr | None:
    low, high = _near(low, high), _near(high, low)
    if low.bounds and high.bounds:
        return nonnegative(affine([(high, 1), (low, -1)], -gap))
    return None


def _near(value: Expr, position: Expr) -> Expr:
    """An unbounded `value`, clipped so that comparing a `position` with it is index arithmetic."""
    if value.bounds or not position.bounds or position.counters <= value.counters:
        return value
    below = node("min", (value, size(position.bounds[1] + 1)), INDEX)
    return node("max", (below, size(position.bounds[0] - 1)), INDEX)


def _clamp(index: Expr, limit: Expr) -> Expr | None:
    if index.is_constant and limit.is_constant:
        return size(max(0, min(index.payload, limit.payload)))
    return index if nonnegative(index) is true() and _ordered(index, limit, 0) is true() else None


def _greater(a: Expr, b: Expr) -> Expr | None:
    """A test of some bits needs no subtraction, which shortens a chain of them."""
    if _is(b, 0) and a.op == "xor" and all(map(_is_a_bit_field, a.args)):
        return node("ne", a.args, BOOL)
    return _ordered(b, a, 1)


def _is_a_bit_field(expr: Expr) -> bool:
    is_widened = expr.op == "convert" and expr.args[0].dtype.itemsize < expr.dtype.itemsize
    expr = expr.args[0] if is_widened else expr
    return expr.op == "and" and any(x.is_constant and x.payload >= 0 for x in expr.args)


def _by_size(a: Expr, b: Expr) -> tuple[Expr | None, Expr | None]:
    """The smaller index and the larger, if that is known."""
    for low, high in ((a, b), (b, a)) if a.bounds and b.bounds else ():
        if _ordered(low, high, 0) is true():
            return low, high
    return None, None


def _remainder(a: Expr, b: Expr) -> Expr | None:
    return a if a.bounds and nonnegative(a) is true() and _ordered(a, b, 1) is true() else None


_SIMPLIFIERS: dict[str, Callable[..., Expr | None]] = {
    "add": _sum,
    "sub": lambda a, b: _sum(a, b, -1),
    "neg": lambda a: a.args[0] if a.op == "neg" else a.bounds and scaled(a, -1),
    "add_any": _add_any,
    "mul": _mul,
    "term": _mul,
    "div": _div,
    "min": lambda a, b: _by_size(a, b)[0],
    "max": lambda a, b: _by_size(a, b)[1],
    "mod": _remainder,
    "rem": _remainder,
    "pow": lambda a, b: apply("mul", (a, a), a.dtype) if _is(b, 2) else a if _is(b, 1) else None,
    "select": _select,
    "seldom": _seldom,
    "and": _and,
    "ne": lambda a, b: a if a.dtype == BOOL and _is(b, 0) else None,
    "lt": lambda a, b: _ordered(a, b, 1),
    "le": lambda a, b: _ordered(a, b, 0),
    "gt": _greater,
    "ge": lambda a, b: _ordered(b, a, 0),
    "clamp": _clamp,
    "nonnegative": nonnegative,
}


# --- Traversal. Nothing here recurses, since a formula may be thousands of operations deep.


def walk(roots: Iterable[Expr], known: Container[Expr] = ()) -> list[Expr]:
    """What is under `roots` and not `known`, each after its arguments and near its first use."""
    seen: dict[Expr, None] = {}
    pending = list(roots)[::-1]
    while pending:
        expr = pending[-1]
        unseen = [arg for arg in expr.args if arg not in seen and arg not in known]
        if unseen:
            pending += unseen[::-1]
        else:
            seen[pending.pop()] = None
    return list(seen)


def _rebuild(expr: Expr, args: Indices) -> Expr:
    """`expr` on other arguments."""
    if args == expr.args:
        return expr
    if expr.op == "affine":
        return affine(zip(args, expr.payload[0], strict=True), expr.payload[1])
    if expr.op == "load":
        return guarded_load(expr.payload, args[0], args[1:])
    if expr.payload is not None:
        return node(expr.op, args, expr.dtype, expr.payload)
    return apply(expr.op, args, expr.dtype)


def rewrite(
    nodes: Sequence[Expr],
    replacements: Mapping[Expr, Expr],
    visit: Callable[[Expr], Expr] | None = None,
) -> dict[Expr, Expr]:
    """What each of `nodes`, in `walk`'s order, becomes. `visit` sees each one rebuilt."""
    results = dict(replacements)
    for expr in nodes:
        if expr not in results:
            rebuilt = _rebuild(expr, tuple([results[arg] for arg in expr.args]))
            results[expr] = visit(rebuilt) if visit else rebuilt
    return results


def address(buffer: Buffer, indices: Indices) -> Expr:
    """The position of an element, in a buffer whose layout is settled."""
    return _address(buffer, buffer.order, buffer.window, tuple(indices))


@remembered
def _address(buffer: Buffer, order: object, window: object, indices: Indices) -> Expr:
    whole = affine(zip(indices, buffer.strides, strict=True))
    parts, offset = linear_parts(whole)
    if all(atom.payload is not _OF_AN_INDEX for atom in parts):
        return whole
    terms: list[tuple[Expr, Size]] = []
    for atom, coefficient in parts.items():
        terms += _without_remainders(atom, coefficient)
    return affine(terms, offset)


def _without_remainders(atom: Expr, scale: Size) -> list[tuple[Expr, Size]]:
    """Written as `e - d * (e // d)`, the remainders of a flattened index cancel its quotients."""
    if atom.payload is not _OF_AN_INDEX:
        return [(atom, scale)]
    dividend, divisor = atom.args
    parts, offset = linear_parts(dividend)
    terms = [term for a, c in parts.items() for term in _without_remainders(a, c * scale)]
    quotient = node("floor_div", atom.args, INDEX)
    return [*terms, (size(offset), scale), (quotient, -scale * linear_parts(divisor)[1])]
