"""Solvers of `A(x) = b`. Their derivatives are further solves, and store no iterations.

A failure raises, since the solve for a derivative has no result in which to report it.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

from ferrule import lax
from ferrule import numpy as xp
from ferrule import primitives as prims
from ferrule.core.array import Array
from ferrule.core.source import located
from ferrule.core.types import INDEX
from ferrule.lax.implicit import promoted_by
from ferrule.numpy.arguments import as_integer
from ferrule.numpy.promotion import FLOAT64
from ferrule.primitives.checks import require_kind, shape_error
from ferrule.primitives.value_checks import checked
from ferrule.scipy.sparse import methods
from ferrule.scipy.sparse.arrays import Matrix, as_matrix
from ferrule.scipy.sparse.direct import spsolve
from ferrule.scipy.sparse.eigen import eigsh
from ferrule.scipy.sparse.methods import Method, Operator, Vector, length, plus
from ferrule.scipy.sparse.operators import LinearOperator, as_traced
from ferrule.scipy.sparse.superlu import HostLU
from ferrule.transforms.derivatives import linear_transpose
from ferrule.tree_util import tree_leaves, tree_map
from ferrule.typing import ArrayLike

__all__ = ["HostLU", "LinearOperator", "bicgstab", "cg", "eigsh", "gmres", "spsolve"]

_DEFAULT_TOL = 1e-5
_FRACTION_BITS, _EXPONENT_BIAS = 52, 1023  # of float64
# The true residual that rounding may leave beyond the tolerance, relative to the right-hand side.
_MOST_DRIFT = {"float16": 0.2, "float32": 0.02, "float64": 1e-7}


def _as_operator(operator: Matrix | Operator) -> Operator:
    if callable(operator):
        return as_traced(operator)
    matrix = as_matrix(operator)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise shape_error(
            f"an operator has shape {matrix.shape}. Give a square matrix or a function."
        )
    return lambda x: matrix @ x


def _as_guess(guess: ArrayLike, side: Array) -> Array:
    guess = xp.asarray(guess)
    if guess.shape != side.shape:
        raise shape_error(f"x0 has shape {guess.shape} where b has {side.shape}. Make them alike.")
    return lax.stop_gradient(guess.astype(side.dtype))


def _as_limit(name: str, value: ArrayLike, kinds: str) -> Array:
    limit = lax.stop_gradient(xp.asarray(value))
    require_kind(name, limit.type, kinds)
    if limit.shape:
        raise ValueError(located(f"{name} cannot be {value}. Give one number, from 0 up."))
    return checked(lambda x: x >= 0, f"{name} cannot be negative. Give a number from 0 up.", limit)


def _largest(x: object) -> Array:
    sizes = (xp.max(abs(leaf), initial=0) for leaf in tree_leaves(x))
    return functools.reduce(xp.maximum, sizes)


def _exponent(size: Array) -> Array:
    """That of the power of 2 next below `size`; 0 if it is 0 or not finite."""
    usable = xp.where((size > 0) & (size < math.inf), size.astype(FLOAT64), 1)
    return (prims.bitcast(usable, INDEX) >> _FRACTION_BITS) - _EXPONENT_BIAS


def _power(exponent: Array) -> Array:
    """`2**exponent`, in far fewer operations to compile than `ldexp` takes."""
    biased = xp.clip(exponent + _EXPONENT_BIAS, 1, 2 * _EXPONENT_BIAS)
    return prims.bitcast(biased << _FRACTION_BITS, FLOAT64)


def _times(x: Vector, factor: Array) -> Vector:
    return tree_map(lambda leaf: leaf * factor.astype(xp.finfo(leaf.dtype).dtype), x)


def _identity(x: Vector) -> Vector:
    return x


def _scaling(exponent: Array, operator: Operator = _identity) -> Operator:
    """`operator` times `2**exponent`: half on either side, so that no step leaves the range."""
    before, after = _power(exponent >> 1), _power(exponent - (exponent >> 1))
    return lambda x: _times(operator(_times(x, before)), after)


def _normalised(operator: Operator[Vector], x: Vector) -> tuple[Operator[Vector], Array, Vector]:
    """`operator / 2**exponent`, whose image of `x` is near 1; that exponent; and that image."""
    size = _largest(x)
    limits = xp.finfo(size.dtype)

    # If the first image overflows or underflows, a second is taken of a smaller or a larger `x`.
    def going(carry: tuple[Array, Array, Array, Vector]) -> Array:
        tries, _, size, _ = carry
        return (tries == 0) | ((tries == 1) & ~((size >= limits.tiny) & (size < math.inf)))

    def probe(carry: tuple[Array, Array, Array, Vector]) -> tuple[Array, Array, Array, Vector]:
        tries, _, size, _ = carry
        shift = tries * xp.where(size < 1, 1, -1) * (limits.maxexp // 2)
        image = operator(_times(x, _power(shift)))
        return tries + 1, shift, _largest(image), image

    zero = xp.zeros((), INDEX)  # a Python integer would be checked for overflow at each use
    _, shift, size, image = lax.while_loop(going, probe, (zero, zero, xp.zeros_like(size), x))
    exponent = _exponent(size)
    return _scaling(shift - exponent, operator), exponent - shift, _scaling(-exponent)(image)


@dataclasses.dataclass(frozen=True)
class _Failure:
    name: str

    def __call__(self, steps_and_one: int) -> Exception:
        return RuntimeError(
            located(
                f"{self.name} did not converge in {steps_and_one - 1} steps, for its result or a "
                "derivative. Check that A is not singular (for cg, that it is positive definite); "
                "raise maxiter, tol or (for gmres) restart, give M, or use float64. To accept "
                "whatever maxiter steps reach, pass tol=0."
            )
        )


@dataclasses.dataclass(frozen=True)
class _Solver:
    name: str
    method: Method
    M: Operator | None
    x0: object
    tol: Array
    atol: Array
    maxiter: Array
    size_of_b: Array | None  # its largest element, if there is an `atol`

    def __call__(self, A: Operator[Vector], side: Vector) -> Vector:
        # The side and the operators are scaled to 1, so that no square overflows or underflows.
        size = _largest(side)
        of_side = _exponent(size)
        side = _scaling(-of_side)(side)
        M, _, preconditioned = (_identity, 0, side) if self.M is None else _normalised(self.M, side)
        A, of_A, image = _normalised(A, preconditioned)
        eps = float(xp.finfo(size.dtype).eps)
        enough = xp.maximum(self._enough(length(side), size, of_side), eps * eps)

        def going(carry: tuple[Array, Vector, Vector, object]) -> Array:
            steps, _, r, _ = carry
            return (length(r) > enough) & (steps < self.maxiter)

        x, r = self._start(A, side, of_A - of_side)
        state, step = self.method(A, M, r, enough)
        start = xp.asarray(0), x, r, state
        steps, x, r, _ = lax.while_loop(going, lambda c: (c[0] + 1, *step(*c[1:])), start)
        # The running residual drifts from the true one: a little by rounding, and far if `A` is
        # singular.
        left = length(plus(side, -1, A(x)))
        drift = _MOST_DRIFT[size.dtype.name] * length(side)
        converged = (length(r) <= enough) & (left <= 2 * enough + drift)
        accepted = converged | ((self.tol == 0) & (self.atol == 0) & xp.isfinite(left))
        # As elsewhere, NaN in the problem gives NaN. Only a problem that is finite raises.
        failed = ~accepted & xp.isfinite(_largest(image)) & xp.isfinite(size)
        zero = prims.check_bounds(
            xp.where(failed, steps + 1, 0).astype(INDEX), 1, _Failure(self.name)
        )
        x = _scaling(of_side - of_A)(x)
        return tree_map(lambda leaf: xp.where(accepted & (zero == 0), leaf, math.nan), x)

    def _enough(self, scaled_length: Array, size: Array, exponent: Array) -> Array:
        relative = self.tol * scaled_length
        if self.size_of_b is None:
            return relative
        # `atol` is in the units of `b`. A derivative's side may be all below it, yet matter.
        absolute = self.atol.astype(FLOAT64) * _power(-exponent)
        capped = xp.minimum(absolute, _DEFAULT_TOL * scaled_length)
        is_like_b = xp.isclose(size, self.size_of_b, atol=0)
        return xp.maximum(relative, xp.where(is_like_b, absolute, capped))

    def _start(self, A: Operator[Vector], side: Vector, exponent: Array) -> tuple[Vector, Vector]:
        """The first guess and its residual. For a derivative's side, 0 may be the better guess."""
        zero = tree_map(xp.zeros_like, side)
        if self.x0 is None:
            return zero, side
        guess = _scaling(exponent)(self.x0)
        left = plus(side, -1, A(guess))
        better = length(left) < length(side)
        return tree_map(functools.partial(xp.where, better), (guess, left), (zero, side))


