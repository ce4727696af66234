"""Roots of one unknown: Brent's method in a bracket, and Newton's, Halley's and the secant's."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

from ferrule import Array, lax
from ferrule import numpy as xp
from ferrule.extend import Closure, jit_solver
from ferrule.scipy.optimize.functions import closure, with_args, with_sequence
from ferrule.scipy.optimize.implicit import Function, elementwise, solution
from ferrule.scipy.optimize.operands import floating, real, setting, shaped
from ferrule.scipy.optimize.results import (
    OptimizeResult,
    Outcome,
    Outcomes,
    StartError,
    choose,
    first_of,
    report,
)
from ferrule.typing import ArrayLike


class _End(enum.IntEnum):
    CONVERGED = 1
    TOO_MANY_STEPS = 2
    NOT_FINITE = 3
    FLAT = 4
    NO_BRACKET = 5
    POLE = 6


class Stop(NamedTuple):
    """A search ends within `xtol + rtol * abs(x)` of the root, or after `maxiter` steps."""

    xtol: Array
    rtol: Array
    maxiter: Array

    def tolerance(self, x: Array) -> Array:
        size, info = abs(x), xp.finfo(x.dtype)
        rtol = xp.maximum(self.rtol, 4 * float(info.eps))
        return xp.maximum(self.xtol + rtol * size, float(info.tiny)).astype(size.dtype)


def _evaluate(f: Closure, x: Array) -> Array:
    return f(x)


def _conclude(
    outcomes: Outcomes, code: Array, throw: bool, f: Closure, x: Array, **others: object
) -> OptimizeResult:
    answers = {"root": solution(_evaluate, elementwise, f, x)}
    result = report(outcomes, code, throw, answers, "flag", **others)
    return result.with_fields(converged=result.success)


# --- Brent's method


class Sample(NamedTuple):
    x: Array
    f: Array


class Bracket(NamedTuple):
    """The root lies between `best` and `opposite`. `previous` was the best before."""

    best: Sample
    opposite: Sample
    previous: Sample
    step: Array
    step_before: Array
    iterations: Array
    rises: Array  # how many times running `f` has grown as the bracket shrank

    def is_open(self, stop: Stop) -> Array:
        is_wide = abs(self.opposite.x - self.best.x) > stop.tolerance(self.best.x)
        return is_wide & (abs(self.best.f) > 0)


def brent(f: Function, a: Sample, b: Sample, stop: Stop) -> Bracket:
    """Brent's method, from two samples of opposite signs."""

    def ordered(state: Bracket) -> Bracket:
        best, opposite = state.best, state.opposite
        swapped = state._replace(best=opposite, opposite=best, previous=best)
        return choose(abs(opposite.f) < abs(best.f), swapped, state)

    def narrow(state: Bracket) -> Bracket:
        best, opposite, previous = state[:3]
        least, half = stop.tolerance(best.x) / 2, (opposite.x - best.x) / 2
        # The inverse of `f` is interpolated by divided differences, through two points or three.
        secant = (previous.x - best.x) / (previous.f - best.f)
        across = (opposite.x - previous.x) / (opposite.f - previous.f)
        bend = xp.where(previous.x == opposite.x, 0, (across - secant) / (opposite.f - best.f))
        guess = -best.f * (secant - previous.f * bend)
        progresses = (abs(state.step_before) > least) & (abs(best.f) < abs(previous.f))
        is_short = 2 * abs(guess) < xp.minimum(abs(state.step_before), 3 * abs(half) - least)
        trusted = progresses & is_short & (xp.sign(guess) * xp.sign(half) >= 0)
        step, before = choose(trusted, (guess, state.step), (half, half))

        x = best.x + xp.where(abs(step) > least, step, xp.copysign(least, half))
        new = Sample(x, f(x))
        crossed = (new.f < 0) != (best.f < 0)
        dropped, kept = choose(crossed, (opposite, best), (best, opposite))
        step, before = choose(crossed, (x - best.x, x - best.x), (step, before))
        rises = xp.where(abs(new.f) > abs(dropped.f), state.rises + 1, 0)
        return ordered(Bracket(new, kept, best, step, before, state.iterations + 1, rises))

    start = ordered(Bracket(b, a, a, b.x - a.x, b.x - a.x, xp.asarray(0), xp.asarray(0)))
    return lax.while_loop(lambda s: s.is_open(stop) & (s.iterations < stop.maxiter), narrow, start)


