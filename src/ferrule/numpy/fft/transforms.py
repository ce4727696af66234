"""The transforms. Each crops or pads with zeros to the lengths `n` or `s`, and keeps precision.

`norm` says which direction divides by the number of points: "backward" (the default), "forward",
or "ortho" for its root in both.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from ferrule import primitives as prims
from ferrule.core import dims
from ferrule.core.array import Array, ArrayLike
from ferrule.core.dims import Size, upper_bound
from ferrule.core.source import located
from ferrule.numpy.arguments import (
    Axis,
    SizeLike,
    as_axis,
    as_length,
    as_tuple,
    numpy_function,
    replaced,
    require_choice,
)
from ferrule.numpy.conversion import cast, to_array
from ferrule.numpy.promotion import inexact_dtype
from ferrule.primitives.fourier import fft_p
from ferrule.primitives.linalg.stacks import conjugated
from ferrule.primitives.size_checks import requiring

Lengths: TypeAlias = SizeLike | Sequence[SizeLike | None] | None

_FORWARD_SCALINGS = {None: 0, "backward": 0, "ortho": 0.5, "forward": 1}


def _with_length(x: Array, axis: int, length: Size) -> Array:
    kept = prims.slice_axis(x, axis, 0, dims.minimum(length, x.shape[axis]))
    if kept.shape[axis] == length:
        return kept
    zeros = prims.full(replaced(x.shape, axis, length), 0, x.dtype)
    return prims.update_slice(zeros, kept, [0] * x.ndim)


def _axes_and_lengths(
    name: str, x: Array, s: Lengths, axes: Axis, from_half: bool
) -> list[tuple[int, Size]]:
    if axes is None:
        axes = range(-(x.ndim if s is None else len(as_tuple(s))), 0)
    chosen = [as_axis(axis, x.ndim) for axis in as_tuple(axes)]
    given = [None] * len(chosen) if s is None else as_tuple(s)
    if len(given) != len(chosen):
        raise ValueError(
            located(f"{name} has {len(given)} lengths for {len(chosen)} axes. Give one for each.")
        )
    pairs = []
    for position, (axis, wanted) in enumerate(zip(chosen, given, strict=True), 1):
        length = x.shape[axis]
        if wanted is None:
            length = 2 * (length - 1) if from_half and position == len(chosen) else length
        elif (wanted := as_length(wanted, "a length")) != -1 or not name.endswith(("n", "2")):
            length = wanted
        if upper_bound(length) < 1:
            raise ValueError(
                located(
                    f"{name} cannot transform {length} points along axis {axis} of shape "
                    f"{x.shape}. Give a length of at least 1."
                )
            )
        pairs.append((axis, length))
    return pairs


def _transform(
    name: str,
    a: ArrayLike,
    s: Lengths,
    axes: Axis,
    norm: str | None,
    inverse: bool = False,
    real: bool = False,
    hermitian: bool = False,
) -> Array:
    """With `hermitian`, it is the spectrum that is real, so the directions swap their scalings."""
    require_choice(name, "norm", norm, list(_FORWARD_SCALINGS))
    scaling = 1 - _FORWARD_SCALINGS[norm] if inverse != hermitian else _FORWARD_SCALINGS[norm]
    x, from_real = to_array(a), real and not inverse
    if from_real and x.dtype.kind == "c":
        raise TypeError(
            located(f"{name} takes real values, not {x.dtype}. Use fft(), or pass the real part.")
        )
    x = cast(x, np.promote_types(inexact_dtype(x.dtype), np.float32 if from_real else np.complex64))
    pairs = _axes_and_lengths(name, x, s, axes, real and inverse)
    if real and not pairs:
        raise ValueError(located(f"{name} has no axis to transform. Name at least one."))

    def over(x: Array, pairs: list[tuple[int, Size]], real: bool) -> Array:
        last, real_length = pairs[-1]
        for axis, length in pairs:
            x = requiring(x, length - 1, f"{name} has {length} points, and needs at least 1.")
            halved = real and inverse and axis == last
            x = _with_length(x, axis, length // 2 + 1 if halved else length)
        return fft_p(
            x,
            axes=tuple(axis for axis, _ in pairs),
            inverse=inverse,
            real_length=real_length if real else None,
            scaling=scaling,
        )

    if pairs and len(dict(pairs)) == len(pairs):
        return over(x, pairs, real)
    # An axis that is named again is transformed again, in NumPy's order.
    numbered = list(enumerate(pairs, 1))
    for position, pair in numbered if real and inverse else reversed(numbered):
        x = over(x, [pair], real and position == len(pairs))
    return x


@numpy_function
def fft(
    a: ArrayLike,
    n: SizeLike | None = None,
    axis: int = -1,
    norm: str | None = None,
    out: None = None,
) -> Array:
    """The discrete Fourier transform along one axis."""
    return _transform("fft", a, [n], [axis], norm)


@numpy_function
def ifft(
    a: ArrayLike,
    n: SizeLike | None = None,
    axis: int = -1,
    norm: str | None = None,
    out: None = None,
) -> Array:
    """The inverse of `fft`."""
    return _transform("ifft", a, [n], [axis], norm, inverse=True)


@numpy_function
def rfft(
    a: ArrayLike,
    n: SizeLike | None = None,
    axis: int = -1,
    norm: str | None = None,
    out: None = None,
) -> Array:
    """The transform of a real signal, at the `n // 2 + 1` frequencies that are not negative."""
    return _transform("rfft", a, [n], [axis], norm, real=True)


@numpy_function
def irfft(
    a: ArrayLike,
    n: SizeLike | None = None,
    axis: int = -1,
    norm: str | None = None,
    out: None = None,
) -> Array:
    """The inverse of `rfft`. The result has `n` points, an even number unless it is given."""
    return _transform("irfft", a, [n], [axis], norm, inverse=True, real=True)


@numpy_function
def fft2(
    a: ArrayLike,
    s: Lengths = None,
    axes: Axis = (-2, -1),
    norm: str | None = None,
    out: None = None,
) -> Array:
    """`fft` along two axes."""
    return _transform("fft2", a, s, axes, norm)


@numpy_function
def ifft2(
    a: ArrayLike,
    s: Lengths = None,
    axes: Axis = (-2, -1),
    norm: str | None = None,
    out: None = None,
) -> Array:
    """The inverse of `fft2`."""
    return _transform("ifft2", a, s, axes, norm, inverse=True)


@numpy_function
def rfft2(
    a: ArrayLike,
    s: Lengths = None,
    axes: Axis = (-2, -1),
    norm: str | None = None,
    out: None = None,
) -> Array:
    """`rfftn` along two axes."""
    return _transform("rfft2", a, s, axes, norm, real=True)


@numpy_function
def irfft2(
    a: ArrayLike,
    s: Lengths = None,
    axes: Axis = (-2, -1),
    norm: str | None = None,
    out: None = None,
) -> Array:
    """The inverse of `rfft2`."""
    return _transform("irfft2", a, s, axes, norm, inverse=True, real=True)


@numpy_function
def fftn(
    a: ArrayLike, s: Lengths = None, axes: Axis = None, norm: str | None = None, out: None = None
) -> Array:
    """`fft` along several axes: all of them, or the last `len(s)`."""
    return _transform("fftn", a, s, axes, norm)


@numpy_function
def ifftn(
    a: ArrayLike, s: Lengths = None, axes: Axis = None, norm: str | None = None, out: None = None
) -> Array:
    """The inverse of `fftn`."""
    return _transform("ifftn", a, s, axes, norm, inverse=True)


@numpy_function
def rfftn(
    a: ArrayLike, s: Lengths = None, axes: Axis = None, norm: str | None = None, out: None = None
) -> Array:
    """`rfft` along the last of `axes`, and `fft` along the others."""
    return _transform("rfftn", a, s, axes, norm, real=True)


@numpy_function
def irfftn(
    a: ArrayLike, s: Lengths = None, axes: Axis = None, norm: str | None = None, out: None = None
) -> Array:
    """The inverse of `rfftn`."""
    return _transform("irfftn", a, s, axes, norm, inverse=True, real=True)


@numpy_function
def hfft(
    a: ArrayLike,
    n: SizeLike | None = None,
    axis: int = -1,
    norm: str | None = None,
    out: None = None,
) -> Array:
    """The real spectrum of a signal with Hermitian symmetry, given its first half."""
    x = conjugated(to_array(a))
    return _transform("hfft", x, [n], [axis], norm, inverse=True, real=True, hermitian=True)


@numpy_function
def ihfft(
    a: ArrayLike,
    n: SizeLike | None = None,
    axis: int = -1,
    norm: str | None = None,
    out: None = None,
) -> Array:
    """The inverse of `hfft`."""
    return prims.conj(_transform("ihfft", a, [n], [axis], norm, real=True, hermitian=True))
