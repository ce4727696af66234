"""The recurrences of the Krylov methods, on vectors that are trees of arrays."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from ferrule import lax, random
from ferrule import numpy as xp
from ferrule.core.array import Array
from ferrule.scipy.sparse.spaces import Space
from ferrule.tree_util import tree_leaves, tree_map

Vector = TypeVar("Vector")  # a tree of arrays
State = TypeVar("State")

Operator: TypeAlias = Callable[[Vector], Vector]
# A method's first state, and its step. That maps (x, residual, state) to the next x and residual,
# the length of that residual, and the next state.
Iteration: TypeAlias = tuple[
    State, Callable[[Vector, Vector, State], tuple[Vector, Vector, Array, State]]
]
# It takes the space, A, M, the first residual, and the length of residual at which to stop.
Method: TypeAlias = Callable[[Space, Operator, Operator, Any, Array], Iteration]

_Search: TypeAlias = tuple[Vector, Array]  # the search direction, and the inner product `rho`
_Arnoldi: TypeAlias = tuple[Array, Vector, Array, Array]

_LEAST_COSINE = 0.01


def plus(x: Vector, scale: Array | int, y: Vector) -> Vector:
    return tree_map(lambda a, b: (a + scale * b).astype(a.dtype), x, y)


def conjugate_gradients(
    space: Space, A: Operator[Vector], M: Operator[Vector], r: Vector, enough: Array
) -> Iteration[_Search[Vector], Vector]:
    def step(
        x: Vector, r: Vector, state: _Search[Vector]
    ) -> tuple[Vector, Vector, Array, _Search[Vector]]:
        direction, rho = state
        image = A(direction)
        alpha = rho / space.dot(direction, image).real
        r = plus(r, -alpha, image)
        z = M(r)
        new_rho, square = (dot.real for dot in space.dots((r, z), (r, r)))
        state = plus(z, new_rho / rho, direction), new_rho
        return plus(x, alpha, direction), r, xp.sqrt(square), state

    z = M(r)
    return (z, space.dot(r, z).real), step


def _noise(space: Space, like: Vector) -> Vector:
    """Each rank has its own, or parts of a vector that mirror each other would cancel."""
    rank, ranks = (0, 1) if space.comm is None else (space.comm.rank, space.comm.size)
    keys = map(random.key, itertools.count(rank, ranks))
    return tree_map(lambda x: random.uniform(next(keys), x.shape, x.real.dtype, -1, 1), like)


def _or_zero(quotient: Array) -> Array:
    return xp.where(xp.isfinite(quotient), quotient, 0)


def stabilised_biconjugate_gradients(
    space: Space, A: Operator[Vector], M: Operator[Vector], r: Vector, enough: Array
) -> Iteration[_Search[Vector], Vector]:
    """Van der Vorst's BiCGSTAB (1992), guarded against its divisions by zero."""
    # The usual shadow, the first residual, is soon orthogonal to the others if it is sparse, as
    # the sides of a Jacobian are.
    shadow = _noise(space, r)

    def step(
        x: Vector, r: Vector, state: _Search[Vector]
    ) -> tuple[Vector, Vector, Array, _Search[Vector]]:
        direction, rho = state
        first = M(direction)
        image = A(first)
        alpha = _or_zero(rho / space.dot(shadow, image))
        r = plus(r, -alpha, image)
        second = M(r)
        t = A(second)
        # The weight that leaves the least residual is kept away from 0, which a rotation gives.
        along, *squares = space.dots((t, r), (t, t), (r, r))
        t_length, r_length = (xp.sqrt(square.real) for square in squares)
        cosine = along / t_length / r_length
        least = _LEAST_COSINE * xp.where(cosine == 0, 1, xp.sign(cosine))
        omega = xp.where(abs(cosine) < _LEAST_COSINE, least, cosine) * r_length / t_length
        omega = _or_zero(omega)  # the first half may finish the job
        x, r = plus(plus(x, alpha, first), omega, second), plus(r, -omega, t)
        new_rho, square = space.dots((shadow, r), (r, r))
        beta = _or_zero(new_rho / rho * alpha / omega)  # 0 starts the method afresh
        state = plus(r, beta, plus(direction, -omega, image)), new_rho
        return x, r, xp.sqrt(square.real), state

    return (r, space.dot(shadow, r)), step


