"""Taking the steps of a solve, with no derivative of them.

A solve fills slots. For given output times, a slot takes steps until one covers its time; otherwise
it takes one step. Its value is read off the curve through that step.

The steps that suit a solution may be far too long for its derivative: a constant solution takes
any. So under differentiation they are also judged on `probes`, derivatives of the solution along
one arbitrary direction in its inputs. Each slot notes its `Route`, for the true tangents to follow.
"""

from __future__ import annotations

import functools
from typing import NamedTuple, TypeAlias

import ferrule
from ferrule import Array, lax
from ferrule import numpy as xp
from ferrule.errors import located
from ferrule.extend import Closure, jit_solver
from ferrule.scipy.integrate import stepping
from ferrule.scipy.integrate.jumps import Step, crosses_moving_jump
from ferrule.scipy.integrate.methods import Attempt, Curve, Field, Method, like, on_curve
from ferrule.scipy.integrate.stepping import Clock, Limits, Pace, Status
from ferrule.scipy.optimize.implicit import marked, moving, replaced
from ferrule.scipy.optimize.results import choose

_HIGHEST_ORDER = 4
# This many steps of each slot are noted, so that a derivative need not choose them again.
NOTED_STEPS = 32


class Event(NamedTuple):
    """A function of `(y, t)`, the signs of its changes that count, and how many end the solve."""

    function: Closure
    direction: Array
    terminal: Array

    def is_crossed(self, before: Array, after: Array, is_first: Array) -> Array:
        """A zero belongs to the step that ends at it, or else to the first step."""
        starts = is_first & (before == 0)
        rises = ((before < 0) | starts) & (after >= 0)
        falls = ((before > 0) | starts) & (after <= 0)
        return (rises & (self.direction >= 0)) | (falls & (self.direction <= 0))


class Setting(NamedTuple):
    """The parts of a problem that the steps are not differentiated by."""

    limits: Limits
    clock: Clock
    events: tuple[Event, ...] = ()

    def field(self, function: Closure) -> Field:
        return lambda y, t: function(y, self.clock.reading(t))

    def levels(self, y: Array, t: Array) -> tuple[Array, ...]:
        return tuple(self.field(event.function)(y, t) for event in self.events)


class Scheme(NamedTuple):
    """The method; and the number of slots of one step each, or None for a slot for each time."""

    method: Method
    capacity: int | None = None


class Probing(NamedTuple):
    """How many derivatives are taken, and whether by the start and by each leaf of the field."""

    order: int = 0
    start: bool = False
    consts: tuple[bool, ...] = ()

    def raised(self, d_start: object, d_function: object) -> Probing:
        if self.order == _HIGHEST_ORDER:
            raise NotImplementedError(
                located(f"an ODE's solution has derivatives up to order {self.order}. Take fewer.")
            )
        flags = moving(d_function)
        consts = tuple(map(max, flags, self.consts or flags))
        return Probing(self.order + 1, self.start or any(moving(d_start)), consts)

    def pushes(self, function: Closure) -> list[Array]:
        """The direction of the probes in each leaf of the field that moves."""
        return [_direction(x, 1 + n) for n, x in enumerate(marked(function, self.consts))]


class Course(NamedTuple):
    """Besides the state, all that decides the next steps: the pace, and a probe of each order."""

    pace: Pace
    probes: tuple[Array, ...]


class Segment(NamedTuple):
    """A step, and the curve through it."""

    start: Array
    end: Array
    curve: Curve

    def at(self, t: Array) -> Array:
        length = xp.where(self.end == self.start, 1, self.end - self.start)
        return on_curve(self.curve, (t - self.start) / length)


def empty_segment(method: Method, y: Array, t: Array) -> Segment:
    return Segment(t, t, (y, *[xp.zeros_like(y)] * (method.curve_terms - 1)))


class Route(NamedTuple):
    """The steps of a slot: their number, where the first ones end, and the course after those.

    Past the noted steps, the number includes those that were rejected.
    """

    length: Array
    noted: Array
    onwards: Course


