"""Powers of 2, kept apart as integers, so that nothing overflows on the way to a result that fits.

Scaling by them is exact, so it changes no bit of a result that never left the range.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from ferrule import primitives as prims
from ferrule.core.array import Array, HostArray
from ferrule.core.primitive import Operands, Tangents
from ferrule.core.types import INDEX, real_dtype
from ferrule.primitives.arithmetic import numpy_ldexp
from ferrule.primitives.linalg import stacks


def _integers(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(f"i{real_dtype(dtype).itemsize}")


def _on_parts(function: Callable[[Array], Array], x: Array) -> Array:
    if x.dtype.kind != "c":
        return function(x)
    return prims.make_complex(function(prims.real(x)), function(prims.imag(x)))


def _size_bits(x: Array) -> Array:
    """The bits of the magnitude, or of that of the larger part. They rise as it does."""
    if x.dtype.kind == "c":
        return prims.maximum(_size_bits(prims.real(x)), _size_bits(prims.imag(x)))
    return prims.bitcast(prims.absolute(x), _integers(x.dtype))


def _clamped(x: Array, low: int, high: int) -> Array:
    return prims.minimum(prims.maximum(x, low), high)


def _power_of_two(power: Array, dtype: np.dtype[Any]) -> Array:
    """For a `power` that gives a normal number."""
    info = np.finfo(dtype)
    field = prims.convert(prims.add(power, info.maxexp - 1), _integers(dtype))
    return prims.bitcast(prims.shift_left(field, info.nmant), real_dtype(dtype))


# --- exponent(x): the floor of log2 of its size, limited so that 2**-exponent is a normal number

exponent = prims.Elementwise(
    "exponent", lambda x: _host_exponent(x), "fc", None, result=lambda _: INDEX
)


def _host_exponent(x: np.ndarray) -> np.ndarray:
    tiny = np.finfo(x.dtype).tiny
    size = np.fmax(np.fmin(np.maximum(abs(x.real), abs(x.imag)), 1 / tiny), tiny / 2)
    return np.frexp(size)[1].astype(INDEX) - 1


@exponent.def_lowering
def _exponent(x: Array) -> Array:
    info = np.finfo(x.dtype)
    field = prims.convert(prims.shift_right(_size_bits(x), info.nmant), INDEX)
    return prims.minimum(prims.sub(field, info.maxexp - 1), -info.minexp)


# --- ldexp(x, power): x * 2**power

ldexp_p = stacks.stack_primitive("ldexp", stacks.type_of_last)


def ldexp(x: Array, power: Array) -> Array:
    """`power` has the shape of `x`, or only its first axes."""
    return ldexp_p(stacks.per_matrix(power, x.shape), x)


ldexp_p.def_impl(lambda power, x: numpy_ldexp(x, power))


@ldexp_p.def_lowering
def _ldexp(power: Array, x: Array) -> Array:
    reach = -np.finfo(x.dtype).minexp
    for _ in range(2):  # enough to cross the range of normal numbers
        step = _clamped(power, -reach, reach)
        x, power = times(x, _power_of_two(step, x.dtype)), prims.sub(power, step)
    return x


def times(x: Array, factor: Array | float) -> Array:
    return _on_parts(lambda part: prims.mul(part, factor), x)


@stacks.symbolic_jvp(ldexp_p)
def _ldexp_jvp(primals: Operands, tangents: Tangents) -> tuple[Array, Array]:
    return ldexp_p(*primals), ldexp_p(primals[0], tangents[1])


stacks.def_last_transpose(ldexp_p, lambda g, power: ldexp_p(power, g))


def frexp(x: Array) -> tuple[Array, Array]:
    """A mantissa of about 1, and its exponent."""
    power = exponent(x)
    if isinstance(x, HostArray):
        return ldexp(x, prims.neg(power)), power
    return times(x, _power_of_two(prims.neg(power), x.dtype)), power


# The product of this many mantissas fits in double precision.
_BLOCK = 256


def product(x: Array) -> tuple[Array, Array]:
    """The product along the last axis, as a mantissa in double precision and an exponent."""
    *batch, n = x.shape
    last = [len(batch)]
    mantissas, powers = frexp(prims.convert(x, np.promote_types(x.dtype, np.float64)))
    total = prims.reduce_sum(powers, last)
    if not isinstance(n, int) or n > _BLOCK:
        count = (n + _BLOCK - 1) // _BLOCK
        ones = prims.full((*batch, count * _BLOCK), 1, mantissas.dtype)
        padded = prims.update_slice(ones, mantissas, [0] * x.ndim)
        blocks = prims.reshape(padded, (*batch, count, _BLOCK))
        mantissas, powers = frexp(prims.reduce_prod(blocks, [x.ndim]))
        total = prims.add(total, prims.reduce_sum(powers, last))
    return prims.reduce_prod(mantissas, last), total


def normalised(mantissa: Array, power: Array, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    """The same number, with a mantissa of about 1 in `dtype`."""
    mantissa, more = frexp(mantissa)
    return prims.convert(mantissa, dtype), prims.add(power, more)


# --- Scaling matrices


def row_scales(a: Array) -> Array:
    """A power of 2 for each row, which keeps elimination and substitution within range."""
    last = [a.ndim - 1]
    if isinstance(a, HostArray) and a.size:
        sizes, reach = abs(a.values), 2.0 ** (ordinary_reach(np.finfo(a.dtype).maxexp) - 1)
        sums = np.einsum("...j->...", sizes)  # far quicker than a maximum along short rows
        if a.shape[-1] / reach <= sums.min() and sums.max() <= reach:
            return HostArray(np.ones_like(sums))
    bits = _size_bits(a)
    return _scale(prims.reduce_max(bits, last), prims.reduce_min(_zero_last(bits), last), a.dtype)


def row_scale(entries: Sequence[Array]) -> Array:
    """As `row_scales`, for one row that is written out."""
    bits = list(map(_size_bits, entries))
    smallest = reduce(prims.minimum, map(_zero_last, bits))
    return _scale(reduce(prims.maximum, bits), smallest, entries[0].dtype)


def ordinary_reach(maxexp: int) -> int:
    """How many powers of 2 a row may be from 1, and be left as it is."""
    return maxexp // 6


def _unsigned(bits: Array) -> Array:
    return prims.bitcast(bits, np.dtype(f"u{bits.dtype.itemsize}"))


def _zero_last(bits: Array) -> Array:
    """A key that orders magnitudes but puts 0 last, so that a minimum skips zeros."""
    return prims.sub(_unsigned(bits), 1)


def _scale(largest: Array, smallest: Array, dtype: np.dtype[Any]) -> Array:
    """1 for an ordinary row, and NaN for one that is not finite.

    Any other goes to the edge of the ordinary range, so that pivots keep their order, but never so
    far down that its smallest entry loses digits.
    """
    info = np.finfo(dtype)
    unit = 1 << info.nmant  # in the bits, a factor of 2
    one, reach = (info.maxexp - 1) * unit, ordinary_reach(info.maxexp) * unit

    def careful() -> Array:
        power = prims.bitwise_and(largest, -unit)
        wanted = prims.sub(_clamped(power, one - reach, one + reach), power)
        room = prims.minimum(prims.sub(info.nmant * unit, prims.bitcast(smallest, power.dtype)), 0)
        bits = prims.add(prims.maximum(wanted, prims.bitwise_and(room, -unit)), one)
        return prims.select(prims.gt(power, 2 * one), math.nan, prims.bitcast(bits, info.dtype))

    is_extreme = prims.gt(_unsigned(prims.sub(largest, one - reach)), 2 * reach)
    return prims.except_where(is_extreme, prims.full(largest.shape, 1, info.dtype), careful)


def scale_rows(scales: Array, x: Array) -> Array:
    if isinstance(scales, HostArray) and (scales.values == 1).all():
        return x
    return times(x, stacks.per_matrix(scales, x.shape))


def equilibrating_powers(a: Array) -> Array:
    """Sums of an exponent for each row and one for each column, which leave a 1 or so in each."""
    absent = -(2**20)

    def largest(powers: Array, axis: int) -> Array:
        found = prims.reduce_max(prims.select(prims.eq(a, 0), absent, powers), [axis])
        return prims.select(prims.eq(found, absent), 0, found)

    powers = exponent(a)
    by_row = stacks.as_column(largest(powers, a.ndim - 1))
    return by_row + stacks.as_row(largest(powers - by_row, a.ndim - 2))
