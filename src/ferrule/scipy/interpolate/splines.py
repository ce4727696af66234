"""Cubics through given values. Each kind has its own way to choose the slopes at the knots."""

from __future__ import annotations

from typing import TypeAlias

import numpy as np

import ferrule.numpy as xp
from ferrule import Array, lax
from ferrule.errors import ShapeError, located, require
from ferrule.scipy.interpolate.knots import as_floats, padded, rising, samples
from ferrule.scipy.interpolate.piecewise import Extrapolation, PPoly, extrapolation
from ferrule.typing import ArrayLike

# A name; or the order of a derivative, and its value.
End: TypeAlias = str | tuple[int, ArrayLike]
_NAMED_ENDS: dict[str, End] = {"clamped": (1, 0.0), "natural": (2, 0.0)}


def secants(x: Array, y: Array) -> tuple[Array, Array]:
    """The widths of the intervals, shaped to broadcast, and the mean slopes over them."""
    widths = padded(xp.diff(x), y.ndim)
    return widths, xp.diff(y, axis=0) / widths


class CubicHermiteSpline(PPoly):
    """The piecewise cubic with the values `y` and the slopes `dydx` at the knots `x`."""

    def __init__(
        self,
        x: ArrayLike,
        y: ArrayLike,
        dydx: ArrayLike,
        axis: int = 0,
        extrapolate: Extrapolation | None = None,
    ) -> None:
        if xp.shape(dydx) != xp.shape(y):
            raise ShapeError(located(f"dydx has shape {xp.shape(dydx)}. Give it the shape of y."))
        x, y = self._start(x, y, axis, extrapolation(extrapolate, True))
        self._finish(y, xp.moveaxis(as_floats(dydx), axis, 0))

    def _start(
        self, x: ArrayLike, y: ArrayLike, axis: int, extrapolate: Extrapolation
    ) -> tuple[Array, Array]:
        x, y, self.axis = samples(type(self).__name__, x, y, axis)
        self.x, self.extrapolate = rising(type(self).__name__, x), extrapolate
        return self.x, y

    def _finish(self, y: Array, slopes: Array) -> None:
        h, m = secants(self.x, y)
        left, right = (slopes[:-1] - m) / h, (slopes[1:] - m) / h
        self.c = xp.stack([(left + right) / h, -2 * left - right, slopes[:-1], y[:-1]])


class CubicSpline(CubicHermiteSpline):
    """The piecewise cubic through `x` and `y` that has two continuous derivatives.

    `bc_type` is "not-a-knot", "natural", "clamped" or "periodic"; or a pair, with one of the first
    three or `(order, value)` of a first or second derivative for each end.
    """

    def __init__(
        self,
        x: ArrayLike,
        y: ArrayLike,
        axis: int = 0,
        bc_type: str | tuple[End, End] = "not-a-knot",
        extrapolate: Extrapolation | None = None,
    ) -> None:
        is_periodic = isinstance(bc_type, str) and bc_type == "periodic"
        how = extrapolation(extrapolate, "periodic" if is_periodic else True)
        x, y = self._start(x, y, axis, how)
        ends = (bc_type, bc_type) if isinstance(bc_type, str) else bc_type
        if len(ends) != 2:
            raise _unknown_end(bc_type)
        self._finish(y, _periodic_slopes(x, y) if is_periodic else spline_slopes(x, y, *ends))


def _unknown_end(end: object) -> ValueError:
    return ValueError(
        located(
            f'bc_type cannot have {end!r}. Give "periodic", or for each end "not-a-knot", '
            '"natural", "clamped", (1, slope) or (2, curvature), with values shaped like y[0].'
        )
    )


def spline_slopes(x: Array, y: Array, first: End = "not-a-knot", last: End = "not-a-knot") -> Array:
    """The slopes at the knots that make the second derivative continuous."""
    h, m = secants(x, y)
    # With three knots, the two conditions are one. They are then taken to ask for a parabola.
    is_parabola = x.size == 3 and all(
        isinstance(e, str) and e == "not-a-knot" for e in (first, last)
    )
    own_0, next_0, side_0 = _end_row(first, h, m, is_parabola)
    own_1, next_1, side_1 = _end_row(last, -h[::-1], m[::-1], is_parabola)
    sides = xp.concatenate([side_0[None], 3 * (h[1:] * m[:-1] + h[:-1] * m[1:]), side_1[None]])
    h = h.ravel()
    diagonals = (0, h[1:], next_1), (own_0, 2 * (h[:-1] + h[1:]), own_1), (next_0, h[:-1], 0)
    return solve_rows([xp.concatenate(list(map(xp.ravel, parts))) for parts in diagonals], sides)


