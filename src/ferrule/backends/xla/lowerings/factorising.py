"""LU, Cholesky and QR factorisations and their solves, for devices with no LAPACK or cuSOLVER.

They follow LAPACK's conventions, so pivots and signs are those of the CPU back end. Every step
works on whole matrices under a mask, since XLA's shapes cannot change from step to step.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ferrule import primitives as prims
from ferrule.backends.xla import syntax
from ferrule.backends.xla.builder import operation
from ferrule.control import loops
from ferrule.core import dims
from ferrule.core.array import Array
from ferrule.core.types import INDEX
from ferrule.primitives.linalg import stacks, unrolled
from ferrule.primitives.linalg.lu import scaled_lu, solve_from_factors
from ferrule.primitives.linalg.stacks import (
    INT32,
    adjoint,
    as_column,
    as_row,
    columns,
    rows,
    transposed,
)

# Unrolled code grows as the cube of the side, so larger matrices must come in numbers to repay it.
_UNROLLED_BY_COUNT = {0: unrolled.ALWAYS_UNROLLED, 1024: 6, 16384: 8}


def is_tiny(a: Array, columns: bool = True) -> bool:
    count = dims.product(a.shape[:-2])
    known = count if isinstance(count, int) else 0
    limit = max(side for least, side in _UNROLLED_BY_COUNT.items() if known >= least)
    return unrolled.is_tiny(a, columns, limit)


def where(condition: Array, x: Any, y: Any) -> Array:
    """`select` for operands that broadcast, at least one of which is an array."""
    arrays = [each for each in (condition, x, y) if isinstance(each, Array)]
    rank = max(each.ndim for each in arrays)
    shapes = [(1,) * (rank - each.ndim) + each.shape for each in arrays]
    shape = [next((n for n in sizes if n != 1), 1) for sizes in zip(*shapes, strict=True)]
    stretched = (
        prims.broadcast_to(v, shape) if isinstance(v, Array) else v for v in (condition, x, y)
    )
    return prims.select(*stretched)


def column_norms(x: Array) -> Array:
    """As a row. Scaling keeps the squares from overflowing or vanishing."""
    sizes = abs(x)
    largest = as_row(prims.reduce_max(sizes, [x.ndim - 2]))
    scaled = sizes / prims.select(largest > 0, largest, 1)
    return prims.select(largest > 0, largest, 0) * prims.sqrt(
        (scaled * scaled).sum(-2, keepdims=True)
    )


def _row_numbers(x: Array) -> Array:
    return as_column(prims.iota(x.shape[-2:-1]))


def _rows_exchanged(x: Array, k: Array, other: Array) -> Array:
    """`x` with row `k` and row `other` swapped; `other` has one number for each matrix."""
    is_other = _row_numbers(x) == other[..., None, None]
    found = where(is_other, x, 0).sum(-2, x.dtype, keepdims=True)
    return where(_row_numbers(x) == k, found, where(is_other, rows(x, k, 1), x))


# --- LU


def _lu(a: Array) -> list[Array]:
    steps, row = dims.minimum(*a.shape[-2:]), _row_numbers(a)
    finite, a = stacks.sanitized(a)
    column = prims.iota(a.shape[-1:])

    def eliminate(a: Array, k: Array) -> tuple[Array, Array]:
        sizes = where(row >= k, unrolled.pivot_size(columns(a, k, 1)), -1)
        pivot = prims.argmax_p(sizes[..., 0], axis=a.ndim - 2)
        a = _rows_exchanged(a, k, pivot)
        diagonal = rows(columns(a, k, 1), k, 1)
        multipliers = columns(a, k, 1) / prims.select(diagonal == 0, 1, diagonal)
        rest = where(column > k, a - multipliers * rows(a, k, 1), a)
        return where(row > k, where(column == k, multipliers, rest), a), prims.convert(pivot, INT32)

    factors, pivots = loops.scan(eliminate, a, prims.iota((steps,)))
    return [stacks.nan_unless(finite, factors), prims.moveaxis(pivots, 0, pivots.ndim - 1)]


def _swap_rows(pivots: Array, b: Array, *, undo: bool, onward: bool) -> Array:
    if pivots.shape[-1] == 0:
        return b
    if is_tiny(b, columns=False):
        return unrolled.swap_rows(pivots, b, undo=undo, onward=onward)[0]
    swaps = (
        prims.iota(pivots.shape[-1:]),
        prims.convert(prims.moveaxis(pivots, pivots.ndim - 1, 0), INDEX),
    )
    start = as_column(prims.iota(b.shape[:-1], b.ndim - 2))
    order, _ = loops.scan(
        lambda x, swap: (_rows_exchanged(x, *swap), None), start, swaps, reverse=undo
    )
    return rows_in_order(b, order[..., 0])


def rows_in_order(x: Array, order: Array) -> Array:
    return prims.gather(
        x, [*(prims.iota(order.shape, axis) for axis in range(order.ndim - 1)), order]
    )


# --- Triangles, for which StableHLO has operations


def _triangular_solve(a: Array, b: Array, *, lower: bool, transpose: bool, unit: bool) -> Array:
    if is_tiny(a):
        return unrolled.triangular_solve(a, b, lower=lower, transpose=transpose, unit=unit)
    return operation(
        "triangular_solve",
        [a, b],
        b.type,
        left_side=syntax.boolean(True),
        lower=syntax.boolean(lower),
        unit_diagonal=syntax.boolean(unit),
        transpose_a=syntax.enumerator("transpose", "TRANSPOSE" if transpose else "NO_TRANSPOSE"),
    )


def _cholesky(a: Array) -> Array:
    if is_tiny(a):
        return unrolled.cholesky(a)
    whole = stacks.hermitian_from_lower(a)
    factor = stacks.lower_part(operation("cholesky", [whole], a.type, lower=syntax.boolean(True)))
    positive = prims.reduce_min(stacks.diagonal_of(stacks.real_part(factor)) > 0, [a.ndim - 2])
    return stacks.lower_part(stacks.nan_unless(positive & stacks.sanitized(factor)[0], factor))


# --- QR, by Householder reflections


def _reflector(x: Array, k: Array) -> tuple[Array, Array]:
    """`v` and `tau` such that `(I - tau v v^H)^H` clears the column `x` below row `k`."""
    row, head = _row_numbers(x), rows(x, k, 1)
    tail = column_norms(where(row > k, x, 0))
    is_clear = (tail == 0) & (head == stacks.real_part(head))
    length = -prims.copysign(prims.hypot(abs(head), tail), stacks.real_part(head))
    v = where(
        row > k, x / prims.select(is_clear, 1, head - length), prims.convert(row == k, x.dtype)
    )
    return v, prims.select(is_clear, 0, (length - head) / length)


def _reflected(x: Array, v: Array, tau: Array) -> Array:
    return x - (tau * v) * (adjoint(v) @ x)


def qr(a: Array, *, complete: bool, pivoting: bool) -> list[Array]:
    *batch, m, n = a.shape
    steps = dims.minimum(m, n)
    inner = m if complete else steps
    finite, a = stacks.sanitized(a)
    q, order = stacks.identity((*batch, m, inner), a.dtype), prims.iota((*batch, n, 1), len(batch))

    def clear(state: tuple[Array, Array], k: Array) -> tuple[Any, Any]:
        a, order = state
        if pivoting:
            lengths = column_norms(where(_row_numbers(a) >= k, a, 0))[..., 0, :]
            longest = prims.argmax_p(where(prims.iota((n,)) >= k, lengths, -1), axis=len(batch))
            a = transposed(_rows_exchanged(transposed(a), k, longest))
            order = _rows_exchanged(order, k, longest)
        v, tau = _reflector(columns(a, k, 1), k)
        a = _reflected(a, v, stacks.conjugated(tau))
        return (a, order), (v, tau)

    if steps != 0:
        (a, order), reflectors = loops.scan(clear, (a, order), prims.iota((steps,)))
        q, _ = loops.scan(lambda q, each: (_reflected(q, *each), None), q, reflectors, reverse=True)
    r = rows(a, 0, inner)
    r = prims.select(stacks.on_diagonal(r.shape), prims.convert(stacks.real_part(r), r.dtype), r)
    factors = [stacks.nan_unless(finite, q), stacks.upper_part(stacks.nan_unless(finite, r))]
    return [*factors, prims.convert(order[..., 0], INT32)] if pivoting else factors


def _lu_of_any_shape(a: Array, *, scaled: bool = False) -> list[Array]:
    if is_tiny(a):
        return unrolled.scaled_lu(a) if scaled else unrolled.lu(a)
    if scaled:
        return scaled_lu(a)
    if 0 in a.shape[-2:]:
        return [a, prims.full((*a.shape[:-2], 0), 0, INT32)]
    return _lu(a)


LOWERINGS: dict[str, Callable[..., Any]] = {
    "lu": _lu_of_any_shape,
    "swap_rows": _swap_rows,
    "solve": functools.partial(solve_from_factors, lapack=False),
    "triangular_solve": _triangular_solve,
    "cholesky": _cholesky,
    "qr": qr,
}
