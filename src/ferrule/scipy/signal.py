"""Convolutions and correlations of arrays, summed directly or through the FFT.

Each result is the middle of the full convolution: all of it ("full"), as much as the first array
has ("same"), or where one array covers the other ("valid").
"""

from __future__ import annotations

from collections.abc import Sequence

from ferrule import lax
from ferrule import numpy as xp
from ferrule import primitives as prims
from ferrule.core import dims
from ferrule.core.array import Array
from ferrule.core.dims import Shape, Size
from ferrule.core.types import INDEX
from ferrule.lax.products import PrecisionLike
from ferrule.numpy.arguments import (
    Axis,
    as_axes,
    check_precision,
    numpy_function,
    replaced,
    require_choice,
)
from ferrule.numpy.conversion import to_array
from ferrule.numpy.promotion import common_shape, promote, promote_inexact
from ferrule.primitives.checks import shape_error
from ferrule.primitives.linalg.stacks import conjugated
from ferrule.primitives.size_checks import requiring
from ferrule.typing import ArrayLike

__all__ = ["convolve", "convolve2d", "correlate", "correlate2d", "fftconvolve"]

_PAD_MODES = {"fill": "constant", "wrap": "wrap", "symm": "symmetric"}


def _operands(
    name: str, in1: ArrayLike, in2: ArrayLike, mode: str, precision: PrecisionLike = None
) -> list[Array]:
    require_choice(name, "mode", mode, ("full", "same", "valid"))
    check_precision(name, precision)
    x, y = promote(to_array(in1), to_array(in2))
    complaint = (
        f"{name} has arrays of shapes {x.shape} and {y.shape}. "
        "Give two with the same number of axes, and neither empty."
    )
    if x.ndim != y.ndim:
        raise shape_error(complaint)
    return [requiring(x, x.size - 1, complaint), requiring(y, y.size - 1, complaint)]


def _larger_first(name: str, x: Array, y: Array, axes: Sequence[int]) -> tuple[Array, Array]:
    """For "valid", the array that covers the other along `axes`, and then that other."""
    complaint = (
        f'{name} in the mode "valid" has shapes {x.shape} and {y.shape}. '
        "Make the first at least as large as the second along every axis."
    )
    if all(dims.upper_bound(x.shape[axis] - y.shape[axis]) <= 0 for axis in axes):
        x, y = y, x
    for axis in axes:
        x = requiring(x, x.shape[axis] - y.shape[axis], complaint)
    return x, y


