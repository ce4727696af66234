"""A few eigenpairs of a sparse Hermitian matrix, from ARPACK on the host, with their derivatives.

An eigenvalue's derivative takes one product. An eigenvector's takes a solve with `A - w M`, which
is singular along that vector and any that tie with it, and so is bordered by them.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

import ferrule.numpy as xp
from ferrule import Array, ShapeDtypeStruct, custom_jvp, lax, pure_callback
from ferrule.errors import ShapeError, located, require
from ferrule.primitives.linalg import ties
from ferrule.scipy.sparse.arrays import Matrix, csr_array, sparray
from ferrule.scipy.sparse.building import eye_array
from ferrule.scipy.sparse.jacobians import sparse_jacobian
from ferrule.scipy.sparse.operators import as_traced
from ferrule.scipy.sparse.superlu import HostLU
from ferrule.typing import ArrayLike

if TYPE_CHECKING:
    import scipy.sparse

_ROUNDINGS = 100  # within which entries are symmetric, and eigenvalues equal
_FAILURES = (
    "",
    "eigsh did not converge. Give a sigma near the eigenvalues that you want, or raise ncv or "
    "maxiter. If there is an M, check that it is positive definite.",
    "eigsh cannot factorise A - sigma * M, or with no sigma M, which is singular. Move sigma off "
    "the eigenvalue, and make M positive definite.",
)


class _Problem(NamedTuple):
    k: int
    which: str
    ncv: int | None
    maxiter: int | None
    tol: float
    has_mass: bool
    is_smooth: bool = False  # whether to skip the check of derivatives at repeated eigenvalues


def eigsh(
    A: Matrix | Callable[[Array], ArrayLike],
    k: int = 6,
    M: Matrix | Callable[[Array], ArrayLike] | None = None,
    sigma: ArrayLike | None = None,
    which: str = "LM",
    v0: ArrayLike | None = None,
    ncv: int | None = None,
    maxiter: int | None = None,
    tol: float = 0,
    return_eigenvectors: bool = True,
    Minv: None = None,
    OPinv: None = None,
    mode: str = "normal",
) -> Any:
    """`k` eigenvalues of the Hermitian `A`, in rising order, and their vectors as columns.

    With a positive definite `M`, they solve `A @ v = w * M @ v`. `which` chooses the largest or
    smallest by magnitude ("LM", "SM") or by value ("LA", "SA"), or from both ends ("BE"). With
    `sigma` it applies to `1 / (w - sigma)`, so the default gives those nearest to `sigma`.
    """
    if Minv is not None or OPinv is not None or mode != "normal":
        raise NotImplementedError(
            located("eigsh has no Minv, OPinv or other mode. Leave them out: it factorises itself.")
        )
    a = _assembled(A, v0)
    n = a.shape[0]
    m = _assembled(eye_array(n, dtype=np.float32) if M is None else M, xp.zeros(n, a.dtype))
    if a.shape != (n, n) or m.shape != a.shape or (v0 is not None and xp.shape(v0) != (n,)):
        raise ShapeError(
            located(f"eigsh has A of shape {a.shape}. Give A and M as (n, n), and v0 as (n,).")
        )
    dtype = xp.result_type(a.data, m.data, np.float32)
    is_complex = dtype.kind == "c"
    if not 0 < operator.index(k) < n - is_complex:
        raise ValueError(
            located(f"k cannot be {k}. Give 1 to {n - is_complex - 1}, or use eigh(A.toarray()).")
        )
    if which not in (choices := ("LM", "SM", "LA", "SA", "BE")[: 5 - is_complex]):
        raise ValueError(located(f"which cannot be {which!r}. Use one of {', '.join(choices)}."))
    # Fixed, so that a result depends on nothing but the arguments.
    probe = np.random.default_rng(0).uniform(1, 2, n).astype(dtype)
    start = xp.asarray(probe - 1.5 if v0 is None else v0, dtype)
    shift = None if sigma is None else xp.asarray(sigma, float)
    problem = _Problem(int(k), which, ncv, maxiter, float(tol), M is not None)
    a, m = _hermitian("A", a.astype(dtype)), _hermitian("M", m.astype(dtype))
    w, v = _eigenpairs(problem, a, m, lax.stop_gradient((start, shift)))
    if not return_eigenvectors:
        return w
    # Each vector's sign or phase is chosen so that it varies smoothly with the matrix.
    along = probe @ v
    phase = xp.conj(along) / abs(along) if is_complex else xp.where(along < 0, -1, 1).astype(dtype)
    return w, v * phase


def _assembled(a: Matrix | Callable[[Array], ArrayLike], like: ArrayLike | None) -> csr_array:
    """An operator's matrix is its Jacobian. Unless it has a shape, it takes vectors `like` that."""
    if not callable(a):
        return csr_array(a)
    a = as_traced(a)
    if (shape := getattr(a, "shape", None if like is None else xp.shape(like))) is None:
        raise TypeError(
            located("eigsh cannot tell the size of a function. Give v0, or a LinearOperator.")
        )
    given = getattr(a, "dtype", None) or (float if like is None else xp.asarray(like).dtype)
    x = xp.zeros(shape[-1:], np.result_type(given, np.float32))
    return sparse_jacobian(a, holomorphic=x.dtype.kind == "c")(x)


