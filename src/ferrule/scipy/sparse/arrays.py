"""Sparse matrices as trees. The one leaf is `data`, and the pattern is part of the structure.

All formats hold a `Pattern` and a value for each entry. They differ in how the entries are ordered.
"""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

import ferrule.numpy as xp
from ferrule import Array
from ferrule.errors import ShapeError, located
from ferrule.extend import load_module
from ferrule.scipy.sparse.entries import as_indices, as_shape, listed_entries
from ferrule.scipy.sparse.patterns import Pattern
from ferrule.scipy.sparse.products import known, product
from ferrule.tree_util import GetAttrKey, register_pytree_with_keys
from ferrule.typing import ArrayLike

if TYPE_CHECKING:
    import scipy.sparse

Matrix: TypeAlias = "sparray | scipy.sparse.sparray | scipy.sparse.spmatrix | ArrayLike"


class Wrapper:
    """Stands for a sparse array wherever one is taken."""

    array: sparray


def is_scipy_matrix(x: object) -> bool:
    """Whether `x` is one of SciPy's older sparse matrices, for which `*` is a matrix product."""
    theirs = sys.modules.get("scipy.sparse")
    return theirs is not None and theirs.isspmatrix(x)


def _of_kind(left: object, result: Any) -> Any:
    """`result`, with the operators of SciPy's older matrices if the `left` operand was one."""
    if not is_scipy_matrix(left):
        return result
    return load_module("ferrule.scipy.sparse.matrices").sparse_matrix(result, is_mixed=True)


def issparse(x: object) -> bool:
    """Whether `x` is a sparse array, of Ferrule's or of SciPy's."""
    theirs = sys.modules.get("scipy.sparse")
    return isinstance(x, (sparray, Wrapper)) or (theirs is not None and theirs.issparse(x))


def as_matrix(x: Matrix) -> sparray | Array:
    """`x` as one of Ferrule's arrays. Sparse entries keep their order."""
    if isinstance(x, (sparray, Array)):
        return x
    if isinstance(x, Wrapper):
        return x.array
    if not issparse(x):
        return xp.asarray(x)
    return FORMATS.get(getattr(x, "format", ""), csr_array)(x)


def as_dense(x: Matrix) -> Array:
    matrix = as_matrix(x)
    return matrix if isinstance(matrix, Array) else matrix.toarray()


