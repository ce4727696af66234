"""Proving that a program's outputs are zero, which tells a linear function from an affine one."""

from __future__ import annotations

from ferrule import primitives as prims
from ferrule.core.array import Array
from ferrule.core.flags import Flags, marked
from ferrule.core.primitive import Builtin, Operands
from ferrule.core.program import Atom, Constant, Equation, Program, Var, cached_on_program, regions
from ferrule.core.types import is_inexact
from ferrule.transforms.higher_order import HigherOrder
from ferrule.transforms.stage import StagedTracer


@cached_on_program
def zero_outputs(program: Program, zero_inputs: Flags, certain: bool = False) -> Flags:
    """Which outputs are zero whenever the marked inputs are.

    A test of linearity may trust a user's transpose rule. Dropping a value must be `certain`.
    """
    zeros: set[Atom] = set(marked(program.inputs, zero_inputs))

    def is_zero(atom: Atom) -> bool:
        return atom in zeros or _is_constant_zero(atom)

    for equation in program.equations:
        if certain and _is_vague(equation):
            continue
        zero = list(map(is_zero, equation.inputs))
        if isinstance(equation.primitive, HigherOrder):
            results = equation.primitive.zero_results(zero, equation.params)
            zeros.update(marked(equation.outputs, results) if results else ())
        elif any(zero) and _gives_zero(equation, zero):
            zeros.update(equation.outputs)
    return list(map(is_zero, program.outputs))


def is_linear(program: Program, num_known: int) -> bool:
    """Whether it passes for linear in its later inputs. Transposing it may still refuse."""
    return all(zero_outputs(program, [n >= num_known for n in range(len(program.inputs))]))


def with_own_zeros(program: Program, captures: Operands) -> tuple[Program, list[Array]]:
    """`program`, making the zeros that it captured. As inputs, they would make it look affine."""
    made: dict[Var, Equation] = {}
    for var, x in zip(program.inputs, captures, strict=False):
        e = x.owner.definition(x.variable) if isinstance(x, StagedTracer) else None
        if e and e.primitive is prims.broadcast_in_dim_p and _is_constant_zero(e.inputs[0]):
            made[var] = Equation(e.primitive, e.inputs, [var], e.params, e.source)
    inputs = [var for var in program.inputs if var not in made]
    others = [x for var, x in zip(program.inputs, captures, strict=False) if var not in made]
    return Program(inputs, [*made.values(), *program.equations], program.outputs), others


def _is_constant_zero(atom: Atom) -> bool:
    return isinstance(atom, Constant) and not atom.array.values.any()


def _is_vague(equation: Equation) -> bool:
    """Whether it runs a primitive that leaves open which of its operands it is linear in.

    So is a function with its own rule, whose derivative need not be zero where its value always is.
    """
    primitive = equation.primitive
    if isinstance(primitive, HigherOrder):
        inner = (e for region in regions(equation.params) for e in region.equations)
        return primitive.has_own_derivative or any(map(_is_vague, inner))
    if isinstance(primitive, Builtin) or primitive.linear_operands is not None:
        return False
    floating = sum(is_inexact(atom.type.dtype) for atom in equation.inputs)
    return "transpose" in primitive.rules and (floating > 1 or bool(primitive.effect))


def _gives_zero(equation: Equation, zero: Flags) -> bool:
    primitive = equation.primitive
    if primitive in (prims.mul, prims.dot_general_p, prims.conv_p):
        return True
    scales = primitive is prims.scatter_p and equation.params["combine"] == "mul"
    if primitive is prims.div or scales:
        return zero[0]
    if primitive is prims.select:
        return zero[1] and zero[2]
    if primitive.linear_operands is not None:
        return all(zero[position] for position in primitive.linear_operands)
    floating = marked(zero, [is_inexact(atom.type.dtype) for atom in equation.inputs])
    if isinstance(primitive, Builtin):
        return "transpose" in primitive.rules and all(floating or zero)
    # A user's transpose rule is taken at its word, whichever operand it is linear in.
    return "transpose" in primitive.rules and any(floating)
