"""Eigenvalues and eigenvectors, of Hermitian matrices and of general ones."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ferrule import ops
from ferrule.core.array import Array
from ferrule.core.primitive import Operands, Tangents
from ferrule.core.source import located
from ferrule.core.types import ShapedArray, complex_dtype, real_dtype
from ferrule.ops.linalg import stacks
from ferrule.ops.linalg.lu import factor, solve
from ferrule.ops.linalg.routines import (
    STATUS,
    Updated,
    call,
    result,
    scratch,
    stride,
    within_32_bits,
    workspace,
)
from ferrule.ops.linalg.stacks import INT32, adjoint, as_row, conjugated, transposed


def _column_sums(x: Array) -> Array:
    return ops.reduce_sum(x, [x.ndim - 2])


# --- eigh(a) -> rising values, and perhaps vectors; from the lower triangle


def _eigh_types(a: ShapedArray, *, vectors: bool) -> list[ShapedArray]:
    return [ShapedArray(a.shape[:-1], real_dtype(a.dtype)), a][: 1 + vectors]


eigh_p = stacks.stack_primitive("eigh", _eigh_types, multiple_results=True)


def eigh(a: Array, vectors: bool = True) -> list[Array]:
    return eigh_p(a, vectors=vectors)


@eigh_p.def_lowering
def _eigh(a: Array, *, vectors: bool) -> list[Array]:
    n, real = a.shape[-1], real_dtype(a.dtype)
    finite, a = stacks.sanitized(stacks.lower_part(a))
    name, work = ("syevd", [real, INT32]) if a.dtype == real else ("heevd", [a.dtype, real, INT32])
    side = within_32_bits(n, name, 2 * n * n + 6 * n + 1 if vectors else n)
    problem = "V" if vectors else "N", "L", side, Updated(transposed(a)), stride(n)
    v, w, status = call(name, a, *problem, result(real, n), *map(workspace, work), STATUS)
    return stacks.nan_on_failure(finite, status, [w, transposed(v)][: 1 + vectors])


@stacks.symbolic_jvp(eigh_p)
def _eigh_jvp(
    primals: Operands, tangents: Sequence[Array], *, vectors: bool
) -> tuple[list[Array], Tangents]:
    w, v = eigh(primals[0])
    moved = stacks.hermitian_from_lower(tangents[0]) @ v
    dw = stacks.real_part(_column_sums(conjugated(v) * moved))
    if not vectors:
        return [w], [dw]
    return [w, v], [dw, v @ stacks.over_gaps(adjoint(v) @ moved, w)]


# --- eig(a) -> values, then the left and the right vectors if asked for; all complex


def _eig_types(a: ShapedArray, *, left: bool, right: bool) -> list[ShapedArray]:
    dtype = complex_dtype(a.dtype)
    return [ShapedArray(a.shape[:-1], dtype)] + [ShapedArray(a.shape, dtype)] * (left + right)


eig_p = stacks.stack_primitive("eig", _eig_types, multiple_results=True)


def eig(a: Array, left: bool = False, right: bool = True) -> list[Array]:
    return eig_p(a, left=left, right=right)


@eig_p.def_lowering
def _eig(a: Array, *, left: bool, right: bool) -> list[Array]:
    n, dtype, is_complex = a.shape[-1], a.dtype, a.dtype.kind == "c"
    finite, a = stacks.sanitized(a)
    scale = _moderating_scale(a)
    a = a * stacks.per_matrix(scale, a.shape)
    problem = *("V" if side else "N" for side in (left, right)), n, Updated(transposed(a))
    outputs: list[Any] = [result(dtype, n)] * (1 if is_complex else 2)
    for side in (left, right):
        outputs += [result(dtype, n, n), stride(n)] if side else [scratch(dtype, 1), 1]
    work = [workspace(dtype), scratch(real_dtype(dtype), 2 * n)][: 1 + is_complex]
    _, w, *sides, status = call("geev", a, *problem, stride(n), *outputs, *work, STATUS)
    if not is_complex:
        imaginary, *sides = sides
        w, sides = ops.make_complex(w, imaginary), [_paired(v, imaginary) for v in sides]
    w = w * stacks.per_matrix(1 / scale, w.shape)
    return stacks.nan_on_failure(finite, status, [w, *map(transposed, sides)])


def _moderating_scale(a: Array) -> Array:
    """A power of 2 for each matrix, which brings it within the range that `geev` leaves alone.

    Some builds of that routine scale a huge or tiny matrix, and never scale its eigenvalues back.
    """
    info = np.finfo(a.dtype)
    reach = -info.minexp // 2 - info.nmant - 2
    parts = [ops.real(a), ops.imag(a)] if a.dtype.kind == "c" else [a]
    sizes = functools.reduce(ops.maximum, map(ops.absolute, parts))
    largest = ops.reduce_max(sizes, [a.ndim - 2, a.ndim - 1])
    exponent = ops.floor(ops.log(largest) / math.log(2))
    exponent = ops.minimum(ops.maximum(exponent, info.minexp + 1), -info.minexp - 1)
    return ops.select(ops.absolute(exponent) < reach, 1, ops.exp2(-exponent))


def _paired(packed: Array, imaginary: Array) -> Array:
    """Complex vectors, as rows. A conjugate pair is packed as its real and its imaginary part."""
    n = packed.shape[-1]
    padding = ops.full((*packed.shape[:-2], 1, n), 0, packed.dtype)
    padded = stacks.above(padding, packed, padding)
    before, after = stacks.rows(padded, 0, n), stacks.rows(padded, 2, n)
    part = stacks.per_matrix(imaginary, packed.shape)
    first, second = ops.gt(part, 0), ops.lt(part, 0)
    return ops.make_complex(
        ops.select(second, before, packed), ops.select(first, after, ops.select(second, -packed, 0))
    )


@stacks.symbolic_jvp(eig_p)
def _eig_jvp(
    primals: Operands, tangents: Sequence[Array], *, left: bool, right: bool
) -> tuple[list[Array], Tangents]:
    w, *sides = eig(primals[0], left, right or not left)
    da = ops.convert(tangents[0], w.dtype)
    slopes = []
    if left:  # These are the right vectors of the adjoint.
        projected = solve(factor(sides[0]), adjoint(da) @ sides[0])
        dw = conjugated(stacks.diagonal_of(projected))
        slopes.append(_vector_tangents(sides[0], conjugated(w), projected))
    if right or not left:
        projected = solve(factor(sides[-1]), da @ sides[-1])
        dw = stacks.diagonal_of(projected)
        slopes += [_vector_tangents(sides[-1], w, projected)] if right else []
    return [w, *sides[: left + right]], [stacks.unreliable(_defective(w, sides[-1]), dw), *slopes]


def _defective(w: Array, v: Array) -> Array:
    """Which eigenvalues repeat with one vector between them, and so move as a root does."""
    w, v = ops.stop_gradient(w), ops.stop_gradient(v)
    parallel = ops.absolute(adjoint(v) @ v) > 1 - stacks.noise_level(w.dtype)
    return ops.reduce_max(parallel & stacks.repeats(w), [v.ndim - 1])


def _vector_tangents(v: Array, w: Array, projected: Array) -> Array:
    """They keep LAPACK's choice of scale: unit length, with the largest component real."""
    dv = v @ stacks.over_gaps(projected, w)
    stretch = ops.real(_column_sums(ops.conj(v) * dv))
    fixed = ops.stop_gradient(v)
    sizes = ops.select(ops.eq(ops.imag(fixed), 0), ops.absolute(ops.real(fixed)), 0)
    axis = v.ndim - 2
    positions = ops.iota(v.shape, axis)
    tied = sizes == as_row(ops.reduce_max(sizes, [axis]))
    chosen = positions == as_row(ops.reduce_max(ops.select(tied, positions, 0), [axis]))
    anchor, drift = (_column_sums(ops.select(chosen, x, 0)) for x in (ops.real(v), ops.imag(dv)))
    return dv - v * as_row(ops.make_complex(stretch, drift / anchor))


# --- schur(a) -> t, z with a = z t z^H and t upper triangular; for complex matrices

schur_p = stacks.stack_primitive("schur", lambda a: [a, a], multiple_results=True)


def schur(a: Array) -> list[Array]:
    return schur_p(ops.convert(a, complex_dtype(a.dtype)))


@schur_p.def_lowering
def _schur(a: Array) -> list[Array]:
    n, dtype = a.shape[-1], a.dtype
    finite, a = stacks.sanitized(a)
    unused = scratch(INT32, 1)  # These arguments serve only to sort the eigenvalues.
    problem = "V", "N", unused, n, Updated(transposed(a)), stride(n), unused
    outputs = scratch(dtype, n), result(dtype, n, n), stride(n)
    work = workspace(dtype), scratch(real_dtype(dtype), n), unused
    t, z, status = call("gees", a, *problem, *outputs, *work, STATUS)
    return stacks.nan_on_failure(finite, status, [transposed(t), transposed(z)])


@schur_p.def_jvp
def _schur_jvp(primals: Operands, tangents: Tangents) -> None:
    raise NotImplementedError(
        located("the Schur form has no derivative rule. Differentiate eig() or eigh() instead.")
    )
