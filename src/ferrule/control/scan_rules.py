"""The primitive `scan(*consts, *carry, *xs; body, length, reverse, num_consts, num_carry)`.

`body` maps the constants, the carry and one row of each of `xs` to the next carry and one row of
each of `ys`. The results are the last carry and then `ys`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from ferrule import ops
from ferrule.control.call import inline_calls
from ferrule.control.checkpointed import is_checkpointed
from ferrule.control.eager import compile_and_run, python_budget, work
from ferrule.core.array import Array, HostArray, concrete
from ferrule.core.dims import Dim, Size, lower_bound
from ferrule.core.evaluate import replay
from ferrule.core.primitive import Axes, Builtin, Operands, Params, Tangents, bind_all
from ferrule.core.program import Atom, Constant, Equation, Program, Var
from ferrule.core.types import BOOL, INDEX, ShapedArray, is_inexact
from ferrule.transforms.arguments import strong
from ferrule.transforms.batch import Lanes, batch_program, batched_type, lane_type, leading_axes
from ferrule.transforms.cotangents import (
    Cotangent,
    Cotangents,
    Form,
    Forms,
    Mask,
    pack,
    packed_types,
    plain,
    unmasked,
    unpack,
)
from ferrule.transforms.flags import (
    Flags,
    fixpoint,
    marked,
    merge,
    present,
    spread,
    unmarked,
    without_none,
)
from ferrule.transforms.higher_order import (
    Batched,
    HigherOrder,
    LinearOperands,
    Paired,
    Pruned,
    require_types,
)
from ferrule.transforms.jvp import JVPTrace, jvp_program
from ferrule.transforms.prune import keep_inputs, prune
from ferrule.transforms.residuals import save_less
from ferrule.transforms.split import Halves, SplitTrace, split
from ferrule.transforms.stage import stage_closed
from ferrule.transforms.transpose import known_operands, linear_flags, transposed
from ferrule.transforms.zeros import zero_outputs

T = TypeVar("T")


class Loop(NamedTuple):
    """The parameters of a scan."""

    body: Program
    length: Size
    reverse: bool
    num_consts: int
    num_carry: int

    def inputs(self, items: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """An item for each operand, as those of the constants, the carry and `xs`."""
        start, stop = self.num_consts, self.num_consts + self.num_carry
        return list(items[:start]), list(items[start:stop]), list(items[stop:])

    def outputs(self, items: Sequence[T]) -> tuple[list[T], list[T]]:
        """An item for each result, as those of the carry and `ys`."""
        return list(items[: self.num_carry]), list(items[self.num_carry :])

    def only_carry(self, flags: Flags) -> list[bool]:
        """Flags for all the results, of which none of `ys` is marked."""
        return [*flags, *[False] * (len(self.body.outputs) - self.num_carry)]

    def params(self, body: Program, consts: Sequence[object], carry: Sequence[object]) -> Params:
        return self._replace(body=body, num_consts=len(consts), num_carry=len(carry))._asdict()

    def run(
        self, body: Program, consts: Operands, carry: Operands, xs: Operands
    ) -> tuple[list[Array], list[Array]]:
        """Bind a scan of another body over the same steps; give its carry and `ys`."""
        if not body.outputs and not body.effects:
            return [], []
        results = bind_all(scan_p, [*consts, *carry, *xs], self.params(body, consts, carry))
        return results[: len(carry)], results[len(carry) :]


class _Scan(HigherOrder):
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
                y[step] = concrete(row, "scan")
        return [*carry, *map(HostArray, ys)]

    def jvp(self, trace: JVPTrace, primals: Operands, tangents: Tangents, params: Params) -> Paired:
        loop = Loop(**params)
        consts, carry, xs = loop.inputs(primals)
        d_consts, d_carry, d_xs = loop.inputs(tangents)
        anchors = trace.anchors(loop.body)
        grouped, nonzero_results = jvp_step(
            loop, present(tangents), trace.reverse_mode, bool(anchors)
        )
        nonzero, count = loop.outputs(nonzero_results)[0], len(nonzero_results)
        pairs = marked(zip(d_carry, carry, strict=True), nonzero)
        final, ys = loop.run(
            grouped,
            [*anchors, *consts, *without_none(d_consts)],
            [*carry, *(ops.instantiate(*pair) for pair in pairs)],
            [*xs, *without_none(d_xs)],
        )
        num_ys = count - len(carry)
        slopes = spread([*final[len(carry) :], *ys[num_ys:]], nonzero_results)
        return [*final[: len(carry)], *ys[:num_ys]], slopes

    def batch(self, lanes: Lanes, operands: Operands, axes: Axes, params: Params) -> Batched:
        loop = Loop(**params)
        const_axes, carry_axes, x_axes = loop.inputs(axes)
        consts, carry, xs = loop.inputs(list(map(lanes.guard, operands, axes)))
        xs = [ops.moveaxis(x, 0, 1) if a == 0 else x for x, a in zip(xs, x_axes, strict=True)]
        row_axes = [None if axis is None else max(axis - 1, 0) for axis in x_axes]
        body, result_axes = batch_step(loop, [*const_axes, *carry_axes, *row_axes], lanes)
        batched = present(loop.outputs(result_axes)[0])
        if lanes.mask is not None:
            body = guarding_outputs(body, result_axes, lanes)
        carry = [
            ops.batch_at(x, axis, lanes.size) if flag else x
            for x, axis, flag in zip(carry, carry_axes, batched, strict=True)
        ]
        final, ys = loop.run(body, [*lanes.operands, *consts], carry, xs)
        y_axes = [None if axis is None else axis + 1 for axis in loop.outputs(result_axes)[1]]
        return [*final, *ys], [*leading_axes(batched), *y_axes]

    def split(
        self, trace: SplitTrace, operands: Operands, unknown: Flags, params: Params
    ) -> list[Array]:
        loop = Loop(**params)
        if is_checkpointed(loop.body):
            # That module is built on this one.
            from ferrule.control.retracing import split_checkpointed_scan

            return split_checkpointed_scan(trace, loop, operands, unknown)
        halves, unknown = split_step(loop, unknown)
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
        later = trace.record(self, operands, loop.params(linear_body, consts, carry))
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
        state, stacked = loop._replace(reverse=not loop.reverse).run(
            back.body, back.consts, back.state, [*known_operands(xs), *y_rows]
        )
        return [*back.shares(state), *_from_rows(stacked, back.x_forms)]

    def prune(self, num_operands: int, used: Flags, params: Params) -> Pruned:
        loop = Loop(**params)
        used_carry, used_ys = loop.outputs(used)
        carry = fixpoint(
            lambda flags: loop.inputs(prune(loop.body, [*flags, *used_ys])[1])[1], used_carry
        )
        body, needed = prune(loop.body, [*carry, *used_ys])
        consts, _, xs = loop.inputs(needed)
        needed = [*consts, *carry, *xs]
        pruned = loop._replace(
            body=keep_inputs(body, needed), num_consts=sum(consts), num_carry=sum(carry)
        )
        return Pruned(pruned._asdict(), needed, [*carry, *used_ys])

    def zero_results(self, zero: Flags, params: Params) -> Flags:
        loop = Loop(**params)
        consts, carry, xs = loop.inputs(zero)

        def nonzero_results(nonzero: Flags) -> list[bool]:
            given = [*consts, *(not flag for flag in nonzero), *xs]
            return [not flag for flag in zero_outputs(loop.body, given)]

        start = [not flag for flag in carry]
        nonzero = fixpoint(lambda flags: loop.outputs(nonzero_results(flags))[0], start)
        return [not flag for flag in (*nonzero, *loop.outputs(nonzero_results(nonzero))[1])]


scan_p = _Scan("scan")


def jvp_step(
    loop: Loop, given: Flags, reverse_mode: bool, anchored: bool = False
) -> tuple[Program, Flags]:
    """The JVP of a body for the `given` tangents, and which of its results have one.

    Each group of its inputs and outputs is followed by its tangents. Any anchor comes first.
    """
    d_consts, d_carry, d_xs = loop.inputs(given)

    def derive(nonzero: Flags) -> tuple[Program, Flags]:
        flags, force = [*d_consts, *nonzero, *d_xs], loop.only_carry(nonzero)
        return jvp_program(loop.body, flags, reverse_mode, force, anchored)

    nonzero = fixpoint(lambda flags: loop.outputs(derive(flags)[1])[0], d_carry)
    body, nonzero_results = derive(nonzero)
    count, variables = len(nonzero_results), body.inputs[anchored:]
    inputs = zip(
        loop.inputs(variables[: len(given)]),
        loop.inputs(spread(variables[len(given) :], [*d_consts, *nonzero, *d_xs])),
        strict=True,
    )
    outputs = zip(
        loop.outputs(body.outputs[:count]),
        loop.outputs(spread(body.outputs[count:], nonzero_results)),
        strict=True,
    )
    grouped = Program(
        list(body.inputs[:anchored])
        + without_none(var for group, d_group in inputs for var in (*group, *d_group)),
        body.equations,
        without_none(atom for group, d_group in outputs for atom in (*group, *d_group)),
    )
    return grouped, nonzero_results


def batch_step(loop: Loop, axes: Axes, lanes: Lanes) -> tuple[Program, Axes]:
    """A body for inputs batched along `axes`, and its results' axes. The carry's are 0 or None."""
    const_axes, carry_axes, row_axes = loop.inputs(axes)

    def derive(batched: Flags) -> tuple[Program, Axes]:
        given = [*const_axes, *leading_axes(batched), *row_axes]
        return batch_program(loop.body, given, lanes, loop.only_carry(batched))

    return derive(fixpoint(lambda f: present(loop.outputs(derive(f)[1])[0]), present(carry_axes)))


def split_step(loop: Loop, unknown: Flags) -> tuple[Halves, Flags]:
    """The halves of a body, and its unknown inputs: all of the carry that ever becomes so."""
    consts, carry, xs = loop.inputs(unknown)
    body = inline_calls(loop.body)  # so that a jit inside hides no residual's origin

    def derive(flags: Flags) -> Halves:
        return split(body, [*consts, *flags, *xs], loop.only_carry(flags))

    carry = fixpoint(lambda flags: loop.outputs(derive(flags).unknown_outputs)[0], carry)
    return derive(carry), [*consts, *carry, *xs]


def guarding_outputs(body: Program, axes: Axes, lanes: Lanes) -> Program:
    """A mask on the carry does not survive a step, so each step's results renew it."""

    def guarded(mask: Array, *inputs: Array) -> list[Array]:
        return list(map(lanes._replace(mask=mask).guard, replay(body, [mask, *inputs]), axes))

    return stage_closed(guarded, body.input_types, "vmap")


