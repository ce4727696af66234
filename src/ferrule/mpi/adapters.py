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

from ferrule.extend import llvm
from ferrule.extend.llvm import I32, I64, PTR, Function, Module, Type, Value, constant
from ferrule.mpi.library import MPI, derivative_tags


class Failure(IntEnum):
    """What an adapter returns for a problem of its own. MPI's error codes are positive."""

    TOO_MANY = -1
    TOO_SHORT = -2
    CALLS_DIFFER = -3
    UNMATCHED = -4
    TOO_LONG = -5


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
_HANDLES = {"ferrule_double": MPI.DOUBLE, "ferrule_sum": MPI.SUM, "ferrule_byte": MPI.BYTE}
_HANDLE = Type(f"i{8 * MPI._sizeof(MPI.Comm)}")  # an int in MPICH, and a pointer in Open MPI
_LARGEST_COUNT = 2**31 - 1

_DOUBLE = Type("double")
# A call's description is compared in digits so small that sums of their squares stay exact.
_DIGITS, _DIGIT_BITS = 5, 13
# A sum of this many float64 travels with that comparison, and needs no message of its own.
_MOST_CARRIED = 9


def address(name: str) -> int:
    """Of the adapter for a collective such as "Allreduce", for "Barrier", or for "Exchange"."""
    return _library().address(f"ferrule_{name}")


@cache
def _library() -> llvm.Library:
    module = Module()
    _write_agreement(module)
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
    exports = [f"ferrule_{name}" for name in (*_COLLECTIVES, "Barrier", "Exchange")]
    return llvm.load(module, exports, imports)


def _int(number: int) -> Value:
    return constant(int(number), I32)


def _handle(f: Function, holder: Value) -> Value:
    return f.load(holder, _HANDLE)


def _is(f: Function, value: Value, number: int) -> Value:
    return f.compare("icmp eq", value, constant(number, value.type))


def _is_not(f: Function, value: Value, number: int) -> Value:
    return f.compare("icmp ne", value, constant(number, value.type))


def _fail_if(f: Function, condition: Value, code: Value) -> None:
    with f.when(condition, rare=True):
        f.ret(code)


def _call(f: Function, name: str, *arguments: Value) -> None:
    """Call MPI, and return its error code if it gives one."""
    code = f.call(f"MPI_{name}", I32, *arguments)
    _fail_if(f, _is_not(f, code, 0), code)


def _count(f: Function, count: Value) -> Value:
    too_large = f.compare("icmp sgt", count, constant(_LARGEST_COUNT, I64))
    _fail_if(f, too_large, _int(Failure.TOO_MANY))
    return f.cast("trunc", count, "i32")


def _write_barrier(module: Module) -> None:
    f = module.function("ferrule_Barrier", "i32", [PTR], internal=False)
    f.ret(f.call("MPI_Barrier", I32, _handle(f, f.parameters[0])))


def _write_collective(module: Module, name: str) -> None:
    """`(operand*, result*, comm*, type*, op*, count, purpose, root)`.

    `count` is that of one rank's part. `purpose` stands for all else that the ranks must agree on.
    """
    f = module.function(f"ferrule_{name}", "i32", [PTR] * 5 + [I64, I64, I32], internal=False)
    operand, result, comm, type, op, count, purpose, root = f.parameters
    named = {"operand": operand, "result": result, "root": root}
    named |= {"comm": _handle(f, comm), "type": _handle(f, type), "op": _handle(f, op)}
    description = f.binary("xor", count, f.binary("shl", purpose, constant(32, I64)))
    is_carried = f.compare("icmp sle", count, constant(_MOST_CARRIED, I64))
    for key, handle in zip(("type", "op"), _sum_of_doubles(f), strict=True):
        is_carried = f.binary("and", is_carried, f.compare("icmp eq", named[key], handle))
    if name == "Allreduce":
        with f.when(is_carried):
            f.ret(f.call("agree", I32, description, named["comm"], operand, result, count))
    code = f.call("agree", I32, description, named["comm"], operand, result, constant(0, I64))
    _fail_if(f, _is_not(f, code, 0), code)
    named["count"] = _count(f, count)
    f.ret(f.call(f"MPI_{name}", I32, *(named[key] for key in _COLLECTIVES[name].split())))


def _sum_of_doubles(f: Function) -> list[Value]:
    return [_handle(f, Value(name, PTR)) for name in ("@ferrule_double", "@ferrule_sum")]


