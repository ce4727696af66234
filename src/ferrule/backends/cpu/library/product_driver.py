"""The machine code of contractions. It knows no shape, so each part is compiled once and cached.

The driver cuts a product into blocks for the caches, as in Goto and van de Geijn's scheme: a few
rows of the left operand stay in the first cache while a block of the right one streams from the
second. It fills the tables, may have a packer copy a block, and calls a kernel.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeAlias, TypeVar

from ferrule.backends.cpu.ir.contractions import Kernel, Packer
from ferrule.backends.cpu.library.product_kernels import PACKED_STEPS, define_kernel, define_packer
from ferrule.backends.cpu.library.product_views import (
    Block,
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
from ferrule.backends.llvm import cpython, link
from ferrule.backends.llvm.builder import I64, PTR, Module, Type, Value, constant
from ferrule.backends.llvm.target import Target, target

T = TypeVar("T")

# None is the driver: `void(ptr plan, i64 piece, i64 thread)`, and so a task for the pool.
Part: TypeAlias = Kernel | Packer | None
NUM_TABLES = 10
TABLE_SLACK = 8  # entries are written so many at a time

_libraries: dict[tuple[Part, Target], Callable[[], link.Library]] = {}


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
    run: T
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
    return begin(part)().address(symbol(part))


def begin(part: Part) -> Callable[[], link.Library]:
    key = part, Target(target().processor, optimize=target().optimize)
    if key not in _libraries:
        # Only hot code is optimised: the rest is slow to optimise and takes little time to run.
        is_hot = part.is_hot if isinstance(part, Packer) else part is not None
        library = link.load_later(module_text(part), cpython.imports(), [symbol(part)], is_hot)
        _libraries.setdefault(key, library)
    return _libraries[key]


def module_text(part: Part) -> str:
    module = Module()
    if part is None:
        _define_driver(module)
    elif isinstance(part, Kernel):
        define_kernel(module, symbol(part), part)
    else:
        define_packer(module, symbol(part), part)
    return module.text()


def _define_driver(module: Module) -> None:
    _define_fill(module)
    f = module.function(symbol(None), "void", [PTR, I64, I64], internal=False)
    words, piece, thread = f.parameters
    plan = Plan(*fields_of(f, words, Plan._fields))
    record = f.alloca(I64, len(Block._fields))
    block = Block(*fields_of(f, record, Block._fields))

    def word(cell: Value) -> Value:  # read where it is used, which saves spilling it
        return f.load(cell, I64)

    def table(number: int) -> Value:
        return moved(f, workspace, scaled(f, word(plan.table_bytes), number))

    def fill(group: int, first: Value, count: Value, multiple: Value) -> None:
        """The two tables of the rows (0), the sum (1) or the columns (2)."""
        ranks = plan.row_axes, plan.summed_axes, plan.column_axes
        axes = f.offset(words, "i64", len(Plan._fields))
        for earlier in ranks[:group]:
            axes = f.offset(axes, "i64", scaled(f, word(earlier), 3))
        f.store(count, (block.rows, block.depth, block.columns)[group])
        tables = table(2 * group), table(2 * group + 1)
        f.call("fill", None, axes, word(ranks[group]), first, count, multiple, *tables)

    def view(cells: Sequence[Value], base: Value, stride: Value, lines: int, steps: int) -> None:
        start = moved(f, base, f.binary("mul", item, word(stride)))
        for value, cell in zip((start, table(lines), table(steps)), cells, strict=True):
            f.store(value, cell)

    def pack(packer: Value, cell: Value, count: Value, place: Value, tables: int) -> None:
        copy = moved(f, workspace, word(place)), table(tables), table(tables + 1)
        f.call(f.load(packer, PTR), None, cell, *copy, word(count), word(block.depth))

    def span(number: Value, length: Value, whole: Value) -> tuple[Value, Value]:
        first = f.binary("mul", number, word(length))
        return first, f.binary("add", first, taken(f, first, word(whole), word(length)))

    left, right, result, header = (f.load(cell, PTR) for cell in (*plan[:3], plan.header))
    own = f.binary("mul", thread, word(plan.thread_bytes))
    workspace, pace = moved(f, f.load(plan.workspace, PTR), own), f.alloca(Type("i64", 2))
    f.store(constant(0, Type("i64", 2)), pace)
    last_row = f.intrinsic("smax", f.binary("sub", word(plan.rows), integer(1)), integer(0))
    down = f.binary("add", f.binary("udiv", last_row, word(plan.piece_rows)), integer(1))
    first_row, end_row = span(f.binary("urem", piece, down), plan.piece_rows, plan.rows)
    column, end_column = span(f.binary("udiv", piece, down), plan.piece_columns, plan.columns)
    f.store(word(plan.looks_ahead), block.looks_ahead)
    f.store(word(plan.run), block.run)
    f.store(table(1), block.result_rows)
    f.store(table(5), block.result_columns)
    next_column = f.alloca(I64)
    f.store(column, next_column)
    with f.loop() as done:
        column = word(next_column)
        columns = taken(f, column, end_column, word(plan.column_block))
        f.leave_if(f.compare("icmp sle", columns, integer(0)), done)
        whole = rounded_down(f, columns, word(plan.width))
        in_place = f.binary("mul", word(plan.right_in_place), whole)
        columns = f.select(is_set(f, in_place), whole, columns)
        end = f.binary("add", column, columns)
        f.store(end, next_column)
        fill(2, column, columns, word(plan.width))
        stop_row = f.intrinsic("smin", end_row, f.binary("add", end, word(plan.below)))
        height = f.binary("sub", stop_row, first_row)
        # An empty sum takes one step too, to write its zeros.
        stop = f.intrinsic("smax", word(plan.depth), integer(1))
        stop = f.select(f.compare("icmp sgt", height, integer(0)), stop, integer(0))
        with f.count(0, stop, word(plan.depth_block)) as term:
            depth = taken(f, term, word(plan.depth), word(plan.depth_block))
            fill(1, term, depth, integer(PACKED_STEPS))
            f.store(f.binary("or", term, word(plan.accumulates)), block.adds)
            with f.count(0, word(plan.items)) as item:
                start = moved(f, result, f.binary("mul", item, word(plan.result_stride)))
                f.store(start, block.result)
                view(block[3:6], right, plan.right_stride, 4, 3)
                with f.when(f.compare("icmp eq", in_place, integer(0))):
                    pack(plan.right_packer, block.right, block.columns, plan.packed_right, 6)
                with f.count(first_row, stop_row, word(plan.row_block)) as row:
                    rows = taken(f, row, stop_row, word(plan.row_block))
                    with f.when(is_set(f, word(plan.header))):
                        allowance = f.call("ferrule_poll", I64, header, pace)
                        f.leave_if(f.compare("icmp slt", allowance, integer(0)), done)
                    # The items of a batch share the tables, if one block has all the rows.
                    are_some = f.compare("icmp ne", rows, height)
                    with f.when(f.binary("or", are_some, f.compare("icmp eq", item, integer(0)))):
                        fill(0, row, rows, word(plan.height))
                    view(block[:3], left, plan.left_stride, 0, 2)
                    with f.when(is_set(f, word(plan.left_packer))):
                        pack(plan.left_packer, block.left, block.rows, plan.packed_left, 8)
                    diagonal = f.binary("sub", f.binary("sub", row, column), word(plan.below))
                    f.call(f.load(plan.kernel, PTR), None, record, diagonal)


def _define_fill(module: Module) -> None:
    """Two tables for `count` positions from `first`, in one run of the innermost axis at a time."""
    f = module.function("fill", "void", [PTR, I64, I64, I64, I64, PTR, PTR])
    axes, rank, first, count, multiple, *tables = f.parameters
    filled, rest, offsets = f.alloca(I64), f.alloca(I64), [f.alloca(I64), f.alloca(I64)]
    f.store(integer(0), filled)
    with f.loop() as done:
        start = f.load(filled, I64)
        f.leave_if(f.compare("icmp sge", start, count), done)
        position, length = f.binary("add", first, start), entry(f, axes, 0)
        f.store(position, rest)
        for offset in offsets:
            f.store(integer(0), offset)
        with f.count(0, rank) as number:
            axis = f.offset(axes, "i64", scaled(f, number, 3))
            whole, extent = f.load(rest, I64), entry(f, axis, 0)
            digit = f.binary("urem", whole, extent)
            f.store(f.binary("udiv", whole, extent), rest)
            for field, offset in enumerate(offsets, 1):
                add_to(f, offset, f.binary("mul", digit, entry(f, axis, field)))
        run = f.binary("sub", length, f.binary("urem", position, length))
        stop = f.intrinsic("smin", f.binary("add", start, run), count)
        for field, table, offset in zip((1, 2), tables, offsets, strict=True):
            stride = entry(f, axes, field)
            lanes = constant(range(TABLE_SLACK), Type("i64", TABLE_SLACK))
            spread = f.binary("mul", f.splat(stride, TABLE_SLACK), lanes)
            origin = f.binary("sub", f.load(offset, I64), f.binary("mul", start, stride))
            with f.count(start, stop, TABLE_SLACK) as n:
                lowest = f.splat(f.binary("add", origin, f.binary("mul", n, stride)), TABLE_SLACK)
                f.store(f.binary("add", lowest, spread), f.offset(table, "i64", n))
        f.store(stop, filled)
    last = f.binary("sub", count, integer(1))
    with f.count(count, rounded_down(f, f.binary("add", last, multiple), multiple)) as n:
        for table in tables:
            f.store(entry(f, table, last), f.offset(table, "i64", n))
