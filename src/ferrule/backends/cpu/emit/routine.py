"""Emitting a whole routine as one native function, and a task function for each set of tiles.

The entry point is `i32 run(ptr addresses)`. The addresses are those of the inputs, the outputs, the
constants, the table of sizes and addresses, and the arena. It returns a status.
"""

from __future__ import annotations

import contextlib
import enum
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from ferrule.backends.cpu.emit import calls
from ferrule.backends.cpu.emit.contractions import emit_contraction
from ferrule.backends.cpu.emit.frame import Frame, Tile, Word, stored_type
from ferrule.backends.cpu.emit.nests import emit_nest
from ferrule.backends.cpu.emit.pieces import Piece, in_pieces
from ferrule.backends.cpu.emit.sharing import RECORD_WORDS, runs_alone
from ferrule.backends.cpu.emit.values import Values
from ferrule.backends.cpu.ir import expressions as ex
from ferrule.backends.cpu.ir import statements as st
from ferrule.backends.cpu.ir.buffers import Buffer, Role
from ferrule.backends.cpu.ir.contractions import Contraction, Schedule
from ferrule.backends.cpu.ir.expressions import Expr
from ferrule.backends.cpu.ir.masks import bounds_of
from ferrule.backends.cpu.library.product_driver import Part
from ferrule.backends.cpu.passes.cost import arithmetic_cost, is_brief, work
from ferrule.backends.cpu.passes.liveness import count_touches
from ferrule.backends.cpu.passes.memory import ALIGNMENT, MemoryPlan
from ferrule.backends.llvm import cpython
from ferrule.backends.llvm.builder import I8, I32, I64, PTR, Function, Module, Type, Value, constant
from ferrule.backends.llvm.clocks import nanoseconds, ticks
from ferrule.backends.llvm.target import target
from ferrule.core.dims import Dim, Size, nominal, product
from ferrule.core.memory import require_countable
from ferrule.primitives.native import LibraryFunction

ENTRY = "run"
_STEP_WORK = 10
_MOST_COUNTED_WORK = 2**40
_USUAL_STEPS = 1000
_CALL_WORK, _LEAST_OUTLINED_WORK = 50, 2000
# Unoptimised code is some times slower, so the routine must do this many times its work.
_LEAST_OUTWEIGHING = 500


class Status(enum.IntEnum):
    """Any larger status is `FIRST_FALLIBLE` plus the number of the statement that failed."""

    DONE = 0
    RAISED = cpython.RAISED  # by Python, in a callback or a signal handler
    FIRST_FALLIBLE = 2


@dataclass
class Emitted:
    """LLVM IR, and what its caller has to provide or look up.

    The arena starts with a header, for a failed check's extreme indices or a call's status.
    """

    text: str = ""
    pieces: Sequence[Piece] = ()  # of the same code, if it is long enough to be cut
    constants: list[Buffer] = field(default_factory=list)
    words: dict[Word, int] = field(default_factory=dict)
    fallible: list[st.Check | st.NativeCall] = field(default_factory=list)
    calls: list[st.HostCall] = field(default_factory=list)
    products: set[Part] = field(default_factory=set)
    threaded: bool = False
    # Whether it may run for long enough to be worth releasing Python's lock.
    unlocks: bool = False

    @property
    def table(self) -> list[Size]:
        return [x.address if isinstance(x, LibraryFunction) else x for x in self.words]


def emit_routine(
    routine: st.Routine, plan: MemoryPlan, clocks: Mapping[st.Statement, int] | None = None
) -> Emitted:
    """A statement in `clocks` adds the time that it takes to the int64 at that address."""
    return _RoutineEmitter(routine, plan, clocks or {}).emitted


def _buffers_in(block: st.Block) -> list[Buffer]:
    statements = st.statements_in(block)
    return list(dict.fromkeys(b for s in statements for b in (*s.own_reads, *s.own_writes)))


