"""Reading and updating a regular window of an array, and joining arrays end to end.

Along each axis a window has a start, a size and a positive stride. A start of None is given by
the next scalar operand instead, and is clamped so that the window fits.
"""

from __future__ import annotations

import builtins
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from ferrule.core import dims
from ferrule.core.array import Array
from ferrule.core.dims import Shape, Size, upper_bound
from ferrule.core.primitive import Axes, Builtin, Operands, Tangents
from ferrule.core.types import INDEX, Linear, ShapedArray
from ferrule.primitives.arithmetic import add, maximum, minimum, mul
from ferrule.primitives.broadcasting import batch_at, batch_size, broadcast_in_dim, broadcast_to
from ferrule.primitives.checks import require_axes, require_indices, require_same_dtype, shape_error
from ferrule.primitives.creation import full, instantiate, iota
from ferrule.primitives.elementwise import scalar
from ferrule.primitives.indexing import gather, scatter
from ferrule.primitives.shapes import def_linear_jvp, moveaxis

Starts: TypeAlias = "tuple[Size | None, ...]"
Strides: TypeAlias = tuple[int, ...]

slice_p = Builtin("slice", flow="rearranging", gives_view=True)
update_slice_p = Builtin("update_slice")
def_linear_jvp(slice_p)


def slice(
    x: Array,
    starts: Sequence[Size | Array],
    sizes: Sequence[Size],
    strides: Sequence[int] | None = None,
) -> Array:
    """The window of `x`; a start may be an int64 scalar array."""
    if tuple(sizes) == x.shape:
        return x
    traced, fixed = _separate(starts)
    steps = tuple(strides or [1] * x.ndim)
    return slice_p(x, *traced, starts=fixed, sizes=tuple(sizes), strides=steps)


def slice_axis(x: Array, axis: int, start: Size | Array, size: Size) -> Array:
    starts = [start if a == axis else 0 for a in range(x.ndim)]
    return slice(x, starts, (*x.shape[:axis], size, *x.shape[axis + 1 :]))


def update_slice(
    x: Array,
    update: Array,
    starts: Sequence[Size | Array],
    strides: Sequence[int] | None = None,
    combine: Literal["set", "add"] = "set",
) -> Array:
    """`x` with `update` written to, or added to, the window of its shape."""
    traced, fixed = _separate(starts)
    steps = tuple(strides or [1] * x.ndim)
    return update_slice_p(x, update, *traced, starts=fixed, strides=steps, combine=combine)


def last_start(length: Size, size: Size, stride: int) -> Size:
    """The largest start at which a window that is not empty fits an axis."""
    return length - 1 - (size - 1) * stride


def _separate(starts: Sequence[Size | Array]) -> tuple[list[Array], Starts]:
    traced = [start for start in starts if isinstance(start, Array)]
    return traced, tuple(None if isinstance(start, Array) else start for start in starts)


def _merge(traced: Sequence[Any], starts: Starts) -> list[Any]:
    remaining = iter(traced)
    return [next(remaining) if start is None else start for start in starts]


def _numpy_window(
    shape: Shape, traced: Sequence[np.ndarray], starts: Starts, sizes: Shape, strides: Strides
) -> tuple[Any, ...]:
    window = []
    for length, start, size, stride in zip(
        shape, _merge(traced, starts), sizes, strides, strict=True
    ):
        first = max(0, min(int(start), last_start(length, size, stride)))
        window.append(builtins.slice(first, first + size * stride, stride))
    return (*window, ...)


def _check_window(
    name: str,
    x: ShapedArray,
    traced: Sequence[ShapedArray],
    starts: Starts,
    sizes: Shape,
    strides: Strides,
) -> None:
    require_indices(name, traced, scalars=True)
    fits = len(starts) == len(sizes) == len(strides) == x.ndim and starts.count(None) == len(traced)
    for length, start, size, stride in zip(x.shape, starts, sizes, strides, strict=False):
        first = 0 if start is None else start
        room = last_start(length, size, stride) - first
        fits &= stride > 0 and (size == 0 or min(upper_bound(first), upper_bound(room)) >= 0)
    if not fits:
        raise shape_error(
            f"a window of shape {sizes}, starting at {starts}, does not fit an array of shape "
            f"{x.shape}. Give a start and a size for each axis, within that axis."
        )


