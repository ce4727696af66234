"""Small native functions between compiled code and the MPI library, written when first needed.

Compiled code passes its pointers first and its values last, and MPI wants them mixed. The adapters
also hide what differs between libraries: the size of a handle, the layout of a status and the
values of the wildcards. Each handle is read at the call, from the mpi4py object that holds it, so
a communicator that has been freed is an error and not a dangling pointer.
"""

from __future__ import annotations

from ferrule.extend.llvm import I32, I64, PTR, Function, Module, Type, Value, constant
from ferrule.mpi.assembly import (
    HANDLE,
    Failure,
    Kind,
    all_of,
    as_count,
    checked_call,
    copy,
    equal,
    fail_if,
    handle,
    i32,
    new_status,
    status_field,
    unequal,
)
from ferrule.mpi.library import MPI, derivative_tags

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
EXPORTS = (*_COLLECTIVES, "Barrier", "Exchange")
IMPORTS = (
    *(*_COLLECTIVES, "Barrier", "Isend", "Recv", "Wait"),
    *("Probe", "Iprobe", "Get_count", "Status_set_elements"),
)

_DOUBLE = Type("double")
# A call's description is compared in digits so small that sums of their squares stay exact.
_DIGITS, _DIGIT_BITS = 5, 13
_HEADER = 2 + _DIGITS
# A sum of this many float64 travels with that comparison, and needs no message of its own.
_MOST_CARRIED = 9
AGREEMENT_LENGTH = _HEADER + _MOST_CARRIED


def write(module: Module) -> None:
    _write_agreement(module)
    for name in _COLLECTIVES:
        _write_collective(module, name)
    _write_barrier(module)
    _write_exchange(module)


def _write_barrier(module: Module) -> None:
    f = module.function("ferrule_Barrier", "i32", [PTR], internal=False)
    f.ret(f.call("MPI_Barrier", I32, handle(f, f.parameters[0])))


def _write_collective(module: Module, name: str) -> None:
    """`(operand*, result*, comm*, type*, op*, count, purpose, root)`.

    `count` is that of one rank's part. `purpose` stands for all else that the ranks must agree on.
    """
    f = module.function(f"ferrule_{name}", "i32", [PTR] * 5 + [I64, I64, I32], internal=False)
    operand, result, comm, type, op, count, purpose, root = f.parameters
    named = {"operand": operand, "result": result, "root": root}
    named |= {"comm": handle(f, comm), "type": handle(f, type), "op": handle(f, op)}
    call = description(f, count, purpose), named["comm"], operand, result
    if name == "Allreduce":
        with f.when(is_carried(f, count, named["type"], named["op"])):
            f.ret(f.call("agree", I32, *call, count))
    checked_call(f, "agree", *call, constant(0, I64))
    named["count"] = as_count(f, count)
    f.ret(f.call(f"MPI_{name}", I32, *(named[key] for key in _COLLECTIVES[name].split())))


def description(f: Function, count: Value, purpose: Value) -> Value:
    return f.binary("xor", count, f.binary("shl", purpose, constant(32, I64)))


def is_carried(f: Function, count: Value, type: Value, op: Value) -> Value:
    is_short = f.compare("icmp sle", count, constant(_MOST_CARRIED, I64))
    return all_of(f, is_short, equal(f, type, handle(f, "double")), equal(f, op, handle(f, "sum")))


def carried(f: Function, agreement: Value) -> Value:
    return f.offset(agreement, "double", _HEADER)


def agreement(f: Function, own: Value, sums: Value, comm: Value) -> list[Value]:
    """The arguments of the reduction that comes between `describe` and `compare`."""
    return [own, sums, i32(AGREEMENT_LENGTH), handle(f, "double"), handle(f, "sum"), comm]


