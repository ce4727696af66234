"""Complex arithmetic and elementary functions, written in real operations on the two parts.

The CPU compiler uses them all. XLA and eager code use those in which their own lose digits or
overflow on the way.

The sign of a zero says which side of a branch cut it lies on. Infinities and NaN follow Annex G of
the C standard, as NumPy's do.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ferrule import primitives as prims
from ferrule.core.array import Array, HostArray
from ferrule.core.trace import EAGER, under
from ferrule.core.types import INDEX

# From here `exp(-x)` is nothing beside `exp(x)`, in either precision.
_FAR = 20
# NumPy multiplies out whole powers below this one.
_LEAST_UNMULTIPLIED = 100


class Parts(NamedTuple):
    re: Array
    im: Array


def on_arrays(name: str) -> Callable[..., Array]:
    """The function of this name, from complex arrays to one."""

    def function(*operands: Array) -> Array:
        parts = (Parts(prims.real(z), prims.imag(z)) for z in operands)
        return prims.make_complex(*FUNCTIONS[name](*parts))

    return function


def as_impl(name: str, on_reals: Callable[..., Any]) -> Callable[..., Any]:
    """An impl that gives complex operands to the function of this name."""

    def impl(*operands: np.ndarray) -> Any:
        if operands[0].dtype.kind != "c":
            return on_reals(*operands)
        with under(EAGER):
            return on_arrays(name)(*(HostArray(x.view()) for x in operands))._concrete(name)

    return impl


def _chosen(condition: Array, a: Parts, b: Parts) -> Parts:
    return Parts(*(prims.select(condition, x, y) for x, y in zip(a, b, strict=True)))


def _number(value: float, like: Array) -> Parts:
    return Parts(prims.scalar(value, like.dtype), prims.scalar(0, like.dtype))


def _is_zero(z: Parts) -> Array:
    return prims.bitwise_and(prims.eq(z.re, 0), prims.eq(z.im, 0))


def _is_infinite(x: Array) -> Array:
    return prims.eq(prims.absolute(x), np.inf)


def _by_size(z: Parts, of_factor: Callable[[float], float]) -> Array:
    """A function of the power of 4 that keeps the modulus of `z` from both ends of the range."""
    limits, size = np.finfo(z.re.dtype), prims.maximum(*map(prims.absolute, z))
    down, same, up = (prims.scalar(of_factor(4.0**n), size.dtype) for n in (-2, 0, limits.nmant))
    if_small = prims.select(prims.lt(size, 4 * float(limits.tiny)), up, same)
    return prims.select(prims.gt(size, float(limits.max) / 16), down, if_small)


def _scaled(z: Parts, factor: Array | float) -> Parts:
    return Parts(*(prims.mul(part, factor) for part in z))


def product_of(times: Callable[..., Array], a: Parts, b: Parts, **params: Any) -> Parts:
    times = functools.partial(times, **params)
    return Parts(
        prims.sub(times(a.re, b.re), times(a.im, b.im)),
        prims.add(times(a.re, b.im), times(a.im, b.re)),
    )


def _smith(a: Parts, b: Parts) -> Parts:
    """Smith's method, which scales by the larger part of `b` so as not to overflow."""
    upright = prims.ge(prims.absolute(b.re), prims.absolute(b.im))
    large, small = prims.select(upright, b.re, b.im), prims.select(upright, b.im, b.re)
    first, second = prims.select(upright, a.re, a.im), prims.select(upright, a.im, a.re)
    by_zero = prims.bitwise_and(upright, prims.eq(large, 0))
    ratio = prims.div(small, large)
    scale = prims.div(1, prims.add(large, prims.mul(small, ratio)))
    re = prims.mul(prims.add(first, prims.mul(second, ratio)), scale)
    turned = prims.mul(first, ratio)
    im = prims.mul(
        prims.select(upright, prims.sub(second, turned), prims.sub(turned, second)), scale
    )
    return Parts(
        *(
            prims.select(by_zero, prims.mul(x, np.inf), part)
            for x, part in zip(a, (re, im), strict=True)
        )
    )


def _quotient(a: Parts, b: Parts) -> Parts:
    """Both are scaled alike: up if there is room, and down if a sum of parts could overflow."""
    limits, size = np.finfo(a.re.dtype), functools.reduce(prims.add, map(prims.absolute, (*a, *b)))
    up, top = 2.0 ** (limits.nmant + 3), float(limits.max) / 16
    if_large = prims.select(prims.gt(size, top), prims.scalar(1 / 16, size.dtype), 1)
    factor = prims.select(prims.lt(size, top / up), up, if_large)
    return _smith(_scaled(a, factor), _scaled(b, factor))


