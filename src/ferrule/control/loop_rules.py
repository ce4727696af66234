"""Transforming the body of a loop, which the rules of every kind of loop share.

A body maps constants, a carry and one row of each of `xs` to the next carry and one row of each of
`ys`. What holds of the carry at one step must hold at all, so most rules find a fixed point.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence, Sized
from typing import NamedTuple, TypeAlias, TypeVar

from ferrule import primitives as prims
from ferrule.control.call import inline_calls
from ferrule.core.array import Array
from ferrule.core.dims import Dim, Size, lower_bound
from ferrule.core.evaluate import replay
from ferrule.core.flags import (
    Flags,
    either,
    fixpoint,
    marked,
    merge,
    present,
    spread,
    unmarked,
    without_none,
)
from ferrule.core.primitive import Axes, LinearOperands, Operands, Params, Tangents
from ferrule.core.program import Atom, Equation, Program, Var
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
from ferrule.primitives.logic import kept_p
from ferrule.transforms.batch import batch_program
from ferrule.transforms.carries import increments
from ferrule.transforms.dead_code import dce, keep_inputs
from ferrule.transforms.higher_order import Batch, HigherOrder
from ferrule.transforms.partial_eval import Halves, partial_eval
from ferrule.transforms.residuals import (
    Cost,
    cost_of,
    following,
    is_cheap,
    is_padded,
    origins,
    recompute,
    recomputing,
    repeatable,
    save_less,
    without_padding,
)
from ferrule.transforms.stage import stage_closed
from ferrule.transforms.tangents import Derivative, TangentTrace
from ferrule.transforms.transpose import known_operands, linear_flags, transposed
from ferrule.transforms.zeros import zero_outputs

T = TypeVar("T")
Groups: TypeAlias = tuple[list[Array], list[Array], list[Array]]  # constants, carry and `xs`


class Loop(NamedTuple):
    """The parameters of a scan."""

    body: Program
    length: Size
    reverse: bool
    num_consts: int
    num_carry: int
    checkpoint: bool = False

    @property
    def carry(self) -> range:
        """Its positions among the operands."""
        return range(self.num_consts, self.num_consts + self.num_carry)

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


def jvp_loop(
    trace: TangentTrace, loop: Loop, primals: Operands, tangents: Tangents, rows: Flags = ()
) -> tuple[Loop, list[Array], Flags]:
    """The JVP of a loop, its operands, and which of the old results have tangents.

    Each group of operands and results is followed by its own tangents. If the operands lack the
    `xs`, `rows` says which of those have tangents.
    """
    d_consts, d_carry, d_xs = loop.inputs([*present(tangents), *rows])

    def derive(carried: Flags) -> Derivative:
        return trace.derive(loop.body, [*d_consts, *carried, *d_xs], loop.only_carry(carried))

    carried = fixpoint(lambda flags: loop.outputs(derive(flags).nonzero)[0], d_carry)
    (program, captures, nonzero), given = derive(carried), [*d_consts, *carried, *d_xs]
    consts, carry, xs = _grouped(loop.inputs, program.inputs[len(captures) :], given)
    consts += program.inputs[: len(captures)]
    after, ys = _grouped(loop.outputs, program.outputs, nonzero)
    body = Program([*consts, *carry, *xs], program.equations, [*after, *ys])

    has = given[: len(primals)]
    filled = map(prims.instantiate, marked(tangents, has), marked(primals, has))
    fixed, start, stacked = _grouped(loop.inputs, [*primals, *filled], has)
    return loop.with_body(body, consts, carry), [*fixed, *captures, *start, *stacked], nonzero


def _grouped(
    groups: Callable[[Sequence[T | None]], Iterable[list[T | None]]], items: Sequence[T], has: Flags
) -> list[list[T]]:
    """Primals followed by the tangents of those that `has` marks, sorted into `groups`."""
    pairs = zip(groups(items[: len(has)]), groups(spread(items[len(has) :], has)), strict=True)
    return [without_none([*primals, *tangents]) for primals, tangents in pairs]


def dce_step(loop: Loop, used: Flags, tested: Flags = ()) -> tuple[Loop, Flags, Flags]:
    """The loop that gives the `used` results and keeps the `tested` operands, and all it keeps."""
    tested, (carry, ys) = tested or [False] * len(loop.body.inputs), loop.outputs(used)
    start = either(carry, loop.inputs(tested)[1])
    carry = fixpoint(lambda flags: loop.inputs(dce(loop.body, [*flags, *ys])[1])[1], start)
    body, read = dce(loop.body, [*carry, *ys])
    consts, _, xs = loop.inputs(either(read, tested))
    needed = [*consts, *carry, *xs]
    body = keep_inputs(body, needed)
    smaller = loop._replace(body=body, num_consts=sum(consts), num_carry=sum(carry))
    return smaller, needed, [*carry, *ys]


def zero_step(loop: Loop, zero: Flags) -> Flags:
    """Which results of the loop are surely zero if the marked operands are."""
    consts, carry, xs = loop.inputs(zero)

    def nonzero_results(nonzero: Flags) -> list[bool]:
        given = [*consts, *(not flag for flag in nonzero), *xs]
        return [not flag for flag in zero_outputs(loop.body, given)]

    start = [not flag for flag in carry]
    nonzero = fixpoint(lambda flags: loop.outputs(nonzero_results(flags))[0], start)
    return [not flag for flag in (*nonzero, *loop.outputs(nonzero_results(nonzero))[1])]


def batch_loop(
    batch: Batch, loop: Loop, operands: Operands, axes: Axes, whole_carry: bool = False
) -> tuple[Program, list[Array], Axes]:
    """A body for inputs batched along `axes`, the loop's operands for it, and its results' axes.

    Those of the carry are 0 or None; with `whole_carry`, all are 0.
    """
    const_axes, carry_axes, row_axes = loop.inputs(axes)

    def derive(batched: Flags) -> tuple[Program, Axes]:
        given = [*const_axes, *(0 if flag else None for flag in batched), *row_axes]
        return batch_program(loop.body, given, batch, loop.only_carry(batched))

    start = [whole_carry or axis is not None for axis in carry_axes]
    batched = fixpoint(lambda flags: present(loop.outputs(derive(flags)[1])[0]), start)
    body, result_axes = derive(batched)
    consts, carry, xs = loop.inputs(operands)
    return body, [*consts, *batch.at_front(carry, carry_axes, batched), *xs], result_axes


def partial_eval_step(
    loop: Loop, operands: Operands, unknown: Flags
) -> tuple[Halves, Groups, Groups]:
    """The halves of a body, and the operands of each. What of the carry ever turns unknown is."""
    consts, carry, xs = loop.inputs(unknown)
    body = inline_calls(loop.body)  # so that a jit inside hides no residual's origin

    def derive(flags: Flags) -> Halves:
        return partial_eval(body, [*consts, *flags, *xs], loop.only_carry(flags))

    carry = fixpoint(lambda flags: loop.outputs(derive(flags).unknown_outputs)[0], carry)
    a, b, c = zip(loop.inputs(operands), (consts, carry, xs), strict=True)
    known, linear = ((pick(*a), pick(*b), pick(*c)) for pick in (unmarked, marked))
    return derive(carry), known, linear


def repeatable_step(
    known: Program, rows: Sequence[Var], num_consts: int, num_carry: int
) -> tuple[Program, list[Var]]:
    """A step with no effects, and the results of effects that it takes after its own inputs.

    It gives `rows` after its carry. What of the carry no row ever needs stands still.
    """
    again, own = repeatable(known.with_outputs([*known.outputs[:num_carry], *rows])), known.inputs
    results = [var for var in again.inputs if var not in own]
    loop = as_loop(again.with_inputs([*own, *results]), num_consts, num_carry)
    _, read, computed = dce_step(loop, [False] * num_carry + [True] * len(rows))
    still = unmarked(loop.inputs(own)[1], computed[:num_carry])
    step, _ = dce(loop.body.with_outputs(merge(computed, marked(again.outputs, computed), still)))
    saved = marked(results, read[len(own) :])
    return step.with_inputs([*own, *saved]), saved


def guarding_outputs(body: Program, axes: Axes, batch: Batch) -> Program:
    """A mask on the carry does not survive a step, so each step's results renew it."""

    def guarded(mask: Array, *inputs: Array) -> list[Array]:
        return list(map(batch._replace(mask=mask).guard, replay(body, [mask, *inputs]), axes))

    return stage_closed(guarded, body.input_types, "vmap")


