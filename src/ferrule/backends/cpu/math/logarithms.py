"""The logarithm, and the functions that are built on it.

With `x = (1 + f) 2**e`, `log(x)` is `e ln 2 + log(1 + f)`. With `s = f / (2 + f)` the last term
is `2 atanh(s)`, whose series has odd powers only. The polynomials are Remez fits that minimise the
relative error of the result.
"""

from __future__ import annotations

import math

from ferrule.backends.cpu.math.exact import LOG10_2, decompose, split_for_exponents
from ferrule.backends.cpu.math.exponentials import exp_of_negative
from ferrule.backends.cpu.math.lanes import Coefficients, Lanes, multiply_add, polynomial, where

# (2 atanh(s) - 2 s) / s**3 as a polynomial in s**2, for |s| <= 1/5: that is, -1/4 <= f <= 1/2
_SERIES: Coefficients = {
    "float": (0.6666695, 0.39957678, 0.3036375),
    "double": (
        0.6666666666667271,
        0.3999999999616011,
        0.2857142939556912,
        0.22222138478836084,
        0.18186356998087072,
        0.15250170012100794,
        0.15368335429024998,
    ),
}

# The same for |s| <= 1/3: that is, f <= 1
_WIDE_SERIES: Coefficients = {
    "float": (0.6666641, 0.4002175, 0.27998212, 0.28029433),
    "double": (
        0.6666666666666631,
        0.4000000000015622,
        0.2857142854795611,
        0.2222222396441371,
        0.1818174408717523,
        0.15386556858975572,
        0.13301009857511734,
        0.12105824219043781,
        0.08341157711149297,
        0.17016754687958674,
    ),
}


def log(x: Lanes) -> Lanes:
    m, e = decompose(x)
    return multiply_add(e, math.log(2), _log1p_near_zero(m - 1))


def log2(x: Lanes) -> Lanes:
    m, e = decompose(x)
    return multiply_add(_log1p_near_zero(m - 1), 1 / math.log(2), e)


def log10(x: Lanes) -> Lanes:
    m, e = decompose(x)
    # The extra precision makes the logarithm of a power of ten a whole number.
    high, low = split_for_exponents(LOG10_2, x)
    rest = multiply_add(_log1p_near_zero(m - 1), math.log10(math.e), e * low)
    return multiply_add(e, high, rest)


def log1p(x: Lanes) -> Lanes:
    return _log1p_unsigned_zero(x).with_sign_of(x)


def logaddexp(a: Lanes, b: Lanes) -> Lanes:
    # Equal infinities have no difference. Softplus needs no subtraction at all.
    gap = b if a.known == 0 else a if b.known == 0 else where(a.equals(b), 0, a - b)
    return where(a > b, a, b) + _log1p_near_zero(exp_of_negative(gap), _WIDE_SERIES)


def asinh(x: Lanes) -> Lanes:
    size = abs(x)
    square = size * size
    return _log1p_or_twice(size, size + square / ((square + 1).sqrt() + 1)).with_sign_of(x)


def acosh(x: Lanes) -> Lanes:
    excess = x - 1
    root = multiply_add(excess, excess, excess + excess).sqrt()
    return where(x < 1, math.nan, _log1p_or_twice(x, excess + root))


def atanh(x: Lanes) -> Lanes:
    size = abs(x)
    twice = size + size
    # Both are 2|x| / (1 - |x|). The first rounds less when |x| is small.
    is_small = size < 0.5
    quotient = where(is_small, twice * size, twice) / (1 - size)
    return (_log1p_unsigned_zero(where(is_small, twice + quotient, quotient)) * 0.5).with_sign_of(x)


def _log1p_near_zero(f: Lanes, series: Coefficients = _SERIES) -> Lanes:
    s = f / (f + 2)
    square = s * s
    # Since 2s = f - s f, the rounding of `s` touches only a correction to the exact `f`.
    return multiply_add(s, multiply_add(square, polynomial(square, series), -f), f)


def _log1p_unsigned_zero(x: Lanes) -> Lanes:
    m, e = decompose(x + 1)
    # Adding 1 loses much only when the sum is near 1, and there `x` is `f` itself.
    return multiply_add(e, math.log(2), _log1p_near_zero(where(e.equals(0), x, m - 1)))


def _log1p_or_twice(x: Lanes, argument: Lanes) -> Lanes:
    """`log1p(argument)`, for an argument that tends to `2x` but may overflow on the way."""
    is_large = x > 2.0 ** (x.format.fraction_bits + 2)
    logarithm = _log1p_unsigned_zero(where(is_large, x, argument))
    return where(is_large, logarithm + math.log(2), logarithm)
