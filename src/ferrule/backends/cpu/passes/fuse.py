"""Loop fusion: joining nests over the same elements, so that values pass in registers.

Lowering stores whatever is expensive and used twice. This pass removes most of those stores,
and makes one sweep of sibling loops and sibling reductions that read the same data.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeGuard

from ferrule.backends.cpu.ir import expressions as ex
from ferrule.backends.cpu.ir.buffers import Buffer, Role
from ferrule.backends.cpu.ir.expressions import Expr, Indices
from ferrule.backends.cpu.ir.masks import bounds_of, moving_bounds
from ferrule.backends.cpu.ir.statements import (
    Block,
    Footprint,
    Nest,
    Routine,
    Statement,
    Store,
    map_blocks,
    map_nests,
    nests_in,
)
from ferrule.backends.cpu.passes.vectorize import adds_lane_by_lane
from ferrule.backends.llvm.target import target
from ferrule.core.dims import nominal, product

# These keep compile time in proportion to the program. Larger bodies would only spill registers.
_LOOK_BACK = 48
_MOST_ATTEMPTS = 3
_MOST_NODES = 600
# A loop over more arrays than this outruns the prefetcher, and the ways of the first cache.
_MOST_STREAMS = 10


def fuse(routine: Routine) -> Routine:
    return _fused_by(routine, lambda done, nest: _fusible(nest) and _fuse_into_earlier(done, nest))


def _fused_by(routine: Routine, absorb: Callable[[list[Statement], Statement], bool]) -> Routine:
    """`absorb` may fuse a statement into one of those before it, and says whether it did."""

    def block(statements: Block) -> Block:
        done: list[Statement] = []
        for statement in statements:
            if not absorb(done, statement):
                done.append(map_blocks(statement, block))
        return tuple(done)

    return _without_dead_stores(replace(routine, body=block(routine.body)))


def fuse_scatters(routine: Routine) -> Routine:
    """Add to a small table in the loop that makes the terms, whose arithmetic hides the wait.

    This comes after coalescing, which removes the copy of the table that lies between the two.
    """
    if not any(nest.scatters for nest in nests_in(routine.body)):
        return routine
    return _fused_by(
        routine, lambda done, nest: _adds_to_a_small_table(nest) and _fuse_into_producer(done, nest)
    )


def _adds_to_a_small_table(nest: Statement) -> TypeGuard[Nest]:
    """With a larger one the loop could not be shared among threads, which each need a copy."""
    if not (isinstance(nest, Nest) and nest.scatters and len(nest.counters) == 1):
        return False
    size, terms = product(nest.stores[0].buffer.shape), nominal(nest.counters[0].extent)
    return isinstance(size, int) and size * target().move_work <= terms and not bounds_of(nest)


def _fuse_into_producer(done: list[Statement], scatter: Nest) -> bool:
    for position in reversed(range(max(len(done) - _LOOK_BACK, 0), len(done))):
        earlier = done[position]
        if earlier.writes.isdisjoint(scatter.reads) or not _fusible(earlier):
            continue
        assert isinstance(earlier, Nest)
        is_alike = earlier.counters == scatter.counters and not bounds_of(earlier)
        around = _around(earlier, done[position + 1 :], scatter) if is_alike else None
        fused = _fused(earlier, scatter, {}) if around else None
        if around and fused and adds_lane_by_lane(fused):
            done[position:] = [*around[0], replace(fused, scatters=True), *around[1]]
            return True
    return False


def _fusible(statement: Statement) -> bool:
    # Copies are left to `coalesce`, which removes them. Scalar code has no loop to fuse.
    return (
        isinstance(statement, Nest)
        and bool(statement.counters)
        and not (statement.scatters or statement.copies)
    )


class _Footprint(Footprint):
    def claimed(self, statement: Statement) -> frozenset[Buffer]:
        """A copy may become an update in place, so its source's readers are not moved past it."""
        is_copy = isinstance(statement, Nest) and statement.copies
        return statement.touches if is_copy else statement.writes


def _fuse_into_earlier(
    done: list[Statement], nest: Statement, only_producers: bool = False
) -> bool:
    assert isinstance(nest, Nest)
    attempts = 0
    for position in range(len(done) - 1, max(len(done) - _LOOK_BACK, 0) - 1, -1):
        earlier = done[position]
        shared = earlier.writes if only_producers else earlier.touches
        if not _fusible(earlier) or shared.isdisjoint(nest.touches):
            continue
        assert isinstance(earlier, Nest)
        counters = _matching_counters(earlier, nest)
        if counters is None or len(earlier.nodes) + len(nest.nodes) > _MOST_NODES:
            continue
        if _has_too_many_streams(earlier, nest):
            continue
        around = _around(earlier, done[position + 1 :], nest)
        if around and (fused := _fused(earlier, nest, counters)) is not None:
            done[position:] = around[0]
            # It may have had several producers, as a product of a row and a column has.
            if not _fuse_into_earlier(done, fused, only_producers=True):
                done.append(fused)
            done += around[1]
            return True
        if (attempts := attempts + 1) == _MOST_ATTEMPTS:
            break
    return False


