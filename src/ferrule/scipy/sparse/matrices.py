"""SciPy's sparse arrays and matrices where they meet traced values.

For the older matrices, `*` and `**` are matrix products. What is computed from one must keep that
meaning, so it is a `sparse_matrix`.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

import ferrule.numpy as xp
from ferrule import Array
from ferrule.errors import located
from ferrule.scipy.sparse.arrays import (
    FORMATS,
    Wrapper,
    as_matrix,
    is_scipy_matrix,
    issparse,
    sparray,
)
from ferrule.scipy.sparse.building import eye_array
from ferrule.scipy.sparse.patterns import Pattern
from ferrule.tree_util import register_pytree_node_class

if TYPE_CHECKING:
    import scipy.sparse


def _as_for_arrays(name: str, may_be_dense: bool = True) -> Callable[..., Any]:
    def method(self: sparse_matrix, *args: object, **kwargs: object) -> object:
        result = getattr(self.array, name)(*args, **kwargs)
        if issparse(result):
            is_mixed = self.is_mixed or any(map(_is_array, args))
            return sparse_matrix(getattr(result, "array", result), is_mixed)
        if result.ndim and not may_be_dense:
            raise TypeError(
                located(
                    f"for one of SciPy's older sparse matrices, {name.strip('_')} would keep two "
                    "axes or give an np.matrix. Convert it with csr_array() first."
                )
            )
        return result

    method.__name__ = name
    return method


@register_pytree_node_class
class sparse_matrix(Wrapper):
    """A sparse array with the operators of SciPy's `csr_matrix` and its kin.

    It `is_mixed` if an array went into it too. SciPy's result is then of either kind, by format.
    """

    __array_ufunc__ = None
    __iter__ = None
    __hash__ = object.__hash__

    def __init__(self, array: sparray, is_mixed: bool = False) -> None:
        self.array, self.is_mixed = array, is_mixed

    def tree_flatten(self) -> tuple[tuple[sparray], bool]:
        return (self.array,), self.is_mixed

    @classmethod
    def tree_unflatten(cls, is_mixed: bool, children: tuple[sparray]) -> sparse_matrix:
        return cls(*children, is_mixed)

    def __getattr__(self, name: str) -> Any:
        if name not in _ATTRIBUTES:
            raise AttributeError(f"a traced sparse matrix has no attribute {name!r}.")
        value = getattr(self.array, name)
        return sparse_matrix(value, self.is_mixed) if isinstance(value, sparray) else value

    def __repr__(self) -> str:
        return f"sparse_matrix({self.array!r})"

    def _require_one_kind(self, *others: object) -> None:
        if self.is_mixed or any(map(_is_array, others)):
            raise TypeError(
                located(
                    "* and ** are products for SciPy's sparse matrices, but element by element for "
                    "sparse arrays, and here the two are mixed. Use @, multiply() or power()."
                )
            )

    def __mul__(self, other: Any) -> Any:
        if _is_number(other):
            return self.multiply(other)
        self._require_one_kind()
        return self @ other

    def __rmul__(self, other: Any) -> Any:
        if _is_number(other):
            return self.multiply(other)
        self._require_one_kind(other)
        return self.__rmatmul__(other)

    def __pow__(self, exponent: int) -> sparse_matrix:
        self._require_one_kind()
        if operator.index(exponent) < 0 or self.shape[0] != self.shape[1]:
            raise ValueError(located("a matrix power needs a square matrix, and a count from 0."))
        power = eye_array(self.shape[0], dtype=self.dtype)
        for _ in range(exponent):
            power = power @ self.array  # type: ignore[assignment]
        return sparse_matrix(power)

    def to_scipy(self) -> scipy.sparse.spmatrix:
        from scipy import sparse

        return getattr(sparse, f"{self.format}_matrix")(self.array.to_scipy())


_ATTRIBUTES = "shape ndim dtype nnz format data indices indptr row col coords T real imag".split()  # noqa: SIM905
_ALIKE = """
    __neg__ __abs__ __matmul__ __rmatmul__ __eq__ __bool__ dot multiply power transpose conj
    conjugate copy astype tocsr tocsc tocoo asformat toarray diagonal trace
"""
_UNLIKE = "__add__ __radd__ __sub__ __rsub__ __truediv__ __getitem__ sum mean todense"
for _name in _ALIKE.split() + _UNLIKE.split():
    setattr(sparse_matrix, _name, _as_for_arrays(_name, _name in _ALIKE.split()))


def _is_number(x: Any) -> bool:
    return not issparse(x) and not xp.ndim(x)


def _is_array(x: object) -> bool:
    """Whether `x` is sparse, and its `*` may be element by element."""
    return x.is_mixed if isinstance(x, sparse_matrix) else issparse(x) and not is_scipy_matrix(x)


# The layout and indices that each pattern came from. Comparing them is quicker than rebuilding it.
_origins: weakref.WeakKeyDictionary[Pattern, tuple[object, list[bytearray]]]
_origins = weakref.WeakKeyDictionary()


def as_argument(given: Any) -> sparray | sparse_matrix:
    """What `jit` takes in place of one of SciPy's arrays. It shares the data, for this one call."""
    a = given if given.format in FORMATS else given.tocsr()
    stored = a.coords if a.format == "coo" else (a.indptr, a.indices)
    indices = list(map(np.ascontiguousarray, stored))
    kind, memory = FORMATS[a.format], [x.data for x in indices]
    origin = (a.format, a.shape, a.data.shape, [x.dtype for x in indices]), memory
    pattern = next((each for each, seen in list(_origins.items()) if seen == origin), None)
    if pattern is None:
        _origins[pattern := kind(a)._pattern] = origin[0], list(map(bytearray, memory))
    ours = kind._of(pattern, a.data)
    return sparse_matrix(ours) if is_scipy_matrix(given) else ours


def operate(name: str, x: Array, a: scipy.sparse.sparray, reflected: bool) -> object:
    """The operator of that `name`, between a traced array and one of SciPy's sparse arrays."""
    ours: Any = as_matrix(a)
    ours = sparse_matrix(ours) if is_scipy_matrix(a) else ours
    function: Callable[..., object] = getattr(operator, f"__{name}__")
    return function(ours, x) if reflected else function(x, ours)
