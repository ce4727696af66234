"""Rules for the primitives that make, move, reduce and sort elements."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from ferrule import Array, lax, vmap
from ferrule import numpy as xp
from ferrule.bridges.jaxprs.elementwise import total_order
from ferrule.bridges.jaxprs.values import (
    WORD,
    Region,
    Rule,
    Shape,
    UntranslatableError,
    dtype_of,
    halves,
    packed,
    unpacked,
)

Padding: TypeAlias = Sequence[tuple[int, int]]

_SHORT_SUM = 32


def _unchanged(*operands: Array, **params: object) -> Sequence[Array]:
    return operands


def _empty(*, shape: Shape, dtype: np.dtype, **placement: object) -> Array:
    return xp.zeros(shape, dtype_of(dtype))


def _flat_positions(*, shape: Shape) -> list[Array]:
    positions = xp.zeros(shape, np.int64)
    for axis, size in enumerate(shape):
        positions = positions * size + lax.broadcasted_iota(np.int64, shape, axis)
    if positions.size <= 2**32:
        return [xp.zeros(shape, WORD), positions.astype(WORD)]
    return halves(positions)


def _slice(x: Array, *, start_indices: Shape, limit_indices: Shape, strides: Shape | None) -> Array:
    return lax.slice(x, start_indices, limit_indices, strides)


def _dynamic_slice(x: Array, *starts: Array, slice_sizes: Shape) -> Array:
    return lax.dynamic_slice(x, starts, slice_sizes, allow_negative_indices=False)


def _dynamic_update_slice(x: Array, update: Array, *starts: Array) -> Array:
    return lax.dynamic_update_slice(x, update, starts, allow_negative_indices=False)


# --- Gathering and scattering. Out of bounds, XLA clamps a read and drops a write.


def _gather(
    x: Array,
    starts: Array,
    *,
    dimension_numbers: jax.lax.GatherDimensionNumbers,
    slice_sizes: Shape,
    mode: jax.lax.GatherScatterMode,
    fill_value: complex | None,
    unique_indices: bool,
) -> Array:
    numbers = lax.GatherDimensionNumbers(*dimension_numbers)
    if mode.name != "FILL_OR_DROP":
        return lax.gather(x, starts, numbers, slice_sizes, mode="clip")
    fill = np.asarray(fill_value).astype(x.dtype)
    return lax.gather(x, starts, numbers, slice_sizes, mode="fill", fill_value=fill)


def _scattering(scatter: Callable[..., Array]) -> Rule:
    def rule(
        x: Array,
        starts: Array,
        updates: Array,
        *,
        dimension_numbers: jax.lax.ScatterDimensionNumbers,
        mode: jax.lax.GatherScatterMode,
        update_jaxpr: Region | None,
        update_consts: Sequence[object],
        unique_indices: bool,
    ) -> Array:
        if scatter is lax.scatter and update_jaxpr is not None:
            old, new = xp.zeros((), x.dtype), xp.ones((), x.dtype)
            if update_consts or update_jaxpr(old, new)[0] is not new:
                raise UntranslatableError("Ferrule has no scatter that applies a function")
        numbers = lax.ScatterDimensionNumbers(*dimension_numbers)
        return scatter(x, starts, updates, numbers, mode="clip" if mode.name == "CLIP" else "drop")

    return rule


def _scatter_sub(
    x: Array, starts: Array, updates: Array, *args: object, **options: object
) -> Array:
    return lax.scatter_add(x, starts, -updates, *args, **options)


# --- Reductions


def _reduce(
    *operands: Array, jaxpr: Region, dimensions: Shape, computation: object
) -> Sequence[Array]:
    count = len(operands) // 2
    arrays, starts = list(operands[:count]), list(operands[count:])
    return lax.reduce(arrays, starts, lambda left, right: jaxpr(*left, *right), dimensions)


def _collective(reduce: Callable[..., Array]) -> Rule:
    """`vmap` turns the name of its axis into a position."""

    def rule(*operands: Array, axes: Sequence[Any], axis_index_groups: object) -> list[Array]:
        if axis_index_groups is not None or not all(isinstance(axis, int) for axis in axes):
            raise UntranslatableError("it runs across devices")
        return [reduce(x, axes) for x in operands]

    return rule


def _position(find: Callable[..., Array]) -> Rule:
    return lambda x, *, axes, index_dtype: find(x, axes[0], index_dtype)


def _lowest(dtype: np.dtype) -> np.ndarray:
    is_integer = dtype.kind in "iu"
    return np.array(
        np.iinfo(dtype).min if is_integer else 0 if dtype.kind == "b" else -np.inf, dtype
    )


def _highest(dtype: np.dtype) -> np.ndarray:
    return np.asarray(-_lowest(dtype) if dtype.kind == "f" else ~_lowest(dtype))


def _pooling(combine: Callable[..., Array], identity: Callable[[np.dtype], np.ndarray]) -> Rule:
    return lambda x, **window: lax.reduce_window(x, identity(x.dtype), combine, **window)


def _places_in_window(
    x: Array, window: Shape, strides: Shape, dilation: Shape
) -> Iterator[tuple[slice, ...]]:
    """For each place in a window, in order, the elements that are there in some window."""
    axes = []
    for length, size, stride, gap in zip(map(int, x.shape), window, strides, dilation, strict=True):
        count = max((length - (size - 1) * gap - 1) // stride + 1, 0)
        axes.append([slice(n * gap, n * gap + count * stride, stride) for n in range(size)])
    return itertools.product(*axes)


def _reduce_window(
    *operands: Array,
    jaxpr: Region,
    consts: Sequence[object],
    window_dimensions: Shape,
    window_strides: Shape,
    padding: Padding,
    base_dilation: Shape,
    window_dilation: Shape,
) -> list[Array]:
    count = len(operands) // 2
    widths = [(*pair, gap - 1) for pair, gap in zip(padding, base_dilation, strict=True)]
    arrays = [lax.pad(x, operands[count + n], widths) for n, x in enumerate(operands[:count])]
    combine = functools.reduce(lambda f, _: vmap(f), window_dimensions, jaxpr)
    totals = list(operands[count:])
    window = window_dimensions, window_strides, window_dilation
    for place in _places_in_window(arrays[0], *window):
        parts = [x[place] for x in arrays]
        totals = combine(*(xp.broadcast_to(x, parts[0].shape) for x in totals), *parts)
    return totals


def _select_and_scatter_add(
    source: Array,
    x: Array,
    *,
    select_prim: jax.extend.core.Primitive,
    window_dimensions: Shape,
    window_strides: Shape,
    padding: Padding,
) -> Array:
    """The derivative of max pooling: each window's goes to its first largest element."""
    keeps, start = {"ge": (lax.ge, _lowest), "le": (lax.le, _highest)}[select_prim.name]
    x = lax.pad(x, start(x.dtype), [(*pair, 0) for pair in padding])
    places = list(_places_in_window(x, window_dimensions, window_strides, [1] * x.ndim))
    best, chosen = x[places[0]], xp.zeros(source.shape, np.int32)
    for number, place in enumerate(places[1:], 1):
        stays = keeps(best, x[place])
        best, chosen = xp.where(stays, best, x[place]), xp.where(stays, chosen, number)
    total, zero = xp.zeros(x.shape, source.dtype), xp.zeros((), source.dtype)
    for number, place in enumerate(places):
        total = total.at[place].add(xp.where(chosen == number, source, zero))
    return lax.pad(total, zero, [(-before, -after, 0) for before, after in padding])


