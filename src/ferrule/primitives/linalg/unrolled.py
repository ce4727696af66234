"""Tiny factorisations and solves, written out entry by entry.

An entry is an array over the stack, and a pivot is chosen by `where`, so there are no loops and no
branches: the compiler keeps a matrix in registers and vectorises across the stack. Eager code
runs the same formulas on NumPy's arrays.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ferrule import primitives as prims
from ferrule.core.array import Array, HostArray
from ferrule.core.dims import Dim
from ferrule.core.trace import EAGER, active_trace
from ferrule.primitives.linalg import scaling, stacks
from ferrule.primitives.linalg.stacks import INT32

ALWAYS_UNROLLED = 4


def is_tiny(matrices: Array, columns: bool = True, limit: int = ALWAYS_UNROLLED) -> bool:
    """Whether to unroll over the rows of these matrices, and their `columns`."""
    sides = matrices.shape[-2:] if columns else matrices.shape[-2:-1]
    return all(not isinstance(side, Dim) and 0 < side <= limit for side in sides)


class _Library(NamedTuple):
    """What the formulas need besides operators."""

    where: Callable[..., Any]
    sqrt: Callable[..., Any]
    conj: Callable[..., Any]
    is_finite: Callable[..., Any]
    full: Callable[..., Any]
    convert: Callable[..., Any]
    stack: Callable[..., Any]
    unstack: Callable[..., Any]


def _numpy_where(condition: Any, x: Any, y: Any) -> Any:
    return np.where(condition, x, y) if condition.shape else x if condition else y


def _numpy_stack(parts: Sequence[Any], axis: int) -> np.ndarray:
    joined = np.array(parts)
    return joined if joined.ndim == -axis else np.moveaxis(joined, 0, axis)


def _numpy_unstack(x: np.ndarray, axis: int) -> list[Any]:
    return list(x if x.ndim == -axis else np.moveaxis(x, axis, 0))


def _where(condition: Array, x: Array, y: Array) -> Array:
    return prims.select(
        prims.broadcast_to(condition, x.shape) if condition.shape else condition, x, y
    )


def _stack(parts: Sequence[Array], axis: int) -> Array:
    shape, position = parts[0].shape, parts[0].ndim + 1 + axis
    widened = (*shape[:position], 1, *shape[position:])
    return prims.concatenate([prims.reshape(part, widened) for part in parts], position)


def _unstack(x: Array, axis: int) -> list[Array]:
    axis += x.ndim
    rest = x.shape[:axis] + x.shape[axis + 1 :]
    return [prims.reshape(prims.slice_axis(x, axis, i, 1), rest) for i in range(int(x.shape[axis]))]


_NUMPY = _Library(
    _numpy_where,
    np.sqrt,
    np.conj,
    np.isfinite,
    lambda shape, value, dtype: np.full(shape, value, dtype) if shape else dtype.type(value),
    lambda x, dtype: x.astype(dtype),
    _numpy_stack,
    _numpy_unstack,
)
_TRACED = _Library(
    _where,
    prims.sqrt,
    stacks.conjugated,
    stacks.is_finite,
    prims.full,
    prims.convert,
    _stack,
    _unstack,
)


def _formula(formula: Callable[..., list[Any]]) -> Callable[..., list[Array]]:
    def run(*operands: Array, **params: Any) -> list[Array]:
        if active_trace.get() is not EAGER:
            return formula(_TRACED, *operands, **params)
        with np.errstate(all="ignore"):
            results = formula(_NUMPY, *(x._concrete(formula.__name__) for x in operands), **params)
        return list(map(HostArray, results))

    return run


def _entries(xp: _Library, a: Any) -> list[list[Any]]:
    return [xp.unstack(row, -1) for row in xp.unstack(a, -2)]


def _matrix(xp: _Library, entries: list[list[Any]]) -> Any:
    return xp.stack([xp.stack(row, -1) for row in entries], -2)


def _matrix_or_nan(xp: _Library, entries: list[list[Any]], checks: list[Any]) -> Any:
    valid, dtype = functools.reduce(operator.and_, checks), entries[0][0].dtype
    nan = xp.full((), complex(math.nan, math.nan) if dtype.kind == "c" else math.nan, dtype)
    return _matrix(xp, [[xp.where(valid, x, nan) for x in row] for row in entries])


def pivot_size(x: Any) -> Any:
    """As LAPACK measures it."""
    return abs(x.real) + abs(x.imag) if x.dtype.kind == "c" else abs(x)


@_formula
def lu(xp: _Library, matrices: Any) -> list[Any]:
    """Gaussian elimination with partial pivoting: the packed factors, and the pivots."""
    a = _entries(xp, matrices)
    checks = [xp.is_finite(x) for row in a for x in row]
    pivots = _eliminate(xp, a)
    return [_matrix_or_nan(xp, a, checks), pivots]


def scaled_lu(matrices: Array) -> list[Array]:
    """As `lu` once the rows are scaled, and those scales, which make NaN of a bad row."""
    a = _entries(_TRACED, matrices)
    scales = list(map(scaling.row_scale, a))
    a = [[scaling.times(x, scale) for x in row] for row, scale in zip(a, scales, strict=True)]
    pivots = _eliminate(_TRACED, a)
    return [_matrix(_TRACED, a), pivots, _stack(scales, -1)]


def _eliminate(xp: _Library, a: list[list[Any]]) -> Any:
    """Replaces the entries by the factors, and gives the pivots."""
    height, width, batch, pivots = len(a), len(a[0]), a[0][0].shape, []
    for k in range(min(height, width)):
        pivot, largest = xp.full(batch, k, INT32), pivot_size(a[k][k])
        for i in range(k + 1, height):
            size = pivot_size(a[i][k])
            larger = size > largest
            pivot = xp.where(larger, xp.full(batch, i, INT32), pivot)
            largest = xp.where(larger, size, largest)
        pivots.append(pivot)
        old = a[k]
        for i in range(k + 1, height):
            chosen = pivot == i
            a[k] = [xp.where(chosen, x, y) for x, y in zip(a[i], a[k], strict=True)]
            a[i] = [xp.where(chosen, x, y) for x, y in zip(old, a[i], strict=True)]
        # Under a zero pivot there are only zeros, and nothing to eliminate.
        divisor = xp.where(largest != 0, a[k][k], xp.full((), 1, a[k][k].dtype))
        for i in range(k + 1, height):
            a[i][k] = a[i][k] / divisor
            for j in range(k + 1, width):
                a[i][j] = a[i][j] - a[i][k] * a[k][j]
    return xp.stack(pivots, -1)


def cholesky(matrices: Array) -> Array:
    return stacks.lower_part(_cholesky(matrices)[0])


@_formula
def _cholesky(xp: _Library, matrices: Any) -> list[Any]:
    a, checks = _entries(xp, matrices), []
    for k in range(len(a)):
        square = a[k][k].real
        checks += [square > 0, xp.is_finite(square)]
        root = xp.sqrt(square)
        a[k][k] = xp.convert(root, matrices.dtype)
        for i in range(k + 1, len(a)):
            a[i][k] = a[i][k] / root
            for j in range(k + 1, i + 1):
                a[i][j] = a[i][j] - a[i][k] * xp.conj(a[j][k])
    return [_matrix_or_nan(xp, a, checks)]


@_formula
def swap_rows(xp: _Library, pivots: Any, b: Any, *, undo: bool, onward: bool) -> list[Any]:
    rows, swaps = xp.unstack(b, -2), list(enumerate(xp.unstack(pivots[..., None], -2)))
    for k, pivot in reversed(swaps) if undo else swaps:
        old = rows[k]
        for i in [*range(0 if onward else k), *range(k + 1, len(rows))]:
            chosen = pivot == i
            rows[k], rows[i] = xp.where(chosen, rows[i], rows[k]), xp.where(chosen, old, rows[i])
    return [xp.stack(rows, -2)]


def triangular_solve(a: Array, b: Array, *, lower: bool, transpose: bool, unit: bool) -> Array:
    a = stacks.transposed(a) if transpose else a
    return _substitute(a, b, lower=lower != transpose, unit=unit)[0]


@_formula
def _substitute(xp: _Library, matrices: Any, b: Any, *, lower: bool, unit: bool) -> list[Any]:
    a = [xp.unstack(row, -2) for row in xp.unstack(matrices[..., None], -3)]
    x = xp.unstack(b, -2)
    order = range(len(x)) if lower else range(len(x))[::-1]
    for done, i in enumerate(order):
        for j in order[:done]:
            x[i] = x[i] - a[i][j] * x[j]
        if not unit:
            x[i] = x[i] / a[i][i]
    return [xp.stack(x, -2)]


@_formula
def cofactors(xp: _Library, matrices: Any) -> list[Any]:
    """By Laplace's expansion: a polynomial, and so smooth at singular matrices."""
    a = _entries(xp, matrices)

    @functools.cache
    def minor(rows: tuple[int, ...], columns: tuple[int, ...]) -> Any:
        if len(rows) <= 1:
            return a[rows[0]][columns[0]] if rows else xp.full(a[0][0].shape, 1, matrices.dtype)
        terms = [a[rows[0]][j] * minor(rows[1:], _without(columns, j)) for j in columns]
        return functools.reduce(lambda rest, term: term - rest, reversed(terms))

    every = tuple(range(len(a)))
    minors = [[minor(_without(every, i), _without(every, j)) for j in every] for i in every]
    signed = [[-minors[i][j] if (i + j) % 2 else minors[i][j] for j in every] for i in every]
    return [_matrix(xp, signed)]


def _without(numbers: tuple[int, ...], dropped: int) -> tuple[int, ...]:
    return tuple(n for n in numbers if n != dropped)