def _krylov_solver(name: str, method: Method, systems: str) -> Callable[..., tuple[Any, None]]:
    def solve(
        A: Matrix | Operator,
        b: object,
        x0: object = None,
        *,
        tol: ArrayLike = _DEFAULT_TOL,
        atol: ArrayLike = 0.0,
        maxiter: ArrayLike | None = None,
        M: Matrix | Operator | None = None,
        rtol: ArrayLike | None = None,
    ) -> tuple[Any, None]:
        is_matrix = not callable(A) or hasattr(A, "matvec")
        b = tree_map(xp.asarray, b, is_leaf=(lambda whole: True) if is_matrix else None)
        if not tree_leaves(b):
            raise TypeError(located(f"{name} was given no arrays in b. Give at least one."))
        A, M = _as_operator(A), None if M is None else _as_operator(M)
        b = promoted_by(A, b, "b", weak_only=False)
        if maxiter is None:
            maxiter = 10 * sum(x.size for x in tree_leaves(b))
        has_atol = not (isinstance(atol, (int, float)) and atol == 0)
        forwards = _Solver(
            name,
            method,
            M,
            None if x0 is None else tree_map(lambda side, x: _as_guess(x, side), b, x0),
            _as_limit("tol", tol, "iuf") if rtol is None else _as_limit("rtol", rtol, "iuf"),
            _as_limit("atol", atol, "iuf"),
            _as_limit("maxiter", maxiter, "iu"),
            _largest(lax.stop_gradient(b)) if has_atol else None,
        )
        is_real = not any(map(xp.iscomplexobj, tree_leaves(b)))
        if method is methods.conjugate_gradients and is_real:
            return lax.custom_linear_solve(A, b, forwards, symmetric=True, rtol=math.inf), None
        backwards = forwards
        if M is not None:
            backwards = dataclasses.replace(forwards, M=lambda y: linear_transpose(M, y)(y)[0])
        return lax.custom_linear_solve(A, b, forwards, backwards, rtol=math.inf), None

    solve.__name__ = solve.__qualname__ = name
    solve.__doc__ = f"""`(x, None)` for {systems} `A`, a matrix or a function of trees.

    It stops at a residual of `max(tol * norm(b), atol)`, and raises RuntimeError if `maxiter` steps
    do not reach that; with both 0, it returns what they do reach. `M` approximates `A`'s inverse.
    `rtol` is SciPy's name for `tol`.
    """
    return solve


