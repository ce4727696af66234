"""Arrays made from nothing: constants, counters and uninitialised memory."""

from __future__ import annotations

from typing import Any

import numpy as np

from ferrule.core.array import Array
from ferrule.core.dims import Shape, Size
from ferrule.core.primitive import Builtin, Primitive
from ferrule.core.types import INDEX, ShapedArray
from ferrule.primitives.broadcasting import broadcast_in_dim, broadcast_to
from ferrule.primitives.elementwise import Constant, scalar

iota_p = Builtin("iota")
# `reserve(type=)` is room for values that are written before they are read. It is no `Builtin`, so
# that two are never merged. The CPU compiler leaves its memory untouched; elsewhere it is zeros.
reserve_p = Primitive("reserve")
reserve_p.def_abstract_eval(lambda *, type: type)
reserve_p.def_lowering(lambda *, type: zeros_like(type))


def full(shape: Shape, value: Constant, dtype: np.dtype[Any]) -> Array:
    return broadcast_to(scalar(value, dtype), shape)


def zeros_like(like: Array | ShapedArray) -> Array:
    return full(like.shape, 0, like.dtype)


def instantiate(tangent: Array | None, like: Array | ShapedArray) -> Array:
    """A tangent or cotangent as an array, None being zero."""
    return zeros_like(like) if tangent is None else tangent


def iota(shape: Shape, axis: int = 0) -> Array:
    """Each element's own position along `axis`."""
    return broadcast_in_dim(iota_p.bind(size=shape[axis]), shape, (axis,))


@iota_p.def_impl
def _iota(*, size: int) -> np.ndarray:
    return np.arange(size, dtype=INDEX)


@iota_p.def_abstract_eval
def _iota_type(*, size: Size) -> ShapedArray:
    return ShapedArray((size,), INDEX)
