"""Emitting a whole routine as one native function, and a task function for each set of tiles.

The entry point is a Python built-in function of one tuple of NumPy arrays: the inputs, the
outputs, the constants, the table of sizes and addresses, and the arena. It returns a status.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ferrule.backends.cpu.emit import calls
from ferrule.backends.cpu.emit.frame import Frame, stored_type
from ferrule.backends.cpu.emit.nests import emit_nest
from ferrule.backends.cpu.ir import statements as st
from ferrule.backends.cpu.ir.buffers import Buffer, Role, nominal
from ferrule.backends.cpu.native import pool
from ferrule.backends.cpu.native.builder import (
    I8,
    I32,
    I64,
    PTR,
    Function,
    Module,
    Type,
    Value,
    constant,
)
from ferrule.backends.cpu.passes.memory import ALIGNMENT, MemoryPlan
from ferrule.backends.cpu.passes.tile import count_touches, work
from ferrule.backends.cpu.passes.vectorize import arithmetic_cost
from ferrule.core.dims import Dim, Size, product

ENTRY = "entry"
# Where a tuple's items start in its object, and where a NumPy array keeps its data pointer.
_TUPLE_ITEMS, _ARRAY_DATA = tuple.__basicsize__, object.__basicsize__
# Words of the arena's header, after the two that a failure fills.
_THREAD_STATE, _INTERRUPTED = 2, 3
_ZERO = constant(0, I64)
_WORK_BETWEEN_POLLS = 100_000_000
_USUAL_STEPS = 1000
# LLVM's time grows faster than a function's length, so long runs of nests get their own functions.
_LARGEST_FUNCTION = 1500
_WORK_WORTH_UNLOCKING = 5_000


class Status(enum.IntEnum):
    """Any larger status is `FIRST_FALLIBLE` plus the number of the statement that failed."""

    DONE = 0
    CALLBACK_FAILED = 1
    INTERRUPTED = 2
    FIRST_FALLIBLE = 3


@dataclass
class Emitted:
    """LLVM IR, and what its caller has to provide or look up.

    The arena starts with a header, for a failed check's extreme indices or a call's status.
    """

    text: str = ""
    constants: list[Buffer] = field(default_factory=list)
    table: dict[Size, int] = field(default_factory=dict)
    fallible: list[st.Check | st.NativeCall] = field(default_factory=list)
    calls: list[st.HostCall] = field(default_factory=list)
    products: set[str] = field(default_factory=set)
    threaded: bool = False


def emit_routine(
    routine: st.Routine, plan: MemoryPlan, clocks: Mapping[st.Statement, int] | None = None
) -> Emitted:
    """A statement in `clocks` adds the time that it takes to the int64 at that address."""
    return _RoutineEmitter(routine, plan, clocks or {}).emitted


class _Polls(NamedTuple):
    budget: Value  # points to the work left before the next poll
    thread: Value | None


def _word(frame: Frame, number: int) -> Value:
    return frame.function.offset(frame.header, "i64", number)


def _buffers_in(block: st.Block) -> list[Buffer]:
    statements = st.statements_in(block)
    return list(dict.fromkeys(b for s in statements for b in (*s.own_reads, *s.own_writes)))


def _code_size(statement: st.Statement) -> int:
    if not isinstance(statement, st.Nest):
        return 0
    return len(statement.nodes) + 40 * len(statement.counters) + arithmetic_cost(statement) // 4


def _short_runs(block: st.Block) -> Iterator[st.Block]:
    """The block in pieces: runs of nests that fit one function, and other statements alone."""
    run: list[st.Statement] = []
    size = 0
    for statement in block:
        if run and (size > _LARGEST_FUNCTION or not _code_size(statement) or not size):
            yield tuple(run)
            run, size = [], 0
        run.append(statement)
        size += _code_size(statement)
    yield tuple(run)


class _RoutineEmitter:
    def __init__(
        self, routine: st.Routine, plan: MemoryPlan, clocks: Mapping[st.Statement, int]
    ) -> None:
        self._clocks = clocks
        self.plan, self.module, self.emitted = plan, Module(), Emitted()
        statements = list(st.statements_in(routine.body))
        self._touches = count_touches(routine.body)
        self._swapped = {b for s in statements if isinstance(s, st.Swap) for b in s.buffers}
        private = {b for s in statements if isinstance(s, st.Tiles) for b in s.private}
        buffers = [b for b in _buffers_in(routine.body) if b not in private]
        self.emitted.constants = [b for b in buffers if b.role is Role.CONSTANT]
        given = [*routine.inputs, *routine.outputs, *self.emitted.constants]

        f = self.module.function(ENTRY, "ptr", [PTR, PTR], internal=False)

        def data(number: int) -> Value:
            array = f.load(f.offset(f.parameters[1], "i8", _TUPLE_ITEMS + 8 * number), PTR)
            return f.load(f.offset(array, "i8", _ARRAY_DATA), PTR)

        frame = Frame(f, data(len(given)), data(len(given) + 1), self.emitted.table)
        for number, buffer in enumerate(given):
            frame.bind(buffer, data(number))
        arena = f.offset(frame.header, "i8", ALIGNMENT)
        self._place(frame, [b for b in buffers if b.role is Role.SCRATCH], arena)
        self._status, self._exit = f.alloca(I32), f.new_label()
        f.store(constant(Status.DONE, I32), self._status)
        f.store(_ZERO, _word(frame, _INTERRUPTED))
        self._start_polling(frame)
        unlocks = any(not isinstance(s, st.Nest) for s in statements) or (
            sum(map(work, routine.body)) > _WORK_WORTH_UNLOCKING
        )
        if unlocks:
            f.store(f.call("PyEval_SaveThread", PTR), _word(frame, _THREAD_STATE))
        self._block(frame, routine.body)
        f.start(self._exit)
        if unlocks:
            f.call("PyEval_RestoreThread", None, f.load(_word(frame, _THREAD_STATE), PTR))
        status = f.cast("sext", f.load(self._status, I32), "i64")
        with f.when(f.compare("icmp eq", status, constant(Status.INTERRUPTED, I64)), rare=True):
            f.ret(constant(0, PTR))  # Python has the exception already
        f.ret(f.call("PyLong_FromLongLong", PTR, status))
        self.emitted.text = self.module.text()

    def _place(self, frame: Frame, buffers: list[Buffer], base: Value) -> None:
        f = frame.function
        for buffer in buffers:
            if buffer.on_stack:
                count = int(buffer.bytes) // buffer.dtype.itemsize
                pointer = f.alloca(Type(stored_type(buffer.dtype)), max(1, count))
            else:
                pointer = f.offset(base, "i8", frame.size(self.plan.offsets[buffer]))
            frame.bind(buffer, pointer, buffer in self._swapped or buffer.window is not None)

    def _block(self, frame: Frame, block: st.Block) -> None:
        if sum(map(_code_size, block)) <= 2 * _LARGEST_FUNCTION:
            for statement in block:
                self._statement(frame, statement)
            return
        for run in _short_runs(block):
            if sum(map(_code_size, run)) > _LARGEST_FUNCTION // 10:
                self._outlined(frame, run)
            else:
                self._block(frame, run)

    def _outlined(self, frame: Frame, nests: st.Block) -> None:
        inside = count_touches(nests)
        unseen = [b for b in _buffers_in(nests) if inside[b] == self._touches[b]]
        local = [buffer for buffer in unseen if buffer.on_stack and buffer.window is None]
        shared = [buffer for buffer in _buffers_in(nests) if buffer not in local]
        inner, record = frame.passed_to(self._new_function([PTR]), shared)
        self._place(inner, local, inner.header)
        for nest in nests:
            self._statement(inner, nest)
        frame.function.call(Value(f"@{inner.function.name}", PTR), None, record)

    def _new_function(self, parameters: list[Type]) -> Function:
        return self.module.function(f"part{len(self.module.functions)}", "void", parameters)

    def _statement(self, frame: Frame, statement: st.Statement) -> None:
        if statement not in self._clocks:
            self._untimed(frame, statement)
            return
        f, start = frame.function, pool.ticks(frame.function)
        self._untimed(frame, statement)
        spent = f.binary("sub", pool.ticks(f), start)
        clock = f.cast("inttoptr", frame.from_table(self._clocks[statement]), "ptr")
        f.emit(f"atomicrmw add {clock}, {spent} monotonic", I64)

    def _untimed(self, frame: Frame, statement: st.Statement) -> None:
        f = frame.function
        match statement:
            case st.Nest():
                emit_nest(frame, statement)
            case st.Loop(counter, body):
                with (
                    f.count(0, frame.size(counter.extent)) as index,
                    frame.repeated(nominal(counter.extent)),
                ):
                    frame.counters[counter] = index
                    self._block(frame, body)
                    self._poll(frame, body)
                del frame.counters[counter]
            case st.While(test, flag, body):
                with f.loop() as done, frame.repeated(_USUAL_STEPS):
                    self._block(frame, test)
                    stop = f.compare("icmp eq", f.load(frame.pointer(flag), I8), constant(0, I8))
                    f.leave_if(stop, done)
                    self._block(frame, body)
                    self._poll(frame, test + body)
            case st.Branch(selector, cases):
                labels, after = [f.new_label() for _ in cases], f.new_label()
                table = " ".join(f"i64 {n}, label %{label}" for n, label in enumerate(labels[:-1]))
                f.do(
                    f"switch {f.load(frame.pointer(selector), I64)}, label %{labels[-1]} [{table}]"
                )
                for label, case in zip(labels, cases, strict=True):
                    f.start(label)
                    self._block(frame, case)
                    f.jump(after)
                f.start(after)
            case st.Swap((a, b)):
                first, second = frame.pointer(a), frame.pointer(b)
                frame.bind(a, second)
                frame.bind(b, first)
            case st.Check():
                self._check(frame, statement)
            case st.HostCall():
                with f.when(
                    calls.emit_host_call(frame, statement, len(self.emitted.calls)), rare=True
                ):
                    self._fail(frame, Status.CALLBACK_FAILED)
                self.emitted.calls.append(statement)
            case st.Product():
                self.emitted.products.add(calls.emit_product(frame, statement))
            case st.NativeCall() if statement.tiled is not None:
                calls.emit_native_call(frame, statement)
            case (st.NativeCall() as call) | st.Tiles(body=(st.NativeCall() as call,)):
                self._native_calls(frame, call, statement)
            case st.Tiles():
                self._tiles(frame, statement)

    def _fail(self, frame: Frame, status: int) -> None:
        frame.function.store(constant(status, I32), self._status)
        frame.function.jump(self._exit)

    def _blame(self, frame: Frame, statement: st.Check | st.NativeCall) -> None:
        self._fail(frame, Status.FIRST_FALLIBLE + len(self.emitted.fallible))
        self.emitted.fallible.append(statement)

    def _start_polling(self, frame: Frame, thread: Value | None = None) -> None:
        """Give the function of `frame`, which is the entry unless it has a `thread`, its budget."""
        self._polls = _Polls(frame.function.alloca(I64), thread)
        frame.function.store(constant(_WORK_BETWEEN_POLLS, I64), self._polls.budget)

    def _poll(self, frame: Frame, body: st.Block) -> None:
        """Every so often, a long loop has the calling thread let Python see Ctrl-C."""
        f, (budget, thread) = frame.function, self._polls
        # In a tile this counts the work of all tiles, so that a short chunk still gets to poll.
        own = [s for s in body if not isinstance(s, (st.Loop, st.While))]
        cost = 10 + min(sum(map(work, own)), 2**40)
        # A symbolic size may be far larger than the guess that `work` goes by.
        sizes = (product(c.extent for c in nest.counters) for nest in st.nests_in(own))
        spent = frame.size(cost + sum(size for size in sizes if isinstance(size, Dim)))
        left = f.binary("sub", f.load(budget, I64), spent)
        f.store(left, budget)
        with f.when(f.compare("icmp slt", left, _ZERO), rare=True):
            f.store(constant(_WORK_BETWEEN_POLLS, I64), budget)
            with f.when(f.compare("icmp eq", thread or _ZERO, _ZERO)):
                f.call("PyEval_RestoreThread", None, f.load(_word(frame, _THREAD_STATE), PTR))
                raised = f.cast("sext", f.call("PyErr_CheckSignals", I32), "i64")
                f.call("PyEval_SaveThread", PTR)
                f.do(f"store atomic {raised}, {_word(frame, _INTERRUPTED)} monotonic, align 8")
            self._leave_if_interrupted(frame)

    def _leave_if_interrupted(self, frame: Frame) -> None:
        f = frame.function
        flag = f.emit(f"load atomic i64, {_word(frame, _INTERRUPTED)} monotonic, align 8", I64)
        with f.when(f.compare("icmp ne", flag, _ZERO), rare=True):
            if self._polls.thread is None:
                self._fail(frame, Status.INTERRUPTED)
            else:
                f.ret()

    def _check(self, frame: Frame, check: st.Check) -> None:
        f = frame.function
        low, high = (f.load(frame.pointer(buffer), I64) for buffer in check.extremes)
        below = f.compare("icmp slt", low, frame.size(-check.size))
        above = f.compare("icmp sge", high, frame.size(check.size))
        with f.when(f.binary("or", below, above), rare=True):
            f.store(low, frame.header)
            f.store(high, f.offset(frame.header, "i64", 1))
            self._blame(frame, check)

    def _native_calls(self, frame: Frame, call: st.NativeCall, statement: st.Statement) -> None:
        """`statement` is the call itself, or the tiles that share out its batch."""
        f = frame.function
        f.store(constant(0, I64), frame.header)
        if isinstance(statement, st.Tiles):
            self._tiles(frame, statement)
        else:
            calls.emit_native_call(frame, call)
        with f.when(f.compare("icmp ne", f.load(frame.header, I64), constant(0, I64)), rare=True):
            self._blame(frame, call)

    def _tiles(self, frame: Frame, tiles: st.Tiles) -> None:
        f = frame.function
        shared = [buffer for buffer in _buffers_in((tiles,)) if buffer not in tiles.private]
        task = self._new_function([PTR, I64, I64])
        _, chunk, thread = task.parameters
        inner, record = frame.passed_to(task, shared)
        inner.counters[tiles.chunk] = chunk
        start = inner.linear([(thread, self.plan.thread_bytes)], ALIGNMENT + self.plan.shared_bytes)
        private = [buffer for buffer in _buffers_in((tiles,)) if buffer in tiles.private]
        self._place(inner, private, task.offset(inner.header, "i8", start))
        polls, loops = self._polls, any(isinstance(s, st.Loop) for s in tiles.body)
        self._start_polling(inner, thread)
        if loops:
            self._leave_if_interrupted(inner)
        self._task_body(inner, tiles, chunk, private)
        self._polls = polls
        self.emitted.threaded = True
        chunks = frame.size(tiles.chunk.extent)
        f.call("ferrule_parallel", None, Value(f"@{task.name}", PTR), record, chunks)
        if loops:
            self._leave_if_interrupted(frame)

    def _task_body(
        self, frame: Frame, tiles: st.Tiles, chunk: Value, private: list[Buffer]
    ) -> None:
        f = frame.function
        homes = {buffer: frame.pointer(buffer) for buffer in private if buffer.window}
        self._block(frame, tiles.before)
        count, chunks = (
            (tiles.extent + tiles.size - 1) // tiles.size,
            frame.size(tiles.chunk.extent),
        )
        first, last = (
            f.binary("udiv", frame.linear([(chunk, count)], offset), chunks)
            for offset in (0, count)
        )
        with f.count(first, last) as number:
            start = frame.linear([(number, tiles.size)], 0)
            stop = f.intrinsic(
                "smin", frame.linear([(start, 1)], tiles.size), frame.size(tiles.extent)
            )
            frame.tile = start, stop
            # Moving a window's pointer back lets it be indexed as if the whole array were there.
            for buffer, home in homes.items():
                assert buffer.window is not None
                shift = frame.linear([(start, -buffer.strides[buffer.window[0]])], 0)
                frame.bind(buffer, f.offset(home, stored_type(buffer.dtype), shift))
            self._block(frame, tiles.body)
        frame.tile = None
        self._block(frame, tiles.after)
