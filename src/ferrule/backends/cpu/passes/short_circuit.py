"""Skipping a loop whose result will not be looked at.

Arrays have no `or` that stops early, so a solver's test computes all its norms at every step,
though the first nearly always decides. This comes after fusion, which may make a norm nearly free.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from ferrule.backends.cpu.ir import building
from ferrule.backends.cpu.ir import expressions as ex
from ferrule.backends.cpu.ir.buffers import Buffer
from ferrule.backends.cpu.ir.expressions import Expr
from ferrule.backends.cpu.ir.statements import (
    Block,
    Branch,
    Footprint,
    Nest,
    Routine,
    Statement,
    map_blocks,
)
from ferrule.backends.cpu.passes.cost import work
from ferrule.backends.cpu.passes.liveness import count_touches
from ferrule.backends.llvm.target import target
from ferrule.core.types import BOOL, INDEX

_LOOK_AHEAD = 16


def short_circuit(routine: Routine) -> Routine:
    touches = count_touches(routine.body)
    touches.update(routine.outputs)  # which the caller reads
    return replace(routine, body=_block(routine.body, touches))


def _block(block: Block, touches: Counter[Buffer]) -> Block:
    statements = [map_blocks(s, lambda inner: _block(inner, touches)) for s in block]
    for position in reversed(range(len(statements))):
        nest = statements[position]
        if not (isinstance(nest, Nest) and _gives_one_number(nest, touches)):
            continue
        (result,), passed = nest.writes, Footprint()
        for later, reader in enumerate(statements[position + 1 :][:_LOOK_AHEAD], position + 1):
            if result in reader.touches:
                needed = _when_needed(ex.load(result, ()), reader)
                if not (needed.is_constant or passed.holds_back(nest)):
                    guarded = _only_if(needed, nest, result)
                    touches.update(guarded[0].reads)
                    statements[position:later] = [*statements[position + 1 : later], *guarded]
                break
            passed.add(reader)
    return tuple(statements)


def _gives_one_number(nest: Nest, touches: Counter[Buffer]) -> bool:
    """Whether it is a long reduction, which only one other statement touches."""
    store, *others = nest.stores
    is_single = store.initialises and not others and not store.buffer.shape
    return is_single and touches[store.buffer] == 2 and work(nest) >= target().hot_work


def _when_needed(value: Expr, reader: Statement) -> Expr:
    """A condition without which `value` makes no difference to `reader`."""
    if not isinstance(reader, Nest) or reader.counters or value not in reader.nodes:
        return ex.true()
    dependent = {value}
    for expr in reader.nodes:
        if not dependent.isdisjoint(expr.args):
            dependent.add(expr)
    paths = dependent.intersection(e for s in reader.stores for e in (s.value, s.guard, *s.indices))
    conditions = []
    while len(paths) == 1:
        (expr,) = paths
        paths = dependent.intersection(expr.args)
        free = [arg for arg in expr.args if arg not in dependent]
        if expr.op in ("and", "or") and expr.dtype == BOOL and free:
            conditions.append(free[0] if expr.op == "and" else ex.apply("not", (free[0],), BOOL))
        elif expr.op == "select" and len(free) == 2 and (test := expr.args[0]) in free:
            conditions.append(test if expr.args[2] in free else ex.apply("not", (test,), BOOL))
    return ex.all_of(conditions)


def _only_if(needed: Expr, nest: Nest, result: Buffer) -> list[Statement]:
    selector = Buffer((), INDEX)
    choose = building.fill(selector, lambda at: ex.apply("convert", (needed,), INDEX))
    unneeded = building.fill(result, lambda at: ex.constant(0, result.dtype))
    return [choose, Branch(selector, ((unneeded,), (nest,)))]