def _run_known_half(
    loop: Loop, halves: Halves, consts: Operands, carry: Operands, xs: Operands
) -> tuple[Halves, list[Array], dict[Var, Array], dict[Var, Array]]:
    """Run the known half of a scan, stacking as few residuals as will do.

    Gives the halves for the residuals that it chose, the known results, the residuals that are
    the same at every step, and those that have a row for each step.
    """
    known_loop = Loop(**loop.params(halves.known, consts, carry))
    x_vars = known_loop.inputs(halves.known.inputs)[2]
    y_atoms = known_loop.outputs(halves.known.outputs)[1]
    free = {*x_vars, *y_atoms}
    halves, fixed = hoist_residuals(halves, consts, carry, free, loop.length)
    extra = [var for var in halves.residuals if var not in free and var not in fixed]
    final, ys = loop.run(halves.saving(extra), consts, carry, xs)
    rows = dict(zip([*y_atoms, *extra, *x_vars], [*ys, *xs], strict=True))
    stacked = {var: rows[var] for var in halves.residuals if var not in fixed}
    return halves, [*final, *ys[: len(y_atoms)]], fixed, stacked


def hoist_residuals(
    halves: Halves, consts: Operands, carry: Operands, free: set[Atom], length: Size | None
) -> tuple[Halves, dict[Var, Array]]:
    """A step's halves with cheap residuals, and the values of those that are the same each step.

    `consts` and `carry` are the known ones. Saving what is `free` costs nothing. The `length` is
    None if only running the loop can tell it.
    """
    known, may_be_empty = halves.known, length is None or lower_bound(length) < 1
    carry_vars = known.inputs[len(consts) :][: len(carry)]
    unchanged = [before is after for before, after in zip(carry_vars, known.outputs, strict=False)]
    roots = [*known.inputs[: len(consts)], *marked(carry_vars, unchanged)]
    invariant, equations = _invariants(known, roots, may_be_empty)
    halves = save_less(halves, invariant | free)
    hoisted = [var for var in halves.residuals if var in invariant]
    before_loop, _ = prune(Program(roots, equations, hoisted))
    values = replay(before_loop, [*consts, *marked(carry, unchanged)])
    fixed = dict(zip(hoisted, values, strict=True))
    if may_be_empty and isinstance(length, Dim):
        fixed = zeroed_if_no_step(halves, fixed, ops.scalar(length, INDEX))
    return halves, fixed


