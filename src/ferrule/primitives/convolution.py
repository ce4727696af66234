"""`conv`, the sliding product of an input with a kernel. Both its transposes are `conv` again.

The input is (batch, *space, group, in), the kernel (*window, in, group, out), and the result
(batch, *places, group, out). Along each spatial axis, place `p` and tap `q` meet at

    stride * p + dilation * q - before

in the input, whose elements lie `spread` apart with zeros between and around them. `precision` is
as for `dot_general`.
"""

from __future__ import annotations

import math
from functools import reduce
from typing import NamedTuple

import numpy as np

from ferrule.core import dims
from ferrule.core.array import Array
from ferrule.core.dims import Shape, Size
from ferrule.core.primitive import Axes, Builtin, Operands, Tangents
from ferrule.core.types import Linear, ShapedArray
from ferrule.primitives.checks import require_same_dtype, shape_error
from ferrule.primitives.elementwise import add_any, not_linear
from ferrule.primitives.products import Rounding, dot_general_p, rounding
from ferrule.primitives.shapes import moveaxis, reshape, rev, transpose

conv_p = Builtin("conv")


class Sliding(NamedTuple):
    """The parameters of `conv`, each with an entry for each spatial axis."""

    places: Shape
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    spreads: tuple[int, ...]
    before: Shape

    def reach(self, window: Shape) -> list[Size]:
        """How much of the padded input the windows cover."""
        steps = zip(self.places, self.strides, window, self.dilations, strict=True)
        return [dims.maximum(s * (p - 1) + d * (k - 1) + 1, 0) for p, s, k, d in steps]


def conv(x: Array, kernel: Array, sliding: Sliding, precision: Rounding = None) -> Array:
    return conv_p(x, kernel, **sliding._asdict(), **rounding(x, precision))


@conv_p.def_impl
def _conv(
    x: np.ndarray, kernel: np.ndarray, precision: Rounding = None, **params: tuple[int, ...]
) -> np.ndarray:
    """One product for each tap, or for each place if those are fewer. No window is copied."""
    sliding, window, dtype = Sliding(**params), kernel.shape[:-3], x.dtype
    rank, working = len(window), np.float32 if dtype == np.float16 else dtype
    result = np.zeros((len(x), *params["places"], *kernel.shape[-2:]), working)
    if result.size == 0 or kernel.size == 0:
        return result.astype(dtype)
    padded = np.zeros((len(x), *map(int, sliding.reach(window)), *x.shape[-2:]), working)
    kept, placed = [slice(None)], [slice(None)]
    for length, room, spread, before in zip(
        x.shape[1:-2], padded.shape[1:-2], sliding.spreads, params["before"], strict=True
    ):
        first = max(0, -(before // spread))
        count = max(0, min(length, -((before - room) // spread)) - first)
        kept.append(slice(first, first + count))
        placed.append(slice(before + first * spread, before + (first + count) * spread, spread))
    padded[tuple(placed)] = x[tuple(kept)]
    outer, *steps, by_group, by_feature = padded.strides
    apart = [*np.multiply(steps, sliding.strides), *np.multiply(steps, sliding.dilations)]
    shape = (*result.shape[:-2], *window, *x.shape[-2:])
    windows = np.lib.stride_tricks.as_strided(padded, shape, (outer, *apart, by_group, by_feature))
    kernel = kernel.astype(working, copy=False)

    def product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if b.shape[:-2] == (1,):
            return a * b[0]
        summed = (*range(a.ndim - b.ndim + 1, a.ndim - 2), a.ndim - 1), tuple(range(b.ndim - 2))
        numbers = summed, ((a.ndim - 2,), (b.ndim - 2,))
        return np.moveaxis(dot_general_p.rules["impl"](a, b, dimension_numbers=numbers), 0, -2)

    if math.prod(window) <= math.prod(params["places"]):
        for tap in np.ndindex(*window):
            result += product(windows[(slice(None),) * (rank + 1) + tap], kernel[tap])
    else:
        for place in np.ndindex(*params["places"]):
            result[:, *place] = product(windows[:, *place], kernel)
    return result.astype(dtype, copy=False)


@conv_p.def_abstract_eval
def _conv_type(
    x: ShapedArray, kernel: ShapedArray, precision: Rounding = None, **params: Shape
) -> ShapedArray:
    require_same_dtype("conv", (x, kernel))
    ranks = {x.ndim - 3, kernel.ndim - 3, *map(len, params.values())}
    if len(ranks) > 1 or x.shape[-2:] != (kernel.shape[-2], kernel.shape[-3]):
        raise shape_error(
            f"an input of shape {x.shape} does not fit a kernel of shape {kernel.shape}. They must "
            "be (batch, *space, group, in) and (*window, in, group, out)."
        )
    return ShapedArray((x.shape[0], *params["places"], *kernel.shape[-2:]), x.dtype)


def _conv_jvp(primals: Operands, tangents: Tangents, **params: Shape) -> tuple[Array, Array]:
    pairs = (tangents[0], primals[1]), (primals[0], tangents[1])
    terms = [conv_p(a, b, **params) for a, b in pairs if a is not None and b is not None]
    return conv_p(*primals, **params), reduce(add_any, terms)


conv_p.def_jvp(_conv_jvp, symbolic_zeros=True)


def swapped_ends(x: Array) -> Array:
    return transpose(x, (x.ndim - 1, *range(1, x.ndim - 1), 0))


@conv_p.def_transpose
def _conv_transpose(
    cotangent: Array,
    x: Array | Linear,
    kernel: Array | Linear,
    precision: Rounding = None,
    **params: tuple[int, ...],
) -> tuple[Array | None, Array | None]:
    _, strides, dilations, spreads, before = Sliding(**params)
    window, rank = kernel.shape[:-3], kernel.ndim - 3
    if not isinstance(x, Linear):
        # The cotangent slides over the input, and the sum is over the batch.
        sliding = Sliding(window, dilations, strides, spreads, before)
        result = conv(swapped_ends(x), moveaxis(cotangent, 0, rank), sliding, precision)
        return None, moveaxis(result, 0, rank)
    if isinstance(kernel, Linear):
        raise not_linear("a convolution")
    flipped = transpose(rev(kernel, range(rank)), (*range(rank), rank + 2, rank + 1, rank))
    margins = tuple(d * (k - 1) - b for d, k, b in zip(dilations, window, before, strict=True))
    sliding = Sliding(x.shape[1:-2], spreads, dilations, strides, margins)
    return conv(cotangent, flipped, sliding, precision), None


@conv_p.def_batching
def _conv_batch(operands: Operands, axes: Axes, **params: Shape) -> tuple[Array, int]:
    """Examples join the input's batch, the kernel's outputs or, if both have them, the groups."""
    count = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    joined = 0 if axes[1] is None else -1 if axes[0] is None else -2
    arrays = []
    for x, axis in zip(operands, axes, strict=True):
        if axis is not None:
            at = joined % (x.ndim - 1)
            x = moveaxis(x, axis, at)
            length = x.shape[at + 1]
            x = reshape(x, (*x.shape[:at], count * length, *x.shape[at + 2 :]))
        arrays.append(x)
    result = conv_p(*arrays, **params)
    at = joined % result.ndim
    return reshape(result, (*result.shape[:at], count, length, *result.shape[at + 1 :])), at
