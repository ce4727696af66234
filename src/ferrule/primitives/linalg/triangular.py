"""Triangular solves, and the Cholesky factorisation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ferrule import primitives as prims
from ferrule.core.array import Array
from ferrule.core.dims import product
from ferrule.core.primitive import Axes, Builtin, Operands, Tangents
from ferrule.primitives.linalg import small, stacks, unrolled
from ferrule.primitives.linalg.routines import STATUS, Argument, Updated, call, stride
from ferrule.primitives.linalg.stacks import (
    adjoint,
    lower_part,
    symbolic_jvp,
    transposed,
    upper_part,
)
from ferrule.primitives.shapes import inverse_permutation


def solver_primitive(name: str, reversing: str) -> Builtin:
    """A primitive that acts linearly on each column of its last operand.

    Its transpose is itself, with the boolean parameter named by `reversing` flipped.
    """
    primitive = stacks.stack_primitive(name, stacks.type_of_last)
    batch_all = primitive.rules["batching"]

    def transpose(cotangent: Array, *fixed: Array, **params: Any) -> Array:
        return primitive(*fixed, cotangent, **params | {reversing: not params[reversing]})

    stacks.def_last_transpose(primitive, transpose)

    @primitive.def_batching
    def batch(operands: Operands, axes: Axes, **params: Any) -> tuple[Array, int]:
        *fixed, b = operands
        if axes[-1] is None or any(axis is not None for axis in axes[:-1]):
            return batch_all(operands, axes, **params)
        b = prims.moveaxis(b, axes[-1], 0)
        return as_more_columns(lambda wide: primitive(*fixed, wide, **params), b, 1), 0

    return primitive


def as_more_columns(solver: Callable[[Array], Array], b: Array, count: int) -> Array:
    """Apply `solver`, which lacks the first `count` axes of `b`, in one call."""
    order = [*range(count, b.ndim - 1), *range(count), b.ndim - 1]
    moved = prims.transpose(b, order)
    kept = b.ndim - 1 - count
    x = solver(prims.reshape(moved, (*moved.shape[:kept], product(moved.shape[kept:]))))
    return prims.transpose(prims.reshape(x, moved.shape), inverse_permutation(order))


def residual_tangent(db: Array | None, da: Array | None, x: Array) -> Array:
    """`db - da @ x`, which is `a @ dx` where `a @ x = b`. One of the tangents may be None."""
    if da is None:
        assert db is not None
        return db
    return -(da @ x) if db is None else db - da @ x


# --- triangular_solve(a, b): only one triangle of `a` is read, and not its diagonal if `unit`

triangular_solve_p = solver_primitive("triangular_solve", reversing="transpose")


def triangular_solve(
    a: Array, b: Array, *, lower: bool, transpose: bool = False, unit: bool = False
) -> Array:
    """The `x` for which `a @ x = b`, or with `transpose`, `a.T @ x = b`."""
    return triangular_solve_p(a, b, lower=lower, transpose=transpose, unit=unit)


def divide_on_right(b: Array, a: Array, *, lower: bool, unit: bool = False) -> Array:
    """`b @ inv(a)`."""
    return transposed(triangular_solve(a, transposed(b), lower=lower, transpose=True, unit=unit))


@triangular_solve_p.def_lowering
def _triangular_solve(a: Array, b: Array, *, lower: bool, transpose: bool, unit: bool) -> Array:
    if unrolled.is_tiny(a):
        return unrolled.triangular_solve(a, b, lower=lower, transpose=transpose, unit=unit)
    n, width = b.shape[-2:]
    if small.suits("solve", a, width):
        return small.call("triangular_solve", [a, b], [b.type], n, width, lower, transpose, unit)[0]
    if small.suits_panels(a) and isinstance(width, int) and width >= small.PANEL_WIDTH:
        return solve_in_panels("wide_triangular_solve", [a], b, lower, transpose, unit)
    # BLAS sees both matrices transposed, so it solves from the right with the other triangle.
    triangle, diagonal = "U" if lower else "L", "U" if unit else "N"
    if width == 1:
        options = triangle, "N" if transpose else "T", diagonal
        return call("trsv", a, *options, n, a, stride(n), Updated(b), 1)[0]
    options = triangle, "T" if transpose else "N", diagonal
    one = Argument("one", a.dtype)
    return call("trsm", a, "R", *options, width, n, one, a, stride(n), Updated(b), stride(width))[0]


def solve_in_panels(routine: str, system: Operands, b: Array, *flags: bool) -> Array:
    """The columns beside a single matrix are cut into a stack, which threads can share."""
    n, width = b.shape[-2:]
    if b.ndim > 2 or width == small.PANEL_WIDTH:
        return small.call(routine, [*system, b], [b.type], n, width, *flags)[0]
    count = -(-width // small.PANEL_WIDTH)
    padded = stacks.resized(b, n, count * small.PANEL_WIDTH)
    pieces = prims.moveaxis(prims.reshape(padded, (n, count, small.PANEL_WIDTH)), 1, 0)
    repeated = [prims.broadcast_to(x, (count, *x.shape)) for x in system]
    x = solve_in_panels(routine, repeated, pieces, *flags)
    return stacks.columns(prims.reshape(prims.moveaxis(x, 0, 1), padded.shape), 0, width)


@symbolic_jvp(triangular_solve_p)
def _triangular_solve_jvp(
    primals: Operands, tangents: Tangents, **params: bool
) -> tuple[Array, Array]:
    (a, b), (da, db) = primals, tangents
    x = triangular_solve(a, b, **params)
    if da is not None:
        da = (lower_part if params["lower"] else upper_part)(da, strict=params["unit"])
        da = transposed(da) if params["transpose"] else da
    return x, triangular_solve(a, residual_tangent(db, da, x), **params)


# --- cholesky(a): the lower factor, from the lower triangle; NaN if `a` is not positive definite

cholesky_p = stacks.stack_primitive("cholesky", stacks.type_of_last)


@cholesky_p.def_lowering
def _cholesky(a: Array) -> Array:
    if unrolled.is_tiny(a):
        return unrolled.cholesky(a)
    n = a.shape[-1]
    if small.suits("cholesky", a):
        return small.call("cholesky", [a], [a.type], n)[0]
    if small.suits_panels(a):
        return small.call("wide_cholesky", [a], [a.type], n)[0]
    finite, a = stacks.sanitized(lower_part(a))
    factor, status = call("potrf", a, "U", n, Updated(a), stride(n), STATUS)
    return lower_part(stacks.nan_on_failure(finite, status, [factor])[0])


@symbolic_jvp(cholesky_p)
def _cholesky_jvp(primals: Operands, tangents: Sequence[Array]) -> tuple[Array, Array]:
    factor = cholesky_p(*primals)
    # inv(L) dA inv(L)^H is the sum of inv(L) dL, which is lower triangular, and its adjoint.
    half = triangular_solve(factor, stacks.hermitian_from_lower(tangents[0]), lower=True)
    both = triangular_solve(factor, adjoint(half), lower=True)
    return factor, factor @ (lower_part(both) - stacks.diagonal_part(both) * 0.5)
