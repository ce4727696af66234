"""Small native functions between compiled code and the MPI library, written when first needed.

Compiled code passes its pointers first and its values last, and MPI wants them mixed. The adapters
also hide what differs between libraries: the size of a handle, the layout of a status and the
values of the wildcards. Each handle is read at the call, from the mpi4py object that holds it, so
a communicator that has been freed is an error and not a dangling pointer.
"""

from __future__ import annotations

import ctypes
from enum import IntEnum
from functools import cache

import numpy as np

from ferrule.backends.cpu.native import link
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
from ferrule.mpi.library import MPI, derivative_tags


class Failure(IntEnum):
    """What an adapter returns for a problem of its own. MPI's error codes are positive."""

    TOO_LARGE = -1
    TOO_SHORT = -2
    SIZES_DIFFER = -3
    UNMATCHED = -4


# The arguments of each collective, in MPI's order.
_COLLECTIVES = {
    "Allreduce": "operand result count type op comm",
    "Scan": "operand result count type op comm",
    "Reduce_scatter_block": "operand result count type op comm",
    "Reduce": "operand result count type op root comm",
    "Allgather": "operand count type result count type comm",
    "Alltoall": "operand count type result count type comm",
    "Gather": "operand count type result count type root comm",
    "Scatter": "operand count type result count type root comm",
    "Bcast": "result count type root comm",
}
_OTHERS = (
    "Barrier",
    "Isend",
    "Recv",
    "Wait",
    "Probe",
    "Iprobe",
    "Get_count",
    "Status_set_elements",
)
_HANDLES = {"ferrule_int64": MPI.INT64_T, "ferrule_max": MPI.MAX}
_LARGEST_COUNT = 2**31 - 1


def address(name: str) -> int:
    """Of the adapter for a collective such as "Allreduce", for "Barrier", or for "Exchange"."""
    return _library().address(f"ferrule_{name}")


@cache
def _library() -> link.Library:
    module = Module()
    for name in _COLLECTIVES:
        _write_collective(module, name)
    _write_barrier(module)
    _write_exchange(module)
    # Looking through mpi4py's own extension finds whichever library that is linked with.
    mpi = ctypes.CDLL(MPI.__file__)
    imports = {
        f"MPI_{name}": ctypes.cast(getattr(mpi, f"MPI_{name}"), ctypes.c_void_p).value or 0
        for name in (*_COLLECTIVES, *_OTHERS)
    }
    for name, holder in _HANDLES.items():
        module.declare(f"@{name} = external global i8")
        imports[name] = MPI._addressof(holder)
    return link.load(link.compile_object(module.text()), imports, list(module.functions))


def _int(number: int) -> Value:
    return constant(int(number), I32)


def _handle(f: Function, holder: Value) -> Value:
    """An `int` in MPICH, and a pointer in Open MPI."""
    return f.load(holder, Type(f"i{8 * MPI._sizeof(MPI.Comm)}"))


def _is(f: Function, value: Value, number: int) -> Value:
    return f.compare("icmp eq", value, constant(number, value.type))


def _fail_if(f: Function, condition: Value, code: Value) -> None:
    with f.when(condition, rare=True):
        f.ret(code)


def _call(f: Function, name: str, *arguments: Value) -> None:
    """Call MPI, and return its error code if it gives one."""
    code = f.call(f"MPI_{name}", I32, *arguments)
    _fail_if(f, f.compare("icmp ne", code, _int(0)), code)


def _count(f: Function, count: Value) -> Value:
    too_large = f.compare("icmp sgt", count, constant(_LARGEST_COUNT, I64))
    _fail_if(f, too_large, _int(Failure.TOO_LARGE))
    return f.cast("trunc", count, "i32")


def _write_barrier(module: Module) -> None:
    f = module.function("ferrule_Barrier", "i32", [PTR], internal=False)
    f.ret(f.call("MPI_Barrier", I32, _handle(f, f.parameters[0])))


def _write_collective(module: Module, name: str) -> None:
    """`(operand*, result*, comm*, type*, op*, count, root)`; `count` is that of one rank's part."""
    f = module.function(f"ferrule_{name}", "i32", [PTR] * 5 + [I64, I32], internal=False)
    operand, result, comm, type, op, count, root = f.parameters
    named = {"operand": operand, "result": result, "root": root}
    named |= {"comm": _handle(f, comm), "type": _handle(f, type), "op": _handle(f, op)}
    if name in ("Bcast", "Scatter"):
        _require_equal_counts(f, count, named["comm"])
    named["count"] = _count(f, count)
    f.ret(f.call(f"MPI_{name}", I32, *(named[key] for key in _COLLECTIVES[name].split())))


def _require_equal_counts(f: Function, count: Value, comm: Value) -> None:
    """Where data only flows from the root, MPI need not notice that there is too little of it."""
    own, largest = f.alloca(I64, 2), f.alloca(I64, 2)
    f.store(count, own)
    f.store(f.binary("sub", constant(0, I64), count), f.offset(own, "i64", 1))
    type, op = (_handle(f, Value(f"@{name}", PTR)) for name in _HANDLES)
    _call(f, "Allreduce", own, largest, _int(2), type, op, comm)
    spread = f.binary("add", f.load(largest, I64), f.load(f.offset(largest, "i64", 1), I64))
    _fail_if(f, f.compare("icmp ne", spread, constant(0, I64)), _int(Failure.SIZES_DIFFER))


