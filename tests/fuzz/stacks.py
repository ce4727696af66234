"""Transformations that each make another function of the same arguments, and so stack."""

from fuzz.prelude import ramp, unit

import ferrule
import ferrule.numpy as xp
from ferrule import lax
from ferrule.interpreters import Interpreter


class Identity(Interpreter):
    accepts_padding = True


def is_inexact(x):
    return x.dtype.kind in "fc"


def by_inexact(function, arguments):
    """`function` from its inexact arguments to its inexact results, and those arguments."""

    def restricted(*varying):
        given = iter(varying)
        results = function(*(next(given) if is_inexact(x) else x for x in arguments))
        return list(filter(is_inexact, results))

    return restricted, tuple(filter(is_inexact, arguments))


def direction(x):
    """A tangent or cotangent for `x` that does not depend on its values."""
    real = ramp(x) / 8 - 0.4
    return (real + 1j * real**2 if x.dtype.kind == "c" else real).astype(x.dtype)


def _grad(function):
    def gradients(*arguments):
        restricted, point = by_inexact(function, arguments)

        def loss(point):
            terms = ((unit(y) * direction(y)).real.sum(dtype=float) for y in restricted(*point))
            return sum(terms, xp.zeros(()))

        value, derivatives = ferrule.value_and_grad(loss)(point)

        return [value, *derivatives]

    return gradients


def _jvp(function):
    def with_tangents(*arguments):
        restricted, point = by_inexact(function, arguments)
        results, tangents = ferrule.jvp(restricted, point, tuple(map(direction, point)))
        return [*results, *tangents]

    return with_tangents


def _linearize(function):
    def tangents(*arguments):
        restricted, point = by_inexact(function, arguments)
        return ferrule.linearize(restricted, *point)[1](*map(direction, point))

    return tangents


def _two_of(x, axis):
    return xp.stack([x, xp.flip(x)], axis)


def _vmap(function):
    def batched(first, *others):
        axes = (-1, *[None] * len(others))
        return ferrule.vmap(function, axes)(_two_of(first, -1), *others)

    return batched


def _map(function):
    return lambda first, *others: lax.map(lambda x: function(x, *others), _two_of(first, 0))


TRANSFORMATIONS = {
    "grad": _grad,
    "jvp": _jvp,
    "linearize": _linearize,
    "vmap": _vmap,
    "map": _map,
    "jit": ferrule.jit,
    "checkpoint": ferrule.checkpoint,
    "interpreter": lambda function: Identity()(function),
}


def transformed(case, jitter=None):
    function = case.function(jitter)
    for name in case.stack:
        function = TRANSFORMATIONS[name](function)
    return function
