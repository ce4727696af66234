"""What the native adapters are written with: MPI's handles, statuses and errors, in LLVM IR."""

from __future__ import annotations

import ctypes
from enum import IntEnum

import numpy as np

from ferrule.extend.llvm import I32, I64, PTR, Function, Type, Value, constant
from ferrule.mpi.library import MPI


class Failure(IntEnum):
    """What an adapter returns for a problem of its own. MPI's error codes are positive."""

    TOO_MANY = -1
    TOO_SHORT = -2
    CALLS_DIFFER = -3
    UNMATCHED = -4
    TOO_LONG = -5
    NO_MEMORY = -6
    NOT_STARTED = -7
    OVERTAKEN = -8
    STRAY = -9
    ANY_SOURCE = -10
    OTHER_THREAD = -11
    TWO_THREADS = -12
    ABANDONED = -13


class Kind(IntEnum):
    """Of a request."""

    SEND = 0
    RECV = 1
    ALLREDUCE = 2


HANDLE = Type(f"i{8 * MPI._sizeof(MPI.Comm)}")  # an int in MPICH, and a pointer in Open MPI
CONSTANTS = {"ferrule_double": MPI.DOUBLE, "ferrule_sum": MPI.SUM, "ferrule_byte": MPI.BYTE}
LARGEST_COUNT = 2**31 - 1


def i32(number: int) -> Value:
    return constant(int(number), I32)


def handle(f: Function, holder: Value | str) -> Value:
    """The handle in an object of mpi4py's, or in one of `CONSTANTS`."""
    return f.load(Value(f"@ferrule_{holder}", PTR) if isinstance(holder, str) else holder, HANDLE)


def _compare(f: Function, predicate: str, a: Value, b: Value | int) -> Value:
    return f.compare(predicate, a, b if isinstance(b, Value) else constant(int(b), a.type))


def equal(f: Function, a: Value, b: Value | int) -> Value:
    return _compare(f, "icmp eq", a, b)


def unequal(f: Function, a: Value, b: Value | int) -> Value:
    return _compare(f, "icmp ne", a, b)


def above(f: Function, a: Value, b: Value | int) -> Value:
    return _compare(f, "icmp sgt", a, b)


def all_of(f: Function, first: Value, *others: Value) -> Value:
    return f.binary("and", first, all_of(f, *others)) if others else first


def fail_if(f: Function, condition: Value, code: Value | Failure) -> None:
    with f.when(condition, rare=True):
        f.ret(code if isinstance(code, Value) else i32(code))


def checked_call(f: Function, name: str, *arguments: Value) -> None:
    """Call a function, and return its error code if it gives one."""
    code = f.call(name, I32, *arguments)
    fail_if(f, unequal(f, code, 0), code)


def as_count(f: Function, count: Value) -> Value:
    fail_if(f, above(f, count, LARGEST_COUNT), Failure.TOO_MANY)
    return f.cast("trunc", count, "i32")


def new_status(f: Function) -> Value:
    return f.alloca(I64, MPI._sizeof(MPI.Status) // 8 + 1)


def status_field(f: Function, status: Value, name: str) -> Value:
    """`source` or `tag`, whose place is found by setting it in a status of mpi4py's."""
    sample, marker = MPI.Status(), 12345
    setattr(sample, name, marker)
    words = np.frombuffer(ctypes.string_at(MPI._addressof(sample), MPI._sizeof(sample)), np.int32)
    return f.load(f.offset(status, "i32", words.tolist().index(marker)), I32)


def copy(f: Function, target: Value, source: Value, size: int) -> None:
    f.store(f.load(source, Type("i8", size)), target)