class Solution(NamedTuple):
    """For each slot its value, its last step, and the events' functions after that step."""

    values: Array
    segments: Segment
    levels: tuple[Array, ...]
    status: Array
    filled: Array  # the slots before any failure
    steps: Array
    attempts: Array


class _Position(NamedTuple):
    t: Array
    y: Array
    slope: Array
    course: Course
    segment: Segment
    fastest: Array  # the largest slope so far of each element
    levels: tuple[Array, ...]
    crossings: tuple[Array, ...]
    steps: Array
    attempts: Array


# A slot's position, its route so far, and its attempts.
_Carry: TypeAlias = tuple[_Position, Route, Array]
_Slot: TypeAlias = tuple[Array, Segment, tuple[Array, ...], Array, Route]


def targets_of(scheme: Scheme, times: Array, ends: Array) -> Array:
    """The time of each slot's value, if its last step ends at `ends`."""
    return times[1:] if scheme.capacity is None else xp.where(ends == times[-1], times[-1], ends)


@jit_solver
def march(
    function: Closure, y: Array, times: Array, setting: Setting, *, scheme: Scheme, probing: Probing
) -> tuple[Solution, Route]:
    """Solve `y' = function(y, t)` from `times[0]` to `times[-1]`."""
    (method, capacity), limits, field = scheme, setting.limits, setting.field(function)
    end, forwards = times[-1], times[-1] >= times[0]

    def is_short(at: _Position, target: Array) -> Array:
        return (at.steps == 0) | xp.where(forwards, at.t < target, at.t > target)

    def try_step(carry: _Carry) -> _Carry:
        at, route, count = carry
        t = stepping.next_time(at.course.pace, at.t, end, limits)
        operands = function, at.y, at.slope, at.course, at.t, t, end, setting
        accepted, tried, course = trial(*operands, method=method, probing=probing)
        fastest = xp.maximum(at.fastest, abs(at.slope))
        if probing.order:
            error = sum(map(abs, tried.errors[1:]), abs(tried.errors[0]))
            step = Step(at.y, tried.after, at.t, t - at.t, at.slope, tried.slope, error)
            nudged = functools.partial(_nudged_field, function, setting, probing)
            jumped = crosses_moving_jump(nudged, step, accepted, course.probes[0], fastest, limits)
            course = course._replace(pace=stepping.failing(course.pace, jumped, Status.MOVING_JUMP))
        levels, crossings = choose(accepted, setting.levels(tried.after, t), at.levels), []
        for event, *pair, seen in zip(setting.events, at.levels, levels, at.crossings, strict=True):
            crossings.append(seen + (accepted & event.is_crossed(pair[0], pair[1], at.steps == 0)))
            is_last = crossings[-1] == event.terminal
            course = course._replace(pace=stepping.failing(course.pace, is_last, Status.TERMINATED))
        # The curve of a rejected step is never read: another step follows it.
        segment = Segment(at.t, t, tried.curve)
        moved = choose(accepted, (t, tried.after, tried.slope), at[:3])
        counts = at.steps + accepted, at.attempts + 1
        at = _Position(*moved, course, segment, fastest, levels, tuple(crossings), *counts)
        return at, _extended(route, accepted, t, course), count + 1

    def slot(at: _Position, target: Array) -> tuple[_Position, _Slot]:
        def going(carry: _Carry) -> Array:
            at, route, count = carry
            wanted = is_short(at, target) & (at.course.pace.status == 0) & (count < limits.mxstep)
            return wanted if capacity is None else wanted & (route.length == 0)

        route = Route(xp.asarray(0), xp.zeros(NOTED_STEPS if capacity is None else 0), at.course)
        at, route, _ = lax.while_loop(going, try_step, (at, route, xp.asarray(0)))
        if capacity is None:
            pace = stepping.failing(at.course.pace, is_short(at, target), Status.TOO_MANY_STEPS)
            at = at._replace(course=at.course._replace(pace=pace))
        is_fine = at.course.pace.status == 0
        value = at.segment.at(target if capacity is None else at.t)
        # A derivative must not follow the step that failed.
        follows = is_fine | (at.course.pace.status == Status.TERMINATED)
        route = route._replace(length=xp.where(follows, route.length, 0))
        return at, (value, at.segment, at.levels, is_fine, route)

    slope, zero = field(y, times[0]), xp.asarray(0)
    may_stop = xp.any(xp.asarray([event.terminal for event in setting.events]) > 0)
    pace = stepping.first_pace(method, field, y, slope, times, limits, may_stop)
    probe = _direction(y, 0) if probing.start else xp.zeros_like(y)
    course = Course(pace, (probe, *[xp.zeros_like(y)] * (_HIGHEST_ORDER - 1)))
    segment, levels = empty_segment(method, y, times[0]), setting.levels(y, times[0])
    counts = (zero,) * len(levels), zero, zero
    start = _Position(times[0], y, slope, course, segment, xp.zeros_like(y.real), levels, *counts)
    targets = times[1:] if capacity is None else xp.full(capacity, end)
    at, slots = lax.scan(slot, start, targets)
    values, segments, levels, are_fine, routes = slots
    pace = at.course.pace
    if capacity is not None:
        pace = stepping.failing(pace, is_short(at, end), Status.NO_ROOM_FOR_STEPS)
    totals = pace.status, xp.sum(are_fine), at.steps, at.attempts
    return Solution(values, segments, levels, *totals), routes


