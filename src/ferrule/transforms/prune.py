"""Dropping the equations that no output and no effect needs, inside loops and calls too."""

from __future__ import annotations

from ferrule.core.program import Atom, Equation, Program
from ferrule.transforms.flags import Flags, marked
from ferrule.transforms.higher_order import HigherOrder, cached_on_program


def prune(program: Program, used_outputs: Flags | None = None) -> tuple[Program, list[bool]]:
    """The program that gives only the used outputs, and which of its inputs it still reads.

    It keeps all its inputs. If nothing can go, it is `program` itself.
    """
    used = [True] * len(program.outputs) if used_outputs is None else list(used_outputs)
    pruned, used_inputs = _prune(program, used)
    return pruned or program, list(used_inputs)


@cached_on_program
def _prune(program: Program, used_outputs: Flags) -> tuple[Program | None, Flags]:
    """None stands for `program`, which would outlive its last use if its cache held it."""
    outputs = marked(program.outputs, used_outputs)
    needed: set[Atom] = set(outputs)
    equations = []
    for equation in reversed(program.equations):
        used = [var in needed for var in equation.outputs]
        if any(used) or equation.effects:
            equations.append(_prune_inside(equation, used))
            needed.update(equations[-1].inputs)
    equations.reverse()
    unchanged = all(used_outputs) and tuple(equations) == program.equations
    pruned = None if unchanged else Program(program.inputs, equations, outputs)
    return pruned, [var in needed for var in program.inputs]


def _prune_inside(equation: Equation, used: Flags) -> Equation:
    primitive = equation.primitive
    if not isinstance(primitive, HigherOrder):
        return equation
    params, operands, results = primitive.prune(len(equation.inputs), used, equation.params)
    if all(operands) and all(results) and params == equation.params:
        return equation
    inputs, outputs = marked(equation.inputs, operands), marked(equation.outputs, results)
    return Equation(primitive, inputs, outputs, params, equation.source)


def keep_inputs(program: Program, kept: Flags) -> Program:
    """`program` with only the marked inputs; it must not read the others."""
    return program if all(kept) else _keep_inputs(program, kept)


@cached_on_program
def _keep_inputs(program: Program, kept: Flags) -> Program:
    return Program(marked(program.inputs, kept), program.equations, program.outputs)
