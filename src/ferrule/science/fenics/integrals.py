"""Integrals, as a family that is closed under differentiating and transposing.

Each is a scalar UFL form of slots. A vector is such a form that is linear in one slot, the output,
which becomes the test function when the form is compiled. So a derivative only adds a slot for its
direction, and a transpose only chooses another slot as the output.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np
import scipy.sparse
import ufl
from dolfinx import fem, la
from ufl.algorithms import expand_derivatives

from ferrule.science.fenics.checks import FixedMesh, require_finite
from ferrule.science.fenics.slots import DOLFINX_LOCK, Coefficient, Slot, values_of


class Integral:
    """`form` as a function of those `slots` that it reads: a scalar, or an array like `output`."""

    def __init__(
        self, form: ufl.Form, slots: Sequence[Slot], output: Slot | None, mesh: FixedMesh
    ) -> None:
        self.form, self.output, self.mesh = form, output, mesh
        symbols = set(form.coefficients())
        self.inputs = [slot for slot in slots if slot.symbol in symbols and slot is not output]
        self.shape = () if output is None else output.shape
        # Set if this is a fixed matrix times its one input, such as the derivative by a load.
        self.product: Callable[[np.ndarray], np.ndarray] | None = None
        self._derivatives: dict[Slot, Derivative | None] = {}
        # The entries of a constant's array come one at a time, so there it stays an input.
        is_vector = output is not None and not output.is_constant
        self._compiled = Compiled(self, [output] if output and is_vector else [])

    def __repr__(self) -> str:
        return f"<form of {len(self.inputs)} arrays>"

    @property
    def slots(self) -> list[Slot]:
        return self.inputs if self.output is None else [*self.inputs, self.output]

    def derivative(self, slot: Slot) -> Derivative | None:
        """The derivative by `slot`, or None if that is zero."""
        with DOLFINX_LOCK:
            if slot not in self._derivatives:
                direction = slot.direction()
                form = expand_derivatives(ufl.derivative(self.form, slot.symbol, direction.symbol))
                is_zero = direction.symbol not in form.coefficients()
                self._derivatives[slot] = None if is_zero else Derivative(self, form, direction)
            return self._derivatives[slot]

    def assemble(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        """The value, given an array for each input."""
        with DOLFINX_LOCK:
            if self.product is not None:
                self.mesh.require_unchanged()
                return self.product(*arrays).astype(self.mesh.dtype)
            if self.output is None:
                return np.array(fem.assemble_scalar(self._compiled.given(arrays)), self.mesh.dtype)
            if not self.output.is_constant:
                return fem.assemble_vector(self._compiled.given(arrays)).array.copy()
            units = np.eye(int(np.prod(self.shape))).reshape(-1, *self.shape)
            entries = [fem.assemble_scalar(self._compiled.given([*arrays, e])) for e in units]
            return np.array(entries, self.mesh.dtype).reshape(self.shape)


class Derivative:
    """A derivative of an integral, which is linear in `direction`, and in the output if any."""

    def __init__(self, of: Integral, form: ufl.Form, direction: Slot) -> None:
        slots = [*of.slots, direction]
        self.direction = direction
        self.forward = Integral(form, slots, of.output, of.mesh)
        self.transposed = Integral(form, slots, direction, of.mesh)
        if self.forward.inputs == [direction] and _fits_a_matrix(of.output, direction):
            matrix = functools.cache(lambda: Matrix(self).assemble([]))
            self.forward.product = lambda x: matrix() @ x
            self.transposed.product = lambda x: matrix().T @ x


def _fits_a_matrix(rows: Slot | None, columns: Slot) -> bool:
    """DOLFINx assembles one only between spaces whose entries come in blocks of one size."""
    if rows is None or rows.is_constant or columns.is_constant:
        return False
    return rows.space.dofmap.bs == columns.space.dofmap.bs


class Matrix:
    """The derivative of a vector by a `Function`, as a sparse matrix."""

    def __init__(self, derivative: Derivative) -> None:
        assert derivative.forward.output is not None
        self._compiled = Compiled(
            derivative.forward, [derivative.forward.output, derivative.direction]
        )
        self.inputs = self._compiled.inputs
        self._storage: la.MatrixCSR | None = None

    def assemble(self, arrays: Sequence[np.ndarray]) -> scipy.sparse.csr_array:
        with DOLFINX_LOCK:
            form = self._compiled.given(arrays)
            if self._storage is None:
                self._storage = fem.create_matrix(form)
            self._storage.set_value(0)
            fem.assemble_matrix(self._storage, form)
            return scipy.sparse.csr_array(self._storage.to_scipy(), dtype=np.float64, copy=True)


class Compiled:
    """A form that is compiled at its first use, with `arguments` as its test and trial functions.

    It reads its `inputs` from coefficients of its own, which every use overwrites.
    """

    def __init__(self, integral: Integral, arguments: Sequence[Slot]) -> None:
        self.inputs = [slot for slot in integral.slots if slot not in arguments]
        self._symbolic, self._mesh, self._arguments = integral.form, integral.mesh, arguments
        self._holders: list[Coefficient] = []
        self._form: fem.Form | None = None

    def given(self, arrays: Sequence[np.ndarray]) -> fem.Form:
        """DOLFINx's form, loaded with `arrays`. The caller holds the lock while it uses it."""
        self._mesh.require_unchanged()
        if self._form is None:
            self._compile()
        for slot, holder, array in zip(self.inputs, self._holders, arrays, strict=True):
            if slot.name is not None:
                require_finite(array, slot.name)
            values_of(holder)[...] = array
        return self._form

    def _compile(self) -> None:
        self._holders = [slot.new_holder(self._mesh.dtype) for slot in self.inputs]
        real = dict(zip((slot.symbol for slot in self.inputs), self._holders, strict=True))
        real |= {slot.symbol: ufl.Argument(slot.space, n) for n, slot in enumerate(self._arguments)}
        self._form = fem.form(ufl.replace(self._symbolic, real), dtype=self._mesh.dtype)
