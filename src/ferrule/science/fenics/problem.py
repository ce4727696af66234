"""A variational problem on NumPy arrays: its solution, and solves with its Jacobian."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from dolfinx import fem

from ferrule.errors import located
from ferrule.science.fenics.boundary import Boundary
from ferrule.science.fenics.checks import require_finite
from ferrule.science.fenics.factorisation import Cache, Factors, Unsolvable, in_elimination_order
from ferrule.science.fenics.integrals import Integral, Matrix
from ferrule.science.fenics.newton import Newton, Settings
from ferrule.science.fenics.slots import Slot


class Problem:
    """`residual` = 0 and the `boundary`, to be solved for `unknown`, given the `controls`."""

    def __init__(
        self,
        residual: Integral,
        unknown: Slot,
        controls: Sequence[Slot],
        boundary: Boundary,
        settings: Settings,
        cache: Cache,
    ) -> None:
        jacobian = residual.derivative(unknown)
        if jacobian is None:
            raise ValueError(
                located(
                    "the residual does not change with u, so it cannot determine u. Write it in "
                    "terms of the Function u, or of ufl.split(u) if that is mixed."
                )
            )
        self.residual, self.unknown, self.controls = residual, unknown, controls
        self.jacobian, self.matrix, self.boundary = jacobian, Matrix(jacobian), boundary
        self._settings, self._cache, self._fields = settings, cache, _fields(unknown.space)
        self._free: np.ndarray | None = None

    def __repr__(self) -> str:
        return f"<problem of {self.unknown.shape[0]} unknowns>"

    def solve(self, guess: np.ndarray, controls: Sequence[np.ndarray]) -> np.ndarray:
        known = dict(zip(self.controls, controls, strict=True))
        require_finite(guess, "the start of Newton's method (u, or guess=)")
        for slot, array in known.items():
            require_finite(array, str(slot.name))

        def read(inputs: Sequence[Slot], u: np.ndarray) -> list[np.ndarray]:
            values: Mapping[Slot, np.ndarray] = known | {self.unknown: u}
            return [values[slot] for slot in inputs]

        newton = Newton(
            residual=lambda u: self.residual.assemble(read(self.residual.inputs, u)),
            factorise=lambda u: self._factors(read(self.matrix.inputs, u)),
            jacobian_is_fixed=self.unknown not in self.matrix.inputs,
            fixed=self.boundary.fixed,
            values=self.boundary.values(controls),
            fields=self._fields,
            settings=self._settings,
        )
        u, factors = newton.solve(guess)
        self._cache.put(Cache.key(read(self.matrix.inputs, u)), factors)
        return u

    def solve_linear(
        self, b: np.ndarray, arrays: Sequence[np.ndarray], transposed: bool
    ) -> np.ndarray:
        """A solve with the Jacobian, given an array for each input of its matrix."""
        try:
            factors = self._factors(arrays)
        except Unsolvable as fault:  # compiled code has dropped a solve whose result is unused
            raise fault.for_user(depends_on_start=False) from None
        self._cache.put(Cache.key(arrays), factors)
        with np.errstate(all="ignore"):
            return factors.solve(b, transposed)

    def _factors(self, arrays: Sequence[np.ndarray]) -> Factors:
        if factors := self._cache.get(Cache.key(arrays)):
            return factors
        jacobian = self.matrix.assemble(arrays)
        if self._free is None:
            self._free = in_elimination_order(jacobian, self.boundary.free)
        return Factors(jacobian, self._free, self.boundary.fixed, self.residual.mesh.dtype)


def _fields(space: fem.FunctionSpace) -> list[np.ndarray | slice]:
    """The entries of each part of a mixed space. The components of a vector are one field."""
    if not space.ufl_element().is_mixed:
        return [slice(None)]
    return [np.unique(space.sub(n).dofmap.list) for n in range(space.num_sub_spaces)]
