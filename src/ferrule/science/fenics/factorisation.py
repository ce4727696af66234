"""Sparse LU factors of a Jacobian with Dirichlet rows, and a cache that finds them by value."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse
from petsc4py import PETSc

from ferrule.errors import located
from ferrule.science.fenics.slots import DOLFINX_LOCK
from ferrule.scipy.sparse.linalg import HostLU

Key: TypeAlias = tuple[bytes, ...]

# A scaled matrix is singular if it shrinks some vector to this many roundings of its entries.
_SINGULAR_ROUNDINGS = 16
_BYTES_AN_ENTRY, _BYTES_OF_OVERHEAD = 12, 2**16
# SuperLU's default panels and padded supernodes are wider than suits a mesh.
_DIAGONAL_PIVOTS = {
    "permc_spec": "NATURAL",
    "diag_pivot_thresh": 0.01,
    "relax": 1,
    "panel_size": 4,
    "options": {"SymmetricMode": True},
}


class Unsolvable(Exception):
    """A system that is "singular" or "not finite". Newton's method may yet step around it."""

    def for_user(self, depends_on_start: bool) -> ValueError:
        where = " where Newton's method starts" if depends_on_start else ""
        elsewhere = "; or start elsewhere, with guess=" if depends_on_start else ""
        if str(self) == "singular":
            return np.linalg.LinAlgError(
                located(
                    f"the problem's matrix is singular to working precision{where}, so the "
                    "equations do not determine u. Look for a missing Dirichlet condition, a "
                    f"pressure that nothing pins, or a coefficient that is zero{elsewhere}."
                )
            )
        return ValueError(
            located(
                f"the residual or its Jacobian is NaN or infinite{where}. Look for a division by "
                f"zero, an overflow, or a root or logarithm out of range{elsewhere}."
            )
        )


def in_elimination_order(jacobian: scipy.sparse.csr_array, free: np.ndarray) -> np.ndarray:
    """`free`, ordered by nested dissection, which fills less than any ordering that SuperLU has.

    Only the mesh's pattern is read, zeros included, so the order serves every Jacobian.
    """
    block = jacobian[free][:, free]
    if not block.nnz:
        return free
    block.sort_indices()
    pattern = [x.astype(PETSc.IntType) for x in (block.indptr, block.indices)]
    with DOLFINX_LOCK:
        graph = PETSc.Mat().createAIJ(block.shape, csr=pattern, comm=PETSc.COMM_SELF)
        order, _ = graph.getOrdering("metisnd" if PETSc.Sys.hasExternalPackage("metis") else "nd")
        return free[order.getIndices()]


class Factors:
    """Solves with the matrix that is `jacobian` in the free rows, and the identity in the others.

    Only the block of free rows and columns is factorised, scaled so that the units of the
    unknowns and of the equations decide neither the pivots nor what counts as singular.
    """

    def __init__(
        self,
        jacobian: scipy.sparse.csr_array,
        free: np.ndarray,
        fixed: np.ndarray,
        dtype: np.dtype[Any],
    ) -> None:
        self._free, self._fixed = free, fixed
        rows = jacobian[self._free]
        if not np.isfinite(rows.data).all():
            raise Unsolvable("not finite")
        rows.eliminate_zeros()
        self._coupling = rows[:, self._fixed]
        block, self._row_scale, self._column_scale = _scaled(rows[:, self._free])
        self._lu = _lu(block)
        self.nbytes = _BYTES_AN_ENTRY * (self._lu.nnz + self._coupling.nnz) + _BYTES_OF_OVERHEAD
        limit = _SINGULAR_ROUNDINGS * float(np.finfo(dtype).eps)
        if self._free.size and _shrinks_to(self._lu, self._free.size, limit):
            raise Unsolvable("singular")

    def solve(self, b: np.ndarray, transposed: bool = False) -> np.ndarray:
        free, fixed, x = self._free, self._fixed, b.copy()
        if transposed:
            x[free] = y = self._row_scale * self._lu.solve(self._column_scale * b[free], "T")
            x[fixed] -= self._coupling.T @ y
        else:
            load = b[free] - self._coupling @ b[fixed]
            x[free] = self._column_scale * self._lu.solve(self._row_scale * load)
        return x

    def backward_error(self, residual: np.ndarray, u: np.ndarray) -> float:
        """The size of `residual`, relative to the terms that cancel in it."""
        error = np.abs(self._row_scale * residual[self._free]).max(initial=0)
        return error / np.abs(u[self._free] / self._column_scale).max(initial=0)


def _scaled(
    matrix: scipy.sparse.csr_array,
) -> tuple[scipy.sparse.csc_array, np.ndarray, np.ndarray]:
    """`matrix` with about 1 as the largest entry of each row and column; and their factors."""
    size = matrix.shape[0]
    rows, columns = np.repeat(np.arange(size), np.diff(matrix.indptr)), matrix.indices
    entries, scales = matrix.data, np.ones((2, size))
    # Ruiz's iteration: each round halves the exponent by which a row or column is off.
    for _ in range(12):
        largest = np.zeros((2, size))
        for sizes, index in zip(largest, (rows, columns), strict=True):
            np.maximum.at(sizes, index, np.abs(entries))
        if not largest.all():
            raise Unsolvable("singular")
        if ((largest > 0.25) & (largest < 2)).all():
            break
        factors = largest**-0.5
        entries = entries * factors[0][rows] * factors[1][columns]
        scales *= factors
    scaled = scipy.sparse.csr_array((entries, columns, matrix.indptr), matrix.shape)
    return scaled.tocsc(), scales[0], scales[1]


def _lu(matrix: scipy.sparse.csc_array) -> HostLU:
    # The order of elimination holds only if the diagonal can supply the pivots.
    options = _DIAGONAL_PIVOTS if (np.abs(matrix.diagonal()) > 0.05).all() else {}
    try:
        return HostLU(matrix, **options)
    except RuntimeError as error:
        if "singular" not in str(error):
            raise
        raise Unsolvable("singular") from None


def _shrinks_to(lu: HostLU, size: int, limit: float) -> bool:
    """Whether the least singular value is below `limit`, by inverse iteration.

    Pivots cannot tell: rounding leaves a pure Neumann problem with none that is zero.
    """
    x = np.random.default_rng(0).uniform(size=size)
    for mode in "NTN":
        x = lu.solve(x / np.linalg.norm(x), mode)
        growth = np.linalg.norm(x)
        if not growth * limit < 1:
            return True
        if growth * limit < 1e-7:  # no start is so nearly orthogonal to a null vector
            break
    return False


class Cache:
    """The latest factors, within a budget that the very latest may exceed.

    The key is all that the matrix depends on, so a hit changes no bit of any result. Programs need
    not carry the factors, and it does not matter which transformation or back end asks, or when.
    """

    def __init__(self, budget: int) -> None:
        self._entries: OrderedDict[Key, Factors] = OrderedDict()
        self._room = budget
        self._lock = threading.Lock()

    @staticmethod
    def key(arrays: Sequence[np.ndarray]) -> Key:
        return tuple(array.tobytes() for array in arrays)

    def get(self, key: Key) -> Factors | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def put(self, key: Key, factors: Factors) -> None:
        with self._lock:
            if key not in self._entries:
                self._entries[key] = factors
                self._room -= _bytes(key, factors)
            while self._room < 0 and len(self._entries) > 1:
                self._room += _bytes(*self._entries.popitem(last=False))


def _bytes(key: Key, factors: Factors) -> int:
    return sum(map(len, key)) + factors.nbytes
