"""Transforming the body of a loop, which the rules of every kind of loop share.

A body maps constants, a carry and one row of each of `xs` to the next carry and one row of each of
`ys`. What holds of the carry at one step must hold at all, so most rules find a fixed point.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence, Sized
from typing import NamedTuple, TypeVar

from ferrule import primitives as prims
from ferrule.control.call import inline_calls
from ferrule.core.array import Array
from ferrule.core.dims import Dim, Size, lower_bound
from ferrule.core.evaluate import replay
from ferrule.core.flags import Flags, fixpoint, marked, present, spread, unmarked, without_none
from ferrule.core.primitive import Axes, Builtin, LinearOperands, Operands, Params, Tangents
from ferrule.core.program import Atom, Constant, Equation, Program, Var
from ferrule.core.types import BOOL, INDEX, is_inexact
from ferrule.primitives.cotangents import (
    Cotangents,
    Form,
    Forms,
    pack,
    packed_types,
    plain,
    unmasked,
    unpack,
)
from ferrule.transforms.batch import batch_program, leading_axes
from ferrule.transforms.dead_code import dce, keep_inputs
from ferrule.transforms.higher_order import Batch, HigherOrder
from ferrule.transforms.partial_eval import Halves, partial_eval
from ferrule.transforms.residuals import save_less
from ferrule.transforms.stage import stage_closed
from ferrule.transforms.tangents import Derivative, TangentTrace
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
    checkpoint: bool = False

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

    def with_body(self, body: Program, consts: Sized, carry: Sized) -> Loop:
        """A loop over the same steps."""
        return self._replace(body=body, num_consts=len(consts), num_carry=len(carry))

    @property
    def params(self) -> Params:
        params = self._asdict()
        if not self.checkpoint:
            del params["checkpoint"]
        return params


def as_loop(body: Program, num_consts: int, num_carry: int) -> Loop:
    """For the rules that do not ask how many steps there are."""
    return Loop(body, 0, False, num_consts, num_carry)


def jvp_step(trace: TangentTrace, loop: Loop, given: Flags) -> Derivative:
    """The JVP of a body for the `given` tangents. Each group is followed by its own tangents."""
    d_consts, d_carry, d_xs = loop.inputs(given)

    def derive(nonzero: Flags) -> Derivative:
        return trace.derive(loop.body, [*d_consts, *nonzero, *d_xs], loop.only_carry(nonzero))

    nonzero = fixpoint(lambda flags: loop.outputs(derive(flags).nonzero)[0], d_carry)
    derived = derive(nonzero)
    body = with_grouped_inputs(loop, derived, [*d_consts, *nonzero, *d_xs])
    outputs = _grouped(loop.outputs, body.outputs, derived.nonzero)
    return derived._replace(program=Program(body.inputs, body.equations, outputs))


def with_grouped_inputs(loop: Loop, derived: Derivative, given: Flags) -> Program:
    program, start = derived.program, len(derived.captures)
    inputs = [*program.inputs[:start], *_grouped(loop.inputs, program.inputs[start:], given)]
    return Program(inputs, program.equations, program.outputs)


def _grouped(
    groups: Callable[[Sequence[T | None]], Iterable[list[T | None]]], items: Sequence[T], has: Flags
) -> list[T]:
    """Primals followed by the tangents of those that `has` marks, sorted group by group."""
    pairs = zip(groups(items[: len(has)]), groups(spread(items[len(has) :], has)), strict=True)
    return without_none(item for primals, tangents in pairs for item in (*primals, *tangents))


def with_tangents(
    loop: Loop, primals: Operands, tangents: Tangents, nonzero: Flags
) -> tuple[list[Array], list[Array], list[Array]]:
    """The constants, carry and `xs` for `jvp_step`, of whose results `nonzero` have tangents."""
    (consts, carry, xs), (d_consts, d_carry, d_xs) = loop.inputs(primals), loop.inputs(tangents)
    pairs = marked(zip(d_carry, carry, strict=True), nonzero[: len(carry)])
    filled = [prims.instantiate(*pair) for pair in pairs]
    return [*consts, *without_none(d_consts)], [*carry, *filled], [*xs, *without_none(d_xs)]


def prune_step(loop: Loop, used: Flags) -> tuple[Loop, Flags, Flags]:
    """The loop that gives the `used` results, and which of its operands and results it keeps."""
    used_carry, used_ys = loop.outputs(used)
    carry = fixpoint(
        lambda flags: loop.inputs(dce(loop.body, [*flags, *used_ys])[1])[1], used_carry
    )
    body, needed = dce(loop.body, [*carry, *used_ys])
    consts, _, xs = loop.inputs(needed)
    needed = [*consts, *carry, *xs]
    smaller = loop._replace(
        body=keep_inputs(body, needed), num_consts=sum(consts), num_carry=sum(carry)
    )
    return smaller, needed, [*carry, *used_ys]


def zero_step(loop: Loop, zero: Flags) -> Flags:
    """Which results of the loop are surely zero if the marked operands are."""
    consts, carry, xs = loop.inputs(zero)

    def nonzero_results(nonzero: Flags) -> list[bool]:
        given = [*consts, *(not flag for flag in nonzero), *xs]
        return [not flag for flag in zero_outputs(loop.body, given)]

    start = [not flag for flag in carry]
    nonzero = fixpoint(lambda flags: loop.outputs(nonzero_results(flags))[0], start)
    return [not flag for flag in (*nonzero, *loop.outputs(nonzero_results(nonzero))[1])]


def batch_step(loop: Loop, axes: Axes, batch: Batch) -> tuple[Program, Axes]:
    """A body for inputs batched along `axes`, and its results' axes. The carry's are 0 or None."""
    const_axes, carry_axes, row_axes = loop.inputs(axes)

    def derive(batched: Flags) -> tuple[Program, Axes]:
        given = [*const_axes, *leading_axes(batched), *row_axes]
        return batch_program(loop.body, given, batch, loop.only_carry(batched))

    return derive(fixpoint(lambda f: present(loop.outputs(derive(f)[1])[0]), present(carry_axes)))


def partial_eval_step(loop: Loop, unknown: Flags) -> tuple[Halves, Flags]:
    """The halves of a body, and its unknown inputs: all of the carry that ever becomes so."""
    consts, carry, xs = loop.inputs(unknown)
    body = inline_calls(loop.body)  # so that a jit inside hides no residual's origin

    def derive(flags: Flags) -> Halves:
        return partial_eval(body, [*consts, *flags, *xs], loop.only_carry(flags))

    carry = fixpoint(lambda flags: loop.outputs(derive(flags).unknown_outputs)[0], carry)
    return derive(carry), [*consts, *carry, *xs]


def guarding_outputs(body: Program, axes: Axes, batch: Batch) -> Program:
    """A mask on the carry does not survive a step, so each step's results renew it."""

    def guarded(mask: Array, *inputs: Array) -> list[Array]:
        return list(map(batch._replace(mask=mask).guard, replay(body, [mask, *inputs]), axes))

    return stage_closed(guarded, body.input_types, "vmap")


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
    before_loop, _ = dce(Program(roots, equations, hoisted))
    values = replay(before_loop, [*consts, *marked(carry, unchanged)])
    fixed = dict(zip(hoisted, values, strict=True))
    if may_be_empty and isinstance(length, Dim):
        fixed = zeroed_if_no_step(halves, fixed, prims.scalar(length, INDEX))
    return halves, fixed