def _cumsum(x: Array, *, axis: int, reverse: bool) -> Array:
    """JAX adds in a tree. One running sum is as accurate only if it is wider."""
    if x.dtype.kind not in "fc" or (x.dtype != np.float16 and x.shape[axis] <= _SHORT_SUM):
        return lax.cumsum(x, axis, reverse)
    wide = x.astype(np.promote_types(x.dtype, np.float64))
    return lax.cumsum(wide, axis, reverse).astype(x.dtype)


def _sort(*operands: Array, num_keys: int, **params: Any) -> Sequence[Array]:
    """A complex key is two real ones. NumPy would put it last for a NaN in either part."""
    keys = operands[:num_keys]
    if all(x.dtype.kind != "c" for x in keys):
        return lax.sort(operands, num_keys=num_keys, **params)
    parts = [part for x in keys for part in ((x.real, x.imag) if x.dtype.kind == "c" else (x,))]
    return lax.sort((*parts, *operands), num_keys=len(parts), **params)[len(parts) :]


def _top_k(x: Array, *, k: int, axis: int = -1, is_stable: bool = True) -> list[Array]:
    _, places = lax.top_k(total_order(x), k, axis=axis)
    return [xp.take_along_axis(x, places, axis), places.astype(np.int32)]


def _fft(x: Array, *, fft_type: jax.lax.FftType, fft_lengths: Shape) -> Array:
    transform = getattr(xp.fft, f"{fft_type.name.lower()}n")
    return transform(x, fft_lengths, range(-len(fft_lengths), 0))


