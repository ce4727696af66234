"""Turning what users pass into stacks of matrices that LAPACK can take."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ferrule import primitives as prims
from ferrule.core.array import Array, ArrayLike
from ferrule.core.primitive import Operands
from ferrule.core.source import located
from ferrule.numpy.conversion import to_array
from ferrule.numpy.promotion import common_shape, promote_inexact
from ferrule.primitives.checks import shape_error
from ferrule.primitives.linalg import stacks


def as_floating(name: str, *values: ArrayLike) -> list[Array]:
    arrays = promote_inexact(*map(to_array, values))
    if arrays[0].dtype.itemsize < 4:
        raise TypeError(
            located(f"{name} does not work in float16. Convert with astype(float32) first.")
        )
    return arrays


def as_matrices(name: str, a: ArrayLike, square: bool = False) -> Array:
    (x,) = as_floating(name, a)
    stacks.require_matrices(name, x, square)
    return x


def as_hermitian(name: str, a: ArrayLike, lower: bool, symmetrize: bool | None) -> Array:
    """Matrices whose lower triangle stands for the Hermitian part of `a`, or for one triangle.

    If `symmetrize` is None it is one triangle, but a Hermitian matrix has a Hermitian gradient.
    """
    x = as_matrices(name, a, square=True)
    if symmetrize:
        return stacks.hermitian_part(x)
    x = x if lower else stacks.adjoint(x)
    return _hermitian_tangents(x) if symmetrize is None else x


def _is_hermitian(x: Array) -> Array:
    """Up to rounding, which is judged in each row by its largest entry."""
    sizes = prims.reduce_max(abs(x), [x.ndim - 1]) * float(np.finfo(x.dtype).eps) ** 0.6
    allowed = stacks.per_matrix(sizes, x.shape)
    return (abs(x - stacks.adjoint(x)) <= allowed).all((-2, -1))


_hermitian_tangents = stacks.stack_primitive("hermitian_tangents", stacks.type_of_last)
_hermitian_tangents.def_lowering(lambda x: x)


@stacks.symbolic_jvp(_hermitian_tangents)
def _hermitian_jvp(primals: Operands, tangents: Sequence[Array]) -> tuple[Array, Array]:
    (x,), (dx,) = primals, tangents
    fixed = prims.stop_gradient(x)
    if prims.surely_none(prims.ne(fixed, stacks.adjoint(fixed))):
        return _hermitian_tangents(x), stacks.hermitian_part(dx)
    is_hermitian = stacks.per_matrix(_is_hermitian(fixed), x.shape)
    return _hermitian_tangents(x), prims.select(is_hermitian, stacks.hermitian_part(dx), dx)


def solve_with(
    name: str, solver: Callable[[Array, Array], Array], a: ArrayLike, b: ArrayLike, vectors: bool
) -> Array:
    """`solver(a, b)` once `b` is a stack of matrices that has all the leading axes of both."""
    a, b = as_floating(name, a, b)
    stacks.require_matrices(name, a, square=True)
    sides = stacks.as_column(b) if vectors else b
    if sides.ndim < 2 or sides.shape[-2] != a.shape[-1]:
        raise shape_error(
            f"{name} has matrices of shape {a.shape}, so the right-hand side needs "
            f"{a.shape[-1]} rows, but its shape is {b.shape}. Pass one vector, or columns; "
            "for a stack of vectors, pass b[..., None]."
        )
    batch = common_shape(a.shape[:-2], sides.shape[:-2])
    x = solver(a, prims.broadcast_to(sides, batch + sides.shape[-2:]))
    return prims.reshape(x, x.shape[:-1]) if vectors else x


def stacked_like(a: Array, b: Array) -> Array:
    """The matrices `a`, repeated along the leading axes of `b`."""
    return prims.broadcast_to(a, b.shape[:-2] + a.shape[-2:])
