"""The singular value decomposition. As for `eigh`, `smooth` leaves its tangents unmarked."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from ferrule import primitives as prims
from ferrule.core import dims
from ferrule.core.array import Array
from ferrule.core.primitive import Operands, Tangents
from ferrule.core.types import BOOL, INDEX, ShapedArray, real_dtype
from ferrule.primitives.linalg import small, stacks, ties
from ferrule.primitives.linalg.qr import qr
from ferrule.primitives.linalg.resolvent import Frame, Problem, resolvent
from ferrule.primitives.linalg.routines import (
    STATUS,
    Updated,
    call,
    result,
    scratch,
    stride,
    within_32_bits,
    workspace,
)
from ferrule.primitives.linalg.stacks import (
    INT32,
    above,
    adjoint,
    as_row,
    columns,
    conjugated,
    rows,
    transposed,
)

Vectors: TypeAlias = Literal["none", "reduced", "complete"]


def _svd_types(a: ShapedArray, *, vectors: Vectors, smooth: bool) -> list[ShapedArray]:
    *batch, m, n = a.shape
    k = dims.minimum(m, n)
    shapes = {"none": [], "reduced": [(m, k), (k, n)], "complete": [(m, m), (n, n)]}[vectors]
    values = ShapedArray((*batch, k), real_dtype(a.dtype))
    return [values, *(ShapedArray((*batch, *shape), a.dtype) for shape in shapes)]


svd_p = stacks.stack_primitive("svd", _svd_types, multiple_results=True)


def svd(a: Array, complete: bool = False) -> tuple[Array, Array, Array]:
    """`u`, `s` and `vh`, with `s` falling."""
    s, u, vh = svd_p(a, vectors="complete" if complete else "reduced", smooth=False)
    return u, s, vh


def singular_values(a: Array) -> Array:
    return svd_p(a, vectors="none", smooth=False)[0]


@svd_p.def_lowering
def _svd(a: Array, *, vectors: Vectors, smooth: bool) -> list[Array]:
    (*batch, m, n), dtype, real = a.shape, a.dtype, real_dtype(a.dtype)
    k = dims.minimum(m, n)
    if small.suits("svd", a):
        return _small_svd(a, vectors)
    finite, a = stacks.sanitized(a)
    outputs: tuple[Any, ...]
    if vectors == "complete":  # LAPACK leaves these as they are if the matrix is empty.
        u, vh = (Updated(stacks.identity((*batch, side, side), dtype)) for side in (m, n))
        job, outputs = "A", (u, stride(m), vh, stride(n))
    elif vectors == "reduced":
        job, outputs = "S", (result(dtype, k, m), stride(m), result(dtype, n, k), stride(k))
    else:
        job, outputs = "N", (scratch(dtype, 1), 1, scratch(dtype, 1), 1)
    work = [workspace(dtype), scratch(INT32, 8 * k)]
    if dtype != real:  # No less than the manual asks for, whichever side is longer.
        work.insert(1, scratch(real, 7 * k if job == "N" else k * (5 * k + 2 * (m + n) + 7)))
    needed = m if job == "N" else (4 if dtype == real else 5) * k * k + 7 * k + dims.maximum(m, n)
    problem = job, within_32_bits(m, "gesdd", needed), n, Updated(transposed(a)), stride(m)
    _, s, *sides, status = call("gesdd", a, *problem, result(real, k), *outputs, *work, STATUS)
    return stacks.nan_on_failure(finite, status, [s, *map(transposed, sides)])


def _small_svd(a: Array, vectors: Vectors) -> list[Array]:
    """A tall matrix has the singular values of the triangle of its QR factorisation."""
    m, n = a.shape[-2:]
    if m == n:
        return small.call("svd", [a], _svd_types(a.type, vectors=vectors, smooth=False), n)
    if m < n:
        s, *sides = _small_svd(transposed(a), vectors)
        return [s, *map(transposed, reversed(sides))]
    q, r = qr(a, complete=vectors == "complete")
    s, *sides = _small_svd(rows(r, 0, n), vectors)
    if sides:
        u = columns(q, 0, n) @ sides[0]
        sides[0] = stacks.beside(u, columns(q, n, m - n)) if vectors == "complete" else u
    return [s, *sides]


# --- Derivatives. With `u` above `v`, the vectors are eigenvectors of `[[0, a], [a^H, 0]]`; those
# of `-s` have `u` above `-v`, and the longer side has more, of 0.


def _halves(a: Array, x: Array) -> tuple[Array, Array]:
    m, n = a.shape[-2:]
    return rows(x, 0, m), rows(x, m, n)


def _times(a: Array, x: Array) -> Array:
    top, bottom = _halves(a, x)
    return above(a @ bottom, adjoint(a) @ top)


def _components(frame: Frame, x: Array) -> tuple[Array, Array]:
    """Those that turn `u` and `v` together, and those that turn them apart."""
    pairs = zip(_halves(frame.a, frame.dual), _halves(frame.a, x), strict=True)
    top, bottom = (transposed(dual) @ half for dual, half in pairs)
    return top + bottom, top - bottom


def _inside(frame: Frame, x: Array) -> Array:
    """It includes what would stretch `u` and shrink `v`, so that both stay orthonormal."""
    together, apart = (prims.select(frame.same, part, 0) for part in _components(frame, x))
    (u, v), apart = _halves(frame.a, frame.v), stacks.hermitian_part(apart)
    return above(u @ (together + apart), v @ (together - apart))


def _by_singular_vectors(frame: Frame, c: Array) -> Array:
    def reciprocal(x: Array) -> Array:
        return prims.select(x == 0, 0, 1 / x)

    s, (plus, minus) = as_row(frame.w), _components(frame, c)
    together = plus * frame.reciprocal_gaps()
    apart = prims.select(frame.same, (minus - adjoint(minus)) * 0.5, minus)
    apart = apart * reciprocal(s + transposed(s))

    def moved(basis: Array, given: Array, turn: Array, spanned: Array) -> Array:
        if basis.shape[-2] == basis.shape[-1]:
            return basis @ turn
        return basis @ turn + (given - basis @ spanned) * reciprocal(s)

    sides = _halves(frame.a, frame.v), _halves(frame.a, c)
    turns, spans = (together + apart, together - apart), (plus + minus, plus - minus)
    return above(*map(moved, *sides, turns, spans))


_SINGULAR = Problem(_by_singular_vectors, _times, conjugated, _inside)


def _on_the_short_side(a: Array, y: Array) -> Array:
    """The rows of `y` that hold a whole basis: those of `v`, unless the matrix is wide."""
    m, n = a.shape[-2:]
    is_wide = prims.lt(prims.scalar(m - n, INDEX), 0)
    return prims.eq(prims.lt(prims.iota(y.shape, y.ndim - 2), prims.scalar(m, INDEX)), is_wide)


def _zeros(a: Array, s: Array, same: Array) -> Array:
    """Where the long side's vector jumps. A lone 0 of a real square matrix just changes sign."""
    jumps = prims.ne(prims.scalar(a.shape[-2] - a.shape[-1], INDEX), 0) | (a.dtype.kind == "c")
    return (ties.tied(same) & (same & as_row(s <= ties.noise_of(s))).any(-1)) | ((s == 0) & jumps)


