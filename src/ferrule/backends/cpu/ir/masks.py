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
    needs = [(store, _changes_nothing_unless(store, zeros)) for store in nest.stores]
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


def _must_visit(store: Store, counter: Expr, condition: Expr) -> bool:
    """A first store to an element is never skipped, and adding 0 turns -0 into 0."""
    adds_floats = store.combine == "add" and store.buffer.dtype.kind == "f"
    if adds_floats and condition in _equal_unless(
        store.value, ex.constant(-0.0, store.value.dtype)
    ):
        adds_floats = False
    return counter in store.counters and (store.initialises or adds_floats)


def _changes_nothing_unless(store: Store, zeros: dict[Expr, Conditions]) -> Conditions:
    if store.combine == "add":
        return zeros[store.value]
    dtype = store.buffer.dtype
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


def _is_zero(expr: Expr) -> bool:
    return expr.is_constant and expr.payload == 0


def _implied(test: Expr, holds: bool = True) -> Conditions:
    """What follows if the boolean `test` has the value `holds`."""
    found, pending = set(), {(test, holds)}
    while pending:
        test, holds = pending.pop()
        if test.op == "nonnegative":
            found.add(test.args[0] if holds else ex.scaled(test.args[0], -1, -1))
        elif test.op == ("and" if holds else "or"):
            pending.update((arg, holds) for arg in test.args)
        elif test.op == "not":
            pending.add((test.args[0], not holds))
    return frozenset(found)
