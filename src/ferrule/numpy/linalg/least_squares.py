"""Ranks, pseudo-inverses and least squares: what ignores the small singular values of a matrix.

Derivatives are those along matrices of the same rank. They do not go through the singular vectors,
so they are right where singular values repeat.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ferrule import primitives as prims
from ferrule.core import dims
from ferrule.core.array import Array, ArrayLike
from ferrule.core.source import located
from ferrule.numpy import reductions
from ferrule.numpy.arguments import numpy_function
from ferrule.numpy.arithmetic import squared_magnitude
from ferrule.numpy.conversion import cast, to_array
from ferrule.numpy.linalg.decompositions import svd
from ferrule.numpy.linalg.operands import as_floating, as_hermitian, as_matrices
from ferrule.numpy.logic import where
from ferrule.numpy.shapes import with_rank
from ferrule.primitives.checks import shape_error
from ferrule.primitives.linalg import scaling, stacks
from ferrule.primitives.linalg.stacks import adjoint, as_column
from ferrule.primitives.linalg.svd import svd_p
from ferrule.primitives.value_checks import checked
from ferrule.transforms.custom.functions import custom_jvp


class _Truncated(NamedTuple):
    """A matrix and its decomposition, which is not differentiated; `kept` marks the rank."""

    matrix: Array
    u: Array
    s: Array
    vh: Array
    kept: Array


def _rounding_level(a: Array) -> Array:
    """The part of the largest singular value that rounding alone can give to another."""
    return prims.scalar(dims.maximum(*a.shape[-2:]), np.dtype(float)) * float(np.finfo(a.dtype).eps)


def _cutoff(s: Array, ratio: ArrayLike) -> Array:
    largest = reductions.max(s, -1, keepdims=True, initial=0)
    return largest * as_column(cast(ratio, s.dtype))


def _normalised(a: Array) -> tuple[Array, Array]:
    """Entries of about 1, and the exponent that this took off. The derivatives square `pinv(a)`."""
    power = scaling.exponent(stacks.largest_entry(a))
    return scaling.ldexp(a, -power), power


def _truncated(a: Array, rtol: ArrayLike | None, hermitian: bool = False) -> _Truncated:
    u, s, vh = svd(prims.stop_gradient(a), full_matrices=False, hermitian=hermitian)
    cutoff = _cutoff(s, _rounding_level(a) if rtol is None else rtol)
    return _Truncated(a, u, s, vh, ~(s <= cutoff))


def _reciprocals(a: _Truncated) -> Array:
    return as_column(where(a.kept, 1 / a.s, 0))


@custom_jvp
def _pinv(a: _Truncated) -> Array:
    return adjoint(a.vh) @ (_reciprocals(a) * adjoint(a.u))


def _if_exact(a: _Truncated, da: Array) -> Array:
    """Golub and Pereyra's derivative holds only if no more than rounding errors were cut off."""
    noise = _cutoff(a.s, 16 * _rounding_level(a.matrix))
    exact = reductions.all(a.kept | (a.s <= noise), -1)
    return stacks.unreliable(stacks.per_matrix(~exact, da.shape), da)


def _tall_tangent(a: Array, x: Array, da: Array) -> Array:
    """The tangent of `x = pinv(a)`, grouped so that no product is square in the longer side."""
    left, right = x @ adjoint(x) @ adjoint(da), adjoint(x @ da) @ x
    return left + right - (left @ a + x @ da) @ x - x @ a @ right


@_pinv.defjvp
def _pinv_jvp(primals: tuple[_Truncated], tangents: tuple[_Truncated]) -> tuple[Array, Array]:
    (a,), da = primals, tangents[0].matrix
    inverse = _pinv(a)
    operands = a.matrix, inverse, _if_exact(a, da)
    if dims.minimum(*da.shape[-2:]) == da.shape[-1]:
        return inverse, _tall_tangent(*operands)
    return inverse, adjoint(_tall_tangent(*map(adjoint, operands)))


def _one_tolerance(name: str, **tolerances: ArrayLike | None) -> Any:
    given = [value for value in tolerances.values() if value is not None]
    if len(given) > 1:
        raise ValueError(located(f"{name} was given both {' and '.join(tolerances)}. Give one."))
    return given[0] if given else None


