"""Changing the shape of one array, or the order of its axes and elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import overload

from ferrule import primitives as prims
from ferrule.core import dims
from ferrule.core.array import Array, ArrayLike
from ferrule.core.dims import Shape, Size
from ferrule.core.trace import Tracer
from ferrule.core.types import INDEX
from ferrule.numpy.arguments import (
    Axis,
    ShapeLike,
    as_axes,
    as_axis,
    as_integer,
    as_length,
    as_pair,
    as_shape,
    as_tuple,
    numpy_function,
    require_choice,
)
from ferrule.numpy.conversion import to_array
from ferrule.numpy.promotion import align, common_shape, stretch
from ferrule.primitives.checks import shape_error
from ferrule.primitives.size_checks import requiring, with_size, with_valid_shape


def shape(a: ArrayLike) -> Shape:
    """The size of each axis."""
    return to_array(a).shape


def ndim(a: ArrayLike) -> int:
    """The number of axes."""
    return to_array(a).ndim


def size(a: ArrayLike, axis: Axis = None) -> Size:
    """The number of elements, in all or along `axis`."""
    sizes = shape(a)
    return dims.product(sizes[each] for each in as_axes(axis, len(sizes)))


@numpy_function
def reshape(
    a: ArrayLike, /, shape: ShapeLike, order: str = "C", *, copy: bool | None = None
) -> Array:
    """The same elements in another shape, of which one size may be -1."""
    require_choice("reshape", "order", order, ("C", "F"))
    x, sizes = to_array(a), as_shape(shape)
    if -1 in sizes:
        known = dims.product(n for n in sizes if n != -1)
        if sizes.count(-1) > 1 or known == 0 or dims.never_equal(x.size % known, 0):
            raise shape_error(
                f"an array of shape {x.shape} cannot be reshaped to {sizes}. "
                f"Use -1 once, beside sizes whose product divides {x.size}."
            )
        sizes = tuple(x.size // known if n == -1 else n for n in sizes)
    if order == "F":
        return transpose(reshape(transpose(x), sizes[::-1]))
    count = dims.product(sizes)
    if count != x.size and not dims.never_equal(count, x.size):  # as in x.reshape(-1, 2)
        x = with_size(prims.reshape(x, (x.size,)), 0, count)
    return with_valid_shape(prims.reshape(x, sizes))


@numpy_function
def ravel(a: ArrayLike, order: str = "C") -> Array:
    """The elements along one axis."""
    x = to_array(a)
    return reshape(x, (x.size,), order)


def along(a: ArrayLike, axis: int | None) -> tuple[Array, int]:
    """An array and an axis of it, for functions that flatten when `axis` is None."""
    x = to_array(a)
    return (ravel(x), 0) if axis is None else (x, as_axis(axis, x.ndim))


def merged_last(x: Array, axes: Sequence[int]) -> Array:
    """`x` with these axes joined into one, after the others."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    sizes = [*(x.shape[axis] for axis in kept), dims.product(x.shape[axis] for axis in axes)]
    return prims.reshape(prims.transpose(x, [*kept, *sorted(axes)]), sizes)


@numpy_function
def transpose(a: ArrayLike, axes: Axis = None) -> Array:
    """The axes in the order given, or reversed."""
    x = to_array(a)
    return prims.transpose(x, range(x.ndim)[::-1] if axes is None else as_axes(axes, x.ndim))


@numpy_function
def swapaxes(a: ArrayLike, axis1: int, axis2: int) -> Array:
    """Two axes exchanged."""
    x = to_array(a)
    order = list(range(x.ndim))
    first, second = as_axis(axis1, x.ndim), as_axis(axis2, x.ndim)
    order[first], order[second] = second, first
    return prims.transpose(x, order)


@numpy_function
def matrix_transpose(x: ArrayLike, /) -> Array:
    """The last two axes exchanged."""
    return swapaxes(x, -2, -1)


@numpy_function
def moveaxis(a: ArrayLike, source: Axis, destination: Axis) -> Array:
    """The `source` axes moved to `destination`, the others keeping their order."""
    x = to_array(a)
    sources, destinations = as_axes(source, x.ndim), as_axes(destination, x.ndim)
    if len(sources) != len(destinations):
        raise shape_error(f"moveaxis cannot move {source} to {destination}. Give as many of each.")
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for place, axis in sorted(zip(destinations, sources, strict=True)):
        order.insert(place, axis)
    return prims.transpose(x, order)


@numpy_function
def rollaxis(a: ArrayLike, axis: int, start: int = 0) -> Array:
    """`axis` moved to just before the axis `start`."""
    x, start = to_array(a), as_integer(start, "start")
    axis = as_axis(axis, x.ndim)
    start = start if start == x.ndim else as_axis(start, x.ndim)
    return prims.moveaxis(x, axis, start - (axis < start))


@numpy_function
def squeeze(a: ArrayLike, axis: Axis = None) -> Array:
    """Axes of size 1 removed: those given, or all."""
    x = to_array(a)
    for each in as_axes(axis, x.ndim):
        if dims.when_large(x.shape[each]) == 1:  # as in x[:1]
            x = with_size(x, each, 1)
    removed = [each for each in as_axes(axis, x.ndim) if axis is not None or x.shape[each] == 1]
    if any(x.shape[each] != 1 for each in removed):
        raise shape_error(
            f"axis {axis} of an array of shape {x.shape} cannot be squeezed. "
            "Name only axes of size 1, or pick an element by indexing."
        )
    result = prims.reshape(x, [n for each, n in enumerate(x.shape) if each not in removed])
    for kept in result.shape if axis is None else ():
        complaint = f"squeeze was traced to keep the axis of size {kept}. Name those to remove."
        result = requiring(result, abs(kept - 1) - 1, complaint)
    return result