def _code_size(statement: st.Statement) -> int:
    if not isinstance(statement, st.Nest):
        return 0
    return len(statement.nodes) + 40 * len(statement.counters) + arithmetic_cost(statement) // 4


def _is_fixed_nest(statement: st.Statement) -> bool:
    """Whether it is a nest that does as much work as it seems to."""
    if not isinstance(statement, st.Nest) or bounds_of(statement):
        return False
    return all(isinstance(c.extent, int) and not c.limit for c in statement.counters)


def _short_runs(block: st.Block) -> Iterator[st.Block]:
    """The block in pieces: runs of nests that fit one function, and other statements alone."""
    run: list[st.Statement] = []
    size = 0
    for statement in block:
        if run and (size > target().longest_function or not _code_size(statement) or not size):
            yield tuple(run)
            run, size = [], 0
        run.append(statement)
        size += _code_size(statement)
    yield tuple(run)


def _is_short(loop: st.Loop) -> bool:
    """Whether it is an innermost loop that ends too soon to need polling at each step."""
    is_innermost = not any(isinstance(s, st.Loop) for s in st.statements_in(loop.body))
    if not (is_innermost and isinstance(steps := loop.counter.extent, int) and is_brief(loop)):
        return False
    return work(loop) + _STEP_WORK * steps <= target().poll_work


def _has_brief_tiles(block: st.Block) -> bool:
    """Those in an inner loop are that loop's to time."""
    cases = (case for s in block if isinstance(s, st.Branch) for case in s.cases)
    own = (statement for statement in block if isinstance(statement, st.Tiles))
    return any(map(is_brief, own)) or any(map(_has_brief_tiles, cases))


