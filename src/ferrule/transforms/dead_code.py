"""Dropping the equations that no output and no effect needs, inside loops and calls too."""

from __future__ import annotations

import functools

from ferrule.core.flags import Flags, marked
from ferrule.core.program import Atom, Equation, Program, cached_on_program, rebuild
from ferrule.transforms.higher_order import HigherOrder
from ferrule.transforms.messages import communicates


def dce(program: Program, used_outputs: Flags | None = None) -> tuple[Program, list[bool]]:
    """The program that gives only the used outputs, and which of its inputs it still reads.

    It keeps all its inputs. If nothing can go, it is `program` itself.
    """
    used = [True] * len(program.outputs) if used_outputs is None else list(used_outputs)
    smaller, used_inputs = _dce(program, used)
    return smaller or program, list(used_inputs)


@cached_on_program
def _dce(program: Program, used_outputs: Flags) -> tuple[Program | None, Flags]:
    """None stands for `program`, which would outlive its last use if its cache held it."""
    outputs = marked(program.outputs, used_outputs)
    needed: set[Atom] = set(outputs)
    equations = []
    for equation in reversed(program.equations):
        used = [var in needed for var in equation.outputs]
        if any(used) or equation.effects:
            equations.append(_dce_inside(equation, used))
            needed.update(equations[-1].inputs)
    equations.reverse()
    unchanged = all(used_outputs) and tuple(equations) == program.equations
    smaller = None if unchanged else Program(program.inputs, equations, outputs)
    return smaller, [var in needed for var in program.inputs]


def _dce_inside(equation: Equation, used: Flags) -> Equation:
    primitive = equation.primitive
    if not isinstance(primitive, HigherOrder):
        return equation
    params, operands, results = primitive.dce(len(equation.inputs), used, equation.params)
    if all(operands) and all(results) and params == equation.params:
        return equation
    inputs, outputs = marked(equation.inputs, operands), marked(equation.outputs, results)
    return Equation(primitive, inputs, outputs, params, equation.source)


def keep_inputs(program: Program, kept: Flags) -> Program:
    """`program` with only the marked inputs; it must not read the others."""
    return program if all(kept) else _keep_inputs(program, kept)


@cached_on_program
def _keep_inputs(program: Program, kept: Flags) -> Program:
    return program.with_inputs(marked(program.inputs, kept))


def without_unread_effects(program: Program, keeps_messages: bool = False) -> Program:
    """`program` without the effects, at any depth, whose results its outputs do not need."""
    if not program.effects:
        return dce(program)[0]
    inside = functools.partial(without_unread_effects, keeps_messages=keeps_messages)
    needed: set[Atom] = set(program.outputs)
    equations = []
    for equation in reversed(dce(program)[0].equations):
        stays = keeps_messages and communicates(equation.effects)
        if stays or not needed.isdisjoint(equation.outputs):
            params = rebuild(equation.params, inside) if equation.effects else equation.params
            inputs, outputs = equation.inputs, equation.outputs
            equations.append(Equation(equation.primitive, inputs, outputs, params, equation.source))
            needed.update(inputs)
    return dce(Program(program.inputs, equations[::-1], program.outputs))[0]
