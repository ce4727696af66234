"""The primitive `remat_loop`: the linear half of a loop whose residuals were not stacked.

Its operands are a count, the constants and the carry of `source`, and those of `body`. That many
steps of `source` give a row of residuals each, as a scan gives `ys`. `body` takes the rows as a
scan takes `xs`, the last first if `reverse`, and its last carry is the result. So transposing
leaves `source` alone and flips `reverse`. `source` has no effects, since it may run many times.

Memory is laid out only when this is lowered, after `vmap` has decided how large a row is.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from ferrule import primitives as prims
from ferrule.control import loop_rules as rules
from ferrule.control import revolve
from ferrule.control.call import inline_calls
from ferrule.control.eager import compile_and_run, python_budget, work
from ferrule.control.loop_rules import Loop, as_loop
from ferrule.core.array import Array, strong
from ferrule.core.dims import Size
from ferrule.core.evaluate import replay
from ferrule.core.flags import Flags, spread
from ferrule.core.primitive import Axes, Batched, LinearOperands, Operands, Paired, Params, Tangents
from ferrule.core.program import Program
from ferrule.core.trace import under
from ferrule.core.types import BOOL, INDEX, ShapedArray, is_inexact
from ferrule.primitives.cotangents import Cotangents
from ferrule.transforms.batch import select_examples
from ferrule.transforms.dead_code import dce
from ferrule.transforms.higher_order import Batch, HigherOrder, Kept, Wiring, require_types
from ferrule.transforms.residuals import makes_masks, origins
from ferrule.transforms.stage import StagingTrace, stage_closed
from ferrule.transforms.tangents import TangentTrace
from ferrule.transforms.transpose import known_operands, linear_flags

T = TypeVar("T")


class Remat(NamedTuple):
    """The parameters. The count is at most `length`, which may be infinite."""

    source: Program
    body: Program
    num_rows: int
    reverse: bool
    length: Size | float

    @property
    def producer(self) -> Loop:
        """`source` as the body of a scan."""
        num_carry = len(self.source.outputs) - self.num_rows
        return as_loop(self.source, len(self.source.inputs) - num_carry, num_carry)

    @property
    def consumer(self) -> Loop:
        """`body` as the body of a scan."""
        num_carry = len(self.body.outputs)
        num_consts = len(self.body.inputs) - num_carry - self.num_rows
        return as_loop(self.body, num_consts, num_carry)

    @property
    def row_types(self) -> list[ShapedArray]:
        return self.producer.outputs(self.source.output_types)[1]

    def inputs(self, items: Sequence[T]) -> tuple[T, list[T], list[T]]:
        """An item for each operand, as those of the count, `source` and `body`."""
        stop = 1 + len(self.source.inputs)
        return items[0], list(items[1:stop]), list(items[stop:])

    def with_programs(self, source: Program, body: Program, num_rows: int) -> Remat:
        return self._replace(source=source, body=body, num_rows=num_rows)

    def steps(self, run: revolve.RunWhile, operands: Operands) -> revolve.Steps:
        count, for_source, for_body = self.inputs(strong(operands))
        source_consts, start, _ = self.producer.inputs(for_source)
        consts, carry, _ = self.consumer.inputs(for_body)

        def source(state: Operands) -> tuple[Operands, Operands]:
            results = replay(self.source, [*source_consts, *state])
            return results[: len(state)], results[len(state) :]

        def visit(carry: Operands, rows: Operands) -> list[Array]:
            return replay(self.body, [*consts, *carry, *rows])

        return revolve.Steps(run, count, source, start, visit, carry)


class RematLoop(HigherOrder):
    """It stands for while loops, whose own gradient it is, so it is told how to bind those."""

    def __init__(self, run_while: revolve.RunWhile) -> None:
        super().__init__("remat_loop")
        self.run_while = run_while
        self.def_lowering(lambda *xs, **params: self.as_while_loops(xs, params, revolve.TO_RUN))

    def run(
        self, loop: Remat, count: Array, for_source: Operands, for_body: Operands
    ) -> list[Array]:
        if not loop.body.outputs and not loop.body.effects:
            return []
        return self.bind(count, *for_source, *for_body, **loop._asdict())

    def as_while_loops(
        self, operands: Operands, params: Params, budget: revolve.Budget
    ) -> list[Array]:
        loop = Remat(**params)
        steps = loop.steps(self.run_while, operands)
        if not loop.reverse or not loop.num_rows:
            return revolve.visit_in_order(steps)
        return revolve.visit_in_reverse(steps, loop.row_types, loop.length, budget)

    def most_runs(self, params: Params) -> Size | float:
        return params["length"]

    def wiring(self, params: Params) -> Wiring:
        loop = Remat(**params)
        return Wiring([loop.body], 1 + len(loop.source.inputs), loop.consumer.carry)

    def types(self, operands: Sequence[ShapedArray], params: Params) -> list[ShapedArray]:
        loop = Remat(**params)
        consts, carry, rows = loop.consumer.inputs(loop.body.input_types)
        expected = [ShapedArray((), INDEX), *loop.source.input_types, *consts, *carry]
        require_types("the operands of this rematerialised loop", operands, expected)
        require_types("the rows of this rematerialised loop", loop.row_types, rows)
        require_types("the carry that the body of this loop returns", loop.body.output_types, carry)
        return carry

    def _evaluate(self, operands: Operands, params: Params) -> list[Array]:
        loop = Remat(**params)
        _, count, source, start, visit, carry = loop.steps(self.run_while, operands)
        if count and int(count) * (work(loop.source) + work(loop.body)) > python_budget():
            return compile_and_run(self, operands, params)
        state: Operands = start
        saved = []
        for _ in range(int(count)):
            state, rows = source(state)
            saved.append(rows)
        return functools.reduce(visit, reversed(saved) if loop.reverse else saved, carry)

    def jvp(
        self, trace: TangentTrace, primals: Operands, tangents: Tangents, params: Params
    ) -> Paired:
        loop = Remat(**params)
        count, for_source, for_body = loop.inputs(primals)
        _, d_source, d_body = loop.inputs(tangents)
        source, for_source, flags = rules.jvp_loop(trace, loop.producer, for_source, d_source)
        in_rows = loop.producer.outputs(flags)[1]
        body, for_body, in_carry = rules.jvp_loop(trace, loop.consumer, for_body, d_body, in_rows)
        loop = loop.with_programs(source.body, body.body, loop.num_rows + sum(in_rows))
        results = self.run(loop, count, for_source, for_body)
        return results[: len(in_carry)], spread(results[len(in_carry) :], in_carry)

    def batch(self, batch: Batch, operands: Operands, axes: Axes, params: Params) -> Batched:
        loop = Remat(**params)
        count, for_source, for_body = loop.inputs(list(map(batch.guard, operands, axes)))
        count_axis, source_axes, body_axes = loop.inputs(axes)
        uneven = count_axis is not None or batch.mask is not None
        if uneven:
            count = prims.batch_at(count, count_axis, batch.size)
            count = count if batch.mask is None else prims.select(batch.mask, count, 0)
            batch = batch._replace(mask=prims.gt(count, 0))
        source, for_source, own = rules.batch_loop(batch, loop.producer, for_source, source_axes)
        state_axes, row_axes = loop.producer.outputs(own)
        body, for_body, carry_axes = rules.batch_loop(
            batch, loop.consumer, for_body, [*body_axes, *row_axes], whole_carry=uneven
        )
        loop = loop.with_programs(source, body, loop.num_rows)
        if not uneven:
            return self.run(loop, count, for_source, for_body), carry_axes
        longest = _for_the_longest(loop, count, for_source, for_body, state_axes)
        return self.run(*longest, for_body), carry_axes

    def partial_eval(
        self, trace: StagingTrace, operands: Operands, unknown: Flags, params: Params
    ) -> list[Array]:
        loop = Remat(**params)
        with under(trace):
            operands = _guarding_consts(loop, operands, unknown)
        if loop.reverse and makes_masks(loop.body):
            loop, operands = _keeping_masks(loop, operands)
        with under(trace):
            return self.as_while_loops(operands, loop._asdict(), revolve.TO_DIFFERENTIATE)

    def transpose(
        self, cotangents: Cotangents, operands: LinearOperands, params: Params
    ) -> Cotangents:
        loop = Remat(**params)
        count, for_source, for_body = loop.inputs(operands)
        if not isinstance(count, Array) or any(linear_flags(for_source)):
            raise prims.not_linear("the steps of a loop")
        consts = loop.consumer.inputs(for_body)[0]
        back = rules.transpose_step(loop.consumer, consts, [False] * loop.num_rows, cotangents)
        loop = loop._replace(body=back.body, reverse=not loop.reverse)
        state = self.run(loop, count, known_operands(for_source), [*back.consts, *back.state])
        return [*[None] * (1 + len(for_source)), *back.finish(state)]

    def dce(self, num_operands: int, used: Flags, params: Params) -> Kept:
        loop = Remat(**params)
        consumer, read, _ = rules.dce_step(loop.consumer, used)
        consts, carry, rows = loop.consumer.inputs(read)
        no_state = [False] * loop.producer.num_carry
        producer, for_source, _ = rules.dce_step(loop.producer, no_state + rows)
        smaller = loop.with_programs(producer.body, consumer.body, sum(rows))
        return Kept(smaller._asdict(), [True, *for_source, *consts, *carry], carry)

    def zero_results(self, zero: Flags, params: Params) -> Flags:
        loop = Remat(**params)
        given = [*loop.inputs(zero)[2], *[False] * loop.num_rows]
        return rules.zero_step(loop.consumer, given)


def _guarding_consts(loop: Remat, operands: Operands, unknown: Flags) -> Operands:
    """Masks the cotangents of residuals that were hoisted out of a loop that then took no step."""
    count, _, for_body = loop.inputs(operands)
    first, ran = len(operands) - len(for_body), prims.gt(count, 0)
    consts = range(first, first + loop.consumer.num_consts)
    return [
        prims.select(ran, x, 0) if position in consts and flag and is_inexact(x.dtype) else x
        for position, (x, flag) in enumerate(zip(operands, unknown, strict=True))
    ]


def _keeping_masks(loop: Remat, operands: Operands) -> tuple[Remat, Operands]:
    """The same loop and its operands, with a body that computes its rows from their origins."""
    count, for_source, for_body = loop.inputs(operands)
    step, num_consts = inline_calls(loop.source), loop.producer.num_consts
    const_vars, (state, rows) = step.inputs[:num_consts], loop.producer.outputs(step.outputs)
    again = origins(step.with_outputs(rows), num_consts)
    saved = [var for var in again.inputs if var not in const_vars]
    again = again.with_inputs([*const_vars, *saved])

    def body(consts: Operands, own: Operands, row: Operands) -> list[Array]:
        return replay(loop.body, [*own, *replay(again, [*consts, *row])])

    source, _ = dce(step.with_outputs([*state, *saved]))
    consumer = stage_closed(body, [const_vars, for_body, saved], "a loop")
    operands = [count, *for_source, *for_source[:num_consts], *for_body]
    return loop.with_programs(source, consumer, len(saved)), operands


def _for_the_longest(
    loop: Remat, counts: Array, for_source: Operands, for_body: Operands, state_axes: Axes
) -> tuple[Remat, Array, Operands]:
    """A loop of the most steps that any example takes, their number, and its source's operands.

    The programs of `loop` take a mask of the examples first. Each is on for its own count of steps.
    """

    def source(counts: Array, own: Operands, step: Array) -> list[Array]:
        on = prims.gt(counts, step)
        after, rows = loop.producer.outputs(replay(loop.source, [on, *own]))
        triples = zip(after, own[len(own) - len(after) :], state_axes, strict=True)
        state = [x if a is None else select_examples(on, [x], [old])[0] for x, old, a in triples]
        return [*state, prims.add(step, 1), *rows, on]

    def body(own: Operands, rows: Operands, on: Array) -> list[Array]:
        after = replay(loop.body, [on, *own, *rows])
        return select_examples(on, after, own[len(own) - len(after) :])

    zero, mask = prims.scalar(0, INDEX), ShapedArray(counts.shape, BOOL)
    producer = stage_closed(source, [counts, for_source, zero], "vmap")
    consumer = stage_closed(body, [for_body, loop.row_types, mask], "vmap")
    longest = prims.reduce_max(prims.concatenate([counts, prims.reshape(zero, (1,))], 0), [0])
    loop = loop.with_programs(producer, consumer, loop.num_rows + 1)
    return loop, longest, [counts, *for_source, zero]
