"""Making a size of a traced integer, and finding the capacity that arrays of that size need."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable

import numpy as np

from ferrule import primitives as prims
from ferrule.core.array import Array, HostArray, with_weak
from ferrule.core.dims import Size, lower_bound, maximum, product
from ferrule.core.errors import ConcretizationError
from ferrule.core.primitive import Primitive
from ferrule.core.trace import EAGER, Tracer, active_trace, escaped
from ferrule.core.types import BOOL, INDEX
from ferrule.primitives.value_checks import checked
from ferrule.system.loading import load
from ferrule.transforms.batch import whole_batch
from ferrule.transforms.origins import Range, operands_of, origin_of, range_of

GIVE_A_BOUND = "Under jit a length may be traced if it has a known bound, as minimum(k, 100) has."

# A bound above this is taken to come from the integer's dtype, and so to be no bound at all.
_LARGEST_CAPACITY = 2**27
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


def size_of(count: Array, capacity: Size) -> Size:
    """The int64 scalar `count`, which lies from 0 to `capacity`, as a size."""
    if capacity == 0:
        return 0
    try:
        return operator.index(count)
    except ConcretizationError:
        trace = active_trace.get()
    # Interpreters, derivatives and a vmap whose examples share the length see a symbolic size.
    assert isinstance(count, Tracer)
    while trace.runs_users_rules or (trace.passes_calls_on and trace is not count.owner):
        if trace is count.owner:
            wrapped = count._wrapped()
            assert isinstance(wrapped, Tracer)
            count = wrapped
        trace = trace.parent
    if trace is EAGER:
        raise escaped(count)
    padding = load("ferrule.ragged.padding").Padding.of(trace)
    return padding.layout.new_length(with_weak(count, False), capacity)


def bounded_size(x: Array) -> Size | None:
    """The traced integer scalar `x` as a size, if it has a known bound. It must not be negative."""
    if x.shape or x.dtype.kind not in "iu" or (capacity := _capacity_for(x)) is None:
        return None
    count = prims.convert(x, INDEX)
    if bounds_of(x)[0] < 0:
        message = "a size is negative. Sizes start at 0."
        count = checked(lambda n: prims.ge(n, 0), message, count)
    return size_of(count, capacity)


def count_of_range(start: Array, stop: Array, step: int) -> Size | None:
    """`len(range(start, stop, step))` for traced integers, if it has a known bound."""
    low, high = (start, stop) if step > 0 else (stop, start)
    highest = _mask_size(high)
    extent = maximum((bounds_of(high)[1] if highest is None else highest) - bounds_of(low)[0], 0)
    if lower_bound(extent) > _LARGEST_CAPACITY:
        return None
    first, end = prims.convert(low, INDEX), prims.convert(high, INDEX)
    return steps_in(prims.sub(prims.maximum(end, first), first), extent, step)


def steps_in(extent: Array, most: Size, step: int) -> Size:
    """How many steps start within `extent`, which is at most `most` and may be negative."""
    if bounds_of(extent)[0] < 0:
        extent = prims.maximum(extent, 0)
    if (stride := abs(step)) > 1:
        extent = prims.floor_div(prims.add(extent, stride - 1), stride)
    return size_of(extent, (most + stride - 1) // stride)


def _capacity_for(x: Array) -> Size | None:
    if (count := _mask_size(x)) is not None:
        return count
    highest = bounds_of(x)[1]
    return max(highest, 0) if highest <= _LARGEST_CAPACITY else None


def _mask_size(x: Array, depth: int = _MOST_DEPTH) -> Size | None:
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
    if isinstance(count := _mask_size(x, depth), int):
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