class sparray:
    """What the sparse formats share. They are immutable, and their `data` may be traced."""

    __array_ufunc__ = None  # so that NumPy's arrays leave their operators to these
    __iter__ = None
    format: ClassVar[str]
    ndim = 2
    data: Array
    _pattern: Pattern

    def __init__(
        self,
        arg1: Matrix | tuple[object, ...],
        shape: Sequence[int] | None = None,
        dtype: DTypeLike | None = None,
        copy: bool = False,
    ) -> None:
        arg1 = arg1.array if isinstance(arg1, Wrapper) else arg1
        pattern, data = _entries(self.format, arg1, None if shape is None else as_shape(shape))
        if dtype is not None:
            data = data.astype(dtype)
        given = isinstance(arg1, tuple) and len(arg1) == 3
        if not given and getattr(arg1, "format", None) != self.format:
            pattern, data = self._arranged(pattern, data)
        self._pattern, self.data = pattern, data

    def __init_subclass__(cls) -> None:
        register_pytree_with_keys(
            cls,
            lambda a: ([(GetAttrKey("data"), a.data)], a._pattern),
            lambda pattern, leaves: cls._of(pattern, *leaves),
        )

    @classmethod
    def _of(cls, pattern: Pattern, data: Array) -> Self:
        new = object.__new__(cls)
        new._pattern, new.data = pattern, data
        return new

    @staticmethod
    def _arranged(pattern: Pattern, data: Array) -> tuple[Pattern, Array]:
        """Any entries, in the order of this format."""
        merged, places = pattern.merged()
        if places is None:
            return merged, data
        if len(merged) == len(pattern):
            return merged, xp.asarray(data)[..., np.argsort(places)]
        return merged, _scattered(data, places, len(merged))

    def _with(self, data: Array) -> Self:
        return self._of(self._pattern, data)

    @property
    def _values(self) -> Array:
        """`data`, for an operation on one matrix."""
        if xp.shape(self.data) != (self.nnz,):
            raise ShapeError(
                located(
                    f"this sparse array has {self.nnz} entries, but data of shape "
                    f"{xp.shape(self.data)}. If it is a batch, map over it with vmap."
                )
            )
        return xp.asarray(self.data)

    @property
    def shape(self) -> tuple[int, int]:
        return self._pattern.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.data.dtype

    @property
    def nnz(self) -> int:
        """The number of stored entries, of which some may be zero."""
        return len(self._pattern)

    def __repr__(self) -> str:
        data = getattr(self.data, "type", self.data)
        return f"<{type(self).__name__} of shape {self.shape}, with data {data}>"

    def __bool__(self) -> bool:
        raise ValueError(located("a sparse array is neither true nor false. Test its data."))

    # --- Conversion

    def tocsr(self) -> csr_array:
        return csr_array(self)

    def tocsc(self) -> csc_array:
        return csc_array(self)

    def tocoo(self) -> coo_array:
        return coo_array(self)

    def asformat(self, format: str | None) -> sparray:
        if format is not None and format not in FORMATS:
            raise ValueError(located(f'there is no format {format!r}. Use "csr", "csc" or "coo".'))
        return self if format is None else FORMATS[format](self)

    def toarray(self) -> Array:
        """The dense array; for a batch that `vmap` returned, a stack of them."""
        flat = _scattered(self.data, self._pattern.positions, self.shape[0] * self.shape[1])
        return flat.reshape(*flat.shape[:-1], *self.shape)

    todense = toarray

    def to_scipy(self) -> scipy.sparse.sparray:
        """SciPy's array with a copy of these entries, which must not be traced."""
        return self._pattern.filled(np.asarray(self._values)).copy().asformat(self.format)

    def astype(self, dtype: DTypeLike) -> Self:
        return self._with(self.data.astype(dtype))

    def copy(self) -> Self:
        return self._with(self.data)

    def transpose(self) -> sparray:
        flipped = {"csr": csc_array, "csc": csr_array, "coo": coo_array}[self.format]
        return flipped._of(self._pattern.transposed, self.data)

    @property
    def T(self) -> sparray:
        return self.transpose()

    def conj(self) -> Self:
        return self._with(xp.conj(self.data))

    conjugate = conj

    @property
    def real(self) -> Self:
        return self._with(xp.real(self.data))

    @property
    def imag(self) -> Self:
        return self._with(xp.imag(self.data))

    # --- Parts and sums

    def __getitem__(self, index: object) -> sparray | Array:
        """The entries at an index that is not traced. A result that is no matrix is dense."""
        pattern, data = sparray._arranged(self._pattern, self._values)
        parts = index if isinstance(index, tuple) else (index,)
        plain = tuple(
            as_indices("an index", i, "biu")[()] if isinstance(i, Array) else i for i in parts
        )
        # SciPy indexes a matrix of the entries' numbers, from 1, which tells which data to gather.
        numbered = pattern.filled(np.arange(1, len(pattern) + 1)).copy()
        picked = numbered[plain if len(plain) > 1 else plain[0]]
        if issparse(picked) and picked.ndim == 2:
            numbers = csr_array(picked)
            return numbers._with(data[np.asarray(numbers.data) - 1]).asformat(self.format)
        padded = xp.concatenate([xp.zeros(1, data.dtype), data])
        return padded[picked.toarray() if issparse(picked) else picked]

    def diagonal(self, k: int = 0) -> Array:
        (height, width), rows, columns = self.shape, self._pattern.rows, self._pattern.columns
        on = np.flatnonzero(columns - rows == operator.index(k))
        length = max(min(height + min(k, 0), width - max(k, 0)), 0)
        return _scattered(self._values[on], np.minimum(rows, columns)[on], length)

    def trace(self, offset: int = 0) -> Array:
        return self.diagonal(offset).sum()

    def sum(self, axis: int | None = None) -> Array:
        if axis is None:
            return self._values.sum()
        if axis not in (0, 1, -1, -2):
            raise ValueError(located(f"a sparse array has no axis {axis!r}. Give 0, 1 or None."))
        lines = self._pattern if axis % 2 else self._pattern.transposed
        return product(lines, self._values, xp.ones(lines.shape[1], self._values[:0].sum().dtype))

    def mean(self, axis: int | None = None) -> Array:
        return self.sum(axis) / (math.prod(self.shape) if axis is None else self.shape[axis])

    # --- Arithmetic

    def __neg__(self) -> Self:
        return self._with(-self.data)

    def __abs__(self) -> Self:
        pattern, data = self._distinct()
        return self._of(pattern, abs(data))

    def __pow__(self, exponent: float) -> Self:
        if not isinstance(exponent, (int, float, np.number)) or not exponent > 0:
            raise ValueError(
                located("only a positive number as the exponent keeps zeros. Use toarray().")
            )
        pattern, data = self._distinct()
        return self._of(pattern, data**exponent)

    power = __pow__

    def _distinct(self) -> tuple[Pattern, Array]:
        """With repeats added up, as an operation that is not linear needs them."""
        kind = csc_array if self.format == "csc" else csr_array
        return kind._arranged(self._pattern, self._values)

    def __add__(self, other: Matrix) -> sparray | Array:
        if isinstance(other, (int, float)) and other == 0:  # as `sum` of a list starts
            return self
        if isinstance(other := as_matrix(other), Array):
            if not other.ndim:
                raise TypeError(
                    located("adding a number fills a sparse array. Use toarray(), or eye_array.")
                )
            return self.toarray() + other
        other = self._alike("added", other)
        mine, theirs = self._pattern, other._pattern
        if mine is theirs:
            return self._with(self._values + other._values)
        rows, columns = np.r_[mine.rows, theirs.rows], np.r_[mine.columns, theirs.columns]
        data = xp.concatenate([self._values, other._values])
        both = coo_array._of(Pattern(self.shape, rows, columns), data)
        return both.tocsc() if self.format == "csc" else both.tocsr()

    def __radd__(self, other: Matrix) -> sparray | Array:
        return _of_kind(other, self + other)

    def __sub__(self, other: Matrix) -> sparray | Array:
        return self + -as_matrix(other)

    def __rsub__(self, other: Matrix) -> sparray | Array:
        return _of_kind(other, -self + other)

    def _alike(self, done: str, other: sparray) -> sparray:
        if other.shape != self.shape:
            raise ShapeError(
                located(
                    f"sparse arrays of shapes {self.shape} and {other.shape} cannot be {done}. "
                    "Give them one shape."
                )
            )
        return other

    def _at_entries(self, other: ArrayLike) -> ArrayLike:
        """What a dense array that broadcasts to this shape has at each entry."""
        if not xp.ndim(other):
            return other
        dense = xp.atleast_2d(other)
        if dense.ndim > 2 or any(
            n not in (1, m) for n, m in zip(dense.shape, self.shape, strict=True)
        ):
            raise ShapeError(
                located(
                    f"an array of shape {xp.shape(other)} does not broadcast to the sparse shape "
                    f"{self.shape}. For a matrix product, use @."
                )
            )
        places = zip((self._pattern.rows, self._pattern.columns), dense.shape, strict=True)
        return dense[tuple(0 if size == 1 else i.astype(np.int64) for i, size in places)]

    def __mul__(self, other: Matrix) -> sparray:
        """Element by element, as for SciPy's sparse arrays."""
        if isinstance(other, (int, float, complex)):
            return self._with(self._values * other)
        if isinstance(other := as_matrix(other), Array):
            return self._with(self._values * self._at_entries(other))
        (mine, a), (theirs, b) = (
            sparray._arranged(x._pattern, x._values)
            for x in (self, self._alike("multiplied element by element", other))
        )
        _, i, j = np.intersect1d(mine.positions, theirs.positions, True, return_indices=True)
        return csr_array._of(Pattern(self.shape, mine.rows[i], mine.columns[i]), a[i] * b[j])

    multiply = __mul__

    def __rmul__(self, other: Matrix) -> sparray | Array:
        return self.__rmatmul__(other) if is_scipy_matrix(other) else self * other

    def __truediv__(self, other: ArrayLike) -> Self:
        if issparse(other):
            raise TypeError(located("dividing by a sparse array divides by zeros. Use toarray()."))
        return self._with(self._values / self._at_entries(other))

    def __matmul__(self, other: Matrix) -> sparray | Array:
        x = as_matrix(other)
        _require_product(self.shape, x.shape)
        if isinstance(x, Array):
            return product(self._pattern, self._values, x)
        # Each entry on the left meets those of one row on the right.
        left, right = self._pattern, x.tocsr()
        counts = np.diff(right.indptr)[left.columns]
        i = np.repeat(np.arange(len(left)), counts)
        j = np.arange(len(i)) + (right.indptr[left.columns] - np.cumsum(counts) + counts)[i]
        pattern = Pattern((self.shape[0], x.shape[1]), left.rows[i], right.indices[j])
        return coo_array._of(pattern, self._values[i] * right._values[j]).tocsr()

    dot = __matmul__

    def __rmatmul__(self, other: Matrix) -> sparray | Array:
        if isinstance(x := as_matrix(other), sparray):
            return _of_kind(other, x @ self)
        _require_product(x.shape, self.shape)
        y = product(self._pattern.transposed, self._values, x if x.ndim == 1 else x.mT)
        return y if x.ndim == 1 else y.mT

    def __eq__(self, other: object) -> bool:
        raise TypeError(located("sparse arrays cannot be compared. Compare their toarray()."))

    __hash__ = object.__hash__