class Counter(NamedTuple):
    start: Array
    stride: int

    def after(self, steps: Array) -> Array:
        return prims.add(self.start, steps if self.stride == 1 else prims.mul(steps, self.stride))


class Residuals(NamedTuple):
    """Those of a step: some never change, and the others are its `rows`. Some of those count."""

    halves: Halves
    rows: list[Var]
    counters: dict[Var, Counter]
    roots: dict[Var, Array]  # the inputs of the known half that never change
    length: Size | None

    @property
    def stacked(self) -> list[Var]:
        return [var for var in self.rows if var not in self.counters]

    def hoisted(self, count: Array | None = None) -> dict[Var, Array]:
        """The values of those that never change. A loop of no `length` gives its `count`."""
        fixed = [var for var in self.halves.residuals if var not in self.rows]
        before = recompute(self.halves.known.with_outputs(fixed), lambda var: False)
        results = replay(before, [self.roots[var] for var in before.inputs])
        values = dict(zip(fixed, results, strict=True))
        if isinstance(self.length, Dim) and lower_bound(self.length) < 1:
            count = prims.scalar(self.length, INDEX)
        if count is None:
            return values
        # The derivatives of unused residuals may be NaN, and must not enter a further derivative.
        computed = [var for var in fixed if var not in self.roots and is_inexact(var.type.dtype)]
        return values | {var: prims.select(prims.gt(count, 0), values[var], 0) for var in computed}


