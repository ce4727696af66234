"""Carries that a loop passes on unchanged. As constants they are not copied, and can be hoisted."""

from __future__ import annotations

from collections.abc import Iterator

from ferrule import control
from ferrule.core.flags import Flags, marked, unmarked
from ferrule.core.program import Atom, Equation, Program, cached_on_program, regions


def idle_carries(body: Program, num_consts: int, num_carry: int) -> list[bool]:
    return [_returned_inputs(body)[n] == num_consts + n for n in range(num_carry)]


def as_constants(program: Program, num_consts: int, idle: Flags, is_body: bool = True) -> Program:
    """A loop's body or test, which takes the `idle` carries after its other constants."""
    end = num_consts + len(idle)
    consts, carries, rows = (
        program.inputs[:num_consts],
        program.inputs[num_consts:end],
        program.inputs[end:],
    )
    inputs = [*consts, *marked(carries, idle), *unmarked(carries, idle), *rows]
    outputs = program.outputs
    if is_body:
        outputs = (*unmarked(outputs[: len(idle)], idle), *outputs[len(idle) :])
    return Program(inputs, program.equations, outputs)


@cached_on_program
def _returned_inputs(program: Program) -> list[int | None]:
    """For each output, the position of the input that it is."""
    positions: dict[Atom, int | None] = {var: n for n, var in enumerate(program.inputs)}
    for equation in program.equations:
        for result, operand in _passed_on(equation):
            positions[result] = positions.get(operand)
    return list(map(positions.get, program.outputs))


def _passed_on(equation: Equation) -> Iterator[tuple[Atom, Atom]]:
    """The results of a loop, a branch or a call that are one of its operands."""
    primitive, params, operands = equation.primitive, equation.params, equation.inputs
    if primitive in (control.scan_p, control.while_p):
        first = params["num_consts"]
        count = params.get("num_carry", len(equation.outputs))
        idle = idle_carries(params["body"], first, count)
        yield from marked(zip(equation.outputs[:count], operands[first:], strict=False), idle)
    elif primitive in (control.call_p, control.cond_p):
        operands = operands[1:] if primitive is control.cond_p else operands
        choices = map(_returned_inputs, regions(params))
        for result, position, *others in zip(equation.outputs, *choices, strict=True):
            if position is not None and all(other == position for other in others):
                yield result, operands[position]
