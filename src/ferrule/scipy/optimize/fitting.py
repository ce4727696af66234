"""Nonlinear least squares, by Levenberg and Marquardt's method with a trust region and bounds."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import ferrule
from ferrule import Array, lax
from ferrule import numpy as xp
from ferrule.errors import ShapeError, located, require
from ferrule.extend import Closure, jit_solver
from ferrule.scipy.optimize.functions import UserFunction, closure, traced
from ferrule.scipy.optimize.implicit import Function, minimum, precomputed
from ferrule.scipy.optimize.jacobians import by_dense_jacobian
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
)
from ferrule.scipy.optimize.results import (
    OptimizeResult,
    Outcome,
    StartError,
    choose,
    first_of,
    report,
)
from ferrule.scipy.optimize.trust_region import step_in_ball, step_in_box
from ferrule.scipy.sparse.arrays import as_dense
from ferrule.tree_util import tree_map
from ferrule.typing import ArrayLike

# A model often degenerates on a bound. So a step stops this fraction of the way short of one, and
# only a second step that presses against the same bound reaches it.
_SHORTFALL = 0.1

_LOSSES: dict[str, Callable[[Array], Array]] = {
    "soft_l1": lambda z: 2 * z / (xp.sqrt(1 + z) + 1),
    "huber": lambda z: xp.where(z <= 1, z, 2 * xp.sqrt(xp.maximum(z, 1)) - 1),
    "cauchy": xp.log1p,
    "arctan": xp.arctan,
}


class _End(enum.IntEnum):
    GTOL = 1
    FTOL = 2
    XTOL = 3
    FTOL_AND_XTOL = 4
    TOO_MANY_STEPS = 5
    WALLED = 6
    NOT_FINITE = 7
    OUTSIDE = 8
    NO_ROOT = 9


_OUTCOMES = {
    _End.GTOL: Outcome(1, "The gradient is within gtol."),
    _End.FTOL: Outcome(2, "The change of the cost is within ftol."),
    _End.XTOL: Outcome(3, "The step is within xtol."),
    _End.FTOL_AND_XTOL: Outcome(4, "The change of the cost is within ftol, and the step xtol."),
    _End.TOO_MANY_STEPS: Outcome(
        0,
        "the least-squares fit did not converge in max_nfev calls. Start closer, scale the "
        "parameters, or raise max_nfev.",
        RuntimeError,
    ),
    _End.WALLED: Outcome(
        -1,
        "the least-squares fit did not converge: its residuals or their derivatives are not finite "
        "in the direction that it must go. Give bounds that keep it where they are.",
        RuntimeError,
    ),
    _End.NOT_FINITE: Outcome(
        -1,
        "the residuals of the least-squares fit, or their derivatives, are not finite at the "
        "start. Check the start, and the data for NaN.",
        StartError,
    ),
    _End.OUTSIDE: Outcome(
        -1,
        "the start of the least-squares fit is outside its bounds, or a lower bound is not below "
        "its upper one. Start within them.",
        StartError,
    ),
    _End.NO_ROOT: Outcome(
        -1,
        "root did not converge: fun is smallest where it is not zero. Check that there is a root, "
        "and start closer to it; or use least_squares.",
        RuntimeError,
    ),
}


class _Point(NamedTuple):
    """With a robust loss, `jac` and `weighted_fun` are scaled to model it as a sum of squares."""

    cost: Array
    fun: Array
    jac: Array
    grad: Array
    weighted_fun: Array


class _Problem(NamedTuple):
    """`loss` gives the loss of each squared residual, and its first two derivatives."""

    fun: Closure
    jac: Closure | None
    loss: Closure | None
    f_scale: Array

    def at(self, x: Array) -> _Point:
        if self.jac is None:
            jac, fun = ferrule.jacfwd(lambda x: (self.fun(x),) * 2, has_aux=True)(x)
        else:
            jac, fun = self.jac(x), self.fun(x)
        if self.loss is None:
            return _Point(xp.sum(fun**2) / 2, fun, jac, xp.sum(jac * fun[:, None], 0), fun)
        z = (fun / self.f_scale) ** 2
        loss, slope, curvature = self.loss(z)
        weight, pull = xp.sqrt(xp.maximum(slope + 2 * curvature * z, epsilon(x))), slope * fun
        cost, grad = xp.sum(loss) * self.f_scale**2 / 2, xp.sum(jac * pull[:, None], 0)
        return _Point(cost, fun, jac * weight[:, None], grad, pull / weight)


class _Stop(NamedTuple):
    ftol: Array
    xtol: Array
    gtol: Array
    max_nfev: Array


def least_squares(
    fun: Callable[..., Any],
    x0: ArrayLike,
    jac: Callable[..., Any] | str | None = "2-point",
    bounds: Any = (-math.inf, math.inf),
    method: str = "trf",
    ftol: ArrayLike | None = 1e-8,
    xtol: ArrayLike | None = 1e-8,
    gtol: ArrayLike | None = 1e-8,
    x_scale: ArrayLike | str | None = None,
    loss: Callable[..., Any] | str = "linear",
    f_scale: ArrayLike = 1.0,
    diff_step: None = None,
    tr_solver: str | None = None,
    tr_options: None = None,
    jac_sparsity: None = None,
    max_nfev: ArrayLike | None = None,
    verbose: int = 0,
    args: tuple[Any, ...] = (),
    kwargs: Mapping[str, Any] | None = None,
    callback: None = None,
    workers: None = None,
    *,
    throw: bool = True,
) -> OptimizeResult:
    """The `x` within `bounds`, near `x0`, that minimises the sum of the squares of `fun(x, *args)`.

    The Jacobian comes from automatic differentiation, unless `jac` is a function. A failure raises;
    or with `throw=False`, gives NaN.
    """
    name = "least_squares"
    refuse(name, diff_step=diff_step, tr_solver=None if tr_solver == "exact" else tr_solver)
    refuse(name, tr_options=tr_options, jac_sparsity=jac_sparsity, verbose=verbose)
    refuse(name, callback=callback, workers=workers)
    is_minpack = method_among(name, method, ["trf", "dogbox", "lm"]) == "lm"
    x = vector(f"x0 of {name}", x0)
    box = Box.of_pair(name, bounds, x)
    if is_minpack and box is not None:
        raise ValueError(located('the method "lm" takes no bounds. Use "trf".'))

    function = UserFunction(name, fun, *args, **kwargs or {})
    jacobian = UserFunction(name, jac, *args, **kwargs or {}) if is_given(jac, name) else None
    problem = _as_problem(name, function, jacobian, x, loss, f_scale)
    limits = ftol, xtol, gtol, 100 * (x.size + is_minpack) if max_nfev is None else max_nfev
    stop = _Stop(*map(setting, _Stop._fields, (0 if x is None else x for x in limits)))
    units = _as_units(("jac" if is_minpack else 1.0) if x_scale is None else x_scale, x)
    return _fit(problem, x, box, units, stop, is_minpack=is_minpack, throw=bool(throw))


def root_by_fitting(
    fun: Function, jac: Function | None, x: Array, options: Mapping[str, Any], throw: bool
) -> OptimizeResult:
    """`root`'s method "lm". Only a system with more equations than unknowns may miss zero."""
    problem = _as_problem("root", fun, jac, x, "linear", 1.0)
    limits = {"max_nfev": options["maxiter"] or 100 * (x.size + 1), **options}
    stop = _Stop(*(setting(name, limits[name]) for name in _Stop._fields))
    return _fit(problem, x, None, None, stop, is_minpack=True, throw=throw, is_root=True)


