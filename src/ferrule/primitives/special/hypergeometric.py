"""The hypergeometric functions 1F1 and 2F1, which run on the host.

No one formula in float64 serves all their parameters, and SciPy's lose every digit without notice.
So SciPy has the moderate ones, and the power series those at which it does not cancel. The rest,
and the derivatives by the parameters, take as many decimal digits as they turn out to need.
"""

from __future__ import annotations

import decimal
import functools
import itertools
import math
from collections.abc import Sequence
from decimal import Decimal
from types import ModuleType

import numpy as np

from ferrule import primitives as prims
from ferrule.core.array import Array
from ferrule.primitives import select
from ferrule.primitives.special.building import Formula, Special, trusted

# Past either of these, the result is NaN.
_MOST_DIGITS, _MOST_TERMS = 1300, 20_000
_NAN, _FAR = Decimal("NaN"), Decimal(3000)


def _series(tops: Sequence[Decimal], c: Decimal | None, x: Decimal) -> tuple[Decimal, Decimal]:
    """The power series, and `x` times its derivative. With no `c`, it is an asymptotic one."""
    small, term = Decimal(10) ** -decimal.getcontext().prec, Decimal(1)
    total, derivative = term, Decimal(0)
    for n in range(_MOST_TERMS):
        above = math.prod(top + n for top in tops) * x
        if not above:
            return total, derivative
        ratio = above / (n + 1) if c is None else above / ((c + n) * (n + 1))
        term *= ratio
        total, derivative = total + term, derivative + (n + 1) * term
        # Terms that have become small may grow again as `c + n` passes 0.
        if (c is None or c + n > 0) and abs(ratio) < 1 and abs(term) < small * abs(total):
            return total, derivative
    return _NAN, _NAN


def _continued(a: Decimal, b: Decimal, c: Decimal, gap: Decimal) -> Decimal:
    """2F1 at `1 - gap`, by Taylor series of its differential equation, each halving the gap."""
    small, left = Decimal(10) ** -decimal.getcontext().prec, Decimal("0.5")
    value, derivative = _series((a, b), c, left)
    derivative /= left
    while left > gap and value.is_finite():
        x, step = 1 - left, min(left / 2, left - gap)
        scale, lean, shift = step / (x * left), left - x, c - (a + b + 1) * x
        before, term = value, derivative * step
        value, derivative = before + term, term
        for n in range(_MOST_TERMS):
            rise = (n + a) * (n + b) * step * before / (n + 1) - (lean * n + shift) * term
            before, term = term, rise * scale / (n + 2)
            value, derivative = value + term, derivative + (n + 2) * term
            if abs(before) + abs(term) <= small * abs(value):
                break
        else:
            return _NAN
        left, derivative = max(left / 2, gap), derivative / step
    return value


def _is_polynomial(*tops: Decimal) -> bool:
    return any(-_MOST_TERMS < top <= 0 and top == top.to_integral_value() for top in tops)


def _confluent(a: Decimal, c: Decimal, x: Decimal) -> Decimal:
    """1F1. Beyond `_FAR`, its asymptotic form carries the value on from there."""
    factor = Decimal(1)
    if x < -1:  # Kummer's transformation
        a, x, factor = c - a, -x, x.exp()
    if x <= _FAR or _is_polynomial(a) or abs(a - 1) * abs(c - a) > 100 * _FAR:
        return factor * _series([a], c, x)[0]
    here, there = (_series((c - a, 1 - a), None, 1 / y)[0] for y in (x, _FAR))
    growth = (x - _FAR if factor == 1 else -_FAR).exp() * (x / _FAR) ** (a - c) * here / there
    return _series([a], c, _FAR)[0] * growth


