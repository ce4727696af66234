"""Factorisations. One that fails, or is given a matrix that is not finite, gives NaN."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple, overload

from ferrule import primitives as prims
from ferrule.core.array import Array, ArrayLike
from ferrule.numpy.arguments import numpy_function, require_choice
from ferrule.numpy.indexing import take_along_axis
from ferrule.numpy.linalg import eig_rules as eig_rules
from ferrule.numpy.linalg.operands import as_hermitian, as_matrices
from ferrule.numpy.sorting import argsort
from ferrule.primitives import linalg
from ferrule.primitives.linalg import stacks


class EigResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


class EighResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


class QRResult(NamedTuple):
    Q: Array
    R: Array


class SVDResult(NamedTuple):
    U: Array
    S: Array
    Vh: Array


@numpy_function
def cholesky(
    a: ArrayLike, /, *, upper: bool = False, symmetrize_input: bool | None = None
) -> Array:
    """The lower triangular `l` for which `l @ l.conj().T = a`, or with `upper`, its adjoint.

    Only that same triangle of `a` is read. `symmetrize_input` is as in `eigh`.
    """
    factor = linalg.cholesky_p(as_hermitian("cholesky", a, not upper, symmetrize_input))
    return stacks.adjoint(factor) if upper else factor


@overload
def qr(a: ArrayLike, mode: Literal["reduced", "complete"] = "reduced") -> QRResult: ...
@overload
def qr(a: ArrayLike, mode: Literal["r"]) -> Array: ...
@overload
def qr(a: ArrayLike, mode: str) -> Any: ...
@numpy_function
def qr(a: ArrayLike, mode: str = "reduced") -> QRResult | Array:
    """Orthonormal columns `Q` and an upper triangular `R` whose product is `a`.

    `Q` is square in the mode "complete", and is left out in the mode "r".
    """
    require_choice("qr", "mode", mode, ["reduced", "complete", "r"])
    result = QRResult(*linalg.qr(as_matrices("qr", a), complete=mode == "complete"))
    return result.R if mode == "r" else result


def _hermitian(name: str, a: ArrayLike, triangle: str | None, symmetrize: bool | None) -> Array:
    triangle = triangle.upper() if isinstance(triangle, str) else triangle
    require_choice(name, "UPLO", triangle, [None, "L", "U"])
    symmetrize = False if symmetrize is None and triangle else symmetrize
    return as_hermitian(name, a, triangle != "U", symmetrize)


@numpy_function
def eigh(a: ArrayLike, UPLO: str | None = None, symmetrize_input: bool | None = None) -> EighResult:
    """The rising eigenvalues of a Hermitian matrix, and its eigenvectors as columns.

    It reads the lower triangle, and the gradient by a Hermitian `a` is Hermitian. If `UPLO` names
    "L" or "U", the gradient stays in that triangle. `symmetrize_input` takes the Hermitian part.
    """
    return EighResult(*linalg.eigh(_hermitian("eigh", a, UPLO, symmetrize_input)))


@numpy_function
def eigvalsh(
    a: ArrayLike, UPLO: str | None = None, *, symmetrize_input: bool | None = None
) -> Array:
    """The eigenvalues alone of `eigh`."""
    return linalg.eigh(_hermitian("eigvalsh", a, UPLO, symmetrize_input), vectors=False)[0]


@numpy_function
def eig(a: ArrayLike) -> EigResult:
    """The eigenvalues of a square matrix, and its unit right eigenvectors; always complex."""
    return EigResult(*linalg.eig(as_matrices("eig", a, square=True)))


@numpy_function
def eigvals(a: ArrayLike) -> Array:
    """The eigenvalues alone of `eig`."""
    return linalg.eig(as_matrices("eigvals", a, square=True), right=False)[0]


@overload
def svd(
    a: ArrayLike,
    full_matrices: bool = True,
    compute_uv: Literal[True] = True,
    hermitian: bool = False,
) -> SVDResult: ...
@overload
def svd(
    a: ArrayLike, full_matrices: bool = True, *, compute_uv: Literal[False], hermitian: bool = False
) -> Array: ...
@overload
def svd(
    a: ArrayLike, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any: ...
@numpy_function
def svd(
    a: ArrayLike, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> SVDResult | Array:
    """`U`, `S` and `Vh` for which `(U * S) @ Vh = a`, with `S` falling; or `S` alone.

    With `full_matrices`, `U` and `Vh` are completed to square ones.
    """
    if hermitian:
        return _hermitian_svd(as_hermitian("svd", a, lower=True, symmetrize=None), compute_uv)
    x = as_matrices("svd", a)
    return (
        SVDResult(*linalg.svd(x, bool(full_matrices))) if compute_uv else linalg.singular_values(x)
    )


def _hermitian_svd(x: Array, compute_uv: bool) -> SVDResult | Array:
    values, *vectors = linalg.eigh(x, bool(compute_uv))
    order = argsort(-abs(values), axis=-1)
    values = take_along_axis(values, order, -1)
    if not compute_uv:
        return abs(values)
    u = take_along_axis(vectors[0], stacks.as_row(order), -1)
    signs = prims.select(values < 0, prims.scalar(-1, values.dtype), 1)
    return SVDResult(u, values * signs, stacks.adjoint(u * stacks.as_row(signs)))


@numpy_function
def svdvals(x: ArrayLike, /) -> Array:
    """The singular values, falling."""
    return linalg.singular_values(as_matrices("svdvals", x))
