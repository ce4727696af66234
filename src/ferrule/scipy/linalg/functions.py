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
from ferrule import primitives as prims
from ferrule.control.branches import cond
from ferrule.control.loops import fori_loop, while_loop
from ferrule.core.array import Array
from ferrule.jitting.function import jit
from ferrule.numpy.arguments import numpy_function, require_choice
from ferrule.numpy.linalg.operands import as_floating, as_matrices
from ferrule.primitives import linalg
from ferrule.primitives.checks import shape_error
from ferrule.primitives.linalg import scaling, stacks, ties
from ferrule.primitives.linalg.functions import by_doubling
from ferrule.primitives.linalg.stacks import adjoint, as_column, as_row, per_matrix
from ferrule.transforms.custom.functions import custom_jvp
from ferrule.typing import ArrayLike


def _compiled(algorithm: Callable[..., Array]) -> Callable[..., Array]:
    """`algorithm(a, *directions)` computes a function or a derivative, for finite matrices."""

    @jit
    @functools.wraps(algorithm)
    def compiled(*operands: Array) -> Array:
        finite, operands = zip(*map(stacks.sanitized, operands), strict=True)
        if 0 in operands[0].shape:
            return operands[0]
        return stacks.nan_unless(functools.reduce(prims.bitwise_and, finite), algorithm(*operands))

    return compiled


@functools.partial(custom_jvp, nondiff_argnums=(0,))
def _analytic(function: Callable[..., Array], a: Array) -> Array:
    return function(a)


