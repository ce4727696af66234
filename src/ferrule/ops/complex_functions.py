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

from ferrule import ops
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
        parts = (Parts(ops.real(z), ops.imag(z)) for z in operands)
        return ops.make_complex(*FUNCTIONS[name](*parts))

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
    return Parts(*(ops.select(condition, x, y) for x, y in zip(a, b, strict=True)))


def _number(value: float, like: Array) -> Parts:
    return Parts(ops.scalar(value, like.dtype), ops.scalar(0, like.dtype))


def _is_zero(z: Parts) -> Array:
    return ops.bitwise_and(ops.eq(z.re, 0), ops.eq(z.im, 0))


def _is_infinite(x: Array) -> Array:
    return ops.eq(ops.absolute(x), np.inf)


def _by_size(z: Parts, of_factor: Callable[[float], float]) -> Array:
    """A function of the power of 4 that keeps the modulus of `z` from both ends of the range."""
    limits, size = np.finfo(z.re.dtype), ops.maximum(*map(ops.absolute, z))
    down, same, up = (ops.scalar(of_factor(4.0**n), size.dtype) for n in (-2, 0, limits.nmant))
    if_small = ops.select(ops.lt(size, 4 * float(limits.tiny)), up, same)
    return ops.select(ops.gt(size, float(limits.max) / 16), down, if_small)


def _scaled(z: Parts, factor: Array | float) -> Parts:
    return Parts(*(ops.mul(part, factor) for part in z))


def product_of(times: Callable[..., Array], a: Parts, b: Parts, **params: Any) -> Parts:
    times = functools.partial(times, **params)
    return Parts(
        ops.sub(times(a.re, b.re), times(a.im, b.im)), ops.add(times(a.re, b.im), times(a.im, b.re))
    )


def _smith(a: Parts, b: Parts) -> Parts:
    """Smith's method, which scales by the larger part of `b` so as not to overflow."""
    upright = ops.ge(ops.absolute(b.re), ops.absolute(b.im))
    large, small = ops.select(upright, b.re, b.im), ops.select(upright, b.im, b.re)
    first, second = ops.select(upright, a.re, a.im), ops.select(upright, a.im, a.re)
    by_zero = ops.bitwise_and(upright, ops.eq(large, 0))
    ratio = ops.div(small, large)
    scale = ops.div(1, ops.add(large, ops.mul(small, ratio)))
    re = ops.mul(ops.add(first, ops.mul(second, ratio)), scale)
    turned = ops.mul(first, ratio)
    im = ops.mul(ops.select(upright, ops.sub(second, turned), ops.sub(turned, second)), scale)
    return Parts(
        *(
            ops.select(by_zero, ops.mul(x, np.inf), part)
            for x, part in zip(a, (re, im), strict=True)
        )
    )


def _quotient(a: Parts, b: Parts) -> Parts:
    """Both are scaled alike: up if there is room, and down if a sum of parts could overflow."""
    limits, size = np.finfo(a.re.dtype), functools.reduce(ops.add, map(ops.absolute, (*a, *b)))
    up, top = 2.0 ** (limits.nmant + 3), float(limits.max) / 16
    if_large = ops.select(ops.gt(size, top), ops.scalar(1 / 16, size.dtype), 1)
    factor = ops.select(ops.lt(size, top / up), up, if_large)
    return _smith(_scaled(a, factor), _scaled(b, factor))


