"""The cofactors of a matrix, which are the gradient of its determinant, and their own derivatives.

Tiny matrices use Laplace's expansion, and ordinary ones their inverse. One that is singular or
badly scaled is first made diagonal, by elimination with complete pivoting.
"""

from __future__ import annotations

from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from ferrule import primitives as prims
from ferrule.control import loops
from ferrule.core.array import Array
from ferrule.core.primitive import Operands, Tangents
from ferrule.numpy.linalg.fallback import unless_trusted
from ferrule.numpy.linalg.solving import inverse_of
from ferrule.numpy.logic import where
from ferrule.numpy.matrices import diagonal
from ferrule.primitives.linalg import Factored, factor, scaling, stacks, unrolled
from ferrule.primitives.linalg.scaling import ldexp
from ferrule.primitives.linalg.stacks import as_column, as_row, per_matrix, transposed
from ferrule.transforms.custom.functions import custom_jvp

# Below the exponent of any product.
_LOWEST = -(2**40)


def signed_pivots(a: Factored) -> Array:
    """The pivots, negated for each swap of rows."""
    entries = diagonal(a.factors, 0, -2, -1)
    return prims.select(a.pivots == prims.iota(a.pivots.shape[-1:]), entries, prims.neg(entries))


def scaled_determinant(a: Factored) -> tuple[Array, Array]:
    """A mantissa in double precision, and an exponent."""
    mantissa, power = scaling.product(signed_pivots(a))
    return mantissa, power - prims.reduce_sum(scaling.exponent(a.scales), [power.ndim])


def cofactors(a: Factored) -> Array:
    n = a.matrix.shape[-1]
    if not isinstance(n, int) or n > unrolled.ALWAYS_UNROLLED:
        return _cofactors(a)
    if n == 0:
        return a.matrix
    expanded = unrolled.cofactors(a.matrix)[0]
    # Only a third factor can bring a term back within range.
    return expanded if n <= 3 else _within_range(expanded, a.matrix)


def _scaled_expansion(a: Array) -> list[Array]:
    powers = scaling.equilibrating_powers(a)
    return [ldexp(unrolled.cofactors(ldexp(a, -powers))[0], _complementary(powers))]


