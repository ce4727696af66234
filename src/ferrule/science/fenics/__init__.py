"""Finite elements on DOLFINx, as functions of arrays that every transformation can see through.

DOLFINx is imported when `solve` or `assemble` is first called.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from ferrule import Array

if TYPE_CHECKING:
    import ufl
    from dolfinx import fem

__all__ = ["assemble", "solve"]


def solve(
    residual: ufl.Form,
    u: fem.Function,
    controls: Sequence[fem.Function | fem.Constant],
    bcs: Sequence[fem.DirichletBC] = (),
    *,
    rtol: float | None = None,
    atol: float = 0.0,
    max_iterations: int = 50,
    cache_bytes: int = 2**29,
) -> Callable[..., Array]:
    """A function of an array for each control, which gives the values of `u` where `residual` = 0.

    `controls` lists the `Function`s and `Constant`s that the arrays stand for, in the form or in
    the Dirichlet conditions `bcs`. If any other coefficient changes, later calls raise.

    Newton's method starts from the values that `u` has now, or from `guess=` in the call. It stops
    when a step is within `atol` or `rtol` of the solution's size, or is only rounding error. Up to
    `cache_bytes` of factorisations are kept, for derivatives and for later solves.
    """
    _require_dolfinx()
    from ferrule.science.fenics.building import solver

    return solver(residual, u, controls, bcs, rtol, atol, max_iterations, cache_bytes)


def assemble(
    form: ufl.Form, controls: Sequence[fem.Function | fem.Constant]
) -> Callable[..., Array]:
    """A function of an array for each control, which gives `form` as a scalar or a vector.

    If a coefficient that is not in `controls` changes, later calls raise.
    """
    _require_dolfinx()
    from ferrule.science.fenics.building import assembler

    return assembler(form, controls)


def _require_dolfinx() -> None:
    try:
        importlib.import_module("dolfinx")
    except ImportError as error:
        raise ImportError(
            "ferrule.science.fenics needs DOLFINx, which pip cannot install. Run conda install -c "
            "conda-forge fenics-dolfinx, and install Ferrule in that environment."
        ) from error
