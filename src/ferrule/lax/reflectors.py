"""QR factorisation in LAPACK's packed form: Householder reflectors and their scales."""

from __future__ import annotations

from ferrule.core import dims
from ferrule.core.array import Array, ArrayLike
from ferrule.numpy.conversion import to_array
from ferrule.numpy.linalg.operands import as_matrices
from ferrule.primitives.checks import shape_error
from ferrule.primitives.linalg.routines import STATUS, Updated, call, result, stride, workspace
from ferrule.primitives.linalg.stacks import transposed


def geqrf(a: ArrayLike) -> tuple[Array, Array]:
    """`r` with the reflectors below its diagonal, and their scales. It has no derivative."""
    a = as_matrices("geqrf", a)
    m, n = a.shape[-2:]
    matrix, scales = (m, n, Updated(transposed(a)), stride(m)), result(a.dtype, dims.minimum(m, n))
    packed, taus, _ = call("geqrf", a, *matrix, scales, workspace(a.dtype), STATUS)
    return transposed(packed), taus


def householder_product(a: ArrayLike, taus: ArrayLike) -> Array:
    """The leading columns of `q`, from what `geqrf` gives. It has no derivative."""
    a = as_matrices("householder_product", a)
    (*batch, m, n), taus = a.shape, to_array(taus).astype(a.dtype)
    if taus.shape[:-1] != tuple(batch) or not taus.shape or not taus.shape[-1] <= n <= m:
        raise shape_error(
            f"householder_product cannot take scales of shape {taus.shape} for matrices of shape "
            f"{a.shape}. Give at most one for each column, and no more columns than rows."
        )
    name, matrix = "ungqr" if a.dtype.kind == "c" else "orgqr", (Updated(transposed(a)), stride(m))
    q, _ = call(name, a, m, n, taus.shape[-1], *matrix, taus, workspace(a.dtype), STATUS)
    return transposed(q)