def residuals_of(
    halves: Halves,
    consts: Operands,
    carry: Operands,
    length: Size | None,
    free: Collection[Atom] = (),
    keeps_masks: bool = False,
) -> Residuals:
    """Choose what a step saves, given the known constants and carry, and what is `free` to save.

    What follows from counters and invariants is computed again: an index so that the compiler can
    prove it valid, and the rest to spare memory. A scan, with a `length`, stacks what is costly.
    """
    known, may_be_empty = halves.known, length is None or lower_bound(length) < 1
    starts = dict(zip(known.inputs, [*consts, *carry], strict=False))
    carried = list(starts)[len(consts) :]
    changing = {var for var, after in zip(carried, known.outputs, strict=False) if var is not after}
    roots = {var: x for var, x in starts.items() if var not in changing}
    strides = {carried[n]: stride for n, stride in increments(known, carried).items()}

    def is_simple(equation: Equation) -> bool:
        return cost_of(equation) <= Cost.ROUTINE and not isinstance(equation.primitive, HigherOrder)

    def may_move(equation: Equation) -> bool:
        if not may_be_empty or equation.primitive is kept_p:
            return not equation.effects
        return is_simple(equation) and equation.primitive is not prims.check_bounds_p

    invariant = following(known, roots, may_move)
    if keeps_masks:
        halves = recomputing(halves, lambda step: origins(step, len(consts), invariant))
    if is_padded(known):
        halves = recomputing(halves, lambda step: without_padding(step, {*invariant, *free}))
    halves = save_less(halves, {*invariant, *free})
    sources = {*invariant, *strides}
    derived = following(known, sources, is_simple if length is None else is_cheap) - sources
    halves = recomputing(halves, lambda step: recompute(step, lambda var: var not in derived))
    rows = [var for var in halves.residuals if var not in invariant]
    counters = {var: Counter(starts[var], strides[var]) for var in rows if var in strides}
    return Residuals(halves, rows, counters, roots, length)


class Backward(NamedTuple):
    """The transpose of a loop, whose carry starts as `state` and sums the constants' cotangents.

    Its rows are the known ones of `xs` and then the cotangents of `ys`, and it gives rows of
    `x_forms`. `finish` makes the cotangents of the constants and the carry from the last state.
    """

    body: Program
    consts: list[Array]
    state: list[Array]
    x_forms: Forms
    finish: Callable[[Operands], Cotangents]


def transpose_step(
    loop: Loop, consts: LinearOperands, linear_xs: Flags, to_final: Cotangents, y_forms: Forms = ()
) -> Backward:
    """Masks pass through `ys`, `xs` and the constants, as second derivatives need: that is where
    the residuals of a `where` travel. On the carry they are applied.
    """
    const_types, carry_types, x_types = loop.inputs(loop.body.input_types)
    _, y_types = loop.outputs(loop.body.output_types)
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

    def carried(cotangents: Cotangents) -> list[Array]:
        pairs = marked(zip(cotangents, carry_types, strict=True), nonzero)
        return [prims.instantiate(plain(cotangent), like) for cotangent, like in pairs]

    def step_back(
        fixed: Operands, sums: Operands, to_next: Operands, row: Operands, to_y: Operands
    ) -> list[Array]:
        results = replay(backward, [*fixed, *row, *to_next, *to_y])
        to_consts, to_carry, to_row = loop.inputs(unpack(results, forms))
        pairs = zip(sums, pack(to_consts)[0], strict=True)
        sums = [(prims.bitwise_or if a.dtype == BOOL else prims.add_any)(a, b) for a, b in pairs]
        return [*sums, *carried(to_carry), *pack(to_row)[0]]

    def finish(last: Operands) -> Cotangents:
        return [*unpack(last, const_forms), *spread(map(unmasked, last[len(totals) :]), nonzero)]

    fixed, start = known_operands(consts), carried(to_final)
    rows = unmarked(x_types, linear_xs), packed_types(y_types, y_forms)
    body, _ = dce(stage_closed(step_back, [fixed, totals, start, *rows], "a backward pass"))
    return Backward(body, fixed, [*totals, *start], x_forms, finish)
