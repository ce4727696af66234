"""Derivatives of a solution, from the equations that it satisfies and not from the search for it.

A solver searches on operands that have no derivatives, and hands what it found to `solution`. Each
rule here calls its own function again, so it holds to any order.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import ferrule
from ferrule import Array, lax
from ferrule import numpy as xp
from ferrule.scipy.optimize.operands import Box
from ferrule.tree_util import tree_flatten, tree_leaves, tree_unflatten

T = TypeVar("T")
Function: TypeAlias = Callable[[Array], Array]
# `invert(f, x, b)` solves `J @ v = b`, where `J` is the Jacobian of `f` at `x`.
Invert: TypeAlias = Callable[[Function, Array, Array], Array]


def moving(tangents: object) -> tuple[bool, ...]:
    """For each leaf of a rule's tangents, whether it is more than a symbolic zero."""
    return tuple(isinstance(leaf, Array) for leaf in tree_leaves(tangents))


def replaced(tree: T, flags: tuple[bool, ...], values: list[Array]) -> T:
    """`tree`, with `values` in place of the leaves that `flags` marks."""
    (leaves, structure), new = tree_flatten(tree), iter(values)
    merged = (next(new) if flag else x for x, flag in zip(leaves, flags, strict=True))
    return tree_unflatten(structure, merged)


def marked(tree: object, flags: tuple[bool, ...]) -> list[Array]:
    return [x for x, flag in zip(tree_leaves(tree), flags, strict=True) if flag]


def push(function: Callable[..., T], primals: tuple[Any, ...], tangents: object) -> tuple[T, T]:
    """`jvp` that leaves symbolic zeros out, since a tangent of 0 would not cancel a NaN."""
    flags = moving(tangents)
    return ferrule.jvp(
        lambda varied: function(*replaced(primals, flags, varied)),
        (marked(primals, flags),),
        (marked(tangents, flags),),
    )


@functools.partial(ferrule.custom_jvp, nondiff_argnums=(0, 1))
def solution(
    equations: Callable[[Any, Array], Array], invert: Invert, data: Any, x: Array
) -> Array:
    """`x`, which is a root of `equations(data, x)`, as a function of `data`."""
    return x


@solution.defjvp_lazily
def _solution_jvp(
    equations: Callable[[Any, Array], Array], invert: Invert, primals: Any, tangents: Any
) -> tuple[Array, Array]:
    data, x = primals[0], solution(equations, invert, *primals)
    _, change = push(lambda data: equations(data, x), (data,), tangents[0])
    return x, -invert(functools.partial(equations, data), x, change)


def elementwise(f: Function, x: Array, b: Array) -> Array:
    """The `Invert` for equations of one unknown each."""
    return b / ferrule.jvp(f, (x,), (xp.ones_like(x),))[1]


@functools.partial(ferrule.custom_jvp, nondiff_argnums=(0,))
def precomputed(
    function: Callable[[Any, Array], T], value: T, data: Any, x: Array, perturbed: Array
) -> T:
    """`value`, differentiated as `function(data, x)` with the tangent of `perturbed` for `x`."""
    return value


@precomputed.defjvp_lazily
def _precomputed_jvp(
    function: Callable[[Any, Array], T], primals: Any, tangents: Any
) -> tuple[T, T]:
    _, data, x, _ = primals
    return precomputed(function, *primals), push(function, (data, x), (tangents[1], tangents[3]))[1]


def minimum(
    objective: Callable[[Any, Array], Array],
    gradient: Callable[[Any, Array], Array],
    invert: Invert,
    data: Any,
    box: Box | None,
    sides: Array,
    x: Array,
    value: Array,
) -> tuple[Array, Array]:
    """The minimiser `x` and the `value` there, as functions of `data` and `box`.

    `sides` says which bound holds each element, if any. The value is stationary in the others, so
    its first derivative needs no Hessian, and is right even where that is singular.
    """

    def stationarity(operands: tuple[Any, Box | None, Array], x: Array) -> Array:
        data, box, sides = operands
        if box is None:
            return gradient(data, x)
        pinned = box.pinned(sides, x)  # which keeps the Jacobian symmetric
        return xp.where(sides == 0, gradient(data, pinned), x - pinned)

    fixed = lax.stop_gradient(x)
    x = solution(stationarity, invert, (data, box, sides), fixed)
    on_bounds = fixed if box is None else box.pinned(sides, fixed)
    return x, precomputed(objective, value, data, x, on_bounds)
