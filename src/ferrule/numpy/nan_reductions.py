"""Reductions that leave NaN out. An element that is left out has a derivative of 0."""

from __future__ import annotations

import math
from collections.abc import Callable

from numpy.typing import DTypeLike

from ferrule import primitives as prims
from ferrule.core.array import Array, ArrayLike
from ferrule.core.source import located
from ferrule.core.types import INDEX, is_inexact
from ferrule.numpy import reductions
from ferrule.numpy.arguments import Axis, numpy_function
from ferrule.numpy.conversion import cast, to_array
from ferrule.numpy.logic import isnan
from ferrule.numpy.promotion import stretch
from ferrule.numpy.ufuncs import as_mask
from ferrule.primitives.value_checks import check_code


def _replaced(a: ArrayLike, neutral: float) -> Array:
    x = to_array(a)
    return prims.select(isnan(x), neutral, x) if is_inexact(x.dtype) else x


def _counted(x: Array, where: ArrayLike | None) -> Array:
    mask = as_mask(where)
    return ~isnan(x) if mask is None else ~isnan(x) & stretch(mask, x.shape)


@numpy_function
def nansum(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """`sum`, taking NaN as 0."""
    return reductions.sum(_replaced(a, 0), axis, dtype, None, keepdims, initial, where)


@numpy_function
def nancumsum(
    a: ArrayLike, axis: int | None = None, dtype: DTypeLike | None = None, out: None = None
) -> Array:
    """`cumsum`, taking NaN as 0."""
    return reductions.cumsum(_replaced(a, 0), axis, dtype)


@numpy_function
def nanprod(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """`prod`, taking NaN as 1."""
    return reductions.prod(_replaced(a, 1), axis, dtype, None, keepdims, initial, where)


@numpy_function
def nancumprod(
    a: ArrayLike, axis: int | None = None, dtype: DTypeLike | None = None, out: None = None
) -> Array:
    """`cumprod`, taking NaN as 1."""
    return reductions.cumprod(_replaced(a, 1), axis, dtype)


def _extreme(
    reduce: Callable[..., Array],
    worst: float,
    a: ArrayLike,
    axis: Axis,
    keepdims: bool,
    initial: ArrayLike | None,
    where: ArrayLike | None,
) -> Array:
    x = to_array(a)
    result = reduce(_replaced(x, worst), axis, None, keepdims, initial, where)
    if initial is not None or not is_inexact(x.dtype):
        return result
    return prims.select(reductions.all(isnan(x), axis, keepdims=keepdims), math.nan, result)


def _position(
    extreme: Callable[..., Array], a: ArrayLike, axis: int | None, keepdims: bool
) -> Array:
    x = to_array(a)
    wins = x == extreme(x, axis, keepdims=True)
    found = reductions.any(wins, axis, keepdims=keepdims)
    return prims.add(
        reductions.argmax(wins, axis, keepdims=keepdims),
        check_code(cast(~found, INDEX), _only_nan),
    )


def _only_nan(_: int) -> Exception:
    return ValueError(located("every element is NaN, so none is the extreme. Fill them first."))


@numpy_function
def nanmax(
    a: ArrayLike,
    axis: Axis = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """`max`, ignoring NaN unless there is nothing else."""
    return _extreme(reductions.max, -math.inf, a, axis, keepdims, initial, where)


@numpy_function
def nanargmax(
    a: ArrayLike, axis: int | None = None, out: None = None, *, keepdims: bool = False
) -> Array:
    """`argmax`, ignoring NaN; raises ValueError if there is nothing else."""
    return _position(nanmax, a, axis, keepdims)


@numpy_function
def nanmin(
    a: ArrayLike,
    axis: Axis = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """`min`, ignoring NaN unless there is nothing else."""
    return _extreme(reductions.min, math.inf, a, axis, keepdims, initial, where)


@numpy_function
def nanargmin(
    a: ArrayLike, axis: int | None = None, out: None = None, *, keepdims: bool = False
) -> Array:
    """`argmin`, ignoring NaN; raises ValueError if there is nothing else."""
    return _position(nanmin, a, axis, keepdims)


@numpy_function
def nanmean(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: ArrayLike | None = None,
) -> Array:
    """`mean`, ignoring NaN."""
    x = to_array(a)
    return reductions.mean(x, axis, dtype, None, keepdims, where=_counted(x, where))


def _spread(
    measure: Callable[..., Array],
    a: ArrayLike,
    axis: Axis,
    dtype: DTypeLike | None,
    ddof: ArrayLike,
    keepdims: bool,
    where: ArrayLike | None,
    mean: ArrayLike | None,
    correction: ArrayLike | None,
) -> Array:
    x = to_array(a)
    counted = _counted(x, where)
    options = {"where": counted, "mean": mean, "correction": correction}
    result = measure(_replaced(x, 0), axis, dtype, None, ddof, keepdims, **options)
    enough = reductions.sum(counted, axis, keepdims=keepdims) > (
        ddof if correction is None else correction
    )
    return prims.select(enough, result, math.nan) if is_inexact(x.dtype) else result


@numpy_function
def nanvar(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    ddof: ArrayLike = 0,
    keepdims: bool = False,
    *,
    where: ArrayLike | None = None,
    mean: ArrayLike | None = None,
    correction: ArrayLike | None = None,
) -> Array:
    """`var`, ignoring NaN."""
    return _spread(reductions.var, a, axis, dtype, ddof, keepdims, where, mean, correction)


@numpy_function
def nanstd(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    ddof: ArrayLike = 0,
    keepdims: bool = False,
    *,
    where: ArrayLike | None = None,
    mean: ArrayLike | None = None,
    correction: ArrayLike | None = None,
) -> Array:
    """`std`, ignoring NaN."""
    return _spread(reductions.std, a, axis, dtype, ddof, keepdims, where, mean, correction)
