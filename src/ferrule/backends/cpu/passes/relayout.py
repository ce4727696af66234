"""Giving an array the layout that suits the loop which works on it a row or a column at a time.

A loop over the columns of a matrix would touch one element of each cache line. If the layout is not
free to choose, the loop works on a copy, which is copied back if it has changed.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from ferrule.backends.cpu.ir import building
from ferrule.backends.cpu.ir import expressions as ex
from ferrule.backends.cpu.ir.buffers import Buffer, Role
from ferrule.backends.cpu.ir.statements import (
    Block,
    Loop,
    Nest,
    Routine,
    Statement,
    While,
    map_blocks,
    renamed,
    statements_in,
)
from ferrule.backends.cpu.passes.vectorize import BLOCK_SIDE, LEAST_REUSE
from ferrule.core.dims import nominal, product


def relayout(routine: Routine) -> Routine:
    return replace(routine, body=_block(routine.body))


def _block(block: Block) -> Block:
    result: list[Statement] = []
    current: dict[Buffer, Buffer] = {}  # the copies that earlier loops left, and that still hold
    for statement in block:
        earlier = current
        current = {b: own for b, own in earlier.items() if b not in statement.writes}
        if not isinstance(statement, (Loop, While)):
            result.append(map_blocks(statement, _block))
            continue
        copies = {}
        for buffer, axis, visits in _better_last_axes(statement):
            order = (*(other for other in range(len(buffer.shape)) if other != axis), axis)
            if buffer.order is None:
                buffer.order = order
            elif visits >= LEAST_REUSE * nominal(product(buffer.shape)):
                if buffer not in earlier or (own := earlier[buffer]).order != order:
                    own = replace(buffer, role=Role.SCRATCH, order=order, values=None)
                    result.append(_transposing(own, buffer))
                copies[buffer] = current[buffer] = own
        result += renamed((statement,), copies)
        result += (_transposing(b, own) for b, own in copies.items() if b in statement.writes)
    return tuple(result)


def _transposing(target: Buffer, source: Buffer) -> Nest:
    return building.fill(target, lambda at: ex.load(source, at))


def _better_last_axes(loop: Statement) -> Iterator[tuple[Buffer, int, int]]:
    """The buffers that are mostly walked along another axis than the last, and how often."""
    visits: dict[Buffer, Counter[int]] = defaultdict(Counter)
    for nest, runs in _nests(loop, 1):
        elements = runs * nominal(product(counter.extent for counter in nest.counters))
        # A short sum, as over the stages of a step, is no axis for vectors.
        kept = frozenset().union(*(store.counters for store in nest.stores))
        counters = [c for c in nest.counters if c in kept or nominal(c.extent) >= BLOCK_SIDE]
        for buffer, indices in nest.accesses:
            moving = [n for n, i in enumerate(indices) if not i.counters.isdisjoint(counters)]
            steps = {ex.step_along(indices[n], c) for n in moving for c in counters}
            # Any other nest is left to choose for itself, or goes by the layout that it has.
            is_a_line = len(counters) == len(moving) == 1 and steps <= {1, -1}
            visits[buffer][moving[0] if is_a_line else -1] += elements
    others = (s for s in statements_in([loop]) if not isinstance(s, Nest) or s.copies)
    fixed = {buffer for s in others for buffer in (*s.own_reads, *s.own_writes)}
    for buffer, counts in visits.items():
        axis, most = counts.most_common(1)[0]
        long = [n for n in buffer.order or range(len(buffer.shape)) if buffer.shape[n] != 1]
        is_clear = axis >= 0 and 2 * most >= 3 * (counts.total() - most) and buffer not in fixed
        if is_clear and long[-1:] != [axis] and nominal(buffer.shape[axis]) >= 2 * BLOCK_SIDE:
            yield buffer, axis, most


def _nests(statement: Statement, runs: int) -> Iterator[tuple[Nest, int]]:
    """Each nest, with about how often it runs."""
    if isinstance(statement, Nest):
        yield statement, runs
    elif isinstance(statement, (Loop, While)):
        runs *= nominal(statement.counter.extent) if isinstance(statement, Loop) else LEAST_REUSE
    for block in statement.blocks:
        for inner in block:
            yield from _nests(inner, runs)
