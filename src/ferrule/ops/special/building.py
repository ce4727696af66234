"""What the special functions share: how one becomes a primitive, and how its formula is summed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from ferrule import ops
from ferrule.core.array import Array
from ferrule.core.loading import load
from ferrule.core.source import located
from ferrule.ops.elementwise import FLOAT, Elementwise, Slope

# (result, *operands) -> the derivative by one operand; None where it is zero.
Derivative: TypeAlias = Callable[..., Array] | None

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


def special_function(
    name: str,
    *derivatives: Derivative,
    formula: Callable[..., Array] | None = None,
    impl: Callable[..., np.ndarray] | None = None,
) -> Elementwise:
    """SciPy's function `name`, or `impl(scipy.special, *operands)`. Both ways work in float64."""

    def evaluate(*operands: np.ndarray) -> np.ndarray:
        module = load("scipy.special")
        wide = [x.astype(FLOAT64, copy=False) for x in operands]
        result = impl(module, *wide) if impl else getattr(module, name)(*wide)
        return np.asarray(result, operands[0].dtype)

    primitive = Elementwise(name, evaluate, FLOAT, *map(_as_slope, derivatives))
    if formula is not None:

        @primitive.def_lowering
        def lowering(*operands: Array) -> Array:
            result = formula(*(ops.convert(x, FLOAT64) for x in operands))
            return ops.convert(result, operands[0].dtype)

    return primitive


def _as_slope(derivative: Derivative) -> Slope:
    if derivative is None:
        return None
    return lambda tangent, *values: ops.mul(tangent, derivative(*values))


def no_derivative(name: str, operand: str) -> Derivative:
    def refuse(*values: Array) -> Array:
        raise NotImplementedError(
            located(
                f"{name} has no derivative by {operand}. Hold that constant with "
                "lax.stop_gradient, or supply a rule with custom_jvp."
            )
        )

    return refuse


def polynomial(coefficients: Sequence[float], x: Array) -> Array:
    """Horner's rule, on at least two coefficients that start at the constant term."""
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total


def rational(coefficients: Sequence[Sequence[float]], x: Array) -> Array:
    numerator, denominator = coefficients
    return polynomial(numerator, x) / polynomial(denominator, x)
