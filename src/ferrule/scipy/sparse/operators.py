"""Matrices that are given by their products with vectors."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

import ferrule.numpy as xp
from ferrule import Array, primitive, vmap
from ferrule.errors import ShapeError, located
from ferrule.extend import require_callable
from ferrule.scipy.sparse.entries import as_shape
from ferrule.typing import ArrayLike

if TYPE_CHECKING:
    import scipy.sparse.linalg


class LinearOperator:
    """The matrix of that `shape` whose product with a vector is `matvec`, which is traced.

    Its transpose and its products with matrices follow from `matvec`, so those given are not used.
    """

    def __init__(
        self,
        shape: Sequence[int],
        matvec: Callable[[Array], ArrayLike],
        rmatvec: object = None,
        matmat: object = None,
        dtype: DTypeLike | None = None,
        rmatmat: object = None,
    ) -> None:
        require_callable("LinearOperator", matvec)
        self.shape, self._matvec = as_shape(shape), matvec
        self.dtype = None if dtype is None else np.dtype(dtype)

    def __call__(self, x: ArrayLike) -> Array:
        x = xp.asarray(x)
        if x.ndim == 2:
            return vmap(self, 1, 1)(x)
        y = xp.ravel(self._matvec(x)) if x.shape == self.shape[1:] else None
        if y is None or y.shape != self.shape[:1]:
            fault = f"was given {x.type}" if y is None else f"has a matvec that gives {y.type}"
            raise ShapeError(
                located(f"an operator of shape {self.shape} {fault}. Make the sizes agree.")
            )
        return y

    __matmul__ = dot = matvec = matmat = __call__


def as_traced(operator: Callable[..., Any]) -> Callable[..., Any]:
    """`operator` itself, unless it is one of SciPy's, which then runs on the host."""
    theirs = sys.modules.get("scipy.sparse.linalg")
    if theirs is None or not isinstance(operator, theirs.LinearOperator):
        return operator
    return _on_host(operator)


def _on_host(operator: scipy.sparse.linalg.LinearOperator) -> LinearOperator:
    def product(x: np.ndarray, *, transpose: bool) -> np.ndarray:
        return np.asarray((operator.T if transpose else operator) @ x.copy(), x.dtype)

    if operator.shape[0] != operator.shape[1]:
        raise ShapeError(located(f"an operator has shape {operator.shape}. Give a square one."))
    product_p = primitive("(n)->(n)")(product)
    product_p.def_transpose(lambda g, x, *, transpose: (product_p(g, transpose=not transpose),))
    least = np.complex64 if np.dtype(operator.dtype).kind == "c" else np.float32
    return LinearOperator(
        operator.shape,
        lambda x: product_p(x.astype(xp.result_type(x, least)), transpose=False),
        dtype=operator.dtype,
    )
