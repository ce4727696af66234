"""What the special functions share: how one becomes a primitive, and how its formula is summed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from ferrule import primitives as prims
from ferrule.core.array import Array, as_array
from ferrule.core.primitive import Operands, Tangents
from ferrule.core.source import located
from ferrule.core.trace import EAGER, under
from ferrule.primitives.checks import FLOAT
from ferrule.primitives.elementwise import Elementwise
from ferrule.system.loading import load

Formula: TypeAlias = Callable[..., Array]
# (result, *operands) -> the derivative by one operand; None where it is zero.
Derivative: TypeAlias = Formula | None

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)

# A formula may hold an array of quadrature nodes for each element.
_ELEMENTS_AT_ONCE = 4096


class Special(Elementwise):
    """A real function, computed in float64.

    `impl(scipy.special, *operands)` is SciPy's function `name` unless given. It returns NaN where
    SciPy is not to be trusted, and `formula` then fills that in. Compiled code has the formula
    `inline`, or else calls the impl if there is a host to call. Derivatives are in float64 as well,
    unless they are accurate when `narrow`.

    A `gradient(result, wanted, *operands)` gives the `wanted` derivatives at once, in a list.
    """

    def __init__(
        self,
        name: str,
        *derivatives: Derivative,
        formula: Formula | None = None,
        impl: Callable[..., np.ndarray] | None = None,
        inline: bool = True,
        narrow: bool = False,
        gradient: Callable[..., Sequence[Array | None]] | None = None,
    ) -> None:
        super().__init__(name, self.on_the_host, FLOAT, *[None] * len(derivatives))
        self.derivatives, self.gradient = derivatives, gradient or self._one_by_one
        self.formula, self.impl, self.narrow = formula, impl, narrow
        if formula is not None and inline:
            self.def_lowering(self.by_formula)

    def bind(self, *operands: Any, **params: Any) -> Array:
        dtype = next((x.dtype for x in operands if isinstance(x, Array)), FLOAT64)
        if dtype == FLOAT64 or self.narrow or dtype.kind != "f":
            return super().bind(*operands)
        return prims.convert(super().bind(*map(_widened, operands)), dtype)

    __call__ = bind

    def by_formula(self, *operands: Array) -> Array:
        assert self.formula is not None
        return prims.convert(self.formula(*map(_widened, operands)), operands[0].dtype)

    def on_the_host(self, *operands: np.ndarray) -> np.ndarray:
        scipy, wide = load("scipy.special"), [x.astype(FLOAT64, copy=False) for x in operands]
        if self.impl is None:
            return np.asarray(getattr(scipy, self.name)(*wide), operands[0].dtype)
        result = np.asarray(self.impl(scipy, *wide))
        if self.formula is not None and (missing := np.isnan(result)).any():
            result = _filled_in(result, missing, self.formula, wide)
        return result.astype(operands[0].dtype, copy=False)

    def _one_by_one(self, z: Array, wanted: Sequence[bool], *operands: Array) -> list[Array | None]:
        pairs = zip(self.derivatives, wanted, strict=True)
        return [rule(z, *operands) if rule and is_wanted else None for rule, is_wanted in pairs]

    def _jvp(
        self, primals: Operands, tangents: Tangents, **params: Any
    ) -> tuple[Array, Array | None]:
        out = self.bind(*primals)
        gradient = self.gradient(out, [t is not None for t in tangents], *primals)
        terms = [
            prims.mul(prims.broadcast_to(tangent, out.shape), derivative)
            for tangent, derivative in zip(tangents, gradient, strict=True)
            if tangent is not None and derivative is not None
        ]
        return out, reduce(prims.add_any, terms) if terms else None


def _widened(x: Any) -> Any:
    return prims.convert(x, FLOAT64) if isinstance(x, Array) else x


def _filled_in(
    result: np.ndarray, missing: np.ndarray, formula: Formula, operands: Sequence[np.ndarray]
) -> np.ndarray:
    for x in operands:
        missing = missing & ~np.isnan(x)
    places, result = np.flatnonzero(missing), np.array(result, order="C")
    for start in range(0, places.size, _ELEMENTS_AT_ONCE):
        piece = places[start : start + _ELEMENTS_AT_ONCE]
        result.flat[piece] = on_numpy(formula, *(x.flat[piece] if x.ndim else x for x in operands))
    return result


def on_numpy(function: Formula, *operands: np.ndarray) -> np.ndarray:
    with under(EAGER):
        return np.asarray(function(*map(as_array, operands)))


def trusted(is_accurate: np.ndarray, value: np.ndarray) -> np.ndarray:
    """SciPy's `value` where it is accurate, and elsewhere NaN, which asks for the formula."""
    return np.where(is_accurate, value, np.nan)


def patched(usual: Array, is_rare: Array, rare: Callable[[], Array]) -> Array:
    """`select(is_rare, rare(), usual)`. Eager code skips the rare case if no element needs it."""
    if prims.surely_none(is_rare):
        return usual
    return prims.select(is_rare, rare(), usual)


def of_one_shape(*operands: Array) -> list[Array]:
    shape = max((x.shape for x in operands), key=len)
    return [prims.broadcast_to(x, shape) for x in operands]


def nodes_for(x: Array, values: Sequence[float] | np.ndarray) -> Array:
    """`values` along a new first axis, so that they broadcast against `x`."""
    return as_array(np.reshape(np.asarray(values, FLOAT64), (-1, *[1] * x.ndim)))


def no_derivative(name: str, operand: str) -> Derivative:
    def refuse(*values: Array) -> Array:
        raise NotImplementedError(
            located(
                f"{name} has no derivative by {operand}. Hold that constant with "
                "lax.stop_gradient, or supply a rule with custom_jvp."
            )
        )

    return refuse


def polynomial(coefficients: Sequence[Any], x: Array) -> Array:
    """Horner's rule, on at least two coefficients that start at the constant term."""
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total


def rational(coefficients: Sequence[Sequence[float]], x: Array) -> Array:
    numerator, denominator = coefficients
    return polynomial(numerator, x) / polynomial(denominator, x)
