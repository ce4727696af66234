"""The derivatives of `eig`, whose vectors may be no basis. They need a branch, and so are here."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ferrule import primitives as prims
from ferrule.core.array import Array
from ferrule.core.primitive import Operands, Tangents
from ferrule.core.types import BOOL, ShapedArray
from ferrule.numpy.linalg.fallback import unless_trusted
from ferrule.numpy.linalg.solving import inverse_of
from ferrule.numpy.logic import where
from ferrule.primitives.linalg import factor, schur, stacks, ties
from ferrule.primitives.linalg.eigen import eig_p
from ferrule.primitives.linalg.resolvent import (
    Frame,
    by_expansion,
    eigenproblem,
    inside_clusters,
    resolvent,
)
from ferrule.primitives.linalg.schur import sylvester
from ferrule.primitives.linalg.stacks import above, adjoint, as_column, as_row, rows, transposed

# --- The resolvent


def _by_schur(*operands: Array) -> list[Array]:
    """Each system is singular but consistent, and what that adds lies inside the cluster."""
    frame, c = Frame(*operands[:-1]), operands[-1]
    t, z = schur(frame.a)
    c = where(as_row(_defective(frame)), 0, c - inside_clusters(frame, c))
    x = z @ sylvester(t, frame.w, -(adjoint(z) @ c))
    return [x - inside_clusters(frame, x)]


def _by_expansion_or_schur(frame: Frame, c: Array) -> Array:
    return unless_trusted(frame.complete, [by_expansion(frame, c)], _by_schur, *frame, c)[0]


_GENERAL = eigenproblem(_by_expansion_or_schur)


def _defective(frame: Frame) -> Array:
    """Which eigenvalues repeat with too few vectors, and so move as a root does."""
    return (frame.v == 0).all(-2) | (frame.dual == 0).all(-2)


# --- dual(a, w, v) -> same, complete, dual: the rest of a frame, with zeros for defective values


def _dual_types(a: ShapedArray, w: ShapedArray, v: ShapedArray) -> list[ShapedArray]:
    return [ShapedArray(a.shape, BOOL), ShapedArray(a.shape[:-2], BOOL), v]


_dual_p = stacks.stack_primitive("dual_vectors", _dual_types, multiple_results=True)


def _from_left_vectors(a: Array, v: Array, dual: Array, accurate: Array) -> list[Array]:
    left = prims.conj(eig_p(a, left=True, right=True, smooth=True)[1])
    return [where(as_row(accurate), dual, left / (left * v).sum(-2, keepdims=True))]


@_dual_p.def_lowering
def _dual(given: Array, w: Array, v: Array) -> list[Array]:
    a, eps = prims.convert(given, w.dtype), float(np.finfo(w.dtype).eps)

    def longest(x: Array) -> Array:
        return prims.reduce_max(abs(x), [x.ndim - 2])

    dual = transposed(inverse_of(factor(v)))
    residual = longest(transposed(a) @ dual - dual * as_row(w)) / longest(dual)
    accurate = residual <= as_column(stacks.largest_entry(a)) * eps**0.6
    (dual,) = unless_trusted(accurate.all(-1), [dual], _from_left_vectors, given, v, dual, accurate)
    # Rounding parts the eigenvalues of a Jordan block, but by no more than their own errors.
    errors = (abs(dual) * (abs(a) * stacks.noise_level(a.dtype) @ abs(v))).sum(-2)
    errors = where(prims.is_finite(errors), errors, 0) + ties.noise_of(w)
    gaps = abs(as_row(w) - as_column(w))
    same = (gaps <= as_row(errors)) & (gaps <= as_column(errors)) | stacks.on_diagonal(a.shape)
    doubtful = ~accurate | (longest(dual) > eps ** (-1 / 3))
    defective = ties.tied(same) & (same & as_row(doubtful)).any(-1)
    defective = defective | ~stacks.is_finite(dual).all(-2)
    return [same, (accurate & ~defective).all(-1), where(as_row(defective), 0, dual)]


def _frame(a: Array, w: Array, v: Array) -> Frame:
    same, complete, dual = _dual_p(a, prims.stop_gradient(w), v)
    return Frame(prims.convert(a, w.dtype), prims.stop_gradient(w), same, complete, v, dual)


@stacks.symbolic_jvp(_dual_p)
def _dual_jvp(primals: Operands, tangents: Sequence[Array]) -> tuple[list[Array], Tangents]:
    frame, (da, _, dv) = _frame(*primals), tangents
    moved = transposed(prims.convert(da, dv.dtype)) @ frame.dual
    d_dual = resolvent(_GENERAL, frame.flipped(_GENERAL), moved)
    d_dual = d_dual - frame.dual @ transposed(frame.blocks(dv))
    return [frame.same, frame.complete, frame.dual], [None, None, d_dual]


# --- eig


@stacks.symbolic_jvp(eig_p)
def _eig_jvp(
    primals: Operands, tangents: Sequence[Array], *, left: bool, right: bool, smooth: bool
) -> tuple[list[Array], Any]:
    w, *sides = eig_p(*primals, left=left, right=True, smooth=True)
    frame, da = _frame(primals[0], w, sides[-1]), prims.convert(tangents[0], w.dtype)
    moved = da @ frame.v
    dw, d_sides = (frame.dual * moved).sum(-2), []
    if left:
        turn = resolvent(_GENERAL, frame.flipped(_GENERAL), transposed(da) @ prims.conj(sides[0]))
        d_sides.append(_normalised(sides[0], prims.conj(turn)))
    if right:
        d_sides.append(_normalised(frame.v, resolvent(_GENERAL, frame, moved)))
    sides, n = sides[: left + right], w.shape[-1]
    if smooth:
        return [w, *sides], [dw, *d_sides]
    defective = _defective(frame)
    loose = ties.tied(frame.same) | defective
    if prims.surely_none(loose):
        return [w, *sides], [dw, *d_sides]
    if sides:
        mask = stacks.spread(as_row(loose), n * len(sides))
        found = ties.ties_of(frame.same, ties.exactly_tied(w), mask, mask, mask, defective)
        (w, v), (dw, dv) = ties.marked(found, [w, above(*sides)], [dw, above(*d_sides)], False)
        sides, d_sides = ([rows(x, k * n, n) for k in range(len(sides))] for x in (v, dv))
    else:
        dw = ties.first_order_only(loose, w, dw)
    return [w, *sides], [ties.absent(defective, dw), *d_sides]


def _normalised(v: Array, dv: Array) -> Array:
    """Tangents that keep LAPACK's choice of scale: unit length, and the largest component real."""
    stretch = prims.real((prims.conj(v) * dv).sum(-2))
    fixed = prims.stop_gradient(v)
    sizes = prims.select(prims.eq(prims.imag(fixed), 0), prims.absolute(prims.real(fixed)), 0)
    axis = v.ndim - 2
    positions = prims.iota(v.shape, axis)
    tied = sizes == as_row(prims.reduce_max(sizes, [axis]))
    chosen = positions == as_row(prims.reduce_max(prims.select(tied, positions, 0), [axis]))
    anchor, drift = (prims.select(chosen, x, 0).sum(-2) for x in (prims.real(v), prims.imag(dv)))
    return dv - v * as_row(prims.make_complex(stretch, drift / anchor))
