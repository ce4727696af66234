"""Softmax and its kin, which work along an axis, written so that large inputs do not overflow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from ferrule import lax
from ferrule import numpy as xp
from ferrule.nn.activations import floating
from ferrule.typing import ArrayLike, DTypeLike

if TYPE_CHECKING:
    from ferrule import Array

Axis: TypeAlias = int | Sequence[int] | None


def _masked(x: ArrayLike, where: ArrayLike | None) -> Array:
    return floating(x) if where is None else xp.where(where, floating(x), -xp.inf)


def _shift(x: Array, axis: Axis) -> Array:
    """What to subtract so that `exp` cannot overflow. It cancels, so it needs no slope."""
    top = xp.max(lax.stop_gradient(xp.real(x)), axis, keepdims=True, initial=-xp.inf)
    return xp.where(xp.isfinite(top), top, 0)


def logsumexp(
    a: ArrayLike,
    axis: Axis = None,
    b: ArrayLike | None = None,
    keepdims: bool = False,
    return_sign: bool = False,
    where: ArrayLike | None = None,
) -> Any:
    """`log(sum(b * exp(a)))`. With `return_sign`, the log of the sum's size, and its sign."""
    x = _masked(a, where)
    if b is None:
        shift = _shift(x, axis)
        terms = xp.exp(x - shift)
    else:  # a term of weight 0 must not set the scale, or overflow
        weightless = xp.equal(b, 0)
        shift = _shift(xp.where(weightless, -xp.inf, x), axis)
        overflows = weightless & ~xp.isfinite(xp.exp(lax.stop_gradient(x) - shift))
        terms = xp.exp(xp.where(overflows, -xp.inf, x - shift)) * b
    total = xp.sum(terms, axis, keepdims=keepdims)
    shift = shift.reshape(total.shape)
    return (xp.log(abs(total)) + shift, xp.sign(total)) if return_sign else xp.log(total) + shift


def logmeanexp(
    x: ArrayLike, axis: Axis = None, where: ArrayLike | None = None, keepdims: bool = False
) -> Array:
    """`log(mean(exp(x)))`."""
    count = xp.sum(xp.ones_like(xp.real(floating(x))), axis, keepdims=keepdims, where=where)
    return logsumexp(x, axis, keepdims=keepdims, where=where) - xp.log(count)


def standardize(
    x: ArrayLike,
    axis: Axis = -1,
    mean: ArrayLike | None = None,
    variance: ArrayLike | None = None,
    epsilon: ArrayLike = 1e-5,
    where: ArrayLike | None = None,
) -> Array:
    """`(x - mean) / sqrt(variance + epsilon)`, with those of `x` along `axis` by default."""
    x = floating(x)
    centred = x - (xp.mean(x, axis, keepdims=True, where=where) if mean is None else mean)
    if variance is None:
        variance = xp.mean(centred * centred, axis, keepdims=True, where=where)
    return centred / xp.sqrt(xp.add(variance, epsilon).astype(centred.dtype))


def log_softmax(x: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None) -> Array:
    """The log of `softmax`; minus infinity outside `where`."""
    scores = _masked(x, where)
    shifted = scores - _shift(scores, axis)
    return _masked(shifted - xp.log(xp.sum(xp.exp(shifted), axis, keepdims=True)), where)


def softmax(x: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None) -> Array:
    """`exp(x)` scaled to sum to 1 along `axis`; 0 outside `where`."""
    scores = _masked(x, where)
    weights = xp.exp(scores - _shift(scores, axis))
    shares = weights / xp.sum(weights, axis, keepdims=True)
    return shares if where is None else xp.where(where, shares, 0)


def one_hot(
    x: ArrayLike, num_classes: int, *, dtype: DTypeLike | None = None, axis: int = -1
) -> Array:
    """A new axis of `num_classes` that is 1 at each label; all 0 for a label out of range."""
    matches = xp.expand_dims(x, -1) == xp.arange(num_classes)
    return xp.moveaxis(matches, -1, axis).astype(dtype)
