"""Messages between processes, which compile, differentiate and batch like any other operation.

A gradient is that of the sum, over the ranks, of what each rank returns. The operators and
communicators are mpi4py's, and `comm=None` is `MPI.COMM_WORLD`.
"""

from ferrule.mpi.job import join_job as _join_job
from ferrule.mpi.operations import (
    allgather,
    allreduce,
    alltoall,
    barrier,
    bcast,
    gather,
    iallreduce,
    irecv,
    isend,
    recv,
    reduce,
    scan,
    scatter,
    send,
    sendrecv,
    wait,
)
from ferrule.mpi.requests import Request

__all__ = [
    "Request",
    "allgather",
    "allreduce",
    "alltoall",
    "barrier",
    "bcast",
    "gather",
    "iallreduce",
    "irecv",
    "isend",
    "recv",
    "reduce",
    "scan",
    "scatter",
    "send",
    "sendrecv",
    "wait",
]

_join_job()
