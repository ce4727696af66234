"""Emitting calls out of compiled code: to other machine code, and back to Python."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np

from ferrule.backends.cpu.emit.frame import Frame, record, stored_type
from ferrule.backends.cpu.ir import expressions as ex
from ferrule.backends.cpu.ir.statements import HostCall, NativeCall, Place
from ferrule.backends.llvm.builder import I32, I64, PTR, Type, Value, constant
from ferrule.backends.llvm.cpython import LEAST_ALLOWANCE
from ferrule.core.dims import Dim
from ferrule.primitives.native import LibraryFunction, Pointer, lanes_of

# The symbol of the Python function that takes every host call.
HOST_FUNCTION = "ferrule_host_function"


def _start_of(frame: Frame, place: Place) -> Value:
    base, scalar = frame.pointer(place.buffer), stored_type(place.buffer.dtype)
    return frame.function.offset(base, scalar, frame.index(place.offset))


def emit_host_call(frame: Frame, call: HostCall, number: int) -> None:
    """Python gets the number of the call, and then the address of each buffer."""
    f = frame.function
    words = [constant(number, I64), *map(frame.pointer, call.operands + call.results)]
    f.module.declare(f"@{HOST_FUNCTION} = external global i8")
    function, size = Value(f"@{HOST_FUNCTION}", PTR), constant(8 * len(words), I64)
    f.call("ferrule_call_python", None, frame.header, function, record(f, words), size)
    frame.poller.leave_if_stopped()


def emit_native_call(frame: Frame, call: NativeCall, failure: int) -> None:
    """An item that fails ends the routine with the status `failure`, and its own as the detail."""
    f = frame.function
    word = call.function if isinstance(call.function, LibraryFunction) else call.function.address
    target = f.cast("inttoptr", frame.from_table(word), "ptr")
    values = [_by_value(frame, value) for value in call.values]
    places, lanes = call.operands + call.results, lanes_of(call.function)
    with contextlib.ExitStack() as loops:
        for counter in call.counters:
            start, stop = frame.range_of(counter, call.tiled)
            frame.counters[counter] = loops.enter_context(f.count(start, stop, lanes))
        if lanes > 1:
            left = f.binary("sub", stop, frame.counters[counter])
            values.append(f.intrinsic("smin", left, constant(lanes, I64)))
            for buffer, offset in places:
                step = ex.linear_parts(offset)[0].get(counter, 0)
                values.append(frame.size(step * buffer.dtype.itemsize))
        pointers = [_start_of(frame, place) for place in places + call.scratch]
        status = f.call(target, I32, *pointers, *values)
        if isinstance(call.function, LibraryFunction):
            frame.poller.spend(constant(call.function.work * lanes, I64))
        else:
            with f.when(f.compare("icmp ne", status, constant(0, I32)), rare=True):
                frame.poller.fail(failure, f.cast("sext", status, "i64"))
            frame.poller.spend(constant(LEAST_ALLOWANCE, I64))  # nothing says what an item costs
    for counter in call.counters:
        del frame.counters[counter]


def _by_value(frame: Frame, value: Any) -> Value:
    f = frame.function
    if isinstance(value, Pointer):
        return f.cast("inttoptr", frame.from_table(value.address), "ptr")
    dtype, number = np.dtype(value[0]), value[1]
    # C passes anything narrower than an int as an int.
    scalar = "i32" if dtype.kind != "f" and dtype.itemsize < 4 else stored_type(dtype)
    if isinstance(number, Dim):
        return f.cast("trunc", frame.size(number), scalar)
    return constant(number, Type(scalar))
