"""Krylov solvers of `A(x) = b`. Their derivatives are further solves, and store no iterations."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

from ferrule import lax
from ferrule import numpy as xp
from ferrule.core.array import Array
from ferrule.numpy.promotion import inexact_dtype
from ferrule.ops.checks import shape_error
from ferrule.transforms.derivatives import linear_transpose
from ferrule.tree_util import tree_leaves, tree_map

__all__ = ["bicgstab", "cg"]

Operator: TypeAlias = Callable[[Any], Any]
# (A, M, residual) -> (first state, step); a step maps (x, residual, state) to the next three.
Method: TypeAlias = Callable[[Operator, Operator, Any], tuple[Any, Callable[..., Any]]]


def _as_operator(operator: Any) -> Operator:
    if operator is None:
        return lambda x: x
    if callable(operator):
        return operator
    matrix = xp.asarray(operator)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise shape_error(
            f"an operator has shape {matrix.shape}. Give a square matrix or a function."
        )
    return lambda x: matrix @ x


def _dot(x: Any, y: Any) -> Array:
    return functools.reduce(xp.add, map(xp.vdot, tree_leaves(x), tree_leaves(y)))


def _plus(x: Any, scale: Any, y: Any) -> Any:
    return tree_map(lambda a, b: (a + scale * b).astype(a.dtype), x, y)


def _conjugate_gradients(A: Operator, M: Operator, r: Any) -> tuple[Any, Callable[..., Any]]:
    def step(x: Any, r: Any, state: Any) -> Any:
        direction, rho = state
        image = A(direction)
        alpha = rho / _dot(direction, image).real
        r = _plus(r, -alpha, image)
        z = M(r)
        new_rho = _dot(r, z).real
        return _plus(x, alpha, direction), r, (_plus(z, new_rho / rho, direction), new_rho)

    z = M(r)
    return (z, _dot(r, z).real), step


def _stabilised(A: Operator, M: Operator, shadow: Any) -> tuple[Any, Callable[..., Any]]:
    """Van der Vorst's BiCGSTAB (1992)."""

    def step(x: Any, r: Any, state: Any) -> Any:
        direction, rho = state
        first = M(direction)
        image = A(first)
        alpha = rho / _dot(shadow, image)
        r = _plus(r, -alpha, image)
        second = M(r)
        t = A(second)
        length = _dot(t, t)
        omega = xp.where(length == 0, 0, _dot(t, r) / length)  # the first half may finish the job
        x, r = _plus(_plus(x, alpha, first), omega, second), _plus(r, -omega, t)
        new_rho = _dot(shadow, r)
        beta = new_rho / rho * alpha / omega
        return x, r, (_plus(r, beta, _plus(direction, -omega, image)), new_rho)

    return (shadow, _dot(shadow, shadow)), step


def _solve(method: Method, A: Any, b: Any, x0: Any, M: Any, tol: Any, atol: Any, steps: Any) -> Any:
    A, M = _as_operator(A), _as_operator(M)
    b = tree_map(lambda x: x.astype(inexact_dtype(x.dtype)), tree_map(xp.asarray, b))
    limit = 10 * sum(x.size for x in tree_leaves(b)) if steps is None else steps

    def iterate(A: Operator, b: Any, M: Operator = M) -> Any:
        enough = xp.maximum(tol**2 * _dot(b, b).real, atol**2)
        zero = tree_map(xp.zeros_like, b)
        x, r = zero, b
        if x0 is not None:
            # The solves for derivatives have other sides, for which the guess may be worse than 0.
            guess = _plus(zero, 1, x0)
            left = _plus(b, -1, A(guess))
            worse = _dot(left, left).real > _dot(b, b).real
            x, r = tree_map(functools.partial(xp.where, worse), (zero, b), (guess, left))
        state, step = method(A, M, r)
        _, x, r, _ = lax.while_loop(
            lambda carry: (_dot(carry[2], carry[2]).real > enough) & (carry[0] < limit),
            lambda carry: (carry[0] + 1, *step(*carry[1:])),
            (0, x, r, state),
        )
        return tree_map(lambda each: xp.where(xp.isfinite(_dot(r, r)), each, math.nan), x)

    def backwards(transposed: Operator, b: Any) -> Any:
        return iterate(transposed, b, lambda y: linear_transpose(M, y)(y)[0])

    is_real = not any(map(xp.iscomplexobj, tree_leaves(b)))
    if method is _conjugate_gradients and is_real:
        return lax.custom_linear_solve(A, b, iterate, symmetric=True), None
    return lax.custom_linear_solve(A, b, iterate, backwards), None


def cg(
    A: Any,
    b: Any,
    x0: Any = None,
    *,
    tol: Any = 1e-5,
    atol: Any = 0.0,
    maxiter: Any = None,
    M: Any = None,
) -> tuple[Any, None]:
    """`(x, None)` for a Hermitian positive definite `A`, a matrix or a function of trees.

    It stops at a residual of `max(tol * norm(b), atol)`, or after `maxiter` steps, converged or
    not. `M` is a preconditioner, which approximates the inverse of `A`.
    """
    return _solve(_conjugate_gradients, A, b, x0, M, tol, atol, maxiter)


def bicgstab(
    A: Any,
    b: Any,
    x0: Any = None,
    *,
    tol: Any = 1e-5,
    atol: Any = 0.0,
    maxiter: Any = None,
    M: Any = None,
) -> tuple[Any, None]:
    """`(x, None)` for any square `A`, a matrix or a function of trees.

    It stops at a residual of `max(tol * norm(b), atol)`, or after `maxiter` steps, converged or
    not. `M` is a preconditioner, which approximates the inverse of `A`.
    """
    return _solve(_stabilised, A, b, x0, M, tol, atol, maxiter)
