"""One step of Dormand and Prince's Runge-Kutta pair of orders 5 and 4, and the choice of the next.

The state is one vector. Times and steps are float64 whatever its dtype, and steps are signed.
Times count from the `origin` of a `Clock`.
"""

from __future__ import annotations

import enum
import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ferrule import lax
from ferrule import numpy as xp
from ferrule.core.array import Array

Field = Callable[[Array, Array], Array]

_NODES = (1 / 5, 3 / 10, 4 / 5, 8 / 9, 1.0)
_STAGES = (
    (1 / 5,),
    (3 / 40, 9 / 40),
    (44 / 45, -56 / 15, 32 / 9),
    (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
    (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
)
_SOLUTION = (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84)
_ERROR = (71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)
_QUARTIC_TERM = (
    -12715105075 / 11282082432,
    0,
    87487479700 / 32700410799,
    -10690763975 / 1880347072,
    701980252875 / 199316789632,
    -1453857185 / 822651844,
    69997945 / 29380423,
)
# A solver pressed against the edge of the field's domain would creep along it for ever.
_MOST_STRIKES, _STRIKES_FOR_NAN = 10_000, 10


class Status(enum.IntEnum):
    FINE = 0
    TOO_MANY_STEPS = 1
    STALLED = 2
    BAD_TIMES = 3
    BAD_LIMITS = 4
    MOVING_JUMP = 5
    NOT_FINITE = 6  # from the start, which gives NaN without raising


class Limits(NamedTuple):
    rtol: Array
    atol: Array
    mxstep: Array
    hmax: Array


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


class Pace(NamedTuple):
    """How a solve is going: the step to try next, how often NaN came of late, and its `Status`."""

    step: Array
    strikes: Array
    status: Array


def like(x: Array, y: Array) -> Array:
    """The real number `x` in the precision of `y`."""
    return x.astype(xp.finfo(y.dtype).dtype)


def _combined(weights: Sequence[float], stages: Sequence[Array], step: Array) -> Array:
    terms = (weight * stage for weight, stage in zip(weights, stages, strict=True) if weight)
    return like(step, stages[0]) * functools.reduce(operator.add, terms)


def advance(
    field: Field, y: Array, t: Array, step: Array, dydt: Array
) -> tuple[Array, list[Array]]:
    """The state a step after `y`, whose derivative is `dydt`; and the derivative at each stage."""
    stages = [dydt]
    for node, weights in zip(_NODES, _STAGES, strict=True):
        stages.append(field(y + _combined(weights, stages, step), t + node * step))
    return y + _combined(_SOLUTION, stages, step), stages


def attempt(
    field: Field, y: Array, t: Array, step: Array, dydt: Array
) -> tuple[Array, list[Array], Array]:
    """As `advance`, with the derivative at the end as well, and then an estimate of the error."""
    after, stages = advance(field, y, t, step, dydt)
    stages.append(field(after, t + step))
    return after, stages, _combined(_ERROR, stages, step)


def fit_curve(y: Array, after: Array, stages: Sequence[Array], step: Array) -> tuple[Array, ...]:
    """The coefficients of a quartic that follows the solution through a step."""
    change = after - y
    bend = like(step, y) * stages[0] - change
    twist = change - like(step, y) * stages[-1] - bend
    return change, bend, twist, _combined(_QUARTIC_TERM, stages, step)


def on_curve(after: Array, curve: Sequence[Array], back: Array) -> Array:
    """The solution at the fraction `back` of a step before its end, where it is `after`."""
    change, bend, twist, quartic = curve
    back = like(back, after)
    on = 1 - back
    return after + back * (on * (bend + on * (twist + back * quartic)) - change)


def allowed_error(size: Array, limits: Limits) -> Array:
    """For each element of a state whose elements have this `size`."""
    info = xp.finfo(size.dtype)
    relative = xp.maximum(like(limits.rtol, size), 2 * float(info.eps))
    return xp.maximum(like(limits.atol, size), float(info.tiny)) + relative * size


def scaled_size(x: Array, size: Array, limits: Limits) -> Array:
    """The root mean square of `x`, in units of the error allowed in a state of this `size`."""
    squares = (abs(x) / allowed_error(size, limits)) ** 2
    return xp.sqrt(xp.sum(squares).astype(float) / xp.maximum(x.size, 1))


def error_ratio(error: Array, y: Array, after: Array, limits: Limits) -> Array:
    """At most 1 for a step that is good enough, and NaN for one that is not finite."""
    error = xp.where(xp.isfinite(after), error, xp.nan)
    return scaled_size(error, xp.maximum(abs(y), abs(after)), limits)


def first_pace(field: Field, y: Array, dydt: Array, times: Array, limits: Limits) -> Pace:
    """A first step from `dydt` and a probe of the curvature, as Hairer and Wanner choose it."""
    start, span, changes = times[0], times[-1] - times[0], xp.diff(times)
    ordered = xp.isfinite(span) & (xp.all(changes >= 0) | xp.all(changes <= 0))
    size, rate = (scaled_size(x, abs(y), limits) for x in (y, dydt))
    guess = xp.where((size < 1e-5) | (rate < 1e-5), 1e-6, 0.01 * size / rate)
    probe = xp.copysign(xp.fmin(guess, abs(span)), span)
    change = field(y + like(probe, y) * dydt, start + probe) - dydt
    most = xp.fmax(rate, scaled_size(change, abs(y), limits) / guess)
    step = xp.fmin(100 * guess, xp.where(most > 1e-15, (0.01 / most) ** 0.2, 1e-6))

    status = xp.where(xp.all(xp.isfinite(y) & xp.isfinite(dydt)), Status.FINE, Status.NOT_FINITE)
    status = xp.where(limits.hmax < _least_step(span), Status.STALLED, status)
    sound = (limits.rtol >= 0) & (limits.atol >= 0) & (limits.mxstep > 0) & (limits.hmax > 0)
    status = xp.where(ordered, xp.where(sound, status, Status.BAD_LIMITS), Status.BAD_TIMES)
    return Pace(xp.where(step > 0, step, 1e-6), xp.asarray(0), status)


def _least_step(t: Array) -> Array:
    return 8 * 2.0**-52 * abs(t) + 1e-300


def next_step(pace: Pace, t: Array, end: Array, limits: Limits) -> tuple[Array, Array]:
    """The step to try from `t`, which never passes `end`; and whether it lands there."""
    size = xp.minimum(xp.maximum(pace.step, _least_step(t)), limits.hmax)
    lands = size >= abs(end - t)
    # The state must advance by just as much as the time does, after rounding.
    return xp.where(lands, end, t + xp.copysign(size, end - t)) - t, lands


def judge(pace: Pace, ratio: Array, t: Array, step: Array, lands: Array) -> tuple[Array, Pace]:
    """Whether a step with this error `ratio` is accepted, and the pace after it."""
    accepted, size, least = ratio <= 1, abs(step), _least_step(t)
    proposal = size * xp.minimum(xp.fmax(0.9 * ratio**-0.2, 0.2), 10.0)
    # A step that was cut short to land says little about how long one may be.
    proposal = xp.where(accepted & lands, xp.maximum(proposal, pace.step), proposal)
    strikes = xp.maximum(pace.strikes + xp.where(xp.isnan(ratio), _STRIKES_FOR_NAN, -1), 0)
    # Rounding may have made the least step a little longer or shorter.
    is_least = xp.where(accepted, ~lands & (size < 0.9 * least), size < 1.1 * least)
    stalled = is_least | (strikes > _MOST_STRIKES)
    return accepted, Pace(proposal, strikes, xp.where(stalled, Status.STALLED, pace.status))


def may_go_on(pace: Pace, count: Array, limits: Limits) -> Array:
    return (pace.status == Status.FINE) & (count < limits.mxstep)


def on_stopping(pace: Pace, arrived: Array) -> Pace:
    """The pace after the steps towards one output time."""
    gave_up = (pace.status == Status.FINE) & ~arrived
    return pace._replace(status=xp.where(gave_up, Status.TOO_MANY_STEPS, pace.status))
