"""Choosing each nest's loop order and vector axis, and the layouts of buffers to suit them.

The vector axis need not be the last: it is whichever a rough count of instructions favours. A
scratch buffer then takes its layout from the first nest that works on it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from ferrule import primitives as prims
from ferrule.backends.cpu.ir import expressions as ex
from ferrule.backends.cpu.ir.buffers import Buffer
from ferrule.backends.cpu.ir.expressions import Expr, Indices
from ferrule.backends.cpu.ir.masks import bounds_of, trimmed
from ferrule.backends.cpu.ir.statements import (
    Block,
    Loop,
    Nest,
    Routine,
    Statement,
    Store,
    Tiles,
    While,
    map_blocks,
    map_nests,
    statements_in,
)
from ferrule.backends.cpu.library.product_kinds import JAMMED_ROWS, fits_registers
from ferrule.backends.cpu.passes.cost import arithmetic_cost, is_a_long_chain
from ferrule.backends.llvm.target import target
from ferrule.core.dims import nominal, product

# Up to this stride, whole vectors are loaded and shuffled; past it, lanes are gathered.
LARGEST_SHUFFLED_STRIDE = 4
_ACROSS_LANES_COST = 10
_MASKED_COST = 4  # in plain vectors
# The side of a block that is transposed.
BLOCK_SIDE = 8
# A buffer whose elements are each read so often is worth a copy in another layout.
LEAST_REUSE = 8
_FEW_STREAMS = 16
_WIDEST_FORMULAS = range(25, 200)  # by cost: an elementary function or a few
_LEAST_SCATTERED_COST = 16
_LONGEST_JAMMED = 12  # operations in the body of a product that takes several rows at a time


def transposed_counter(nest: Nest) -> Expr | None:
    """If `nest` only transposes, the counter along which its source is contiguous."""
    store, *others = nest.stores
    load = store.value
    if (
        others
        or nest.vector is None
        or load.op != "load"
        or store.combine
        or load.dtype.itemsize < 4
    ):
        return None
    if (
        load.args[0] is not ex.true()
        or store.guard is not ex.true()
        or load.payload is store.buffer
        or any(counter.limit for counter in nest.counters)
    ):
        return None
    source, target = (ex.linear_parts(ex.address(*access))[0] for access in nest.accesses[-2:])
    if any(atom.op != "counter" for atom in (*source, *target)) or target.get(nest.vector) != 1:
        return None
    across = next((counter for counter in nest.counters if source.get(counter) == 1), nest.vector)
    if across is nest.vector or nest.vector not in source or across not in target:
        return None
    return (
        across if min(nominal(across.extent), nominal(nest.vector.extent)) >= BLOCK_SIDE else None
    )


def choose_layouts(routine: Routine) -> Routine:
    """Settle every layout, and give nests the first plan that the tiling pass goes by."""

    loops = (s for s in statements_in(routine.body) if isinstance(s, Loop))
    around = {statement: loop for loop in loops for statement in loop.body}

    def plan(nest: Nest) -> list[Nest]:
        nest = planned(nest, None, _repackable(nest, around.get(nest)))
        if nest.loads:  # filling with a constant suits any layout
            for buffer, indices in nest.accesses:
                if buffer.order is None and not _is_edge(buffer, indices):
                    buffer.order = _order_for(nest, indices)
        return [nest]

    body = map_nests(routine.body, plan)
    for statement in body:
        for buffer in statement.touches:
            buffer.order = buffer.order or tuple(range(len(buffer.shape)))
    return replace(routine, body=body)


def _repackable(nest: Nest, loop: Loop | None) -> frozenset[Buffer]:
    """What a reduction reads unchanged at every step, and so may have in any layout."""
    if (
        loop is None
        or nominal(loop.counter.extent) < LEAST_REUSE
        or not any(s.combine for s in nest.stores)
    ):
        return frozenset()
    whole = (
        load.payload
        for load in nest.loads
        if set(load.args[1:]) == set(nest.counters) and len(load.args[1:]) == len(nest.counters) > 1
    )
    return frozenset(b for b in whole if is_worth_repacking(b)) - loop.writes


def is_worth_repacking(buffer: Buffer) -> bool:
    """A few cache lines are as quick to read in any order."""
    return nominal(product(buffer.shape)) >= target().prefetch_bytes // 2


def _is_edge(buffer: Buffer, indices: Indices) -> bool:
    pairs = zip(indices, buffer.shape, strict=True)
    return any(index.is_constant and nominal(size) > _FEW_STREAMS for index, size in pairs)


def _order_for(nest: Nest, indices: Indices) -> tuple[int, ...]:
    loops = sorted(nest.counters, key=lambda counter: counter is nest.vector)

    def depth(axis: int) -> int:
        return max((n for n, c in enumerate(loops) if c in indices[axis].counters), default=-1)

    return tuple(sorted(range(len(indices)), key=depth))


def vectorize(routine: Routine) -> Routine:
    """The final plan for each nest, with reductions' results first set to their identity."""
    return replace(routine, body=_vectorized(routine.body, None))


