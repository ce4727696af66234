"""Choosing between saving a value for the backward pass and computing it again.

`recompute` is the mechanism. `save_less`, `repeatable` and `origins` are the policies, which say
what it may start from.
"""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from ferrule import primitives as prims
from ferrule.core.dims import nominal
from ferrule.core.flags import Flags
from ferrule.core.primitive import Builtin
from ferrule.core.program import (
    Atom,
    Constant,
    Equation,
    Program,
    Var,
    all_equations,
    cached_on_program,
    regions,
)
from ferrule.core.types import INDEX, ShapedArray, is_inexact
from ferrule.primitives.logic import kept_p, length_p
from ferrule.primitives.opaque import has_opaque
from ferrule.transforms.dead_code import dce, keep_inputs, without_unread_effects
from ferrule.transforms.higher_order import HigherOrder
from ferrule.transforms.partial_eval import Halves, partial_eval

_VIEWS = (
    *(prims.broadcast_in_dim_p, prims.reshape_p, prims.transpose_p, prims.rev_p, prims.iota_p),
    *(prims.slice_p, prims.convert_element_type_p),
)
_CHEAP = (
    *(prims.neg, prims.add, prims.sub, prims.mul, prims.div, prims.select, prims.gather_p),
    *(prims.check_bounds_p, prims.dimension_p),
)


class Cost(enum.IntEnum):
    """Of computing an equation again."""

    VIEW = enum.auto()  # a broadcast, reshape, transpose, reversal, slice or conversion
    ARITHMETIC = enum.auto()  # it fuses into the loop that reads it
    ROUTINE = enum.auto()  # a product, a factorisation or the like
    KEPT = enum.auto()  # it would need an array that has been overwritten since
    FOREIGN = enum.auto()  # a user's primitive, or one that makes a Python object
    EFFECT = enum.auto()  # it must not run again


def cost_of(equation: Equation) -> Cost:
    primitive = equation.primitive
    if equation.effects:
        return Cost.EFFECT
    if not isinstance(primitive, Builtin) or has_opaque(x.type for x in equation.outputs):
        return Cost.FOREIGN
    if isinstance(primitive, HigherOrder):
        return max([Cost.ARITHMETIC, *map(cost_of_program, regions(equation.params))])
    if primitive is kept_p:
        return Cost.KEPT
    if primitive in (prims.dot_general_p, prims.conv_p) or primitive.lowerings:
        return Cost.ROUTINE
    return Cost.VIEW if primitive in _VIEWS else Cost.ARITHMETIC


@cached_on_program
def cost_of_program(program: Program) -> Cost:
    return max(map(cost_of, program.equations), default=Cost.VIEW)


def is_cheap(equation: Equation) -> bool:
    """Whether computing it again takes less time than saving it and reading it back."""
    primitive, cost = equation.primitive, cost_of(equation)
    if isinstance(primitive, prims.Elementwise) and not _has_derivative(equation.outputs[0]):
        return cost <= Cost.ARITHMETIC or primitive is length_p
    return cost is Cost.VIEW or primitive in _CHEAP


def following(
    program: Program, roots: Iterable[Atom], admits: Callable[[Equation], bool]
) -> set[Atom]:
    """`roots`, and what the equations that it `admits` compute from them."""
    found = set(roots)
    for equation in program.equations:
        if all(x in found or isinstance(x, Constant) for x in equation.inputs) and admits(equation):
            found.update(equation.outputs)
    return found


def recompute(program: Program, is_saved: Callable[[Var], bool]) -> Program:
    """A program of the same outputs, whose inputs are the inputs and saved variables they need."""
    needed: set[Atom] = set(program.outputs)
    equations = []
    for equation in reversed(program.equations):
        if any(var in needed and not is_saved(var) for var in equation.outputs):
            equations.append(equation)
            needed.difference_update(equation.outputs)
            needed.update(equation.inputs)
    variables = [*program.inputs, *(var for e in program.equations for var in e.outputs)]
    inputs = [var for var in variables if var in needed]
    return keep_inputs(*dce(Program(inputs, equations[::-1], program.outputs)))


def recomputing(halves: Halves, policy: Callable[[Program], Program]) -> Halves:
    """`halves`, with an unknown half that first runs what `policy` makes of the residuals."""
    again, later = policy(halves.known.with_outputs(halves.residuals)), halves.unknown
    inputs, equations = [*again.inputs, *halves.unknown_inputs], again.equations + later.equations
    return halves._replace(
        unknown=Program(inputs, equations, later.outputs), residuals=again.inputs
    )


def repeatable(program: Program) -> Program:
    """Recompute everything but the results of effects, which must not run again."""
    quiet = without_unread_effects(program)
    results = {var for e in quiet.equations if e.effects for var in e.outputs}
    return recompute(quiet, results.__contains__)


def origins(step: Program, num_consts: int, hoisted: Collection[Atom] = ()) -> Program:
    """Recompute the arithmetic of a loop's step, so that a further derivative keeps its masks.

    The cotangent of a residual that a `where` did not take has a mask, which a stack drops. The
    zero that is left would meet the singular derivative of what computed the residual, and give
    NaN. Safe to save are the carry, what cannot be repeated or has no derivative, and their pieces.
    """
    safe: set[Atom] = set(step.inputs[num_consts:])
    for equation in step.equations:
        primitive = equation.primitive
        moves = primitive is prims.gather_p or getattr(primitive, "flow", None) == "rearranging"
        is_piece = moves and all(x in safe for x in equation.inputs if _has_derivative(x))
        whole = is_piece or cost_of(equation) >= Cost.KEPT
        safe.update(var for var in equation.outputs if whole or not _has_derivative(var))
    return recompute(step, safe.union(hoisted).__contains__)


