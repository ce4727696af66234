"""Checks of forms, controls, meshes and arrays, with errors in the user's terms."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import ufl
from dolfinx import fem
from ufl.algorithms.check_arities import ArityMismatch, check_form_arity

import ferrule.numpy as xp
from ferrule import Array
from ferrule.errors import ShapeError, located
from ferrule.science.fenics.slots import Coefficient, Slot, values_of
from ferrule.typing import ArrayLike

T = TypeVar("T")

_RANKS = ["no test function", "a test function", "a test and a trial function"]


class FixedMesh:
    """The one mesh of a form, which must stay where it is, since factorisations are kept.

    So must the values of the coefficients on it that are not controls.
    """

    def __init__(self, form: ufl.Form) -> None:
        domains = {
            *form.ufl_domains(),
            *(x.ufl_function_space().ufl_domain() for x in _fields(form)),
        }
        if len(domains) != 1:
            raise ValueError(
                located(
                    f"this form involves {len(domains)} meshes, but only one is supported. "
                    "Interpolate its Functions to one mesh, and mark parts of that with MeshTags."
                )
            )
        self._mesh = domains.pop().ufl_cargo()
        if self._mesh.comm.size > 1:
            raise NotImplementedError(
                located(
                    f"this mesh is spread over {self._mesh.comm.size} MPI ranks, but it must be on "
                    "one. Create it on MPI.COMM_SELF, so that each rank has a problem of its own."
                )
            )
        self._points = self._mesh.geometry.x.copy()
        self.dtype: np.dtype[Any] = self._points.dtype
        self._watched: list[tuple[Coefficient, bytes, str]] = []

    def watch(self, coefficient: Coefficient, name: str) -> None:
        self._watched.append((coefficient, values_of(coefficient).tobytes(), name))

    def require_unchanged(self) -> None:
        for coefficient, contents, name in self._watched:
            if values_of(coefficient).tobytes() != contents:
                raise RuntimeError(
                    located(
                        f"{name} has changed since this function was made. List it among the "
                        "controls and pass its values, or call fenics.solve or fenics.assemble "
                        "again."
                    )
                )
        if not np.array_equal(self._mesh.geometry.x, self._points):
            raise RuntimeError(
                located(
                    "the mesh has moved since this function was made. Call fenics.solve or "
                    "fenics.assemble again, to make one for the mesh as it is now."
                )
            )

    def require_dtype(self, coefficient: Coefficient, name: str) -> None:
        if (dtype := values_of(coefficient).dtype) != self.dtype:
            raise TypeError(
                located(
                    f"{name} is {dtype}, but the mesh is {self.dtype}. Create it with that dtype; "
                    "write a complex problem as a mixed one, in its real and imaginary parts."
                )
            )


def _fields(form: ufl.Form) -> list[ufl.Argument | ufl.Coefficient]:
    return [*form.arguments(), *form.coefficients()]


def describe(coefficient: Coefficient) -> str:
    if isinstance(coefficient, fem.Function):
        return "a Function" if coefficient.name == "f" else f"the Function {coefficient.name!r}"
    return "a Constant"


def require_form(form: ufl.Form, name: str, ranks: Sequence[int]) -> None:
    if not isinstance(form, ufl.Form):
        raise TypeError(
            located(
                f"{name} must be a UFL form, not {type(form).__name__}. Multiply an expression "
                "by a measure such as ufl.dx, write F == 0 as F and a == L as "
                "ufl.action(a, u) - L, and do not call fem.form."
            )
        )
    if form.empty():
        raise ValueError(located(f"{name} is identically zero. Write a zero as a fem.Constant."))
    numbers = [argument.number() for argument in form.arguments()]
    if len(numbers) not in ranks or numbers != list(range(len(numbers))):
        wanted = " or ".join(f"{rank} ({_RANKS[rank]})" for rank in ranks)
        fix = (
            "Put a Function in place of the TrialFunction, as ufl.action(a, u) - L does, and use "
            "one TestFunction."
        )
        if not numbers:
            fix = "Multiply by a TestFunction, or pass ufl.derivative(energy, u)."
        raise ValueError(located(f"{name} has rank {len(numbers)}, but must have {wanted}. {fix}"))


def require_linear_in_test_function(form: ufl.Form, name: str) -> None:
    try:
        check_form_arity(form, form.arguments())
    except ArityMismatch as error:
        raise ValueError(
            located(f"{name} is not linear in its test function. Put that once in every term.")
        ) from error


def require_whole(function: Coefficient, name: str) -> None:
    if isinstance(function, fem.Function) and len(function.function_space.component()):
        raise ValueError(
            located(
                f"{name} is a view of part of a Function, as sub() and split() give. Pass the "
                "whole Function and take its parts with ufl.split, or collapse() the part."
            )
        )


def listed(items: Iterable[T], name: str, kinds: tuple[type, ...]) -> list[T]:
    wanted = " or ".join(kind.__name__ for kind in kinds)
    # A UFL expression can be iterated over too, by its components.
    if isinstance(items, ufl.classes.Expr) or not np.iterable(items):
        raise TypeError(
            located(f"{name} must be a list, not {type(items).__name__}. Put it in brackets.")
        )
    items = list(items)
    for number, item in enumerate(items):
        if not isinstance(item, kinds):
            raise TypeError(
                located(f"{name}[{number}] must be a DOLFINx {wanted}, not {type(item).__name__}.")
            )
    return items


def require_finite(array: np.ndarray, name: str) -> None:
    if not np.isfinite(array).all():
        first = np.flatnonzero(~np.isfinite(array))[0]
        raise ValueError(
            located(
                f"{name} must be finite, but entry {first} is {array.flat[first]}. "
                "Check what computed it; interpreters.find_by_value finds where a NaN is made."
            )
        )


def fitted(array: ArrayLike, slot: Slot, name: str, dtype: np.dtype[Any]) -> Array:
    """`array` as the values of `slot`."""
    if isinstance(array, ufl.classes.Expr):
        raise TypeError(
            located(
                f"{name} takes an array, not a {type(array).__name__}. Pass .x.array or .value."
            )
        )
    array = xp.asarray(array)
    if array.shape != slot.shape:
        like = "its .value" if slot.is_constant else "the .x.array of a Function in its space"
        raise ShapeError(
            located(
                f"{name} takes an array of shape {slot.shape}, like {like}, but was given "
                f"{array.shape}. Pass the arrays in the order of the controls; batch with vmap."
            )
        )
    if array.dtype.kind == "c":
        raise TypeError(located(f"{name} is real, but was given {array.dtype}. Pass its .real."))
    return array.astype(dtype)


def fitted_controls(
    arrays: Sequence[ArrayLike], slots: Sequence[Slot], dtype: np.dtype[Any]
) -> list[Array]:
    if len(arrays) != len(slots):
        raise TypeError(
            located(
                f"this function takes {len(slots)} array(s), one for each control, but was given "
                f"{len(arrays)}. Pass each as an argument of its own."
            )
        )
    return [fitted(x, slot, str(slot.name), dtype) for x, slot in zip(arrays, slots, strict=True)]