@custom_jvp
def _within_range(expanded: Array, a: Array) -> Array:
    """The cofactors, taken again if a product of two entries may have left the range."""
    reach, sizes = 2.0 ** (np.finfo(a.dtype).maxexp // 2 - 2), unrolled.pivot_size(a)
    trusted = ((sizes < reach) & ((sizes > 1 / reach) | (sizes == 0))).all((-2, -1))
    return unless_trusted(trusted, [expanded], _scaled_expansion, a)[0]


_within_range.defjvp(lambda primals, tangents: (_within_range(*primals), tangents[0]))


def _complementary(powers: Array) -> Array:
    """What scaling the entries by these powers of 2 does to the cofactors."""
    return per_matrix(diagonal(powers, 0, -2, -1).sum(-1), powers.shape) - powers


# --- Making a matrix diagonal


def _diagonalised(a: Array, powers: Array) -> tuple[Array, Array, Array]:
    """`left`, `d` and `right` with `left @ ldexp(a, -powers) @ right = diag(d)`.

    `left @ right` has determinant 1. Each pivot is the largest entry before scaling, so that the
    rounding errors of a large row never reach the results for a small one.
    """
    n, positions = a.shape[-1], prims.iota(a.shape[-1:])

    def pick(x: Array, chosen: Array, axis: int) -> Array:
        return where(chosen, x, 0).sum(axis, keepdims=True)

    def position_of_largest(vectors: Array) -> Array:
        return prims.argmax_p(vectors, axis=a.ndim - 2)[..., None, None]

    def eliminate(state: tuple[Array, ...], _: None) -> tuple[Any, Any]:
        x, left, right, free_rows, free_columns = state
        sizes = where(x == 0, _LOWEST, scaling.exponent(x) + powers)
        sizes = where(free_rows & free_columns, sizes, _LOWEST - 1)
        i = position_of_largest(prims.reduce_max(sizes, [a.ndim - 1]))
        is_row = as_column(positions) == i
        j = position_of_largest(pick(sizes, is_row, -2)[..., 0, :])
        is_column = positions == j
        row, column = pick(x, is_row, -2), pick(x, is_column, -1)
        pivot = pick(row, is_column, -1)
        divisor = where(pivot == 0, 1, pivot)
        free_rows, free_columns = free_rows & ~is_row, free_columns & ~is_column
        down, across = where(free_rows, column / divisor, 0), where(free_columns, row / divisor, 0)
        passed = pick(as_column(positions) < i, free_rows, -2) + pick(
            positions < j, free_columns, -1
        )
        sign = prims.convert(1 - 2 * (passed % 2), x.dtype)
        first, last = pick(left, is_row, -2), pick(right, is_column, -1)
        state = x - down * row, left - down * first, right - last * across, free_rows, free_columns
        return state, ((sign * first)[..., 0, :], (sign * pivot)[..., 0, 0], last[..., 0])

    identity, free = stacks.identity(a.shape, a.dtype), prims.full(a.shape[:-1], 1, np.dtype(bool))
    start = ldexp(a, -powers), identity, identity, as_column(free), as_row(free)
    left, d, right = loops.scan(eliminate, start, None, length=n)[1]
    last = a.ndim - 1
    return (
        prims.moveaxis(left, 0, last - 1),
        prims.moveaxis(d, 0, last - 1),
        prims.moveaxis(right, 0, last),
    )


def _products_without(d: Array, pairs: bool) -> tuple[Array, Array]:
    """The products of `d` without each entry or each of their `pairs`, and a common exponent."""
    nonzero = where(d == 0, 1, d)
    whole, whole_power = scaling.normalised(*scaling.product(nonzero), d.dtype)
    (mantissas, powers), zeros = scaling.frexp(nonzero), prims.convert(d == 0, whole_power.dtype)
    count = zeros.sum(-1)
    if pairs:
        mantissas = as_row(mantissas) * as_column(mantissas)
        powers, zeros = (as_row(x) + as_column(x) for x in (powers, zeros))
        zeros = where(stacks.on_diagonal(zeros.shape), -1, zeros)
    powers = where(zeros == per_matrix(count, zeros.shape), -powers, _LOWEST)
    common = prims.maximum(prims.reduce_max(powers, range(count.ndim, powers.ndim)), _LOWEST // 2)
    products = per_matrix(whole, powers.shape) / mantissas
    return ldexp(products, powers - per_matrix(common, powers.shape)), whole_power + common


# --- The cofactors


def _cofactors_by_elimination(a: Array) -> list[Array]:
    powers = scaling.equilibrating_powers(a)
    left, d, right = _diagonalised(a, powers)
    products, power = _products_without(d, pairs=False)
    scaled = transposed((right * as_row(products)) @ left)
    result = ldexp(scaled, _complementary(powers) + per_matrix(power, a.shape))
    return [stacks.nan_unless(stacks.all_finite(a), result)]


@custom_jvp
def _cofactors(a: Factored) -> Array:
    # A small pivot does no harm, since it cancels in this product.
    mantissa, power = scaling.normalised(*scaled_determinant(a), a.matrix.dtype)
    scaled = per_matrix(mantissa, a.matrix.shape) * transposed(inverse_of(a))
    trusted = stacks.all_finite(scaled)
    return unless_trusted(trusted, [ldexp(scaled, power)], _cofactors_by_elimination, a.matrix)[0]


@_cofactors.defjvp
def _cofactors_jvp(primals: tuple[Factored], tangents: tuple[Factored]) -> tuple[Array, Array]:
    (a,) = primals
    return _cofactors(a), det_hessian_p(a.matrix, *_hessian_of(a), tangents[0].matrix)


# --- det_hessian(a, *hessian, e): the derivative of the cofactors of `a` in the direction `e`


class _Hessian(NamedTuple):
    """In the bases `left` and `right` the matrix is diagonal, and its `minors` of side n - 2 count.

    Powers of 2 scale a direction `before` that, and the result `after`.
    """

    left: Array
    right: Array
    minors: Array
    before: Array
    after: Array


def _hessian_by_elimination(a: Array) -> _Hessian:
    powers = scaling.equilibrating_powers(a)
    left, d, right = _diagonalised(a, powers)
    minors, power = _products_without(d, pairs=True)
    after = _complementary(powers) + per_matrix(power, a.shape)
    return _Hessian(left, right, stacks.nan_unless(stacks.all_finite(a), minors), -powers, after)


def _condition(a: Array, inverse: Array) -> Array:
    """An estimate. Formulas that use the inverse twice lose this factor to cancellation."""
    return stacks.largest_entry(a) * stacks.largest_entry(inverse)


def _hessian_of(factored: Factored) -> list[Array]:
    a = Factored(*map(prims.stop_gradient, factored))
    shape, dtype = a.matrix.shape, a.matrix.dtype
    (mantissa, power), inverse = scaling.normalised(*scaled_determinant(a), dtype), inverse_of(a)
    size = scaling.exponent(stacks.largest_entry(inverse))
    usual = _Hessian(
        ldexp(inverse, -size),
        stacks.identity(shape, dtype),
        prims.select(stacks.on_diagonal(shape), 0, per_matrix(mantissa, shape)),
        prims.full(shape, 0, power.dtype),
        per_matrix(power + 2 * size, shape),
    )
    trusted = _condition(a.matrix, inverse) < float(np.finfo(dtype).eps) ** (-1 / 3)
    return unless_trusted(trusted, usual, _hessian_by_elimination, a.matrix)


det_hessian_p = stacks.stack_primitive("det_hessian", stacks.type_of_last)


@det_hessian_p.def_lowering
def _det_hessian(a: Array, *operands: Array) -> Array:
    (left, right, minors, before, after), e = _Hessian(*operands[:-1]), operands[-1]
    f = left @ ldexp(e, before) @ right
    on_diagonal = (minors * as_row(stacks.diagonal_of(f))).sum(-1, keepdims=True)
    change = where(stacks.on_diagonal(f.shape), on_diagonal, -minors * f)
    return ldexp(transposed(right @ change @ left), after)


stacks.def_last_transpose(det_hessian_p, lambda g, *fixed: det_hessian_p(*fixed, g))


@stacks.symbolic_jvp(det_hessian_p)
def _det_hessian_jvp(primals: Operands, tangents: Tangents) -> tuple[Array, Array]:
    (*fixed, e), da, de = primals, tangents[0], tangents[-1]
    terms = [] if de is None else [det_hessian_p(*fixed, de)]
    if da is not None:  # The third derivative, from `c * trace(f) - c @ f.T` with `f = inv(a) @ e`.
        a = factor(fixed[0])
        inverse = inverse_of(a)
        trusted = _condition(a.matrix, inverse) < float(np.finfo(e.dtype).eps) ** (-1 / 3)
        f = (inverse * stacks.nan_unless(trusted, prims.full(e.shape, 1, e.dtype))) @ e
        for c, g in (det_hessian_p(*fixed, da), f), (_cofactors(a), -inverse @ da @ f):
            terms.append(c * per_matrix(stacks.diagonal_of(g).sum(-1), c.shape) - c @ transposed(g))
    return det_hessian_p(*primals), reduce(prims.add_any, terms)