def _as_problem(
    name: str,
    fun: Function,
    jac: Function | None,
    x: Array,
    loss: Callable[..., Any] | str,
    f_scale: ArrayLike,
) -> _Problem:
    def residuals(x: Array) -> Array:
        return vector(f"the result of {name}'s fun", fun(x)).astype(x.dtype)

    function = traced(residuals, x, name=f"the fun of {name}")
    (shape,) = (type.shape for type in function.program.output_types)
    jacobian = None
    if jac is not None:
        jacobian = closure(f"the jac of {name}", lambda x: as_dense(jac(x)), x, (*shape, x.size))
    return _Problem(
        function,
        jacobian,
        _as_loss(UserFunction(name, loss) if callable(loss) else loss, xp.zeros(shape, x.dtype)),
        shaped(f"f_scale of {name}", f_scale, (), x),
    )


def _as_loss(loss: Callable[..., Any] | str, z: Array) -> Closure | None:
    def with_derivatives(z: Array) -> Any:
        if callable(loss):
            return xp.asarray(loss(z))

        def first(z: Array) -> tuple[Array, Array]:
            return ferrule.jvp(_LOSSES[loss], (z,), (xp.ones_like(z),))

        (value, slope), (_, curvature) = ferrule.jvp(first, (z,), (xp.ones_like(z),))
        return xp.stack([value, slope, curvature])

    if not callable(loss) and loss not in ("linear", *_LOSSES):
        raise ValueError(located(f"there is no loss {loss!r}. Use linear, {', '.join(_LOSSES)}."))
    return None if loss == "linear" else closure("the loss", with_derivatives, z, (3, z.size))


