"""The primitives in which every rank takes part. They come in pairs, each the other's transpose.

Each is `primitive(x; comm, op, root)`. An array either is one rank's part, or has a row for each
rank. Away from the root, a rooted operation reads nothing from its operand or gives zeros.
"""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Callable
from typing import Literal, TypedDict, Unpack

import numpy as np

from ferrule import Array, Linear, Primitive, ShapedArray, jvp, lax
from ferrule import numpy as xp
from ferrule.errors import located
from ferrule.extend import Axes, Message, Operands
from ferrule.mpi.checks import raise_if_masks_differ, template
from ferrule.mpi.exchange import exchange
from ferrule.mpi.library import DATATYPES, MPI, operator_name, private_tag
from ferrule.mpi.native import call_adapter, int32, int64, pointer_to

Rows = Literal["nowhere", "root", "everywhere"]

_REDUCING = ("Allreduce", "Reduce", "Scan", "Reduce_scatter_block")


class _Params(TypedDict):
    comm: MPI.Comm
    op: MPI.Op
    root: int


def _has_rows(where: Rows, comm: MPI.Comm, root: int) -> bool:
    return where == "everywhere" or (where == "root" and comm.rank == root)


def _compare_masks(mask: Array, x: Array, *, comm: MPI.Comm, **others: object) -> list[Array]:
    active, inactive = allreduce_p(xp.stack([mask, ~mask]), comm=comm, op=MPI.LOR, root=0)
    raise_if_masks_differ(xp.any(active & inactive))
    return []


def _collective(name: str, rows_in: Rows = "nowhere", rows_out: Rows = "nowhere") -> Primitive:
    """The primitive that calls `MPI_<name>`, with every rule but its transpose."""
    primitive = Message(f"mpi_{name.lower()}")
    primitive.def_mask_check(_compare_masks)

    @primitive.def_abstract_eval
    def result_type(
        x: Array | ShapedArray, *, comm: MPI.Comm, op: MPI.Op, root: int
    ) -> ShapedArray:
        rows = (comm.size,) * _has_rows(rows_out, comm, root)
        return ShapedArray((*rows, *x.shape[_has_rows(rows_in, comm, root) :]), x.dtype)

    @primitive.def_batching
    def batch(operands: Operands, axes: Axes, **params: Unpack[_Params]) -> tuple[Array, int]:
        comm, root = params["comm"], params["root"]
        x = xp.moveaxis(operands[0], 0, int(_has_rows(rows_in, comm, root)))
        return primitive(x, **params), int(_has_rows(rows_out, comm, root))

    @primitive.def_lowering
    def lower(x: Array, *, comm: MPI.Comm, op: MPI.Op, root: int) -> Array:
        agreed = purpose(name, x.dtype, op, root)
        x, decode = encoded(x, op) if name in _REDUCING else (x, lambda result: result)
        handles = pointer_to(comm), pointer_to(DATATYPES[x.dtype]), pointer_to(op)
        count = math.prod(x.shape[_has_rows(rows_in, comm, root) :])
        arguments = [*handles, int64(count), int64(agreed), int32(root)]
        type = result_type(x, comm=comm, op=op, root=root)
        (result,) = call_adapter(name, [x], [type], arguments, {0: 0} if name == "Bcast" else {})
        unwritten = name in ("Reduce", "Gather") and comm.rank != root
        return decode(xp.zeros_like(result) if unwritten else result)

    return primitive


def purpose(name: str, dtype: np.dtype, op: MPI.Op, root: int) -> int:
    """A number for all that the ranks must agree on, apart from the size."""
    return zlib.crc32(f"{name} {dtype} {operator_name(op)} {root}".encode())


def encoded(x: Array, op: MPI.Op) -> tuple[Array, Callable[[Array], Array]]:
    """`x` in a form that every MPI reduces as NumPy would, and the way back from that form."""
    if op == MPI.SUM and x.dtype.itemsize < 4:  # Open MPI saturates these in part of an array
        return x.astype(np.int32), lambda total: total.astype(x.dtype)
    if op not in (MPI.MAX, MPI.MIN) or x.dtype.kind != "f":
        return x, lambda result: result

    # What MPI makes of a NaN depends on the order of the ranks. So it gets integers in the order
    # of the floats, with NaN at the end that wins.
    limits = np.iinfo(f"i{x.dtype.itemsize}")

    def flipped(bits: Array) -> Array:
        return xp.where(bits < 0, bits ^ limits.max, bits)

    keys = flipped(lax.bitcast_convert_type(x, limits.dtype))
    keys = xp.where(x != x, limits.max if op == MPI.MAX else limits.min, keys)
    return keys, lambda extreme: lax.bitcast_convert_type(flipped(extreme), x.dtype)


