"""Copy coalescing: removing copies by giving source and target the same memory.

This is how updates and loop carries come to be in place, and results to be computed where they are
returned. As in a register allocator, two buffers may be one unless either is written while the
other is still needed.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Set
from dataclasses import replace

from ferrule.backends.cpu.ir import building
from ferrule.backends.cpu.ir import expressions as ex
from ferrule.backends.cpu.ir.buffers import Buffer, Role
from ferrule.backends.cpu.ir.statements import (
    Block,
    Branch,
    Nest,
    Routine,
    Statement,
    map_nests,
    renamed,
    statements_in,
)
from ferrule.backends.cpu.passes.liveness import Liveness


def coalesce(routine: Routine) -> Routine:
    copies = [
        copy
        for copy in sorted(_copies(routine.body, 0), key=lambda copy: -copy[0])
        # The bounds of a source would not hold once its copy is updated.
        if copy[2].role in (Role.SCRATCH, Role.OUTPUT) and copy[2].bounds is None
    ]
    buffers = frozenset(buffer for _, *pair in copies for buffer in pair)
    live = Liveness(routine, buffers)
    needed, members = _overwritten(routine, live, buffers), {b: live.bits([b]) for b in buffers}
    leaders: dict[Buffer, Buffer] = {}
    rotating: set[Buffer] = set()

    def leader(buffer: Buffer) -> Buffer:
        while buffer in leaders:
            buffer = leaders[buffer]
        return buffer

    for depth, *pair in copies:
        kept, dropped = sorted(map(leader, pair), key=lambda buffer: buffer.role is Role.SCRATCH)
        if kept is dropped or dropped.role is not Role.SCRATCH:
            continue
        if needed[kept] & members[dropped] or needed[dropped] & members[kept]:
            rotating.update([kept, dropped] if depth else [])
        # A copy left in a loop can become a swap, but a result's memory cannot be swapped away.
        elif kept.role is Role.SCRATCH or dropped not in rotating:
            leaders[dropped] = kept
            needed[kept] |= needed[dropped]
            members[kept] |= members[dropped]
            kept.order = kept.order or dropped.order
            rotating.update([kept] if dropped in rotating else [])
    body = renamed(routine.body, {buffer: leader(buffer) for buffer in leaders})
    return replace(routine, body=map_nests(body, _without_idle_stores))


def _copies(block: Block, depth: int) -> Iterator[tuple[int, Buffer, Buffer]]:
    """Each copy, with the number of loops around it."""
    for statement in block:
        if isinstance(statement, Nest) and statement.copies:
            yield depth, *statement.copies
        for inner in statement.blocks:
            yield from _copies(inner, depth + (not isinstance(statement, Branch)))


def _overwritten(routine: Routine, live: Liveness, buffers: Set[Buffer]) -> dict[Buffer, int]:
    """For each buffer, the bits of those that are still needed when it is written."""
    needed: dict[Buffer, int] = defaultdict(int)
    for statement in statements_in(routine.body):
        for target in {buffer for buffer in statement.own_writes if buffer in buffers}:
            read = (b for b in statement.reads if not _may_overwrite(statement, target, b))
            others = live.after[statement] | live.bits([*statement.writes, *read])
            if isinstance(statement, Nest) and statement.copies:
                others &= ~live.bits(statement.copies[1:])
            needed[target] |= others
    return needed


def _may_overwrite(statement: Statement, target: Buffer, source: Buffer) -> bool:
    """Whether no iteration reads an element of `source` that another writes in `target`."""
    if not isinstance(statement, Nest) or statement.scatters or source.shape != target.shape:
        return False
    stores = [store for store in statement.stores if store.buffer is target]
    if any(
        store.initialises or not store.counters.issuperset(statement.counters) for store in stores
    ):
        return False
    written = {store.indices for store in stores}
    reads = (load.args[1:] for load in statement.loads if load.payload is source)
    return all(building.is_undisturbed(at, written, statement.counters) for at in reads)


def _without_idle_stores(nest: Nest) -> list[Nest]:
    """Drop stores of an element to where it already is."""
    stores = tuple(
        store
        for store in nest.stores
        if store.combine or store.value is not ex.load(store.buffer, store.indices)
    )
    if len(stores) == len(nest.stores):
        return [nest]
    return [replace(nest, stores=stores)] if stores else []
