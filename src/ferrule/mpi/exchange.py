"""The primitive behind `send`, `recv` and `sendrecv`: one message out, and one message in.

`exchange(route, *sent, *likes; num_sent, comm, status, derivative)` gives the route that matched,
and then an array for each of `likes`. A route is `(dest, sendtag, source, recvtag)`. The arrays of
each direction share a dtype and travel together; a direction that has none sends nothing.

Forward mode adds the tangents to the same message. A second message could deadlock a `sendrecv`
whose peer calls `recv` and then `send`. Reverse mode splits them off again, onto the matched route,
and the transpose is the same exchange the other way round.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from ferrule import primitives as prims
from ferrule.core.array import Array, HostArray
from ferrule.core.flags import Flags, marked, merge, present, spread, unmarked, without_none
from ferrule.core.primitive import (
    Axes,
    Batched,
    LinearOperands,
    Operands,
    Paired,
    Params,
    Tangents,
    bind_all,
)
from ferrule.core.types import Linear, ShapedArray, is_inexact
from ferrule.mpi.checks import raise_if_masks_differ
from ferrule.mpi.library import DATATYPES, MPI, derivative_tags, peer_count
from ferrule.mpi.native import call_adapter, int32, int64, pointer_to
from ferrule.primitives.cotangents import Cotangents, plain, unmasked
from ferrule.transforms.higher_order import Batch, HigherOrder
from ferrule.transforms.messages import tie_p, tied_zeros
from ferrule.transforms.stage import StagingTrace
from ferrule.transforms.tangents import TangentTrace

T = TypeVar("T")
_ROUTE = ShapedArray((4,), np.int32)


def exchange(
    x: Array | None,
    like: Array | None,
    route: tuple[int, int, int, int],
    comm: MPI.Comm,
    status: MPI.Status | None = None,
    derivative: bool = False,
) -> list[Array]:
    """Send `x` unless it is None; give a list of the array received, unless `like` is None."""
    sent, likes = without_none([x]), [] if like is None else [tied_zeros(like, [like])]
    if sent and likes and all(is_inexact(y.dtype) for y in (*sent, *likes)):
        # If a user's rule passes a tangent as either, both must wait for the backward pass.
        sent, likes = [tie_p.bind(*sent, *likes)], [tie_p.bind(*likes, *sent)]
    params = {"comm": comm, "status": status, "derivative": derivative}
    return _bind(HostArray(np.array(route, np.int32)), sent, likes, params)[1:]


def _bind(route: Array, sent: Operands, likes: Operands, params: Params) -> list[Array]:
    return bind_all(exchange_p, [route, *sent, *likes], params | {"num_sent": len(sent)})


def _directions(items: Sequence[T], params: Params) -> tuple[list[T], list[T]]:
    """Of an item for each operand, those of `sent` and those of `likes`."""
    return list(items[1 : 1 + params["num_sent"]]), list(items[1 + params["num_sent"] :])


class _Exchange(HigherOrder):
    def types(self, operands: Sequence[ShapedArray], params: Params) -> list[ShapedArray]:
        return [_ROUTE, *_directions(operands, params)[1]]

    def jvp(
        self, trace: TangentTrace, primals: Operands, tangents: Tangents, params: Params
    ) -> Paired:
        (sent, likes), (d_sent, d_likes) = (
            _directions(primals, params),
            _directions(tangents, params),
        )
        results = _bind(
            primals[0], sent + without_none(d_sent), likes + without_none(d_likes), params
        )
        count = 1 + len(likes)
        return results[:count], [None, *spread(results[count:], present(d_likes))]

    def partial_eval(
        self, trace: StagingTrace, operands: Operands, unknown: Flags, params: Params
    ) -> list[Array]:
        groups = list(zip(_directions(operands, params), _directions(unknown, params), strict=True))
        (sent, likes), (d_sent, d_likes) = ([f(*g) for g in groups] for f in (unmarked, marked))
        route, *now = _bind(operands[0], sent, likes, params) if sent or likes else operands[:1]
        changes = {"num_sent": len(d_sent), "status": None, "derivative": True}
        _, *later = trace.record(self, [route, *d_sent, *d_likes], params | changes)
        return [route, *merge(_directions(unknown, params)[1], later, now)]

    def transpose(
        self, cotangents: Cotangents, operands: LinearOperands, params: Params
    ) -> Cotangents:
        route, (sent, likes) = operands[0], _directions(operands, params)
        assert isinstance(route, Array)
        back = prims.concatenate([prims.slice_axis(route, 0, start, 2) for start in (2, 0)], 0)
        returning = list(map(prims.instantiate, map(plain, cotangents[1:]), map(_type, likes)))
        expected = [tied_zeros(_type(x), returning) for x in sent]
        _, *shares = _bind(back, returning, expected, params)
        return [None, *map(unmasked, shares), *[None] * len(likes)]

    def batch(self, batch: Batch, operands: Operands, axes: Axes, params: Params) -> Batched:
        route = operands[0] if axes[0] is None else _common_route(operands[0], axes[0])
        batched = [axis is not None or not batch.shares_messages for axis in axes]
        whole = [
            prims.batch_at(x, axis, batch.size) if flag else x
            for x, axis, flag in zip(operands[1:], axes[1:], batched[1:], strict=True)
        ]
        results = bind_all(self, [route, *whole], params)
        return results, [None, *(0 if flag else None for flag in _directions(batched, params)[1])]

    def zero_results(self, zero: Flags, params: Params) -> Flags:
        return [False, *_directions(zero, params)[1]]


def _type(x: Array | Linear) -> ShapedArray:
    return ShapedArray(x.shape, x.dtype)


def _common_route(routes: Array, axis: int) -> Array:
    """A batched branch saves its route once for each lane. Those that are off hold zeros."""
    highest, lowest = prims.reduce_max(routes, [axis]), prims.reduce_min(routes, [axis])
    return prims.select(prims.gt(highest, 0), highest, lowest)


def _agree_on_mask(mask: Array, operands: Operands, axes: Axes, **params: Any) -> Batched:
    """The mask goes ahead, and the message follows on the route that it matched."""
    route = operands[0] if axes[0] is None else _common_route(operands[0], axes[0])
    sent, likes = ([mask] if direction else [] for direction in _directions(operands, params))
    route, *arrived = _bind(route, sent, likes, params | {"status": None})
    if arrived:
        has_peer = prims.ne(prims.reshape(prims.slice_axis(route, 0, 2, 1), ()), MPI.PROC_NULL)
        differ = prims.reduce_max(prims.ne(arrived[0], mask), [0])
        raise_if_masks_differ(prims.bitwise_and(has_peer, differ))
    return [route, *operands[1:]], [None, *axes[1:]]


exchange_p = _Exchange("mpi_exchange")
exchange_p.effect = "linear"
exchange_p.rules["agree_on_mask"] = _agree_on_mask


@exchange_p.def_lowering
def _lower(*operands: Array, **params: Any) -> list[Array]:
    (sent, likes), comm = _directions(operands, params), params["comm"]
    flat = [prims.reshape(x, (x.size,)) for x in sent]
    outgoing = prims.concatenate(flat, 0) if sent else HostArray(np.empty(0, np.uint8))
    *starts, total = itertools.accumulate((like.size for like in likes), initial=0)
    incoming = ShapedArray((total,), likes[0].dtype if likes else np.uint8)
    values = [
        pointer_to(params["status"]),
        *map(pointer_to, (comm, DATATYPES[outgoing.dtype], DATATYPES[incoming.dtype])),
        *map(int64, (outgoing.size, total, likes[0].size if likes else 0)),
        int64(total * incoming.dtype.itemsize),
        *map(int32, (len(sent), len(likes), params["derivative"] * derivative_tags())),
        int32(peer_count(comm)),
    ]
    route, arrived = call_adapter("Exchange", [operands[0], outgoing], [_ROUTE, incoming], values)
    pieces = zip(likes, starts, strict=True)
    return [
        route,
        *(prims.reshape(prims.slice_axis(arrived, 0, n, x.size), x.shape) for x, n in pieces),
    ]
