"""Reading the time in machine code."""

from __future__ import annotations

import sys
import time

from ferrule.backends.llvm.builder import I32, I64, Function, Value, constant
from ferrule.backends.llvm.target import target

# Apple's CLOCK_MONOTONIC counts whole microseconds. Windows has one clock, under any number.
_FINE: int = getattr(time, "CLOCK_UPTIME_RAW", getattr(time, "CLOCK_MONOTONIC", 0))
# Linux has one that moves only every few milliseconds, and takes a fifth of the time to read.
COARSE = 6 if sys.platform == "linux" else _FINE


def ticks(f: Function) -> Value:
    """The cheapest fine clock there is, in a unit of its own."""
    if target().processor.triple.startswith("x86_64"):
        return f.call("llvm.readcyclecounter", I64)
    return nanoseconds(f)


def nanoseconds(f: Function, clock: int = _FINE) -> Value:
    timespec = f.alloca(I64, 2)
    f.call("clock_gettime", I32, constant(clock, I32), timespec)
    whole_seconds = f.binary("mul", f.load(timespec, I64), constant(10**9, I64))
    return f.binary("add", whole_seconds, f.load(f.offset(timespec, "i64", 1), I64))
