"""Interpolation on a grid, as the product of a rule along each axis."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

import ferrule.numpy as xp
from ferrule import Array
from ferrule.errors import ShapeError, located, require
from ferrule.scipy.interpolate.knots import Interpolant, as_floats, padded, piece_of
from ferrule.scipy.interpolate.splines import spline_slopes
from ferrule.typing import ArrayLike


class RegularGridInterpolator(Interpolant):
    """A function through `values` on the grid whose axes are `points`, each rising or falling.

    `method` is "linear", "nearest" or "cubic". A point outside raises ValueError, unless
    `bounds_error` is false: then it gets `fill_value`, or is extrapolated if that is None.
    """

    _arrays = ("grid", "values", "fill_value", "_with_slopes")

    def __init__(
        self,
        points: Sequence[ArrayLike],
        values: ArrayLike,
        method: str = "linear",
        bounds_error: bool = True,
        fill_value: ArrayLike | None = np.nan,
    ) -> None:
        grid, values = list(map(as_floats, points)), as_floats(values)
        shapes = [x.shape for x in grid]
        if not grid or shapes != [(n,) for n in values.shape[: len(grid)]] or (0,) in shapes:
            raise ShapeError(
                located(
                    f"a grid with axes of shapes {shapes} does not fit values of shape "
                    f"{values.shape}. Give a vector for each of their first axes."
                )
            )
        self.grid = tuple(_monotonic(x, axis) for axis, x in enumerate(grid))
        self.values, self.method, self.bounds_error = values, _checked(method), bool(bounds_error)
        self.fill_value = None if fill_value is None else as_floats(fill_value)
        self._with_slopes = self._slopes_too() if method == "cubic" else None

    def _slopes_too(self) -> Array:
        """The values; and after them along each axis, the slopes of the spline along it."""
        table = xp.asarray(self.values)
        for axis, x in enumerate(self.grid):
            if x.size < 4:
                raise ShapeError(
                    located(f"a cubic needs 4 points on each axis, but axis {axis} has {x.size}.")
                )
            slopes = spline_slopes(x, xp.moveaxis(table, axis, 0))
            table = xp.concatenate([table, xp.moveaxis(slopes, 0, axis)], axis)
        return table

    def __call__(self, xi: ArrayLike, method: str | None = None) -> Array:
        """The values at `xi`: a tuple of coordinates, or an array with them on its last axis."""
        method, coordinates = _checked(method or self.method), self._coordinates(xi)
        table = xp.asarray(self.values)
        if method == "cubic":
            table = self._slopes_too() if self._with_slopes is None else self._with_slopes
        rank = coordinates[0].ndim + table.ndim - len(self.grid)
        pairs = list(zip(map(xp.asarray, self.grid), coordinates, strict=True))
        terms = []
        for corner in itertools.product(*(_weights(x, at, method) for x, at in pairs)):
            indices, weights = zip(*corner, strict=True)
            terms.append(padded(math.prod(weights[1:], start=weights[0]), rank) * table[indices])
        values = sum(terms[1:], terms[0])
        outside = xp.stack([(at < x.min()) | (at > x.max()) for x, at in pairs])
        if self.bounds_error:
            axis = xp.argmax(outside.any(tuple(range(1, outside.ndim))))
            return require(values, ~outside, _outside, detail=axis)
        if self.fill_value is None:
            return values
        fill = xp.asarray(self.fill_value, values.dtype)
        return xp.where(padded(outside.any(0), rank), fill, values)

    def _coordinates(self, xi: ArrayLike) -> list[Array]:
        count, like = len(self.grid), self.grid[0]
        if isinstance(xi, tuple) and len(xi) == count > 1:
            return list(xp.broadcast_arrays(*(as_floats(x, like) for x in xi)))
        points = as_floats(xi[0] if isinstance(xi, tuple) and len(xi) == 1 else xi, like)
        if points.ndim <= 1 and (count == 1 or points.size % count == 0):
            points = points.reshape(-1, count)
        if points.shape[-1:] != (count,):
            raise ShapeError(
                located(
                    f"points of shape {points.shape} do not fit a grid of {count} axes. Put the "
                    "coordinates on the last axis, or in a tuple."
                )
            )
        return [points[..., axis] for axis in range(count)]


def _checked(method: str) -> str:
    if method not in ("linear", "slinear", "nearest", "cubic"):
        raise NotImplementedError(
            located(f'a grid has no method {method!r}. Use "linear", "nearest" or "cubic".')
        )
    return method


def _monotonic(x: Array, axis: int) -> Array:
    steps = xp.diff(x) * xp.sign(x[-1] - x[0])
    message = f"the points of axis {axis} must be finite, and strictly rise or fall. Sort them."
    return require(x, (steps > 0) & (steps < np.inf), message)


def _outside(axis: int) -> str:
    return (
        f"a point is outside the grid along axis {axis}. To allow that, pass bounds_error=False, "
        "with fill_value=None to extrapolate."
    )


def _weights(knots: Array, x: Array, method: str) -> list[tuple[Array, Array]]:
    """The places along one axis of the table that count at `x`, each with its weight."""
    whole = xp.where(x == x, xp.ones_like(x), np.nan)
    if knots.size == 1:
        return [(xp.zeros(x.shape, int), whole)]
    direction = xp.sign(knots[-1] - knots[0])
    i = piece_of(direction * knots, direction * x)
    width = knots[i + 1] - knots[i]
    t = (x - knots[i]) / width
    if method == "nearest":  # halfway, the lower coordinate
        return [(i + xp.where(direction > 0, t > 0.5, t >= 0.5), whole)]
    if method != "cubic":
        return [(i, 1 - t), (i + 1, t)]
    blend, bump = t * t * (3 - 2 * t), width * t * (1 - t)
    slopes = i + knots.size
    return [(i, 1 - blend), (i + 1, blend), (slopes, bump * (1 - t)), (slopes + 1, -bump * t)]
