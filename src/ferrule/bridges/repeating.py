"""Running a program again for its derivative: whether that is dear, and how to spare effects."""

from __future__ import annotations

from typing import Any

from ferrule import ops
from ferrule.backends.simplify import all_equations
from ferrule.core.primitive import Builtin
from ferrule.core.program import Equation, Program
from ferrule.transforms.higher_order import HigherOrder
from ferrule.transforms.prune import prune


def is_dear(program: Program) -> bool:
    """Whether it has effects, products, kernels or library routines, such as a factorisation."""
    primitives = {equation.primitive for equation in all_equations(program)}
    return any(
        primitive.effect
        or primitive is ops.dot_general_p
        or not isinstance(primitive, Builtin)
        or (primitive.lowerings and not isinstance(primitive, HigherOrder))
        for primitive in primitives
    )


def repeatable(program: Program) -> Program:
    """`program` without its effects. Messages stay, since every process repeats them alike."""
    if not program.effects:
        return program
    needed, kept = set(program.outputs), []
    for equation in reversed(prune(program)[0].equations):
        if equation.primitive.effect is True:
            if needed.isdisjoint(equation.outputs):
                continue
            raise NotImplementedError(
                f"{equation.source}: this derivative has to run the function again, but that uses "
                f"the result of {equation.primitive.name}, an effect that must happen only once. "
                "Call it outside the bridged function, and pass its result as an argument."
            )
        params = {name: _repeatable_parameter(value) for name, value in equation.params.items()}
        kept.append(
            Equation(equation.primitive, equation.inputs, equation.outputs, params, equation.source)
        )
        needed.update(equation.inputs)
    return Program(program.inputs, kept[::-1], program.outputs)


def _repeatable_parameter(value: Any) -> Any:
    if isinstance(value, tuple) and value and isinstance(value[0], Program):
        return tuple(map(repeatable, value))
    return repeatable(value) if isinstance(value, Program) else value
