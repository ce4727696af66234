"""Liveness: when each buffer's contents may still be read.

A buffer belongs to the innermost block that holds all its uses. It is born at the first statement
there that touches it, so it never carries anything from one run of that block to the next.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from functools import reduce
from operator import or_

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


class Liveness:
    """For each statement, which of `buffers` hold what may be needed after it.

    A set of them is the bits of an integer: with thousands of buffers live across thousands of
    statements, Python's sets would take quadratic time and memory.
    """

    def __init__(self, routine: Routine, buffers: Set[Buffer]) -> None:
        self.after: dict[Statement, int] = {}
        self._numbers = {buffer: number for number, buffer in enumerate(buffers)}
        self._exposed: dict[Statement, int] = {}
        self._born: dict[Statement, list[Buffer]] = defaultdict(list)
        for buffer, first, _ in lifetimes(routine.body, buffers):
            self._born[first].append(buffer)
        self._through(routine.body, self.bits(routine.outputs))

    def bits(self, buffers: Iterable[Buffer]) -> int:
        return sum(1 << n for n in {self._numbers[b] for b in buffers if b in self._numbers})

    def is_live(self, buffer: Buffer, after: Statement) -> bool:
        return bool(self.after[after] & self.bits([buffer]))

    def can_swap(self, nest: Statement) -> bool:
        """Whether `nest` is a copy that could exchange its buffers' memory instead."""
        if not isinstance(nest, Nest) or nest.copies is None:
            return False
        target, source = nest.copies
        return (
            not self.is_live(source, nest)
            and (target.order, target.window) == (source.order, source.window)
            and all(buffer.role is Role.SCRATCH and not buffer.on_stack for buffer in nest.copies)
        )

    def _through(self, block: Block, live: int) -> int:
        for statement in reversed(block):
            self.after[statement] = live
            live = self._before(statement, live) & ~self.bits(self._born[statement])
        return live

    def _before(self, statement: Statement, live: int) -> int:
        own = self.bits(statement.own_reads)
        if isinstance(statement, (Loop, While)):
            # Whatever one step reads before it writes, the step before must leave.
            if statement not in self._exposed:
                steps = tuple(s for block in statement.blocks for s in block)
                self._exposed[statement] = self._through(steps, 0)
            again = live | own | self._exposed[statement]
            if isinstance(statement, Loop):
                return live | self._through(statement.body, again)
            return self._through(statement.test, again | self._through(statement.body, again))
        if statement.blocks:
            return reduce(or_, (self._through(block, live) for block in statement.blocks), own)
        if isinstance(statement, Nest) and statement.copies:
            return live & ~self.bits(statement.writes) | own
        return live | self.bits(statement.touches)


def count_touches(block: Sequence[Statement]) -> Counter[Buffer]:
    return Counter(b for s in statements_in(block) for b in {*s.own_reads, *s.own_writes})
