"""Masks on a counter, as bounds of its loop.

In `sum(where(arange(n) < i, x, 0))` the iterations from `i` on change nothing, so the loop may stop
there. The mask stays in the body, so a back end that ignores a bound still gives the right result.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

from ferrule import primitives as prims
from ferrule.backends.cpu.ir import expressions as ex
from ferrule.backends.cpu.ir.expressions import Expr
from ferrule.backends.cpu.ir.statements import Nest, Store

# Expressions, each of which must be at least 0.
Conditions: TypeAlias = frozenset[Expr]
_NONE: Conditions = frozenset()


@ex.remembered
def bounds_of(nest: Nest) -> dict[Expr, list[Expr]]:
    """For some counters, what must not be negative for an iteration to change anything.

    Each expression moves by 1 or -1 with its counter, and otherwise only with loops further out.
    """
    found = defaultdict(list)
    for counter in nest.counters:
        if counter.limit:
            found[counter].append(ex.affine([(counter.limit, 1), (counter, -1)], -1))
    if not any(expr.op == "nonnegative" for expr in nest.nodes):
        return found
    zeros = _zero_unless(nest.nodes)
    needs = [(s, _implied(s.guard) | _changes_nothing_unless(s, zeros)) for s in nest.stores]
    common = frozenset.intersection(*(conditions for _, conditions in needs))
    for condition in sorted(common, key=lambda expr: expr.serial):
        loops = [counter for counter in nest.counters if counter in condition.counters]
        if not loops or not condition.bounds:
            continue
        *outer, counter = loops
        is_a_bound = ex.step_along(condition, counter) in (1, -1) and nest.vector not in outer
        if is_a_bound and not any(_must_visit(s, counter, condition) for s in nest.stores):
            found[counter].append(condition)
    return found


def moving_bounds(nest: Nest) -> list[Expr]:
    """Those that depend on more than their own counter, as in a triangle or a sparse row."""
    found = bounds_of(nest).items()
    return [x for counter, each in found for x in each if ex.linear_parts(x)[0].keys() != {counter}]


def trimmed(nest: Nest) -> Nest:
    """With loops over just what fixed bounds leave, such as a grid's interior, and so no masks."""
    moved: dict[Expr, Expr] = {}
    counters, tiled, halo = list(nest.counters), nest.tiled, nest.halo
    for counter, bounds in bounds_of(nest).items():
        if counter.limit or not isinstance(counter.extent, int):
            continue
        start, stop = 0, counter.extent
        for terms, offset in map(ex.linear_parts, bounds):
            if terms == {counter: 1} and isinstance(offset, int):
                start = max(start, -offset)
            elif terms == {counter: -1} and isinstance(offset, int):
                stop = min(stop, offset + 1)
        if 0 < stop - start < counter.extent:
            inner = counters[counters.index(counter)] = ex.counter(stop - start)
            moved[counter] = ex.scaled(inner, 1, start)
            if counter is tiled:
                low, high = halo or (0, 0)
                tiled, halo = inner, (low - start, high - start)
    if not moved:
        return nest
    results = ex.rewrite(nest.nodes, moved)
    stores = tuple(store.mapped(results) for store in nest.stores)
    return replace(nest, counters=tuple(counters), stores=stores, tiled=tiled, halo=halo)


def lengths_along(nest: Nest, counter: Expr) -> list[Expr]:
    """Some limits on the steps that `counter` takes, each from its bounds above and below."""
    bounds = bounds_of(nest).get(counter, [])
    lower = [counter, *(x for x in bounds if ex.step_along(x, counter) == 1)]
    upper = [x for x in bounds if ex.step_along(x, counter) == -1]
    lengths = (ex.affine([(low, 1), (high, 1)], 1) for low in lower for high in upper)
    return [length for length in lengths if length.counters.isdisjoint(nest.counters)]


