"""Eigenvalues and eigenvectors, of Hermitian matrices and of general ones.

With `smooth`, a primitive has the tangents that `resolvent` gives. Without, `ties` marks them. The
rules of `eig` are in `numpy/linalg/eig_rules.py`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ferrule import primitives as prims
from ferrule.core.array import Array
from ferrule.core.primitive import Operands, Tangents
from ferrule.core.types import BOOL, ShapedArray, complex_dtype, real_dtype
from ferrule.primitives.linalg import scaling, small, stacks, ties
from ferrule.primitives.linalg.resolvent import Frame, by_expansion, eigenproblem, resolvent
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
from ferrule.primitives.linalg.stacks import INT32, as_row, conjugated, transposed

# --- eigh(a) -> rising values, and perhaps vectors; from the lower triangle


def _eigh_types(a: ShapedArray, *, vectors: bool, smooth: bool) -> list[ShapedArray]:
    return [ShapedArray(a.shape[:-1], real_dtype(a.dtype)), a][: 1 + vectors]


eigh_p = stacks.stack_primitive("eigh", _eigh_types, multiple_results=True)


def eigh(a: Array, vectors: bool = True) -> list[Array]:
    return eigh_p(a, vectors=vectors, smooth=False)


@eigh_p.def_lowering
def _eigh(a: Array, *, vectors: bool, smooth: bool) -> list[Array]:
    n, real = a.shape[-1], real_dtype(a.dtype)
    if small.suits("eigh", a):
        return small.call("eigh", [a], _eigh_types(a.type, vectors=vectors, smooth=smooth), n)
    finite, a = stacks.sanitized(stacks.lower_part(a))
    name, work = ("syevd", [real, INT32]) if a.dtype == real else ("heevd", [a.dtype, real, INT32])
    side = within_32_bits(n, name, 2 * n * n + 6 * n + 1 if vectors else n)
    problem = "V" if vectors else "N", "L", side, Updated(transposed(a)), stride(n)
    v, w, status = call(name, a, *problem, result(real, n), *map(workspace, work), STATUS)
    return stacks.nan_on_failure(finite, status, [w, transposed(v)][: 1 + vectors])


_HERMITIAN = eigenproblem(by_expansion)


@stacks.symbolic_jvp(eigh_p)
def _eigh_jvp(
    primals: Operands, tangents: Sequence[Array], *, vectors: bool, smooth: bool
) -> tuple[list[Array], Tangents]:
    w, v = eigh_p(*primals, vectors=True, smooth=True)
    moved, same = stacks.hermitian_from_lower(tangents[0]) @ v, ties.clusters(w)
    dw, tied = stacks.real_part((conjugated(v) * moved).sum(-2)), ties.tied(same)
    if not vectors:
        return [w], [ties.first_order_only(tied, w, dw)]
    a, complete = stacks.hermitian_from_lower(primals[0]), prims.full(w.shape[:-1], True, BOOL)
    frame = Frame(a, prims.stop_gradient(w), same, complete, v, conjugated(v))
    dv = resolvent(_HERMITIAN, frame, moved)
    if smooth or prims.surely_none(tied):
        return [w, v], [dw, dv]
    loose, exact = stacks.spread(as_row(tied), w.shape[-1]), ties.exactly_tied(w)
    found = ties.ties_of(
        same, exact, loose, loose, prims.zeros_like(loose), prims.zeros_like(exact)
    )
    return ties.marked(found, [w, v], [dw, dv], tests_turns=True)


# --- eig(a) -> values, then the left and the right vectors if asked for; all complex


def _eig_types(a: ShapedArray, *, left: bool, right: bool, smooth: bool) -> list[ShapedArray]:
    dtype = complex_dtype(a.dtype)
    return [ShapedArray(a.shape[:-1], dtype)] + [ShapedArray(a.shape, dtype)] * (left + right)


eig_p = stacks.stack_primitive("eig", _eig_types, multiple_results=True)


def eig(a: Array, left: bool = False, right: bool = True) -> list[Array]:
    return eig_p(a, left=left, right=right, smooth=False)


@eig_p.def_lowering
def _eig(a: Array, *, left: bool, right: bool, smooth: bool) -> list[Array]:
    n, dtype, is_complex = a.shape[-1], a.dtype, a.dtype.kind == "c"
    finite, a = stacks.sanitized(a)
    power = _moderating_power(a)
    a = scaling.ldexp(a, power)
    problem = *("V" if side else "N" for side in (left, right)), n, Updated(transposed(a))
    outputs: list[Any] = [result(dtype, n)] * (1 if is_complex else 2)
    for side in (left, right):
        outputs += [result(dtype, n, n), stride(n)] if side else [scratch(dtype, 1), 1]
    work = [workspace(dtype), scratch(real_dtype(dtype), 2 * n)][: 1 + is_complex]
    _, w, *sides, status = call("geev", a, *problem, stride(n), *outputs, *work, STATUS)
    if not is_complex:
        imaginary, *sides = sides
        w, sides = prims.make_complex(w, imaginary), [_paired(v, imaginary) for v in sides]
    w = scaling.ldexp(w, prims.neg(power))
    return stacks.nan_on_failure(finite, status, [w, *map(transposed, sides)])


def _moderating_power(a: Array) -> Array:
    """An exponent for each matrix, which brings it within the range that `geev` leaves alone.

    Some builds of that routine scale a huge or tiny matrix, and never scale its eigenvalues back.
    """
    info = np.finfo(a.dtype)
    reach = -info.minexp // 2 - info.nmant - 2
    power = scaling.exponent(stacks.largest_entry(a))
    return prims.select(prims.absolute(power) < reach, 0, prims.neg(power))


def _paired(packed: Array, imaginary: Array) -> Array:
    """Complex vectors, as rows. A conjugate pair is packed as its real and its imaginary part."""
    n = packed.shape[-1]
    padding = prims.full((*packed.shape[:-2], 1, n), 0, packed.dtype)
    padded = stacks.above(padding, packed, padding)
    before, after = stacks.rows(padded, 0, n), stacks.rows(padded, 2, n)
    part = stacks.per_matrix(imaginary, packed.shape)
    first, second = prims.gt(part, 0), prims.lt(part, 0)
    return prims.make_complex(
        prims.select(second, before, packed),
        prims.select(first, after, prims.select(second, -packed, 0)),
    )