def _hermitian(name: str, a: sparray) -> csr_array:
    """The Hermitian part, so that a derivative by one entry counts its mirror image too."""
    mirrored, sizes = a.conj().T, lax.stop_gradient(abs(a.data))
    noise = _ROUNDINGS * xp.finfo(a.dtype).eps * xp.max(sizes, initial=0)
    is_near = ~(abs(lax.stop_gradient(csr_array(a - mirrored).data)) > noise)
    part = csr_array(a + mirrored)
    message = (
        f"eigsh needs a Hermitian {name}. For that part of it, pass ({name} + {name}.conj().T) / 2."
    )
    return part._with(require(part.data / 2, is_near, message))


@functools.partial(custom_jvp, nondiff_argnums=(0,))
def _eigenpairs(
    problem: _Problem, a: csr_array, m: csr_array, hints: tuple[Array, Array | None]
) -> tuple[Array, Array]:
    types = (
        ShapeDtypeStruct((problem.k,), a.data.real.dtype),
        ShapeDtypeStruct((a.shape[0], problem.k), a.dtype),
        ShapeDtypeStruct((), int),
    )
    w, v, status = pure_callback(functools.partial(_arpack, problem, types), types, a, m, *hints)
    w, v = (
        require(x, status == 0, _FAILURES.__getitem__, RuntimeError, detail=status) for x in (w, v)
    )
    return w, v


def _on_host(a: csr_array, data: np.ndarray) -> scipy.sparse.csr_array:
    return a._pattern.filled(data.astype(np.result_type(data, float))).copy()


def _arpack(
    problem: _Problem,
    types: tuple[ShapeDtypeStruct, ...],
    a: csr_array,
    m: csr_array,
    v0: np.ndarray,
    sigma: np.ndarray | None,
) -> tuple[np.ndarray, ...]:
    from scipy import linalg
    from scipy.sparse.linalg import ArpackError, LinearOperator, eigsh

    def results(*values: ArrayLike) -> tuple[np.ndarray, ...]:
        return tuple(np.full(t.shape, x, t.dtype) for x, t in zip(values, types, strict=True))

    A, M = (_on_host(x, np.asarray(x.data)) for x in (a, m))
    if not all(np.isfinite(x).all() for x in (A.data, M.data, sigma or 0)):
        return results(np.nan, np.nan, 0)
    options: dict[str, object] = {"M": M if problem.has_mass else None}
    if sigma is not None or problem.has_mass:
        try:
            factors = HostLU((M if sigma is None else A - sigma * M).tocsc())
        except RuntimeError:
            return results(np.nan, np.nan, 2)
        inverse = LinearOperator(A.shape, factors.solve, dtype=A.dtype)
        options |= {"Minv": inverse} if sigma is None else {"OPinv": inverse, "sigma": float(sigma)}
    k, which, ncv, maxiter, tol, *_ = problem
    try:
        _, v = eigsh(
            A, k, which=which, v0=v0.astype(A.dtype), ncv=ncv, maxiter=maxiter, tol=tol, **options
        )
        # This sorts them, and makes complex vectors of a repeated value orthogonal.
        w, turn = linalg.eigh(v.conj().T @ (A @ v), v.conj().T @ (M @ v))
    except (ArpackError, linalg.LinAlgError):
        return results(np.nan, np.nan, 1)
    return results(w, v @ turn, 0)


