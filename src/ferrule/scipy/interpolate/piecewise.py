"""Piecewise polynomials, with their derivatives and integrals."""

from __future__ import annotations

import math
import operator
from typing import Literal, TypeAlias

import numpy as np

import ferrule.numpy as xp
from ferrule import Array
from ferrule.errors import ShapeError, located
from ferrule.scipy.interpolate.knots import Interpolant, as_floats, padded, piece_of, placed, rising
from ferrule.typing import ArrayLike

Extrapolation: TypeAlias = bool | Literal["periodic"]


def extrapolation(given: object, default: Extrapolation) -> Extrapolation:
    if given not in (None, True, False, "periodic"):
        raise ValueError(
            located(f'extrapolate cannot be {given!r}. Use True, False or "periodic".')
        )
    return default if given is None else "periodic" if given == "periodic" else bool(given)


class PPoly(Interpolant):
    """From `x[i]` to `x[i + 1]`, the polynomial in `t - x[i]` whose coefficients are `c[:, i]`.

    The highest power comes first. Outside `x` it continues the end pieces, gives NaN if
    `extrapolate` is false, or repeats if that is "periodic".
    """

    _arrays = ("c", "x")

    def __init__(
        self, c: ArrayLike, x: ArrayLike, extrapolate: Extrapolation | None = None, axis: int = 0
    ) -> None:
        c, x = as_floats(c), as_floats(x)
        fits = x.ndim == 1 and 0 <= axis < c.ndim - 1 and c.shape[axis + 1] == x.size - 1
        if not fits or 0 in c.shape[axis : axis + 2]:
            raise ShapeError(
                located(
                    f"PPoly cannot take c of shape {c.shape} with x of shape {x.shape}. From "
                    f"axis {axis} on, give c the sizes (degree + 1, len(x) - 1)."
                )
            )
        self.c, self.axis = xp.moveaxis(c, (axis, axis + 1), (0, 1)), axis
        self.x = rising("PPoly", x, strictly=False)
        self.extrapolate = extrapolation(extrapolate, True)

    def _with(self, c: Array, extrapolate: Extrapolation, axis: int) -> PPoly:
        return PPoly._of(c=c, x=self.x, extrapolate=extrapolate, axis=axis)

    def __call__(
        self, x: ArrayLike, nu: int = 0, extrapolate: Extrapolation | None = None
    ) -> Array:
        """The values at `x`, or the derivatives of order `nu`."""
        if operator.index(nu) < 0:
            raise ValueError(located(f"nu cannot be {nu}. For an integral, use antiderivative()."))
        x, how = as_floats(x, self.x), extrapolation(extrapolate, self.extrapolate)
        knots, c = xp.asarray(self.x), xp.asarray(self.derivative(nu).c)
        if how == "periodic":
            x = knots[0] + (x - knots[0]) % (knots[-1] - knots[0])
        piece = piece_of(knots, x)
        rank = x.ndim + c.ndim - 2
        t, values = padded(x - knots[piece], rank), c[0][piece]
        for coefficients in c[1:]:
            values = values * t + coefficients[piece]
        if not how or len(c) == 1:  # a constant does not pass NaN on by itself
            inside = x == x if how else (x >= knots[0]) & (x <= knots[-1])
            values = xp.where(padded(inside, rank), values, np.nan)
        return placed(values, x.ndim, self.axis)

    def derivative(self, nu: int = 1) -> PPoly:
        """The piecewise polynomial that is this one's derivative of order `nu`."""
        if nu <= 0:
            return self.antiderivative(-nu)
        terms = [c * math.perm(power, nu) for power, c in enumerate(self.c[::-1]) if power >= nu]
        c = xp.stack(terms[::-1]) if terms else xp.zeros_like(self.c[:1])
        return self._with(c, self.extrapolate, self.axis)

    def antiderivative(self, nu: int = 1) -> PPoly:
        """The one whose derivative of order `nu` is this, and that is zero at `x[0]`."""
        if nu <= 0:
            return self.derivative(-nu) if nu else self
        terms = [c / (len(self.c) - row) for row, c in enumerate(self.c)]
        widths, areas = padded(xp.diff(self.x), self.c.ndim - 1), xp.zeros_like(terms[0])
        for term in terms:
            areas = (areas + term) * widths
        starts = xp.cumulative_sum(areas[:-1], axis=0, include_initial=True)
        # The integral of a periodic function need not be periodic.
        integral = self._with(xp.stack([*terms, starts]), self.extrapolate is True, self.axis)
        return integral.antiderivative(nu - 1)

    def integrate(
        self, a: ArrayLike, b: ArrayLike, extrapolate: Extrapolation | None = None
    ) -> Array:
        """The integral from `a` to `b`."""
        how = extrapolation(extrapolate, self.extrapolate)
        integral = self._with(self.c, bool(how), 0).antiderivative()
        ends = xp.stack(xp.broadcast_arrays(as_floats(a, self.x), as_floats(b, self.x)))
        if how == "periodic":
            turns, rest = xp.divmod(ends - self.x[0], self.x[-1] - self.x[0])
            totals = integral(self.x[0] + rest)
            totals += padded(turns, totals.ndim) * integral(self.x[-1])
        else:
            totals = integral(ends)
        return totals[1] - totals[0]
