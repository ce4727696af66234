"""Reductions by Householder reflectors, in LAPACK's own forms. None has a derivative."""

from __future__ import annotations

from ferrule.core import dims
from ferrule.core.array import Array, ArrayLike
from ferrule.core.types import real_dtype
from ferrule.numpy.conversion import to_array
from ferrule.numpy.linalg.operands import as_matrices
from ferrule.primitives.checks import shape_error
from ferrule.primitives.linalg.qr import reflectors_of
from ferrule.primitives.linalg.routines import STATUS, Updated, call, result, stride, workspace
from ferrule.primitives.linalg.schur import schur_factors
from ferrule.primitives.linalg.stacks import transposed


def geqrf(a: ArrayLike) -> tuple[Array, Array]:
    """`r` with the reflectors below its diagonal, and their scales."""
    packed, taus = reflectors_of(as_matrices("geqrf", a))
    return transposed(packed), taus


def householder_product(a: ArrayLike, taus: ArrayLike) -> Array:
    """The leading columns of `q`, from what `geqrf` gives."""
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


def hessenberg(a: ArrayLike) -> tuple[Array, Array]:
    """The upper Hessenberg form with the reflectors below it, and their scales."""
    a = as_matrices("hessenberg", a, square=True)
    n = a.shape[-1]
    matrix, scales = (Updated(transposed(a)), stride(n)), result(a.dtype, dims.maximum(n - 1, 0))
    packed, taus, _ = call("gehrd", a, n, 1, n, *matrix, scales, workspace(a.dtype), STATUS)
    return transposed(packed), taus


def tridiagonal(a: ArrayLike, *, lower: bool = True) -> tuple[Array, Array, Array, Array]:
    """Of a Hermitian matrix: its reflectors, the diagonal, the off-diagonal and the scales."""
    a = as_matrices("tridiagonal", a, square=True)
    n, real = a.shape[-1], real_dtype(a.dtype)
    problem, rest = (
        ("L" if lower else "U", n, Updated(transposed(a)), stride(n)),
        dims.maximum(n - 1, 0),
    )
    results = result(real, n), result(real, rest), result(a.dtype, rest)
    name = "sytrd" if a.dtype == real else "hetrd"
    packed, d, e, taus, _ = call(name, a, *problem, *results, workspace(a.dtype), STATUS)
    return transposed(packed), d, e, taus


def schur(x: ArrayLike, *, compute_schur_vectors: bool = True) -> tuple[Array, ...]:
    """`t` and `z`, for which `x = z @ t @ z.conj().mT`. They are real if `x` is."""
    factors = schur_factors(as_matrices("schur", x, square=True), as_complex=False)
    return tuple(factors[: 1 + bool(compute_schur_vectors)])
