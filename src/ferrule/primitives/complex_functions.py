"""Complex arithmetic and elementary functions, written in real operations on the two parts.

The CPU compiler uses them all. XLA uses those in which its own lose digits or overflow on the way.

The sign of a zero says which side of a branch cut it lies on. Infinities and NaN follow Annex G of
the C standard, as NumPy's do.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ferrule.core.array import Array, HostArray
from ferrule.core.types import INDEX
from ferrule.primitives.arithmetic import add, div, floor, maximum, minimum, mul, neg, sqrt, sub
from ferrule.primitives.conversion import convert, imag, make_complex
from ferrule.primitives.creation import full
from ferrule.primitives.elementwise import Elementwise, real, scalar
from ferrule.primitives.lengths import absolute, copysign, hypot, sign
from ferrule.primitives.logic import (
    bitwise_and,
    bitwise_not,
    bitwise_or,
    bitwise_xor,
    eq,
    except_where,
    ge,
    gt,
    is_finite,
    lt,
    ne,
    select,
)
from ferrule.primitives.shapes import reshape
from ferrule.primitives.transcendental import (
    asinh,
    atan2,
    cos,
    cosh,
    exp,
    expm1,
    log,
    log1p,
    plus_squares,
    sin,
    sinh,
    tan,
)
from ferrule.primitives.windows import slice_axis

# Above this, `exp(-x)` is negligible beside `exp(x)` in either precision.
_FAR = 20
# NumPy multiplies out whole powers below this one.
_LEAST_UNMULTIPLIED = 100


class Parts(NamedTuple):
    re: Array
    im: Array


def on_arrays(name: str) -> Callable[..., Array]:
    """The function of this name, from complex arrays to one."""

    def function(*operands: Array) -> Array:
        parts = (Parts(real(z), imag(z)) for z in operands)
        return make_complex(*FUNCTIONS[name](*parts))

    return function


def _chosen(condition: Array, a: Parts, b: Parts) -> Parts:
    return Parts(*(select(condition, x, y) for x, y in zip(a, b, strict=True)))


def _number(value: float, like: Array) -> Parts:
    return Parts(scalar(value, like.dtype), scalar(0, like.dtype))


def _is_zero(z: Parts) -> Array:
    return bitwise_and(eq(z.re, 0), eq(z.im, 0))


def _is_infinite(x: Array) -> Array:
    return eq(absolute(x), np.inf)


def _by_size(z: Parts, of_factor: Callable[[float], float]) -> Array:
    """`of_factor(f)`, for a power of 4 such that `abs(f * z)` neither overflows nor underflows."""
    limits, size = np.finfo(z.re.dtype), maximum(*map(absolute, z))
    down, same, up = (scalar(of_factor(4.0**n), size.dtype) for n in (-2, 0, limits.nmant))
    if_small = select(lt(size, 4 * float(limits.tiny)), up, same)
    return select(gt(size, float(limits.max) / 16), down, if_small)


def _scaled(z: Parts, factor: Array | float) -> Parts:
    return Parts(*(mul(part, factor) for part in z))


def product_of(times: Callable[..., Array], a: Parts, b: Parts, **params: object) -> Parts:
    times = functools.partial(times, **params)
    return Parts(
        sub(times(a.re, b.re), times(a.im, b.im)),
        add(times(a.re, b.im), times(a.im, b.re)),
    )


def _smith(a: Parts, b: Parts) -> Parts:
    """Smith's method, which scales by the larger part of `b` so as not to overflow."""
    upright = ge(absolute(b.re), absolute(b.im))
    large, small = select(upright, b.re, b.im), select(upright, b.im, b.re)
    first, second = select(upright, a.re, a.im), select(upright, a.im, a.re)
    by_zero = bitwise_and(upright, eq(large, 0))
    ratio = div(small, large)
    scale = div(1, add(large, mul(small, ratio)))
    re = mul(add(first, mul(second, ratio)), scale)
    turned = mul(first, ratio)
    im = mul(select(upright, sub(second, turned), sub(turned, second)), scale)
    return Parts(
        *(select(by_zero, mul(x, np.inf), part) for x, part in zip(a, (re, im), strict=True))
    )


