"""The few least or greatest elements of a long axis, in one pass over it and three short sorts.

The `k` least elements lie in the `k` blocks whose own least come first. XLA's `TopK` is no use
here: it puts a NaN whose sign is set below every number and -0 below 0, and sorts all of a float64.
"""

from __future__ import annotations

import functools
import math

from ferrule import primitives as prims
from ferrule.backends.selection import from_nearer_end
from ferrule.backends.simplify import origin_of
from ferrule.backends.xla.lowerings.reducing import sort_keys
from ferrule.core.array import Array
from ferrule.primitives.size_checks import is_symbolic

# A shorter axis is sorted by one kernel, in a GPU's shared memory.
_SHORTEST, _LEAST_SAVING = 1024, 16


def selected(order: Array, axis: int, start: int, size: int) -> Array | None:
    origin = origin_of(order, prims.argsort_p)
    if origin is None or origin[1]["axis"] != axis or is_symbolic(order.shape):
        return None
    (x,), n, last = origin[0], int(order.shape[axis]), order.ndim - 1
    k = min(start + size, n - start)
    if x.dtype.kind == "c" or 0 in (size, x.size) or n < max(_SHORTEST, k * _LEAST_SAVING):
        return None
    (keys,) = sort_keys(prims.moveaxis(x, axis, last))
    window = from_nearer_end(functools.partial(_least, k=k), keys, start, size)
    return prims.moveaxis(window, last, axis)


def _least(keys: Array, k: int) -> Array:
    """The first `k` indices of the stable order along the last axis."""
    batch, n, last = keys.shape[:-1], int(keys.shape[-1]), keys.ndim - 1
    width = math.isqrt(n // k)
    count = -(-n // width)
    greatest = prims.scalar(prims.identity("min", keys.dtype), keys.dtype)
    padded = prims.pad(keys, greatest, [*[(0, 0, 0)] * last, (0, count * width - n, 0)])
    blocks = prims.reshape(padded, (*batch, count, width))

    def first(x: Array) -> Array:
        return prims.slice_axis(prims.argsort_p(x, axis=last), last, 0, k)

    def taken(x: Array, index: Array) -> Array:
        return prims.gather(x, [*(prims.iota(index.shape, axis) for axis in range(last)), index])

    chosen = first(prims.reduce_min(blocks, [last + 1]))
    chosen = taken(chosen, first(chosen))  # in their own order, which decides ties
    best = first(prims.reshape(taken(blocks, chosen), (*batch, k * width)))
    found = taken(chosen, best // width) * width + best % width
    return prims.minimum(prims.maximum(found, 0), n - 1)  # a known range needs no check
