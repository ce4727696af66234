"""`minimize`: BFGS, and its limited-memory form with bounds."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import ferrule
from ferrule import Array, lax
from ferrule import numpy as xp
from ferrule.errors import located
from ferrule.extend import Closure, jit_solver
from ferrule.scipy.optimize.functions import closure, traced, with_args
from ferrule.scipy.optimize.implicit import minimum, precomputed
from ferrule.scipy.optimize.jacobians import by_hessian
from ferrule.scipy.optimize.operands import (
    Box,
    all_finite,
    epsilon,
    is_given,
    length,
    method_among,
    refuse,
    setting,
    shaped,
    vector,
    with_defaults,
)
from ferrule.scipy.optimize.quasi_newton import (
    LimitedMemory,
    Point,
    Wolfe,
    bfgs_update,
    has_curvature,
    search_line,
)
from ferrule.scipy.optimize.results import (
    OptimizeResult,
    Outcome,
    StartError,
    choose,
    first_of,
    report,
)
from ferrule.tree_util import tree_map
from ferrule.typing import ArrayLike


class _End(enum.IntEnum):
    GTOL = 1
    FTOL = 2
    PRECISE = 3
    TOO_MANY_STEPS = 4
    STUCK = 5
    NOT_FINITE = 6
    CROSSED = 7


_OUTCOMES = {
    _End.GTOL: Outcome(0, "The gradient is within gtol."),
    _End.FTOL: Outcome(0, "The change of the function is within ftol."),
    _End.PRECISE: Outcome(0, "The step is within xrtol, or within rounding."),
    _End.TOO_MANY_STEPS: Outcome(
        1,
        "minimize did not converge in maxiter steps or maxfun calls. Check that there is a "
        "minimum, or raise them. With throw=False, last_x is the point that it reached.",
        RuntimeError,
    ),
    _End.STUCK: Outcome(
        2,
        "minimize did not converge: no step downhill makes fun smaller. It is noisy, has a kink or "
        "gives NaN there, or jac is wrong. Smooth it, give bounds, or raise gtol.",
        RuntimeError,
    ),
    _End.NOT_FINITE: Outcome(
        3, "the fun of minimize, or its gradient, is not finite at x0. Check both.", StartError
    ),
    _End.CROSSED: Outcome(3, "a lower bound of minimize is above its upper bound.", StartError),
}


class _Objective(NamedTuple):
    """`both` gives the value and the gradient, if the user supplies that."""

    fun: Closure
    both: Closure | None

    def at(self, x: Array) -> Point:
        return Point(x, *(self.both or ferrule.value_and_grad(self.fun))(x))

    def value(self, x: Array) -> Array:
        return self.fun(x)

    def gradient(self, x: Array) -> Array:
        return self.at(x).grad


class _Stop(NamedTuple):
    gtol: Array
    ftol: Array
    xrtol: Array
    maxiter: Array
    maxfun: Array


def minimize(
    fun: Callable[..., Any],
    x0: ArrayLike,
    args: object = (),
    method: str | None = None,
    jac: Callable[..., Any] | bool | str | None = None,
    hess: None = None,
    hessp: None = None,
    bounds: Any = None,
    constraints: tuple[()] = (),
    tol: ArrayLike | None = None,
    callback: None = None,
    options: Mapping[str, Any] | None = None,
    *,
    throw: bool = True,
) -> OptimizeResult:
    """A local minimum of `fun(x, *args)` near `x0`, by "BFGS"; or by "L-BFGS-B", within `bounds`.

    The gradient comes from automatic differentiation, unless `jac` supplies it. A failure raises;
    or with `throw=False`, gives NaN.

    >>> import numpy as np
    >>> from ferrule.scipy.optimize import minimize
    >>> print(minimize(lambda x: np.sum((x - 3) ** 2), np.zeros(2)).x.round(3))
    [3. 3.]
    """
    refuse("minimize", hess=hess, hessp=hessp, constraints=constraints, callback=callback)
    method = method or ("BFGS" if bounds is None else "L-BFGS-B")
    x = vector("x0 of minimize", x0)
    gtol, ftol = (1e-5, 1e7 * 2.0**-52) if tol is None else (tol, tol)
    fixed = {"ftol": 0, "xrtol": 0, "maxfun": math.inf, "c1": 1e-4, "c2": 0.9, "maxls": 40}
    if method_among("minimize", method, ["BFGS", "L-BFGS-B"]) == "BFGS":
        if bounds is not None:
            raise ValueError(located('the method "BFGS" takes no bounds. Use "L-BFGS-B".'))
        own = {"maxiter": 200 * x.size, "xrtol": 0, "c1": 1e-4, "c2": 0.9, "hess_inv0": None}
        chosen = fixed | with_defaults("BFGS", options, gtol=gtol, norm=math.inf, **own)
        first = xp.eye(x.size) if chosen["hess_inv0"] is None else chosen["hess_inv0"]
        memory: Array | LimitedMemory = shaped("hess_inv0", first, (x.size, x.size), x)
    else:
        own = {"maxiter": 15000, "maxfun": 15000, "maxcor": 10, "maxls": 20}
        chosen = fixed | with_defaults("L-BFGS-B", options, gtol=gtol, ftol=ftol, **own)
        if chosen["maxcor"] < 1:
            raise ValueError(located("maxcor of L-BFGS-B must be at least 1."))
        rows = xp.zeros((int(chosen["maxcor"]), x.size), x.dtype)
        memory = LimitedMemory(rows, rows, xp.ones((), x.dtype))
    stop, wolfe = (kind(*(setting(n, chosen[n]) for n in kind._fields)) for kind in (_Stop, Wolfe))
    operands = _as_objective(fun, jac, args, x), x, _as_box(bounds, x), memory, stop, wolfe
    return _minimize(*operands, norm=chosen.get("norm", math.inf), throw=bool(throw))


def _as_objective(fun: Callable[..., Any], jac: Any, args: object, x: Array) -> _Objective:
    f = with_args("minimize", fun, args)
    value = closure("the fun of minimize", (lambda x: f(x)[0]) if jac is True else f, x, ())
    if jac is not True and not is_given(jac, "minimize"):
        return _Objective(value, None)
    gradient = None if jac is True else with_args("minimize", jac, args)

    def both(x: Array) -> tuple[Array, Array]:
        found, grad = f(x) if gradient is None else (value(x), gradient(x))
        return shaped("fun", found, (), x), shaped("the gradient of minimize", grad, x.shape, x)

    return _Objective(value, traced(both, x, name="the jac of minimize"))


def _as_box(bounds: Any, x: Array) -> Box | None:
    """From SciPy's `Bounds`, or a pair for each element, in which None is no bound."""
    if bounds is None or hasattr(bounds, "lb"):
        return bounds and Box.of_pair("minimize", bounds, x)
    if isinstance(bounds, (list, tuple)):
        bounds = [
            [-math.inf if low is None else low, math.inf if high is None else high]
            for low, high in bounds
        ]
    pairs = xp.asarray(bounds)
    pairs = shaped("bounds of minimize", pairs, (1 if pairs.size == 2 else x.size, 2), x)
    return Box.of_pair("minimize", pairs.T, x)


