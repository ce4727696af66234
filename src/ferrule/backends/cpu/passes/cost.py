"""Rough costs, in vector instructions, of which a core does one or two in a cycle."""

from __future__ import annotations

import math

from ferrule.backends.cpu.ir.contractions import Contraction
from ferrule.backends.cpu.ir.expressions import Expr, remembered
from ferrule.backends.cpu.ir.masks import moving_bounds
from ferrule.backends.cpu.ir.statements import (
    Branch,
    Check,
    Computation,
    Loop,
    NativeCall,
    Nest,
    Statement,
    While,
    is_library_call,
    statements_in,
)
from ferrule.backends.cpu.math.operations import COST
from ferrule.backends.llvm.target import target
from ferrule.core.dims import nominal, product
from ferrule.primitives.native import LibraryFunction

_FREE = frozenset(["constant", "counter", "affine", "load", "nonnegative"])
_UNKNOWN_WORK = 10_000
_FEW_STEPS = 4
_LONG_CHAIN = 16


@remembered
def arithmetic_cost(nest: Nest) -> int:
    return sum(COST.get(expr.op, 1) for expr in nest.nodes if expr.op not in _FREE)


@remembered
def work(statement: Statement) -> int:
    if isinstance(statement, Nest):
        elements = nominal(product(counter.extent for counter in statement.counters))
        elements //= math.prod(counter.step for counter in statement.counters)
        cost = arithmetic_cost(statement) + 2 * len(statement.accesses)
        # A bound that moves is taken to leave half of its loop.
        return elements * cost // statement.lanes >> len(moving_bounds(statement))
    if isinstance(statement, Contraction):
        terms = nominal(product(counter.extent for counter in statement.counters))
        size = max(statement.stores[0].buffer.dtype.itemsize, 4)
        return terms * size // target().vector_bytes >> statement.upper
    if isinstance(statement, NativeCall):
        function = statement.function
        each = function.work if isinstance(function, LibraryFunction) else _UNKNOWN_WORK
        return each * nominal(product(c.extent for c in statement.counters))
    if isinstance(statement, Branch) and statement.counter:
        return 0  # its loop may be far shorter than its extent, and counts as the `While` after it
    steps = _FEW_STEPS if isinstance(statement, While) else 1
    if isinstance(statement, Loop):
        steps = nominal(statement.counter.extent) >> bool(statement.counter.limit)
    return steps * sum(work(inner) for block in statement.blocks for inner in block)


def is_brief(statement: Statement, limit: int | None = None) -> bool:
    """Whether it is known to do less work than `limit`, or may do too little to gain from threads.

    A `while` may take few steps, which only timing it can tell.
    """
    kinds = (Computation, Loop, Branch, Check, *(() if limit else (While,)))
    inside = list(statements_in([statement]))[1:]
    counted = [each for each in inside if isinstance(each, (Computation, NativeCall))]
    counters = [c for each in counted for c in each.counters]
    counters += [loop.counter for loop in inside if isinstance(loop, Loop)]
    return (
        all(isinstance(s, kinds) or is_library_call(s) for s in inside)
        and all(isinstance(counter.extent, int) for counter in counters)
        and work(statement) < (limit or 4 * target().wake_work)
    )


def is_a_long_chain(nest: Nest) -> bool:
    """Whether its operations mostly depend on each other, so that latency limits its speed."""
    if any(expr.op == "nonnegative" for expr in nest.nodes):
        return False  # edges are masked, and would grow with the vector
    depths: dict[Expr, int] = {}
    for expr in nest.nodes:
        own = 0 if expr.op in _FREE else COST.get(expr.op, 1)
        depths[expr] = own + max((depths[arg] for arg in expr.args), default=0)
    longest = max(depths.values())
    return longest >= _LONG_CHAIN and 4 * longest >= arithmetic_cost(nest)
