"""Batching by a loop over the lanes, for operations that cannot take a whole batch.

That is an effect, a primitive with no batching rule, or any user's primitive while some lanes are
off. A scan of conds skips those lanes, and still does when it has been transposed.
"""

from __future__ import annotations

from ferrule import ops
from ferrule.control.cond_rules import cond_p
from ferrule.control.scan_rules import Loop
from ferrule.core import hooks
from ferrule.core.array import Array
from ferrule.core.evaluate import replay
from ferrule.core.primitive import Axes, Operands, Params, Primitive, bind_all
from ferrule.core.types import BOOL, INDEX, ShapedArray
from ferrule.transforms.batch import Lanes, lane_type
from ferrule.transforms.flags import marked, merge, present, unmarked
from ferrule.transforms.higher_order import Batched
from ferrule.transforms.stage import stage_closed


def _map_lanes(
    primitive: Primitive, operands: Operands, axes: Axes, params: Params, lanes: Lanes
) -> Batched:
    types, batched = list(map(lane_type, operands, axes)), present(axes)
    once = stage_closed(lambda *xs: bind_all(primitive, xs, params), types, "vmap")

    def if_on(on: Array, inputs: Operands) -> list[Array]:
        skip = stage_closed(lambda *xs: list(map(ops.zeros_like, once.output_types)), types, "vmap")
        return cond_p.run(ops.convert(on, INDEX), inputs, (skip, once))

    if not any(batched) and (lanes.columns or not primitive.effect):
        return if_on(lanes.any_on(), operands), [None] * len(once.outputs)

    consts = unmarked(operands, batched)
    xs = [ops.moveaxis(x, a, 0) for x, a in zip(operands, axes, strict=True) if a is not None]

    def lane(*inputs: Array) -> list[Array]:
        own = merge(batched, inputs[len(consts) :], inputs)
        return replay(once, own) if lanes.mask is None else if_on(inputs[-1], own)

    mask_types = [ShapedArray((), BOOL)] * len(lanes.operands)
    lane_types = [*unmarked(types, batched), *marked(types, batched), *mask_types]
    body = stage_closed(lane, lane_types, "vmap")
    loop = Loop(body, lanes.size, reverse=False, num_consts=len(consts), num_carry=0)
    _, results = loop.run(body, consts, [], [*xs, *lanes.operands])
    return results, [0] * len(results)


hooks.map_lanes = _map_lanes
