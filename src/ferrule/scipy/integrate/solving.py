"""Solving for a value, and for its derivatives.

A value alone takes the steps that suit the solution, and reads the output times off curves fitted
to them. Those steps may be far too long for a derivative: a constant solution takes any. So under
differentiation the steps are also judged on `probes`, derivatives of the solution along one
arbitrary direction in all its inputs. The true tangents then follow the same steps, which do not
depend on them, so reverse mode can transpose the loop.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ferrule import lax
from ferrule import numpy as xp
from ferrule.core.array import Array
from ferrule.jitting.function import jit
from ferrule.scipy.integrate import stepping
from ferrule.scipy.integrate.stepping import Limits, Pace
from ferrule.transforms.custom import custom_jvp
from ferrule.transforms.derivatives import jvp
from ferrule.tree_util import tree_map

# Higher derivatives take the steps of the second.
_HIGHEST_ORDER = 2
# This many steps of each interval are noted, so that a derivative need not choose them again.
_NOTED_STEPS = 32

Consts = Sequence[Array]
ClosedField = Callable[[Consts, Array, Array], Array]


class Course(NamedTuple):
    """Besides the state, all that decides the next steps: the pace, and a probe of each order."""

    pace: Pace
    probes: tuple[Array, ...]


class Route(NamedTuple):
    """The `length` steps of an interval: the first ones, 0 if rejected, and the course after."""

    length: Array
    steps: Array
    onwards: Course


class Solution(NamedTuple):
    """For each interval, the state and the `Status` at its end; and for derivatives, its route."""

    ys: Array
    statuses: Array
    routes: Route


class Solver:
    """Solves `y' = field(consts, y, t)`. Each derivative that is taken raises the `order` by 1."""

    def __init__(self, field: ClosedField) -> None:
        self._field = field
        # Rules trace these many times over, and `jit` remembers the first.
        self._step = jit(self._plain_step)
        self._jitted_trial = jit(self._trial, static_argnums=0)
        self._jitted_solve = jit(self._solve, static_argnums=0)
        self._trial_at = custom_jvp(lambda *xs: self._jitted_trial(*xs), nondiff_argnums=(0,))
        self._trial_at.defjvp(self._trial_jvp)
        self.solve = custom_jvp(lambda *xs: self._jitted_solve(*xs), nondiff_argnums=(0,))
        self.solve.defjvp(self._solve_jvp)

    def _solve(self, order: int, y: Array, times: Array, consts: Consts, limits: Limits) -> Any:
        field = functools.partial(self._field, consts)
        slope = field(y, times[0])
        pace = stepping.first_pace(field, y, slope, times, limits)
        course = Course(pace, (_direction(y, 0), xp.zeros_like(y)))
        if order:
            return self._land_on_each(order, y, course, times, consts, limits)
        ys, statuses = _interpolate_each(field, y, slope, pace, times, limits)
        unused = tree_map(
            lambda x: xp.zeros((*statuses.shape, *x.shape), x.dtype), _setting_out(course)
        )
        return Solution(ys, statuses, unused)

    def _land_on_each(
        self, order: int, y: Array, course: Course, times: Array, consts: Consts, limits: Limits
    ) -> Solution:
        def interval(start: Any, bounds: Any) -> Any:
            def going(carry: Any) -> Array:
                _, course, _, route, arrived = carry
                return ~arrived & stepping.may_go_on(course.pace, route.length, limits)

            def try_step(carry: Any) -> Any:
                y, course, t, route, _ = carry
                step, lands = stepping.next_step(course.pace, t, bounds[1], limits)
                accepted, after, course = self._jitted_trial(
                    order, y, course, t, step, lands, consts, limits
                )
                step = xp.where(accepted, step, 0)
                return after, course, t + step, _extended(route, step, course), accepted & lands

            y, course, _, route, arrived = lax.while_loop(
                going, try_step, (*start, bounds[0], _setting_out(start[1]), False)
            )
            pace = stepping.on_stopping(course.pace, arrived)
            return (y, course._replace(pace=pace)), Solution(y, pace.status, route)

        return lax.scan(interval, (y, course), (times[:-1], times[1:]))[1]

    def _trial(
        self,
        order: int,
        y: Array,
        course: Course,
        t: Array,
        step: Array,
        lands: Array,
        consts: Consts,
        limits: Limits,
    ) -> tuple[Array, Array, Course]:
        """Whether a step suits the state and `order` probes, and where they then are."""

        def attempt(y: Array, consts: Consts) -> tuple[Array, Array]:
            field = functools.partial(self._field, consts)
            after, _, error = stepping.attempt(field, y, t, step, field(y, t))
            return after, error

        push = [_direction(x, 1 + place) for place, x in enumerate(consts)]

        def once(y: Array, probe: Array, consts: Consts) -> Any:
            return jvp(attempt, (y, consts), (probe, push))

        first, second = course.probes
        if order < 2:
            results = once(y, first, consts) if order else [attempt(y, consts)]
        else:
            lower, higher = jvp(once, (y, first, consts), (first, second, push))
            results = [*lower, higher[1]]
        before = [y, *course.probes]
        ratio, *of_probes = (
            stepping.error_ratio(error, x, after, limits)
            for x, (after, error) in zip(before, results, strict=False)
        )
        for other in of_probes:  # a derivative that is not finite may be one that nobody wants
            ratio = xp.where(other > ratio, other, ratio)
        accepted, pace = stepping.judge(course.pace, ratio, t, step, lands)
        moved = [xp.where(accepted, new, x) for x, (new, _) in zip(before, results, strict=False)]
        return accepted, moved[0], Course(pace, (*moved[1:], *before[len(moved) :]))

    def _trial_jvp(self, order: int, primals: Any, tangents: Any) -> Any:
        return self._trial_at(min(order + 1, _HIGHEST_ORDER), *primals), None

    def _plain_step(self, y: Array, t: Array, step: Array, consts: Consts) -> Array:
        field = functools.partial(self._field, consts)
        return stepping.advance(field, y, t, step, field(y, t))[0]

    def _solve_jvp(self, order: int, primals: Any, tangents: Any) -> Any:
        (y, times, consts, limits), (dy, d_times, d_consts, _) = primals, tangents
        solution = self.solve(min(order + 1, _HIGHEST_ORDER), *primals)

        def interval(dy: Array, row: Any) -> tuple[Array, Array]:
            y, route, bounds, d_bounds = row
            cross = functools.partial(self._cross, order, route, limits)
            _, dy = jvp(cross, (y, *bounds, consts), (dy, *d_bounds, d_consts))
            return dy, dy

        starts = xp.concatenate([y[None], solution.ys])[:-1]
        bounds = [(x[:-1], x[1:]) for x in (times, d_times)]
        _, d_ys = lax.scan(interval, dy, (starts, solution.routes, *bounds))
        return solution, Solution(d_ys, None, None)  # type: ignore[arg-type]

    def _cross(
        self,
        order: int,
        route: Route,
        limits: Limits,
        y: Array,
        start: Array,
        end: Array,
        consts: Consts,
    ) -> Array:
        """Take the steps of one interval again, to differentiate them.

        A rejected step has no length, so that no NaN beyond it reaches a derivative.
        """

        def choose(y: Array, course: Course, t: Array) -> tuple[Array, Course]:
            step, lands = stepping.next_step(course.pace, t, end, limits)
            accepted, _, course = self._trial_at(order, y, course, t, step, lands, consts, limits)
            return xp.where(accepted, step, 0), course

        def retake(index: Array, carry: Any) -> Any:
            y, course, t = carry
            noted = lax.dynamic_index_in_dim(route.steps, index, keepdims=False)
            step, course = lax.cond(
                index < _NOTED_STEPS, lambda: (noted, course), lambda: choose(*carry)
            )
            # Rounding may differ from the first time, and sway a choice. The end is still met.
            step = xp.where(index == route.length - 1, end - t, step)
            return self._step(y, t, step, consts), course, t + step

        return lax.fori_loop(0, route.length, retake, (y, route.onwards, start))[0]


def _setting_out(course: Course) -> Route:
    return Route(xp.asarray(0), xp.zeros(_NOTED_STEPS), course)


def _extended(route: Route, step: Array, course: Course) -> Route:
    """`route` with one more step, which led to `course`."""
    has_room = route.length < _NOTED_STEPS
    steps = route.steps.at[route.length].set(step, mode="drop")
    onwards = tree_map(functools.partial(xp.where, has_room), course, route.onwards)
    return Route(route.length + 1, steps, onwards)


def _direction(x: Array, seed: int) -> Array:
    """A change in `x` of order `1 + abs(x)`, with no pattern that a field would cancel."""
    if x.dtype.kind not in "fc":
        return xp.zeros_like(x)
    wave = xp.cos(2.4 * xp.arange(x.size) ** 1.1 + 1.7 * seed).reshape(x.shape)
    size = xp.where(xp.isfinite(x), 1 + abs(x), 0)
    return ((xp.sign(wave) + wave) / 2 * size).astype(x.dtype)


def _interpolate_each(
    field: stepping.Field, y: Array, slope: Array, pace: Pace, times: Array, limits: Limits
) -> tuple[Array, Array]:
    """The state and the status at each time after the first."""
    end = times[-1]
    forwards = end >= times[0]

    def interval(state: Any, target: Array) -> Any:
        def short(t: Array) -> Array:
            return xp.where(forwards, t < target, t > target)

        def going(carry: Any) -> Array:
            count, (t, pace, *_) = carry
            return short(t) & stepping.may_go_on(pace, count, limits)

        def try_step(carry: Any) -> Any:
            count, (t, pace, y, slope, _, _) = carry
            step, lands = stepping.next_step(pace, t, end, limits)
            after, slopes, error = stepping.attempt(field, y, t, step, slope)
            ratio = stepping.error_ratio(error, y, after, limits)
            accepted, pace = stepping.judge(pace, ratio, t, step, lands)
            # The curve of a rejected step is never read: another step follows it.
            curve = stepping.fit_curve(y, after, slopes, step)
            t = xp.where(accepted, xp.where(lands, end, t + step), t)
            y, slope = xp.where(accepted, after, y), xp.where(accepted, slopes[-1], slope)
            return count + 1, (t, pace, y, slope, step, curve)

        _, (t, pace, y, slope, step, curve) = lax.while_loop(going, try_step, (0, state))
        pace = stepping.on_stopping(pace, ~short(t))
        value = stepping.on_curve(y, curve, (t - target) / step)
        return (t, pace, y, slope, step, curve), (value, pace.status)

    flat = (xp.zeros_like(y),) * 4
    return lax.scan(interval, (times[0], pace, y, slope, xp.ones(()), flat), times[1:])[1]
