"""Bessel functions, exponential integrals and the hypergeometric functions that include them."""

from __future__ import annotations

import math

from ferrule import ops
from ferrule.core.array import Array
from ferrule.ops import Elementwise, select
from ferrule.ops.special.building import no_derivative, polynomial, special_function

_ASYMPTOTIC_FROM = 20


def _scaled_bessel(order: int, x: Array) -> Array:
    """`exp(-abs(x)) * iv(order, x)` for order 0 or 1, by its power or its asymptotic series."""
    size = abs(x)
    powers = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(35)]
    near = polynomial(powers, 0.25 * x * x) * ops.exp(-size)
    terms = [1 / math.sqrt(2 * math.pi)]
    for k in range(1, 25):
        terms.append(terms[-1] * ((2 * k - 1) ** 2 - 4 * order**2) / (8 * k))
    far = polynomial(terms, 1 / size) / ops.sqrt(size)
    if order == 1:
        near, far = near * 0.5 * x, ops.copysign(far, x)
    return select(size < _ASYMPTOTIC_FROM, near, far)


def _i1e_derivative(z: Array, x: Array) -> Array:
    at_zero = x == 0
    return i0e(x) - ops.sign(x) * z - select(at_zero, 0.5, z / select(at_zero, 1, x))


i0e: Elementwise = special_function(
    "i0e", lambda z, x: i1e(x) - ops.sign(x) * z, formula=lambda x: _scaled_bessel(0, x)
)
i1e: Elementwise = special_function("i1e", _i1e_derivative, formula=lambda x: _scaled_bessel(1, x))


def _of_any_order(name: str, below: float, above: float) -> Elementwise:
    """A function whose derivative is a weighted sum of it at the orders on either side."""

    def derivative(z: Array, order: Array, x: Array) -> Array:
        return below * bessel(order - 1, x) + above * bessel(order + 1, x)

    bessel: Elementwise = special_function(name, no_derivative(name, "its order"), derivative)
    return bessel


jv = _of_any_order("jv", 0.5, -0.5)
yv = _of_any_order("yv", 0.5, -0.5)
iv = _of_any_order("iv", 0.5, 0.5)
kv = _of_any_order("kv", -0.5, -0.5)

# Unlike their scaled forms, these are smooth at 0, so their derivatives avoid those forms' kinks.
i0: Elementwise = special_function(
    "i0", lambda z, x: i1(x), formula=lambda x: i0e(x) * ops.exp(abs(x))
)
i1: Elementwise = special_function(
    "i1", lambda z, x: 0.5 * (i0(x) + iv(2, x)), formula=lambda x: i1e(x) * ops.exp(abs(x))
)

exp1 = special_function("exp1", lambda z, x: -ops.exp(-x) / x)
expi = special_function("expi", lambda z, x: ops.exp(x) / x)


def _hyp1f1_slope(z: Array, a: Array, b: Array, x: Array) -> Array:
    # A polynomial's series ends before it reaches a pole in b, so step round that pole.
    ends = ops.bitwise_or(ops.eq(a, 0), ops.eq(a, -1))
    return a / b * hyp1f1(select(ends, 0, a + 1), select(ends, 1, b + 1), x)


def _hyp2f1_slope(z: Array, a: Array, b: Array, c: Array, x: Array) -> Array:
    constant = ops.eq(a * b, 0)
    rest = hyp2f1(select(constant, 0, a + 1), b + 1, select(constant, 1, c + 1), x)
    return a * b / c * rest


hyp1f1: Elementwise = special_function(
    "hyp1f1", *(no_derivative("hyp1f1", name) for name in "ab"), _hyp1f1_slope
)
hyp2f1: Elementwise = special_function(
    "hyp2f1", *(no_derivative("hyp2f1", name) for name in "abc"), _hyp2f1_slope
)
