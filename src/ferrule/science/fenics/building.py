"""From the user's forms to functions of arrays, which write to none of the user's objects."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from numbers import Integral as Integer
from numbers import Real
from typing import TypeVar

import numpy as np
import ufl
from dolfinx import fem
from ufl.algorithms.compute_form_data import preprocess_form

import ferrule.numpy as xp
from ferrule import Array
from ferrule.errors import located
from ferrule.science.fenics import checks
from ferrule.science.fenics.boundary import Boundary
from ferrule.science.fenics.checks import FixedMesh, describe
from ferrule.science.fenics.factorisation import Cache
from ferrule.science.fenics.integrals import Integral
from ferrule.science.fenics.newton import Settings
from ferrule.science.fenics.primitives import evaluate, solve_p
from ferrule.science.fenics.problem import Problem
from ferrule.science.fenics.quadrature import with_fixed_quadrature
from ferrule.science.fenics.slots import DOLFINX_LOCK, Coefficient, Slot, copy_of, values_of
from ferrule.typing import ArrayLike

Number = TypeVar("Number", bound=float)


def assembler(form: ufl.Form, controls: Sequence[Coefficient]) -> Callable[..., Array]:
    with DOLFINX_LOCK:
        checks.require_form(form, "the form", ranks=(0, 1))
        mesh = FixedMesh(form)
        controls, slots = _controls(controls, mesh)
        _require_used(controls, form)
        integral = _integral(form, "the form", dict(zip(controls, slots, strict=True)), mesh)

    def assemble(*arrays: ArrayLike) -> Array:
        values = checks.fitted_controls(arrays, slots, mesh.dtype)
        return evaluate(integral, dict(zip(slots, values, strict=True)))

    return assemble


def solver(
    residual: ufl.Form,
    u: fem.Function,
    controls: Sequence[Coefficient],
    bcs: Sequence[fem.DirichletBC],
    rtol: float | None,
    atol: float,
    max_iterations: int,
    cache_bytes: int,
) -> Callable[..., Array]:
    with DOLFINX_LOCK:
        checks.require_form(residual, "the residual", ranks=(1,))
        mesh = FixedMesh(residual)
        controls, slots = _controls(controls, mesh)
        unknown = _unknown(u, residual, controls, mesh)
        boundary = _boundary(bcs, u, controls, mesh)
        _require_used(controls, residual, boundary.used)
        variables = dict(zip([u, *controls], [unknown, *slots], strict=True))
        integral = _integral(residual, "the residual", variables, mesh)
        settings = Settings(
            float(np.finfo(mesh.dtype).eps) ** 0.75
            if rtol is None
            else _option(rtol, "rtol", Real),
            _option(atol, "atol", Real),
            _option(max_iterations, "max_iterations", Integer),
        )
        cache = Cache(_option(cache_bytes, "cache_bytes", Real))
        problem = Problem(integral, unknown, slots, boundary, settings, cache)
        start = values_of(u).copy()

    def solve(*arrays: ArrayLike, guess: ArrayLike | None = None) -> Array:
        values = checks.fitted_controls(arrays, slots, mesh.dtype)
        first = xp.asarray(start) if guess is None else guess
        return solve_p(checks.fitted(first, unknown, "guess", mesh.dtype), *values, problem=problem)

    return solve


def _option(value: Number, name: str, kind: type) -> Number:
    if not (isinstance(value, kind) and value >= 0):
        wanted = "an integer" if kind is Integer else "a number"
        raise ValueError(located(f"{name} must be {wanted} that is not negative, not {value!r}."))
    return value


def _controls(
    controls: Sequence[Coefficient], mesh: FixedMesh
) -> tuple[list[Coefficient], list[Slot]]:
    controls = checks.listed(controls, "controls", (fem.Function, fem.Constant))
    slots = []
    for number, control in enumerate(controls):
        name = f"control {number} ({describe(control)})"
        checks.require_whole(control, name)
        mesh.require_dtype(control, name)
        if _shares_values(control, controls[:number]):
            raise ValueError(located(f"{name} repeats an earlier control. List each once."))
        slots.append(Slot.like(control, name))
    return controls, slots


def _shares_values(coefficient: Coefficient, others: Sequence[Coefficient]) -> bool:
    return any(np.may_share_memory(values_of(coefficient), values_of(x)) for x in others)


def _require_used(
    controls: Sequence[Coefficient], form: ufl.Form, elsewhere: Sequence[int] = ()
) -> None:
    used = {*form.coefficients(), *form.constants()}
    for number, control in enumerate(controls):
        if control not in used and number not in elsewhere and not _shares_values(control, [*used]):
            raise ValueError(
                located(
                    f"control {number} ({describe(control)}) is not used: it is neither in the "
                    "form nor the value of a Dirichlet condition. Remove it from the controls, or "
                    "pass the very object that the form was written with."
                )
            )


def _unknown(
    u: fem.Function, residual: ufl.Form, controls: Sequence[Coefficient], mesh: FixedMesh
) -> Slot:
    if not isinstance(u, fem.Function):
        raise TypeError(
            located(f"u must be a DOLFINx Function, not {type(u).__name__}. Use fem.Function(V).")
        )
    checks.require_whole(u, "u")
    mesh.require_dtype(u, "u")
    if _shares_values(u, controls):
        raise ValueError(
            located("u is the unknown, so it cannot be a control. To choose a start, pass guess=.")
        )
    tests, own = residual.arguments()[0].ufl_function_space(), u.function_space
    same_element = tests.ufl_element() == own.ufl_element()
    if not (same_element and np.array_equal(tests.dofmap.list, own.dofmap.list)):
        raise ValueError(
            located(
                "the residual's test function is not in the space of u, so equations and unknowns "
                "do not match. Use ufl.TestFunction(u.function_space)."
            )
        )
    return Slot.like(u)


def _boundary(
    bcs: Sequence[fem.DirichletBC] | None,
    u: fem.Function,
    controls: Sequence[Coefficient],
    mesh: FixedMesh,
) -> Boundary:
    bcs = checks.listed(() if bcs is None else bcs, "bcs", (fem.DirichletBC,))
    for number, bc in enumerate(bcs):
        if not u.function_space._cpp_object.contains(bc.function_space):
            raise ValueError(
                located(
                    f"bcs[{number}] is not on the space of u, or on a subspace of it. For a value "
                    "in a collapsed space, pass the subspace too: dirichletbc(g, dofs, W.sub(i))."
                )
            )
        mesh.require_dtype(bc.g, f"the value of bcs[{number}]")
        if not _shares_values(bc.g, controls):
            values = np.zeros_like(values_of(u))
            bc.set(values)
            checks.require_finite(values, f"the value of bcs[{number}]")
            mesh.watch(bc.g, f"the value of bcs[{number}]")
    return Boundary(bcs, u, controls)


def _integral(
    form: ufl.Form, name: str, variables: dict[Coefficient, Slot], mesh: FixedMesh
) -> Integral:
    """`form` with slots for the `variables` and its test function, and copies of the rest."""
    replacements = {variable: slot.symbol for variable, slot in variables.items()}
    for coefficient in (*form.coefficients(), *form.constants()):
        if coefficient not in variables:
            replacements[coefficient] = _frozen(coefficient, name, list(variables), mesh)
    expanded = preprocess_form(form, complex_mode=False)
    checks.require_form(expanded, name, ranks=(len(form.arguments()),))
    checks.require_linear_in_test_function(expanded, name)
    output = None
    for test_function in form.arguments():
        output = Slot.in_space(test_function.ufl_function_space())
        replacements[test_function] = output.symbol
    symbolic = ufl.replace(with_fixed_quadrature(expanded), replacements)
    return Integral(symbolic, list(variables.values()), output, mesh)


def _frozen(
    coefficient: Coefficient, name: str, variables: Sequence[Coefficient], mesh: FixedMesh
) -> Coefficient:
    if not isinstance(coefficient, (fem.Function, fem.Constant)):
        raise TypeError(
            located(f"{name} has a UFL symbol with no values. Use fem.Function or fem.Constant.")
        )
    what = f"{describe(coefficient)} in {name}"
    if _shares_values(coefficient, variables):
        raise ValueError(
            located(
                f"{what} is a view of u or of a control, as w.sub(i) and w.split() give, and UFL "
                "cannot differentiate through one. Take the parts with ufl.split(w)."
            )
        )
    mesh.require_dtype(coefficient, what)
    mesh.watch(coefficient, what)
    return copy_of(coefficient)
