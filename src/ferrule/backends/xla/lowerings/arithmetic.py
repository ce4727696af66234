"""Arithmetic, logic and conversions, with NumPy's answers where StableHLO's differ or are open."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ferrule import primitives as prims
from ferrule.backends.xla import syntax
from ferrule.backends.xla.builder import current_builder, operation
from ferrule.control import loops
from ferrule.core.array import Array
from ferrule.core.types import BOOL, ShapedArray, real_dtype
from ferrule.primitives.elementwise import common_shape
from ferrule.primitives.random_bits import threefry_rounds

Rule = Callable[..., Array]
FLOAT32, UINT32, UINT64 = np.dtype(np.float32), np.dtype(np.uint32), np.dtype(np.uint64)


def elementwise(name: str, *operands: Array, dtype: Any = None, **attributes: str) -> Array:
    """StableHLO's own operation, whose operands must all have the shape of its result."""
    shape = common_shape(name, [x.type for x in operands])
    result = ShapedArray(shape, operands[-1].dtype if dtype is None else dtype)
    return operation(name, [prims.broadcast_to(x, shape) for x in operands], result, **attributes)


def direct(name: str, on_booleans: str | None = None) -> Rule:
    def rule(*operands: Array) -> Array:
        is_boolean = operands[-1].dtype == BOOL
        return elementwise(on_booleans if on_booleans and is_boolean else name, *operands)

    return rule


def widening_halves(rule: Rule) -> Rule:
    """As in NumPy, float16 is computed in float32 and rounded once."""

    def widened(*operands: Array, **params: Any) -> Array:
        if operands[0].dtype != np.float16:
            return rule(*operands, **params)
        result = rule(*(prims.convert(x, FLOAT32) for x in operands), **params)
        return prims.convert(result, operands[0].dtype)

    return widened


def _comparison(direction: str) -> Rule:
    attribute = syntax.enumerator("comparison_direction", direction)
    return lambda x, y: elementwise("compare", x, y, dtype=BOOL, comparison_direction=attribute)


def may_lose_nan(x: Array) -> bool:
    """On the CPU, XLA hands some work to a library whose maximum and minimum ignore NaN."""
    return x.dtype.kind == "f" and current_builder().platform in ("cpu", None)


def _extreme(name: str, on_booleans: str, beats: Rule) -> Rule:
    def rule(x: Array, y: Array) -> Array:
        if may_lose_nan(x):
            return prims.select(beats(x, y) | (x != x), x, y)
        return direct(name, on_booleans)(x, y)

    return rule


def _part(name: str) -> Rule:
    return lambda z: elementwise(name, z, dtype=real_dtype(z.dtype))


# --- Conversions


def _convert(x: Array, *, new_dtype: np.dtype[Any]) -> Array:
    if new_dtype == BOOL:
        return prims.ne(x, False if x.dtype == BOOL else 0)
    if new_dtype.kind == "c" and x.dtype.kind != "c":
        return prims.make_complex(prims.convert(x, real_dtype(new_dtype)), 0)
    if x.dtype.kind == "f" and new_dtype.kind in "iu":
        return _to_integer(prims.convert(x, np.promote_types(x.dtype, FLOAT32)), new_dtype)
    return elementwise("convert", x, dtype=new_dtype)


def _to_integer(x: Array, dtype: np.dtype[Any]) -> Array:
    """As on x86: NaN and whatever is out of range become the most negative int32 or int64."""
    bits = 32 if np.can_cast(dtype, np.int32) else 64
    signed, limit = np.dtype(f"int{bits}"), 2 ** (bits - 1)
    fits = prims.lt(prims.absolute(x), float(limit))
    whole = prims.convert(
        prims.select(fits, elementwise("convert", x, dtype=signed), -limit), dtype
    )
    if dtype != UINT64:
        return whole
    upper_half = prims.ge(x, float(limit)) & prims.lt(x, 2.0 * limit)
    return prims.select(upper_half, elementwise("convert", x, dtype=dtype), whole)


def _complex(re: Array, im: Array) -> Array:
    dtype = np.promote_types(re.dtype, np.complex64)
    parts = (prims.convert(part, real_dtype(dtype)) for part in (re, im))
    return elementwise("complex", *parts, dtype=dtype)


def bits_of(x: Array) -> Array:
    """A float as a signed integer of its width."""
    return prims.bitcast(x, np.dtype(f"i{x.dtype.itemsize}"))


def magnitude_bits(x: Array) -> Array:
    bits = bits_of(x)
    return bits & np.iinfo(bits.dtype).max


def rank_of(x: Array) -> Array:
    """Integers in the order of these floats, with neighbours 1 apart and both zeros at 0."""
    return prims.select(bits_of(x) < 0, -magnitude_bits(x), magnitude_bits(x))


# --- Signs and neighbours


def _abs(x: Array) -> Array:
    if x.dtype.kind == "c":
        return prims.hypot(prims.real(x), prims.imag(x))
    return x if x.dtype.kind == "u" else elementwise("abs", x)


def _sign(x: Array) -> Array:
    if x.dtype.kind == "u":
        return prims.minimum(x, 1)
    return prims.select(prims.eq(x, 0), 0, elementwise("sign", x))


def _copysign(x: Array, y: Array) -> Array:
    sign = bits_of(y)
    return prims.bitcast(magnitude_bits(x) | (sign & np.iinfo(sign.dtype).min), x.dtype)


def _nextafter(x: Array, y: Array) -> Array:
    start, goal = rank_of(x), rank_of(y)
    rank = prims.select(start < goal, start + 1, start - 1)
    moved = prims.copysign(prims.bitcast(abs(rank), x.dtype), prims.select(start == 0, y, x))
    return prims.select((x != x) | (y != y), np.nan, prims.select(start == goal, y, moved))


