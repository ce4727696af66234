"""Transposing a linear program: running it backwards, from cotangents of outputs to inputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ferrule import primitives as prims
from ferrule.core import early_exits
from ferrule.core.array import Array, strong
from ferrule.core.evaluate import replay
from ferrule.core.flags import Flags, marked, merge, spread, unmarked
from ferrule.core.primitive import (
    Builtin,
    LinearOperands,
    Operands,
    Tangents,
    bind_all,
    missing_rule,
    run_lowering,
)
from ferrule.core.program import Atom, Constant, Equation, Program, Var, cached_on_program
from ferrule.core.source import at_source, replayed_source
from ferrule.core.types import Linear, is_inexact
from ferrule.primitives.cotangents import (
    Cotangent,
    Cotangents,
    Forms,
    add,
    pack,
    packed_types,
    plain,
    unmasked,
    unpack,
)
from ferrule.primitives.masking import transpose_builtin, without_masks
from ferrule.transforms.carries import passed_on
from ferrule.transforms.higher_order import HigherOrder
from ferrule.transforms.partial_eval import partial_eval
from ferrule.transforms.rule_results import checked_cotangents
from ferrule.transforms.stage import stage, stage_closed


def transpose(program: Program, known_inputs: Operands, cotangents: Cotangents) -> Cotangents:
    """The cotangents of the linear inputs of `program`, which follow its `known_inputs`.

    An equation that reads a linear value must give only linear ones, as `partial_eval` arranges.
    """
    known: dict[Atom, Array] = dict(zip(program.inputs, known_inputs, strict=False))
    pending: dict[Atom, Cotangent] = {}
    updated = _updates_of_inputs(program)

    def read(atom: Atom) -> Any:
        if isinstance(atom, Constant):
            return atom.array
        return known[atom] if atom in known else Linear(atom.type.shape, atom.type.dtype)

    def accumulate(atoms: Sequence[Atom], results: Cotangents) -> None:
        for atom, cotangent in zip(atoms, results, strict=True):
            if cotangent is not None and isinstance(atom, Var) and atom not in known:
                pending[atom] = add(pending[atom], cotangent) if atom in pending else cotangent

    def step_back(equation: Equation) -> None:
        received = [pending.pop(var, None) for var in equation.outputs]
        if any(received) or equation.effects:
            operands = list(map(read, equation.inputs))
            in_place = not updated.isdisjoint(equation.outputs)
            accumulate(equation.inputs, _transpose_equation(equation, received, operands, in_place))

    with at_source(replayed_source.get()):
        linear_equations = []
        for equation in program.equations:
            if all(isinstance(atom, Constant) or atom in known for atom in equation.inputs):
                replayed_source.set(equation.source)
                operands = list(map(read, equation.inputs))
                results = bind_all(equation.primitive, operands, equation.params)
                known.update(zip(equation.outputs, results, strict=True))
            else:
                linear_equations.append(equation)
        accumulate(program.outputs, cotangents)
        try:
            for equation in reversed(linear_equations):
                replayed_source.set(equation.source)
                step_back(equation)
        except BaseException:
            if program.effects:
                early_exits.note()
            raise
    return [pending.get(var) for var in program.inputs[len(known_inputs) :]]


def transpose_linear_part(
    program: Program, operands: LinearOperands, cotangents: Cotangents
) -> Cotangents:
    """A cotangent or None for each operand of any program that is linear in the `Linear` ones."""
    linear = linear_flags(operands)
    halves = partial_eval(program, linear)
    saved = replay(halves.saving(halves.residuals), known_operands(operands))
    residuals = saved[len(halves.known.outputs) :]
    results = transpose(halves.unknown, residuals, marked(cotangents, halves.unknown_outputs))
    return spread(results, linear)


def transpose_function(program: Program, known: Operands, cotangents: Tangents) -> list[Array]:
    """The same, on plain arrays, for a program that is linear in the inputs after the `known`."""
    types = program.input_types[len(known) :]
    linear = [Linear(type.shape, type.dtype) for type in types]
    results = transpose_linear_part(program, [*known, *linear], list(map(unmasked, cotangents)))
    return list(map(prims.instantiate, map(plain, results[len(known) :]), types))


def linear_flags(operands: LinearOperands) -> list[bool]:
    return [isinstance(operand, Linear) for operand in operands]


def known_operands(operands: LinearOperands) -> list[Array]:
    return [operand for operand in operands if isinstance(operand, Array)]


@cached_on_program
def transposed(program: Program, linear: Flags, forms: Forms) -> tuple[Program, Forms]:
    """`transpose` as a program, and the forms of the cotangents that it gives.

    It takes the inputs that are not `linear`, and then packed cotangents of these `forms`.
    """
    known = unmarked(program.inputs, linear)
    ordered = program.with_inputs([*known, *marked(program.inputs, linear)])
    result_forms: list[Any] = []

    def backward(given: Operands, packed: Operands) -> list[Array]:
        results = transpose(ordered, given, unpack(packed, forms))
        arrays, result_forms[:] = pack([cotangent and cotangent.apply() for cotangent in results])
        return arrays

    types = known, packed_types(program.output_types, forms)
    return stage_closed(backward, types, "a backward pass"), result_forms


def _updates_of_inputs(program: Program) -> set[Atom]:
    """The results of updates at traced places that could be made in place, in an input.

    In a loop each touches a few elements, where a mask of what it overwrote would touch them all.
    """
    arrays: set[Atom] = set(program.inputs)
    traced: set[Atom] = set()
    for equation in program.equations:
        results = [result for result, x in passed_on(equation, True) if x in arrays]
        arrays.update(results)
        is_update = equation.primitive in (prims.update_slice_p, prims.scatter_p)
        if is_update and any(isinstance(index, Var) for index in equation.inputs[2:]):
            traced.update(results)
    return traced


def _transpose_equation(
    equation: Equation, cotangents: Cotangents, operands: LinearOperands, in_place: bool
) -> Cotangents:
    primitive, params = equation.primitive, equation.params
    if isinstance(primitive, HigherOrder):
        return primitive.transpose(cotangents, operands, params)
    if any(isinstance(x, Linear) and not is_inexact(x.dtype) for x in operands):
        raise prims.not_linear(primitive.name)
    if not isinstance(primitive, Builtin):
        return _transpose_users(equation, cotangents, operands)
    if "transpose" not in primitive.rules:
        raise prims.not_linear(primitive.name)
    assert cotangents[0] is not None
    if in_place and params["combine"] == "set" and cotangents[0].mask is None:
        return without_masks(primitive, cotangents[0], operands, params)
    return transpose_builtin(primitive, cotangents[0], operands, params)


def _transpose_users(
    equation: Equation, cotangents: Cotangents, operands: LinearOperands
) -> Cotangents:
    primitive, params = equation.primitive, equation.params
    types = [atom.type for atom in equation.inputs]
    result_types = [var.type for var in equation.outputs]
    linear = linear_flags(operands)
    if "transpose" not in primitive.rules:
        if None not in primitive.lowerings:
            raise missing_rule(primitive, "transpose", "reverse mode (grad, vjp or jacrev)")
        lowering, name = primitive.lowerings[None], primitive.name
        program, captures = stage(
            lambda *xs: run_lowering(primitive, lowering, xs, params, result_types), types, name
        )
        return transpose_linear_part(program, [*captures, *operands], cotangents)[len(captures) :]
    allowed = primitive.linear_operands
    if allowed is not None and not set(marked(range(len(linear)), linear)) <= set(allowed):
        raise prims.not_linear(primitive.name)
    values = [
        None
        if not is_inexact(type.dtype) or (cotangent is None and primitive.symbolic_cotangents)
        else prims.instantiate(plain(cotangent), type)
        for cotangent, type in zip(cotangents, result_types, strict=True)
    ]
    arguments = merge(linear, marked(operands, linear), strong(known_operands(operands)))
    with at_source(None):
        received = values if primitive.multiple_results else values[0]
        results = primitive.rules["transpose"](received, *arguments, **params)
    rule = f"the def_transpose rule of {primitive.name}"
    return list(map(unmasked, checked_cotangents(rule, results, types, linear)))
