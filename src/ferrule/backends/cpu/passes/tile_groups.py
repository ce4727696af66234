"""Which statements can share tiles, and along which counters.

Statements can share tiles if each buffer that they write is either always indexed by the tile's
counter along one axis, or only ever accumulated into. For the latter each chunk keeps a partial
result. Chunks depend on sizes alone, so the number of threads never changes a result.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from ferrule.backends.cpu.ir import expressions as ex
from ferrule.backends.cpu.ir.buffers import Buffer, Role
from ferrule.backends.cpu.ir.contractions import Contraction
from ferrule.backends.cpu.ir.expressions import Expr, Indices
from ferrule.backends.cpu.ir.masks import bounds_of, lengths_along
from ferrule.backends.cpu.ir.statements import (
    Branch,
    Check,
    Computation,
    Footprint,
    Loop,
    NativeCall,
    Nest,
    Statement,
    While,
    computations_in,
    is_library_call,
    statements_in,
)
from ferrule.backends.cpu.passes.contractions import tile_bounds
from ferrule.backends.cpu.passes.cost import work
from ferrule.backends.cpu.passes.liveness import Liveness, count_touches
from ferrule.backends.llvm.target import target
from ferrule.core import dims
from ferrule.core.dims import Size, nominal, product


class _Use(NamedTuple):
    """What all of a group's accesses to one buffer have in common."""

    axes: frozenset[tuple[int, Size, Size]]  # (axis, step, start), as `_cell` gives them
    combine: str | None  # set if every access accumulates in this way
    written_per_tile: bool
    written_whole: bool  # by a nest that has no tile counter, and that every tile repeats

    def joined(self, other: _Use) -> _Use:
        return _Use(
            self.axes & other.axes,
            self.combine if self.combine == other.combine else None,
            self.written_per_tile or other.written_per_tile,
            self.written_whole or other.written_whole,
        )

    @property
    def is_safe(self) -> bool:
        return not self.written_per_tile or (
            not self.written_whole and bool(self.axes or self.combine)
        )

    @property
    def is_reduced(self) -> bool:
        return self.written_per_tile and not self.axes


_WHOLE = _Use(frozenset(), None, False, False)  # as a loop, a branch or a check reads its test
_TILEABLE = Computation, Loop, While, Branch, Check


@ex.remembered
def _cell(index: Expr, counter: Expr) -> tuple[int, Size] | None:
    """(step, start), if `index` is one of the `abs(step)` that begin at `step * counter + start`.

    So each value of the counter has elements of its own, as with `3 * i + 1` or `i * n + j`.
    """
    terms, offset = ex.linear_parts(index)
    step = terms.pop(counter, 0)
    bounds = ex.affine(terms.items(), offset).bounds
    if not (isinstance(step, int) and step and bounds):
        return None
    start = bounds[0] // abs(step) * abs(step)
    return (step, start) if dims.lower_bound(start + abs(step) - 1 - bounds[1]) >= 0 else None


def _uses(
    nest: Computation | NativeCall, counter: Expr | None, may_start: Callable[[Buffer], bool]
) -> Iterator[tuple[Buffer, _Use]]:
    """A store that initialises counts as accumulating only if it `may_start` the buffer's sum."""

    def axes(indices: Indices) -> frozenset[tuple[int, Size, Size]]:
        cells = (_cell(index, counter) for index in indices) if counter else ()
        return frozenset((axis, *cell) for axis, cell in enumerate(cells) if cell)

    if isinstance(nest, NativeCall):
        for places, written in (nest.operands, False), (nest.results, True):
            for buffer, offset in places:
                # Every item lies in the buffer, so one that moves a row at a time stays in its row.
                rows = buffer.shape[:1] == (counter.extent,) if counter else False
                follows = counter and rows and ex.step_along(offset, counter) == buffer.strides[0]
                yield buffer, _Use(frozenset([(0, 1, 0)] if follows else []), None, written, False)
        return
    for load in nest.loads:
        yield load.payload, _Use(axes(load.args[1:]), None, False, False)
    for s in nest.stores:
        combine = s.combine if not s.initialises or may_start(s.buffer) else None
        yield s.buffer, _Use(axes(s.indices), combine, counter is not None, counter is None)