def _as_units(x_scale: ArrayLike | str, x: Array) -> Array | None:
    """None if they are to come from the Jacobian."""
    if isinstance(x_scale, str):
        if x_scale != "jac":
            raise ValueError(located(f'x_scale cannot be {x_scale!r}. Give "jac", or numbers.'))
        return None
    units = xp.asarray(x_scale, x.dtype)
    if units.shape not in ((), x.shape):
        raise ShapeError(located(f"x_scale has shape {units.shape}, but x0 has shape {x.shape}."))
    units = require(units, (units > 0) & xp.isfinite(units), "x_scale must be positive and finite.")
    return xp.broadcast_to(units, x.shape)


class _Trial(NamedTuple):
    """A point to try, with the step's length and the reduction that the model predicts."""

    x: Array
    stride: Array
    predicted: Array
    is_damped: Array
    presses: Array  # whether each element's step was cut short by a bound


class _Search(NamedTuple):
    x: Array
    point: _Point
    trial: _Trial
    radius: Array
    columns: Array  # the greatest length so far of each column of the Jacobian
    pressed: Array
    is_walled: Array  # whether only values that are not finite have kept the steps short
    nfev: Array
    code: Array


def _active(x: Array, grad: Array, box: Box | None) -> Array:
    """The active set: the elements on a bound, where the gradient pushes them outwards."""
    if box is None:
        return xp.zeros(x.shape, bool)
    return ((x <= box.lower) & (grad > 0)) | ((x >= box.upper) & (grad < 0))


def _propose(
    x: Array, point: _Point, radius: Array, units: Array, box: Box | None, pressed: Array
) -> _Trial:
    jac = point.jac * units
    if box is None:
        step, is_damped = step_in_ball(jac, point.weighted_fun, radius)
        after, presses = x + step * units, pressed
    else:
        edges = Box(*(xp.where(pressed, b, x + (1 - _SHORTFALL) * (b - x)) for b in box))
        room = Box(*((edge - x) / units for edge in edges))
        held = _active(x, point.grad, box)
        step, is_damped = step_in_box(jac, point.weighted_fun, radius, room, held)
        sides = (step >= room.upper).astype(int) - (step <= room.lower)
        after, presses = box.clip(edges.pinned(sides, x + step * units)), sides != 0
    predicted = -xp.sum(point.grad * units * step) - xp.sum(xp.sum(jac * step, 1) ** 2) / 2
    return _Trial(after, length(step), predicted, is_damped, presses)


def _iterate(
    problem: _Problem,
    box: Box | None,
    given_units: Array | None,
    stop: _Stop,
    is_minpack: bool,
    at: _Search,
) -> _Search:
    """Judge the trial point, and propose the next. The first is the start, so `fun` occurs once."""
    trial, is_first, tried = at.trial, at.nfev == 0, problem.at(at.trial.x)
    is_finite, gain = all_finite(tried.cost, tried.jac), at.point.cost - tried.cost
    ratio, accepted = gain / trial.predicted, is_first | (is_finite & (gain > 0))
    # A step that reaches a bound is taken though its gain is lost in rounding.
    is_level = is_finite & (abs(gain) <= 4 * epsilon(gain) * at.point.cost)
    nears = trial.presses & (trial.x != at.x)
    accepted |= is_level & xp.any(nears)
    x, point = choose(accepted, (trial.x, tried), (at.x, at.point))
    pressed = xp.where(accepted & ~is_first, trial.presses, at.pressed)

    norms = ferrule.vmap(length, 1)(point.jac)
    columns = xp.maximum(at.columns, norms)
    units = 1 / xp.where(columns > 0, columns, 1) if given_units is None else given_units
    size = length(x / units)
    radius = xp.where(is_finite & (ratio >= 0.25), at.radius, trial.stride / 4)
    radius = xp.where(is_finite & (ratio > 0.75), xp.maximum(radius, 2 * trial.stride), radius)
    radius = xp.where(is_level & accepted, at.radius, radius)
    radius = xp.where(is_first, (100 if is_minpack else 1) * xp.where(size > 0, size, 1), radius)

    ftol, xtol = (xp.maximum(tolerance, epsilon(x)) for tolerance in stop[:2])
    free_grad = xp.where(_active(x, point.grad, box), 0, abs(point.grad))
    if is_minpack:  # whose tests do not depend on units
        is_flat = xp.all(free_grad <= stop.gtol * norms * length(point.weighted_fun))
        is_short = trial.stride <= xtol * size
    else:
        is_flat = xp.all(free_grad < stop.gtol) | xp.all(free_grad == 0)
        is_short = length(trial.x - at.x) < xtol * (xtol + length(x))
    # The search goes on while a bound is being approached, so that the result lies on it.
    is_judged = ~is_first & ~xp.any(accepted & nears & ~at.pressed)
    is_walled = ~is_finite | (at.is_walled & trial.is_damped & accepted)
    is_walled &= ~xp.any(nears)
    is_slow = is_judged & is_finite & ~is_walled & (gain < ftol * at.point.cost) & (ratio > 0.25)
    is_slow &= ~trial.is_damped | (ratio < 0.75)  # or else the radius is only too small
    is_short &= is_judged & ~(trial.is_damped & is_finite & ~is_walled & (ratio > 0.75))
    is_spent = at.nfev + 1 >= stop.max_nfev
    code = first_of(
        (is_first & ~is_finite, _End.NOT_FINITE),
        (is_flat & (is_first | is_judged), _End.GTOL),
        ((is_short | is_spent) & is_walled, _End.WALLED),
        (is_short & is_slow, _End.FTOL_AND_XTOL),
        (is_slow, _End.FTOL),
        (is_short, _End.XTOL),
        (is_spent, _End.TOO_MANY_STEPS),
    )
    trial = _propose(x, point, radius, units, box, pressed)
    return _Search(x, point, trial, radius, columns, pressed, is_walled, at.nfev + 1, code)


