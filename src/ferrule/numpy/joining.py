"""Joining arrays, splitting them, and repeating them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

import numpy as np
from numpy.typing import DTypeLike

from ferrule import primitives as prims
from ferrule.core import dims
from ferrule.core.array import Array, ArrayLike
from ferrule.core.dims import Dim, Size
from ferrule.core.memory import require_memory
from ferrule.core.source import located
from ferrule.core.types import INDEX, as_dtype
from ferrule.numpy.arguments import (
    ShapeLike,
    SizeLike,
    as_axis,
    as_integer,
    as_length,
    as_shape,
    is_sequence,
    numpy_function,
    replaced,
)
from ferrule.numpy.conversion import cast, to_array
from ferrule.numpy.indexing import read, take
from ferrule.numpy.logic import not_equal
from ferrule.numpy.occurrences import known
from ferrule.numpy.promotion import common_dtype, stretch
from ferrule.numpy.shapes import (
    along,
    atleast_1d,
    atleast_2d,
    atleast_3d,
    expand_dims,
    ravel,
    with_rank,
)
from ferrule.primitives.checks import shape_error
from ferrule.primitives.size_checks import is_symbolic, reconciled, with_size, with_valid_shape
from ferrule.primitives.value_checks import checked


def _pieces(name: str, arrays: Iterable[ArrayLike]) -> list[Array]:
    pieces = list(map(to_array, arrays))
    if not pieces:
        raise ValueError(located(f"{name} was given no arrays. Give it at least one."))
    return pieces


@numpy_function
def concatenate(
    arrays: Iterable[ArrayLike],
    /,
    axis: int | None = 0,
    out: None = None,
    *,
    dtype: DTypeLike | None = None,
) -> Array:
    """The arrays end to end along an axis that they have, or flattened if `axis` is None."""
    pieces = _pieces("concatenate", arrays)
    if axis is None:
        pieces, axis = list(map(ravel, pieces)), 0
    common = common_dtype(*pieces)
    if dtype is not None and not np.can_cast(common, dtype, "same_kind"):
        raise TypeError(
            located(f"joining {common} as {np.dtype(dtype)} loses part of it. Use astype().")
        )
    target = common if dtype is None else as_dtype(dtype)
    axis = as_axis(axis, pieces[0].ndim)
    if is_symbolic(*(x.shape for x in pieces)):
        pieces = reconciled(pieces, axis)
    return prims.concatenate([cast(x, target) for x in pieces], axis)


@numpy_function
def stack(
    arrays: Iterable[ArrayLike], axis: int = 0, out: None = None, *, dtype: DTypeLike | None = None
) -> Array:
    """Arrays of one shape, side by side along a new axis."""
    pieces = _pieces("stack", arrays)
    if is_symbolic(*(x.shape for x in pieces)):
        pieces = reconciled(pieces)
    for piece in pieces:
        if piece.shape != pieces[0].shape:
            raise shape_error(
                f"stack needs arrays of one shape, not {pieces[0].shape} and {piece.shape}. "
                "Broadcast them first, or use concatenate()."
            )
    return concatenate([expand_dims(x, axis) for x in pieces], axis, dtype=dtype)


@numpy_function
def vstack(tup: Iterable[ArrayLike], *, dtype: DTypeLike | None = None) -> Array:
    """The arrays as rows, one below another."""
    return concatenate(map(atleast_2d, tup), 0, dtype=dtype)


@numpy_function
def hstack(tup: Iterable[ArrayLike], *, dtype: DTypeLike | None = None) -> Array:
    """The arrays side by side: along the second axis, or the only one."""
    pieces = _pieces("hstack", map(atleast_1d, tup))
    return concatenate(pieces, int(pieces[0].ndim > 1), dtype=dtype)


@numpy_function
def dstack(tup: Iterable[ArrayLike]) -> Array:
    """The arrays joined along the third axis."""
    return concatenate(map(atleast_3d, tup), 2)


@numpy_function
def column_stack(tup: Iterable[ArrayLike]) -> Array:
    """Vectors as columns, and matrices as they are, side by side."""
    pieces = _pieces("column_stack", tup)
    return concatenate([x if x.ndim > 1 else prims.reshape(x, (x.size, 1)) for x in pieces], 1)


@numpy_function
def append(arr: ArrayLike, values: ArrayLike, axis: int | None = None) -> Array:
    """`arr` followed by `values`."""
    return concatenate([arr, values], axis)


def _between(x: Array, axis: int, start: ArrayLike | None, stop: ArrayLike | None) -> Array:
    return read(x, (*[slice(None)] * axis, slice(start, stop)))


@numpy_function
def array_split(ary: ArrayLike, indices_or_sections: ArrayLike, axis: int = 0) -> list[Array]:
    """`ary` cut at these indices, or into this many parts, of which the first may be longer."""
    x = to_array(ary)
    axis = as_axis(axis, x.ndim)
    if is_sequence(indices_or_sections):
        cuts = [None, *indices_or_sections, None]
        return [_between(x, axis, start, stop) for start, stop in itertools.pairwise(cuts)]
    count = as_integer(indices_or_sections, "the number of parts")
    if count < 1:
        raise ValueError(located(f"an array cannot be cut into {count} parts. Ask for 1 or more."))
    each, extra = x.shape[axis] // count, x.shape[axis] % count
    ends = [part * each + dims.minimum(part, extra) for part in range(count)] + [x.shape[axis]]
    return [prims.slice_axis(x, axis, a, b - a) for a, b in itertools.pairwise(ends)]


@numpy_function
def split(ary: ArrayLike, indices_or_sections: ArrayLike, axis: int = 0) -> list[Array]:
    """`ary` cut at these indices, or into this many equal parts."""
    x = to_array(ary)
    axis = as_axis(axis, x.ndim)
    if not is_sequence(indices_or_sections) and isinstance(length := x.shape[axis], Dim):
        count = max(as_integer(indices_or_sections, "the number of parts"), 1)
        x = with_size(x, axis, length // count * count)
    parts = array_split(x, indices_or_sections, axis)
    if not is_sequence(indices_or_sections) and any(part.shape != parts[0].shape for part in parts):
        raise shape_error(
            f"axis {axis} of an array of shape {to_array(ary).shape} does not divide into "
            f"{len(parts)} equal parts. Use array_split() for unequal ones."
        )
    return parts


@numpy_function
def vsplit(ary: ArrayLike, indices_or_sections: ArrayLike) -> list[Array]:
    """`split` between rows."""
    x = to_array(ary)
    as_axis(1, x.ndim)
    return split(x, indices_or_sections, 0)


@numpy_function
def hsplit(ary: ArrayLike, indices_or_sections: ArrayLike) -> list[Array]:
    """`split` between columns, or along the only axis."""
    x = to_array(ary)
    return split(x, indices_or_sections, int(x.ndim > 1))


@numpy_function
def dsplit(ary: ArrayLike, indices_or_sections: ArrayLike) -> list[Array]:
    """`split` along the third axis."""
    return split(ary, indices_or_sections, 2)


@numpy_function
def unstack(x: ArrayLike, /, *, axis: int = 0) -> tuple[Array, ...]:
    """The arrays that `stack` would join along `axis` to make `x`."""
    x = to_array(x)
    axis = as_axis(axis, x.ndim)
    return tuple(read(x, (*[slice(None)] * axis, n)) for n in range(x.shape[axis]))


@numpy_function
def tile(A: ArrayLike, reps: ShapeLike) -> Array:
    """The whole of `A` repeated along each axis."""
    counts = as_shape(reps)
    x = with_rank(to_array(A), len(counts))
    pairs = list(zip((1,) * (x.ndim - len(counts)) + counts, x.shape, strict=True))
    spread = prims.broadcast_in_dim(x, [n for pair in pairs for n in pair], range(1, 2 * x.ndim, 2))
    return with_valid_shape(prims.reshape(spread, [count * size for count, size in pairs]), counts)


@numpy_function
def repeat(
    a: ArrayLike,
    repeats: ArrayLike,
    axis: int | None = None,
    *,
    total_repeat_length: SizeLike | None = None,
) -> Array:
    """Each element repeated: all equally, or each by its own count.

    Counts may be traced if the result is cut, or filled with the last element, to a
    `total_repeat_length`.
    """
    x, axis = along(a, axis)
    length = x.shape[axis]
    if total_repeat_length is not None:
        each = to_array(repeats)
        if each.dtype.kind not in "iu":
            raise TypeError(located("repeat needs whole numbers as counts. Use astype(int)."))
        each = checked(lambda n: n >= 0, "repeat has a negative count. Give 0 or more.", each)
        each = stretch(cast(each, INDEX), (length,))
        starts = prims.sub(prims.cumsum(each, 0), each)
        blank = prims.full(as_shape(total_repeat_length), 0, INDEX)
        begun = prims.scatter(blank, prims.full((length,), 1, INDEX), [starts], "add")
        return take(x, prims.sub(prims.cumsum(begun, 0), 1), axis, mode="raise")
    count: Size
    if isinstance(repeats, Dim) or not is_sequence(repeats):
        count = as_length(repeats, "repeats")
    else:
        counts = known(to_array(repeats), "repeat", "Or pass total_repeat_length=.")
        if counts.shape not in ((1,), (length,)) or counts.dtype.kind in "fc" or np.any(counts < 0):
            raise shape_error(
                f"repeat was given counts of shape {counts.shape} for an axis of {length}. "
                "Give one whole number from 0 up, or one for each element."
            )
        if counts.size != 1:
            require_memory(INDEX.itemsize * int(counts.sum(dtype=float)), "this repeat")
            return take(x, np.repeat(np.arange(counts.size), counts.astype(np.int64)), axis)
        count = int(counts[0])
    kept = [each for each in range(x.ndim + 1) if each != axis + 1]
    spread = prims.broadcast_in_dim(x, replaced(x.shape, axis, length, count), kept)
    return with_valid_shape(prims.reshape(spread, replaced(x.shape, axis, length * count)), [count])


@numpy_function
def diff(
    a: ArrayLike,
    n: int = 1,
    axis: int = -1,
    prepend: ArrayLike | None = None,
    append: ArrayLike | None = None,
) -> Array:
    """The differences between neighbours along `axis`, taken `n` times."""
    x, n = to_array(a), as_integer(n, "n")
    if n < 0:
        raise ValueError(located(f"diff cannot be taken {n} times. Give n from 0 up."))
    if n == 0:
        return x
    axis = as_axis(axis, x.ndim)
    edge = replaced(x.shape, axis, 1)
    pieces = [to_array(piece) for piece in (prepend, x, append) if piece is not None]
    x = concatenate([p if p.shape else prims.broadcast_to(p, edge) for p in pieces], axis)
    difference = not_equal if x.dtype.kind == "b" else prims.sub
    for _ in range(n):
        x = difference(_between(x, axis, 1, None), _between(x, axis, None, -1))
    return x