@jit_solver
def trial(
    function: Closure,
    y: Array,
    slope: Array,
    course: Course,
    t: Array,
    stop: Array,
    end: Array,
    setting: Setting,
    *,
    method: Method,
    probing: Probing,
) -> tuple[Array, Attempt, Course]:
    """Whether the step from `t` to `stop` suits the state and each probe, and what follows it."""
    method = method.compact if probing.order > 1 else method

    def attempts(states: list[Array], varied: list[Array]) -> list[Attempt]:
        """One for the state, and one for each of its derivatives that follow it."""
        if len(states) > 1:
            pushes = probing.pushes(function)
            lower, higher = ferrule.jvp(attempts, (states[:-1], varied), (states[1:], pushes))
            return [*lower, higher[-1]]
        field = setting.field(replaced(function, probing.consts, varied))
        return [method.attempt(field, states[0], field(states[0], t), t, stop - t)]

    before = [y, *course.probes]
    if probing.order:
        tried = attempts(before[: probing.order + 1], marked(function, probing.consts))
    else:
        tried = [method.attempt(setting.field(function), y, slope, t, stop - t)]
    pairs = list(zip(before, tried, strict=False))
    ratio, *of_probes = (stepping.error_ratio(method, *pair, setting.limits) for pair in pairs)
    for other in of_probes:  # a derivative that is not finite may be one that nobody wants
        ratio = xp.where(other > ratio, other, ratio)
    accepted, pace = stepping.judge(method, course.pace, ratio, t, stop - t, stop == end)
    probes = [xp.where(accepted, attempt.after, x) for x, attempt in pairs[1:]]
    return accepted, tried[0], Course(pace, (*probes, *before[len(tried) :]))


def _nudged_field(
    function: Closure, setting: Setting, probing: Probing, y: Array, t: Array, amount: Array
) -> Array:
    pairs = zip(marked(function, probing.consts), probing.pushes(function), strict=True)
    moved = [x + like(amount, x) * push for x, push in pairs]
    return setting.field(replaced(function, probing.consts, moved))(y, t)


def _extended(route: Route, accepted: Array, t: Array, course: Course) -> Route:
    """`route` with one more attempt, which ended at `t` and led to `course`."""
    if not route.noted.size:
        return route._replace(length=route.length + accepted)
    has_room = route.length < NOTED_STEPS
    noted = xp.where(xp.arange(NOTED_STEPS) == route.length, t, route.noted)
    length = route.length + (accepted | ~has_room)
    return Route(length, noted, choose(has_room, course, route.onwards))


def _direction(x: Array, seed: int) -> Array:
    """A change in `x` of order `1 + abs(x)`, with no pattern that a field would cancel."""
    wave = xp.cos(2.4 * xp.arange(x.size) ** 1.1 + 1.7 * seed).reshape(x.shape)
    size = xp.where(xp.isfinite(x), 1 + abs(x), 0)
    return ((xp.sign(wave) + wave) / 2 * size).astype(x.dtype)
