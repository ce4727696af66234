"""Sorting as a call of machine code. One routine serves every real dtype, through 64-bit keys."""

from __future__ import annotations

import functools

import numpy as np

from ferrule import ops
from ferrule.backends.cpu.ir.buffers import nominal
from ferrule.backends.cpu.native.sorting import compiled_argsort
from ferrule.core.array import Array
from ferrule.core.types import INDEX, ShapedArray
from ferrule.ops.native import NativeFunction, native_call_p

_KEY = np.dtype(np.int64)
_LEAST_SHARED_OUT = 2**12  # elements


def argsort(x: Array, *, axis: int) -> Array | None:
    """What `argsort_p` gives, or None for complex numbers."""
    if x.dtype.kind == "c":
        return None
    last, n = x.ndim - 1, x.shape[axis]
    keys = ops.moveaxis(_keys(x), axis, last)
    (order,) = native_call_p(
        keys,
        function=_routine(),
        batch=keys.shape[:-1],
        results=(ShapedArray((n,), INDEX),),
        scratch=(ShapedArray((n, 2), _KEY),) * 2,
        values=((INDEX, n),),
        aliases=(),
        parallel=nominal(x.size) >= _LEAST_SHARED_OUT,
    )
    return ops.moveaxis(order, last, axis)


def _keys(x: Array) -> Array:
    """Integers in the order of `x`. The two zeros are equal; so are all NaNs, which come last."""
    if x.dtype == np.uint64:
        return ops.bitwise_xor(ops.bitcast(x, _KEY), np.iinfo(_KEY).min)
    if x.dtype.kind != "f":
        return ops.convert(x, _KEY)
    signed = np.dtype(f"i{x.dtype.itemsize}")
    bits, infinity = ops.bitcast(x, signed), int(np.array(np.inf, x.dtype).view(signed))
    magnitude = ops.bitwise_and(bits, np.iinfo(signed).max)
    keys = ops.select(ops.lt(bits, 0), ops.neg(magnitude), magnitude)
    return ops.convert(ops.select(ops.gt(magnitude, infinity), infinity + 1, keys), _KEY)


@functools.cache
def _routine() -> NativeFunction:
    library = compiled_argsort()
    address = library.address("argsort")
    return NativeFunction("argsort", address, AssertionError, library, harmless=True)
