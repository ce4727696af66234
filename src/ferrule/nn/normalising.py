"""Softmax and its kin, which work along an axis, written so that large inputs do not overflow.

A score of -inf is cut off by `where`, so that its derivative counts for nothing even if infinite.
"""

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


def _widened(x: ArrayLike) -> Array:
    """Half precision is too narrow for a square, or for a sum of many terms."""
    x = floating(x)
    return x.astype("float32") if x.dtype == "float16" else x


def _dtype_with(x: ArrayLike, other: ArrayLike | None) -> DTypeLike:
    given = [] if other is None else [xp.asarray(other) if isinstance(other, Sequence) else other]
    return xp.result_type(floating(x), *given)


def _scores(x: ArrayLike, where: ArrayLike | None) -> Array:
    return _widened(x) if where is None else xp.where(where, _widened(x), -xp.inf)


def _unless(absent: Array, x: Array) -> Array:
    return xp.where(absent, -xp.inf, x)


def _shifted(x: Array, axis: Axis, b: ArrayLike | None = None) -> tuple[Array, Array, Array]:
    """The largest score that has a weight; a finite shift; and the scores less that shift."""
    counted = xp.real(x) if b is None else _unless(xp.equal(b, 0), xp.real(x))
    # The shift keeps `exp` from overflowing. It cancels, so it needs no derivative.
    largest = xp.max(lax.stop_gradient(counted), axis, keepdims=True, initial=-xp.inf)
    shift = xp.where(xp.isfinite(largest), largest, 0)
    shifted, absent = x - shift, x == -xp.inf
    if b is not None:  # a term of weight 0 must not overflow
        absent = absent | (xp.equal(b, 0) & ~xp.isfinite(xp.exp(lax.stop_gradient(shifted))))
    return largest, shift, _unless(absent, shifted)


def logsumexp(
    a: ArrayLike,
    axis: Axis = None,
    b: ArrayLike | None = None,
    keepdims: bool = False,
    return_sign: bool = False,
    where: ArrayLike | None = None,
) -> Any:
    """`log(sum(b * exp(a)))`. With `return_sign`, the log of the sum's size, and its sign."""
    x, dtype = _scores(a, where), _dtype_with(a, b)
    largest, shift, shifted = _shifted(x, axis, b)
    terms, top = xp.exp(shifted), (shifted == 0).astype(x.dtype)

    def summed(values: Array) -> Array:
        return xp.sum(values if b is None else values * b, axis, keepdims=True)

    # The terms at the top are exactly 1, and would round the others away.
    excess = summed(terms - top) + (summed(top) - 1)
    if b is None and x.dtype.kind == "f":
        total, logarithm, empty = 1 + excess, xp.log1p(excess), largest == -xp.inf
    else:  # the sum may be far below 1
        total, near = summed(terms), xp.log1p(excess)
        usual = xp.log(abs(total) if return_sign else total)
        logarithm = xp.where(abs(excess) < 0.5, xp.real(near) if return_sign else near, usual)
        empty = xp.all(shifted == -xp.inf, axis, keepdims=True)

    def finished(values: Array, dtype: DTypeLike) -> Array:
        return (values if keepdims else xp.squeeze(values, axis)).astype(dtype)

    result = _unless(empty, logarithm + shift)
    if return_sign:
        return finished(result, xp.finfo(dtype).dtype), finished(xp.sign(total), dtype)
    return finished(result, dtype)


def logmeanexp(
    x: ArrayLike, axis: Axis = None, where: ArrayLike | None = None, keepdims: bool = False
) -> Array:
    """`log(mean(exp(x)))`."""
    wide = _widened(x)
    count = xp.sum(xp.ones_like(xp.real(wide)), axis, keepdims=keepdims, where=where)
    total = logsumexp(wide, axis, keepdims=keepdims, where=where)
    return (total - xp.log(count)).astype(floating(x).dtype)


def standardize(
    x: ArrayLike,
    axis: Axis = -1,
    mean: ArrayLike | None = None,
    variance: ArrayLike | None = None,
    epsilon: ArrayLike = 1e-5,
    where: ArrayLike | None = None,
) -> Array:
    """`(x - mean) / sqrt(variance + epsilon)`, with those of `x` along `axis` by default."""
    dtype, x = _dtype_with(x, mean), _widened(x)
    centred = x - (xp.mean(x, axis, keepdims=True, where=where) if mean is None else mean)
    if variance is None:  # in units of the largest distance, whose square may be out of range
        sizes = abs(lax.stop_gradient(centred))
        unit = xp.max(sizes, axis, keepdims=True, initial=0, where=where)
        unit = xp.maximum(unit, xp.sqrt(lax.stop_gradient(xp.abs(epsilon))).astype(unit.dtype))
        centred, epsilon = centred / unit, epsilon / unit / unit
        variance = xp.mean(centred * centred, axis, keepdims=True, where=where)
    return (centred / xp.sqrt(xp.add(variance, epsilon).astype(centred.dtype))).astype(dtype)


def log_softmax(x: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None) -> Array:
    """The log of `softmax`; minus infinity for a score that is, and outside `where`."""
    scores = _scores(x, where)
    *_, shifted = _shifted(scores, axis)
    terms, top = xp.exp(shifted), shifted == 0
    peak, rest = (xp.sum(terms, axis, keepdims=True, where=part) for part in (top, ~top))
    # A confident class has a formula of its own, since its value and its derivative are both tiny.
    confident = top & (peak == 1) & (abs(rest) < 1)
    result = xp.where(confident, -xp.log1p(rest / peak), shifted - xp.log(peak + rest))
    return _unless(scores == -xp.inf, result).astype(floating(x).dtype)


def softmax(x: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None) -> Array:
    """`exp(x)` scaled to sum to 1 along `axis`; 0 for a score of -inf, and outside `where`."""
    scores = _scores(x, where)
    weights = xp.exp(_shifted(scores, axis)[-1])
    result = xp.where(scores == -xp.inf, 0, weights / xp.sum(weights, axis, keepdims=True))
    return result.astype(floating(x).dtype)


def one_hot(
    x: ArrayLike, num_classes: int, *, dtype: DTypeLike | None = None, axis: int = -1
) -> Array:
    """A new axis of `num_classes` that is 1 at each label; all 0 for a label out of range."""
    matches = xp.expand_dims(x, -1) == xp.arange(num_classes)
    return xp.moveaxis(matches, -1, axis).astype(dtype)
