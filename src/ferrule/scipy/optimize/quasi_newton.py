"""The parts of a quasi-Newton method: an inverse Hessian learnt from steps, and a line search."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import ferrule
from ferrule import Array, lax
from ferrule import numpy as xp
from ferrule.scipy.optimize.operands import Box, all_finite, epsilon, length
from ferrule.scipy.optimize.results import choose
from ferrule.typing import ArrayLike


def has_curvature(step: Array, change: Array) -> Array:
    """Whether the `change` of the gradient over `step` keeps an update positive definite."""
    return xp.sum(step * change) > epsilon(step) * length(step) * length(change)


def bfgs_update(inverse: Array, step: Array, change: Array) -> Array:
    image, weight = inverse @ change, 1 / xp.sum(step * change)
    half = weight * ((1 + weight * xp.sum(change * image)) / 2 * step - image)
    return inverse + (xp.outer(half, step) + xp.outer(step, half))


class LimitedMemory(NamedTuple):
    """An inverse Hessian, as the latest steps and changes of the gradient. Unused rows are 0."""

    sk: Array
    yk: Array
    scale: Array  # of the identity that the updates start from

    def updated(self, step: Array, change: Array) -> LimitedMemory:
        return LimitedMemory(
            xp.concatenate([self.sk[1:], step[None]]),
            xp.concatenate([self.yk[1:], change[None]]),
            xp.sum(step * change) / xp.sum(change**2),
        )

    def times(self, v: Array, free: ArrayLike = True) -> Array:
        """Nocedal's two loops, on the `free` elements alone."""

        def down(v: Array, pair: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
            s, y = (xp.where(free, x, 0) for x in pair)
            curvature = xp.sum(s * y)
            weight = xp.where(curvature > epsilon(v) * xp.sum(abs(s * y)), 1 / curvature, 0)
            alpha = weight * xp.sum(s * v)
            return v - alpha * y, (weight, alpha)

        def up(v: Array, row: tuple[Array, Array, Array, Array]) -> tuple[Array, None]:
            s, y, weight, alpha = row
            return v + (alpha - weight * xp.sum(y * v)) * xp.where(free, s, 0), None

        v, terms = lax.scan(down, xp.where(free, v, 0), (self.sk, self.yk), reverse=True)
        return lax.scan(up, self.scale * v, (self.sk, self.yk, *terms))[0]

    def matvec(self, v: ArrayLike) -> Array:
        return self.times(xp.asarray(v, self.sk.dtype))

    def __matmul__(self, v: ArrayLike) -> Array:
        return self.matvec(v)

    def todense(self) -> Array:
        return ferrule.vmap(self.times)(xp.eye(self.sk.shape[1], dtype=self.sk.dtype))


class Point(NamedTuple):
    x: Array
    value: Array
    grad: Array


class Wolfe(NamedTuple):
    """The constants of Wolfe's conditions, and the most points to try."""

    c1: Array
    c2: Array
    maxls: Array


class _End(NamedTuple):
    """An end of a bracket on the line."""

    distance: Array
    value: Array
    slope: Array


class Line(NamedTuple):
    """A line search. `best` is its start, unless it `has_moved`."""

    best: Point
    has_moved: Array
    is_done: Array
    nfev: Array
    distance: Array
    near: _End
    far: _End


def search_line(
    evaluate: Callable[[Array], Point],
    start: Point,
    direction: Array,
    distance: Array,  # the first to try
    box: Box | None,
    wolfe: Wolfe,
) -> Line:
    """Find a point that meets Wolfe's conditions, on the line clipped to `box`."""
    first_slope = xp.sum(start.grad * direction)
    noise = math.sqrt(epsilon(direction)) * abs(start.value)

    def look(line: Line) -> Line:
        straight = start.x + line.distance * direction
        point = evaluate(straight if box is None else box.clip(straight))
        step = point.x - start.x
        slope = xp.sum(xp.where(point.x == straight, point.grad * direction, 0))
        predicted, rise = xp.sum(start.grad * step), point.value - start.value
        # Where rounding hides the fall, it is judged by the slopes, as Hager and Zhang do.
        is_level = (abs(rise) <= noise) & (
            xp.sum(point.grad * step) <= (2 * wolfe.c1 - 1) * predicted
        )
        falls = all_finite(*point) & (predicted < 0) & ((rise <= wolfe.c1 * predicted) | is_level)
        is_short = falls & (slope < wolfe.c2 * first_slope)
        # Where clipping puts a kink in the line, no point may meet the strong Wolfe condition.
        is_done = falls & ~is_short & ((slope <= -wolfe.c2 * first_slope) | (line.nfev >= 2))
        here = _End(line.distance, point.value, slope)
        near, far = choose(is_short, (here, line.far), (line.near, here))
        distance = xp.where(xp.isfinite(far.distance), _between(near, far), 4 * line.distance)
        is_better = is_done | (falls & (point.value < line.best.value))
        best = choose(is_better, point, line.best)
        return Line(best, line.has_moved | is_better, is_done, line.nfev + 1, distance, near, far)

    zero, no = xp.zeros_like(first_slope), xp.asarray(False)
    near, far = _End(zero, start.value, first_slope), _End(zero + math.inf, zero, zero)
    line = Line(start, no, no, xp.asarray(0), distance, near, far)
    return lax.while_loop(lambda line: ~line.is_done & (line.nfev < wolfe.maxls), look, line)


def _between(near: _End, far: _End) -> Array:
    """The minimum of the cubic through two ends, kept away from both."""
    width = far.distance - near.distance
    bend = near.slope + far.slope - 3 * (far.value - near.value) / width
    root = xp.sqrt(bend**2 - near.slope * far.slope)
    fraction = 1 - (far.slope + root - bend) / (far.slope - near.slope + 2 * root)
    fraction = xp.where(xp.isfinite(fraction), xp.clip(fraction, 0.1, 0.9), 0.25)
    return near.distance + width * fraction
