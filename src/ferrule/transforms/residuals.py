"""Choosing what a split program saves. Memory traffic sets the speed of a backward pass.

A view (a broadcast, reshape, transpose, reversal, slice or conversion) costs nothing to take
again, so the unknown half redoes it wherever that lets less be saved.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ferrule import ops
from ferrule.core.program import Atom, Constant, Equation, Program, Var
from ferrule.transforms.flags import Flags
from ferrule.transforms.higher_order import cached_on_program
from ferrule.transforms.split import Halves, split

_WHOLE_VIEWS = (ops.broadcast_in_dim_p, ops.reshape_p, ops.transpose_p, ops.rev_p, ops.iota_p)
_VIEWS = (*_WHOLE_VIEWS, ops.slice_p, ops.convert_element_type_p)


def save_less(halves: Halves, free: Collection[Atom]) -> Halves:
    """The same split with cheaper residuals, given the variables that cost nothing to save."""
    views = {e.outputs[0]: e for e in halves.known.equations if e.primitive in _VIEWS}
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
        if view.primitive is not ops.slice_p:
            if source.type.dtype.itemsize <= var.type.dtype.itemsize:
                wanted.add(source)
        elif isinstance(part := var.type.size, int) and isinstance(whole := source.type.size, int):
            sliced[source] += part
            if sliced[source] >= whole:  # as the shifted copies in a stencil do
                wanted.add(source)
    return wanted


class SplitCall(NamedTuple):
    """A program that runs once, in two. `known` gives its share of the outputs, then residuals.

    `sources` says where each residual is among the inputs and then the outputs of `known`.
    """

    known: Program
    unknown: Program
    sources: Sequence[int]
    unknown_outputs: Flags


@cached_on_program
def split_call(program: Program, unknown: Flags, force: Flags | None = None) -> SplitCall:
    """As `split`, saving nothing that the caller has anyway as an operand or a result."""
    halves = split(program, unknown, force)
    free = {*halves.known.inputs, *halves.known.outputs}
    halves = save_less(halves, free)
    known = halves.saving(var for var in halves.residuals if var not in free)
    places: dict[Atom, int] = {}
    for place, atom in enumerate((*known.inputs, *known.outputs)):
        places.setdefault(atom, place)
    sources = [places[var] for var in halves.residuals]
    return SplitCall(known, halves.unknown, sources, halves.unknown_outputs)
