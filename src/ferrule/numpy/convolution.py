"""Convolution and correlation of vectors, summed directly."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ferrule import primitives as prims
from ferrule.core import dims
from ferrule.core.array import Array, ArrayLike, HostArray
from ferrule.core.dims import Dim, Size
from ferrule.core.primitive import Operands, Primitive, Tangents
from ferrule.core.types import Linear, ShapedArray, as_dtype, is_inexact
from ferrule.numpy.arguments import PrecisionLike, check_precision, numpy_function, require_choice
from ferrule.numpy.conversion import cast, to_array
from ferrule.numpy.promotion import promote
from ferrule.numpy.shapes import with_rank
from ferrule.primitives.checks import shape_error
from ferrule.primitives.size_checks import requiring

# Up to this length, a kernel is a sum of shifted copies, which fuses with its neighbours.
_LONGEST_UNROLLED = 16
_LONGEST_SUM = 2**15  # that eager code leaves to NumPy

# `convolution(x, k, start=, size=)` is that part of the full convolution, which must take in every
# place where one vector covers the other. It is a primitive so that eager code and its derivatives
# need no matrix of windows.
_convolution = Primitive("convolution")


@_convolution.def_impl
def _convolution_values(x: np.ndarray, k: np.ndarray, *, start: int, size: int) -> np.ndarray:
    if np.isfinite(k).all():
        padded = np.zeros(size + len(k) - 1, x.dtype)
        padded[len(k) - 1 - start :][: len(x)] = x
        return _valid_in_blocks(padded, k)

    # Such a kernel would turn zeros beyond the ends of `x` into NaN, so the ends are summed apart.
    def overlap(place: int) -> Any:
        reach = np.arange(max(place - len(k) + 1, 0), min(place + 1, len(x)))
        return x[reach] @ k[place - reach]

    short, long = sorted((len(x), len(k)))
    head, tail = (
        list(map(overlap, range(*ends))) for ends in ((start, short - 1), (long, start + size))
    )
    return np.concatenate([head, np.convolve(x, k, "valid"), tail]).astype(x.dtype)


def _valid_in_blocks(x: np.ndarray, k: np.ndarray) -> np.ndarray:
    """NumPy's "valid" convolution, whose sums would drift over a very long kernel."""
    if len(k) <= _LONGEST_SUM or x.dtype.kind not in "fc" or x.dtype == np.float16:
        return np.convolve(x, k, "valid")
    half = len(k) // 2
    return _valid_in_blocks(x[len(k) - half :], k[:half]) + _valid_in_blocks(x[:-half], k[half:])


@_convolution.def_abstract_eval
def _convolution_type(x: ShapedArray, k: ShapedArray, *, start: Size, size: Size) -> ShapedArray:
    return ShapedArray((size,), x.dtype)


@_convolution.def_lowering
def _convolution_lowering(x: Array, k: Array, *, start: Size, size: Size) -> Array:
    (length,), (width,) = x.shape, k.shape
    margin = width - 1 - start
    padded = prims.update_slice(prims.full((size + width - 1,), 0, x.dtype), x, [margin])
    taps = prims.rev(k, [0])

    def sums(first: Size, count: Size, guarded: bool) -> Array:
        places = prims.iota((count, width), 0) + prims.iota((count, width), 1) + first
        terms = prims.gather(padded, [places]) * taps
        if guarded:
            terms = prims.select((places >= margin) & (places < margin + length), terms, 0)
        return terms.sum(1, x.dtype)

    # Zeros of padding must not meet an infinity or a NaN in the kernel.
    safe = not is_inexact(x.dtype) or (isinstance(k, HostArray) and np.isfinite(k.values).all())
    if isinstance(width, int) and width <= _LONGEST_UNROLLED:
        shifted = (prims.slice_axis(padded, 0, j, size) * taps[j] for j in range(width))
        result = functools.reduce(prims.add, shifted)
    elif safe or dims.lower_bound(size - 4 * width) >= 0:
        result = sums(0, size, guarded=False)
    else:
        return sums(0, size, guarded=True)
    for first, count in ((0, margin), (length - start, start + size - length)):
        if count != 0 and not safe:
            result = prims.update_slice(result, sums(first, count, guarded=True), [first])
    return result


def _convolution_jvp(primals: Operands, tangents: Tangents, **part: Size) -> tuple[Array, Array]:
    (x, k), (dx, dk) = primals, tangents
    pairs = [(a, b) for a, b in ((dx, k), (x, dk)) if a is not None and b is not None]
    terms = [_convolution(a, b, **part) for a, b in pairs]
    return _convolution(x, k, **part), functools.reduce(prims.add_any, terms)


_convolution.def_jvp(_convolution_jvp, symbolic_zeros=True)


@_convolution.def_transpose
def _convolution_transpose(
    cotangent: Array, x: Array | Linear, k: Array | Linear, *, start: Size, size: Size
) -> tuple[Array | None, Array | None]:
    if isinstance(k, Linear):
        if isinstance(x, Linear):
            raise prims.not_linear("convolve")
        part = {"start": x.shape[0] - 1 - start, "size": k.shape[0]}
        return None, _convolution(prims.rev(x, [0]), cotangent, **part)
    part = {"start": k.shape[0] - 1 - start, "size": x.shape[0]}
    return _convolution(cotangent, prims.rev(k, [0]), **part), None


def _vectors(
    name: str, a: ArrayLike, v: ArrayLike, precision: PrecisionLike, dtype: DTypeLike | None
) -> list[Array]:
    check_precision(name, precision)
    vectors = []
    for x in promote(to_array(a), to_array(v)):
        if x.ndim > 1:
            raise shape_error(f"{name} takes vectors, not shape {x.shape}. Use vmap for a batch.")
        x = requiring(with_rank(x, 1), x.size - 1, f"{name} has an empty vector. Give it elements.")
        vectors.append(x if dtype is None else cast(x, as_dtype(dtype)))
    return vectors


def _convolve(name: str, x: Array, k: Array, mode: str, late: Size = 0) -> Array:
    require_choice(name, "mode", mode, ("full", "same", "valid"))
    n, m = x.shape[0], k.shape[0]
    short, long = dims.minimum(n, m), dims.maximum(n, m)
    start, size = {
        "full": (0, n + m - 1),
        "same": ((short - 1 + late) // 2, long),
        "valid": (short - 1, long - short + 1),
    }[mode]
    if isinstance(n, int) and (isinstance(m, Dim) or n < m):
        x, k = k, x
    return _convolution(x, k, start=start, size=size)


@numpy_function
def convolve(
    a: ArrayLike,
    v: ArrayLike,
    mode: str = "full",
    *,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
) -> Array:
    """The convolution: wherever the vectors overlap, as long as the longer, or only in full."""
    x, k = _vectors("convolve", a, v, precision, preferred_element_type)
    return _convolve("convolve", x, k, mode)


@numpy_function
def correlate(
    a: ArrayLike,
    v: ArrayLike,
    mode: str = "valid",
    *,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
) -> Array:
    """`sum(a[i + j] * conj(v[j]))` for each shift `i`."""
    x, k = _vectors("correlate", a, v, precision, preferred_element_type)
    # NumPy centres an even kernel the other way if the first vector is the shorter.
    late = dims.minimum(dims.maximum(k.shape[0] - x.shape[0], 0), 1)
    return _convolve(
        "correlate", x, (prims.conj(k) if k.dtype.kind == "c" else k)[::-1], mode, late
    )
