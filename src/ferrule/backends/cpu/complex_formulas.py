"""Complex arithmetic, written in real operations on the two parts."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ferrule import ops
from ferrule.core.array import Array
from ferrule.core.primitive import Primitive
from ferrule.core.types import real_dtype


class Parts(NamedTuple):
    re: Array
    im: Array


class Unpacked(Parts):
    """Parts that are also to be had side by side, in the last axis of `packed`."""

    packed: Array


def unpacked(packed: Array) -> Unpacked:
    shape = packed.shape[:-1]
    parts = Unpacked(
        *(ops.reshape(ops.slice_axis(packed, len(shape), n, 1), shape) for n in (0, 1))
    )
    parts.packed = packed
    return parts


def product_of(times: Callable[..., Array], a: Parts, b: Parts, **params: Any) -> Parts:
    times = functools.partial(times, **params)
    return Parts(
        ops.sub(times(a.re, b.re), times(a.im, b.im)), ops.add(times(a.re, b.im), times(a.im, b.re))
    )


def quotient(a: Parts, b: Parts) -> Parts:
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
        *(ops.select(by_zero, ops.div(x, 0), part) for x, part in zip(a, (re, im), strict=True))
    )


def integer_power(x: Parts, *, y: int) -> Parts:
    one = Parts(*(ops.full(x.re.shape, part, x.re.dtype) for part in (1, 0)))
    if y <= 0:
        return quotient(one, integer_power(x, y=-y)) if y else one
    if y == 1:
        return x
    even = integer_power(product_of(ops.mul, x, x), y=y // 2)
    return product_of(ops.mul, even, x) if y % 2 else even


def _convert(x: Array | Parts, *, new_dtype: np.dtype[Any]) -> Parts:
    parts = x if isinstance(x, Parts) else (x, ops.zeros_like(x))
    return Parts(*(ops.convert(part, real_dtype(new_dtype)) for part in parts))


def _complex(re: Array, im: Array) -> Parts:
    dtype, shape = np.promote_types(re.dtype, np.float32), re.shape or im.shape
    return Parts(*(ops.broadcast_to(ops.convert(part, dtype), shape) for part in (re, im)))


FORMULAS: dict[Primitive, Callable[..., Array | Parts]] = {
    ops.real: lambda x: x.re,
    ops.imag: lambda x: x.im,
    ops.conj: lambda x: Parts(x.re, ops.neg(x.im)),
    ops.make_complex: _complex,
    ops.convert_element_type_p: _convert,
    ops.absolute: lambda x: ops.hypot(*x),
    ops.eq: lambda a, b: ops.bitwise_and(*map(ops.eq, a, b)),
    ops.ne: lambda a, b: ops.bitwise_or(*map(ops.ne, a, b)),
    ops.mul: functools.partial(product_of, ops.mul),
    ops.dot_general_p: functools.partial(product_of, ops.dot_general_p),
    ops.div: quotient,
    ops.integer_pow: integer_power,
}
