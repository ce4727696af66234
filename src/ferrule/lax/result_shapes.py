"""The shapes of windowed results, which libraries of layers ask for before any array exists."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ferrule import primitives as prims
from ferrule.core.array import Array
from ferrule.core.dims import Shape
from ferrule.lax.convolution import (
    Layouts,
    Padding,
    conv_general_dilated,
    conv_transpose,
    reduce_window,
)
from ferrule.numpy.arguments import ShapeLike, as_shape
from ferrule.transforms.inspection import ShapeDtypeStruct, eval_shape


def _result_shape(function: Callable[..., Array], operand: ShapeLike, *others: ShapeLike) -> Shape:
    """By tracing `function`, so that the two cannot disagree. The batch size may be -1, unknown."""
    shape = as_shape(operand)

    def traced(unknown: int) -> Shape:
        shapes = [[unknown if size == -1 else size for size in shape], *map(as_shape, others)]
        return eval_shape(function, *(ShapeDtypeStruct(each, float) for each in shapes)).shape

    if -1 not in shape:
        return traced(1)
    return tuple(a if a == b else -1 for a, b in zip(traced(1), traced(2), strict=True))


def conv_general_shape_tuple(
    lhs_shape: ShapeLike,
    rhs_shape: ShapeLike,
    window_strides: Sequence[int],
    padding: Padding,
    dimension_numbers: Layouts | None,
) -> Shape:
    """The shape of what `conv_general_dilated` gives."""
    geometry = window_strides, padding, None, None, dimension_numbers
    return _result_shape(lambda x, w: conv_general_dilated(x, w, *geometry), lhs_shape, rhs_shape)


def conv_transpose_shape_tuple(
    lhs_shape: ShapeLike,
    rhs_shape: ShapeLike,
    window_strides: Sequence[int],
    padding: Padding,
    dimension_numbers: Layouts | None,
) -> Shape:
    """The shape of what `conv_transpose` gives."""
    geometry = window_strides, padding, None, dimension_numbers
    return _result_shape(lambda x, w: conv_transpose(x, w, *geometry), lhs_shape, rhs_shape)


def reduce_window_shape_tuple(
    operand_shape: ShapeLike,
    window_dimensions: Sequence[int],
    window_strides: Sequence[int],
    padding: Padding,
    base_dilation: Sequence[int] | None = None,
    window_dilation: Sequence[int] | None = None,
) -> Shape:
    """The shape of what `reduce_window` gives."""
    geometry = window_strides, padding, base_dilation, window_dilation
    return _result_shape(
        lambda x: reduce_window(x, 0.0, prims.add, window_dimensions, *geometry), operand_shape
    )
