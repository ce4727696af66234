"""NumPy's `linalg`. Every function takes stacks of matrices, in the last two axes."""

from numpy.linalg import LinAlgError

from ferrule.numpy.linalg.decompositions import (
    cholesky,
    eig,
    eigh,
    eigvals,
    eigvalsh,
    qr,
    svd,
    svdvals,
)
from ferrule.numpy.linalg.determinants import det, slogdet
from ferrule.numpy.linalg.least_squares import lstsq, matrix_rank, pinv
from ferrule.numpy.linalg.norms import cond, matrix_norm, norm, vector_norm
from ferrule.numpy.linalg.products import cross, diagonal, multi_dot, outer, trace
from ferrule.numpy.linalg.solving import inv, matrix_power, solve, tensorinv, tensorsolve
from ferrule.numpy.products import matmul, tensordot, vecdot
from ferrule.numpy.shapes import matrix_transpose

__all__ = [
    "LinAlgError",
    "cholesky",
    "cond",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "inv",
    "lstsq",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "multi_dot",
    "norm",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "svd",
    "svdvals",
    "tensordot",
    "tensorinv",
    "tensorsolve",
    "trace",
    "vecdot",
    "vector_norm",
]
