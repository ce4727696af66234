"""Giving programs that were staged apart the same inputs, as those of one equation must have."""

from __future__ import annotations

from collections.abc import Sequence

from ferrule.core.array import Array
from ferrule.core.program import Program, Var
from ferrule.transforms.arguments import strong


def share_captures(
    staged: Sequence[tuple[Program, Sequence[Array]]],
) -> tuple[list[Program], list[Array]]:
    """Programs that each start with inputs for everything that any of them captured; and that."""
    captures = {id(tracer): tracer for _, own in staged for tracer in own}
    programs = []
    for program, own in staged:
        own_vars = dict(zip(map(id, own), program.inputs, strict=False))
        shared = [own_vars.get(key) or Var(tracer.type) for key, tracer in captures.items()]
        inputs = [*shared, *program.inputs[len(own) :]]
        programs.append(Program(inputs, program.equations, program.outputs))
    return programs, strong(captures.values())
