"""Convolutions are contractions whose left operand is a view of windows, and so takes no memory."""

from __future__ import annotations

import numpy as np

from ferrule import primitives as prims
from ferrule.backends.convolution import Moves, as_products, by_parts
from ferrule.core.array import Array
from ferrule.core.dims import Shape
from ferrule.core.primitive import Builtin
from ferrule.core.types import ShapedArray
from ferrule.primitives.convolution import Sliding

# A `View`, which stays index arithmetic. It never leaves its operand.
windows_p = Builtin("windows")


@windows_p.def_abstract_eval
def _windows_type(x: ShapedArray, *, origin: Shape, moves: Moves) -> ShapedArray:
    return ShapedArray([length for length, _, _ in moves], x.dtype)


def lower_conv(x: Array, kernel: Array, **params: tuple[int, ...]) -> Array:
    """Parts are taken and float16 is widened first, as doing so to windows would copy them."""
    if x.dtype.kind == "c":
        return by_parts(x, kernel, Sliding(**params))
    working = np.dtype(np.float32) if x.dtype == np.float16 else x.dtype
    operands = prims.convert(x, working), prims.convert(kernel, working)
    return prims.convert(as_products(windows_p, *operands, Sliding(**params)), x.dtype)
