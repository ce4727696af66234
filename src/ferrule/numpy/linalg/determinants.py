"""Determinants, from an LU factorisation that their derivatives use again."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ferrule import primitives as prims
from ferrule.core.array import Array, ArrayLike
from ferrule.numpy.arguments import numpy_function, require_choice
from ferrule.numpy.linalg.cofactors import cofactors, scaled_determinant, signed_pivots
from ferrule.numpy.linalg.operands import as_matrices
from ferrule.numpy.linalg.solving import inverse_of
from ferrule.primitives.linalg import Factored, factor, scaling, stacks, unrolled
from ferrule.transforms.custom.functions import custom_jvp


class SlogdetResult(NamedTuple):
    sign: Array
    logabsdet: Array


@custom_jvp
def _det(a: Factored) -> Array:
    pivots, last, dtype = signed_pivots(a), [a.pivots.ndim - 1], a.matrix.dtype
    n, sizes = pivots.shape[-1], unrolled.pivot_size(pivots)
    # No product of pivots within this reach of 1 can leave the range.
    reach = 2.0 ** ((np.finfo(dtype).maxexp - 4) // max(n, 1) - 1) if isinstance(n, int) else 0.5
    is_extreme = prims.gt(sizes, reach) | prims.lt(sizes, 1 / reach) | prims.ne(a.scales, 1)
    product = prims.except_where(
        prims.reduce_max(is_extreme, last),
        prims.reduce_prod(pivots, last),
        lambda: prims.convert(scaling.ldexp(*scaled_determinant(a)), dtype),
    )
    return prims.add(product, 0)  # This turns the -0 of some singular matrices into 0.


@_det.defjvp
def _det_jvp(primals: tuple[Factored], tangents: tuple[Factored]) -> tuple[Array, Array]:
    return _det(*primals), stacks.matrix_sums(cofactors(*primals) * tangents[0].matrix)


@numpy_function
def det(a: ArrayLike) -> Array:
    """The determinant of each matrix. It has a gradient and a Hessian at singular ones too."""
    return _det(factor(as_matrices("det", a, square=True)))


@custom_jvp
def _slogdet(a: Factored) -> SlogdetResult:
    pivots, last = signed_pivots(a), [a.pivots.ndim - 1]
    sign = prims.add(prims.reduce_prod(prims.sign(pivots), last), 0)
    logs = prims.reduce_sum(prims.log(prims.absolute(pivots)), last)
    scaled_by = prims.convert(prims.reduce_sum(scaling.exponent(a.scales), last), logs.dtype)
    return SlogdetResult(sign, logs - scaled_by * math.log(2))


@_slogdet.defjvp
def _slogdet_jvp(
    primals: tuple[Factored], tangents: tuple[Factored]
) -> tuple[SlogdetResult, SlogdetResult]:
    result = _slogdet(*primals)
    dlog = stacks.matrix_sums(stacks.transposed(inverse_of(*primals)) * tangents[0].matrix)
    if dlog.dtype.kind != "c":
        return result, SlogdetResult(prims.zeros_like(dlog), dlog)
    return result, SlogdetResult(result.sign * 1j * prims.imag(dlog), prims.real(dlog))


@numpy_function
def slogdet(a: ArrayLike, *, method: str | None = None) -> SlogdetResult:
    """The sign of each determinant and the logarithm of its size, which cannot overflow."""
    require_choice("slogdet", "method", method, [None, "lu"])
    return _slogdet(factor(as_matrices("slogdet", a, square=True)))
