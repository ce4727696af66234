"""Splitting a loop whose residuals fill no array: a `while_loop`, or a checkpointed scan.

The known half runs now. The linear half is a `remat_loop`, which gets each step's residuals by
running the known steps again. An effect is never run again: if the residuals need its results, a
scan stacks those, and a `while_loop`, which has no length, pushes its residuals on growing stacks.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ferrule import primitives as prims
from ferrule.control.loop_rules import (
    Loop,
    as_loop,
    hoist_residuals,
    partial_eval_step,
    prune_step,
    zeroed_if_no_step,
)
from ferrule.control.remat_loop import Remat, RematLoop
from ferrule.control.revolve import read_row, write_row
from ferrule.control.row_origins import makes_masks, split_at_origins
from ferrule.core.array import Array
from ferrule.core.evaluate import replay
from ferrule.core.flags import Flags, marked, merge, unmarked
from ferrule.core.primitive import Operands
from ferrule.core.program import Program, Var
from ferrule.core.types import INDEX
from ferrule.primitives.opaque import has_opaque
from ferrule.primitives.stacks import STACK, arena_p, pop, push_p
from ferrule.transforms.batch import batched_type
from ferrule.transforms.dead_code import dce, keep_inputs, repeatable
from ferrule.transforms.partial_eval import Halves
from ferrule.transforms.stage import StagingTrace, stage_closed

RunScan = Callable[[Loop, Program, Operands, Operands, Operands], tuple[list[Array], list[Array]]]


def partial_eval_while(
    trace: StagingTrace,
    remat: RematLoop,
    test: Program,
    halves: Halves,
    known: tuple[Operands, Operands],
    linear: tuple[Operands, Operands],
) -> list[Array]:
    """The results of a loop with a known `test`. Each half has its constants and its carry."""
    consts, carry = known
    halves, fixed = hoist_residuals(halves, consts, carry, set(), length=None)
    rows = [var for var in halves.residuals if var not in fixed]
    source, unrepeatable = _repeatable(halves.saving(rows), len(consts), len(carry))
    # A pullback that is a Python object is expensive to make, and calls Python at each step anyway.
    stacks_rows = bool(unrepeatable) or has_opaque(var.type for var in rows)
    step, size = halves.saving(rows if stacks_rows else ()), len(consts) + len(carry)
    rows_from = None
    if stacks_rows and makes_masks(halves.unknown):
        step, rows_from = split_at_origins(step, len(consts), len(carry))
    pushed = step.output_types[len(carry) :]
    arena = [arena_p()] if stacks_rows else []

    def own(inputs: Operands) -> Operands:
        return inputs[len(arena) :][:size]

    def counted(*inputs: Array) -> list[Array]:
        count, *stacks = inputs[len(arena) + size :]
        results = replay(step, own(inputs))
        pairs = zip(stacks, results[len(carry) :], strict=True)
        return [
            *results[: len(carry)],
            prims.add(count, 1),
            *(push_p(inputs[0], *p) for p in pairs),
        ]

    start = [*carry, prims.scalar(0, INDEX), *(prims.zeros_like(STACK) for _ in pushed)]
    types = [x.type for x in (*arena, *consts, *start)]
    going = stage_closed(lambda *inputs: replay(test, own(inputs)), types, "a loop")
    results = remat.run_while(
        going, stage_closed(counted, types, "a loop"), [*arena, *consts], start
    )
    count, *stacks = results[len(carry) :]
    fixed = zeroed_if_no_step(halves, fixed, count)

    def popping(arena: Array, *inputs: Array) -> list[Array]:
        popped = [pop(arena, *pair) for pair in zip(inputs[len(consts) :], pushed, strict=True)]
        values = [value for _, value in popped]
        if rows_from is not None:
            values = replay(rows_from, [*inputs[: len(consts)], *values])
        return [*(rest for rest, _ in popped), *values]

    for_source = [*consts, *carry]
    if stacks_rows:
        for_source = [*arena, *consts, *stacks]
        source = stage_closed(popping, [x.type for x in for_source], "a loop")
    body = _with_inputs(halves.unknown, [*fixed, *halves.unknown_inputs, *rows])
    loop = Remat(source, body, len(rows), reverse=stacks_rows, length=math.inf)
    operands = [count, *for_source, *fixed.values(), *linear[0], *linear[1]]
    later = trace.record(remat, operands, loop._asdict())
    return merge(halves.unknown_outputs, later, results)


def partial_eval_checkpointed(
    trace: StagingTrace,
    run: RunScan,
    remat: RematLoop,
    loop: Loop,
    operands: Operands,
    unknown: Flags,
) -> list[Array]:
    """The results of a scan. Its linear `xs` and `ys` ride in the carry, and are indexed there."""
    halves, unknown = partial_eval_step(loop, unknown)
    groups = list(zip(loop.inputs(operands), loop.inputs(unknown), strict=True))
    consts, carry, xs = (unmarked(*group) for group in groups)
    d_consts, d_carry, d_xs = (marked(*group) for group in groups)
    halves, fixed = hoist_residuals(halves, consts, carry, set(), loop.length)
    rows = [var for var in halves.residuals if var not in fixed]
    known = Program(
        halves.known.inputs, halves.known.equations, [*halves.known.outputs[: len(carry)], *rows]
    )
    again, saved = _repeatable(known, len(consts), len(carry))
    final, ys = run(loop, halves.saving(saved), consts, carry, xs)
    stacks = [*xs, *ys[len(ys) - len(saved) :]]

    def source(*inputs: Array) -> list[Array]:
        *own, index = inputs[len(stacks) :]
        results = replay(again, [*own, *(read_row(x, index) for x in inputs[: len(stacks)])])
        following = prims.add(index, -1 if loop.reverse else 1)
        return [*results[: len(carry)], following, *results[len(carry) :], index]

    step = _with_inputs(halves.unknown, [*fixed, *halves.unknown_inputs, *rows])
    first_x, num_carry = len(fixed) + len(d_consts) + len(d_carry), len(d_carry)
    d_ys = [
        prims.zeros_like(batched_type(t, 0, loop.length)) for t in step.output_types[num_carry:]
    ]
    for_body = [*fixed.values(), *d_consts, *d_carry, *d_xs, *d_ys]

    def body(*inputs: Array) -> list[Array]:
        *residuals, index = inputs[len(for_body) :]
        given = inputs[first_x : first_x + len(d_xs)]
        filling = inputs[first_x + len(d_xs) : len(for_body)]
        row = [read_row(x, index) for x in given]
        results = replay(step, [*inputs[:first_x], *row, *residuals])
        pairs = zip(filling, results[num_carry:], strict=True)
        return [
            *results[:num_carry],
            *given,
            *(write_row(y, new, index, "add") for y, new in pairs),
        ]

    later = [*d_carry, *d_xs, *d_ys]
    if loop.length != 0:
        first = prims.scalar(loop.length - 1 if loop.reverse else 0, INDEX)
        for_source = [*stacks, *consts, *carry, first]
        row_types = [*(var.type for var in rows), first.type]
        linear = Remat(
            stage_closed(source, [x.type for x in for_source], "a loop"),
            stage_closed(body, [*(x.type for x in for_body), *row_types], "a loop"),
            len(row_types),
            reverse=False,
            length=loop.length,
        )
        inputs = [prims.scalar(loop.length, INDEX), *for_source, *for_body]
        later = trace.record(remat, inputs, linear._asdict())
    later = [*later[:num_carry], *later[num_carry + len(d_xs) :]]
    return merge(halves.unknown_outputs, later, [*final, *ys])


def _with_inputs(program: Program, inputs: Sequence[Var]) -> Program:
    return Program(inputs, program.equations, program.outputs)


def _repeatable(step: Program, num_consts: int, num_carry: int) -> tuple[Program, list[Var]]:
    """A step with no effects, and the results of effects that it takes after its own inputs.

    It gives the same rows after its carry. What of the carry no row ever needs stands still.
    """
    again, results = repeatable(step)
    loop = as_loop(again, num_consts, num_carry)
    _, read, computed = prune_step(loop, [index >= num_carry for index in range(len(step.outputs))])
    carry = loop.inputs(step.inputs)[1]
    outputs = merge(computed, marked(step.outputs, computed), unmarked(carry, computed[:num_carry]))
    needed = read[len(step.inputs) :]
    program, _ = dce(Program(again.inputs, again.equations, outputs))
    return keep_inputs(program, [*[True] * len(step.inputs), *needed]), marked(results, needed)
