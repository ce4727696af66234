"""Convolutions and pooling: sliding windows, made of slices.

A convolution lays each window out as a row and takes one matrix product, which reaches BLAS and
needs no rules of its own. The rows take the memory of the input times the size of the window.
Where features do not mix, the product would be one column wide, and a sum of shifted copies, which
fuses into one loop, takes its place. Where the input is dilated, the rows would be mostly zeros, so
each input is multiplied by the whole kernel instead, and the overlapping results are added.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from numpy.typing import DTypeLike

from ferrule import numpy as xp
from ferrule import primitives as prims
from ferrule.core import dims
from ferrule.core.array import Array, ArrayLike
from ferrule.core.dims import Dim, Shape, Size
from ferrule.core.source import located
from ferrule.lax.arranging import pad
from ferrule.lax.elementwise import of_one_dtype
from ferrule.lax.products import PrecisionLike, factors
from ferrule.numpy.arguments import (
    SizeLike,
    as_integer,
    as_shape,
    as_tuple,
    replaced,
    require_choice,
)
from ferrule.numpy.conversion import to_array
from ferrule.primitives.checks import shape_error

# A longer window is read by a gather, which keeps the program short.
_MOST_SLICES = 16
MOST_TERMS = 49  # of a stencil, which likewise keeps the program short
# The cost of laying out one element of a row, and of adding one of an overlap, in multiplications.
_COPY_COST, _OVERLAP_COST = 8, 32

# "VALID", "SAME" or "SAME_LOWER"; or `(before, after)` for each spatial axis.
Padding: TypeAlias = str | Sequence[Sequence[SizeLike]]
# Of the input, the kernel and the result: strings like "NHWC", or `ConvDimensionNumbers`.
Layouts: TypeAlias = Sequence[str] | Sequence[Sequence[int]]


class _Geometry(NamedTuple):
    """How windows slide, with an entry for each spatial axis."""

    window: Sequence[Size]
    strides: Sequence[int]
    dilations: Sequence[int]
    pads: Sequence[Shape]  # each `(before, after, between)`, as `pad` takes them


class ConvDimensionNumbers(NamedTuple):
    """The positions of each array's axes, with the spatial ones last.

    The first two are (batch, feature) for the input and the result, and (out, in) for the kernel.
    """

    lhs_spec: tuple[int, ...]
    rhs_spec: tuple[int, ...]
    out_spec: tuple[int, ...]


def conv_dimension_numbers(
    lhs_shape: Shape, rhs_shape: Shape, dimension_numbers: Layouts | None
) -> ConvDimensionNumbers:
    """The axes named by layouts like `("NHWC", "HWIO", "NHWC")`; None is `"NCHW", "OIHW"`."""
    axes = list(range(len(lhs_shape)))
    given = [axes] * 3 if dimension_numbers is None else dimension_numbers
    specs = [spec for spec in given if not isinstance(spec, str)]
    if len(given) == 3 and not specs:
        lhs, rhs, out = map(str, given)
        spatial = "".join(letter for letter in rhs if letter not in "OI")
        specs = [
            [layout.find(letter) for letter in first + spatial] if len(layout) == len(axes) else []
            for layout, first in ((lhs, "NC"), (rhs, "OI"), (out, "NC"))
        ]
    if not 2 <= len(axes) == len(rhs_shape) or [sorted(spec) for spec in specs] != [axes] * 3:
        raise shape_error(
            f"the layouts {dimension_numbers} do not fit an input of shape {lhs_shape} and a "
            f'kernel of shape {rhs_shape}. Name each axis once, as in ("NHWC", "HWIO", "NHWC").'
        )
    return ConvDimensionNumbers(*map(tuple, specs))


def _steps(what: str, given: Sequence[int] | None, rank: int) -> tuple[int, ...]:
    steps = (1,) * rank if given is None else tuple(as_integer(n, what) for n in as_tuple(given))
    if len(steps) != rank or any(step < 1 for step in steps):
        raise shape_error(f"{what} is {steps}. Give {rank} positive integers, one for each axis.")
    return steps


def _spread(shape: Shape, dilations: Sequence[int]) -> Shape:
    return tuple(dims.maximum((n - 1) * d + 1, 0) for n, d in zip(shape, dilations, strict=True))


def padtype_to_pads(
    in_shape: Shape, window_shape: Shape, window_strides: Sequence[int], padding: str
) -> list[tuple[Size, Size]]:
    """The `(before, after)` on each axis that "VALID", "SAME" or "SAME_LOWER" stands for."""
    require_choice("a window", "padding", padding.upper(), ("VALID", "SAME", "SAME_LOWER"))
    pads = []
    for length, window, stride in zip(in_shape, window_shape, window_strides, strict=True):
        total = dims.maximum((length - 1) // stride * stride + window - length, 0)
        pads.append((total // 2, total - total // 2))
    if padding.upper() == "VALID":
        return [(0, 0)] * len(pads)
    return pads if padding.upper() == "SAME" else [(after, before) for before, after in pads]


def _padding(
    padding: Padding, shape: Shape, spans: Shape, strides: Sequence[int], dilations: Sequence[int]
) -> list[Shape]:
    """What `pad` needs for each axis, to dilate an array of `shape` and pad it."""
    if isinstance(padding, str):
        padding = padtype_to_pads(_spread(shape, dilations), spans, strides, padding)
    pairs = list(map(as_shape, as_tuple(padding)))
    if [len(pair) for pair in pairs] != [2] * len(shape):
        raise shape_error(f'the padding is {padding}. Give "SAME", "VALID" or {len(shape)} pairs.')
    return [(*pair, dilation - 1) for pair, dilation in zip(pairs, dilations, strict=True)]


def _count(length: Size, size: Size, stride: int, dilation: int) -> Size:
    """How many windows fit an axis."""
    return dims.maximum((length - (size - 1) * dilation - 1) // stride + 1, 0)


def _offsets(x: Array, axis: int, size: int, stride: int, dilation: int) -> list[Array]:
    """For each place in a window along `axis`, the elements there in all the windows."""
    shape = replaced(x.shape, axis, _count(x.shape[axis], size, stride, dilation))
    strides = [stride if each == axis else 1 for each in range(x.ndim)]
    starts = (replaced((0,) * x.ndim, axis, place * dilation) for place in range(size))
    return [prims.slice(x, start, shape, strides) for start in starts]


def _windows(x: Array, axis: int, size: Size, stride: int, dilation: int, position: int) -> Array:
    """`x` with `axis` counting windows, and a new axis at `position` for the places in each."""
    if not isinstance(size, Dim) and 0 < size <= _MOST_SLICES:
        return xp.stack(_offsets(x, axis, size, stride, dilation), position)
    shape = _count(x.shape[axis], size, stride, dilation), size
    indices = prims.iota(shape, 0) * stride + prims.iota(shape, 1) * dilation
    return xp.moveaxis(
        prims.gather(prims.moveaxis(x, axis, 0), [indices]), (0, 1), (axis, position)
    )


def conv_general_dilated(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: Padding,
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Layouts | None = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: PrecisionLike | None = None,
    preferred_element_type: DTypeLike | None = None,
) -> Array:
    """The correlation of `lhs` with the kernel `rhs`, which is not flipped, in any dimension.

    The features, or else the batch, may be cut into groups, each with its own kernels.
    """
    x, kernel = factors("a convolution", lhs, rhs, precision, preferred_element_type)
    numbers = conv_dimension_numbers(x.shape, kernel.shape, dimension_numbers)
    rank = x.ndim - 2
    strides = _steps("window_strides", window_strides, rank)
    x_dilation = _steps("lhs_dilation", lhs_dilation, rank)
    kernel_dilation = _steps("rhs_dilation", rhs_dilation, rank)
    if isinstance(padding, str) and set(x_dilation) - {1}:
        raise ValueError(
            located(
                f"{padding!r} is ambiguous with lhs_dilation. Give pairs, or use conv_transpose."
            )
        )
    _check_groups(x, kernel, numbers, feature_group_count, batch_group_count)
    (_, _, *space), (outputs, inputs, *window) = (
        [array.shape[axis] for axis in spec]
        for array, spec in zip((x, kernel), numbers[:2], strict=True)
    )
    spans = _spread(tuple(window), kernel_dilation)
    pads = _padding(padding, tuple(space), spans, strides, x_dilation)
    geometry = _Geometry(window, strides, kernel_dilation, pads)
    places = dims.product(window)
    is_depthwise = inputs == batch_group_count == 1 and outputs == feature_group_count
    # A stencil sums in the operands' dtype, so narrow ones go to a product, which widens its sum.
    if (
        is_depthwise
        and x.dtype.itemsize >= 4
        and isinstance(places, int)
        and 0 < places <= MOST_TERMS
    ):
        result = _as_stencil(x, kernel, numbers, geometry)
    else:
        x, kernel = _in_groups(x, kernel, numbers, feature_group_count, batch_group_count)
        form = _as_overlaps if _suits_overlaps(x, kernel, geometry) else _as_product
        result = form(x, kernel, geometry)
    result = xp.moveaxis(result, range(rank + 2), numbers.out_spec)
    return result if preferred_element_type is None else result.astype(preferred_element_type)


def _as_stencil(
    x: Array, kernel: Array, numbers: ConvDimensionNumbers, geometry: _Geometry
) -> Array:
    """A depthwise convolution as (batch, feature, *space), computed in the layout of `x`."""
    _, feature, *space = numbers.lhs_spec
    pads = dict(zip(space, geometry.pads, strict=True))
    shifted = [
        pad(x, prims.scalar(0, x.dtype), [pads.get(axis, (0, 0, 0)) for axis in range(x.ndim)])
    ]
    for axis, size, stride, dilation in zip(space, *geometry[:3], strict=True):
        shifted = [
            part for whole in shifted for part in _offsets(whole, axis, int(size), stride, dilation)
        ]
    shape = len(shifted), *replaced((1,) * x.ndim, feature, x.shape[feature])
    weights = prims.reshape(xp.moveaxis(prims.transpose(kernel, numbers.rhs_spec), 0, -1), shape)
    total = functools.reduce(prims.add, map(xp.multiply, shifted, weights))
    return prims.transpose(total, numbers.lhs_spec)


def _as_product(x: Array, kernel: Array, geometry: _Geometry) -> Array:
    """From the layouts of `_in_groups`, the result as (batch, feature, *space)."""
    window, strides, dilations, pads = geometry
    rank = len(window)
    x = pad(x, prims.scalar(0, x.dtype), [(0, 0, 0), (0, 0, 0), *pads, (0, 0, 0)])
    for axis in reversed(range(rank)):
        x = _windows(x, axis + 2, window[axis], strides[axis], dilations[axis], rank + 2)
    groups, places, depth = x.shape[0], x.shape[1 : rank + 2], dims.product(kernel.shape[1:-1])
    rows = prims.reshape(x, (groups, dims.product(places), depth))
    columns = prims.reshape(kernel, (groups, depth, kernel.shape[-1]))
    products = xp.moveaxis(prims.dot_general(rows, columns, ([2], [1]), ([0], [0])), 0, 1)
    return xp.moveaxis(prims.reshape(products, (*places, groups * kernel.shape[-1])), -1, 1)


def _suits_overlaps(x: Array, kernel: Array, geometry: _Geometry) -> bool:
    window, strides, dilations, pads = geometry
    spread = math.prod(gap + 1 for _, _, gap in pads)
    # Overlaps are summed in the operands' dtype, so narrow ones would lose digits.
    if spread == 1 or set(strides) != {1} or x.dtype.itemsize < 4:
        return False
    counts = [
        _count(before + (length - 1) * (gap + 1) + 1 + after, size, 1, dilation)
        for length, size, dilation, (before, after, gap) in zip(
            x.shape[2:-1], window, dilations, pads, strict=True
        )
    ]
    if not all(isinstance(n, int) and n > 0 for n in (*x.shape[2:], *kernel.shape, *counts)):
        return False
    inputs, outputs = map(int, kernel.shape[-2:])
    return bool(spread * inputs * (_COPY_COST + outputs) >= _OVERLAP_COST * outputs)


def _as_overlaps(x: Array, kernel: Array, geometry: _Geometry) -> Array:
    """What `_as_product` gives for strides of 1, with no work for the gaps in the input."""
    window, _, dilations, pads = geometry
    rank, groups, features = len(window), x.shape[0], x.shape[-1]
    rows = prims.reshape(x, (groups, dims.product(x.shape[1:-1]), features))
    flipped = xp.moveaxis(prims.rev(kernel, range(1, rank + 1)), -2, 1)
    columns = prims.reshape(flipped, (groups, features, dims.product(flipped.shape[2:])))
    products = prims.dot_general(rows, columns, ([2], [1]), ([0], [0]))
    total = prims.reshape(products, (*x.shape[:-1], *flipped.shape[2:]))
    edges = []
    for axis, (before, after, gap) in enumerate(pads):
        total = _overlapped(total, axis + 2, gap + 1, dilations[axis], rank + 2)
        reach = (window[axis] - 1) * dilations[axis]
        edges.append((before - reach, after - reach, 0))
    total = pad(total, prims.scalar(0, x.dtype), [(0, 0, 0), (0, 0, 0), *edges, (0, 0, 0)])
    total = xp.moveaxis(total, (0, -1), (1, 2))
    return prims.reshape(total, (x.shape[1], groups * kernel.shape[-1], *total.shape[3:]))


def _overlapped(x: Array, axis: int, stride: int, dilation: int, position: int) -> Array:
    """The transpose of `_windows`: each window added at its place along `axis`."""
    count, size = x.shape[axis], x.shape[position]
    length = (count - 1) * stride + (size - 1) * dilation + 1
    if int(size) > _MOST_SLICES:
        x = xp.moveaxis(x, (axis, position), (0, 1))
        indices = prims.iota((count, size), 0) * stride + prims.iota((count, size), 1) * dilation
        zeros = prims.full((length, *x.shape[2:]), 0, x.dtype)
        return xp.moveaxis(prims.scatter(zeros, x, [indices], "add"), 0, axis)
    parts = list(xp.moveaxis(x, position, 0))
    total = prims.full(replaced(parts[0].shape, axis, length), 0, x.dtype)
    strides = [stride if each == axis else 1 for each in range(total.ndim)]
    for place, part in enumerate(parts):
        start = replaced((0,) * total.ndim, axis, place * dilation)
        total = prims.update_slice(total, part, start, strides, "add")
    return total


def _check_groups(
    x: Array, kernel: Array, numbers: ConvDimensionNumbers, of_features: int, of_batch: int
) -> None:
    batch, features = (x.shape[axis] for axis in numbers.lhs_spec[:2])
    outputs, inputs = (kernel.shape[axis] for axis in numbers.rhs_spec[:2])
    if (
        min(of_features, of_batch) != 1
        or features != inputs * of_features
        or (outputs % (of_features * of_batch), batch % of_batch) != (0, 0)
    ):
        raise shape_error(
            f"a batch of {batch} with {features} features does not fit a kernel of {inputs} inputs "
            f"and {outputs} outputs, in {of_features} feature groups and {of_batch} batch groups. "
            "Check dimension_numbers; at most one count may exceed 1, and it must divide its axes."
        )


def _in_groups(
    x: Array, kernel: Array, numbers: ConvDimensionNumbers, of_features: int, of_batch: int
) -> tuple[Array, Array]:
    """`x` as (group, batch, *space, feature), and the kernel as (group, *window, in, out)."""
    x, kernel = prims.transpose(x, numbers.lhs_spec), prims.transpose(kernel, numbers.rhs_spec)
    (batch, _, *space), (outputs, inputs, *window) = x.shape, kernel.shape
    groups = of_features * of_batch
    x = xp.moveaxis(
        prims.reshape(x, (of_batch, batch // of_batch, of_features, inputs, *space)), 2, 0
    )
    x = xp.moveaxis(prims.reshape(x, (groups, batch // of_batch, inputs, *space)), 2, -1)
    kernel = prims.reshape(kernel, (groups, outputs // groups, inputs, *window))
    return x, xp.moveaxis(kernel, (1, 2), (-1, -2))


def conv(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: Padding,
    precision: PrecisionLike | None = None,
    preferred_element_type: DTypeLike | None = None,
) -> Array:
    """`conv_general_dilated` in the layouts "NCHW" and "OIHW", without dilation."""
    return conv_with_general_padding(
        lhs, rhs, window_strides, padding, None, None, precision, preferred_element_type
    )


def conv_with_general_padding(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: Padding,
    lhs_dilation: Sequence[int] | None,
    rhs_dilation: Sequence[int] | None,
    precision: PrecisionLike | None = None,
    preferred_element_type: DTypeLike | None = None,
) -> Array:
    """`conv_general_dilated` in the layouts "NCHW" and "OIHW"."""
    geometry = window_strides, padding, lhs_dilation, rhs_dilation
    return conv_general_dilated(lhs, rhs, *geometry, None, 1, 1, precision, preferred_element_type)


def _transposed_padding(span: Size, stride: int, padding: str) -> tuple[Size, Size]:
    """The padding that makes a result `stride` times as long, or for "VALID", the full length."""
    if padding == "VALID":
        return span - 1, max(span, stride) - 1
    total = span + stride - 2
    before = min(span - 1, (total + 1) // 2)
    return before, total - before


def conv_transpose(
    lhs: ArrayLike,
    rhs: ArrayLike,
    strides: Sequence[int],
    padding: Padding,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Layouts | None = None,
    transpose_kernel: bool = False,
    precision: PrecisionLike | None = None,
    preferred_element_type: DTypeLike | None = None,
) -> Array:
    """A convolution of `lhs` spread out by `strides`; the layouts default to "NHWC" and "HWIO".

    With `transpose_kernel`, it is the transpose of the strided convolution by the same kernel.
    """
    shapes = to_array(lhs).shape, to_array(rhs).shape
    rank = len(shapes[0]) - 2
    if dimension_numbers is None:
        features_last = (0, rank + 1, *range(1, rank + 1))
        dimension_numbers = features_last, (rank + 1, rank, *range(rank)), features_last
    numbers = conv_dimension_numbers(*shapes, dimension_numbers)
    outputs, inputs, *spatial = numbers.rhs_spec
    strides, dilation = _steps("strides", strides, rank), _steps("rhs_dilation", rhs_dilation, rank)
    if isinstance(padding, str):
        require_choice("conv_transpose", "padding", padding, ("SAME", "VALID"))
        spans = _spread(tuple(shapes[1][axis] for axis in spatial), dilation)
        padding = [_transposed_padding(*pair, padding) for pair in zip(spans, strides, strict=True)]
    if transpose_kernel:
        rhs = xp.swapaxes(xp.flip(rhs, spatial), outputs, inputs)
    geometry = (1,) * rank, padding, strides, dilation, numbers
    return conv_general_dilated(lhs, rhs, *geometry, 1, 1, precision, preferred_element_type)


def reduce_window(
    operand: ArrayLike,
    init_value: ArrayLike,
    computation: Callable[[Array, Array], Array],
    window_dimensions: Sequence[int],
    window_strides: Sequence[int] | None = None,
    padding: Padding = "VALID",
    base_dilation: Sequence[int] | None = None,
    window_dilation: Sequence[int] | None = None,
) -> Array:
    """Each window of an array, reduced: max pooling, for example, with `-inf` and `lax.max`.

    `computation` is elementwise, associative and commutative; `init_value` is its identity.
    """
    x, start = of_one_dtype("reduce_window", operand, init_value)
    window = _steps("window_dimensions", window_dimensions, x.ndim)
    strides = _steps("window_strides", window_strides, x.ndim)
    dilation = _steps("window_dilation", window_dilation, x.ndim)
    base = _steps("base_dilation", base_dilation, x.ndim)
    x = pad(x, start, _padding(padding, x.shape, _spread(window, dilation), strides, base))
    for axis, geometry in enumerate(zip(window, strides, dilation, strict=True)):
        x = functools.reduce(computation, _offsets(x, axis, *geometry))
    return computation(prims.broadcast_to(start, x.shape), x)