def _has_derivative(atom: Atom) -> bool:
    return isinstance(atom, Var) and is_inexact(atom.type.dtype)


def makes_masks(linear: Program) -> bool:
    """Whether transposing a program gives some cotangent a mask."""
    selects = (e for e in all_equations(linear) if e.primitive is prims.select)
    return any(_has_derivative(e.outputs[0]) for e in selects)


def save_less(halves: Halves, free: Collection[Atom]) -> Halves:
    """Recompute views wherever less is then saved, given the variables that cost nothing to save.

    Memory traffic sets the speed of a backward pass, and a view costs nothing to take again.
    """
    views = {e.outputs[0]: e for e in halves.known.equations if cost_of(e) is Cost.VIEW}
    wanted = _wanted(halves.residuals, views, free)

    def at_hand(atom: Atom) -> bool:
        return isinstance(atom, Constant) or atom in free or atom in wanted or not is_saved(atom)

    def is_saved(var: Var) -> bool:
        return var not in views or not all(map(at_hand, views[var].inputs[:1]))

    return recomputing(halves, lambda known: recompute(known, is_saved))


def is_padded(step: Program) -> bool:
    """Whether some of its arrays have a length that it computes, and so a larger capacity."""
    return any(equation.primitive is length_p for equation in step.equations)


def without_padding(step: Program, free: Collection[Atom]) -> Program:
    """Recompute each array of a step from the smallest ones that decide it, and from scalars.

    A saved array would take its whole capacity at each step, however short it is. Masks and indices
    are recomputed from their ends, which also lets the backward loops stop at those.
    """
    saved = {x for x in (*step.inputs, *free) if isinstance(x, Var)}
    roots: dict[Atom, frozenset[Var]] = {
        x: frozenset([x]) for x in step.inputs if x not in free and x.type.size != 1
    }
    for equation in step.equations:
        needed = frozenset().union(*(roots.get(x, ()) for x in equation.inputs))
        primitive, cost = equation.primitive, cost_of(equation)
        is_simple = primitive is prims.dot_general_p or (
            cost <= (Cost.ROUTINE if primitive.elementwise else Cost.ARITHMETIC)
            and not isinstance(primitive, HigherOrder)
        )
        for var in (var for var in equation.outputs if var not in free):
            if var.type.size == 1:
                saved.update([] if _makes_an_index(equation) and not needed else [var])
            elif is_simple and num_bytes(needed) <= max(var.type.dtype.itemsize, 8) * nominal(
                var.type.size
            ):
                roots[var] = needed
            else:
                saved.add(var)
                roots[var] = frozenset([var])
    return recompute(step, saved.__contains__)


def num_bytes(atoms: Iterable[Atom]) -> int:
    return sum(nominal(x.type.size) * x.type.dtype.itemsize for x in atoms)


def _wanted(
    residuals: Sequence[Var], views: dict[Var, Equation], free: Collection[Atom]
) -> set[Atom]:
    """The residuals, and each source that is no larger than the views of it among them."""
    wanted: set[Atom] = set(residuals)
    sliced: Counter[Atom] = Counter()
    for var, view in reversed(views.items()):
        if var not in wanted or var in free or not view.inputs:
            continue
        source = view.inputs[0]
        if view.primitive is not prims.slice_p:
            if source.type.dtype.itemsize <= var.type.dtype.itemsize:
                wanted.add(source)
        elif isinstance(part := var.type.size, int) and isinstance(whole := source.type.size, int):
            sliced[source] += part
            if sliced[source] >= whole:  # as the shifted copies in a stencil do
                wanted.add(source)
    return wanted


class CallHalves(NamedTuple):
    """A program that runs once, in two. `known` gives the known outputs, then residuals.

    `sources` says where each residual is among the inputs and then the outputs of `known`.
    """

    known: Program
    unknown: Program
    sources: Sequence[int]
    unknown_outputs: Flags


def _makes_an_index(equation: Equation) -> bool:
    return is_cheap(equation) and not _has_derivative(equation.outputs[0])


@cached_on_program
def partial_eval_call(
    program: Program, unknown: Flags, force: Flags | None = None, checkpoint: bool = False
) -> CallHalves:
    """As `partial_eval`, saving nothing that the caller has anyway as an operand or a result."""
    halves = partial_eval(program, unknown, force)
    free = {*halves.known.inputs, *halves.known.outputs}
    halves = recomputing(halves, repeatable) if checkpoint else save_less(halves, free)
    # Saving an index would hide its range from the compiler.
    given = {x for x in halves.known.inputs if x.type == ShapedArray((), INDEX)}
    indices = following(halves.known, given, _makes_an_index) - given
    halves = recomputing(halves, lambda step: recompute(step, lambda var: var not in indices))
    known = halves.saving(var for var in halves.residuals if var not in free)
    places = {atom: n for n, atom in reversed(list(enumerate([*known.inputs, *known.outputs])))}
    sources = [places[var] for var in halves.residuals]
    return CallHalves(known, halves.unknown, sources, halves.unknown_outputs)
