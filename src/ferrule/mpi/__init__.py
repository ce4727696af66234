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
    recv,
    reduce,
    scan,
    scatter,
    send,
    sendrecv,
)

__all__ = [
    "allgather",
    "allreduce",
    "alltoall",
    "barrier",
    "bcast",
    "gather",
    "recv",
    "reduce",
    "scan",
    "scatter",
    "send",
    "sendrecv",
]

_join_job()
