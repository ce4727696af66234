"""Slots: the symbols in a form that arrays fill, in place of the user's own coefficients."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import basix.ufl
import numpy as np
import ufl
from dolfinx import fem

Coefficient: TypeAlias = "fem.Function | fem.Constant"

# DOLFINx reads its input from Functions and compiles through files, so threads take turns.
DOLFINX_LOCK = threading.RLock()


def values_of(coefficient: Coefficient) -> np.ndarray:
    """A view of the values of a `Function` or a `Constant`, or of the C++ object behind one."""
    return coefficient.x.array if hasattr(coefficient, "x") else coefficient.value


def copy_of(coefficient: Coefficient) -> Coefficient:
    if isinstance(coefficient, fem.Function):
        return coefficient.copy()
    return fem.Constant(coefficient.ufl_domain(), np.array(coefficient.value))


@dataclass(eq=False)
class Slot:
    """A place for an array of `shape`. One with a `name` takes the user's data, not a derivative.

    UFL cannot differentiate by a `Constant`, so the symbol of a constant is a piecewise constant
    coefficient. It becomes a `Constant` again when the form is compiled.
    """

    space: ufl.FunctionSpace
    shape: tuple[int, ...]
    name: str | None = None
    symbol: ufl.Coefficient = field(init=False)

    def __post_init__(self) -> None:
        self.symbol = ufl.Coefficient(self.space)

    @classmethod
    def in_space(cls, space: fem.FunctionSpace, name: str | None = None) -> Slot:
        dofs = space.dofmap
        return cls(space, (dofs.index_map.size_local * dofs.index_map_bs,), name)

    @classmethod
    def like(cls, coefficient: Coefficient, name: str | None = None) -> Slot:
        if isinstance(coefficient, fem.Function):
            return cls.in_space(coefficient.function_space, name)
        domain, shape = coefficient.ufl_domain(), coefficient.ufl_shape
        element = basix.ufl.element("DG", domain.ufl_cell().cellname, 0, shape=shape or None)
        return cls(ufl.FunctionSpace(domain, element), shape, name)

    @property
    def is_constant(self) -> bool:
        return not isinstance(self.space, fem.FunctionSpace)

    def direction(self) -> Slot:
        """A new slot, for a change in this one."""
        return Slot(self.space, self.shape)

    def new_holder(self, dtype: np.dtype[Any]) -> Coefficient:
        """A `Function` or `Constant`, through which a compiled form reads this slot."""
        if self.is_constant:
            return fem.Constant(self.space.ufl_domain(), np.zeros(self.shape, dtype))
        return fem.Function(self.space, dtype=dtype)
