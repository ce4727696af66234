"""Banded systems, by elimination with row exchanges in a window that slides down the band."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence

import numpy as np

import ferrule.numpy as xp
from ferrule import Array, lax, linear_transpose
from ferrule.errors import ShapeError, located, require
from ferrule.extend import jit_solver
from ferrule.typing import ArrayLike


def solve_banded(
    l_and_u: Sequence[int],
    ab: ArrayLike,
    b: ArrayLike,
    overwrite_ab: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Array:
    """The `x` for which `a @ x = b`, where `ab[u + i - j, j]` is `a[i, j]`.

    `a` has `l` diagonals below the main one and `u` above. The corners of `ab` are not read. A
    singular matrix raises LinAlgError.
    """
    lower, upper = map(operator.index, l_and_u)
    ab, b = xp.asarray(ab), xp.asarray(b)
    rank = min(b.ndim, 2)
    if min(lower, upper) < 0 or not rank or ab.shape[-2:] != (lower + upper + 1, b.shape[-rank]):
        raise ShapeError(
            located(
                f"solve_banded cannot take (l, u) = {lower, upper} with ab of shape {ab.shape} and "
                f"b of shape {b.shape}. Give (l + u + 1, n), and (n,) or (n, k)."
            )
        )
    dtype = xp.result_type(ab, b, np.float32)
    ab, columns = ab.astype(dtype), (b if rank == 2 else b[:, None]).astype(dtype)
    if lower == upper == 1:
        ab = ab[(None,) * (columns.ndim - ab.ndim)]
        columns = columns[(None,) * (ab.ndim - columns.ndim)]
        below, above = xp.roll(ab[..., 2, :], 1, -1), xp.roll(ab[..., 0, :], -1, -1)
        x = lax.linalg.tridiagonal_solve(below, ab[..., 1, :], above, columns)
    else:
        x = _solve_each(ab, columns, lower=lower)
    return x if rank == 2 else x[..., 0]


@jit_solver
def _solve_each(ab: Array, b: Array, *, lower: int) -> Array:
    solve = functools.partial(_solve, lower=lower)
    return xp.vectorize(solve, signature="(w,n),(n,k)->(n,k)")(ab, b)


def _solve(ab: Array, b: Array, *, lower: int) -> Array:
    width, n = ab.shape
    # Row `i` of `band` has the columns from `i - lower` on.
    steps = xp.arange(width)
    columns = xp.arange(n)[:, None] + (steps - lower)
    inside, columns = (columns >= 0) & (columns < n), xp.clip(columns, 0, n - 1)
    band = xp.where(inside, ab[width - 1 - steps, columns], 0)
    solve = _factorised(lax.stop_gradient(band), lower)
    return lax.custom_linear_solve(
        lambda x: (band[..., None] * x[columns]).sum(1),
        b,
        lambda _, y: solve(y),
        lambda _, y: linear_transpose(solve, y)(y)[0],
        rtol=np.inf,
    )


def _factorised(band: Array, lower: int) -> Callable[[Array], Array]:
    """The solve with this matrix.

    Rows of the identity go before it and zeros after it, so that every step is alike.
    """
    width = band.shape[1]

    def exchanged(window: Array, new: Array, pivot: Array) -> tuple[Array, Array]:
        """The pivot's row, and the others with the first in its place."""
        rows = xp.concatenate([window, new[None]])
        is_pivot = xp.arange(1, lower + 1)[:, None] == pivot
        return rows.at[pivot].get(mode="clip"), xp.where(is_pivot, rows[0], rows[1:])

    def eliminate(window: Array, new: Array) -> tuple[Array, tuple[Array, Array, Array]]:
        pivot = xp.argmax(abs(xp.append(window[:, 0], new[0])))
        top, rest = exchanged(window, new, pivot)
        factors = rest[:, :1] / top[0]
        return xp.pad(rest[:, 1:] - factors * top[1:], ((0, 0), (0, 1))), (pivot, factors, top)

    def forwards(window: Array, step: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        top, rest = exchanged(window, *step[:2])
        return rest - step[2] * top, top

    def backwards(later: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        row, y = step
        x = (y - (row[1:, None] * later).sum(0)) / row[0]
        return xp.concatenate([x[None], later])[:-1], x

    after = (0, lower), (0, 0)
    start = xp.eye(lower, width, dtype=band.dtype)
    _, steps = lax.scan(eliminate, start, xp.pad(band, after))
    pivots, factors, rows = steps
    rows = require(
        rows[lower:],
        rows[:, 0] != 0,
        "solve_banded was given a singular matrix. Check its diagonals and its boundary rows.",
        np.linalg.LinAlgError,
    )

    def solve(b: Array) -> Array:
        before, beyond = (xp.zeros((n, b.shape[1]), b.dtype) for n in (lower, width - 1))
        _, y = lax.scan(forwards, before, (xp.pad(b, after), pivots, factors))
        return lax.scan(backwards, beyond, (rows, y[lower:]), reverse=True)[1]

    return solve