def _window_indices(
    shape: Shape, size: Size, starts: Sequence[Any], sizes: Shape, strides: Strides
) -> list[Array]:
    """Gather indices for a batch of `size` windows, whose traced starts are batched.

    The last axes need none if they are taken whole.
    """
    rank = max((axis + 1 for axis, n in enumerate(sizes) if n != shape[axis]), default=1)
    batched = (size, *sizes[:rank])
    indices = []
    for axis, (start, stride) in enumerate(zip(starts[:rank], strides, strict=False)):
        if isinstance(start, Array):
            limit = last_start(shape[axis], sizes[axis], stride)
            first = broadcast_in_dim(maximum(minimum(start, limit), 0), batched, (0,))
        else:
            first = scalar(start, INDEX)
        indices.append(add(first, mul(iota(batched, axis + 1), stride)))
    return indices


@slice_p.def_impl
def _slice(x: np.ndarray, *traced: np.ndarray, **window: Any) -> np.ndarray:
    return x[_numpy_window(x.shape, traced, **window)]


@slice_p.def_abstract_eval
def _slice_type(x: ShapedArray, *traced: ShapedArray, **window: Any) -> ShapedArray:
    _check_window("slice", x, traced, **window)
    return ShapedArray(window["sizes"], x.dtype)


@slice_p.def_transpose
def _slice_transpose(
    cotangent: Array, x: Linear, *traced: Array, starts: Starts, sizes: Shape, strides: Strides
) -> list[Array | None]:
    zeros = full(x.shape, 0, cotangent.dtype)
    return [update_slice(zeros, cotangent, _merge(traced, starts), strides)] + [None] * len(traced)


@slice_p.def_batching
def _slice_batch(
    operands: Operands, axes: Axes, *, starts: Starts, sizes: Shape, strides: Strides
) -> tuple[Array, int]:
    (x, *traced), (axis, *start_axes) = operands, axes
    size = batch_size(operands, axes)
    if axis is not None and all(a is None for a in start_axes):
        every = _insert(_merge(traced, starts), axis, 0)
        return slice(x, every, _insert(sizes, axis, size), _insert(strides, axis, 1)), axis
    every = _merge([batch_at(s, a, size) for s, a in zip(traced, start_axes, strict=True)], starts)
    if axis is None:
        # Broadcasting `x` instead would give each example a cotangent as large as all of `x`.
        return gather(x, _window_indices(x.shape, size, every, sizes, strides)), 0
    x = moveaxis(x, axis, 0)
    indices = _window_indices(x.shape[1:], size, every, sizes, strides)
    return gather(x, [iota(indices[0].shape), *indices]), 0


def _insert(items: Sequence[Any], position: int, item: Any) -> list[Any]:
    return [*items[:position], item, *items[position:]]


@update_slice_p.def_impl
def _update_slice(
    x: np.ndarray,
    update: np.ndarray,
    *traced: np.ndarray,
    starts: Starts,
    strides: Strides,
    combine: str,
) -> np.ndarray:
    result = x.copy()
    window = _numpy_window(x.shape, traced, starts, update.shape, strides)
    result[window] = update if combine == "set" else x[window] + update
    return result


@update_slice_p.def_abstract_eval
def _update_slice_type(
    x: ShapedArray,
    update: ShapedArray,
    *traced: ShapedArray,
    starts: Starts,
    strides: Strides,
    combine: str,
) -> ShapedArray:
    require_same_dtype("update_slice", (x, update))
    _check_window("update_slice", x, traced, starts, update.shape, strides)
    return x


def _update_slice_jvp(primals: Operands, tangents: Tangents, **params: Any) -> tuple[Array, Array]:
    out = update_slice_p(*primals, **params)
    if params["combine"] == "add" and tangents[0] is not None and tangents[1] is None:
        return out, tangents[0]
    filled = map(instantiate, tangents[:2], primals[:2])
    return out, update_slice_p(*filled, *primals[2:], **params)


update_slice_p.def_jvp(_update_slice_jvp, symbolic_zeros=True)


