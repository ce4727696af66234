"""Operations along axes: reductions, running totals, products, sorting and Fourier transforms."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ferrule import primitives as prims
from ferrule.backends.convolution import as_products, by_parts, gathered
from ferrule.backends.xla import syntax
from ferrule.backends.xla.builder import current_builder, operation, scalar_region
from ferrule.backends.xla.lowerings.arithmetic import (
    FLOAT32,
    Rule,
    direct,
    may_lose_nan,
    rank_of,
    widening_halves,
)
from ferrule.core import dims
from ferrule.core.array import Array
from ferrule.core.dims import Size
from ferrule.core.primitive import Builtin
from ferrule.core.types import INDEX, ShapedArray, real_dtype
from ferrule.primitives.convolution import Sliding
from ferrule.primitives.products import DimensionNumbers, Rounding
from ferrule.primitives.shapes import inverse_permutation


def _start(combine: prims.Elementwise, x: Array) -> Array:
    return prims.scalar(prims.identity(combine.name, x.dtype), x.dtype)


def _reduce(
    combine: prims.Elementwise, x: Array, *, axes: Sequence[int], body: Rule | None = None
) -> Array:
    kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
    return operation(
        "reduce",
        [x, _start(combine, x)],
        ShapedArray(kept, x.dtype),
        scalar_region([x.dtype] * 2, body or combine),
        dimensions=syntax.integers(axes),
    )


# From this size, two passes by XLA's vector code beat one that takes care of NaN at each step.
_LEAST_FOR_TWO_PASSES = 4096


def _extreme(combine: prims.Elementwise, x: Array, *, axes: Sequence[int]) -> Array:
    if not may_lose_nan(x) or dims.upper_bound(x.size) < _LEAST_FOR_TWO_PASSES:
        return _reduce(combine, x, axes=axes)
    plain = _reduce(combine, x, axes=axes, body=direct(f"{combine.name}imum"))
    return prims.select(prims.reduce_max(x != x, axes), np.nan, plain)


# `extremes(a, b)` gives the least of the integers `a` and the greatest of `b`. XLA makes one loop
# of it, which on its CPU device compiles and runs several times faster than two reductions.
extremes_p = Builtin("extremes", multiple_results=True)
extremes_p.def_abstract_eval(lambda a, b: [ShapedArray((), a.dtype)] * 2)


def _extremes(a: Array, b: Array) -> Sequence[Array]:
    builder, scalar = current_builder(), ShapedArray((), a.dtype)
    body = builder.region(
        [scalar] * 4, lambda p, q, r, s: [prims.minimum(p, r), prims.maximum(q, s)]
    )
    operands = [a, b, _start(prims.minimum, a), _start(prims.maximum, b)]
    axes = syntax.integers(range(a.ndim))
    return builder.operation("reduce", operands, [scalar] * 2, body, dimensions=axes)


def _running(combine: prims.Elementwise, x: Array, *, axis: int, reverse: bool = False) -> Array:
    """A window as long as the axis. XLA knows this form, and computes it as a tree."""
    window, padding = [1] * x.ndim, np.zeros((x.ndim, 2), INDEX)
    window[axis] = int(x.shape[axis])
    padding[axis, int(reverse)] = window[axis] - 1
    return operation(
        "reduce_window",
        [x, _start(combine, x)],
        x.type,
        scalar_region([x.dtype] * 2, combine),
        window_dimensions=syntax.integers(window),
        padding=syntax.dense(padding),
    )


def _dot(
    left: Array, right: Array, *, dimension_numbers: DimensionNumbers, precision: Rounding = None
) -> Array:
    summed, batch = dimension_numbers
    if left.dtype.kind in "biu" and left.dtype.itemsize < 4:  # few devices multiply these
        a, b = (prims.convert(x, np.dtype(np.int32)) for x in (left, right))
        return prims.convert(prims.dot_general(a, b, summed, batch), left.dtype)
    result = prims.dot_general_p.rules["abstract_eval"](
        left.type, right.type, dimension_numbers=dimension_numbers
    )
    numbers = syntax.record(
        "dot",
        lhs_batching_dimensions=batch[0],
        rhs_batching_dimensions=batch[1],
        lhs_contracting_dimensions=summed[0],
        rhs_contracting_dimensions=summed[1],
    )
    total = operation(
        "dot_general",
        [left, right],
        ShapedArray(result.shape, FLOAT32) if left.dtype == np.float16 else result,
        dot_dimension_numbers=numbers,
        precision_config=_precision_config(left, precision),
    )
    return prims.convert(total, left.dtype)


def _precision_config(x: Array, precision: Rounding) -> str:
    """Left to choose, a GPU or a TPU would round float32 operands to fewer bits.

    A CPU does not, and some loops run five times slower there if asked for the highest precision.
    """
    if current_builder().platform == "cpu" or x.dtype == np.float16:
        precision = "default"
    level = syntax.enumerator("precision", (precision or "highest").upper())
    return f"[{level}, {level}]"


def _product(rule: Rule) -> Rule:
    """NVIDIA's tensor cores take float16 as it is, and sum its products in float32."""

    def product(*operands: Array, **params: Any) -> Array:
        on_cuda = current_builder().platform == "cuda"
        return (rule if on_cuda else widening_halves(rule))(*operands, **params)

    return product


