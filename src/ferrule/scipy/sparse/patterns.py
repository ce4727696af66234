"""Where a sparse array has entries. That is known when a function is traced; only values vary."""

from __future__ import annotations

import functools
import hashlib
import weakref
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class Compressed(NamedTuple):
    """Entries row by row, as CSR has them. `order` sorts them so, and is None if they are."""

    indices: np.ndarray
    indptr: np.ndarray
    order: np.ndarray | None


class Pattern:
    """Entry `k` is at `rows[k]` and `columns[k]`. Entries come in any order, and repeats add up.

    Equal patterns are one object, so `jit` and loops compare them at no cost.
    """

    shape: tuple[int, int]
    rows: np.ndarray
    columns: np.ndarray

    def __new__(cls, shape: tuple[int, int], rows: np.ndarray, columns: np.ndarray) -> Pattern:
        dtype = np.int32 if max(*shape, len(rows)) < 2**31 else np.int64
        both = _frozen(np.array([rows, columns], dtype))
        new = super().__new__(cls)
        new.shape, (new.rows, new.columns) = shape, both
        return _patterns.setdefault((shape, hashlib.sha256(both.ravel().data).digest()), new)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Pattern, (self.shape, self.rows, self.columns)

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"<{len(self)} entries in {self.shape[0]} x {self.shape[1]}>"

    @functools.cached_property
    def transposed(self) -> Pattern:
        return Pattern((self.shape[1], self.shape[0]), self.columns, self.rows)

    @functools.cached_property
    def compressed(self) -> Compressed:
        indptr = np.zeros(self.shape[0] + 1, self.rows.dtype)
        np.cumsum(np.bincount(self.rows, minlength=self.shape[0]), out=indptr[1:])
        if (self.rows[:-1] <= self.rows[1:]).all():
            return Compressed(self.columns, _frozen(indptr), None)
        order = np.argsort(self.rows, kind="stable").astype(indptr.dtype)
        return Compressed(*map(_frozen, (self.columns[order], indptr, order)))

    @property
    def positions(self) -> np.ndarray:
        """Where each entry is in the flattened dense array."""
        return self.rows.astype(np.int64) * self.shape[1] + self.columns

    def merged(self) -> tuple[Pattern, np.ndarray | None]:
        """The sorted pattern without repeats; and, if it is another, each entry's place in it."""
        return (self, None) if self._merged is None else self._merged

    @functools.cached_property
    def _merged(self) -> tuple[Pattern, np.ndarray] | None:
        positions = self.positions
        if (positions[:-1] < positions[1:]).all():
            return None
        distinct, places = np.unique(positions, return_inverse=True)
        return Pattern(self.shape, *np.divmod(distinct, self.shape[1])), places

    def filled(self, data: np.ndarray) -> csr_array:
        """SciPy's array with these values. It shares the pattern's memory, which is read-only."""
        from scipy import sparse

        indices, indptr, order = self.compressed
        return sparse.csr_array(
            (data if order is None else data[order], indices, indptr), self.shape
        )


_patterns: weakref.WeakValueDictionary[object, Pattern] = weakref.WeakValueDictionary()


def _frozen(x: np.ndarray) -> np.ndarray:
    """A copy that nothing can change, and so that `jit` need not compare at each call."""
    return np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)


def expanded(indptr: np.ndarray) -> np.ndarray:
    """The row of each entry of a CSR array."""
    return np.repeat(np.arange(len(indptr) - 1), np.diff(indptr))
