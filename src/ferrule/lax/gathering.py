"""`gather` and `scatter` as XLA describes them: a window of the operand for each row of starts.

Both find the same places, laid out as the axes that count windows and then those within one.
"""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from ferrule import numpy as xp
from ferrule import primitives as prims
from ferrule.core import dims
from ferrule.core.array import Array, ArrayLike, HostArray
from ferrule.core.dims import Shape, Size
from ferrule.core.errors import ConcretizationError
from ferrule.core.source import located
from ferrule.core.types import BOOL, INDEX
from ferrule.lax.elementwise import of_one_dtype
from ferrule.lax.slicing import if_it_fits
from ferrule.numpy.arguments import ShapeLike, as_axes, as_shape, require_choice
from ferrule.numpy.conversion import to_array
from ferrule.numpy.lenient import is_lenient
from ferrule.primitives.checks import require_kind, shape_error
from ferrule.primitives.indexing import Combine
from ferrule.primitives.size_checks import is_symbolic

# A window with fewer elements gains nothing from vector code.
_LEAST_SLICED = 16


class GatherDimensionNumbers(NamedTuple):
    """How the axes of a `gather` relate. The last axis of the starts holds one window's."""

    offset_dims: Sequence[int]  # of the result: those that lie within a window
    collapsed_slice_dims: Sequence[int]  # of the operand: a window has size 1 and loses them
    start_index_map: Sequence[int]  # of the operand: the one that each start is for
    operand_batching_dims: Sequence[int] = ()  # of the operand, each in step with one ...
    start_indices_batching_dims: Sequence[int] = ()  # ... of the starts


class ScatterDimensionNumbers(NamedTuple):
    """As `GatherDimensionNumbers`, field by field, with the updates in the result's place."""

    update_window_dims: Sequence[int]
    inserted_window_dims: Sequence[int]
    scatter_dims_to_operand_dims: Sequence[int]
    operand_batching_dims: Sequence[int] = ()
    scatter_indices_batching_dims: Sequence[int] = ()


class GatherScatterMode(enum.StrEnum):
    """What becomes of a window that does not fit. A promise that all do is still checked."""

    CLIP = "clip"
    FILL_OR_DROP = "fill"
    PROMISE_IN_BOUNDS = "promise_in_bounds"


class _Axes(NamedTuple):
    """Either kind of dimension numbers, checked against the arrays."""

    offsets: tuple[int, ...]  # of the result or the updates
    window: tuple[int, ...]  # of the operand, which those run along
    started: tuple[int, ...]  # of the operand
    batched: dict[int, int]  # from an axis of the operand to one of the starts


def _checked_axes(
    name: str, numbers: GatherDimensionNumbers | ScatterDimensionNumbers, x: Array, starts: Array
) -> _Axes:
    if not isinstance(numbers, (GatherDimensionNumbers, ScatterDimensionNumbers)):
        kind = "Gather" if name == "gather" else "Scatter"
        raise TypeError(located(f"{name} needs a {kind}DimensionNumbers, not {numbers!r:.60}."))
    require_kind(f"{name}, as its indices,", starts.type, "iu")

    def require(holds: bool, remedy: str) -> None:
        if not holds:
            raise shape_error(
                f"{numbers} does not fit an operand of shape {x.shape} and indices of shape "
                f"{starts.shape}. {remedy}."
            )

    collapsed, started, batched = (as_axes(axes, x.ndim) for axes in numbers[1:4])
    require(starts.shape[-1:] == (len(started),), "End the indices with a start for each axis")
    require(not set(batched) & {*collapsed, *started}, "Name a batching axis nowhere else")
    partners = as_axes(numbers[4], starts.ndim - 1)
    require(
        [x.shape[axis] for axis in batched] == [starts.shape[axis] for axis in partners],
        "Pair batching axes of equal sizes",
    )
    window = tuple(axis for axis in range(x.ndim) if axis not in collapsed + batched)
    require(len(numbers[0]) == len(window), f"List {len(window)} axes in {numbers._fields[0]}")
    offsets = as_axes(numbers[0], starts.ndim - 1 + len(window))
    require(list(offsets) == sorted(offsets), f"Sort {numbers._fields[0]}")
    return _Axes(offsets, window, started, dict(zip(batched, partners, strict=True)))


