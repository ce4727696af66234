"""The native functions that start a request and wait for it.

MPI never sees a program's own arrays. A request has a record on the heap, with a copy of what it
sends or room for what it receives, which only its wait frees. So the compiler may reuse the arrays,
and an error or Ctrl-C that skips the wait leaves MPI with memory that stays valid. Nothing
says whether the other end of such a request was started, so its channel takes no more messages.

The open records form a list, newest first, in which a *ticket* finds one. A *route* is
`(peer, tag, overtakers)`. The last counts the floating messages with the same peer and tag that
started later and finished sooner. A backward pass would mix up their derivatives.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ferrule.extend.llvm import I32, I64, PTR, Function, Module, Type, Value, constant
from ferrule.mpi import adapters
from ferrule.mpi.assembly import (
    HANDLE,
    LARGEST_COUNT,
    Failure,
    Kind,
    above,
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
from ferrule.mpi.library import MPI, derivative_tags, overruns_receives, reduces_in_pieces

EARLY_EXITS = "ferrule_early_exits"
EXPORTS = ("Ticket", "Start", "Wait")
IMPORTS = (
    *("Isend", "Irecv", "Iallreduce", "Wait", "Get_count", "Status_set_elements"),
    *("Type_create_hindexed", "Type_commit", "Type_free"),
)

# A record has a word for each of these, then an agreement's two halves, and then the message.
_FIELDS = {
    "next": PTR,
    "ticket": I64,
    "early_exits": I64,  # their count at the start
    "bytes": I64,
    "comm": HANDLE,
    "kind": I32,
    "peer": I32,
    "tag": I32,  # as it is on the wire
    "overtakers": I32,
    "type": HANDLE,
    "count": I32,
    "request": HANDLE,
    "agreement": HANDLE,
}
_OWN = len(_FIELDS)
_SUMS = _OWN + adapters.AGREEMENT_LENGTH
_MESSAGE = _SUMS + adapters.AGREEMENT_LENGTH
_SPARE_BYTES = 64  # after it, for two more elements with gaps before them
# A reduction has its operand, its result, and then a request for each piece.
_SHORTEST_PIECE, _MOST_PIECES = 2048, 80

_OPEN, _LOCK, _TICKETS = (Value(f"@{name}", PTR) for name in ("open_requests", "lock", "tickets"))
# So large that a multiple of one ticket, such as a mask's request has, is never another ticket.
_FIRST_TICKET = 2**44


def write(module: Module) -> None:
    module.declare(f"{_OPEN.text} = internal global ptr null")
    module.declare(f"{_LOCK.text} = internal global i32 0")
    module.declare(f"{_TICKETS.text} = internal global i64 {_FIRST_TICKET}")
    module.declare(f"@{EARLY_EXITS} = external global i64")
    f = module.function("ferrule_Ticket", "i32", [PTR], internal=False)
    f.store(f.emit(f"atomicrmw add {_TICKETS}, i64 1 monotonic", I64), f.parameters[0])
    f.ret(i32(0))
    _write_overtake(module)
    _write_channel_check(module)
    _write_list(module)
    _write_start(module)
    _write_post(module)
    _write_wait(module)
    _write_receipt(module)
    _write_sum(module)


def _place(f: Function, record: Value, field: str | int) -> Value:
    return f.offset(record, "i64", list(_FIELDS).index(field) if isinstance(field, str) else field)


def _read(f: Function, record: Value, field: str) -> Value:
    return f.load(_place(f, record, field), _FIELDS[field])


def _fill(f: Function, record: Value, **fields: Value) -> None:
    for field, value in fields.items():
        f.store(value, _place(f, record, field))


def _words(f: Function, route: Value) -> list[Value]:
    return [f.load(f.offset(route, "i32", n), I32) for n in range(3)]


@contextlib.contextmanager
def _locked(f: Function) -> Iterator[None]:
    with f.loop() as done:
        f.leave_if(equal(f, f.emit(f"atomicrmw xchg {_LOCK}, i32 1 acquire", I32), 0), done)
    yield
    f.do(f"store atomic i32 0, {_LOCK} release, align 4")


@contextlib.contextmanager
def _each_record(f: Function) -> Iterator[tuple[Value, Value, str]]:
    """The body gets a record, the link that points to it, and the label that ends the loop."""
    cursor = f.alloca(PTR)
    f.store(_OPEN, cursor)
    with _locked(f), f.loop() as done:
        link = f.load(cursor, PTR)
        record = f.load(link, PTR)
        f.leave_if(equal(f, record, 0), done)
        yield record, link, done
        f.store(_place(f, record, "next"), cursor)


def _write_overtake(module: Module) -> None:
    """Count a message that has finished in each open request that is older than `record`.

    `record` is null for a blocking message, than which all are older.
    """
    f = module.function("overtake", "void", [PTR, HANDLE, I32, I32, I32])
    record, comm, kind, peer, tag = f.parameters
    with f.when(equal(f, peer, MPI.PROC_NULL)):
        f.ret()
    passed = f.alloca(Type("i1"))
    f.store(equal(f, record, 0), passed)
    with _each_record(f) as (other, _, _):

        def fits(field: str, value: Value, wildcard: int) -> Value:
            theirs = _read(f, other, field)
            return f.binary("or", equal(f, theirs, value), equal(f, theirs, wildcard))

        is_older = f.load(passed, Type("i1"))
        alike = equal(f, _read(f, other, "comm"), comm), equal(f, _read(f, other, "kind"), kind)
        routes = fits("peer", peer, MPI.ANY_SOURCE), fits("tag", tag, MPI.ANY_TAG)
        with f.when(all_of(f, is_older, *alike, *routes)):
            _fill(f, other, overtakers=f.binary("add", _read(f, other, "overtakers"), i32(1)))
        f.store(f.binary("or", is_older, equal(f, other, record)), passed)
    f.ret()


def _early_exits(f: Function) -> Value:
    return f.load(Value(f"@{EARLY_EXITS}", PTR), I64)


def _write_channel_check(module: Module) -> None:
    """Fail if a request that could match the same message was open when a function ended early."""
    f = module.function("check_channel", "i32", [HANDLE, I32, I32, I32])
    comm, kind, peer, tag = f.parameters
    with f.when(equal(f, peer, MPI.PROC_NULL)):
        f.ret(i32(0))
    code = f.alloca(I32)
    f.store(i32(0), code)
    with _each_record(f) as (other, _, _):

        def overlaps(field: str, ours: Value, wildcard: int) -> Value:
            theirs = _read(f, other, field)
            is_wild = f.binary("or", equal(f, ours, wildcard), equal(f, theirs, wildcard))
            return f.binary("or", is_wild, equal(f, ours, theirs))

        with f.when(unequal(f, _read(f, other, "early_exits"), _early_exits(f)), rare=True):
            is_real = unequal(f, _read(f, other, "peer"), MPI.PROC_NULL)
            alike = equal(f, _read(f, other, "comm"), comm), equal(f, _read(f, other, "kind"), kind)
            tags = f.binary("or", equal(f, kind, Kind.ALLREDUCE), overlaps("tag", tag, MPI.ANY_TAG))
            with f.when(all_of(f, is_real, *alike, overlaps("peer", peer, MPI.ANY_SOURCE), tags)):
                f.store(i32(Failure.ABANDONED), code)
    f.ret(f.load(code, I32))


def _write_list(module: Module) -> None:
    """`find_request` gives a ticket's record or null. `free_request` takes one off the list."""
    f = module.function("find_request", "ptr", [I64])
    found = f.alloca(PTR)
    f.store(constant(0, PTR), found)
    with _each_record(f) as (record, _, done):
        is_it = equal(f, _read(f, record, "ticket"), f.parameters[0])
        with f.when(is_it):
            f.store(record, found)
            f.jump(done)
    f.ret(f.load(found, PTR))

    f = module.function("free_request", "void", [PTR])
    with _each_record(f) as (record, link, done), f.when(equal(f, record, f.parameters[0])):
        f.store(_read(f, record, "next"), link)
        f.jump(done)
    f.call("free", None, f.parameters[0])
    f.ret()