def _write_agreement(module: Module) -> None:
    """Fail on every rank unless all give one `description`; else sum `count` doubles on the way.

    Left to itself, MPI hangs or leaves data unwritten. A rank whose digits `d` have the sums
    `ranks * d`, and whose `d . d` has the sum `ranks * d . d`, knows that their variance is zero.
    """
    f = module.function("agree", "i32", [I64, _HANDLE, PTR, PTR, I64])
    description, comm, operand, result, count = f.parameters
    digits, squares = [], constant(0, I64)
    for n in range(_DIGITS):
        shifted = f.binary("lshr", description, constant(n * _DIGIT_BITS, I64))
        digits.append(digit := f.binary("and", shifted, constant(2**_DIGIT_BITS - 1, I64)))
        squares = f.binary("add", squares, f.binary("mul", digit, digit))
    header = [f.cast("sitofp", x, "double") for x in (constant(1, I64), squares, *digits)]
    length = len(header) + _MOST_CARRIED
    own, sums = f.alloca(_DOUBLE, length), f.alloca(_DOUBLE, length)
    for n, number in enumerate(header + [constant(0, _DOUBLE)] * _MOST_CARRIED):
        f.store(number, f.offset(own, "double", n))
    size = f.binary("mul", count, constant(8, I64))
    f.call("memcpy", PTR, f.offset(own, "double", len(header)), operand, size)
    _call(f, "Allreduce", own, sums, _int(length), *_sum_of_doubles(f), comm)
    ranks = f.load(sums, _DOUBLE)
    for n, number in enumerate(header):
        found = f.load(f.offset(sums, "double", n), _DOUBLE)
        differs = f.compare("fcmp une", found, f.binary("fmul", ranks, number))
        _fail_if(f, differs, _int(Failure.CALLS_DIFFER))
    f.call("memcpy", PTR, result, f.offset(sums, "double", len(header)), size)
    f.ret(_int(0))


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

    request = f.alloca(I64)
    status, send_status = (f.alloca(I64, MPI._sizeof(MPI.Status) // 8 + 1) for _ in range(2))
    _call(
        f,
        "Isend",
        outgoing,
        send_count,
        send_type,
        dest,
        f.binary("add", sendtag, shift),
        comm,
        request,
    )
    code = f.call(
        _write_receive(module),
        I32,
        incoming,
        incoming_bytes,
        count,
        type,
        source,
        tag,
        shift,
        peers,
        comm,
        status,
    )
    _call(f, "Wait", request, send_status)  # even after an error: MPI may still read `outgoing`
    _fail_if(f, _is_not(f, code, 0), code)

    with f.when(_is_not(f, source, MPI.PROC_NULL)):
        f.store(_status_field(f, status, "source"), f.offset(matched, "i32", 2))
        users_tag = f.binary("sub", _status_field(f, status, "tag"), shift)
        f.store(users_tag, f.offset(matched, "i32", 3))
        with f.when(f.compare("icmp ne", shown_count, count)):
            _call(f, "Status_set_elements", status, type, shown_count)
    with f.when(_is_not(f, users_status, 0)):
        _copy(f, users_status, status, MPI._sizeof(MPI.Status))
    f.ret(_int(0))


def _copy(f: Function, target: Value, source: Value, size: int) -> None:
    f.store(f.load(source, Type("i8", size)), target)


def _write_receive(module: Module) -> str:
    """The size is checked first, since MPICH aborts on a message that ends within an element."""
    f = module.function("receive", "i32", [PTR, I64, I32, _HANDLE, *[I32] * 4, _HANDLE, PTR])
    target, target_bytes, count, type, source, tag, shift, peers, comm, status = f.parameters
    any_tag, found = _is(f, tag, MPI.ANY_TAG), f.alloca(I32)
    _call(f, "Probe", source, f.select(any_tag, tag, f.binary("add", tag, shift)), comm, status)
    with f.when(_is(f, source, MPI.PROC_NULL)):
        f.call("memset", PTR, target, _int(0), target_bytes)
        f.ret(_int(0))
    from_anyone = f.binary("and", _is(f, source, MPI.ANY_SOURCE), any_tag)
    with f.when(f.binary("and", from_anyone, _is(f, shift, 0))):
        _pass_over_derivatives(f, peers, comm, status)

    source, tag = (_status_field(f, status, name) for name in ("source", "tag"))
    _call(f, "Get_count", status, type, found)
    with f.when(f.compare("icmp ne", f.load(found, I32), count), rare=True):
        # The message is taken all the same, so that its sender can go on.
        byte = _handle(f, Value("@ferrule_byte", PTR))
        _call(f, "Get_count", status, byte, found)
        size = f.cast("sext", f.load(found, I32), "i64")
        spare = f.call("malloc", PTR, f.binary("add", size, constant(1, I64)))
        f.call("MPI_Recv", I32, spare, f.load(found, I32), byte, source, tag, comm, status)
        f.call("free", None, spare)
        shorter = f.compare("icmp ult", size, target_bytes)
        f.ret(f.select(shorter, _int(Failure.TOO_SHORT), _int(Failure.TOO_LONG)))
    f.ret(f.call("MPI_Recv", I32, target, count, type, source, tag, comm, status))
    return f.name


def _pass_over_derivatives(f: Function, peers: Value, comm: Value, status: Value) -> None:
    """Leave in `status` a pending message that is no derivative, given one that may be."""
    flag, any_tag = f.alloca(I32), _int(MPI.ANY_TAG)

    def is_users() -> Value:
        return f.compare("icmp slt", _status_field(f, status, "tag"), _int(derivative_tags()))

    with f.loop() as done:
        f.leave_if(is_users(), done)
        # A derivative stays at the head of the queue, so each rank is asked in turn.
        with f.count(0, f.cast("sext", peers, "i64")) as rank:
            _call(f, "Iprobe", f.cast("trunc", rank, "i32"), any_tag, comm, flag, status)
            with f.when(_is_not(f, f.load(flag, I32), 0)):
                f.leave_if(is_users(), done)
        _call(f, "Probe", _int(MPI.ANY_SOURCE), any_tag, comm, status)
