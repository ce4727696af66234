"""Activations, written so that large inputs neither overflow nor give NaN derivatives."""

from __future__ import annotations

import math
from collections.abc import Callable

from ferrule import lax
from ferrule import numpy as xp
from ferrule import primitives as prims
from ferrule.core.array import Array
from ferrule.numpy.promotion import promote
from ferrule.typing import ArrayLike

_EXP_UNDERFLOWS = 750


def floating(x: ArrayLike) -> Array:
    array = xp.asarray(x)
    is_inexact = array.dtype.kind in "fc" and not array.weak
    return array if is_inexact else array.astype(xp.result_type(array, 1.0))


def _level_where(condition: Array, level: int, x: ArrayLike) -> Array:
    """A `where` on the value of `x` itself, which a NaN passes."""
    return prims.select(condition, *promote(level, x), local=True)


def identity(x: ArrayLike) -> Array:
    """`x`, as an array."""
    return xp.asarray(x)


def relu(x: ArrayLike) -> Array:
    """`maximum(x, 0)`, with derivative 0 at 0."""
    return _level_where(xp.less_equal(x, 0), 0, x)


def relu6(x: ArrayLike) -> Array:
    """`clip(x, 0, 6)`, with derivative 0 at both corners."""
    return _level_where(xp.greater_equal(x, 6), 6, relu(x))


def leaky_relu(x: ArrayLike, negative_slope: ArrayLike = 0.01) -> Array:
    """`x` from 0 up, and `negative_slope * x` below."""
    x = floating(x)
    return xp.where(x >= 0, x, x * negative_slope)


def elu(x: ArrayLike, alpha: ArrayLike = 1.0) -> Array:
    """`x` above 0, and `alpha * (exp(x) - 1)` elsewhere."""
    x = floating(x)
    return xp.where(x > 0, x, xp.expm1(x) * alpha)


def celu(x: ArrayLike, alpha: ArrayLike = 1.0) -> Array:
    """`x` above 0, and `alpha * (exp(x / alpha) - 1)` elsewhere, whose derivatives meet."""
    x = floating(x)
    return xp.where(x > 0, x, xp.expm1(x / alpha) * alpha)


def selu(x: ArrayLike) -> Array:
    """`elu`, scaled to keep a mean of 0 and a variance of 1 (Klambauer et al., 2017)."""
    return 1.0507009873554805 * elu(x, 1.6732632423543772)


def sigmoid(x: ArrayLike) -> Array:
    """`1 / (1 + exp(-x))`."""
    return lax.logistic_p.bind(floating(x))


def tanh(x: ArrayLike) -> Array:
    """The hyperbolic tangent."""
    return xp.tanh(floating(x))


def softplus(x: ArrayLike) -> Array:
    """`log(1 + exp(x))`."""
    return xp.logaddexp(floating(x), 0)


def log_sigmoid(x: ArrayLike) -> Array:
    """`log(sigmoid(x))`."""
    return -softplus(-floating(x))


def log1mexp(x: ArrayLike) -> Array:
    """`log(1 - exp(-x))`, for `x >= 0`."""
    x = floating(x)
    return xp.where(x < math.log(2), xp.log(-xp.expm1(-x)), xp.log1p(-xp.exp(-x)))


def soft_sign(x: ArrayLike) -> Array:
    """`x / (1 + abs(x))`."""
    x = floating(x)
    return xp.where(abs(x) > 1, xp.sign(x) * (1 - 1 / (1 + abs(x))), x / (1 + abs(x)))


def _gated(x: ArrayLike, gate: Callable[[Array], Array], reach: float) -> Array:
    """`x * gate(x)`. Beyond `reach` the gate is 0 or 1, and its formula is not trusted."""
    x = floating(x)
    return _level_where(x < -reach, 0, xp.where(x > reach, x, x * gate(x)))


def silu(x: ArrayLike) -> Array:
    """`x * sigmoid(x)`, also called `swish`."""
    return _gated(x, sigmoid, _EXP_UNDERFLOWS)


def mish(x: ArrayLike) -> Array:
    """`x * tanh(softplus(x))`."""
    return _gated(x, lambda x: xp.tanh(softplus(x)), _EXP_UNDERFLOWS)


def gelu(x: ArrayLike, approximate: bool = True) -> Array:
    """`x` times the normal distribution function, or by default that function's fit by `tanh`."""

    def gate(x: Array) -> Array:
        if approximate:  # (1 + tanh(y)) / 2 is sigmoid(2 * y), which keeps its digits below 0
            return sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))
        return 0.5 * lax.erfc(-math.sqrt(0.5) * x)

    return _gated(x, gate, math.sqrt(2 * _EXP_UNDERFLOWS))


def glu(x: ArrayLike, axis: int = -1) -> Array:
    """The first half of `x` along `axis`, times the sigmoid of the second."""
    values, gates = xp.split(floating(x), 2, axis)
    return values * sigmoid(gates)


def hard_tanh(x: ArrayLike) -> Array:
    """`clip(x, -1, 1)`, with derivative 1 at both corners."""
    return _level_where(xp.greater(x, 1), 1, _level_where(xp.less(x, -1), -1, x))


def hard_sigmoid(x: ArrayLike) -> Array:
    """`relu6(x + 3) / 6`."""
    return relu6(floating(x) + 3) / 6


def hard_silu(x: ArrayLike) -> Array:
    """`x * hard_sigmoid(x)`, also called `hard_swish`."""
    return _gated(x, hard_sigmoid, 3)


def squareplus(x: ArrayLike, b: ArrayLike = 4) -> Array:
    """`(x + sqrt(x**2 + b)) / 2`."""
    x = floating(x)
    root = xp.where(xp.isinf(x * x), abs(x), xp.sqrt(x * x + b))
    return xp.where(x < 0, b / (root - x) / 2, x / 2 + root / 2)  # the sum cancels below 0


def sparse_plus(x: ArrayLike) -> Array:
    """0 up to -1, `x` from 1 on, and a parabola between."""
    x = floating(x)
    return xp.where(x <= -1, 0, xp.where(x >= 1, x, (x + 1) ** 2 / 4))


def sparse_sigmoid(x: ArrayLike) -> Array:
    """The derivative of `sparse_plus`."""
    return xp.clip(floating(x) + 1, 0, 2) / 2


swish, hard_swish = silu, hard_silu
