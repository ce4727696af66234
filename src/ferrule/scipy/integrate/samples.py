"""Integrals of values that were sampled beforehand."""

from __future__ import annotations

import ferrule.numpy as xp
from ferrule import Array
from ferrule.errors import ShapeError, located
from ferrule.typing import ArrayLike


def trapezoid(
    y: ArrayLike, x: ArrayLike | None = None, dx: ArrayLike = 1.0, axis: int = -1
) -> Array:
    """The integral along `axis` of straight lines between the points."""
    return xp.trapezoid(y, x, dx, axis)


def _with_widths(
    name: str, y: ArrayLike, x: ArrayLike | None, dx: ArrayLike, axis: int
) -> tuple[Array, Array]:
    """The values as floats, and the widths of the intervals, both with `axis` last."""
    y = xp.moveaxis(y, axis, -1) * 1.0
    if y.shape[-1] == 0:
        raise ShapeError(located(f"{name} was given no values. Give at least one."))
    if x is None:
        return y, xp.ones(y.shape[-1] - 1, y.real.dtype) * dx
    x = xp.asarray(x)
    if x.ndim not in (1, y.ndim) or x.shape[axis if x.ndim > 1 else 0] != y.shape[-1]:
        raise ShapeError(
            located(
                f"{name} has {y.shape[-1]} values along its axis, but x of shape {x.shape}. Give "
                "a vector of that length, or the shape of y."
            )
        )
    x = xp.moveaxis(x, axis, -1) if x.ndim > 1 else x
    return y, xp.diff(x if x.dtype.kind in "fc" else x.astype(y.real.dtype))


def cumulative_trapezoid(
    y: ArrayLike,
    x: ArrayLike | None = None,
    dx: ArrayLike = 1.0,
    axis: int = -1,
    initial: int | None = None,
) -> Array:
    """`trapezoid` up to each point after the first; with `initial=0`, up to the first too."""
    if initial not in (None, 0):
        raise ValueError(located(f"initial cannot be {initial!r}. Give 0, and add the rest."))
    y, h = _with_widths("cumulative_trapezoid", y, x, dx, axis)
    areas = h * (y[..., :-1] + y[..., 1:]) / 2
    return xp.moveaxis(xp.cumulative_sum(areas, axis=-1, include_initial=initial == 0), -1, axis)


def simpson(
    y: ArrayLike, x: ArrayLike | None = None, *, dx: ArrayLike = 1.0, axis: int = -1
) -> Array:
    """The integral along `axis` of parabolas, each through the points of two intervals.

    An interval that is left at the end takes the parabola through the last three points.
    """
    y, h = _with_widths("simpson", y, x, dx, axis)
    count = y.shape[-1] - 1
    if count < 2:
        return (h * (y[..., :-1] + y[..., 1:]) / 2).sum(-1)
    stop = count - count % 2
    a, b = h[..., :stop:2], h[..., 1:stop:2]
    left, middle, right = (y[..., n : stop + n : 2] for n in range(3))
    terms = (2 - _over(b, a)) * left + _over(a + b, a) * _over(a + b, b) * middle
    total = ((a + b) / 6 * (terms + (2 - _over(a, b)) * right)).sum(-1)
    if count % 2:
        a, b, (left, middle, right) = h[..., -2], h[..., -1], (y[..., n] for n in (-3, -2, -1))
        terms = _over(2 * b + 3 * a, a + b) * right + _over(b + 3 * a, a) * middle
        total += b / 6 * (terms - _over(b, a) * _over(b, a + b) * left)
    return total


def _over(a: Array, b: Array) -> Array:
    """`a / b`; but as in SciPy, a repeated point adds no infinity."""
    return xp.where(b == 0, 0, a / xp.where(b == 0, 1, b))
