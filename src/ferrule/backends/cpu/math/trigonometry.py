"""The circular functions and their inverses.

With `x = n pi/2 + r` for an integer `n`, the sine and cosine of `x` are those of `r`, swapped and
negated according to `n`. The polynomials are Remez fits that minimise the relative error of the
result.
"""

from __future__ import annotations

import math

from ferrule.backends.cpu.math.exact import HALF_PI, Rounded, split_constant
from ferrule.backends.cpu.math.lanes import (
    Coefficients,
    Lanes,
    call_libm,
    except_where,
    multiply_add,
    polynomial,
    where,
)
from ferrule.backends.llvm.target import target

# (sin(r) - r) / r**3 as a polynomial in r**2, for r**2 <= 0.63, which is a little past pi/4
_SIN_SERIES: Coefficients = {
    "float": (-0.16666654, 0.008332102, -0.00019506847),
    "double": (
        -0.16666666666666627,
        0.008333333333321079,
        -0.00019841269828701046,
        2.7557313296325267e-06,
        -2.5050694576431728e-08,
        1.5893030793230378e-10,
    ),
}

# (cos(r) - 1) / r**2, likewise
_COS_SERIES: Coefficients = {
    "float": (-0.5, 0.041666646, -0.0013887297, 2.4429952e-05),
    "double": (
        -0.5,
        0.04166666666666658,
        -0.001388888888887097,
        2.4801587287528062e-05,
        -2.755731379160878e-07,
        2.0875647497613584e-09,
        -1.1355744473468102e-11,
    ),
}

# (atan(t) - t) / t**3 as a polynomial in t**2, for |t| <= 1/2
_ATAN_SERIES: Coefficients = {
    "float": (-0.33333236, 0.19994287, -0.14175692, 0.10163065, -0.051373444),
    "double": (
        -0.33333333333332993,
        0.1999999999990567,
        -0.14285714276591738,
        0.1111111066789294,
        -0.09090896437227461,
        0.07692076735311662,
        -0.06663837740938706,
        0.05858472273704907,
        -0.051227361622229385,
        0.04188452962569647,
        -0.027464785327191793,
        0.010136817955741333,
    ),
}

# (asin(t) - t) / t**3, likewise
_ASIN_SERIES: Coefficients = {
    "float": (0.16666754, 0.07495252, 0.04547604, 0.02415211, 0.042211764),
    "double": (
        0.16666666666665383,
        0.07500000000342946,
        0.04464285682354349,
        0.03038195932921034,
        0.02237175356516361,
        0.01735977054962981,
        0.013884603422462146,
        0.012173249731149152,
        0.006510970816448049,
        0.01957360819867055,
        -0.016293636425385217,
        0.03195868315722183,
    ),
}


def sin(x: Lanes) -> Lanes:
    quadrant, r = _reduce(x)
    return except_where(_is_huge(x), _sine(quadrant, r), lambda: call_libm("sin", x))


def cos(x: Lanes) -> Lanes:
    quadrant, r = _reduce(x)
    return except_where(_is_huge(x), _sine(quadrant + 1, r), lambda: call_libm("cos", x))


def tan(x: Lanes) -> Lanes:
    quadrant, r = _reduce(x)
    square = r * r
    sine = _odd_series(r, square, _SIN_SERIES).with_sign_of(r)
    cosine = multiply_add(square, polynomial(square, _COS_SERIES), 1)
    is_odd = (quadrant & 1).differs(0)
    ratio = where(is_odd, -cosine, sine) / where(is_odd, sine, cosine)
    return except_where(_is_huge(x), ratio, lambda: call_libm("tan", x))


def asin(x: Lanes) -> Lanes:
    is_steep, angle = _arcsine(abs(x))
    return where(is_steep, _quarter_turns(x.like(1), angle * -2), angle).with_sign_of(x)


def acos(x: Lanes) -> Lanes:
    is_steep, angle = _arcsine(abs(x))
    turns = where(is_steep, where(x < 0, x.like(2), 0), 1)
    return _quarter_turns(turns, where(is_steep, angle * 2, -angle) * x.like(1).with_sign_of(x))


