"""Leaving out the stores to a temporary's padding, which nothing reads.

A slice with traced ends is padded to its whole axis. What reads it does so under a mask, and stops
where that ends. The same mask here becomes the guard of the store, and so a bound of its loop too.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ferrule.backends.cpu.ir import expressions as ex
from ferrule.backends.cpu.ir.buffers import Buffer, Role
from ferrule.backends.cpu.ir.expressions import Expr
from ferrule.backends.cpu.ir.masks import Conditions, needed_only_if
from ferrule.backends.cpu.ir.statements import Block, Nest, Routine, Statement, Store, map_blocks
from ferrule.backends.cpu.passes.liveness import count_touches
from ferrule.core.dims import nominal


def skip_padding(routine: Routine) -> Routine:
    return replace(routine, body=_block(routine.body, count_touches(routine.body)))


def _block(block: Block, touches: Counter[Buffer]) -> Block:
    """From the last statement to the first, so that a guard passes to what its store reads."""
    result = list(block)
    readers: dict[Buffer, list[tuple[int, Nest]]] = defaultdict(list)
    next_write: dict[Buffer, int] = {}

    def guarded(store: Store, nest: Nest) -> Store:
        buffer, later = store.buffer, readers[store.buffer]
        # A buffer's bounds would not hold for what is never stored.
        is_plain = buffer.role is Role.SCRATCH and buffer.bounds is None
        if not (is_plain and later and touches[buffer] == 1 + len(later)) or buffer in nest.reads:
            return store
        wanted = _wanted(store, nest, [reader for _, reader in later])
        lasting = (
            ex.nonnegative(condition)
            for condition in sorted(wanted, key=lambda expr: expr.serial)
            if all(
                next_write.get(x.payload, len(block)) > later[0][0]
                for x in ex.walk([condition])
                if x.op == "load"
            )
        )
        return store._replace(guard=ex.all_of([store.guard, *lasting]))

    for position in reversed(range(len(block))):
        statement: Statement = map_blocks(block[position], lambda inner: _block(inner, touches))
        next_write.update(dict.fromkeys(statement.writes, position))
        if isinstance(statement, Nest) and statement.counters and not statement.copies:
            stores = tuple(guarded(store, statement) for store in statement.stores)
            statement = (
                statement if stores == statement.stores else replace(statement, stores=stores)
            )
            if any(expr.op == "nonnegative" for expr in statement.nodes):
                for buffer in statement.reads - statement.writes:
                    readers[buffer].append((position, statement))
        result[position] = statement
    return tuple(result)


def _wanted(store: Store, writer: Nest, readers: Sequence[Nest]) -> Conditions:
    """What holds, in terms of the writer's counters, of every element that is read."""
    found = []
    for reader in readers:
        for load, conditions in needed_only_if(reader).items():
            if load.payload is store.buffer:
                moved = (
                    _at_store(condition, reader, read, written)
                    for condition in conditions
                    for read, written in zip(load.args[1:], store.indices, strict=True)
                    if written in writer.counters
                )
                found.append(frozenset(filter(None, moved)))
    return frozenset.intersection(*found)


def _at_store(condition: Expr, reader: Nest, read: Expr, written: Expr) -> Expr | None:
    """`condition` on the index `read`, as one on the counter `written`, if it may spare much."""
    counters = read.counters.intersection(reader.counters)
    if len(counters) != 1 or condition.counters.intersection(reader.counters) != counters:
        return None
    (counter,) = counters
    own, along = ex.step_along(condition, counter), ex.step_along(read, counter)
    if own not in (1, -1) or along not in (1, -1):
        return None
    rest = ex.affine([(condition, 1), (read, -own * along)])
    moved = ex.affine([(rest, 1), (written, own * along)])
    if not moved.bounds:
        return None
    is_an_edge = rest.is_constant and 2 * nominal(moved.bounds[1]) > nominal(written.extent)
    return None if is_an_edge else moved
