"""The inner loops of contractions: kernels that multiply a block, and packers that copy one."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ferrule.backends.cpu.ir.contractions import Kernel, Packer
from ferrule.backends.cpu.library.product_views import (
    Block,
    View,
    add_to,
    entry,
    fields_of,
    integer,
    is_set,
    moved,
    rounded_down,
    scaled,
    taken,
)
from ferrule.backends.llvm.builder import (
    I32,
    I64,
    PTR,
    Function,
    Module,
    Type,
    Value,
    constant,
    in_powers_of_two,
    scalar_type,
)

# The steps that a packer takes at a time, and the side of the largest square that it transposes.
PACKED_STEPS = 8
LINE_BYTES = 64
_PREFETCH_BYTES = 256


def define_kernel(module: Module, name: str, kernel: Kernel) -> None:
    """Call the kernel all over a block. Its first row needs no column before `diagonal`."""
    _define_innermost(module, kernel)
    _define_look_ahead(module, kernel)
    f = module.function(name, "void", [PTR, I64], internal=False)
    record, diagonal = f.parameters
    block = Block(*fields_of(f, record, Block._fields))
    with f.count(0, f.load(block.rows, I64), kernel.height) as row:
        first = f.intrinsic("smax", f.binary("add", row, diagonal), integer(0))
        first = rounded_down(f, first, integer(kernel.width))
        with f.count(first, f.load(block.columns, I64), kernel.width) as column:
            with f.when(is_set(f, f.load(block.looks_ahead, I64))):
                f.call("look_ahead", None, record, row, column)
            f.call("kernel", None, record, row, column)


def _define_look_ahead(module: Module, kernel: Kernel) -> None:
    """Prefetch what a call of the kernel will add to, and its part of the next rows."""
    f = module.function("look_ahead", "void", [PTR, I64, I64])
    record, row, column = f.parameters
    block = Block(*fields_of(f, record, Block._fields))

    def listed(table: Value, position: Value) -> Value:
        return entry(f, f.load(table, PTR), position)

    depth, columns = f.load(block.depth, I64), f.load(block.columns, I64)
    step = f.binary("udiv", f.binary("mul", column, depth), columns)
    left = moved(f, f.load(block.left, PTR), listed(block.left_steps, step))
    result = moved(f, f.load(block.result, PTR), listed(block.result_columns, column))
    with f.count(row, f.binary("add", row, integer(kernel.height))) as line:
        target = moved(f, result, listed(block.result_rows, line))
        _prefetch(f, f.offset(target, "i8", kernel.width * kernel.dtype.itemsize - 1))
        # Past the last row this reads a table's slack, and a prefetch of any address is harmless.
        source = moved(
            f, left, listed(block.left_lines, f.binary("add", line, integer(kernel.height)))
        )
        for ahead in (0, LINE_BYTES):
            _prefetch(f, f.offset(source, "i8", ahead))


def _define_innermost(module: Module, kernel: Kernel) -> None:
    """Each element is summed in the order of the steps, so no shape of a kernel changes a bit."""
    f = module.function("kernel", "void", [PTR, I64, I64])
    record, row, column = f.parameters
    block = Block(*fields_of(f, record, Block._fields))
    height, width, size = kernel.height, kernel.width, kernel.dtype.itemsize
    scalar = Type(_scalar_of(kernel.dtype))
    vector, across = Type(scalar.scalar, kernel.lanes), range(0, width, kernel.lanes)
    times, plus = {"f": ("fmul", "fadd"), "b": ("and", "or")}.get(kernel.dtype.kind, ("mul", "add"))
    sums = {(n, lane): f.alloca(vector) for n in range(height) for lane in across}

    def table(cell: Value, first: Value | int = 0) -> Value:
        return f.offset(f.load(cell, PTR), "i64", first)

    def lines(base: Value, offsets: Value) -> list[Value]:
        return [moved(f, base, entry(f, offsets, n)) for n in range(height)]

    sources = lines(f.load(block.left, PTR), table(block.left_lines, row))
    panel = moved(f, f.load(block.right, PTR), entry(f, table(block.right_lines), column))
    left_steps, right_steps = table(block.left_steps), table(block.right_steps)
    for total in sums.values():
        f.store(constant(0, vector), total)
    for offset, across_panel in _steps(f, block, left_steps, right_steps, kernel.has_runs):
        start = moved(f, panel, across_panel)
        if kernel.prefetches:
            _prefetch(f, f.offset(start, "i8", _PREFETCH_BYTES))
        factors = {lane: f.load(f.offset(start, scalar.scalar, lane), vector) for lane in across}
        for n, source in enumerate(sources):
            factor = f.splat(f.load(moved(f, source, offset), scalar), kernel.lanes)
            for lane, other in factors.items():
                old = f.load(sums[n, lane], vector)
                if kernel.dtype.kind == "f":
                    new = f.intrinsic("fmuladd", factor, other, old)
                else:
                    new = f.binary(plus, f.binary(times, factor, other), old)
                f.store(new, sums[n, lane])

    adds, places = is_set(f, f.load(block.adds, I64)), table(block.result_columns, column)
    columns = taken(f, column, f.load(block.columns, I64), integer(width))
    # The result's offsets only grow, so the first and the last tell whether all are contiguous.
    is_whole = f.compare("icmp eq", columns, integer(width))
    span = f.binary("sub", entry(f, places, width - 1), entry(f, places, 0))
    with f.when(f.binary("and", is_whole, f.compare("icmp eq", span, integer((width - 1) * size)))):
        corner = moved(f, f.load(block.result, PTR), entry(f, places, 0))
        starts = lines(corner, table(block.result_rows, row))
        targets = {(n, lane): f.offset(starts[n], scalar.scalar, lane) for n, lane in sums}
        # Padding has the last row's address. So all are read first, and that row is written last.
        with f.when(adds):
            for key, total in sums.items():
                f.store(f.binary(plus, f.load(total, vector), f.load(targets[key], vector)), total)
        for key in reversed(sums):
            f.store(f.load(sums[key], vector), targets[key])
        f.ret()
    spilled = f.alloca(scalar, height * width)
    for (n, lane), total in sums.items():
        f.store(f.load(total, vector), f.offset(spilled, scalar.scalar, n * width + lane))
    base, offsets = f.load(block.result, PTR), table(block.result_rows, row)
    with f.count(0, taken(f, row, f.load(block.rows, I64), integer(height))) as number:
        line = moved(f, base, entry(f, offsets, number))
        values = f.offset(spilled, scalar.scalar, scaled(f, number, width))
        with f.count(0, columns) as position:
            place = moved(f, line, entry(f, places, position))
            value = f.load(f.offset(values, scalar.scalar, position), scalar)
            with f.when(adds):
                total = f.binary(plus, value, f.load(place, scalar))
                f.store(total, f.offset(values, scalar.scalar, position))
            f.store(f.load(f.offset(values, scalar.scalar, position), scalar), place)


def _steps(
    f: Function, block: Block, left: Value, right: Value, has_runs: bool
) -> Iterator[list[Value]]:
    """A loop over the sum, which gives each step's entry in the two tables."""
    depth, tables = f.load(block.depth, I64), (left, right)
    if not has_runs:
        with f.count(0, depth) as step:
            yield [entry(f, table, step) for table in tables]
        return
    run, remaining, offsets = f.load(block.run, I64), f.alloca(I64), [f.alloca(I64) for _ in tables]
    strides = [f.binary("sub", entry(f, table, 1), entry(f, table, 0)) for table in tables]
    with f.count(0, depth, run) as first:
        # Counting down to 0 takes one instruction less at each step.
        for cell, table in zip(offsets, tables, strict=True):
            f.store(entry(f, table, first), cell)
        f.store(taken(f, first, depth, run), remaining)
        with f.loop() as done:
            yield [f.load(cell, I64) for cell in offsets]
            for cell, stride in zip((*offsets, remaining), (*strides, integer(-1)), strict=True):
                add_to(f, cell, stride)
            f.leave_if(f.compare("icmp eq", f.load(remaining, I64), integer(0)), done)


