"""The operations as users call them."""

from __future__ import annotations

from typing import Any, TypeAlias

from ferrule import Array, Primitive, ShapedArray
from ferrule.errors import located
from ferrule.mpi import checks, collectives
from ferrule.mpi.assembly import Kind
from ferrule.mpi.library import MPI
from ferrule.mpi.requests import Channel, Request, complete, exchange_in_turn
from ferrule.typing import ArrayLike

Comm: TypeAlias = "MPI.Comm | None"
# An array of which some rank reads only the shape and dtype.
Like: TypeAlias = ArrayLike | ShapedArray


def allreduce(x: ArrayLike, op: MPI.Op, *, comm: Comm = None) -> Array:
    """Every rank's `x` combined by `op`, element by element, on every rank."""
    comm = checks.communicator("allreduce", comm)
    return _run(collectives.allreduce_p, checks.reducible("allreduce", x, op), comm, op=op)


def reduce(x: ArrayLike, op: MPI.Op, root: int, *, comm: Comm = None) -> Array:
    """On `root`, every rank's `x` combined by `op`. The other ranks get their own `x` back."""
    comm = checks.communicator("reduce", comm)
    root, x = checks.rank("reduce", "root", root, comm), checks.reducible("reduce", x, op)
    combined = _run(collectives.reduce_p, x, comm, root, op)
    return combined if comm.rank == root else x


def scan(x: ArrayLike, op: MPI.Op, *, comm: Comm = None) -> Array:
    """The `x` of the ranks from 0 up to and including this one, combined by `op`."""
    comm = checks.communicator("scan", comm)
    return _run(collectives.scan_p, checks.reducible("scan", x, op), comm, op=op)


def bcast(x: Like, root: int, *, comm: Comm = None) -> Array:
    """The `x` of `root`, on every rank. Elsewhere `x` gives only the shape and dtype."""
    comm = checks.communicator("bcast", comm)
    root = checks.rank("bcast", "root", root, comm)
    x = (checks.payload if comm.rank == root else checks.template)("bcast", x)
    return _run(collectives.bcast_p, x, comm, root)


def gather(x: ArrayLike, root: int, *, comm: Comm = None) -> Array:
    """On `root`, every rank's `x` along a new leading axis. The others get their own `x` back."""
    comm = checks.communicator("gather", comm)
    root, x = checks.rank("gather", "root", root, comm), checks.payload("gather", x)
    rows = _run(collectives.gather_p, x, comm, root)
    return rows if comm.rank == root else x


def scatter(x: Like, root: int, *, comm: Comm = None) -> Array:
    """This rank's row of the `x` of `root`. Elsewhere `x` gives only a row's shape and dtype."""
    comm = checks.communicator("scatter", comm)
    root = checks.rank("scatter", "root", root, comm)
    if comm.rank == root:
        x = checks.payload("scatter", x)
        checks.require_rows("scatter", x, comm)
    else:
        x = checks.template("scatter", x)
    return _run(collectives.scatter_p, x, comm, root)


def allgather(x: ArrayLike, *, comm: Comm = None) -> Array:
    """Every rank's `x` along a new leading axis, on every rank."""
    comm = checks.communicator("allgather", comm)
    return _run(collectives.allgather_p, checks.payload("allgather", x), comm)


def alltoall(x: ArrayLike, *, comm: Comm = None) -> Array:
    """Row `i` of `x` goes to rank `i`, and row `i` of the result comes from it."""
    comm, x = checks.communicator("alltoall", comm), checks.payload("alltoall", x)
    checks.require_rows("alltoall", x, comm)
    return _run(collectives.alltoall_p, x, comm)


def barrier(*, comm: Comm = None) -> None:
    """Wait until every rank has come this far."""
    collectives.barrier_p(comm=checks.communicator("barrier", comm, collective=False))


def send(x: ArrayLike, dest: int, *, tag: int = 0, comm: Comm = None) -> None:
    """Send `x` to the rank `dest`, which may not return until that rank receives it."""
    comm = checks.communicator("send", comm, collective=False)
    dest = checks.rank("send", "dest", dest, comm, "PROC_NULL")
    route = (dest, checks.tag("send", "tag", tag, receiving=False), MPI.PROC_NULL, 0)
    exchange_in_turn(checks.payload("send", x), None, route, comm)