def _as_mode(name: str, mode: str | None, if_lenient: str) -> str:
    """One of "raise", "clip" and "fill"."""
    require_choice(name, "mode", mode, (None, "raise", "clip", "fill", "drop", "promise_in_bounds"))
    if mode in (None, "promise_in_bounds"):
        mode = if_lenient if is_lenient.get() else "raise"
    return "fill" if mode == "drop" else mode


@dataclass(frozen=True)
class _Misfit:
    axis: int
    size: Size
    length: Size

    def __call__(self, start: int) -> Exception:
        return IndexError(
            located(
                f"a window of {self.size} that starts {'below 0' if start < 0 else f'at {start}'} "
                f"does not fit axis {self.axis}, which has size {self.length}. To allow it, pass "
                'mode="clip", "fill" or "drop", or use ferrule.lenient_indexing(f).'
            )
        )


def _corners(shape: Shape, starts: Array, sizes: Shape, axes: _Axes, mode: str) -> dict[int, Array]:
    """Where each window starts, by axis. Under "fill" that may be out of range."""
    if starts.dtype.kind == "u":  # converted as it is, a huge start would turn negative
        starts = xp.clip(starts, None, 2**63 - 1)
    starts = if_it_fits(starts.astype(INDEX), sizes, shape)
    corners = {axis: prims.iota(starts.shape[:-1], other) for axis, other in axes.batched.items()}
    for axis, start in zip(axes.started, xp.unstack(starts, axis=-1), strict=True):
        last = shape[axis] - sizes[axis]
        if mode == "clip":
            start = xp.clip(start, 0, last)
        elif mode == "raise":  # the check would count a small negative start from the end
            misfit = _Misfit(axis, sizes[axis], shape[axis])
            start = prims.check_bounds(xp.where(start < 0, -last - 2, start), last + 1, misfit)
        corners[axis] = start
    return corners


def _places(
    x: Array, starts: Array, sizes: Shape, axes: _Axes, mode: str, wraps: bool = False
) -> tuple[Array, list[Array]]:
    """`x`, perhaps with a new first axis, and indices for its leading axes.

    A window that does not fit is wholly out of range: past the end, if its reader `wraps`.
    """
    shape, batch = x.shape, starts.shape[:-1]
    corners = _corners(shape, starts, sizes, axes, mode)
    for axis in axes.started if mode == "fill" else ():
        if wraps or sizes[axis] != 1:
            start, last = corners[axis], shape[axis] - sizes[axis]
            corners[axis] = xp.where((start < 0) | (start > last), shape[axis], start)

    whole = [axis for axis in axes.window if axis not in corners and sizes[axis] == shape[axis]]
    count = len(shape)
    while count - 1 in whole:  # those at the end need no index
        count -= 1
    grid = (*batch, *(sizes[axis] for axis in axes.window if axis < count))
    if count == 0:
        return x[None], [prims.full(grid, 0, INDEX)]
    places = []
    for axis in range(count):
        corner = corners.get(axis, prims.full(batch, 0, INDEX))
        place = prims.broadcast_in_dim(corner, grid, range(len(batch)))
        if axis in axes.window:
            place += prims.iota(grid, len(batch) + axes.window.index(axis))
        places.append(place)
    return x, places


def _one_window(
    x: Array, starts: Array, sizes: Shape, axes: _Axes, mode: str
) -> tuple[list[Size | Array], Array] | None:
    """The origin of the only window, if it is better read as a slice; and whether it fits."""
    if any(size != 1 for size in starts.shape[:-1]) or is_symbolic(x.shape, sizes) or not x.size:
        return None
    corners = _corners(x.shape, starts, sizes, axes, mode)
    origin: list[Size | Array] = [0] * x.ndim
    fits = prims.scalar(True, BOOL)
    for axis in axes.started:
        start, last = prims.reshape(corners[axis], ()), x.shape[axis] - sizes[axis]
        origin[axis] = start
        with contextlib.suppress(ConcretizationError):
            if mode != "raise" and 0 <= (known := int(start)) <= last:
                origin[axis] = known
                continue
        if mode == "fill":
            fits &= (start >= 0) & (start <= last)
    is_moving = any(isinstance(start, Array) for start in origin)
    return None if is_moving and dims.product(sizes) < _LEAST_SLICED else (origin, fits)