@dataclass
class Group:
    extent: Size
    # Which of several counters of that extent to take, where nothing else decides.
    preference: int
    # How often the whole routine touches each buffer.
    touches: Counter[Buffer]
    live: Liveness
    had_choice: bool = False
    members: list[Statement] = field(default_factory=list)
    counters: dict[Computation, Expr | None] = field(default_factory=dict)
    calls: dict[NativeCall, Expr] = field(default_factory=dict)
    uses: dict[Buffer, _Use] = field(default_factory=dict)
    footprint: Footprint = field(default_factory=Footprint)
    work: int = 0
    # The elements of which each chunk keeps a partial result.
    partials: int = 0
    # The loops whose steps are dealt into tiles, with the buffers that belong to one step.
    loops: dict[Statement, frozenset[Buffer]] = field(default_factory=dict)
    # Statements that lay between the members move before the group, or after it. `consumed`
    # counts those and the members.
    hoisted: list[Statement] = field(default_factory=list)
    deferred: list[Statement] = field(default_factory=list)
    consumed: int = 1

    def add(self, statement: Statement) -> bool:
        """Whether it can share the tiles, along a counter of each nest or else along its steps."""
        if not all(
            isinstance(s, _TILEABLE) or is_library_call(s) for s in statements_in([statement])
        ):
            return False
        if self._add(statement, None, frozenset()):
            return True
        if not isinstance(statement, Loop) or statement.counter.extent != self.extent:
            return False
        inside = count_touches([statement])
        own = frozenset(b for b in statement.writes if is_internal(b, inside, self.touches))
        # Each thread needs them all, and a step that is so large has work for threads inside it.
        if sum(nominal(buffer.bytes) for buffer in own) > 4 * target().second_cache:
            return False
        if added := self._add(statement, statement.counter, own):
            self.loops[statement] = own
        return added

    def _add(self, statement: Statement, step: Expr | None, own: Set[Buffer]) -> bool:
        tests = (
            b
            for s in statements_in([statement])
            if not isinstance(s, (Computation, NativeCall))
            for b in s.own_reads
        )
        changed = {b: self.uses.get(b, _WHOLE).joined(_WHOLE) for b in tests if b not in own}
        checks = (s for s in statements_in([statement]) if isinstance(s, Check))
        positions = {b for check in checks for b in check.own_writes} - own
        changed |= dict.fromkeys(positions, _WHOLE._replace(written_whole=True))
        if not all(use.is_safe for use in changed.values()):
            return False
        counters = {}
        for nest in computations_in([statement]):
            options: list[Expr | None] = [c for c in nest.counters if c.extent == self.extent]
            if isinstance(nest, Contraction):
                options = [c for c in options if c and tile_bounds(nest, c)]
            if isinstance(nest, Nest):
                options = [c for c in options if c and not _is_a_window(nest, c, statement)]
            self.had_choice |= len(options) > 1
            options = options[self.preference :] + options[: self.preference]
            if nest is not statement and all(
                b.on_stack and not self.live.is_live(b, statement) for b in nest.writes
            ):
                options.append(None)
            for counter in [step] if step else options:
                if (uses := self._with(nest, counter, changed, nest is statement, own)) is not None:
                    changed.update(uses)
                    counters[nest] = counter
                    break
            else:
                return False
        calls = {}
        for call in filter(is_library_call, statements_in([statement])):
            counter = step or next((c for c in call.counters if c.extent == self.extent), None)
            if counter is None or (uses := self._with(call, counter, changed, False, own)) is None:
                return False
            changed.update(uses)
            calls[call] = counter
        total = self.work + work(statement)
        partials = self.partials + sum(
            elements_of(b) * (use.is_reduced - self.uses.get(b, _WHOLE).is_reduced)
            for b, use in changed.items()
        )
        scattered = (
            b for n in counters if isinstance(n, Nest) and n.scatters for b in n.writes - own
        )
        if any(changed[b].is_reduced and not _repays_copies(statement, b) for b in scattered):
            return False
        if not (calls or any(counters.values())) or 4 * partials > total:
            return False
        # Adding a large reduction to a small group would force partial sums on it, which cost more
        # than the shared tiles save.
        outweighs = self.members and isinstance(statement, Computation) and total > 8 * self.work
        if outweighs and any(u.is_reduced and not b.on_stack for b, u in changed.items()):
            return False
        self.members.append(statement)
        self.counters.update(counters)
        self.calls.update(calls)
        self.uses.update(changed)
        self.footprint.add(statement)
        self.work, self.partials = total, partials
        return True

    def _with(
        self,
        nest: Computation | NativeCall,
        counter: Expr | None,
        changed: dict[Buffer, _Use],
        runs_once: bool,
        own: Set[Buffer],
    ) -> dict[Buffer, _Use] | None:
        uses: dict[Buffer, _Use] = {}
        for buffer, use in _uses(nest, counter, lambda b: runs_once and b not in self.uses):
            known = uses.get(buffer) or changed.get(buffer) or self.uses.get(buffer)
            if buffer not in own:
                uses[buffer] = known.joined(use) if known else use
        return uses if all(use.is_safe for use in uses.values()) else None


def _is_a_window(nest: Nest, counter: Expr, statement: Statement) -> bool:
    """Whether `counter` is known to cover little of its extent, or data that `statement` computes
    decide how much. Every tile would then take all of that statement's steps, mostly for nothing.
    """
    return any(
        (length.bounds and 8 * nominal(length.bounds[1]) < nominal(counter.extent))
        or any(x.op == "load" and x.payload in statement.writes for x in ex.walk([length]))
        for length in lengths_along(nest, counter)
    )


def is_internal(buffer: Buffer, inside: Counter[Buffer], everywhere: Counter[Buffer]) -> bool:
    return buffer.role is Role.SCRATCH and inside[buffer] == everywhere[buffer]


def elements_of(buffer: Buffer) -> int:
    return nominal(product(buffer.shape))


def _repays_copies(scatter: Statement, total: Buffer) -> bool:
    """Whether the updates are known to outnumber the elements that each chunk would copy."""
    if not isinstance(total.bytes, int) or (isinstance(scatter, Nest) and bounds_of(scatter)):
        return False
    return work(scatter) >= target().move_work * elements_of(total)
