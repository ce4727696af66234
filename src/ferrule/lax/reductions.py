"""Reductions that keep the dtype: the built-in ones, and that of any associative function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ferrule import numpy as xp
from ferrule import primitives as prims
from ferrule.control import loops
from ferrule.core import dims
from ferrule.core.array import Array, ArrayLike
from ferrule.lax import elementwise
from ferrule.lax.elementwise import of_one_dtype
from ferrule.numpy.arguments import as_axes
from ferrule.numpy.conversion import to_array
from ferrule.transforms.vmap import vmap
from ferrule.tree_util import tree_map


def reduce_sum(operand: ArrayLike, axes: Sequence[int]) -> Array:
    """The sum over `axes`."""
    x = to_array(operand)
    return prims.reduce_sum(x, sorted(as_axes(axes, x.ndim)))


def reduce_prod(operand: ArrayLike, axes: Sequence[int]) -> Array:
    """The product over `axes`."""
    x = to_array(operand)
    return prims.reduce_prod(x, sorted(as_axes(axes, x.ndim)))


def reduce_max(operand: ArrayLike, axes: Sequence[int]) -> Array:
    """The maximum over `axes`."""
    x = to_array(operand)
    return prims.reduce_max(x, sorted(as_axes(axes, x.ndim)))


def reduce_min(operand: ArrayLike, axes: Sequence[int]) -> Array:
    """The minimum over `axes`."""
    x = to_array(operand)
    return prims.reduce_min(x, sorted(as_axes(axes, x.ndim)))


def reduce_and(operand: ArrayLike, axes: Sequence[int]) -> Array:
    """The bitwise "and" over `axes`."""
    return ~reduce_or(~to_array(operand), axes)


def reduce_or(operand: ArrayLike, axes: Sequence[int]) -> Array:
    """The bitwise "or" over `axes`."""
    x = to_array(operand)
    if x.dtype.kind == "b":
        return xp.any(x, tuple(axes))
    return reduce(x, 0, elementwise.bitwise_or, axes)


def reduce(
    operands: object,
    init_values: object,
    computation: Callable[[Any, Any], Any],
    dimensions: Sequence[int],
) -> Any:
    """A tree of arrays of one shape, folded over `dimensions` by a function of scalars."""
    starts = tree_map(lambda x, start: of_one_dtype("reduce", x, start)[1], operands, init_values)

    kept: dims.Shape = ()

    def as_rows(operand: ArrayLike) -> Array:
        nonlocal kept
        x = to_array(operand)
        axes = as_axes(dimensions, x.ndim)
        x = xp.moveaxis(x, axes, range(len(axes)))
        kept = x.shape[len(axes) :]
        return prims.reshape(x, (dims.product(x.shape[: len(axes)]), dims.product(kept)))

    def fold(row: object) -> Any:
        return loops.scan(lambda total, x: (computation(total, x), None), starts, row)[0]

    totals = vmap(fold, 1)(tree_map(as_rows, operands))
    return tree_map(lambda total: prims.reshape(total, kept), totals)
