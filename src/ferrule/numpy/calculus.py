"""Derivatives, integrals and interpolation of sampled functions."""

from __future__ import annotations

import math
from typing import Any, Literal, overload

from ferrule import primitives as prims
from ferrule.core import dims
from ferrule.core.array import Array, ArrayLike
from ferrule.core.source import located
from ferrule.core.types import is_inexact
from ferrule.numpy.arguments import Axis, as_axes, as_axis, numpy_function, require_choice
from ferrule.numpy.arithmetic import absolute, clip
from ferrule.numpy.conversion import Operand, as_operand, cast, to_array
from ferrule.numpy.joining import concatenate, diff
from ferrule.numpy.logic import isfinite, isinf, isnan, where
from ferrule.numpy.promotion import FLOAT64, promote, promote_inexact
from ferrule.numpy.reductions import cumsum, sum
from ferrule.numpy.searching import searchsorted
from ferrule.numpy.shapes import moveaxis, ravel
from ferrule.numpy.sorting import argsort
from ferrule.primitives.checks import shape_error
from ferrule.primitives.logic import with_derivative_of
from ferrule.primitives.size_checks import conformed, requiring, with_size
from ferrule.primitives.value_checks import checked

_SMALLEST_NORMAL = 2.0**-1022


def _even_derivatives(f: Array, h: Operand, order: int) -> list[Array]:
    inside = (f[2:] - f[:-2]) / (2 * h)
    if order == 1:
        return [(f[1] - f[0]) / h, inside, (f[-1] - f[-2]) / h]
    first, last = -1.5 * f[0] + 2 * f[1] - 0.5 * f[2], 0.5 * f[-3] - 2 * f[-2] + 1.5 * f[-1]
    return [first / h, inside, last / h]


def _uneven_derivatives(f: Array, x: Array, order: int) -> list[Array]:
    """The derivatives of the parabola through each three points, from divided differences."""
    h = diff(x)[(..., *[None] * (f.ndim - 1))]
    chord = (f[1:] - f[:-1]) / h
    bend = (chord[1:] - chord[:-1]) / (h[1:] + h[:-1])
    inside = chord[:-1] + bend * h[:-1]
    if order == 1:
        return [chord[0], inside, chord[-1]]
    return [chord[0] - bend[0] * h[0], inside, chord[-1] + bend[-1] * h[-1]]


def _gradient_along(f: Array, axis: int, spacing: Operand, order: int) -> Array:
    lines, length = moveaxis(f, axis, 0), f.shape[axis]
    complaint = f"gradient needs {order + 1} points along axis {axis} of {f.shape}. Give it more."
    lines = requiring(lines, length - order - 1, complaint)
    if not isinstance(spacing, Array) or not spacing.shape:
        first, inside, last = _even_derivatives(lines, spacing, order)
    elif (spacing := conformed(spacing, (length,))).shape == (length,):
        first, inside, last = _uneven_derivatives(lines, promote_inexact(spacing)[0], order)
    else:
        raise shape_error(
            f"gradient has coordinates of shape {spacing.shape} for an axis of {length}. "
            "Give one spacing, or one coordinate for each point."
        )
    derivatives = with_size(concatenate([first[None], inside, last[None]]), 0, length)
    return moveaxis(cast(derivatives, f.dtype), 0, axis)


@overload
def gradient(f: ArrayLike, *varargs: ArrayLike, axis: int, edge_order: int = 1) -> Array: ...
@overload
def gradient(f: ArrayLike, *varargs: ArrayLike, axis: Axis = None, edge_order: int = 1) -> Any: ...
@numpy_function
def gradient(
    f: ArrayLike, *varargs: ArrayLike, axis: Axis = None, edge_order: int = 1
) -> Array | tuple[Array, ...]:
    """The derivative along each axis, by central differences over spacings or coordinates."""
    (values,) = promote_inexact(to_array(f))
    axes, spacings = as_axes(axis, values.ndim), list(map(as_operand, varargs or [1.0]))
    if len(spacings) == 1 and not getattr(spacings[0], "shape", ()):
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise TypeError(
            located(
                f"gradient has {len(spacings)} spacings for {len(axes)} axes. Give one for each."
            )
        )
    if edge_order not in (1, 2):
        raise ValueError(located(f"gradient does not support edge_order={edge_order}. Use 1 or 2."))
    derivatives = tuple(
        _gradient_along(values, a, h, edge_order) for a, h in zip(axes, spacings, strict=True)
    )
    return derivatives[0] if len(derivatives) == 1 else derivatives


@numpy_function
def trapezoid(
    y: ArrayLike, x: ArrayLike | None = None, dx: ArrayLike = 1.0, axis: int = -1
) -> Array:
    """The integral along `axis` of straight lines between the points."""
    values = to_array(y)
    axis = as_axis(axis, values.ndim)
    if x is not None:
        x = to_array(x)
        dx = diff(x)[(..., *[None] * (values.ndim - axis - 1))] if x.ndim == 1 else diff(x, 1, axis)
    before = (slice(None),) * axis
    return sum(
        (values[(*before, slice(1, None))] + values[(*before, slice(-1))]) * as_operand(dx) / 2.0,
        axis,
    )