def _write_agreement(module: Module) -> None:
    """`agree` fails on every rank unless all give one description; else it sums `count` doubles.

    Left to itself, MPI hangs or leaves data unwritten. A rank whose digits `d` have the sums
    `ranks * d`, and whose `d . d` has the sum `ranks * d . d`, knows that their variance is zero.
    """
    f = module.function("describe", "void", [PTR, I64, PTR, I64])
    own, described, operand, count = f.parameters
    digits, squares = [], constant(0, I64)
    for n in range(_DIGITS):
        shifted = f.binary("lshr", described, constant(n * _DIGIT_BITS, I64))
        digits.append(digit := f.binary("and", shifted, constant(2**_DIGIT_BITS - 1, I64)))
        squares = f.binary("add", squares, f.binary("mul", digit, digit))
    header = [f.cast("sitofp", x, "double") for x in (constant(1, I64), squares, *digits)]
    for n, number in enumerate(header + [constant(0, _DOUBLE)] * _MOST_CARRIED):
        f.store(number, f.offset(own, "double", n))
    f.call("memcpy", PTR, carried(f, own), operand, f.binary("mul", count, constant(8, I64)))
    f.ret()

    f = module.function("compare", "i32", [PTR, PTR])
    ranks = f.load(f.parameters[1], _DOUBLE)
    for n in range(_HEADER):
        number, found = (f.load(f.offset(x, "double", n), _DOUBLE) for x in f.parameters)
        differs = f.compare("fcmp une", found, f.binary("fmul", ranks, number))
        fail_if(f, differs, Failure.CALLS_DIFFER)
    f.ret(i32(0))

    f = module.function("agree", "i32", [I64, HANDLE, PTR, PTR, I64])
    described, comm, operand, result, count = f.parameters
    own, sums = (f.alloca(_DOUBLE, AGREEMENT_LENGTH) for _ in range(2))
    f.call("describe", None, own, described, operand, count)
    checked_call(f, "MPI_Allreduce", *agreement(f, own, sums, comm))
    checked_call(f, "compare", own, sums)
    f.call("memcpy", PTR, result, carried(f, sums), f.binary("mul", count, constant(8, I64)))
    f.ret(i32(0))


def _write_exchange(module: Module) -> None:
    """Send one message and receive another, either of which may be absent.

    A route is `(dest, sendtag, source, recvtag)`, and `matched` is `route` with its wildcards
    filled in. `shift` is added to the tags on the wire. `status` may be null; it is told of
    `shown_count` elements, which leaves out any tangents that travel with the values.
    """
    parameters = [PTR] * 8 + [I64] * 4 + [I32] * 6
    f = module.function("ferrule_Exchange", "i32", parameters, internal=False)
    route, outgoing, matched, incoming, users_status = f.parameters[:5]
    comm, send_type, type = (handle(f, holder) for holder in f.parameters[5:8])
    send_count, count, shown_count = (as_count(f, count) for count in f.parameters[8:11])
    incoming_bytes, sends, receives, shift, peers, sends_floats, gets_floats = f.parameters[11:]
    dest, sendtag, source, tag = (f.load(f.offset(route, "i32", n), I32) for n in range(4))
    copy(f, matched, route, 16)
    dest = f.select(equal(f, sends, 0), i32(MPI.PROC_NULL), dest)
    source = f.select(equal(f, receives, 0), i32(MPI.PROC_NULL), source)
    sendtag = f.select(equal(f, dest, MPI.PROC_NULL), i32(0), sendtag)
    unmatched = f.binary("or", equal(f, dest, MPI.ANY_SOURCE), equal(f, sendtag, MPI.ANY_TAG))
    fail_if(f, unmatched, Failure.UNMATCHED)

    request = f.alloca(I64)
    status, send_status = new_status(f), new_status(f)
    sendtag = f.binary("add", sendtag, shift)
    wanted = f.select(equal(f, tag, MPI.ANY_TAG), tag, f.binary("add", tag, shift))
    checked_call(f, "check_channel", comm, i32(Kind.SEND), dest, sendtag)
    checked_call(f, "check_channel", comm, i32(Kind.RECV), source, wanted)
    checked_call(f, "MPI_Isend", outgoing, send_count, send_type, dest, sendtag, comm, request)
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
    # Even after an error, since MPI may still read `outgoing`.
    checked_call(f, "MPI_Wait", request, send_status)
    fail_if(f, unequal(f, code, 0), code)

    blocking = constant(0, PTR)  # `request_adapters` says what overtaking is
    with f.when(unequal(f, sends_floats, 0)):
        f.call("overtake", None, blocking, comm, i32(Kind.SEND), dest, sendtag)
    with f.when(unequal(f, source, MPI.PROC_NULL)):
        sender, wire_tag = (status_field(f, status, name) for name in ("source", "tag"))
        f.store(sender, f.offset(matched, "i32", 2))
        f.store(f.binary("sub", wire_tag, shift), f.offset(matched, "i32", 3))
        with f.when(unequal(f, gets_floats, 0)):
            f.call("overtake", None, blocking, comm, i32(Kind.RECV), sender, wire_tag)
        with f.when(f.compare("icmp ne", shown_count, count)):
            checked_call(f, "MPI_Status_set_elements", status, type, shown_count)
    with f.when(unequal(f, users_status, 0)):
        copy(f, users_status, status, MPI._sizeof(MPI.Status))
    f.ret(i32(0))