def _middle(full: Array, shape: Shape) -> Array:
    starts = [(whole - kept) // 2 for whole, kept in zip(full.shape, shape, strict=True)]
    return prims.slice(full, starts, shape)


def _where_covered(x: Array, kernel: Array) -> Array:
    """The "valid" convolution, by direct sums."""
    return lax.conv(x[None, None], xp.flip(kernel)[None, None], [1] * x.ndim, "VALID")[0, 0]


def _margins(kernel: Array, mode: str) -> list[tuple[Size, Size]]:
    """The padding that makes a "valid" convolution a "full" or a "same" one."""
    return [(m - 1, m - 1) if mode == "full" else (m // 2, (m - 1) // 2) for m in kernel.shape]


def _directly(name: str, x: Array, y: Array, mode: str) -> Array:
    if x.dtype.kind == "b":
        return _directly(name, x.astype(INDEX), y.astype(INDEX), mode) != 0
    if x.ndim == 0:
        return x * y
    if x.ndim == 1:
        return _middle(xp.convolve(x, y), x.shape) if mode == "same" else xp.convolve(x, y, mode)
    if mode == "valid":
        return _where_covered(*_larger_first(name, x, y, range(x.ndim)))
    if mode == "full" and dims.upper_bound(x.size - y.size) < 0:
        x, y = y, x
    return _where_covered(xp.pad(x, _margins(y, mode)), y)


def _fast_length(size: Size, real: bool) -> Size:
    from scipy.fft import next_fast_len

    return next_fast_len(size, real) if isinstance(size, int) else size


def _by_fft(name: str, x: Array, y: Array, mode: str, axes: Sequence[int]) -> Array:
    # Along an axis where either has one element, a convolution is a broadcast.
    axes = [axis for axis in axes if 1 not in (x.shape[axis], y.shape[axis])]
    x, y = promote_inexact(*(_larger_first(name, x, y, axes) if mode == "valid" else (x, y)))
    if not axes:
        return _middle(x * y, x.shape) if mode == "same" else x * y
    full = valid = common_shape(
        *(tuple(1 if axis in axes else n for axis, n in enumerate(z.shape)) for z in (x, y))
    )
    for axis in axes:
        full = replaced(full, axis, x.shape[axis] + y.shape[axis] - 1)
        valid = replaced(valid, axis, x.shape[axis] - y.shape[axis] + 1)
    real = x.dtype.kind != "c"
    forward, back = (xp.fft.rfftn, xp.fft.irfftn) if real else (xp.fft.fftn, xp.fft.ifftn)
    lengths = [_fast_length(full[axis], real) for axis in axes]
    padded = back(forward(x, lengths, axes) * forward(y, lengths, axes), lengths, axes)
    shape = {"full": full, "same": x.shape, "valid": valid}[mode]
    return _middle(prims.slice(padded, [0] * x.ndim, full), shape)


def _convolution(name: str, x: Array, y: Array, mode: str, method: str) -> Array:
    require_choice(name, "method", method, ("auto", "direct", "fft"))
    if method != "fft":
        return _directly(name, x, y, mode)
    result = _by_fft(name, x, y, mode, range(x.ndim))
    return (result if x.dtype.kind in "fc" else xp.rint(result)).astype(x.dtype)


@numpy_function
def convolve(
    in1: ArrayLike,
    in2: ArrayLike,
    mode: str = "full",
    method: str = "auto",
    precision: PrecisionLike = None,
) -> Array:
    """The convolution over every axis. As in JAX, the `method` "auto" is "direct"."""
    x, y = _operands("convolve", in1, in2, mode, precision)
    return _convolution("convolve", x, y, mode, method)


@numpy_function
def correlate(
    in1: ArrayLike,
    in2: ArrayLike,
    mode: str = "full",
    method: str = "auto",
    precision: PrecisionLike = None,
) -> Array:
    """`convolve` with `in2` reversed and conjugated."""
    x, y = _operands("correlate", in1, in2, mode, precision)
    return _convolution("correlate", x, conjugated(xp.flip(y)), mode, method)


@numpy_function
def fftconvolve(in1: ArrayLike, in2: ArrayLike, mode: str = "full", axes: Axis = None) -> Array:
    """The convolution over `axes`, through the FFT and so in floats; the other axes broadcast."""
    x, y = _operands("fftconvolve", in1, in2, mode)
    return _by_fft("fftconvolve", x, y, mode, as_axes(axes, x.ndim))


def _in_the_plane(
    name: str, x: Array, y: Array, mode: str, boundary: str, fill: ArrayLike
) -> Array:
    require_choice(name, "boundary", boundary, list(_PAD_MODES))
    if x.ndim != 2:
        raise shape_error(
            f"{name} takes matrices, not shapes {x.shape} and {y.shape}. "
            f"Use vmap for a stack of them, or {name.removesuffix('2d')}()."
        )
    if mode != "valid" and boundary == "fill":
        x = xp.pad(x, _margins(y, mode), constant_values=fill)
    elif mode != "valid":
        x = xp.pad(x, _margins(y, mode), _PAD_MODES[boundary])
    return _directly(name, x, y, "valid")


@numpy_function
def convolve2d(
    in1: ArrayLike,
    in2: ArrayLike,
    mode: str = "full",
    boundary: str = "fill",
    fillvalue: ArrayLike = 0,
    precision: PrecisionLike = None,
) -> Array:
    """`convolve` of matrices. Beyond its edges `in1` is `fillvalue`, or is "wrap"ped or "symm"."""
    x, y = _operands("convolve2d", in1, in2, mode, precision)
    return _in_the_plane("convolve2d", x, y, mode, boundary, fillvalue)


@numpy_function
def correlate2d(
    in1: ArrayLike,
    in2: ArrayLike,
    mode: str = "full",
    boundary: str = "fill",
    fillvalue: ArrayLike = 0,
    precision: PrecisionLike = None,
) -> Array:
    """`correlate` of matrices, with the `boundary` of `convolve2d`."""
    x, y = _operands("correlate2d", in1, in2, mode, precision)
    # Reversing `x` and the result, and not `y`, centres an even kernel as SciPy's does.
    return xp.flip(
        _in_the_plane("correlate2d", xp.flip(x), conjugated(y), mode, boundary, fillvalue)
    )
