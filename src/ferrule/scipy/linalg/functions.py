"""Functions of matrices. Their derivative rules hold where eigenvalues repeat.

So the algorithms need not be differentiable, and are free to loop until they are done.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ferrule import numpy as xp
from ferrule import ops
from ferrule.control import fori_loop, while_loop
from ferrule.core.array import Array
from ferrule.jitting.function import jit
from ferrule.numpy.arguments import numpy_function, require_choice
from ferrule.numpy.linalg.operands import as_floating, as_matrices
from ferrule.ops import linalg
from ferrule.ops.checks import shape_error
from ferrule.ops.linalg import stacks
from ferrule.ops.linalg.stacks import adjoint, as_row, per_matrix
from ferrule.transforms.custom import custom_jvp


def _analytic(algorithm: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """The function that `algorithm` computes for finite matrices, with derivatives of any order."""

    @jit
    @functools.wraps(algorithm)
    def compiled(a: Array) -> Array:
        finite, a = stacks.sanitized(a)
        return a if 0 in a.shape else stacks.nan_unless(finite, algorithm(a))

    function = custom_jvp(compiled)
    function.defjvp(lambda a, da: (function(*a), linalg.frechet(compiled, *a, *da)))
    return function


def _norm(a: Array) -> Array:
    return xp.linalg.matrix_norm(a, ord=1)


def _identity(like: Array) -> Array:
    return stacks.identity(like.shape, like.dtype)


def _where(chosen: Array, x: Array, y: Array) -> Array:
    return ops.select(per_matrix(chosen, x.shape), x, y)


# --- The exponential, by scaling and squaring

# The degree of the Padé approximant, and the norm up to which it is exact to the precision
# (Higham, "The scaling and squaring method for the matrix exponential revisited", 2005).
_PADE = {32: (7, 3.9), 64: (13, 5.37)}


@_analytic
def _expm(a: Array) -> Array:
    degree, reach = _PADE[np.finfo(a.dtype).bits]
    # Powers of a matrix that is far from normal grow more slowly than its norm suggests, and
    # needless squarings lose digits.
    norm = _norm(a)
    unit = a / per_matrix(xp.where(norm == 0, 1, norm), a.shape)
    square = unit @ unit
    growth = norm * xp.maximum(_norm(square) ** (1 / 2), _norm(square @ unit) ** (1 / 3))
    squarings = xp.where(xp.isfinite(norm), xp.maximum(xp.ceil(xp.log2(growth / reach)), 0), 0)
    a = a * per_matrix(xp.exp2(-squarings), a.shape)

    c = [math.comb(degree, k) / math.perm(2 * degree, k) for k in range(degree + 1)]
    powers = [_identity(a), a @ a]
    powers += [powers[1] @ powers[1]]
    powers += [powers[2] @ powers[1]]

    def in_square(coefficients: list[float]) -> Array:
        low = sum(map(ops.mul, powers[1:], coefficients[1:4]), powers[0] * coefficients[0])
        high = list(map(ops.mul, powers[1:], coefficients[4:]))
        return low + powers[3] @ sum(high[1:], high[0]) if high else low

    even, odd = in_square(c[::2]), a @ in_square(c[1::2])
    return _squared(linalg.solve(linalg.factor(even - odd), 2 * odd), squarings)


def _squared(excess: Array, times: Array) -> Array:
    """`identity + excess`, squared so many `times`.

    A diagonal entry is kept apart from its 1 until it has moved away from it. Otherwise the slow
    modes of a stiff matrix, which scaling has made tiny, would be rounded away.
    """

    def with_ones(x: Array, ones: Array) -> Array:
        return x + _identity(x) * as_row(ones)

    def square(done: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        x, ones = state
        merged = xp.where(abs(xp.linalg.diagonal(x)) > 0.5, ones, 0)
        x, ones = with_ones(x, merged), ones - merged
        following = x @ x + x * (as_row(ones) + stacks.as_column(ones))
        return _where(done < times, following, x), ones

    start = excess, xp.ones(excess.shape[:-1], times.dtype)
    return with_ones(*fori_loop(0, xp.max(times, initial=0).astype(int), square, start))


@numpy_function
def expm(A: Any) -> Array:
    """The exponential of each matrix."""
    return _expm(as_matrices("expm", A, square=True))


@numpy_function
def expm_frechet(A: Any, E: Any, *, compute_expm: bool = True) -> Any:
    """`expm(A)` if asked for, and its derivative in the direction `E`."""
    a, e = as_floating("expm_frechet", A, E)
    stacks.require_matrices("expm_frechet", a, square=True)
    if a.shape != e.shape:
        raise shape_error(f"expm_frechet has shapes {a.shape} and {e.shape}. Make them equal.")
    slope = linalg.frechet(_expm, a, e)
    return (_expm(a), slope) if compute_expm else slope


# --- The principal square root and logarithm, from the triangular Schur form


def _triangular_root(t: Array) -> Array:
    """Column `j` of `r @ r = t` is a triangular system in the columns before it."""
    # Adding zero puts a negative number on the upper side of the cut, whatever its rounding.
    roots = xp.sqrt(xp.linalg.diagonal(t) + 0)
    positions = xp.arange(t.shape[-1])

    def fill(j: Array, r: Array) -> Array:
        column, sums = xp.where(positions < j, t[..., j], 0), roots + roots[..., j, None]
        # Two zero eigenvalues leave an entry free if nothing couples them, and 0 will do.
        free = (positions >= j) | ((sums == 0) & (column == 0))
        system = xp.where(stacks.on_diagonal(t.shape), as_row(xp.where(free, 1, sums)), r)
        above = linalg.triangular_solve(system, stacks.as_column(column), lower=False)[..., 0]
        above = xp.where(free & (above != 0), math.nan, above)
        return r.at[..., j].set(xp.where(positions == j, roots, above))

    return fori_loop(0, t.shape[-1], fill, xp.zeros_like(t))


def _through_schur(on_triangle: Callable[[Array], Array], a: Array) -> Array:
    t, z = linalg.schur(a)
    result = z @ on_triangle(t) @ adjoint(z)
    if a.dtype.kind == "c":
        return result
    # A zero eigenvalue that rounding has made negative leaves about this much in a square root.
    noise = 16 * math.sqrt(np.finfo(a.dtype).eps)
    return stacks.nan_unless(_norm(result.imag) <= noise * _norm(result), result.real)


@_analytic
def _sqrtm(a: Array) -> Array:
    return _through_schur(_triangular_root, a)


@numpy_function
def sqrtm(A: Any) -> Array:
    """The principal square root. It is NaN for a real matrix whose root is not real."""
    return _sqrtm(as_matrices("sqrtm", A, square=True))


# Within this distance of the identity, so many points of Gauss's rule give every digit.
_LOG_REACH, _LOG_POINTS = 0.25, 8
_MOST_ROOTS = 1100


def _triangular_log(t: Array) -> Array:
    """Take roots until near the identity, and there integrate `x / (1 + s x)` from 0 to 1."""
    identity, eigenvalues = _identity(t), xp.linalg.diagonal(t) + 0
    regular = xp.all(eigenvalues != 0, axis=-1)

    def far(state: tuple[Array, Array]) -> Array:
        return (_norm(state[0] - identity) > _LOG_REACH) & (state[1] < _MOST_ROOTS)

    def take_root(state: tuple[Array, Array]) -> tuple[Array, Array]:
        return _where(far(state), _triangular_root(state[0]), state[0]), state[1] + far(state)

    start = _where(regular, t, identity), xp.zeros(t.shape[:-2], eigenvalues.real.dtype)
    near, roots = while_loop(lambda state: xp.any(far(state)), take_root, start)
    x = near - identity
    points, weights = (
        xp.asarray(v, roots.dtype) for v in np.polynomial.legendre.leggauss(_LOG_POINTS)
    )

    def add_point(k: Array, total: Array) -> Array:
        term = linalg.triangular_solve(identity + x * ((points[k] + 1) / 2), x, lower=False)
        return total + term * (weights[k] / 2)

    total = fori_loop(0, _LOG_POINTS, add_point, xp.zeros_like(x)) * per_matrix(2**roots, t.shape)
    exact = xp.where(stacks.on_diagonal(t.shape), as_row(xp.log(eigenvalues)), total)
    return stacks.nan_unless(regular, exact)


@_analytic
def _logm(a: Array) -> Array:
    return _through_schur(_triangular_log, a)


@numpy_function
def logm(A: Any) -> Array:
    """The principal logarithm. It is NaN for a real matrix whose logarithm is not real."""
    return _logm(as_matrices("logm", A, square=True))


# --- The polar decomposition


@custom_jvp
def _isometry(a: Array) -> Array:
    """The nearest matrix with orthonormal columns to one that is not wide."""
    u, _, vh = linalg.svd(a)
    return u @ vh


@_isometry.defjvp
def _isometry_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (a,), (da,) = primals, tangents
    u = _isometry(a)
    p, inside = stacks.hermitian_part(adjoint(u) @ a), adjoint(u) @ da
    du = u @ linalg.lyapunov(p, inside - adjoint(inside))
    if a.shape[-2] != a.shape[-1]:
        du = du + adjoint(linalg.solve(linalg.factor(p), adjoint(da - u @ inside)))
    return u, du


@numpy_function
def polar(a: Any, side: str = "right", *, method: str = "svd") -> tuple[Array, Array]:
    """The nearest `u` with orthonormal columns or rows, and a positive semidefinite `p`.

    `a` is `u @ p`, or if `side` is "left", `p @ u`.
    """
    require_choice("polar", "side", side, ["right", "left"])
    require_choice("polar", "method", method, ["svd"])
    a = as_matrices("polar", a)
    u = adjoint(_isometry(adjoint(a))) if a.shape[-2] < a.shape[-1] else _isometry(a)
    return u, stacks.hermitian_part(adjoint(u) @ a if side == "right" else a @ adjoint(u))