def _convolve(
    x: Array, kernel: Array, *, dimension_numbers: Sequence[tuple[int, ...]], **rest: Any
) -> Array:
    numbers = lax.ConvDimensionNumbers(*dimension_numbers)
    return lax.conv_general_dilated(x, kernel, dimension_numbers=numbers, **rest)


_UNCHANGED = """
    copy create_linear device_put name optimization_barrier pvary random_clone reshard
    sharding_constraint layout_constraint stage
""".split()  # noqa: SIM905
_SAME_FUNCTIONS = """
    broadcast_in_dim cumlogsumexp cummax cummin cumprod dot_general pad reduce_and reduce_max
    reduce_min reduce_or reduce_prod reduce_sum reshape rev split squeeze transpose
""".split()  # noqa: SIM905

RULES: dict[str, Rule] = {
    **dict.fromkeys(_UNCHANGED, _unchanged),
    **{name: getattr(lax, name) for name in _SAME_FUNCTIONS},
    "argmax": _position(lax.argmax),
    "argmin": _position(lax.argmin),
    "concatenate": lambda *pieces, dimension: lax.concatenate(pieces, dimension),
    "conv_general_dilated": _convolve,
    "cumsum": _cumsum,
    "dce_sink": lambda *operands, **params: [],
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "empty": _empty,
    "empty2": lambda *, dtype, memory_space: _empty(shape=(), dtype=dtype),
    "fft": _fft,
    "gather": _gather,
    "iota": lambda *, dtype, shape, dimension: lax.broadcasted_iota(dtype, shape, dimension),
    "iota_2x32_shape": _flat_positions,
    "pmax": _collective(lax.reduce_max),
    "pmin": _collective(lax.reduce_min),
    "psum": _collective(lax.reduce_sum),
    "random_unwrap": unpacked,
    "random_wrap": lambda words, *, impl: packed(words),  # `type_of` refuses other generators
    "reduce": _reduce,
    "reduce_window": _reduce_window,
    "reduce_window_max": _pooling(lax.max, _lowest),
    "reduce_window_min": _pooling(lax.min, _highest),
    "reduce_window_sum": _pooling(lax.add, lambda dtype: np.zeros((), dtype)),
    "reduce_xor": lambda x, *, axes: lax.reduce(x, x.dtype.type(0), lax.bitwise_xor, axes),
    "scatter": _scattering(lax.scatter),
    "scatter-add": _scattering(lax.scatter_add),
    "scatter-max": _scattering(lax.scatter_max),
    "scatter-min": _scattering(lax.scatter_min),
    "scatter-mul": _scattering(lax.scatter_mul),
    "scatter-sub": _scattering(_scatter_sub),
    "select_and_scatter_add": _select_and_scatter_add,
    "slice": _slice,
    "sort": _sort,
    "stack": lambda *pieces, axis: xp.stack(pieces, axis),
    "tie": lambda first, second: second,
    "tile": lambda x, *, reps: xp.tile(x, reps),
    "top_k": _top_k,
    "unstack": lambda x, *, axis: xp.unstack(x, axis=axis),
}