@numpy_function
def ediff1d(
    ary: ArrayLike, to_end: ArrayLike | None = None, to_begin: ArrayLike | None = None
) -> Array:
    """The differences between neighbours in the flattened array, with values before and after."""
    x = ravel(ary)
    pieces = (to_begin, x[1:] - x[:-1], to_end)
    return concatenate([each for each in pieces if each is not None], None, dtype=x.dtype)


@numpy_function
def unwrap(
    p: ArrayLike,
    discont: ArrayLike | None = None,
    axis: int = -1,
    *,
    period: float | Array = 2 * math.pi,
) -> Array:
    """`p` with whole periods added, so that no step along `axis` exceeds half of one."""
    x = moveaxis(promote(to_array(p), period)[0], axis, -1)
    whole = not is_inexact(x.dtype)
    half = period // 2 if whole else period / 2
    steps = diff(x)
    wrapped = (steps + half) % period - half
    ambiguous = (wrapped == -half) & (steps > 0) & (period % 2 == 0 if whole else True)
    correction = where(ambiguous, half, wrapped) - steps
    correction = where(
        absolute(steps) < (period / 2 if discont is None else discont), 0, correction
    )
    result = concatenate([x[..., :1], x[..., 1:] + cumsum(correction, -1, x.dtype)], -1)
    return moveaxis(result, -1, axis)


def _on_line(x: Array, x0: Array, x1: Array, f0: Array, f1: Array) -> Array:
    """The value at `x` of the line through `(x0, f0)` and `(x1, f1)`."""
    run, rise = x1 - x0, f1 - f0
    slope = rise / where(run == 0, 1, run)
    usual = f0 + slope * (x - x0)
    underflows = (absolute(slope) < _SMALLEST_NORMAL) & (rise != 0)
    is_rare = ~isfinite(usual) | underflows | isinf(run) | (run == 0)

    def careful() -> Array:
        # Differences that overflow are taken of halves, and the fraction replaces the slope.
        width = where(isfinite(run) & isfinite(x - x0), 1.0, 0.5)
        fraction = (x * width - x0 * width) / where(run == 0, 1, x1 * width - x0 * width)
        height = where(isfinite(rise), 1.0, 0.5)
        line = (f0 * height + fraction * (f1 * height - f0 * height)) / height
        # Beside an infinite value the line is lost, but the knots and a level stretch are not.
        lost = with_derivative_of(where(isnan(usual), f1 + slope * (x - x1), usual), usual)
        lost = where((x == x0) | ((f0 == f1) & ~isfinite(slope)), f0, lost)
        result = where(isfinite(x0) & isfinite(x1) & isfinite(f0) & isfinite(f1), line, lost)
        result = where((x == x1) & ((x1 == x0) | ~isfinite(slope)), f1, result)
        # A piece that reaches to infinity is level, at the value of its finite knot.
        for far, near, f_far, f_near in ((x0, x1, f0, f1), (x1, x0, f1, f0)):
            level = isinf(far) & isfinite(near) & isfinite(f_far) & ~isnan(x)
            result = where(level, where(x == far, f_far, f_near), result)
        return result

    return prims.except_where(is_rare, usual, careful)


@numpy_function
def interp(
    x: ArrayLike,
    xp: ArrayLike,
    fp: ArrayLike,
    left: ArrayLike | Literal["extrapolate"] | None = None,
    right: ArrayLike | Literal["extrapolate"] | None = None,
    period: ArrayLike | None = None,
) -> Array:
    """Straight lines through the points `(xp, fp)`, at `x`; `xp` must rise.

    Outside, the result is `left` or `right`: by default the nearest value, or "extrapolate".
    """
    x, knots, values = (
        promote(to_array(each), prims.scalar(0, FLOAT64))[0] for each in (x, xp, fp)
    )
    values = conformed(values, knots.shape)
    if knots.ndim != 1 or knots.shape != values.shape or "c" in (x.dtype.kind, knots.dtype.kind):
        raise shape_error(
            f"interp has knots of {knots.type} and values of {values.type}. "
            "Give two vectors of one length, and real positions."
        )
    values = requiring(values, values.shape[0] - 1, "interp has no points. Give it one or more.")
    if period is not None:
        complaint = "the period of interp is zero. Leave it out."
        period = checked(lambda period: period != 0, complaint, to_array(period))
        period, left, right = absolute(period), None, None
        x, knots = x % period, knots % period
        order = argsort(knots)
        knots, values = knots[order], values[order]
        knots = concatenate([knots[-1:] - period, knots, knots[:1] + period])
        values = concatenate([values[-1:], values, values[:1]])
    last = knots.shape[0] - 1
    lower = clip(searchsorted(knots, x, "right") - 1, 0, dims.maximum(last - 1, 0))
    x0, x1, f0, f1 = (
        prims.gather(each, [i])
        for each in (knots, values)
        for i in (lower, clip(lower + 1, None, last))
    )
    result = _on_line(x, x0, x1, f0, f1)
    for outside, given, nearest in ((x < knots[0], left, 0), (x > knots[-1], right, -1)):
        if isinstance(given, str):
            require_choice("interp", "left or right", given, ("extrapolate",))
        else:
            result = where(outside, values[nearest] if given is None else given, result)
    return result
