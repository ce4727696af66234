"""`odeint`: JAX's interface to the solver of `solve_ivp`, on trees of arrays."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import ferrule
from ferrule import Array, lax
from ferrule import numpy as xp
from ferrule.errors import ShapeError, located
from ferrule.extend import Closure, close_over, jit_solver
from ferrule.flatten_util import ravel_pytree
from ferrule.scipy.integrate.marching import Scheme, Setting
from ferrule.scipy.integrate.methods import method_called
from ferrule.scipy.integrate.solving import solve
from ferrule.scipy.integrate.stepping import Limits, Status, on_own_clock
from ferrule.scipy.integrate.wide_time import at_wide_time
from ferrule.scipy.optimize.functions import UserFunction, traced
from ferrule.scipy.optimize.operands import floating
from ferrule.scipy.optimize.results import Outcome, StartError, judged, verdict
from ferrule.tree_util import format_structure, keystr, leaf_paths, tree_flatten, tree_structure
from ferrule.typing import ArrayLike


def odeint(
    func: Callable[..., Any],
    y0: object,
    t: ArrayLike,
    *args: object,
    rtol: ArrayLike = 1.4e-8,
    atol: ArrayLike = 1.4e-8,
    mxstep: ArrayLike = math.inf,
    hmax: ArrayLike = math.inf,
) -> Any:
    """The solution of `dy/dt = func(y, t, *args)` at the times `t`, starting as `y0` at `t[0]`.

    `y0` is a tree of arrays, and each gains a first axis for the times. Steps adapt to keep their
    error within `atol + rtol * abs(y)`; each is at most `hmax`, and at most `mxstep` are tried
    between two times. A solve that fails raises RuntimeError.
    """
    rates = UserFunction("odeint", func, *args)
    t = _as_real("t", t)
    if t.ndim != 1 or t.shape == (0,):
        raise ShapeError(
            located(f"t of odeint has shape {t.shape}. Give a vector of times, the start first.")
        )
    limits = Limits(*map(_as_limit, Limits._fields, (rtol, atol, mxstep, hmax)))
    leaves, tree = tree_flatten(y0)
    if not leaves:
        raise TypeError(located("odeint was given no arrays in y0. Give at least one."))
    start = tree.unflatten(map(floating, leaves))
    flat, unravel = ravel_pytree(start)

    def field(y: Array, time: Array) -> Array:
        return ravel_pytree(_as_derivatives(rates(unravel(y), time), start))[0]

    time = floating(xp.zeros((), t.dtype))
    function = traced(field, flat, time, name="the func of odeint")
    if time.dtype != float:
        function = close_over(functools.partial(at_wide_time, function), flat, xp.zeros(()))
    return ferrule.vmap(unravel)(_odeint(function, flat, t, limits))


@jit_solver
def _odeint(function: Closure, y: Array, t: Array, limits: Limits) -> Array:
    times, clock = on_own_clock(t)
    solution = solve(Scheme(method_called("RK45")), function, y, times, Setting(limits, clock))
    factor = verdict(_FAILURES, solution.status, True, _InInterval, solution.filled)
    factor = xp.where(solution.status == Status.NOT_FINITE, math.nan, factor)
    return judged(xp.concatenate([y[None], solution.values]), factor)


def _as_real(name: str, value: ArrayLike) -> Array:
    x = xp.asarray(value)
    if x.dtype.kind not in "iuf":
        raise TypeError(located(f"{name} of odeint has dtype {x.dtype}. Give real numbers."))
    return x


def _as_limit(name: str, value: ArrayLike) -> Array:
    limit = _as_real(name, value)
    if limit.shape:
        raise ShapeError(located(f"{name} of odeint has shape {limit.shape}. Give one number."))
    return lax.stop_gradient(limit.astype(float))


def _as_derivatives(returned: Any, start: object) -> list[Array]:
    """What `func` returned, as arrays of the sizes and dtypes of the leaves of `start`."""
    leaves, tree = tree_flatten(start)
    # As in SciPy, `func` may return a vector if `y0` is a list, and a scalar if it has one element.
    is_vector = getattr(returned, "ndim", 0) == 1
    if type(start) in (list, tuple) and (is_vector or isinstance(returned, (list, tuple))):
        returned = list(returned) if type(start) is list else tuple(returned)
    try:
        parts: list[Any] = tree.flatten_up_to(returned)
        derivatives = list(map(xp.asarray, parts))
    except (TypeError, StartError):
        raise TypeError(
            located(
                f"the func of odeint returned {format_structure(tree_structure(returned))}, but y0 "
                f"is {format_structure(tree)}. Return an array of derivatives for each leaf of y0."
            )
        ) from None
    for index, (derivative, leaf) in enumerate(zip(derivatives, leaves, strict=True)):
        found = (
            f"the func of odeint returned {derivative.type} for "
            f"y0{keystr(leaf_paths(tree)[index])}, which is {leaf.type}."
        )
        if derivative.shape != leaf.shape and (derivative.shape, leaf.shape) != ((), (1,)):
            fix = "Return derivatives of the same shape; func takes (y, t)."
            raise ShapeError(located(f"{found} {fix}"))
        if derivative.dtype.kind == "c" and leaf.dtype.kind != "c":
            raise TypeError(located(f"{found} Make y0 complex."))
    return [
        derivative.astype(leaf.dtype) for derivative, leaf in zip(derivatives, leaves, strict=True)
    ]


_FAILURES = {
    Status.TOO_MANY_STEPS: Outcome(
        -1,
        "odeint took mxstep steps {} without arriving. Raise mxstep, rtol or atol.",
        RuntimeError,
    ),
    Status.STALLED: Outcome(
        -1,
        "odeint stalled {}: its step became too small to advance. The solution or a derivative "
        "blows up there, or func gives NaN. Stop earlier, or loosen rtol, atol or hmax.",
        RuntimeError,
    ),
    Status.BAD_TIMES: Outcome(
        -1,
        "the times t of odeint must be finite, and only rise or only fall. Sort them.",
        StartError,
    ),
    Status.BAD_LIMITS: Outcome(
        -1,
        "odeint needs rtol and atol from 0 up, and mxstep and hmax above 0. Check them.",
        StartError,
    ),
    Status.MOVING_JUMP: Outcome(
        -1,
        "the func of odeint jumps {}, at a time that depends on what is differentiated. A "
        "derivative would miss how the jump moves. Smooth it, or solve up to it and start again.",
        RuntimeError,
    ),
}


@dataclasses.dataclass(frozen=True)
class _InInterval:
    message: str

    def __call__(self, start: int) -> str:
        return self.message.format(f"between t[{start}] and t[{start + 1}]")
