"""Elementary functions. StableHLO has a few, and the rest are written in those."""

from __future__ import annotations

import math

import numpy as np

from ferrule import primitives as prims
from ferrule.backends.xla.lowerings import arithmetic
from ferrule.backends.xla.lowerings.arithmetic import Rule, direct, widening_halves
from ferrule.core.array import Array
from ferrule.primitives.complex_functions import on_arrays

_LN2 = math.log(2)


def _real_or_complex(on_reals: Rule, on_complex: Rule) -> Rule:
    return lambda *xs: (on_complex if xs[0].dtype.kind == "c" else on_reals)(*xs)


# --- Real functions


def _hypot(x: Array, y: Array) -> Array:
    """Scaling by a power of 2 keeps the squares in range, and rounds nothing."""
    info, larger = np.finfo(x.dtype), prims.maximum(abs(x), abs(y))
    edge, shift = 2.0 ** (info.maxexp // 2 - 16), 2.0 ** (info.maxexp * 5 // 8)

    def factor(if_huge: float) -> Array:
        if_tiny = prims.select(larger < 1 / edge, 1 / if_huge, prims.scalar(1, x.dtype))
        return prims.select(larger > edge, if_huge, if_tiny)

    scale = factor(1 / shift)
    a, b = x * scale, y * scale
    length = prims.sqrt(a * a + b * b) * factor(shift)
    return prims.select((abs(x) == np.inf) | (abs(y) == np.inf), np.inf, length)


def _logaddexp(x: Array, y: Array) -> Array:
    # Equal infinities have no difference.
    gap = prims.select(x == y, 0, abs(x - y))
    return prims.maximum(x, y) + prims.log1p(prims.exp(-gap))


def _logarithm(base: int) -> Rule:
    def on_reals(x: Array) -> Array:
        rough = prims.log(x) / math.log(base)
        whole = prims.rint(rough)
        return prims.select(
            prims.power(base, whole) == x, whole, rough
        )  # exact at powers of the base

    def on_complex(z: Array) -> Array:
        natural = prims.log(z)
        return prims.make_complex(natural.real / math.log(base), natural.imag / math.log(base))

    return _real_or_complex(on_reals, on_complex)


def _unless_exp_overflows(size: Array, result: Array) -> Array:
    """`result`, or `exp(size) / 2` where that may be in range though `exp(size)` is not."""
    root = prims.exp(size / 2)
    return prims.select(size > math.log(np.finfo(size.dtype).max) - 1, root * (root / 2), result)


def _sinh(x: Array) -> Array:
    grown = prims.expm1(abs(x))
    return prims.copysign(_unless_exp_overflows(abs(x), 0.5 * (grown + grown / (grown + 1))), x)


def _cosh(x: Array) -> Array:
    return _unless_exp_overflows(abs(x), 0.5 * (prims.exp(x) + prims.exp(-x)))


def _unless_huge(size: Array, result: Array) -> Array:
    """`result`, or `log(2 * size)` where 1 is nothing beside the square of `size`."""
    return prims.select(size > 1 / np.finfo(size.dtype).eps, prims.log(size) + _LN2, result)


def _asinh(x: Array) -> Array:
    size, square = abs(x), x * x
    return prims.copysign(
        _unless_huge(size, prims.log1p(size + square / (1 + prims.sqrt(1 + square)))), x
    )


def _acosh(x: Array) -> Array:
    result = _unless_huge(x, prims.log1p((x - 1) + prims.sqrt((x - 1) * (x + 1))))
    return prims.select(x < 1, np.nan, result)


def _atanh(x: Array) -> Array:
    size = abs(x)
    return prims.copysign(0.5 * prims.log1p(2 * size / (1 - size)), x)


def _other_side(x: Array) -> Array:
    return prims.sqrt((1 - x) * (1 + x))


# --- Complex functions


def _turned(z: Array) -> Array:
    return prims.make_complex(-z.imag, z.real)


def _conjugated_by_i(function: Rule) -> Rule:
    """`function(iz) / i`, which makes a hyperbolic function of a circular one, and the reverse."""

    def rule(z: Array) -> Array:
        w = function(_turned(z))
        return prims.make_complex(w.imag, -w.real)

    return rule


# Functions that take their complex formula from `primitives.complex_functions`.
_ON_REALS: dict[str, Rule] = {
    **{name: arithmetic.LOWERINGS[name] for name in ("div", "pow", "sign")},
    "sqrt": direct("sqrt"),
    "expm1": direct("exponential_minus_one"),
    "log1p": direct("log_plus_one"),
    "sin": direct("sine"),
    "cos": direct("cosine"),
    "sinh": _sinh,
    "cosh": _cosh,
    "exp2": lambda x: prims.power(2, x),
    "asin": lambda x: prims.atan2(x, _other_side(x)),
    "acos": lambda x: prims.atan2(_other_side(x), x),
    "atan": lambda x: prims.atan2(x, 1),
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": _atanh,
}
_FUNCTIONS: dict[str, Rule] = {
    **{name: _real_or_complex(rule, on_arrays(name)) for name, rule in _ON_REALS.items()},
    "cbrt": direct("cbrt"),
    "exp": direct("exponential"),
    "log": direct("log"),
    "log2": _logarithm(2),
    "log10": _logarithm(10),
    "logistic": direct("logistic"),
    "logaddexp": _logaddexp,
    "hypot": _hypot,
    "tan": _real_or_complex(direct("tan"), _conjugated_by_i(prims.tanh)),
    "atan2": direct("atan2"),
    "tanh": direct("tanh"),
}
LOWERINGS = {name: widening_halves(rule) for name, rule in _FUNCTIONS.items()}
