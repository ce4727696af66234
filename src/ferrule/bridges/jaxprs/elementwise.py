"""Rules for the primitives that work element by element."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TypeAlias

import jax
import numpy as np

from ferrule import Array, lax
from ferrule import numpy as xp
from ferrule.bridges.jaxprs.values import (
    Rule,
    UntranslatableError,
    dtype_of,
    halves,
    joined,
    unsigned,
)
from ferrule.extend import add_any_p, staging, threefry_p

_Operation: TypeAlias = Callable[..., Array]

_SAME_PRIMITIVES = """
    abs acos acosh add and asin asinh atan atan2 atanh cbrt ceil complex cos cosh eq exp exp2 expm1
    floor imag integer_pow is_finite log log1p log2 ne neg nextafter not or real shift_left
    sin sinh sqrt stop_gradient sub tan tanh xor
""".split()  # noqa: SIM905
_SAME_FUNCTIONS = """
    bessel_i0e bessel_i1e erf erf_inv erfc polygamma rsqrt shift_right_arithmetic
    shift_right_logical square zeta
""".split()  # noqa: SIM905


def _broadcasting(rule: _Operation) -> _Operation:
    """JAX stretches axes of size 1, and Ferrule's primitives only scalars."""

    def stretched(*operands: Array, **params: object) -> Array:
        shapes = {x.shape for x in operands} - {()}
        if len(shapes) > 1:
            shape = xp.broadcast_shapes(*shapes)
            operands = tuple(xp.broadcast_to(x, shape) if x.shape else x for x in operands)
        return rule(*operands, **params)

    return stretched


# --- Order


def _comparison(real: _Operation, strict: _Operation) -> _Operation:
    """Complex numbers are ordered by their real parts first."""

    def compare(x: Array, y: Array) -> Array:
        if x.dtype.kind != "c":
            return real(x, y)
        return xp.where(x.real == y.real, real(x.imag, y.imag), strict(x.real, y.real))

    return compare


def _extreme(real: _Operation, beats: _Operation) -> _Operation:
    return lambda x, y: lax.select(beats(x, y), x, y) if x.dtype.kind == "c" else real(x, y)


def total_order(x: Array) -> Array:
    """Integers that rise as IEEE's total order does: -NaN, -inf, -0, 0, inf, NaN."""
    if x.dtype.kind != "f":
        return x
    bits = lax.bitcast_convert_type(x, f"i{x.dtype.itemsize}")
    return xp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def _in_total_order(compare: _Operation) -> _Operation:
    return lambda x, y: compare(total_order(x), total_order(y))


_less, _greater = _comparison(lax.lt_p, lax.lt_p), _comparison(lax.gt_p, lax.gt_p)

# --- Arithmetic

# By the `id` of a float that was converted from a boolean: that boolean, and the float.
_masks: ContextVar[dict[int, tuple[Array, Array]]] = ContextVar("masks")


@contextlib.contextmanager
def remembering_masks() -> Iterator[None]:
    token = _masks.set(_masks.get({}))
    try:
        yield
    finally:
        _masks.reset(token)


def _mul(x: Array, y: Array, *, out_dtype: np.dtype | None = None) -> Array:
    """XLA selects by a converted boolean, so `mask * x` is 0 even where `x` is NaN or infinite."""
    if out_dtype is not None:
        x, y = convert(x, new_dtype=out_dtype), convert(y, new_dtype=out_dtype)
    for factor, other in ((x, y), (y, x)):
        known = _masks.get().get(id(factor))
        if known and factor.shape == xp.broadcast_shapes(x.shape, y.shape):
            return xp.where(known[0], other, other.dtype.type(0))
    return _broadcasting(lax.mul_p)(x, y)


def _div(x: Array, y: Array) -> Array:
    if x.dtype.kind not in "iu":
        return lax.div_p(x, y)
    return lax.select_p(y == 0, ~np.zeros((), x.dtype), lax.div(x, y))


def _rem(x: Array, y: Array) -> Array:
    return lax.select_p(y == 0, x, lax.rem_p(x, y)) if x.dtype.kind in "iu" else lax.rem_p(x, y)


def _sign(x: Array) -> Array:
    return lax.select_p(x == 0, x, lax.sign_p(x)) if x.dtype.kind == "f" else lax.sign_p(x)


def _lgamma(x: Array) -> Array:
    return xp.where(xp.isinf(x), np.inf, lax.lgamma(x))


def _digamma(x: Array) -> Array:
    return xp.where(x == 0, np.nan, lax.digamma(x)) if _digamma_of_0_is_nan() else lax.digamma(x)


@functools.cache
def _digamma_of_0_is_nan() -> bool:
    """It is in older releases of JAX, and is infinite in newer ones."""
    with jax.core.eval_context():
        return bool(np.isnan(jax.lax.digamma(0.0)))


def _logistic(x: Array) -> Array:
    return 1 / (1 + lax.exp_p(-x)) if x.dtype.kind == "c" else lax.logistic_p(x)


def _fma(x: Array, y: Array, z: Array) -> Array:
    """Rounded once: the product of two narrow floats is exact in float64."""
    if x.dtype == np.float64:
        raise UntranslatableError("Ferrule has no exact fma of float64")
    product, term = x.astype(np.float64) * y, z.astype(np.float64)
    total = product + term
    rest = total - product
    error = (product - (total - rest)) + (term - rest)
    # Rounding to odd keeps the second rounding from meeting a false tie.
    is_even = (unsigned(total) & 1) == 0
    odd = xp.nextafter(total, xp.copysign(np.inf, error))
    return xp.where(is_even & (abs(error) > 0), odd, total).astype(x.dtype)


# --- Conversions and bits