def _integer_power(x: Parts, *, y: int) -> Parts:
    one = Parts(*(ops.full(x.re.shape, part, x.re.dtype) for part in (1, 0)))
    if y <= 0:
        return _quotient(one, _integer_power(x, y=-y)) if y else one
    if y == 1:
        return x
    even = _integer_power(product_of(ops.mul, x, x), y=y // 2)
    return product_of(ops.mul, even, x) if y % 2 else even


def _exp(x: Parts) -> Parts:
    # In two factors, so that a result in range does not overflow on the way.
    half = ops.exp(ops.mul(x.re, 0.5))
    re, im = (ops.mul(ops.mul(half, turn(x.im)), half) for turn in (ops.cos, ops.sin))
    vanishes = ops.eq(x.re, -np.inf)  # whatever the angle, which may not be a number
    re, im = (ops.select(ops.bitwise_and(vanishes, ops.ne(p, p)), 0, p) for p in (re, im))
    re = ops.select(ops.bitwise_and(ops.eq(x.re, np.inf), ops.ne(re, re)), np.inf, re)
    on_axis = ops.eq(x.im, 0)
    return Parts(ops.select(on_axis, ops.exp(x.re), re), ops.select(on_axis, x.im, im))


def _expm1(z: Parts) -> Parts:
    whole, half_sine = _exp(z), ops.sin(ops.mul(z.im, 0.5))
    versine = ops.mul(ops.mul(half_sine, 2), half_sine)
    near = ops.sub(ops.mul(ops.expm1(z.re), ops.cos(z.im)), versine)
    return Parts(ops.select(ops.lt(ops.absolute(z.re), 1), near, ops.sub(whole.re, 1)), whole.im)


def _sign(z: Parts) -> Parts:
    """Beside one infinite part, the other counts as zero."""
    safe, infinite = _scaled(z, _by_size(z, float)), list(map(_is_infinite, z))
    modulus = ops.hypot(*safe)
    usual = Parts(*(ops.div(part, modulus) for part in safe))
    axis = Parts(*(ops.select(far, ops.sign(x), 0) for far, x in zip(infinite, z, strict=True)))
    return _chosen(ops.bitwise_or(ops.bitwise_xor(*infinite), _is_zero(z)), axis, usual)


def _sqrt(z: Parts) -> Parts:
    """The larger part comes from a sum of positive terms, and the smaller from it by division."""
    safe = _scaled(z, _by_size(z, float))
    root = ops.sqrt(ops.mul(ops.add(ops.absolute(safe.re), ops.hypot(*safe)), 0.5))
    large = ops.mul(root, _by_size(z, lambda factor: factor**-0.5))
    small = ops.select(ops.eq(large, 0), 0, ops.div(ops.absolute(z.im), ops.mul(large, 2)))
    large, small = (ops.select(_is_infinite(z.im), np.inf, part) for part in (large, small))
    re, im = _chosen(ops.lt(z.re, 0), Parts(small, large), Parts(large, small))
    return Parts(re, ops.copysign(im, z.im))


def _log(z: Parts) -> Parts:
    return _logarithm(z, _plus_squares(ops.scalar(-1, z.re.dtype), z))


def _log1p(z: Parts) -> Parts:
    return _logarithm(Parts(ops.add(z.re, 1), z.im), _plus_squares(ops.mul(z.re, 2), z))


def _logarithm(z: Parts, squared_modulus_less_one: Array) -> Parts:
    modulus = ops.hypot(*_scaled(z, _by_size(z, float)))
    usual = ops.sub(ops.log(modulus), _by_size(z, math.log))
    near_one = ops.bitwise_and(ops.gt(modulus, 0.71), ops.lt(modulus, 1.41))
    re = ops.select(near_one, ops.mul(ops.log1p(squared_modulus_less_one), 0.5), usual)
    return Parts(re, ops.atan2(z.im, z.re))


def _plus_squares(total: Array, z: Parts) -> Array:
    """`total + abs(z)**2`. The terms that cancel are squares of half the digits, and so exact."""
    sizes = list(map(ops.absolute, z))
    splitter = 2.0 ** (np.finfo(z.re.dtype).nmant // 2 + 1) + 1
    rest = ops.scalar(0, z.re.dtype)
    for x in (ops.maximum(*sizes), ops.minimum(*sizes)):
        shifted = ops.mul(x, splitter)
        head = ops.sub(shifted, ops.sub(shifted, x))
        total = ops.add(total, ops.mul(head, head))
        rest = ops.add(rest, ops.mul(ops.sub(x, head), ops.add(x, head)))
    return ops.add(total, rest)


def _power(base: Parts, exponent: Parts) -> Parts:
    if all(isinstance(part, HostArray) and not part.shape for part in exponent):
        y = complex(*map(float, exponent))
        if y.imag == 0 and y.real.is_integer() and abs(y.real) < _LEAST_UNMULTIPLIED:
            result = _integer_power(base, y=int(y.real))
        else:
            result = _exp(product_of(ops.mul, exponent, _log(base)))
    else:
        result = _any_power(base, exponent)
    nan = ops.scalar(np.nan, base.re.dtype)
    of_zero = _chosen(ops.gt(exponent.re, 0), _number(0, nan), Parts(nan, nan))
    return _chosen(_is_zero(exponent), _number(1, nan), _chosen(_is_zero(base), of_zero, result))


def _any_power(base: Parts, exponent: Parts) -> Parts:
    """Small whole powers are products, so that a real or imaginary one stays exactly so."""
    size = ops.absolute(exponent.re)
    is_whole = ops.bitwise_and(ops.eq(exponent.im, 0), ops.eq(ops.floor(size), size))
    is_whole = ops.bitwise_and(is_whole, ops.lt(size, _LEAST_UNMULTIPLIED))
    bits, one = ops.convert(ops.select(is_whole, size, 0), INDEX), _number(1, size)
    whole, square = _chosen(ops.ne(ops.bitwise_and(bits, 1), 0), base, one), base
    for bit in range(1, _LEAST_UNMULTIPLIED.bit_length()):
        square = product_of(ops.mul, square, square)
        is_set = ops.ne(ops.bitwise_and(bits, 1 << bit), 0)
        whole = _chosen(is_set, product_of(ops.mul, whole, square), whole)
    whole = _chosen(ops.lt(exponent.re, 0), _quotient(one, whole), whole)
    return _chosen(is_whole, whole, _exp(product_of(ops.mul, exponent, _log(base))))


def _hyperbolic(function: ops.Elementwise, x: Array, factor: Array) -> Array:
    """`function(x) * factor` for `sinh` or `cosh`. It overflows only if the product does."""
    whole, half = function(x), ops.exp(ops.mul(ops.absolute(x), 0.5))
    signed = ops.copysign(half, x) if function is ops.sinh else half
    far = ops.mul(ops.mul(ops.mul(half, 0.5), factor), signed)
    result = ops.select(ops.is_finite(whole), ops.mul(whole, factor), far)
    # A zero wins over an infinity or a NaN.
    if function is ops.cosh:
        return ops.select(ops.eq(factor, 0), factor, result)
    result = ops.select(ops.eq(factor, 0), ops.mul(ops.copysign(1, x), factor), result)
    return ops.select(ops.bitwise_and(ops.eq(x, 0), ops.ne(factor, factor)), 0, result)


def _sinh_or_cosh(z: Parts, function: ops.Elementwise, derivative: ops.Elementwise) -> Parts:
    re = _hyperbolic(function, z.re, ops.cos(z.im))
    re = ops.select(ops.bitwise_and(_is_infinite(z.re), ops.ne(re, re)), np.inf, re)
    return Parts(re, _hyperbolic(derivative, z.re, ops.sin(z.im)))


def _sinh(z: Parts) -> Parts:
    return _sinh_or_cosh(z, ops.sinh, ops.cosh)


def _cosh(z: Parts) -> Parts:
    return _sinh_or_cosh(z, ops.cosh, ops.sinh)


def _cos(z: Parts) -> Parts:
    return _cosh(Parts(ops.neg(z.im), z.re))


def _tanh(z: Parts) -> Parts:
    """Kahan's formula, in which nothing cancels near the poles."""
    tangent, sinh = ops.tan(z.im), ops.sinh(z.re)
    secant_squared = ops.add(ops.mul(tangent, tangent), 1)
    stretched = ops.mul(secant_squared, sinh)
    divisor = ops.add(ops.mul(stretched, sinh), 1)
    near = Parts(ops.div(ops.mul(stretched, ops.cosh(z.re)), divisor), ops.div(tangent, divisor))
    size, sign = ops.absolute(z.re), ops.copysign(1, z.re)
    decay = ops.exp(ops.neg(size))
    tail = ops.mul(ops.mul(ops.div(ops.mul(tangent, 4), secant_squared), decay), decay)
    has_angle = ops.is_finite(z.im)
    is_far = ops.bitwise_or(ops.bitwise_and(ops.gt(size, _FAR), has_angle), ops.eq(size, np.inf))
    re, im = _chosen(is_far, Parts(sign, ops.select(has_angle, tail, 0)), near)
    return Parts(ops.select(ops.eq(z.re, 0), z.re, re), ops.select(ops.eq(z.im, 0), z.im, im))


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
