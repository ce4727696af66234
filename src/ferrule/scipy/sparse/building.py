"""Sparse arrays made from diagonals and from blocks. They are CSR unless `format` names another."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

import ferrule.numpy as xp
from ferrule import Array
from ferrule.errors import ShapeError, located
from ferrule.scipy.sparse.arrays import Matrix, coo_array, sparray
from ferrule.scipy.sparse.entries import as_shape
from ferrule.typing import ArrayLike

# The values of some entries, their rows and their columns.
_Entries = tuple[Array, np.ndarray, np.ndarray]


def _assembled(parts: Sequence[_Entries], shape: Sequence[int], format: str | None) -> sparray:
    if not parts:
        return coo_array(tuple(shape)).asformat(format or "csr")
    data, rows, columns = zip(*parts, strict=True)
    entries = xp.concatenate(data), (np.concatenate(rows), np.concatenate(columns))
    return coo_array(entries, shape).asformat(format or "csr")


def diags_array(
    diagonals: ArrayLike,
    /,
    *,
    offsets: int | Sequence[int] = 0,
    shape: Sequence[int] | None = None,
    format: str | None = None,
    dtype: DTypeLike | None = None,
) -> sparray:
    """The array with these `diagonals`, at `offsets` above the main one. A number fills its own.

    Integers become floats unless `dtype` is given.
    """
    if not np.ndim(offsets):
        given, shifts = [diagonals], np.array([offsets])
    else:
        given, shifts = list(diagonals), np.asarray(offsets)  # type: ignore[arg-type]
    lines = [xp.atleast_1d(each) for each in given]
    is_listed = shifts.shape == (len(lines),) and shifts.dtype.kind in "iu"
    if not is_listed or len(set(shifts)) < len(lines) or any(x.ndim > 1 for x in lines):
        raise ValueError(
            located(
                f"diags_array cannot take diagonals of shapes {[x.shape for x in lines]} at the "
                f"offsets {offsets}. Give one vector or number for each distinct integer offset."
            )
        )
    if dtype is None:
        pairs = zip(given, lines, strict=True)
        dtype = xp.result_type(*(x if isinstance(x, int | float) else y for x, y in pairs), 1.0)
    height, width = as_shape([len(lines[0]) + abs(shifts[0])] * 2 if shape is None else shape)
    parts = []
    for line, k in zip(lines, shifts.tolist(), strict=True):
        length = min(height + min(k, 0), width - max(k, 0))
        if length < 0 or (len(line) != 1 and len(line) < length):
            raise ShapeError(
                located(
                    f"a diagonal of length {len(line)} does not fit offset {k} of the shape "
                    f"{height, width}. Check its length, or give shape=."
                )
            )
        values, steps = xp.broadcast_to(line[:length], (length,)), np.arange(length)
        parts.append((values.astype(dtype), steps - min(k, 0), steps + max(k, 0)))
    return _assembled(parts, (height, width), format)


def eye_array(
    m: int, n: int | None = None, *, k: int = 0, dtype: DTypeLike = float, format: str | None = None
) -> sparray:
    """An array of `m` rows and `n` columns, with ones on the diagonal `k`."""
    shape = m, m if n is None else n
    return diags_array(1, offsets=k, shape=shape, format=format, dtype=dtype)


def kron(A: Matrix, B: Matrix, format: str | None = None) -> sparray:
    """The Kronecker product, in which each entry of `A` multiplies a copy of `B`."""
    a, b = coo_array(A), coo_array(B)
    rows, columns = (
        np.add.outer(outer.astype(np.int64) * size, inner).ravel()
        for outer, inner, size in zip(a.coords, b.coords, b.shape, strict=True)
    )
    shape = a.shape[0] * b.shape[0], a.shape[1] * b.shape[1]
    return _assembled([(xp.outer(a.data, b.data).ravel(), rows, columns)], shape, format)


def kronsum(A: Matrix, B: Matrix, format: str | None = None) -> sparray:
    """`kron(I, A) + kron(B, I)`, for square `A` and `B`."""
    a, b = coo_array(A), coo_array(B)
    if a.shape[0] != a.shape[1] or b.shape[0] != b.shape[1]:
        raise ShapeError(located(f"kronsum has shapes {a.shape} and {b.shape}. Give square ones."))
    ones = [eye_array(x.shape[0], dtype=x.dtype) for x in (a, b)]
    return coo_array(kron(ones[1], a) + kron(b, ones[0])).asformat(format or "csr")


def hstack(blocks: Sequence[Matrix], format: str | None = None) -> sparray:
    """The matrices side by side."""
    return block_array([blocks], format=format)


def vstack(blocks: Sequence[Matrix], format: str | None = None) -> sparray:
    """The matrices one below another."""
    return block_array([[block] for block in blocks], format=format)


def block_array(blocks: Sequence[Sequence[Matrix | None]], *, format: str | None = None) -> sparray:
    """The array made of a grid of matrices, in which None stands for zeros."""
    if len({len(row) for row in blocks}) != 1:
        raise ShapeError(located("block_array needs rows of equally many blocks. Pad with None."))
    grid = {
        (i, j): coo_array(block)
        for i, row in enumerate(blocks)
        for j, block in enumerate(row)
        if block is not None
    }
    starts = []
    for axis, count in enumerate([len(blocks), len(blocks[0])]):
        sizes = [{a.shape[axis] for at, a in grid.items() if at[axis] == n} for n in range(count)]
        if any(len(each) > 1 for each in sizes):
            raise ShapeError(
                located(
                    f"block_array has blocks of different sizes in one {('row', 'column')[axis]}: "
                    f"{max(sizes, key=len)}. Make them agree."
                )
            )
        starts.append(np.cumsum([0, *(max(each, default=0) for each in sizes)]))
    parts = [(a.data, a.row + starts[0][i], a.col + starts[1][j]) for (i, j), a in grid.items()]
    return _assembled(parts, (starts[0][-1], starts[1][-1]), format)
