"""Binding an adapter as an ordered native call, and turning what it returns into an exception."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache, partial

import numpy as np

from ferrule import Array, ShapedArray
from ferrule.errors import ShapeError, located
from ferrule.extend import Operands, Size, native
from ferrule.extend.native import Argument, NativeFunction, Pointer
from ferrule.mpi import adapters
from ferrule.mpi.adapters import Failure
from ferrule.mpi.library import MPI


def call_adapter(
    name: str,
    operands: Operands,
    results: Sequence[ShapedArray],
    arguments: Sequence[Argument],
    aliases: Mapping[int, int] | None = None,
) -> list[Array]:
    return native.call(_function(name), operands, results, arguments, aliases=aliases, zeroed=False)


def pointer_to(holder: MPI.Comm | MPI.Datatype | MPI.Op | MPI.Status | None) -> Pointer:
    """To the handle or status inside an object of mpi4py's; null for None."""
    return Pointer(0 if holder is None else MPI._addressof(holder), holder)


def int32(number: int) -> Argument:
    return np.int32, int(number)


def int64(size: Size) -> Argument:
    return np.int64, size


@cache
def _function(name: str) -> NativeFunction:
    return NativeFunction(f"MPI_{name}", adapters.address(name), partial(_error, name))


class _LocatedError(MPI.Exception):
    """mpi4py's exception, whose text starts with the user's line."""

    text = ""

    def __str__(self) -> str:
        return self.text or super().__str__()


_SAME_SHAPES = "Give both ends the same shape and dtype, under the same transformations."


def _error(name: str, code: int) -> BaseException:
    what = "send, recv or sendrecv" if name == "Exchange" else name.lower()
    if code == Failure.TOO_MANY:
        problem = f"{what} cannot move 2**31 elements or more at once. Send the array in parts."
        return ValueError(located(problem))
    if code == Failure.UNMATCHED:
        return ValueError(
            located(
                "a derivative rule receives with a wildcard, so its transpose has nowhere to send. "
                "Name the source and the tag in the rule."
            )
        )
    if code == Failure.CALLS_DIFFER:
        return ShapeError(
            located(
                f"the size, dtype, root or operator of {what} differs between ranks, or some are "
                "in another operation. Make the same call on all, under the same transformations."
            )
        )
    if (
        code in (Failure.TOO_SHORT, Failure.TOO_LONG)
        or MPI.Get_error_class(code) == MPI.ERR_TRUNCATE
    ):
        size = "smaller" if code == Failure.TOO_SHORT else "larger"
        return ShapeError(
            located(f"a message arrived whose size is {size} than the array for it. {_SAME_SHAPES}")
        )
    error = _LocatedError(code)
    error.text = located(f"MPI failed in {what}: {MPI.Get_error_string(code)}")
    return error
