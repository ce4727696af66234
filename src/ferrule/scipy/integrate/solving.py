"""Solving for a value, and for its derivatives.

A value alone takes the steps that suit the solution, and reads the output times off curves fitted
to them. Those steps may be far too long for a derivative: a constant solution takes any. So under
differentiation the steps are also judged on `probes`, derivatives of the solution along one
arbitrary direction in its inputs. The true tangents then follow the same steps, which do not
depend on them, so reverse mode can transpose the loop.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ferrule import lax
from ferrule import numpy as xp
from ferrule.core.array import Array
from ferrule.core.errors import ConcretizationError
from ferrule.core.flags import marked, merge, unmarked
from ferrule.core.source import located
from ferrule.core.types import is_inexact
from ferrule.jitting.function import jit
from ferrule.scipy.integrate import stepping
from ferrule.scipy.integrate.jumps import Step, crosses_moving_jump
from ferrule.scipy.integrate.stepping import Clock, Limits, Pace, Status
from ferrule.transforms.custom.functions import custom_jvp
from ferrule.transforms.derivatives import jvp
from ferrule.tree_util import tree_map

_HIGHEST_ORDER = 4
# This many steps of each interval are noted, so that a derivative need not choose them again.
_NOTED_STEPS = 32

Consts = Sequence[Array]
ClosedField = Callable[[Consts, Array, Array], Array]


@custom_jvp
def is_differentiated(x: Array) -> Array:
    """Whether any derivative is taken by `x`, even of a program that was traced before."""
    return xp.asarray(False)


is_differentiated.defjvp(lambda primals, tangents: (xp.asarray(True), None))


class Problem(NamedTuple):
    """What has no derivative; and whether the start and each of the constants is differentiated."""

    limits: Limits
    clock: Clock
    start_moves: Array
    const_moves: Sequence[Array]


class Probing(NamedTuple):
    """How many derivatives are taken. The first is known not to be by the `fixed` constants."""

    order: int = 0
    fixed: tuple[bool, ...] = ()

    def raised(self) -> Probing:
        if self.order == _HIGHEST_ORDER:
            raise NotImplementedError(
                located(f"odeint has derivatives up to order {_HIGHEST_ORDER}. Take fewer.")
            )
        return Probing(self.order + 1, () if self.order else self.fixed)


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


# The state, its course, and the largest derivative so far of each of its elements.
_Arrival: TypeAlias = tuple[Array, Course, Array]
# Those three, the time, the route so far, and whether the interval's end is reached.
_Landing: TypeAlias = tuple[Array, Course, Array, Array, Route, Array]
# The time, the pace, the state and its derivative, and the last step with its curve.
_Position: TypeAlias = tuple[Array, Pace, Array, Array, Array, tuple[Array, ...]]
_Inputs: TypeAlias = tuple[Array, Array, Consts, Problem]


class Solver:
    """Solves `y' = field(consts, y, t)`. Each derivative that is taken raises the order by 1."""

    def __init__(self, field: ClosedField) -> None:
        self._closed_field = field
        # Rules trace these many times over, and `jit` remembers the first.
        self._step = jit(self._plain_step)
        self._jitted_trial = jit(self._trial, static_argnums=0)
        self._jitted_solve = jit(self._solve, static_argnums=0)
        self._trial_at = custom_jvp(lambda *xs: self._jitted_trial(*xs)[:3], nondiff_argnums=(0,))
        self._trial_at.defjvp(lambda probing, xs, _: (self._trial_at(probing.raised(), *xs), None))
        self.solve = custom_jvp(lambda *xs: self._jitted_solve(*xs), nondiff_argnums=(0,))
        self.solve.defjvp(self._solve_jvp)

    def _field(self, consts: Consts, problem: Problem) -> stepping.Field:
        return lambda y, t: self._closed_field(consts, y, problem.clock.reading(t))

    def _solve(
        self, probing: Probing, y: Array, times: Array, consts: Consts, problem: Problem
    ) -> Solution:
        field = self._field(consts, problem)
        dydt = field(y, times[0])
        pace = stepping.first_pace(field, y, dydt, times, problem.limits)
        first = xp.where(problem.start_moves, _direction(y, 0), 0)
        course = Course(pace, (first, *[xp.zeros_like(y)] * (_HIGHEST_ORDER - 1)))
        if probing.order:
            return self._land_on_each(probing, y, course, times, consts, problem)
        ys, statuses = _interpolate_each(field, y, dydt, pace, times, problem.limits)
        unused = tree_map(
            lambda x: xp.zeros((*statuses.shape, *x.shape), x.dtype), _setting_out(course)
        )
        return Solution(ys, statuses, unused)

    def _land_on_each(
        self,
        probing: Probing,
        y: Array,
        course: Course,
        times: Array,
        consts: Consts,
        problem: Problem,
    ) -> Solution:
        limits = problem.limits

        def nudged_field(y: Array, t: Array, amount: Array) -> Array:
            moved = [
                x + stepping.like(amount, x) * push if x.dtype.kind in "fc" else x
                for x, push in zip(consts, _pushes(consts, problem), strict=True)
            ]
            return self._field(moved, problem)(y, t)

        def interval(start: _Arrival, bounds: tuple[Array, Array]) -> tuple[_Arrival, Solution]:
            def going(carry: _Landing) -> Array:
                _, course, _, _, route, arrived = carry
                return ~arrived & stepping.may_go_on(course.pace, route.length, limits)

            def try_step(carry: _Landing) -> _Landing:
                y, course, fastest, t, route, _ = carry
                step, lands = stepping.next_step(course.pace, t, bounds[1], limits)
                accepted, after, course, tried = self._jitted_trial(
                    probing, y, course, t, step, lands, consts, problem
                )
                fastest = xp.maximum(fastest, abs(tried.first))
                jumped = crosses_moving_jump(
                    nudged_field, tried, accepted, course.probes[0], fastest, limits
                )
                status = xp.where(jumped, Status.MOVING_JUMP, course.pace.status)
                course = course._replace(pace=course.pace._replace(status=status))
                step = xp.where(accepted, step, 0)
                route = _extended(route, step, course)
                return after, course, fastest, t + step, route, accepted & lands

            first = (*start, bounds[0], _setting_out(start[1]), xp.asarray(False))
            y, course, fastest, _, route, arrived = lax.while_loop(going, try_step, first)
            pace = stepping.on_stopping(course.pace, arrived)
            return (y, course._replace(pace=pace), fastest), Solution(y, pace.status, route)

        return lax.scan(interval, (y, course, xp.zeros_like(y.real)), (times[:-1], times[1:]))[1]

    def _trial(
        self,
        probing: Probing,
        y: Array,
        course: Course,
        t: Array,
        step: Array,
        lands: Array,
        consts: Consts,
        problem: Problem,
    ) -> tuple[Array, Array, Course, Step]:
        """Whether a step suits the state and a probe of each order, and where they then are."""
        fixed = probing.fixed or [False] * len(consts)
        pushes = unmarked(_pushes(consts, problem), fixed)

        def attempts(states: list[Array], varied: Consts) -> list[tuple[Array, ...]]:
            """One for the state, and one for each of its derivatives that follow it."""
            if len(states) > 1:
                lower, higher = jvp(attempts, (states[:-1], varied), (states[1:], pushes))
                return [*lower, higher[-1]]
            field = self._field(merge(fixed, marked(consts, fixed), varied), problem)
            after, stages, error = stepping.attempt(field, states[0], t, step, field(states[0], t))
            return [(after, stages[0], stages[-1], error)]

        before = [y, *course.probes]
        results = attempts(before[: probing.order + 1], unmarked(consts, fixed))
        ratio, *of_probes = (
            stepping.error_ratio(error, x, after, problem.limits)
            for x, (after, *_, error) in zip(before, results, strict=False)
        )
        for other in of_probes:  # a derivative that is not finite may be one that nobody wants
            ratio = xp.where(other > ratio, other, ratio)
        accepted, pace = stepping.judge(course.pace, ratio, t, step, lands)
        moved = [xp.where(accepted, new, x) for x, (new, *_) in zip(before, results, strict=False)]
        course = Course(pace, (*moved[1:], *before[len(moved) :]))
        return accepted, moved[0], course, Step(y, results[0][0], t, step, *results[0][1:])

    def _plain_step(
        self, y: Array, t: Array, step: Array, consts: Consts, problem: Problem
    ) -> Array:
        field = self._field(consts, problem)
        return stepping.advance(field, y, t, step, field(y, t))[0]

    def _solve_jvp(
        self, probing: Probing, primals: _Inputs, tangents: _Inputs
    ) -> tuple[Solution, Solution]:
        (y, times, consts, problem), (dy, d_times, d_consts, _) = primals, tangents
        # The derivative by a fixed constant may be NaN, which a tangent of 0 would not cancel.
        fixed = tuple(map(_is_zero, d_consts))
        if not probing.order:
            probing = Probing(0, fixed)
        solution = self.solve(probing.raised(), *primals)

        times_move = not _is_zero(d_times)

        # Moving a time moves the state along the solution, so the steps need not move with it.
        def drifted(dy: Array, y: Array, t: Array, dt: Array) -> Array:
            if not times_move:
                return dy
            return dy + self._field(consts, problem)(y, t) * stepping.like(dt, y)

        def interval(
            dy: Array, row: tuple[Array, Array, Route, Array, Array, Array]
        ) -> tuple[Array, Array]:
            y, after, route, start, end, d_end = row

            def cross(y: Array, varied: Consts) -> Array:
                every = merge(fixed, marked(consts, fixed), varied)
                return self._cross(probing, route, y, start, end, every, problem)

            _, dy = jvp(cross, (y, unmarked(consts, fixed)), (dy, unmarked(d_consts, fixed)))
            return dy, drifted(dy, after, end, d_end)

        starts = xp.concatenate([y[None], solution.ys])[:-1]
        rows = starts, solution.ys, solution.routes, times[:-1], times[1:], d_times[1:]
        _, d_ys = lax.scan(interval, drifted(dy, y, times[0], -d_times[0]), rows)
        # A constant that only moves a jump has no other tangent, and its check would be dropped.
        jumped = xp.any(solution.statuses == Status.MOVING_JUMP)
        for tangent in unmarked(d_consts, fixed):
            if is_inexact(tangent.dtype):
                d_ys += xp.where(jumped, tangent.real.sum(), 0).astype(y.dtype)
        return solution, Solution(d_ys, None, None)  # type: ignore[arg-type]

    def _cross(
        self,
        probing: Probing,
        route: Route,
        y: Array,
        start: Array,
        end: Array,
        consts: Consts,
        problem: Problem,
    ) -> Array:
        """Take the steps of one interval again, to differentiate them.

        A rejected step has no length, so that no NaN beyond it reaches a derivative.
        """

        def choose(y: Array, course: Course, t: Array) -> tuple[Array, Course]:
            step, lands = stepping.next_step(course.pace, t, end, problem.limits)
            accepted, _, course = self._trial_at(
                probing, y, course, t, step, lands, consts, problem
            )
            return xp.where(accepted, step, 0), course

        def retake(index: Array, carry: tuple[Array, Course, Array]) -> tuple[Array, Course, Array]:
            y, course, t = carry
            noted = lax.dynamic_index_in_dim(route.steps, index, keepdims=False)
            step, course = lax.cond(
                index < _NOTED_STEPS, lambda: (noted, course), lambda: choose(*carry)
            )
            # Rounding may differ from the first time, and sway a choice. The end is still met.
            step = xp.where(index == route.length - 1, end - t, step)
            return self._step(y, t, step, consts, problem), course, t + step

        return lax.fori_loop(0, route.length, retake, (y, route.onwards, start))[0]


def _is_zero(tangent: Array) -> bool:
    """Whether it is known to be while the function is traced."""
    try:
        return not np.asarray(tangent).any()
    except ConcretizationError:
        return False


def _pushes(consts: Consts, problem: Problem) -> list[Array]:
    """The direction of the probes in each of the constants."""
    return [
        xp.where(moves, _direction(x, 1 + place), xp.zeros_like(x))
        for place, (x, moves) in enumerate(zip(consts, problem.const_moves, strict=True))
    ]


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
    field: stepping.Field, y: Array, dydt: Array, pace: Pace, times: Array, limits: Limits
) -> tuple[Array, Array]:
    """The state and the status at each time after the first."""
    end = times[-1]
    forwards = end >= times[0]

    def interval(state: _Position, target: Array) -> tuple[_Position, tuple[Array, Array]]:
        def short(t: Array) -> Array:
            return xp.where(forwards, t < target, t > target)

        def going(carry: tuple[Array, _Position]) -> Array:
            count, (t, pace, *_) = carry
            return short(t) & stepping.may_go_on(pace, count, limits)

        def try_step(carry: tuple[Array, _Position]) -> tuple[Array, _Position]:
            count, (t, pace, y, dydt, _, _) = carry
            step, lands = stepping.next_step(pace, t, end, limits)
            after, stages, error = stepping.attempt(field, y, t, step, dydt)
            ratio = stepping.error_ratio(error, y, after, limits)
            accepted, pace = stepping.judge(pace, ratio, t, step, lands)
            # The curve of a rejected step is never read: another step follows it.
            curve = stepping.fit_curve(y, after, stages, step)
            t = xp.where(accepted, xp.where(lands, end, t + step), t)
            y, dydt = xp.where(accepted, after, y), xp.where(accepted, stages[-1], dydt)
            return count + 1, (t, pace, y, dydt, step, curve)

        _, (t, pace, y, dydt, step, curve) = lax.while_loop(going, try_step, (xp.asarray(0), state))
        pace = stepping.on_stopping(pace, ~short(t))
        value = stepping.on_curve(y, curve, (t - target) / step)
        return (t, pace, y, dydt, step, curve), (value, pace.status)

    flat: tuple[Array, ...] = (xp.zeros_like(y),) * 4
    return lax.scan(interval, (times[0], pace, y, dydt, xp.ones(()), flat), times[1:])[1]
