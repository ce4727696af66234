"""Bessel functions and exponential integrals. In a derivative, `z` is the function's value."""

from __future__ import annotations

import functools
import math
from types import ModuleType

import numpy as np
from numpy.polynomial import chebyshev

from ferrule import primitives as prims
from ferrule.core.array import Array
from ferrule.primitives import select
from ferrule.primitives.special.building import (
    Derivative,
    Special,
    no_derivative,
    nodes_for,
    patched,
    polynomial,
    trusted,
)
from ferrule.primitives.special.tail_integrals import GammaTail

_ASYMPTOTIC_FROM = 20


def _power_series(order: int, x: Array, count: int) -> Array:
    """`exp(-abs(x)) * iv(order, x) / (x / 2)**order`."""
    powers = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(count)]
    return polynomial(powers, 0.25 * x * x) * prims.exp(-abs(x))


def _asymptotic_terms(order: int, count: int) -> list[float]:
    terms = [1 / math.sqrt(2 * math.pi)]
    for k in range(1, count):
        terms.append(terms[-1] * ((2 * k - 1) ** 2 - 4 * order**2) / (8 * k))
    return terms


def _scaled_bessel(order: int, x: Array) -> Array:
    """`exp(-abs(x)) * iv(order, x)` for order 0 or 1, by its power or its asymptotic series."""
    size, near = abs(x), _power_series(order, x, 35)
    far = polynomial(_asymptotic_terms(order, 25), 1 / size) / prims.sqrt(size)
    if order == 1:
        near, far = near * 0.5 * x, prims.copysign(far, x)
    return select(size < _ASYMPTOTIC_FROM, near, far)


def _scaled_derivative(order: int, closed: Array, x: Array) -> Array:
    """The `closed` form cancels far out, where the series is differentiated instead."""

    def series() -> Array:
        terms = [-(k + 0.5) * c for k, c in enumerate(_asymptotic_terms(order, 8))]
        return polynomial(terms, 1 / abs(x)) / prims.sqrt(abs(x)) / (abs(x) if order else x)

    return patched(closed, abs(x) > 200, series)


def _i1e_derivative(z: Array, x: Array) -> Array:
    over_x = patched(z / x, abs(x) < 0.01, lambda: 0.5 * _power_series(1, x, 4))
    return _scaled_derivative(1, i0e(x) - prims.sign(x) * z - over_x, x)


i0e: Special = Special(
    "i0e",
    lambda z, x: _scaled_derivative(0, i1e(x) - prims.sign(x) * z, x),
    formula=lambda x: _scaled_bessel(0, x),
)
i1e: Special = Special("i1e", _i1e_derivative, formula=lambda x: _scaled_bessel(1, x))


def _grown(scaled: Array, x: Array) -> Array:
    """`scaled * exp(x)`, which may fit though `exp(x)` does not."""
    root = prims.exp(0.5 * x)
    return scaled * root * root


def _unscaled(name: str, scaled: Special, derivative: Derivative) -> Special:
    """Unlike its scaled form it is smooth at 0, so its derivative avoids that form's kink."""
    return Special(
        name,
        derivative,
        formula=lambda x: _grown(scaled(x), abs(x)),
        impl=lambda scipy, x: trusted(abs(x) < 700, getattr(scipy, name)(x)),
    )


i0: Special = _unscaled("i0", i0e, lambda z, x: i1(x))
i1: Special = _unscaled("i1", i1e, lambda z, x: 0.5 * i0(x) + 0.5 * iv(2, x))

# --- Any order

# The derivative by `x` is a sum of the function at the orders below and above, with these signs.
_SIGNS = {"jv": (1, -1), "yv": (1, -1), "iv": (1, 1), "kv": (-1, -1)}
_HIGHEST_ORDER = 1e7  # beyond which SciPy's routines give up, some of them with a wrong 0
_NODES = 20


def _waves(name: str, order: np.ndarray, x: np.ndarray) -> np.ndarray:
    """`jv` or `yv` far beyond the order, by the first terms of Debye's expansion."""
    ratio = order / x
    root = np.sqrt(1 - ratio * ratio)
    shift = order * (np.arcsin(ratio) - ratio / (1 + root)) - (order % 4 + 0.5) * (math.pi / 2)
    shift = shift - (3 + 5 * (ratio / root) ** 2) / (24 * root) / x
    wave = np.exp(1j * x) * np.exp(1j * shift) * np.sqrt(2 / math.pi / root) / np.sqrt(x)
    return wave.real if name == "jv" else wave.imag


