"""Stepping an array back by what each step overwrote, so that a gradient saves no copies of it.

A sweep of Gauss and Seidel reads `x[columns[a:b]]` and sets `x[i]`. What it reads is padded, and
would take its whole capacity in a stack. So the old `x[i]` is saved instead, and the backward loop
starts from the final `x`, puts that element back, and reads again.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from ferrule import primitives as prims
from ferrule.control import loop_rules as rules
from ferrule.core.array import Array
from ferrule.core.primitive import Operands
from ferrule.core.program import Atom, Constant, Equation, Program, Var
from ferrule.transforms.carries import histories
from ferrule.transforms.partial_eval import Halves
from ferrule.transforms.residuals import is_padded, num_bytes

_LEAST_SAVING = 4  # times fewer bytes for each step


class UndoLog(NamedTuple):
    """The known half of `saved` also computes what is overwritten."""

    saved: rules.Residuals
    carries: dict[Var, int]  # those that are stepped back, with their positions
    # For each, its updates from last to first, each with the variable for what it overwrites.
    updates: list[list[tuple[Equation, Var]]]

    @property
    def stacked(self) -> list[Var]:
        logged = (x for each in self.updates for e, old in each for x in (old, *e.inputs[2:]))
        rows = (var for var in self.saved.stacked if var not in self.carries)
        return [x for x in dict.fromkeys([*rows, *logged]) if isinstance(x, Var)]

    def undone(self, arrays: Operands, row: Mapping[Var, Array]) -> list[Array]:
        """The carries before a step, from those after it and its `row` of each stack."""
        before = list(arrays)
        for number, updates in enumerate(self.updates):
            for update, old in updates:
                starts = (x.array if isinstance(x, Constant) else row[x] for x in update.inputs[2:])
                params = {**update.params, "combine": "set"}
                before[number] = prims.update_slice_p(before[number], row[old], *starts, **params)
        return before


def undo_log(
    usual: rules.Residuals,
    halves: Halves,
    consts: Operands,
    carry: Operands,
    free: Collection[Atom],
) -> UndoLog | None:
    """For a scan, if that saves much less than its `usual` residuals."""
    known = halves.known
    if not is_padded(known) or usual.length == 0:
        return None
    producers: dict[Atom, Equation] = {x: e for e in known.equations for x in e.outputs}
    carries: dict[Var, int] = {}
    updates: dict[Var, list[tuple[Equation, Var]]] = {}
    for position, var in enumerate(known.inputs[len(consts) :][: len(carry)]):
        *versions, first = histories(known, True)[position]
        steps = [producers[x] for x in versions]
        if first is var and steps and all(e.primitive is prims.update_slice_p for e in steps):
            carries[var], updates[var] = position, [(e, Var(e.inputs[1].type)) for e in steps]
    if not carries:
        return None
    overwritten = dict(pair for each in updates.values() for pair in each)
    equations = []
    for e in known.equations:
        if old := overwritten.get(e):
            window = {
                "starts": e.params["starts"],
                "sizes": old.type.shape,
                "strides": e.params["strides"],
            }
            equations.append(
                Equation(prims.slice_p, [e.inputs[0], *e.inputs[2:]], [old], window, e.source)
            )
        equations.append(e)
    logging = halves._replace(known=Program(known.inputs, equations, known.outputs))
    saved = rules.residuals_of(logging, consts, carry, usual.length, {*free, *carries})
    carries = {var: position for var, position in carries.items() if var in saved.rows}
    log = UndoLog(saved, carries, [updates[var] for var in carries])
    ours, theirs = (num_bytes(x for x in each.stacked if x not in free) for each in (log, usual))
    return log if carries and _LEAST_SAVING * ours <= theirs else None
