"""QR factorisation by Householder reflections."""

from __future__ import annotations

from collections.abc import Sequence

from ferrule import primitives as prims
from ferrule.core import dims
from ferrule.core.array import Array
from ferrule.core.primitive import Operands, Tangents
from ferrule.core.types import ShapedArray, real_dtype
from ferrule.primitives.linalg import small, stacks
from ferrule.primitives.linalg.lu import factor, solve
from ferrule.primitives.linalg.routines import (
    STATUS,
    Updated,
    call,
    result,
    scratch,
    stride,
    workspace,
)
from ferrule.primitives.linalg.stacks import INT32, adjoint, columns, rows, transposed
from ferrule.primitives.linalg.triangular import divide_on_right

_MOST_UNBLOCKED = 32  # columns, which are reflected one at a time


def _qr_types(a: ShapedArray, *, complete: bool, pivoting: bool) -> list[ShapedArray]:
    *batch, m, n = a.shape
    inner = m if complete else dims.minimum(m, n)
    types = [ShapedArray((*batch, m, inner), a.dtype), ShapedArray((*batch, inner, n), a.dtype)]
    return [*types, ShapedArray((*batch, n), INT32)] if pivoting else types


qr_p = stacks.stack_primitive("qr", _qr_types, multiple_results=True)


def qr(a: Array, complete: bool = False, pivoting: bool = False) -> list[Array]:
    """`q` and `r`; with `pivoting`, also the order of the columns of `a` that they factorise."""
    return qr_p(a, complete=complete, pivoting=pivoting)


def reflectors_of(a: Array) -> list[Array]:
    """The transpose of `r` with the reflectors below its diagonal, and their scales."""
    (*batch, m, n), given = a.shape, transposed(a)
    if small.suits_panels(a, _MOST_UNBLOCKED):
        types = [given.type, ShapedArray((*batch, n), a.dtype)]
        return small.call("reflectors", [given], types, m, n)
    scales, work = result(a.dtype, dims.minimum(m, n)), workspace(a.dtype)
    return call("geqrf", a, m, n, Updated(given), stride(m), scales, work, STATUS)[:2]


@qr_p.def_lowering
def _qr(a: Array, *, complete: bool, pivoting: bool) -> list[Array]:
    (*batch, m, n), dtype = a.shape, a.dtype
    k, is_complex = dims.minimum(m, n), dtype.kind == "c"
    inner = m if complete else k
    if not pivoting and small.suits("qr", a) and m * inner <= small.MOST_ENTRIES:
        types = _qr_types(a.type, complete=complete, pivoting=False)
        return small.call("qr", [a], types, m, n, inner)
    finite, a = stacks.sanitized(a)
    work = workspace(dtype)
    if pivoting:
        matrix = m, n, Updated(transposed(a)), stride(m)
        free = Updated(prims.full((*batch, n), 0, INT32))
        norms = [scratch(real_dtype(dtype), 2 * n)] if is_complex else []
        packed, order, scales, _ = call(
            "geqp3", a, *matrix, free, result(dtype, k), work, *norms, STATUS
        )
    else:
        packed, scales = reflectors_of(a)
    reflectors = Updated(stacks.resized(rows(packed, 0, k), inner, m))
    name = "ungqr" if is_complex else "orgqr"
    q, status = call(name, a, m, inner, k, reflectors, stride(m), scales, work, STATUS)
    q, r = stacks.nan_on_failure(finite, status, [q, columns(packed, 0, inner)])
    factors = [transposed(q), stacks.upper_part(transposed(r))]
    return [*factors, prims.sub(order, 1)] if pivoting else factors


@stacks.symbolic_jvp(qr_p)
def _qr_jvp(
    primals: Operands, tangents: Sequence[Array], *, complete: bool, pivoting: bool
) -> tuple[list[Array], Tangents]:
    results, (da,) = qr(primals[0], complete, pivoting), tangents
    *batch, m, n = da.shape
    k = dims.minimum(m, n)
    if pivoting:
        positions = prims.iota((*batch, n, n), len(batch))
        da = da @ prims.convert(positions == stacks.as_row(results[2]), da.dtype)
    q, r = columns(results[0], 0, k), rows(results[1], 0, k)
    # Q^H dA inv(R) = Q^H dQ + dR inv(R): a skew matrix, and a triangle with a real diagonal.
    scaled = divide_on_right(columns(da, 0, k), columns(r, 0, k), lower=False)
    both = adjoint(q) @ scaled
    below = stacks.lower_part(both, strict=True)
    skew = below - adjoint(below)
    if da.dtype.kind == "c":
        skew = skew + stacks.diagonal_part(both - prims.real(both))
    dq = q @ skew if m == k else q @ (skew - both) + scaled
    dr = stacks.upper_part(adjoint(q) @ da - skew @ r)
    if complete and m != k:
        dq, dr = stacks.beside(dq, _complement_tangent(q, dq)), stacks.resized(dr, m, n)
    return results, [dq, dr, None][: len(results)]


def _complement_tangent(q: Array, dq: Array) -> Array:
    """The tangent of the columns that complete `q`, which its reflections determine.

    With `W = I - q`, whose top square is `T`, the product of the reflections is
    `I - W inv(T^H) W^H`.
    """
    m, k = q.shape[-2:]
    w = stacks.identity(q.shape, q.dtype) - q
    top = factor(adjoint(rows(w, 0, k)))
    z = solve(top, adjoint(rows(q, k, m - k)))
    dz = solve(top, adjoint(rows(dq, k, m - k)) + adjoint(rows(dq, 0, k)) @ z)
    return w @ dz - dq @ z
