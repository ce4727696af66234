"""Choosing between saving a value for the backward pass and computing it again.

Memory traffic sets the speed of a backward pass. A view costs nothing to take again, so the unknown
half redoes it wherever that lets less be saved.
"""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ferrule import primitives as prims
from ferrule.core.flags import Flags
from ferrule.core.primitive import Builtin
from ferrule.core.program import Atom, Constant, Equation, Program, Var, cached_on_program, regions
from ferrule.primitives.opaque import has_opaque
from ferrule.transforms.higher_order import HigherOrder
from ferrule.transforms.partial_eval import Halves, partial_eval

_VIEWS = (
    *(prims.broadcast_in_dim_p, prims.reshape_p, prims.transpose_p, prims.rev_p, prims.iota_p),
    *(prims.slice_p, prims.convert_element_type_p),
)


class Cost(enum.IntEnum):
    """Of computing an equation again."""

    VIEW = enum.auto()  # a broadcast, reshape, transpose, reversal, slice or conversion
    ARITHMETIC = enum.auto()  # it fuses into the loop that reads it
    ROUTINE = enum.auto()  # a product, a factorisation or the like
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
    if primitive is prims.dot_general_p or primitive.lowerings:
        return Cost.ROUTINE
    return Cost.VIEW if primitive in _VIEWS else Cost.ARITHMETIC


@cached_on_program
def cost_of_program(program: Program) -> Cost:
    return max(map(cost_of, program.equations), default=Cost.VIEW)


def save_less(halves: Halves, free: Collection[Atom]) -> Halves:
    """The same split with cheaper residuals, given the variables that cost nothing to save."""
    views = {e.outputs[0]: e for e in halves.known.equations if cost_of(e) is Cost.VIEW}
    wanted = _wanted(halves.residuals, views, free)

    def at_hand(atom: Atom) -> bool:
        if isinstance(atom, Constant) or atom in free or atom in wanted:
            return True
        return atom in views and all(map(at_hand, views[atom].inputs[:1]))

    saved: dict[Var, None] = {}
    redone: dict[Var, Equation] = {}

    def obtain(atom: Atom) -> None:
        if isinstance(atom, Constant) or atom in redone:
            return
        view = views.get(atom)
        if view is not None and all(map(at_hand, view.inputs[:1])):
            for source in view.inputs:
                obtain(source)
            redone[atom] = view
        else:
            saved[atom] = None

    for residual in halves.residuals:
        obtain(residual)
    equations = [*redone.values(), *halves.unknown.equations]
    unknown = Program([*saved, *halves.unknown_inputs], equations, halves.unknown.outputs)
    return halves._replace(unknown=unknown, residuals=list(saved))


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
    """A program that runs once, in two. `known` gives its share of the outputs, then residuals.

    `sources` says where each residual is among the inputs and then the outputs of `known`.
    """

    known: Program
    unknown: Program
    sources: Sequence[int]
    unknown_outputs: Flags


@cached_on_program
def partial_eval_call(program: Program, unknown: Flags, force: Flags | None = None) -> CallHalves:
    """As `partial_eval`, saving nothing that the caller has anyway as an operand or a result."""
    halves = partial_eval(program, unknown, force)
    free = {*halves.known.inputs, *halves.known.outputs}
    halves = save_less(halves, free)
    known = halves.saving(var for var in halves.residuals if var not in free)
    places: dict[Atom, int] = {}
    for place, atom in enumerate((*known.inputs, *known.outputs)):
        places.setdefault(atom, place)
    sources = [places[var] for var in halves.residuals]
    return CallHalves(known, halves.unknown, sources, halves.unknown_outputs)