def solve_rows(diagonals: list[Array], sides: Array) -> Array:
    """A tridiagonal solve along the first axis of `sides`."""
    dtype = xp.result_type(sides, np.float32)
    columns = sides.reshape(len(sides), -1).astype(dtype)
    lower, middle, upper = (x.astype(dtype) for x in diagonals)
    solved = lax.linalg.tridiagonal_solve(lower, middle, upper, columns)
    return solved.reshape(sides.shape).astype(sides.dtype)


def _end_row(end: End, h: Array, m: Array, is_parabola: bool) -> tuple[ArrayLike, ArrayLike, Array]:
    """An equation: the factors of the slope at this end and of the next, and the right side.

    The widths `h` and the secants `m` run inwards from the end, so at the right `h` is negative.
    """
    end = _NAMED_ENDS.get(end, end) if isinstance(end, str) else end
    if isinstance(end, str) and end == "not-a-knot":
        if len(h) == 1 or is_parabola:
            return h[0], h[0] * is_parabola, h[0] * m[0] * (1 + is_parabola)
        both = h[0] + h[1]
        return h[1], both, ((h[0] + 2 * both) * h[1] * m[0] + h[0] ** 2 * m[1]) / both
    if not isinstance(end, (tuple, list)) or len(end) != 2:
        raise _unknown_end(end)
    if end[0] not in (1, 2) or xp.shape(end[1]) not in ((), m.shape[1:]):
        raise _unknown_end(end)
    value = as_floats(end[1], m) + xp.zeros_like(m[0])
    if end[0] == 1:
        return h[0], 0, h[0] * value
    return 2 * h[0], h[0], h[0] * (3 * m[0] - value * h[0] / 2)


def _periodic_slopes(x: Array, y: Array) -> Array:
    """The clamped spline's slopes, plus the end slope that makes the curvature periodic."""
    rounding = 8 * xp.finfo(y.dtype).eps * xp.maximum(abs(y).max(0), 1)
    message = "a periodic CubicSpline needs y[0] and y[-1] to be equal. Repeat the first value."
    y = require(y, ~(abs(y[0] - y[-1]) > rounding), message)
    h, m = secants(x, y)
    level = spline_slopes(x, y, (1, 0.0), (1, 0.0))
    tilted = padded(spline_slopes(x, xp.zeros_like(x), (1, 1.0), (1, 1.0)), y.ndim)
    lacking = 3 * (h[0] * m[-1] + h[-1] * m[0]) - h[0] * level[-2] - h[-1] * level[1]
    return level + tilted * lacking / (h[0] * tilted[-2] + 2 * (h[0] + h[-1]) + h[-1] * tilted[1])


class PchipInterpolator(CubicHermiteSpline):
    """The piecewise cubic through `x` and `y` that is monotonic between each two knots."""

    def __init__(
        self, x: ArrayLike, y: ArrayLike, axis: int = 0, extrapolate: Extrapolation | None = None
    ) -> None:
        x, y = self._start(x, y, axis, extrapolation(extrapolate, True))
        if y.dtype.kind == "c":
            raise TypeError(located("PchipInterpolator needs real values. Take each part alone."))
        h, m = secants(x, y)
        if len(m) == 1:
            self._finish(y, xp.concatenate([m, m]))
            return
        # Fritsch and Butland's weighted harmonic mean, and zero at an extremum.
        monotonic = xp.sign(m[:-1]) * xp.sign(m[1:]) > 0
        before, after = xp.where(monotonic, m[:-1], 1), xp.where(monotonic, m[1:], 1)
        weight = (2 * h[1:] + h[:-1]) / (3 * (h[1:] + h[:-1]))
        inner = xp.where(monotonic, before * (after / (weight * after + (1 - weight) * before)), 0)
        first, last = _monotonic_end(h, m), _monotonic_end(h[::-1], m[::-1])
        self._finish(y, xp.concatenate([first[None], inner, last[None]]))


def _monotonic_end(h: Array, m: Array) -> Array:
    """The slope of the parabola through three knots, held to what keeps the piece monotonic."""
    slope = m[0] + (m[0] - m[1]) * h[0] / (h[0] + h[1])
    held = xp.where(abs(slope) > 3 * abs(m[0]), 3 * m[0], slope)
    return xp.where(xp.sign(slope) == xp.sign(m[0]), held, 0)
