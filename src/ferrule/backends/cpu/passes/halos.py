"""Tiles with halos: running a chain of stencils a few rows at a time.

A stage that the next one reads at several offsets cannot share plain tiles with it. So it runs
ahead of its readers by their reach, and keeps its latest rows in a ring that stays in cache. Only
the rows at the start of a chunk are computed twice, and no result depends on where chunks start.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from ferrule.backends.cpu.ir import expressions as ex
from ferrule.backends.cpu.ir.buffers import Buffer, Role
from ferrule.backends.cpu.ir.expressions import Expr, Indices
from ferrule.backends.cpu.ir.statements import Footprint, Nest, Statement, Tiles
from ferrule.backends.cpu.passes.cost import work
from ferrule.backends.llvm.target import target
from ferrule.core import dims
from ferrule.core.dims import nominal
from ferrule.core.types import INDEX

_LOOK_BACK = 48
# A stage further ahead would make chunks overlap by too much, so a new chain ends there.
_WIDEST_HALO = 8


class _Rows(NamedTuple):
    """A tile from `start` to `stop` needs those from `start + low` to `stop + high` of `axis`."""

    axis: int
    low: int
    high: int


def with_halos(block: Sequence[Statement], touches: Counter[Buffer]) -> list[Statement]:
    """`block`, with each chain of stencils that outgrows the cache replaced by its tiles."""
    remaining, done = list(block), []
    while remaining:
        last, chain = remaining.pop(), _Chain(touches)
        if isinstance(last, Nest) and last.counters and chain.add_result(last, last.counters[0]):
            chain.extend(remaining[-_LOOK_BACK:])
        if tiles := chain.tiles():
            remaining[-_LOOK_BACK:] = [s for s in remaining[-_LOOK_BACK:] if s not in chain.members]
        done.append(tiles or last)
    return done[::-1]


def _shift(index: Expr, nest: Nest) -> tuple[Expr, int] | None:
    """The counter of `nest` and the offset, if `index` is their sum."""
    terms, offset = ex.linear_parts(index)
    if list(terms.values()) != [1] or not isinstance(offset, int):
        return None
    (counter,) = terms
    return (counter, offset) if counter in nest.counters else None


def _rows_of(indices: Indices, nest: Nest, counter: Expr) -> _Rows | None:
    """Those that one value of `counter` touches."""
    for axis, index in enumerate(indices):
        if (shift := _shift(index, nest)) and shift[0] is counter:
            return _Rows(axis, shift[1], shift[1])
    return None


def _is_stencil(nest: Nest, counter: Expr) -> bool:
    is_plain = not (nest.scatters or nest.copies or any(s.initialises for s in nest.stores))
    return is_plain and counter is not nest.vector and counter.limit is None


class _Chain:
    """It grows backwards from its last nest, in whose place it will run."""

    def __init__(self, touches: Counter[Buffer]) -> None:
        self.members: dict[Statement, Nest] = {}  # each with its schedule, the last first
        self._touches = touches
        self._seen: Counter[Buffer] = Counter()
        self._written: set[Buffer] = set()
        # For what the members read; None where they do not read rows near the tile.
        self._needs: dict[Buffer, _Rows | None] = {}
        self._rings: dict[Buffer, _Rows] = {}

    def extend(self, earlier: Sequence[Statement]) -> None:
        between = Footprint()
        for statement in reversed(earlier):
            if not any(rows and b not in self._rings for b, rows in self._needs.items()):
                return
            joins = isinstance(statement, Nest) and not statement.touches.isdisjoint(self._needs)
            if joins and not between.holds_back(statement) and "wait" not in between.phases:
                assert isinstance(statement, Nest)
                if self._add_stage(statement) or self._add_sibling(statement):
                    continue
            between.add(statement)

    def add_result(self, nest: Nest, counter: Expr) -> bool:
        """A nest whose stores are kept, and so is run once for each row."""
        written = [(b, _rows_of(at, nest, counter)) for b, at in nest.accesses if b in nest.writes]
        has_own_rows = all(rows for _, rows in written) and len(set(written)) == len(nest.writes)
        if not (has_own_rows and _is_stencil(nest, counter)) or nest.writes & self._seen.keys():
            return False
        return self._add(nest, counter, 0, 0)

    def _add_sibling(self, nest: Nest) -> bool:
        """Another reader of a stage, which could not be held in a ring without it."""
        for load in nest.loads:
            rows = self._needs.get(load.payload)
            if rows and (shift := _shift(load.args[1 + rows.axis], nest)):
                return self.add_result(nest, shift[0])
        return False

    def _add_stage(self, nest: Nest) -> bool:
        """A nest that alone writes buffers that the members alone read."""
        counters, reaches = set(), []
        offsets: dict[Buffer, tuple[int, int]] = {}
        for store in nest.stores:
            buffer, rows = store.buffer, self._needs.get(store.buffer)
            is_internal = (
                self._seen[buffer] + 1 == self._touches[buffer] and buffer not in nest.reads
            )
            if not (rows and is_internal) or store.combine or store.guard is not ex.true():
                return False
            shift = _shift(store.indices[rows.axis], nest)
            if not shift or offsets.setdefault(buffer, (rows.axis, shift[1]))[1] != shift[1]:
                return False
            counters.add(shift[0])
            reaches += [rows.low - shift[1], rows.high - shift[1]]
        counter, low, high = counters.pop(), min(reaches), max(reaches)
        if counters or high - low > _WIDEST_HALO or not _is_stencil(nest, counter):
            return False
        if not self._written.isdisjoint(nest.writes) or not self._add(nest, counter, low, high):
            return False
        for buffer, (axis, offset) in offsets.items():
            self._rings[buffer] = _Rows(axis, low + offset, high + offset)
        return True

    def _add(self, nest: Nest, counter: Expr, low: int, high: int) -> bool:
        if not self._written.isdisjoint(nest.reads):
            return False
        self.members[nest] = replace(nest, tiled=counter, halo=(low, high))
        self._seen.update(nest.touches)
        self._written |= nest.writes
        for load in nest.loads:
            buffer, rows = load.payload, _rows_of(load.args[1:], nest, counter)
            rows = rows and _Rows(rows.axis, rows.low + low, rows.high + high)
            known = self._needs.get(buffer, rows)
            if rows and known and rows.axis == known.axis and buffer.role is Role.SCRATCH:
                rows = _Rows(rows.axis, min(rows.low, known.low), max(rows.high, known.high))
                self._needs[buffer] = rows
            else:
                self._needs[buffer] = None
        return True

    def tiles(self) -> Tiles | None:
        halo = max((rows.high - rows.low for rows in self._rings.values()), default=0)
        if not halo:
            return None
        machine, nests = target(), list(self.members.values())[::-1]
        whole = sum(nominal(buffer.bytes) for buffer in self._rings)
        if whole <= machine.second_cache or sum(map(work, nests)) < machine.wake_work:
            return None
        results = (n.tiled for n in nests if n.tiled and n.writes.isdisjoint(self._rings))
        extent = reduce(dims.maximum, (counter.extent for counter in results))
        size = max(1, machine.second_cache // 8 * nominal(extent) // whole)
        if 2 * (size + halo) > nominal(extent):
            return None
        rings = {buffer: _ring(buffer, rows, size) for buffer, rows in self._rings.items()}
        body = tuple(self._on_rings(nest, rings) for nest in nests)
        longest = max(size, 2 * halo)
        chunks = dims.minimum((extent + longest - 1) // longest, 2 * machine.threads)
        private = frozenset(rings.values())
        return Tiles(extent, size, ex.counter(chunks), (), body, (), private, private)

    def _on_rings(self, nest: Nest, rings: dict[Buffer, Buffer]) -> Nest:
        def wrapped(buffer: Buffer, at: Indices) -> Indices:
            axis = self._rings[buffer].axis
            row = ex.apply("mod", (at[axis], ex.size(rings[buffer].shape[axis])), INDEX)
            return (*at[:axis], row, *at[axis + 1 :])

        def visit(expr: Expr) -> Expr:
            if expr.op != "load" or (buffer := expr.payload) not in rings:
                return expr
            return ex.guarded_load(rings[buffer], expr.args[0], wrapped(buffer, expr.args[1:]))

        results = ex.rewrite(nest.nodes, {}, visit)
        stores = (
            s._replace(buffer=rings[s.buffer], indices=wrapped(s.buffer, s.indices))
            if s.buffer in rings
            else s
            for s in (store.mapped(results) for store in nest.stores)
        )
        return replace(nest, stores=tuple(stores))


def _ring(buffer: Buffer, rows: _Rows, size: int) -> Buffer:
    assert buffer.order is not None
    shape = list(buffer.shape)
    shape[rows.axis] = size + rows.high - rows.low
    order = sorted(buffer.order, key=lambda axis: axis != rows.axis)
    return Buffer(tuple(shape), buffer.dtype, order=tuple(order), bounds=buffer.bounds)
