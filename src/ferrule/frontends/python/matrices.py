"""SciPy's older sparse matrices, for which `*` is a product, as marked sparse arrays."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import TypeVar

from ferrule.frontends.python.state import refusal

T = TypeVar("T")

# These would give an `np.matrix`, or keep two axes.
_UNLIKE_ARRAYS = ("add", "sub", "truediv", "getitem", "sum")


def _is_sparse(x: object) -> bool:
    return type(x).__module__.startswith("ferrule.scipy.sparse") and hasattr(x, "tocsr")


def is_matrix(x: object) -> bool:
    if _is_sparse(x):
        return "_is_matrix" in vars(x)
    return (sparse := sys.modules.get("scipy.sparse")) is not None and sparse.isspmatrix(x)


def as_matrix(x: T) -> T:
    vars(x)["_is_matrix"] = True
    return x


def like_operands(result: T, name: str, operands: Iterable[object]) -> T:
    """The `result` of the operation `name`, as SciPy's would be."""
    if not any(map(is_matrix, operands)):
        return result
    ndim = getattr(result, "ndim", 0)
    if name == "pow" or (
        name in _UNLIKE_ARRAYS and (ndim == 1 or (ndim and not _is_sparse(result)))
    ):
        raise refusal(f"a sparse matrix's {name} is not supported. Use csr_array for csr_matrix.")
    return as_matrix(result) if _is_sparse(result) else result
