"""Systems of equations: Powell's dogleg with exact Jacobians, and fixed points."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ferrule import Array, lax
from ferrule import numpy as xp
from ferrule.errors import ShapeError, located
from ferrule.extend import Closure, jit_solver
from ferrule.scipy.optimize import jacobians
from ferrule.scipy.optimize.fitting import root_by_fitting
from ferrule.scipy.optimize.functions import closure, traced, with_args, with_sequence
from ferrule.scipy.optimize.implicit import Function, precomputed, solution
from ferrule.scipy.optimize.jacobians import Matrix
from ferrule.scipy.optimize.operands import (
    all_finite,
    epsilon,
    is_given,
    length,
    method_among,
    real,
    refuse,
    setting,
    shaped,
    vector,
    with_defaults,
)
from ferrule.scipy.optimize.results import (
    OptimizeResult,
    Outcome,
    StartError,
    choose,
    first_of,
    judged,
    report,
    verdict,
)
from ferrule.scipy.sparse.arrays import as_dense, as_matrix, sparray
from ferrule.typing import ArrayLike


class _End(enum.IntEnum):
    CONVERGED = 1
    TOO_MANY_STEPS = 2
    STUCK = 3
    NOT_FINITE = 4


_ROOT_OUTCOMES = {
    _End.CONVERGED: Outcome(1, "The solution converged."),
    _End.TOO_MANY_STEPS: Outcome(
        2,
        "root did not converge in maxfev calls of fun. Start closer to a root, or raise maxfev.",
        RuntimeError,
    ),
    _End.STUCK: Outcome(
        5,
        "root did not converge: no step makes fun smaller, though it is not zero. Check that there "
        "is a root, and start closer to it.",
        RuntimeError,
    ),
    _End.NOT_FINITE: Outcome(0, "the fun of root is not finite at x0. Check both.", StartError),
}


class _System(NamedTuple):
    fun: Closure
    jac: Closure | None

    def residual(self, x: Array) -> Array:
        return self.fun(x)

    def jacobian(self, x: Array) -> Matrix:
        return jacobians.jacobian(self.fun, x) if self.jac is None else self.jac(x)


def root(
    fun: Callable[..., Any],
    x0: ArrayLike,
    args: object = (),
    method: str = "hybr",
    jac: Any = None,
    tol: ArrayLike | None = None,
    callback: None = None,
    options: Mapping[str, Any] | None = None,
    *,
    throw: bool = True,
) -> OptimizeResult:
    """A vector `x` near `x0` at which `fun(x, *args)` is zero.

    "hybr" is Powell's dogleg, with a sparse Jacobian in large systems. "lm" minimises the sum of
    squares, of any number of equations. A failure raises; or with `throw=False`, gives NaN.
    """
    refuse("root", callback=callback)
    x, f = vector("x0 of root", xp.ravel(xp.asarray(x0))), with_args("root", fun, args)
    values: Function = f
    user_jac: Function | None = None
    if jac is True:
        values, user_jac = (lambda x: f(x)[0]), (lambda x: f(x)[1])
    elif is_given(jac, "root"):
        user_jac = with_args("root", jac, args)
    xtol = 1.49012e-8 if tol is None else tol

    if method_among("root", method, ["hybr", "lm"]) == "lm":
        chosen = with_defaults("root", options, xtol=xtol, ftol=1.49012e-8, gtol=0, maxiter=0)
        return root_by_fitting(values, user_jac, x, chosen, bool(throw)).with_fields(method="lm")

    def matrix(x: Array) -> Matrix:
        assert user_jac is not None
        given = as_matrix(user_jac(x))
        if isinstance(given, sparray) and given.shape == (x.size, x.size):
            return given.astype(x.dtype)
        return shaped("the result of root's jac", given, (x.size, x.size), x)

    chosen = with_defaults("root", options, xtol=xtol, maxfev=0, factor=100)
    chosen["maxfev"] = chosen["maxfev"] or 100 * (xp.minimum(x.size, 100) + 1)
    system = _System(
        closure("the fun of root", values, x, x.shape),
        user_jac and traced(matrix, x, name="the jac of root"),
    )
    return _root(system, x, *map(setting, chosen, chosen.values()), throw=bool(throw))


def fsolve(
    func: Callable[..., Any],
    x0: ArrayLike,
    args: object = (),
    fprime: Callable[..., Any] | None = None,
    full_output: bool = False,
    col_deriv: bool = False,
    xtol: ArrayLike = 1.49012e-8,
    maxfev: int = 0,
    band: None = None,
    epsfcn: None = None,
    factor: ArrayLike = 100,
    diag: None = None,
    *,
    throw: bool = True,
) -> Any:
    """The `x` that `root` finds by "hybr"; with `full_output`, details, status and message too."""
    refuse("fsolve", col_deriv=col_deriv, band=band, epsfcn=epsfcn, diag=diag)
    options = {"xtol": xtol, "maxfev": maxfev, "factor": factor}
    found = root(func, x0, args, jac=fprime, options=options, throw=throw)
    if not full_output:
        return found.x
    details = {name: found[name] for name in ("nfev", "njev", "fjac", "r", "qtf") if name in found}
    return found.x, details | {"fvec": found.fun}, found.status, found.text_or_none()


class _Model(NamedTuple):
    """Two steps from a point, in units of `1 / scale`; and how the first changes the residual."""

    scale: Array
    cauchy: Array
    cauchy_image: Array
    newton: Array


def _model(matrix: Matrix, residual: Array, scale: Array) -> _Model:
    matrix = jacobians.finite_part(matrix)
    columns = xp.sqrt((matrix * matrix).sum(axis=0))
    scale = xp.maximum(scale, columns)
    units = xp.where(scale > 0, scale, 1)
    newton = jacobians.solver_for(matrix)(-residual)
    newton = lax.cond(
        all_finite(newton),
        lambda: newton,
        lambda: jacobians.solver_for(
            jacobians.plus_diagonal(matrix, math.sqrt(epsilon(units)) * units)
        )(-residual),
    )
    downhill = -jacobians.times(matrix.T, residual) / units
    image = jacobians.times(matrix, downhill / units)
    size = xp.where(length(image) > 0, (length(downhill) / length(image)) ** 2, 0)
    return _Model(scale, size * downhill, size * image, units * newton)


def _dogleg(model: _Model, radius: Array) -> tuple[Array, Array]:
    """The multiples of the Cauchy and the Newton step that add up to the step."""
    cauchy, leg = model.cauchy / radius, (model.newton - model.cauchy) / radius
    room, along = 1 - length(cauchy) ** 2, xp.sum(cauchy * (leg / length(leg)))
    fraction = room / (along + xp.sqrt(along**2 + room)) / length(leg)
    fraction = xp.where(length(model.newton) <= radius, 1, xp.where(fraction > 0, fraction, 0))
    return (1 - fraction) / xp.maximum(length(cauchy), 1), fraction


class _Search(NamedTuple):
    x: Array
    residual: Array
    model: _Model
    is_stale: Array  # whether the model is that of an earlier point
    radius: Array
    largest: Array  # of each element so far, by which a root at 0 is judged
    nfev: Array
    njev: Array
    code: Array


@jit_solver
def _root(
    system: _System, x: Array, xtol: Array, maxfev: Array, factor: Array, *, throw: bool
) -> OptimizeResult:
    fixed, x = lax.stop_gradient((system, x))
    xtol, factor = xp.maximum(xtol, 4 * epsilon(x)).astype(x.dtype), factor.astype(x.dtype)

    def iterate(at: _Search) -> _Search:
        model = lax.cond(
            at.is_stale,
            lambda: _model(fixed.jacobian(at.x), at.residual, at.model.scale),
            lambda: at.model,
        )
        units = xp.where(model.scale > 0, model.scale, 1)
        size, reach = length(units * at.x), length(units * at.largest)
        radius = xp.where(at.njev == 0, factor * xp.where(size > 0, size, 1), at.radius)
        of_cauchy, of_newton = _dogleg(model, radius)
        step = of_cauchy * model.cauchy + xp.where(of_newton > 0, of_newton * model.newton, 0)
        x = at.x + step / units
        residual, before = fixed.fun(x), length(at.residual)
        expected = length((1 - of_newton) * at.residual + of_cauchy * model.cauchy_image)
        gain = 1 - (length(residual) / before) ** 2
        predicted, eps = 1 - (expected / before) ** 2, epsilon(x)
        ratio = gain / xp.maximum(predicted, eps)
        stride = length(step)
        radius = xp.where(ratio >= 0.1, radius, xp.fmin(radius, stride) / 2)
        radius = xp.where(ratio >= 0.5, xp.maximum(radius, 2 * stride), radius)
        accepted = (ratio >= 1e-4) & all_finite(x)

        # Only Newton's step tells how far the root is. Rounding may keep it from being smaller.
        distance = length(model.newton)
        is_stuck = ~accepted & ~((radius > eps * size) & (predicted > eps))
        is_close = xp.all(abs(model.newton) <= xtol * size + eps**1.5 * reach)
        is_close |= is_stuck & (distance <= xp.sqrt(xtol) * size + xtol * reach)
        x, residual = choose(accepted, (x, residual), (at.x, at.residual))
        code = first_of(
            (is_close | xp.all(residual == 0), _End.CONVERGED),
            (is_stuck, _End.STUCK),
            (at.nfev + 1 >= maxfev, _End.TOO_MANY_STEPS),
        )
        counts = at.nfev + 1, at.njev + at.is_stale
        largest = xp.maximum(at.largest, abs(x))
        return _Search(x, residual, model, accepted, radius, largest, *counts, code)

    residual, zeros = fixed.fun(x), xp.zeros_like(x)
    code = first_of(
        (~all_finite(x, residual), _End.NOT_FINITE), (xp.all(residual == 0), _End.CONVERGED)
    )
    model, counts = _Model(zeros, zeros, zeros, zeros), (xp.asarray(1), xp.asarray(0))
    start = _Search(x, residual, model, xp.asarray(True), factor, abs(x), *counts, code)
    end = lax.while_loop(lambda at: at.code == 0, iterate, start)
    x = solution(_System.residual, jacobians.by_jacobian, system, end.x)
    answers = {"x": x, "fun": precomputed(_System.residual, end.residual, system, x, x)}
    others = {"nfev": end.nfev, "njev": end.njev, "method": "hybr", "last_x": end.x}
    if isinstance(x.size, int) and not jacobians.is_large(x):
        q, r = xp.linalg.qr(as_dense(fixed.jacobian(end.x)))
        others |= {"fjac": q.T, "r": r[np.triu_indices(x.size)], "qtf": end.residual @ q}
    return report(_ROOT_OUTCOMES, end.code, throw, answers, **others)


# --- Fixed points

_FIXED_POINT_OUTCOMES = {
    _End.TOO_MANY_STEPS: Outcome(
        0,
        "fixed_point did not converge in maxiter steps. Raise maxiter, or use root.",
        RuntimeError,
    ),
    _End.NOT_FINITE: Outcome(
        0,
        "fixed_point did not converge: it met NaN or an infinity. Start closer, or use root.",
        RuntimeError,
    ),
}


def fixed_point(
    func: Callable[..., Any],
    x0: ArrayLike,
    args: object = (),
    xtol: ArrayLike = 1e-8,
    maxiter: ArrayLike = 500,
    method: str = "del2",
    *,
    throw: bool = True,
) -> Array:
    """An array `x` near `x0` that equals `func(x, *args)`.

    "iteration" repeats `func`; "del2" extrapolates each element from two repeats, as Steffensen
    does. A failure raises; or with `throw=False`, gives NaN.
    """
    x = real("x0 of fixed_point", x0)
    if x.size == 0:
        raise ShapeError(located("x0 of fixed_point is empty. Give at least one number."))
    f = closure("the func of fixed_point", with_sequence("fixed_point", func, args), x, x.shape)
    accelerated = method_among("fixed_point", method, ["del2", "iteration"]) == "del2"
    limits = setting("xtol", xtol), setting("maxiter", maxiter)
    return _fixed_point(f, x, *limits, accelerated=accelerated, throw=bool(throw))


def _displacement(f: Closure, x: Array) -> Array:
    return f(x) - x


@jit_solver
def _fixed_point(
    f: Closure, x: Array, xtol: Array, maxiter: Array, *, accelerated: bool, throw: bool
) -> Array:
    fixed, x = lax.stop_gradient((f, x))
    xtol = xp.maximum(xtol, 4 * epsilon(x))

    def iterate(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        x, largest, count, _ = state
        after = once = fixed(x)
        if accelerated:
            twice = fixed(once)
            bend = (twice - once) - (once - x)
            after = xp.where(bend != 0, x - (once - x) * ((once - x) / bend), twice)
        size, largest = abs(x), xp.maximum(largest, abs(x))
        # An element that tends to 0 is judged by the size that it had.
        size = xp.maximum(size, xtol * largest)
        # A large second difference makes the extrapolated step short even where `f` moves `x` far.
        is_close = (abs(after - x) <= xtol * size) & (abs(once - x) <= xp.sqrt(xtol) * size)
        code = first_of(
            (~all_finite(after), _End.NOT_FINITE),
            (xp.all(is_close), _End.CONVERGED),
            (count + 1 >= maxiter, _End.TOO_MANY_STEPS),
        )
        return after, largest, count + 1, code

    start = x, abs(x), xp.asarray(0), xp.asarray(0)
    x, _, _, code = lax.while_loop(lambda state: state[3] == 0, iterate, start)
    x = solution(_displacement, jacobians.by_jacobian, f, x)
    return judged(x, verdict(_FIXED_POINT_OUTCOMES, code, throw))