@_eigenpairs.defjvp
def _eigenpairs_jvp(
    problem: _Problem, primals: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    (a, m, _), (da, dm, _) = primals, tangents
    w, v = _eigenpairs(problem._replace(is_smooth=True), *primals)
    mv, dmv = m @ v, dm @ v
    moved = da @ v - dmv * w
    scale = xp.maximum(abs(w).max(), xp.max(abs(a.data), initial=0) / abs(m.data).max())
    same = abs(w - w[:, None]) <= _ROUNDINGS * xp.finfo(w.dtype).eps * scale

    # The second unknown is a matrix, of which only the elements for tied pairs take part.
    def bordered(unknowns: tuple[Array, Array]) -> tuple[Array, Array]:
        x, along = unknowns
        first = a @ x - (m @ x) * w + mv @ xp.where(same, along, 0)
        return first, xp.where(same, mv.conj().T @ x, along)

    def solve(_: object, sides: tuple[Array, Array]) -> tuple[Array, Array]:
        along = xp.where(same, v.conj().T @ sides[0], 0)
        known = lax.stop_gradient((a, m, w, v, same))
        consistent = sides[0] - mv @ along
        x = pure_callback(_particular, consistent, *known, consistent, vmap_method="expand_dims")
        x += v @ xp.where(same, sides[1] - mv.conj().T @ x, 0)
        return x, xp.where(same, along, sides[1])

    def solve_transposed(_: object, sides: tuple[Array, Array]) -> tuple[Array, Array]:
        x, along = solve(_, (sides[0].conj(), sides[1].conj()))
        return x.conj(), along.conj()

    sides = -moved, xp.where(same, -(v.conj().T @ dmv) / 2, 0)
    dv, _ = lax.custom_linear_solve(bordered, sides, solve, solve_transposed, rtol=np.inf)
    dw = (v.conj() * moved).sum(0).real
    if not problem.is_smooth:
        loose, exact = xp.broadcast_to(ties.tied(same), v.shape), ties.exactly_tied(w)
        found = ties.ties_of(same, exact, loose, loose, xp.zeros_like(loose), xp.zeros_like(exact))
        (w, v), (dw, dv) = ties.marked(found, [w, v], [dw, dv], tests_turns=True)
    return (w, v), (dw, dv)


def _particular(
    a: csr_array, m: csr_array, w: np.ndarray, v: np.ndarray, same: np.ndarray, sides: np.ndarray
) -> np.ndarray:
    """For each column, some solution of `(A - w M) x = side`; NaN if `v` lacks one that ties.

    Leading axes are batches. A side of zeros needs no factors, so unused vectors cost nothing.
    """
    from scipy import linalg, sparse

    known = np.asarray(a.data), np.asarray(m.data), w, v, same
    batch = np.broadcast_shapes(*(x.shape[:-1] for x in known[:3]), v.shape[:-2])
    x = np.zeros(np.broadcast_shapes((*batch, 1, 1), sides.shape), sides.dtype)
    sides = np.broadcast_to(sides, x.shape)
    for *item, column in np.ndindex(*batch, w.shape[-1]):
        leading = (i if size > 1 else slice(None) for i, size in zip(item, batch, strict=True))
        chosen = (*leading, ..., column)
        if not (side := sides[chosen]).any():
            continue
        of_a, of_m, values, vectors, pairs = (
            each[tuple(map(operator.mod, item, each.shape))] for each in known
        )
        A, wM = _on_host(a, of_a), _on_host(m, of_m) * values[column]
        scale = max(abs(A).max(), abs(wM).max())
        # Holding one element for each tied vector, where they differ most, leaves a regular matrix.
        tied = vectors[:, pairs[column]].T
        held = linalg.qr(tied, mode="r", pivoting=True, check_finite=False)[1][: len(tied)]
        holding = sparse.coo_array((np.full(len(held), scale), (held, held)), A.shape)
        x[chosen] = np.nan
        with contextlib.suppress(RuntimeError):
            factors = HostLU((A - wM + holding).tocsc())
            probe = np.random.default_rng(0).normal(size=A.shape[0]).astype(A.dtype)
            probe = factors.solve(probe)
            growth = np.linalg.norm(factors.solve(probe)) / np.linalg.norm(probe) * scale
            if growth * _ROUNDINGS * np.finfo(x.dtype).eps < 1:
                columns = side.reshape(-1, A.shape[0]).T.astype(A.dtype)
                x[chosen] = factors.solve(columns).T.reshape(side.shape)
    return x
