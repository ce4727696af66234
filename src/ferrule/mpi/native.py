"""Binding an adapter as an ordered native call, and turning what it returns into an exception."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Literal

import numpy as np

from ferrule import Array, ShapedArray
from ferrule.errors import ShapeError, located
from ferrule.extend import Operands, Size, native
from ferrule.extend.native import Argument, NativeFunction, Pointer
from ferrule.mpi import linking
from ferrule.mpi.assembly import Failure
from ferrule.mpi.library import MPI

_PHASES: dict[str, Literal["start", "wait"]] = {"Start": "start", "Wait": "wait"}


def call_adapter(
    name: str,
    operands: Operands,
    results: Sequence[ShapedArray],
    arguments: Sequence[Argument],
    aliases: Mapping[int, int] | None = None,
    called: str = "",
) -> list[Array]:
    """`called` is the operation as errors name it, if that is not `name`."""
    function = _function(name, (called or name).lower())
    return native.call(function, operands, results, arguments, aliases=aliases, zeroed=False)


def pointer_to(holder: MPI.Comm | MPI.Datatype | MPI.Op | MPI.Status | None) -> Pointer:
    """To the handle or status inside an object of mpi4py's; null for None."""
    return Pointer(0 if holder is None else MPI._addressof(holder), holder)


def int32(number: int) -> Argument:
    return np.int32, int(number)


def int64(size: Size) -> Argument:
    return np.int64, size


@cache
def _function(name: str, called: str) -> NativeFunction:
    address, error = linking.address(name), partial(_error, called)
    return NativeFunction(f"MPI_{name}", address, error, phase=_PHASES.get(name))


class _LocatedError(MPI.Exception):
    """mpi4py's exception, whose text starts with the user's line."""

    text = ""

    def __str__(self) -> str:
        return self.text or super().__str__()


_SAME_SHAPES = "Give both ends the same shape and dtype, under the same transformations."
_THREAD_LEVEL = "before importing mpi4py.MPI."

# The class and the text of each exception. The braces are for the operation.
_ERRORS: dict[int, tuple[type[Exception], str]] = {
    Failure.TOO_MANY: (
        ValueError,
        "{} cannot move 2**31 elements or more at once. Send the array in parts.",
    ),
    Failure.UNMATCHED: (
        ValueError,
        "a derivative rule receives with a wildcard, so its transpose has nowhere to send. "
        "Name the source and the tag in the rule.",
    ),
    Failure.CALLS_DIFFER: (
        ShapeError,
        "the size, dtype, root or operator of {} differs between ranks, or some are in another "
        "operation. Make the same calls on all, in one order and under the same transformations.",
    ),
    Failure.TOO_SHORT: (
        ShapeError,
        f"a message arrived whose size is smaller than the array for it. {_SAME_SHAPES}",
    ),
    Failure.TOO_LONG: (
        ShapeError,
        f"a message arrived whose size is larger than the array for it. {_SAME_SHAPES}",
    ),
    Failure.NO_MEMORY: (MemoryError, "there is no memory for {}'s copy. Send the array in parts."),
    Failure.NOT_STARTED: (
        RuntimeError,
        "the request of {} is not open. Run its start and its wait once each, in one program.",
    ),
    Failure.OVERTAKEN: (
        ValueError,
        "a later message with the same peer and tag finished before this request, so their "
        "derivatives would be mixed up. Give the request a tag of its own, at both ends.",
    ),
    Failure.ABANDONED: (
        RuntimeError,
        "an earlier request was left open, as by an error or Ctrl-C, and its message could be "
        "taken for that of {}. Go on with comm=comm.Dup() on every rank, or start the job again.",
    ),
    Failure.STRAY: (
        ValueError,
        "a wildcard of irecv took a message that was meant for another, such as a derivative. "
        "Name the source and the tag.",
    ),
    Failure.ANY_SOURCE: (
        ValueError,
        "linearize, and reverse mode over reverse mode, must know an irecv's source when it "
        "starts. Name the source, or use recv.",
    ),
    Failure.OTHER_THREAD: (
        RuntimeError,
        "{} runs on another thread than the main one, as it may under XLA, but MPI was started "
        f'for the main thread alone. Set mpi4py.rc.thread_level = "serialized" {_THREAD_LEVEL}',
    ),
    Failure.TWO_THREADS: (
        RuntimeError,
        "{} runs while another thread is in MPI, which was started for one at a time. "
        f'Set mpi4py.rc.thread_level = "multiple" {_THREAD_LEVEL}',
    ),
}


def _error(called: str, code: int) -> BaseException:
    if code > 0 and MPI.Get_error_class(code) == MPI.ERR_TRUNCATE:
        code = Failure.TOO_LONG
    if code in _ERRORS:
        kind, text = _ERRORS[code]
        return kind(located(text.format(called)))
    error = _LocatedError(code)
    error.text = located(f"MPI failed in {called}: {MPI.Get_error_string(code)}")
    return error
