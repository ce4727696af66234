"""Transposing a linear program: running it backwards, from cotangents of outputs to inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ferrule import ops
from ferrule.core.array import Array
from ferrule.core.evaluate import replay
from ferrule.core.primitive import (
    Builtin,
    Params,
    bind_all,
    missing_rule,
    run_lowering,
)
from ferrule.core.program import Atom, Constant, Equation, Program, Var
from ferrule.core.source import at_source, located, replayed_source
from ferrule.core.types import BOOL, Linear, ShapedArray, is_inexact
from ferrule.ops.shapes import repeated_axes
from ferrule.transforms.arguments import conform, strong
from ferrule.transforms.cotangents import (
    Choice,
    Cotangent,
    Cotangents,
    Forms,
    Mask,
    add,
    pack,
    packed_types,
    plain,
    unmasked,
    unpack,
)
from ferrule.transforms.flags import Flags, marked, merge, spread, unmarked
from ferrule.transforms.higher_order import HigherOrder, LinearOperands, cached_on_program
from ferrule.transforms.split import split
from ferrule.transforms.stage import stage, stage_closed


def transpose(
    program: Program, known_inputs: Sequence[Array], cotangents: Cotangents
) -> Cotangents:
    """The cotangents of the linear inputs of `program`, which follow its `known_inputs`.

    An equation that reads a linear value must give only linear ones, as `split` arranges.
    """
    known: dict[Atom, Array] = dict(zip(program.inputs, known_inputs, strict=False))
    pending: dict[Atom, Cotangent] = {}

    def read(atom: Atom) -> Any:
        if isinstance(atom, Constant):
            return atom.array
        return known[atom] if atom in known else Linear(atom.type.shape, atom.type.dtype)

    def accumulate(atoms: Sequence[Atom], shares: Cotangents) -> None:
        for atom, share in zip(atoms, shares, strict=True):
            if share is not None and isinstance(atom, Var) and atom not in known:
                pending[atom] = add(pending[atom], share) if atom in pending else share

    def step_back(equation: Equation) -> None:
        received = [pending.pop(var, None) for var in equation.outputs]
        if any(received) or equation.effects:
            operands = list(map(read, equation.inputs))
            accumulate(equation.inputs, _transpose_equation(equation, received, operands))

    token = replayed_source.set(replayed_source.get())
    try:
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
        for equation in reversed(linear_equations):
            replayed_source.set(equation.source)
            step_back(equation)
    finally:
        replayed_source.reset(token)
    return [pending.get(var) for var in program.inputs[len(known_inputs) :]]


def split_and_transpose(
    program: Program, operands: LinearOperands, cotangents: Cotangents
) -> Cotangents:
    """A cotangent or None for each operand of any program that is linear in the `Linear` ones."""
    linear = linear_flags(operands)
    halves = split(program, linear)
    saved = replay(halves.saving(halves.residuals), known_operands(operands))
    residuals = saved[len(halves.known.outputs) :]
    shares = transpose(halves.unknown, residuals, marked(cotangents, halves.unknown_outputs))
    return spread(shares, linear)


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
    ordered = Program([*known, *marked(program.inputs, linear)], program.equations, program.outputs)
    result_forms: list[Any] = []

    def backward(*inputs: Array) -> list[Array]:
        shares = transpose(ordered, inputs[: len(known)], unpack(inputs[len(known) :], forms))
        arrays, result_forms[:] = pack([share and share.apply() for share in shares])
        return arrays

    types = [*(var.type for var in known), *packed_types(program.output_types, forms)]
    return stage_closed(backward, types, "a backward pass"), result_forms


def _transpose_equation(
    equation: Equation, cotangents: Cotangents, operands: LinearOperands
) -> Cotangents:
    primitive, params = equation.primitive, equation.params
    if isinstance(primitive, HigherOrder):
        return primitive.transpose(cotangents, operands, params)
    if any(isinstance(x, Linear) and not is_inexact(x.dtype) for x in operands):
        raise ops.not_linear(primitive.name)
    if not isinstance(primitive, Builtin):
        return _transpose_users(equation, cotangents, operands)
    rule, cotangent = primitive.rules.get("transpose"), cotangents[0]
    if rule is None:
        raise ops.not_linear(primitive.name)
    assert cotangent is not None
    if primitive is ops.select:
        return _through_select(cotangent, operands)
    if cotangent.mask is not None:
        if primitive.flow == "elementwise":
            return _through_elementwise(rule, cotangent, operands, params)
        if primitive.flow == "rearranging":
            # Masking after a slice's transpose would touch the whole array, not just the window.
            cotangent = cotangent.apply() if primitive is ops.slice_p else cotangent
            return _through_rearranging(rule, cotangent, operands, params)
        if primitive is ops.broadcast_in_dim_p:
            shape = operands[0].shape
            return [_summed(cotangent, repeated_axes(shape, **params), shape)]
    return list(map(unmasked, rule(plain(cotangent), *operands, **params)))


def _through_select(cotangent: Cotangent, operands: LinearOperands) -> Cotangents:
    predicate, *sides = operands
    assert isinstance(predicate, Array)
    shares: list[Cotangent | None] = [None]
    for operand, side in zip(sides, (True, False), strict=True):
        share = Cotangent(cotangent.value, Choice(cotangent.mask, predicate, side), applied=False)
        shares.append(_for_operand(share, operand) if isinstance(operand, Linear) else None)
    return shares


def _through_elementwise(
    rule: Callable[..., Any], cotangent: Cotangent, operands: LinearOperands, params: Params
) -> Cotangents:
    value, mask, applied = cotangent
    # A scalar operand is shown at full size, so that the mask can be applied before the sum.
    widened = [Linear(value.shape, x.dtype) if isinstance(x, Linear) else x for x in operands]
    keeps_zeros = all(linear_flags(operands))
    return [
        None
        if share is None
        else _for_operand(Cotangent(share, mask, applied and (keeps_zeros or share is value)), x)
        for share, x in zip(rule(value, *widened, **params), operands, strict=True)
    ]


def _for_operand(share: Cotangent, operand: Array | Linear) -> Cotangent:
    return share if operand.shape else _summed(share, range(share.value.ndim), ())


def _summed(cotangent: Cotangent, axes: Sequence[int], shape: Any) -> Cotangent:
    """The sum over `axes`, in `shape`, which counts wherever any of its terms does."""
    mask = cotangent.mask
    if mask is not None and not mask.scalar:
        cotangent = cotangent.apply() if axes else cotangent
        mask = Mask(lambda m: ops.reshape(ops.reduce_max(m, axes), shape), mask, scalar=not shape)
    value = ops.reshape(ops.reduce_sum(cotangent.value, axes), shape)
    return Cotangent(value, mask, cotangent.applied)


def _through_rearranging(
    rule: Callable[..., Any], cotangent: Cotangent, operands: LinearOperands, params: Params
) -> Cotangents:
    value, mask, applied = cotangent
    assert mask is not None
    booleans = [Linear(x.shape, BOOL) if isinstance(x, Linear) else x for x in operands]

    def moved(position: int) -> Mask:
        if mask.scalar:
            return mask
        scalar = not operands[position].shape
        return Mask(lambda m: rule(m, *booleans, **params)[position], mask, scalar=scalar)

    return [
        None if share is None else Cotangent(share, moved(position), applied)
        for position, share in enumerate(rule(value, *operands, **params))
    ]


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
        lowering = primitive.lowerings[None]
        program, captures = stage(
            lambda *xs: run_lowering(primitive, lowering, xs, params, result_types),
            types,
            primitive.name,
        )
        return split_and_transpose(program, [*captures, *operands], cotangents)[len(captures) :]
    allowed = primitive.linear_operands
    if allowed is not None and not set(marked(range(len(linear)), linear)) <= set(allowed):
        raise ops.not_linear(primitive.name)
    values = [
        ops.instantiate(plain(cotangent), type) if is_inexact(type.dtype) else None
        for cotangent, type in zip(cotangents, result_types, strict=True)
    ]
    arguments = merge(linear, marked(operands, linear), strong(known_operands(operands)))
    with at_source(None):
        received = values if primitive.multiple_results else values[0]
        shares = primitive.rules["transpose"](received, *arguments, **params)
    rule = f"the def_transpose rule of {primitive.name}"
    return list(map(unmasked, checked_cotangents(rule, shares, types, linear)))


def checked_cotangents(
    rule: str, shares: Any, types: Sequence[ShapedArray], wanted: Flags
) -> list[Array | None]:
    """What a rule of a user's primitive returned for operands of `types`; None where not wanted."""
    if not isinstance(shares, (tuple, list)) or len(shares) != len(types):
        found = f"{len(shares)}" if isinstance(shares, (tuple, list)) else "no tuple"
        raise TypeError(
            located(
                f"{rule} must return a tuple of {len(types)}, but returned {found}. "
                "Give a cotangent or None for each operand."
            )
        )

    def checked(position: int) -> Array | None:
        if shares[position] is None or not wanted[position]:
            return None
        what = f"the cotangent that {rule} gave for operand {position}"
        return conform(shares[position], types[position], lambda: what)

    return list(map(checked, range(len(types))))
