"""Determinants, from an LU factorisation that their derivatives use again."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ferrule import ops
from ferrule.core.array import Array
from ferrule.numpy.arguments import numpy_function, require_choice
from ferrule.numpy.linalg.operands import as_matrices
from ferrule.numpy.linalg.solving import inverse_of
from ferrule.numpy.matrices import diagonal
from ferrule.ops.linalg import Factored, factor, stacks, unrolled
from ferrule.transforms.custom import custom_jvp


class SlogdetResult(NamedTuple):
    sign: Array
    logabsdet: Array


def _signed_pivots(a: Factored) -> Array:
    """Numbers whose product is the determinant: each swap of rows changes its sign."""
    entries = diagonal(a.factors, 0, -2, -1)
    return ops.select(a.pivots == ops.iota(a.pivots.shape[-1:]), entries, ops.neg(entries))


def _matrix_sums(x: Array) -> Array:
    return ops.reduce_sum(x, [x.ndim - 2, x.ndim - 1])


@custom_jvp
def _det(a: Factored) -> Array:
    # Adding zero turns the -0 of some singular matrices into 0.
    return ops.add(ops.reduce_prod(_signed_pivots(a), [a.pivots.ndim - 1]), 0)


@_det.defjvp
def _det_jvp(primals: tuple[Factored], tangents: tuple[Factored]) -> tuple[Array, Array]:
    (a,), n = primals, primals[0].matrix.shape[-1]
    tiny = isinstance(n, int) and 0 < n <= unrolled.ALWAYS_UNROLLED
    cofactors = unrolled.cofactors(a.matrix)[0] if tiny else _cofactors(a)
    return _det(a), _matrix_sums(cofactors * tangents[0].matrix)


def _largest(x: Array) -> Array:
    return ops.reduce_max(ops.absolute(ops.stop_gradient(x)), [x.ndim - 2, x.ndim - 1])


@custom_jvp
def _cofactors(a: Factored) -> Array:
    """`det(a) * inv(a).T`. A small pivot cancels in this product, so one can replace a zero."""
    sizes, shape = abs(_signed_pivots(a)), a.factors.shape
    least = ops.reduce_min(ops.select(sizes == 0, np.inf, sizes), [sizes.ndim - 1])
    small = ops.select(least == np.inf, 1, least) * float(np.finfo(least.dtype).eps)
    small = stacks.per_matrix(ops.convert(small, a.factors.dtype), shape)
    zero_pivot = stacks.on_diagonal(shape) & (a.factors == 0)
    nudged = a._replace(factors=ops.select(zero_pivot, small, a.factors))
    return stacks.per_matrix(_det(nudged), shape) * stacks.transposed(inverse_of(nudged))


@_cofactors.defjvp
def _cofactors_jvp(primals: tuple[Factored], tangents: tuple[Factored]) -> tuple[Array, Array]:
    (a,), da = primals, tangents[0].matrix
    cofactors, inverse = _cofactors(a), inverse_of(a)
    # The two terms cancel as the matrix nears a singular one, and leave only rounding errors.
    trusted = _largest(a.matrix) * _largest(inverse) < float(np.finfo(da.dtype).eps) ** (-2 / 3)
    inverse = inverse * stacks.nan_unless(trusted, ops.full(da.shape, 1, da.dtype))
    change = stacks.transposed(inverse @ da)
    trace = stacks.per_matrix(_matrix_sums(stacks.diagonal_part(change)), da.shape)
    return cofactors, cofactors * trace - cofactors @ change


@numpy_function
def det(a: Any) -> Array:
    """The determinant of each matrix. Its gradient is right at singular matrices too."""
    return _det(factor(as_matrices("det", a, square=True)))


@custom_jvp
def _slogdet(a: Factored) -> SlogdetResult:
    pivots, last = _signed_pivots(a), [a.pivots.ndim - 1]
    sign = ops.add(ops.reduce_prod(ops.sign(pivots), last), 0)
    return SlogdetResult(sign, ops.reduce_sum(ops.log(ops.absolute(pivots)), last))


@_slogdet.defjvp
def _slogdet_jvp(
    primals: tuple[Factored], tangents: tuple[Factored]
) -> tuple[SlogdetResult, SlogdetResult]:
    result = _slogdet(*primals)
    slope = _matrix_sums(stacks.transposed(inverse_of(*primals)) * tangents[0].matrix)
    if slope.dtype.kind != "c":
        return result, SlogdetResult(ops.zeros_like(slope), slope)
    return result, SlogdetResult(result.sign * 1j * ops.imag(slope), ops.real(slope))


@numpy_function
def slogdet(a: Any, *, method: str | None = None) -> SlogdetResult:
    """The sign of each determinant and the logarithm of its size, which cannot overflow."""
    require_choice("slogdet", "method", method, [None, "lu"])
    return _slogdet(factor(as_matrices("slogdet", a, square=True)))