def _quotient(a: Parts, b: Parts) -> Parts:
    """Both are scaled alike: up if there is room, and down if a sum of parts could overflow."""
    limits, size = np.finfo(a.re.dtype), functools.reduce(add, map(absolute, (*a, *b)))
    up, top = 2.0 ** (limits.nmant + 3), float(limits.max) / 16
    if_large = select(gt(size, top), scalar(1 / 16, size.dtype), 1)
    factor = select(lt(size, top / up), up, if_large)
    return _smith(_scaled(a, factor), _scaled(b, factor))


def _integer_power(x: Parts, *, y: int) -> Parts:
    one = Parts(*(full(x.re.shape, part, x.re.dtype) for part in (1, 0)))
    if y <= 0:
        return _quotient(one, _integer_power(x, y=-y)) if y else one
    if y == 1:
        return x
    even = _integer_power(product_of(mul, x, x), y=y // 2)
    return product_of(mul, even, x) if y % 2 else even


def _exp(x: Parts) -> Parts:
    size, careful = exp(x.re), functools.cache(lambda: _extreme_exp(x))
    is_usual = bitwise_and(lt(x.re, math.log(np.finfo(size.dtype).max) - 1), is_finite(x.im))
    is_rare = bitwise_not(is_usual)
    re = except_where(is_rare, mul(size, cos(x.im)), lambda: careful().re)
    return Parts(re, except_where(is_rare, mul(size, sin(x.im)), lambda: careful().im))


def _extreme_exp(x: Parts) -> Parts:
    # In two factors, so that a result in range does not overflow on the way.
    half = exp(mul(x.re, 0.5))
    re, im = (mul(mul(half, turn(x.im)), half) for turn in (cos, sin))
    vanishes = eq(x.re, -np.inf)  # whatever the angle, which may not be a number
    re, im = (select(bitwise_and(vanishes, ne(p, p)), 0, p) for p in (re, im))
    re = select(bitwise_and(eq(x.re, np.inf), ne(re, re)), np.inf, re)
    on_axis = eq(x.im, 0)
    return Parts(select(on_axis, exp(x.re), re), select(on_axis, x.im, im))


def _expm1(z: Parts) -> Parts:
    whole, half_sine = _exp(z), sin(mul(z.im, 0.5))
    versine = mul(mul(half_sine, 2), half_sine)
    near = sub(mul(expm1(z.re), cos(z.im)), versine)
    return Parts(select(lt(absolute(z.re), 1), near, sub(whole.re, 1)), whole.im)


def _sign(z: Parts) -> Parts:
    """Beside one infinite part, the other counts as zero."""
    safe, infinite = _scaled(z, _by_size(z, float)), list(map(_is_infinite, z))
    modulus = hypot(*safe)
    usual = Parts(*(div(part, modulus) for part in safe))
    axis = Parts(*(select(far, sign(x), 0) for far, x in zip(infinite, z, strict=True)))
    return _chosen(bitwise_or(bitwise_xor(*infinite), _is_zero(z)), axis, usual)


def _sqrt(z: Parts) -> Parts:
    """The larger part comes from a sum of positive terms, and the smaller from it by division."""
    safe = _scaled(z, _by_size(z, float))
    root = sqrt(mul(add(absolute(safe.re), hypot(*safe)), 0.5))
    large = mul(root, _by_size(z, lambda factor: factor**-0.5))
    small = select(eq(large, 0), 0, div(absolute(z.im), mul(large, 2)))
    large, small = (select(_is_infinite(z.im), np.inf, part) for part in (large, small))
    re, im = _chosen(lt(z.re, 0), Parts(small, large), Parts(large, small))
    return Parts(re, copysign(im, z.im))


def _log(z: Parts) -> Parts:
    return _logarithm(z, _plus_squares(scalar(-1, z.re.dtype), z))


def _log1p(z: Parts) -> Parts:
    return _logarithm(Parts(add(z.re, 1), z.im), _plus_squares(mul(z.re, 2), z))


def _logarithm(z: Parts, squared_modulus_less_one: Array) -> Parts:
    modulus = hypot(*_scaled(z, _by_size(z, float)))
    usual = sub(log(modulus), _by_size(z, math.log))
    near_one = bitwise_and(gt(modulus, 0.71), lt(modulus, 1.41))
    re = select(near_one, mul(log1p(squared_modulus_less_one), 0.5), usual)
    return Parts(re, atan2(z.im, z.re))


def _plus_squares(total: Array, z: Parts) -> Array:
    sizes = list(map(absolute, z))
    return plus_squares(total, maximum(*sizes), minimum(*sizes))


def _power(base: Parts, exponent: Parts) -> Parts:
    if all(isinstance(part, HostArray) and not part.shape for part in exponent):
        y = complex(*map(float, exponent))
        if y.imag == 0 and y.real.is_integer() and abs(y.real) < _LEAST_UNMULTIPLIED:
            result = _integer_power(base, y=int(y.real))
        else:
            result = _exp(product_of(mul, exponent, _log(base)))
    else:
        result = _any_power(base, exponent)
    nan = scalar(np.nan, base.re.dtype)
    of_zero = _chosen(gt(exponent.re, 0), _number(0, nan), Parts(nan, nan))
    return _chosen(_is_zero(exponent), _number(1, nan), _chosen(_is_zero(base), of_zero, result))


def _any_power(base: Parts, exponent: Parts) -> Parts:
    """Small whole powers are products, so that a real or imaginary one stays exactly so."""
    size = absolute(exponent.re)
    is_whole = bitwise_and(eq(exponent.im, 0), eq(floor(size), size))
    is_whole = bitwise_and(is_whole, lt(size, _LEAST_UNMULTIPLIED))
    bits, one = convert(select(is_whole, size, 0), INDEX), _number(1, size)
    whole, square = _chosen(ne(bitwise_and(bits, 1), 0), base, one), base
    for bit in range(1, _LEAST_UNMULTIPLIED.bit_length()):
        square = product_of(mul, square, square)
        is_set = ne(bitwise_and(bits, 1 << bit), 0)
        whole = _chosen(is_set, product_of(mul, whole, square), whole)
    whole = _chosen(lt(exponent.re, 0), _quotient(one, whole), whole)
    return _chosen(is_whole, whole, _exp(product_of(mul, exponent, _log(base))))


def _hyperbolic(function: Elementwise, x: Array, factor: Array) -> Array:
    """`function(x) * factor` for `sinh` or `cosh`. It overflows only if the product does."""
    whole, half = function(x), exp(mul(absolute(x), 0.5))
    signed = copysign(half, x) if function is sinh else half
    far = mul(mul(mul(half, 0.5), factor), signed)
    result = select(is_finite(whole), mul(whole, factor), far)
    # A zero wins over an infinity or a NaN.
    if function is cosh:
        return select(eq(factor, 0), factor, result)
    result = select(eq(factor, 0), mul(copysign(1, x), factor), result)
    return select(bitwise_and(eq(x, 0), ne(factor, factor)), 0, result)


def _sinh_or_cosh(z: Parts, function: Elementwise, derivative: Elementwise) -> Parts:
    re = _hyperbolic(function, z.re, cos(z.im))
    re = select(bitwise_and(_is_infinite(z.re), ne(re, re)), np.inf, re)
    return Parts(re, _hyperbolic(derivative, z.re, sin(z.im)))


def _sinh(z: Parts) -> Parts:
    return _sinh_or_cosh(z, sinh, cosh)


def _cosh(z: Parts) -> Parts:
    return _sinh_or_cosh(z, cosh, sinh)


def _cos(z: Parts) -> Parts:
    return _cosh(Parts(neg(z.im), z.re))


def _tanh(z: Parts) -> Parts:
    """Kahan's formula, in which nothing cancels near the poles."""
    tangent, sinh_re = tan(z.im), sinh(z.re)
    secant_squared = add(mul(tangent, tangent), 1)
    stretched = mul(secant_squared, sinh_re)
    divisor = add(mul(stretched, sinh_re), 1)
    near = Parts(div(mul(stretched, cosh(z.re)), divisor), div(tangent, divisor))
    size, limit = absolute(z.re), copysign(1, z.re)
    decay = exp(neg(size))
    tail = mul(mul(div(mul(tangent, 4), secant_squared), decay), decay)
    has_angle = is_finite(z.im)
    is_far = bitwise_or(bitwise_and(gt(size, _FAR), has_angle), eq(size, np.inf))
    re, im = _chosen(is_far, Parts(limit, select(has_angle, tail, 0)), near)
    return Parts(select(eq(z.re, 0), z.re, re), select(eq(z.im, 0), z.im, im))


def _exchanged(z: Parts) -> Parts:
    """`i` times the conjugate, which turns `sinh` into `sin` and `tanh` into `tan`."""
    return Parts(z.im, z.re)


# --- Inverse functions, after Kahan's "Branch cuts for complex elementary functions" (1987).


def _arcs(z: Parts) -> tuple[Array, Array, Array]:
    """The real parts of `asin` and `acos`, and the magnitude of their imaginary parts."""
    is_far, top = bitwise_or(*map(_is_infinite, z)), float(np.finfo(z.re.dtype).max) / 16
    is_huge = gt(maximum(*map(absolute, z)), top)
    # The angles depend only on the direction of a huge number, and the rest on its logarithm.
    near = _scaled(z, select(is_huge, scalar(1 / 16, z.re.dtype), 1))
    far = Parts(*(select(_is_infinite(part), copysign(top, part), mul(part, 0)) for part in z))
    x, y = _chosen(is_far, far, near)
    a, b = _sqrt(Parts(sub(1, x), absolute(y)))
    c, d = _sqrt(Parts(add(1, x), absolute(y)))
    size = asinh(add(mul(a, d), mul(b, c)))
    size = select(is_far, np.inf, select(is_huge, add(size, math.log(16)), size))
    on_axis = eq(x, 0)  # even if the other part is NaN
    sine = select(on_axis, x, atan2(x, add(mul(a, c), mul(b, d))))
    return sine, select(on_axis, math.pi / 2, mul(atan2(a, c), 2)), size


def _asin(z: Parts) -> Parts:
    angle, _, size = _arcs(z)
    return Parts(angle, copysign(size, z.im))


def _acos(z: Parts) -> Parts:
    _, angle, size = _arcs(z)
    return Parts(angle, copysign(size, neg(z.im)))


def _acosh(z: Parts) -> Parts:
    _, angle, size = _arcs(z)
    return Parts(size, copysign(angle, z.im))


def _atanh(z: Parts) -> Parts:
    x, y = absolute(z.re), z.im
    gap, is_far = sub(1, x), bitwise_or(*map(_is_infinite, z))
    near_pole = mul(sub(log(hypot(add(1, x), y)), _log(Parts(gap, y)).re), 0.5)
    half = hypot(*_scaled(Parts(gap, y), 0.5))  # the distance from the pole may overflow
    re = select(lt(half, 0.25), near_pole, mul(log1p(div(div(x, half), half)), 0.25))
    im = mul(atan2(y, mul(sub(mul(gap, add(1, x)), mul(y, y)), 0.5)), 0.5)
    im = select(bitwise_and(is_far, eq(y, y)), copysign(math.pi / 2, y), im)
    return Parts(copysign(select(bitwise_or(is_far, eq(x, 0)), 0, re), z.re), im)


# By the name of the primitive.
FUNCTIONS: dict[str, Callable[..., Parts]] = {
    "div": _quotient,
    "integer_pow": _integer_power,
    "exp": _exp,
    "exp2": lambda z: _exp(_scaled(z, math.log(2))),
    "expm1": _expm1,
    "sign": _sign,
    "sqrt": _sqrt,
    "log": _log,
    "log2": lambda z: _scaled(_log(z), 1 / math.log(2)),
    "log10": lambda z: _scaled(_log(z), 1 / math.log(10)),
    "log1p": _log1p,
    "pow": _power,
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "sin": lambda z: _exchanged(_sinh(_exchanged(z))),
    "cos": _cos,
    "tan": lambda z: _exchanged(_tanh(_exchanged(z))),
    "asin": _asin,
    "acos": _acos,
    "atan": lambda z: _exchanged(_atanh(_exchanged(z))),
    "asinh": lambda z: _exchanged(_asin(_exchanged(z))),
    "acosh": _acosh,
    "atanh": _atanh,
}


class Unpacked(Parts):
    """Parts that remember the array `packed`, whose last axis holds the two side by side."""

    packed: Array


def unpacked(packed: Array) -> Unpacked:
    shape = packed.shape[:-1]
    parts = Unpacked(*(reshape(slice_axis(packed, len(shape), n, 1), shape) for n in (0, 1)))
    parts.packed = packed
    return parts
