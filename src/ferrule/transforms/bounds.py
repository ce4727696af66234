"""Bounds on a staged integer, from the operations that made it."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable

import numpy as np

from ferrule import primitives as prims
from ferrule.core.array import Array, HostArray
from ferrule.core.dims import Size, product
from ferrule.core.primitive import Primitive
from ferrule.core.types import BOOL, INDEX
from ferrule.transforms.batch import whole_batch
from ferrule.transforms.origins import Range, operands_of, origin_of, range_of

_MOST_DEPTH = 8

# The extremes of each of these lie at the ends of its operands' ranges.
_MONOTONIC: dict[Primitive, Callable[..., int]] = {
    prims.add: operator.add,
    prims.sub: operator.sub,
    prims.mul: operator.mul,
    prims.neg: operator.neg,
    prims.minimum: min,
    prims.maximum: max,
    prims.select: lambda chosen, a, b: a if chosen else b,
    prims.broadcast_in_dim_p: int,
    prims.reshape_p: int,
    prims.convert_element_type_p: int,
}


def mask_size(x: Array, depth: int = _MOST_DEPTH) -> Size | None:
    """The number of zeros and ones of which `x` is the sum, if it is one."""
    total, equation = origin_of(whole_batch(x))
    if equation is None or equation.primitive is not prims.reduce_sum_p or x.dtype != INDEX:
        return None
    (terms,) = operands_of(total, equation)
    low, high = bounds_of(terms, depth - 1)
    if low < 0 or high > 1:
        return None
    return product(terms.shape[axis] for axis in equation.params["axes"])


def bounds_of(x: Array, depth: int = _MOST_DEPTH) -> Range:
    """The least and the greatest value that an element of the integer array `x` can have."""
    x, equation = origin_of(whole_batch(x))
    if isinstance(x, HostArray):
        return (int(x.values.min()), int(x.values.max())) if x.size else (0, 0)
    low, high = range_of(x)
    if equation is None or depth == 0 or x.dtype == BOOL:
        return low, high
    if isinstance(count := mask_size(x, depth), int):
        return 0, count
    operands, primitive = operands_of(x, equation), equation.primitive
    if primitive is prims.iota_p and isinstance(x.size, int):
        return 0, max(x.size - 1, 0)
    if any(operand.dtype.kind not in "biu" for operand in operands):
        return low, high
    if primitive in _MONOTONIC:
        corners = itertools.product(*(bounds_of(operand, depth - 1) for operand in operands))
        ends = list(itertools.starmap(_MONOTONIC[primitive], corners))
        if np.iinfo(x.dtype).min <= min(ends) and max(ends) <= np.iinfo(x.dtype).max:
            return max(low, min(ends)), min(high, max(ends))
    return low, high
