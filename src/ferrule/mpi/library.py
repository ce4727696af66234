"""The MPI library that mpi4py has loaded: its datatypes, its operators and its range of tags."""

from __future__ import annotations

import contextlib
import sys
from functools import cache
from typing import Any

import numpy as np

if sys.platform == "win32":
    raise ImportError("ferrule.mpi does not run on Windows. Use Linux, as under WSL.")
try:
    from mpi4py import MPI
except (ImportError, RuntimeError) as error:
    raise ImportError(
        'ferrule.mpi needs mpi4py and an MPI library. Run pip install "ferrule[mpi]", and then '
        "either pip install mpich or load your cluster's MPI module."
    ) from error

__all__ = ["MPI"]

DATATYPES: dict[np.dtype[Any], MPI.Datatype] = {
    np.dtype(np.bool_): MPI.C_BOOL,
    np.dtype(np.int8): MPI.INT8_T,
    np.dtype(np.int16): MPI.INT16_T,
    np.dtype(np.int32): MPI.INT32_T,
    np.dtype(np.int64): MPI.INT64_T,
    np.dtype(np.uint8): MPI.UINT8_T,
    np.dtype(np.uint16): MPI.UINT16_T,
    np.dtype(np.uint32): MPI.UINT32_T,
    np.dtype(np.uint64): MPI.UINT64_T,
    np.dtype(np.float32): MPI.FLOAT,
    np.dtype(np.float64): MPI.DOUBLE,
    np.dtype(np.complex64): MPI.C_FLOAT_COMPLEX,
    np.dtype(np.complex128): MPI.C_DOUBLE_COMPLEX,
}

# The kinds of dtype on which the standard defines each of its operators.
_OPERATORS = {
    **dict.fromkeys(["SUM", "PROD"], "iufc"),
    **dict.fromkeys(["MAX", "MIN"], "iuf"),
    **dict.fromkeys(["LAND", "LOR", "LXOR"], "biu"),
    **dict.fromkeys(["BAND", "BOR", "BXOR"], "iu"),
    **dict.fromkeys(["MAXLOC", "MINLOC", "REPLACE", "NO_OP", "OP_NULL"], ""),
}


def operator_name(op: MPI.Op) -> str | None:
    """Such as "SUM"; None for an operator that the user created."""
    return next((name for name in _OPERATORS if op == getattr(MPI, name)), None)


def operator_kinds(op: MPI.Op) -> str:
    name = operator_name(op)
    return "biufc" if name is None else _OPERATORS[name]


@cache
def derivative_tags() -> int:
    """Where the upper half of the tags starts. The derivative of tag `t` is sent with this + `t`.

    A rank may begin its backward pass while another still waits for any message from anyone, so
    the two must be told apart. A second communicator would do it, but making one needs every rank.
    """
    highest: Any = MPI.COMM_WORLD.Get_attr(MPI.TAG_UB)
    return (highest + 1) // 2


def private_tag() -> int:
    """The last tag of the lower half, which is Ferrule's own. Those below it are the user's."""
    return derivative_tags() - 1


@cache
def overruns_receives() -> bool:
    """Whether a message that is too long for its receive may be written past the buffer's end.

    Open MPI's `ob1` does that before it reports the error. Its other layers are left at full speed.
    """
    if MPI.get_vendor()[0] != "Open MPI":
        return False
    if MPI.Query_thread() < MPI.THREAD_MULTIPLE and not MPI.Is_thread_main():
        return True  # this thread may not find out
    comm, sent, room = MPI.COMM_SELF.Dup(), np.ones(2**20, np.uint8), np.zeros(2**20, np.uint8)
    comm.Set_errhandler(MPI.ERRORS_RETURN)
    for request in comm.Irecv(room[:8], 0), comm.Isend(sent, 0):
        with contextlib.suppress(MPI.Exception):
            request.Wait()
    comm.Free()
    return bool(room[8:].any())


def reduces_in_pieces() -> bool:
    """Whether the receives inside a reduction may be overrun. Every rank gives the same answer."""
    is_open_mpi = MPI.get_vendor()[0] == "Open MPI"
    return is_open_mpi and (MPI.Query_thread() < MPI.THREAD_MULTIPLE or overruns_receives())


def peer_count(comm: MPI.Comm) -> int:
    return comm.Get_remote_size() if isinstance(comm, MPI.Intercomm) else comm.Get_size()
