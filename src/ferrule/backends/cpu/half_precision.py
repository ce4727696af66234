"""Arithmetic on float16. As in NumPy, it is done in float32 and each result is rounded once."""

from __future__ import annotations

import numpy as np

from ferrule import ops
from ferrule.backends.cpu.native.operations import supports
from ferrule.core.array import Array
from ferrule.core.primitive import Operands, Params, Primitive

_HALF, _SINGLE = np.dtype(np.float16), np.dtype(np.float32)
_ALSO_WIDENED = (
    *(ops.add_any, ops.integer_pow, ops.dot_general_p),
    *(ops.reduce_sum_p, ops.reduce_prod_p, ops.reduce_max_p, ops.reduce_min_p),
)


def in_single_precision(primitive: Primitive, operands: Operands, params: Params) -> Array | None:
    """The operation's result, or None if it is no arithmetic on float16."""
    if not operands or operands[0].dtype != _HALF or not _is_arithmetic(primitive):
        return None
    result = primitive(*(ops.convert(x, _SINGLE) for x in operands), **params)
    return ops.convert(result, _HALF) if result.dtype == _SINGLE else result


def _is_arithmetic(primitive: Primitive) -> bool:
    if not isinstance(primitive, ops.Elementwise) or primitive in _ALSO_WIDENED:
        return primitive in _ALSO_WIDENED
    name = primitive.name
    # The next float32 would round back to where it started.
    return name != "nextafter" and supports(name, _SINGLE) and not supports(name, _HALF)
