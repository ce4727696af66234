"""Elementary functions. StableHLO has a few, and the rest are written in those."""

from __future__ import annotations

import math

import numpy as np

from ferrule import ops
from ferrule.backends.xla.lowerings import arithmetic
from ferrule.backends.xla.lowerings.arithmetic import Rule, direct, widening_halves
from ferrule.core.array import Array
from ferrule.ops.complex_functions import FUNCTIONS, Parts, on_arrays

_LN2 = math.log(2)


def _real_or_complex(on_reals: Rule, on_complex: Rule) -> Rule:
    return lambda *xs: (on_complex if xs[0].dtype.kind == "c" else on_reals)(*xs)


# --- Real functions


def _hypot(x: Array, y: Array) -> Array:
    """Scaling by a power of 2 keeps the squares in range, and rounds nothing."""
    info, larger = np.finfo(x.dtype), ops.maximum(abs(x), abs(y))
    edge, shift = 2.0 ** (info.maxexp // 2 - 16), 2.0 ** (info.maxexp * 5 // 8)

    def factor(if_huge: float) -> Array:
        if_tiny = ops.select(larger < 1 / edge, 1 / if_huge, ops.scalar(1, x.dtype))
        return ops.select(larger > edge, if_huge, if_tiny)

    scale = factor(1 / shift)
    a, b = x * scale, y * scale
    length = ops.sqrt(a * a + b * b) * factor(shift)
    return ops.select((abs(x) == np.inf) | (abs(y) == np.inf), np.inf, length)


def _logaddexp(x: Array, y: Array) -> Array:
    # Equal infinities have no difference.
    gap = ops.select(x == y, 0, abs(x - y))
    return ops.maximum(x, y) + ops.log1p(ops.exp(-gap))


def _logarithm(base: int) -> Rule:
    def on_reals(x: Array) -> Array:
        rough = ops.log(x) / math.log(base)
        whole = ops.rint(rough)
        return ops.select(ops.power(base, whole) == x, whole, rough)  # exact at powers of the base

    def on_complex(z: Array) -> Array:
        natural = ops.log(z)
        return ops.make_complex(natural.real / math.log(base), natural.imag / math.log(base))

    return _real_or_complex(on_reals, on_complex)


def _unless_exp_overflows(size: Array, result: Array) -> Array:
    """`result`, or `exp(size) / 2` where that may be in range though `exp(size)` is not."""
    root = ops.exp(size / 2)
    return ops.select(size > math.log(np.finfo(size.dtype).max) - 1, root * (root / 2), result)


def _sinh(x: Array) -> Array:
    grown = ops.expm1(abs(x))
    return ops.copysign(_unless_exp_overflows(abs(x), 0.5 * (grown + grown / (grown + 1))), x)


def _cosh(x: Array) -> Array:
    return _unless_exp_overflows(abs(x), 0.5 * (ops.exp(x) + ops.exp(-x)))


def _unless_huge(size: Array, result: Array) -> Array:
    """`result`, or `log(2 * size)` where 1 is nothing beside the square of `size`."""
    return ops.select(size > 1 / np.finfo(size.dtype).eps, ops.log(size) + _LN2, result)


def _asinh(x: Array) -> Array:
    size, square = abs(x), x * x
    return ops.copysign(
        _unless_huge(size, ops.log1p(size + square / (1 + ops.sqrt(1 + square)))), x
    )


def _acosh(x: Array) -> Array:
    result = _unless_huge(x, ops.log1p((x - 1) + ops.sqrt((x - 1) * (x + 1))))
    return ops.select(x < 1, np.nan, result)


def _atanh(x: Array) -> Array:
    size = abs(x)
    return ops.copysign(0.5 * ops.log1p(2 * size / (1 - size)), x)


def _other_side(x: Array) -> Array:
    return ops.sqrt((1 - x) * (1 + x))


# --- Complex functions, after Kahan's "Branch cuts for complex elementary functions" (1987).
# They work part by part, since the sign of a zero chooses the side of a cut.


def _root(x: Array, y: Array) -> Parts:
    return FUNCTIONS["sqrt"](Parts(x, y))


def _asinh_of_sum(a: Array, b: Array, c: Array, d: Array) -> Array:
    """`asinh(a * b + c * d)`, where the sum may overflow."""
    whole, quarter = a * b + c * d, (a / 4) * b + (c / 4) * d
    far = ops.copysign(ops.log(abs(quarter)) + 3 * _LN2, quarter)
    return ops.select(abs(whole) == np.inf, far, ops.asinh(whole))


def _complex_asin(z: Array) -> Array:
    (a, b), (c, d) = _root(1 - z.real, -z.imag), _root(1 + z.real, z.imag)
    return ops.make_complex(ops.atan2(z.real, a * c - b * d), _asinh_of_sum(a, d, -b, c))


def _complex_acos(z: Array) -> Array:
    (a, b), (c, d) = _root(1 - z.real, -z.imag), _root(1 + z.real, z.imag)
    return ops.make_complex(2 * ops.atan2(a, c), _asinh_of_sum(b, c, -a, d))


def _complex_acosh(z: Array) -> Array:
    (a, b), (c, d) = _root(z.real - 1, z.imag), _root(z.real + 1, z.imag)
    return ops.make_complex(_asinh_of_sum(a, c, b, d), 2 * ops.atan2(b, c))


def _complex_atanh(z: Array) -> Array:
    x, y = abs(z.real), z.imag
    distance = ops.hypot(1 - x, y)
    near_pole = 0.5 * (ops.log(ops.hypot(1 + x, y)) - ops.log(distance))
    usual = 0.25 * ops.log1p(4 * (x / distance) * (1 / distance))
    re = ops.select(distance < 0.5, near_pole, usual)
    im = 0.5 * ops.atan2(y, 0.5 * ((1 - x) * (1 + x) - y * y))
    return ops.make_complex(ops.copysign(re, z.real), im)


def _turned(z: Array) -> Array:
    return ops.make_complex(-z.imag, z.real)


def _conjugated_by_i(function: Rule) -> Rule:
    """`function(iz) / i`, which makes a hyperbolic function of a circular one, and the reverse."""

    def rule(z: Array) -> Array:
        w = function(_turned(z))
        return ops.make_complex(w.imag, -w.real)

    return rule


# Functions that take their complex formula from `ops.complex_functions`.
_ON_REALS: dict[str, Rule] = {
    **{name: arithmetic.LOWERINGS[name] for name in ("div", "pow", "sign")},
    "sqrt": direct("sqrt"),
    "expm1": direct("exponential_minus_one"),
    "log1p": direct("log_plus_one"),
    "sin": direct("sine"),
    "cos": direct("cosine"),
    "sinh": _sinh,
    "cosh": _cosh,
}
_FUNCTIONS: dict[str, Rule] = {
    **{name: _real_or_complex(rule, on_arrays(name)) for name, rule in _ON_REALS.items()},
    "cbrt": direct("cbrt"),
    "exp": direct("exponential"),
    "exp2": _real_or_complex(lambda x: ops.power(2, x), lambda z: ops.exp(z * _LN2)),
    "log": direct("log"),
    "log2": _logarithm(2),
    "log10": _logarithm(10),
    "logistic": direct("logistic"),
    "logaddexp": _logaddexp,
    "hypot": _hypot,
    "tan": _real_or_complex(direct("tan"), _conjugated_by_i(ops.tanh)),
    "asin": _real_or_complex(lambda x: ops.atan2(x, _other_side(x)), _complex_asin),
    "acos": _real_or_complex(lambda x: ops.atan2(_other_side(x), x), _complex_acos),
    "atan": _real_or_complex(lambda x: ops.atan2(x, 1), _conjugated_by_i(ops.atanh)),
    "atan2": direct("atan2"),
    "tanh": direct("tanh"),
    "asinh": _real_or_complex(_asinh, _conjugated_by_i(ops.asin)),
    "acosh": _real_or_complex(_acosh, _complex_acosh),
    "atanh": _real_or_complex(_atanh, _complex_atanh),
}
LOWERINGS = {name: widening_halves(rule) for name, rule in _FUNCTIONS.items()}
