"""Convolution and correlation of vectors, summed directly."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ferrule import ops
from ferrule.core import dims
from ferrule.core.array import Array
from ferrule.core.dims import Dim, Size
from ferrule.core.primitive import Operands, Primitive, Tangents
from ferrule.core.types import Linear, ShapedArray, as_dtype
from ferrule.numpy.arguments import (
    check_precision,
    numpy_function,
    require_choice,
)
from ferrule.numpy.conversion import cast, to_array
from ferrule.numpy.promotion import (
    promote,
)
from ferrule.numpy.shapes import with_rank
from ferrule.ops.checks import shape_error
from ferrule.ops.creation import requiring

# Up to this length, a kernel is a sum of shifted copies, which fuses with its neighbours.
_LONGEST_UNROLLED = 16

# `sliding_dot(x, k)[i] = sum(x[i + j] * k[j])`, for the windows that fit. It is a
# primitive so that eager code and its derivatives need no matrix of windows.
_sliding_dot = Primitive("sliding_dot")


@_sliding_dot.def_impl
def _slide(x: np.ndarray, k: np.ndarray) -> np.ndarray:
    return np.convolve(x, k[::-1], "valid")


@_sliding_dot.def_abstract_eval
def _slide_type(x: ShapedArray, k: ShapedArray) -> ShapedArray:
    return ShapedArray((x.shape[0] - k.shape[0] + 1,), x.dtype)


@_sliding_dot.def_lowering
def _slide_lowering(x: Array, k: Array) -> Array:
    (size,), (width,) = _slide_type(x.type, k.type).shape, k.shape
    if isinstance(width, int) and width <= _LONGEST_UNROLLED:
        return functools.reduce(
            ops.add, (ops.slice_axis(x, 0, j, size) * k[j] for j in range(width))
        )
    windows = ops.gather(x, [ops.add(ops.iota((size, width), 0), ops.iota((size, width), 1))])
    return (windows * k).sum(1, x.dtype)


def _slide_jvp(primals: Operands, tangents: Tangents) -> tuple[Array, Array]:
    (x, k), (dx, dk) = primals, tangents
    shares = [_sliding_dot(a, b) for a, b in ((dx, k), (x, dk)) if a is not None and b is not None]
    return _sliding_dot(x, k), functools.reduce(ops.add_any, shares)


_sliding_dot.def_jvp(_slide_jvp, symbolic_zeros=True)


@_sliding_dot.def_transpose
def _slide_transpose(cotangent: Array, x: Any, k: Any) -> tuple[Array | None, Array | None]:
    if isinstance(x, Linear) and isinstance(k, Linear):
        raise ops.not_linear("convolve")
    if isinstance(k, Linear):
        return None, _sliding_dot(x, cotangent)
    return _part_of_convolution(cotangent, k, 0, x.shape[0]), None


def _part_of_convolution(x: Array, k: Array, start: Size, size: Size) -> Array:
    """`size` elements of the full convolution, from `start`."""
    width = k.shape[0]
    padded = ops.update_slice(ops.full((size + width - 1,), 0, x.dtype), x, [width - 1 - start])
    return _sliding_dot(padded, ops.rev(k, [0]))


def _vectors(name: str, a: Any, v: Any, precision: Any, dtype: Any) -> list[Array]:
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
    return _part_of_convolution(x, k, start, size)


@numpy_function
def convolve(
    a: Any, v: Any, mode: str = "full", *, precision: Any = None, preferred_element_type: Any = None
) -> Array:
    """The convolution: wherever the vectors overlap, as long as the longer, or only in full."""
    x, k = _vectors("convolve", a, v, precision, preferred_element_type)
    return _convolve("convolve", x, k, mode)


@numpy_function
def correlate(
    a: Any,
    v: Any,
    mode: str = "valid",
    *,
    precision: Any = None,
    preferred_element_type: Any = None,
) -> Array:
    """`sum(a[i + j] * conj(v[j]))` for each shift `i`."""
    x, k = _vectors("correlate", a, v, precision, preferred_element_type)
    # NumPy centres an even kernel the other way if the first vector is the shorter.
    late = dims.minimum(dims.maximum(k.shape[0] - x.shape[0], 0), 1)
    return _convolve("correlate", x, (ops.conj(k) if k.dtype.kind == "c" else k)[::-1], mode, late)