def convert(x: Array, *, new_dtype: np.dtype) -> Array:
    """From a float, an integer saturates, and NaN becomes 0."""
    dtype = dtype_of(np.dtype(new_dtype) if isinstance(new_dtype, type) else new_dtype)
    if x.dtype.kind == "c" and dtype.kind != "c":
        x = lax.real_p(x)
    if x.dtype == dtype:
        return x
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        converted = lax.convert_element_type_p(x, new_dtype=dtype)
        if x.dtype.kind == "b" and dtype.kind in "fc" and staging.is_traced(x):
            _masks.get()[id(converted)] = x, converted
        return converted
    x, limits = x.astype(np.promote_types(x.dtype, np.float32)), np.iinfo(dtype)
    whole = lax.select_p(x > float(limits.min), x.astype(dtype), dtype.type(limits.min))
    whole = lax.select_p(x >= float(limits.max + 1), dtype.type(limits.max), whole)
    return lax.select_p(x == x, whole, dtype.type(0)) if limits.min else whole


def _bitcast(x: Array, *, new_dtype: np.dtype) -> Array:
    """Between widths, the last axis holds the pieces, least significant first."""
    dtype = dtype_of(new_dtype)
    narrow, wide = sorted([x.dtype.itemsize, dtype.itemsize])
    if narrow != wide:
        shifts = np.arange(0, 8 * wide, 8 * narrow, dtype=f"u{wide}")
        if x.dtype.itemsize == wide:
            x = (unsigned(x)[..., None] >> shifts).astype(f"u{narrow}")
        else:
            x = lax.reduce_sum(unsigned(x).astype(f"u{wide}") << shifts, [x.ndim - 1])
    return lax.bitcast_convert_type(x, dtype)


def _reduce_precision(x: Array, *, exponent_bits: int, mantissa_bits: int) -> Array:
    limits, rounded = np.finfo(x.dtype), x
    if (dropped := limits.nmant - mantissa_bits) > 0:
        bits = unsigned(x)
        bits = bits + ((bits >> dropped) & 1) + (2 ** (dropped - 1) - 1)  # ties go to even
        rounded = lax.bitcast_convert_type(bits >> dropped << dropped, x.dtype)
    if exponent_bits < limits.nexp:
        largest = 2 ** (exponent_bits - 1)
        size = xp.where(abs(rounded) >= 2.0**largest, np.inf, abs(rounded))
        rounded = xp.copysign(xp.where(size < 2.0 ** (2 - largest), 0, size), x)
    return xp.where(x == x, rounded, x)


def _population_count(x: Array) -> Array:
    return xp.bitwise_count(unsigned(x)).astype(x.dtype)


def _leading_zeros(x: Array) -> Array:
    bits, width = unsigned(x), 8 * x.dtype.itemsize
    for step in range(width.bit_length() - 1):
        bits = bits | (bits >> 2**step)
    return _population_count(~bits).astype(x.dtype)


def _high_half_of_product(x: Array, y: Array) -> Array:
    if x.dtype.itemsize < 8:
        wide = np.dtype(f"{x.dtype.kind}8")
        return (x.astype(wide) * y.astype(wide) >> 8 * x.dtype.itemsize).astype(x.dtype)
    (a, b), (c, d) = ((unsigned(v) >> 32, unsigned(v) & 0xFFFFFFFF) for v in (x, y))
    middle = a * d + (b * d >> 32)
    high = (a * c + (middle >> 32) + (b * c + (middle & 0xFFFFFFFF) >> 32)).astype(x.dtype)
    return high - xp.where(x < 0, y, 0) - xp.where(y < 0, x, 0) if x.dtype.kind == "i" else high


def _threefry(*words: Array) -> list[Array]:
    return halves(threefry_p(joined(*words[:2]), joined(*words[2:])))


def _select_n(which: Array, *cases: Array) -> Array:
    if which.dtype.kind == "b" and len(cases) == 2:
        return lax.select_p(which, cases[1], cases[0])
    return lax.select_n(which, *cases)


_RULES: dict[str, Callable] = {
    **{name: getattr(lax, f"{name}_p") for name in _SAME_PRIMITIVES},
    **{name: getattr(lax, name) for name in _SAME_FUNCTIONS},
    "add_any": add_any_p,
    "clamp": lambda low, x, high: lax.min_p(lax.max_p(x, low), high),
    "clz": _leading_zeros,
    "conj": lambda x, *, input_dtype: xp.conj(x.astype(np.promote_types(x.dtype, np.complex64))),
    "digamma": _digamma,
    "div": _div,
    "eq_to": _in_total_order(lax.eq_p),
    "fma": _fma,
    "fmuladd": lambda x, y, z: lax.add_p(lax.mul_p(x, y), z),
    "ge": _comparison(lax.ge_p, lax.gt_p),
    "gt": _greater,
    "le": _comparison(lax.le_p, lax.lt_p),
    "le_to": _in_total_order(lax.le_p),
    "lgamma": _lgamma,
    "logistic": _logistic,
    "lt": _less,
    "lt_to": _in_total_order(lax.lt_p),
    "max": _extreme(lax.max_p, _greater),
    "min": _extreme(lax.min_p, _less),
    "mulhi": _high_half_of_product,
    "population_count": _population_count,
    "pow": lambda x, y: lax.pow_p(x, y.astype(x.dtype)),
    "reduce_precision": _reduce_precision,
    "rem": _rem,
    "round": lax.round,
    "select_n": _select_n,
    "sign": _sign,
    "threefry2x32": _threefry,
}
RULES: dict[str, Rule] = {name: _broadcasting(rule) for name, rule in _RULES.items()}
RULES |= {"bitcast_convert_type": _bitcast, "convert_element_type": convert, "mul": _mul}
