"""Arrays made from nothing: constants, counters and the value of a symbolic size."""

from __future__ import annotations

from typing import Any

import numpy as np

from ferrule import primitives as prims
from ferrule.core import dims, hooks
from ferrule.core.array import Array, HostArray, with_weak
from ferrule.core.dims import Dim, Shape, Size
from ferrule.core.errors import ShapeError
from ferrule.core.primitive import Builtin, Primitive
from ferrule.core.source import located
from ferrule.core.types import INDEX, ShapedArray, is_inexact

iota_p = Builtin("iota")
dimension_p = Builtin("dimension")
# `reserve(type=)` is room for values that are written before they are read. It is no `Builtin`, so
# that two are never merged. The CPU compiler leaves its memory untouched; elsewhere it is zeros.
reserve_p = Primitive("reserve")
reserve_p.def_abstract_eval(lambda *, type: type)
reserve_p.def_lowering(lambda *, type: zeros_like(type))


def scalar(value: Any, dtype: np.dtype[Any]) -> Array:
    """A Python number or a symbolic size as a strong scalar."""
    if isinstance(value, Dim):
        return prims.convert(dimension_p.bind(size=value), dtype)
    with np.errstate(over="ignore"):
        return HostArray(np.array(value, dtype))


def full(shape: Shape, value: Any, dtype: np.dtype[Any]) -> Array:
    return prims.broadcast_to(scalar(value, dtype), shape)


def zeros_like(like: Array | ShapedArray) -> Array:
    return full(like.shape, 0, like.dtype)


def instantiate(tangent: Array | None, like: Array | ShapedArray) -> Array:
    """A tangent or cotangent as an array, None being zero."""
    return zeros_like(like) if tangent is None else tangent


def iota(shape: Shape, axis: int = 0) -> Array:
    """Each element's own position along `axis`."""
    return prims.broadcast_in_dim(iota_p.bind(size=shape[axis]), shape, (axis,))


def requiring(x: Array, slack: Size, complaint: str) -> Array:
    """`x`, provided that `slack` is not negative; otherwise the `complaint` is raised.

    A symbolic `slack` is checked before a compiled function starts, if it makes any use of `x`.
    """
    if dims.lower_bound(slack) >= 0:
        return x
    if dims.upper_bound(slack) < 0:
        raise ShapeError(located(complaint))
    zero = dimension_p.bind(size=dims.condition(slack, located(complaint)))
    if is_inexact(x.dtype):
        return prims.select(prims.eq(zero, 0), x, np.nan)
    return prims.bitwise_xor(x, prims.convert(zero, x.dtype))


@iota_p.def_impl
def _iota(*, size: int) -> np.ndarray:
    return np.arange(size, dtype=INDEX)


@iota_p.def_abstract_eval
def _iota_type(*, size: Size) -> ShapedArray:
    return ShapedArray((size,), INDEX)


@dimension_p.def_impl
def _dimension(*, size: int) -> np.ndarray:
    return np.array(size, INDEX)


@dimension_p.def_abstract_eval
def _dimension_type(*, size: Size) -> ShapedArray:
    return ShapedArray((), INDEX)


hooks.dimension_as_array = lambda size: with_weak(dimension_p.bind(size=size), True)