def _has_too_many_streams(earlier: Nest, later: Nest) -> bool:
    """Whether nests that pass nothing on, and share little, are quicker apart."""
    ours, theirs = (
        {buffer for buffer in nest.touches if nominal(buffer.bytes) > target().first_cache // 2}
        for nest in (earlier, later)
    )
    return (
        len(ours | theirs) > _MOST_STREAMS
        and earlier.writes.isdisjoint(later.reads)
        and 3 * len(ours & theirs) < 2 * min(len(ours), len(theirs))
    )


def _around(
    earlier: Nest, between: Sequence[Statement], later: Nest
) -> tuple[list[Statement], list[Statement]] | None:
    """The statements between two nests, as those to go before the two and after, if any can."""
    if not _Footprint(*between).holds_back(later):
        return [], list(between)
    before: list[Statement] = []
    after: list[Statement] = []
    staying = _Footprint(earlier)
    for statement in between:
        if staying.holds_back(statement):
            staying.add(statement)
            after.append(statement)
        else:
            before.append(statement)
    return None if _Footprint(*after).holds_back(later) else (before, after)


def _matching_counters(earlier: Nest, later: Nest) -> dict[Expr, Expr] | None:
    """The counter of `earlier` for each of `later`'s, such that they walk shared data together."""
    if len(earlier.counters) != len(later.counters):
        return None
    matches: dict[Expr, Expr] = {}
    is_crosswise = False
    known = dict(earlier.accesses)
    shared = [access for access in later.accesses if access[0] in known]
    # What one passes to the other decides, and then the largest array, which is so read only once.
    shared.sort(key=lambda access: (access[0] not in earlier.writes, -nominal(access[0].bytes)))
    for buffer, indices in shared:
        for ours, theirs in zip(indices, known[buffer], strict=True):
            a, b = _sole_counter(ours, later), _sole_counter(theirs, earlier)
            if a and b and a.extent == b.extent and a not in matches and b not in matches.values():
                matches[a] = b
            elif a and b and a.extent != b.extent and len(indices) == len(later.counters) > 1:
                is_crosswise = True
    if not matches:
        return None
    for a in later.counters:
        free = (b for b in earlier.counters if b not in matches.values() and b.extent == a.extent)
        if (b := matches.get(a) or next(free, None)) is None:
            return None
        matches[a] = b
    # Stencils of shapes (n, m) and (m, n) would walk their data crosswise.
    return None if is_crosswise and earlier.writes.isdisjoint(later.reads) else matches


def _sole_counter(index: Expr, nest: Nest) -> Expr | None:
    counters = index.counters.intersection(nest.counters)
    return next(iter(counters)) if len(counters) == 1 else None


def _disjoint(a: Indices, b: Indices) -> bool:
    return any(i.is_constant and j.is_constant and i is not j for i, j in zip(a, b, strict=True))


def _fused(earlier: Nest, later: Nest, counters: dict[Expr, Expr]) -> Nest | None:
    if not later.writes.isdisjoint(earlier.reads):
        return None
    written: dict[Buffer, list[Store]] = {}
    for store in earlier.stores:
        written.setdefault(store.buffer, []).append(store)
    legal = True

    def overlapping(buffer: Buffer, indices: Indices) -> list[Store]:
        return [s for s in written.get(buffer, ()) if not _disjoint(s.indices, indices)]

    def forwarded(expr: Expr) -> Expr:
        nonlocal legal
        if expr.op == "load" and (stores := overlapping(expr.payload, expr.args[1:])):
            store = stores[-1]
            same_element = store.indices == expr.args[1:] and store.guard is ex.true()
            if len(stores) == 1 and same_element and store.combine is None:
                return store.value
            legal = False
        return expr

    results = ex.rewrite(later.nodes, counters, forwarded)
    stores = tuple(store.mapped(results) for store in later.stores)
    if not legal or any(overlapping(store.buffer, store.indices) for store in stores):
        return None
    if _are_crossed_products(earlier, stores, results.values()):
        return None
    sources = tuple(dict.fromkeys(earlier.sources + later.sources))
    fused = Nest(earlier.counters, earlier.stores + stores, sources)
    if earlier.writes.isdisjoint(later.reads) and any(map(_has_moving_bound, (earlier, later))):
        return fused if bounds_of(fused) else None
    return fused


def _are_crossed_products(earlier: Nest, stores: Sequence[Store], nodes: Iterable[Expr]) -> bool:
    """Whether they sum along different axes and share no term, as `a @ x` and `x @ b` do.

    Fused, one of them could no longer keep its sums in registers.
    """
    ours, theirs = (
        {s.counters for s in each if s.combine and s.value.op == "term"}
        for each in (earlier.stores, stores)
    )
    if len(earlier.counters) < 3 or not ours or not theirs or not ours.isdisjoint(theirs):
        return False
    shared = set(earlier.nodes).intersection(nodes)
    return not any(expr.counters.issuperset(earlier.counters) for expr in shared)


def _has_moving_bound(nest: Nest) -> bool:
    """Such a nest may do far less than its extent, as for one row of a sparse matrix."""
    return any(ex.linear_parts(bound)[0].keys() - nest.counters for bound in moving_bounds(nest))


def _without_dead_stores(routine: Routine) -> Routine:
    """Drop what is stored and never read, which may leave further stores unread."""
    while True:
        read = frozenset().union(*(statement.reads for statement in routine.body))
        dropped = False

        def keep_live(nest: Nest, read: frozenset[Buffer] = read) -> list[Nest]:
            nonlocal dropped
            live = [s for s in nest.stores if s.buffer in read or s.buffer.role is Role.OUTPUT]
            if len(live) == len(nest.stores):
                return [nest]
            dropped = True
            return [replace(nest, stores=tuple(live))] if live else []

        routine = replace(routine, body=map_nests(routine.body, keep_live))
        if not dropped:
            return routine