@_analytic.defjvp
def _analytic_jvp(
    function: Callable[..., Array], primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    return _analytic(function, *primals), linalg.frechet(*primals, *tangents, function=function)


def _norm(a: Array) -> Array:
    return xp.linalg.matrix_norm(a, ord=1)


def _identity(like: Array) -> Array:
    return stacks.identity(like.shape, like.dtype)


def _where(chosen: Array, x: Array, y: Array) -> Array:
    return prims.select(per_matrix(chosen, x.shape), x, y)


# --- The exponential, by scaling and squaring

# The degree of the Padé approximant, and the norm up to which it is exact to the precision
# (Higham, "The scaling and squaring method for the matrix exponential revisited", 2005).
_PADE = {32: (7, 3.9), 64: (13, 5.37)}
_BALANCING_SWEEPS = 10


def _exponential(a: Array) -> Array:
    """A matrix of large norm is balanced first, and its result is NaN if rounding decides it."""
    eps = float(np.finfo(a.dtype).eps)

    def is_large(x: Array) -> Array:
        return _norm(x) > eps**-0.3

    ratios = _balancing_ratios(a, is_large(a))
    a = a * ratios
    doubtful = is_large(a)

    def attempt(number: Array, results: tuple[Array, Array]) -> tuple[Array, Array]:
        return _scaled_and_squared(cond(number == 0, lambda: a, lambda: _nudged(a))), results[0]

    is_repeated = xp.any(doubtful)
    latest, earlier = fori_loop(0, 1 + is_repeated, attempt, (a, a))

    def checked() -> Array:
        is_stable = stacks.all_finite(earlier) & (
            _norm(earlier - latest) <= _norm(earlier) * eps**0.2
        )
        return stacks.nan_unless(~doubtful | is_stable, earlier)

    return cond(is_repeated, checked, lambda: latest) * stacks.transposed(ratios)


def _balancing_ratios(a: Array, wanted: Array) -> Array:
    """Powers of 2, `d[i] / d[j]`, that make each row about as large as its column."""

    def sweep(_: Array, ratios: Array) -> Array:
        sizes = xp.maximum(abs(a) * ratios, 1)
        steps = xp.trunc((xp.log2(sizes.max(-2)) - xp.log2(sizes.max(-1))) / 4)
        d = xp.exp2(xp.where(wanted[..., None], steps, 0))
        return ratios * as_column(d) / as_row(d)

    return fori_loop(0, _BALANCING_SWEEPS * xp.any(wanted), sweep, xp.ones_like(a.real))


def _nudged(a: Array) -> Array:
    """`a` changed by a rounding error. It damps less, since damping can hide any error."""
    roots, eps = xp.sqrt(abs(a)), float(np.finfo(a.dtype).eps)
    return a + _identity(a) * as_column((roots * eps * stacks.transposed(roots)).sum(-1))


def _scaled_and_squared(a: Array) -> Array:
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
        low = sum(map(prims.mul, powers[1:], coefficients[1:4]), powers[0] * coefficients[0])
        high = list(map(prims.mul, powers[1:], coefficients[4:]))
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
        following = x @ x + x * (as_row(ones) + as_column(ones))
        return _where(done < times, following, x), ones

    start = excess, xp.ones(excess.shape[:-1], times.dtype)
    return with_ones(*fori_loop(0, xp.max(times, initial=0).astype(int), square, start))


@_compiled
def _expm(a: Array, *directions: Array) -> Array:
    return by_doubling(_exponential, a, directions, xp.zeros(a.shape[:-2], int))


@numpy_function
def expm(A: ArrayLike) -> Array:
    """The exponential of each matrix."""
    return _analytic(_expm, as_matrices("expm", A, square=True))


@numpy_function
def expm_frechet(A: ArrayLike, E: ArrayLike, *, compute_expm: bool = True) -> Any:
    """`expm(A)` if asked for, and its derivative in the direction `E`."""
    a, e = as_floating("expm_frechet", A, E)
    stacks.require_matrices("expm_frechet", a, square=True)
    if a.shape != e.shape:
        raise shape_error(f"expm_frechet has shapes {a.shape} and {e.shape}. Make them equal.")
    derivative = linalg.frechet(a, e, function=_expm)
    return (_analytic(_expm, a), derivative) if compute_expm else derivative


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
        system = stacks.with_diagonal(r, xp.where(free, 1, sums))
        above = linalg.triangular_solve(system, as_column(column), lower=False)[..., 0]
        above = xp.where(free & (above != 0), math.nan, above)
        return r.at[..., j].set(xp.where(positions == j, roots, above))

    return fori_loop(0, t.shape[-1], fill, xp.zeros_like(t))


def _on_the_cut(t: Array) -> Array:
    """Which eigenvalues are negative, or so nearly that rounding has chosen their side."""
    values = xp.linalg.diagonal(t)
    return abs(values.imag) < -values.real * stacks.noise_level(t.dtype)


def _from_schur(
    function: Callable[[Array], Array], a: Array, t: Array, z: Array, directions: list[Array]
) -> Array:
    """With `directions` in the basis `z`. Doubling `t` keeps each repeated eigenvalue exact."""
    power = scaling.exponent(stacks.largest_entry(t))
    result = z @ by_doubling(function, t, directions, power) @ adjoint(z)
    if a.dtype.kind == "c":
        return result
    return stacks.nan_unless(~xp.any(_on_the_cut(t), -1), result.real)


# Rounding can make a zero eigenvalue of a non-normal matrix this many times the noise level.
_ZERO_NOISE = 16


def _semidefinite_schur(a: Array) -> list[Array]:
    """The Schur form with zero eigenvalues last, cleared of what rounding left in their block.

    Its root would otherwise divide noise by noise, or be complex.
    """
    t, z = linalg.schur(a)
    values, sizes, eps = xp.linalg.diagonal(t), abs(z), float(np.finfo(a.dtype).eps)
    noise = _norm(a * stacks.noise_level(a.dtype))[..., None]
    small = abs(values) <= _ZERO_NOISE * noise
    # A small eigenvalue that did not come from cancellation, as in a diagonal matrix, is kept.
    rounding = xp.sum(sizes * (abs(a) * (2 * eps) @ sizes), -2)
    zero = abs(values) <= rounding
    zero = small & (zero if a.dtype.kind == "c" else zero | _on_the_cut(t))
    # Far from normal, rounding inflates a zero eigenvalue further, but not its singular value.
    place = xp.sum(as_row(abs(values)) > as_column(abs(values)), -1)
    singular = xp.take_along_axis(linalg.singular_values(a), place, -1, mode="clip")
    grown = (abs(values) > 4 * singular) & (abs(values) <= rounding * eps ** (-1 / 3))
    zero = zero | (grown & (singular <= noise))
    doubtful = zero | (small & (xp.count_nonzero(sizes, -2) > 1))
    t, z = linalg.reordered(stacks.with_diagonal(t, xp.where(zero, 0, values)), z, ~doubtful)
    last = xp.arange(a.shape[-1]) >= xp.sum(~doubtful, -1, keepdims=True)
    diagonal, noise = abs(xp.linalg.diagonal(t)), noise[..., None]
    # An entry that outweighs the eigenvalues that it couples grows in the root.
    grows = abs(t) > as_row(diagonal) + as_column(diagonal)
    limit = xp.where(as_column(last), eps ** (-1 / 3) / 16, 0)
    is_noise = abs(t) <= noise * xp.where(grows, limit, 1)
    cleared = as_row(last) & ~stacks.on_diagonal(t.shape) & is_noise
    return [xp.where(cleared, 0, t), z]


@_compiled
def _sqrtm(a: Array, *directions: Array) -> Array:
    t, z = _semidefinite_schur(a)
    zero = xp.linalg.diagonal(t) == 0

    def turned(e: Array) -> Array:
        """Between zero eigenvalues, anything but noise makes the derivative infinite."""
        e, noise = adjoint(z) @ e @ z, _norm(e * (_ZERO_NOISE * stacks.noise_level(a.dtype)))
        return xp.where(
            as_row(zero) & as_column(zero) & (abs(e) <= per_matrix(noise, e.shape)), 0, e
        )

    return _from_schur(_triangular_root, a, t, z, list(map(turned, directions)))


@numpy_function
def sqrtm(A: ArrayLike) -> Array:
    """The principal square root, of a semidefinite matrix too. It is real or NaN for a real one."""
    return _analytic(_sqrtm, as_matrices("sqrtm", A, square=True))


# Within this distance of the identity, Gauss's rule with this many points is exact to rounding.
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
    return stacks.nan_unless(regular, stacks.with_diagonal(total, xp.log(eigenvalues)))


@_compiled
def _logm(a: Array, *directions: Array) -> Array:
    t, z = linalg.schur(a)
    return _from_schur(_triangular_log, a, t, z, [adjoint(z) @ e @ z for e in directions])


@numpy_function
def logm(A: ArrayLike) -> Array:
    """The principal logarithm. It is NaN for a real matrix whose logarithm is not real."""
    return _analytic(_logm, as_matrices("logm", A, square=True))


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
    p = stacks.hermitian_part(adjoint(u) @ a)
    # At a singular matrix `u` jumps, unless it is real and square and has only a sign to choose.
    s = linalg.eigh(prims.stop_gradient(p))[0]
    allowed = (xp.asarray(a.shape[-2] - a.shape[-1]) == 0) & (a.dtype.kind != "c")
    jumps = xp.sum(s <= ties.noise_of(s), -1) > allowed
    da = da * stacks.nan_unless(~jumps, xp.ones_like(a))
    inside = adjoint(u) @ da
    du = u @ linalg.lyapunov(p, inside)
    if a.shape[-2] != a.shape[-1]:
        du = du + adjoint(linalg.solve(linalg.factor(p), adjoint(da - u @ inside)))
    return u, du


@numpy_function
def polar(a: ArrayLike, side: str = "right", *, method: str = "svd") -> tuple[Array, Array]:
    """The nearest `u` with orthonormal columns or rows, and a positive semidefinite `p`.

    `a` is `u @ p`, or if `side` is "left", `p @ u`.
    """
    require_choice("polar", "side", side, ["right", "left"])
    require_choice("polar", "method", method, ["svd"])
    a = as_matrices("polar", a)
    u = adjoint(_isometry(adjoint(a))) if a.shape[-2] < a.shape[-1] else _isometry(a)
    return u, stacks.hermitian_part(adjoint(u) @ a if side == "right" else a @ adjoint(u))
