"""Whether to share a small loop among threads, decided by timing it both ways as it runs.

What a handoff costs depends on where the system has put the threads, and on what else runs. Much
of it falls on the code nearby, which finds its data in another core's cache. So whole steps of the
enclosing loop are timed, or whole calls. Either way the same chunks run, with the same results.

    void ferrule_took(ptr record, i64 nanoseconds)

counts one step. A record starts as zeros, and its first word says whether to run the next step
alone. Callers on several threads may overwrite each other's counts, which only spoils a guess.
"""

from __future__ import annotations

import enum

from ferrule.backends.llvm.builder import I64, PTR, Function, Module, Value, constant

# Steps are timed in rounds that outlast waking a thread. A way is judged by the better of its last
# two rounds, since the first is cold and any may be interrupted.
_ROUND_NANOSECONDS = 150_000
# Each trial that fails makes the wait for the next longer, up to 2**7 of its rounds.
_MOST_DOUBLINGS = 7
_LONG_NANOSECONDS = 5_000_000


class _Field(enum.IntEnum):
    ALONE = 0
    ON_TRIAL = 1
    STEPS = 2  # in this round
    SPENT = 3  # in this round
    LAST = 4  # the time of a step in the previous round
    ROUNDS = 5  # since the way last changed or won
    ELAPSED = 6  # in those rounds
    WAIT = 7  # from the end of a trial to the next
    TO_BEAT = 8
    DOUBLINGS = 9


RECORD_WORDS = len(_Field)


def runs_alone(f: Function, record: Value) -> Value:
    return f.compare("icmp ne", _read(f, record), _word(0))


def define_took(module: Module) -> None:
    f = module.function("ferrule_took", "void", [PTR, I64], internal=False)
    record, nanoseconds = f.parameters
    old = {field: _read(f, f.offset(record, "i64", int(field))) for field in _Field}
    done = f.new_label()

    def write(**fields: Value) -> None:
        for name, value in fields.items():
            place = f.offset(record, "i64", int(_Field[name]))
            f.do(f"store atomic {value}, {place} monotonic, align 8")

    def is_below(a: Value, b: Value) -> Value:
        return f.compare("icmp slt", a, b)

    steps = f.binary("add", old[_Field.STEPS], _word(1))
    spent = f.binary("add", old[_Field.SPENT], nanoseconds)
    write(STEPS=steps, SPENT=spent)
    f.leave_if(is_below(spent, _word(_ROUND_NANOSECONDS)), done)

    each = f.binary("udiv", spent, steps)
    rounds = f.binary("add", old[_Field.ROUNDS], _word(1))
    elapsed = f.binary("add", old[_Field.ELAPSED], spent)
    write(STEPS=_word(0), SPENT=_word(0), LAST=each, ROUNDS=rounds, ELAPSED=elapsed)
    f.leave_if(is_below(rounds, _word(2)), done)
    f.leave_if(is_below(elapsed, old[_Field.WAIT]), done)

    best = f.intrinsic("smin", each, old[_Field.LAST])
    other_way = f.binary("xor", old[_Field.ALONE], _word(1))
    write(ROUNDS=_word(0), ELAPSED=_word(0))
    with f.when(is_below(old[_Field.ON_TRIAL], _word(1))):
        # In a long step, brief tiles are too small a part to measure.
        with f.when(is_below(_word(_LONG_NANOSECONDS), best)):
            write(ALONE=_word(0))
            f.jump(done)
        write(ON_TRIAL=_word(1), ALONE=other_way, TO_BEAT=best, WAIT=_word(0))
        f.jump(done)
    won = is_below(best, old[_Field.TO_BEAT])
    doubled = f.binary("add", old[_Field.DOUBLINGS], _word(2))
    doublings = f.select(won, _word(2), f.intrinsic("smin", doubled, _word(_MOST_DOUBLINGS)))
    write(
        ON_TRIAL=_word(0),
        ALONE=f.select(won, old[_Field.ALONE], other_way),
        DOUBLINGS=doublings,
        # An interrupted trial is no reason to wait longer, so its length is taken at its best.
        WAIT=f.binary("shl", f.intrinsic("smax", best, _word(_ROUND_NANOSECONDS)), doublings),
    )
    f.start(done)


def _word(number: int) -> Value:
    return constant(number, I64)


def _read(f: Function, pointer: Value) -> Value:
    return f.emit(f"load atomic i64, {pointer} monotonic, align 8", I64)