def atan(x: Lanes) -> Lanes:
    size = abs(x)
    is_small, is_large = size < 0.5, size > 2
    # The angle is measured from the nearest of 0, pi/4 and pi/2.
    rise = where(is_small, size, where(is_large, -1, size - 1))
    run = where(is_small, 1, where(is_large, size, size + 1))
    turns = where(is_small, 0, where(is_large, x.like(1), 0.5))
    t = rise / run
    return _quarter_turns(turns, _odd_series(t, t * t, _ATAN_SERIES)).with_sign_of(x)


def atan2(y: Lanes, x: Lanes) -> Lanes:
    height, width = abs(y), abs(x)
    is_steep = height > width
    short, long = where(is_steep, width, height), where(is_steep, height, width)

    # Near the diagonal the angle is measured from it. Halving keeps the sum finite.
    is_diagonal = (short + short > long) | (short.equals(math.inf) & long.equals(math.inf))
    factor = where(long > 1, x.like(0.5), 1)
    rise = where(is_diagonal, (short - long) * factor, short)
    run = where(is_diagonal, multiply_add(short, factor, long * factor), long)
    t = where(short.equals(long), 0, rise / run)  # also for two zeros or two infinities
    turns, angle = where(is_diagonal, x.like(0.5), 0), _odd_series(t, t * t, _ATAN_SERIES)

    is_leftward = x.as_bits() < 0
    turns = where(is_steep, 1 - turns, turns)
    turns = where(is_leftward, 2 - turns, turns)
    return _quarter_turns(turns, where(is_steep ^ is_leftward, -angle, angle)).with_sign_of(y)


def _is_huge(x: Lanes) -> Lanes:
    """Where `_reduce` would need more digits of pi."""
    return abs(x) > x.by_precision(2.0**16, 2.0**40 if target().processor.has_fma else 2.0**20)


def _reduce(x: Lanes) -> tuple[Lanes, Lanes]:
    """The low bits of `n`, and `r`, such that `x = n pi/2 + r`."""
    n = Rounded(x, 2 / math.pi)
    if target().processor.has_fma:
        precision = x.format.fraction_bits + 1
        r = x
        for part in split_constant(HALF_PI, precision, precision, precision):
            r = n.number.intrinsic("fma", -part, r)
        return n.low_bits, r
    # Each product must be exact by itself, which takes short parts and double precision.
    r, multiple = x.cast("fpext", "double"), n.number.cast("fpext", "double")
    for part in split_constant(HALF_PI, 33, 33, 33, 53):
        r = r - multiple * part
    return n.low_bits, r.cast("fptrunc", x.type.scalar)


def _sine(quadrant: Lanes, r: Lanes) -> Lanes:
    """`sin(quadrant * pi/2 + r)`."""
    square = r * r
    is_even = (quadrant & 1).equals(0)
    series = where(is_even, polynomial(square, _SIN_SERIES), polynomial(square, _COS_SERIES))
    near_one = multiply_add(square, series, 1)
    sign = (quadrant << (r.type.bits - 2)) & (1 << (r.type.bits - 1))
    return (where(is_even, near_one * r, near_one).as_bits() ^ sign).as_float()


def _arcsine(size: Lanes) -> tuple[Lanes, Lanes]:
    """Where `size` exceeds 1/2, and there half its arccosine, but elsewhere its arcsine."""
    is_steep = size > 0.5
    square = where(is_steep, multiply_add(size, -0.5, 0.5), size * size)
    return is_steep, _odd_series(where(is_steep, square.sqrt(), size), square, _ASIN_SERIES)


def _odd_series(t: Lanes, square: Lanes, series: Coefficients) -> Lanes:
    return multiply_add(t * square, polynomial(square, series), t)


def _quarter_turns(turns: Lanes, angle: Lanes) -> Lanes:
    """`turns * pi/2 + angle`."""
    precision = angle.format.fraction_bits + 1
    high, low = split_constant(HALF_PI, precision - 2, precision)
    return multiply_add(turns, high, multiply_add(turns, low, angle))
