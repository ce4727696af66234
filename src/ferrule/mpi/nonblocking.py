"""The primitives behind a request: `start` and `wait`, which are each other's transposes.

`start(ticket, route, *arrays; kind, ...)` gives a *token* for each array: zeros of its type, which
only carry the dependence to `wait(ticket, route, *tokens; kind, ...)`. That gives the route that
matched, and what arrived. A receive reads nothing from its arrays, and nothing arrives for a send.

Transposing also makes a send of a receive. So the backward pass starts where the forward pass
waited, and waits where it started, with the transpose of the same work in between. As in
`exchange`, tangents travel with their values until partial evaluation parts them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypedDict, Unpack

import numpy as np

from ferrule import Array, Linear, ShapedArray
from ferrule import numpy as xp
from ferrule.extend import Axes, Message, Operands, Tangents
from ferrule.mpi import collectives
from ferrule.mpi.assembly import Kind
from ferrule.mpi.checks import raise_if_masks_differ
from ferrule.mpi.exchange import joined, parted
from ferrule.mpi.library import DATATYPES, MPI, derivative_tags
from ferrule.mpi.native import call_adapter, int32, int64, pointer_to

_TICKET, _ROUTE = ShapedArray((), np.int64), ShapedArray((3,), np.int32)
_TRANSPOSES = {Kind.SEND: Kind.RECV, Kind.RECV: Kind.SEND, Kind.ALLREDUCE: Kind.ALLREDUCE}


class Params(TypedDict):
    kind: Kind
    comm: MPI.Comm
    op: MPI.Op
    status: MPI.Status | None
    derivative: bool


# A number that no other run of a request has. The request's derivatives use it again.
ticket_p = Message("mpi_ticket")
ticket_p.def_abstract_eval(lambda: _TICKET)
ticket_p.def_lowering(lambda: call_adapter("Ticket", [], [_TICKET], [])[0])
ticket_p.def_batching(lambda operands, axes: (ticket_p(), None))

start_p = Message("mpi_start", multiple_results=True, headers=2)
wait_p = Message("mpi_wait", multiple_results=True, headers=2)
start_p.def_abstract_eval(lambda ticket, route, *arrays, **params: list(arrays))
wait_p.def_abstract_eval(lambda ticket, route, *tokens, **params: [route, *tokens])
start_p.def_zero_results(lambda zero, **params: list(zero[2:]))
wait_p.def_zero_results(lambda zero, **params: [False, *zero[2:]])


def _batch(
    primitive: Message, operands: Operands, axes: Axes, **params: Unpack[Params]
) -> tuple[Operands, Axes]:
    return primitive(*operands, **params), [None] * (primitive is wait_p) + list(axes[2:])


def _jvp(
    primitive: Message, primals: Operands, tangents: Tangents, **params: Unpack[Params]
) -> tuple[Operands, Tangents]:
    """Other operators than the sum get their derivatives afterwards, from `reduced_p`."""
    sent = tangents[2:] if params["op"] == MPI.SUM else []
    results = primitive(*primals, *sent, **params)
    count = len(results) - len(sent)
    return results[:count], [*[None] * (count - len(sent)), *results[count:]]


def _partial_eval(
    primitive: Message,
    defer: Callable[..., list[Array]],
    operands: Operands,
    unknown: Sequence[bool],
    **params: Unpack[Params],
) -> list[Array]:
    (ticket, route, *arrays), flags = operands, unknown[2:]
    known = [x for x, is_unknown in zip(arrays, flags, strict=True) if not is_unknown]
    now = primitive(ticket, route, *known, **params) if known else []
    if primitive is wait_p and known:
        route = now.pop(0)
    tangents = [x for x, is_unknown in zip(arrays, flags, strict=True) if is_unknown]
    later = defer(ticket, route, *tangents, **params | {"status": None, "derivative": True})
    later = later[-len(tangents) :]
    return [route] * (primitive is wait_p) + [(later if flag else now).pop(0) for flag in flags]


def _transpose(
    other: Message,
    cotangents: Tangents,
    ticket: Array,
    route: Array,
    *arrays: Array | Linear,
    **params: Unpack[Params],
) -> Tangents:
    collectives.require_sum(params["op"])
    back = params | {"kind": _TRANSPOSES[params["kind"]], "status": None}
    return [None, None, *other(ticket, route, *cotangents[-len(arrays) :], **back)[-len(arrays) :]]


def _compare_masks(
    primitive: Message,
    mask: Array,
    ticket: Array,
    route: Array,
    *arrays: Array,
    **params: Unpack[Params],
) -> list[Array]:
    """The mask goes ahead in a request of its own, since a start must not block."""
    kind, own = params["kind"], params | {"status": None}
    if kind is Kind.ALLREDUCE:
        mask, own = xp.stack([mask, ~mask]), own | {"op": MPI.LOR}
    results = primitive(2 * ticket + 1, route, mask, **own)
    if primitive is wait_p:
        route, theirs = results
        if kind is Kind.ALLREDUCE:
            raise_if_masks_differ(xp.any(theirs[0] & theirs[1]))
        elif kind is Kind.RECV:
            raise_if_masks_differ((route[0] != MPI.PROC_NULL) & xp.any(theirs != mask))
    return [2 * ticket, route]


for _primitive, _other in (start_p, wait_p), (wait_p, start_p):
    _primitive.def_batching(functools.partial(_batch, _primitive))
    _primitive.def_jvp(functools.partial(_jvp, _primitive))
    _primitive.def_partial_eval(functools.partial(_partial_eval, _primitive))
    _primitive.def_transpose(functools.partial(_transpose, _other))
    _primitive.def_mask_check(functools.partial(_compare_masks, _primitive))


def _on_the_wire(arrays: Operands, params: Params) -> tuple[Array, Callable[[Array], Array]]:
    if params["kind"] is Kind.ALLREDUCE:
        return collectives.encoded(joined(arrays), params["op"])
    return joined(arrays), lambda arrived: arrived


def _zeros(arrays: Operands) -> list[Array]:
    return [xp.zeros(x.shape, x.dtype) for x in arrays]


@start_p.def_lowering
def _start(ticket: Array, route: Array, *arrays: Array, **params: Unpack[Params]) -> list[Array]:
    kind, op, (x, _) = params["kind"], params["op"], _on_the_wire(arrays, params)
    arguments = [
        *(pointer_to(params["comm"]), pointer_to(DATATYPES[x.dtype]), pointer_to(op)),
        *map(int64, (x.size, x.size * x.dtype.itemsize)),
        int64(collectives.purpose("Iallreduce", arrays[0].dtype, op, 0)),
        *map(int32, (kind, params["derivative"] * derivative_tags())),
    ]
    outgoing = joined([]) if kind is Kind.RECV else x
    call_adapter("Start", [ticket, route, outgoing], [], arguments, called=f"i{kind.name}")
    return _zeros(arrays)


@wait_p.def_lowering
def _wait(ticket: Array, route: Array, *tokens: Array, **params: Unpack[Params]) -> list[Array]:
    kind, (like, decode) = params["kind"], _on_the_wire(tokens, params)
    arguments = [
        pointer_to(params["status"]),
        *(int64(x.size * like.dtype.itemsize) for x in (like, tokens[0])),
        *map(int32, (params["derivative"] * derivative_tags(), tokens[0].dtype.kind in "fc")),
    ]
    types = [_ROUTE, (joined([]) if kind is Kind.SEND else like).type]
    route, arrived = call_adapter("Wait", [ticket, route], types, arguments, called=f"i{kind.name}")
    return [route, *(_zeros(tokens) if kind is Kind.SEND else parted(decode(arrived), tokens))]
