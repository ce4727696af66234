"""Splitting a loop without stacking its residuals: a `while_loop`, or a checkpointed scan.

The known half runs now. The linear half is a `retraced_loop`, which gets each step's residuals by
running the known steps again. An effect is never run again: if the residuals need its results, a
scan stacks those, and a `while_loop`, which has no length to stack by, records them on a tape.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from ferrule import ops
from ferrule.control import tape
from ferrule.control.checkpointed import checkpointed
from ferrule.control.retraced_loop import Retraced, retraced_loop_p
from ferrule.control.reversal import read_row, write_row
from ferrule.control.row_origins import holds_objects, makes_masks, split_at_origins
from ferrule.control.scan_rules import Loop, hoist_residuals, scan_p, split_step, zeroed_if_no_step
from ferrule.core.array import Array
from ferrule.core.evaluate import replay
from ferrule.core.primitive import Operands
from ferrule.core.program import Equation, Program, Var
from ferrule.core.types import INDEX
from ferrule.transforms.batch import batched_type
from ferrule.transforms.flags import Flags, marked, merge, unmarked
from ferrule.transforms.prune import keep_inputs, prune
from ferrule.transforms.split import Halves, SplitTrace
from ferrule.transforms.stage import stage_closed

RunWhile = Callable[[Program, Program, Operands, Operands], list[Array]]


def split_while(
    trace: SplitTrace,
    run: RunWhile,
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
    # A pullback that is a Python object is dear to make, and calls Python at each step anyway.
    uses_tape = bool(rows) and (bool(unrepeatable) or holds_objects(source.equations))
    step, size = halves.saving(rows if uses_tape else ()), len(consts) + len(carry)
    rows_from = None
    if uses_tape and makes_masks(halves.unknown):
        step, rows_from = split_at_origins(step, len(consts), len(carry))
    taped = step.output_types[len(carry) :]
    ticket = [tape.new_tape()] if uses_tape else []

    def own(inputs: Operands) -> Operands:
        return inputs[len(ticket) :][:size]

    def counted(*inputs: Array) -> list[Array]:
        count, *heads = inputs[len(ticket) + size :]
        results = replay(step, own(inputs))
        heads = tape.push(inputs[0], heads, results[len(carry) :])
        return [*results[: len(carry)], ops.add(count, 1), *heads]

    start = [*carry, ops.scalar(0, INDEX), *(ops.zeros_like(tape.HEAD) for _ in taped)]
    types = [x.type for x in (*ticket, *consts, *start)]
    going = stage_closed(lambda *inputs: replay(test, own(inputs)), types, "a loop")
    results = run(going, stage_closed(counted, types, "a loop"), [*ticket, *consts], start)
    count, *heads = results[len(carry) :]
    fixed = zeroed_if_no_step(halves, fixed, count)

    def popping(ticket: Array, *inputs: Array) -> list[Array]:
        popped = tape.pop(ticket, inputs[len(consts) :], taped)
        rest, values = popped[: len(taped)], popped[len(taped) :]
        if rows_from is not None:
            values = replay(rows_from, [*inputs[: len(consts)], *values])
        return [*rest, *values]

    for_source = [*consts, *carry]
    if uses_tape:
        for_source = [*ticket, *consts, *heads]
        source = stage_closed(popping, [x.type for x in for_source], "a loop")
    body = _with_inputs(halves.unknown, [*fixed, *halves.unknown_inputs, *rows])
    loop = Retraced(source, body, len(rows), reverse=uses_tape, length=math.inf)
    operands = [count, *for_source, *fixed.values(), *linear[0], *linear[1]]
    later = trace.record(retraced_loop_p, operands, loop._asdict())
    return merge(halves.unknown_outputs, later, results)


def split_checkpointed_scan(
    trace: SplitTrace, loop: Loop, operands: Operands, unknown: Flags
) -> list[Array]:
    """The results of a scan. Its linear `xs` and `ys` ride in the carry, and are indexed there."""
    halves, unknown = split_step(loop, unknown)
    groups = list(zip(loop.inputs(operands), loop.inputs(unknown), strict=True))
    consts, carry, xs = (unmarked(*group) for group in groups)
    d_consts, d_carry, d_xs = (marked(*group) for group in groups)
    halves, fixed = hoist_residuals(halves, consts, carry, set(), loop.length)
    rows = [var for var in halves.residuals if var not in fixed]
    known = Program(
        halves.known.inputs, halves.known.equations, [*halves.known.outputs[: len(carry)], *rows]
    )
    again, saved = _repeatable(known, len(consts), len(carry))
    final, ys = loop.run(checkpointed(halves.saving(saved)), consts, carry, xs)
    stacks = [*xs, *ys[len(ys) - len(saved) :]]

    def source(*inputs: Array) -> list[Array]:
        *own, index = inputs[len(stacks) :]
        results = replay(again, [*own, *(read_row(x, index) for x in inputs[: len(stacks)])])
        following = ops.add(index, -1 if loop.reverse else 1)
        return [*results[: len(carry)], following, *results[len(carry) :], index]

    step = _with_inputs(halves.unknown, [*fixed, *halves.unknown_inputs, *rows])
    first_x, num_carry = len(fixed) + len(d_consts) + len(d_carry), len(d_carry)
    d_ys = [ops.zeros_like(batched_type(t, 0, loop.length)) for t in step.output_types[num_carry:]]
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
        first = ops.scalar(loop.length - 1 if loop.reverse else 0, INDEX)
        for_source = [*stacks, *consts, *carry, first]
        row_types = [*(var.type for var in rows), first.type]
        retraced = Retraced(
            stage_closed(source, [x.type for x in for_source], "a loop"),
            stage_closed(body, [*(x.type for x in for_body), *row_types], "a loop"),
            len(row_types),
            reverse=False,
            length=loop.length,
        )
        inputs = [ops.scalar(loop.length, INDEX), *for_source, *for_body]
        later = trace.record(retraced_loop_p, inputs, retraced._asdict())
    later = [*later[:num_carry], *later[num_carry + len(d_xs) :]]
    return merge(halves.unknown_outputs, later, [*final, *ys])


def _with_inputs(program: Program, inputs: Sequence[Var]) -> Program:
    return Program(inputs, program.equations, program.outputs)


def _repeatable(step: Program, num_consts: int, num_carry: int) -> tuple[Program, list[Var]]:
    """A step with no effects, and the results of effects that it takes after its own inputs.

    It gives the same rows after its carry. What of the carry no row ever needs stands still.
    """
    equations = _without_silent_effects(step).equations
    results = [var for equation in equations if equation.effects for var in equation.outputs]
    pure = [equation for equation in equations if not equation.effects]
    loop = Loop(
        Program([*step.inputs, *results], pure, step.outputs), 0, False, num_consts, num_carry
    )
    wanted = [index >= num_carry for index in range(len(step.outputs))]
    _, read, computed = scan_p.prune(len(loop.body.inputs), wanted, loop._asdict())
    carry = loop.inputs(step.inputs)[1]
    outputs = merge(computed, marked(step.outputs, computed), unmarked(carry, computed[:num_carry]))
    needed = read[len(step.inputs) :]
    program, _ = prune(Program(loop.body.inputs, pure, outputs))
    return keep_inputs(program, [*[True] * len(step.inputs), *needed]), marked(results, needed)


def _without_silent_effects(program: Program) -> Program:
    """`program` without the effects that return nothing, such as printing, at any depth."""

    def inside(value: Any) -> Any:
        if isinstance(value, Program):
            return _without_silent_effects(value)
        return tuple(map(inside, value)) if type(value) is tuple else value

    def silenced(e: Equation) -> Equation:
        params = {name: inside(value) for name, value in e.params.items()}
        return Equation(e.primitive, e.inputs, e.outputs, params, e.source)

    if not program.effects:
        return program
    equations = [silenced(e) if e.effects else e for e in program.equations if e.outputs]
    return Program(program.inputs, equations, program.outputs)