def recv(
    x: Like,
    source: int = MPI.ANY_SOURCE,
    *,
    tag: int = MPI.ANY_TAG,
    comm: Comm = None,
    status: MPI.Status | None = None,
) -> Array:
    """An array from the rank `source`, with the shape and dtype of `x`; zeros from `PROC_NULL`.

    `status` is filled in each time that the message arrives, in compiled code too.
    """
    comm = checks.communicator("recv", comm, collective=False)
    source = checks.rank("recv", "source", source, comm, "PROC_NULL", "ANY_SOURCE")
    route = (MPI.PROC_NULL, 0, source, checks.tag("recv", "tag", tag, receiving=True))
    like = checks.template("recv", x)
    return exchange_in_turn(None, like, route, comm, checks.status("recv", status))[0]


def sendrecv(
    sendbuf: ArrayLike,
    recvbuf: Like,
    source: int,
    dest: int,
    *,
    sendtag: int = 0,
    recvtag: int = MPI.ANY_TAG,
    comm: Comm = None,
    status: MPI.Status | None = None,
) -> Array:
    """`send(sendbuf, dest)` and `recv(recvbuf, source)` at once, so that a ring cannot deadlock."""
    comm = checks.communicator("sendrecv", comm, collective=False)
    route = (
        checks.rank("sendrecv", "dest", dest, comm, "PROC_NULL"),
        checks.tag("sendrecv", "sendtag", sendtag, receiving=False),
        checks.rank("sendrecv", "source", source, comm, "PROC_NULL", "ANY_SOURCE"),
        checks.tag("sendrecv", "recvtag", recvtag, receiving=True),
    )
    x, like = checks.payload("sendrecv", sendbuf), checks.template("sendrecv", recvbuf)
    return exchange_in_turn(x, like, route, comm, checks.status("sendrecv", status))[0]


def isend(x: ArrayLike, dest: int, *, tag: int = 0, comm: Comm = None) -> Request:
    """Start to send `x`, as it is now, to the rank `dest`. Pass the request to `wait`."""
    comm = checks.communicator("isend", comm, collective=False)
    dest = checks.rank("isend", "dest", dest, comm, "PROC_NULL")
    channel = Channel(Kind.SEND, comm, dest, checks.tag("isend", "tag", tag, receiving=False))
    return Request(channel, checks.payload("isend", x))


def irecv(
    like: Like,
    source: int = MPI.ANY_SOURCE,
    *,
    tag: int = MPI.ANY_TAG,
    comm: Comm = None,
    status: MPI.Status | None = None,
) -> Request:
    """Start a `recv`. `wait` gives the array, and has filled in `status` by then."""
    comm = checks.communicator("irecv", comm, collective=False)
    source = checks.rank("irecv", "source", source, comm, "PROC_NULL", "ANY_SOURCE")
    channel = Channel(Kind.RECV, comm, source, checks.tag("irecv", "tag", tag, receiving=True))
    return Request(channel, checks.template("irecv", like), status=checks.status("irecv", status))


def iallreduce(x: ArrayLike, op: MPI.Op, *, comm: Comm = None) -> Request:
    """Start an `allreduce`, whose result `wait` gives. Every rank must use `iallreduce` for it."""
    comm = checks.communicator("iallreduce", comm)
    return Request(Channel(Kind.ALLREDUCE, comm), checks.reducible("iallreduce", x, op), op)


def wait(request: Request) -> Any:
    """Finish a request, and give the array that arrived; for `isend`, None.

    The work written since its start runs meanwhile, and so does that work's transpose in a
    backward pass. Call it once for each request, in the function that started it.
    """
    if not isinstance(request, Request):
        raise TypeError(
            located(f"wait takes one request of isend, irecv or iallreduce, not {request!r:.60}.")
        )
    return complete(request)


def _run(
    primitive: Primitive, x: Array, comm: MPI.Comm, root: int = 0, op: MPI.Op = MPI.SUM
) -> Array:
    return primitive(x, comm=comm, op=op, root=root)
