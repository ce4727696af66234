"""Jacobians, and the linear systems that they make. Those of large systems are sparse."""

from __future__ import annotations

import functools
from typing import TypeAlias, TypeVar, cast

import ferrule
from ferrule import Array
from ferrule import numpy as xp
from ferrule.scipy.optimize.implicit import Function
from ferrule.scipy.optimize.operands import epsilon
from ferrule.scipy.sparse.arrays import csr_array, sparray
from ferrule.scipy.sparse.building import diags_array
from ferrule.scipy.sparse.direct import solver_or_nan
from ferrule.scipy.sparse.jacobians import sparse_jacobian
from ferrule.scipy.sparse.linalg import cg
from ferrule.tree_util import tree_map

Matrix: TypeAlias = Array | sparray
M = TypeVar("M", bound=Matrix)

# Up to this many unknowns, LAPACK beats a sparse factorisation, which calls back into Python.
_MOST_DENSE = 150
# A matrix with more than this fraction of its entries is factorised as a dense one.
_FULLEST_SPARSE = 0.1


def is_large(x: Array) -> bool:
    return isinstance(x.size, int) and x.size > _MOST_DENSE


def jacobian(f: Function, x: Array) -> Matrix:
    """That of a function from vectors to vectors."""
    if not is_large(x):
        return ferrule.jacfwd(f)(x)
    matrix: csr_array = sparse_jacobian(f)(x)
    return matrix if matrix.nnz <= _FULLEST_SPARSE * x.size**2 else matrix.toarray()


def finite_part(matrix: M) -> M:
    """An infinite derivative, as of `sqrt` at 0, counts as 0, so a step can leave that point."""
    return tree_map(lambda x: xp.where(xp.isfinite(x), x, 0), matrix)


def times(matrix: Matrix, v: Array) -> Array:
    return cast(Array, matrix @ v)


def plus_diagonal(matrix: Matrix, diagonal: Array) -> Matrix:
    if isinstance(matrix, sparray):
        return matrix + diags_array(diagonal)
    return matrix + xp.where(xp.eye(diagonal.size, dtype=bool), diagonal, 0)


def solver_for(matrix: Matrix) -> Function:
    """Solves with `matrix`, from one factorisation. A singular one gives NaN or infinity."""
    if isinstance(matrix, sparray):
        return solver_or_nan(matrix.tocsr())
    return functools.partial(xp.linalg.solve, matrix)  # whose factors the compiler shares


def by_jacobian(f: Function, x: Array, b: Array) -> Array:
    """The `Invert` for any square system."""
    matrix = jacobian(lambda v: f(v.reshape(x.shape)).ravel(), x.ravel())
    return solver_for(matrix)(b.ravel()).reshape(x.shape)


def by_dense_jacobian(f: Function, x: Array, b: Array) -> Array:
    return xp.linalg.solve(ferrule.jacfwd(f)(x), b)


def by_hessian(gradient: Function, x: Array, b: Array) -> Array:
    """The `Invert` at a minimum. A large Hessian is never formed."""
    if not is_large(x):
        return by_dense_jacobian(gradient, x, b)
    tolerance = epsilon(x) ** (2 / 3)
    return cg(lambda v: ferrule.jvp(gradient, (x,), (v,))[1], b, tol=tolerance)[0]
