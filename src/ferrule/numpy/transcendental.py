"""Elementwise roots, exponentials, logarithms and trigonometry."""

from __future__ import annotations

import math

import numpy as np

from ferrule import primitives as prims
from ferrule.core.array import Array, ArrayLike
from ferrule.numpy.arguments import numpy_function
from ferrule.numpy.arithmetic import imag, real
from ferrule.numpy.conversion import to_array
from ferrule.numpy.promotion import promote_inexact
from ferrule.numpy.ufuncs import binary, unary

sqrt = unary(np.sqrt, prims.sqrt)
cbrt = unary(np.cbrt, prims.cbrt)
hypot = binary(np.hypot, prims.hypot)

exp = unary(np.exp, prims.exp)
exp2 = unary(np.exp2, prims.exp2)
expm1 = unary(np.expm1, prims.expm1)
log = unary(np.log, prims.log)
log2 = unary(np.log2, prims.log2)
log10 = unary(np.log10, prims.log10)
log1p = unary(np.log1p, prims.log1p)
logaddexp = binary(np.logaddexp, prims.logaddexp)

sin = unary(np.sin, prims.sin)
cos = unary(np.cos, prims.cos)
tan = unary(np.tan, prims.tan)
arcsin = unary(np.arcsin, prims.asin)
arccos = unary(np.arccos, prims.acos)
arctan = unary(np.arctan, prims.atan)
arctan2 = binary(np.arctan2, prims.atan2)
deg2rad = unary(np.deg2rad, lambda x: prims.mul(x, math.pi / 180))
rad2deg = unary(np.rad2deg, lambda x: prims.mul(x, 180 / math.pi))

sinh = unary(np.sinh, prims.sinh)
cosh = unary(np.cosh, prims.cosh)
tanh = unary(np.tanh, prims.tanh)
arcsinh = unary(np.arcsinh, prims.asinh)
arccosh = unary(np.arccosh, prims.acosh)
arctanh = unary(np.arctanh, prims.atanh)


def _logaddexp2(x: Array, y: Array) -> Array:
    scale = math.log(2)
    return prims.div(prims.logaddexp(prims.mul(x, scale), prims.mul(y, scale)), scale)


logaddexp2 = binary(np.logaddexp2, _logaddexp2)


@numpy_function
def angle(z: ArrayLike, deg: bool = False) -> Array:
    """The angle from the positive real axis, in radians or degrees."""
    z = to_array(z)
    radians = arctan2(imag(z) if z.dtype.kind == "c" else 0, real(z))
    return rad2deg(radians) if deg else radians


@numpy_function
def sinc(x: ArrayLike) -> Array:
    """`sin(pi * x) / (pi * x)`, which is 1 at 0."""
    phase = prims.mul(*promote_inexact(x, math.pi))
    # The quotient's derivatives cancel badly near 0, where its series takes over.
    near = prims.lt(prims.absolute(phase), 0.5)
    far, small = prims.select(near, 1, phase), prims.select(near, phase, 0)
    square, series = prims.mul(small, small), prims.scalar(1, phase.dtype)
    for order in range(16, 0, -2):
        series = prims.sub(1, prims.mul(prims.mul(square, 1 / (order * (order + 1))), series))
    return prims.select(near, series, prims.div(prims.sin(far), far))
