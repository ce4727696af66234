"""The recurrences of the Krylov methods, on vectors that are trees of arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

from ferrule import numpy as xp
from ferrule import random
from ferrule.core.array import Array
from ferrule.tree_util import tree_flatten, tree_leaves, tree_map

Operator: TypeAlias = Callable[[Any], Any]
# (A, M, residual) -> (first state, step); a step maps (x, residual, state) to the next three.
Method: TypeAlias = Callable[[Operator, Operator, Any], tuple[Any, Callable[..., Any]]]

_LEAST_COSINE = 0.01


def _dot(x: Any, y: Any) -> Array:
    return functools.reduce(xp.add, map(xp.vdot, tree_leaves(x), tree_leaves(y)))


def length(x: Any) -> Array:
    return xp.sqrt(_dot(x, x).real)


def plus(x: Any, scale: Any, y: Any) -> Any:
    return tree_map(lambda a, b: (a + scale * b).astype(a.dtype), x, y)


def conjugate_gradients(A: Operator, M: Operator, r: Any) -> tuple[Any, Callable[..., Any]]:
    def step(x: Any, r: Any, state: Any) -> Any:
        direction, rho = state
        image = A(direction)
        alpha = rho / _dot(direction, image).real
        r = plus(r, -alpha, image)
        z = M(r)
        new_rho = _dot(r, z).real
        return plus(x, alpha, direction), r, (plus(z, new_rho / rho, direction), new_rho)

    z = M(r)
    return (z, _dot(r, z).real), step


def _noise(like: Any) -> Any:
    leaves, tree = tree_flatten(like)
    return tree.unflatten(
        random.uniform(random.key(number), x.shape, x.real.dtype, -1, 1)
        for number, x in enumerate(leaves)
    )


def _or_zero(quotient: Array) -> Array:
    return xp.where(xp.isfinite(quotient), quotient, 0)


def stabilised_biconjugate_gradients(
    A: Operator, M: Operator, r: Any
) -> tuple[Any, Callable[..., Any]]:
    """Van der Vorst's BiCGSTAB (1992), guarded against its divisions by zero."""
    # The usual shadow, the first residual, is soon orthogonal to the others if it is sparse, as
    # the sides of a Jacobian are.
    shadow = _noise(r)

    def step(x: Any, r: Any, state: Any) -> Any:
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