def _conv(x: Array, kernel: Array, precision: Rounding = None, **params: tuple[int, ...]) -> Array:
    sliding, window, (features, groups, outputs) = (
        Sliding(**params),
        kernel.shape[:-3],
        kernel.shape[-3:],
    )
    if x.dtype.kind == "c":
        return by_parts(x, kernel, sliding)
    sizes = (*x.shape, *kernel.shape, *sliding.places)
    is_known = all(isinstance(size, int) for size in (*sizes, *sliding.before))
    # Few devices convolve integers, or along more than three axes.
    if x.dtype.kind != "f" or not 1 <= len(window) <= 3 or not is_known or 0 in sizes:
        return widening_halves(functools.partial(as_products, gathered))(x, kernel, sliding=sliding)
    lengths = zip(
        x.shape[1:-2], sliding.spreads, sliding.before, sliding.reach(window), strict=True
    )
    padding = [(before, reach - before - (n - 1) * e - 1) for n, e, before, reach in lengths]
    space = ", ".join(map(str, range(len(window))))
    result = operation(
        "convolution",
        [
            prims.reshape(x, (*x.shape[:-2], groups * features)),
            prims.reshape(kernel, (*window, features, groups * outputs)),
        ],
        ShapedArray((x.shape[0], *sliding.places, groups * outputs), x.dtype),
        dimension_numbers=f"#stablehlo.conv<[b, {space}, f]x[{space}, i, o]->[b, {space}, f]>",
        window_strides=syntax.integers(sliding.strides),
        padding=syntax.dense(np.array(padding, np.int64)),
        lhs_dilation=syntax.integers(sliding.spreads),
        rhs_dilation=syntax.integers(sliding.dilations),
        feature_group_count=syntax.integer(groups),
        batch_group_count=syntax.integer(1),
        precision_config=_precision_config(x, precision),
    )
    return prims.reshape(result, (*result.shape[:-1], groups, outputs))


# --- Sorting


def sort_keys(x: Array) -> list[Array]:
    """Integers that sort as NumPy sorts `x`, the most significant first."""
    if x.dtype.kind == "c":
        parts = x.real, x.imag
        return [*(part != part for part in parts), *(sort_keys(part)[0] for part in parts)]
    if x.dtype.kind != "f":
        return [x]
    rank = rank_of(x)
    return [prims.select(x != x, np.iinfo(rank.dtype).max, rank)]


