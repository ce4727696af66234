"""Emitting a contraction: a few words that describe it, and a call of the driver."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

from ferrule.backends.cpu.emit import bodies
from ferrule.backends.cpu.emit.frame import Frame, stored_type
from ferrule.backends.cpu.emit.values import Values
from ferrule.backends.cpu.ir import expressions as ex
from ferrule.backends.cpu.ir.contractions import Axis, Contraction
from ferrule.backends.cpu.library.product_driver import Part, Plan, symbol
from ferrule.backends.cpu.passes.contractions import workspace_offsets
from ferrule.backends.llvm.builder import I64, PTR, Type, Value, constant
from ferrule.backends.llvm.target import target
from ferrule.core.dims import Dim, Size, product

_ALL = 2**62


def emit_contraction(
    frame: Frame,
    contraction: Contraction,
    workspaces: tuple[Value, Size] | None = None,
    share: Callable[[Value, Value], None] | None = None,
) -> set[Part]:
    """Gives the parts of the library that it calls.

    For one in pieces, `share` has the pool run a task on a record, and `workspaces` is where the
    first thread's lies and the distance to the next.
    """
    f, schedule, tiled = frame.function, contraction.schedule, contraction.tiled
    assert schedule is not None and contraction.workspace is not None
    workspace, thread_bytes = workspaces or (frame.pointer(contraction.workspace), 0)
    elements = product(frame.most_trips(c, tiled) for c in contraction.counters)
    polls = isinstance(elements, Dim) or elements > target().poll_work
    layout, kernel = schedule.layout, schedule.kernel
    size = kernel.dtype.itemsize

    def as_value(word: Value | Size) -> Value:
        return word if isinstance(word, Value) else frame.size(word)

    def length(axes: Sequence[Axis]) -> Value | Size:
        if all(axis.counter is not tiled for axis in axes):
            return product(axis.extent for axis in axes)
        assert frame.tile is not None
        others = product(a.inner if a.counter is tiled else a.extent for a in axes)
        return frame.linear([(f.binary("sub", frame.tile[1], frame.tile[0]), others)], 0)

    def function(part: Part) -> Value | Size:
        if part is None:
            return 0
        f.module.declare(f"declare void @{symbol(part)}()")
        return Value(f"@{symbol(part)}", PTR)

    values = Values(frame, None, 1)
    arrays = contraction.arrays
    pointers = []
    for buffer, indices in [*arrays[1::-1], arrays[2]] if layout.swapped else arrays:
        parts, offset = ex.linear_parts(ex.address(buffer, indices))
        outer = ex.affine(
            ((a, c) for a, c in parts.items() if a not in contraction.counters), offset
        )
        start = values[bodies.flat(outer)]
        if tiled in parts and frame.tile:
            start = frame.linear([(start, 1), (frame.tile[0], parts[tiled])], 0)
        pointers.append(f.offset(frame.pointer(buffer), stored_type(buffer.dtype), start))

    with contextlib.ExitStack() as loops:
        for axis in layout.batch[:0:-1]:
            item = loops.enter_context(f.count(0, as_value(length([axis]))))
            moves = (frame.linear([(item, stride * size)], 0) for stride in axis.strides)
            pointers = [f.offset(p, "i8", move) for p, move in zip(pointers, moves, strict=True)]
        piece = schedule.piece or (_ALL, _ALL)
        batch_strides = layout.batch[0].strides if layout.batch else (0, 0, 0)
        table_bytes, packed_left, packed_right, _ = workspace_offsets(schedule)
        plan: Plan[Value | Size] = Plan(
            left=pointers[0],
            right=pointers[1],
            result=pointers[2],
            workspace=workspace,
            thread_bytes=thread_bytes,
            header=frame.header if polls else 0,
            kernel=function(kernel),
            left_packer=function(schedule.left_packer),
            right_packer=function(schedule.right_packer),
            right_in_place=int(schedule.right_in_place),
            height=kernel.height,
            width=kernel.width,
            row_block=schedule.blocks[0],
            depth_block=schedule.blocks[1],
            column_block=schedule.blocks[2],
            run=schedule.run,
            table_bytes=table_bytes,
            packed_left=packed_left,
            packed_right=packed_right,
            accumulates=int(not contraction.stores[0].initialises),
            looks_ahead=int(schedule.looks_ahead),
            below=0 if contraction.upper else _ALL,
            items=length(layout.batch[:1]),
            left_stride=batch_strides[0] * size,
            right_stride=batch_strides[1] * size,
            result_stride=batch_strides[2] * size,
            rows=length(layout.rows),
            depth=length(layout.summed),
            columns=length(layout.columns),
            piece_rows=piece[0],
            piece_columns=piece[1],
            row_axes=len(layout.rows),
            summed_axes=len(layout.summed),
            column_axes=len(layout.columns),
        )
        words = list(plan)
        for axes, pair in (
            (layout.rows, (0, 2)),
            (layout.summed, (0, 1)),
            (layout.columns, (1, 2)),
        ):
            for axis in axes:
                words += [length([axis]), *(axis.strides[n] * size for n in pair)]
        if share:
            f.module.declare(f"declare void @{symbol(None)}(ptr, i64, i64)")
            share(Value(f"@{symbol(None)}", PTR), _record(frame, words))
        else:
            f.call(symbol(None), None, _record(frame, words), *[constant(0, I64)] * 2)
            if polls:
                frame.poller.leave_if_stopped()
    return set(schedule.parts)


def _record(frame: Frame, words: Sequence[Value | Size]) -> Value:
    """The constants are stored as one vector, which is quicker to compile than a store for each."""
    f = frame.function
    start, known = f.spare(len(words)), [word if isinstance(word, int) else 0 for word in words]
    f.store(constant(known, Type("i64", len(words))), start)
    for number, word in enumerate(words):
        if not isinstance(word, int):
            value = word if isinstance(word, Value) else frame.size(word)
            f.store(value, f.offset(start, "i64", number))
    return start
