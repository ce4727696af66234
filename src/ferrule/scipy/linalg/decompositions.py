"""Factorisations, with SciPy's defaults and orders of results."""

from __future__ import annotations

from typing import Any

from ferrule import primitives as prims
from ferrule.core import dims
from ferrule.core.array import Array
from ferrule.core.source import located
from ferrule.lax import linalg as lax_linalg
from ferrule.numpy import linalg as numpy_linalg
from ferrule.numpy.arguments import as_integer, as_pair, numpy_function, refuse, require_choice
from ferrule.numpy.linalg.operands import as_floating, as_hermitian, as_matrices
from ferrule.primitives import linalg
from ferrule.primitives.linalg import stacks
from ferrule.typing import ArrayLike


@numpy_function
def cholesky(
    a: ArrayLike, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> Array:
    """The upper or the `lower` Cholesky factor, from the same triangle of `a`."""
    return numpy_linalg.cholesky(a, upper=not lower, symmetrize_input=False)


@numpy_function
def cho_factor(
    a: ArrayLike, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Array, bool]:
    """What `cho_solve` takes."""
    return cholesky(a, lower), lower


@numpy_function
def lu_factor(
    a: ArrayLike, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Array, Array]:
    """What `lu_solve` takes: both factors in one matrix, and the row swaps."""
    factors, pivots = linalg.lu_p(as_matrices("lu_factor", a))
    return factors, pivots


@numpy_function
def lu(
    a: ArrayLike, permute_l: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Array, ...]:
    """`p`, `l` and `u` for which `p @ l @ u = a`; with `permute_l`, `p @ l` and `u`."""
    factors, pivots = linalg.lu_p(as_matrices("lu", a))
    *batch, m, n = factors.shape
    k = dims.minimum(m, n)
    lower = stacks.columns(factors, 0, k)
    lower = prims.select(stacks.on_diagonal(lower.shape), 1, stacks.lower_part(lower))
    upper = stacks.upper_part(stacks.rows(factors, 0, k))
    if permute_l:
        return linalg.swap_rows(pivots, lower, undo=True), upper
    identity = stacks.identity((*batch, m, m), stacks.real_part(factors).dtype)
    return linalg.swap_rows(pivots, identity, undo=True), lower, upper


@numpy_function
def qr(
    a: ArrayLike,
    overwrite_a: bool = False,
    lwork: None = None,
    mode: str = "full",
    pivoting: bool = False,
    check_finite: bool = True,
) -> tuple[Array, ...]:
    """`q` (but not in the mode "r") and `r`, and with `pivoting` the order of the columns."""
    require_choice("qr", "mode", mode, ["full", "economic", "r"])
    if lwork is not None:
        refuse("qr", "lwork", lwork)
    results = lax_linalg.qr(a, pivoting=pivoting, full_matrices=mode != "economic")
    return results[1:] if mode == "r" else results


@numpy_function
def svd(
    a: ArrayLike,
    full_matrices: bool = True,
    compute_uv: bool = True,
    overwrite_a: bool = False,
    check_finite: bool = True,
    lapack_driver: str = "gesdd",
) -> Any:
    """As `ferrule.numpy.linalg.svd`."""
    require_choice("svd", "lapack_driver", lapack_driver, ["gesdd"])
    return numpy_linalg.svd(a, full_matrices, compute_uv)


@numpy_function
def svdvals(a: ArrayLike, overwrite_a: bool = False, check_finite: bool = True) -> Array:
    """The singular values, falling."""
    return numpy_linalg.svdvals(a)


@numpy_function
def eigh(
    a: ArrayLike,
    b: ArrayLike | None = None,
    lower: bool | None = None,
    eigvals_only: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    *,
    type: int = 1,
    check_finite: bool = True,
    subset_by_index: tuple[int, int] | None = None,
) -> Any:
    """The rising `w` and the `v` for which `a @ v = b @ v * w`, where `b` is positive definite.

    It reads the lower triangles, and `lower` acts as NumPy's `UPLO` does. `subset_by_index` gives
    the first and the last value wanted.
    """
    if type != 1:
        raise ValueError(located(f"eigh does not support type={type!r}. Pose it as type 1."))
    operands = as_floating("eigh", a) if b is None else as_floating("eigh", a, b)
    reading = (True, None) if lower is None else (bool(lower), False)
    x, *metric = (as_hermitian("eigh", x, *reading) for x in operands)
    if metric:
        root = linalg.cholesky_p(*metric)
        x = stacks.hermitian_from_lower(x)
        for _ in range(2):
            x = stacks.adjoint(lax_linalg.triangular_solve(root, x, left_side=True, lower=True))
    w, *vectors = linalg.eigh(x, vectors=not eigvals_only)
    if subset_by_index is not None:
        first, last = (
            as_integer(n, "an index") for n in as_pair(subset_by_index, "subset_by_index")
        )
        chosen = lax_linalg.index_range("eigh", (first, last + 1), w.shape[-1])
        w, vectors = w[..., chosen], [v[..., chosen] for v in vectors]
    if eigvals_only:
        return w
    if metric:
        return w, lax_linalg.triangular_solve(stacks.adjoint(root), vectors[0], left_side=True)
    return w, vectors[0]


@numpy_function
def eigvalsh(
    a: ArrayLike,
    b: ArrayLike | None = None,
    lower: bool | None = None,
    *,
    check_finite: bool = True,
    subset_by_index: tuple[int, int] | None = None,
) -> Array:
    """The eigenvalues alone of `eigh`."""
    return eigh(a, b, lower, eigvals_only=True, subset_by_index=subset_by_index)


@numpy_function
def eig(
    a: ArrayLike,
    *,
    left: bool = False,
    right: bool = True,
    overwrite_a: bool = False,
    check_finite: bool = True,
) -> Any:
    """The eigenvalues, then the `left` and the `right` eigenvectors if asked for; all complex."""
    results = linalg.eig(as_matrices("eig", a, square=True), bool(left), bool(right))
    return tuple(results) if left or right else results[0]


@numpy_function
def eigvals(a: ArrayLike, *, overwrite_a: bool = False, check_finite: bool = True) -> Array:
    """The eigenvalues alone of `eig`."""
    return numpy_linalg.eigvals(a)
