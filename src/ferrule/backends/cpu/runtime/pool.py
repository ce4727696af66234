"""The process's one pool of threads, written in LLVM IR so that users need no C compiler.

    void ferrule_parallel(ptr task, ptr frame, i64 chunks, ptr header)

calls `void task(ptr frame, i64 chunk, i64 thread)` once for each chunk, and returns when all are
done. No two threads that work on one call have the same `thread`, and the caller's is 0. While
the caller waits for the others, it polls for signals with the arena's `header`.

A call's team has a thread for each chunk, or else every thread. Only the team is woken, and each
member wakes two more. Each is dealt a contiguous share of the chunks, the same at every call, so
that their data stays in its cache. It takes chunks from the front of its own share, then from the
back of the others'. If no worker turns up, the caller takes every chunk.
A worker reads the task only once it holds a chunk, when the call cannot end without it. So one
that arrives late either finds nothing, or helps with whichever call is then under way.
"""

from __future__ import annotations

import contextlib
import ctypes
import signal
from collections.abc import Callable, Iterator

from ferrule.backends.cpu.emit.sharing import define_took
from ferrule.backends.llvm import cpython, link
from ferrule.backends.llvm.builder import I32, I64, PTR, Function, Module, Type, Value, constant
from ferrule.backends.llvm.clocks import nanoseconds
from ferrule.backends.llvm.target import target
from ferrule.system.loading import after_fork
from ferrule.system.threads import OWN_SIGNALS, thread_count

_SPIN_NANOSECONDS = 100_000
_POLLS_PER_ROUND = 64
_LOCK_ATTEMPTS = 256
_STACK_BYTES = 8 << 20

# A share is one word, so that one atomic exchange claims a chunk: its first chunk is in the low
# half, and its end in the high half.
_HALF_WORD = 32
_MAX_CHUNKS = (1 << _HALF_WORD) - 1

# Byte offsets into the pool's state, which starts as zeros. Fields that different threads write
# lie on different cache lines.
_LINE = 128
_COUNT = 0  # of threads, the caller included. Whoever loads the pool sets it.
_STOPPING = 8
_BUSY = _LINE // 2  # a call is under way
_STARTED = _BUSY + 8  # the workers exist
_CALLS = _BUSY + 16  # how many there have been
_TEAM = _LINE  # the threads of the latest call
_TASK = _LINE + 8
_FRAME = _LINE + 16
_UNFINISHED = 2 * _LINE  # chunks not yet reported done
_THREADS = 3 * _LINE
# And into each thread's part of it.
_SHARE = 0
_CALLED = 8  # the number of the latest call that it is wanted for
_HANDLE = 16
_EXISTS = 24
_ASLEEP = _LINE
_MUTEX = 2 * _LINE
_CONDITION = 3 * _LINE
_THREAD_BYTES = 4 * _LINE

_NULL = constant(0, PTR)
_EXPORTS = "ferrule_parallel", "ferrule_took"


def imports() -> dict[str, int]:
    """The symbols that `link.load` needs for code that uses the pool."""
    return {name: _library().address(name) for name in _EXPORTS}


def module_text(most_threads: int) -> str:
    module = Module()
    state = f"[{state_bytes(most_threads)} x i8] zeroinitializer"
    module.declare(f"@ferrule_pool = global {state}, align {_LINE}")
    _define_parallel(module)
    _define_stop(module)
    _define_wake(module)
    _define_work(module)
    _define_worker(module)
    define_took(module)
    return module.text()


def state_bytes(most_threads: int) -> int:
    return _THREADS + most_threads * _THREAD_BYTES


@link.once
def begin() -> Callable[[], link.ObjectCode]:
    """Start compiling the pool."""
    return link.begin(module_text(thread_count()), optimize=False)


