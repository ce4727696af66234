"""`solve_ivp`: checking what the user gave, and making SciPy's result of the steps."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import ferrule
from ferrule import Array, lax
from ferrule import numpy as xp
from ferrule.errors import ConcretizationError, ShapeError, located
from ferrule.extend import Closure, jit_solver
from ferrule.scipy.integrate.events import Occurrences, locate
from ferrule.scipy.integrate.marching import Event, Scheme, Segment, Setting, Solution, targets_of
from ferrule.scipy.integrate.methods import EXPLICIT, STIFF, like, method_called
from ferrule.scipy.integrate.solving import solve
from ferrule.scipy.integrate.stepping import Limits, Status, on_own_clock
from ferrule.scipy.optimize.functions import UserFunction, traced
from ferrule.scipy.optimize.operands import floating, method_among, real, shaped, with_defaults
from ferrule.scipy.optimize.results import (
    OptimizeResult,
    Outcome,
    StartError,
    choose,
    first_of,
    report,
)
from ferrule.tree_util import register_dataclass, tree_leaves, tree_map
from ferrule.typing import ArrayLike

# By default there is room for this many steps, or in a large system for this many numbers.
_ROOM_FOR_STEPS, _ROOM_FOR_NUMBERS, _LEAST_ROOM = 4096, 2**22, 256
_ROOM_FOR_EVENTS = 64
# The default room stops growing here, so that an endless solve fails before memory runs out.
_MOST_ROOM = 2**21
# Hints about the Jacobian, which is found exactly whatever they say.
_HINTS = dict.fromkeys(["jac", "jac_sparsity", "lband", "uband"])

_OUTCOMES = {
    Status.FINE: Outcome(0, "The solver reached the end of t_span."),
    Status.TERMINATED: Outcome(1, "A terminal event occurred."),
    Status.STALLED: Outcome(
        -1,
        "solve_ivp stalled: its step size became too small to advance. The solution or a "
        "derivative blows up, or fun gives NaN. Stop earlier, or loosen rtol, atol or max_step.",
        RuntimeError,
    ),
    Status.NO_ROOM_FOR_STEPS: Outcome(
        -1,
        "solve_ivp took more steps than it has room to keep. Raise max_steps, give t_eval with no "
        'events or dense output, or use method="Radau" if the problem is stiff.',
        RuntimeError,
    ),
    Status.NO_ROOM_FOR_EVENTS: Outcome(
        -1, "solve_ivp found more events than it has room to keep. Raise max_events.", RuntimeError
    ),
    Status.MOVING_JUMP: Outcome(
        -1,
        "the fun of solve_ivp jumps at a time that depends on what is differentiated. A derivative "
        "would miss how the jump moves. Smooth it, or stop there with an event and start again.",
        RuntimeError,
    ),
    Status.NOT_FINITE: Outcome(
        -1, "y0 of solve_ivp, or fun at y0, is not finite. Check y0 and args.", StartError
    ),
    Status.BAD_TIMES: Outcome(
        -1,
        "t_span of solve_ivp must be finite, unless a terminal event ends it, and t_eval must be "
        "within it, sorted the same way.",
        StartError,
    ),
    Status.BAD_LIMITS: Outcome(
        -1,
        "solve_ivp needs rtol and atol from 0 up, and max_step and first_step above 0. Check them.",
        StartError,
    ),
}


@register_dataclass
@dataclasses.dataclass(frozen=True)
class OdeSolution:
    """The solution as a function of time, which extrapolates outside `t_min` and `t_max`."""

    t_min: Array
    t_max: Array
    _origin: Array
    _segments: Segment

    def __call__(self, t: ArrayLike) -> Array:
        """The state at `t`; for several times, with the elements of the state along axis 0."""
        return _read(self._segments, real("the time", t).astype(float) - self._origin)


@jit_solver
def _read(segments: Segment, t: Array) -> Array:
    ends = lax.stop_gradient(segments.end)
    sign = xp.where(ends[0] < segments.start[0], -1, 1)
    # Unused slots repeat the last step.
    slots = xp.minimum(xp.searchsorted(sign * ends, sign * t.ravel()), ends.size - 1)
    values = ferrule.vmap(Segment.at)(tree_map(lambda x: x[slots], segments), t.ravel())
    return values.T.reshape(values.shape[1], *t.shape)


def solve_ivp(
    fun: Callable[..., Any],
    t_span: Any,
    y0: Any,
    method: Any = "RK45",
    t_eval: ArrayLike | None = None,
    dense_output: bool = False,
    events: Callable[..., Any] | Sequence[Callable[..., Any]] | None = None,
    vectorized: bool = False,
    args: Sequence[Any] | None = None,
    *,
    throw: bool = True,
    **options: Any,
) -> OptimizeResult:
    """Solve `dy/dt = fun(t, y, *args)` over `t_span`, from the vector `y0`.

    The options are SciPy's `rtol`, `atol`, `max_step` and `first_step`; and `max_steps` and
    `max_events`, the room for results whose length depends on the solve. "Radau", "BDF" and
    "LSODA" all mean Rodas5P. A failure raises; or with `throw=False`, gives NaN.

    >>> import ferrule
    >>> from ferrule.scipy.integrate import solve_ivp
    >>> def remaining(k):
    ...     return solve_ivp(lambda t, y: -k * y, (0, 1), [1.0], t_eval=[1.0], rtol=1e-8).y[0, 0]
    >>> print(f"{ferrule.grad(remaining)(1.0):.4f}")
    -0.3679
    """
    name = method_among("solve_ivp", getattr(method, "__name__", method), EXPLICIT + STIFF)
    defaults = {"rtol": 1e-3, "atol": 1e-6, "max_step": math.inf, "first_step": None}
    chosen = with_defaults(
        "solve_ivp", options, **defaults, max_steps=None, max_events=None, **_HINTS
    )
    y, time = floating(y0), xp.zeros(())
    if y.ndim != 1:
        raise ShapeError(located(f"y0 of solve_ivp has shape {y.shape}. Give a vector."))
    span = shaped("t_span of solve_ivp", t_span, (2,), time)
    asked = None if t_eval is None else real("t_eval of solve_ivp", t_eval).astype(float)
    if asked is not None and asked.ndim != 1:
        raise ShapeError(located(f"t_eval of solve_ivp has shape {asked.shape}. Give a vector."))
    try:
        extra = () if args is None else tuple(args)
    except TypeError:
        raise TypeError(located("args of solve_ivp must be a tuple. Write args=(x,).")) from None
    rates = UserFunction("solve_ivp", fun, *extra)

    def field(y: Array, t: Array) -> Array:
        slope = floating(rates(t, y[:, None] if vectorized else y))
        if slope.dtype.kind == "c" and y.dtype.kind != "c":
            raise TypeError(located("the fun of solve_ivp gave complex values. Make y0 complex."))
        slope = xp.broadcast_to(slope, y.shape) if slope.ndim == 0 else slope
        return shaped("the result of solve_ivp's fun(t, y)", slope, y.shape, y)

    function = traced(field, y, time, name="the fun of solve_ivp")
    listed = [events] if callable(events) else list(events or ())
    watched = tuple(_as_event(event, y, extra) for event in listed)
    terminal = tuple(_count("terminal of an event", getattr(x, "terminal", 0) or 0) for x in listed)
    keeps_steps = t_eval is None or bool(dense_output or listed)
    room = _Room.given(chosen["max_steps"], chosen["max_events"], y)
    operands = function, y, span, asked, _as_limits(chosen, y), watched
    while True:
        scheme = Scheme(method_called(name), room.steps if keeps_steps else None)
        rooms = tuple(count or room.events for count in terminal)
        found = _integrate(
            *operands, scheme=scheme, rooms=rooms, may_stop=any(terminal), dense=bool(dense_output)
        )
        if not keeps_steps or (larger := room.after(found.status, chosen)) == room:
            break
        room = larger

    result, trimmed = _report(found, None if throw else operands, throw=bool(throw)), {}
    for key in ("t_events", "y_events"):
        pairs = zip(result[key], found.events, strict=True)
        trimmed[key] = None if events is None else [x[: each.number] for x, each in pairs]
    if found.length is not None:
        trimmed |= {"t": result.t[: found.length], "y": result.y[:, : found.length]}
    return result.with_fields(**trimmed)


def _count(what: str, value: Any) -> int:
    if value != int(value) or value < 0:
        raise ValueError(located(f"{what} cannot be {value!r}. Give a whole number."))
    return int(value)


def _as_event(event: Callable[..., Any], y: Array, args: tuple[Any, ...]) -> Event:
    level = UserFunction("events of solve_ivp", event, *args)
    time, what = xp.zeros(()), "an event of solve_ivp"
    function = traced(
        lambda y, t: shaped(f"the result of {what}", level(t, y), (), t), y, time, name=what
    )
    direction = shaped(f"the direction of {what}", getattr(event, "direction", 0), (), time)
    return Event(function, direction, xp.asarray(int(getattr(event, "terminal", 0) or -1)))


def _as_limits(options: dict[str, Any], y: Array) -> Limits:
    def limit(name: str, may_vary: bool = False) -> Array:
        value = real(f"{name} of solve_ivp", options[name])
        shape = y.shape if may_vary and value.ndim else ()
        return shaped(f"{name} of solve_ivp", value, shape, xp.zeros(()))

    first = None if options["first_step"] is None else limit("first_step")
    return Limits(
        limit("rtol", True), limit("atol", True), xp.asarray(math.inf), limit("max_step"), first
    )


class _Room(NamedTuple):
    """The capacities of the results whose lengths depend on the solve."""

    steps: int
    events: int

    @classmethod
    def given(cls, steps: int | None, events: int | None, y: Array) -> _Room:
        fitting = (
            _ROOM_FOR_NUMBERS // max(y.size, 1) if isinstance(y.size, int) else _ROOM_FOR_STEPS
        )
        steps = min(_ROOM_FOR_STEPS, max(fitting, _LEAST_ROOM)) if steps is None else steps
        room = cls(*map(operator.index, (steps, _ROOM_FOR_EVENTS if events is None else events)))
        if min(room) < 1:
            raise ValueError(located("max_steps and max_events of solve_ivp must be at least 1."))
        return room

    def after(self, status: Array, options: dict[str, Any]) -> _Room:
        """More of what ran out, if that can be known now and the user set no limit to it."""
        try:
            code = int(status)
        except ConcretizationError:
            return self
        more_steps = code == Status.NO_ROOM_FOR_STEPS and options["max_steps"] is None
        more_steps &= self.steps < _MOST_ROOM
        more_events = code == Status.NO_ROOM_FOR_EVENTS and options["max_events"] is None
        return _Room(self.steps * (8 if more_steps else 1), self.events * (8 if more_events else 1))


class _Found(NamedTuple):
    """The results with their padding. Of `t` and `y`, `length` are real; or all, if it is None."""

    t: Array
    y: Array
    length: Array | None
    events: list[Occurrences]
    sol: OdeSolution | None
    status: Array
    nfev: Array
    njev: Array


@jit_solver
def _integrate(
    function: Closure,
    y: Array,
    span: Array,
    t_eval: Array | None,
    limits: Limits,
    events: tuple[Event, ...],
    *,
    scheme: Scheme,
    rooms: tuple[int, ...],
    may_stop: bool,
    dense: bool,
) -> _Found:
    asked = span if t_eval is None else xp.concatenate([span[:1], t_eval, span[1:]])
    times, clock = on_own_clock(asked)
    setting = lax.stop_gradient(Setting(limits, clock, events))
    solution: Solution = solve(scheme, function, y, times, setting)
    costs = (
        2 + solution.attempts * scheme.method.evaluations,
        solution.attempts * scheme.method.is_stiff,
    )
    if scheme.capacity is None:
        return _Found(asked[1:-1], solution.values[:-1].T, None, [], None, solution.status, *costs)

    status, steps, segments = solution.status, solution.steps, solution.segments
    succeeded = _succeeded(status)
    sign = xp.where(times[-1] < times[0], -1, 1)
    found, last = [], (times[-1], y)
    first_levels = setting.levels(*lax.stop_gradient((y, times[0])))
    for event, first, levels, room in zip(
        events, first_levels, solution.levels, rooms, strict=True
    ):
        levels = xp.concatenate([first[None], levels])
        each = locate(event, levels, segments, xp.where(succeeded, steps, 0), clock, room)
        stops = (event.terminal > 0) & (each.number >= room) & (sign * each.t[-1] <= sign * last[0])
        last = choose(stops, (each.t[-1], each.y[-1]), last)
        found.append(each)
    # Other events in the last step may come after the one that ended it.
    overflows = [(each.number > each.t.size, Status.NO_ROOM_FOR_EVENTS) for each in found]
    for place, (t, states, count) in enumerate(found):
        count = xp.sum((xp.arange(t.size) < count) & (sign * t <= sign * last[0]))
        # A failed example gets one NaN, so that indexing it does not stop the batch.
        found[place] = Occurrences(clock.reading(t), states, xp.where(succeeded, count, 1))

    stopped, end = status == Status.TERMINATED, clock.reading(last[0])
    length: Array | None
    if t_eval is None:
        is_cut = stopped & (xp.arange(scheme.capacity) >= steps - 1)
        t = xp.where(is_cut, last[0], targets_of(scheme, times, segments.end))
        t = xp.concatenate([span[:1], xp.where(t == times[-1], span[1], clock.reading(t))])
        values = xp.concatenate([y[None], xp.where(is_cut[:, None], last[1], solution.values)]).T
        length = steps + 1
    else:
        reached = sign * times[1:-1] <= sign * last[0]
        t, values = t_eval, _read(segments, xp.where(reached, times[1:-1], last[0]))
        length = xp.sum(reached) if may_stop else None
    sol = None
    if dense:
        sol = OdeSolution(
            xp.minimum(span[0], end), xp.maximum(span[0], end), clock.origin, segments
        )
    return _Found(t, values, length, found, sol, first_of(*overflows, otherwise=status), *costs)


def _succeeded(status: Array) -> Array:
    return (status == Status.FINE) | (status == Status.TERMINATED)


@jit_solver
def _report(found: _Found, operands: object, *, throw: bool) -> OptimizeResult:
    answers: dict[str, object] = {"t": found.t, "y": found.y, "sol": found.sol}
    answers |= {"t_events": [x.t for x in found.events], "y_events": [x.y for x in found.events]}
    if inputs := [x.real.sum() for x in tree_leaves(operands) if x.dtype.kind in "fc"]:
        # A failure may follow no step, and yet its derivatives must be NaN as its values are.
        tie = xp.where(_succeeded(found.status), 0, sum(inputs))
        answers = tree_map(lambda x: x + like(tie, x), answers)
    nfev, njev = found.nfev, found.njev
    return report(_OUTCOMES, found.status, throw, answers, nfev=nfev, njev=njev, nlu=njev)