def _in_decimals(*operands: Decimal) -> Decimal:
    *tops, c, x = operands
    if _is_polynomial(*tops):
        return _series(tops, c, x)[0]
    if len(tops) == 1:
        return _confluent(tops[0], c, x)
    (a, b), gap, factor = tops, 1 - x, Decimal(1)
    if x < -0.5:  # Pfaff's transformation
        b, x, gap, factor = c - b, -x / gap, 1 / gap, gap**-a
    if x < 0.9 or (x <= 1 and c - a - b > decimal.getcontext().prec):
        return factor * _series((a, b), c, x)[0]
    return factor * _continued(a, b, c, gap) if gap > 0 else _NAN


def _central_difference(orders: Sequence[int], operands: Sequence[float], digits: int) -> Decimal:
    """With steps so short that, to float64, it is the derivative."""
    point = list(map(Decimal, operands))
    steps = [Decimal(10) ** -(digits // (sum(orders) + 2)) * min(abs(x) or 1, 1) for x in point]
    total = Decimal(0)
    for counts in itertools.product(*(range(order + 1) for order in orders)):
        moves = list(zip(point, steps, orders, counts, strict=True))
        weight = math.prod((-1) ** k * math.comb(n, k) / h**n for _, h, n, k in moves)
        total += weight * _in_decimals(
            *(x + (n - 2 * k) * h / 2 if n else x for x, h, n, k in moves)
        )
    return total


@functools.lru_cache(1024)  # a Hessian asks for most of its entries more than once
def _precisely(orders: tuple[int, ...], *operands: float) -> float:
    """The digits are doubled until two results agree. A zero must hold to the last of them."""
    digits, last = 20 * (sum(orders) + 1) + 10, _NAN
    while digits <= _MOST_DIGITS and all(map(math.isfinite, operands)):
        context = decimal.Context(digits, Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN, traps=[])
        with decimal.localcontext(context):
            result = _central_difference(orders, operands, digits)
            if result.is_nan():
                break
            agrees = result == last or abs(result - last) <= Decimal("1e-14") * abs(result)
        if (agrees and result) or (2 * digits > _MOST_DIGITS and not float(result)):
            return float(result)
        digits, last = 2 * digits, result
    return math.nan


def _one_by_one(orders: tuple[int, ...], *operands: np.ndarray) -> np.ndarray:
    each = np.broadcast(*operands)
    return np.reshape([_precisely(orders, *map(float, x)) for x in each], each.shape)


def _summed(*operands: np.ndarray) -> np.ndarray:
    """The power series in float64, for vectors; NaN where it cancels or takes too long."""
    *tops, c, x = operands
    factor = np.ones_like(x)
    if len(tops) == 2:  # Pfaff's transformation
        a, b = np.maximum(*tops), np.minimum(*tops)
        factor = np.where(x < 0, np.exp(-a * np.log1p(-x)), 1)
        tops, x = [a, np.where(x < 0, c - b, b)], np.where(x < 0, x / (x - 1), x)
    is_summable = (c > -500) & (factor > 1e-250) & ((abs(x) < 0.95) | (len(tops) == 1))
    term = trusted(is_summable, factor)
    total, size = term, term
    for n in range(1000):
        ratio = math.prod(top + n for top in tops) * x / ((c + n) * (n + 1))
        term = term * ratio
        total, size = total + term, size + abs(term)
        going = (c + n < 0) | (abs(ratio) > 0.99) | (abs(term) > 1e-19 * size)
        if not (going & (size < math.inf)).any():
            break
    return trusted(~going & (size < 100 * abs(total)), total)


def _gauss_sum(scipy: ModuleType, a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """2F1 at 1, as a ratio of gamma functions."""
    above, below = (c - a - b, c), (c - a, c - b)
    size = np.exp(sum(map(scipy.gammaln, above)) - sum(map(scipy.gammaln, below)))
    return trusted(
        abs(a) + abs(b) + abs(c) < 1e4, size * math.prod(map(scipy.gammasgn, above + below))
    )


def _is_whole(x: np.ndarray) -> np.ndarray:
    return x == np.rint(x)


def _is_clear(x: np.ndarray, margin: float) -> np.ndarray:
    """SciPy takes what is nearly whole to be whole, or else cancels."""
    return _is_whole(x) | (abs(x - np.rint(x)) > margin)


def _suits_scipy(tops: Sequence[np.ndarray], c: np.ndarray, x: np.ndarray) -> np.ndarray:
    suits = np.True_
    for each in (*tops, c, *(c - top for top in tops)):
        suits = suits & ((each > 0.5) | _is_clear(each, 1e-3))
    largest = functools.reduce(np.maximum, map(abs, (*tops, c)))
    if len(tops) == 1:  # far out, SciPy takes minutes, or overflows with the wrong sign
        is_positive = (tops[0] > 0) & (c > 0) & (x > 0) & (x < 1e6) & (largest < 300)
        return is_positive | (suits & (largest < np.where(c > 0, 25, 10)) & (x > -1e6) & (x < 500))
    a, b = tops
    suits = suits & (_is_clear(c - a - b, 1e-3) | (abs(x) < 0.9))
    return (
        suits
        & (_is_clear(a - b, 1e-3) | (x > -1))
        & (largest < 10)
        & (c > 0)
        & (np.minimum(a, b) > -5)
    )


def _on_the_host(scipy: ModuleType, *operands: np.ndarray) -> np.ndarray:
    *tops, c, x = operands
    is_gauss = len(tops) == 2
    is_pole, is_beyond = (c <= 0) & _is_whole(c), is_gauss & ((x > 1) | (x == -math.inf))
    for top in tops:
        is_polynomial = (top <= 0) & _is_whole(top)
        is_pole, is_beyond = is_pole & ~(is_polynomial & (top >= c)), is_beyond & ~is_polynomial
    asked = (_suits_scipy(tops, c, x) | is_pole | is_beyond) & np.isfinite(sum(tops) + c)
    function = scipy.hyp2f1 if is_gauss else scipy.hyp1f1
    result = trusted(asked, function(*tops, c, trusted(asked, x)))
    if is_gauss and (at_one := ~asked & (x == 1) & (c - sum(tops) > 0)).any():
        result = np.where(at_one, _gauss_sum(scipy, *operands[:-1]), result)
    for method in (_summed, functools.partial(_one_by_one, (0,) * len(operands))):
        if (missing := np.isnan(result)).any():
            result[missing] = method(*(np.broadcast_to(x, result.shape)[missing] for x in operands))
    return result


def _by_x(z: Array, *operands: Array) -> Array:
    # A polynomial's series ends before it reaches a pole in `c`, so step round that pole.
    *tops, c, x = operands
    factor = functools.reduce(prims.mul, tops) / c
    ends = functools.reduce(prims.bitwise_or, [(top == 0) | (top == -1) for top in tops])
    ends = ends & (c < 0) & (c == prims.floor(c))
    raised = select(ends, 0, tops[0] + 1), *(top + 1 for top in tops[1:]), select(ends, 1, c + 1)
    rest = _hypergeometric((0,) * len(operands))(*raised, x)
    return factor * select((factor == 0) & ~prims.is_finite(rest), 0, rest)


@functools.cache
def _hypergeometric(orders: tuple[int, ...]) -> Special:
    """The function of so many operands, differentiated by each as often as `orders` says."""

    def by(position: int) -> Formula:
        raised = tuple(order + (each == position) for each, order in enumerate(orders))
        return lambda z, *operands: _hypergeometric(raised)(*operands)

    name, derivatives = f"hyp{len(orders) - 2}f1", list(map(by, range(len(orders))))
    if not any(orders):
        return Special(name, *derivatives[:-1], _by_x, impl=_on_the_host)
    return Special(
        f"{name}_derivative_{''.join(map(str, orders))}",
        *derivatives,
        impl=lambda scipy, *operands: _one_by_one(orders, *operands),
    )


hyp1f1, hyp2f1 = _hypergeometric((0,) * 3), _hypergeometric((0,) * 4)
