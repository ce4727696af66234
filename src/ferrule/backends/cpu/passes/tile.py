"""Tiling: running statements that treat an axis independently on one piece of it at a time.

One mechanism gives three things. Tiles run on different threads. A temporary shrinks to one tile,
and stays in cache, so that a row's reductions run with the row's consumers. And a loop over time
whose body treats a batch independently moves inside the loop over tiles. The axis may also be the
steps of a loop, whatever loops, branches and checks those hold.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ferrule import primitives as prims
from ferrule.backends.cpu.ir import building
from ferrule.backends.cpu.ir import expressions as ex
from ferrule.backends.cpu.ir.buffers import Buffer
from ferrule.backends.cpu.ir.contractions import Contraction
from ferrule.backends.cpu.ir.expressions import Expr
from ferrule.backends.cpu.ir.masks import lengths_along
from ferrule.backends.cpu.ir.statements import (
    Block,
    Branch,
    Computation,
    Footprint,
    Loop,
    NativeCall,
    Nest,
    Routine,
    Statement,
    Tiles,
    is_library_call,
    map_blocks,
    map_statements,
    renamed,
    statements_in,
)
from ferrule.backends.cpu.library.product_kinds import JAMMED_ROWS
from ferrule.backends.cpu.passes.contractions import tile_bounds
from ferrule.backends.cpu.passes.cost import work
from ferrule.backends.cpu.passes.halos import with_halos
from ferrule.backends.cpu.passes.liveness import Liveness, count_touches
from ferrule.backends.cpu.passes.tile_groups import Group, elements_of, is_internal
from ferrule.backends.cpu.passes.vectorize import (
    BLOCK_SIDE,
    row_counter,
    transposed_counter,
)
from ferrule.backends.llvm.target import target
from ferrule.core import dims
from ferrule.core.dims import Size, nominal
from ferrule.core.types import INDEX
from ferrule.primitives.native import lanes_of

_MOST_SKIPPED = 16


def tile(routine: Routine) -> Routine:
    return replace(routine, body=_Tiler(routine).block(routine.body, target().wake_work))


def _most_chunks(group: Group) -> int:
    """Several for each core, unless their partial results would cost too much time or memory."""
    machine, partials = target(), group.partials
    if not partials:
        return 4 * machine.cores
    stored = (b for b, use in group.uses.items() if use.axes and not use.written_per_tile)
    room = max(sum(map(elements_of, stored)) // 4, machine.second_cache // 2)
    # Partial results that outgrow the cache add to the traffic of a pass that is bound by memory.
    per_core = 4 if 4 * machine.cores * partials <= machine.second_cache // 8 else 1
    most = min(per_core * machine.cores, max(machine.cores // 4, room // partials))
    return min(most, group.work // max(1, machine.move_work * partials))


class _Plan(NamedTuple):
    group: Group
    size: int
    chunks: Size
    shrunk: dict[Buffer, int]  # the buffers of which only a tile is held, with the axis
    benefit: float
    breaks_runs: bool


def _slight_start(group: Group) -> list[Statement]:
    return list(itertools.takewhile(lambda member: 32 * work(member) < group.work, group.members))


class _Tiler:
    def __init__(self, routine: Routine) -> None:
        # Grouping these along this extent has failed already. Trying again would be quadratic.
        self._hopeless: set[tuple[Statement, Size]] = set()
        self._touches = count_touches(routine.body)
        self._depth = 0  # of the loops and branches around the current block
        self._live = Liveness(routine, frozenset(self._touches))

    def block(self, block: Sequence[Statement], least_work: int) -> Block:
        done: list[Statement] = []
        remaining = with_halos(block, self._touches)
        small: set[Statement] = set()
        while remaining:
            if isinstance(remaining[0], Tiles):
                done.append(remaining.pop(0))
                continue
            call = remaining[0]
            is_opaque = not is_library_call(call)
            if isinstance(call, NativeCall) and is_opaque and call.parallel and call.counters:
                done.append(_across_threads(call))
                del remaining[0]
                continue
            if isinstance(branch := remaining[0], Branch) and branch.counter:
                done.append(remaining.pop(0))  # its loop may be too short to share
                continue
            groups = [] if remaining[0] in small else list(self._groups(remaining))
            plans = [plan for group in groups if (plan := self._plan(group, least_work))]
            if not plans:
                self._hopeless.update(
                    (m, g.extent) for g in groups for m in g.members[1:-_MOST_SKIPPED]
                )
                small.update(m for g in groups if g.work < least_work for m in g.members[1:])
                self._depth += 1
                done.append(
                    map_blocks(remaining.pop(0), lambda b: self.block(b, target().handoff_work))
                )
                self._depth -= 1
                continue
            plan = max(plans, key=lambda plan: plan.benefit)
            # A boundary's update, which has one axis only, must not choose it for the grid's.
            if plan.breaks_runs and (edges := _slight_start(plan.group)):
                small.update(edges)
                continue
            done += self.block(plan.group.hoisted, least_work)
            length = _length_from_data(plan.group) if self._depth else None
            tiles, *combining = _tiled(plan if length is None else plan._replace(shrunk={}))
            tiled = [tiles, *(self._combined(nest, least_work) for nest in combining)]
            done += tiled if length is None else _if_long(length, plan, tiled)
            remaining[: plan.group.consumed] = plan.group.deferred
        return tuple(done)

    def _combined(self, nest: Statement, least_work: int) -> Statement:
        """Large partial results are combined on several threads too, each taking some elements."""
        groups = (group for group in self._groups([nest]) if not group.partials)
        plans = [plan for group in groups if (plan := self._plan(group, least_work))]
        return _tiled(max(plans, key=lambda plan: plan.benefit))[0] if plans else nest

    def _groups(self, statements: Sequence[Statement]) -> Iterator[Group]:
        """For each axis of the first statement: that statement alone, and the largest group."""
        first = statements[0]
        counted = (s for s in statements_in([first]) if isinstance(s, (Computation, NativeCall)))
        heaviest = max(counted, key=work, default=None)
        if heaviest is None or self._live.can_swap(first):
            return
        extents = [counter.extent for counter in heaviest.counters]
        if isinstance(first, Loop) and first.counter.extent not in extents:
            extents.append(first.counter.extent)
        for extent in dict.fromkeys(extents):
            for preference in range(max(2, extents.count(extent))):
                group = Group(extent, preference, self._touches, self._live)
                if not group.add(first):
                    continue
                # A later member may spoil a tiling that suits the first.
                yield replace(
                    group,
                    members=[first],
                    counters={**group.counters},
                    calls={**group.calls},
                    uses={**group.uses},
                    loops={**group.loops},
                )
                if (first, extent) not in self._hopeless:
                    self._grow(group, statements)
                if len(group.members) > 1:
                    yield group
                if not group.had_choice:
                    break

    def _grow(self, group: Group, statements: Sequence[Statement]) -> None:
        hoisted: list[Statement] = []
        deferred: list[Statement] = []
        following = Footprint()
        for position in range(1, len(statements)):
            statement = statements[position]
            blocked = following.holds_back(statement)
            if (
                not (blocked or isinstance(statement, Tiles))
                and not self._live.can_swap(statement)
                and group.add(statement)
            ):
                group.hoisted, group.deferred = hoisted[:], deferred[:]
                group.consumed = position + 1
            elif position - group.consumed >= _MOST_SKIPPED or len(deferred) >= _MOST_SKIPPED:
                return
            elif blocked or group.footprint.holds_back(statement):
                deferred.append(statement)
                following.add(statement)
            else:
                hoisted.append(statement)

    def _plan(self, group: Group, least_work: int) -> _Plan | None:
        machine, extent = target(), nominal(group.extent)
        tile_bytes, line = machine.second_cache // 4, max(2, machine.prefetch_bytes // 16)
        if extent < 2 or (group.work < least_work and isinstance(group.extent, int)):
            return None
        inside = count_touches(group.members)
        shrunk, row_bytes, least, shortest_run = {}, 1, 1, math.inf
        for buffer, use in group.uses.items():
            if not use.axes:
                continue
            axis, step, offset = min(use.axes, key=lambda entry: entry[0])
            row_bytes += nominal(buffer.bytes) // max(1, nominal(buffer.shape[axis]))
            is_own = is_internal(buffer, inside, self._touches)
            if is_own and (step, offset) == (1, 0) and use.written_per_tile:
                shrunk[buffer] = axis
            elif elements_of(buffer) > line * extent:
                run = nominal(buffer.strides[axis]) * buffer.dtype.itemsize
                least = max(least, machine.prefetch_bytes // max(1, run))
                if nominal(buffer.bytes) > line * extent * run:
                    shortest_run = min(shortest_run, run)
        broken_runs = least > 1
        nests = [(n, c) for n, c in group.counters.items() if c and isinstance(n, Nest)]
        along_vectors = any(c is nest.vector for nest, c in nests)
        along_rows = any(c is transposed_counter(nest) for nest, c in nests)
        granule = max(line * along_vectors, BLOCK_SIDE * along_rows, 1)
        is_roomy = not shrunk or JAMMED_ROWS * row_bytes <= machine.second_cache
        if is_roomy and any(c is row_counter(nest) for nest, c in nests):
            granule = math.lcm(granule, JAMMED_ROWS)
        for member, counter in group.counters.items():
            if isinstance(member, Contraction) and counter and counter in member.counters:
                bounds = tile_bounds(member, counter, alone=group.members == [member])
                if bounds is None:
                    return None
                granule, least = math.lcm(granule, bounds[0]), max(least, bounds[1])
        granule = math.lcm(granule, *(lanes_of(call.function) for call in group.calls))
        least = max(least, granule)
        if extent < 2 * least:
            return None
        most = min(extent // least, _most_chunks(group))
        chunks: Size = 1 << max(1, min(most, group.work // machine.handoff_work)).bit_length() - 1
        size = max(tile_bytes // row_bytes, 2 * least if along_vectors else least)
        if isinstance(group.extent, int):
            chunks = max(chunks, 2)
            tiles = chunks * -(-extent // (size * chunks))
            size = -(-extent // (tiles * granule)) * granule
            chunks = min(chunks, -(-extent // size))
        else:
            size = -(-size // granule) * granule
            rows = max(size, least_work * extent // max(1, group.work))
            limit = max(2, most) if group.partials > machine.handoff_work else machine.cores
            chunks = dims.minimum((group.extent + rows - 1) // rows, limit)
        saved = sum(elements_of(buffer) for buffer in shrunk)
        # Few tiles divide unevenly among threads, and large ones fall out of cache.
        fit = min(1, extent / size / 8) ** 0.1 * min(1, 8 * tile_bytes / (size * row_bytes)) ** 0.1
        if broken_runs:  # cutting contiguous runs pays only if a temporary then stays in cache
            fit *= 0.7 if shrunk else 0.4
        elif size * shortest_run < 8 * machine.prefetch_bytes:  # many short runs, far apart
            fit *= 0.75
        return _Plan(group, size, chunks, shrunk, (group.work + saved) * fit, broken_runs)


def _length_from_data(group: Group) -> Expr | None:
    """How much of the tiled axis is in use, if data decide that for each member."""
    found = []
    for member in group.members:
        counter = group.counters.get(member) if isinstance(member, Nest) else None
        lengths = lengths_along(member, counter) if isinstance(member, Nest) and counter else []
        found.append([x for x in lengths if any(part.op == "load" for part in ex.walk([x]))])
    return found[0][-1] if all(found) else None


def _if_long(length: Expr, plan: _Plan, tiled: Sequence[Statement]) -> list[Statement]:
    """A short slice of a long axis would spend its time on tiles that hold nothing."""
    selector = Buffer((), INDEX, order=())
    is_long = ex.nonnegative(ex.scaled(length, 8, -plan.group.extent))
    choice = building.fill(selector, lambda _: ex.apply("convert", (is_long,), INDEX))
    return [choice, Branch(selector, (tuple(plan.group.members), tuple(tiled)))]


def _across_threads(call: NativeCall) -> Tiles:
    """The items of a batch are independent, and nothing is known of what one costs."""
    longest = max(call.counters, key=lambda counter: nominal(counter.extent))
    chunk = ex.counter(dims.minimum(longest.extent, target().cores))
    private = frozenset(place.buffer for place in call.scratch)
    size = max(1, nominal(longest.extent) // 1024) if isinstance(longest.extent, int) else 1
    return Tiles(longest.extent, size, chunk, (), (replace(call, tiled=longest),), (), private)


def _like(buffer: Buffer) -> Buffer:
    return Buffer(buffer.shape, buffer.dtype, order=buffer.order, bounds=buffer.bounds)


def _tiled(plan: _Plan) -> list[Statement]:
    group = plan.group
    for buffer, axis in plan.shrunk.items():
        buffer.window = axis, plan.size
    reduced = {buffer: _like(buffer) for buffer, use in group.uses.items() if use.is_reduced}
    started = {s.buffer for nest in group.counters for s in nest.stores if s.initialises}

    def in_tile(nest: Computation) -> list[Computation]:
        stores = tuple(
            s._replace(initialises=False) if s.buffer in reduced else s for s in nest.stores
        )
        counter = group.counters[nest]
        return [replace(nest, stores=stores, tiled=counter if counter in nest.counters else None)]

    def call_in_tile(call: NativeCall) -> list[NativeCall]:
        counter = group.calls[call]
        return [replace(call, tiled=counter if counter in call.counters else None)]

    body: list[Statement] = []
    private = {*plan.shrunk, *reduced.values()}
    private.update(place.buffer for call in group.calls for place in call.scratch)
    for member in group.members:
        # A loop's small state, such as the time, is recomputed in every tile.
        repeated = {
            b: _like(b) for b, use in group.uses.items() if use.written_whole and b in member.writes
        }
        body += [building.copy(own, shared) for shared, own in repeated.items()]
        if isinstance(member, Loop) and member in group.loops:
            private.update(group.loops[member])
            member = replace(member, tiled=True)
        tiled = map_statements((member,), Computation, in_tile)
        body += renamed(map_statements(tiled, NativeCall, call_in_tile), reduced | repeated)
        private.update(repeated.values())

    chunk = ex.counter(plan.chunks)
    before, after, combined = [], [], []
    for total, own in reduced.items():
        combine = group.uses[total].combine
        assert combine is not None and total.order is not None
        order = (0, *(axis + 1 for axis in total.order))
        partials = Buffer((plan.chunks, *total.shape), total.dtype, order=order)
        identity = ex.constant(prims.identity(combine, total.dtype), total.dtype)
        # Beside a long last axis, writing out the short ones would only lengthen the code.
        is_long = total.shape and nominal(total.shape[-1]) >= 2 * BLOCK_SIDE
        single = [axis for axis, size in enumerate(total.shape) if size == 1]
        counters, points = building.space_of(total.shape, single if is_long else None)
        before.append(Nest(counters, tuple(building.store(own, at, identity) for at in points)))
        saves = (building.store(partials, (chunk, *at), ex.load(own, at)) for at in points)
        after.append(Nest(counters, tuple(saves)))
        sums = (
            building.store(total, at, ex.load(partials, (chunk, *at)), combine, total in started)
            for at in points
        )
        combined.append(Nest((chunk, *counters), tuple(sums)))
    blocks = tuple(before), tuple(body), tuple(after)
    return [Tiles(group.extent, plan.size, chunk, *blocks, frozenset(private)), *combined]
