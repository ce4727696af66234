"""The primitive `scan(*consts, *carry, *xs; body, length, reverse, num_consts, num_carry)`.

`body` maps the constants, the carry and one row of each of `xs` to the next carry and one row of
each of `ys`. The results are the last carry and then `ys`. Its gradient stacks the residuals of
every step; with the parameter `checkpoint`, it recomputes them.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain

import numpy as np

from ferrule import primitives as prims
from ferrule.control import loop_rules as rules
from ferrule.control.eager import compile_and_run, python_budget, work
from ferrule.control.loop_rules import Groups, Loop
from ferrule.control.nests import partial_eval_nest
from ferrule.control.remat_loop import Remat
from ferrule.control.revolve import read_row, write_row
from ferrule.control.undoing import UndoLog, undo_log
from ferrule.control.while_loop import remat_loop_p
from ferrule.core.array import Array, HostArray, concrete, strong
from ferrule.core.dims import Size
from ferrule.core.evaluate import replay
from ferrule.core.flags import Flags, merge, spread
from ferrule.core.primitive import Axes, Batched, LinearOperands, Operands, Paired, Params, Tangents
from ferrule.core.program import Program
from ferrule.core.types import INDEX, ShapedArray
from ferrule.primitives.cotangents import Cotangent, Cotangents, Forms, Mask, pack, unpack
from ferrule.transforms.batch import batched_type, example_type
from ferrule.transforms.higher_order import Batch, HigherOrder, Kept, Wiring, require_types
from ferrule.transforms.partial_eval import Halves
from ferrule.transforms.stage import StagingTrace, stage_closed
from ferrule.transforms.tangents import TangentTrace
from ferrule.transforms.transpose import known_operands, linear_flags


class _Scan(HigherOrder):
    operand_groups = ("num_consts", "num_carry")

    def run(
        self, loop: Loop, body: Program, consts: Operands, carry: Operands, xs: Operands
    ) -> tuple[list[Array], list[Array]]:
        """Scan `body` over the steps of `loop`; give its carry and `ys`."""
        if not body.outputs and not body.effects:
            return [], []
        results = self.bind(*consts, *carry, *xs, **loop.with_body(body, consts, carry).params)
        return results[: len(carry)], results[len(carry) :]

    def most_runs(self, params: Params) -> Size:
        return params["length"]

    def wiring(self, params: Params) -> Wiring:
        return Wiring([params["body"]], carry=Loop(**params).carry)

    def types(self, operands: Sequence[ShapedArray], params: Params) -> list[ShapedArray]:
        loop = Loop(**params)
        consts, carry, rows = loop.inputs(loop.body.input_types)
        next_carry, ys = loop.outputs(loop.body.output_types)
        xs = [batched_type(row, 0, loop.length) for row in rows]
        require_types("the operands of this scan", operands, [*consts, *carry, *xs])
        require_types("the carry that the body of this scan returns", next_carry, carry)
        return [*carry, *(batched_type(row, 0, loop.length) for row in ys)]

    def _evaluate(self, operands: Operands, params: Params) -> list[Array]:
        loop = Loop(**params)
        length = int(loop.length)
        if length and length * work(loop.body) > python_budget():
            return compile_and_run(self, operands, params)
        _, stacked_types = loop.outputs(self.types([x.type for x in operands], params))
        consts, carry, xs = loop.inputs(strong(operands))
        ys = [np.empty(tuple(map(int, type.shape)), type.dtype) for type in stacked_types]
        for step in reversed(range(length)) if loop.reverse else range(length):
            rows = [HostArray(concrete(x, "scan")[step, ...]) for x in xs]
            carry, rows_out = loop.outputs(replay(loop.body, [*consts, *carry, *rows]))
            for y, row in zip(ys, rows_out, strict=True):
                y[step, ...] = concrete(row, "scan")
        return [*carry, *map(HostArray, ys)]

    def jvp(
        self, trace: TangentTrace, primals: Operands, tangents: Tangents, params: Params
    ) -> Paired:
        loop = Loop(**params)
        derived, operands, nonzero = rules.jvp_loop(trace, loop, primals, tangents)
        final, ys = derived.outputs(self.bind(*operands, **derived.params))
        count, num_ys = loop.num_carry, len(nonzero) - loop.num_carry
        return [*final[:count], *ys[:num_ys]], spread([*final[count:], *ys[num_ys:]], nonzero)

    def batch(self, batch: Batch, operands: Operands, axes: Axes, params: Params) -> Batched:
        loop = Loop(**params)
        const_axes, carry_axes, x_axes = loop.inputs(axes)
        consts, carry, xs = loop.inputs(list(map(batch.guard, operands, axes)))
        xs = [prims.moveaxis(x, 0, 1) if a == 0 else x for x, a in zip(xs, x_axes, strict=True)]
        row_axes = [None if axis is None else max(axis - 1, 0) for axis in x_axes]
        body_axes = [*const_axes, *carry_axes, *row_axes]
        body, operands, result_axes = rules.batch_loop(batch, loop, [*consts, *carry], body_axes)
        if batch.mask is not None:
            body = rules.guarding_outputs(body, result_axes, batch)
        final, ys = self.run(loop, body, [*batch.operands, *consts], operands[len(consts) :], xs)
        final_axes, y_axes = loop.outputs(result_axes)
        return [*final, *ys], [*final_axes, *(None if a is None else a + 1 for a in y_axes)]

    def partial_eval(
        self, trace: StagingTrace, operands: Operands, unknown: Flags, params: Params
    ) -> list[Array]:
        def rule(operands: Operands, unknown: Flags, params: Params) -> list[Array]:
            loop = Loop(**params)
            halves, known, linear = rules.partial_eval_step(loop, operands, unknown)
            run = _run_checkpointed if loop.checkpoint else _run_stacking
            return merge(halves.unknown_outputs, *run(trace, loop, halves, known, linear))

        return partial_eval_nest(rule, self, operands, unknown, params)

    def transpose(
        self, cotangents: Cotangents, operands: LinearOperands, params: Params
    ) -> Cotangents:
        loop = Loop(**params)
        consts, _, xs = loop.inputs(operands)
        to_final, to_ys = loop.outputs(cotangents)
        if loop.length == 0:  # zeros would meet hoisted residuals' derivatives, which may be NaN
            return [*[None] * len(consts), *to_final, *[None] * len(xs)]
        y_rows, y_forms = _as_rows(to_ys, loop.length)
        back = rules.transpose_step(loop, consts, linear_flags(xs), to_final, y_forms)
        state, stacked = self.run(
            loop._replace(reverse=not loop.reverse),
            back.body,
            back.consts,
            back.state,
            [*known_operands(xs), *y_rows],
        )
        return [*back.finish(state), *_from_rows(stacked, back.x_forms)]

    def dce(self, num_operands: int, used: Flags, params: Params) -> Kept:
        loop, operands, results = rules.dce_step(Loop(**params), used)
        return Kept(loop.params, operands, results)

    def zero_results(self, zero: Flags, params: Params) -> Flags:
        return rules.zero_step(Loop(**params), zero)


scan_p = _Scan("scan")


def _run_stacking(
    trace: StagingTrace, loop: Loop, halves: Halves, known: Groups, linear: Groups
) -> tuple[Operands, Operands]:
    """The results of the unknown half and of the known one, which stacks as little as will do."""
    (consts, carry, xs), (d_consts, d_carry, d_xs) = known, linear
    x_vars = halves.known.inputs[len(consts) + len(carry) :]
    y_atoms = halves.known.outputs[len(carry) :]
    free = {*x_vars, *y_atoms}
    saved = rules.residuals_of(halves, consts, carry, loop.length, free)
    if log := undo_log(saved, halves, consts, carry, free):
        return _run_undoing(trace, loop, log, known, linear)
    halves, fixed, rows = saved.halves, saved.hoisted(), saved.rows
    extra = [var for var in saved.stacked if var not in free]
    final, ys = scan_p.run(loop, halves.saving(extra), consts, carry, xs)

    stacks = dict(zip([*y_atoms, *extra, *x_vars], [*ys, *xs], strict=True))
    for var, counter in saved.counters.items():
        steps = prims.iota((loop.length,))
        stacks[var] = counter.after(prims.rev(steps, [0]) if loop.reverse else steps)
    inputs, first_x = halves.unknown_inputs, len(d_consts) + len(d_carry)
    body = halves.unknown.with_inputs([*fixed, *inputs[:first_x], *rows, *inputs[first_x:]])
    d_consts = [*fixed.values(), *d_consts]
    operands = [*d_consts, *d_carry, *(stacks[var] for var in rows), *d_xs]
    later = trace.record(scan_p, operands, loop.with_body(body, d_consts, d_carry).params)
    return later, [*final, *ys]


def _run_checkpointed(
    trace: StagingTrace, loop: Loop, halves: Halves, known: Groups, linear: Groups
) -> tuple[Operands, Operands]:
    """The same, stacking only the results of effects. The other residuals are computed again."""
    consts, carry, xs = known
    chosen = rules.residuals_of(halves, consts, carry, loop.length)
    again, saved = rules.repeatable_step(chosen.halves.known, chosen.rows, len(consts), len(carry))
    final, ys = scan_p.run(loop, chosen.halves.saving(saved), consts, carry, xs)
    if loop.length == 0:
        return [*linear[1], *_zero_ys(loop, chosen.halves, linear)], [*final, *ys]

    def source(stacks: Operands, own: Operands, index: Array) -> list[Array]:
        results = replay(again, [*own, *(read_row(x, index) for x in stacks)])
        following = prims.add(index, -1 if loop.reverse else 1)
        return [*results[: len(carry)], following, *results[len(carry) :], index]

    first = prims.scalar(loop.length - 1 if loop.reverse else 0, INDEX)
    stacks = [*xs, *ys[len(ys) - len(saved) :]]
    producer = stage_closed(source, [stacks, [*consts, *carry], first], "a loop")
    operands = [*stacks, *consts, *carry, first]
    return _record_remat(trace, loop, chosen, linear, producer, operands, False), [*final, *ys]


def _run_undoing(
    trace: StagingTrace, loop: Loop, log: UndoLog, known: Groups, linear: Groups
) -> tuple[Operands, Operands]:
    """The same, for residuals that come last first, as the updates of some carries are undone."""
    (consts, carry, xs), saved = known, log.saved
    step, count = saved.halves.known, prims.scalar(loop.length, INDEX)
    x_vars, y_atoms = step.inputs[len(consts) + len(carry) :], step.outputs[len(carry) :]
    extra = [var for var in log.stacked if var not in (*x_vars, *y_atoms)]
    final, ys = scan_p.run(loop, saved.halves.saving(extra), consts, carry, xs)
    stacks = dict(zip([*y_atoms, *extra, *x_vars], [*ys, *xs], strict=True))
    strides = [-1 if loop.reverse else 1, *(each.stride for each in saved.counters.values())]

    def source(stacks: Operands, arrays: Operands, counts: Operands) -> list[Array]:
        index, *counters = counts = list(map(prims.sub, counts, strides))
        values = {var: read_row(x, index) for var, x in zip(log.stacked, stacks, strict=True)}
        arrays = log.undone(arrays, values)
        values |= dict(zip([*log.carries, *saved.counters], [*arrays, *counters], strict=True))
        return [*arrays, *counts, *(values[var] for var in saved.rows), index]

    end = prims.scalar(-1, INDEX) if loop.reverse else count
    groups = [
        [stacks[var] for var in log.stacked],
        [final[position] for position in log.carries.values()],
        [end, *(counter.after(count) for counter in saved.counters.values())],
    ]
    producer, operands = stage_closed(source, groups, "a loop"), list(chain(*groups))
    return _record_remat(trace, loop, saved, linear, producer, operands, True), [*final, *ys]


def _zero_ys(loop: Loop, halves: Halves, linear: Groups) -> list[Array]:
    types = halves.unknown.output_types[len(linear[1]) :]
    return [prims.zeros_like(batched_type(type, 0, loop.length)) for type in types]


def _record_remat(
    trace: StagingTrace,
    loop: Loop,
    saved: rules.Residuals,
    linear: Groups,
    source: Program,
    for_source: Operands,
    reverse: bool,
) -> Operands:
    """The unknown half as a `remat_loop`, whose `source` gives the rows and the index of a step.

    Its `xs` and `ys` ride in the carry, and are indexed there.
    """
    (d_consts, d_carry, d_xs), halves, fixed = linear, saved.halves, saved.hoisted()
    step = halves.unknown.with_inputs([*fixed, *halves.unknown_inputs, *saved.rows])
    own, d_ys = [*fixed.values(), *d_consts, *d_carry], _zero_ys(loop, halves, linear)

    def body(own: Operands, xs: Operands, ys: Operands, row: Operands, index: Array) -> list[Array]:
        results = replay(step, [*own, *(read_row(x, index) for x in xs), *row])
        pairs = zip(ys, results[len(d_carry) :], strict=True)
        return [*results[: len(d_carry)], *xs, *(write_row(*p, index, "add") for p in pairs)]

    count = prims.scalar(loop.length, INDEX)
    consumer = stage_closed(body, [own, d_xs, d_ys, saved.rows, count], "a loop")
    remat = Remat(source, consumer, len(saved.rows) + 1, reverse, loop.length)
    later = trace.record(remat_loop_p, [count, *for_source, *own, *d_xs, *d_ys], remat._asdict())
    return [*later[: len(d_carry)], *later[len(d_carry) + len(d_xs) :]]


def _as_rows(cotangents: Cotangents, length: Size) -> tuple[list[Array], Forms]:
    """Packed arrays with a row for each step, and the forms of those rows."""
    arrays, forms = pack(cotangents)
    rows = [x if x.shape else prims.broadcast_to(x, (length,)) for x in arrays]
    return rows, [
        form._replace(mask=example_type(form.mask, 0)) if form and form.mask else form
        for form in forms
    ]


def _from_rows(stacked: Operands, forms: Forms) -> Cotangents:
    """The inverse of `_as_rows`; a mask with one boolean a step is widened to its rows."""

    def widened(cotangent: Cotangent) -> Cotangent:
        value, mask, _ = cotangent
        if mask is None:
            return cotangent
        wide = Mask(
            lambda m: prims.broadcast_in_dim(m, value.shape, range(m.ndim)), mask, scalar=False
        )
        return Cotangent(value, wide)

    return [cotangent and widened(cotangent) for cotangent in unpack(stacked, forms)]
