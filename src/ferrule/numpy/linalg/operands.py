"""Turning what users pass into stacks of matrices that LAPACK can take."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ferrule import ops
from ferrule.core.array import Array
from ferrule.core.source import located
from ferrule.numpy.conversion import to_array
from ferrule.numpy.promotion import common_shape, promote_inexact
from ferrule.ops.checks import shape_error
from ferrule.ops.linalg import stacks


def as_floating(name: str, *values: Any) -> list[Array]:
    arrays = promote_inexact(*map(to_array, values))
    if arrays[0].dtype.itemsize < 4:
        raise TypeError(
            located(f"{name} does not work in float16. Convert with astype(float32) first.")
        )
    return arrays


def as_matrices(name: str, a: Any, square: bool = False) -> Array:
    (x,) = as_floating(name, a)
    stacks.require_matrices(name, x, square)
    return x


def as_hermitian(name: str, a: Any, lower: bool, symmetrize: bool) -> Array:
    """Matrices whose lower triangle stands for the Hermitian part of `a`, or for one triangle."""
    x = as_matrices(name, a, square=True)
    return stacks.hermitian_part(x) if symmetrize else x if lower else stacks.adjoint(x)


def solve_with(
    name: str, solver: Callable[[Array, Array], Array], a: Any, b: Any, vectors: bool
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
    x = solver(a, ops.broadcast_to(sides, batch + sides.shape[-2:]))
    return ops.reshape(x, x.shape[:-1]) if vectors else x


def stacked_like(a: Array, b: Array) -> Array:
    """The matrices `a`, repeated along the leading axes of `b`."""
    return ops.broadcast_to(a, b.shape[:-2] + a.shape[-2:])
