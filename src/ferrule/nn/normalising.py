"""Softmax and its kin, which work along an axis, written so that large inputs do not overflow.

A score of -inf is cut off by `where`, so that its derivative counts for nothing even if infinite.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ferrule import lax
from ferrule import numpy as xp
from ferrule import primitives as prims
from ferrule.core.array import Array
from ferrule.core.trace import Tracer
from ferrule.nn.activations import floating
from ferrule.numpy.arguments import Axis, as_axes
from ferrule.numpy.reductions import keeping
from ferrule.primitives.logic import with_derivative_of
from ferrule.typing import ArrayLike, DTypeLike


def _widened(x: ArrayLike) -> Array:
    """Half precision is too narrow for a square, or for a sum of many terms."""
    x = floating(x)
    return x.astype("float32") if x.dtype == "float16" else x


def _dtype_with(x: ArrayLike, other: ArrayLike | None) -> DTypeLike:
    if other is None:
        return floating(x).dtype
    return xp.result_type(floating(x), xp.asarray(other) if isinstance(other, Sequence) else other)


class _Scores:
    """Scores less the largest that has a weight, so that `exp` cannot overflow.

    Eager calls are short, and so this binds the primitives directly.
    """

    def __init__(
        self, x: ArrayLike, axis: Axis, where: ArrayLike | None, b: ArrayLike | None = None
    ) -> None:
        scores = _widened(x) if where is None else xp.where(where, _widened(x), -xp.inf)
        if b is not None:
            scores, b = xp.broadcast_arrays(scores, b)
        self.axes, self.shape = as_axes(axis, scores.ndim), scores.shape
        # The shift cancels, so it needs no derivative.
        counted = xp.real(prims.stop_gradient(scores))
        if b is not None:
            counted = xp.where(xp.equal(b, 0), -xp.inf, counted)
        self.largest = prims.reduce_max(counted, self.axes)
        self.shift = prims.select(prims.is_finite(self.largest), self.largest, 0)
        shifted = prims.sub(scores, self.spread(prims.convert(self.shift, scores.dtype)))
        self.absent = prims.eq(scores, -xp.inf)
        if b is not None:  # a term of weight 0 must not overflow
            self.absent |= xp.equal(b, 0) & ~xp.isfinite(xp.exp(prims.stop_gradient(shifted)))
        self.shifted = _unless(self.absent, -xp.inf, shifted)
        if b is None and self.shifted is not shifted:  # equal values, so only derivatives select
            self.shifted = with_derivative_of(shifted, self.shifted)

    def sum(self, x: Array) -> Array:
        return prims.reduce_sum(x, self.axes)

    def spread(self, reduced: Array) -> Array:
        kept = [axis for axis in range(len(self.shape)) if axis not in self.axes]
        return prims.broadcast_in_dim(reduced, self.shape, kept) if kept else reduced

    def tops(self) -> Array:
        """1 for each largest score, and 0 for the others."""
        return prims.convert(prims.eq(self.shifted, 0), self.shifted.dtype)

    def excess(self, terms: Array, tops: Array) -> Array:
        """`sum(terms) - 1`. The `tops` are summed apart, since they would round the rest away."""
        return prims.add(self.sum(prims.sub(terms, tops)), prims.sub(self.sum(tops), 1))


def _unless(absent: Array, value: float, x: Array) -> Array:
    return x if prims.surely_none(absent) else prims.select(absent, value, x)


def logsumexp(
    a: ArrayLike,
    axis: Axis = None,
    b: ArrayLike | None = None,
    keepdims: bool = False,
    return_sign: bool = False,
    where: ArrayLike | None = None,
) -> Any:
    """`log(sum(b * exp(a)))`. With `return_sign`, the log of the sum's size, and its sign."""
    scores, dtype = _Scores(a, axis, where, b), _dtype_with(a, b)

    def finished(values: Array, dtype: DTypeLike) -> Array:
        return keeping(values, scores.shifted, scores.axes, keepdims).astype(dtype)

    terms, tops = prims.exp(scores.shifted), scores.tops()
    if b is None and terms.dtype.kind == "f" and not return_sign:
        result = prims.add(prims.log1p(scores.excess(terms, tops)), scores.shift)
        return finished(_unless(prims.eq(scores.largest, -xp.inf), -xp.inf, result), dtype)

    weights = 1 if b is None else xp.asarray(b).astype(xp.result_type(terms, dtype))
    total = scores.sum(terms * weights)
    excess = scores.sum((terms - tops) * weights) + (scores.sum(tops * weights) - 1)
    near, usual = xp.log1p(excess), xp.log(abs(total) if return_sign else total)
    logarithm = xp.where(abs(excess) < 0.5, xp.real(near) if return_sign else near, usual)
    result = _unless(xp.all(scores.absent, scores.axes), -xp.inf, logarithm + scores.shift)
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
        inverse = 1 / xp.maximum(unit, float(xp.finfo(unit.dtype).tiny))
        centred, epsilon = centred * inverse, epsilon * inverse * inverse
        variance = xp.mean(centred * centred, axis, keepdims=True, where=where)
    return (centred / xp.sqrt(xp.add(variance, epsilon).astype(centred.dtype))).astype(dtype)


def log_softmax(x: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None) -> Array:
    """The log of `softmax`; minus infinity for a score that is, and outside `where`."""
    scores = _Scores(x, axis, where)
    shifted, tops = scores.shifted, scores.tops()
    if isinstance(shifted, Tracer):
        # The tiny derivative of a confident class would cancel, unless the shift has its tangent.
        count = scores.sum(tops)
        count = prims.select(prims.eq(count, 0), 1, count)
        top = prims.div(scores.sum(prims.mul(shifted, tops)), count)
        shifted = prims.sub(shifted, scores.spread(with_derivative_of(prims.zeros_like(top), top)))
    logarithm = prims.log1p(scores.excess(prims.exp(shifted), tops))
    result = _unless(scores.absent, -xp.inf, prims.sub(shifted, scores.spread(logarithm)))
    return result.astype(floating(x).dtype)


def softmax(x: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None) -> Array:
    """`exp(x)` scaled to sum to 1 along `axis`; 0 for a score of -inf, and outside `where`."""
    scores = _Scores(x, axis, where)
    weights = prims.exp(scores.shifted)
    total = scores.sum(weights)
    result = prims.div(weights, scores.spread(total))
    if isinstance(result, Tracer):
        # The derivatives sum to 0, except that the tiny one of a confident class has cancelled.
        # Taking their sum back out, in proportion to the weights, restores it.
        error = prims.div(scores.sum(result), prims.stop_gradient(total))
        correction = prims.mul(prims.stop_gradient(weights), scores.spread(error))
        result = with_derivative_of(result, prims.sub(result, correction))
    return _unless(scores.absent, 0, result).astype(floating(x).dtype)


def one_hot(
    x: ArrayLike, num_classes: int, *, dtype: DTypeLike | None = None, axis: int = -1
) -> Array:
    """A new axis of `num_classes` that is 1 at each label; all 0 for a label out of range."""
    matches = xp.expand_dims(x, -1) == xp.arange(num_classes)
    return xp.moveaxis(matches, -1, axis).astype(dtype)
