"""Solvers for operators given as functions or CSR arrays. There are no sparse matrix types."""

from ferrule.scipy.sparse import linalg

__all__ = ["linalg"]
