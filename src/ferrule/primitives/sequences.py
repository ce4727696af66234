"""Operations along one axis that keep the shape: running sums and products, and sorting."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ferrule.core.array import Array
from ferrule.core.dims import maximum
from ferrule.core.primitive import Axes, Builtin, Operands, Tangents
from ferrule.core.types import INDEX, Linear, ShapedArray
from ferrule.primitives.arithmetic import mul
from ferrule.primitives.broadcasting import batch_at, batch_size
from ferrule.primitives.checks import ANY, NUMBER, require_axes, require_kind
from ferrule.primitives.creation import full, instantiate
from ferrule.primitives.elementwise import add_any, not_linear
from ferrule.primitives.shapes import def_linear_jvp
from ferrule.primitives.windows import slice_axis, update_slice


def along_axis_primitive(name: str, kinds: str, dtype: np.dtype[Any] | None = None) -> Builtin:
    primitive = Builtin(name)

    @primitive.def_abstract_eval
    def result_type(x: ShapedArray, *, axis: int, **params: Any) -> ShapedArray:
        require_kind(name, x, kinds)
        require_axes(name, x, [axis])
        return x if dtype is None else ShapedArray(x.shape, dtype)

    @primitive.def_batching
    def batch(
        operands: Operands, axes: Sequence[int], *, axis: int, **params: Any
    ) -> tuple[Array, int]:
        return primitive(*operands, axis=axis + (axes[0] <= axis), **params), axes[0]

    return primitive


def _running(name: str, ufunc: np.ufunc) -> Builtin:
    primitive = along_axis_primitive(name, NUMBER)

    @primitive.def_impl
    def impl(x: np.ndarray, *, axis: int, reverse: bool) -> np.ndarray:
        flipped = (axis,) if reverse else ()
        return np.flip(ufunc.accumulate(np.flip(x, flipped), axis, x.dtype), flipped)

    return primitive


cumsum_p = _running("cumsum", np.add)
cumprod_p = _running("cumprod", np.multiply)
def_linear_jvp(cumsum_p)


def cumsum(x: Array, axis: int, reverse: bool = False) -> Array:
    return cumsum_p(x, axis=axis, reverse=reverse)


def cumprod(x: Array, axis: int, reverse: bool = False) -> Array:
    return cumprod_p(x, axis=axis, reverse=reverse)


def shifted(x: Array, axis: int, distance: int, reverse: bool, fill: int) -> Array:
    """`x` moved towards the end of `axis`, or its start if `reverse`, with `fill` moved in."""
    length = x.shape[axis]
    size = maximum(length - distance, 0)
    source, target = (length - size, 0) if reverse else (0, length - size)
    starts = [target if a == axis else 0 for a in range(x.ndim)]
    kept = slice_axis(x, axis, source, size)
    return update_slice(full(x.shape, fill, x.dtype), kept, starts)


@cumsum_p.def_transpose
def _cumsum_transpose(cotangent: Array, x: Linear, *, axis: int, reverse: bool) -> tuple[Array]:
    return (cumsum(cotangent, axis, not reverse),)


@cumprod_p.def_jvp
def _cumprod_jvp(
    primals: Operands, tangents: Operands, *, axis: int, reverse: bool
) -> tuple[Array, Array]:
    # The product rule, step by step: it never divides, so zeros are safe.
    (x,), (tangent,) = primals, tangents
    out = cumprod(x, axis, reverse)
    terms = mul(tangent, shifted(out, axis, 1, reverse, fill=1))
    return out, recurrence_p(x, terms, axis=axis, reverse=reverse)


# --- recurrence(a, b): y[0] = b[0], and y[k] = a[k] * y[k - 1] + b[k]. Its lowering is a loop, so
# it is given in a higher layer.

recurrence_p = Builtin("recurrence")
recurrence_p.def_abstract_eval(lambda a, b, **params: b)


@recurrence_p.def_impl
def _recurrence(a: np.ndarray, b: np.ndarray, *, axis: int, reverse: bool) -> np.ndarray:
    flipped = (axis,) if reverse else ()
    span, y = (np.moveaxis(np.flip(x, flipped), axis, 0).copy() for x in (a, b))
    distance = 1
    while distance < len(y):  # spans that double in length take few passes
        y[distance:] += span[distance:] * y[:-distance]
        span[distance:] *= span[:-distance]
        distance *= 2
    return np.flip(np.moveaxis(y, 0, axis), flipped)


def _recurrence_jvp(
    primals: Operands, tangents: Tangents, *, axis: int, reverse: bool
) -> tuple[Array, Array]:
    out = recurrence_p(*primals, axis=axis, reverse=reverse)
    terms = instantiate(tangents[1], out)
    if tangents[0] is not None:
        terms = add_any(terms, mul(tangents[0], shifted(out, axis, 1, reverse, fill=0)))
    return out, recurrence_p(primals[0], terms, axis=axis, reverse=reverse)


recurrence_p.def_jvp(_recurrence_jvp, symbolic_zeros=True)


@recurrence_p.def_transpose(linear=(1,))
def _recurrence_transpose(
    cotangent: Array, a: Array | Linear, b: Linear, *, axis: int, reverse: bool
) -> tuple[None, Array]:
    if isinstance(a, Linear):
        raise not_linear("cumprod")
    following = shifted(a, axis, 1, not reverse, fill=0)
    return None, recurrence_p(following, cotangent, axis=axis, reverse=not reverse)


@recurrence_p.def_batching
def _recurrence_batch(
    operands: Operands, axes: Axes, *, axis: int, reverse: bool
) -> tuple[Array, int]:
    size = batch_size(operands, axes)
    a, b = (batch_at(x, each, size) for x, each in zip(operands, axes, strict=True))
    return recurrence_p(a, b, axis=axis + 1, reverse=reverse), 0


# The order that sorts along `axis`: stable, with NaN last.
argsort_p = along_axis_primitive("argsort", ANY, INDEX)
argsort_p.def_impl(lambda x, *, axis: np.argsort(x, axis, stable=True).astype(INDEX, copy=False))
argsort_p.def_jvp(lambda x, t, *, axis: (argsort_p(*x, axis=axis), None), symbolic_zeros=True)
