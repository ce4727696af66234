"""Ranks, pseudo-inverses and least squares: what ignores the small singular values of a matrix.

Derivatives are those along matrices of the same rank. They do not go through the singular vectors,
so they are right where singular values repeat.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ferrule import ops
from ferrule.core import dims
from ferrule.core.array import Array
from ferrule.core.source import located
from ferrule.numpy import reductions
from ferrule.numpy.arguments import numpy_function
from ferrule.numpy.arithmetic import squared_magnitude
from ferrule.numpy.conversion import cast, to_array
from ferrule.numpy.linalg.decompositions import svd
from ferrule.numpy.linalg.operands import as_floating, as_matrices
from ferrule.numpy.logic import where
from ferrule.numpy.shapes import with_rank
from ferrule.ops.checks import shape_error
from ferrule.ops.linalg import stacks
from ferrule.ops.linalg.stacks import adjoint, as_column
from ferrule.transforms.custom import custom_jvp


class _Truncated(NamedTuple):
    """A matrix and its decomposition, which is not differentiated; `kept` marks the rank."""

    matrix: Array
    u: Array
    s: Array
    vh: Array
    kept: Array


def _rounding_level(a: Array) -> Any:
    """The share of the largest singular value that rounding alone can give to another."""
    return ops.scalar(dims.maximum(*a.shape[-2:]), np.dtype(float)) * float(np.finfo(a.dtype).eps)


def _share_of_largest(s: Array, share: Any) -> Array:
    largest = reductions.max(s, -1, keepdims=True, initial=0)
    return largest * as_column(cast(share, s.dtype))


def _truncated(a: Array, rtol: Any, hermitian: bool = False) -> _Truncated:
    u, s, vh = svd(ops.stop_gradient(a), full_matrices=False, hermitian=hermitian)
    cutoff = _share_of_largest(s, _rounding_level(a) if rtol is None else rtol)
    return _Truncated(a, u, s, vh, ~(s <= cutoff))


def _reciprocals(a: _Truncated) -> Array:
    return as_column(where(a.kept, 1 / a.s, 0))


@custom_jvp
def _pinv(a: _Truncated) -> Array:
    return adjoint(a.vh) @ (_reciprocals(a) * adjoint(a.u))


def _if_exact(a: _Truncated, da: Array) -> Array:
    """Golub and Pereyra's derivative holds only if no more than rounding errors were cut off."""
    noise = _share_of_largest(a.s, 16 * _rounding_level(a.matrix))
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


def _one_tolerance(name: str, **tolerances: Any) -> Any:
    given = [value for value in tolerances.values() if value is not None]
    if len(given) > 1:
        raise ValueError(located(f"{name} was given both {' and '.join(tolerances)}. Give one."))
    return given[0] if given else None


@numpy_function
def pinv(a: Any, rcond: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Array:
    """The Moore-Penrose inverse.

    Singular values up to `rtol` (or `rcond`) times the largest count as zero. By default that is
    the longer side times the precision of the dtype.
    """
    x, rtol = (
        as_matrices("pinv", a, square=hermitian),
        _one_tolerance("pinv", rcond=rcond, rtol=rtol),
    )
    return _pinv(_truncated(stacks.hermitian_part(x) if hermitian else x, rtol, hermitian))


@numpy_function
def matrix_rank(A: Any, tol: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Array:
    """How many singular values exceed `tol`, or `rtol` times the largest, as in `pinv`."""
    _one_tolerance("matrix_rank", tol=tol, rtol=rtol)
    x = as_matrices("matrix_rank", with_rank(to_array(A), 2))
    s = svd(ops.stop_gradient(x), compute_uv=False, hermitian=hermitian)
    if tol is not None:
        return reductions.sum(s > as_column(to_array(tol)), -1)
    return reductions.sum(
        s > _share_of_largest(s, _rounding_level(x) if rtol is None else rtol), -1
    )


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
def lstsq(a: Any, b: Any, rcond: Any = None) -> tuple[Array, Array, Array, Array]:
    """The shortest `x` that minimises `norm(a @ x - b)`; the squared residuals, rank and spectrum.

    There is a residual for each column of `b`, whatever the rank. `rcond` is as in `pinv`.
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
    truncated = _truncated(a, rcond)
    x = _least_squares(truncated, sides)
    residuals = reductions.sum(squared_magnitude(sides - a @ x), -2)
    rank, s = reductions.sum(truncated.kept, -1), _spectrum(truncated)
    return ops.reshape(x, x.shape[:-1]) if b.ndim == 1 else x, residuals, rank, s


@custom_jvp
def _spectrum(a: _Truncated) -> Array:
    return a.s


@_spectrum.defjvp
def _spectrum_jvp(primals: tuple[_Truncated], tangents: tuple[_Truncated]) -> tuple[Array, Array]:
    (a,), da = primals, tangents[0].matrix
    u, _, vh = svd(a.matrix, full_matrices=False)
    return _spectrum(a), stacks.real_part(
        reductions.sum(stacks.conjugated(u) * (da @ adjoint(vh)), -2)
    )
