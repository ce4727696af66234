"""Convolutions, as the primitive `conv` in any layout; and pooling, which is made of slices."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from numpy.typing import DTypeLike

from ferrule import numpy as xp
from ferrule import primitives as prims
from ferrule.core import dims
from ferrule.core.array import Array, ArrayLike
from ferrule.core.dims import Shape, Size
from ferrule.core.source import located
from ferrule.lax.arranging import pad
from ferrule.lax.elementwise import of_one_dtype
from ferrule.lax.products import PrecisionLike, factors
from ferrule.numpy.arguments import (
    SizeLike,
    as_integer,
    as_shape,
    as_tuple,
    check_precision,
    replaced,
    require_choice,
)
from ferrule.numpy.conversion import to_array
from ferrule.primitives.checks import shape_error
from ferrule.primitives.convolution import Sliding

# "VALID", "SAME" or "SAME_LOWER"; or `(before, after)` for each spatial axis.
Padding: TypeAlias = str | Sequence[Sequence[SizeLike]]
# Of the input, the kernel and the result: strings like "NHWC", or `ConvDimensionNumbers`.
Layouts: TypeAlias = Sequence[str] | Sequence[Sequence[int]]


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
    level = check_precision("a convolution", precision)
    x, kernel = factors("a convolution", lhs, rhs, preferred_element_type)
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
    (_, _, *space), (outputs, _, *window) = (
        [array.shape[axis] for axis in spec]
        for array, spec in zip((x, kernel), numbers[:2], strict=True)
    )
    spans = _spread(tuple(window), kernel_dilation)
    pads = _padding(padding, tuple(space), spans, strides, x_dilation)
    padded = (
        n + b + a for n, (b, a, _) in zip(_spread(tuple(space), x_dilation), pads, strict=True)
    )
    places = tuple(map(_count, padded, window, strides, kernel_dilation))
    sliding = Sliding(places, strides, kernel_dilation, x_dilation, tuple(p[0] for p in pads))
    x, kernel = _in_groups(x, kernel, numbers, feature_group_count, batch_group_count)
    result = prims.reshape(prims.conv(x, kernel, sliding, level), (x.shape[0], *places, outputs))
    batch, feature, *spatial = numbers.out_spec
    result = xp.moveaxis(result, range(rank + 2), (batch, *spatial, feature))
    return result if preferred_element_type is None else result.astype(preferred_element_type)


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
    """`x` as (batch, *space, group, in), and the kernel as (*window, in, group, out)."""
    (batch, feature, *space), (outputs, inputs, *window) = numbers[:2]
    x = prims.transpose(x, (batch, *space, feature))
    kernel, groups = prims.transpose(kernel, (*window, inputs, outputs)), of_features * of_batch
    if of_batch > 1:
        x = xp.moveaxis(prims.reshape(x, (groups, x.shape[0] // groups, *x.shape[1:])), 0, -2)
    else:
        x = prims.reshape(x, (*x.shape[:-1], groups, kernel.shape[-2]))
    return x, prims.reshape(kernel, (*kernel.shape[:-1], groups, kernel.shape[-1] // groups))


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
