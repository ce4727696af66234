"""Operations whose machine instructions trap, are undefined, or differ from NumPy at the edges."""

from __future__ import annotations

import math

from ferrule.backends.cpu.math.lanes import Lanes, call_libm, except_where, where
from ferrule.backends.llvm.target import target

# Floats


def float_sign(x: Lanes) -> Lanes:
    return where(x > 0, 1, where(x < 0, -1, abs(x)))


def float_max(a: Lanes, b: Lanes) -> Lanes:
    return _extreme("gt", a, b)


def float_min(a: Lanes, b: Lanes) -> Lanes:
    return _extreme("lt", a, b)


def _extreme(relation: str, a: Lanes, b: Lanes) -> Lanes:
    """`a` if it stands in `relation` to `b` or is NaN, and otherwise `b`."""
    if _is_never_nan(b):
        return where(a.compare(f"fcmp u{relation}", b), a, b)
    winner = where(a.compare(f"fcmp o{relation}", b), a, b)
    return winner if _is_never_nan(a) else where(a.is_nan(), a, winner)


def _is_never_nan(x: Lanes) -> bool:
    return x.known is not None and not math.isnan(x.known)


def float_rem(a: Lanes, b: Lanes) -> Lanes:
    """The exact remainder, with the sign of `a`."""
    if not target().processor.has_fma:
        return call_libm("fmod", a, b)
    dividend, divisor = abs(a), abs(b)
    if b.known is not None and 2**-64 < abs(b.known) < 2**64 and a.format.fraction_bits > 10:
        # A little above the inverse, so that the quotient can only be too large, and by under 1.
        inverse = (1 + 2.0 ** (2 - a.format.fraction_bits)) / abs(b.known)
        quotient, exact_bits = (dividend * inverse).intrinsic("trunc"), a.format.fraction_bits - 4
    else:
        quotient, exact_bits = (dividend / divisor).intrinsic("trunc"), a.format.fraction_bits
    rest = (-quotient).intrinsic("fma", divisor, dividend)
    # The division may have rounded up to a whole number.
    rest = where(rest < 0, rest + divisor, rest).with_sign_of(a)
    is_inexact = (quotient > 2.0**exact_bits) & (divisor > 0)
    return except_where(
        is_inexact | divisor.equals(math.inf), rest, lambda: call_libm("fmod", a, b)
    )


def float_mod(a: Lanes, b: Lanes) -> Lanes:
    rest = float_rem(a, b)
    return where(_opposes(rest, b), rest + b, rest).with_sign_of(b)


def float_floor_div(a: Lanes, b: Lanes) -> Lanes:
    """The quotient that goes with `float_mod`, which `floor(a / b)` is not when `a / b` rounds."""
    rest, plain = float_rem(a, b), a / b
    nearly_whole = (a - rest) / b
    nearly_whole = where(_opposes(rest, b), nearly_whole - 1, nearly_whole)
    whole = nearly_whole.intrinsic("floor")
    whole = where(nearly_whole - whole > 0.5, whole + 1, whole)
    return where(b.equals(0), plain, whole.with_sign_of(plain))


def nextafter(x: Lanes, target: Lanes) -> Lanes:
    # Floats of one sign are ordered as their bits are.
    bits = x.as_bits()
    is_inward = (x < target) ^ (x > 0)
    neighbour = where(is_inward, bits - 1, bits + 1).as_float()
    neighbour = where(x.equals(0), bits.like(1).as_float().with_sign_of(target), neighbour)
    return where(
        x.compare("fcmp uno", target), math.nan, where(x.equals(target), target, neighbour)
    )


def _opposes(rest: Lanes, divisor: Lanes) -> Lanes:
    """Where rounding a quotient towards zero did not round it down."""
    return rest.differs(0) & ((rest < 0) ^ (divisor < 0))


# Integers


def integer_sign(x: Lanes) -> Lanes:
    return x.intrinsic("smin", 1).intrinsic("smax", -1) if x.signed else x.intrinsic("umin", 1)


def integer_rem(a: Lanes, b: Lanes) -> Lanes:
    return a.binary("srem" if a.signed else "urem", _safe_divisor(b))