def _write_receive(module: Module) -> str:
    """The size is checked first, since MPICH aborts on a message that ends within an element."""
    f = module.function("receive", "i32", [PTR, I64, I32, HANDLE, *[I32] * 4, HANDLE, PTR])
    target, target_bytes, count, type, source, tag, shift, peers, comm, status = f.parameters
    any_tag, found = equal(f, tag, MPI.ANY_TAG), f.alloca(I32)
    checked_call(
        f, "MPI_Probe", source, f.select(any_tag, tag, f.binary("add", tag, shift)), comm, status
    )
    with f.when(equal(f, source, MPI.PROC_NULL)):
        f.call("memset", PTR, target, i32(0), target_bytes)
        f.ret(i32(0))
    from_anyone = f.binary("and", equal(f, source, MPI.ANY_SOURCE), any_tag)
    with f.when(f.binary("and", from_anyone, equal(f, shift, 0))):
        _pass_over_derivatives(f, peers, comm, status)

    source, tag = (status_field(f, status, name) for name in ("source", "tag"))
    checked_call(f, "MPI_Get_count", status, type, found)
    with f.when(f.compare("icmp ne", f.load(found, I32), count), rare=True):
        # The message is taken all the same, so that its sender can go on.
        byte = handle(f, "byte")
        checked_call(f, "MPI_Get_count", status, byte, found)
        size = f.cast("sext", f.load(found, I32), "i64")
        spare = f.call("malloc", PTR, f.binary("add", size, constant(1, I64)))
        f.call("MPI_Recv", I32, spare, f.load(found, I32), byte, source, tag, comm, status)
        f.call("free", None, spare)
        shorter = f.compare("icmp ult", size, target_bytes)
        f.ret(f.select(shorter, i32(Failure.TOO_SHORT), i32(Failure.TOO_LONG)))
    f.ret(f.call("MPI_Recv", I32, target, count, type, source, tag, comm, status))
    return f.name


def _pass_over_derivatives(f: Function, peers: Value, comm: Value, status: Value) -> None:
    """Leave in `status` a pending message that is no derivative, given one that may be."""
    flag, any_tag = f.alloca(I32), i32(MPI.ANY_TAG)

    def is_users() -> Value:
        return f.compare("icmp slt", status_field(f, status, "tag"), i32(derivative_tags()))

    with f.loop() as done:
        f.leave_if(is_users(), done)
        # A derivative stays at the head of the queue, so each rank is asked in turn.
        with f.count(0, f.cast("sext", peers, "i64")) as rank:
            checked_call(f, "MPI_Iprobe", f.cast("trunc", rank, "i32"), any_tag, comm, flag, status)
            with f.when(unequal(f, f.load(flag, I32), 0)):
                f.leave_if(is_users(), done)
        checked_call(f, "MPI_Probe", i32(MPI.ANY_SOURCE), any_tag, comm, status)
