"""`odeint`: checking what the user gave, and reporting what went wrong."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

from ferrule import lax
from ferrule import numpy as xp
from ferrule import primitives as prims
from ferrule.arguments import describe_leaf, require_callable
from ferrule.control.call import inline_calls
from ferrule.core.array import Array, strong
from ferrule.core.evaluate import replay
from ferrule.core.primitive import Primitive, bind_all
from ferrule.core.program import Atom, Constant, Program
from ferrule.core.source import at_source, located
from ferrule.core.types import ShapedArray, is_inexact
from ferrule.flatten_util import ravel_pytree
from ferrule.primitives.checks import require_kind, shape_error
from ferrule.scipy.integrate.solving import Probing, Problem, Solver, is_differentiated
from ferrule.scipy.integrate.stepping import Clock, Limits, Status
from ferrule.transforms.higher_order import HigherOrder
from ferrule.transforms.partial_eval import partial_eval
from ferrule.transforms.stage import stage
from ferrule.transforms.vmap import vmap
from ferrule.tree_util import format_structure, tree_flatten, tree_structure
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
    require_callable("odeint", func)
    t = xp.asarray(t)
    times, clock = _as_times(t)
    limits = Limits(*map(_as_limit, Limits._fields, (rtol, atol, mxstep, hmax)))
    leaves, tree = tree_flatten(y0)
    if not leaves:
        raise TypeError(located("odeint was given no arrays in y0. Give at least one."))
    start = tree.unflatten(_floating(xp.asarray(leaf)) for leaf in leaves)
    flat, unravel = ravel_pytree(start)

    def flat_func(y: Array, time: Array) -> list[Array]:
        return [ravel_pytree(_as_derivatives(func(unravel(y), time, *args), start))[0]]

    types = [flat.type, ShapedArray((), _floating(t).dtype)]
    program, consts = _with_markers_outside(*stage(flat_func, types, "the func of odeint"))

    def field(consts: Sequence[Array], y: Array, time: Array) -> Array:
        return _replay_at(program, [*consts, y], time)

    consts = strong(consts)
    moves = is_differentiated(flat) | is_differentiated(times)
    problem = Problem(limits, clock, moves, list(map(is_differentiated, consts)))
    solution = Solver(field).solve(Probing(), flat, times, consts, problem)
    return vmap(unravel)(
        _unless_failed(xp.concatenate([flat[None], solution.ys]), solution.statuses)
    )


def _with_markers_outside(program: Program, consts: list[Array]) -> tuple[Program, list[Array]]:
    """Ask an interpreter once, before the solve, for what `func` asks whatever `y` and `t` are.

    An `nn.parameter` so becomes an operand of the solver's derivative rule.
    """

    def markers(program: Program) -> set[Primitive]:
        return {p for p in program.effects if isinstance(p, HigherOrder) and p.effect is True}

    if markers(program):
        halves = partial_eval(program, [False] * len(consts) + [True, True], [True])
        if not markers(halves.unknown) and markers(halves.known) == halves.known.effects:
            return halves.unknown, replay(halves.saving(halves.residuals), strong(consts))
    return program, consts


def _replay_at(program: Program, operands: list[Array], time: Array) -> Array:
    """Run `func` at a float64 `time`, though it may have been traced for a narrower one.

    Arithmetic on the time stays in float64 until it meets `y`, so `t - start` keeps its digits.
    """
    if program.inputs[-1].type.dtype == time.dtype:
        return replay(program, [*operands, time])[0]
    program = inline_calls(program)
    values: dict[Atom, Array] = dict(zip(program.inputs, [*operands, time], strict=True))
    of_state: set[Atom] = {program.inputs[-2]}

    def read(atom: Atom, wide: bool = False) -> Array:
        x = atom.array if isinstance(atom, Constant) else values[atom]
        return prims.convert(x, time.dtype if wide and x.dtype.kind == "f" else atom.type.dtype)

    for equation in program.equations:
        primitive, atoms = equation.primitive, equation.inputs
        if not of_state.isdisjoint(atoms):
            of_state.update(equation.outputs)
        wide = (
            isinstance(primitive, prims.Elementwise)
            and primitive not in (prims.bitcast_convert_type_p, prims.nextafter)
            and of_state.isdisjoint(atoms)
            and all(x.type.dtype.kind != "c" for x in atoms)
            and any(x in values and values[x].dtype != x.type.dtype for x in atoms)
        )
        with at_source(equation.source):
            results = bind_all(primitive, [read(x, wide) for x in atoms], equation.params)
        values.update(zip(equation.outputs, results, strict=True))
    return read(program.outputs[0])


def _floating(x: Array) -> Array:
    return x if is_inexact(x.dtype) else x.astype(float)


def _as_times(times: Array) -> tuple[Array, Clock]:
    """The times in float64, counted from the origin of their clock."""
    require_kind("t of odeint", times.type, "iuf")
    if times.ndim != 1 or times.shape == (0,):
        raise shape_error(
            f"t of odeint has shape {times.shape}. Give a vector of times, the start first."
        )
    fixed = lax.stop_gradient(times)
    origin = xp.clip(xp.zeros_like(fixed[0]), fixed.min(), fixed.max())
    clock = Clock(*(x.astype(float) for x in (origin, fixed.min(), fixed.max())))
    if is_inexact(times.dtype):
        return times.astype(float) - clock.origin, clock
    return (times - origin).astype(float), clock  # nanoseconds since 1970 do not fit a float64


def _as_limit(name: str, value: ArrayLike) -> Array:
    limit = xp.asarray(value)
    require_kind(f"{name} of odeint", limit.type, "iuf")
    if limit.shape:
        raise shape_error(f"{name} of odeint has shape {limit.shape}. Give one number.")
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
    except (TypeError, ValueError):
        raise TypeError(
            located(
                f"the func of odeint returned {format_structure(tree_structure(returned))}, but y0 "
                f"is {format_structure(tree)}. Return an array of derivatives for each leaf of y0."
            )
        ) from None
    for index, (derivative, leaf) in enumerate(zip(derivatives, leaves, strict=True)):
        found = (
            f"the func of odeint returned {derivative.type} for "
            f"{describe_leaf('y0', tree, index)}, which is {leaf.type}."
        )
        if derivative.shape != leaf.shape and (derivative.shape, leaf.shape) != ((), (1,)):
            raise shape_error(f"{found} Return derivatives of the same shape; func takes (y, t).")
        if derivative.dtype.kind == "c" and leaf.dtype.kind != "c":
            raise TypeError(located(f"{found} Make y0 complex."))
    return [
        derivative.astype(leaf.dtype) for derivative, leaf in zip(derivatives, leaves, strict=True)
    ]


def _unless_failed(ys: Array, statuses: Array) -> Array:
    """`ys`, or NaN if the start is not finite. Any derivative needs the checks too."""
    status = xp.max(statuses, initial=Status.FINE)
    interval = xp.sum(statuses == Status.FINE)
    is_fine = status == Status.FINE
    for cause in _FAILURES:
        zero = prims.check_bounds(xp.where(status == cause, interval + 1, 0), 1, _Failure(cause))
        is_fine &= zero == 0
    return ys * xp.where(is_fine, 1.0, math.nan).astype(ys.real.dtype)


_FAILURES = {
    Status.TOO_MANY_STEPS: (
        RuntimeError,
        "odeint took mxstep steps {} without arriving. Raise mxstep, rtol or atol.",
    ),
    Status.STALLED: (
        RuntimeError,
        "odeint stalled {}: its step became too small to advance. The solution or a derivative "
        "blows up there, or func gives NaN. Stop earlier, or loosen rtol, atol or hmax.",
    ),
    Status.BAD_TIMES: (
        ValueError,
        "the times t of odeint must be finite, and only rise or only fall. Sort them.",
    ),
    Status.BAD_LIMITS: (
        ValueError,
        "odeint needs rtol and atol from 0 up, and mxstep and hmax above 0. Check them.",
    ),
    Status.MOVING_JUMP: (
        RuntimeError,
        "the func of odeint jumps {}, at a time that depends on what is differentiated. A "
        "derivative would miss how the jump moves. Smooth it, or solve up to it and start again.",
    ),
}


@dataclasses.dataclass(frozen=True)
class _Failure:
    cause: Status

    def __call__(self, end: int) -> Exception:
        kind, message = _FAILURES[self.cause]
        return kind(located(message.format(f"between t[{end - 1}] and t[{end}]")))