def _write_start(module: Module) -> None:
    """`shift` is added to the tag on the wire. `purpose` is as for a blocking collective."""
    f = module.function("ferrule_Start", "i32", [PTR] * 6 + [I64] * 3 + [I32] * 2, internal=False)
    ticket, route, outgoing = f.parameters[:3]
    comm, type, op = (handle(f, holder) for holder in f.parameters[3:6])
    count, size, purpose, kind, shift = f.parameters[6:]
    peer, tag, overtakers = _words(f, route)
    tag = f.select(equal(f, peer, MPI.PROC_NULL), i32(0), tag)
    any_source, any_tag = equal(f, peer, MPI.ANY_SOURCE), equal(f, tag, MPI.ANY_TAG)
    is_wild, reduces = f.binary("or", any_source, any_tag), equal(f, kind, Kind.ALLREDUCE)
    fail_if(f, all_of(f, equal(f, kind, Kind.SEND), is_wild), Failure.UNMATCHED)
    fail_if(f, all_of(f, any_source, unequal(f, shift, 0)), Failure.ANY_SOURCE)
    is_overtaken = unequal(f, overtakers, 0)
    fail_if(f, all_of(f, is_overtaken, unequal(f, kind, Kind.ALLREDUCE)), Failure.OVERTAKEN)
    # A reduction may be overtaken, if it is on every rank.
    purpose = f.binary("add", purpose, f.cast("sext", overtakers, "i64"))
    count = as_count(f, count)
    wire_tag = f.select(any_tag, tag, f.binary("add", tag, shift))
    checked_call(f, "check_channel", comm, kind, peer, wire_tag)

    both = f.binary("mul", _padded(f, size), constant(2, I64))
    room = f.select(reduces, f.binary("add", both, constant(8 * _MOST_PIECES, I64)), size)
    record = f.call(
        "malloc", PTR, f.binary("add", room, constant(8 * _MESSAGE + _SPARE_BYTES, I64))
    )
    fail_if(f, equal(f, record, 0), Failure.NO_MEMORY)
    with f.when(unequal(f, kind, Kind.RECV)):
        f.call("memcpy", PTR, _place(f, record, _MESSAGE), outgoing, size)
    _fill(f, record, ticket=f.load(ticket, I64), bytes=size, comm=comm, kind=kind, peer=peer)
    _fill(f, record, tag=wire_tag, overtakers=i32(0), type=type, count=count)
    _fill(f, record, early_exits=_early_exits(f))
    checked_call(f, "post", record, op, purpose)  # MPI may hold the record even if this fails
    with _locked(f):
        _fill(f, record, next=f.load(_OPEN, PTR))
        f.store(record, _OPEN)
    f.ret(i32(0))