class _RoutineEmitter:
    def __init__(
        self, routine: st.Routine, plan: MemoryPlan, clocks: Mapping[st.Statement, int]
    ) -> None:
        self._clocks = clocks
        # For the step being emitted, whether its brief tiles are to run on the caller alone.
        self._alone: Value | None = None
        self._records, self._parts = itertools.count(), itertools.count(1)
        self.plan, self.module, self.emitted = plan, Module(), Emitted()
        statements = list(st.statements_in(routine.body))
        self._is_long = sum(map(_code_size, statements)) > target().longest_function
        self._touches = count_touches(routine.body)
        self._swapped = {b for s in statements if isinstance(s, st.Swap) for b in s.buffers}
        private = {b for s in statements if isinstance(s, st.Tiles) for b in s.private}
        buffers = [b for b in _buffers_in(routine.body) if b not in private]
        self.emitted.constants = [b for b in buffers if b.role is Role.CONSTANT]
        given = [*routine.inputs, *routine.outputs, *self.emitted.constants]

        attributes = "noinline optnone" if self._only_calls(routine.body) else ""
        f = self.module.function(ENTRY, "i32", [PTR], internal=False, attributes=attributes)

        def data(number: int) -> Value:
            return f.load(f.offset(f.parameters[0], "ptr", number), PTR)

        table, header = data(len(given)), data(len(given) + 1)
        frame = Frame(f, table, header, self.emitted.words, gives_status=True)
        frame.is_crowded = len(buffers) > target().longest_function // 4
        for number, buffer in enumerate(given):
            frame.bind_lazily(buffer, partial(data, number))
        arena = f.offset(frame.header, "i8", ALIGNMENT)
        self._place(frame, [b for b in buffers if b.role is Role.SCRATCH], arena)
        with self._step(frame, routine.body):
            self._block(frame, routine.body)
        f.ret(constant(Status.DONE, I32))
        self.emitted.text, self.emitted.pieces = self.module.text(), in_pieces(self.module)
        self.emitted.unlocks = (
            any(not isinstance(s, st.Nest) for s in statements)
            or sum(map(work, routine.body)) > target().hot_work
            or any(isinstance(word, Dim) for word in self.emitted.words)
        )

    def _place(self, frame: Frame, buffers: list[Buffer], base: Value) -> None:
        f = frame.function

        def in_arena(buffer: Buffer) -> Value:
            return f.offset(base, "i8", frame.size(self.plan.offsets[buffer]))

        for buffer in buffers:
            movable = buffer in self._swapped or buffer.window is not None
            if buffer not in self.plan.offsets:
                count = int(buffer.bytes) // buffer.dtype.itemsize
                frame.bind(
                    buffer, f.alloca(Type(stored_type(buffer.dtype)), max(1, count)), movable
                )
            elif movable:
                frame.bind(buffer, in_arena(buffer), movable)
            else:
                frame.bind_lazily(buffer, partial(in_arena, buffer))

    def _is_on_stack(self, buffer: Buffer) -> bool:
        return buffer.on_stack and buffer not in self.plan.offsets

    def _only_calls(self, body: st.Block) -> bool:
        """Whether the entry point does so little itself that optimising it would gain nothing."""
        own = [s for s in body if not (isinstance(s, st.Tiles) or self._stands_alone(s))]
        if not all(isinstance(s, (st.Check, st.Swap)) or _is_fixed_nest(s) for s in own):
            return False
        own_work = sum(map(work, own)) + _CALL_WORK * len(body)
        return own_work * _LEAST_OUTWEIGHING < sum(map(work, body))

    def _stands_alone(self, statement: st.Statement, tiles: int = 1) -> bool:
        """Whether it gets a function of its own, which the same nest on other arrays can share.

        A buffer on the stack would have to leave its registers, to be passed to that.
        """
        return (
            self._is_long
            and _is_fixed_nest(statement)
            and work(statement) // tiles >= _LEAST_OUTLINED_WORK
            and not any(map(self._is_on_stack, _buffers_in((statement,))))
        )

    def _block(self, frame: Frame, block: st.Block) -> None:
        if sum(map(_code_size, block)) <= 2 * target().longest_function:
            for statement in block:
                if len(block) > 1 and self._stands_alone(statement, frame.tiles):
                    self._outlined(frame, (statement,))
                else:
                    self._statement(frame, statement)
            return
        for run in _short_runs(block):
            if sum(map(_code_size, run)) > target().longest_function // 10:
                self._outlined(frame, run)
            else:
                self._block(frame, run)

    @contextlib.contextmanager
    def _step(self, frame: Frame, body: st.Block) -> Iterator[None]:
        """Time a step that holds brief tiles, so as to learn whether sharing them pays."""
        if not _has_brief_tiles(body):
            yield
            return
        f, outside = frame.function, self._alone
        record = Value(f"@sharing{next(self._records)}", PTR)
        self.module.declare(
            f"{record.text} = internal global [{RECORD_WORDS} x i64] zeroinitializer"
        )
        self._alone, start = runs_alone(f, record), nanoseconds(f)
        yield
        f.call("ferrule_took", None, record, f.binary("sub", nanoseconds(f), start))
        self._alone = outside

    def _outlined(self, frame: Frame, nests: st.Block) -> None:
        inside = count_touches(nests)
        unseen = [b for b in _buffers_in(nests) if inside[b] == self._touches[b]]
        local = [buffer for buffer in unseen if self._is_on_stack(buffer) and buffer.window is None]
        shared = [buffer for buffer in _buffers_in(nests) if buffer not in local]
        inner, record = frame.passed_to(self._new_function([PTR]), shared)
        self._place(inner, local, inner.header)
        for nest in nests:
            self._statement(inner, nest)
        frame.function.call(Value(f"@{self.module.merged(inner.function).name}", PTR), None, record)
        frame.poller.leave_if_stopped()

    def _new_function(self, parameters: list[Type]) -> Function:
        return self.module.function(f"part{next(self._parts)}", "void", parameters)

    def _statement(self, frame: Frame, statement: st.Statement) -> None:
        if statement not in self._clocks:
            self._untimed(frame, statement)
            return
        f, start = frame.function, ticks(frame.function)
        self._untimed(frame, statement)
        spent = f.binary("sub", ticks(f), start)
        clock = f.cast("inttoptr", frame.from_table(self._clocks[statement]), "ptr")
        f.emit(f"atomicrmw add {clock}, {spent} monotonic", I64)

    def _untimed(self, frame: Frame, statement: st.Statement) -> None:
        f = frame.function
        match statement:
            case st.Nest():
                with frame.holding(_buffers_in((statement,))), frame.with_halo(statement):
                    emit_nest(frame, statement)
            case st.Loop(counter, body):
                require_countable(nominal(counter.extent), "the range of a loop")
                stop = Values(frame, None, 1)[counter.limit or ex.size(counter.extent)]
                start, tiles = constant(0, I64), frame.tiles
                if statement.tiled and frame.tile:
                    start, stop = frame.tile.start, f.intrinsic("smin", stop, frame.tile.stop)
                    frame.tiles = 1
                with f.count(start, stop) as index, frame.repeated(nominal(counter.extent)):
                    frame.counters[counter] = index
                    with self._step(frame, body):
                        self._block(frame, body)
                    if not (is_short := _is_short(statement)):
                        self._poll(frame, body)
                if is_short:
                    frame.poller.spend(frame.size(work(statement) + _STEP_WORK * counter.extent))
                del frame.counters[counter]
                frame.tiles = tiles
            case st.While(test, flag, body):
                with f.loop() as done, frame.repeated(_USUAL_STEPS), self._step(frame, test + body):
                    self._block(frame, test)
                    stop = f.compare("icmp eq", f.load(frame.pointer(flag), I8), constant(0, I8))
                    f.leave_if(stop, done)
                    self._block(frame, body)
                    self._poll(frame, test + body)
            case st.Branch(selector, (body, _), Expr() as counter):
                stop = Values(frame, None, 1)[counter.limit or ex.size(counter.extent)]
                value = frame.counters[counter] = f.load(frame.pointer(selector), I64)
                with f.when(f.compare("icmp ult", value, stop)):
                    self._block(frame, body)
                del frame.counters[counter]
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
            case st.Check(position=Buffer() as position):
                self._check_one(frame, statement, position)
            case st.Check():
                self._check(frame, statement)
            case st.HostCall():
                calls.emit_host_call(frame, statement, len(self.emitted.calls))
                self.emitted.calls.append(statement)
            case Contraction():
                self.emitted.products |= emit_contraction(frame, statement)
            case st.NativeCall():
                calls.emit_native_call(frame, statement, self._status_of(statement))
            case st.Tiles(body=(Contraction(schedule=Schedule(piece=(_, _))) as pieces,)):
                assert pieces.workspace is not None
                place = ALIGNMENT + self.plan.shared_bytes + self.plan.offsets[pieces.workspace]
                workspaces = f.offset(frame.header, "i8", frame.size(place)), self.plan.thread_bytes
                share = partial(self._share, frame, statement)
                self.emitted.products |= emit_contraction(frame, pieces, workspaces, share)
            case st.Tiles():
                self._tiles(frame, statement)

    def _status_of(self, statement: st.Check | st.NativeCall) -> int:
        self.emitted.fallible.append(statement)
        return Status.FIRST_FALLIBLE + len(self.emitted.fallible) - 1

    def _poll(self, frame: Frame, body: st.Block) -> None:
        """Count one step of a loop. The loops inside it count their own."""
        own = [s for s in body if not isinstance(s, (st.Loop, st.While, st.Tiles))]
        cost = _STEP_WORK + min(sum(map(work, own)) // frame.tiles, _MOST_COUNTED_WORK)
        # A symbolic size may be far larger than the guess that `work` goes by.
        sizes = (
            product(frame.most_trips(c, nest.tiled) for c in nest.counters)
            for nest in st.nests_in(own)
        )
        frame.poller.spend(frame.size(cost + sum(size for size in sizes if isinstance(size, Dim))))

    def _check(self, frame: Frame, check: st.Check) -> None:
        f = frame.function
        low, high = (f.load(frame.pointer(buffer), I64) for buffer in check.extremes)
        below = f.compare("icmp slt", low, frame.size(-check.size))
        above = f.compare("icmp sge", high, frame.size(check.size))
        with f.when(f.binary("or", below, above), rare=True):
            frame.poller.fail(self._status_of(check), low, high)

    def _check_one(self, frame: Frame, check: st.Check, position: Buffer) -> None:
        """Read as unsigned, a negative index is too large: so the usual case is one comparison."""
        f, size = frame.function, frame.size(check.size)
        index = f.load(frame.pointer(check.extremes[0]), I64)
        f.store(index, frame.pointer(position))
        with f.when(f.compare("icmp uge", index, size), rare=True):
            self._check(frame, check)
            f.store(f.binary("add", index, size), frame.pointer(position))

    def _tiles(self, frame: Frame, tiles: st.Tiles) -> None:
        shared = [buffer for buffer in _buffers_in((tiles,)) if buffer not in tiles.private]
        task = self._new_function([PTR, I64, I64])
        _, chunk, thread = task.parameters
        inner, record = frame.passed_to(task, shared)
        inner.counters[tiles.chunk] = chunk
        start = inner.linear([(thread, self.plan.thread_bytes)], ALIGNMENT + self.plan.shared_bytes)
        private = [buffer for buffer in _buffers_in((tiles,)) if buffer in tiles.private]
        self._place(inner, private, task.offset(inner.header, "i8", start))
        inner.poller.leave_if_stopped()
        self._task_body(inner, tiles, chunk, private)
        self._share(frame, tiles, Value(f"@{self.module.merged(task).name}", PTR), record)

    def _share(self, frame: Frame, tiles: st.Tiles, address: Value, record: Value) -> None:
        f = frame.function
        self.emitted.threaded = True
        chunks = frame.size(tiles.chunk.extent)
        done = f.new_label()
        if self._alone and is_brief(tiles):
            with f.when(self._alone):
                with f.count(0, chunks) as each:
                    f.call(address, None, record, each, constant(0, I64))
                frame.poller.leave_if_stopped()
                f.jump(done)
        f.call("ferrule_parallel", None, address, record, chunks, frame.header)
        f.start(done)
        frame.poller.check_after(min(work(tiles), _MOST_COUNTED_WORK))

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
        first = chunk
        numbers: contextlib.AbstractContextManager[Value] = contextlib.nullcontext(chunk)
        if count != tiles.chunk.extent:
            first, last = (
                f.binary("udiv", frame.linear([(chunk, count)], offset), chunks)
                for offset in (0, count)
            )
            numbers = f.count(first, last)
        with numbers as number:
            start = frame.linear([(number, tiles.size)], 0)
            stop = f.intrinsic(
                "smin", frame.linear([(start, 1)], tiles.size), frame.size(tiles.extent)
            )
            frame.tile = Tile(start, stop, frame.linear([(first, tiles.size)], 0))
            frame.tile_size = tiles.size
            frame.tiles = max(1, nominal(count))
            # Moving a window's pointer back lets it be indexed as if the whole array were there.
            for buffer, home in homes.items():
                assert buffer.window is not None
                shift = frame.linear([(start, -buffer.strides[buffer.window[0]])], 0)
                frame.bind(buffer, f.offset(home, stored_type(buffer.dtype), shift))
            self._block(frame, tiles.body)
            if not is_brief(tiles, target().poll_work):  # or else the caller's poll will do
                self._poll(frame, tiles.body)
        frame.tile = None
        self._block(frame, tiles.after)