@link.once
def _library() -> link.Library:
    """It is never unloaded, since workers run it until the process ends."""
    library = link.load(begin()(), cpython.imports(), [*_EXPORTS, "ferrule_pool"])
    state = library.address("ferrule_pool")

    def reset() -> None:
        ctypes.memset(state, 0, state_bytes(thread_count()))
        ctypes.c_int64.from_address(state + _COUNT).value = thread_count()

    reset()
    after_fork(reset)  # A child has no workers, so its first call is to start some.
    return library


# The caller


def _define_parallel(module: Module) -> None:
    f = module.function("ferrule_parallel", "void", [PTR, PTR, I64, PTR], internal=False)
    task, frame, chunks, header = f.parameters
    threads, alone = f.load(_field(_COUNT), I64), f.new_label()
    f.leave_if(f.compare("icmp slt", threads, _word(2)), alone)
    f.leave_if(f.compare("icmp slt", chunks, _word(2)), alone)
    f.leave_if(f.compare("icmp sgt", chunks, _word(_MAX_CHUNKS)), alone)
    was_busy = f.emit(f"atomicrmw xchg {_field(_BUSY)}, i64 1 acquire", I64)
    f.leave_if(_is_set(f, was_busy), alone)

    with f.when(_is_zero(f, f.load(_field(_STARTED), I64))):
        _start_workers(f, threads)
    f.store(task, _field(_TASK))
    f.store(frame, _field(_FRAME))
    _write(f, chunks, _field(_UNFINISHED))
    _deal_shares(f, chunks, f.intrinsic("smin", chunks, threads))
    f.do("fence seq_cst")
    f.call("work", None, _word(0))
    _await_chunks(f, header)
    _write(f, _word(0), _field(_BUSY))
    f.ret()

    f.start(alone)
    with f.count(0, chunks) as chunk:
        f.call(task, None, frame, chunk, _word(0))


def _start_workers(f: Function, threads: Value) -> None:
    """If the system refuses a thread, the others simply take its share."""
    attributes = f.alloca(I64, 16)
    f.call("pthread_attr_init", I32, attributes)
    f.call("pthread_attr_setstacksize", I32, attributes, _word(_STACK_BYTES))
    with _signals_blocked(f), f.count(1, threads) as thread:
        f.call("pthread_mutex_init", I32, _own(f, thread, _MUTEX), _NULL)
        f.call("pthread_cond_init", I32, _own(f, thread, _CONDITION), _NULL)
        argument = f.cast("inttoptr", thread, "ptr")
        handle = _own(f, thread, _HANDLE)
        error = f.call("pthread_create", I32, handle, attributes, Value("@worker", PTR), argument)
        f.store(f.cast("zext", _is_zero(f, error), "i64"), _own(f, thread, _EXISTS))
    f.call("pthread_attr_destroy", I32, attributes)
    f.store(_word(1), _field(_STARTED))


@contextlib.contextmanager
def _signals_blocked(f: Function) -> Iterator[None]:
    """A thread starts with the signal mask of the one that made it."""
    if not OWN_SIGNALS:
        yield
        return
    blocked, previous = f.alloca(I64, 16), f.alloca(I64, 16)
    f.call("sigfillset", I32, blocked)
    for number in OWN_SIGNALS:
        f.call("sigdelset", I32, blocked, constant(number, I32))
    f.call("pthread_sigmask", I32, constant(signal.SIG_SETMASK, I32), blocked, previous)
    yield
    f.call("pthread_sigmask", I32, constant(signal.SIG_SETMASK, I32), previous, _NULL)


def _deal_shares(f: Function, chunks: Value, team: Value) -> None:
    def boundary(thread: Value) -> Value:
        return f.binary("udiv", f.binary("mul", chunks, thread), team)

    call = f.binary("add", f.load(_field(_CALLS), I64), _word(1))
    f.store(call, _field(_CALLS))
    _write(f, team, _field(_TEAM))
    # From the last, so that a worker that sees the call finds those that it wakes called too.
    with f.count(0, team) as distance:
        following = f.binary("sub", team, distance)
        thread = f.binary("sub", following, _word(1))
        end = f.binary("shl", boundary(following), _word(_HALF_WORD))
        _write(f, f.binary("or", boundary(thread), end), _own(f, thread, _SHARE))
        _write(f, call, _own(f, thread, _CALLED))