def gcd(a: Lanes, b: Lanes) -> Lanes:
    """Euclid's algorithm, on magnitudes taken as unsigned, until every lane has finished."""
    f = a.function
    cells = [f.alloca(a.type) for _ in range(2)]
    for cell, start in zip(cells, (a, b), strict=True):
        f.store(abs(start).value, cell)
    with f.loop() as done:
        x, y = (Lanes(f, f.load(cell, a.type), signed=False) for cell in cells)
        f.leave_if((~x.wrap(f.any_lane(y.differs(0).value))).value, done)
        f.store(where(y.equals(0), x, y).value, cells[0])
        f.store(integer_rem(x, y).value, cells[1])
    return a.wrap(x.value)


def integer_mod(a: Lanes, b: Lanes) -> Lanes:
    if _is_power_of_two(b):
        return a & (b - 1)
    rest = integer_rem(a, b)
    return where(_opposes(rest, b), rest + b, rest) if a.signed else rest


def integer_floor_div(a: Lanes, b: Lanes) -> Lanes:
    if _is_power_of_two(b):
        return a.binary("ashr" if a.signed else "lshr", int(b.known or 0).bit_length() - 1)
    divisor = _safe_divisor(b)
    quotient = a.binary("sdiv" if a.signed else "udiv", divisor)
    if a.signed:
        quotient = where(_opposes(a - quotient * divisor, b), quotient - 1, quotient)
    # Multiplying by 0 or -1 gives what dividing by it should.
    return where(_may_trap(b), a * b, quotient)


def _is_power_of_two(x: Lanes) -> bool:
    return isinstance(x.known, int) and x.known > 0 and x.known.bit_count() == 1


def _may_trap(divisor: Lanes) -> Lanes:
    return divisor.equals(0) | divisor.equals(-1) if divisor.signed else divisor.equals(0)


def _safe_divisor(divisor: Lanes) -> Lanes:
    return where(_may_trap(divisor), 1, divisor)


def integer_power(base: Lanes, exponent: Lanes) -> Lanes:
    """Square and multiply. A negative exponent gives the true result, truncated."""
    if isinstance(exponent.known, int) and exponent.known >= 0:
        result = base.like(1)
        for digit in f"{exponent.known:b}":
            result = result * result * base if digit == "1" else result * result
        return result
    if not base.signed:
        return _unsigned_power(base, exponent)
    is_negative = exponent < 0
    result = _unsigned_power(base, where(is_negative, exponent & 1, exponent))
    return where(is_negative & abs(base).differs(1), 0, result)


def _unsigned_power(base: Lanes, exponent: Lanes) -> Lanes:
    f, type = base.function, base.type
    slots = [f.alloca(type) for _ in range(3)]

    def save(*state: Lanes) -> None:
        for value, slot in zip(state, slots, strict=True):
            f.store(value.value, slot)

    save(base.like(1), base, exponent)
    with f.loop() as finished:
        result, square, digits = (base.wrap(f.load(slot, type)) for slot in slots)
        f.leave_if((~base.wrap(f.any_lane(digits.differs(0).value))).value, finished)
        save(where((digits & 1).equals(0), result, result * square), square * square, digits >> 1)
    return result


def shift_left(x: Lanes, count: Lanes) -> Lanes:
    return where(count.compare("icmp ult", x.type.bits), x << count, 0)


def shift_right(x: Lanes, count: Lanes) -> Lanes:
    if x.signed:
        return x.binary("ashr", count.intrinsic("umin", x.type.bits - 1))
    return where(count < x.type.bits, x >> count, 0)


_THREEFRY_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_THREEFRY_PARITY = 0x1BD11BDA


def threefry(key: Lanes, counter: Lanes) -> Lanes:
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011). Word 0 is the high half of each value."""
    key0, key1 = _words(key)
    schedule = key0, key1, key0 ^ key1 ^ _THREEFRY_PARITY
    x0, x1 = _words(counter)
    x0, x1 = x0 + key0, x1 + key1
    for injection in range(1, 6):
        for rotation in _THREEFRY_ROTATIONS[(injection - 1) % 2]:
            x0 = x0 + x1
            x1 = x1.intrinsic("fshl", x1, rotation) ^ x0
        x0 = x0 + schedule[injection % 3]
        x1 = x1 + (schedule[(injection + 1) % 3] + injection)
    return (x0.cast("zext", "i64") << 32) | x1.cast("zext", "i64")


def _words(x: Lanes) -> tuple[Lanes, Lanes]:
    return (x >> 32).cast("trunc", "i32"), x.cast("trunc", "i32")
