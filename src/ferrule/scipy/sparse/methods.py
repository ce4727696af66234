"""The recurrences of the Krylov methods, on vectors that are trees of arrays."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from ferrule import lax, random
from ferrule import numpy as xp
from ferrule.core.array import Array
from ferrule.tree_util import tree_leaves, tree_map

Vector = TypeVar("Vector")  # a tree of arrays
State = TypeVar("State")

Operator: TypeAlias = Callable[[Vector], Vector]
# A method's first state, and its step, which maps (x, residual, state) to the next three.
Iteration: TypeAlias = tuple[State, Callable[[Vector, Vector, State], tuple[Vector, Vector, State]]]
# It takes A, M, the first residual, and the length of residual at which to stop.
Method: TypeAlias = Callable[[Operator, Operator, Any, Array], Iteration]

_Search: TypeAlias = tuple[Vector, Array]  # the search direction, and the inner product `rho`
_Arnoldi: TypeAlias = tuple[Array, Vector, Array, Array]

_LEAST_COSINE = 0.01


def _dot(x: Vector, y: Vector) -> Array:
    # A sum of squares soon leaves the range of float16.
    wide = (leaf.astype(xp.promote_types(leaf.dtype, "float32")) for leaf in tree_leaves(x))
    return functools.reduce(xp.add, map(xp.vdot, wide, tree_leaves(y)))


def length(x: Vector) -> Array:
    return xp.sqrt(_dot(x, x).real)


def plus(x: Vector, scale: Array | int, y: Vector) -> Vector:
    return tree_map(lambda a, b: (a + scale * b).astype(a.dtype), x, y)


def conjugate_gradients(
    A: Operator[Vector], M: Operator[Vector], r: Vector, enough: Array
) -> Iteration[_Search[Vector], Vector]:
    def step(
        x: Vector, r: Vector, state: _Search[Vector]
    ) -> tuple[Vector, Vector, _Search[Vector]]:
        direction, rho = state
        image = A(direction)
        alpha = rho / _dot(direction, image).real
        r = plus(r, -alpha, image)
        z = M(r)
        new_rho = _dot(r, z).real
        return plus(x, alpha, direction), r, (plus(z, new_rho / rho, direction), new_rho)

    z = M(r)
    return (z, _dot(r, z).real), step


def _noise(like: Vector) -> Vector:
    keys = map(random.key, itertools.count())
    return tree_map(lambda x: random.uniform(next(keys), x.shape, x.real.dtype, -1, 1), like)


def _or_zero(quotient: Array) -> Array:
    return xp.where(xp.isfinite(quotient), quotient, 0)


def stabilised_biconjugate_gradients(
    A: Operator[Vector], M: Operator[Vector], r: Vector, enough: Array
) -> Iteration[_Search[Vector], Vector]:
    """Van der Vorst's BiCGSTAB (1992), guarded against its divisions by zero."""
    # The usual shadow, the first residual, is soon orthogonal to the others if it is sparse, as
    # the sides of a Jacobian are.
    shadow = _noise(r)

    def step(
        x: Vector, r: Vector, state: _Search[Vector]
    ) -> tuple[Vector, Vector, _Search[Vector]]:
        direction, rho = state
        first = M(direction)
        image = A(first)
        alpha = _or_zero(rho / _dot(shadow, image))
        r = plus(r, -alpha, image)
        second = M(r)
        t = A(second)
        # The weight that leaves the least residual is kept away from 0, which a rotation gives.
        cosine = _dot(t, r) / length(t) / length(r)
        least = _LEAST_COSINE * xp.where(cosine == 0, 1, xp.sign(cosine))
        omega = xp.where(abs(cosine) < _LEAST_COSINE, least, cosine) * length(r) / length(t)
        omega = _or_zero(omega)  # the first half may finish the job
        x, r = plus(plus(x, alpha, first), omega, second), plus(r, -omega, t)
        new_rho = _dot(shadow, r)
        beta = _or_zero(new_rho / rho * alpha / omega)  # 0 starts the method afresh
        return x, r, (plus(r, beta, plus(direction, -omega, image)), new_rho)

    return (r, _dot(shadow, r)), step


def minimal_residuals(
    A: Operator[Vector], M: Operator[Vector], r: Vector, enough: Array, *, restart: int
) -> Iteration[None, Vector]:
    """Saad and Schultz's GMRES (1986). A step is a whole cycle, of up to `restart` products.

    `M` is applied on the right, so the residual that is made least is the true one.
    """
    size = sum(x.size for x in tree_leaves(r))
    most = min(restart, max(size, 1)) if isinstance(size, int) else restart
    dtype = _dot(r, r).dtype
    eps = float(xp.finfo(dtype).eps)

    def extend(carry: _Arnoldi[Vector]) -> _Arnoldi[Vector]:
        # `rotations` is unitary, and turns A's Hessenberg matrix on the `basis` into `triangle`.
        k, basis, rotations, triangle = carry
        w = A(M(tree_map(lambda rows: rows[k], basis)))
        w, column = _orthogonalised(w, basis)
        w, correction = _orthogonalised(w, basis)  # one pass leaves too much rounding error
        column, below = rotations @ (column + correction), length(w)
        basis = tree_map(lambda rows, v: rows.at[k + 1].set(v), basis, _unit(w))
        pivot = xp.hypot(abs(column[k]), below)
        cosine = xp.where(pivot == 0, 0, column[k] / pivot)
        sine = xp.where(pivot == 0, 1, below / pivot)
        first, second = rotations[k], rotations[k + 1]
        rotations = rotations.at[k].set(cosine.conj() * first + sine * second)
        rotations = rotations.at[k + 1].set(cosine * second - sine * first)
        return k + 1, basis, rotations, triangle.at[:, k].set(column.at[k].set(pivot)[:most])

    def step(x: Vector, r: Vector, state: None) -> tuple[Vector, Vector, None]:
        start = length(r)

        def going(carry: _Arnoldi[Vector]) -> Array:
            k, _, rotations, _ = carry
            return (k < most) & (abs(rotations[k, 0]) > xp.maximum(enough / start, eps))

        basis = tree_map(lambda v: xp.zeros((most + 1, *v.shape), v.dtype).at[0].set(v), _unit(r))
        k, basis, rotations, triangle = lax.while_loop(
            going,
            extend,
            (xp.asarray(0), basis, xp.eye(most + 1, dtype=dtype), xp.eye(most, dtype=dtype)),
        )
        side = xp.where(xp.arange(most) < k, start * rotations[:most, 0], 0)
        weights = lax.linalg.triangular_solve(triangle, side, left_side=True)
        change = M(_combination(xp.pad(weights, (0, 1)), basis))
        return plus(x, 1, change), plus(r, -1, A(change)), state

    return None, step


def _unit(x: Vector) -> Vector:
    return plus(tree_map(xp.zeros_like, x), _or_zero(1 / length(x)), x)


def _combination(weights: Array, basis: Vector) -> Vector:
    return tree_map(lambda rows: xp.tensordot(weights, rows, 1).astype(rows.dtype), basis)


def _orthogonalised(w: Vector, basis: Vector) -> tuple[Vector, Array]:
    """`w` without its parts along the rows of `basis`, and the sizes of those parts."""
    parts = tree_map(lambda rows, v: xp.tensordot(rows.conj(), v, v.ndim), basis, w)
    weights = functools.reduce(xp.add, tree_leaves(parts))
    return plus(w, -1, _combination(weights, basis)), weights