def _await_chunks(f: Function, header: Value) -> None:
    pace = f.alloca(I64, 2)
    for word in range(2):
        f.store(_word(0), f.offset(pace, "i64", word))
    with f.loop() as finished:
        with f.count(0, _POLLS_PER_ROUND):
            f.leave_if(_is_zero(f, _read(f, _field(_UNFINISHED))), finished)
            _pause(f)
        # The worker that we wait for may be waiting for this core.
        f.call("sched_yield", I32)
        f.call("ferrule_poll", I64, header, pace)


def _define_stop(module: Module) -> None:
    """`ferrule_stop()` ends the workers, between calls. An exported library may be unloaded."""
    f = module.function("ferrule_stop", "void", [], internal=False)
    _write(f, _word(1), _field(_STOPPING), "seq_cst")
    with f.count(1, f.load(_field(_COUNT), I64)) as thread:
        exists = _is_set(f, f.load(_own(f, thread, _EXISTS), I64))
        with f.when(exists):
            f.call("pthread_mutex_lock", I32, _own(f, thread, _MUTEX))
            _write(f, _word(-1), _own(f, thread, _CALLED))
            f.call("pthread_mutex_unlock", I32, _own(f, thread, _MUTEX))
            f.call("pthread_cond_signal", I32, _own(f, thread, _CONDITION))
            f.call("pthread_join", I32, f.load(_own(f, thread, _HANDLE), I64), _NULL)


# Every thread


def _define_wake(module: Module) -> None:
    """`wake(thread)` passes through its mutex, so that a worker on its way to sleep has got there.

    If the holder has been descheduled we do not wait. It may then sleep through this call, but
    its flag stays up, so the next one wakes it.
    """
    f = module.function("wake", "void", [I64])
    (thread,) = f.parameters
    mutex, notify = _own(f, thread, _MUTEX), f.new_label()
    with f.count(0, _LOCK_ATTEMPTS):
        with f.when(_is_zero(f, f.call("pthread_mutex_trylock", I32, mutex))):
            _write(f, _word(0), _own(f, thread, _ASLEEP))
            f.call("pthread_mutex_unlock", I32, mutex)
            f.jump(notify)
        _pause(f)
    f.start(notify)
    f.call("pthread_cond_signal", I32, _own(f, thread, _CONDITION))


def _define_work(module: Module) -> None:
    """`work(thread)` runs chunks until there are none left to claim."""
    f = module.function("work", "void", [I64])
    (thread,) = f.parameters
    done, report = f.alloca(I64), f.new_label()
    f.store(_word(0), done)
    team = _wake_two_more(f, thread)
    with f.count(0, team) as distance:
        owner = f.binary("urem", f.binary("add", thread, distance), team)
        share, is_own = _own(f, owner, _SHARE), _is_zero(f, distance)
        with f.loop() as empty:
            chunk = _claim(f, share, is_own, empty)
            _wake_two_more(f, thread)  # a late worker may have joined a later call
            task, frame = f.load(_field(_TASK), PTR), f.load(_field(_FRAME), PTR)
            f.call(task, None, frame, chunk, thread)
            f.store(f.binary("add", f.load(done, I64), _word(1)), done)
        f.leave_if(f.compare("icmp eq", _read(f, _field(_UNFINISHED)), f.load(done, I64)), report)
    f.start(report)
    total = f.load(done, I64)
    with f.when(_is_set(f, total)):
        f.emit(f"atomicrmw sub {_field(_UNFINISHED)}, {total} acq_rel", I64)


def _wake_two_more(f: Function, thread: Value) -> Value:
    """Gives the size of the team."""
    team = _read(f, _field(_TEAM))
    child = f.binary("add", f.binary("shl", thread, _word(1)), _word(1))
    with f.count(child, f.intrinsic("smin", f.binary("add", child, _word(2)), team)) as other:
        is_asleep = _is_set(f, _read(f, _own(f, other, _ASLEEP)))
        with f.when(is_asleep):
            f.call("wake", None, other)
    return team


