"""Reading an array between its grid points."""

from __future__ import annotations

import functools
import itertools
import operator

from ferrule import numpy as xp
from ferrule.core.array import Array
from ferrule.core.source import located
from ferrule.numpy.arguments import require_choice
from ferrule.numpy.conversion import cast
from ferrule.numpy.padding import folded
from ferrule.numpy.promotion import FLOAT64, promote_inexact
from ferrule.primitives.checks import shape_error
from ferrule.typing import ArrayLike

__all__ = ["map_coordinates"]

# What `pad` calls each mode. Under "constant", the edge that is read is then replaced.
_MODES = {
    "constant": "edge",
    "nearest": "edge",
    "wrap": "wrap",
    "mirror": "reflect",
    "reflect": "symmetric",
    "grid-constant": "edge",
    "grid-wrap": "wrap",
}


def _neighbours(position: Array, order: int) -> list[tuple[Array, Array]]:
    """The grid points that contribute along one axis, each with its weight."""
    below = xp.floor(position + 0.5 if order == 0 else position)
    index = xp.clip(xp.where(xp.isnan(below), 0, below).astype(FLOAT64), -(2.0**62), 2.0**62)
    index = index.astype(int)
    if order == 0:
        return [(index, xp.where(xp.isnan(position), position, 1))]
    return [(index, 1 - (position - below)), (index + 1, position - below)]


def map_coordinates(
    input: ArrayLike,
    coordinates: ArrayLike,
    order: int,
    mode: str = "constant",
    cval: ArrayLike = 0.0,
) -> Array:
    """`input` at fractional indices, one array of them an axis: nearest (order 0) or linear (1).

    As in JAX, "constant" and "wrap" interpolate across the edge, like SciPy's "grid-" modes.
    """
    require_choice("map_coordinates", "mode", mode, list(_MODES))
    if order not in (0, 1):
        raise NotImplementedError(
            located(f"map_coordinates has no splines of order {order}. Use order 0 or 1.")
        )
    grid = xp.asarray(input)
    if not isinstance(coordinates, (tuple, list)):
        coordinates = xp.atleast_1d(coordinates)
    if len(coordinates) != grid.ndim or grid.ndim == 0 or grid.size == 0:
        raise shape_error(
            f"map_coordinates was given {len(coordinates)} coordinates for an array of shape "
            f"{grid.shape}. Give one for each axis of an array that is not empty."
        )
    positions = xp.broadcast_arrays(*promote_inexact(*coordinates))
    if mode.endswith(("constant", "nearest")):  # an infinity reads what lies beyond the edge
        far = xp.finfo(positions[0].dtype).max
        positions = tuple(xp.where(xp.isinf(x), xp.copysign(far, x), x) for x in positions)
    (values,) = promote_inexact(grid)
    terms = []
    for corner in itertools.product(*(_neighbours(position, order) for position in positions)):
        indices, weights = zip(*corner, strict=True)
        places = tuple(folded(i, n, _MODES[mode]) for i, n in zip(indices, grid.shape, strict=True))
        value = (values if order else grid).at[places].get(mode="clip")
        weight = functools.reduce(operator.mul, weights)
        if mode.endswith("constant"):
            for index, inside in zip(indices, places, strict=True):
                value = xp.where(index == inside, value, cast(cval, value.dtype))
        if order == 0:
            return value * weight.astype(grid.dtype) if grid.dtype.kind in "fc" else value
        # A NaN or an infinity of no weight, such as a NaN `cval` at the very edge, takes no part.
        terms.append(xp.where((weight == 0) & ~xp.isfinite(value), 0, value) * weight)
    total = functools.reduce(operator.add, terms)
    if grid.dtype.kind in "biu":
        total = xp.trunc(total + xp.copysign(0.5, total))
    return total.astype(grid.dtype)
