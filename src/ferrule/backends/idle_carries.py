"""Carries that a loop passes on unchanged. As constants they are not copied, and can be hoisted."""

from __future__ import annotations

from ferrule.core.flags import Flags, marked, unmarked
from ferrule.core.program import Program
from ferrule.transforms.carries import returned_inputs


def idle_carries(body: Program, num_consts: int, num_carry: int) -> list[bool]:
    return [at == num_consts + n for n, at in enumerate(returned_inputs(body)[:num_carry])]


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
