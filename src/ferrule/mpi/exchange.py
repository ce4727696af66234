"""The primitive behind `send`, `recv` and `sendrecv`: one message out, and one message in.

`exchange(route, *sent, *likes; num_sent, comm, status, derivative)` gives the route that matched,
and then an array for each of `likes`. A route is `(dest, sendtag, source, recvtag)`. The arrays of
each direction share a dtype and travel together; a direction that has none sends nothing.

Forward mode adds the tangents to the same message. A second message could deadlock a `sendrecv`
whose peer calls `recv` and then `send`. In reverse mode, partial evaluation gives them a message of
their own on the matched route, and the transpose is the same exchange the other way round.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import TypedDict, TypeVar, Unpack

import numpy as np

from ferrule import Array, Linear, ShapedArray, lax
from ferrule import numpy as xp
from ferrule.extend import Axes, Message, Operands, Tangents, tie
from ferrule.mpi.checks import raise_if_masks_differ
from ferrule.mpi.library import DATATYPES, MPI, derivative_tags, peer_count
from ferrule.mpi.native import call_adapter, int32, int64, pointer_to

T = TypeVar("T")
_ROUTE = ShapedArray((4,), np.int32)


class _Params(TypedDict):
    num_sent: int
    comm: MPI.Comm
    status: MPI.Status | None
    derivative: bool


exchange_p = Message("mpi_exchange", multiple_results=True, headers=1)


def exchange(
    x: Array | None,
    like: Array | None,
    route: tuple[int, int, int, int],
    comm: MPI.Comm,
    status: MPI.Status | None = None,
    derivative: bool = False,
) -> list[Array]:
    """Send `x` unless it is None; give a list of the array received, unless `like` is None."""
    if x is not None and like is not None and {x.dtype.kind, like.dtype.kind} <= {"f", "c"}:
        # If a user's rule passes a tangent as either, both belong to the backward pass.
        x, like = tie(x, like), tie(like, x)
    params = _Params(num_sent=0, comm=comm, status=status, derivative=derivative)
    return _bind(xp.asarray(np.array(route, np.int32)), _given([x]), _given([like]), params)[1:]


def _bind(route: Array, sent: Operands, likes: Operands, params: _Params) -> list[Array]:
    return exchange_p(route, *sent, *likes, **params | {"num_sent": len(sent)})


def _directions(items: Sequence[T], params: _Params) -> tuple[list[T], list[T]]:
    """Of an item for each operand, those of `sent` and those of `likes`."""
    return list(items[1 : 1 + params["num_sent"]]), list(items[1 + params["num_sent"] :])


def _given(arrays: Tangents) -> list[Array]:
    return [x for x in arrays if x is not None]


@exchange_p.def_abstract_eval
def _types(*operands: ShapedArray, **params: Unpack[_Params]) -> list[ShapedArray]:
    return [_ROUTE, *_directions(operands, params)[1]]


@exchange_p.def_jvp
def _jvp(
    primals: Operands, tangents: Tangents, **params: Unpack[_Params]
) -> tuple[Operands, Tangents]:
    (sent, likes), (d_sent, d_likes) = _directions(primals, params), _directions(tangents, params)
    results = _bind(primals[0], sent + _given(d_sent), likes + _given(d_likes), params)
    count = 1 + len(likes)
    arrived = iter(results[count:])
    return results[:count], [None, *(None if d is None else next(arrived) for d in d_likes)]


@exchange_p.def_partial_eval
def _partial_eval(
    defer: Callable[..., list[Array]],
    operands: Operands,
    unknown: Sequence[bool],
    **params: Unpack[_Params],
) -> list[Array]:
    groups = _directions(list(zip(operands, unknown, strict=True)), params)
    sent, likes = ([x for x, is_unknown in group if not is_unknown] for group in groups)
    d_sent, d_likes = ([x for x, is_unknown in group if is_unknown] for group in groups)
    route, *now = _bind(operands[0], sent, likes, params) if sent or likes else operands[:1]
    own = _Params(num_sent=len(d_sent), comm=params["comm"], status=None, derivative=True)
    _, *later = defer(route, *d_sent, *d_likes, **own)
    return [route, *((later if is_unknown else now).pop(0) for _, is_unknown in groups[1])]


@exchange_p.def_transpose
def _transpose(
    cotangents: Tangents, route: Array, *arrays: Array | Linear, **params: Unpack[_Params]
) -> Tangents:
    sent, likes = _directions([route, *arrays], params)
    back = xp.concatenate([lax.slice(route, (2,), (4,)), lax.slice(route, (0,), (2,))])
    returning = [
        xp.zeros(like.shape, like.dtype) if cotangent is None else cotangent
        for cotangent, like in zip(cotangents[1:], likes, strict=True)
    ]
    expected = [tie(xp.zeros(x.shape, x.dtype), *returning) for x in sent]
    return [None, *_bind(back, returning, expected, params)[1:], *[None] * len(likes)]


@exchange_p.def_batching
def _batch(operands: Operands, axes: Axes, **params: Unpack[_Params]) -> tuple[Operands, Axes]:
    return exchange_p(*operands, **params), [None, *_directions(axes, params)[1]]


@exchange_p.def_zero_results
def _zero_results(zero: Sequence[bool], **params: Unpack[_Params]) -> list[bool]:
    return [False, *_directions(zero, params)[1]]


@exchange_p.def_mask_check
def _compare_masks(mask: Array, *operands: Array, **params: Unpack[_Params]) -> list[Array]:
    """The mask goes ahead, and the message follows on the route that it matched."""
    sent, likes = ([mask] if direction else [] for direction in _directions(operands, params))
    route, *arrived = _bind(operands[0], sent, likes, params | {"status": None})
    if arrived:
        raise_if_masks_differ((route[2] != MPI.PROC_NULL) & xp.any(arrived[0] != mask))
    return [route]


@exchange_p.def_lowering
def _lower(*operands: Array, **params: Unpack[_Params]) -> list[Array]:
    (sent, likes), comm = _directions(operands, params), params["comm"]
    outgoing, incoming = joined(sent), joined(likes)
    arguments = [
        pointer_to(params["status"]),
        pointer_to(comm),
        *(pointer_to(DATATYPES[x.dtype]) for x in (outgoing, incoming)),
        *map(int64, (outgoing.size, incoming.size, likes[0].size if likes else 0)),
        int64(incoming.size * incoming.dtype.itemsize),
        *map(int32, (len(sent), len(likes), params["derivative"] * derivative_tags())),
        int32(peer_count(comm)),
        *(int32(x.dtype.kind in "fc") for x in (outgoing, incoming)),
    ]
    types, called = [_ROUTE, incoming.type], "send, recv or sendrecv"
    route, arrived = call_adapter(
        "Exchange", [operands[0], outgoing], types, arguments, called=called
    )
    return [route, *parted(arrived, likes)]


def joined(arrays: Operands) -> Array:
    """One array, as most messages have, travels in its own shape."""
    if len(arrays) == 1:
        return arrays[0]
    return xp.concatenate(list(map(xp.ravel, arrays)) or [np.empty(0, np.uint8)])


def parted(message: Array, likes: Operands) -> list[Array]:
    """The inverse of `joined`."""
    if len(likes) == 1:
        return [message]
    pieces = zip(likes, itertools.accumulate((x.size for x in likes), initial=0), strict=False)
    return [lax.slice(message, (n,), (n + x.size,)).reshape(x.shape) for x, n in pieces]
