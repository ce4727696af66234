"""Shuffling, and choosing among given things."""

from __future__ import annotations

import math

from ferrule import numpy as xp
from ferrule import primitives as prims
from ferrule.core import dims
from ferrule.core.array import Array, ArrayLike
from ferrule.core.dims import Dim, Size
from ferrule.lax import top_k
from ferrule.numpy.arguments import ShapeLike, as_axis, as_length, as_shape
from ferrule.numpy.conversion import cast, to_array
from ferrule.numpy.promotion import FLOAT64, stretch
from ferrule.primitives.checks import shape_error
from ferrule.primitives.size_checks import requiring, with_size
from ferrule.primitives.value_checks import checked
from ferrule.random.basic import randint
from ferrule.random.continuous import gumbel
from ferrule.random.keys import draw, key_data, open_unit

_UNUSABLE_WEIGHTS = (
    "choice needs finite weights p >= 0, with at least one above 0; without replace, one for each "
    "draw."
)
_UNUSABLE_LOGITS = (
    "categorical needs logits with no NaN, and at least one above -inf; without replace, one for "
    "each draw. Replace a row that is masked out with where()."
)


def permutation(key: ArrayLike, x: ArrayLike, axis: int = 0, independent: bool = False) -> Array:
    """`x` shuffled along `axis`, or `arange(x)` shuffled if it is an integer.

    With `independent`, each line along `axis` is shuffled in a way of its own.
    """
    if isinstance(x, (int, Dim)) or not (x := to_array(x)).shape:
        as_axis(axis, 1)
        return xp.argsort(draw(key, (as_length(x, "the length of a permutation"),)))
    axis = as_axis(axis, x.ndim)
    if independent:
        return xp.take_along_axis(x, xp.argsort(draw(key, x.shape), axis), axis)
    return xp.take(x, permutation(key, x.shape[axis]), axis)


def _if_enough(name: str, key: ArrayLike, count: Size, available: Size, replace: bool) -> Array:
    """`key`, provided that `count` things can be drawn from so many."""
    complaint = (
        f"{name} cannot draw {count} from {available} things. Give it more to choose from"
        f"{'' if replace else ', or pass replace=True'}."
    )
    needed = dims.minimum(count, 1) if replace else count
    return requiring(key_data(key), available - needed, complaint)


def categorical(
    key: ArrayLike,
    logits: ArrayLike,
    axis: int = -1,
    shape: ShapeLike | None = None,
    replace: bool = True,
) -> Array:
    """Indices along `axis`, with the probabilities `softmax(logits, axis)`.

    `shape` ends with the other axes of `logits`. Without `replace`, the draws along its leading
    axes all differ.
    """
    logits = xp.moveaxis(cast(logits, FLOAT64), axis, -1)
    batch, classes = logits.shape[:-1], logits.shape[-1]
    shape = batch if shape is None else as_shape(shape)
    top = xp.max(logits, -1, keepdims=True, initial=-math.inf)
    logits = logits - xp.where(xp.isfinite(top), top, 0)  # or huge logits would swallow the noise
    scores, valid = stretch(logits, (*shape, classes)), top > -math.inf
    leading = len(shape) - len(batch)
    count = dims.product(shape[:leading])
    key = _if_enough("categorical", key, count, classes, replace)
    # The Gumbel-max trick: the `k` largest of the noisy logits are `k` draws without replacement.
    if replace:
        return _provided(valid, xp.argmax(scores + gumbel(key, scores.shape), -1))
    best, chosen = top_k(logits + gumbel(key, (*shape[leading:], classes)), count)
    return prims.reshape(xp.moveaxis(_provided(valid & (best > -math.inf), chosen), -1, 0), shape)


def _provided(valid: Array, chosen: Array) -> Array:
    return checked(lambda _, valid: valid, _UNUSABLE_LOGITS, chosen, valid)


def choice(
    key: ArrayLike,
    a: ArrayLike,
    shape: ShapeLike = (),
    replace: bool = True,
    p: ArrayLike | None = None,
    axis: int = 0,
) -> Array:
    """Items of `a` along `axis`, or of `arange(a)`, with chances in proportion to `p`."""
    if isinstance(a, (int, Dim)) or not (a := to_array(a)).shape:
        return _positions(key, as_length(a, "the number to choose from"), shape, replace, p)
    return xp.take(a, _positions(key, a.shape[as_axis(axis, a.ndim)], shape, replace, p), axis)


def _positions(
    key: ArrayLike, length: Size, shape: ShapeLike, replace: bool, p: ArrayLike | None
) -> Array:
    shape = as_shape(shape)
    count = dims.product(shape)
    key = _if_enough("choice", key, count, length, replace)
    if count == 0:
        return xp.zeros(shape, int)
    if p is None:
        if replace:
            return randint(key, shape, 0, length)
        return prims.reshape(with_size(permutation(key, length)[:count], 0, count), shape)
    weights = cast(p, FLOAT64)
    if weights.shape != (length,):
        raise shape_error(
            f"choice has {length} things, but p has shape {weights.shape}. Give one weight each."
        )
    usable = xp.all((weights >= 0) & (weights < math.inf))
    usable &= xp.count_nonzero(weights) >= (1 if replace else count)
    weights = checked(lambda _, usable: usable, _UNUSABLE_WEIGHTS, weights, usable)
    if not replace:
        return categorical(key, xp.log(weights), shape=shape, replace=False)
    totals = xp.cumsum(weights / xp.max(weights))
    return xp.searchsorted(totals, totals[-1] * open_unit(key, shape))
