"""Sparse arrays whose values may be traced, and solvers. SciPy's own arrays serve as constants."""

from ferrule.scipy.sparse import linalg
from ferrule.scipy.sparse.arrays import coo_array, csc_array, csr_array, issparse, sparray
from ferrule.scipy.sparse.building import (
    block_array,
    diags_array,
    eye_array,
    hstack,
    kron,
    kronsum,
    vstack,
)

__all__ = [
    "block_array",
    "coo_array",
    "csc_array",
    "csr_array",
    "diags_array",
    "eye_array",
    "hstack",
    "issparse",
    "kron",
    "kronsum",
    "linalg",
    "sparray",
    "vstack",
]
