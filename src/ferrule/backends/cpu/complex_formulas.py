"""What each operation on complex values becomes, in real operations on their two parts."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ferrule import ops
from ferrule.core.array import Array
from ferrule.core.primitive import Primitive
from ferrule.core.types import real_dtype
from ferrule.ops.complex_functions import FUNCTIONS, Parts, product_of


class Unpacked(Parts):
    """Parts that are also to be had side by side, in the last axis of `packed`."""

    packed: Array


def unpacked(packed: Array) -> Unpacked:
    shape = packed.shape[:-1]
    parts = Unpacked(
        *(ops.reshape(ops.slice_axis(packed, len(shape), n, 1), shape) for n in (0, 1))
    )
    parts.packed = packed
    return parts


def _convert(x: Array | Parts, *, new_dtype: np.dtype[Any]) -> Parts:
    parts = x if isinstance(x, Parts) else (x, ops.zeros_like(x))
    return Parts(*(ops.convert(part, real_dtype(new_dtype)) for part in parts))


def _complex(re: Array, im: Array) -> Parts:
    dtype, shape = np.promote_types(re.dtype, np.float32), re.shape or im.shape
    return Parts(*(ops.broadcast_to(ops.convert(part, dtype), shape) for part in (re, im)))


_WITH_A_FUNCTION = (
    *(ops.div, ops.integer_pow, ops.power, ops.sign, ops.sqrt, ops.exp, ops.expm1),
    *(ops.log, ops.log2, ops.log10, ops.log1p),
    *(ops.sin, ops.cos, ops.tan, ops.sinh, ops.cosh, ops.tanh),
)
FORMULAS: dict[Primitive, Callable[..., Array | Parts]] = {
    ops.real: lambda x: x.re,
    ops.imag: lambda x: x.im,
    ops.conj: lambda x: Parts(x.re, ops.neg(x.im)),
    ops.make_complex: _complex,
    ops.convert_element_type_p: _convert,
    ops.absolute: lambda x: ops.hypot(*x),
    ops.eq: lambda a, b: ops.bitwise_and(*map(ops.eq, a, b)),
    ops.ne: lambda a, b: ops.bitwise_or(*map(ops.ne, a, b)),
    ops.mul: functools.partial(product_of, ops.mul),
    ops.dot_general_p: functools.partial(product_of, ops.dot_general_p),
    **{p: FUNCTIONS[p.name] for p in _WITH_A_FUNCTION},
}
