"""Which frequency each entry of a spectrum stands for."""

from __future__ import annotations

from numpy.typing import DTypeLike

from ferrule import primitives as prims
from ferrule.core.array import Array, ArrayLike
from ferrule.core.dims import Size, upper_bound
from ferrule.core.source import located
from ferrule.core.types import as_dtype
from ferrule.numpy.arguments import Axis, SizeLike, as_axes, as_length, numpy_function
from ferrule.numpy.conversion import cast, to_array
from ferrule.numpy.shapes import roll


def _count(n: SizeLike) -> Size:
    if upper_bound(count := as_length(n, "n")) < 1:
        raise ValueError(located(f"a signal of {n} points has no frequencies. Give n >= 1."))
    return count


def _in_cycles(steps: Array, n: Size, d: ArrayLike, dtype: DTypeLike | None) -> Array:
    if (dtype := as_dtype(dtype)).kind not in "fc":
        raise TypeError(located(f"frequencies are not of dtype {dtype}. Ask for a floating one."))
    return cast(steps / (to_array(d) * n), dtype)


@numpy_function
def fftfreq(
    n: SizeLike, d: ArrayLike = 1.0, *, dtype: DTypeLike | None = None, device: object = None
) -> Array:
    """The frequencies of `fft`, in cycles per unit, for `n` samples that lie `d` apart."""
    n = _count(n)
    steps = prims.iota((n,))
    return _in_cycles(
        prims.select(prims.lt(steps, (n + 1) // 2), steps, prims.sub(steps, n)), n, d, dtype
    )


@numpy_function
def rfftfreq(
    n: SizeLike, d: ArrayLike = 1.0, *, dtype: DTypeLike | None = None, device: object = None
) -> Array:
    """The frequencies of `rfft`, in cycles per unit, for `n` samples that lie `d` apart."""
    n = _count(n)
    return _in_cycles(prims.iota((n // 2 + 1,)), n, d, dtype)


def _rolled_halfway(x: ArrayLike, axes: Axis, direction: int) -> Array:
    x = to_array(x)
    for axis in as_axes(axes, x.ndim):
        x = roll(x, direction * (x.shape[axis] // 2), axis)
    return x


@numpy_function
def fftshift(x: ArrayLike, axes: Axis = None) -> Array:
    """A spectrum with its frequencies in rising order, and so with 0 in the middle."""
    return _rolled_halfway(x, axes, 1)


@numpy_function
def ifftshift(x: ArrayLike, axes: Axis = None) -> Array:
    """Undo `fftshift`."""
    return _rolled_halfway(x, axes, -1)