@update_slice_p.def_transpose
def _update_slice_transpose(
    cotangent: Array,
    x: Array | Linear,
    update: Array | Linear,
    *traced: Array,
    starts: Starts,
    strides: Strides,
    combine: str,
) -> list[Array | None]:
    every = _merge(traced, starts)
    results: list[Array | None] = [None] * (2 + len(traced))
    if isinstance(update, Linear):
        results[1] = slice(cotangent, every, update.shape, strides)
    if isinstance(x, Linear):
        results[0] = cotangent
        if combine == "set":
            zeros = full(update.shape, 0, cotangent.dtype)
            results[0] = update_slice(cotangent, zeros, every, strides)
    return results


@update_slice_p.def_batching
def _update_slice_batch(
    operands: Operands,
    axes: Axes,
    *,
    starts: Starts,
    strides: Strides,
    combine: Literal["set", "add"],
) -> tuple[Array, int]:
    size = batch_size(operands, axes)
    if all(axis is None for axis in axes[2:]):
        axis = axes[0] or 0
        x, update = (batch_at(operands[i], axes[i], size, axis) for i in (0, 1))
        every = _insert(_merge(operands[2:], starts), axis, 0)
        return update_slice(x, update, every, _insert(strides, axis, 1), combine), axis
    x, update, *traced = (batch_at(a, axis, size) for a, axis in zip(operands, axes, strict=True))
    indices = _window_indices(x.shape[1:], size, _merge(traced, starts), update.shape[1:], strides)
    return scatter(x, update, [iota(indices[0].shape), *indices], combine, unique=True), 0


# --- concatenate

concatenate_p = Builtin("concatenate", flow="rearranging")


def concatenate(pieces: Operands, axis: int) -> Array:
    return pieces[0] if len(pieces) == 1 else concatenate_p(*pieces, axis=axis)


@concatenate_p.def_impl
def _concatenate(*pieces: np.ndarray, axis: int) -> np.ndarray:
    return np.concatenate(pieces, axis)


@concatenate_p.def_abstract_eval
def _concatenate_type(*pieces: ShapedArray, axis: int) -> ShapedArray:
    require_same_dtype("concatenate", pieces)
    require_axes("concatenate", pieces[0], [axis])
    before, after = pieces[0].shape[:axis], pieces[0].shape[axis + 1 :]
    for piece in pieces:
        if piece.ndim <= axis or piece.shape != (*before, piece.shape[axis], *after):
            raise shape_error(
                f"arrays of shapes {pieces[0].shape} and {piece.shape} cannot be joined along "
                f"axis {axis}. Make their other axes match."
            )
    length = sum(piece.shape[axis] for piece in pieces)
    return ShapedArray((*before, length, *after), pieces[0].dtype)


def _concatenate_jvp(primals: Operands, tangents: Tangents, *, axis: int) -> tuple[Array, Array]:
    filled = list(map(instantiate, tangents, primals))
    return concatenate(primals, axis), concatenate(filled, axis)


concatenate_p.def_jvp(_concatenate_jvp, symbolic_zeros=True)


@concatenate_p.def_transpose
def _concatenate_transpose(
    cotangent: Array, *pieces: Array | Linear, axis: int
) -> list[Array | None]:
    cotangents: list[Array | None] = []
    start: Size = 0
    for piece in pieces:
        size, linear = piece.shape[axis], isinstance(piece, Linear)
        cotangents.append(slice_axis(cotangent, axis, start, size) if linear else None)
        start += size
    return cotangents


@concatenate_p.def_batching
def _concatenate_batch(operands: Operands, axes: Axes, *, axis: int) -> tuple[Array, int]:
    size = batch_size(operands, axes)
    pieces = [batch_at(x, a, size) for x, a in zip(operands, axes, strict=True)]
    return concatenate(pieces, axis + 1), 0


def pad(x: Array, value: Array, config: Sequence[tuple[Size, Size, int]]) -> Array:
    """For each axis, `(before, after, between)` copies of a scalar; a negative count trims."""
    starts, strides, padded, trimmed, sizes = [], [], [], [], []
    for length, (before, after, between) in zip(x.shape, config, strict=True):
        spread = length + dims.maximum(length - 1, 0) * between
        starts.append(dims.maximum(before, 0))
        strides.append(between + 1)
        padded.append(starts[-1] + spread + dims.maximum(after, 0))
        trimmed.append(starts[-1] - before)
        sizes.append(before + spread + after)
    if tuple(padded) != x.shape:
        x = update_slice(broadcast_to(value, padded), x, starts, strides)
    return slice(x, trimmed, sizes)
