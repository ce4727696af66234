"""A nest's body as the machine sees it: flat addresses, and lanes made explicit.

The vector counter `j` becomes `j + lane`, so that an expression is a vector exactly if it depends
on `lane`. Conditions on counters (padding, joins, windows) hold or fail over whole regions, so a
second body is made for the largest region, without them.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from ferrule.backends.cpu.ir import expressions as ex
from ferrule.backends.cpu.ir.buffers import Buffer
from ferrule.backends.cpu.ir.expressions import Expr
from ferrule.backends.cpu.ir.statements import Nest
from ferrule.core.dims import Size, nominal
from ferrule.core.types import BOOL


class Write(NamedTuple):
    buffer: Buffer
    address: Expr
    value: Expr
    guard: Expr


class Body(NamedTuple):
    """A `Write` for each of the nest's stores. A "read" is a load with args (guard, address).

    The `usual` nodes leave out those that only the rare choice of a "seldom" needs.
    """

    writes: list[Write]
    nodes: list[Expr]
    usual: list[Expr]


def _as_read(expr: Expr) -> Expr:
    if expr.op != "load":
        return expr
    args = expr.args[0], ex.address(expr.payload, expr.args[1:])
    return ex.node("read", args, expr.dtype, expr.payload)


def flat(expr: Expr) -> Expr:
    return ex.rewrite(ex.walk([expr]), {}, _as_read)[expr]


def flattened(nest: Nest) -> Body:
    results = ex.rewrite(nest.nodes, {}, _as_read)
    stores = (store.mapped(results) for store in nest.stores)
    return _body(
        [Write(s.buffer, ex.address(s.buffer, s.indices), s.value, s.guard) for s in stores]
    )


def _body(writes: list[Write]) -> Body:
    roots = [expr for write in writes for expr in write[1:]]
    nodes = ex.walk(roots)
    needed = set(roots)
    for expr in reversed(nodes):
        if expr in needed:
            needed.update(expr.args[::2] if expr.op == "seldom" else expr.args)
    return Body(writes, nodes, [expr for expr in nodes if expr in needed])


def substituted(body: Body, replacements: dict[Expr, Expr]) -> Body:
    def visit(expr: Expr) -> Expr:
        never = expr.op == "read" and expr.args[0].is_constant and not expr.args[0].payload
        return ex.constant(0, expr.dtype) if never else expr

    results = ex.rewrite(body.nodes, replacements, visit)
    return _body([Write(w.buffer, *(results[expr] for expr in w[1:])) for w in body.writes])


def runs_on(body: Body, outer: Expr, inner: Expr, row: Size) -> bool:
    """Whether one loop can do for both, because each row starts where the last one ended."""
    addresses = [write.address for write in body.writes]
    addresses += [expr.args[1] for expr in body.nodes if expr.op == "read"]
    for address in addresses:
        step = ex.step_along(address, inner)
        if step is None or ex.step_along(address, outer) != step * row:
            return False
    # The counters must be used for nothing else.
    roots = [expr for write in body.writes for expr in (write.value, write.guard)]
    roots += [
        a for e in body.nodes if e.op != "affine" for a in e.args[: 1 if e.op == "read" else None]
    ]
    return not any({outer, inner} & ex.linear_parts(expr)[0].keys() for expr in roots)


class Region(NamedTuple):
    """Where every `step * j + rest >= 0` holds, conditions have the values in `settled`."""

    limits: list[tuple[Size, Expr]]
    settled: dict[Expr, Expr]


def beyond(region: Region) -> Region | None:
    """All the rest, if one condition cuts the loop at a place that moves, as in a `roll`."""
    if len(region.limits) != 1:
        return None
    ((step, rest),) = region.limits
    opposite = {
        test: ex.constant(not holds.payload, BOOL) for test, holds in region.settled.items()
    }
    is_moving = step != 0 and ex.linear_parts(rest)[0]
    return Region([(-step, ex.scaled(rest, -1, -1))], opposite) if is_moving else None


def largest_region(
    body: Body, counters: Sequence[Expr], vector: Expr, bounds: Collection[Expr]
) -> Region:
    """The loops run only where each of `bounds` is at least 0."""
    region = Region([], {})
    inside = counters[counters.index(vector) + 1 :]
    for expr in body.nodes:
        if expr.op != "nonnegative" or expr.counters.isdisjoint(counters):
            continue
        parts, offset = ex.linear_parts(expr.args[0])
        step = parts.get(vector, 0)
        others = [atom for atom in parts if atom not in counters]
        if step not in (0, 1, -1) or not expr.counters.isdisjoint(inside):
            continue
        if any(not atom.counters.isdisjoint(counters) for atom in others):
            continue
        if opposite := region.settled.get(ex.nonnegative(ex.scaled(expr.args[0], -1, -1))):
            region.settled[expr] = ex.constant(not opposite.payload, BOOL)
            continue
        middle = sum(nominal(c) * nominal(a.extent) // 2 for a, c in parts.items() if a in counters)
        holds = bool(others) or middle + nominal(offset) >= 0
        if expr.args[0] in bounds or ex.scaled(expr.args[0], -1, -1) in bounds:
            holds = expr.args[0] in bounds
        rest = ex.affine(((a, c) for a, c in parts.items() if a is not vector), offset)
        region.limits.append((step, rest) if holds else (-step, ex.scaled(rest, -1, -1)))
        region.settled[expr] = ex.constant(holds, BOOL)
    return region
