"""The machine code of contractions. It knows no shape, so each part is compiled once and cached.

An operand is a *view*: a base address and two tables of byte offsets, one for its *lines* (rows or
columns) and one for the *steps* of the sum. So any number of axes, in any order, can make up a
side of the product, and the windows of a convolution are read where they lie.

The driver cuts a product into blocks for the caches, as in Goto and van de Geijn's scheme: a few
rows of the left operand stay in the first cache while a block of the right one streams from the
second. It fills the tables, may have a packer copy a block, and calls a kernel. A table is padded
to whole panels by repeating its last entry, so a kernel computes edges like the rest.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np

from ferrule.backends.cpu.ir.contractions import Kernel, Packer
from ferrule.backends.llvm import cpython, link
from ferrule.backends.llvm.builder import (
    I32,
    I64,
    PTR,
    Function,
    Module,
    Type,
    Value,
    constant,
    scalar_type,
)
from ferrule.backends.llvm.target import Target, target

T = TypeVar("T")

# None is the driver: `void(ptr plan, i64 piece, i64 thread)`, and so a task for the pool.
Part: TypeAlias = Kernel | Packer | None
# The steps that a packer takes at a time, and the side of the largest square that it transposes.
PACKED_STEPS = 8
NUM_TABLES = 10
TABLE_SLACK = 8  # entries are written so many at a time
LINE_BYTES = 64
_PREFETCH_BYTES = 256

_libraries: dict[tuple[Part, Target], link.Library] = {}


class Plan(NamedTuple, Generic[T]):
    """The words that the driver is given. Strides and offsets are in bytes.

    The axes of the rows, the sum and the columns come after them, each group innermost first. An
    axis is its extent, and its strides in the two arrays that have it.
    """

    left: T
    right: T
    result: T
    workspace: T
    thread_bytes: T  # from one thread's workspace to the next
    header: T  # the arena's, to poll for signals; or null
    kernel: T
    left_packer: T  # or null
    right_packer: T
    right_in_place: T
    height: T
    width: T
    row_block: T
    depth_block: T
    column_block: T
    table_bytes: T
    packed_left: T  # offsets into the workspace, which starts with the tables
    packed_right: T
    accumulates: T
    looks_ahead: T
    below: T  # how many diagonals under the main one are wanted
    items: T
    left_stride: T  # from one item of the batch to the next
    right_stride: T
    result_stride: T
    rows: T
    depth: T
    columns: T
    piece_rows: T
    piece_columns: T
    row_axes: T
    summed_axes: T
    column_axes: T


def symbol(part: Part) -> str:
    if part is None:
        return "ferrule_contract"
    return "_".join(["ferrule", type(part).__name__.lower(), *map(str, part)])


def address(part: Part) -> int:
    """The code is never unloaded, so other code may hold on to this."""
    key = part, Target(target().processor, optimize=target().optimize)
    if key not in _libraries:
        # What takes little of a product's time would take most of the optimiser's.
        is_hot = part.is_hot if isinstance(part, Packer) else part is not None
        code = link.compile_object(module_text(part), optimize=is_hot)
        _libraries.setdefault(key, link.load(code, cpython.imports(), [symbol(part)]))
    return _libraries[key].address(symbol(part))


def module_text(part: Part) -> str:
    module = Module()
    if part is None:
        _define_driver(module)
    elif isinstance(part, Kernel):
        _define_kernel(module, part)
        _define_look_ahead(module, part)
        _define_sweep(module, part)
    else:
        _define_packer(module, part)
    return module.text()


class _View(NamedTuple):
    base: Value
    lines: Value
    steps: Value


class _Block(NamedTuple):
    """The words that a kernel is given: three views, and the sides of their product."""

    left: Value
    left_lines: Value
    left_steps: Value
    right: Value
    right_lines: Value
    right_steps: Value
    result: Value
    result_rows: Value
    result_columns: Value
    rows: Value
    depth: Value
    columns: Value
    adds: Value  # whether to add to what the result holds
    looks_ahead: Value  # whether the result and the left operand come from beyond the caches


def _fields(f: Function, record: Value, names: Sequence[str]) -> list[Value]:
    return [f.offset(record, "i64", n) for n in range(len(names))]


# --- The driver


def _define_driver(module: Module) -> None:
    _define_fill(module)
    f = module.function(symbol(None), "void", [PTR, I64, I64], internal=False)
    words, piece, thread = f.parameters
    plan = Plan(*_fields(f, words, Plan._fields))
    record = f.alloca(I64, len(_Block._fields))
    block = _Block(*_fields(f, record, _Block._fields))

    def word(cell: Value) -> Value:  # read where it is used, which saves spilling it
        return f.load(cell, I64)

    def table(number: int) -> Value:
        return _at(f, workspace, _times(f, word(plan.table_bytes), number))

    def fill(group: int, first: Value, count: Value, multiple: Value) -> None:
        """The two tables of the rows (0), the sum (1) or the columns (2)."""
        ranks = plan.row_axes, plan.summed_axes, plan.column_axes
        axes = f.offset(words, "i64", len(Plan._fields))
        for earlier in ranks[:group]:
            axes = f.offset(axes, "i64", _times(f, word(earlier), 3))
        f.store(count, (block.rows, block.depth, block.columns)[group])
        tables = table(2 * group), table(2 * group + 1)
        f.call("fill", None, axes, word(ranks[group]), first, count, multiple, *tables)

    def view(cells: Sequence[Value], base: Value, stride: Value, lines: int, steps: int) -> None:
        start = _at(f, base, f.binary("mul", item, word(stride)))
        for value, cell in zip((start, table(lines), table(steps)), cells, strict=True):
            f.store(value, cell)

    def pack(packer: Value, cell: Value, count: Value, place: Value, tables: int) -> None:
        copy = _at(f, workspace, word(place)), table(tables), table(tables + 1)
        f.call(f.load(packer, PTR), None, cell, *copy, word(count), word(block.depth))

    def span(number: Value, length: Value, whole: Value) -> tuple[Value, Value]:
        first = f.binary("mul", number, word(length))
        return first, f.binary("add", first, _taken(f, first, word(whole), word(length)))

    left, right, result, header = (f.load(cell, PTR) for cell in (*plan[:3], plan.header))
    own = f.binary("mul", thread, word(plan.thread_bytes))
    workspace, pace = _at(f, f.load(plan.workspace, PTR), own), f.alloca(Type("i64", 2))
    f.store(constant(0, Type("i64", 2)), pace)
    last_row = f.intrinsic("smax", f.binary("sub", word(plan.rows), _word(1)), _word(0))
    down = f.binary("add", f.binary("udiv", last_row, word(plan.piece_rows)), _word(1))
    first_row, end_row = span(f.binary("urem", piece, down), plan.piece_rows, plan.rows)
    column, end_column = span(f.binary("udiv", piece, down), plan.piece_columns, plan.columns)
    f.store(word(plan.looks_ahead), block.looks_ahead)
    f.store(table(1), block.result_rows)
    f.store(table(5), block.result_columns)
    next_column = f.alloca(I64)
    f.store(column, next_column)
    with f.loop() as done:
        column = word(next_column)
        columns = _taken(f, column, end_column, word(plan.column_block))
        f.leave_if(f.compare("icmp sle", columns, _word(0)), done)
        whole = _rounded_down(f, columns, word(plan.width))
        in_place = f.binary("mul", word(plan.right_in_place), whole)
        columns = f.select(_is_set(f, in_place), whole, columns)
        end = f.binary("add", column, columns)
        f.store(end, next_column)
        fill(2, column, columns, word(plan.width))
        stop_row = f.intrinsic("smin", end_row, f.binary("add", end, word(plan.below)))
        height = f.binary("sub", stop_row, first_row)
        # An empty sum takes one step too, to write its zeros.
        stop = f.intrinsic("smax", word(plan.depth), _word(1))
        stop = f.select(f.compare("icmp sgt", height, _word(0)), stop, _word(0))
        with f.count(0, stop, word(plan.depth_block)) as term:
            depth = _taken(f, term, word(plan.depth), word(plan.depth_block))
            fill(1, term, depth, _word(PACKED_STEPS))
            f.store(f.binary("or", term, word(plan.accumulates)), block.adds)
            with f.count(0, word(plan.items)) as item:
                start = _at(f, result, f.binary("mul", item, word(plan.result_stride)))
                f.store(start, block.result)
                view(block[3:6], right, plan.right_stride, 4, 3)
                with f.when(f.compare("icmp eq", in_place, _word(0))):
                    pack(plan.right_packer, block.right, block.columns, plan.packed_right, 6)
                with f.count(first_row, stop_row, word(plan.row_block)) as row:
                    rows = _taken(f, row, stop_row, word(plan.row_block))
                    with f.when(_is_set(f, word(plan.header))):
                        allowance = f.call("ferrule_poll", I64, header, pace)
                        f.leave_if(f.compare("icmp slt", allowance, _word(0)), done)
                    # The items of a batch share the tables, if one block has all the rows.
                    are_some = f.compare("icmp ne", rows, height)
                    with f.when(f.binary("or", are_some, f.compare("icmp eq", item, _word(0)))):
                        fill(0, row, rows, word(plan.height))
                    view(block[:3], left, plan.left_stride, 0, 2)
                    with f.when(_is_set(f, word(plan.left_packer))):
                        pack(plan.left_packer, block.left, block.rows, plan.packed_left, 8)
                    diagonal = f.binary("sub", f.binary("sub", row, column), word(plan.below))
                    f.call(f.load(plan.kernel, PTR), None, record, diagonal)


def _define_fill(module: Module) -> None:
    """Two tables for `count` positions from `first`, in one run of the innermost axis at a time."""
    f = module.function("fill", "void", [PTR, I64, I64, I64, I64, PTR, PTR])
    axes, rank, first, count, multiple, *tables = f.parameters
    filled, rest, offsets = f.alloca(I64), f.alloca(I64), [f.alloca(I64), f.alloca(I64)]
    f.store(_word(0), filled)
    with f.loop() as done:
        start = f.load(filled, I64)
        f.leave_if(f.compare("icmp sge", start, count), done)
        position, length = f.binary("add", first, start), _entry(f, axes, 0)
        f.store(position, rest)
        for offset in offsets:
            f.store(_word(0), offset)
        with f.count(0, rank) as number:
            axis = f.offset(axes, "i64", _times(f, number, 3))
            whole, extent = f.load(rest, I64), _entry(f, axis, 0)
            digit = f.binary("urem", whole, extent)
            f.store(f.binary("udiv", whole, extent), rest)
            for field, offset in enumerate(offsets, 1):
                _add_to(f, offset, f.binary("mul", digit, _entry(f, axis, field)))
        run = f.binary("sub", length, f.binary("urem", position, length))
        stop = f.intrinsic("smin", f.binary("add", start, run), count)
        for field, table, offset in zip((1, 2), tables, offsets, strict=True):
            stride = _entry(f, axes, field)
            lanes = constant(range(TABLE_SLACK), Type("i64", TABLE_SLACK))
            spread = f.binary("mul", f.splat(stride, TABLE_SLACK), lanes)
            origin = f.binary("sub", f.load(offset, I64), f.binary("mul", start, stride))
            with f.count(start, stop, TABLE_SLACK) as n:
                lowest = f.splat(f.binary("add", origin, f.binary("mul", n, stride)), TABLE_SLACK)
                f.store(f.binary("add", lowest, spread), f.offset(table, "i64", n))
        f.store(stop, filled)
    last = f.binary("sub", count, _word(1))
    with f.count(count, _rounded_down(f, f.binary("add", last, multiple), multiple)) as n:
        for table in tables:
            f.store(_entry(f, table, last), f.offset(table, "i64", n))


# --- The kernels


def _define_sweep(module: Module, kernel: Kernel) -> None:
    """Call the kernel all over a block. Its first row needs no column before `diagonal`."""
    f = module.function(symbol(kernel), "void", [PTR, I64], internal=False)
    record, diagonal = f.parameters
    block = _Block(*_fields(f, record, _Block._fields))
    with f.count(0, f.load(block.rows, I64), kernel.height) as row:
        first = f.intrinsic("smax", f.binary("add", row, diagonal), _word(0))
        first = _rounded_down(f, first, _word(kernel.width))
        with f.count(first, f.load(block.columns, I64), kernel.width) as column:
            with f.when(_is_set(f, f.load(block.looks_ahead, I64))):
                f.call("look_ahead", None, record, row, column)
            f.call("kernel", None, record, row, column)


def _define_look_ahead(module: Module, kernel: Kernel) -> None:
    """Prefetch what a call of the kernel will add to, and its share of the next rows."""
    f = module.function("look_ahead", "void", [PTR, I64, I64])
    record, row, column = f.parameters
    block = _Block(*_fields(f, record, _Block._fields))

    def entry(table: Value, position: Value) -> Value:
        return _entry(f, f.load(table, PTR), position)

    depth, columns = f.load(block.depth, I64), f.load(block.columns, I64)
    step = f.binary("udiv", f.binary("mul", column, depth), columns)
    left = _at(f, f.load(block.left, PTR), entry(block.left_steps, step))
    result = _at(f, f.load(block.result, PTR), entry(block.result_columns, column))
    with f.count(row, f.binary("add", row, _word(kernel.height))) as line:
        target = _at(f, result, entry(block.result_rows, line))
        _prefetch(f, f.offset(target, "i8", kernel.width * kernel.dtype.itemsize - 1))
        # Past the last row this reads a table's slack, and a prefetch of any address is harmless.
        source = _at(f, left, entry(block.left_lines, f.binary("add", line, _word(kernel.height))))
        for ahead in (0, LINE_BYTES):
            _prefetch(f, f.offset(source, "i8", ahead))


def _define_kernel(module: Module, kernel: Kernel) -> None:
    """Each element is summed in the order of the steps, so no shape of a kernel changes a bit."""
    f = module.function("kernel", "void", [PTR, I64, I64])
    record, row, column = f.parameters
    block = _Block(*_fields(f, record, _Block._fields))
    height, width, size = kernel.height, kernel.width, kernel.dtype.itemsize
    scalar = Type(_scalar_of(kernel.dtype))
    vector, across = Type(scalar.scalar, kernel.lanes), range(0, width, kernel.lanes)
    times, plus = {"f": ("fmul", "fadd"), "b": ("and", "or")}.get(kernel.dtype.kind, ("mul", "add"))
    sums = {(n, lane): f.alloca(vector) for n in range(height) for lane in across}

    def table(cell: Value, first: Value | int = 0) -> Value:
        return f.offset(f.load(cell, PTR), "i64", first)

    def lines(base: Value, offsets: Value) -> list[Value]:
        return [_at(f, base, _entry(f, offsets, n)) for n in range(height)]

    sources = lines(f.load(block.left, PTR), table(block.left_lines, row))
    panel = _at(f, f.load(block.right, PTR), _entry(f, table(block.right_lines), column))
    left_steps, right_steps = table(block.left_steps), table(block.right_steps)
    for total in sums.values():
        f.store(constant(0, vector), total)
    with f.count(0, f.load(block.depth, I64)) as step:
        start, offset = _at(f, panel, _entry(f, right_steps, step)), _entry(f, left_steps, step)
        if kernel.prefetches:
            _prefetch(f, f.offset(start, "i8", _PREFETCH_BYTES))
        factors = {lane: f.load(f.offset(start, scalar.scalar, lane), vector) for lane in across}
        for n, source in enumerate(sources):
            factor = f.splat(f.load(_at(f, source, offset), scalar), kernel.lanes)
            for lane, other in factors.items():
                old = f.load(sums[n, lane], vector)
                if kernel.dtype.kind == "f":
                    new = f.intrinsic("fmuladd", factor, other, old)
                else:
                    new = f.binary(plus, f.binary(times, factor, other), old)
                f.store(new, sums[n, lane])

    adds, places = _is_set(f, f.load(block.adds, I64)), table(block.result_columns, column)
    columns = _taken(f, column, f.load(block.columns, I64), _word(width))
    # The result's offsets only grow, so these span just so much only if they are neighbours.
    is_whole = f.compare("icmp eq", columns, _word(width))
    span = f.binary("sub", _entry(f, places, width - 1), _entry(f, places, 0))
    with f.when(f.binary("and", is_whole, f.compare("icmp eq", span, _word((width - 1) * size)))):
        corner = _at(f, f.load(block.result, PTR), _entry(f, places, 0))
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
    with f.count(0, _taken(f, row, f.load(block.rows, I64), _word(height))) as number:
        line = _at(f, base, _entry(f, offsets, number))
        values = f.offset(spilled, scalar.scalar, _times(f, number, width))
        with f.count(0, columns) as position:
            place = _at(f, line, _entry(f, places, position))
            value = f.load(f.offset(values, scalar.scalar, position), scalar)
            with f.when(adds):
                total = f.binary(plus, value, f.load(place, scalar))
                f.store(total, f.offset(values, scalar.scalar, position))
            f.store(f.load(f.offset(values, scalar.scalar, position), scalar), place)


# --- The packers


def _define_packer(module: Module, packer: Packer) -> None:
    """Copy `count` lines of a view into panels, and make it a view of those.

    A panel holds its lines side by side, one step after another.
    """
    f = module.function(symbol(packer), "void", [PTR] * 4 + [I64] * 2, internal=False)
    cells, copy = _fields(f, f.parameters[0], _View._fields), _View(*f.parameters[1:4])
    source, (count, depth) = _View(*(f.load(cell, PTR) for cell in cells)), f.parameters[4:]
    width, size, scalar = packer.width, packer.dtype.itemsize, _scalar_of(packer.dtype)
    # Padding is copied too: what the workspace held could be subnormal, and so slow to multiply.
    count = _rounded_down(f, f.binary("add", count, _word(width - 1)), _word(width))
    for value, cell in zip(copy, cells, strict=True):
        f.store(value, cell)
    with f.count(0, depth) as step:
        f.store(_times(f, step, width * size), f.offset(copy.steps, "i64", step))
    with f.count(0, count, width) as line:
        panel, offsets = f.binary("mul", line, depth), f.offset(copy.lines, "i64", line)
        with f.count(0, width) as lane:
            f.store(_times(f, f.binary("add", panel, lane), size), f.offset(offsets, "i64", lane))

    def start_of(x: _View, line: Value) -> Value:
        return _at(f, x.base, _entry(f, x.lines, line))

    def by_element(line: Value, lines: int, first: Value, steps: int) -> None:
        stop = f.intrinsic("smin", f.binary("add", first, _word(steps)), depth)
        with f.count(line, f.binary("add", line, _word(lines))) as n:
            old, new = start_of(source, n), start_of(copy, n)
            with f.count(first, stop) as step:
                value = f.load(_at(f, old, _entry(f, source.steps, step)), Type(scalar))
                f.store(value, f.offset(new, scalar, _times(f, step, width)))

    after = f.new_label()
    if packer.transposes:
        side = min(width & -width, PACKED_STEPS, max(2, 32 // size))
        with f.count(0, count, side) as line, f.count(0, depth, side) as step:
            steps, lines = f.offset(source.steps, "i64", step), f.offset(source.lines, "i64", line)
            with f.when(_is_run(f, steps, side, size)):
                base, square = _at(f, source.base, _entry(f, steps, 0)), Type(scalar, side)
                rows = [f.load(_at(f, base, _entry(f, lines, n)), square) for n in range(side)]
                corner = f.offset(start_of(copy, line), scalar, _times(f, step, width))
                for n, column in enumerate(f.transposed(rows)):
                    f.store(column, f.offset(corner, scalar, n * width))
                f.jump(after)
            by_element(line, side, step, side)
            f.start(after)
        return
    # A few steps of every panel at a time, so that long runs of the source are read in order.
    with f.count(0, depth, PACKED_STEPS) as first, f.count(0, count, width) as line:
        is_run = _is_run(f, f.offset(source.lines, "i64", line), width, size)
        old, new = start_of(source, line), start_of(copy, line)
        stop = f.intrinsic("smin", f.binary("add", first, _word(PACKED_STEPS)), depth)
        with f.when(is_run):
            with f.count(first, stop) as step:
                run = _at(f, old, _entry(f, source.steps, step))
                place = f.offset(new, scalar, _times(f, step, width))
                for n, lanes in _pieces(width):
                    value = f.load(f.offset(run, scalar, n), Type(scalar, lanes))
                    f.store(value, f.offset(place, scalar, n))
            f.jump(after)
        by_element(line, width, first, PACKED_STEPS)
        f.start(after)


def _pieces(width: int) -> list[tuple[int, int]]:
    """The start and length of powers of two that make up `width`. LLVM pads any other vector."""
    lengths = [1 << bit for bit in reversed(range(width.bit_length())) if width >> bit & 1]
    return [(sum(lengths[:n]), length) for n, length in enumerate(lengths)]


# --- Vocabulary


def _scalar_of(dtype: np.dtype[Any]) -> str:
    return "i8" if dtype.kind == "b" else scalar_type(dtype)


def _word(number: int) -> Value:
    return constant(number, I64)


def _times(f: Function, value: Value, factor: int) -> Value:
    return f.binary("mul", value, _word(factor))


def _at(f: Function, base: Value, offset: Value) -> Value:
    return f.offset(base, "i8", offset)


def _entry(f: Function, table: Value, position: Value | int) -> Value:
    return f.load(f.offset(table, "i64", position), I64)


def _add_to(f: Function, cell: Value, amount: Value) -> None:
    f.store(f.binary("add", f.load(cell, I64), amount), cell)


def _is_set(f: Function, value: Value) -> Value:
    return f.compare("icmp ne", value, _word(0))


def _taken(f: Function, start: Value, stop: Value, most: Value) -> Value:
    return f.intrinsic("smin", f.binary("sub", stop, start), most)


def _rounded_down(f: Function, value: Value, multiple: Value) -> Value:
    return f.binary("sub", value, f.binary("urem", value, multiple))


def _is_run(f: Function, table: Value, count: int, size: int) -> Value:
    """Whether the next `count` entries of `table` are those of neighbouring elements."""
    first, found = f.load(table, I64), _word(0)
    for start, lanes in _pieces(count):
        type = Type("i64", lanes)
        distances = constant([(start + n) * size for n in range(lanes)], type)
        expected = f.binary("add", f.splat(first, lanes), distances)
        differences = f.binary("xor", f.load(f.offset(table, "i64", start), type), expected)
        if lanes > 1:
            differences = f.call(f"llvm.vector.reduce.or.{type.suffix}", I64, differences)
        found = f.binary("or", found, differences)
    return f.compare("icmp eq", found, _word(0))


def _prefetch(f: Function, pointer: Value) -> None:
    to_read_data_soon = (constant(flag, I32) for flag in (0, 3, 1))
    f.call("llvm.prefetch.p0", None, pointer, *to_read_data_soon)
