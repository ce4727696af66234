"""LU factorisation with partial pivoting, and the solves that use it.

As in LAPACK, both factors share one matrix, and step `k` swapped row `k` with row `pivots[k]`.
Here pivots count from 0.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ferrule import primitives as prims
from ferrule.core import dims
from ferrule.core.array import Array, HostArray
from ferrule.core.dims import Shape, Size
from ferrule.core.primitive import Operands, Tangents
from ferrule.core.types import ShapedArray, real_dtype
from ferrule.primitives.linalg import small, stacks, unrolled
from ferrule.primitives.linalg.routines import STATUS, Updated, call, result, stride
from ferrule.primitives.linalg.scaling import row_scales, scale_rows
from ferrule.primitives.linalg.stacks import INT32, lower_part, symbolic_jvp, transposed, upper_part
from ferrule.primitives.linalg.triangular import (
    as_more_columns,
    divide_on_right,
    residual_tangent,
    solve_in_panels,
    solver_primitive,
    triangular_solve,
)

# --- lu(a) -> factors, pivots; if `scaled`, which has no derivative, also the scales of the rows


def _lu_types(a: ShapedArray, *, scaled: bool = False) -> list[ShapedArray]:
    pivots = ShapedArray((*a.shape[:-2], dims.minimum(*a.shape[-2:])), INT32)
    return [a, pivots, ShapedArray(a.shape[:-1], real_dtype(a.dtype))][: 2 + scaled]


lu_p = stacks.stack_primitive("lu", _lu_types, multiple_results=True)


def scaled_lu(a: Array) -> list[Array]:
    if unrolled.is_tiny(a) and not isinstance(a, HostArray):
        return unrolled.scaled_lu(a)
    scales = row_scales(a)
    return [*lu_p(scale_rows(scales, a)), scales]


@lu_p.def_lowering
def _lu(a: Array, *, scaled: bool = False) -> list[Array]:
    if not unrolled.is_tiny(a) and small.suits("lu", a):
        return small.call("lu", [a], _lu_types(a.type, scaled=scaled), *a.shape[-2:])
    if scaled:
        return scaled_lu(a)
    if unrolled.is_tiny(a):
        return unrolled.lu(a)
    m, n = a.shape[-2:]
    finite, a = stacks.sanitized(a)
    swaps = result(INT32, dims.minimum(m, n))
    # A status says only that a pivot is zero, and the factors are still right.
    factors, pivots, _ = call("getrf", a, m, n, Updated(transposed(a)), stride(m), swaps, STATUS)
    return [transposed(stacks.nan_unless(finite, factors)), prims.sub(pivots, 1)]


@symbolic_jvp(lu_p)
def _lu_jvp(primals: Operands, tangents: Sequence[Array]) -> tuple[list[Array], Tangents]:
    factors, pivots = lu_p(*primals)
    m, n = factors.shape[-2:]
    k = dims.minimum(m, n)
    # Completed to square matrices by the identity, both factors can be inverted.
    lower = stacks.resized(lower_part(stacks.columns(factors, 0, k), strict=True), m, m)
    upper = stacks.resized(upper_part(stacks.rows(factors, 0, k)), n, n)
    if n != k:
        added = prims.ge(prims.iota(upper.shape, upper.ndim - 1), k)
        upper = prims.select(added & stacks.on_diagonal(upper.shape), 1, upper)
    # inv(L) P dA inv(U) = inv(L) dL + dU inv(U): a strictly lower and an upper triangle.
    both = triangular_solve(lower, swap_rows(pivots, tangents[0]), lower=True, unit=True)
    both = divide_on_right(both, upper, lower=False)
    below = lower_part(both, strict=True)
    return [factors, pivots], [below + lower @ below + upper_part(both) @ upper, None]


# --- swap_rows(pivots, b): the factorisation's swaps applied to `b`, or undone

swap_rows_p = solver_primitive("swap_rows", reversing="undo")


def swap_rows(pivots: Array, b: Array, undo: bool = False, onward: bool = True) -> Array:
    """Each `pivots[k]` must be a row of `b`; `onward` promises that none is less than `k`."""
    return swap_rows_p(pivots, b, undo=undo, onward=onward)


def permutation_of(pivots: Array, size: Size) -> Array:
    """For each row after the swaps, where it was before them."""
    shape = (*pivots.shape[:-1], size)
    positions = prims.convert(prims.iota(shape, len(shape) - 1), np.dtype(np.float64))
    swapped = swap_rows(pivots, stacks.as_column(positions), onward=False)
    return prims.convert(prims.reshape(swapped, shape), INT32)


@swap_rows_p.def_lowering
def _swap_rows(pivots: Array, b: Array, *, undo: bool, onward: bool) -> Array:
    (n, width), count = b.shape[-2:], pivots.shape[-1]
    if count == 0:
        return b
    if unrolled.is_tiny(b, columns=False) and isinstance(count, int):
        return unrolled.swap_rows(pivots, b, undo=undo, onward=onward)[0]
    if small.suits("solve", b, count) and count <= n:
        return small.call("swap_rows", [pivots, b], [b.type], n, width, count, undo)[0]
    swaps = 1, count, prims.add(pivots, 1), -1 if undo else 1
    return transposed(call("laswp", b, width, Updated(transposed(b)), stride(n), *swaps)[0])


@symbolic_jvp(swap_rows_p)
def _swap_rows_jvp(primals: Operands, tangents: Tangents, **params: bool) -> tuple[Array, Array]:
    return swap_rows_p(*primals, **params), swap_rows_p(primals[0], tangents[1], **params)


# --- solve(a, factors, pivots, scales, b): values come from the factors, and derivatives from `a`

solve_p = solver_primitive("solve", reversing="transpose")


class Factored(NamedTuple):
    """Square matrices with their factorisation, which serves every derivative of every order.

    The factors are those of the matrix with its rows multiplied by `scales`.
    """

    matrix: Array
    factors: Array
    pivots: Array
    scales: Array

    def broadcast(self, batch: Shape) -> Factored:
        rank = self.matrix.ndim - 2
        return Factored(*(prims.broadcast_to(x, batch + x.shape[rank:]) for x in self))


def factor(a: Array) -> Factored:
    return Factored(a, *lu_p(prims.stop_gradient(a), scaled=True))


def solve(a: Factored, b: Array) -> Array:
    """The `x` for which `a @ x = b`. The stack `b` may have more leading axes than `a`."""
    extra = b.ndim - a.matrix.ndim
    if extra and unrolled.is_tiny(a.matrix):
        return solve(a.broadcast(b.shape[:-2]), b)
    return as_more_columns(lambda wide: solve_p(*a, wide, transpose=False), b, extra)


@solve_p.def_lowering
def solve_from_factors(*operands: Array, transpose: bool, lapack: bool = True) -> Array:
    a, factors, pivots, scales, b = operands
    is_native = lapack and not unrolled.is_tiny(a)
    routine, system = "solve_transposed" if transpose else "solve", [factors, pivots, scales]
    if is_native and small.suits("solve", a, b.shape[-1]):
        return small.call(routine, [*system, b], [b.type], *b.shape[-2:])[0]
    if is_native and small.suits_columns(b):
        return solve_in_panels(routine, system, b)
    substitute = _getrs if is_native else _substitute_twice
    if transpose:
        return scale_rows(scales, substitute(factors, pivots, b, transpose))
    return substitute(factors, pivots, scale_rows(scales, b), transpose)


def _getrs(factors: Array, pivots: Array, b: Array, transpose: bool) -> Array:
    n, width = b.shape[-2:]
    system = transposed(factors), stride(n), prims.add(pivots, 1)
    sides = Updated(transposed(b)), stride(n)
    x, _ = call("getrs", factors, "T" if transpose else "N", n, width, *system, *sides, STATUS)
    return transposed(x)


def _substitute_twice(factors: Array, pivots: Array, b: Array, transpose: bool) -> Array:
    if transpose:
        b = triangular_solve(factors, b, lower=False, transpose=True)
        b = triangular_solve(factors, b, lower=True, transpose=True, unit=True)
        return swap_rows(pivots, b, undo=True)
    b = triangular_solve(factors, swap_rows(pivots, b), lower=True, unit=True)
    return triangular_solve(factors, b, lower=False)


@symbolic_jvp(solve_p)
def _solve_jvp(
    primals: Operands, tangents: Tangents, *, transpose: bool
) -> tuple[Array, Array | None]:
    x, da, db = solve_p(*primals, transpose=transpose), tangents[0], tangents[-1]
    if da is None and db is None:
        return x, None
    if da is not None and transpose:
        da = transposed(da)
    return x, solve_p(*primals[:-1], residual_tangent(db, da, x), transpose=transpose)
