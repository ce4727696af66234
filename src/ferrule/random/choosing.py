"""Shuffling, and choosing among given things."""

from __future__ import annotations

from typing import Any

import numpy as np

from ferrule import numpy as xp
from ferrule import ops
from ferrule.core import dims
from ferrule.core.array import Array, HostArray
from ferrule.core.dims import Dim
from ferrule.core.source import located
from ferrule.lax import top_k
from ferrule.numpy.arguments import as_axis, as_length, as_shape
from ferrule.numpy.conversion import cast, to_array
from ferrule.numpy.promotion import FLOAT64, stretch
from ferrule.ops.checks import shape_error
from ferrule.random.basic import randint
from ferrule.random.continuous import gumbel
from ferrule.random.keys import draw, open_unit


def permutation(key: Any, x: Any, axis: int = 0, independent: bool = False) -> Array:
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


def _require_enough(name: str, count: Any, available: Any, replace: bool) -> None:
    if dims.lower_bound(count) > 0 and dims.upper_bound(available - (1 if replace else count)) < 0:
        raise ValueError(
            located(
                f"{name} cannot draw {count} from {available} things. Give it more to choose from"
                f"{'' if replace else ', or pass replace=True'}."
            )
        )


def categorical(
    key: Any, logits: Any, axis: int = -1, shape: Any = None, replace: bool = True
) -> Array:
    """Indices along `axis`, with the probabilities `softmax(logits, axis)`.

    `shape` ends with the other axes of `logits`. Without `replace`, the draws along its leading
    axes all differ.
    """
    logits = xp.moveaxis(cast(logits, FLOAT64), axis, -1)
    batch, classes = logits.shape[:-1], logits.shape[-1]
    shape = batch if shape is None else as_shape(shape)
    scores = stretch(logits, (*shape, classes))
    leading = len(shape) - len(batch)
    count = dims.product(shape[:leading])
    _require_enough("categorical", count, classes, replace)
    # The largest of logits with Gumbel noise is a draw, and those after it are the next draws.
    if replace:
        return xp.argmax(scores + gumbel(key, scores.shape), -1)
    _, chosen = top_k(logits + gumbel(key, (*shape[leading:], classes)), count)
    return ops.reshape(xp.moveaxis(chosen, -1, 0), shape)


def choice(
    key: Any, a: Any, shape: Any = (), replace: bool = True, p: Any = None, axis: int = 0
) -> Array:
    """Items of `a` along `axis`, or of `arange(a)`, with chances in proportion to `p`."""
    if isinstance(a, (int, Dim)) or not (a := to_array(a)).shape:
        return _positions(key, as_length(a, "the number to choose from"), shape, replace, p)
    return xp.take(a, _positions(key, a.shape[as_axis(axis, a.ndim)], shape, replace, p), axis)


def _positions(key: Any, length: Any, shape: Any, replace: bool, p: Any) -> Array:
    shape = as_shape(shape)
    count = dims.product(shape)
    _require_enough("choice", count, length, replace)
    if count == 0:
        return xp.zeros(shape, int)
    if p is None:
        if replace:
            return randint(key, shape, 0, length)
        return ops.reshape(permutation(key, length)[:count], shape)
    weights = cast(p, FLOAT64)
    if weights.shape != (length,):
        raise shape_error(
            f"choice has {length} things, but p has shape {weights.shape}. Give one weight each."
        )
    _check_weights(weights, 1 if replace else count)
    if not replace:
        return categorical(key, xp.log(weights), shape=shape, replace=False)
    totals = xp.cumsum(weights)
    return xp.searchsorted(totals, totals[-1] * open_unit(key, shape))


def _check_weights(weights: Array, needed: Any) -> None:
    """Raise if the weights are known, and cannot give so many different things."""
    if not isinstance(weights, HostArray) or isinstance(needed, Dim):
        return
    values = np.asarray(weights)
    if not np.all((values >= 0) & (values < np.inf)) or np.count_nonzero(values) < needed:
        raise ValueError(
            located(f"choice needs finite weights p >= 0, at least {needed} of them above 0.")
        )
