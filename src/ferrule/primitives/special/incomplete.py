"""The incomplete gamma and beta functions, and their logarithms.

Each primitive takes the shapes, `x`, and then 1 for the upper tail or 0 for the lower one. SciPy
gives the value at ordinary arguments. The integrals of `tail_integrals` give it elsewhere, and give
the derivatives by the shapes. In a derivative, `z` is the value.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from types import ModuleType

import numpy as np

from ferrule import primitives as prims
from ferrule.core.array import Array
from ferrule.primitives import select
from ferrule.primitives.special.building import Special, patched, trusted
from ferrule.primitives.special.densities import Term, beta_density, gamma_density
from ferrule.primitives.special.logarithms import log_complement
from ferrule.primitives.special.tail_integrals import BetaTail, GammaTail, Tail

# Below this, the logarithms of a tail and of the density are too alike to be subtracted.
_FAR = -30


class Tails:
    """The primitives `value` and `log` of one family."""

    def __init__(
        self, name: str, tail: type[Tail], density: Term, on_host: Callable[..., np.ndarray]
    ) -> None:
        self.tail, self.density, self.on_host = tail, density, on_host
        count = len(density.log.derivatives)

        def primitive(name: str, count: int, **rules: Callable[..., object]) -> Special:
            return Special(name, *[None] * count, inline=False, **rules)  # type: ignore[arg-type]

        self.value = primitive(
            name, count + 1, formula=self._value, impl=on_host, gradient=self._gradient
        )
        self.log = primitive(
            f"log_{name}",
            count + 1,
            formula=self._log,
            impl=self._log_on_the_host,
            gradient=self._log_gradient,
        )
        # The density over the smaller tail. Elements at which `x` is NaN cost nothing on the host.
        self.hazard = primitive(
            f"{name}_hazard",
            count,
            formula=self._hazard,
            impl=lambda scipy, *operands: np.full(np.broadcast(*operands).shape, np.nan),
            gradient=lambda z, wanted, *operands: [
                z * score for score in self.integrated(*operands)[0].hazard_scores()
            ],
        )

    def integrated(self, *operands: Array) -> tuple[Tail, Array, Array]:
        """The tail, where that has a meaning, and the lower tail's value everywhere else."""
        inside, limit = self.tail.limits(*operands)
        return self.tail(*(select(inside, x, 0.5) for x in operands)), inside, limit

    def _log(self, *operands: Array) -> Array:
        (tail, inside, limit), upper = self.integrated(*operands[:-1]), operands[-1] == 1
        log = tail.log_scaled() + prims.log(tail.factor)
        log = select(tail.upper == upper, log, log_complement(log))
        return select(inside, log, prims.log(select(upper, 1 - limit, limit)))

    def _value(self, *operands: Array) -> Array:
        return prims.exp(self._log(*operands))

    def _hazard(self, *operands: Array) -> Array:
        tail, inside, _ = self.integrated(*operands)
        return select(inside, 1 / (tail.integral * tail.jacobian), math.nan)

    def _log_on_the_host(self, scipy: ModuleType, *operands: np.ndarray) -> np.ndarray:
        *rest, upper = np.broadcast_arrays(*operands)
        value = np.asarray(self.on_host(scipy, *operands))
        log, is_large = np.log(value, out=np.empty_like(value)), value > 0.99
        if is_large.any():
            others = [x[is_large] for x in (*rest, 1 - upper)]
            log[is_large] = np.log1p(-self.on_host(scipy, *others))
        return log

    def _by_shapes(
        self, z: Array, wanted: Sequence[bool], operands: Sequence[Array], of_log: bool
    ) -> list[Array | None]:
        if not any(wanted):
            return [None] * len(wanted)
        (tail, inside, limit), upper = self.integrated(*operands[:-1]), operands[-1] == 1
        is_same, log_scaled = tail.upper == upper, tail.log_scaled()
        scaled = prims.exp(log_scaled - select(is_same, 0, z) if of_log else log_scaled)

        def derivative(position: int) -> Array:
            is_factor, score = tail.score(position)
            own = scaled * (tail.factor * score + prims.convert(is_factor, z.dtype))
            same = score + select(is_factor, 1 / tail.factor, 0) if of_log else own
            return select(inside, select(is_same, same, -own), 0 * limit)

        return [derivative(position) if each else None for position, each in enumerate(wanted)]

    def _signed_density(self, operands: Sequence[Array], size: Array) -> Array:
        size = select(operands[-2] == math.inf, 0, size)
        return select(operands[-1] == 1, -size, size)

    def _gradient(self, z: Array, wanted: Sequence[bool], *operands: Array) -> list[Array | None]:
        by_x = None
        if wanted[-2]:
            by_x = self._signed_density(operands, self.density.value(*operands[:-1], 0))
        return [*self._by_shapes(z, wanted[:-2], operands, False), by_x, None]

    def _log_gradient(
        self, z: Array, wanted: Sequence[bool], *operands: Array
    ) -> list[Array | None]:
        by_x, (*shapes, x, _) = None, operands
        if wanted[-2]:
            far = (z < _FAR) & self.tail.has_hazard(*shapes, x)
            hazard = self.density.value(*shapes, x, -z)
            hazard = patched(hazard, far, lambda: self.hazard(*shapes, select(far, x, math.nan)))
            by_x = self._signed_density(operands, select(z == -math.inf, math.inf, hazard))
        return [*self._by_shapes(z, wanted[:-2], operands, True), by_x, None]