def _write_post(module: Module) -> None:
    f = module.function("post", "i32", [PTR, HANDLE, I64])
    record, op, purpose = f.parameters
    names = "kind", "bytes", "count", "type", "peer", "tag", "comm"
    kind, size, count, type, peer, tag, comm = (_read(f, record, name) for name in names)
    message, request = _place(f, record, _MESSAGE), _place(f, record, "request")
    with f.when(equal(f, kind, Kind.SEND)):
        f.ret(f.call("MPI_Isend", I32, message, count, type, peer, tag, comm, request))
    with f.when(equal(f, kind, Kind.RECV)):
        # As bytes, since MPICH aborts on a message that ends within an element.
        is_huge = above(f, size, LARGEST_COUNT)
        units = f.select(is_huge, count, f.cast("trunc", size, "i32"))
        unit = f.select(is_huge, type, handle(f, "byte"))
        _fill(f, record, count=units, type=unit)
        if not overruns_receives():
            f.ret(f.call("MPI_Irecv", I32, message, units, unit, peer, tag, comm, request))
        else:
            layout = _with_gaps(f, units, unit, size)
            rest = i32(1), f.load(layout, HANDLE), peer, tag, comm, request
            checked_call(f, "MPI_Irecv", message, *rest)
            f.ret(f.call("MPI_Type_free", I32, layout))

    wide = f.cast("sext", count, "i64")
    is_carried = adapters.is_carried(f, wide, type, op)
    own, sums = _place(f, record, _OWN), _place(f, record, _SUMS)
    description = adapters.description(f, wide, purpose)
    f.call(
        "describe", None, own, description, message, f.select(is_carried, wide, constant(0, I64))
    )
    agreement = adapters.agreement(f, own, sums, comm)
    checked_call(f, "MPI_Iallreduce", *agreement, _place(f, record, "agreement"))
    with f.when(is_carried):
        _fill(f, record, count=i32(-1))
        f.ret(i32(0))
    with _each_piece(f, record) as (start, length, request):
        operand, total = (f.offset(x, "i8", start) for x in (message, _total(f, record)))
        padding = f.binary("sub", f.binary("add", start, length), size)
        with f.when(above(f, padding, 0)):
            f.call("memset", PTR, f.offset(message, "i8", size), i32(0), padding)
        elements = as_count(f, f.binary("udiv", length, f.binary("udiv", size, wide)))
        checked_call(f, "MPI_Iallreduce", operand, total, elements, type, op, comm, request)
    f.ret(i32(0))


