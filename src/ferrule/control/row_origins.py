"""Saving what a step's residuals come from, so that a further derivative keeps its masks.

The cotangent of a residual that a `where` did not take has a mask, which a stack drops.
The zero that is left would meet the singular slope of whatever computed that residual, and give
NaN. So the step that reads the residuals does their arithmetic itself.
"""

from __future__ import annotations

from ferrule import primitives as prims
from ferrule.control.call import inline_calls
from ferrule.core.program import Atom, Program, Var, regions
from ferrule.core.types import is_inexact
from ferrule.transforms.dead_code import dce
from ferrule.transforms.residuals import Cost, cost_of


def makes_masks(linear: Program) -> bool:
    """Whether transposing a program gives some cotangent a mask."""
    return any(
        (e.primitive is prims.select and is_inexact(e.outputs[0].type.dtype))
        or any(map(makes_masks, regions(e.params)))
        for e in linear.equations
    )


def split_at_origins(step: Program, num_consts: int, num_carry: int) -> tuple[Program, Program]:
    """A step that gives the origins of its rows in their place, and a program from those to rows.

    The second takes the step's constants first, and has no effects.
    """
    step = inline_calls(step)
    consts, rows = step.inputs[:num_consts], step.outputs[num_carry:]
    saved, needed = _safe_to_save(step, num_consts), set[Atom](rows)
    again = []
    for equation in reversed(step.equations):
        if any(var in needed and var not in saved for var in equation.outputs):
            again.append(equation)
            needed.update(equation.inputs)
    needed -= {var for equation in again for var in equation.outputs}
    origins = [var for var in saved if var in needed]
    saving = Program(step.inputs, step.equations, [*step.outputs[:num_carry], *origins])
    return dce(saving)[0], dce(Program([*consts, *origins], again[::-1], rows))[0]


def _safe_to_save(step: Program, num_consts: int) -> dict[Var, None]:
    """In order: the carry, what cannot be repeated or has no slope, and mere pieces of those."""
    saved = dict.fromkeys(step.inputs[num_consts:])
    for equation in step.equations:
        primitive = equation.primitive
        moves = primitive is prims.gather_p or getattr(primitive, "flow", None) == "rearranging"
        whole = cost_of(equation) >= Cost.FOREIGN
        if whole or (moves and all(x in saved for x in equation.inputs if _has_slope(x))):
            saved.update(dict.fromkeys(equation.outputs))
        else:
            saved.update(dict.fromkeys(var for var in equation.outputs if not _has_slope(var)))
    return saved


def _has_slope(atom: Atom) -> bool:
    return isinstance(atom, Var) and is_inexact(atom.type.dtype)