def _integer_power(x: Parts, *, y: int) -> Parts:
    one = Parts(*(prims.full(x.re.shape, part, x.re.dtype) for part in (1, 0)))
    if y <= 0:
        return _quotient(one, _integer_power(x, y=-y)) if y else one
    if y == 1:
        return x
    even = _integer_power(product_of(prims.mul, x, x), y=y // 2)
    return product_of(prims.mul, even, x) if y % 2 else even


def _exp(x: Parts) -> Parts:
    # In two factors, so that a result in range does not overflow on the way.
    half = prims.exp(prims.mul(x.re, 0.5))
    re, im = (prims.mul(prims.mul(half, turn(x.im)), half) for turn in (prims.cos, prims.sin))
    vanishes = prims.eq(x.re, -np.inf)  # whatever the angle, which may not be a number
    re, im = (prims.select(prims.bitwise_and(vanishes, prims.ne(p, p)), 0, p) for p in (re, im))
    re = prims.select(prims.bitwise_and(prims.eq(x.re, np.inf), prims.ne(re, re)), np.inf, re)
    on_axis = prims.eq(x.im, 0)
    return Parts(prims.select(on_axis, prims.exp(x.re), re), prims.select(on_axis, x.im, im))


def _expm1(z: Parts) -> Parts:
    whole, half_sine = _exp(z), prims.sin(prims.mul(z.im, 0.5))
    versine = prims.mul(prims.mul(half_sine, 2), half_sine)
    near = prims.sub(prims.mul(prims.expm1(z.re), prims.cos(z.im)), versine)
    return Parts(
        prims.select(prims.lt(prims.absolute(z.re), 1), near, prims.sub(whole.re, 1)), whole.im
    )


def _sign(z: Parts) -> Parts:
    """Beside one infinite part, the other counts as zero."""
    safe, infinite = _scaled(z, _by_size(z, float)), list(map(_is_infinite, z))
    modulus = prims.hypot(*safe)
    usual = Parts(*(prims.div(part, modulus) for part in safe))
    axis = Parts(*(prims.select(far, prims.sign(x), 0) for far, x in zip(infinite, z, strict=True)))
    return _chosen(prims.bitwise_or(prims.bitwise_xor(*infinite), _is_zero(z)), axis, usual)


def _sqrt(z: Parts) -> Parts:
    """The larger part comes from a sum of positive terms, and the smaller from it by division."""
    safe = _scaled(z, _by_size(z, float))
    root = prims.sqrt(prims.mul(prims.add(prims.absolute(safe.re), prims.hypot(*safe)), 0.5))
    large = prims.mul(root, _by_size(z, lambda factor: factor**-0.5))
    small = prims.select(
        prims.eq(large, 0), 0, prims.div(prims.absolute(z.im), prims.mul(large, 2))
    )
    large, small = (prims.select(_is_infinite(z.im), np.inf, part) for part in (large, small))
    re, im = _chosen(prims.lt(z.re, 0), Parts(small, large), Parts(large, small))
    return Parts(re, prims.copysign(im, z.im))


def _log(z: Parts) -> Parts:
    return _logarithm(z, _plus_squares(prims.scalar(-1, z.re.dtype), z))


def _log1p(z: Parts) -> Parts:
    return _logarithm(Parts(prims.add(z.re, 1), z.im), _plus_squares(prims.mul(z.re, 2), z))


def _logarithm(z: Parts, squared_modulus_less_one: Array) -> Parts:
    modulus = prims.hypot(*_scaled(z, _by_size(z, float)))
    usual = prims.sub(prims.log(modulus), _by_size(z, math.log))
    near_one = prims.bitwise_and(prims.gt(modulus, 0.71), prims.lt(modulus, 1.41))
    re = prims.select(near_one, prims.mul(prims.log1p(squared_modulus_less_one), 0.5), usual)
    return Parts(re, prims.atan2(z.im, z.re))


def _plus_squares(total: Array, z: Parts) -> Array:
    """`total + abs(z)**2`. The terms that cancel are squares of half the digits, and so exact."""
    sizes = list(map(prims.absolute, z))
    splitter = 2.0 ** (np.finfo(z.re.dtype).nmant // 2 + 1) + 1
    rest = prims.scalar(0, z.re.dtype)
    for x in (prims.maximum(*sizes), prims.minimum(*sizes)):
        shifted = prims.mul(x, splitter)
        head = prims.sub(shifted, prims.sub(shifted, x))
        total = prims.add(total, prims.mul(head, head))
        rest = prims.add(rest, prims.mul(prims.sub(x, head), prims.add(x, head)))
    return prims.add(total, rest)


def _power(base: Parts, exponent: Parts) -> Parts:
    if all(isinstance(part, HostArray) and not part.shape for part in exponent):
        y = complex(*map(float, exponent))
        if y.imag == 0 and y.real.is_integer() and abs(y.real) < _LEAST_UNMULTIPLIED:
            result = _integer_power(base, y=int(y.real))
        else:
            result = _exp(product_of(prims.mul, exponent, _log(base)))
    else:
        result = _any_power(base, exponent)
    nan = prims.scalar(np.nan, base.re.dtype)
    of_zero = _chosen(prims.gt(exponent.re, 0), _number(0, nan), Parts(nan, nan))
    return _chosen(_is_zero(exponent), _number(1, nan), _chosen(_is_zero(base), of_zero, result))


def _any_power(base: Parts, exponent: Parts) -> Parts:
    """Small whole powers are products, so that a real or imaginary one stays exactly so."""
    size = prims.absolute(exponent.re)
    is_whole = prims.bitwise_and(prims.eq(exponent.im, 0), prims.eq(prims.floor(size), size))
    is_whole = prims.bitwise_and(is_whole, prims.lt(size, _LEAST_UNMULTIPLIED))
    bits, one = prims.convert(prims.select(is_whole, size, 0), INDEX), _number(1, size)
    whole, square = _chosen(prims.ne(prims.bitwise_and(bits, 1), 0), base, one), base
    for bit in range(1, _LEAST_UNMULTIPLIED.bit_length()):
        square = product_of(prims.mul, square, square)
        is_set = prims.ne(prims.bitwise_and(bits, 1 << bit), 0)
        whole = _chosen(is_set, product_of(prims.mul, whole, square), whole)
    whole = _chosen(prims.lt(exponent.re, 0), _quotient(one, whole), whole)
    return _chosen(is_whole, whole, _exp(product_of(prims.mul, exponent, _log(base))))


def _hyperbolic(function: prims.Elementwise, x: Array, factor: Array) -> Array:
    """`function(x) * factor` for `sinh` or `cosh`. It overflows only if the product does."""
    whole, half = function(x), prims.exp(prims.mul(prims.absolute(x), 0.5))
    signed = prims.copysign(half, x) if function is prims.sinh else half
    far = prims.mul(prims.mul(prims.mul(half, 0.5), factor), signed)
    result = prims.select(prims.is_finite(whole), prims.mul(whole, factor), far)
    # A zero wins over an infinity or a NaN.
    if function is prims.cosh:
        return prims.select(prims.eq(factor, 0), factor, result)
    result = prims.select(prims.eq(factor, 0), prims.mul(prims.copysign(1, x), factor), result)
    return prims.select(prims.bitwise_and(prims.eq(x, 0), prims.ne(factor, factor)), 0, result)


def _sinh_or_cosh(z: Parts, function: prims.Elementwise, derivative: prims.Elementwise) -> Parts:
    re = _hyperbolic(function, z.re, prims.cos(z.im))
    re = prims.select(prims.bitwise_and(_is_infinite(z.re), prims.ne(re, re)), np.inf, re)
    return Parts(re, _hyperbolic(derivative, z.re, prims.sin(z.im)))


def _sinh(z: Parts) -> Parts:
    return _sinh_or_cosh(z, prims.sinh, prims.cosh)


def _cosh(z: Parts) -> Parts:
    return _sinh_or_cosh(z, prims.cosh, prims.sinh)


def _cos(z: Parts) -> Parts:
    return _cosh(Parts(prims.neg(z.im), z.re))


def _tanh(z: Parts) -> Parts:
    """Kahan's formula, in which nothing cancels near the poles."""
    tangent, sinh = prims.tan(z.im), prims.sinh(z.re)
    secant_squared = prims.add(prims.mul(tangent, tangent), 1)
    stretched = prims.mul(secant_squared, sinh)
    divisor = prims.add(prims.mul(stretched, sinh), 1)
    near = Parts(
        prims.div(prims.mul(stretched, prims.cosh(z.re)), divisor), prims.div(tangent, divisor)
    )
    size, sign = prims.absolute(z.re), prims.copysign(1, z.re)
    decay = prims.exp(prims.neg(size))
    tail = prims.mul(prims.mul(prims.div(prims.mul(tangent, 4), secant_squared), decay), decay)
    has_angle = prims.is_finite(z.im)
    is_far = prims.bitwise_or(
        prims.bitwise_and(prims.gt(size, _FAR), has_angle), prims.eq(size, np.inf)
    )
    re, im = _chosen(is_far, Parts(sign, prims.select(has_angle, tail, 0)), near)
    return Parts(
        prims.select(prims.eq(z.re, 0), z.re, re), prims.select(prims.eq(z.im, 0), z.im, im)
    )


def _exchanged(z: Parts) -> Parts:
    """`i` times the conjugate, which turns `sinh` into `sin` and `tanh` into `tan`."""
    return Parts(z.im, z.re)


# By the name of the primitive.
FUNCTIONS: dict[str, Callable[..., Parts]] = {
    "div": _quotient,
    "integer_pow": _integer_power,
    "exp": _exp,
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
}


class Unpacked(Parts):
    """Parts that are also to be had side by side, in the last axis of `packed`."""

    packed: Array


def unpacked(packed: Array) -> Unpacked:
    shape = packed.shape[:-1]
    parts = Unpacked(
        *(prims.reshape(prims.slice_axis(packed, len(shape), n, 1), shape) for n in (0, 1))
    )
    parts.packed = packed
    return parts
