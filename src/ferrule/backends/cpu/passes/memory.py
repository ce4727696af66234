"""The memory plan: where in one arena each scratch buffer lives.

Buffers whose lifetimes do not overlap share a slot. Sizes may be symbolic, so a slot is reused only
by a buffer that is sure to fit.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain

from ferrule.backends.cpu.ir.buffers import Buffer, Role
from ferrule.backends.cpu.ir.statements import (
    Block,
    Loop,
    Nest,
    Routine,
    Statement,
    Swap,
    Tiles,
    While,
    map_blocks,
    statements_in,
)
from ferrule.backends.cpu.passes.liveness import Liveness, lifetimes
from ferrule.backends.llvm.target import target
from ferrule.core import dims
from ferrule.core.dims import Size, nominal

ALIGNMENT = 64
# Arrays a power of two apart would compete for the same few sets of the cache.
_STAGGER = 5 * ALIGNMENT


def swap_copies(routine: Routine) -> Routine:
    """Turn copies whose sources are not needed again into exchanges of pointers."""
    copies = (s.copies for s in statements_in(routine.body) if isinstance(s, Nest) and s.copies)
    live = Liveness(routine, frozenset(buffer for pair in copies for buffer in pair))
    return replace(routine, body=_with_swaps(routine.body, live, None))


def _with_swaps(block: Block, live: Liveness, private: frozenset[Buffer] | None) -> Block:
    """Inside tiles, only `private` buffers are the thread's to swap."""
    result: list[Statement] = []
    for statement in block:
        pair = statement.copies if isinstance(statement, Nest) else None
        owned = pair and (private is None or private.issuperset(pair))
        if pair and owned and live.can_swap(statement):
            statement = Swap(pair)
        own = statement.private if isinstance(statement, Tiles) else private
        result.append(map_blocks(statement, partial(_with_swaps, live=live, private=own)))
    return tuple(result)


@dataclass
class MemoryPlan:
    """The arena holds `shared_bytes`, then `thread_bytes` for each thread's private buffers.

    An offset counts from the start of the part that holds the buffer. A scratch buffer that has
    none is on the stack.
    """

    offsets: dict[Buffer, Size] = field(default_factory=dict)
    shared_bytes: Size = 0
    thread_bytes: Size = 0


def plan_memory(routine: Routine) -> MemoryPlan:
    plan = MemoryPlan()
    regions = [s for s in statements_in(routine.body) if isinstance(s, Tiles)]
    private = frozenset().union(*(region.private for region in regions))
    in_arena = _in_arena(routine.body)
    plan.shared_bytes = _place(routine.body, in_arena - private, plan.offsets)
    for region in regions:
        used = _place((region,), in_arena & region.private, plan.offsets)
        plan.thread_bytes = dims.maximum(plan.thread_bytes, used)
    return plan


def _in_arena(block: Block) -> frozenset[Buffer]:
    """The scratch buffers, but for the small ones that fit the stack. Those in loops go first."""
    looping = (s for s in statements_in(block) if isinstance(s, (Loop, While, Tiles)))
    statements = chain(statements_in(list(looping)), statements_in(block))
    touched = dict.fromkeys(b for s in statements for b in (*s.own_writes, *s.own_reads))
    in_arena, stack_bytes = set(), 0
    for buffer in touched:
        if buffer.on_stack and stack_bytes < target().stack_bytes:
            stack_bytes += int(buffer.bytes)
        elif buffer.role is Role.SCRATCH:
            in_arena.add(buffer)
    return frozenset(in_arena)


def _place(block: Block, buffers: frozenset[Buffer], offsets: dict[Buffer, Size]) -> Size:
    """Give each buffer an offset, and return the bytes that they need together."""
    starting: dict[int, list[Buffer]] = defaultdict(list)
    ending: dict[int, list[Buffer]] = defaultdict(list)
    for buffer, (start, end) in _spans(block, buffers).items():
        starting[start].append(buffer)
        ending[end].append(buffer)
    total: Size = 0
    capacities: dict[Buffer, Size] = {}
    free: list[Buffer] = []  # the last holders of the free slots, the most recent first
    for time in sorted({*starting, *ending}):
        for buffer in starting[time]:
            fitting = (b for b in free if dims.lower_bound(capacities[b] - buffer.bytes) >= 0)
            holder = min(fitting, key=lambda b: nominal(capacities[b]), default=None)
            if holder is None:
                offsets[buffer], capacities[buffer] = total, buffer.bytes
                total += (buffer.bytes + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT + _STAGGER
            else:
                free.remove(holder)
                offsets[buffer], capacities[buffer] = offsets[holder], capacities[holder]
        free[:0] = ending[time]
    return total


def _spans(block: Block, buffers: frozenset[Buffer]) -> dict[Buffer, tuple[int, int]]:
    """Each buffer's first and last statement by number, in the order that they first appear."""
    statements = list(statements_in(block))
    first = {statement: number for number, statement in enumerate(statements)}
    found = {
        buffer: (first[birth], first[death] + sum(1 for _ in statements_in([death])) - 1)
        for buffer, birth, death in lifetimes(block, buffers)
    }
    # Buffers that trade memory keep all of it for as long as any of them could take it back.
    partners = {buffer: [buffer] for buffer in found}
    for swap in statements:
        if isinstance(swap, Swap) and swap.buffers[0] in found:
            a, b = (partners[buffer] for buffer in swap.buffers)
            if a is not b:
                a += b
                partners.update(dict.fromkeys(b, a))
    appearing = (b for s in statements for b in (*s.own_writes, *s.own_reads) if b in found)
    return {
        buffer: (
            min(found[p][0] for p in partners[buffer]),
            max(found[p][1] for p in partners[buffer]),
        )
        for buffer in dict.fromkeys(appearing)
    }
