"""The primitive `retraced_loop`: the linear half of a loop whose residuals were not stacked.

Its operands are a count, the constants and the carry of `source`, and those of `body`. That many
steps of `source` give a row of residuals each, as a scan gives `ys`. `body` takes the rows as a
scan takes `xs`, the last first if `reverse`, and its last carry is the result. So transposing
leaves `source` alone and flips `reverse`. `source` has no effects, since it may run many times.

Memory is laid out only when this is lowered, after `vmap` has decided how large a row is.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from ferrule import ops
from ferrule.control import reversal
from ferrule.control.eager import compile_and_run, python_budget, work
from ferrule.control.row_origins import makes_masks, split_at_origins
from ferrule.control.scan_rules import Loop, batch_step, jvp_step, scan_p, transpose_step
from ferrule.core.array import Array
from ferrule.core.dims import Size
from ferrule.core.evaluate import replay
from ferrule.core.primitive import Axes, Operands, Params, Tangents, bind_all
from ferrule.core.program import Program
from ferrule.core.trace import under
from ferrule.core.types import BOOL, INDEX, ShapedArray, is_inexact
from ferrule.transforms.arguments import strong
from ferrule.transforms.batch import Lanes, leading_axes, select_lanes
from ferrule.transforms.cotangents import Cotangents
from ferrule.transforms.flags import Flags, marked, present, spread, without_none
from ferrule.transforms.higher_order import (
    Batched,
    HigherOrder,
    LinearOperands,
    Paired,
    Pruned,
    require_types,
)
from ferrule.transforms.jvp import JVPTrace
from ferrule.transforms.split import SplitTrace
from ferrule.transforms.stage import stage_closed
from ferrule.transforms.transpose import known_operands, linear_flags

T = TypeVar("T")


class Retraced(NamedTuple):
    """The parameters. The count is at most `length`, which may be infinite."""

    source: Program
    body: Program
    num_rows: int
    reverse: bool
    length: Size | float

    @property
    def giver(self) -> Loop:
        """`source` as the body of a scan."""
        num_carry = len(self.source.outputs) - self.num_rows
        return Loop(self.source, 0, False, len(self.source.inputs) - num_carry, num_carry)

    @property
    def taker(self) -> Loop:
        """`body` as the body of a scan."""
        num_carry = len(self.body.outputs)
        num_consts = len(self.body.inputs) - num_carry - self.num_rows
        return Loop(self.body, 0, False, num_consts, num_carry)

    @property
    def row_types(self) -> list[ShapedArray]:
        return self.giver.outputs(self.source.output_types)[1]

    def inputs(self, items: Sequence[T]) -> tuple[T, list[T], list[T]]:
        """An item for each operand, as those of the count, `source` and `body`."""
        stop = 1 + len(self.source.inputs)
        return items[0], list(items[1:stop]), list(items[stop:])

    def run(self, count: Array, for_source: Operands, for_body: Operands) -> list[Array]:
        if not self.body.outputs and not self.body.effects:
            return []
        return bind_all(retraced_loop_p, [count, *for_source, *for_body], self._asdict())

    def with_programs(self, source: Program, body: Program, num_rows: int) -> Retraced:
        return self._replace(source=source, body=body, num_rows=num_rows)

    def steps(self, operands: Operands) -> tuple[Array, Any, Operands, Any, Operands]:
        """The count, and each program as a function of its carry, followed by that carry."""
        count, for_source, for_body = self.inputs(strong(operands))
        giver = self.giver
        source_consts, start, _ = giver.inputs(for_source)
        consts, carry, _ = self.taker.inputs(for_body)

        def source(state: Operands) -> tuple[Operands, Operands]:
            return giver.outputs(replay(self.source, [*source_consts, *state]))

        def visit(carry: Operands, rows: Operands) -> Operands:
            return replay(self.body, [*consts, *carry, *rows])

        return count, source, start, visit, carry

    def as_plain_loops(self, operands: Operands, budget: reversal.Budget) -> list[Array]:
        steps = self.steps(operands)
        if not self.reverse or not self.num_rows:
            return reversal.visit_in_order(*steps)
        return reversal.visit_in_reverse(*steps, self.row_types, self.length, budget)


class _RetracedLoop(HigherOrder):
    def types(self, operands: Sequence[ShapedArray], params: Params) -> list[ShapedArray]:
        loop = Retraced(**params)
        consts, carry, rows = loop.taker.inputs(loop.body.input_types)
        expected = [ShapedArray((), INDEX), *loop.source.input_types, *consts, *carry]
        require_types("the operands of this retraced loop", operands, expected)
        require_types("the rows of this retraced loop", loop.row_types, rows)
        require_types("the carry that the body of this loop returns", loop.body.output_types, carry)
        return carry

    def _evaluate(self, operands: Operands, params: Params) -> list[Array]:
        loop = Retraced(**params)
        count, source, state, visit, carry = loop.steps(operands)
        if count and int(count) * (work(loop.source) + work(loop.body)) > python_budget():
            return compile_and_run(self, operands, params)
        saved = []
        for _ in range(int(count)):
            state, rows = source(state)
            saved.append(rows)
        return list(functools.reduce(visit, reversed(saved) if loop.reverse else saved, carry))

    def jvp(self, trace: JVPTrace, primals: Operands, tangents: Tangents, params: Params) -> Paired:
        loop = Retraced(**params)
        count, for_source, for_body = loop.inputs(primals)
        _, d_source, d_body = loop.inputs(tangents)
        anchors, mode = trace.anchors(loop.body), trace.reverse_mode
        source, flags = jvp_step(loop.giver, present(d_source), mode)
        in_state, in_rows = loop.giver.outputs(flags)
        body, in_carry = jvp_step(loop.taker, [*present(d_body), *in_rows], mode, bool(anchors))
        results = loop.with_programs(source, body, loop.num_rows + sum(in_rows)).run(
            count,
            _with_tangents(loop.giver, for_source, d_source, in_state),
            [*anchors, *_with_tangents(loop.taker, for_body, d_body, in_carry)],
        )
        return results[: len(in_carry)], spread(results[len(in_carry) :], in_carry)

    def batch(self, lanes: Lanes, operands: Operands, axes: Axes, params: Params) -> Batched:
        loop = Retraced(**params)
        count, for_source, for_body = loop.inputs(list(map(lanes.guard, operands, axes)))
        count_axis, source_axes, body_axes = loop.inputs(axes)
        uneven = count_axis is not None or lanes.mask is not None
        if uneven:
            count = ops.batch_at(count, count_axis, lanes.size)
            count = count if lanes.mask is None else ops.select(lanes.mask, count, 0)
            lanes = lanes._replace(mask=ops.gt(count, 0))
            everything = [True] * loop.taker.num_carry
            for_body = _batching_carry(loop.taker, for_body, body_axes, everything, lanes)
            body_axes[loop.taker.num_consts :] = leading_axes(everything)
        source, result_axes = batch_step(loop.giver, source_axes, lanes)
        state_axes, row_axes = loop.giver.outputs(result_axes)
        body, carry_axes = batch_step(loop.taker, [*body_axes, *row_axes], lanes)
        for_source = _batching_carry(
            loop.giver, for_source, source_axes, present(state_axes), lanes
        )
        for_body = _batching_carry(loop.taker, for_body, body_axes, present(carry_axes), lanes)
        loop = loop.with_programs(source, body, loop.num_rows)
        if not uneven:
            return loop.run(count, for_source, for_body), carry_axes
        return _run_for_the_longest(loop, count, for_source, for_body, state_axes), carry_axes

    def split(
        self, trace: SplitTrace, operands: Operands, unknown: Flags, params: Params
    ) -> list[Array]:
        loop = Retraced(**params)
        with under(trace):
            operands = _guarding_consts(loop, operands, unknown)
        if loop.reverse and makes_masks(loop.body):
            loop, operands = _keeping_masks(loop, operands)
        with under(trace):
            return loop.as_plain_loops(operands, reversal.TO_DIFFERENTIATE)

    def transpose(
        self, cotangents: Cotangents, operands: LinearOperands, params: Params
    ) -> Cotangents:
        loop = Retraced(**params)
        count, for_source, for_body = loop.inputs(operands)
        if not isinstance(count, Array) or any(linear_flags(for_source)):
            raise ops.not_linear("the steps of a loop")
        consts = loop.taker.inputs(for_body)[0]
        back = transpose_step(loop.taker, consts, [False] * loop.num_rows, cotangents)
        state = loop._replace(body=back.body, reverse=not loop.reverse).run(
            count, known_operands(for_source), [*back.consts, *back.state]
        )
        return [*[None] * (1 + len(for_source)), *back.shares(state)]

    def prune(self, num_operands: int, used: Flags, params: Params) -> Pruned:
        loop = Retraced(**params)
        taker = scan_p.prune(len(loop.body.inputs), used, loop.taker._asdict())
        consts, carry, rows = loop.taker.inputs(taker.operands)
        wanted = [*[False] * loop.giver.num_carry, *rows]
        giver = scan_p.prune(len(loop.source.inputs), wanted, loop.giver._asdict())
        pruned = loop.with_programs(giver.params["body"], taker.params["body"], sum(rows))
        return Pruned(pruned._asdict(), [True, *giver.operands, *consts, *carry], carry)

    def zero_results(self, zero: Flags, params: Params) -> Flags:
        loop = Retraced(**params)
        given = [*loop.inputs(zero)[2], *[False] * loop.num_rows]
        return scan_p.zero_results(given, loop.taker._asdict())


retraced_loop_p = _RetracedLoop("retraced_loop")


@retraced_loop_p.def_lowering
def _lower(*operands: Array, **params: Any) -> list[Array]:
    return Retraced(**params).as_plain_loops(operands, reversal.TO_RUN)


def _guarding_consts(loop: Retraced, operands: Operands, unknown: Flags) -> Operands:
    """Masks the cotangents of residuals that were hoisted out of a loop that then took no step."""
    count, _, for_body = loop.inputs(operands)
    first, ran = len(operands) - len(for_body), ops.gt(count, 0)
    consts = range(first, first + loop.taker.num_consts)
    return [
        ops.select(ran, x, 0) if position in consts and flag and is_inexact(x.dtype) else x
        for position, (x, flag) in enumerate(zip(operands, unknown, strict=True))
    ]


def _keeping_masks(loop: Retraced, operands: Operands) -> tuple[Retraced, Operands]:
    """The same loop and its operands, with a body that computes its rows from their origins."""
    count, for_source, for_body = loop.inputs(operands)
    consts, state, _ = loop.giver.inputs(for_source)
    source, rows_from = split_at_origins(loop.source, len(consts), len(state))
    origins, first = rows_from.input_types[len(consts) :], len(consts) + len(for_body)

    def body(*inputs: Array) -> list[Array]:
        rows = replay(rows_from, [*inputs[: len(consts)], *inputs[first:]])
        return replay(loop.body, [*inputs[len(consts) : first], *rows])

    types = [*(x.type for x in (*consts, *for_body)), *origins]
    loop = loop.with_programs(source, stage_closed(body, types, "a loop"), len(origins))
    return loop, [count, *for_source, *consts, *for_body]


def _with_tangents(loop: Loop, primals: Operands, tangents: Tangents, nonzero: Flags) -> Operands:
    """The constants and the carry, each followed by their tangents."""
    consts, carry, _ = loop.inputs(primals)
    d_consts, d_carry, _ = loop.inputs(tangents)
    filled = [ops.instantiate(*pair) for pair in marked(zip(d_carry, carry, strict=True), nonzero)]
    return [*consts, *without_none(d_consts), *carry, *filled]


def _batching_carry(
    loop: Loop, operands: Operands, axes: Axes, batched: Flags, lanes: Lanes
) -> list[Array]:
    consts, carry, _ = loop.inputs(operands)
    triples = zip(carry, loop.inputs(axes)[1], batched, strict=True)
    return [*consts, *(ops.batch_at(x, a, lanes.size) if flag else x for x, a, flag in triples)]


def _run_for_the_longest(
    loop: Retraced, counts: Array, for_source: Operands, for_body: Operands, state_axes: Axes
) -> list[Array]:
    """Run programs that take a mask of lanes first. A lane is on for its own count of steps."""
    num_state, num_carry = len(state_axes), len(loop.body.outputs)
    zero = ops.scalar(0, INDEX)

    def source(counts: Array, *inputs: Array) -> list[Array]:
        *operands, step = inputs
        on = ops.gt(counts, step)
        results = replay(loop.source, [on, *operands])
        before = operands[len(operands) - num_state :]
        state = [
            new if axis is None else select_lanes(on, [new], [old])[0]
            for new, old, axis in zip(results, before, state_axes, strict=False)
        ]
        return [*state, ops.add(step, 1), *results[num_state:], on]

    def body(*inputs: Array) -> list[Array]:
        *operands, on = inputs
        carry = operands[len(for_body) - num_carry : len(for_body)]
        return select_lanes(on, replay(loop.body, [on, *operands]), carry)

    for_source = [counts, *for_source, zero]
    longest = ops.reduce_max(ops.concatenate([counts, ops.reshape(zero, (1,))], 0), [0])
    return loop.with_programs(
        stage_closed(source, [x.type for x in for_source], "vmap"),
        stage_closed(body, [*loop.body.input_types[1:], ShapedArray(counts.shape, BOOL)], "vmap"),
        loop.num_rows + 1,
    ).run(longest, for_source, for_body)
