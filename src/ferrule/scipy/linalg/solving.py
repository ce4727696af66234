"""Solves, from a matrix or from its factors."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from ferrule import primitives as prims
from ferrule.core.array import Array
from ferrule.core.source import located
from ferrule.core.types import INDEX
from ferrule.lax.linalg import triangular_solve
from ferrule.numpy import linalg as numpy_linalg
from ferrule.numpy.arguments import numpy_function, require_choice
from ferrule.numpy.conversion import to_array
from ferrule.numpy.linalg.operands import as_hermitian, solve_with
from ferrule.numpy.linalg.solving import solve_by_lu
from ferrule.primitives import linalg
from ferrule.primitives.checks import require_kind, shape_error
from ferrule.primitives.linalg import stacks
from ferrule.typing import ArrayLike

T = TypeVar("T")

_TRANSPOSES = {0: "N", 1: "T", 2: "C", "N": "N", "T": "T", "C": "C"}
_STRUCTURES = {
    "gen": "general",
    "sym": "symmetric",
    "her": "hermitian",
    "pos": "positive definite",
}


def _solved(
    name: str, solver: Callable[[Array, Array], Array], a: ArrayLike, b: ArrayLike
) -> Array:
    """`b` is a stack of vectors if it has one axis fewer than `a`, and the length for that."""
    a, b = to_array(a), to_array(b)
    stack_of_vectors = b.ndim == a.ndim - 1 and b.shape[-1:] == a.shape[-1:]
    return solve_with(name, solver, a, b, b.ndim == 1 or stack_of_vectors)


def _divided(a: Array, b: Array, lower: bool, trans: int | str = 0, unit: bool = False) -> Array:
    """`b` has at least the axes of `a`."""
    if not isinstance(trans, (int, str)) or trans not in _TRANSPOSES:
        raise ValueError(located(f'trans={trans!r} is no option. Use 0, 1, 2, "N", "T" or "C".'))
    how = _TRANSPOSES[trans]
    return triangular_solve(
        a,
        b,
        left_side=True,
        lower=lower,
        transpose_a=how != "N",
        conjugate_a=how == "C",
        unit_diagonal=unit,
    )


@numpy_function
def solve_triangular(
    a: ArrayLike,
    b: ArrayLike,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Array:
    """The `x` for which `a @ x = b`, reading one triangle. `trans` is "N", "T" or "C" (adjoint)."""
    return _solved(
        "solve_triangular", lambda a, b: _divided(a, b, lower, trans, unit_diagonal), a, b
    )


def _by_cholesky(factor: Array, b: Array, lower: bool) -> Array:
    first, second = ("N", "C") if lower else ("C", "N")
    return _divided(factor, _divided(factor, b, lower, first), lower, second)


@numpy_function
def cho_solve(
    c_and_lower: tuple[ArrayLike, bool],
    b: ArrayLike,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Array:
    """The `x` for which `a @ x = b`, given `cho_factor(a)`."""
    factor, lower = _two_parts("cho_solve", "cho_factor", c_and_lower)
    return _solved("cho_solve", lambda c, b: _by_cholesky(c, b, bool(lower)), factor, b)


def _two_parts(name: str, maker: str, factors: tuple[ArrayLike, T]) -> tuple[ArrayLike, T]:
    if not isinstance(factors, (tuple, list)) or len(factors) != 2:
        raise TypeError(located(f"{name} takes a pair first. Pass all that {maker} returned."))
    return factors[0], factors[1]


@numpy_function
def lu_solve(
    lu_and_piv: tuple[ArrayLike, ArrayLike],
    b: ArrayLike,
    trans: int = 0,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Array:
    """The `x` for which `a @ x = b`, given `lu_factor(a)`. `trans` is as in `solve_triangular`."""
    factors, pivots = map(to_array, _two_parts("lu_solve", "lu_factor", lu_and_piv))
    require_kind("lu_solve", pivots.type, "iu")

    def solver(factors: Array, b: Array) -> Array:
        if pivots.shape != factors.shape[:-1]:
            raise shape_error(
                f"pivots of shape {pivots.shape} do not belong to factors of shape "
                f"{factors.shape}. Pass all that lu_factor returned."
            )
        # LAPACK would follow a pivot outside the matrix.
        rows = prims.check_bounds(prims.convert(pivots, INDEX), factors.shape[-1], 0)
        rows = prims.broadcast_to(prims.convert(rows, stacks.INT32), b.shape[:-1])
        if trans in (0, "N"):
            b = linalg.swap_rows(rows, b, onward=False)
            return _divided(factors, _divided(factors, b, True, unit=True), False)
        b = _divided(factors, _divided(factors, b, False, trans), True, trans, unit=True)
        return linalg.swap_rows(rows, b, undo=True, onward=False)

    return _solved("lu_solve", solver, factors, b)


@numpy_function
def solve(
    a: ArrayLike,
    b: ArrayLike,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    assume_a: str | None = None,
    transposed: bool = False,
) -> Array:
    """The `x` for which `a @ x = b`, or if `transposed`, `a.T @ x = b`.

    With `assume_a` as "sym", "her" or "pos", only the upper or the `lower` triangle is read.
    """
    require_choice("solve", "assume_a", assume_a, [None, *_STRUCTURES, *_STRUCTURES.values()])
    structure = _STRUCTURES.get(assume_a or "gen", assume_a)

    def solver(a: Array, b: Array) -> Array:
        a, below = (stacks.transposed(a), not lower) if transposed else (a, lower)
        if structure == "positive definite":
            return _by_cholesky(linalg.cholesky_p(as_hermitian("solve", a, below, False)), b, True)
        if structure == "hermitian":
            a = stacks.hermitian_from_lower(as_hermitian("solve", a, below, False))
        elif structure == "symmetric":
            half = a if below else stacks.transposed(a)
            a = stacks.lower_part(half) + stacks.transposed(stacks.lower_part(half, strict=True))
        return solve_by_lu(a, b)

    return _solved("solve", solver, a, b)


@numpy_function
def inv(a: ArrayLike, overwrite_a: bool = False, check_finite: bool = True) -> Array:
    """The inverse of each matrix."""
    return numpy_linalg.inv(a)


@numpy_function
def det(a: ArrayLike, overwrite_a: bool = False, check_finite: bool = True) -> Array:
    """The determinant of each matrix."""
    return numpy_linalg.det(a)
