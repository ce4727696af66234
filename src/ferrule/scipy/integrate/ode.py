"""`odeint`: checking what the user gave, and reporting what went wrong."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ferrule import lax, ops
from ferrule import numpy as xp
from ferrule.core.array import Array
from ferrule.core.evaluate import replay
from ferrule.core.primitive import Primitive
from ferrule.core.program import Program
from ferrule.core.source import located
from ferrule.core.types import ShapedArray, is_inexact
from ferrule.flatten_util import ravel_pytree
from ferrule.ops.checks import require_kind, shape_error
from ferrule.scipy.integrate.solving import Solver
from ferrule.scipy.integrate.stepping import Limits, Status
from ferrule.transforms.arguments import describe_leaf, require_callable, strong
from ferrule.transforms.higher_order import HigherOrder
from ferrule.transforms.split import split
from ferrule.transforms.stage import stage
from ferrule.transforms.vmap import vmap
from ferrule.tree_util import format_structure, tree_flatten, tree_structure


def odeint(
    func: Callable[..., Any],
    y0: Any,
    t: Any,
    *args: Any,
    rtol: Any = 1.4e-8,
    atol: Any = 1.4e-8,
    mxstep: Any = math.inf,
    hmax: Any = math.inf,
) -> Any:
    """The solution of `dy/dt = func(y, t, *args)` at the times `t`, starting as `y0` at `t[0]`.

    `y0` is a tree of arrays, and each gains a first axis for the times. Steps adapt to keep their
    error within `atol + rtol * abs(y)`; each is at most `hmax`, and at most `mxstep` are tried
    between two times. A solve that fails raises RuntimeError.
    """
    require_callable("odeint", func)
    times = _as_times(t)
    limits = Limits(*map(_as_limit, Limits._fields, (rtol, atol, mxstep, hmax)))
    leaves, tree = tree_flatten(y0)
    if not leaves:
        raise TypeError(located("odeint was given no arrays in y0. Give at least one."))
    start = tree.unflatten(_floating(xp.asarray(leaf)) for leaf in leaves)
    flat, unravel = ravel_pytree(start)

    def slope(y: Array, time: Array) -> list[Array]:
        return [ravel_pytree(_as_slopes(func(unravel(y), time, *args), start))[0]]

    types = [flat.type, ShapedArray((), times.dtype)]
    program, consts = _with_markers_outside(*stage(slope, types, "the func of odeint"))

    def field(consts: Any, y: Array, time: Array) -> Array:
        return replay(program, [*consts, y, time.astype(times.dtype)])[0]

    solution = Solver(field).solve(0, flat, times.astype(float), strong(consts), limits)
    ys = xp.concatenate([flat[None], solution.ys])
    return vmap(unravel)(ys * _one_unless_failed(solution.statuses).astype(ys.real.dtype))


def _with_markers_outside(program: Program, consts: list[Array]) -> tuple[Program, list[Array]]:
    """Ask an interpreter once, before the solve, for what `func` asks whatever `y` and `t` are.

    An `nn.parameter` so becomes an operand of the solver's derivative rule.
    """

    def markers(program: Program) -> set[Primitive]:
        return {p for p in program.effects if isinstance(p, HigherOrder) and p.effect is True}

    if markers(program):
        halves = split(program, [False] * len(consts) + [True, True], [True])
        if not markers(halves.unknown) and markers(halves.known) == halves.known.effects:
            return halves.unknown, replay(halves.saving(halves.residuals), strong(consts))
    return program, consts


def _floating(x: Array) -> Array:
    return x if is_inexact(x.dtype) else x.astype(float)


def _as_times(t: Any) -> Array:
    times = xp.asarray(t)
    require_kind("t of odeint", times.type, "iuf")
    if times.ndim != 1 or times.shape == (0,):
        raise shape_error(
            f"t of odeint has shape {times.shape}. Give a vector of times, the start first."
        )
    return _floating(times)


def _as_limit(name: str, value: Any) -> Array:
    limit = xp.asarray(value)
    require_kind(f"{name} of odeint", limit.type, "iuf")
    if limit.shape:
        raise shape_error(f"{name} of odeint has shape {limit.shape}. Give one number.")
    return lax.stop_gradient(limit.astype(float))


def _as_slopes(returned: Any, start: Any) -> list[Array]:
    """What `func` returned, as arrays of the sizes and dtypes of the leaves of `start`."""
    leaves, tree = tree_flatten(start)
    # As in SciPy, a list of numbers may have a vector for its slopes, and one number a number.
    is_vector = getattr(returned, "ndim", 0) == 1
    if type(start) in (list, tuple) and (is_vector or isinstance(returned, (list, tuple))):
        returned = type(start)(returned)
    try:
        slopes = list(map(xp.asarray, tree.flatten_up_to(returned)))
    except (TypeError, ValueError):
        raise TypeError(
            located(
                f"the func of odeint returned {format_structure(tree_structure(returned))}, but y0 "
                f"is {format_structure(tree)}. Return an array of slopes for each leaf of y0."
            )
        ) from None
    for index, (slope, leaf) in enumerate(zip(slopes, leaves, strict=True)):
        found = (
            f"the func of odeint returned {slope.type} for {describe_leaf('y0', tree, index)}, "
            f"which is {leaf.type}."
        )
        if slope.shape != leaf.shape and (slope.shape, leaf.shape) != ((), (1,)):
            raise shape_error(f"{found} Return slopes of the same shape; func takes (y, t).")
        if slope.dtype.kind == "c" and leaf.dtype.kind != "c":
            raise TypeError(located(f"{found} Make y0 complex."))
    return [slope.astype(leaf.dtype) for slope, leaf in zip(slopes, leaves, strict=True)]


def _one_unless_failed(statuses: Array) -> Array:
    """Raises for a failure, or where that cannot be done, gives NaN.

    As a factor of the result it is needed by any derivative too, so the check is never dropped.
    """
    status = xp.max(statuses, initial=Status.FINE)
    code = xp.sum(statuses == Status.FINE) * len(Status) + status
    quiet = (status == Status.FINE) | (status == Status.NOT_FINITE)
    zero = ops.check_bounds(xp.where(quiet, 0, code), 1, _failure)
    return xp.where((status == Status.FINE) & (zero == 0), 1.0, math.nan)


def _failure(code: int) -> Exception:
    interval, status = divmod(code, len(Status))
    where = f"between t[{interval}] and t[{interval + 1}]"
    if status == Status.TOO_MANY_STEPS:
        problem = f"took mxstep steps {where} without arriving. Raise mxstep, rtol or atol."
        return RuntimeError(located(f"odeint {problem}"))
    if status == Status.STALLED:
        return RuntimeError(
            located(
                f"odeint stalled {where}: its step became too small to advance. The solution or a "
                "derivative blows up there, or func gives NaN. Stop earlier, or loosen rtol, atol "
                "or hmax."
            )
        )
    if status == Status.BAD_TIMES:
        return ValueError(
            located("the times t of odeint must be finite, and only rise or only fall. Sort them.")
        )
    return ValueError(
        located("odeint needs rtol and atol from 0 up, and mxstep and hmax above 0. Check them.")
    )