def minimal_residuals(
    space: Space,
    A: Operator[Vector],
    M: Operator[Vector],
    r: Vector,
    enough: Array,
    *,
    restart: int,
) -> Iteration[None, Vector]:
    """Saad and Schultz's GMRES (1986). A step is a whole cycle, of up to `restart` products.

    `M` is applied on the right, so the residual that is made least is the true one.
    """
    size = sum(x.size for x in tree_leaves(r))
    most = min(restart, max(size, 1)) if isinstance(size, int) and space.comm is None else restart
    dtype = Space().dot(r, r).dtype
    eps = float(xp.finfo(dtype).eps)

    def extend(carry: _Arnoldi[Vector]) -> _Arnoldi[Vector]:
        # `rotations` is unitary, and turns A's Hessenberg matrix on the `basis` into `triangle`.
        k, basis, rotations, triangle = carry
        w = A(M(tree_map(lambda rows: rows[k], basis)))
        w, column = _orthogonalised(space, w, basis)
        w, correction = _orthogonalised(space, w, basis)  # one pass leaves too much rounding
        column, below = rotations @ (column + correction), space.length(w)
        basis = tree_map(lambda rows, v: rows.at[k + 1].set(v), basis, _unit(w, below))
        pivot = xp.hypot(abs(column[k]), below)
        cosine = xp.where(pivot == 0, 0, column[k] / pivot)
        sine = xp.where(pivot == 0, 1, below / pivot)
        first, second = rotations[k], rotations[k + 1]
        rotations = rotations.at[k].set(cosine.conj() * first + sine * second)
        rotations = rotations.at[k + 1].set(cosine * second - sine * first)
        return k + 1, basis, rotations, triangle.at[:, k].set(column.at[k].set(pivot)[:most])

    def step(x: Vector, r: Vector, state: None) -> tuple[Vector, Vector, Array, None]:
        start = space.length(r)

        def going(carry: _Arnoldi[Vector]) -> Array:
            k, _, rotations, _ = carry
            return (k < most) & (abs(rotations[k, 0]) > xp.maximum(enough / start, eps))

        first = _unit(r, start)
        basis = tree_map(lambda v: xp.zeros((most + 1, *v.shape), v.dtype).at[0].set(v), first)
        k, basis, rotations, triangle = lax.while_loop(
            going,
            extend,
            (xp.asarray(0), basis, xp.eye(most + 1, dtype=dtype), xp.eye(most, dtype=dtype)),
        )
        side = xp.where(xp.arange(most) < k, start * rotations[:most, 0], 0)
        weights = lax.linalg.triangular_solve(triangle, side, left_side=True)
        change = M(_combination(xp.pad(weights, (0, 1)), basis))
        r = plus(r, -1, A(change))
        return plus(x, 1, change), r, space.length(r), state

    return None, step


def _unit(x: Vector, length: Array) -> Vector:
    return plus(tree_map(xp.zeros_like, x), _or_zero(1 / length), x)


def _combination(weights: Array, basis: Vector) -> Vector:
    return tree_map(lambda rows: xp.tensordot(weights, rows, 1).astype(rows.dtype), basis)


def _orthogonalised(space: Space, w: Vector, basis: Vector) -> tuple[Vector, Array]:
    """`w` without its parts along the rows of `basis`, and the sizes of those parts."""
    parts = tree_map(lambda rows, v: xp.tensordot(rows.conj(), v, v.ndim), basis, w)
    weights = space.reduced(functools.reduce(xp.add, tree_leaves(parts)))
    return plus(w, -1, _combination(weights, basis)), weights
