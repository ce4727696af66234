"""Special functions that the CPU leaves to SciPy, as series and continued fractions.

All work in float64, on operands of one shape.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from ferrule import control, ops
from ferrule.backends.xla.lowerings.arithmetic import Rule
from ferrule.core.array import Array, as_array
from ferrule.core.types import INDEX
from ferrule.ops import select
from ferrule.ops.special.building import FLOAT64, polynomial
from ferrule.ops.special.gamma_function import betaln, digamma, gammaln, stirling_rest

_EPS, _TINY = 2.0**-52, 1e-300
# The terms that are needed grow as the root of the parameters. Past this many, the result is NaN.
_MOST_TERMS = 100_000


def _until_settled(step: Callable[..., tuple[Any, ...]], wanted: Array, *start: Array) -> Array:
    """The first of the state, once `step(k, *state) -> (change, *state)` hardly changes it."""

    def advance(carry: Any) -> Any:
        k, going, state = carry
        change, *new = step(k, *state)
        kept = [select(going, after, before) for after, before in zip(new, state, strict=True)]
        return k + 1, going & (abs(change) > _EPS * abs(new[0])), kept

    first = ops.scalar(1, FLOAT64), wanted, [ops.broadcast_to(x, wanted.shape) for x in start]
    _, going, state = control.while_loop(
        lambda c: c[1].any() & (c[0] < _MOST_TERMS), advance, first
    )
    return select(going, np.nan, state[0])


def _fraction(first: Array, terms: Callable[[Array], tuple[Array, Array]], wanted: Array) -> Array:
    """`first + a1 / (b1 + a2 / (b2 + ...))` by Lentz's method; `terms(k)` gives `ak, bk`."""

    def nonzero(x: Array) -> Array:
        return select(abs(x) < _TINY, _TINY, x)

    def step(k: Array, value: Array, c: Array, d: Array) -> tuple[Array, ...]:
        a, b = terms(k)
        c, d = nonzero(b + a / c), 1 / nonzero(b + a * d)
        return value * (c * d - 1), value * (c * d), c, d

    return _until_settled(step, wanted, nonzero(first), nonzero(first), ops.zeros_like(first))


def _gamma(x: Array) -> Array:
    size, whole = ops.exp(gammaln(x)), x == ops.floor(x)
    signed = select((x < 0) & (ops.floor(x) % 2 == 1), -size, size)
    factorials = np.array([float(math.factorial(k)) for k in range(171)] + [math.inf])
    listed = ops.gather(as_array(factorials), [ops.convert(ops.minimum(x, 172), INDEX) - 1])
    return select(whole, select(x > 0, listed, select(x == 0, 1 / x, np.nan)), signed)


def _incomplete_gammas(a: Array, x: Array) -> tuple[Array, Array]:
    """The lower and the upper one. The smaller is summed, and the other is its complement."""
    usual = (a > 0) & (x > 0) & (a < np.inf) & (x < np.inf)
    below = x - a < 1

    def add_term(k: Array, total: Array, term: Array) -> tuple[Array, ...]:
        term = term * x / (a + k)
        return term, total + term, term

    series = _until_settled(add_term, usual & below, 1 / a, 1 / a)
    fraction = _fraction(x + 1 - a, lambda k: (k * (a - k), x + 1 - a + 2 * k), usual & ~below)
    # For a large `a`, the terms of the plain exponent would cancel.
    excess = (x - a) / a
    ratio = select(excess > -0.5, ops.log1p(excess), ops.log(x / a))
    stirling = a * (ratio - excess) + 0.5 * ops.log(a / (2 * math.pi)) - stirling_rest(a)
    weight = ops.exp(select(a < 12, a * ops.log(x) - x - gammaln(a), stirling))
    invalid = ~((a >= 0) & (x >= 0)) | ((a == x) & ((a == 0) | (a == np.inf)))
    at_edge = select(invalid, np.nan, ops.convert((a == 0) | (x == np.inf), FLOAT64))
    lower, upper = ops.minimum(weight * series, 1), weight / fraction
    return (
        select(usual, select(below, lower, 1 - upper), at_edge),
        select(usual, select(below, 1 - lower, upper), 1 - at_edge),
    )


def _betainc(a: Array, b: Array, x: Array) -> Array:
    weight = ops.exp(a * ops.log(x) + b * ops.log1p(-x) - betaln(a, b))
    usual = (a > 0) & (b > 0) & (a + b < np.inf) & (x > 0) & (x < 1)
    mirrored = x > (a + 1) / (a + b + 2)  # the fraction converges quickly only on one side
    p, q, y = select(mirrored, b, a), select(mirrored, a, b), select(mirrored, 1 - x, x)

    def terms(k: Array) -> tuple[Array, Array]:
        m = ops.floor(k / 2)
        top = select(k == 2 * m, m * (q - m), -(p + m) * (p + q + m))
        return top * y / ((p + k - 1) * (p + k)), ops.scalar(1, FLOAT64)

    part = weight / (p * _fraction(ops.full(x.shape, 1, FLOAT64), terms, usual))
    limitless = (a == b) & ((a == 0) | (a == np.inf))
    valid = (a >= 0) & (b >= 0) & (x >= 0) & (x <= 1) & ~limitless
    at_edge = ops.convert((x == 1) | ((x > 0) & ((a == 0) | (b == np.inf))), FLOAT64)
    return select(usual, select(mirrored, 1 - part, part), select(valid, at_edge, np.nan))