def _precedes(*pairs: Array) -> Array:
    first, second, *rest = pairs
    if len(rest) == 2:  # only the positions are left
        return prims.lt(first, second)
    return prims.select(prims.eq(first, second), _precedes(*rest), prims.lt(first, second))


def _argsort(x: Array, *, axis: int) -> Array:
    operands = [*sort_keys(x), prims.iota(x.shape, axis)]
    return current_builder().operation(
        "sort",
        operands,
        [operand.type for operand in operands],
        scalar_region([operand.dtype for operand in operands for _ in range(2)], _precedes),
        dimension=syntax.integer(axis),
        is_stable=syntax.boolean(True),
    )[-1]


# --- Fourier transforms. StableHLO's take up to three last axes, and its inverses divide.

_MOST_FFT_AXES = 3


def _transformed(x: Array, kind: str, axes: Sequence[int], real_length: Size = 0) -> Array:
    order = [*(axis for axis in range(x.ndim) if axis not in axes), *axes]
    x = prims.transpose(x, order)
    lengths, result = x.shape[-len(axes) :], x.type
    if kind == "RFFT":
        result = ShapedArray((*x.shape[:-1], real_length // 2 + 1), np.result_type(x.dtype, 1j))
    elif kind == "IRFFT":
        lengths = (real_length,)
        result = ShapedArray((*x.shape[:-1], real_length), real_dtype(x.dtype))
    attributes = {"fft_type": syntax.enumerator("fft_type", kind)}
    y = operation("fft", [x], result, **attributes, fft_length=syntax.integers(lengths))
    return prims.transpose(y, inverse_permutation(order))


def _half_spectrum(x: Array, axis: int, length: Size) -> Array:
    """`x` as a real signal's spectrum can be: real at the frequencies that are their own mirror."""
    frequency = prims.iota(x.shape, axis)
    own_mirror = prims.eq(frequency, 0) | prims.eq(2 * frequency, length)
    return prims.make_complex(x.real, prims.select(own_mirror, 0, x.imag))


def _fft(
    x: Array, *, axes: Sequence[int], inverse: bool, real_length: Size | None, scaling: float
) -> Array:
    x = prims.convert(x, np.promote_types(x.dtype, FLOAT32))
    complex_axes = axes if real_length is None else axes[:-1]
    points = math.prod(int(x.shape[axis]) for axis in complex_axes) * int(real_length or 1)
    if real_length is not None and not inverse:
        x = _transformed(x, "RFFT", axes[-1:], real_length)
    for start in range(0, len(complex_axes), _MOST_FFT_AXES):
        x = _transformed(x, "IFFT" if inverse else "FFT", complex_axes[start:][:_MOST_FFT_AXES])
    if real_length is not None and inverse:
        x = _transformed(_half_spectrum(x, axes[-1], real_length), "IRFFT", axes[-1:], real_length)
    if inverse == scaling:
        return x
    factor = float(points) ** (inverse - scaling)
    return (
        x * factor if x.dtype.kind == "f" else prims.make_complex(x.real * factor, x.imag * factor)
    )


def _along_axes(rule: Any, combine: prims.Elementwise) -> Rule:
    return widening_halves(functools.partial(rule, combine))


LOWERINGS: dict[str, Callable[..., Any]] = {
    "extremes": _extremes,
    "reduce_sum": _along_axes(_reduce, prims.add),
    "reduce_prod": _along_axes(_reduce, prims.mul),
    "reduce_max": _along_axes(_extreme, prims.maximum),
    "reduce_min": _along_axes(_extreme, prims.minimum),
    "cumsum": _along_axes(_running, prims.add),
    "cumprod": _along_axes(_running, prims.mul),
    "cummax": _along_axes(_running, prims.maximum),
    "cummin": _along_axes(_running, prims.minimum),
    "dot_general": _product(_dot),
    "conv": _product(_conv),
    "argsort": _argsort,
    "fft": _fft,
}
