"""The exponential, and the functions that are built on it.

With `x = n ln 2 + r` for an integer `n`, `exp(x)` is `2**n exp(r)`, and `r` is small enough for a
polynomial. The polynomials are Remez fits that minimise the relative error of the result.
"""

from __future__ import annotations

import math

from ferrule.backends.cpu.math.exact import LN2, Rounded, power_of_two, scale, split_for_exponents
from ferrule.backends.cpu.math.lanes import (
    Coefficients,
    Lanes,
    except_where,
    multiply_add,
    out_of_line,
    polynomial,
    where,
)

# (exp(r) - 1 - r) / r**2 on [-0.3475, 0.3475]
EXP_SERIES: Coefficients = {
    "float": (0.49999997, 0.16666542, 0.041667204, 0.008366691, 0.0013882485),
    "double": (
        0.5000000000000006,
        0.16666666666666588,
        0.041666666666574904,
        0.008333333333390683,
        0.0013888888932223498,
        0.00019841269717199401,
        2.4801504430689532e-05,
        2.7557408364197227e-06,
        2.762639059419591e-07,
        2.5053814336149453e-08,
    ),
}

# (2**r - 1) / r on [-0.5, 0.5]
_EXP2_SERIES: Coefficients = {
    "float": (0.6931472, 0.24022648, 0.055503324, 0.009618437, 0.0013398874, 0.00015353374),
    "double": (
        0.6931471805599453,
        0.2402265069591013,
        0.055504108664820084,
        0.00961812910759412,
        0.0013333558146774547,
        0.00015403530457110438,
        1.5252733493195515e-05,
        1.3215435283124795e-06,
        1.017819954539904e-07,
        7.073783106988199e-09,
        4.4347749552605074e-10,
    ),
}


def exp(x: Lanes) -> Lanes:
    return _exp_below_ceiling(x.at_most(ceiling(x)))


def exp_of_negative(x: Lanes) -> Lanes:
    """`exp(-|x|)`, which cannot overflow."""
    return _exp_below_ceiling(-abs(x))


def exp2(x: Lanes) -> Lanes:
    fraction_bits, max_exponent = x.format
    x = x.at_most(max_exponent + 2)
    n = Rounded(x, 1)
    r = x - n.number
    power = scale(multiply_add(polynomial(r, _EXP2_SERIES), r, 1), n)
    return where(x < -(max_exponent + fraction_bits), 0, power)


def expm1(x: Lanes) -> Lanes:
    n, r = reduce(x.at_most(ceiling(x)).at_least(-_saturation(x)))
    # Everything is halved, because 2**n overflows a little before the result does.
    half_power = scale(x.like(0.5), n)
    half = multiply_add(half_power, _expm1_near_zero(r), half_power - 0.5)
    result = where(x > ceiling(x) - 1, math.inf, half + half)
    return where(abs(x) < 2.0 ** -(x.format.fraction_bits + 2), x, result)


def logistic(x: Lanes) -> Lanes:
    small = exp_of_negative(x)
    return where(x < 0, small, 1) / (small + 1)


def tanh(x: Lanes) -> Lanes:
    grown = _expm1_of_twice(x)
    return (grown / (grown + 2)).with_sign_of(x)


# These two repeat their functions' instructions, so that LLVM computes the exponential once.


def logistic_derivative(x: Lanes) -> Lanes:
    small = exp_of_negative(x)
    return small / multiply_add(small, small + 2, 1)


def tanh_derivative(x: Lanes) -> Lanes:
    grown = _expm1_of_twice(x)
    usual = multiply_add(grown, 4, 4) / multiply_add(grown, grown + 4, 4)
    is_far = abs(x + x) > _saturation(x)
    return except_where(is_far, usual, lambda: out_of_line("decay", exp_of_negative, x + x) * 4)


def sinh(x: Lanes) -> Lanes:
    n, r = reduce(abs(x).at_most(ceiling(x)))
    excess, power = _expm1_near_zero(r), power_of_two(n)
    grown = multiply_add(power, excess, power - 1)
    moderate = (grown + grown / (grown + 1)) * 0.5
    large = scale(multiply_add(excess, 0.5, 0.5), n)
    return where(abs(x) > _saturation(x), large, moderate).with_sign_of(x)


def cosh(x: Lanes) -> Lanes:
    n, r = reduce(abs(x).at_most(ceiling(x)))
    half = scale(multiply_add(_expm1_near_zero(r), 0.5, 0.5), n)
    return half + 0.25 / half


def reduce(x: Lanes) -> tuple[Rounded, Lanes]:
    """`n` and `r` such that `x = n ln 2 + r`."""
    n = Rounded(x, 1 / math.log(2))
    high, low = split_for_exponents(LN2, x)
    return n, multiply_add(n.number, -low, multiply_add(n.number, -high, x))


def ceiling(x: Lanes) -> float:
    """Above this, even half the exponential overflows."""
    return x.by_precision(90, 711)


def floor(x: Lanes) -> float:
    """Below this, the exponential rounds to zero."""
    return x.by_precision(-105, -746)


def _saturation(x: Lanes) -> float:
    """Above this, adding 1 to the exponential changes nothing."""
    return x.by_precision(20, 40)


def _exp_below_ceiling(x: Lanes) -> Lanes:
    n, r = reduce(x)
    near_one = multiply_add(multiply_add(polynomial(r, EXP_SERIES), r, 1), r, 1)
    # Choosing zero is much faster than clamping `x` and letting the processor underflow.
    return where(x < floor(x), 0, scale(near_one, n))


def _expm1_near_zero(r: Lanes) -> Lanes:
    return multiply_add(r * r, polynomial(r, EXP_SERIES), r)


def _expm1_of_twice(x: Lanes) -> Lanes:
    """`expm1(2 |x|)`, up to where `tanh` saturates."""
    n, r = reduce(abs(x + x).at_most(_saturation(x)))
    power = power_of_two(n)
    return multiply_add(power, _expm1_near_zero(r), power - 1)
