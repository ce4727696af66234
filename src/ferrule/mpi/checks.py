"""Checking the arguments of an operation, so that a mistake raises before anything is sent."""

from __future__ import annotations

import operator
from typing import Any, NoReturn

from ferrule import lax
from ferrule import primitives as prims
from ferrule.callbacks import io_callback
from ferrule.core.array import Array, with_weak
from ferrule.core.errors import ConcretizationError, ShapeError
from ferrule.core.primitive import Operands, Primitive
from ferrule.core.source import located
from ferrule.core.types import ShapedArray, is_inexact
from ferrule.mpi.library import (
    DATATYPES,
    MPI,
    operator_kinds,
    operator_name,
    peer_count,
    private_tag,
)
from ferrule.numpy import asarray


def communicator(name: str, comm: Any, collective: bool = True) -> MPI.Comm:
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


def payload(name: str, x: Any) -> Array:
    array = with_weak(asarray(x), False)
    if array.dtype not in DATATYPES:
        raise TypeError(
            located(
                f"{name} cannot move {array.dtype}, for which MPI has no datatype. "
                "Convert it with astype(float32)."
            )
        )
    return array


def template(name: str, like: Any) -> Array:
    """An array whose values are never read, and which may be given as a `ShapeDtypeStruct`."""
    return payload(name, prims.zeros_like(like) if isinstance(like, ShapedArray) else like)


def require_rows(name: str, x: Array, comm: MPI.Comm) -> None:
    if x.shape[:1] != (comm.size,):
        raise ShapeError(
            located(
                f"{name} needs a leading axis with a row for each of the {comm.size} ranks, but "
                f"the array has shape {x.shape}. Reshape it to (comm.size, ...)."
            )
        )


def _integer(name: str, option: str, value: Any) -> int:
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


def rank(name: str, option: str, value: Any, comm: MPI.Comm, *wildcards: str) -> int:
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


def tag(name: str, option: str, value: Any, receiving: bool) -> int:
    number = _integer(name, option, value)
    if not 0 <= number < private_tag() and not (receiving and number == MPI.ANY_TAG):
        raise ValueError(
            located(
                f"{option}={number} of {name} is out of range. Use a tag from 0 to "
                f"{private_tag() - 1}{', or MPI.ANY_TAG' * receiving}; derivatives use the rest."
            )
        )
    return number


def status(name: str, value: Any) -> MPI.Status | None:
    if value is not None and not isinstance(value, MPI.Status):
        raise TypeError(
            located(f"status of {name} must be an MPI.Status() or None, not {value!r:.60}.")
        )
    return value


def reducible(name: str, x: Any, op: Any) -> Array:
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
    if operator_name(op) is None and is_inexact(array.dtype):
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
    """One message serves the examples that are on. Were the peer's others, they would get zeros."""
    lax.cond(differ, lambda: io_callback(_complain, None), lambda: None)


def _complain() -> NoReturn:
    raise ValueError(
        located(
            "under vmap, this message is in a cond or while_loop that different examples reach on "
            "different ranks. Make the ranks agree on the predicate, as allreduce does; or move "
            "the message outside, or use lax.map in place of vmap."
        )
    )
