"""Finding where values belong in a sorted array, and picking elements by a condition."""

from __future__ import annotations

import builtins
from collections.abc import Iterable
from typing import Any

import numpy as np

from ferrule import primitives as prims
from ferrule.core.array import Array, ArrayLike
from ferrule.core.source import located
from ferrule.core.types import INDEX, is_inexact
from ferrule.numpy.arguments import SizeLike, numpy_function, require_choice
from ferrule.numpy.conversion import are_eager, cast, to_array
from ferrule.numpy.indexing import take, take_along_axis
from ferrule.numpy.joining import stack
from ferrule.numpy.logic import isnan, where
from ferrule.numpy.occurrences import true_positions
from ferrule.numpy.promotion import promote, stretch
from ferrule.numpy.reductions import all, any
from ferrule.numpy.shapes import along, broadcast_arrays, ravel
from ferrule.primitives.checks import shape_error
from ferrule.primitives.value_checks import checked
from ferrule.system.loading import load

# Up to this length, comparing with every element vectorises, and is quicker than bisecting.
LONGEST_COMPARED = 8
_METHODS = ("scan", "scan_unrolled", "sort", "compare_all")


def _precedes(x: Array, y: Array) -> Array:
    """Whether `sort` puts `x` strictly before `y`."""
    return (x < y) | (isnan(y) & ~isnan(x)) if is_inexact(x.dtype) else x < y


@numpy_function
def searchsorted(
    a: ArrayLike,
    v: ArrayLike,
    side: str = "left",
    sorter: ArrayLike | None = None,
    *,
    method: str = "scan",
) -> Array:
    """Where each of `v` would go in the sorted `a`: before its equals, or after them.

    JAX's choices of `method` all give this result.
    """
    require_choice("searchsorted", "side", side, ("left", "right"))
    require_choice("searchsorted", "method", method, _METHODS)
    table, values = promote(to_array(a), to_array(v))
    if table.ndim != 1:
        raise shape_error(f"searchsorted needs a sorted vector, not shape {table.shape}. Use vmap.")
    if sorter is not None:
        table = take_along_axis(table, stretch(to_array(sorter), table.shape), mode="raise")
    if are_eager(table, values):
        order: Any = side
        return to_array(np.searchsorted(np.asarray(table), np.asarray(values), order))
    table, values = prims.stop_gradient(table), prims.stop_gradient(values)
    (length,) = table.shape

    def passes(element: Array) -> Array:
        return _precedes(element, values) if side == "left" else ~_precedes(values, element)

    def probe(low: Array, width: int | Array) -> Array:
        # From a choice, unlike a product, the compiler can tell that each probe is in range.
        return prims.select(passes(prims.gather(table, [low + (width - 1)])), low + width, low)

    low = prims.full(values.shape, 0, INDEX)
    if isinstance(length, int) and length <= LONGEST_COMPARED:
        return builtins.sum((cast(passes(element), INDEX) for element in table), low)
    # The answer lies from `low` to `low + span`, a range that shrinks alike for every value.
    if isinstance(length, int):
        while length:
            low, length = probe(low, (length + 1) // 2), length // 2
        return low
    return load("ferrule.control.loops").while_loop(
        lambda state: state[1] > 0,
        lambda state: (probe(state[0], (state[1] + 1) // 2), state[1] // 2),
        (low, prims.scalar(length, INDEX)),
    )[0]


@numpy_function
def digitize(x: ArrayLike, bins: ArrayLike, right: bool = False) -> Array:
    """The number of the bin that each of `x` is in, for rising or falling edges `bins`."""
    values, edges = to_array(x), to_array(bins)
    if "c" in (values.dtype.kind, edges.dtype.kind):
        raise TypeError(located("digitize takes real numbers. Use real() or abs() first."))
    side = "left" if right else "right"
    edges = checked(
        lambda e: ~any(e[1:] < e[:-1]) | all(e[1:] <= e[:-1]),
        "the bins of digitize neither rise nor fall. Sort them.",
        edges,
    )
    rising, falls = searchsorted(edges, values, side), any(edges[1:] < edges[:-1])
    return where(falls, edges.shape[0] - searchsorted(edges[::-1], values, side), rising)


def _chosen(
    mask: Array, x: Array, axis: int, size: SizeLike | None, fill_value: ArrayLike
) -> Array:
    positions, found = true_positions(mask, size)
    if found is None:
        return take(x, positions, axis, mode="raise")
    positions = prims.select(found, positions, x.shape[axis])
    return take(x, positions, axis, mode="fill", fill_value=fill_value)


@numpy_function
def compress(
    condition: ArrayLike,
    a: ArrayLike,
    axis: int | None = None,
    out: None = None,
    *,
    size: SizeLike | None = None,
    fill_value: ArrayLike = 0,
) -> Array:
    """The slices along `axis` at which `condition` holds, cut or filled to `size`."""
    mask = to_array(condition)
    if mask.ndim != 1:
        raise shape_error(f"compress needs a vector as its condition, not {mask.shape}. Ravel it.")
    return _chosen(mask, *along(a, axis), size, fill_value)


@numpy_function
def extract(
    condition: ArrayLike, arr: ArrayLike, *, size: SizeLike | None = None, fill_value: ArrayLike = 0
) -> Array:
    """The elements at which `condition` holds, cut or filled to `size`."""
    return _chosen(ravel(condition), ravel(arr), 0, size, fill_value)


@numpy_function
def choose(
    a: ArrayLike, choices: Iterable[ArrayLike], out: None = None, mode: str = "raise"
) -> Array:
    """Element by element, the one of `choices` whose number is in `a`."""
    require_choice("choose", "mode", mode, ("raise", "wrap", "clip"))
    index, *options = broadcast_arrays(a, *promote(*choices))
    if index.dtype.kind not in "biu":
        raise TypeError(located("choose needs integers to choose by. Use astype(int)."))
    index, count = cast(index, INDEX), len(options)
    if mode == "raise":
        index = where(index < 0, index - count, index)  # no counting from the end
    else:
        index = index % count if mode == "wrap" else index.clip(0, count - 1)
    return take_along_axis(stack(options), index[None], 0, mode="raise")[0]
