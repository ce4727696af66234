"""SciPy's `linalg`. Every factorisation, solve and function takes stacks of matrices.

`overwrite_*` only permits, and nothing is ever overwritten. `check_finite` changes nothing either:
a matrix that is not finite gives NaN, since compiled code does not raise for one.
"""

from ferrule.scipy.linalg.banded import solve_banded
from ferrule.scipy.linalg.decompositions import (
    cho_factor,
    cholesky,
    eig,
    eigh,
    eigvals,
    eigvalsh,
    lu,
    lu_factor,
    qr,
    svd,
    svdvals,
)
from ferrule.scipy.linalg.functions import expm, expm_frechet, logm, polar, sqrtm
from ferrule.scipy.linalg.solving import cho_solve, det, inv, lu_solve, solve, solve_triangular
from ferrule.scipy.linalg.special_matrices import block_diag, circulant, hankel, hilbert, toeplitz

__all__ = [
    "block_diag",
    "cho_factor",
    "cho_solve",
    "cholesky",
    "circulant",
    "det",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "expm",
    "expm_frechet",
    "hankel",
    "hilbert",
    "inv",
    "logm",
    "lu",
    "lu_factor",
    "lu_solve",
    "polar",
    "qr",
    "solve",
    "solve_banded",
    "solve_triangular",
    "sqrtm",
    "svd",
    "svdvals",
    "toeplitz",
]