def by_side(
    upper: np.ndarray, below: np.ufunc, above: np.ufunc, *operands: np.ndarray
) -> np.ndarray:
    """SciPy's function for the lower tail or for the upper one, each only where it is asked for."""
    if not upper.ndim:
        return (above if upper else below)(*operands)
    upper, *operands = np.broadcast_arrays(upper == 1, *operands)  # type: ignore[assignment]
    result = np.empty(upper.shape)
    for function, chosen in ((below, ~upper), (above, upper)):
        result[chosen] = function(*(x[chosen] for x in operands))
    return result


def _gamma_on_the_host(
    scipy: ModuleType, a: np.ndarray, x: np.ndarray, upper: np.ndarray
) -> np.ndarray:
    # Off the centre of a large shape, SciPy's series stop early and its exponent cancels.
    is_central = (x - a) ** 2 < 16 * a
    value = by_side(upper, scipy.gammainc, scipy.gammaincc, a, trusted((a < 1000) | is_central, x))
    return trusted((value > 1e-280) | (x == 0), value)


def _beta_on_the_host(
    scipy: ModuleType, a: np.ndarray, b: np.ndarray, x: np.ndarray, upper: np.ndarray
) -> np.ndarray:
    # `betaincc` takes ten times as long, so the upper tail is a mirror image or a complement.
    x = trusted((np.minimum(a, b) > 1e-10) & (np.maximum(a, b) < 1e8), x)
    is_mirrored, is_complement = (upper == 1) & (x > 0.001), (upper == 1) & (x <= 0.001)
    if is_mirrored.any():
        a, b, x = (np.where(is_mirrored, *pair) for pair in ((b, a), (a, b), (1 - x, x)))
    # For whole shapes SciPy raises `1 - x` to the larger one, which magnifies its rounding.
    if (is_sum := (np.minimum(a, b) < 50) & (a + b > 1000)).any():
        a, b = (np.where(is_sum, np.nextafter(shape, math.inf), shape) for shape in (a, b))
    value = scipy.betainc(a, b, x)
    value = trusted((value > 1e-200) | (x == 0), value)
    return np.where(is_complement, trusted(value < 0.999, 1 - value), value)


gamma_tails = Tails("gamma_tail", GammaTail, gamma_density, _gamma_on_the_host)
beta_tails = Tails("beta_tail", BetaTail, beta_density, _beta_on_the_host)


def gammainc(a: Array, x: Array) -> Array:
    return gamma_tails.value(a, x, 0)


def gammaincc(a: Array, x: Array) -> Array:
    return gamma_tails.value(a, x, 1)


def betainc(a: Array, b: Array, x: Array) -> Array:
    return beta_tails.value(a, b, x, 0)


def log_quantile_derivative(a: Array, log_x: Array) -> Array:
    """The derivative of `log(x)` by `a` that holds `gammainc(a, x)` fixed, for float64s."""
    tail = GammaTail(a, prims.exp(log_x), log_x)
    size = tail.integral * tail.log_derivative(0)
    return select(tail.upper, size, -size)
