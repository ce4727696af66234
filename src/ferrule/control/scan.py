"""The primitive `scan(*consts, *carry, *xs; body, length, reverse, num_consts, num_carry)`.

`body` maps the constants, the carry and one row of each of `xs` to the next carry and one row of
each of `ys`. The results are the last carry and then `ys`. Its gradient stacks the residuals of
every step; with the parameter `checkpoint`, it recomputes them.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ferrule import primitives as prims
from ferrule.control.eager import compile_and_run, python_budget, work
from ferrule.control.loop_rules import (
    Loop,
    batch_step,
    guarding_outputs,
    hoist_residuals,
    jvp_step,
    partial_eval_step,
    prune_step,
    transpose_step,
    with_tangents,
    zero_step,
)
from ferrule.control.remat_partial_eval import partial_eval_checkpointed
from ferrule.control.while_loop import remat_loop_p
from ferrule.core.array import Array, HostArray, concrete, strong
from ferrule.core.dims import Size
from ferrule.core.evaluate import replay
from ferrule.core.flags import Flags, marked, merge, present, spread, unmarked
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
from ferrule.core.program import Program, Var
from ferrule.core.types import ShapedArray
from ferrule.primitives.cotangents import Cotangent, Cotangents, Forms, Mask, pack, unpack
from ferrule.transforms.batch import batched_type, example_type, leading_axes
from ferrule.transforms.higher_order import Batch, HigherOrder, Kept, require_types
from ferrule.transforms.partial_eval import Halves
from ferrule.transforms.stage import StagingTrace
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
        results = bind_all(self, [*consts, *carry, *xs], loop.with_body(body, consts, carry).params)
        return results[: len(carry)], results[len(carry) :]

    def most_runs(self, params: Params) -> Size:
        return params["length"]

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
        body, captures, nonzero = jvp_step(trace, loop, present(tangents))
        consts, carry, xs = with_tangents(loop, primals, tangents, nonzero)
        final, ys = self.run(loop, body, [*captures, *consts], carry, xs)
        count, num_ys = loop.num_carry, len(nonzero) - loop.num_carry
        return [*final[:count], *ys[:num_ys]], spread([*final[count:], *ys[num_ys:]], nonzero)

    def batch(self, batch: Batch, operands: Operands, axes: Axes, params: Params) -> Batched:
        loop = Loop(**params)
        const_axes, carry_axes, x_axes = loop.inputs(axes)
        consts, carry, xs = loop.inputs(list(map(batch.guard, operands, axes)))
        xs = [prims.moveaxis(x, 0, 1) if a == 0 else x for x, a in zip(xs, x_axes, strict=True)]
        row_axes = [None if axis is None else max(axis - 1, 0) for axis in x_axes]
        body, result_axes = batch_step(loop, [*const_axes, *carry_axes, *row_axes], batch)
        batched = present(loop.outputs(result_axes)[0])
        if batch.mask is not None:
            body = guarding_outputs(body, result_axes, batch)
        carry = [
            prims.batch_at(x, axis, batch.size) if flag else x
            for x, axis, flag in zip(carry, carry_axes, batched, strict=True)
        ]
        final, ys = self.run(loop, body, [*batch.operands, *consts], carry, xs)
        y_axes = [None if axis is None else axis + 1 for axis in loop.outputs(result_axes)[1]]
        return [*final, *ys], [*leading_axes(batched), *y_axes]

    def partial_eval(
        self, trace: StagingTrace, operands: Operands, unknown: Flags, params: Params
    ) -> list[Array]:
        loop = Loop(**params)
        if loop.checkpoint:
            return partial_eval_checkpointed(trace, self.run, remat_loop_p, loop, operands, unknown)
        halves, unknown = partial_eval_step(loop, unknown)
        groups = list(zip(loop.inputs(operands), loop.inputs(unknown), strict=True))
        halves, results, fixed, stacked = _run_known_half(
            loop, halves, *(unmarked(*group) for group in groups)
        )
        consts, carry, xs = (marked(*group) for group in groups)
        inputs, first_row = halves.unknown_inputs, len(consts) + len(carry)
        linear_body = Program(
            [*fixed, *inputs[:first_row], *stacked, *inputs[first_row:]],
            halves.unknown.equations,
            halves.unknown.outputs,
        )
        consts = [*fixed.values(), *consts]
        operands = [*consts, *carry, *stacked.values(), *xs]
        later = trace.record(self, operands, loop.with_body(linear_body, consts, carry).params)
        return merge(halves.unknown_outputs, later, results)

    def transpose(
        self, cotangents: Cotangents, operands: LinearOperands, params: Params
    ) -> Cotangents:
        loop = Loop(**params)
        consts, _, xs = loop.inputs(operands)
        to_final, to_ys = loop.outputs(cotangents)
        if loop.length == 0:  # zeros would meet the slopes of hoisted residuals, which may be NaN
            return [*[None] * len(consts), *to_final, *[None] * len(xs)]
        y_rows, y_forms = _as_rows(to_ys, loop.length)
        back = transpose_step(loop, consts, linear_flags(xs), to_final, y_forms)
        state, stacked = self.run(
            loop._replace(reverse=not loop.reverse),
            back.body,
            back.consts,
            back.state,
            [*known_operands(xs), *y_rows],
        )
        return [*back.shares(state), *_from_rows(stacked, back.x_forms)]

    def dce(self, num_operands: int, used: Flags, params: Params) -> Kept:
        loop, operands, results = prune_step(Loop(**params), used)
        return Kept(loop.params, operands, results)

    def zero_results(self, zero: Flags, params: Params) -> Flags:
        return zero_step(Loop(**params), zero)


scan_p = _Scan("scan")


def _run_known_half(
    loop: Loop, halves: Halves, consts: Operands, carry: Operands, xs: Operands
) -> tuple[Halves, list[Array], dict[Var, Array], dict[Var, Array]]:
    """Run the known half of a scan, stacking as few residuals as will do.

    Gives the halves for the residuals that it chose, the known results, the residuals that are
    the same at every step, and those that have a row for each step.
    """
    known_loop = loop.with_body(halves.known, consts, carry)
    x_vars = known_loop.inputs(halves.known.inputs)[2]
    y_atoms = known_loop.outputs(halves.known.outputs)[1]
    free = {*x_vars, *y_atoms}
    halves, fixed = hoist_residuals(halves, consts, carry, free, loop.length)
    extra = [var for var in halves.residuals if var not in free and var not in fixed]
    final, ys = scan_p.run(loop, halves.saving(extra), consts, carry, xs)
    rows = dict(zip([*y_atoms, *extra, *x_vars], [*ys, *xs], strict=True))
    stacked = {var: rows[var] for var in halves.residuals if var not in fixed}
    return halves, [*final, *ys[: len(y_atoms)]], fixed, stacked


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