_BRENT_OUTCOMES = {
    _End.CONVERGED: Outcome(0, "converged"),
    _End.NO_BRACKET: Outcome(
        -1,
        "brentq has no root in its bracket: f(a) and f(b) must have different signs. Move a or b.",
        StartError,
    ),
    _End.NOT_FINITE: Outcome(
        -3, "brentq met NaN from f, or an end that is not finite. Narrow the bracket.", StartError
    ),
    _End.TOO_MANY_STEPS: Outcome(
        -2, "brentq did not converge in maxiter steps. Raise maxiter or xtol.", RuntimeError
    ),
    _End.POLE: Outcome(
        -2, "brentq ended at a pole of f, which is no root. Narrow the bracket.", RuntimeError
    ),
}


def brentq(
    f: Callable[..., Any],
    a: ArrayLike,
    b: ArrayLike,
    args: object = (),
    xtol: ArrayLike = 2e-12,
    rtol: ArrayLike = 4 * 2.0**-52,
    maxiter: ArrayLike = 100,
    full_output: bool = False,
    disp: bool = True,
    *,
    throw: bool = True,
) -> Any:
    """The root of `f(x, *args)` between `a` and `b`, at which `f` must have different signs.

    A failure raises, unless `throw` or `disp` is false: then the root is NaN.
    """
    like = real("an end of brentq", xp.zeros((), xp.result_type(a, b)))
    a, b = (shaped("an end of brentq", x, (), like) for x in (a, b))
    function = closure("the f of brentq", with_args("brentq", f, args), a, ())
    stop = Stop(*map(setting, Stop._fields, (xtol, rtol, maxiter)))
    result = _brentq(function, a, b, stop, throw=bool(throw and disp))
    return (result.root, result) if full_output else result.root


@jit_solver
def _brentq(f: Closure, a: Array, b: Array, stop: Stop, *, throw: bool) -> OptimizeResult:
    fixed, a, b = lax.stop_gradient((f, a, b))
    left, right = Sample(a, fixed(a)), Sample(b, fixed(b))
    signs = xp.sign(left.f) * xp.sign(right.f)
    is_sound = xp.isfinite(b - a) & ~xp.isnan(signs)
    steps = xp.where(is_sound & (signs <= 0), stop.maxiter, 0)
    found = brent(fixed, left, right, stop._replace(maxiter=steps))
    is_pole = (found.rises >= 3) & (abs(found.best.f) > xp.minimum(abs(left.f), abs(right.f)))
    code = first_of(
        (~is_sound | xp.isnan(found.best.f), _End.NOT_FINITE),
        (signs > 0, _End.NO_BRACKET),
        (found.is_open(stop), _End.TOO_MANY_STEPS),
        (is_pole, _End.POLE),
        otherwise=_End.CONVERGED,
    )
    counts = {"iterations": found.iterations, "function_calls": found.iterations + 2}
    return _conclude(_BRENT_OUTCOMES, code, throw, f, found.best.x, method="brentq", **counts)


# --- Newton's method and its kin

_NEWTON_OUTCOMES = {
    _End.CONVERGED: Outcome(0, "converged"),
    _End.TOO_MANY_STEPS: Outcome(
        -2,
        "newton did not converge in maxiter steps. Start closer to a root, or use brentq.",
        RuntimeError,
    ),
    _End.NOT_FINITE: Outcome(
        -2,
        "newton did not converge: it met a value that is not finite. Start closer to a root.",
        RuntimeError,
    ),
    _End.FLAT: Outcome(
        -2, "newton did not converge: the derivative was zero. Start elsewhere.", RuntimeError
    ),
}
# The secant's second point lies this far from its first, relative to the size of that.
_NUDGE = 1e-4


