"""Elementwise roots, exponentials, logarithms and trigonometry."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ferrule import ops
from ferrule.core.array import Array
from ferrule.numpy.arguments import numpy_function
from ferrule.numpy.arithmetic import imag, real
from ferrule.numpy.conversion import to_array
from ferrule.numpy.promotion import promote_inexact
from ferrule.numpy.ufuncs import binary, unary

sqrt = unary(np.sqrt, ops.sqrt)
cbrt = unary(np.cbrt, ops.cbrt)
hypot = binary(np.hypot, ops.hypot)

exp = unary(np.exp, ops.exp)
exp2 = unary(np.exp2, ops.exp2)
expm1 = unary(np.expm1, ops.expm1)
log = unary(np.log, ops.log)
log2 = unary(np.log2, ops.log2)
log10 = unary(np.log10, ops.log10)
log1p = unary(np.log1p, ops.log1p)
logaddexp = binary(np.logaddexp, ops.logaddexp)

sin = unary(np.sin, ops.sin)
cos = unary(np.cos, ops.cos)
tan = unary(np.tan, ops.tan)
arcsin = unary(np.arcsin, ops.asin)
arccos = unary(np.arccos, ops.acos)
arctan = unary(np.arctan, ops.atan)
arctan2 = binary(np.arctan2, ops.atan2)
deg2rad = unary(np.deg2rad, lambda x: ops.mul(x, math.pi / 180))
rad2deg = unary(np.rad2deg, lambda x: ops.mul(x, 180 / math.pi))

sinh = unary(np.sinh, ops.sinh)
cosh = unary(np.cosh, ops.cosh)
tanh = unary(np.tanh, ops.tanh)
arcsinh = unary(np.arcsinh, ops.asinh)
arccosh = unary(np.arccosh, ops.acosh)
arctanh = unary(np.arctanh, ops.atanh)


def _logaddexp2(x: Array, y: Array) -> Array:
    scale = math.log(2)
    return ops.div(ops.logaddexp(ops.mul(x, scale), ops.mul(y, scale)), scale)


logaddexp2 = binary(np.logaddexp2, _logaddexp2)


@numpy_function
def angle(z: Any, deg: bool = False) -> Array:
    """The angle from the positive real axis, in radians or degrees."""
    z = to_array(z)
    radians = arctan2(imag(z) if z.dtype.kind == "c" else 0, real(z))
    return rad2deg(radians) if deg else radians


@numpy_function
def sinc(x: Any) -> Array:
    """`sin(pi * x) / (pi * x)`, which is 1 at 0."""
    phase = ops.mul(*promote_inexact(x, math.pi))
    # The quotient's derivatives cancel badly near 0, where its series takes over.
    near = ops.lt(ops.absolute(phase), 0.5)
    far, small = ops.select(near, 1, phase), ops.select(near, phase, 0)
    square, series = ops.mul(small, small), ops.scalar(1, phase.dtype)
    for order in range(16, 0, -2):
        series = ops.sub(1, ops.mul(ops.mul(square, 1 / (order * (order + 1))), series))
    return ops.select(near, series, ops.div(ops.sin(far), far))