class csr_array(sparray):
    """A sparse matrix stored row by row, whose values may be traced.

    Give `(data, indices, indptr)`, `(data, (rows, columns))`, a sparse or dense matrix, or a shape.
    """

    format = "csr"

    @property
    def indices(self) -> np.ndarray:
        return self._pattern.columns

    @property
    def indptr(self) -> np.ndarray:
        return self._pattern.compressed.indptr


class csc_array(sparray):
    """As `csr_array`, column by column. The transpose of a `csr_array` is one."""

    format = "csc"

    @staticmethod
    def _arranged(pattern: Pattern, data: Array) -> tuple[Pattern, Array]:
        flipped, data = sparray._arranged(pattern.transposed, data)
        return flipped.transposed, data

    @property
    def indices(self) -> np.ndarray:
        return self._pattern.rows

    @property
    def indptr(self) -> np.ndarray:
        return self._pattern.transposed.compressed.indptr


class coo_array(sparray):
    """A sparse matrix as a list of entries, in any order, whose values may be traced.

    Give `(data, (rows, columns))`, a sparse or dense matrix, or a shape. Repeated entries add up.
    """

    format = "coo"

    @staticmethod
    def _arranged(pattern: Pattern, data: Array) -> tuple[Pattern, Array]:
        return pattern, data

    @property
    def row(self) -> np.ndarray:
        return self._pattern.rows

    @property
    def col(self) -> np.ndarray:
        return self._pattern.columns

    @property
    def coords(self) -> tuple[np.ndarray, np.ndarray]:
        return self.row, self.col