def _quarter(f: Function, size: Value) -> Value:
    """Rounded down to whole elements of any dtype."""
    return f.binary("and", f.binary("lshr", size, constant(2, I64)), constant(-16, I64))


def _padded(f: Function, size: Value) -> Value:
    """Enough bytes for a reduction's pieces."""
    spare = f.binary("add", _quarter(f, size), constant(_SHORTEST_PIECE + 16, I64))
    return f.binary("and", f.binary("add", size, spare), constant(-16, I64))


def _total(f: Function, record: Value) -> Value:
    return f.offset(_place(f, record, _MESSAGE), "i8", _padded(f, _read(f, record, "bytes")))


@contextlib.contextmanager
def _each_piece(f: Function, record: Value) -> Iterator[tuple[Value, Value, Value]]:
    """The body gets the first byte of a piece of a reduction, its bytes, and its request's place.

    A start cannot wait to hear that the ranks agree on the size. Where MPI would overrun its own
    buffers if they do not, the n-th piece has one size whatever the whole has. Else there is one.
    """
    size, cursor, slot = _read(f, record, "bytes"), f.alloca(I64), f.alloca(PTR)
    f.store(constant(0, I64), cursor)
    f.store(f.offset(_total(f, record), "i8", _padded(f, size)), slot)
    with f.loop() as done:
        start, request, length = f.load(cursor, I64), f.load(slot, PTR), size
        f.leave_if(f.compare("icmp sge", start, size), done)
        if reduces_in_pieces():
            quarter, shortest = _quarter(f, start), constant(_SHORTEST_PIECE, I64)
            length = f.select(above(f, quarter, shortest), quarter, shortest)
        yield start, length, request
        f.store(f.binary("add", start, length), cursor)
        f.store(f.offset(request, "i64", 1), slot)


def _with_gaps(f: Function, count: Value, type: Value, size: Value) -> Value:
    """A datatype with two spare elements. MPI cannot fill it in one copy, and so minds its end."""
    lengths, starts, layout = f.alloca(I32, 3), f.alloca(I64, 3), f.alloca(HANDLE)
    spares = [(i32(1), f.binary("add", size, constant(gap, I64))) for gap in (16, 48)]
    for n, (length, start) in enumerate([(count, constant(0, I64)), *spares]):
        f.store(length, f.offset(lengths, "i32", n))
        f.store(start, f.offset(starts, "i64", n))
    checked_call(f, "MPI_Type_create_hindexed", i32(3), lengths, starts, type, layout)
    checked_call(f, "MPI_Type_commit", layout)
    return layout