def _near_zero(y: Array, dy: Array, short: Array, null: Array) -> Array:
    """The `null` vectors of the short side follow the others, and so need no division by `s`."""
    basis, others = prims.select(short, y, 0), prims.select(short & ~null, dy, 0)
    if y.dtype.kind == "c":  # The long side takes the whole change of phase.
        phase = prims.select(short, 0, prims.imag(prims.conj(y) * dy)).sum(-2, keepdims=True)
        dy = dy + prims.select(null & ~short, y * prims.make_complex(0, phase), 0)
    return prims.select(short & null, -(basis @ (adjoint(others) @ basis)), dy)


@stacks.symbolic_jvp(svd_p)
def _svd_jvp(
    primals: Operands, tangents: Sequence[Array], *, vectors: Vectors, smooth: bool
) -> tuple[list[Array], Tangents]:
    (a,), (da,) = primals, tangents
    s, all_u, all_vh = svd_p(a, vectors="reduced" if vectors == "none" else vectors, smooth=True)
    k, same = s.shape[-1], ties.clusters(s)
    u, v, tied = columns(all_u, 0, k), columns(adjoint(all_vh), 0, k), ties.tied(same)
    moved = da @ v
    ds = stacks.real_part((conjugated(u) * moved).sum(-2))
    if vectors == "none":  # At 0 there is a kink, like that of abs.
        return [s], [ties.first_order_only(tied | (s == 0), s, ds * prims.convert(s != 0, s.dtype))]

    faint = s <= ties.noise_of(s) * float(np.finfo(s.dtype).eps) ** (-1 / 2)
    is_plain, y = prims.surely_none(tied | faint), above(u, v)
    zero = faint if is_plain else _zeros(a, s, same)
    complete, values = (
        prims.full(s.shape[:-1], True, BOOL),
        prims.select(zero, 0, prims.stop_gradient(s)),
    )
    frame = Frame(a, values, same, complete, y, conjugated(y) * 0.5)
    dy = resolvent(_SINGULAR, frame, above(moved, adjoint(da) @ u))
    if not is_plain:
        short = _on_the_short_side(a, y)
        dy = _near_zero(y, dy, short, as_row(zero | (faint & ~tied & (prims.iota((k,)) == k - 1))))
        if not smooth:
            wild, exact = as_row(zero) & ~short, ties.exactly_tied(s) | (s == 0)
            loose, lost = wild | as_row(tied), wild | as_row(zero & tied)
            found = ties.ties_of(same, exact, loose, lost, wild, tied & ~zero)
            (s, y), (ds, dy) = ties.marked(found, [s, y], [ds, dy], tests_turns=True)
    (u, v), (du, dv) = _halves(a, y), _halves(a, dy)
    if vectors == "complete":
        (u, du), (v, dv) = _completed(all_u, u, du), _completed(adjoint(all_vh), v, dv)
    return [s, u, adjoint(v)], [ds, du, adjoint(dv)]


def _completed(basis: Array, leading: Array, tangent: Array) -> tuple[Array, Array]:
    """A basis and its tangent, given those of its first columns: the rest turn least."""
    side, k = leading.shape[-2:]
    if side == k:
        return leading, tangent
    rest = columns(basis, k, side - k)
    turn = columns(basis, 0, k) @ (adjoint(tangent) @ rest)
    return stacks.beside(leading, rest), stacks.beside(tangent, -turn)
