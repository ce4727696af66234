"""The process's one pool of threads, written in LLVM IR so that users need no C compiler.

    void ferrule_parallel(ptr task, ptr frame, i64 chunks, ptr header)

calls `void task(ptr frame, i64 chunk, i64 thread)` once for each chunk, and returns when all are
done. No two threads that work on one call have the same `thread`, and the caller's is 0. While
the caller waits for the others, it polls for signals with the arena's `header`.

Each thread is dealt a contiguous share of the chunks, the same at every call, so that their data
stays in its cache. It takes chunks from the front of its own share, then from the back of the
others'. Workers never have to report for duty: if none turns up, the caller takes every chunk.
A worker reads the task only once it holds a chunk, when the call cannot end without it. So one
that arrives late either finds nothing, or helps with whichever call is then under way.
"""

from __future__ import annotations

import ctypes
import signal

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
_BUSY = 0  # a call is under way
_STARTED = 8  # the workers exist
_EPOCH = _LINE  # how many calls there have been
_TASK = _LINE + 8
_FRAME = _LINE + 16
_UNFINISHED = 2 * _LINE  # chunks not yet reported done
_ASLEEP = 3 * _LINE  # some worker may need waking
_MUTEX = 4 * _LINE
_CONDITION = 5 * _LINE
_SHARES = 6 * _LINE  # one line for each thread

_NULL = constant(0, PTR)


def imports() -> dict[str, int]:
    """The symbols that `link.load` needs for code that uses the pool."""
    return {"ferrule_parallel": _library().address("ferrule_parallel")}


def module_text() -> str:
    module, threads = Module(), thread_count()
    state = f"[{_state_bytes()} x i8] zeroinitializer"
    module.declare(f"@ferrule_pool = global {state}, align {_LINE}")
    _define_parallel(module, threads)
    _define_work(module, threads)
    _define_worker(module)
    return module.text()


def _state_bytes() -> int:
    return _SHARES + thread_count() * _LINE


@link.once
def _library() -> link.Library:
    """Compile the pool. It is never unloaded, since workers run it until the process ends."""
    code = link.compile_object(module_text(), optimize=False)
    library = link.load(code, cpython.imports(), ["ferrule_parallel", "ferrule_pool"])
    # A child has no workers. With its state cleared, its first call starts some.
    state = library.address("ferrule_pool")
    after_fork(lambda: ctypes.memset(state, 0, _state_bytes()))
    return library


# The caller


def _define_parallel(module: Module, threads: int) -> None:
    f = module.function("ferrule_parallel", "void", [PTR, PTR, I64, PTR], internal=False)
    task, frame, chunks, header = f.parameters
    alone = f.new_label()
    f.leave_if(f.compare("icmp slt", chunks, _word(2)), alone)
    f.leave_if(f.compare("icmp sgt", chunks, _word(_MAX_CHUNKS if threads > 1 else 0)), alone)
    was_busy = f.emit(f"atomicrmw xchg {_field(_BUSY)}, i64 1 acquire", I64)
    f.leave_if(_is_set(f, was_busy), alone)

    with f.when(_is_zero(f, f.load(_field(_STARTED), I64))):
        _start_workers(f, threads)
    f.store(task, _field(_TASK))
    f.store(frame, _field(_FRAME))
    _write(f, chunks, _field(_UNFINISHED))
    _deal_shares(f, chunks, threads)
    f.emit(f"atomicrmw add {_field(_EPOCH)}, i64 1 seq_cst", I64)
    with f.when(_is_set(f, _read(f, _field(_ASLEEP)))):
        _wake_workers(f)
    f.call("work", None, _word(0))
    _await_chunks(f, header)
    _write(f, _word(0), _field(_BUSY))
    f.ret()

    f.start(alone)
    with f.count(0, chunks) as chunk:
        f.call(task, None, frame, chunk, _word(0))


def _start_workers(f: Function, threads: int) -> None:
    """If the system refuses a thread, the others simply take its share."""
    f.call("pthread_mutex_init", I32, _field(_MUTEX), _NULL)
    f.call("pthread_cond_init", I32, _field(_CONDITION), _NULL)
    handle, attributes = f.alloca(I64), f.alloca(I64, 16)
    f.call("pthread_attr_init", I32, attributes)
    f.call("pthread_attr_setstacksize", I32, attributes, _word(_STACK_BYTES))
    # A thread starts with the signal mask of the one that made it.
    blocked, previous = f.alloca(I64, 16), f.alloca(I64, 16)
    f.call("sigfillset", I32, blocked)
    for number in OWN_SIGNALS:
        f.call("sigdelset", I32, blocked, constant(number, I32))
    f.call("pthread_sigmask", I32, constant(signal.SIG_SETMASK, I32), blocked, previous)
    with f.count(1, threads) as thread:
        argument = f.cast("inttoptr", thread, "ptr")
        f.call("pthread_create", I32, handle, attributes, Value("@worker", PTR), argument)
    f.call("pthread_sigmask", I32, constant(signal.SIG_SETMASK, I32), previous, _NULL)
    f.call("pthread_attr_destroy", I32, attributes)
    f.store(_word(1), _field(_STARTED))


