"""The solution of an initial value problem, with its derivatives.

A derivative first marches, to choose steps that suit it too. It then takes those steps again, in
plain loops whose lengths do not depend on any tangent, so that reverse mode can transpose them.
"""

from __future__ import annotations

import functools
from typing import Any, TypeAlias

import ferrule
from ferrule import Array, lax
from ferrule import numpy as xp
from ferrule.extend import Closure
from ferrule.scipy.integrate import stepping
from ferrule.scipy.integrate.marching import (
    NOTED_STEPS,
    Course,
    Probing,
    Route,
    Scheme,
    Segment,
    Setting,
    Solution,
    empty_segment,
    march,
    targets_of,
    trial,
)
from ferrule.scipy.integrate.methods import Method, like
from ferrule.scipy.integrate.stepping import Status
from ferrule.scipy.optimize.implicit import marked, moving, push

# The state, the field there, and the step that led to it.
_State: TypeAlias = tuple[Array, Array, Segment]


@functools.partial(ferrule.custom_jvp, nondiff_argnums=(0,))
def solve(scheme: Scheme, function: Closure, y: Array, times: Array, setting: Setting) -> Solution:
    """Solve `y' = function(y, t)` from `times[0]`. `setting` must have no derivatives."""
    return march(function, y, times, setting, scheme=scheme, probing=Probing())[0]


@solve.defjvp_lazily
def _solve_jvp(scheme: Scheme, primals: Any, tangents: Any) -> tuple[Solution, Solution]:
    (function, y, times, setting), (d_function, dy, d_times, _) = primals, tangents
    field, times_move = setting.field(function), any(moving(d_times))
    if times_move:  # starting later from the same `y` shifts the solution back by its slope
        shift = -field(y, times[0]) * like(d_times[0], y)
        dy = dy + shift if any(moving(dy)) else shift

    def solved(function: Closure, y: Array, moved: Array = times) -> Solution:
        plan, routes = _plan(scheme, Probing(), function, y, lax.stop_gradient(times), setting)
        targets = targets_of(scheme, moved, plan.segments.end)
        values, segments = _replay(
            scheme.method, function, y, times, setting, plan, routes, targets
        )
        return plan._replace(values=values, segments=segments)

    # A stiff field magnifies the error in a value, so there the curve gives the better slope.
    if scheme.method.is_stiff:
        solution, tangent = push(solved, (function, y, times), (d_function, dy, d_times))
    else:
        solution, tangent = push(solved, (function, y), (d_function, dy))
    d_values = tangent.values
    if times_move:
        ends = lax.stop_gradient(solution.segments.end)
        targets, shifts = ferrule.jvp(lambda t: targets_of(scheme, t, ends), (times,), (d_times,))
        if scheme.method.is_stiff:  # only a span of no length has no curve
            shifts = xp.where(times[0] == times[-1], shifts, 0)
        d_values += ferrule.vmap(field)(solution.values, targets) * like(shifts, y)[:, None]
    # A constant that only moves a jump has no other tangent, and its check would be dropped.
    for d_const in marked(d_function, moving(d_function)):
        tie = xp.where(solution.status == Status.MOVING_JUMP, d_const.real.sum(), 0)
        d_values += tie.astype(y.dtype)
    return solution, Solution(d_values, tangent.segments, *[None] * 5)  # type: ignore[arg-type]


# --- Decisions have no derivative, but each derivative that is taken of them adds a probe


@functools.partial(ferrule.custom_jvp, nondiff_argnums=(0, 1))
def _plan(
    scheme: Scheme, probing: Probing, function: Closure, y: Array, times: Array, setting: Setting
) -> tuple[Solution, Route]:
    return march(function, y, times, setting, scheme=scheme, probing=probing)


@_plan.defjvp_lazily
def _plan_jvp(scheme: Scheme, probing: Probing, primals: Any, tangents: Any) -> tuple[Any, None]:
    return _plan(scheme, probing.raised(tangents[1], tangents[0]), *primals), None


@functools.partial(ferrule.custom_jvp, nondiff_argnums=(0, 1))
def _choose(
    method: Method,
    probing: Probing,
    function: Closure,
    y: Array,
    slope: Array,
    course: Course,
    t: Array,
    end: Array,
    setting: Setting,
) -> tuple[Array, Course]:
    """Where the next step ends, which is `t` if it is rejected; and the course after it."""
    stop = stepping.next_time(course.pace, t, end, setting.limits)
    operands = function, y, slope, course, t, stop, end, setting
    accepted, _, course = trial(*operands, method=method, probing=probing)
    return xp.where(accepted, stop, t), course


@_choose.defjvp_lazily
def _choose_jvp(method: Method, probing: Probing, primals: Any, tangents: Any) -> tuple[Any, None]:
    return _choose(method, probing.raised(tangents[1], tangents[0]), *primals), None


def _replay(
    method: Method,
    function: Closure,
    y: Array,
    times: Array,
    setting: Setting,
    plan: Solution,
    routes: Route,
    targets: Array,
) -> tuple[Array, Segment]:
    """The value and the last step of each slot, by the steps of `plan`.

    A rejected step has no length, so that no NaN beyond it reaches a derivative.
    """
    field = setting.field(function)

    def slot(state: _State, row: tuple[Route, Array, Array, Array]) -> tuple[_State, Any]:
        route, last_start, last_end, target = row
        # Steps past the noted ones are chosen again, and rounding may make them a few more.
        count = route.length + xp.where(route.length > NOTED_STEPS, 2 + route.length // 64, 0)

        def step(index: Array, carry: tuple[_State, Course]) -> tuple[_State, Course]:
            (y, slope, segment), course = carry
            t, stop = segment.end, last_end
            if route.noted.size:
                now = y, slope, course, t, last_start, setting
                stop, course = lax.cond(
                    index < NOTED_STEPS,
                    lambda: (lax.dynamic_index_in_dim(route.noted, index, keepdims=False), course),
                    lambda: _choose(method.compact, Probing(), function, *now),
                )
                stop = xp.where(index == count - 1, last_end, stop)
            tried = method.attempt(field, y, slope, t, stop - t)
            return (tried.after, tried.slope, Segment(t, stop, tried.curve)), course

        state, _ = lax.fori_loop(0, count, step, (state, route.onwards))
        return state, (state[2].at(target), state[2])

    start = y, field(y, times[0]), empty_segment(method, y, times[0])
    return lax.scan(slot, start, (routes, plan.segments.start, plan.segments.end, targets))[1]
