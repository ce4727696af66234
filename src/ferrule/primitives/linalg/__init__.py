"""Dense factorisations and solves, as primitives over stacks of matrices.

Each has one lowering, which eager and compiled code both follow, so the two agree even where a
matrix is singular. It is plain arithmetic for a tiny matrix (`unrolled`), a routine of our own
for a small one (`small`), and otherwise a call to LAPACK (`routines`). The derivative rules are
formulas, and so use the operators of `Array`.
"""

from ferrule.primitives.linalg.eigen import eig, eigh
from ferrule.primitives.linalg.functions import frechet, lyapunov
from ferrule.primitives.linalg.lu import Factored, factor, lu_p, permutation_of, solve, swap_rows
from ferrule.primitives.linalg.qr import qr
from ferrule.primitives.linalg.schur import reordered, schur
from ferrule.primitives.linalg.svd import singular_values, svd
from ferrule.primitives.linalg.triangular import cholesky_p, triangular_solve

__all__ = [
    "Factored",
    "cholesky_p",
    "eig",
    "eigh",
    "factor",
    "frechet",
    "lu_p",
    "lyapunov",
    "permutation_of",
    "qr",
    "reordered",
    "schur",
    "singular_values",
    "solve",
    "svd",
    "swap_rows",
    "triangular_solve",
]
