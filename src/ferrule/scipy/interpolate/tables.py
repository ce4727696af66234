"""`interp1d`: a table of one variable, read in steps, along straight lines or along a spline."""

from __future__ import annotations

import numpy as np

import ferrule.numpy as xp
from ferrule import Array
from ferrule.errors import ShapeError, located, require
from ferrule.scipy.interpolate import knots
from ferrule.scipy.interpolate.knots import Interpolant, as_floats, padded
from ferrule.scipy.interpolate.piecewise import PPoly
from ferrule.scipy.interpolate.splines import CubicSpline, solve_rows
from ferrule.typing import ArrayLike

SPLINES = ("zero", "slinear", "quadratic", "cubic")
_STEPS = ("nearest", "nearest-up", "previous", "next")


class interp1d(Interpolant):
    """A function through the values `y` at `x`, which are sorted unless `assume_sorted`.

    `kind` is "linear", "nearest", "nearest-up", "previous" or "next"; or a spline's degree, from 0
    to 3, or its name. A point outside raises ValueError, unless `bounds_error` is false: then it
    gets `fill_value`, which may be a pair for the two sides, or "extrapolate".
    """

    _arrays = ("x", "y", "_spline", "_fill")

    def __init__(
        self,
        x: ArrayLike,
        y: ArrayLike,
        kind: str | int = "linear",
        axis: int = -1,
        copy: bool = True,
        bounds_error: bool | None = None,
        fill_value: ArrayLike | str = np.nan,
        assume_sorted: bool = False,
    ) -> None:
        kind = SPLINES[kind] if isinstance(kind, int) and 0 <= kind < len(SPLINES) else kind
        if kind not in ("linear", *_STEPS, *SPLINES):
            raise NotImplementedError(
                located(
                    f"interp1d has no kind {kind!r}. Use a degree up to 3, or one of "
                    f"{', '.join(('linear', *_STEPS, *SPLINES))}."
                )
            )
        least = SPLINES.index(kind) + 1 if kind in SPLINES else 1 + (kind == "linear")
        x, y, self.axis = knots.samples("interp1d", x, y, axis, least)
        if not assume_sorted:
            order = xp.argsort(x, stable=True)
            x, y = x[order], y[order]
        x = knots.rising("interp1d", x, strictly=kind in SPLINES)
        self.x, self.y, self._kind = x, xp.moveaxis(y, 0, self.axis), kind
        fit = _quadratic if kind == "quadratic" else CubicSpline
        self._spline: PPoly | None = fit(x, y) if kind in ("quadratic", "cubic") else None
        self._fill = _as_fill(fill_value, y)
        if self._fill is None and bounds_error:
            raise ValueError(located("interp1d cannot both extrapolate and raise. Choose one."))
        self.bounds_error = self._fill is not None if bounds_error is None else bool(bounds_error)

    def __call__(self, x: ArrayLike) -> Array:
        """The values at `x`, whose axes take the place of `axis`."""
        x = as_floats(x, self.x)
        below, above, values = x < self.x[0], x > self.x[-1], self._inside(x)
        if self.bounds_error:
            values = require(
                values,
                ~(below | above),
                "a point is outside the range of interp1d's x. To allow that, pass "
                'fill_value="extrapolate" or bounds_error=False.',
            )
        elif self._fill is not None:
            for outside, fill in zip((below, above), self._fill, strict=True):
                values = xp.where(padded(outside, values.ndim), fill, values)
        return knots.placed(values, x.ndim, self.axis)

    def _inside(self, x: Array) -> Array:
        if self._spline is not None:
            return self._spline(x)
        table, y, kind = xp.asarray(self.x), xp.moveaxis(self.y, self.axis, 0), self._kind
        rank, undefined = x.ndim + y.ndim - 1, x != x
        if kind in ("linear", "slinear"):
            i = knots.piece_of(table, x)
            start, width = table[i], table[i + 1] - table[i]
            fraction = xp.where(width == 0, 1, (x - start) / xp.where(width == 0, 1, width))
            return y[i] + padded(fraction, rank) * (y[i + 1] - y[i])
        if kind in ("previous", "zero"):
            i = xp.searchsorted(table[1:], x, "right")
            undefined |= (x < table[0]) & (kind == "previous")
        elif kind == "next":
            i, undefined = xp.searchsorted(table[:-1], x), undefined | (x > table[-1])
        else:
            side = "left" if kind == "nearest" else "right"
            i = xp.searchsorted(table[:-1] / 2 + table[1:] / 2, x, side)
        return xp.where(padded(undefined, rank), np.nan, y[i])


def _as_fill(value: ArrayLike | str, y: Array) -> tuple[Array, Array] | None:
    """What to give below the knots and above them; None to extrapolate."""
    if isinstance(value, str):
        if value != "extrapolate":
            raise ValueError(located(f'fill_value cannot be {value!r}. Use "extrapolate".'))
        return None
    pair = value if isinstance(value, tuple) and len(value) == 2 else (value, value)
    below, above = map(as_floats, pair)
    if y.ndim == 1 and below.size == above.size == 1:
        below, above = below.reshape(()), above.reshape(())
    for fill in below, above:
        if xp.broadcast_shapes(fill.shape, y.shape[1:]) != y.shape[1:]:
            raise ShapeError(
                located(
                    f"fill_value has shape {fill.shape}. Give a number, or shape {y.shape[1:]}."
                )
            )
    return below.astype(y.dtype), above.astype(y.dtype)


def _quadratic(x: Array, y: Array) -> PPoly:
    """One parabola around each inner knot. They meet halfway between, with equal slopes.

    The slope is linear in each piece, and its integral from knot to knot is the change of `y`.
    """
    breaks = xp.concatenate([x[:1], (x[1:-2] + x[2:-1]) / 2, x[-1:]])
    h, left, right = xp.diff(breaks), x[1:-1] - breaks[:-1], breaks[1:] - x[1:-1]
    # In a piece's integral on one side of its knot, the weight of the slope at the other end.
    far_left, far_right = left**2 / (2 * h), right**2 / (2 * h)
    middle = xp.pad(left - far_left, (0, 1)) + xp.pad(right - far_right, (1, 0))
    diagonals = [xp.pad(far_right, (1, 0)), middle, xp.pad(far_left, (0, 1))]
    slopes = solve_rows(diagonals, xp.diff(y, axis=0))
    h, left = padded(h, y.ndim), padded(left, y.ndim)
    bend = xp.diff(slopes, axis=0) / (2 * h)
    c = xp.stack([bend, slopes[:-1], y[1:-1] - (bend * left + slopes[:-1]) * left])
    return PPoly._of(c=c, x=breaks, extrapolate=True, axis=0)
