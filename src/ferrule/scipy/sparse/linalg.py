"""Solvers of `A(x) = b`. Their derivatives are further solves, and store no iterations.

A failure raises, since the solve for a derivative has no result in which to report it.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from ferrule import lax
from ferrule import numpy as xp
from ferrule import primitives as prims
from ferrule.core.array import Array
from ferrule.core.primitive import Primitive
from ferrule.core.source import located
from ferrule.core.types import INDEX
from ferrule.lax.implicit import promoted_by
from ferrule.numpy.arguments import as_integer
from ferrule.numpy.promotion import FLOAT64
from ferrule.primitives.checks import require_kind, shape_error
from ferrule.primitives.value_checks import MOST_CODES, check_code, checked
from ferrule.scipy.sparse import methods
from ferrule.scipy.sparse.arrays import Matrix, as_matrix
from ferrule.scipy.sparse.direct import spsolve
from ferrule.scipy.sparse.eigen import eigsh
from ferrule.scipy.sparse.methods import Method, Operator, Vector, plus
from ferrule.scipy.sparse.operators import LinearOperator, as_traced
from ferrule.scipy.sparse.spaces import Space
from ferrule.scipy.sparse.superlu import HostLU
from ferrule.transforms.derivatives import linear_transpose
from ferrule.transforms.inspection import make_program
from ferrule.transforms.messages import communicates
from ferrule.tree_util import tree_leaves, tree_map
from ferrule.typing import ArrayLike

if TYPE_CHECKING:
    from mpi4py import MPI

__all__ = ["HostLU", "LinearOperator", "bicgstab", "cg", "eigsh", "gmres", "spsolve"]

# The steps taken, x, its residual, the length of that, and the method's state.
_Progress: TypeAlias = tuple[Array, Vector, Vector, Array, object]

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


def _require_no_messages(name: str, b: object, **operators: Operator | None) -> None:
    """Each rank would take its own part for the whole, and stop when the others do not."""
    for label, operator in operators.items() if Primitive._linear_effects_exist else ():
        if operator is not None and communicates(make_program(operator)(b).effects):
            raise ValueError(
                located(
                    f"the operator {label} of {name} sends messages, but {name} has no comm. Pass "
                    "comm= with the communicator over which the vectors are split, or "
                    "comm=MPI.COMM_SELF if every rank holds them whole."
                )
            )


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


def _normalised(
    space: Space, operator: Operator[Vector], x: Vector
) -> tuple[Operator[Vector], Array, Vector]:
    """`operator / 2**exponent`, whose image of `x` is near 1; that exponent; and that image."""
    size = space.largest(x)
    limits = xp.finfo(size.dtype)

    # If the first image overflows or underflows, a second is taken of a smaller or a larger `x`.
    def going(carry: tuple[Array, Array, Array, Vector]) -> Array:
        tries, _, size, _ = carry
        return (tries == 0) | ((tries == 1) & ~((size >= limits.tiny) & (size < math.inf)))

    def probe(carry: tuple[Array, Array, Array, Vector]) -> tuple[Array, Array, Array, Vector]:
        tries, _, size, _ = carry
        shift = tries * xp.where(size < 1, 1, -1) * (limits.maxexp // 2)
        image = operator(_times(x, _power(shift)))
        return tries + 1, shift, space.largest(image), image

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
    space: Space
    M: Operator | None
    x0: object
    tol: Array
    atol: Array
    maxiter: Array
    size_of_b: Array | None  # its largest element, if there is an `atol`
    stand_in: Operator | None = None  # which the steps use for `A`; the result is checked with `A`

    def __call__(self, A: Operator[Vector], side: Vector) -> Vector:
        # The side and the operators are scaled to 1, so that no square overflows or underflows.
        space = self.space
        size = space.largest(side)
        of_side = _exponent(size)
        side = _scaling(-of_side)(side)
        M: Operator[Vector] = _identity
        preconditioned = side
        if self.M is not None:
            M, _, preconditioned = _normalised(space, self.M, side)
        given = A
        A, of_A, image = _normalised(
            space, A if self.stand_in is None else self.stand_in, preconditioned
        )
        eps = float(xp.finfo(size.dtype).eps)
        whole = space.length(side)
        enough = xp.maximum(self._enough(whole, size, of_side), eps * eps)

        def going(carry: _Progress[Vector]) -> Array:
            steps, _, _, remaining, _ = carry
            return (remaining > enough) & (steps < self.maxiter)

        def advance(carry: _Progress[Vector]) -> _Progress[Vector]:
            steps, x, r, _, state = carry
            return steps + 1, *step(x, r, state)

        x, r, remaining = self._start(A, side, whole, of_A - of_side)
        state, step = self.method(space, A, M, r, enough)
        start = xp.asarray(0), x, r, remaining, state
        steps, x, _, remaining, _ = lax.while_loop(going, advance, start)
        # The running residual drifts from the true one: a little by rounding, and far if `A` is
        # singular.
        left = space.length(plus(side, -1, _scaling(-of_A, given)(x)))
        drift = _MOST_DRIFT[size.dtype.name] * whole
        converged = (remaining <= enough) & (left <= 2 * enough + drift)
        accepted = converged | ((self.tol == 0) & (self.atol == 0) & xp.isfinite(left))
        # As elsewhere, NaN in the problem gives NaN. Only a problem that is finite raises.
        failed = ~accepted & xp.isfinite(space.largest(image)) & xp.isfinite(size)
        zero = check_code(
            xp.where(failed, xp.minimum(steps + 1, MOST_CODES - 1), 0).astype(INDEX),
            _Failure(self.name),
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

    def _start(
        self, A: Operator[Vector], side: Vector, whole: Array, exponent: Array
    ) -> tuple[Vector, Vector, Array]:
        """The first guess, its residual and its length. For a derivative, 0 may be better."""
        from_zero = tree_map(xp.zeros_like, side), side, whole
        if self.x0 is None:
            return from_zero
        guess = _scaling(exponent)(self.x0)
        left = plus(side, -1, A(guess))
        remaining = self.space.length(left)
        choose = functools.partial(xp.where, remaining < whole)
        return tree_map(choose, (guess, left, remaining), from_zero)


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
        comm: MPI.Comm | None = None,
    ) -> tuple[Any, None]:
        is_matrix = not callable(A) or hasattr(A, "matvec")
        b = tree_map(xp.asarray, b, is_leaf=(lambda whole: True) if is_matrix else None)
        if not tree_leaves(b):
            raise TypeError(located(f"{name} was given no arrays in b. Give at least one."))
        A, M = _as_operator(A), None if M is None else _as_operator(M)
        b = promoted_by(A, b, "b", weak_only=False)
        space = Space(comm)
        if comm is None:
            _require_no_messages(name, b, A=A, M=M)
        if maxiter is None:
            maxiter = space.reduced(xp.asarray(10 * sum(x.size for x in tree_leaves(b))))
        has_atol = not (isinstance(atol, (int, float)) and atol == 0)
        forwards = _Solver(
            name,
            method,
            space,
            M,
            None if x0 is None else tree_map(lambda side, x: _as_guess(x, side), b, x0),
            _as_limit("tol", tol, "iuf") if rtol is None else _as_limit("rtol", rtol, "iuf"),
            _as_limit("atol", atol, "iuf"),
            _as_limit("maxiter", maxiter, "iu"),
            space.largest(b) if has_atol else None,
        )
        is_real = not any(map(xp.iscomplexobj, tree_leaves(b)))
        is_symmetric = method is methods.conjugate_gradients and is_real
        if is_symmetric and comm is None:
            return lax.custom_linear_solve(A, b, forwards, symmetric=True, rtol=math.inf), None
        backwards = forwards
        if is_symmetric:  # a transposed product sends twice as often, so it serves only as a check
            backwards = dataclasses.replace(forwards, stand_in=A)
        elif M is not None:
            backwards = dataclasses.replace(forwards, M=lambda y: linear_transpose(M, y)(y)[0])
        return lax.custom_linear_solve(A, b, forwards, backwards, rtol=math.inf), None

    solve.__name__ = solve.__qualname__ = name
    solve.__doc__ = f"""`(x, None)` for {systems} `A`, a matrix or a function of trees.

    It stops at a residual of `max(tol * norm(b), atol)`, and raises RuntimeError if `maxiter` steps
    do not reach that; with both 0, it returns what they do reach. `M` approximates `A`'s inverse.
    `rtol` is SciPy's name for `tol`. With `comm`, each of its ranks holds a part of every vector.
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
    comm: MPI.Comm | None = None,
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
    return solve(A, b, x0, tol=tol, atol=atol, maxiter=maxiter, M=M, rtol=rtol, comm=comm)
