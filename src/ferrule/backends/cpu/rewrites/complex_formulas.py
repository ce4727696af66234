"""What each operation on complex values becomes, in real operations on their two parts."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ferrule import primitives as prims
from ferrule.core.array import Array
from ferrule.core.primitive import Primitive
from ferrule.core.types import real_dtype
from ferrule.primitives.complex_functions import FUNCTIONS, Parts, product_of


def _convert(x: Array | Parts, *, new_dtype: np.dtype[Any]) -> Parts:
    parts = x if isinstance(x, Parts) else (x, prims.zeros_like(x))
    return Parts(*(prims.convert(part, real_dtype(new_dtype)) for part in parts))


def _complex(re: Array, im: Array) -> Parts:
    dtype, shape = np.promote_types(re.dtype, np.float32), re.shape or im.shape
    return Parts(*(prims.broadcast_to(prims.convert(part, dtype), shape) for part in (re, im)))


_WITH_A_FUNCTION = (
    *(prims.div, prims.integer_pow, prims.power, prims.sign, prims.sqrt, prims.exp, prims.expm1),
    *(prims.log, prims.log2, prims.log10, prims.log1p),
    *(prims.sin, prims.cos, prims.tan, prims.sinh, prims.cosh, prims.tanh),
)
FORMULAS: dict[Primitive, Callable[..., Array | Parts]] = {
    prims.real: lambda x: x.re,
    prims.imag: lambda x: x.im,
    prims.conj: lambda x: Parts(x.re, prims.neg(x.im)),
    prims.make_complex: _complex,
    prims.convert_element_type_p: _convert,
    prims.absolute: lambda x: prims.hypot(*x),
    prims.eq: lambda a, b: prims.bitwise_and(*map(prims.eq, a, b)),
    prims.ne: lambda a, b: prims.bitwise_or(*map(prims.ne, a, b)),
    prims.mul: functools.partial(product_of, prims.mul),
    prims.dot_general_p: functools.partial(product_of, prims.dot_general_p),
    **{p: FUNCTIONS[p.name] for p in _WITH_A_FUNCTION},
}
