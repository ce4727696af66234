"""Batching by a loop over the examples, for operations that cannot take a whole batch.

That is an effect, a primitive with no batching rule, or any user's primitive while some examples
are off. A scan of conds skips those, and still does when it has been transposed. A message is the
exception: its peer expects one for the whole batch, so that is sent if any example is on.
"""

from __future__ import annotations

from ferrule import primitives as prims
from ferrule.control.cond import cond_p
from ferrule.control.loop_rules import Loop
from ferrule.control.scan import scan_p
from ferrule.core.array import Array
from ferrule.core.evaluate import replay
from ferrule.core.flags import marked, merge, present, unmarked
from ferrule.core.primitive import Axes, Batched, Operands, Params, Primitive, bind_all
from ferrule.core.program import Program
from ferrule.core.types import BOOL, INDEX, ShapedArray
from ferrule.transforms.batch import example_type, run_batched, takes_batches
from ferrule.transforms.calls import Call, replay_program
from ferrule.transforms.higher_order import Batch
from ferrule.transforms.messages import communicates, is_message
from ferrule.transforms.stage import stage_closed


class _ExampleLoop(Call):
    """`example_loop(*operands; program)` holds a loop that runs an effect for each example.

    An outer batch repeats it whole. Batching the scan inside would put the inner example first.
    """

    def batch(self, batch: Batch, operands: Operands, axes: Axes, params: Params) -> Batched:
        if batch.columns or not params["program"].effects:
            return super().batch(batch, operands, axes, params)
        return map_examples(self, list(map(batch.guard, operands, axes)), axes, params, batch)


example_loop_p = _ExampleLoop("example_loop")
example_loop_p.def_lowering(replay_program)


def map_examples(
    primitive: Primitive, operands: Operands, axes: Axes, params: Params, batch: Batch
) -> Batched:
    if is_message(primitive) and takes_batches(primitive):
        return _one_message(primitive, operands, axes, params, batch)
    types, batched = list(map(example_type, operands, axes)), present(axes)
    once = stage_closed(lambda *xs: bind_all(primitive, xs, params), types, "vmap")
    shared = batch.shares_messages if communicates(once.effects) else batch.columns
    if not any(batched) and (shared or not once.effects):
        return _run_if(batch.any_on(), once, operands), [None] * len(once.outputs)

    consts = unmarked(operands, batched)
    xs = [prims.moveaxis(x, a, 0) for x, a in zip(operands, axes, strict=True) if a is not None]

    def example(shared: Operands, rows: Operands, on: Operands) -> list[Array]:
        own = merge(batched, rows, shared)
        return _run_if(on[0], once, own) if on else replay(once, own)

    mask_types = [ShapedArray((), BOOL)] * len(batch.operands)
    body = stage_closed(example, [consts, marked(types, batched), mask_types], "vmap")
    loop = Loop(body, batch.size, reverse=False, num_consts=len(consts), num_carry=0)

    def every_example(*inputs: Array) -> list[Array]:
        return scan_p.run(loop, body, inputs[: len(consts)], [], inputs[len(consts) :])[1]

    inputs = [*consts, *xs, *batch.operands]
    if once.effects:
        results = example_loop_p.run(stage_closed(every_example, inputs, "vmap"), inputs, {})
    else:
        results = every_example(*inputs)
    return results, [0] * len(results)


def _run_if(on: Array, program: Program, inputs: Operands) -> list[Array]:
    return cond_p.run(prims.convert(on, INDEX), inputs, (_skipping(program), program))


def _skipping(program: Program) -> Program:
    """A program of the same types that does nothing, and gives zeros."""
    return stage_closed(
        lambda *xs: list(map(prims.zeros_like, program.output_types)), program.input_types, "vmap"
    )


def _one_message(
    primitive: Primitive, operands: Operands, axes: Axes, params: Params, batch: Batch
) -> Batched:
    """The whole batch in one message, with zeros in the examples that are off; none if all are.

    If only some are on, a rule `agree_on_mask(mask, operands, axes, **params)` may first compare
    masks with the peer, and gives the operands and axes to send. If all are on, the message is an
    ordinary one, which a peer can match from outside any branch.
    """
    result_axes: list[int | None] = []

    def send(inputs: Operands, axes: Axes) -> list[Array]:
        results, result_axes[:] = run_batched(
            lambda *xs: bind_all(primitive, xs, params), inputs, axes, batch._replace(mask=None)
        )
        return results

    def send_some(mask: Array, *inputs: Array) -> list[Array]:
        on = batch._replace(mask=mask)
        cleared = [on.guard(x, axis, any_dtype=True) for x, axis in zip(inputs, axes, strict=True)]
        if "agree_on_mask" not in primitive.rules:
            return send(cleared, axes)
        return send(*primitive.rules["agree_on_mask"](mask, cleared, axes, **params))

    assert batch.mask is not None
    inputs = [batch.mask, *operands]
    some = stage_closed(send_some, inputs, "vmap")
    every = stage_closed(lambda mask, *xs: send(xs, axes), inputs, "vmap")
    any_on, all_on = (
        prims.convert(x, INDEX) for x in (batch.any_on(), prims.reduce_min(batch.mask, [0]))
    )
    results = cond_p.run(prims.add(any_on, all_on), inputs, (_skipping(some), some, every))
    return results, result_axes