allreduce_p = _collective("Allreduce")
reduce_p = _collective("Reduce")
scan_p = _collective("Scan")
bcast_p = _collective("Bcast")
gather_p = _collective("Gather", rows_out="root")
scatter_p = _collective("Scatter", rows_in="root")
allgather_p = _collective("Allgather", rows_out="everywhere")
reduce_scatter_p = _collective("Reduce_scatter_block", rows_in="everywhere")
alltoall_p = _collective("Alltoall", "everywhere", "everywhere")


def _def_transposes(first: Primitive, second: Primitive) -> None:
    for primitive, other in ((first, second), (second, first)):
        primitive.def_transpose(functools.partial(_transpose, other))


def _transpose(
    other: Primitive, cotangent: Array, x: Linear, **params: Unpack[_Params]
) -> tuple[Array]:
    require_sum(params["op"])
    return (other(cotangent, **params),)


def require_sum(op: MPI.Op) -> None:
    if op != MPI.SUM:
        raise TypeError(
            located(
                "only a reduction by MPI.SUM is linear, so one by any other operator cannot be "
                "transposed. In a derivative rule, combine the tangents with MPI.SUM."
            )
        )


_def_transposes(allreduce_p, allreduce_p)
_def_transposes(reduce_p, bcast_p)
_def_transposes(gather_p, scatter_p)
_def_transposes(allgather_p, reduce_scatter_p)
_def_transposes(alltoall_p, alltoall_p)


@scan_p.def_transpose
def _scan_transpose(cotangent: Array, x: Linear, **params: Unpack[_Params]) -> tuple[Array]:
    """A scan from the last rank down. Subtracting a prefix from the total would lose digits."""
    require_sum(params["op"])
    comm = params["comm"]
    opposite = comm.size - 1 - comm.rank
    route = (opposite, private_tag(), opposite, private_tag())

    def mirrored(y: Array) -> Array:
        return exchange(y, template("scan", y), route, comm, derivative=True)[0]

    return (mirrored(scan_p(mirrored(cotangent), **params)),)


# --- Reductions that are not sums


def _reduction_jvp(
    primitive: Primitive, primals: Operands, tangents: Operands, **params: Unpack[_Params]
) -> tuple[Array, Array | None]:
    x, tangent, op, comm = primals[0], tangents[0], params["op"], params["comm"]
    out = primitive(*primals, **params)
    primitive = allreduce_p if primitive is reduced_p else primitive
    if op == MPI.SUM:
        return out, primitive(tangent, **params)
    if op not in (MPI.PROD, MPI.MAX, MPI.MIN):
        return out, None  # the user's own operator, whose operand is constant or has raised
    summing = params | {"op": MPI.SUM}
    if op != MPI.PROD and primitive is not scan_p:
        extreme = out if primitive is allreduce_p else bcast_p(out, **summing)
        wins = (x == extreme) | (xp.isnan(x) & xp.isnan(extreme))
        ties = allreduce_p(wins.astype(np.int32), **summing).astype(x.dtype)
        return out, primitive(xp.where(wins, tangent, 0) / ties, **summing)

    # Each rank differentiates the reduction of everyone's rows, which holds at zeros and ties too.
    count = comm.rank + 1 if primitive is scan_p else comm.size
    rows, row_tangents = (allgather_p(y, **summing)[:count] for y in (x, tangent))
    local = xp.prod if op == MPI.PROD else xp.max if op == MPI.MAX else xp.min
    return out, jvp(lambda rows: local(rows, axis=0), (rows,), (row_tangents,))[1]


# `reduced(x, out)` is `out`, which a request has found to be the allreduce of `x`. It sends nothing
# itself, but has the derivative of that allreduce.
reduced_p = Message("mpi_reduced")
reduced_p.def_abstract_eval(lambda x, out, **params: out)
reduced_p.def_lowering(lambda x, out, **params: out)
reduced_p.def_batching(lambda operands, axes, **params: (reduced_p(*operands, **params), axes[1]))
reduced_p.def_transpose(lambda cotangent, x, out, *, op, **others: require_sum(op))

for _reduction in (allreduce_p, reduce_p, scan_p, reduced_p):
    _reduction.def_jvp(functools.partial(_reduction_jvp, _reduction))


barrier_p = Primitive("mpi_barrier", multiple_results=True, effect="linear")
barrier_p.def_abstract_eval(lambda *, comm: [])
barrier_p.def_lowering(lambda *, comm: call_adapter("Barrier", [], [], [pointer_to(comm)]))
barrier_p.def_batching(lambda operands, axes, *, comm: (barrier_p(comm=comm), []))