def _bernoulli_over_factorials(count: int) -> list[float]:
    """`B(2k) / (2k)!` for `k` from 1, by dividing 1 by the series of `expm1(x) / x`."""
    series = [Fraction(1)]
    for n in range(1, 2 * count + 1):
        series.append(
            -sum((c / math.factorial(n + 1 - k) for k, c in enumerate(series)), Fraction())
        )
    return list(map(float, series[2::2]))


_SUMMED_UP_TO = 16


def _power_sum(s: Array, q: Array, wanted: Array) -> Array:
    """The sum of `(q + k) ** -s`: its first terms as they are, and the rest by Euler-Maclaurin."""

    def going(state: Any) -> Array:
        count, base, _ = state
        return wanted & ((count < _SUMMED_UP_TO) | (base < _SUMMED_UP_TO))

    def add_term(state: Any) -> Any:
        (count, base, total), on = state, going(state)
        return count + 1, select(on, base + 1, base), select(on, total + base**-s, total)

    wanted = wanted & (q > -_MOST_TERMS)
    start = 0, q, ops.zeros_like(q)
    _, base, total = control.while_loop(lambda state: going(state).any(), add_term, start)
    last = base**-s
    rest, factor = base ** (1 - s) / (s - 1) + last / 2, s * last / base
    for k, coefficient in enumerate(_bernoulli_over_factorials(10)):
        rest = rest + coefficient * factor
        factor = factor * ((s + 2 * k + 1) / base) * ((s + 2 * k + 2) / base)
    return select(wanted, total + select(s == np.inf, 0, rest), np.nan)


def _zeta(s: Array, q: Array | None = None) -> Array:
    if q is not None:
        at_pole = (s == 1) | ((s > 1) & (q <= 0) & (q == ops.floor(q)))
        return select(at_pole, np.inf, _power_sum(s, q, (s > 1) & ~at_pole))
    left = s < -0.01
    t = select(left, 1 - s, s)
    right = _power_sum(t, ops.full(s.shape, 1, FLOAT64), t == t)
    turn = s - 4 * ops.rint(s / 4)
    sine = select(turn % 2 == 0, 0, ops.sin(math.pi / 2 * turn))
    reflected = 2 * sine * ops.exp(gammaln(t) - t * math.log(2 * math.pi)) * right
    return select(s == 1, np.inf, select(left, select(sine == 0, 0, reflected), right))


def _polygamma(n: Array, x: Array) -> Array:
    size = _gamma(n + 1) * _zeta(n + 1, x)
    return select(n == 0, digamma(x), select(n % 2 == 0, -size, size))


def _dawsn(x: Array) -> Array:
    """Rybicki's sum of Gaussians, between a power series and an asymptotic one."""
    odd_factorials = [math.prod(range(1, 2 * k + 2, 2)) for k in range(18)]
    near = x * polynomial([(-2.0) ** k / f for k, f in enumerate(odd_factorials)], x * x)
    far = 0.5 / x * polynomial([1, 1, 3, 15, 105], 0.5 / (x * x))
    spacing, offsets = 0.25, np.arange(-27.0, 28, 2)
    centre = 2 * ops.rint(x / (2 * spacing))
    gaps = (x - centre * spacing)[..., None] - offsets * spacing
    sampled = (ops.exp(-gaps * gaps) / (centre[..., None] + offsets)).sum(-1) / math.sqrt(math.pi)
    return select(abs(x) < 0.75, near, select(abs(x) > 1000, far, sampled))


def _integral_series(x: Array, wanted: Array) -> Array:
    """The exponential integral `Ei(x)`, by its power series."""

    def add_term(k: Array, total: Array, power: Array) -> tuple[Array, ...]:
        power = power * x / (k + 1)
        return power / (k + 1), total + power / (k + 1), power

    return _until_settled(add_term, wanted, x, x) + (np.euler_gamma + ops.log(abs(x)))


def _exp1(x: Array) -> Array:
    fraction = _fraction(x + 1, lambda k: (-k * k, x + 1 + 2 * k), (x > 1) & (x < np.inf))
    near = -_integral_series(-x, abs(x) <= 1)
    return select(x < 0, np.nan, select(x > 1, ops.exp(-x) / fraction, near))


def _expi(x: Array) -> Array:
    far = ops.exp(x) / x * polynomial([float(math.factorial(k)) for k in range(40)], 1 / x)
    right = select(x < 45, _integral_series(x, (x > 0) & (x < 45)), select(x == np.inf, x, far))
    return select(x < 0, -_exp1(-x), right)


def _in_float64(formula: Rule) -> Rule:
    def rule(*operands: Array) -> Array:
        shape = max((x.shape for x in operands), key=len)
        wide = (ops.broadcast_to(ops.convert(x, FLOAT64), shape) for x in operands)
        return ops.convert(formula(*wide), operands[0].dtype)

    return rule


_FORMULAS: dict[str, Rule] = {
    "gamma": _gamma,
    "gammainc": lambda a, x: _incomplete_gammas(a, x)[0],
    "gammaincc": lambda a, x: _incomplete_gammas(a, x)[1],
    "betainc": _betainc,
    "zeta": _zeta,
    "polygamma": _polygamma,
    "dawsn": _dawsn,
    "exp1": _exp1,
    "expi": _expi,
}
LOWERINGS = {name: _in_float64(formula) for name, formula in _FORMULAS.items()}
