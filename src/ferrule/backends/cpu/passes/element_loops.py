"""Loops over single elements, as Python's `for` writes them.

An element that every step updates moves to a scalar, which LLVM keeps in a register. Then a loop
whose steps are independent becomes a nest, so that it is vectorised and tiled like any other.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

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
    nests_in,
    statements_in,
)
from ferrule.backends.cpu.passes.liveness import count_touches

# Comparing accesses in pairs is quadratic, and a larger body gains little.
_MOST_NODES = 600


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
            result += [*before, (isinstance(loop, Loop) and _as_nest(loop, local)) or loop, *after]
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


def _as_nest(loop: Loop, local: set[Buffer]) -> Nest | None:
    stores = _net_effect(loop.body)
    if stores is None:
        return None
    stores = [_as_reduction(store) for store in stores if store.buffer not in local]
    sources = tuple(
        dict.fromkeys(source for nest in nests_in(loop.body) for source in nest.sources)
    )
    nest = Nest((loop.counter,), tuple(stores), sources)
    if not stores or not local.isdisjoint(nest.reads):
        return None
    return nest if all(_is_independent(store, nest, loop) for store in stores) else None


def _net_effect(body: Block) -> list[Store] | None:
    """One store for each element that a step writes, in terms of memory before that step."""
    written: dict[Buffer, dict[Indices, Store]] = defaultdict(dict)
    is_known = True

    def earlier(buffer: Buffer, at: Indices) -> Store | None:
        nonlocal is_known
        is_known &= all(other == at or ex.never_equal(other, at) for other in written[buffer])
        return written[buffer].get(at)

    def forwarded(expr: Expr) -> Expr:
        store = earlier(expr.payload, expr.args[1:]) if expr.op == "load" else None
        return _result(store) if store else expr

    for nest in body:
        if not isinstance(nest, Nest):
            return None
        results = ex.rewrite(nest.nodes, {}, forwarded)
        for store in (store.mapped(results) for store in nest.stores):
            if store.guard is not ex.true() or store.initialises:
                return None
            if (last := earlier(store.buffer, store.indices)) and store.combine:
                value = ex.apply(store.combine, (_result(last), store.value), store.buffer.dtype)
                store = store._replace(value=value, combine=None)
            written[store.buffer][store.indices] = store
    return [store for each in written.values() for store in each.values()] if is_known else None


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
