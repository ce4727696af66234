"""A message that is under way, as its user holds it; and the order in which such messages finish.

MPI matches messages with one peer and tag in the order of their starts. The backward pass starts
them in the opposite order of their *waits*, so the two must agree. A wait therefore first finishes
the older requests that MPI has to match before its own, which cannot make it block for ever.
"""

from __future__ import annotations

import warnings
from typing import NamedTuple, NoReturn

import numpy as np

from ferrule import Array
from ferrule import numpy as xp
from ferrule.errors import located
from ferrule.extend import Obligation, at_source, current_source
from ferrule.mpi.assembly import Kind
from ferrule.mpi.collectives import reduced_p
from ferrule.mpi.exchange import exchange
from ferrule.mpi.library import MPI
from ferrule.mpi.nonblocking import Params, start_p, ticket_p, wait_p

_IN_ONE_FUNCTION = (
    "Start it and wait for it in the same function: a request cannot enter or leave a jit, a "
    "transformation, a branch or a step of a loop."
)


class Channel(NamedTuple):
    kind: Kind
    comm: MPI.Comm
    peer: int = 0
    tag: int = 0

    def covers(self, other: Channel) -> bool:
        """Whether every message that `other` can match, this can too."""
        is_alike = self.kind is other.kind and self.comm == other.comm
        peers, tags = (other.peer, MPI.ANY_SOURCE), (other.tag, MPI.ANY_TAG)
        return is_alike and other.peer != MPI.PROC_NULL and self.peer in peers and self.tag in tags


class Request(Obligation):
    """What `isend`, `irecv` and `iallreduce` give. Pass it to `wait`, exactly once."""

    _is_open = False

    def __init__(
        self, channel: Channel, x: Array, op: MPI.Op = MPI.SUM, status: MPI.Status | None = None
    ) -> None:
        kind, comm, peer, tag = self._channel = channel
        self._name, self._source, self._x = f"i{kind.name.lower()}", current_source(), x
        self._params = Params(kind=kind, comm=comm, op=op, status=status, derivative=False)
        self._header = ticket_p(), xp.asarray(np.array([peer, tag, 0], np.int32))
        (self._token,) = start_p(*self._header, x, **self._params)
        self._arrived: Array | None = None
        super().__init__()
        self._is_open = True

    def __repr__(self) -> str:
        return f"the request of {self._name} at {self._source}"

    def __array__(self, *arguments: object, **options: object) -> NoReturn:
        raise TypeError(located(f"{self} is not an array. {_IN_ONE_FUNCTION}"))

    def __del__(self) -> None:
        if self._is_open and not self.is_traced:
            self.early_exits().value += 1
            warnings.warn(str(self.unmet()), RuntimeWarning, stacklevel=1)

    def unmet(self) -> BaseException:
        with at_source(self._source):
            return RuntimeError(
                located(
                    f"this request of {self._name} is never waited for. Pass it to mpi.wait "
                    "before the function that started it returns."
                )
            )

    def _finish(self) -> Array:
        if self._arrived is None:
            _, self._arrived = wait_p(*self._header, self._token, **self._params)
        return self._arrived


def _ahead_of(channel: Channel, x: Array, requests: list[Request]) -> list[Request]:
    """Those that must finish before a message `x` on `channel`. Only floats have derivatives."""
    return [
        request
        for request in requests
        if request._arrived is None
        and request._channel.covers(channel)
        and {x.dtype.kind, request._x.dtype.kind} <= {"f", "c"}
    ]


def complete(request: Request) -> Array | None:
    if not request._is_open:
        raise RuntimeError(
            located(f"{request} is waited for twice. Keep what the first wait gave, and use that.")
        )
    if not request.is_local():
        raise RuntimeError(located(f"{request} belongs to another function. {_IN_ONE_FUNCTION}"))
    channel, x, op = request._channel, request._x, request._params["op"]
    if request.is_traced:
        pending = Request.pending()
        for older in _ahead_of(channel, x, pending[: pending.index(request)]):
            older._finish()
    request._is_open = False
    request.meet()
    arrived = request._finish()
    if op in (MPI.PROD, MPI.MAX, MPI.MIN) and x.dtype.kind in "fc":
        return reduced_p(x, arrived, comm=channel.comm, op=op, root=0)
    return None if channel.kind is Kind.SEND else arrived


def exchange_in_turn(
    x: Array | None,
    like: Array | None,
    route: tuple[int, int, int, int],
    comm: MPI.Comm,
    status: MPI.Status | None = None,
) -> list[Array]:
    """`exchange`; but by way of requests, if it would overtake one."""
    channels = Channel(Kind.SEND, comm, *route[:2]), Channel(Kind.RECV, comm, *route[2:])
    messages = [(c, y) for c, y in zip(channels, (x, like), strict=True) if y is not None]
    if not any(_ahead_of(*message, Request.pending()) for message in messages):
        return exchange(x, like, route, comm, status)
    requests = [Request(*message, status=status) for message in messages]
    return [arrived for arrived in map(complete, requests) if arrived is not None]
