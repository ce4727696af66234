"""The control of the step's length. Times count from the `origin` of a `Clock`."""

from __future__ import annotations

import enum
from typing import NamedTuple

from ferrule import Array, lax
from ferrule import numpy as xp
from ferrule.scipy.integrate.methods import Attempt, Field, Method, like

# At the edge of the field's domain a solver would creep on for ever, so it stalls after so many
# strikes. A step that gives NaN adds `_STRIKES_FOR_NAN`, and any other takes one away.
_MOST_STRIKES, _STRIKES_FOR_NAN = 10_000, 10


class Status(enum.IntEnum):
    FINE = 0
    TOO_MANY_STEPS = 1
    STALLED = 2
    BAD_TIMES = 3
    BAD_LIMITS = 4
    MOVING_JUMP = 5
    NOT_FINITE = 6  # from the start
    TERMINATED = 7
    NO_ROOM_FOR_STEPS = 8
    NO_ROOM_FOR_EVENTS = 9


class Limits(NamedTuple):
    rtol: Array
    atol: Array
    mxstep: Array
    hmax: Array
    first_step: Array | None = None


class Clock(NamedTuple):
    """The user's times run from `earliest` to `latest`, and `origin` is the nearest of them to 0.

    Counted from there, every time is at least as precise as the user's own.
    """

    origin: Array
    earliest: Array
    latest: Array

    def reading(self, t: Array) -> Array:
        """The user's time at `t`, which no rounding carries past either end."""
        time = self.origin + t
        return time + lax.stop_gradient(xp.clip(time, self.earliest, self.latest) - time)


def on_own_clock(times: Array) -> tuple[Array, Clock]:
    """The times in float64, counted from the origin of their clock."""
    fixed = lax.stop_gradient(times)
    origin = xp.clip(xp.zeros_like(fixed[0]), fixed.min(), fixed.max())
    clock = Clock(*(x.astype(float) for x in (origin, fixed.min(), fixed.max())))
    if times.dtype.kind == "f":
        return times.astype(float) - clock.origin, clock
    return (times - origin).astype(float), clock  # nanoseconds since 1970 do not fit a float64


class Pace(NamedTuple):
    """How a solve is going: the step to try next, how often NaN came of late, and its `Status`."""

    step: Array
    was_rejected: Array
    strikes: Array
    status: Array


def allowed_error(size: Array, limits: Limits) -> Array:
    """For each element of a state whose elements have this `size`."""
    info = xp.finfo(size.dtype)
    relative = xp.maximum(like(limits.rtol, size), 2 * float(info.eps))
    return xp.maximum(like(limits.atol, size), float(info.tiny)) + relative * size


def _scaled_size(x: Array, size: Array, limits: Limits) -> Array:
    """The root mean square of `x`, in units of the error allowed in a state of this `size`."""
    squares = (abs(x) / allowed_error(size, limits)) ** 2
    return xp.sqrt(xp.sum(squares).astype(float) / xp.maximum(x.size, 1))


def error_ratio(method: Method, y: Array, tried: Attempt, limits: Limits) -> Array:
    """At most 1 for a step from `y` that is good enough, and NaN for one that is not finite."""
    size, is_finite = xp.maximum(abs(y), abs(tried.after)), xp.isfinite(tried.after)
    errors = (xp.where(is_finite, error, xp.nan) for error in tried.errors)
    return method.error([_scaled_size(error, size, limits) for error in errors])


def first_pace(
    method: Method,
    field: Field,
    y: Array,
    slope: Array,
    times: Array,
    limits: Limits,
    may_stop: Array,
) -> Pace:
    """A first step from `slope` and a probe of the curvature, as Hairer and Wanner choose it.

    A solve that `may_stop` at an event needs no finite end.
    """
    start, span, changes = times[0], times[-1] - times[0], xp.diff(times)
    ordered = xp.isfinite(span) | (may_stop & xp.isfinite(start))
    ordered &= xp.all(changes >= 0) | xp.all(changes <= 0)
    sound = xp.all(limits.rtol >= 0) & xp.all(limits.atol >= 0)
    sound &= (limits.mxstep > 0) & (limits.hmax > 0)
    if limits.first_step is None:
        size, rate = (_scaled_size(x, abs(y), limits) for x in (y, slope))
        guess = xp.fmin(
            xp.where((size < 1e-5) | (rate < 1e-5), 1e-6, 0.01 * size / rate), abs(span)
        )
        probe = xp.copysign(guess, span)
        change = field(y + like(probe, y) * slope, start + probe) - slope
        most = xp.fmax(rate, _scaled_size(change, abs(y), limits) / guess)
        step = xp.where(most > 1e-15, (0.01 / most) ** (1 / method.error_order), 1e-6)
        step = xp.fmin(100 * guess, step)
    else:
        step, sound = limits.first_step, sound & (limits.first_step > 0)

    status = xp.where(xp.all(xp.isfinite(y) & xp.isfinite(slope)), Status.FINE, Status.NOT_FINITE)
    status = xp.where(xp.isfinite(span) & (limits.hmax < _least_step(span)), Status.STALLED, status)
    status = xp.where(ordered, xp.where(sound, status, Status.BAD_LIMITS), Status.BAD_TIMES)
    return Pace(xp.where(step > 0, step, 1e-6), xp.asarray(False), xp.asarray(0), status)


def _least_step(t: Array) -> Array:
    return 8 * 2.0**-52 * abs(t) + 1e-300


def next_time(pace: Pace, t: Array, end: Array, limits: Limits) -> Array:
    """Where the step to try from `t` ends, which is never past `end`."""
    size = xp.minimum(xp.maximum(pace.step, _least_step(t)), limits.hmax)
    return xp.where(size >= abs(end - t), end, t + xp.copysign(size, end - t))


def judge(
    method: Method, pace: Pace, ratio: Array, t: Array, step: Array, lands: Array
) -> tuple[Array, Pace]:
    """Whether a step with this error `ratio` is accepted, and the pace after it."""
    accepted, size, least = ratio <= 1, abs(step), _least_step(t)
    growth = xp.fmax(0.9 * ratio ** (-1 / method.error_order), 0.2)
    proposal = size * xp.minimum(growth, xp.where(pace.was_rejected, 1.0, 10.0))
    strikes = xp.maximum(pace.strikes + xp.where(xp.isnan(ratio), _STRIKES_FOR_NAN, -1), 0)
    # Rounding may have made the least step a little longer or shorter.
    is_least = xp.where(accepted, ~lands & (size < 0.9 * least), size < 1.1 * least)
    status = xp.where(is_least | (strikes > _MOST_STRIKES), Status.STALLED, pace.status)
    return accepted, Pace(proposal, ~accepted, strikes, status)


def failing(pace: Pace, condition: Array, status: Status) -> Pace:
    """`pace`, with `status` if `condition` holds and nothing else has gone wrong."""
    return pace._replace(status=xp.where(condition & (pace.status == 0), status, pace.status))
