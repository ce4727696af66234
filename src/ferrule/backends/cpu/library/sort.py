"""Sorting as a call of machine code. One routine serves every real dtype, through 64-bit keys."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from ferrule import primitives as prims
from ferrule.backends.cpu.library.merge_sort import (
    compiled_argsort,
    compiled_least,
    compiled_stages,
)
from ferrule.backends.llvm.link import Library
from ferrule.backends.selection import from_nearer_end
from ferrule.backends.simplify import origin_of
from ferrule.core.array import Array
from ferrule.core.dims import Shape, Size, nominal, product
from ferrule.core.types import INDEX, ShapedArray
from ferrule.primitives.complex_functions import Parts
from ferrule.primitives.native import NativeFunction, native_call_p

_KEY = np.dtype(np.int64)
_LEAST_PARALLEL = 2**12  # elements
_PIECES, _SHORTEST_CUT = 8, 2**14
_FEWEST_SELECTED, _LEAST_SAVING = 8, 16


def argsort(x: Array, *, axis: int) -> Array | None:
    """What `argsort_p` gives, or None for complex numbers, which must first be taken apart."""
    if x.dtype.kind == "c":
        return None
    last, n = x.ndim - 1, x.shape[axis]
    keys = prims.moveaxis(_keys(x), axis, last)
    are_few = nominal(product(keys.shape[:-1])) < _PIECES
    # Integers are often labels, for which a counting sort of the whole row is quicker.
    if x.dtype.kind == "f" and are_few and isinstance(n, int) and n >= _SHORTEST_CUT:
        order = _in_pieces(keys, n)
    else:
        order = _call(compiled_argsort, "argsort", [keys], [(n,)], [(n, 2)] * 2, n)
    return prims.moveaxis(order, last, axis)


def _in_pieces(keys: Array, n: int) -> Array:
    """Threads sort the pieces of a long row, and then merge them in pairs."""
    rows, count, length = keys.shape[:-1], _PIECES, -(-n // _PIECES)
    ends = [(0, 0, 0)] * len(rows) + [(0, count * length - n, 0)]
    padded = prims.pad(keys, prims.scalar(np.iinfo(_KEY).max, _KEY), ends)
    starts = prims.iota((*rows, count, 1), len(rows)) * length
    pieces = [prims.reshape(padded, (*rows, count, length)), starts]
    # The spare entries are a result, since scratch would be set aside for every thread.
    entries = _call(compiled_stages, "sort_piece", pieces, [(length, 2)] * 2, [], length)
    while count > 2:
        count, length = count // 2, 2 * length
        pairs = prims.reshape(entries, (*rows, count, 2 * length))
        entries = _call(compiled_stages, "merge_halves", [pairs], [(length, 2)], [], length)
    # The keys are passed so that `selected` can find them.
    operands = [keys, prims.reshape(entries, (*rows, 4 * length))]
    return _call(compiled_stages, "argsort", operands, [(n,)], [(2 * length, 2)], n, 2 * length)


def complex_argsort(z: Parts, *, axis: int) -> Array:
    """As NumPy orders them: by real part and then imaginary, but all those with a NaN last."""
    order = prims.argsort_p(z.im, axis=axis)
    places = [prims.iota(order.shape, n) for n in range(order.ndim)]

    def taken(x: Array, order: Array) -> Array:
        return prims.gather(x, [*places[:axis], order, *places[axis + 1 :]])

    for key in z.re, prims.bitwise_or(*(prims.ne(part, part) for part in z)):
        order = taken(order, prims.argsort_p(taken(key, order), axis=axis))
    return order


def _keys(x: Array) -> Array:
    """Integers in the order of `x`. The two zeros are equal; so are all NaNs, which come last."""
    if x.dtype == np.uint64:
        return prims.bitwise_xor(prims.bitcast(x, _KEY), np.iinfo(_KEY).min)
    if x.dtype.kind != "f":
        return prims.convert(x, _KEY)
    signed = np.dtype(f"i{x.dtype.itemsize}")
    bits, infinity = prims.bitcast(x, signed), int(np.array(np.inf, x.dtype).view(signed))
    magnitude = prims.bitwise_and(bits, np.iinfo(signed).max)
    keys = prims.select(prims.lt(bits, 0), prims.neg(magnitude), magnitude)
    return prims.convert(prims.select(prims.gt(magnitude, infinity), infinity + 1, keys), _KEY)


def _call(
    compiled: Callable[[], Library],
    name: str,
    operands: Sequence[Array],
    results: Sequence[Shape],
    scratch: Sequence[Shape],
    *sizes: Size,
) -> Array:
    """The first of `results`, for each row of the operands."""
    return native_call_p(
        *operands,
        function=_routine(compiled, name),
        batch=operands[0].shape[:-1],
        results=tuple(ShapedArray(shape, INDEX) for shape in results),
        scratch=tuple(ShapedArray(shape, _KEY) for shape in scratch),
        values=tuple((INDEX, size) for size in sizes),
        aliases=(),
        parallel=nominal(operands[0].size) >= _LEAST_PARALLEL,
    )[0]


@functools.cache
def _routine(compiled: Callable[[], Library], name: str) -> NativeFunction:
    library = compiled()
    return NativeFunction(name, library.address(name), AssertionError, library, harmless=True)


# --- A few elements from one end of a sorted array, as in `top_k`, take no whole sort.


def selected(order: Array, axis: int, start: int, size: int) -> Array | None:
    origin = origin_of(order, native_call_p)
    if origin is None or axis != order.ndim - 1:
        return None
    (keys, *_), function, n = origin[0], origin[1]["function"], nominal(order.shape[-1])
    # Rounded up, so that many windows of one order share a few calls.
    k = max(_FEWEST_SELECTED, 1 << (min(start + size, n - start) - 1).bit_length())
    if not function.harmless or function.name != "argsort" or k * _LEAST_SAVING > n:
        return None

    def least(keys: Array) -> Array:
        return _call(
            compiled_least, "least", [keys], [(k,)], [(2 * k,)] * 2 + [(2 * k, 2)] * 2, n, k
        )

    return from_nearer_end(least, keys, start, size)