def zeroed_if_no_step(halves: Halves, fixed: dict[Var, Array], count: Array) -> dict[Var, Array]:
    """A further derivative must not multiply the slopes of unused residuals, which may be NaN."""
    ran, given = prims.gt(count, 0), set(halves.known.inputs)
    computed = [var for var in fixed if var not in given and is_inexact(var.type.dtype)]
    return fixed | {var: prims.select(ran, fixed[var], 0) for var in computed}


def _invariants(
    body: Program, roots: Sequence[Var], may_be_empty: bool
) -> tuple[set[Atom], list[Equation]]:
    """What can be computed from `roots` before the loop, and the equations that do so."""
    invariant: set[Atom] = set(roots)
    equations = []
    for equation in body.equations:
        primitive = equation.primitive
        may_fail = (
            primitive is prims.check_bounds_p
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
    totals = list(map(prims.zeros_like, packed_types(const_types, const_forms)))
    known_consts, known_rows = known_operands(consts), unmarked(x_types, linear_xs)

    def carried(shares: Cotangents) -> list[Array]:
        pairs = marked(zip(shares, carry_types, strict=True), nonzero)
        return [prims.instantiate(plain(share), like) for share, like in pairs]

    state = [*totals, *carried(to_final)]
    back = loop._replace(num_consts=len(known_consts), num_carry=len(state))

    def step_back(*inputs: Array) -> list[Array]:
        fixed, current, row = back.inputs(inputs)
        received = [*current[len(totals) :], *row[len(known_rows) :]]
        results = replay(backward, [*fixed, *row[: len(known_rows)], *received])
        to_consts, to_carry, to_row = loop.inputs(unpack(results, forms))
        sums = [
            (prims.bitwise_or if total.dtype == BOOL else prims.add_any)(total, share)
            for total, share in zip(current, pack(to_consts)[0], strict=False)
        ]
        return [*sums, *carried(to_carry), *pack(to_row)[0]]

    def shares(last: Operands) -> Cotangents:
        return [*unpack(last, const_forms), *spread(map(unmasked, last[len(totals) :]), nonzero)]

    y_rows = packed_types(loop.outputs(loop.body.output_types)[1], y_forms)
    types = [*(x.type for x in (*known_consts, *state)), *known_rows, *y_rows]
    body, _ = dce(stage_closed(step_back, types, "a backward pass"))
    return Backward(body, known_consts, state, x_forms, shares)
