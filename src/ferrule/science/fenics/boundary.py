"""Dirichlet conditions as indices: which entries are fixed, and where each gets its value."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from dolfinx import fem

import ferrule.numpy as xp
from ferrule import Array
from ferrule.science.fenics.slots import Coefficient, values_of


class Boundary:
    """The entries of `u` that `bcs` fix. Where conditions overlap the last wins, as in DOLFINx.

    Their values are entries of one table: the `constants`, and then the `used` controls.
    """

    def __init__(
        self, bcs: Sequence[fem.DirichletBC], u: fem.Function, controls: Sequence[Coefficient]
    ) -> None:
        owners = [_owner(bc, controls) for bc in bcs]
        self.used = sorted({owner for owner in owners if owner is not None})
        self._sizes = [values_of(controls[number]).size for number in self.used]

        state = values_of(u)
        values = np.zeros_like(state)
        owner_of, entry_of = np.full((2, state.size), -1)
        for bc, owner in zip(bcs, owners, strict=True):
            dofs = bc.dof_indices()[0]
            bc.set(values)
            owner_of[dofs] = -1 if owner is None else owner
            entry_of[dofs] = 0 if owner is None else _entries_read(bc, state)[dofs]

        self.is_free = entry_of < 0
        self.free, self.fixed = np.flatnonzero(self.is_free), np.flatnonzero(~self.is_free)
        self.constants = values[self.fixed]
        self._sources = np.arange(self.fixed.size)
        start = self.fixed.size
        for number, size in zip(self.used, self._sizes, strict=True):
            own = owner_of[self.fixed] == number
            self._sources[own] = start + entry_of[self.fixed[own]]
            start += size

    def values(self, controls: Sequence[np.ndarray]) -> np.ndarray:
        """The values of the fixed entries."""
        table = np.concatenate([self.constants, *(controls[n].ravel() for n in self.used)])
        return table[self._sources]

    def tangent(self, tangents: Sequence[Array | None]) -> Array | None:
        """That of the fixed entries, given those of the controls; None if it is zero."""
        given = [tangents[number] for number in self.used]
        if all(t is None for t in given):
            return None
        table = [xp.zeros_like(self.constants)]
        for tangent, size in zip(given, self._sizes, strict=True):
            zeros = xp.zeros(size, self.constants.dtype)
            table.append(zeros if tangent is None else xp.ravel(tangent))
        return xp.concatenate(table)[self._sources]


def _owner(bc: fem.DirichletBC, controls: Sequence[Coefficient]) -> int | None:
    """The number of the control whose values `bc` reads, itself or through `control.sub(i)`."""
    for number, control in enumerate(controls):
        if np.may_share_memory(values_of(bc.g), values_of(control)):
            return number
    return None


def _entries_read(bc: fem.DirichletBC, like: np.ndarray) -> np.ndarray:
    """For each entry that `bc` sets, which entry of its value it reads.

    DOLFINx does not tell, so the condition is applied once to the numbers 0, 1, 2 and so on.
    """
    source, entries = values_of(bc.g), np.zeros_like(like)
    saved = source.copy()
    try:
        source[...] = np.arange(source.size).reshape(source.shape)
        bc.set(entries)
    finally:
        source[...] = saved
    return entries.astype(np.int64)