class _Search(NamedTuple):
    point: Point
    memory: Array | LimitedMemory
    is_fresh: Array  # whether `memory` has learnt nothing
    fall: Array  # of the function, in the last step
    was_slow: Array  # whether that was within `ftol`
    nit: Array
    nfev: Array
    code: Array


def _direction(at: _Search, box: Box | None) -> tuple[Array, Array]:
    """Where to search, and how far along that to look first."""
    (x, value, grad), memory = at.point, at.memory
    if isinstance(memory, Array):
        direction = -memory @ grad
        # As far as would repeat the last fall, if the function were a parabola.
        fall = xp.where(at.is_fresh, length(grad) / 2, at.fall)
        distance = -2.02 * fall / xp.sum(grad * direction)
        is_known = at.is_fresh | (fall > 100 * epsilon(x) * abs(value))
        return direction, xp.where(is_known, xp.minimum(distance, 1), 1)
    one = xp.ones((), x.dtype)
    scale = xp.where(at.is_fresh, 1 / length(_projected(at.point, box, whole=True)), memory.scale)
    memory = memory._replace(scale=scale)
    if box is None:
        return -memory.times(grad), one
    # The elements that a step down the gradient would take to a bound just take that step.
    downhill = -scale * grad
    is_free = (box.lower < x + downhill) & (x + downhill < box.upper)
    direction = xp.where(is_free, -memory.times(grad, is_free), downhill)
    is_blocked = ((x <= box.lower) & (direction < 0)) | ((x >= box.upper) & (direction > 0))
    return xp.where(is_blocked, 0, direction), one