def _status_field(f: Function, status: Value, name: str) -> Value:
    """`source` or `tag`, whose place is found by setting it in a status of mpi4py's."""
    sample, marker = MPI.Status(), 12345
    setattr(sample, name, marker)
    words = np.frombuffer(ctypes.string_at(MPI._addressof(sample), MPI._sizeof(sample)), np.int32)
    return f.load(f.offset(status, "i32", words.tolist().index(marker)), I32)


def _write_exchange(module: Module) -> None:
    """Send one message and receive another, either of which may be absent.

    A route is `(dest, sendtag, source, recvtag)`, and `matched` is `route` with its wildcards
    filled in. `shift` is added to the tags on the wire. `status` may be null; it is told of
    `shown_count` elements, which leaves out any tangents that travel with the values.
    """
    parameters = [PTR] * 8 + [I64] * 4 + [I32] * 4
    f = module.function("ferrule_Exchange", "i32", parameters, internal=False)
    route, outgoing, matched, incoming, users_status = f.parameters[:5]
    comm, send_type, type = (_handle(f, holder) for holder in f.parameters[5:8])
    send_count, count, shown_count = (_count(f, count) for count in f.parameters[8:11])
    incoming_bytes, sends, receives, shift, peers = f.parameters[11:]
    dest, sendtag, source, tag = (f.load(f.offset(route, "i32", n), I32) for n in range(4))
    _copy(f, matched, route, 16)
    dest = f.select(_is(f, sends, 0), _int(MPI.PROC_NULL), dest)
    source = f.select(_is(f, receives, 0), _int(MPI.PROC_NULL), source)
    sendtag = f.select(_is(f, dest, MPI.PROC_NULL), _int(0), sendtag)
    unmatched = f.binary("or", _is(f, dest, MPI.ANY_SOURCE), _is(f, sendtag, MPI.ANY_TAG))
    _fail_if(f, unmatched, _int(Failure.UNMATCHED))

    request, found = f.alloca(I64), f.alloca(I32)
    status, send_status = (f.alloca(I64, MPI._sizeof(MPI.Status) // 8 + 1) for _ in range(2))
    sendtag = f.binary("add", sendtag, shift)
    _call(f, "Isend", outgoing, send_count, send_type, dest, sendtag, comm, request)
    source = _sender(
        f, source, f.binary("and", _is(f, tag, MPI.ANY_TAG), _is(f, shift, 0)), peers, comm, status
    )
    tag = f.select(_is(f, tag, MPI.ANY_TAG), tag, f.binary("add", tag, shift))
    code = f.call("MPI_Recv", I32, incoming, count, type, source, tag, comm, status)
    _call(f, "Wait", request, send_status)  # even after an error: MPI may still read `outgoing`
    _fail_if(f, f.compare("icmp ne", code, _int(0)), code)

    with f.when(_is(f, source, MPI.PROC_NULL)):
        f.call("memset", PTR, incoming, _int(0), incoming_bytes)
    with f.when(f.compare("icmp ne", source, _int(MPI.PROC_NULL))):
        _call(f, "Get_count", status, type, found)
        _fail_if(f, f.compare("icmp ne", f.load(found, I32), count), _int(Failure.TOO_SHORT))
        f.store(_status_field(f, status, "source"), f.offset(matched, "i32", 2))
        users_tag = f.binary("sub", _status_field(f, status, "tag"), shift)
        f.store(users_tag, f.offset(matched, "i32", 3))
        with f.when(f.compare("icmp ne", shown_count, count)):
            _call(f, "Status_set_elements", status, type, shown_count)
    with f.when(f.compare("icmp ne", users_status, constant(0, PTR))):
        _copy(f, users_status, status, MPI._sizeof(MPI.Status))
    f.ret(_int(0))


def _copy(f: Function, target: Value, source: Value, size: int) -> None:
    f.store(f.load(source, Type(I8.scalar, size)), target)


def _sender(
    f: Function, source: Value, any_tag: Value, peers: Value, comm: Value, status: Value
) -> Value:
    """`source`; or if anyone and any tag will do, a rank whose next message is no derivative."""
    chosen, flag = f.alloca(I32), f.alloca(I32)
    f.store(source, chosen)

    def is_users() -> Value:
        return f.compare("icmp slt", _status_field(f, status, "tag"), _int(derivative_tags()))

    with f.when(f.binary("and", _is(f, source, MPI.ANY_SOURCE), any_tag)):
        _call(f, "Probe", source, _int(MPI.ANY_TAG), comm, status)
        with f.loop() as done:
            f.leave_if(is_users(), done)
            # A derivative stays at the head of the queue, so each rank is asked in turn.
            with f.count(0, f.cast("sext", peers, "i64")) as rank:
                _call(
                    f, "Iprobe", f.cast("trunc", rank, "i32"), _int(MPI.ANY_TAG), comm, flag, status
                )
                with f.when(f.compare("icmp ne", f.load(flag, I32), _int(0))):
                    f.leave_if(is_users(), done)
            _call(f, "Probe", source, _int(MPI.ANY_TAG), comm, status)
        f.store(_status_field(f, status, "source"), chosen)
    return f.load(chosen, I32)
