"""Loops over single elements, as Python's `for` writes them.

An element that every step updates moves to a scalar, which LLVM keeps in a register. Then a loop
whose steps are independent becomes a nest, so that it is vectorised and tiled like any other. In a
recurrence, the element that one step writes and the next reads is passed on in a scalar too.
A branch becomes selects where that makes a nest, or costs less than guessing its way wrongly would.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import TypeAlias

from ferrule import primitives as prims
from ferrule.backends.cpu.ir import building
from ferrule.backends.cpu.ir import expressions as ex
from ferrule.backends.cpu.ir.buffers import Buffer, Role
from ferrule.backends.cpu.ir.expressions import Expr, Indices
from ferrule.backends.cpu.ir.statements import (
    Block,
    Branch,
    Check,
    Loop,
    Nest,
    Routine,
    Statement,
    Store,
    While,
    map_blocks,
    map_nests,
    map_statements,
    nests_in,
    statements_in,
)
from ferrule.backends.cpu.passes.cost import arithmetic_cost
from ferrule.backends.cpu.passes.liveness import count_touches
from ferrule.core.types import BOOL

# Comparing accesses in pairs is quadratic, and a larger body gains little.
_MOST_NODES = 600
# The arithmetic of both cases of a branch, up to which it is done in vector lanes, and in scalars.
_MOST_IN_LANES, _MOST_IN_SCALARS = 150, 6

_Written: TypeAlias = dict[tuple[Buffer, Indices], Store]


def optimise_element_loops(routine: Routine) -> Routine:
    touches = count_touches(routine.body)

    def block(statements: Block) -> Block:
        result: list[Statement] = []
        for statement in statements:
            if not _is_element_loop(statement):
                result.append(map_blocks(statement, block))
                continue
            inside = count_touches([statement])
            local = {b for b in inside if b.role is Role.SCRATCH and inside[b] == touches[b]}
            before, loop, after = _with_registers(statement, local)
            better = _as_nest_or_recurrence(loop, local) if isinstance(loop, Loop) else ()
            result += [*before, *(better or map_statements((loop,), Branch, _as_selects)), *after]
        return tuple(result)

    return replace(routine, body=block(routine.body))


def _is_element_loop(statement: Statement) -> bool:
    if not isinstance(statement, (Loop, While)):
        return False
    inner = [each for block in statement.blocks for each in statements_in(block)]
    nests = [each for each in inner if isinstance(each, Nest)]
    return (
        all(isinstance(each, (Nest, Check, Branch)) for each in inner)
        and not any(nest.counters for nest in nests)
        and sum(len(nest.nodes) for nest in nests) <= _MOST_NODES
    )


def _varies(indices: Indices, loop: Statement) -> bool:
    counter = loop.counter if isinstance(loop, Loop) else None
    return any(
        expr is counter or (expr.op == "load" and expr.payload in loop.writes)
        for expr in ex.walk(indices)
    )


# --- Registers


def _with_registers(loop: Statement, local: set[Buffer]) -> tuple[Block, Statement, Block]:
    """The loads of the elements that move to scalars, the loop, and their stores."""
    nests = list(nests_in([loop]))
    accesses = defaultdict(set)
    for buffer, indices in (access for nest in nests for access in nest.accesses):
        accesses[buffer].add(indices)
    # Tests, branches and checks read a whole buffer, which so has to stay current.
    tested = {b for s in statements_in([loop]) if not isinstance(s, Nest) for b in s.own_reads}
    cells: dict[tuple[Buffer, Indices], Buffer] = {}
    for buffer, at, _, guard, *_ in (store for nest in nests for store in nest.stores):
        is_in_register = buffer.on_stack and all(index.is_constant for index in at)
        stays = buffer in local or buffer in tested or is_in_register
        if stays or guard is not ex.true() or _varies(at, loop):
            continue
        if all(other == at or ex.never_equal(other, at) for other in accesses[buffer]):
            cells.setdefault((buffer, at), Buffer((), buffer.dtype))
    if not cells:
        return (), loop, ()

    def from_cell(expr: Expr) -> Expr:
        cell = cells.get((expr.payload, expr.args[1:])) if expr.op == "load" else None
        return ex.load(cell, ()) if cell else expr

    def with_cells(nest: Nest) -> list[Nest]:
        results = ex.rewrite(nest.nodes, {}, from_cell)
        stores = []
        for store in nest.stores:
            cell, moved = cells.get((store.buffer, store.indices)), store.mapped(results)
            stores.append(moved._replace(buffer=cell, indices=()) if cell else moved)
        return [replace(nest, stores=tuple(stores), copies=None)]

    loads = (building.store(cell, (), ex.load(*element)) for element, cell in cells.items())
    stores = (building.store(*element, ex.load(cell, ())) for element, cell in cells.items())
    (loop,) = map_nests((loop,), with_cells)
    return (Nest((), tuple(loads)),), loop, (Nest((), tuple(stores)),)


# --- Independent steps


def _as_nest_or_recurrence(loop: Loop, local: set[Buffer]) -> Block:
    stores = [
        store for store in (_net_effect(loop.body, {}) or {}).values() if store.buffer not in local
    ]
    sources = tuple(dict.fromkeys(x for nest in nests_in(loop.body) for x in nest.sources))
    nest = Nest((loop.counter,), tuple(map(_as_reduction, stores)), sources)
    if not stores or not local.isdisjoint(nest.reads):
        return ()
    if all(_is_independent(store, nest, loop) for store in nest.stores):
        return (nest,)
    if _cost_of_branches(loop.body) > _MOST_IN_SCALARS:
        return ()
    return _as_recurrence(Nest((), tuple(stores), sources), loop)


def _as_recurrence(step: Nest, loop: Loop) -> Block:
    """Reading back what was just stored would add the latency of memory to each step."""

    def at_step(indices: Indices, number: Expr) -> Indices:
        moved = ex.rewrite(ex.walk(indices), {loop.counter: number})
        return tuple(moved[index] for index in indices)

    written = {(store.buffer, store.indices): store for store in step.stores}
    cells: dict[Expr, tuple[Buffer, Store]] = {}
    for load in step.loads:
        buffer, at = load.payload, load.args[1:]
        store = written.get((buffer, at_step(at, ex.scaled(loop.counter, 1, 1))))
        is_passed_on = store and store.indices != at and load.args[0] is ex.true()
        if store and is_passed_on and not _varies(at_step(at, ex.size(0)), loop):
            cells[load] = Buffer((), buffer.dtype), store
    if not cells:
        return ()
    firsts = (
        building.store(cell, (), ex.load(x.payload, at_step(x.args[1:], ex.size(0))))
        for x, (cell, _) in cells.items()
    )
    passed = tuple(building.store(cell, (), _result(store)) for cell, store in cells.values())
    step = replace(step, stores=step.stores + passed)
    results = ex.rewrite(step.nodes, {x: ex.load(cell, ()) for x, (cell, _) in cells.items()})
    step = replace(step, stores=tuple(store.mapped(results) for store in step.stores))
    return Nest((), tuple(firsts)), replace(loop, body=(step,))


def _as_selects(branch: Branch) -> list[Statement]:
    is_cheap = (
        all(b.on_stack for b in branch.writes) and _cost_of_branches((branch,)) <= _MOST_IN_SCALARS
    )
    if not (written := _net_effect((branch,), {}) if is_cheap else None):
        return [map_blocks(branch, lambda case: map_statements(case, Branch, _as_selects))]
    sources = dict.fromkeys(source for nest in nests_in([branch]) for source in nest.sources)
    return [Nest((), tuple(written.values()), tuple(sources))]


def _cost_of_branches(block: Block) -> int:
    return sum(map(arithmetic_cost, nests_in([s for s in block if isinstance(s, Branch)])))


def _net_effect(body: Block, before: _Written) -> _Written | None:
    """One store for each element that a step writes, in terms of memory before that step."""
    written, is_known = dict(before), _cost_of_branches(body) <= _MOST_IN_LANES

    def earlier(buffer: Buffer, at: Indices) -> Store | None:
        nonlocal is_known
        others = (other for owner, other in written if owner is buffer and other != at)
        is_known &= all(ex.never_equal(other, at) for other in others)
        return written.get((buffer, at))

    def forwarded(expr: Expr) -> Expr:
        store = earlier(expr.payload, expr.args[1:]) if expr.op == "load" else None
        return _result(store) if store else expr

    for statement in body:
        if isinstance(statement, Branch) and len(statement.cases) == 2 and not statement.counter:
            test = _is_one(forwarded(ex.load(statement.selector, ())))
            on_false, on_true = (_net_effect(case, written) for case in statement.cases)
            if on_false is None or on_true is None:
                return None
            for element in on_false | on_true:
                earlier(*element)
                written[element] = _either(test, on_true.get(element), on_false.get(element))
            continue
        if not isinstance(statement, Nest):
            return None
        results = ex.rewrite(statement.nodes, {}, forwarded)
        for store in (store.mapped(results) for store in statement.stores):
            if store.guard is not ex.true() or store.initialises:
                return None
            if (last := earlier(store.buffer, store.indices)) and store.combine:
                value = ex.apply(store.combine, (_result(last), store.value), store.buffer.dtype)
                store = store._replace(value=value, combine=None)
            written[store.buffer, store.indices] = store
    return written if is_known else None


def _is_one(selector: Expr) -> Expr:
    number = selector.args[0] if selector.op == "clamp" else selector
    if number.op == "convert" and number.args[0].dtype == BOOL:
        return number.args[0]
    return ex.apply("ne", (selector, ex.size(0)), BOOL)


def _either(test: Expr, *cases: Store | None) -> Store:
    """The store of the first case if `test` holds, and else of the second. None changes nothing."""
    stores = [store and _as_reduction(store) for store in cases]
    first, *others = filter(None, stores)
    combine, dtype = first.combine, first.buffer.dtype
    if combine and all(other.combine == combine for other in others):
        idle = ex.constant(-0.0 if combine == "add" else prims.identity(combine, dtype), dtype)
        return first._replace(value=ex.select(test, *(x.value if x else idle for x in stores)))
    old = ex.load(first.buffer, first.indices)
    value = ex.select(test, *(_result(store) if store else old for store in cases))
    return first._replace(value=value, combine=None)


def _result(store: Store) -> Expr:
    """What the element holds after `store`."""
    if store.combine is None:
        return store.value
    old = ex.load(store.buffer, store.indices)
    return ex.apply(store.combine, (old, store.value), store.buffer.dtype)


def _as_reduction(store: Store) -> Store:
    """`x = op(x, y)` as a store that combines, where the order of the steps cannot round it."""
    value, old = store.value, ex.load(store.buffer, store.indices)
    exact = ("min", "max") if store.buffer.dtype.kind == "f" else ("min", "max", "add", "mul")
    if store.combine is None and value.op in exact and old in value.args:
        return store._replace(value=value.args[value.args[0] is old], combine=value.op)
    return store


def _is_independent(store: Store, nest: Nest, loop: Loop) -> bool:
    """Whether no step reads or writes what another step writes with `store`."""
    counter = loop.counter
    others = [indices for buffer, indices in nest.accesses if buffer is store.buffer]
    others.remove(store.indices)
    if not _varies(store.indices, loop):
        return bool(store.combine) and all(ex.never_equal(at, store.indices) for at in others)
    steps = [_step_of(index, loop) for index in store.indices]
    if not any(steps):
        return False
    twin = ex.counter(counter.extent, limit=counter.limit)
    moved = ex.rewrite(ex.walk(store.indices), {counter: twin})
    elsewhen = tuple(moved[index] for index in store.indices)

    def meet_in_one_step_only(ours: Expr, theirs: Expr, step: int) -> bool:
        gap = ex.affine([(ours, 1), (theirs, -1)])
        return step != 0 and gap.is_constant and (gap.payload == 0 or gap.payload % step != 0)

    return all(
        any(map(meet_in_one_step_only, store.indices, at, steps)) or ex.never_equal(at, elsewhen)
        for at in others
    )


def _step_of(index: Expr, loop: Loop) -> int:
    """How far `index` moves at each step; 0 unless that is always the same."""
    parts, _ = ex.linear_parts(index)
    step = parts.pop(loop.counter, 0)
    return step if isinstance(step, int) and not _varies(tuple(parts), loop) else 0