def needed_only_if(nest: Nest) -> dict[Expr, Conditions]:
    """For each load, conditions without any one of which its value goes unused."""
    needs: dict[Expr, Conditions] = {}

    def need(expr: Expr, conditions: Conditions) -> None:
        needs[expr] = needs.get(expr, conditions) & conditions

    for store in nest.stores:
        need(store.guard, _NONE)
        for part in (store.value, *store.indices):
            need(part, _implied(store.guard))
    for expr in reversed(nest.nodes):
        for place, arg in enumerate(expr.args):
            own = _NONE
            if place and expr.op == "select":
                own = _implied(expr.args[0], place == 1)
            elif expr.op == "and" and expr.dtype.kind == "b":
                own = _implied(expr.args[1 - place])
            need(arg, needs[expr] | own)
    return {load: needs[load] for load in nest.loads}


def _must_visit(store: Store, counter: Expr, condition: Expr) -> bool:
    """A first store to an element is never skipped, and adding 0 turns -0 into 0."""
    if condition in _implied(store.guard):
        return False
    adds_floats = store.combine == "add" and store.buffer.dtype.kind == "f"
    if adds_floats and condition in _equal_unless(
        store.value, ex.constant(-0.0, store.value.dtype)
    ):
        adds_floats = False
    return counter in store.counters and (store.initialises or adds_floats)


def _changes_nothing_unless(store: Store, zeros: dict[Expr, Conditions]) -> Conditions:
    dtype = store.buffer.dtype
    if store.combine == "add" or (store.combine == "max" and dtype.kind == "b"):
        return zeros[store.value]
    if store.combine:
        return _equal_unless(store.value, ex.constant(prims.identity(store.combine, dtype), dtype))
    return _equal_unless(store.value, ex.load(store.buffer, store.indices))


def _equal_unless(value: Expr, idle: Expr) -> Conditions:
    if value.op == "select" and idle in value.args[1:]:
        holds = value.args[2] is idle
        return _implied(value.args[0], holds) | _equal_unless(value.args[2 - holds], idle)
    if value.op == "add" and value.args[0] is idle:
        return _equal_unless(value.args[1], ex.constant(-0.0, value.dtype))
    return _NONE


def _zero_unless(nodes: Sequence[Expr]) -> dict[Expr, Conditions]:
    """For each of `nodes`, conditions without any one of which it is zero."""
    zeros: dict[Expr, Conditions] = {}
    for expr in nodes:
        args, found = expr.args, _NONE
        if expr.op == "load":
            found = _implied(args[0])
        elif expr.op == "select" and _is_zero(args[2]):
            found = _implied(args[0]) | zeros[args[1]]
        elif expr.op == "select" and _is_zero(args[1]):
            found = _implied(args[0], holds=False) | zeros[args[2]]
        elif expr.dtype.kind == "b":
            found = _implied(expr)
        elif expr.op in ("mul", "term") and expr.dtype.kind != "f":
            found = zeros[args[0]] | zeros[args[1]]
        elif expr.op in ("mul", "term", "add", "sub", "neg", "abs", "convert"):
            # One zero factor is not enough, since the other may be NaN or infinite.
            found = frozenset.intersection(*(zeros[arg] for arg in args))
        zeros[expr] = found
    return zeros


def as_masked_index(index: Expr) -> tuple[Expr, Expr] | None:
    """The test and the position in `select(test, position, -1)`, as padding is indexed."""
    is_masked = index.op == "select" and index.args[2].is_constant and index.args[2].payload < 0
    return (index.args[0], index.args[1]) if is_masked else None


def _is_zero(expr: Expr) -> bool:
    return expr.is_constant and expr.payload == 0


def _implied(test: Expr, holds: bool = True, depth: int = 3) -> Conditions:
    """What follows if the boolean `test` has the value `holds`."""
    found, pending = set(), {(test, holds)}
    while pending:
        test, holds = pending.pop()
        if test.op == "nonnegative":
            if holds and (masked := as_masked_index(test.args[0])):
                pending.add((masked[0], True))
            found.add(test.args[0] if holds else ex.scaled(test.args[0], -1, -1))
        elif test.op == ("and" if holds else "or"):
            pending.update((arg, holds) for arg in test.args)
        elif test.op == "or" and depth:
            found |= frozenset.intersection(*(_implied(x, True, depth - 1) for x in test.args))
        elif test.op == "select" and holds and _is_zero(test.args[2]):
            pending.update((arg, True) for arg in test.args[:2])
        elif test.op == "not":
            pending.add((test.args[0], not holds))
    return frozenset(found)