def _first_search(problem: _Problem, x: Array, box: Box | None) -> _Search:
    zero, no, none = xp.zeros((), x.dtype), xp.asarray(False), xp.zeros(x.shape, bool)
    pressed, code = none, xp.asarray(0)
    if box is not None:
        is_inside = (box.lower <= x) & (x <= box.upper) & (box.lower < box.upper)
        code = first_of((~xp.all(is_inside), _End.OUTSIDE))
        # The model may be singular on a bound, so a start there is moved just inside.
        gap = xp.minimum(epsilon(x) ** (2 / 3) * xp.maximum(abs(x), 1), (box.upper - box.lower) / 2)
        pressed = (x == box.lower) | (x == box.upper)
        x = xp.where(x == box.lower, x + gap, xp.where(x == box.upper, x - gap, x))
    (fun,) = (xp.zeros(type.shape, x.dtype) for type in problem.fun.program.output_types)
    point = _Point(zero, fun, xp.zeros((fun.size, x.size), x.dtype), xp.zeros_like(x), fun)
    trial = _Trial(x, zero, zero, no, none)
    return _Search(x, point, trial, zero, xp.zeros_like(x), pressed, no, xp.asarray(0), code)


def _cost(problem: _Problem, x: Array) -> Array:
    return problem.at(x).cost


def _gradient(problem: _Problem, x: Array) -> Array:
    return problem.at(x).grad


@jit_solver
def _fit(
    problem: _Problem,
    x: Array,
    box: Box | None,
    units: Array | None,
    stop: _Stop,
    *,
    is_minpack: bool,
    throw: bool,
    is_root: bool = False,
) -> OptimizeResult:
    fixed, x, fixed_box, units = lax.stop_gradient((problem, x, box, units))
    stop = tree_map(lambda limit: limit.astype(x.dtype), stop)
    iterate = functools.partial(_iterate, fixed, fixed_box, units, stop, is_minpack)
    end = lax.while_loop(lambda at: at.code == 0, iterate, _first_search(fixed, x, fixed_box))
    sides, code = xp.zeros(x.shape, int), end.code
    if is_root and end.point.fun.size <= x.size:
        # Near a root, a short step could change the residuals by as much as they are.
        fraction = xp.sqrt(xp.maximum(xp.maximum(stop.xtol, stop.ftol), epsilon(x)))
        reach = fraction * length(xp.sum(abs(end.point.jac) * xp.maximum(abs(end.x), 1), 1))
        misses = (code <= _End.FTOL_AND_XTOL) & (length(end.point.fun) > reach)
        code = first_of((misses, _End.NO_ROOT), otherwise=code)
    if fixed_box is not None:
        sides = (end.x >= fixed_box.upper).astype(int) - (end.x <= fixed_box.lower)
    found = end.x, end.point.cost
    x, cost = minimum(_cost, _gradient, by_dense_jacobian, problem, box, sides, *found)
    point = precomputed(_Problem.at, end.point, problem, x, x)
    optimality = xp.max(xp.where(_active(end.x, end.point.grad, fixed_box), 0, abs(point.grad)))
    answers = {"x": x, "cost": cost, "fun": point.fun, "jac": point.jac, "grad": point.grad}
    others = {"active_mask": sides, "nfev": end.nfev, "njev": end.nfev, "last_x": end.x}
    return report(_OUTCOMES, code, throw, answers | {"optimality": optimality}, **others)
