"""Arithmetic on float16. As in NumPy, it is done in float32 and each result is rounded once."""

from __future__ import annotations

from typing import Any

import numpy as np

from ferrule import primitives as prims
from ferrule.backends.cpu.math.operations import supports
from ferrule.core.array import Array
from ferrule.core.primitive import Operands, Params, Primitive

_HALF, _SINGLE = np.dtype(np.float16), np.dtype(np.float32)
_ALSO_WIDENED = (
    *(prims.add_any, prims.integer_pow, prims.dot_general_p),
    *(prims.reduce_sum_p, prims.reduce_prod_p, prims.reduce_max_p, prims.reduce_min_p),
)


def in_single_precision(primitive: Primitive, operands: Operands, params: Params) -> Array | None:
    """The operation's result, or None if it is no arithmetic on float16."""
    if not operands or operands[0].dtype != _HALF:
        return None
    if primitive is prims.update_slice_p and params["combine"] == "add":
        return _added_to_window(*operands, starts=params["starts"], strides=params["strides"])
    if primitive is prims.scatter_p and params["combine"] != "set":
        widened = (prims.convert(x, _SINGLE) for x in operands[:2])
        return prims.convert(primitive(*widened, *operands[2:], **params), _HALF)
    if not _is_arithmetic(primitive):
        return None
    result = primitive(*(prims.convert(x, _SINGLE) for x in operands), **params)
    return prims.convert(result, _HALF) if result.dtype == _SINGLE else result


def _added_to_window(x: Array, update: Array, *traced: Array, **window: Any) -> Array:
    """Only the window is widened, so that the update can still be in place."""
    old = prims.slice_p(x, *traced, sizes=update.shape, **window)
    return prims.update_slice_p(x, prims.add(old, update), *traced, combine="set", **window)


def _is_arithmetic(primitive: Primitive) -> bool:
    if primitive in _ALSO_WIDENED:
        return True
    if not isinstance(primitive, prims.Elementwise):
        return False
    name = primitive.name
    # The next float32 would round back to where it started.
    return name != "nextafter" and supports(name, _SINGLE) and not supports(name, _HALF)
