"""The sparse direct solve, on SciPy's SuperLU.

Factorising and solving are separate operations, joined by a handle to the kept factors. Every
derivative and every batch of right-hand sides is then a further solve on the same handle, and the
compiler can move the factorisation of a fixed matrix out of a loop. The solve also takes the
matrix itself: derivatives reach it there, and it is factorised again if its factors were freed.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from ferrule import numpy as xp
from ferrule import primitives as prims
from ferrule.core.array import Array
from ferrule.core.primitive import Operands, Tangents
from ferrule.core.source import located
from ferrule.core.types import INDEX, OPAQUE, ShapedArray, is_inexact
from ferrule.errors import require
from ferrule.primitives.checks import require_kind, shape_error
from ferrule.primitives.linalg.stacks import stack_primitive
from ferrule.primitives.linalg.triangular import solver_primitive
from ferrule.primitives.opaque import Opaque, finish_with, free_finished
from ferrule.scipy.sparse.arrays import Matrix, as_dense, as_matrix, csr_array
from ferrule.scipy.sparse.superlu import HostLU
from ferrule.transforms.vmap import vmap
from ferrule.typing import ArrayLike

if TYPE_CHECKING:
    from scipy.sparse import csc_array


def spsolve(
    data: Matrix,
    indices: ArrayLike | None = None,
    indptr: ArrayLike | None = None,
    b: ArrayLike | None = None,
    tol: float = 1e-6,
    reorder: int = 1,
) -> Array:
    """The `x` for which `A @ x = b`, as `spsolve(A, b)` or `spsolve(data, indices, indptr, b)`.

    `b` is a vector, or a matrix of columns. A singular `A` raises LinAlgError, by a test that does
    not use `tol`. `reorder=0` keeps the columns in their order; 1, 2 and 3 reorder them by COLAMD.
    """
    if indptr is None and (indices is None) != (b is None):
        data, indices, indptr, b = _as_csr(data, indices if b is None else b)
    data = as_matrix(data)
    if not isinstance(data, Array) or indices is None or indptr is None or b is None:
        raise TypeError(
            located("call spsolve(A, b), or spsolve(data, indices, indptr, b) with A's CSR arrays.")
        )
    if reorder not in range(4):
        raise ValueError(located(f"reorder cannot be {reorder!r}. Give 0, 1, 2 or 3."))
    data, b = _in_one_dtype(data, xp.asarray(b))
    indices, indptr = map(_as_positions, (indices, indptr))
    if not (
        data.ndim == 1
        and b.ndim in (1, 2)
        and indices.shape == data.shape
        and indptr.shape == (b.shape[0] + 1,)
    ):
        raise shape_error(
            f"spsolve cannot take data, indices, indptr and b of shapes {data.shape}, "
            f"{indices.shape}, {indptr.shape} and {b.shape}. Give (entries,), (entries,), (n + 1,) "
            "and (n,) or (n, k). For several matrices, use vmap."
        )
    params = {"site": _Site(), "reorder": bool(reorder)}
    factors, status = _factorise_p(prims.stop_gradient(data), indices, indptr, **params)
    data = require(data, status != _Status.MALFORMED.value, _MALFORMED)
    data = require(data, status != _Status.SINGULAR.value, _SINGULAR, np.linalg.LinAlgError)
    columns = b if b.ndim == 2 else b[:, None]
    x = _solve_p(factors, data, indices, indptr, columns, transpose=False, last=True, **params)
    return x.reshape(b.shape)


def solver_or_nan(a: csr_array) -> Callable[[Array], Array]:
    """Solves for vectors with one factorisation of `a`. If that is singular, each gives NaN."""
    pattern = _as_positions(a.indices), _as_positions(a.indptr)
    params = {"site": _Site(), "reorder": True}
    factors, _ = _factorise_p(prims.stop_gradient(a.data), *pattern, **params)
    params |= {"transpose": False, "last": True}
    return lambda b: _solve_p(factors, a.data, *pattern, b[:, None], **params)[:, 0]


def _as_csr(matrix: Matrix, side: Matrix) -> tuple[Array, np.ndarray, np.ndarray, Array]:
    a, b = csr_array(matrix), as_dense(side)
    if b.ndim not in (1, 2) or a.shape != (b.shape[0],) * 2:
        raise shape_error(
            f"spsolve cannot take A of shape {a.shape} with b of shape {b.shape}. Give (n, n), and "
            "(n,) or (n, k)."
        )
    dtype = xp.result_type(a.data, b, np.float32)
    return a.data.astype(dtype), a.indices, a.indptr, b.astype(dtype)


_MALFORMED = (
    "spsolve was not given a matrix in CSR form. indptr must rise from 0 to the number of entries, "
    "and indices must lie from 0 up to but not including the length of b."
)
_SINGULAR = (
    "spsolve was given a matrix that is singular, or is within rounding error of one that is. "
    "Check for an empty row or a missing boundary condition, or use float64."
)


def _in_one_dtype(data: Array, b: Array) -> tuple[Array, Array]:
    dtypes = {x.dtype.name for x in (data, b) if is_inexact(x.dtype)} or {"float64"}
    if len(dtypes) > 1 or "float16" in dtypes:
        raise TypeError(
            located(
                "spsolve needs data and b of one dtype, of single or double precision, not "
                f"{data.dtype} and {b.dtype}. Convert them with astype()."
            )
        )
    return data.astype(min(dtypes)), b.astype(min(dtypes))


def _as_positions(x: ArrayLike) -> Array:
    x = xp.asarray(x)
    if x.shape != (0,):  # an empty list has no dtype of its own
        require_kind("the pattern of spsolve", x.type, "iu")
    return x.astype(INDEX)


class _Site:
    """Stands for one call in a program. Run again, it frees the factors that it is done with."""

    def __repr__(self) -> str:
        return "spsolve"


class _Status(enum.Enum):
    USABLE, SINGULAR, MALFORMED = range(3)


class _Factors:
    """One matrix, factorised in double precision. If it has no factors, every solve gives NaN."""

    def __init__(
        self, data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, reorder: bool
    ) -> None:
        from scipy import sparse

        self.status, self._lu = _Status.USABLE, None
        self._dtype = np.result_type(data, np.float64)
        n = len(indptr) - 1
        rising = indptr[0] == 0 and indptr[-1] == len(data) and (np.diff(indptr) >= 0).all()
        if not rising or ((indices < 0) | (indices >= n)).any():
            self.status = _Status.MALFORMED
        elif n and np.isfinite(data).all():
            matrix = sparse.csr_array((data.astype(self._dtype), indices, indptr), (n, n)).tocsc()
            try:
                lu = HostLU(matrix, permc_spec="COLAMD" if reorder else "NATURAL")
            except RuntimeError as error:
                if "singular" not in str(error):
                    raise
                lu = None
            if lu is None or _is_nearly_singular(matrix, lu, data.dtype):
                self.status = _Status.SINGULAR
            else:
                self._lu = lu

    def solve(self, b: np.ndarray, transpose: bool) -> np.ndarray | float:
        if self._lu is None or not b.size:
            return math.nan
        return self._lu.solve(b.astype(self._dtype), "T" if transpose else "N")


def _is_nearly_singular(matrix: csc_array, lu: HostLU, dtype: np.dtype[Any]) -> bool:
    """Whether rounding the entries of `matrix` could make it singular, by inverse iteration.

    Pivots cannot tell: an error made among large entries may arrive at a small one. So this seeks
    the right-hand side that is smallest beside the rounding errors in `A @ x`. That estimates the
    spectral radius of `|A| |inv(A)|`, which does not depend on how rows and columns are scaled.
    """
    sizes = abs(matrix)
    start = np.random.default_rng(0).uniform(1, 2, matrix.shape[0]).astype(matrix.dtype)
    with np.errstate(all="ignore"):
        right = lu.solve(sizes @ start)
        left = lu.solve(start * _phases(right).conj() * (sizes.T @ start), "T")
        side = _phases(left).conj() * (sizes @ abs(right))
        x = lu.solve(side)
        # Where scaling misleads the choice of pivots, the factors err by more than the entries.
        noise = np.finfo(dtype).eps * (sizes @ abs(x)) + 2 * abs(matrix @ x - side)
        return bool(abs(left) @ noise > abs(left) @ abs(side))


def _phases(x: np.ndarray) -> np.ndarray:
    return np.divide(x, abs(x), out=np.ones_like(x), where=x != 0)


# --- factorise(data, indices, indptr) -> factors, status. Both primitives take leading axes.


def _factorise_types(
    data: ShapedArray, *pattern: ShapedArray, **params: object
) -> list[ShapedArray]:
    return [ShapedArray(data.shape[:-1], dtype) for dtype in (OPAQUE, INDEX)]


_factorise_p = stack_primitive("sparse_factorise", _factorise_types, multiple_results=True)


@_factorise_p.def_impl
def _factorise(*matrix: np.ndarray, site: _Site, reorder: bool) -> list[np.ndarray]:
    free_finished(site)
    batch = matrix[0].shape[:-1]
    kept, statuses = np.empty(batch, OPAQUE), np.empty(batch, INDEX)
    for item in np.ndindex(batch):
        data, indices, indptr = (x[item] for x in matrix)
        factors = _Factors(data, indices, indptr, reorder)
        kept[item], statuses[item] = Opaque(factors), factors.status.value
    return [kept, statuses]


# --- solve(factors, data, indices, indptr, columns). After the `last`, the factors may be freed.

_solve_p = solver_primitive("sparse_solve", reversing="transpose")


@_solve_p.def_impl
def _solve(
    kept: np.ndarray, *arrays: np.ndarray, transpose: bool, last: bool, site: _Site, reorder: bool
) -> np.ndarray:
    x = np.empty_like(arrays[-1], order="C")
    for item in np.ndindex(kept.shape):
        data, indices, indptr, b = (array[item] for array in arrays)
        element = kept[(*item, ...)].item()
        factors = element.value if element else _Factors(data, indices, indptr, reorder)
        x[item] = factors.solve(b, transpose)
        if last and element:
            finish_with(element, site)
    return x


@_solve_p.def_jvp(symbolic_zeros=True)
def _solve_jvp(primals: Operands, tangents: Tangents, **params: object) -> tuple[Array, Array]:
    x = _solve_p(*primals, **params | {"last": False})
    _, d_data, _, _, change = tangents
    if d_data is not None:
        shift = _product(d_data, *primals[2:4], x, transpose=bool(params["transpose"]))
        change = -shift if change is None else change - shift
    return x, _solve_p(*primals[:-1], change, **params)


def _product(*operands: Array, transpose: bool) -> Array:
    """`A @ x` or `A.T @ x`."""
    data, columns, indptr, x = operands
    if data.ndim > 1:
        return vmap(lambda *item: _product(*item, transpose=transpose))(*operands)
    rows = xp.cumsum(xp.zeros(data.shape, INDEX).at[indptr[1:]].add(1, mode="drop"))
    sources, targets = (rows, columns) if transpose else (columns, rows)
    terms = data[:, None] * prims.gather(x, [sources])
    return prims.scatter(xp.zeros_like(x), terms, [targets], "add")
