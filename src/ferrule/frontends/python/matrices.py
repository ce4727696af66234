"""SciPy's older sparse matrices, for which `*` is a product, with traced values."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any, TypeVar

from ferrule.extend import load_module
from ferrule.frontends.python.state import refusal

T = TypeVar("T")

# These would give an `np.matrix`, or keep two axes.
_UNLIKE_ARRAYS = ("add", "sub", "truediv", "getitem", "sum")


def _is_sparse(x: object) -> bool:
    return type(x).__module__.startswith("ferrule.scipy.sparse") and hasattr(x, "tocsr")


def _sparse_matrix() -> Any:
    return load_module("ferrule.scipy.sparse.matrices").sparse_matrix


def is_matrix(x: object) -> bool:
    if _is_sparse(x):
        return isinstance(x, _sparse_matrix())
    return (sparse := sys.modules.get("scipy.sparse")) is not None and sparse.isspmatrix(x)


def as_matrix(x: T, is_mixed: bool = False) -> T:
    return x if is_matrix(x) else _sparse_matrix()(x, is_mixed)


def like_operands(result: T, name: str, operands: Iterable[object]) -> T:
    """The `result` of the operation `name`, as SciPy's would be."""
    kinds = {is_matrix(x) for x in operands if hasattr(type(x), "tocsr")}
    if True not in kinds:
        return result
    ndim = getattr(result, "ndim", 0)
    if name in _UNLIKE_ARRAYS and (ndim == 1 or (ndim and not _is_sparse(result))):
        raise refusal(f"a sparse matrix's {name} is not supported. Use csr_array for csr_matrix.")
    return as_matrix(result, False in kinds) if _is_sparse(result) else result
