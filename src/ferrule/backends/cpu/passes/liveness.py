"""Liveness: when each buffer's contents may still be read.

A buffer belongs to the innermost block that holds all its uses. It is born at the first statement
there that touches it, so it never carries anything from one run of that block to the next.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence, Set

from ferrule.backends.cpu.ir.buffers import Buffer, Role
from ferrule.backends.cpu.ir.statements import (
    Block,
    Loop,
    Nest,
    Routine,
    Statement,
    Tiles,
    While,
    statements_in,
)


def lifetimes(block: Block, buffers: Set[Buffer]) -> Iterator[tuple[Buffer, Statement, Statement]]:
    """The first and last statement, in its own block, for each of `buffers`."""
    first: dict[Buffer, Statement] = {}
    last: dict[Buffer, Statement] = {}
    for statement in block:
        for buffer in statement.touches & buffers:
            first.setdefault(buffer, statement)
            last[buffer] = statement
    for statement in block:
        born = {b for b in statement.touches if first.get(b) is statement}
        if statement.blocks:
            inner = [frozenset().union(*(s.touches for s in b)) for b in statement.blocks]
            places = Counter(b for touched in (*inner, statement.own_reads) for b in touched)
            for child, touched in zip(statement.blocks, inner, strict=True):
                local = {b for b in born & touched if last[b] is statement and places[b] == 1}
                if isinstance(statement, Tiles):
                    # Other tiles use a shared buffer meanwhile.
                    local &= statement.private - statement.carried
                born -= local
                yield from lifetimes(child, local)
        yield from ((buffer, statement, last[buffer]) for buffer in born)


def live_after(routine: Routine, buffers: Set[Buffer]) -> dict[Statement, frozenset[Buffer]]:
    """For each statement, those of `buffers` whose contents may be needed after it."""
    return _Liveness(routine, buffers).after


class _Liveness:
    def __init__(self, routine: Routine, buffers: Set[Buffer]) -> None:
        self.after: dict[Statement, frozenset[Buffer]] = {}
        self._buffers = buffers
        self._exposed: dict[Statement, frozenset[Buffer]] = {}
        self._born: dict[Statement, set[Buffer]] = defaultdict(set)
        for buffer, first, _ in lifetimes(routine.body, buffers):
            self._born[first].add(buffer)
        self._through(routine.body, frozenset(routine.outputs) & buffers)

    def _through(self, block: Block, live: frozenset[Buffer]) -> frozenset[Buffer]:
        for statement in reversed(block):
            self.after[statement] = live
            live = self._before(statement, live) - self._born[statement]
        return live

    def _before(self, statement: Statement, live: frozenset[Buffer]) -> frozenset[Buffer]:
        own = frozenset(statement.own_reads) & self._buffers
        if isinstance(statement, (Loop, While)):
            # Whatever one step reads before it writes, the step before must leave.
            if statement not in self._exposed:
                steps = tuple(s for block in statement.blocks for s in block)
                self._exposed[statement] = self._through(steps, frozenset())
            again = live | own | self._exposed[statement]
            if isinstance(statement, Loop):
                return live | self._through(statement.body, again)
            return self._through(statement.test, again | self._through(statement.body, again))
        if statement.blocks:
            return own.union(*(self._through(block, live) for block in statement.blocks))
        if isinstance(statement, Nest) and statement.copies:
            return (live - statement.writes) | own
        return live | (statement.touches & self._buffers)


def can_swap(nest: Statement, live: frozenset[Buffer]) -> bool:
    """Whether `nest` is a copy that could exchange its buffers' memory instead."""
    if not isinstance(nest, Nest) or nest.copies is None:
        return False
    target, source = nest.copies
    return (
        source not in live
        and (target.order, target.window) == (source.order, source.window)
        and all(buffer.role is Role.SCRATCH and not buffer.on_stack for buffer in nest.copies)
    )


def count_touches(block: Sequence[Statement]) -> Counter[Buffer]:
    return Counter(b for s in statements_in(block) for b in {*s.own_reads, *s.own_writes})
