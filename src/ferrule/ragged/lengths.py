"""Making a size of a traced integer, and finding the capacity that arrays of that size need."""

from __future__ import annotations

import operator

from ferrule import primitives as prims
from ferrule.core.array import Array, with_weak
from ferrule.core.dims import Size, lower_bound, maximum
from ferrule.core.errors import ConcretizationError
from ferrule.core.trace import EAGER, Tracer, active_trace, escaped
from ferrule.core.types import INDEX
from ferrule.primitives.value_checks import checked
from ferrule.system.loading import load
from ferrule.transforms.bounds import bounds_of, mask_size

GIVE_A_BOUND = "Under jit a length may be traced if it has a known bound, as minimum(k, 100) has."

# A bound above this is taken to come from the integer's dtype, and so to be no bound at all.
_LARGEST_CAPACITY = 2**27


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
    highest = mask_size(high)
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
    if (count := mask_size(x)) is not None:
        return count
    highest = bounds_of(x)[1]
    return max(highest, 0) if highest <= _LARGEST_CAPACITY else None
