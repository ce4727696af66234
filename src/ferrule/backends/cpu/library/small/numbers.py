"""Real or complex numbers in a function being written, so that one formula serves both."""

from __future__ import annotations

from ferrule.backends.cpu.math.lanes import Lanes, multiply_add, where


class Number:
    """`im` is None if the number is known to be real."""

    __slots__ = ("im", "re")

    def __init__(self, re: Lanes, im: Lanes | None = None) -> None:
        self.re, self.im = re, im

    @property
    def parts(self) -> list[Lanes]:
        return [self.re] if self.im is None else [self.re, self.im]

    def conj(self) -> Number:
        return self if self.im is None else Number(self.re, -self.im)

    def __neg__(self) -> Number:
        return Number(*(-part for part in self.parts))

    def __sub__(self, other: Number) -> Number:
        if other.im is None:
            return Number(self.re - other.re, self.im)
        return Number(self.re - other.re, -other.im if self.im is None else self.im - other.im)

    def __mul__(self, other: Number | Lanes) -> Number:
        if isinstance(other, Lanes):
            return Number(*(part * other for part in self.parts))
        if other.im is None:
            return self * other.re
        if self.im is None:
            return other * self.re
        re = multiply_add(-self.im, other.im, self.re * other.re)
        return Number(re, multiply_add(self.im, other.re, self.re * other.im))

    def __truediv__(self, other: Number | Lanes) -> Number:
        if isinstance(other, Lanes):
            return Number(*(part / other for part in self.parts))
        if other.im is None:
            return self / other.re
        size = other.size()  # Its square might leave the range.
        unit = other / size
        return self * (unit.conj() * (1 / unit.square())) / size

    def plus(self, a: Number, b: Number) -> Number:
        """`self + a * b`."""
        re, im = multiply_add(a.re, b.re, self.re), self.im
        if a.im is not None and b.im is not None:
            re = multiply_add(-a.im, b.im, re)
        for x, y in (a.re, b.im), (a.im, b.re):
            if x is not None and y is not None:
                im = x * y if im is None else multiply_add(x, y, im)
        return Number(re, im)

    def square(self) -> Lanes:
        """Of the magnitude."""
        square = self.re * self.re
        return square if self.im is None else multiply_add(self.im, self.im, square)

    def size(self) -> Lanes:
        """The magnitude of the larger part."""
        return abs(self.re) if self.im is None else larger(abs(self.re), abs(self.im))


def choose(condition: Lanes, a: Number, b: Number | float) -> Number:
    b = b if isinstance(b, Number) else Number(a.re.like(b))
    re = where(condition, a.re, b.re)
    if a.im is None and b.im is None:
        return Number(re)
    return Number(re, where(condition, a.im or 0, b.im or 0))


def larger(a: Lanes, b: Lanes) -> Lanes:
    return where(a > b, a, b)


def smaller(a: Lanes, b: Lanes) -> Lanes:
    return where(a < b, a, b)


def precision(x: Lanes) -> float:
    return 2.0**-x.format.fraction_bits


def least_normal(x: Lanes) -> float:
    return 2.0 ** (1 - x.format.max_exponent)


def power_below(size: Lanes) -> Lanes:
    """The greatest power of 2 that is at most `size`; 0 for a subnormal number."""
    return (size.as_bits() & -(1 << size.format.fraction_bits)).as_float()


def normaliser(size: Lanes) -> Lanes:
    """A normal power of 2 that brings `size` near 1, so that its square stays in range."""
    fraction_bits, bias = size.format
    power = power_below(size.at_most(2.0 ** (bias - 1)))
    return ((2 * bias << fraction_bits) - power.as_bits()).as_float()


def one_or_nan(size: Lanes) -> Lanes:
    """A factor that spoils a result unless `size` is finite."""
    return multiply_add(size, 0, 1)
