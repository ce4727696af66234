"""The singular value decomposition."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from ferrule import ops
from ferrule.core import dims
from ferrule.core.array import Array
from ferrule.core.primitive import Operands, Tangents
from ferrule.core.types import ShapedArray, real_dtype
from ferrule.ops.linalg import stacks
from ferrule.ops.linalg.routines import (
    STATUS,
    Updated,
    call,
    result,
    scratch,
    stride,
    within_32_bits,
    workspace,
)
from ferrule.ops.linalg.stacks import INT32, adjoint, as_column, as_row, columns, transposed

Vectors: TypeAlias = Literal["none", "reduced", "complete"]


def _svd_types(a: ShapedArray, *, vectors: Vectors) -> list[ShapedArray]:
    *batch, m, n = a.shape
    k = dims.minimum(m, n)
    shapes = {"none": [], "reduced": [(m, k), (k, n)], "complete": [(m, m), (n, n)]}[vectors]
    values = ShapedArray((*batch, k), real_dtype(a.dtype))
    return [values, *(ShapedArray((*batch, *shape), a.dtype) for shape in shapes)]


svd_p = stacks.stack_primitive("svd", _svd_types, multiple_results=True)


def svd(a: Array, complete: bool = False) -> tuple[Array, Array, Array]:
    """`u`, `s` and `vh`, with `s` falling."""
    s, u, vh = svd_p(a, vectors="complete" if complete else "reduced")
    return u, s, vh


def singular_values(a: Array) -> Array:
    return svd_p(a, vectors="none")[0]


@svd_p.def_lowering
def _svd(a: Array, *, vectors: Vectors) -> list[Array]:
    (*batch, m, n), dtype, real = a.shape, a.dtype, real_dtype(a.dtype)
    k = dims.minimum(m, n)
    finite, a = stacks.sanitized(a)
    outputs: tuple[Any, ...]
    if vectors == "complete":  # LAPACK leaves these as they are if the matrix is empty.
        u, vh = (Updated(stacks.identity((*batch, side, side), dtype)) for side in (m, n))
        job, outputs = "A", (u, stride(m), vh, stride(n))
    elif vectors == "reduced":
        job, outputs = "S", (result(dtype, k, m), stride(m), result(dtype, n, k), stride(k))
    else:
        job, outputs = "N", (scratch(dtype, 1), 1, scratch(dtype, 1), 1)
    work = [workspace(dtype), scratch(INT32, 8 * k)]
    if dtype != real:  # No less than the manual asks for, whichever side is longer.
        work.insert(1, scratch(real, 7 * k if job == "N" else k * (5 * k + 2 * (m + n) + 7)))
    needed = m if job == "N" else (4 if dtype == real else 5) * k * k + 7 * k + dims.maximum(m, n)
    problem = job, within_32_bits(m, "gesdd", needed), n, Updated(transposed(a)), stride(m)
    _, s, *sides, status = call("gesdd", a, *problem, result(real, k), *outputs, *work, STATUS)
    return stacks.nan_on_failure(finite, status, [s, *map(transposed, sides)])


@stacks.symbolic_jvp(svd_p)
def _svd_jvp(
    primals: Operands, tangents: Sequence[Array], *, vectors: Vectors
) -> tuple[list[Array], Tangents]:
    all_u, s, all_vh = svd(primals[0], vectors == "complete")
    (da,), k = tangents, s.shape[-1]
    m, n = da.shape[-2:]
    u, v = columns(all_u, 0, k), columns(adjoint(all_vh), 0, k)
    moved = da @ v
    ds = stacks.real_part(ops.reduce_sum(stacks.conjugated(u) * moved, [u.ndim - 2]))
    if vectors == "none":
        return [s], [ops.select(ops.eq(s, 0), 0, ds)]  # a kink, like that of abs
    # The Hermitian part of the change turns u and v together, and the skew part turns them apart.
    projected = adjoint(u) @ moved
    hermitian = stacks.hermitian_part(projected)
    together = stacks.over_gaps(hermitian, s)
    sums = as_row(s) + as_column(s)
    if da.dtype.kind != "c":
        sums = ops.select(stacks.on_diagonal(sums.shape), 1, sums)
    apart = (projected - hermitian) * (1 / sums)
    du, dv = u @ (together + apart), v @ (together - apart)
    if m != k:
        du = du + (moved - u @ projected) * as_row(1 / s)
    if n != k:
        dv = dv + (adjoint(da) @ u - v @ adjoint(projected)) * as_row(1 / s)
    if vectors == "complete":
        du, dv = _completed(all_u, du), _completed(adjoint(all_vh), dv)
    return [s, all_u, all_vh], [ds, du, adjoint(dv)]


def _completed(basis: Array, leading: Array) -> Array:
    """The tangent of a basis, given that of its first columns: the rest turn least."""
    side, k = leading.shape[-2:]
    if side == k:
        return leading
    turn = adjoint(leading) @ columns(basis, k, side - k)
    return stacks.beside(leading, -(columns(basis, 0, k) @ turn))
