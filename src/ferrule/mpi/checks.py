"""Checking the arguments of an operation, so that a mistake raises before anything is sent."""

from __future__ import annotations

import operator
from typing import NoReturn, SupportsIndex

from ferrule import Array, Primitive, ShapedArray, io_callback, lax
from ferrule import numpy as xp
from ferrule.errors import ConcretizationError, ShapeError, located
from ferrule.extend import Operands, tie
from ferrule.mpi.library import (
    DATATYPES,
    MPI,
    operator_kinds,
    operator_name,
    peer_count,
    private_tag,
)
from ferrule.typing import ArrayLike


def communicator(name: str, comm: MPI.Comm | None, collective: bool = True) -> MPI.Comm:
    comm = MPI.COMM_WORLD if comm is None else comm
    if not isinstance(comm, MPI.Comm):
        raise TypeError(
            located(f"comm of {name} must be a communicator of mpi4py's or None, not {comm!r:.60}.")
        )
    if not MPI.Is_initialized() or MPI.Is_finalized():
        raise RuntimeError(
            located(f"{name} needs MPI to be running. Call it between MPI.Init and MPI.Finalize.")
        )
    if comm == MPI.COMM_NULL:
        raise ValueError(
            located(
                f"comm of {name} is COMM_NULL: it has been freed, or this rank is not in it. "
                "Call the operation only on the ranks of a live communicator."
            )
        )
    if collective and comm.Is_inter():
        raise ValueError(
            located(f"{name} needs one group of ranks, not an intercommunicator. Use comm.Merge().")
        )
    return comm


def payload(name: str, x: ArrayLike | ShapedArray) -> Array:
    if isinstance(x, ShapedArray):
        raise TypeError(located(f"{name} sends from this rank, so it needs values. Pass an array."))
    array = xp.asarray(x)
    if array.dtype not in DATATYPES:
        raise TypeError(
            located(
                f"{name} cannot move {array.dtype}, for which MPI has no datatype. "
                "Convert it with astype(float32)."
            )
        )
    return array


def template(name: str, like: ArrayLike | ShapedArray) -> Array:
    """Zeros in place of an array whose values are never read. They are batched if it is."""
    if isinstance(like, ShapedArray):
        return payload(name, xp.zeros(like.shape, like.dtype))
    like = payload(name, like)
    return tie(xp.zeros(like.shape, like.dtype), like)


def require_rows(name: str, x: Array, comm: MPI.Comm) -> None:
    if x.shape[:1] != (comm.size,):
        raise ShapeError(
            located(
                f"{name} needs a leading axis with a row for each of the {comm.size} ranks, but "
                f"the array has shape {x.shape}. Reshape it to (comm.size, ...)."
            )
        )


def _integer(name: str, option: str, value: SupportsIndex) -> int:
    try:
        return operator.index(value)
    except ConcretizationError:
        raise ConcretizationError(
            located(
                f"{option} of {name} must be known when the function is traced. Close over it, "
                "list it in static_argnums, or choose between messages with lax.switch."
            )
        ) from None
    except TypeError:
        raise TypeError(
            located(f"{option} of {name} must be an integer, not {value!r:.60}.")
        ) from None


def rank(name: str, option: str, value: SupportsIndex, comm: MPI.Comm, *wildcards: str) -> int:
    number, count = _integer(name, option, value), peer_count(comm)
    if not 0 <= number < count and all(number != getattr(MPI, w) for w in wildcards):
        others = "".join(f", or MPI.{wildcard}" for wildcard in wildcards)
        raise ValueError(
            located(
                f"{option}={number} of {name} is out of range for a communicator of size {count}. "
                f"Use a rank from 0 to {count - 1}{others}."
            )
        )
    return number


def tag(name: str, option: str, value: SupportsIndex, receiving: bool) -> int:
    number = _integer(name, option, value)
    if not 0 <= number < private_tag() and not (receiving and number == MPI.ANY_TAG):
        raise ValueError(
            located(
                f"{option}={number} of {name} is out of range. Use a tag from 0 to "
                f"{private_tag() - 1}{', or MPI.ANY_TAG' * receiving}; derivatives use the rest."
            )
        )
    return number


def status(name: str, value: MPI.Status | None) -> MPI.Status | None:
    if value is not None and not isinstance(value, MPI.Status):
        raise TypeError(
            located(f"status of {name} must be an MPI.Status() or None, not {value!r:.60}.")
        )
    return value


def reducible(name: str, x: ArrayLike, op: MPI.Op) -> Array:
    """The operand of a reduction. If `op` has no derivative, differentiating by it raises."""
    array = payload(name, x)
    if not isinstance(op, MPI.Op):
        raise TypeError(
            located(f"op of {name} must be an operator such as MPI.SUM, not {op!r:.60}.")
        )
    if array.dtype.kind not in operator_kinds(op):
        raise TypeError(
            located(
                f"{name} cannot combine {array.dtype} with MPI.{operator_name(op)}, which is not "
                "defined for it. Convert it with astype(), or choose another operator."
            )
        )
    if operator_name(op) is None and array.dtype.kind in "fc":
        return _constant_p(array, name=name)
    return array


_constant_p = Primitive("mpi_constant")
_constant_p.def_abstract_eval(lambda x, *, name: x)
_constant_p.def_lowering(lambda x, *, name: x)


@_constant_p.def_jvp
def _no_derivative(primals: Operands, tangents: Operands, *, name: str) -> NoReturn:
    raise NotImplementedError(
        located(
            f"{name} has a derivative only for MPI.SUM, PROD, MAX and MIN. Pass it "
            "lax.stop_gradient of the array, or wrap it in custom_jvp or custom_vjp."
        )
    )


def raise_if_masks_differ(differ: Array) -> None:
    """One message serves the active examples, so one that is active only here would get zeros."""
    lax.cond(differ, lambda: io_callback(_complain, None), lambda: None)


def _complain() -> NoReturn:
    raise ValueError(
        located(
            "under vmap, this message is in a cond or while_loop that different examples reach on "
            "different ranks. Make the ranks agree on the predicate, as allreduce does; or move "
            "the message outside, or use lax.map in place of vmap."
        )
    )