def _projected(point: Point, box: Box | None, whole: bool = False) -> Array:
    """The gradient, cut to the room that `box` leaves; or if `whole`, to 0 where there is none."""
    if box is None:
        return point.grad
    cut = xp.clip(point.grad, point.x - box.upper, point.x - box.lower)
    return xp.where(cut == 0, 0, point.grad) if whole else cut


@jit_solver
def _minimize(
    objective: _Objective,
    x: Array,
    box: Box | None,
    blank: Array | LimitedMemory,
    stop: Any,
    wolfe: Any,
    *,
    norm: float,
    throw: bool,
) -> OptimizeResult:
    fixed, x, limits, blank = lax.stop_gradient((objective, x, box, blank))
    stop, wolfe = tree_map(lambda limit: limit.astype(x.dtype), (stop, wolfe))
    eps = epsilon(x)

    def is_flat(point: Point) -> Array:
        return xp.linalg.norm(_projected(point, limits), norm) <= stop.gtol

    def iterate(at: _Search) -> _Search:
        old, (direction, distance) = at.point, _direction(at, limits)
        line = search_line(fixed.at, old, direction, distance, limits, wolfe)
        new = line.best
        step, change, fall = new.x - old.x, new.grad - old.grad, old.value - new.value
        if isinstance(at.memory, Array):
            updated: Array | LimitedMemory = bfgs_update(at.memory, step, change)
        else:
            updated = at.memory.updated(step, change)
        learns = has_curvature(step, change)
        memory = choose(learns, updated, choose(line.has_moved, at.memory, blank))

        size = xp.maximum(xp.maximum(abs(old.value), abs(new.value)), 1)
        is_slow = line.is_done & (stop.ftol > 0) & (fall <= xp.maximum(stop.ftol, eps) * size)
        if limits is not None:  # a step that a bound has cut short says nothing of the next
            is_slow &= ~xp.any((step != 0) & ((new.x == limits.lower) | (new.x == limits.upper)))
        is_precise = xp.all(abs(direction) <= 4 * eps * abs(old.x))
        is_precise |= ~line.has_moved & (-xp.sum(old.grad * direction) <= 4 * eps * abs(old.value))
        is_short = line.is_done & (length(step) <= stop.xrtol * (stop.xrtol + length(new.x)))
        nit, nfev = at.nit + 1, at.nfev + line.nfev
        code = first_of(
            (is_flat(new), _End.GTOL),
            # One slow step may be chance, as beside a saddle.
            (at.was_slow & (is_slow | ~line.has_moved), _End.FTOL),
            ((is_precise & ~at.is_fresh) | is_short, _End.PRECISE),
            (~line.has_moved & at.is_fresh, _End.STUCK),
            ((nit >= stop.maxiter) | (nfev >= stop.maxfun), _End.TOO_MANY_STEPS),
        )
        is_fresh = ~learns & (at.is_fresh | ~line.has_moved)
        return _Search(new, memory, is_fresh, fall, is_slow, nit, nfev, code)

    first = fixed.at(x if limits is None else limits.clip(x))
    is_crossed = xp.asarray(False) if limits is None else ~xp.all(limits.lower <= limits.upper)
    code = first_of(
        (is_crossed, _End.CROSSED),
        (~all_finite(*first), _End.NOT_FINITE),
        (is_flat(first), _End.GTOL),
    )
    yes, counts = xp.asarray(True), (xp.asarray(0), xp.asarray(1))
    start = _Search(first, blank, yes, xp.zeros((), x.dtype), ~yes, *counts, code)
    end = lax.while_loop(lambda at: at.code == 0, iterate, start)

    (found, value, grad), sides = end.point, xp.zeros(x.shape, int)
    if limits is not None:  # gtol is met within that distance of a bound that holds
        reach = xp.clip(grad, -stop.gtol, stop.gtol)
        sides = first_of((found - reach <= limits.lower, -1), (found - reach >= limits.upper, 1))
    functions = _Objective.value, _Objective.gradient, by_hessian
    x, value = minimum(*functions, objective, box, sides, found, value)
    answers = {"x": x, "fun": value, "jac": precomputed(_Objective.gradient, grad, objective, x, x)}
    others = {"hess_inv": end.memory, "nit": end.nit, "nfev": end.nfev, "njev": end.nfev}
    return report(_OUTCOMES, end.code, throw, answers, last_x=found, **others)