def _write_wait(module: Module) -> None:
    """`matched` is `route` with its wildcards filled in, and this request's overtakers.

    `status` may be null; it is told of `shown_bytes`, which leaves out any tangents.
    """
    f = module.function("ferrule_Wait", "i32", [PTR] * 5 + [I64] * 2 + [I32] * 2, internal=False)
    ticket, route, matched, incoming, users_status, size, shown_bytes = f.parameters[:7]
    shift, is_floating = f.parameters[7:]
    record = f.call("find_request", PTR, f.load(ticket, I64))
    fail_if(f, equal(f, record, 0), Failure.NOT_STARTED)
    fail_if(f, unequal(f, _read(f, record, "bytes"), size), Failure.NOT_STARTED)
    kind, overtakers = _read(f, record, "kind"), _read(f, record, "overtakers")
    copy(f, matched, route, 8)
    f.store(overtakers, f.offset(matched, "i32", 2))

    with f.when(equal(f, kind, Kind.ALLREDUCE)):
        code = f.call("finish_sum", I32, record, incoming)
        with f.when(unequal(f, code, 0), rare=True):
            _fill(f, record, early_exits=constant(-1, I64))  # some pieces may stay unmatched
            f.ret(code)
    with f.when(equal(f, kind, Kind.SEND)):
        checked_call(f, "MPI_Wait", _place(f, record, "request"), new_status(f))
    with f.when(equal(f, kind, Kind.RECV)):
        status = new_status(f)
        code = f.call("finish_receive", I32, record, incoming, matched, shift, status)
        with f.when(unequal(f, code, 0), rare=True):  # the message was taken all the same
            f.call("free_request", None, record)
            f.ret(code)
        with f.when(unequal(f, users_status, 0)):
            has_tangents = unequal(f, shown_bytes, size)
            with f.when(all_of(f, has_tangents, unequal(f, _words(f, route)[0], MPI.PROC_NULL))):
                shown = as_count(f, shown_bytes)
                checked_call(f, "MPI_Status_set_elements", status, handle(f, "byte"), shown)
            copy(f, users_status, status, MPI._sizeof(MPI.Status))
    with f.when(unequal(f, is_floating, 0)):
        channel = (_read(f, record, name) for name in ("comm", "kind", "peer", "tag"))
        f.call("overtake", None, record, *channel)
    f.call("free_request", None, record)
    # A rule may send tangents with no primal, whose overtakers only this pass can count.
    is_derivative = all_of(f, unequal(f, shift, 0), unequal(f, kind, Kind.ALLREDUCE))
    fail_if(f, all_of(f, is_derivative, unequal(f, overtakers, 0)), Failure.OVERTAKEN)
    f.ret(i32(0))


def _write_receipt(module: Module) -> None:
    f = module.function("finish_receive", "i32", [PTR, PTR, PTR, I32, PTR])
    record, incoming, route, shift, status = f.parameters
    size, (source, tag, _) = _read(f, record, "bytes"), _words(f, route)
    checked_call(f, "MPI_Wait", _place(f, record, "request"), status)
    with f.when(equal(f, source, MPI.PROC_NULL)):
        f.call("memset", PTR, incoming, i32(0), size)
        f.ret(i32(0))

    sender, wire_tag = (status_field(f, status, name) for name in ("source", "tag"))
    users_tag = f.binary("sub", wire_tag, shift)
    # A wildcard cannot tell a derivative from a value, nor follow the route that a mask matched.
    fail_if(f, f.compare("icmp uge", users_tag, i32(derivative_tags())), Failure.STRAY)
    for asked, found, wildcard in (source, sender, MPI.ANY_SOURCE), (tag, users_tag, MPI.ANY_TAG):
        fail_if(f, all_of(f, unequal(f, asked, wildcard), unequal(f, asked, found)), Failure.STRAY)
    count = f.alloca(I32)
    checked_call(f, "MPI_Get_count", status, _read(f, record, "type"), count)
    arrived, expected = f.load(count, I32), _read(f, record, "count")
    fail_if(f, above(f, arrived, expected), Failure.TOO_LONG)
    fail_if(f, unequal(f, arrived, expected), Failure.TOO_SHORT)
    f.call("memcpy", PTR, incoming, _place(f, record, _MESSAGE), size)
    _fill(f, record, peer=sender, tag=wire_tag)
    f.store(sender, route)
    f.store(users_tag, f.offset(route, "i32", 1))
    f.ret(i32(0))


def _write_sum(module: Module) -> None:
    """If the ranks disagree, the reduction itself might never finish, so it is not waited for."""
    f = module.function("finish_sum", "i32", [PTR, PTR])
    record, incoming = f.parameters
    size, status, sums = _read(f, record, "bytes"), new_status(f), _place(f, record, _SUMS)
    checked_call(f, "MPI_Wait", _place(f, record, "agreement"), status)
    checked_call(f, "compare", _place(f, record, _OWN), sums)
    with f.when(equal(f, _read(f, record, "count"), -1)):  # it travelled with the agreement
        f.call("memcpy", PTR, incoming, adapters.carried(f, sums), size)
        f.ret(i32(0))
    with _each_piece(f, record) as (_, _, request):
        checked_call(f, "MPI_Wait", request, status)
    f.call("memcpy", PTR, incoming, _total(f, record), size)
    f.ret(i32(0))