def _claim(f: Function, share: Value, from_front: Value, empty: str) -> Value:
    """Take one chunk from a share, or jump to `empty`."""
    with f.loop() as claimed:
        old = _read(f, share)
        first = f.binary("and", old, _word(_MAX_CHUNKS))
        end = f.binary("lshr", old, _word(_HALF_WORD))
        f.leave_if(f.compare("icmp eq", first, end), empty)
        new = f.binary("add", old, f.select(from_front, _word(1), _word(-1 << _HALF_WORD)))
        outcome = f.emit(f"cmpxchg {share}, {old}, {new} acq_rel acquire", Type("{i64, i1}"))
        found = f.emit(f"extractvalue {outcome}, 0", I64)
        f.leave_if(f.compare("icmp eq", found, old), claimed)
    return f.select(from_front, first, f.binary("sub", end, _word(1)))


# The workers


def _define_worker(module: Module) -> None:
    f = module.function("worker", "ptr", [PTR])
    thread = f.cast("ptrtoint", f.parameters[0], "i64")
    with f.loop():
        seen, called = _read(f, _own(f, thread, _CALLED)), f.new_label()
        with f.when(_is_set(f, _read(f, _field(_STOPPING)))):
            f.ret(_NULL)
        f.call("work", None, thread)
        _spin(f, thread, seen, called)
        _sleep(f, thread, seen)
        f.start(called)


def _spin(f: Function, thread: Value, seen: Value, called: str) -> None:
    """Jump to `called` if a new call comes soon."""
    deadline = f.binary("add", nanoseconds(f), _word(_SPIN_NANOSECONDS))
    with f.loop() as tired:
        with f.count(0, _POLLS_PER_ROUND):
            f.leave_if(f.compare("icmp ne", _read(f, _own(f, thread, _CALLED)), seen), called)
            _pause(f)
        f.leave_if(f.compare("icmp sgt", nanoseconds(f), deadline), tired)


def _sleep(f: Function, thread: Value, seen: Value) -> None:
    f.call("pthread_mutex_lock", I32, _own(f, thread, _MUTEX))
    with f.loop() as called:
        # The caller does these two the other way round, so one of us sees the other's write.
        _write(f, _word(1), _own(f, thread, _ASLEEP), "seq_cst")
        f.leave_if(f.compare("icmp ne", _read(f, _own(f, thread, _CALLED)), seen), called)
        f.call("pthread_cond_wait", I32, _own(f, thread, _CONDITION), _own(f, thread, _MUTEX))
    f.call("pthread_mutex_unlock", I32, _own(f, thread, _MUTEX))


# Vocabulary


def _word(number: int) -> Value:
    return constant(number, I64)


def _field(offset: int) -> Value:
    return Value(f"getelementptr (i8, ptr @ferrule_pool, i64 {offset})", PTR)


def _own(f: Function, thread: Value, offset: int) -> Value:
    return f.offset(_field(_THREADS + offset), "i8", f.binary("mul", thread, _word(_THREAD_BYTES)))


def _read(f: Function, pointer: Value) -> Value:
    return f.emit(f"load atomic i64, {pointer} seq_cst, align 8", I64)


def _write(f: Function, value: Value, pointer: Value, ordering: str = "release") -> None:
    f.do(f"store atomic {value}, {pointer} {ordering}, align 8")


def _is_zero(f: Function, value: Value) -> Value:
    return f.compare("icmp eq", value, constant(0, value.type))


def _is_set(f: Function, value: Value) -> Value:
    return f.compare("icmp ne", value, constant(0, value.type))


def _pause(f: Function) -> None:
    """Tell the processor that this is a waiting loop, so that it favours its other thread."""
    processor = target().processor
    if processor.triple.startswith("x86_64"):
        f.call("llvm.x86.sse2.pause", None)
    elif processor.is_arm:
        f.call("llvm.aarch64.hint", None, constant(1, I32))
