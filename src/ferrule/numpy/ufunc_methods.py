"""`add.outer`, `maximum.accumulate` and their kin: the methods of functions of two arrays."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from ferrule import primitives as prims
from ferrule.core.array import Array, ArrayLike
from ferrule.core.source import located
from ferrule.numpy import nan_reductions, reductions
from ferrule.numpy.arguments import Axis, as_axes, numpy_function, refuse
from ferrule.numpy.conversion import asarray, cast, to_array
from ferrule.numpy.joining import concatenate
from ferrule.numpy.promotion import stretch
from ferrule.numpy.shapes import merged_last, moveaxis
from ferrule.numpy.ufuncs import BinaryUfunc
from ferrule.primitives.size_checks import requiring
from ferrule.system.loading import load

_REDUCTIONS: dict[str, Callable[..., Array]] = {
    "add": reductions.sum,
    "multiply": reductions.prod,
    "maximum": reductions.max,
    "minimum": reductions.min,
    "fmax": nan_reductions.nanmax,
    "fmin": nan_reductions.nanmin,
    "logical_and": reductions.all,
    "logical_or": reductions.any,
}
_RUNNING: dict[str, Callable[..., Array]] = {
    "add": reductions.cumsum,
    "multiply": reductions.cumprod,
}
_UPDATES = {"maximum": "max", "minimum": "min"} | {
    name: name for name in ("add", "subtract", "multiply", "divide")
}


def _running(function: Callable[..., Array], rows: Array) -> Array:
    """`function` of each row and the result so far."""
    rows = cast(rows, function(rows[:0], rows[:0]).dtype)
    if rows.shape[0] == 0:
        return rows
    first = rows.at[0].get(mode="fill")
    _, rest = load("ferrule.control.loops").scan(
        lambda total, row: (function(total, row),) * 2, first, rows[1:]
    )
    return concatenate([rows[:1], rest])


def give_methods(function: BinaryUfunc) -> None:
    """Give `function` the methods of NumPy's ufunc of the same name."""
    name = function.__name__
    identity = getattr(np, name).identity

    def outer(A: ArrayLike, B: ArrayLike, /, *, dtype: DTypeLike | None = None) -> Array:
        """The function of every element of `A` with every element of `B`."""
        a, b = to_array(A), to_array(B)
        return function(prims.reshape(a, a.shape + (1,) * b.ndim), b, dtype=dtype)

    def accumulate(
        array: ArrayLike, axis: int = 0, dtype: DTypeLike | None = None, out: None = None
    ) -> Array:
        """The running result along `axis`."""
        if name in _RUNNING:
            return _RUNNING[name](array, axis, dtype)
        return moveaxis(_running(function, moveaxis(asarray(array, dtype), axis, 0)), 0, axis)

    def reduce(
        array: ArrayLike,
        axis: Axis = 0,
        dtype: DTypeLike | None = None,
        out: None = None,
        keepdims: bool = False,
        initial: ArrayLike | None = None,
        where: ArrayLike = True,
    ) -> Array:
        """The function applied along `axis`, from the first element to the last."""
        x = asarray(array, dtype)
        if name in _REDUCTIONS:
            options = {} if initial is None else {"initial": initial}
            result = _REDUCTIONS[name](x, axis, keepdims=keepdims, where=where, **options)
            return asarray(result, dtype)
        refuse(f"{name}.reduce", "where", where)
        axes = as_axes(axis, x.ndim)
        rows = moveaxis(merged_last(x, axes), -1, 0)
        if (start := identity if initial is None and rows.shape[0] == 0 else initial) is not None:
            rows = concatenate(
                [stretch(to_array(start).astype(rows.dtype), (1, *rows.shape[1:])), rows]
            )
        rows = requiring(rows, rows.shape[0] - 1, f"{name}.reduce has no elements. Pass initial=.")
        return reductions.keeping(_running(function, rows)[-1], x, axes, keepdims)

    def at(a: ArrayLike, indices: object, b: ArrayLike, /, *, inplace: bool = True) -> Array:
        """`a` with `b` combined into it at `indices`; this needs `inplace=False`."""
        if inplace:
            raise TypeError(
                located(f"arrays are immutable. Write x = x.at[i].{_UPDATES[name]}(y).")
            )
        return getattr(to_array(a).at[indices], _UPDATES[name])(b)

    methods: list[Callable[..., Array]] = [outer, accumulate, reduce]
    for method in [*methods, at] if name in _UPDATES else methods:
        setattr(function, method.__name__, numpy_function(method))
