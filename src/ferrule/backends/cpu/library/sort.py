"""Sorting as a call of machine code. One routine serves every real dtype, through 64-bit keys."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ferrule import primitives as prims
from ferrule.backends.cpu.library.merge_sort import compiled_argsort, compiled_least
from ferrule.backends.llvm.link import Library
from ferrule.backends.simplify import origin_of
from ferrule.core.array import Array
from ferrule.core.dims import Shape, Size, nominal
from ferrule.core.types import INDEX, ShapedArray
from ferrule.primitives.complex_functions import Parts
from ferrule.primitives.native import NativeFunction, native_call_p

_KEY = np.dtype(np.int64)
_LEAST_SHARED_OUT = 2**12  # elements
_FEWEST_SELECTED, _LEAST_SAVING = 8, 16
_MOST_BETWEEN = 4


def argsort(x: Array, *, axis: int) -> Array | None:
    """What `argsort_p` gives, or None for complex numbers, which must first be taken apart."""
    if x.dtype.kind == "c":
        return None
    last, n = x.ndim - 1, x.shape[axis]
    order = _call(
        compiled_argsort, "argsort", prims.moveaxis(_keys(x), axis, last), n, [(n, 2)] * 2
    )
    return prims.moveaxis(order, last, axis)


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
    keys: Array,
    length: Size,
    scratch: Sequence[Shape],
    *sizes: int,
) -> Array:
    """`length` indices for each row of `keys`."""
    (order,) = native_call_p(
        keys,
        function=_routine(compiled, name),
        batch=keys.shape[:-1],
        results=(ShapedArray((length,), INDEX),),
        scratch=tuple(ShapedArray(shape, _KEY) for shape in scratch),
        values=tuple((INDEX, size) for size in (keys.shape[-1], *sizes)),
        aliases=(),
        parallel=nominal(keys.size) >= _LEAST_SHARED_OUT,
    )
    return order


@functools.cache
def _routine(compiled: Callable[[], Library], name: str) -> NativeFunction:
    library = compiled()
    return NativeFunction(name, library.address(name), AssertionError, library, harmless=True)


# --- A few elements from one end of a sorted array, as in `top_k`, take no whole sort.


def end_of_sorted(
    x: Array, *traced: Array, starts: Sequence[Any], sizes: Shape, strides: Sequence[int]
) -> Array | None:
    """What `slice_p` gives, if it cuts one axis of an order, or of what that order gathered."""
    cut = [axis for axis, size in enumerate(sizes) if size != x.shape[axis]]
    if traced or len(cut) != 1 or strides[cut[0]] != 1:
        return None
    window = cut[0], starts[cut[0]], sizes[cut[0]]
    if not all(isinstance(number, int) for number in (*window, x.shape[cut[0]])):
        return None
    if (origin := origin_of(x, prims.gather_p)) is None:
        return _window_of_order(x, *window)
    (source, *indices), params = origin
    if len(indices) != source.ndim or any(index.shape != x.shape for index in indices):
        return None
    if all(_window_of_order(index, *window) is None for index in indices):
        return None
    return prims.gather_p(
        source, *(prims.slice_axis(index, *window) for index in indices), **params
    )


def _window_of_order(x: Array, axis: int, start: Any, size: Any, depth: int = 0) -> Array | None:
    """The window, taken before the few operations that lie between a sort and `x`."""
    if depth > _MOST_BETWEEN:
        return None
    if origin := origin_of(x, prims.rev_p):
        axes = origin[1]["axes"]
        start = x.shape[axis] - start - size if axis in axes else start
        window = _window_of_order(origin[0][0], axis, start, size, depth + 1)
        return None if window is None else prims.rev(window, axes)
    if origin := origin_of(x, prims.transpose_p):
        axes = origin[1]["permutation"]
        window = _window_of_order(origin[0][0], axes[axis], start, size, depth + 1)
        return None if window is None else prims.transpose(window, axes)
    if (origin := origin_of(x, prims.sub)) and not origin[0][0].shape:
        window = _window_of_order(origin[0][1], axis, start, size, depth + 1)
        return None if window is None else prims.sub(origin[0][0], window)
    if (origin := origin_of(x, native_call_p)) and axis == x.ndim - 1:
        function = origin[1]["function"]
        if function.harmless and function.name == "argsort":
            return _selected(origin[0][0], start, size)
    return None


def _selected(keys: Array, start: int, size: int) -> Array | None:
    last, n = keys.ndim - 1, nominal(keys.shape[-1])
    from_end = n - start - size
    # Rounded up, so that many windows of one order share a few calls.
    k = max(_FEWEST_SELECTED, 1 << (min(start, from_end) + size - 1).bit_length())
    if k * _LEAST_SAVING > n:
        return None

    def least(keys: Array, start: int) -> Array:
        order = _call(compiled_least, "least", keys, k, [(2 * k,)] * 2 + [(2 * k, 2)] * 2, k)
        return prims.slice_axis(order, last, start, size)

    if start <= from_end:
        return least(keys, start)
    # Of equal keys, the later ones are nearer the end.
    backwards = least(prims.bitwise_not(prims.rev(keys, [last])), from_end)
    return prims.sub(n - 1, prims.rev(backwards, [last]))
