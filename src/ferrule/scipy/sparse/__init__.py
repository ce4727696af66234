"""Solvers for operators that are given as functions. There are no sparse matrix types."""

from ferrule.scipy.sparse import linalg

__all__ = ["linalg"]
