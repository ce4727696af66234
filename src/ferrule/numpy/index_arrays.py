"""Making arrays of indices, and the bracket shorthands `mgrid`, `ogrid`, `r_` and `c_`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ferrule import primitives as prims
from ferrule.core import dims
from ferrule.core.array import Array, ArrayLike
from ferrule.core.dims import Size
from ferrule.core.memory import require_memory
from ferrule.core.source import located
from ferrule.core.types import BOOL, INDEX
from ferrule.numpy.arguments import (
    ShapeLike,
    SizeLike,
    as_integer,
    as_length,
    as_pair,
    as_shape,
    numpy_function,
    require_choice,
)
from ferrule.numpy.conversion import cast, to_array
from ferrule.numpy.creation import arange, indices, linspace, meshgrid
from ferrule.numpy.joining import concatenate, stack
from ferrule.numpy.logic import where
from ferrule.numpy.occurrences import flatnonzero, nonzero
from ferrule.numpy.promotion import promote
from ferrule.primitives.checks import shape_error
from ferrule.primitives.size_checks import is_symbolic


def _range_of(entry: object) -> Array:
    """A slice as values. An imaginary step is a number of points, the stop included."""
    if not isinstance(entry, slice):
        raise TypeError(located(f"a grid cannot use {entry!r:.40}. Write start:stop:step."))
    start = 0 if entry.start is None else entry.start
    if isinstance(entry.step, (complex, np.complexfloating)):
        return linspace(start, entry.stop, int(abs(complex(entry.step))))
    return arange(start, entry.stop, entry.step)


class _Grid:
    """`mgrid[0:2, 0:1:5j]` stacks each range spread over the grid; `ogrid` leaves them sparse."""

    def __init__(self, sparse: bool) -> None:
        self._sparse = sparse

    def __getitem__(self, index: slice | tuple[slice, ...]) -> Any:
        if not isinstance(index, tuple):
            return _range_of(index)
        grids = meshgrid(*promote(*map(_range_of, index)), sparse=self._sparse, indexing="ij")
        return grids if self._sparse else stack(grids)


class _Joiner:
    """`r_[0:3, x, 1]` joins ranges, arrays and numbers end to end; `c_` joins them as columns.

    A first item "axis,rank,place" names the axis to join along, the least number of axes, and
    where among them those of a smaller item go.
    """

    def __init__(self, *layout: int) -> None:
        self._layout = layout

    def __getitem__(self, index: ArrayLike | slice) -> Array:
        items, layout = list(index) if isinstance(index, tuple) else [index], self._layout
        if items and isinstance(directive := items[0], str):
            del items[0]
            if not re.fullmatch(r" *-?\d+( *, *-?\d+){0,2} *", directive):
                raise ValueError(
                    located(f'{directive!r} is not supported. Write "axis,rank,place".')
                )
            given = tuple(map(int, directive.split(",")))
            layout = given + layout[len(given) :]
        axis, rank, place = layout
        pieces = []
        for x in promote(*(_range_of(item) if isinstance(item, slice) else item for item in items)):
            spare = max(rank - x.ndim, 0)
            before = place if place >= 0 else place + spare + 1
            pieces.append(
                prims.reshape(x, (*[1] * min(before, spare), *x.shape, *[1] * (spare - before)))
            )
        return concatenate(pieces, axis)


mgrid, ogrid = _Grid(sparse=False), _Grid(sparse=True)
r_, c_ = _Joiner(0, 1, -1), _Joiner(-1, 2, 0)


@numpy_function
def ix_(*args: ArrayLike) -> tuple[Array, ...]:
    """Vectors of indices, shaped so that together they index every combination."""
    vectors = list(map(to_array, args))
    if any(x.ndim != 1 for x in vectors):
        raise shape_error("ix_ takes one vector for each axis. Use ravel() first.")
    vectors = [flatnonzero(x) if x.dtype == BOOL or x.size == 0 else x for x in vectors]
    return meshgrid(*vectors, sparse=True, indexing="ij")


@numpy_function
def fromfunction(
    function: Callable[..., Any], shape: ShapeLike, *, dtype: DTypeLike = float
) -> Any:
    """`function` of the arrays of each element's position along each axis."""
    return function(*indices(shape, dtype))


@numpy_function
def diag_indices(n: SizeLike, ndim: int = 2) -> tuple[Array, ...]:
    """The indices of the main diagonal of an array of `ndim` axes of size `n`."""
    return (arange(as_length(n, "n")),) * as_integer(ndim, "ndim")


@numpy_function
def diag_indices_from(arr: ArrayLike) -> tuple[Array, ...]:
    """The indices of the main diagonal of `arr`."""
    shape = to_array(arr).shape
    if len(shape) < 2 or len(set(shape)) > 1:
        raise shape_error(f"shape {shape} has no main diagonal. Give two equal axes or more.")
    return diag_indices(shape[0], len(shape))