cg = _krylov_solver("cg", methods.conjugate_gradients, "a Hermitian positive definite")
bicgstab = _krylov_solver("bicgstab", methods.stabilised_biconjugate_gradients, "any square")


def gmres(
    A: Matrix | Operator,
    b: object,
    x0: object = None,
    *,
    tol: ArrayLike = _DEFAULT_TOL,
    atol: ArrayLike = 0.0,
    restart: int = 20,
    maxiter: ArrayLike | None = None,
    M: Matrix | Operator | None = None,
    solve_method: str = "batched",
    rtol: ArrayLike | None = None,
) -> tuple[Any, None]:
    """As `bicgstab`, by a method whose residual never grows, and that keeps `restart` vectors.

    `maxiter` counts cycles of `restart` products. Both of JAX's `solve_method`s mean the same here.
    """
    if solve_method not in ("batched", "incremental"):
        raise ValueError(
            located(f'solve_method cannot be {solve_method!r}. Use "batched" or "incremental".')
        )
    if (restart := as_integer(restart, "restart")) < 1:
        raise ValueError(located(f"restart cannot be {restart}. Give a number from 1 up."))
    method = functools.partial(methods.minimal_residuals, restart=restart)
    solve = _krylov_solver("gmres", method, "any square")
    return solve(A, b, x0, tol=tol, atol=atol, maxiter=maxiter, M=M, rtol=rtol)