def _deal_shares(f: Function, chunks: Value, threads: int) -> None:
    def boundary(thread: Value) -> Value:
        # Rounded up, so that the caller has a chunk however few there are.
        scaled = f.binary("add", f.binary("mul", chunks, thread), _word(threads - 1))
        return f.binary("udiv", scaled, _word(threads))

    with f.count(0, threads) as thread:
        end = f.binary("shl", boundary(f.binary("add", thread, _word(1))), _word(_HALF_WORD))
        _write(f, f.binary("or", boundary(thread), end), _share(f, thread))


def _wake_workers(f: Function) -> None:
    """Passing through the mutex ensures that a worker on its way to sleep has got there.

    If the holder has been descheduled we do not wait. It may then sleep through this call, but
    the flag stays up, so the next one wakes it.
    """
    broadcast = f.new_label()
    with f.count(0, _LOCK_ATTEMPTS):
        with f.when(_is_zero(f, f.call("pthread_mutex_trylock", I32, _field(_MUTEX)))):
            _write(f, _word(0), _field(_ASLEEP))
            f.call("pthread_mutex_unlock", I32, _field(_MUTEX))
            f.jump(broadcast)
        _pause(f)
    f.start(broadcast)
    f.call("pthread_cond_broadcast", I32, _field(_CONDITION))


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


# Every thread


def _define_work(module: Module, threads: int) -> None:
    """`work(thread)` runs chunks until there are none left to claim."""
    f = module.function("work", "void", [I64])
    (thread,) = f.parameters
    done, report = f.alloca(I64), f.new_label()
    f.store(_word(0), done)
    with f.count(0, threads) as distance:
        owner = f.binary("urem", f.binary("add", thread, distance), _word(threads))
        share, is_own = _share(f, owner), _is_zero(f, distance)
        with f.loop() as empty:
            chunk = _claim(f, share, is_own, empty)
            task, frame = f.load(_field(_TASK), PTR), f.load(_field(_FRAME), PTR)
            f.call(task, None, frame, chunk, thread)
            f.store(f.binary("add", f.load(done, I64), _word(1)), done)
        f.leave_if(f.compare("icmp eq", _read(f, _field(_UNFINISHED)), f.load(done, I64)), report)
    f.start(report)
    total = f.load(done, I64)
    with f.when(_is_set(f, total)):
        f.emit(f"atomicrmw sub {_field(_UNFINISHED)}, {total} acq_rel", I64)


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
        seen, called = _read(f, _field(_EPOCH)), f.new_label()
        f.call("work", None, thread)
        _spin(f, seen, called)
        _sleep(f, seen)
        f.start(called)


def _spin(f: Function, seen: Value, called: str) -> None:
    """Jump to `called` if a new call comes soon."""
    deadline = f.binary("add", nanoseconds(f), _word(_SPIN_NANOSECONDS))
    with f.loop() as tired:
        with f.count(0, _POLLS_PER_ROUND):
            f.leave_if(f.compare("icmp ne", _read(f, _field(_EPOCH)), seen), called)
            _pause(f)
        f.leave_if(f.compare("icmp sgt", nanoseconds(f), deadline), tired)


def _sleep(f: Function, seen: Value) -> None:
    f.call("pthread_mutex_lock", I32, _field(_MUTEX))
    with f.loop() as called:
        # The caller does these two the other way round, so one of us sees the other's write.
        _write(f, _word(1), _field(_ASLEEP), "seq_cst")
        f.leave_if(f.compare("icmp ne", _read(f, _field(_EPOCH)), seen), called)
        f.call("pthread_cond_wait", I32, _field(_CONDITION), _field(_MUTEX))
    f.call("pthread_mutex_unlock", I32, _field(_MUTEX))


# Vocabulary


def _word(number: int) -> Value:
    return constant(number, I64)


def _field(offset: int) -> Value:
    return Value(f"getelementptr (i8, ptr @ferrule_pool, i64 {offset})", PTR)


def _share(f: Function, thread: Value) -> Value:
    return f.offset(_field(_SHARES), "i8", f.binary("mul", thread, _word(_LINE)))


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
