"""Powers and roots of floating-point numbers.

`x**y` is `exp(y log x)`, but the exponential turns an absolute error in its argument into a
relative one, and the argument can be as large as 700. So the logarithm is carried as the sum of
two floats. That also makes a power exact whenever it can be, as `10.0**2` is.
"""

from __future__ import annotations

import math
from fractions import Fraction

from ferrule.backends.cpu.math.exact import (
    LN2,
    Rounded,
    decompose,
    ordered_sum,
    product,
    scale,
    split_constant,
    split_for_exponents,
)
from ferrule.backends.cpu.math.exponentials import EXP_SERIES, ceiling, exp2, floor
from ferrule.backends.cpu.math.lanes import (
    Coefficients,
    Lanes,
    except_where,
    multiply_add,
    polynomial,
    where,
)
from ferrule.backends.cpu.math.logarithms import log2

# A Remez fit to (2 atanh(s) - 2 s - 2 s**3 / 3) / s**5 as a polynomial in s**2, for |s| <= 1/5
_LOG_TAIL: Coefficients = {
    "float": (0.4000039, 0.28525645, 0.23872179),
    "double": (
        0.39999999999999725,
        0.285714285715773,
        0.22222222191253221,
        0.18181821525439268,
        0.15384406679869186,
        0.13341143703978686,
        0.11592368180736147,
        0.12571383420302862,
    ),
}


def power(x: Lanes, y: Lanes) -> Lanes:
    rough_log, log_rest = _precise_log(abs(x))
    log_high, log_low = ordered_sum(rough_log, log_rest)
    high, low = product(y, log_high)
    result = _precise_exp(high, multiply_add(y, log_low, low))

    # An infinity makes the low parts NaN, but the rough product is still right.
    rough = y * rough_log
    is_special = ~((x > 0) & (abs(rough) < ceiling(x)) & rough.differs(0))
    return except_where(is_special, result, lambda: _special_power(x, y, rough, result))


def _special_power(x: Lanes, y: Lanes, rough: Lanes, result: Lanes) -> Lanes:
    """Correct `result` for overflow, underflow, NaN and the sign of `x`, as C's `pow` does."""
    result = where(rough > ceiling(x), math.inf, where(rough < floor(x), 0, result))
    result = where(abs(x).equals(1) | y.equals(0), 1, result)

    is_whole, half = y.intrinsic("trunc").equals(y), y * 0.5
    is_odd = is_whole & half.intrinsic("trunc").differs(half)
    result = where(is_odd, result.with_sign_of(x), result)
    return where((x < 0) & (x > -math.inf) & ~is_whole, math.nan, result)


def cbrt(x: Lanes) -> Lanes:
    size = abs(x)
    guess = exp2(log2(size) * (1 / 3))
    root = multiply_add(size / (guess * guess) - guess, 1 / 3, guess)  # one step of Newton's method
    return where(size.equals(0) | size.equals(math.inf), x, root.with_sign_of(x))


def hypot(a: Lanes, b: Lanes) -> Lanes:
    square, limit = multiply_add(a, a, b * b), 2.0 ** a.by_precision(98, 798)
    is_usual = (square < limit) & (square > 1 / limit)
    return except_where(~is_usual, square.sqrt(), lambda: _scaled_hypot(a, b))


def _scaled_hypot(a: Lanes, b: Lanes) -> Lanes:
    a, b = abs(a), abs(b)
    larger = where(a > b, a, b)
    # Extreme sides are scaled so that their squares neither overflow nor underflow.
    limit = 2.0 ** a.by_precision(50, 400)
    factor = 2.0 ** a.by_precision(90, 700)
    is_huge, is_tiny = larger > limit, larger < 1 / limit
    inward = where(is_huge, 1 / factor, where(is_tiny, factor, a.like(1)))
    outward = where(is_huge, factor, where(is_tiny, 1 / factor, a.like(1)))
    x, y = a * inward, b * inward
    length = multiply_add(x, x, y * y).sqrt() * outward
    return where(a.equals(math.inf) | b.equals(math.inf), math.inf, length)


def _precise_log(x: Lanes) -> tuple[Lanes, Lanes]:
    """`log(x)` to about three digits, and the rest. The method is that of `logarithms`."""
    m, e = decompose(x)
    f = m - 1
    reciprocal = 1 / (m + 1)
    s = f * reciprocal
    twice = s + s
    sf, sf_error = product(s, f)
    s_error = (f - twice - sf - sf_error) * reciprocal

    square, square_error = product(s, s)
    cube, cube_error = product(square, s)
    cube_error = multiply_add(square_error, s, cube_error)
    precision = x.format.fraction_bits + 1
    two_thirds, two_thirds_low = split_constant(Fraction(2, 3), precision, precision)
    cubic, rest = product(cube, two_thirds)
    rest = multiply_add(cube_error, two_thirds, rest)
    # The derivative of 2 atanh(s) is 2 + 2 s**2 + 2 s**4 + ...
    rest = multiply_add(s_error, multiply_add(multiply_add(square, square, square), 2, 2), rest)

    ln2_high, ln2_low = split_for_exponents(LN2, x)
    leading, first_error = ordered_sum(twice, cubic)
    total, second_error = ordered_sum(e * ln2_high, leading)
    rest = multiply_add(e, ln2_low, rest + first_error + second_error)
    tail = multiply_add(square, polynomial(square, _LOG_TAIL), two_thirds_low)
    return total, multiply_add(cube, tail, rest)


def _precise_exp(high: Lanes, low: Lanes) -> Lanes:
    """`exp(high + low)`, with little error besides the last rounding."""
    n = Rounded(high, 1 / math.log(2))
    ln2_high, ln2_low = split_for_exponents(LN2, high)
    r_high = multiply_add(n.number, -ln2_high, high)
    r_low = multiply_add(n.number, -ln2_low, low)
    r = r_high + r_low
    leading, error = ordered_sum(r.like(1), r_high)
    return scale(leading + multiply_add(r * r, polynomial(r, EXP_SERIES), error + r_low), n)