def _triangle_indices(
    n: SizeLike, k: SizeLike, m: SizeLike | None, lower: bool
) -> tuple[Array, ...]:
    rows, columns = as_length(n, "n"), as_length(n if m is None else m, "m")
    k = as_length(k, "k")

    def sum_up_to(last: Size) -> Size:
        last = dims.maximum(last, 0)
        return last * (last + 1) // 2

    # Row i has i + k + 1 elements up to diagonal k, but never under 0 nor over `columns`.
    edge = k if lower else k - 1
    count = sum_up_to(rows + edge) - sum_up_to(edge)
    count -= sum_up_to(rows + edge - columns) - sum_up_to(edge - columns)
    count = count if lower else rows * columns - count
    if not is_symbolic((rows, columns, k)):
        # NumPy makes a mask of the whole matrix first.
        require_memory(int(rows * columns + 2 * INDEX.itemsize * count), "indexing this triangle")
        in_numpy: Any = np.tril_indices if lower else np.triu_indices
        return tuple(map(to_array, in_numpy(rows, k, columns)))
    below = prims.iota((rows, columns), 1) <= prims.iota((rows, columns), 0) + edge
    return nonzero(below if lower else ~below, size=count)


@numpy_function
def tril_indices(n: SizeLike, k: int = 0, m: SizeLike | None = None) -> tuple[Array, ...]:
    """The indices on and below the diagonal `k` of an n by m matrix."""
    return _triangle_indices(n, k, m, lower=True)


@numpy_function
def triu_indices(n: SizeLike, k: int = 0, m: SizeLike | None = None) -> tuple[Array, ...]:
    """The indices on and above the diagonal `k` of an n by m matrix."""
    return _triangle_indices(n, k, m, lower=False)


@numpy_function
def tril_indices_from(arr: ArrayLike, k: int = 0) -> tuple[Array, ...]:
    """`tril_indices` for the shape of the matrix `arr`."""
    rows, columns = as_pair(to_array(arr).shape, "the shape of the matrix")
    return tril_indices(rows, k, columns)


@numpy_function
def triu_indices_from(arr: ArrayLike, k: int = 0) -> tuple[Array, ...]:
    """`triu_indices` for the shape of the matrix `arr`."""
    rows, columns = as_pair(to_array(arr).shape, "the shape of the matrix")
    return triu_indices(rows, k, columns)


@numpy_function
def mask_indices(n: SizeLike, mask_func: Callable[..., Any], k: int = 0) -> tuple[Array, ...]:
    """The indices of an n by n matrix that `mask_func(matrix, k)` keeps."""
    return nonzero(mask_func(prims.full(as_shape((n, n)), 1, INDEX), k))


@dataclass(frozen=True)
class _Outside:
    size: Size

    def __call__(self, _: int) -> Exception:
        return ValueError(
            located(f"an index is outside a size of {self.size}. Keep it from 0 to below that.")
        )


def _integers(name: str, value: ArrayLike) -> Array:
    x = to_array(value)
    if x.dtype.kind not in "biu":
        raise TypeError(located(f"{name} takes integers, not {x.dtype}. Use astype(int)."))
    return cast(x, INDEX)


def _inside(index: Array, size: Size) -> Array:
    return prims.check_bounds(where(index < 0, size, index), size, _Outside(size))


@numpy_function
def unravel_index(indices: ArrayLike, shape: ShapeLike, order: str = "C") -> tuple[Array, ...]:
    """For positions in a flattened array of `shape`, the index along each axis."""
    require_choice("unravel_index", "order", order, ("C", "F"))
    direction, sizes = -1 if order == "C" else 1, as_shape(shape)
    rest, found = _inside(_integers("unravel_index", indices), dims.product(sizes)), []
    for size in sizes[::direction]:
        rest, index = rest // size, rest % size
        found.append(index)
    return tuple(found[::direction])


@numpy_function
def ravel_multi_index(
    multi_index: Iterable[ArrayLike],
    dims: ShapeLike,
    mode: str | Sequence[str] = "raise",
    order: str = "C",
) -> Array:
    """For an index along each axis of the shape `dims`, the position in the flattened array."""
    require_choice("ravel_multi_index", "order", order, ("C", "F"))
    sizes, given = as_shape(dims), [_integers("ravel_multi_index", x) for x in multi_index]
    modes = [mode] * len(sizes) if isinstance(mode, str) else list(mode)
    if not len(given) == len(modes) == len(sizes):
        raise shape_error(f"the shape {sizes} has {len(sizes)} axes. Give an index for each.")
    position, axes = to_array(0), list(zip(given, sizes, modes, strict=True))
    for index, size, rule in axes if order == "C" else reversed(axes):
        require_choice("ravel_multi_index", "mode", rule, ("raise", "wrap", "clip"))
        if rule != "raise":
            index = index % size if rule == "wrap" else index.clip(0, size - 1)
        position = position * size + _inside(index, size)
    return position