def newton(
    func: Callable[..., Any],
    x0: ArrayLike,
    fprime: Callable[..., Any] | None = None,
    args: object = (),
    tol: ArrayLike = 1.48e-8,
    maxiter: ArrayLike = 50,
    fprime2: Callable[..., Any] | None = None,
    x1: ArrayLike | None = None,
    rtol: ArrayLike = 0.0,
    full_output: bool = False,
    disp: bool = True,
    *,
    throw: bool = True,
) -> Any:
    """A root of `func(x, *args)` near `x0`, by the secant; with `fprime`, by Newton's method.

    `fprime2` makes that Halley's. Each element of an array `x0` has an equation of its own.
    A failure raises, unless `throw` or `disp` is false: then the root is NaN.
    """
    x = floating(x0)
    given: dict[str, Any] = {"func": func, "fprime": fprime, "fprime2": fprime2 if fprime else None}
    functions = [
        closure(f"the {name} of newton", with_sequence("newton", f, args), x, x.shape)
        for name, f in given.items()
        if f is not None or name == "func"
    ]
    second = _nudged(x) if x1 is None else shaped("x1 of newton", x1, x.shape, x)
    stop = Stop(*map(setting, ("tol", "rtol", "maxiter"), (tol, rtol, maxiter)))
    result = _newton(functions, x, second, stop, throw=bool(throw and disp))
    if not full_output:
        return result.root
    if x.size == 1:
        return result.root, result
    return Roots(result.root, result.each_converged, result.zero_der)


class Roots(NamedTuple):
    """What `newton` gives for an array, with `full_output`."""

    root: Array
    converged: Array
    zero_der: Array


def _nudged(x: Array) -> Array:
    return x * (1 + _NUDGE) + xp.where(x.real >= 0, _NUDGE, -_NUDGE).astype(x.dtype)


@jit_solver
def _newton(
    functions: list[Closure], x: Array, second: Array, stop: Stop, *, throw: bool
) -> OptimizeResult:
    (f, *derivatives), x, second = lax.stop_gradient((functions, x, second))

    def iterate(state: tuple[Array, Array, Array, Sample]) -> tuple[Array, Array, Array, Sample]:
        count, code, x, last = state
        value = f(x)
        slope = derivatives[0](x) if derivatives else (value - last.f) / (x - last.x)
        step = value / slope
        if len(derivatives) == 2:
            correction = step * derivatives[1](x) / slope / 2
            step = xp.where(abs(correction) < 1, step / (1 - correction), step)
        after, is_short = x - step, abs(step) <= stop.tolerance(x)
        if not derivatives:
            # A secant to a distant point can be steep enough to give a short step anywhere.
            doubtful = is_short & (abs(x - last.x) > 3 * abs(_nudged(x) - x))
            after, is_short = xp.where(doubtful, _nudged(x), after), is_short & ~doubtful
        ended = first_of(
            (value == 0, _End.CONVERGED),
            (slope == 0, _End.FLAT),
            (~xp.isfinite(after) | ~xp.isfinite(slope), _End.NOT_FINITE),
            (is_short, _End.CONVERGED),
        )
        after = xp.where((code == 0) & (value != 0), after, x)
        return count + xp.any(value != 0), xp.where(code == 0, ended, code), after, Sample(x, value)

    first, last = x, Sample(x, x)
    if not derivatives:
        last = Sample(x, f(x))
        first = xp.where(last.f == 0, x, second)
    count, codes, x, _ = lax.while_loop(
        lambda state: xp.any(state[1] == 0) & (state[0] < stop.maxiter),
        iterate,
        (xp.asarray(0), xp.zeros(x.shape, int), first, last),
    )
    codes = xp.where(codes == 0, int(_End.TOO_MANY_STEPS), codes)
    worst, good = xp.max(codes, initial=int(_End.CONVERGED)), codes == int(_End.CONVERGED)
    result = _conclude(
        _NEWTON_OUTCOMES,
        worst,
        throw,
        functions[0],
        x,
        iterations=count,
        function_calls=count * len(functions) + (not derivatives),
        method=("secant", "newton", "halley")[len(derivatives)],
    )
    if x.size == 1:
        return result
    root = result.root
    if not throw:  # one element's failure spares the others
        root = xp.where(good, solution(_evaluate, elementwise, functions[0], x), xp.nan)
    return result.with_fields(root=root, each_converged=good, zero_der=codes == int(_End.FLAT))
