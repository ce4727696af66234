"""The discrete Fourier transform over any axes, of complex or real signals.

`fft_p(x; axes, inverse, real_length, scaling)` divides by the number of points to the power
`scaling`: 0, 1/2 or 1. With a `real_length`, the signal is real and that long in the last of
`axes`, along which its spectrum holds only the frequencies that are not negative.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ferrule.core.array import Array
from ferrule.core.dims import Size
from ferrule.core.primitive import Builtin, Operands
from ferrule.core.types import Linear, ShapedArray, complex_dtype, real_dtype
from ferrule.primitives.arithmetic import div, mul, neg
from ferrule.primitives.broadcasting import broadcast_in_dim
from ferrule.primitives.checks import require_axes, require_kind
from ferrule.primitives.conversion import imag, make_complex
from ferrule.primitives.creation import iota
from ferrule.primitives.elementwise import real, scalar
from ferrule.primitives.logic import bitwise_or, eq, select
from ferrule.primitives.shapes import def_linear_jvp, past_batch
from ferrule.system.loading import load

fft_p = Builtin("fft")
def_linear_jvp(fft_p)

# SciPy's name for each scaling of a forward transform, and of an inverse one.
_NORMS = {0: ("backward", "forward"), 0.5: ("ortho", "ortho"), 1: ("forward", "backward")}


@fft_p.def_impl
def _fft(
    x: np.ndarray, *, axes: tuple[int, ...], inverse: bool, real_length: int | None, scaling: float
) -> np.ndarray:
    fft = load("scipy.fft")
    norm = _NORMS[scaling][inverse]
    if real_length is None:
        return (fft.ifftn if inverse else fft.fftn)(x, axes=axes, norm=norm)
    lengths = [*(x.shape[axis] for axis in axes[:-1]), real_length]
    return (fft.irfftn if inverse else fft.rfftn)(x, lengths, axes, norm)


@fft_p.def_abstract_eval
def _fft_type(
    x: ShapedArray, *, axes: Sequence[int], inverse: bool, real_length: Size | None, scaling: float
) -> ShapedArray:
    require_axes("fft", x, axes)
    require_kind("fft", x, "c" if inverse or real_length is None else "f")
    if real_length is None:
        return x
    shape = list(x.shape)
    shape[axes[-1]] = real_length if inverse else real_length // 2 + 1
    dtype = real_dtype(x.dtype) if inverse else complex_dtype(x.dtype)
    return ShapedArray(shape, dtype)


def _multiplicities(spectrum: Array, axis: int, length: Size) -> Array:
    """How many frequencies of the whole spectrum each entry stands for: itself, and its mirror."""
    frequency = iota((spectrum.shape[axis],))
    own_mirror = bitwise_or(eq(frequency, 0), eq(mul(frequency, 2), length))
    counts = select(own_mirror, scalar(1, real_dtype(spectrum.dtype)), 2)
    return broadcast_in_dim(counts, spectrum.shape, (axis,))


@fft_p.def_transpose
def _fft_transpose(cotangent: Array, x: Linear, *, inverse: bool, **params: Any) -> tuple[Array]:
    axis, length = params["axes"][-1], params["real_length"]
    if length is None:  # The matrix is symmetric.
        return (fft_p(cotangent, inverse=inverse, **params),)
    if inverse:
        spectrum = fft_p(cotangent, inverse=False, **params)
        return (_scaled_conjugate(spectrum, _multiplicities(spectrum, axis, length)),)
    halved = _scaled_conjugate(cotangent, div(1, _multiplicities(cotangent, axis, length)))
    return (fft_p(halved, inverse=True, **params),)


def _scaled_conjugate(z: Array, factors: Array) -> Array:
    return make_complex(mul(real(z), factors), mul(neg(imag(z)), factors))


@fft_p.def_batching
def _fft_batch(
    operands: Operands, batch_axes: Sequence[int], *, axes: Sequence[int], **params: Any
) -> tuple[Array, int]:
    return fft_p(operands[0], axes=past_batch(axes, batch_axes[0]), **params), batch_axes[0]