@numpy_function
def pinv(
    a: ArrayLike,
    rcond: ArrayLike | None = None,
    hermitian: bool = False,
    *,
    rtol: ArrayLike | None = None,
) -> Array:
    """The Moore-Penrose inverse.

    Singular values up to `rtol` (or `rcond`) times the largest count as zero. By default that is
    the longer side times the precision of the dtype.
    """
    x, rtol = (
        as_matrices("pinv", a, square=hermitian),
        _one_tolerance("pinv", rcond=rcond, rtol=rtol),
    )
    if hermitian:
        x = stacks.hermitian_from_lower(as_hermitian("pinv", x, lower=True, symmetrize=None))
    x, power = _normalised(x)
    return scaling.ldexp(_pinv(_truncated(x, rtol, hermitian)), -power)


@numpy_function
def matrix_rank(
    A: ArrayLike,
    tol: ArrayLike | None = None,
    hermitian: bool = False,
    *,
    rtol: ArrayLike | None = None,
) -> Array:
    """How many singular values exceed `tol`, or `rtol` times the largest, as in `pinv`."""
    _one_tolerance("matrix_rank", tol=tol, rtol=rtol)
    x = as_matrices("matrix_rank", with_rank(to_array(A), 2))
    x, power = _normalised(prims.stop_gradient(stacks.lower_part(x) if hermitian else x))
    s = checked(
        prims.is_finite,
        "a matrix that holds NaN or an infinity has no rank. Replace those entries first.",
        svd(x, compute_uv=False, hermitian=hermitian),
        error=np.linalg.LinAlgError,
    )
    if tol is not None:
        return reductions.sum(scaling.ldexp(s, power) > as_column(to_array(tol)), -1)
    return reductions.sum(s > _cutoff(s, _rounding_level(x) if rtol is None else rtol), -1)


@custom_jvp
def _least_squares(a: _Truncated, b: Array) -> Array:
    # Factor by factor, since forming the pseudo-inverse would spoil the residual.
    return adjoint(a.vh) @ (_reciprocals(a) * (adjoint(a.u) @ b))


@_least_squares.defjvp
def _least_squares_jvp(
    primals: tuple[_Truncated, Array], tangents: tuple[_Truncated, Array]
) -> tuple[Array, Array]:
    (a, b), db = primals, tangents[1]
    x, p, da = _least_squares(a, b), _pinv(a), _if_exact(a, tangents[0].matrix)
    turned = adjoint(da) @ (adjoint(p) @ x)
    pulled = adjoint(p) @ (adjoint(da) @ (b - a.matrix @ x))
    return x, p @ (db + pulled - da @ x - a.matrix @ turned) + turned


@numpy_function
def lstsq(
    a: ArrayLike, b: ArrayLike, rcond: ArrayLike | None = None
) -> tuple[Array, Array, Array, Array]:
    """The shortest `x` that minimises `norm(a @ x - b)`; the squared residuals, rank and spectrum.

    There is a residual for each column of `b`, whatever the rank. `rcond` is as in `pinv`. A matrix
    that is not finite gives NaN, and the rank -1.
    """
    a, b = as_floating("lstsq", a, b)
    stacks.require_matrices("lstsq", a)
    sides = as_column(b) if b.ndim == 1 else b
    if sides.ndim < 2 or sides.shape[-2] != a.shape[-2]:
        raise shape_error(
            f"lstsq has matrices of shape {a.shape}, so the right-hand side needs {a.shape[-2]} "
            f"rows, but its shape is {b.shape}. Pass one vector, or columns."
        )
    if rcond is not None:  # NumPy takes a negative one as the precision of the dtype.
        rcond = where(to_array(rcond) < 0, float(np.finfo(a.dtype).eps), rcond)
    unit, power = _normalised(a)
    truncated = _truncated(unit, rcond)
    x = _least_squares(truncated, sides)
    residuals = reductions.sum(squared_magnitude(sides - unit @ x), -2)
    x = scaling.ldexp(x, prims.broadcast_to(-power, x.shape[:-2]))
    rank = where(stacks.all_finite(a), reductions.sum(truncated.kept, -1), -1)
    s = scaling.ldexp(_spectrum(truncated), power)
    return prims.reshape(x, x.shape[:-1]) if b.ndim == 1 else x, residuals, rank, s


@custom_jvp
def _spectrum(a: _Truncated) -> Array:
    return a.s


@_spectrum.defjvp
def _spectrum_jvp(primals: tuple[_Truncated], tangents: tuple[_Truncated]) -> tuple[Array, Array]:
    _, (ds,) = svd_p.rules["jvp"](
        [primals[0].matrix], [tangents[0].matrix], vectors="none", smooth=False
    )
    return _spectrum(*primals), ds