def _on_the_host(name: str, scipy: ModuleType, order: np.ndarray, x: np.ndarray) -> np.ndarray:
    value = getattr(scipy, name)(order, x)
    if name == "kv" and (x > 690).any():  # where SciPy's underflows early
        scaled = scipy.kve(order, x) * np.exp(-0.5 * x) * np.exp(-0.5 * x)
        value = np.where((value == 0) & (x < 1400), scaled, value)
    if name != "kv" and (overflows := np.isinf(value) & (order < 0) & (x > 0) & (x < -order)).any():
        sign = -np.cos(math.pi * order) if name == "yv" else -np.sin(math.pi * order)
        value = np.where(overflows, np.copysign(value, sign), value)
    value = trusted((abs(order) < _HIGHEST_ORDER) | (abs(x) < 0.5 * order), value)
    if name in ("jv", "yv") and (far := (x > 1e8) & (x > 2 * abs(order)) & (x < math.inf)).any():
        value = np.where(far, _waves(name, order, x), value)
    return value


def _by_order(
    name: str, times: int, scipy: ModuleType, order: np.ndarray, x: np.ndarray
) -> np.ndarray:
    """The function is entire in its order, so a polynomial at Chebyshev's nodes is as good."""
    radius = np.where(x == 0, order / 2, 2 / (math.pi + np.arcsinh((abs(order) + 1) / x)))
    nodes = chebyshev.chebpts1(_NODES)
    weights = chebyshev.chebval(
        0, chebyshev.chebder(chebyshev.chebfit(nodes, np.eye(_NODES), _NODES - 1), times)
    )
    values = _on_the_host(name, scipy, order[..., None] + radius[..., None] * nodes, x[..., None])
    return (values * weights).sum(-1) / radius**times


@functools.cache
def _of_any_order(name: str, times: int = 0) -> Special:
    """The function `name`, differentiated so many `times` by its order."""
    below, above = _SIGNS[name]

    def by_x(z: Array, order: Array, x: Array) -> Array:
        lower, higher = (_of_any_order(name, times)(order + step, x) for step in (-1, 1))
        usual = 0.5 * below * lower + 0.5 * above * higher
        if times or name not in ("jv", "iv"):
            return usual
        # A small order would be lost in `order - 1`, yet it rules the derivative at a small `x`.
        is_small = (order != 0) & (abs(order) < 0.001) & (x > 0)
        return patched(usual, is_small, lambda: above * higher + order / x * z)

    def by_order(z: Array, order: Array, x: Array) -> Array:
        return _of_any_order(name, times + 1)(order, x)

    return Special(
        name + "_by_order" * times,
        by_order if times < 2 else no_derivative(name, "its order beyond the second"),
        by_x,
        impl=functools.partial(_by_order, name, times)
        if times
        else functools.partial(_on_the_host, name),
    )


iv: Special = _of_any_order("iv")
jv, yv, kv = map(_of_any_order, ("jv", "yv", "kv"))

# --- Exponential integrals


def _exp1(x: Array) -> Array:
    """It is the derivative of `gammaincc(a, x)` by `a`, at 0."""
    tail = GammaTail(prims.scalar(0, x.dtype), x)
    value = select(tail.is_summed, -tail.score(0)[1], prims.exp(-x) * tail.integral)
    return select(x == math.inf, 0, value)


def _expi(x: Array) -> Array:
    powers = nodes_for(x, range(1, 121))
    logs = nodes_for(x, [math.log(n * math.factorial(n)) for n in range(1, 121)])
    near = prims.exp(powers * prims.log(x) - logs).sum(0) + (np.euler_gamma + prims.log(x))
    far = _grown(polynomial([float(math.factorial(k)) for k in range(40)], 1 / x) / x, x)
    return select(x < 0, -_exp1(-x), select(x < 45, near, select(x == math.inf, x, far)))


exp1 = Special("exp1", lambda z, x: -prims.exp(-x) / x, formula=_exp1, inline=False)
expi = Special(
    "expi",
    lambda z, x: _grown(1 / x, x),
    formula=_expi,
    impl=lambda scipy, x: trusted(x < 700, scipy.expi(x)),
    inline=False,
)