# --- Division. NumPy's integers give 0 for a zero divisor, and wrap around at the most negative.


def _safe_divisor(y: Array) -> Array:
    return prims.select((y == 0) | (y == -1) if y.dtype.kind == "i" else y == 0, 1, y)


def _rem(x: Array, y: Array) -> Array:
    return elementwise("remainder", x, y if y.dtype.kind == "f" else _safe_divisor(y))


def _rounded_up(remainder: Array, y: Array) -> Array:
    """Whether truncating a quotient made it larger than its floor."""
    return (remainder != 0) & (remainder == remainder) & ((remainder < 0) != (y < 0))


def _mod(x: Array, y: Array) -> Array:
    remainder = prims.rem(x, y)
    if x.dtype.kind == "u":
        return remainder
    result = prims.select(_rounded_up(remainder, y), remainder + y, remainder)
    return prims.copysign(result, y) if x.dtype.kind == "f" else result


def _floor_div(x: Array, y: Array) -> Array:
    if x.dtype.kind == "f":
        remainder = prims.rem(x, y)
        nearly = (x - remainder) / y - prims.convert(_rounded_up(remainder, y), x.dtype)
        whole = prims.select(
            nearly - prims.floor(nearly) > 0.5, prims.ceil(nearly), prims.floor(nearly)
        )
        return prims.select(
            y == 0, x / y, prims.select(nearly == 0, prims.copysign(0, x / y), whole)
        )
    quotient = elementwise("divide", x, _safe_divisor(y))
    if x.dtype.kind == "i":
        floored = quotient - prims.convert(_rounded_up(prims.rem(x, y), y), x.dtype)
        quotient = prims.select(y == -1, -x, floored)
    return prims.select(y == 0, 0, quotient)


def _gcd(x: Array, y: Array) -> Array:
    def step(pair: tuple[Array, ...]) -> tuple[Array, ...]:
        a, b = pair
        return prims.select(b == 0, a, b), prims.rem(a, b)

    shape, unsigned = x.shape or y.shape, np.dtype(f"u{x.dtype.itemsize}")
    start = tuple(prims.broadcast_to(prims.convert(abs(n), unsigned), shape) for n in (x, y))
    return prims.convert(loops.while_loop(lambda p: (p[1] != 0).any(), step, start)[0], x.dtype)


# --- Powers


def _integer_pow(x: Array, *, y: int) -> Array:
    if y == 0:
        return prims.full(x.shape, 1, x.dtype)
    if y < 0 and x.dtype.kind in "iu":
        return prims.select((x == 1) | (x == -1), x if y % 2 else 1, prims.scalar(0, x.dtype))
    if y < 0:
        return prims.div(1, _integer_pow(x, y=-y))
    if y == 1:
        return x
    even = _integer_pow(prims.mul(x, x), y=y // 2)
    return prims.mul(even, x) if y % 2 else even


def _pow(x: Array, y: Array) -> Array:
    if x.dtype.kind in "fc":
        return elementwise("power", x, y)
    # XLA's own reads only the low bits of an integer exponent.
    result, square = prims.scalar(1, x.dtype), x
    for bit in range(8 * x.dtype.itemsize):
        result = prims.select(((y >> bit) & 1) == 1, result * square, result)
        square = square * square
    return prims.select((y < 0) & (abs(x) != 1), 0, result)


# --- Bits


def _shift_right(x: Array, y: Array) -> Array:
    return elementwise(f"shift_right_{'arithmetic' if x.dtype.kind == 'i' else 'logical'}", x, y)


def _threefry(key: Array, counter: Array) -> Array:
    words = [(prims.convert(x >> 32, UINT32), prims.convert(x, UINT32)) for x in (key, counter)]
    high, low = (prims.convert(word, UINT64) for word in threefry_rounds(*words))
    return (high << 32) | low


LOWERINGS: dict[str, Rule] = {
    "neg": direct("negate"),
    "add": direct("add", on_booleans="or"),
    "add_any": direct("add", on_booleans="or"),
    "sub": direct("subtract"),
    "mul": direct("multiply", on_booleans="and"),
    "div": direct("divide"),
    "max": _extreme("maximum", "or", prims.gt),
    "min": _extreme("minimum", "and", prims.lt),
    "floor": direct("floor"),
    "ceil": direct("ceil"),
    "round": direct("round_nearest_even"),
    "trunc": lambda x: prims.select(x < 0, prims.ceil(x), prims.floor(x)),
    "abs": _abs,
    "sign": _sign,
    "copysign": _copysign,
    "nextafter": _nextafter,
    "rem": _rem,
    "mod": widening_halves(_mod),
    "floor_div": widening_halves(_floor_div),
    "gcd": _gcd,
    "integer_pow": widening_halves(_integer_pow),
    "pow": _pow,
    **{name: _comparison(name.upper()) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{name: direct(name) for name in ("not", "and", "or", "xor", "shift_left")},
    "select": lambda *operands, **only_for_derivatives: elementwise("select", *operands),
    "shift_right": _shift_right,
    "threefry": _threefry,
    "is_finite": functools.partial(elementwise, "is_finite", dtype=BOOL),
    "stop_gradient": lambda x: x,
    "convert": _convert,
    "bitcast": lambda x, *, new_dtype: elementwise("bitcast_convert", x, dtype=new_dtype),
    "real": _part("real"),
    "imag": _part("imag"),
    "conj": lambda z: prims.make_complex(prims.real(z), prims.neg(prims.imag(z))),
    "complex": _complex,
}