FORMATS: dict[str, type[sparray]] = {"csr": csr_array, "csc": csc_array, "coo": coo_array}


def _scattered(data: Array, places: np.ndarray, length: int) -> Array:
    zeros = xp.zeros((*data.shape[:-1], length), data.dtype)
    return zeros.at[..., places.astype(np.int64)].add(data)


def _require_product(left: Sequence[object], right: Sequence[object]) -> None:
    if not left or not right or left[-1] != right[-min(len(right), 2)]:
        raise ShapeError(
            located(
                f"arrays of shapes {left} and {right} cannot be multiplied with @. The columns of "
                "the first must be as many as the rows of the second. To scale, use *."
            )
        )


def _entries(format: str, given: Any, shape: tuple[int, int] | None) -> tuple[Pattern, Array]:
    if isinstance(given, tuple):
        return listed_entries(format, given, shape)
    if not issparse(given):
        given = xp.asarray(given)
    if given.ndim != 2 or shape not in (None, given.shape):
        raise ShapeError(
            located(
                f"an array of shape {given.shape} cannot become a sparse one of "
                f"{f'shape {shape}' if shape else 'two axes'}. Reshape it first."
            )
        )
    if isinstance(given, sparray):
        return given._pattern, given.data
    if isinstance(given, Array):
        values = known(given)  # a traced element may be anything, so all are kept
        rows, columns = np.nonzero(np.ones(as_shape(given.shape)) if values is None else values)
        return Pattern(as_shape(given.shape), rows, columns), given[rows, columns]
    if given.format == "coo":
        return listed_entries("coo", (given.data, (given.row, given.col)), given.shape)
    given = given if given.format == "csc" else given.tocsr()
    return listed_entries(given.format, (given.data, given.indices, given.indptr), given.shape)