def _vectorized(block: Block, tile: int | None, repeats: bool = False) -> Block:
    result: list[Statement] = []
    for statement in block:
        if isinstance(statement, Nest):
            nest = _widened(planned(trimmed(statement), tile), tile, repeats)
            *starts, nest = _with_start(nest, tile)
            result += [*starts, _jammed(nest, tile)]
        else:
            size = statement.size if isinstance(statement, Tiles) else tile
            again = repeats or isinstance(statement, (Loop, While))
            result.append(map_blocks(statement, partial(_vectorized, tile=size, repeats=again)))
    return tuple(result)


def _trips(nest: Nest, counter: Expr, tile: int | None) -> int:
    return max(1, tile if tile and counter is nest.tiled else nominal(counter.extent))


def planned(nest: Nest, tile: int | None, free: frozenset[Buffer] = frozenset()) -> Nest:
    if not nest.counters:
        return nest
    lanes = _lanes_for(buffer for buffer, _ in nest.accesses)
    addresses = [ex.address(b, at) if b.order is not None else None for b, at in nest.accesses]
    loops = list(nest.counters) if nest.scatters else _memory_order(nest, addresses)
    if free:
        addresses = [
            None if b in free else a for (b, _), a in zip(nest.accesses, addresses, strict=True)
        ]
    arithmetic = arithmetic_cost(nest)
    costs: dict[Expr | None, float] = {None: arithmetic + len(addresses) + 1}
    for counter in loops[::-1]:
        if _may_vectorize(nest, counter):
            trips = _trips(nest, counter, tile)
            cost = arithmetic + _memory_cost(nest, addresses, counter, lanes)
            # The rows of a triangle are shorter than its side, and each ends in a masked vector.
            trips, masked = (max(1, trips // 3), _MASKED_COST) if counter.limit else (trips, 0)
            across = [s for s in nest.stores if s.combine and counter not in s.counters]
            kept = frozenset().union(*(store.counters for store in across))
            inside = product(_trips(nest, c, tile) for c in loops if c not in kept)
            per_element = cost * (-(-trips // lanes) + masked) / trips
            per_element += len(across) * _ACROSS_LANES_COST / nominal(inside)
            costs[counter] = per_element * (1 if counter is loops[-1] else 1.25)
    vector = min(costs, key=costs.__getitem__)
    if None not in addresses and not nest.scatters:
        as_blocks = replace(nest, counters=tuple(loops), vector=loops[-1], lanes=lanes)
        if transposed_counter(as_blocks):
            return as_blocks
    if vector is None:
        return replace(nest, counters=tuple(loops), vector=None, lanes=1)
    # An index that a whole row shares is a scalar, so its width leaves the lanes alone.
    varying = (b for b, at in nest.accesses if any(vector in index.counters for index in at))
    lanes = _lanes_for(varying) or lanes
    if vector is loops[-1] and (narrow := narrow_lanes(nest, vector)):
        lanes = narrow
    order = loops if nest.scatters else _loop_order(nest, loops, vector, lanes, tile)
    return replace(nest, counters=tuple(order), vector=vector, lanes=lanes)


def narrow_lanes(nest: Nest, vector: Expr) -> int:
    """As many as fill a register, for plain work on rows of 8 or 16 bits; otherwise 0.

    Those have no masked loads, so the last vector must be free to overlap the one before.
    """
    values = (expr for expr in nest.nodes if expr.op not in ("constant", "counter", "affine"))
    size = max((expr.dtype.itemsize for expr in values), default=4)
    if (
        size > 2
        or nest.scatters
        or vector is nest.tiled
        or vector.limit
        or nest.reads & nest.writes
    ):
        return 0
    lanes = target().vector_bytes // size
    is_plain = all(expr.op != "nonnegative" for expr in nest.nodes) and not any(
        store.combine or store.buffer.dtype.itemsize > size for store in nest.stores
    )
    in_rows = all(ex.step_along(at[-1], vector) == 1 for _, at in nest.accesses if at)
    is_long = isinstance(vector.extent, int) and vector.extent >= 2 * lanes
    return lanes if is_plain and in_rows and is_long else 0


def _lanes_for(buffers: Iterable[Buffer]) -> int:
    """As many as fill a register with the widest of their elements; 0 if there are none."""
    return min((target().vector_bytes // max(b.dtype.itemsize, 4) for b in buffers), default=0)


def _memory_order(nest: Nest, addresses: Sequence[Expr | None]) -> list[Expr]:
    """The counters from the longest stride to the shortest, in an access that uses them all."""
    for address in addresses[::-1]:
        if address is not None and address.counters.issuperset(nest.counters):
            found = ((counter, ex.step_along(address, counter)) for counter in nest.counters)
            steps = {counter: abs(nominal(step)) for counter, step in found if step is not None}
            if len(steps) == len(nest.counters):
                return sorted(steps, key=lambda counter: -steps[counter])
    return list(nest.counters)


def _may_vectorize(nest: Nest, counter: Expr) -> bool:
    """The lanes of a scatter must be sure to land on different elements, or else take turns."""
    if not nest.scatters or adds_lane_by_lane(nest):
        return True
    return counter is nest.counters[-1] and all(
        [index for index in store.indices if counter in index.counters] == [counter]
        for store in nest.stores
    )


def adds_lane_by_lane(nest: Nest) -> bool:
    """Whether a scatter's terms repay vectors, and would still be added in the same order."""
    if len(nest.counters) != 1 or nest.reads & nest.writes:
        return False
    (counter,) = nest.counters
    colliding = [s for s in nest.stores if counter not in s.indices]
    return (
        arithmetic_cost(nest) > _LEAST_SCATTERED_COST
        and all(store.combine and store.buffer.dtype.kind != "b" for store in colliding)
        and all(
            a.buffer is not b.buffer or ex.never_equal(a.indices, b.indices)
            for a, b in itertools.combinations(nest.stores, 2)
        )
    )


def _memory_cost(nest: Nest, addresses: Sequence[Expr | None], counter: Expr, lanes: int) -> float:
    total = 0.0
    for (_, indices), address in zip(nest.accesses, addresses, strict=True):
        if address is None:
            steps = [ex.step_along(index, counter) for index in indices]
            step = None if None in steps else int(any(step != 0 for step in steps))
        else:
            step = ex.step_along(address, counter)  # type: ignore[assignment]
        if step in (0, 1, -1):
            total += 1 if step else 0.5
        elif isinstance(step, int) and 0 < step <= LARGEST_SHUFFLED_STRIDE:
            total += 1.5 * step
        else:
            total += 1.2 * lanes + 2
    return total


def _loop_order(
    nest: Nest, loops: Sequence[Expr], vector: Expr, lanes: int, tile: int | None
) -> list[Expr]:
    """Loops that every reduction sums over go innermost, where the sums stay in registers."""
    totals = [store for store in nest.stores if store.combine]
    summed = [c for c in loops if totals and not any(c in store.counters for store in totals)]
    outer = [c for c in loops if c is not vector and c not in summed]
    summed = [c for c in summed if c is not vector]
    if all(vector in store.counters for store in totals):
        # Inside the vector loop they walk down columns, which suits only a few or cached rows.
        rows = nominal(product(_trips(nest, c, tile) for c in summed))
        width = _trips(nest, vector, tile)
        if (
            rows <= _FEW_STREAMS
            or width <= 4 * lanes
            or rows * width <= target().second_cache // 32
        ):
            return [*outer, vector, *summed]
    return [*outer, *summed, vector]


def _widened(nest: Nest, tile: int | None, repeats: bool = False) -> Nest:
    """Several registers at a time hide the latency of a running sum, or of a long formula."""
    if nest.vector is None:
        return nest
    totals = any(s.combine and nest.counters[-1] not in s.counters for s in nest.stores)
    size = arithmetic_cost(nest) + len(nest.accesses)
    factor = 1 if not totals else 4 if size <= 8 else 2 if size <= 20 else 1
    trips = _trips(nest, nest.vector, tile)
    if nest.vector in bounds_of(nest):  # most of its runs are far shorter than its extent
        factor = 1 if trips < 32 * nest.lanes else min(factor, 2)
    wastes_little = trips >= 8 * nest.lanes or trips % (2 * nest.lanes) == 0
    is_hot = nominal(product(c.extent for c in nest.counters)) >= 8 * nest.lanes
    if factor == 1 and wastes_little and is_hot and is_a_long_chain(nest):
        # Code that moves many elements lane by lane would double, and has work to overlap anyway.
        steps = (ex.step_along(ex.address(*access), nest.vector) for access in nest.accesses)
        factor = 2 if sum(step not in (0, 1, -1) for step in steps) <= _FEW_STREAMS else 1
        # A further tenth repays twice the code only in a loop, and with no vector left over.
        is_whole = isinstance(nest.vector.extent, int) and trips % (4 * nest.lanes) == 0
        if factor == 2 and repeats and is_whole and size in _WIDEST_FORMULAS:
            factor = 4
    lanes = nest.lanes * factor
    while lanes > 2 and lanes >= 2 * trips:
        lanes //= 2
    return replace(nest, lanes=lanes)


def row_counter(nest: Nest) -> Expr | None:
    """If `nest` only multiplies rows by vectors or by a small matrix, the counter of the rows."""
    if len(nest.counters) < 2 or nest.scatters or nest.halo:
        return None
    is_plain = all(
        store.combine == "add" and store.value.op == "term" and store.guard is ex.true()
        for store in nest.stores
    ) and not any(expr.op == "nonnegative" or expr.limit for expr in (*nest.nodes, *nest.counters))
    is_short = arithmetic_cost(nest) + len(nest.accesses) <= _LONGEST_JAMMED
    if not is_plain or not is_short or len(nest.writes - nest.reads) != len(nest.stores):
        return None
    return _rows_by_vectors(nest) if nest.vector is nest.counters[-1] else _rows_by_matrix(nest)


def _rows_by_vectors(nest: Nest) -> Expr | None:
    rows, columns = nest.counters[-2:]
    kinds = {(rows in store.counters, columns in store.counters) for store in nest.stores}
    is_long = isinstance(rows.extent, int) and rows.extent >= 8 * JAMMED_ROWS
    is_hot = is_long and nominal(rows.extent * columns.extent) >= 4 * target().hot_work
    # Lanes that are gathered, or sums of one element, would gain nothing.
    steps = (ex.step_along(ex.address(*access), columns) for access in nest.accesses)
    suits = kinds - {(False, True)} == {(True, False)}
    return rows if is_hot and suits and set(steps) <= {0, 1} else None


def _rows_by_matrix(nest: Nest) -> Expr | None:
    if len(nest.counters) != 3 or len(nest.stores) != 1 or nest.vector is not nest.counters[1]:
        return None
    rows, columns, summed = nest.counters
    store = nest.stores[0]
    is_product = store.counters.intersection(nest.counters) == {rows, columns} and not any(
        load.counters >= {rows, columns} for load in nest.loads
    )
    steps = (ex.step_along(ex.address(*access), columns) for access in nest.accesses)
    fits = fits_registers(rows.extent, summed.extent, columns.extent, store.buffer.dtype)
    return rows if is_product and fits and set(steps) <= {0, 1} else None


def _jammed(nest: Nest, tile: int | None) -> Nest:
    """Several rows share each load of a vector, and stream from memory faster than one does."""
    rows = row_counter(nest)
    if rows is None or (tile and rows is nest.tiled and tile % JAMMED_ROWS):
        return nest
    first = ex.counter(rows.extent, step=JAMMED_ROWS)
    stores: dict[tuple[Buffer, Indices], Store] = {}
    for offset in range(JAMMED_ROWS):
        row = ex.scaled(first, 1, offset)
        exists = ex.nonnegative(ex.scaled(row, -1, rows.extent - 1))
        results = ex.rewrite(nest.nodes, {rows: ex.clamp(row, rows.extent - 1)})
        for store in nest.stores:
            new = store.mapped(results)
            if earlier := stores.get((new.buffer, new.indices)):
                total = ex.apply("add", (earlier.value, new.value), new.value.dtype)
                new = earlier._replace(value=ex.select(exists, total, earlier.value))
            else:
                new = new._replace(guard=exists)
            stores[new.buffer, new.indices] = new
    return replace(
        nest,
        counters=tuple(first if counter is rows else counter for counter in nest.counters),
        stores=tuple(stores.values()),
        tiled=first if nest.tiled is rows else nest.tiled,
        lanes=min(nest.lanes, 2 * _lanes_for(nest.touches) // min(2, len(nest.stores))),
    )


def _register_depth(nest: Nest, counters: frozenset[Expr]) -> int:
    """How many loops enclose the accumulator of a store whose element `counters` choose."""
    return max((n + 1 for n, c in enumerate(nest.counters) if c in counters), default=0)


def _with_start(nest: Nest, tile: int | None) -> list[Nest]:
    """A result that is combined into more than once must first be set to the identity."""
    starts: dict[frozenset[Expr], list[Store]] = {}
    stores = []
    for store in nest.stores:
        chosen_by = store.counters.intersection(nest.counters)
        if store.initialises and _register_depth(nest, chosen_by) > len(chosen_by):
            assert store.combine is not None
            dtype = store.buffer.dtype
            identity = ex.constant(prims.identity(store.combine, dtype), dtype)
            start = store._replace(value=identity, combine=None, initialises=False)
            starts.setdefault(chosen_by, []).append(start)
            store = store._replace(initialises=False)
        stores.append(store)
    if not starts:
        return [nest]
    fills = []
    for chosen_by, first in starts.items():
        counters = tuple(c for c in nest.counters if c in chosen_by)
        fill = Nest(counters, tuple(first), tiled=nest.tiled, halo=nest.halo)
        fills.append(_widened(planned(fill, tile), tile))
    return [*fills, replace(nest, stores=tuple(stores))]