def zeroed_if_no_step(halves: Halves, fixed: dict[Var, Array], count: Array) -> dict[Var, Array]:
    """A further derivative must not multiply the slopes of unused residuals, which may be NaN."""
    ran, given = ops.gt(count, 0), set(halves.known.inputs)
    computed = [var for var in fixed if var not in given and is_inexact(var.type.dtype)]
    return fixed | {var: ops.select(ran, fixed[var], 0) for var in computed}


def _invariants(
    body: Program, roots: Sequence[Var], may_be_empty: bool
) -> tuple[set[Atom], list[Equation]]:
    """What can be computed from `roots` before the loop, and the equations that do so."""
    invariant: set[Atom] = set(roots)
    equations = []
    for equation in body.equations:
        primitive = equation.primitive
        may_fail = (
            primitive is ops.check_bounds_p
            or isinstance(primitive, HigherOrder)
            or not isinstance(primitive, Builtin)
        )
        if equation.effects or (may_be_empty and may_fail):
            continue
        if all(isinstance(atom, Constant) or atom in invariant for atom in equation.inputs):
            invariant.update(equation.outputs)
            equations.append(equation)
    return invariant, equations


class Backward(NamedTuple):
    """The transpose of a loop, whose carry starts as `state` and also sums the constants' shares.

    Its rows are the known ones of `xs` and then the cotangents of `ys`, and it gives rows of
    `x_forms`. `shares` makes the cotangents of the constants and the carry from the last state.
    """

    body: Program
    consts: list[Array]
    state: list[Array]
    x_forms: Forms
    shares: Callable[[Operands], Cotangents]


