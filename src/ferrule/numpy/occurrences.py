"""Where the elements that are not zero lie.

How many there are depends on values, so under `jit` or `vmap` that is a symbolic size.
"""

from __future__ import annotations

import contextlib

import numpy as np

from ferrule import primitives as prims
from ferrule.core.array import Array, ArrayLike, concrete
from ferrule.core.errors import ConcretizationError
from ferrule.core.source import located
from ferrule.core.types import BOOL, INDEX
from ferrule.numpy.arguments import SizeLike, as_length, as_tuple, numpy_function
from ferrule.numpy.conversion import cast, to_array
from ferrule.primitives.checks import shape_error
from ferrule.primitives.size_checks import with_valid_shape
from ferrule.ragged.lengths import size_of


def known(x: Array, name: str, remedy: str) -> np.ndarray:
    """The values of `x`, on which the length of the result of the function `name` depends."""
    try:
        return concrete(x, f"the length of {name}()")
    except ConcretizationError as error:
        raise ConcretizationError(f"{error} {remedy}") from None


def true_positions(mask: Array, size: SizeLike | None = None) -> tuple[Array, Array | None]:
    """The first `size` flat positions at which `mask` holds, then zeros; and which were found.

    With no `size`, all of the positions, and None.
    """
    mask = prims.reshape(cast(mask, BOOL), (mask.size,))
    if size is None:
        with contextlib.suppress(ConcretizationError):
            return to_array(np.flatnonzero(concrete(mask, "a length"))), None
    ones = cast(mask, INDEX)
    count = prims.reduce_sum(ones, [0])
    length = size_of(count, mask.size) if size is None else as_length(size, "size")
    slots = prims.select(mask, prims.sub(prims.cumsum(ones, 0), 1), -1)  # a scatter drops the -1s
    empty = with_valid_shape(prims.full((length,), 0, INDEX))
    positions = prims.scatter(empty, prims.iota(mask.shape), [slots], "set")
    return positions, None if size is None else prims.lt(prims.iota((length,)), count)


def _coordinates(
    name: str, x: Array, size: SizeLike | None, fill_value: ArrayLike | None
) -> list[Array]:
    if size is None and fill_value is not None:
        raise ValueError(located(f"{name} uses fill_value only with size=. Pass that too."))
    fills = as_tuple(0 if fill_value is None else fill_value)
    if len(fills) not in (1, x.ndim):
        raise shape_error(f"{name} has {len(fills)} fill values. Give one, or one for each axis.")
    rest, found = true_positions(x, size)
    coordinates = []
    for axis in reversed(range(x.ndim)):
        index = rest
        if axis:
            index, rest = prims.mod(rest, x.shape[axis]), prims.floor_div(rest, x.shape[axis])
        fill = cast(fills[axis % len(fills)], INDEX)
        coordinates.append(index if found is None else prims.select(found, index, fill))
    return coordinates[::-1]


@numpy_function
def nonzero(
    a: ArrayLike, *, size: SizeLike | None = None, fill_value: ArrayLike | None = None
) -> tuple[Array, ...]:
    """For each axis, the indices of the elements that are not zero, cut or filled to `size`."""
    x = to_array(a)
    if not x.shape:
        raise shape_error("a scalar has no indices for nonzero to give. Use atleast_1d() first.")
    return tuple(_coordinates("nonzero", x, size, fill_value))


@numpy_function
def flatnonzero(
    a: ArrayLike, *, size: SizeLike | None = None, fill_value: ArrayLike | None = None
) -> Array:
    """`nonzero` of the flattened array."""
    x = to_array(a)
    return _coordinates("flatnonzero", prims.reshape(x, (x.size,)), size, fill_value)[0]


@numpy_function
def argwhere(
    a: ArrayLike, *, size: SizeLike | None = None, fill_value: ArrayLike | None = None
) -> Array:
    """A row of indices for each element that is not zero."""
    x = to_array(a)
    columns = _coordinates("argwhere", prims.reshape(x, x.shape or (1,)), size, fill_value)
    table = prims.concatenate([prims.reshape(c, (c.size, 1)) for c in columns], 1)
    return prims.slice_axis(table, 1, 0, x.ndim)