def define_packer(module: Module, name: str, packer: Packer) -> None:
    """Copy `count` lines of a view into panels, and make it a view of those.

    A panel holds its lines side by side, one step after another.
    """
    f = module.function(name, "void", [PTR] * 4 + [I64] * 2, internal=False)
    cells, copy = fields_of(f, f.parameters[0], View._fields), View(*f.parameters[1:4])
    source, (count, depth) = View(*(f.load(cell, PTR) for cell in cells)), f.parameters[4:]
    width, size, scalar = packer.width, packer.dtype.itemsize, _scalar_of(packer.dtype)
    # Padding is copied too: what the workspace held could be subnormal, and so slow to multiply.
    count = rounded_down(f, f.binary("add", count, integer(width - 1)), integer(width))
    for value, cell in zip(copy, cells, strict=True):
        f.store(value, cell)
    with f.count(0, depth) as step:
        f.store(scaled(f, step, width * size), f.offset(copy.steps, "i64", step))
    with f.count(0, count, width) as line:
        panel, offsets = f.binary("mul", line, depth), f.offset(copy.lines, "i64", line)
        with f.count(0, width) as lane:
            f.store(scaled(f, f.binary("add", panel, lane), size), f.offset(offsets, "i64", lane))

    def start_of(x: View, line: Value) -> Value:
        return moved(f, x.base, entry(f, x.lines, line))

    def by_element(line: Value, lines: int, first: Value, steps: int) -> None:
        stop = f.intrinsic("smin", f.binary("add", first, integer(steps)), depth)
        with f.count(line, f.binary("add", line, integer(lines))) as n:
            old, new = start_of(source, n), start_of(copy, n)
            with f.count(first, stop) as step:
                value = f.load(moved(f, old, entry(f, source.steps, step)), Type(scalar))
                f.store(value, f.offset(new, scalar, scaled(f, step, width)))

    after = f.new_label()
    if packer.transposes:
        side = min(width & -width, PACKED_STEPS, max(2, 32 // size))
        with f.count(0, count, side) as line, f.count(0, depth, side) as step:
            steps, lines = f.offset(source.steps, "i64", step), f.offset(source.lines, "i64", line)
            with f.when(_is_run(f, steps, side, size)):
                base, square = moved(f, source.base, entry(f, steps, 0)), Type(scalar, side)
                rows = [f.load(moved(f, base, entry(f, lines, n)), square) for n in range(side)]
                corner = f.offset(start_of(copy, line), scalar, scaled(f, step, width))
                for n, column in enumerate(f.transposed(rows)):
                    f.store(column, f.offset(corner, scalar, n * width))
                f.jump(after)
            by_element(line, side, step, side)
            f.start(after)
        return
    last = f.binary("sub", depth, integer(1))
    # A few steps of every panel at a time, so that long runs of the source are read in order.
    with f.count(0, depth, PACKED_STEPS) as first, f.count(0, count, width) as line:
        is_run = _is_run(f, f.offset(source.lines, "i64", line), width, size)
        old, new = start_of(source, line), start_of(copy, line)
        stop = f.intrinsic("smin", f.binary("add", first, integer(PACKED_STEPS)), depth)
        with f.when(is_run):
            with f.count(first, stop) as step:
                run = moved(f, old, entry(f, source.steps, step))
                if packer.is_hot:  # The processor's own prefetcher gives up at each jump.
                    later = f.intrinsic("smin", f.binary("add", step, integer(PACKED_STEPS)), last)
                    _prefetch(f, moved(f, old, entry(f, source.steps, later)))
                place = f.offset(new, scalar, scaled(f, step, width))
                for n, lanes in in_powers_of_two(width):
                    value = f.load(f.offset(run, scalar, n), Type(scalar, lanes))
                    f.store(value, f.offset(place, scalar, n))
            f.jump(after)
        by_element(line, width, first, PACKED_STEPS)
        f.start(after)


def _scalar_of(dtype: np.dtype[Any]) -> str:
    return "i8" if dtype.kind == "b" else scalar_type(dtype)


def _is_run(f: Function, table: Value, count: int, size: int) -> Value:
    """Whether the next `count` entries of `table` are those of neighbouring elements."""
    first, found = f.load(table, I64), integer(0)
    for start, lanes in in_powers_of_two(count):
        type = Type("i64", lanes)
        distances = constant([(start + n) * size for n in range(lanes)], type)
        expected = f.binary("add", f.splat(first, lanes), distances)
        differences = f.binary("xor", f.load(f.offset(table, "i64", start), type), expected)
        if lanes > 1:
            differences = f.call(f"llvm.vector.reduce.or.{type.suffix}", I64, differences)
        found = f.binary("or", found, differences)
    return f.compare("icmp eq", found, integer(0))


def _prefetch(f: Function, pointer: Value) -> None:
    to_read_data_soon = (constant(flag, I32) for flag in (0, 3, 1))
    f.call("llvm.prefetch.p0", None, pointer, *to_read_data_soon)