@numpy_function
def expand_dims(a: ArrayLike, axis: Axis = 0) -> Array:
    """New axes of size 1, at these places in the result."""
    x, places = to_array(a), as_tuple(axis)
    rank = x.ndim + len(places)
    added, sizes = as_axes(places, rank), iter(x.shape)
    return prims.reshape(x, [1 if each in added else next(sizes) for each in range(rank)])


def _one_or_all(arrays: list[Array]) -> Array | tuple[Array, ...]:
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


def with_rank(x: Array, rank: int) -> Array:
    """`x` with leading axes of size 1 added until it has at least `rank`."""
    return prims.reshape(x, (1,) * (rank - x.ndim) + x.shape)


@overload
def atleast_1d(a: ArrayLike, /) -> Array: ...
@overload
def atleast_1d(a: ArrayLike, b: ArrayLike, /, *arys: ArrayLike) -> tuple[Array, ...]: ...
@numpy_function
def atleast_1d(*arys: ArrayLike) -> Array | tuple[Array, ...]:
    """Each array with at least one axis."""
    return _one_or_all([with_rank(to_array(a), 1) for a in arys])


@overload
def atleast_2d(a: ArrayLike, /) -> Array: ...
@overload
def atleast_2d(a: ArrayLike, b: ArrayLike, /, *arys: ArrayLike) -> tuple[Array, ...]: ...
@numpy_function
def atleast_2d(*arys: ArrayLike) -> Array | tuple[Array, ...]:
    """Each array with at least two axes; a vector becomes a row."""
    return _one_or_all([with_rank(to_array(a), 2) for a in arys])


@overload
def atleast_3d(a: ArrayLike, /) -> Array: ...
@overload
def atleast_3d(a: ArrayLike, b: ArrayLike, /, *arys: ArrayLike) -> tuple[Array, ...]: ...
@numpy_function
def atleast_3d(*arys: ArrayLike) -> Array | tuple[Array, ...]:
    """Each array with at least three axes; a matrix gains a last one."""
    return _one_or_all([x if x.ndim > 2 else expand_dims(x, 2) for x in map(atleast_2d, arys)])


def broadcast_shapes(*args: ShapeLike) -> Shape:
    """The shape to which all the shapes broadcast."""
    return common_shape(*map(as_shape, args))


@numpy_function
def broadcast_to(array: ArrayLike, shape: ShapeLike) -> Array:
    """`array` repeated along new leading axes and axes of size 1."""
    return with_valid_shape(stretch(to_array(array), as_shape(shape)))


@numpy_function
def broadcast_arrays(*args: ArrayLike) -> tuple[Array, ...]:
    """The arrays, each broadcast to their common shape."""
    arrays = align(list(map(to_array, args)))
    common = common_shape(*(x.shape for x in arrays))
    return tuple(prims.broadcast_to(x, common) for x in arrays)


@numpy_function
def flip(m: ArrayLike, axis: Axis = None) -> Array:
    """The elements in reverse order along `axis`, or along every axis."""
    x = to_array(m)
    return prims.rev(x, sorted(as_axes(axis, x.ndim)))


@numpy_function
def flipud(m: ArrayLike) -> Array:
    """The rows in reverse order."""
    return flip(m, 0)


@numpy_function
def fliplr(m: ArrayLike) -> Array:
    """The columns in reverse order."""
    return flip(m, 1)


@numpy_function
def rot90(m: ArrayLike, k: int = 1, axes: tuple[int, int] = (0, 1)) -> Array:
    """`m` turned `k` quarter turns, from the first of `axes` towards the second."""
    x = to_array(m)
    first, second = as_axes(as_pair(axes, "axes"), x.ndim)
    for _ in range(as_integer(k, "k") % 4):
        x = swapaxes(flip(x, second), first, second)
    return x


@numpy_function
def roll(a: ArrayLike, shift: ArrayLike, axis: Axis = None) -> Array:
    """The elements moved along `axis`, those that leave one end entering at the other."""
    x = to_array(a)
    if axis is None:
        return prims.reshape(roll(ravel(x), shift, 0), x.shape)
    shifts, axes = as_tuple(shift), as_tuple(axis)
    (count,) = common_shape((len(shifts),), (len(axes),))
    for n in range(count):
        x = _roll_axis(x, shifts[n % len(shifts)], as_axis(axes[n % len(axes)], x.ndim))
    return x


def _roll_axis(x: Array, shift: ArrayLike, axis: int) -> Array:
    length = x.shape[axis]
    if length == 0:
        return x
    if isinstance(shift, Tracer) and shift.dtype.kind in "iu":
        start = prims.sub(length, prims.mod(prims.convert(shift, INDEX), length))
        return prims.slice_axis(prims.concatenate([x, x], axis), axis, start, length)
    shift = as_length(shift, "a shift")
    if isinstance(length, int) or shift not in (0, 1, -1):
        moved = dims.minimum(dims.maximum(shift % length, 0), length)  # 0 if the axis is empty
    else:  # a remainder by a symbolic size is opaque, and the usual shifts need none
        moved = dims.maximum(length - 1, 0) if shift == -1 else dims.minimum(shift, length)
    if moved == 0:
        return x
    kept = length - moved
    pieces = prims.slice_axis(x, axis, kept, moved), prims.slice_axis(x, axis, 0, kept)
    return prims.concatenate(pieces, axis)
