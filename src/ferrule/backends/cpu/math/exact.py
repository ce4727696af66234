"""Floating-point steps that lose nothing, from which the elementary functions are built.

The AVX-512 shortcuts give the same bits as the generic code, so that a function has the same
value whatever the number of lanes.
"""

from __future__ import annotations

import math
from fractions import Fraction
from functools import cache

from ferrule.backends.cpu.math.lanes import Lanes, Operand, avx512, fits_avx512, multiply_add, where
from ferrule.backends.llvm.target import target

LN2 = Fraction("0.693147180559945309417232121458176568075500134360255254120680009")
LOG10_2 = Fraction("0.301029995663981195213738894724493026768189881462108541310427461")
HALF_PI = Fraction("1.570796326794896619231321691639751442098584699687552910487472296")


@cache
def split_constant(number: Fraction, *widths: int) -> tuple[float, ...]:
    """Positive floats that sum to nearly `number`, with at most `widths` significant bits each.

    The product of a short part and a small integer is exact.
    """
    parts = []
    for width in widths:
        unit = Fraction(2) ** (math.frexp(number)[1] - width)
        part = number // unit * unit
        parts.append(float(part))
        number -= part
    return tuple(parts)


def split_for_exponents(number: Fraction, x: Lanes) -> tuple[float, ...]:
    """Two parts of `number`, the first of which any exponent of `x`'s type multiplies exactly."""
    precision = x.format.fraction_bits + 1
    return split_constant(number, precision - x.format.max_exponent.bit_length() - 1, precision)


def ordered_sum(larger: Lanes, smaller: Lanes) -> tuple[Lanes, Lanes]:
    """A rounded sum and its error. `larger` may also be zero."""
    total = larger + smaller
    return total, (larger - total) + smaller


def product(a: Lanes, b: Operand) -> tuple[Lanes, Lanes]:
    """A rounded product and its error."""
    rounded = a * b
    if target().processor.has_fma:
        return rounded, a.intrinsic("fma", b, -rounded)
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(a.like(b))
    return rounded, a_high * b_high - rounded + a_high * b_low + a_low * b_high + a_low * b_low


def _halves(x: Lanes) -> tuple[Lanes, Lanes]:
    """Veltkamp's split into two numbers short enough that their products are exact."""
    spread = x * (2.0 ** (x.format.fraction_bits // 2 + 1) + 1)
    high = spread - (spread - x)
    return high, x - high


class Rounded:
    """The integer nearest to `x * factor`, which must be far smaller than `2 ** fraction_bits`.

    Adding a large enough number pushes the fraction out of the significand. That rounds, and
    leaves the integer in the low bits as well, with no conversion.
    """

    def __init__(self, x: Lanes, factor: float) -> None:
        shift = 1.5 * 2.0**x.format.fraction_bits
        shifted = x + shift if factor == 1 else multiply_add(x, factor, shift)
        self.number = shifted - shift
        self.low_bits = shifted.as_bits()


def power_of_two(n: Rounded) -> Lanes:
    """`2**n`, which must be a normal number."""
    fraction_bits, bias = n.number.format
    return ((n.low_bits + bias) << fraction_bits).as_float()


def scale(x: Lanes, n: Rounded) -> Lanes:
    """`x * 2**n` for `x` near 1, with gradual underflow. `n` may be twice the largest exponent."""
    if fits_avx512(x):
        return avx512("scalef", x, n.number)
    # 2**n itself may be out of range, but its two halves are not.
    fraction_bits, bias = x.format
    biased_twice = n.low_bits + 2 * bias
    half = biased_twice >> 1
    first, second = half << fraction_bits, (biased_twice - half) << fraction_bits
    return x * first.as_float() * second.as_float()


def decompose(x: Lanes) -> tuple[Lanes, Lanes]:
    """`m` in [0.75, 1.5) and `e` such that `x = m * 2**e`.

    For zero and infinity `e` is infinite and `m` finite. For a negative `x` or NaN, `e` is NaN.
    """
    if fits_avx512(x):
        around_one, nan_if_negative = 0b0011, 0b1100
        m = avx512("getmant", x, immediate=around_one | nan_if_negative)
        return m, avx512("getexp", x) - avx512("getexp", m)
    fraction_bits, bias = x.format
    is_subnormal = x < 2.0 ** (1 - bias)
    bits = (x * where(is_subnormal, x.like(2.0**fraction_bits), 1)).as_bits()
    # A significand of 1.5 or more carries into the exponent.
    biased = (bits + (1 << (fraction_bits - 1))) >> fraction_bits
    m = (bits - (biased << fraction_bits) + (bias << fraction_bits)).as_float()
    # In the low bits of a large power of two, an integer needs no conversion.
    large = 2.0**fraction_bits
    offset = where(is_subnormal, x.like(large + bias + fraction_bits), large + bias)
    e = (biased | x.like(large).as_bits()).as_float() - offset
    e = where(x < math.inf, e, x)
    return m, where(x <= 0, where(x < 0, x.like(math.nan), -math.inf), e)
