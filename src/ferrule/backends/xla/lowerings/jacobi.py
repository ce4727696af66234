"""Hermitian eigenvalues and singular values by Jacobi's rotations, where no library serves.

Each round turns every column of the left half against its partner in the right half, all at once.
The columns then change seats as players do in a round robin, so that in one sweep each meets every
other and ends where it began. A vector may differ from LAPACK's by its sign or phase.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ferrule import primitives as prims
from ferrule.backends.xla.lowerings.factorising import column_norms, qr, rows_in_order, where
from ferrule.control import loops
from ferrule.core.array import Array
from ferrule.core.types import real_dtype
from ferrule.primitives.linalg import stacks
from ferrule.primitives.linalg.stacks import (
    adjoint,
    as_row,
    beside,
    columns,
    conjugated,
    transposed,
)

_MOST_SWEEPS = 60


def _halves(x: Array) -> tuple[Array, Array]:
    half = x.shape[-1] // 2
    return columns(x, 0, half), columns(x, half, half)


def _rotation(left: Array, right: Array, coupling: Array, needed: Array) -> tuple[Array, Array]:
    """The cosine and sine that make `[[left, coupling], [conj(coupling), right]]` diagonal."""
    size = prims.select(needed, abs(coupling), 1)
    cotangent = (right - left) / (2 * size)
    tangent = prims.copysign(1, cotangent) / (abs(cotangent) + prims.hypot(1, cotangent))
    tangent = prims.select(needed, tangent, 0)
    cosine = 1 / prims.sqrt(1 + tangent * tangent)
    return as_row(cosine), as_row(tangent * cosine * (coupling / size))


def _turned_and_reseated(x: Array, cosine: Array, sine: Array) -> Array:
    p, q = _halves(x)
    p, q = p * cosine - q * conjugated(sine), p * sine + q * cosine
    if p.shape[-1] == 1:
        return beside(p, q)
    return beside(p[..., :1], q[..., :1], p[..., 1:-1], q[..., 1:], p[..., -1:])


def _swept(a: Array, one_round: Callable[[Array], tuple[Any, ...]]) -> tuple[Array, Array, Array]:
    """`a` once no rotation is needed, the product of the rotations, and whether that came to pass.

    `one_round(a)` gives the new matrix, the rotation, and which pairs needed it.
    """
    *batch, _, n = a.shape

    def turn(state: Any, _: None) -> tuple[Any, None]:
        a, v, moved = state
        a, rotation, needed = one_round(a)
        return (a, _turned_and_reseated(v, *rotation), moved | needed.any(-1)), None

    def sweep(state: Any) -> Any:
        count, a, v, moved = state
        start = a, v, prims.zeros_like(moved)
        return count + 1, *loops.scan(turn, start, None, length=n - 1)[0]

    start = (
        0,
        a,
        stacks.identity((*batch, n, n), a.dtype),
        prims.full(tuple(batch), 1, np.dtype(bool)),
    )
    _, a, v, moved = loops.while_loop(lambda s: (s[0] < _MOST_SWEEPS) & s[3].any(), sweep, start)
    return a, v, ~moved


def _normalised(a: Array) -> tuple[Array, Array, Array]:
    """Which matrices are finite; each divided by its largest entry; and those entries."""
    finite, a = stacks.sanitized(a)
    largest = prims.reduce_max(abs(a), [a.ndim - 2, a.ndim - 1])
    largest = prims.select(largest > 0, largest, 1)[..., None]
    scale = as_row(largest)
    scaled = (
        prims.make_complex(a.real / scale, a.imag / scale) if a.dtype.kind == "c" else a / scale
    )
    return finite, scaled, largest


def _in_order(values: Array, keys: Array, *matrices: Array) -> list[Array]:
    """`values`, and the columns of each matrix, in the order of `keys`."""
    order = prims.argsort_p(keys, axis=keys.ndim - 1)
    moved = [transposed(rows_in_order(transposed(x), order)) for x in matrices]
    return [rows_in_order(values, order), *moved]


def _eigh(a: Array, *, vectors: bool, smooth: bool) -> list[Array]:
    n = a.shape[-1]
    if n == 0:
        return [prims.full(a.shape[:-1], 0, real_dtype(a.dtype)), a][: 1 + vectors]
    finite, a, scale = _normalised(stacks.hermitian_from_lower(a))
    even, eps = n + n % 2, float(np.finfo(a.dtype).eps)

    def one_round(a: Array) -> tuple[Any, ...]:
        left, right = _halves(stacks.diagonal_of(stacks.real_part(a)))
        coupling = stacks.diagonal_of(stacks.rows(_halves(a)[1], 0, even // 2))
        needed = abs(coupling) > 4 * eps * prims.maximum(prims.sqrt(abs(left * right)), 1 / 16)
        rotation = _rotation(left, right, coupling, needed)
        turned = _turned_and_reseated(adjoint(_turned_and_reseated(a, *rotation)), *rotation)
        return stacks.hermitian_part(turned), rotation, needed  # no rotation removes the other part

    a, v, settled = _swept(stacks.resized(a, even, even), one_round)
    w = stacks.diagonal_of(stacks.real_part(a))[..., :n]
    results = _in_order(w * scale, w, v[..., :n, :n])
    return [stacks.nan_unless(finite & settled, x) for x in results[: 1 + vectors]]


def _svd(a: Array, *, vectors: str, smooth: bool) -> list[Array]:
    *batch, m, n = a.shape
    if m < n:
        s, *sides = _svd(adjoint(a), vectors=vectors, smooth=smooth)
        return [s, *map(adjoint, reversed(sides))]
    if n == 0:
        s, u = (
            prims.full((*batch, 0), 0, real_dtype(a.dtype)),
            stacks.identity((*batch, m, m), a.dtype),
        )
        return [s] if vectors == "none" else [s, u if vectors == "complete" else a, u[..., :0, :0]]
    finite, a, scale = _normalised(a)
    eps = float(np.finfo(a.dtype).eps)

    def one_round(a: Array) -> tuple[Any, ...]:
        p, q = _halves(a)
        left, right = _halves(stacks.real_part(conjugated(a) * a).sum(-2))
        coupling = (conjugated(p) * q).sum(-2)
        skew = abs(coupling) > 2 * eps * m**0.5 * prims.sqrt(left) * prims.sqrt(right)
        needed = skew & (prims.minimum(left, right) > eps**4)  # a shorter column is only noise
        rotation = _rotation(left, right, coupling, needed)
        return _turned_and_reseated(a, *rotation), rotation, needed

    a, v, settled = _swept(stacks.resized(a, m, n + n % 2), one_round)
    lengths = column_norms(a)[..., 0, :n]
    s, a, v = _in_order(lengths * scale, -lengths, a[..., :n], v[..., :n, :n])
    results = [s]
    if vectors != "none":
        # Dividing the columns by their lengths would give no basis where some of those are 0.
        u, r = qr(a, complete=vectors == "complete", pivoting=False)
        flipped = as_row(stacks.diagonal_of(stacks.real_part(stacks.rows(r, 0, n))) < 0)
        results += [u, adjoint(where(flipped, -v, v))]
    return [stacks.nan_unless(finite & settled, x) for x in results]


LOWERINGS: dict[str, Callable[..., Any]] = {"eigh": _eigh, "svd": _svd}
