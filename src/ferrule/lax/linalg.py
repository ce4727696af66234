"""The factorisations and the solves, with JAX's signatures and orders of results."""

from __future__ import annotations

from typing import Any

import numpy as np

from ferrule import primitives as prims
from ferrule.core.array import Array, ArrayLike
from ferrule.core.dims import Size
from ferrule.core.source import located
from ferrule.lax.reflectors import geqrf, hessenberg, householder_product, schur, tridiagonal
from ferrule.lax.tridiagonal import tridiagonal_solve
from ferrule.numpy.arguments import SizeLike, as_integer, as_length, as_pair, numpy_function
from ferrule.numpy.conversion import to_array
from ferrule.numpy.linalg.operands import as_hermitian, as_matrices, solve_with, stacked_like
from ferrule.primitives import linalg
from ferrule.primitives.checks import require_kind, shape_error
from ferrule.primitives.linalg import stacks
from ferrule.primitives.linalg.triangular import as_more_columns

__all__ = [
    "cholesky",
    "eig",
    "eigh",
    "geqrf",
    "hessenberg",
    "householder_product",
    "lu",
    "lu_pivots_to_permutation",
    "qr",
    "schur",
    "svd",
    "triangular_solve",
    "tridiagonal",
    "tridiagonal_solve",
]


@numpy_function
def triangular_solve(
    a: ArrayLike,
    b: ArrayLike,
    *,
    left_side: bool = False,
    lower: bool = False,
    transpose_a: bool = False,
    conjugate_a: bool = False,
    unit_diagonal: bool = False,
) -> Array:
    """The `x` for which `x @ a = b`, or with `left_side`, `a @ x = b`.

    Only one triangle of `a` is read. If `b` has one axis fewer than `a`, it holds vectors.
    """
    a, b = to_array(a), to_array(b)
    vectors = b.ndim == a.ndim - 1 or b.ndim == 1
    flipped = not left_side and not vectors and b.ndim > 1
    options = {
        "lower": bool(lower),
        "transpose": bool(transpose_a) == bool(left_side),
        "unit": bool(unit_diagonal),
    }

    def solver(a: Array, b: Array) -> Array:
        a = stacks.conjugated(a) if conjugate_a else a
        return as_more_columns(
            lambda wide: linalg.triangular_solve(stacked_like(a, wide), wide, **options),
            b,
            b.ndim - a.ndim,
        )

    x = solve_with("triangular_solve", solver, a, stacks.transposed(b) if flipped else b, vectors)
    return stacks.transposed(x) if flipped else x


@numpy_function
def cholesky(x: ArrayLike, *, symmetrize_input: bool = True) -> Array:
    """The lower Cholesky factor of the Hermitian part of `x`, or else from its lower triangle."""
    return linalg.cholesky_p(as_hermitian("cholesky", x, True, symmetrize_input))


@numpy_function
def lu(x: ArrayLike) -> tuple[Array, Array, Array]:
    """Both factors in one matrix, the row swaps, and the order of the rows: `x[order] = l @ u`."""
    x = as_matrices("lu", x)
    factors, pivots = linalg.lu_p(x)
    return factors, pivots, linalg.permutation_of(pivots, x.shape[-2])


@numpy_function
def lu_pivots_to_permutation(pivots: ArrayLike, permutation_size: SizeLike) -> Array:
    """The order of `permutation_size` rows after swapping each row `k` with row `pivots[k]`."""
    pivots, size = to_array(pivots), as_length(permutation_size, "permutation_size")
    require_kind("lu_pivots_to_permutation", pivots.type, "iu")
    if not pivots.shape or pivots.shape[-1] > size:
        raise shape_error(
            f"pivots of shape {pivots.shape} do not fit {size} rows. Give at most one for each row."
        )
    # LAPACK would follow a pivot outside the matrix.
    rows = prims.check_bounds(prims.convert(pivots, np.dtype(np.int64)), size, 0)
    return linalg.permutation_of(prims.convert(rows, stacks.INT32), size)


@numpy_function
def qr(x: ArrayLike, *, pivoting: bool = False, full_matrices: bool = True) -> tuple[Array, ...]:
    """`q` and `r`; with `pivoting`, also the `order` for which `x[:, order] = q @ r`."""
    return tuple(linalg.qr(as_matrices("qr", x), bool(full_matrices), bool(pivoting)))


def index_range(name: str, subset: tuple[int, int] | None, count: Size) -> slice:
    if subset is None:
        return slice(None)
    start, stop = (as_integer(n, "an index") for n in as_pair(subset, "subset_by_index"))
    if not 0 <= start < stop <= count:
        raise ValueError(
            located(
                f"{name} has {count} values, so it cannot give those from {start} up to {stop}. "
                "Choose a range within them."
            )
        )
    return slice(start, stop)


@numpy_function
def eigh(
    x: ArrayLike,
    *,
    lower: bool = True,
    symmetrize_input: bool = True,
    sort_eigenvalues: bool = True,
    subset_by_index: tuple[int, int] | None = None,
) -> tuple[Array, Array]:
    """The eigenvectors of a Hermitian matrix, and then its eigenvalues, which always rise."""
    w, v = linalg.eigh(as_hermitian("eigh", x, lower, symmetrize_input))
    chosen = index_range("eigh", subset_by_index, w.shape[-1])
    return v[..., chosen], w[..., chosen]


@numpy_function
def eig(
    x: ArrayLike,
    *,
    compute_left_eigenvectors: bool = True,
    compute_right_eigenvectors: bool = True,
    enable_eigvec_derivs: bool = True,
) -> list[Array]:
    """The eigenvalues, then the left and the right eigenvectors. All have derivatives, always."""
    x = as_matrices("eig", x, square=True)
    return linalg.eig(x, bool(compute_left_eigenvectors), bool(compute_right_eigenvectors))


@numpy_function
def svd(
    x: ArrayLike,
    *,
    full_matrices: bool = True,
    compute_uv: bool = True,
    subset_by_index: tuple[int, int] | None = None,
) -> Any:
    """`u`, `s` and `vh`, or `s` alone. A subset gives only its own vectors."""
    x = as_matrices("svd", x)
    if not compute_uv:
        s = linalg.singular_values(x)
        return s[..., index_range("svd", subset_by_index, s.shape[-1])]
    u, s, vh = linalg.svd(x, bool(full_matrices) and subset_by_index is None)
    chosen = index_range("svd", subset_by_index, s.shape[-1])
    return u[..., chosen], s[..., chosen], vh[..., chosen, :]
