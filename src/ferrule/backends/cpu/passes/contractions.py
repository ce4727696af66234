"""Scheduling contractions: their kernels, blocks, packing and threads.

A contraction with a small operand may share tiles with the work around it. Any other is cut along
both sides of its result, into pieces for the threads. Only sizes and layouts decide how a sum is
cut, so everything else may follow the number of threads, and change no bit.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ferrule.backends.cpu.ir import expressions as ex
from ferrule.backends.cpu.ir.buffers import Buffer
from ferrule.backends.cpu.ir.contractions import Axis, Contraction, Kernel, Layout, Packer, Schedule
from ferrule.backends.cpu.ir.expressions import Expr
from ferrule.backends.cpu.ir.statements import (
    Block,
    Loop,
    Routine,
    Statement,
    Tiles,
    While,
    map_blocks,
    statements_in,
)
from ferrule.backends.cpu.library.product_driver import NUM_TABLES, TABLE_SLACK
from ferrule.backends.cpu.library.product_kernels import LINE_BYTES, PACKED_STEPS
from ferrule.backends.cpu.passes.cost import work
from ferrule.backends.llvm.target import target
from ferrule.core.dims import Size, nominal, product

_LEFT, _RIGHT, _RESULT = range(3)
# The rows and vectors of each kernel, the most general first, for 16 and for 32 registers.
_SHAPES = {
    16: ((6, 2), (4, 3), (4, 2), (8, 1), (2, 4), (3, 3)),
    32: ((6, 4), (8, 2), (4, 4), (8, 1), (2, 4)),
}
# Integers have no fused multiply-add, and need registers for their products.
_INTEGER_SHAPES = ((4, 2), (8, 1))
# A further kernel is compiled only if it saves this share of all the routine's products.
_LEAST_SAVING = 0.04
_ROW_BLOCK = 96  # a multiple of every kernel's height
_LEAST_TILE = 48  # lines or terms, over which the reading of the other operand is spread
_LEAST_BATCH = 16
_LEAST_RUN = 8
_FEW_ROWS, _FEW_STREAMS = 8, 16
_MOST_PIECES = 8  # for each thread and block of columns
_LONG_WORK = 2**27  # beside which optimising a packer takes little time
_USUAL_STEPS = 1000


def tile_bounds(
    contraction: Contraction, counter: Expr, alone: bool = False
) -> tuple[int, int] | None:
    """The granule and the least length of tiles along `counter`; None if they would not pay."""
    m, k, n = map(nominal, contraction.sides)
    extent, size = nominal(counter.extent), contraction.stores[0].buffer.dtype.itemsize
    cached = target().second_cache // 2 // size
    if counter in contraction.batch:
        return (1, 1) if extent >= _LEAST_BATCH or max(m * k, k * n) <= cached else None
    # With no other work in the tiles, pieces do better, unless there is mostly the sum to share.
    if alone and (counter not in contraction.summed or k < 4 * max(m, n)):
        return None
    if counter in contraction.summed:
        if k < 2 * _LEAST_TILE:  # Partial results would cost more than the sum.
            return None
        side, repeated, granule = k, m * n, 1
    elif contraction.upper:
        return None
    elif counter in contraction.rows:
        side, repeated, granule = m, k * n, 24 if m >= 8 * 24 else 12 if m >= 8 * 12 else 4
    else:
        side, repeated, granule = n, m * k, 2 * _lanes(contraction.stores[0].buffer.dtype)
    # An array that every tile goes through has to stay in cache.
    if repeated > cached:
        return None
    inner = max(1, side // max(1, extent))
    least = -(-max(granule, min(_LEAST_TILE, side // 2)) // inner)
    granule //= int(np.gcd(granule, inner))
    return granule, max(granule, least // granule * granule)


def schedule_contractions(routine: Routine) -> Routine:
    sites = sorted(_sites(routine.body, 1, False, None), key=lambda site: -site.work)
    if not sites:
        return routine
    total = sum(site.work for site in sites)
    kernels: set[Kernel] = set()
    scheduled: dict[Statement, Statement] = {}
    for site in sites:
        options = {option: option.cycles(option.m, option.n) for option in _options(site)}
        price = _LEAST_SAVING * total / max(1, site.work) * min(options.values())
        best = min(options, key=lambda o: options[o] + price * (o.kernel not in kernels))
        kernels.add(best.kernel)
        scheduled[site.contraction] = _scheduled(site, best, is_major=8 * site.work >= total)

    def changed(statement: Statement) -> Statement:
        if statement in scheduled:
            return scheduled[statement]
        new = map_blocks(statement, lambda block: tuple(map(changed, block)))
        if isinstance(new, Tiles):
            inside = (s.workspace for s in statements_in([new]) if isinstance(s, Contraction))
            return replace(new, private=new.private.union(filter(None, inside)))
        return new

    return replace(routine, body=tuple(map(changed, routine.body)))


class _Site(NamedTuple):
    contraction: Contraction
    work: int  # in one call of the routine
    in_loop: bool
    tiles: Tiles | None


def _sites(block: Block, repeats: int, in_loop: bool, tiles: Tiles | None) -> Iterator[_Site]:
    for statement in block:
        if isinstance(statement, Contraction):
            yield _Site(statement, repeats * work(statement), in_loop, tiles)
        steps = _USUAL_STEPS if isinstance(statement, While) else 1
        if isinstance(statement, Loop):
            steps = nominal(statement.counter.extent)
        around = statement if isinstance(statement, Tiles) else tiles
        for inner in statement.blocks:
            yield from _sites(inner, repeats * steps, in_loop or steps > 1, around)


def _lanes(dtype: np.dtype[Any]) -> int:
    return target().vector_bytes // max(dtype.itemsize, 2)


def _layout(contraction: Contraction, swapped: bool) -> Layout:
    addresses = [ex.linear_parts(ex.address(*array))[0] for array in contraction.arrays]
    m, _, n = map(nominal, contraction.sides)
    rows, columns, larger = contraction.rows, contraction.columns, _LEFT if m >= n else _RIGHT
    if swapped:
        addresses[:2], rows, columns, larger = addresses[1::-1], columns, rows, 1 - larger

    def axes(counters: Sequence[Expr], leader: int) -> tuple[Axis, ...]:
        """In the order of their strides in one array, and joined where they can be."""
        found: list[Axis] = []
        for counter in sorted(
            counters, key=lambda c: abs(nominal(addresses[leader].get(c, 2**62)))
        ):
            strides = tuple(address.get(counter, 0) for address in addresses)
            last = found[-1] if found and found[-1].counter is not contraction.tiled else None
            if last and strides == tuple(stride * last.extent for stride in last.strides):
                found[-1] = Axis(counter, last.extent, last.strides)
            else:
                found.append(Axis(counter, 1, strides))
        return tuple(found)

    batch, summed = axes(contraction.batch, _RESULT), axes(contraction.summed, larger)
    return Layout(swapped, batch, axes(rows, _LEFT), summed, axes(columns, _RESULT))


class _Option(NamedTuple):
    """One way to compute a contraction, with the sides of one call."""

    layout: Layout
    kernel: Kernel
    m: int
    k: int
    n: int
    blocks: tuple[int, int, int]
    run: int
    packs_left: bool
    right_in_place: bool

    @property
    def transposes(self) -> bool:
        return self.layout.columns[0].strides[_RIGHT] != 1 == self.layout.summed[0].strides[_RIGHT]

    def cycles(self, m: int, n: int) -> float:
        """For so many rows and columns, on a core that does two vector loads and sums a cycle."""
        (dtype, height, vectors, *_), width = self.kernel, self.kernel.width
        depth, columns = self.blocks[1], self.layout.columns[0]
        step = max(height * vectors / 2, (height + vectors + 1) / 2, 4.4) + 0.15 * vectors
        tiles, whole = -(-m // height) * -(-n // width), n - n % width
        by_element = n - whole if columns.strides[_RESULT] == 1 else n
        passes = -(-self.k // depth)
        total = tiles * self.k * step
        total += passes * (tiles * (30 + height * vectors) + 2 * m * by_element)
        copy = dtype.itemsize / 12
        pack = 2 * copy if self.transposes else copy if columns.strides[_RIGHT] == 1 else 2
        pack *= 3 if self.k * self.n * dtype.itemsize > target().second_cache else 1
        right = pack * (n - 0.75 * whole * self.right_in_place)
        left = copy * (1 + self.packs_left) * m * -(-n // self.blocks[2])
        return total + self.k * (left + right)


def _options(site: _Site) -> Iterator[_Option]:
    contraction, machine = site.contraction, target()
    dtype = contraction.stores[0].buffer.dtype
    size, cached = dtype.itemsize, machine.second_cache // 2

    def length(axes: Sequence[Axis]) -> int:
        tile = {contraction.tiled: site.tiles.size} if site.tiles else {}
        return max(
            1, nominal(product(tile.get(a.counter, a.counter.extent) * a.inner for a in axes))
        )

    layouts = [_layout(contraction, swapped) for swapped in (False, True)[: 2 - contraction.upper]]
    # A few rows use each element of a large operand too seldom to repay packing it. It is read
    # where it lies, along as many of its rows at once as the prefetcher can follow.
    whole_m, whole_k, whole_n = map(nominal, contraction.sides)
    streams = min(whole_m, whole_n) <= _FEW_ROWS and max(whole_m, whole_n) * whole_k * size > cached
    wide = layouts[-1] if whole_m > whole_n else layouts[0]
    if streams := streams and wide.columns[0].strides[1:] == (1, 1) and len(wide.columns) == 1:
        layouts = [wide]
    k, most = length(layouts[0].summed), max(4, machine.first_cache // 128)
    depth = -(-k // -(-k // (most + most // 4)))
    depth = min(depth, _FEW_STREAMS) if streams else depth
    innermost, *others = layouts[0].summed
    run = depth
    if others and isinstance(innermost.extent, int) and innermost.counter is not contraction.tiled:
        depth -= depth % innermost.extent if innermost.extent <= depth < k else 0
        run = math.gcd(depth, innermost.extent)
    elif others:
        run = 1
    shapes = _SHAPES[machine.registers] if dtype.kind == "f" else _INTEGER_SHAPES
    if streams:  # whose panels should not straddle cache lines
        shapes = tuple(shape for shape in shapes if shape[1] != 3)
    for layout, shape in itertools.product(layouts, shapes):
        kernel, m, n = (
            Kernel(dtype, *shape, _lanes(dtype), streams, not others or run >= _LEAST_RUN),
            length(layout.rows),
            length(layout.columns),
        )
        width, inner = kernel.width, layout.columns[0]
        are_runs = inner.strides[_RIGHT] == 1 and (
            len(layout.columns) == 1
            or (inner.extent % width == 0 and inner.counter is not contraction.tiled)
        )
        left_step, right_step = (abs(nominal(s)) * size for s in layout.summed[0].strides[:2])
        # Far-apart steps would crowd into a few sets of a cache.
        is_near = depth * right_step <= cached and (right_step <= 1024 or m <= 6 * _FEW_ROWS)
        in_place = are_runs and (streams or is_near)
        packs_left = depth * left_step > 2 * machine.first_cache and n >= 4 * width
        most_columns = max(1, min(cached // (depth * size), 2048) // width)
        panels = -(-n // width)
        columns = width * -(-panels // -(-panels // most_columns))
        blocks = min(_ROW_BLOCK, -(-m // kernel.height) * kernel.height), depth, columns
        yield _Option(layout, kernel, m, k, n, blocks, run, packs_left, in_place)


def _piece(site: _Site, option: _Option) -> tuple[int, int] | None:
    """The rows and columns that a thread takes at a time; None if one does all."""
    contraction, machine = site.contraction, target()
    height, width = option.kernel.height, option.kernel.width
    total, threads = work(contraction), machine.threads
    least = machine.handoff_work if site.in_loop else machine.wake_work
    is_symbolic = any(not isinstance(side, int) for side in contraction.sides)
    if site.tiles or (total < least and not is_symbolic):
        return None
    if is_symbolic:
        return 2 * _ROW_BLOCK, min(option.blocks[2], 8 * width)
    # Every thread gets a piece that is worth having.
    fewest = min(threads, total // machine.wake_work)
    heights, widths = (
        dict.fromkeys(-(-side // (int(parts) * unit)) * unit for parts in np.geomspace(1, 1024, 48))
        for side, unit in ((option.m, height), (option.n, width))
    )

    def cycles(piece: tuple[int, int]) -> tuple[bool, float]:
        count = -(-option.m // piece[0]) * -(-option.n // piece[1])
        # Threads do not run in step, and the pieces of a triangle differ.
        waiting = (threads > 1) * (1.0 if contraction.upper else 0.15)
        each = option.cycles(*piece) + machine.handoff_work / 16
        return count < fewest, (-(-count // threads) + waiting) * each

    # More pieces than this would only add to the packing.
    most = _MOST_PIECES * threads * -(-option.n // option.blocks[2])
    pieces = itertools.product(heights, widths)
    piece = min((p for p in pieces if option.m * option.n <= most * p[0] * p[1]), key=cycles)
    return None if piece[0] >= option.m and piece[1] >= option.n else piece


def _scheduled(site: _Site, option: _Option, is_major: bool) -> Statement:
    contraction, layout, kernel = site.contraction, option.layout, option.kernel
    rows, columns = (product(a.extent for a in axes) for axes in (layout.rows, layout.columns))
    is_whole = columns % kernel.width == 0 and all(
        axis.counter is not contraction.tiled for axis in layout.columns
    )
    left_packer = Packer(kernel.dtype, kernel.height, False, False) if option.packs_left else None
    is_hot = is_major and (option.m < _ROW_BLOCK or site.work >= _LONG_WORK)
    right_packer = Packer(kernel.dtype, kernel.width, option.transposes, is_hot)
    piece, (row_block, depth, column_block) = _piece(site, option), option.blocks
    if piece:
        panels = piece[1] // kernel.width
        column_block = kernel.width * -(-panels // -(-piece[1] // column_block))
    row_bytes = (option.k + option.n) * kernel.dtype.itemsize
    schedule = Schedule(
        layout,
        kernel,
        (row_block, depth, column_block),
        option.run,
        left_packer,
        None if option.right_in_place and is_whole else right_packer,
        option.right_in_place,
        piece,
        looks_ahead=depth >= _LEAST_TILE and row_bytes * option.m > 2 * target().second_cache,
    )
    workspace = Buffer((workspace_offsets(schedule)[-1],), np.dtype(np.uint8))
    contraction = replace(contraction, schedule=schedule, workspace=workspace)
    if piece is None:
        return contraction
    count: Size = ((rows + piece[0] - 1) // piece[0]) * ((columns + piece[1] - 1) // piece[1])
    chunk = ex.counter(count)
    return Tiles(count, 1, chunk, (), (contraction,), (), frozenset([workspace]))


def workspace_offsets(schedule: Schedule) -> tuple[int, int, int, int]:
    """The bytes of a table, where the packed operands start, and where the workspace ends."""

    def in_lines(size: int) -> int:
        return -(-size // LINE_BYTES) * LINE_BYTES

    (rows, depth, columns), kernel = schedule.blocks, schedule.kernel
    table, step = (
        in_lines(8 * (max(rows, depth + PACKED_STEPS, columns) + TABLE_SLACK)),
        depth * kernel.dtype.itemsize,
    )
    right = NUM_TABLES * table + in_lines(step * rows * bool(schedule.left_packer))
    packed = kernel.width if schedule.right_in_place else columns
    return table, NUM_TABLES * table, right, right + step * packed * bool(schedule.right_packer)