def gather(
    operand: ArrayLike,
    start_indices: ArrayLike,
    dimension_numbers: GatherDimensionNumbers,
    slice_sizes: ShapeLike,
    *,
    unique_indices: bool = False,
    indices_are_sorted: bool = False,
    mode: str | None = None,
    fill_value: ArrayLike | None = None,
) -> Array:
    """The window of `slice_sizes` at each row of `start_indices`, none counted from the end.

    One that does not fit raises IndexError, unless `mode` is "clip", which moves it to fit, or
    "fill", which gives `fill_value` for all of it.
    """
    x, starts, sizes = to_array(operand), to_array(start_indices), as_shape(slice_sizes)
    axes = _checked_axes("gather", dimension_numbers, x, starts)
    if len(sizes) != x.ndim or any(n != 1 for a, n in enumerate(sizes) if a not in axes.window):
        raise shape_error(
            f"slice_sizes is {sizes} for an operand of shape {x.shape}. Give a size for each "
            "axis, and 1 for those that are collapsed or batching axes."
        )
    mode = _as_mode("gather", mode, "clip")
    if mode == "fill":
        x, places = _places(x, starts, sizes, axes, mode, wraps=True)
        windows = x.at[tuple(places)].get(mode=mode, fill_value=fill_value)
    elif window := _one_window(x, starts, sizes, axes, mode):
        shape = (*starts.shape[:-1], *(sizes[axis] for axis in axes.window))
        windows = prims.reshape(prims.slice(x, window[0], sizes), shape)
    else:
        windows = prims.gather(*_places(x, starts, sizes, axes, mode))
    return xp.moveaxis(windows, range(starts.ndim - 1, windows.ndim), axes.offsets)


def _updated(
    x: Array,
    update: Array,
    origin: Sequence[Size | Array],
    fits: Array,
    combine: Literal["set", "add"],
) -> Array:
    if not (isinstance(fits, HostArray) and fits):
        nothing = prims.scalar(np.array(-0.0).astype(x.dtype), x.dtype)
        old = prims.slice(x, origin, update.shape) if combine == "set" else nothing
        update = prims.select(fits, update, old)
    return prims.update_slice(x, update, origin, combine=combine)


def _scattering(name: str, combine: Combine, verb: str) -> Callable[..., Array]:
    def function(
        operand: ArrayLike,
        scatter_indices: ArrayLike,
        updates: ArrayLike,
        dimension_numbers: ScatterDimensionNumbers,
        *,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
        mode: str | None = None,
    ) -> Array:
        (x, updates), starts = of_one_dtype(name, operand, updates), to_array(scatter_indices)
        axes, batch = _checked_axes(name, dimension_numbers, x, starts), starts.shape[:-1]
        others = tuple(n for axis, n in enumerate(updates.shape) if axis not in axes.offsets)
        if others != batch or updates.ndim != len(batch) + len(axes.offsets):
            raise shape_error(
                f"{name} has updates of shape {updates.shape} for indices of shape {starts.shape}. "
                f"Give them the window's axes at {axes.offsets}, and otherwise the shape {batch}."
            )
        windows = xp.moveaxis(updates, axes.offsets, range(len(batch), updates.ndim))
        extents = dict(zip(axes.window, windows.shape[len(batch) :], strict=True))
        sizes = tuple(extents.get(axis, 1) for axis in range(x.ndim))
        mode = _as_mode(name, mode, "drop")
        if combine in ("set", "add") and (window := _one_window(x, starts, sizes, axes, mode)):
            return _updated(x, prims.reshape(windows, sizes), *window, combine)
        target, places = _places(x, starts, sizes, axes, mode)
        return prims.reshape(prims.scatter(target, windows, places, combine), x.shape)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"`operand`, with each window that `gather` would read {verb} its update."
    return function


scatter = _scattering("scatter", "set", "replaced by")
scatter_add = _scattering("scatter_add", "add", "increased by")
scatter_mul = _scattering("scatter_mul", "mul", "multiplied by")
scatter_min = _scattering("scatter_min", "min", "lowered to at most")
scatter_max = _scattering("scatter_max", "max", "raised to at least")