def transpose_step(
    loop: Loop,
    consts: LinearOperands,
    linear_xs: Flags,
    to_final: Cotangents,
    y_forms: Forms = (),
) -> Backward:
    """Masks pass through `ys`, `xs` and the constants, as second derivatives need: that is where
    the residuals of a `where` travel. On the carry they are applied.
    """
    const_types, carry_types, x_types = loop.inputs(loop.body.input_types)
    # A carry that starts as a known zero is linear from the second step on.
    linear = [*linear_flags(consts), *[True] * loop.num_carry, *linear_xs]

    def derive(nonzero: Flags) -> tuple[Program, Forms]:
        forms = [*(Form() if flag else None for flag in nonzero), *y_forms]
        program, result_forms = transposed(loop.body, linear, forms)
        return program, spread(result_forms, linear)

    nonzero = fixpoint(lambda flags: present(loop.inputs(derive(flags)[1])[1]), present(to_final))
    backward, forms = derive(nonzero)
    const_forms, _, x_forms = loop.inputs(forms)
    totals = list(map(ops.zeros_like, packed_types(const_types, const_forms)))
    known_consts, known_rows = known_operands(consts), unmarked(x_types, linear_xs)

    def carried(shares: Cotangents) -> list[Array]:
        pairs = marked(zip(shares, carry_types, strict=True), nonzero)
        return [ops.instantiate(plain(share), like) for share, like in pairs]

    state = [*totals, *carried(to_final)]
    back = loop._replace(num_consts=len(known_consts), num_carry=len(state))

    def step_back(*inputs: Array) -> list[Array]:
        fixed, current, row = back.inputs(inputs)
        received = [*current[len(totals) :], *row[len(known_rows) :]]
        results = replay(backward, [*fixed, *row[: len(known_rows)], *received])
        to_consts, to_carry, to_row = loop.inputs(unpack(results, forms))
        sums = [
            (ops.bitwise_or if total.dtype == BOOL else ops.add_any)(total, share)
            for total, share in zip(current, pack(to_consts)[0], strict=False)
        ]
        return [*sums, *carried(to_carry), *pack(to_row)[0]]

    def shares(last: Operands) -> Cotangents:
        return [*unpack(last, const_forms), *spread(map(unmasked, last[len(totals) :]), nonzero)]

    y_rows = packed_types(loop.outputs(loop.body.output_types)[1], y_forms)
    types = [*(x.type for x in (*known_consts, *state)), *known_rows, *y_rows]
    body, _ = prune(stage_closed(step_back, types, "a backward pass"))
    return Backward(body, known_consts, state, x_forms, shares)


def _as_rows(cotangents: Cotangents, length: Size) -> tuple[list[Array], Forms]:
    """Packed arrays with a row for each step, and the forms of those rows."""
    arrays, forms = pack(cotangents)
    rows = [x if x.shape else ops.broadcast_to(x, (length,)) for x in arrays]
    return rows, [
        form._replace(mask=lane_type(form.mask, 0)) if form and form.mask else form
        for form in forms
    ]


def _from_rows(stacked: Operands, forms: Forms) -> Cotangents:
    """The inverse of `_as_rows`; a mask with one boolean a step is widened to its rows."""

    def widened(cotangent: Cotangent) -> Cotangent:
        value, mask, _ = cotangent
        if mask is None:
            return cotangent
        wide = Mask(
            lambda m: ops.broadcast_in_dim(m, value.shape, range(m.ndim)), mask, scalar=False
        )
        return Cotangent(value, wide)

    return [cotangent and widened(cotangent) for cotangent in unpack(stacked, forms)]
