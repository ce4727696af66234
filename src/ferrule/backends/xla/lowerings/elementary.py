"""Elementary functions. StableHLO has a few, and the rest are written in those."""

from __future__ import annotations

import math

import numpy as np

from ferrule import primitives as prims
from ferrule.backends.xla.lowerings import arithmetic
from ferrule.backends.xla.lowerings.arithmetic import Rule, direct, widening_halves
from ferrule.core.array import Array
from ferrule.primitives.complex_functions import FUNCTIONS, Parts, on_arrays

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


# --- Complex functions, after Kahan's "Branch cuts for complex elementary functions" (1987).
# They work part by part, since the sign of a zero chooses the side of a cut.


def _root(x: Array, y: Array) -> Parts:
    return FUNCTIONS["sqrt"](Parts(x, y))


def _asinh_of_sum(a: Array, b: Array, c: Array, d: Array) -> Array:
    """`asinh(a * b + c * d)`, where the sum may overflow."""
    whole, quarter = a * b + c * d, (a / 4) * b + (c / 4) * d
    far = prims.copysign(prims.log(abs(quarter)) + 3 * _LN2, quarter)
    return prims.select(abs(whole) == np.inf, far, prims.asinh(whole))


def _complex_asin(z: Array) -> Array:
    (a, b), (c, d) = _root(1 - z.real, -z.imag), _root(1 + z.real, z.imag)
    return prims.make_complex(prims.atan2(z.real, a * c - b * d), _asinh_of_sum(a, d, -b, c))


def _complex_acos(z: Array) -> Array:
    (a, b), (c, d) = _root(1 - z.real, -z.imag), _root(1 + z.real, z.imag)
    return prims.make_complex(2 * prims.atan2(a, c), _asinh_of_sum(b, c, -a, d))


def _complex_acosh(z: Array) -> Array:
    (a, b), (c, d) = _root(z.real - 1, z.imag), _root(z.real + 1, z.imag)
    return prims.make_complex(_asinh_of_sum(a, c, b, d), 2 * prims.atan2(b, c))


def _complex_atanh(z: Array) -> Array:
    x, y = abs(z.real), z.imag
    distance = prims.hypot(1 - x, y)
    near_pole = 0.5 * (prims.log(prims.hypot(1 + x, y)) - prims.log(distance))
    usual = 0.25 * prims.log1p(4 * (x / distance) * (1 / distance))
    re = prims.select(distance < 0.5, near_pole, usual)
    im = 0.5 * prims.atan2(y, 0.5 * ((1 - x) * (1 + x) - y * y))
    return prims.make_complex(prims.copysign(re, z.real), im)


def _turned(z: Array) -> Array:
    return prims.make_complex(-z.imag, z.real)


def _conjugated_by_i(function: Rule) -> Rule:
    """`function(iz) / i`, which makes a hyperbolic function of a circular one, and the reverse."""

    def rule(z: Array) -> Array:
        w = function(_turned(z))
        return prims.make_complex(w.imag, -w.real)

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
    "exp2": _real_or_complex(lambda x: prims.power(2, x), lambda z: prims.exp(z * _LN2)),
    "log": direct("log"),
    "log2": _logarithm(2),
    "log10": _logarithm(10),
    "logistic": direct("logistic"),
    "logaddexp": _logaddexp,
    "hypot": _hypot,
    "tan": _real_or_complex(direct("tan"), _conjugated_by_i(prims.tanh)),
    "asin": _real_or_complex(lambda x: prims.atan2(x, _other_side(x)), _complex_asin),
    "acos": _real_or_complex(lambda x: prims.atan2(_other_side(x), x), _complex_acos),
    "atan": _real_or_complex(lambda x: prims.atan2(x, 1), _conjugated_by_i(prims.atanh)),
    "atan2": direct("atan2"),
    "tanh": direct("tanh"),
    "asinh": _real_or_complex(_asinh, _conjugated_by_i(prims.asin)),
    "acosh": _real_or_complex(_acosh, _complex_acosh),
    "atanh": _real_or_complex(_atanh, _complex_atanh),
}
LOWERINGS = {name: widening_halves(rule) for name, rule in _FUNCTIONS.items()}
