"""Judging what a user's solver returned by its residual, by tests that do not depend on units.

A residual is compared with the size of the terms of its own equation, `abs(J) @ abs(x)`. Only
products with the Jacobian `J` are at hand, so that size is estimated from a few random ones.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from ferrule import numpy as xp
from ferrule import primitives as prims
from ferrule.control import branches, loops
from ferrule.core.array import Array, HostArray
from ferrule.core.dims import product
from ferrule.core.primitive import Operands
from ferrule.flatten_util import ravel_pytree
from ferrule.primitives.value_checks import checked
from ferrule.transforms.derivatives import jvp

T = TypeVar("T")
Function: TypeAlias = Callable[[Operands], Operands]

# Rounding may leave a residual of this many epsilons of the terms of its equation.
_ROUNDINGS = 100
_NUM_PROBES = 3
_DOUBLE_EPS = 2.0**-52

_ADVICE = "Mend the solver or give it more steps; if it is meant to be rough, raise rtol or atol."
_NO_ROOT = f"custom_root's solve returned no root of f. Check that f has one. {_ADVICE}"
_NO_SOLUTION = f"returned no solution of its linear system. Check that it has one. {_ADVICE}"
_NOT_SYMMETRIC = (
    "reverse mode took the operator for symmetric, as cg and symmetric=True do, but it is not. "
    "Use bicgstab or gmres, or give custom_linear_solve a transpose_solve."
)


class Tolerance(NamedTuple):
    rtol: float
    atol: float


def _eps(arrays: Operands) -> float:
    return max(float(np.finfo(x.dtype).eps) for x in arrays)


def _unless(is_settled: Array, verdict: T, look_closer: Callable[[], T]) -> T:
    """A `cond` taken in Python if its condition is known: tracing costs more than most solves."""
    if isinstance(is_settled, HostArray):
        return verdict if is_settled else look_closer()
    return branches.cond(is_settled, lambda: verdict, look_closer)


def _noise(like: Array, seed: Array) -> Array:
    """Values of either sign, from 1/2 to 1 in size."""
    counters = xp.arange(like.size).astype(np.uint64).reshape(like.shape)
    unit = (prims.threefry(xp.astype(seed, np.uint64), counters) >> 40) * 2.0**-24 - 0.5
    return (unit + xp.copysign(0.5, unit)).astype(like.real.dtype)


# --- Linear systems. The first `rank` axes of each array are those of a batch of systems.


def _magnitudes(arrays: Operands, rank: int) -> Array:
    """Those of all the elements of each system, along one last axis."""
    rows = [abs(x).reshape(*x.shape[:rank], product(x.shape[rank:])) for x in arrays]
    return xp.concatenate([row.astype(float) for row in rows], -1)


def _length(magnitudes: Array, unit: Array) -> Array:
    return xp.sqrt(xp.sum((magnitudes / unit[..., None]) ** 2, -1))


def _where(chosen: Array, value: float, arrays: Operands) -> list[Array]:
    """`arrays`, with `value` in all of each system that is `chosen`."""
    if prims.surely_none(chosen):
        return list(arrays)
    axes = range(chosen.ndim)
    return [xp.where(prims.broadcast_in_dim(chosen, x.shape, axes), value, x) for x in arrays]


def _exceeds(
    matvec: Function, x: Operands, b: Array, errors: Array, allowed: Array, unit: Array
) -> Array:
    """Whether `errors` in `matvec(x)`, less what rounding explains, are longer than `allowed`."""
    rank, length = b.ndim - 1, _length(errors, unit)

    def probe(number: Array, terms: Array) -> Array:
        varied = [leaf * _noise(leaf, number + _NUM_PROBES * n) for n, leaf in enumerate(x)]
        return xp.maximum(terms, _magnitudes(matvec(varied), rank))

    def with_rounding() -> Array:
        terms = _ROUNDINGS * loops.fori_loop(0, _NUM_PROBES, probe, xp.zeros_like(errors))
        unexplained = _length(xp.maximum(errors - _eps(x) * terms, 0), unit)
        # A singular matrix gives a huge `x`, for which rounding would explain any residual.
        is_singular = xp.all(b <= _DOUBLE_EPS * terms, -1) & (length > _length(b, unit) / 10)
        return (length > allowed) & ((unexplained > allowed) | is_singular)

    return _unless(~xp.any(length > allowed), length > allowed, with_rounding)


def _unit(b: Array) -> tuple[Array, Array]:
    """A unit in which no square overflows, and whether `b` is zero."""
    largest = xp.max(b, -1, initial=0)
    return xp.where(largest == 0, 1, largest), largest == 0


def _provided(passed: Array, message: str, x: Operands) -> list[Array]:
    return [checked(lambda _, ok: ok, message, leaf, passed, error=RuntimeError) for leaf in x]


def verified_solution(
    solver: str, matvec: Function, side: Operands, x: Operands, tolerance: Tolerance, rank: int
) -> list[Array]:
    """`x`, provided that it solves `matvec(x) = side`; NaN if the system holds NaN."""
    b, residual = _magnitudes(side, rank), _magnitudes([*map(prims.sub, matvec(x), side)], rank)

    def verdicts() -> tuple[Array, Array, Array]:
        unit, is_zero = _unit(b)
        allowed = xp.maximum(tolerance.rtol * _length(b, unit), tolerance.atol / unit)
        # An `x` that is not finite is returned as it is: nobody will take it for a solution.
        is_finite = xp.all(xp.isfinite(_magnitudes(x, rank)), -1)
        is_defined = xp.all(xp.isfinite(residual), -1)
        judged = xp.where((is_finite & is_defined & ~is_zero)[..., None], residual, 0)
        # A right-hand side of zeros admits no relative test, but its solution is zero.
        vanishes = is_zero & xp.any(residual > 0, -1)
        return _exceeds(matvec, x, b, judged, allowed, unit), vanishes, is_finite & ~is_defined

    plainly_small = xp.max(b, -1, initial=0) * (tolerance.rtol / xp.sqrt(b.shape[-1]))
    no = xp.zeros(b.shape[:-1], bool)
    is_plain = xp.all(residual <= plainly_small[..., None])
    failed, vanishes, undefined = _unless(is_plain, (no, no, no), verdicts)
    x = _where(undefined, math.nan, _where(vanishes, 0, x))
    return _provided(~failed, f"{solver} {_NO_SOLUTION}", x)


def verified_symmetry(
    matvec: Function, vecmat: Function, side: Operands, x: Operands, rank: int
) -> list[Array]:
    """`x`, provided that it solves the transposed system about as well as that of `matvec`."""
    b, image = _magnitudes(side, rank), matvec(x)
    residual, gap = (_magnitudes([*map(prims.sub, image, v)], rank) for v in (side, vecmat(x)))
    unit, _ = _unit(b)
    allowed = 10 * _length(residual, unit) + math.sqrt(_eps(x)) * _length(b, unit)
    return _provided(~_exceeds(matvec, x, b, gap, allowed, unit), _NOT_SYMMETRIC, x)


# --- Roots


class _Look(enum.IntEnum):
    """The points at which `f` is tried, in turn, until a residual above rounding is accepted.

    They are the steps of one loop, so that `f` is compiled only once for them all.
    """

    GUESS = 0
    SECOND_PROBE = 1
    THIRD_PROBE = 2
    ALONG_X = 3
    OUTWARDS = 4
    INWARDS = 5
    NEARBY = 6


class _Evidence(NamedTuple):
    look: Array
    accepted: Array
    terms: Array
    along_x: Array  # the derivative of `f` in the direction of `x`
    stretch: Array  # the relative change of `x` that changes `f` by as much as the residual
    was_linear: Array


# Newton's step towards a minimum that is no root leaves over 1/4 of the residual.
_MOST_CURVATURE = 0.2
# How far from `x`, relative to its size, `f` is tried for a pole.
_FARTHEST = 0.01
# This many of Newton's steps from a pole, on either side, `f` is under a tenth of what it was.
_FEWEST_STEPS = 12


def verified_root(
    f: Function, root: Operands, start: Operands, tolerance: Tolerance, has_jvp: bool
) -> list[Array]:
    """`root`, provided that `f` is nearly zero there; NaN if `f` is not finite."""
    (x, unravel), guess = ravel_pytree(list(root)), ravel_pytree(list(start))[0]
    eps, rtol = _eps(root), tolerance.rtol
    size, guess_size = (xp.max(abs(v), initial=0) for v in (x, guess))
    scale = xp.where((size == 0) & (guess_size == 0), 1, xp.maximum(size, guess_size))
    nudge = 3 * _ROUNDINGS * eps
    spans = abs(x) + scale / 100  # an element that should be 0 is judged beside the others

    def flat(v: Array) -> Array:
        return ravel_pytree(f(unravel(v)))[0]

    def evaluate(point: Array, direction: Array) -> tuple[Array, Array]:
        if has_jvp:
            return jvp(flat, (point,), (direction.astype(x.dtype),))
        value, step = flat(point), math.sqrt(eps)
        return value, (flat(point + step * direction) - value) / step

    def beyond_rounding(terms: Array) -> Array:
        return abs(residual) > xp.maximum(_ROUNDINGS * eps * terms, tolerance.atol)

    def examine(seen: _Evidence) -> _Evidence:
        look = seen.look
        is_probe = (look < _Look.ALONG_X) & (look != _Look.GUESS)
        shift = xp.select(
            [look == _Look.OUTWARDS, look == _Look.INWARDS, look == _Look.NEARBY],
            [seen.stretch, -seen.stretch, nudge],
        ).astype(x.real.dtype)
        point = xp.where(look == _Look.GUESS, guess, x + shift * x)
        direction = xp.where(is_probe, spans * _noise(x, look), x)
        value, change = evaluate(point, direction)
        terms = xp.where(is_probe, xp.maximum(seen.terms, abs(change)), seen.terms)
        along_x = xp.where(look == _Look.ALONG_X, change, seen.along_x)

        def relative(v: Array) -> Array:
            return xp.max(xp.where(terms > 0, abs(v) / terms, 0), initial=0).astype(float)

        unexplained = beyond_rounding(terms)
        error = relative(xp.where(unexplained, residual, 0))
        is_close = ~xp.any(unexplained & (abs(residual) > rtol * terms))
        stretch, curvature = error / relative(along_x), relative(value - residual - shift * along_x)
        is_near = stretch * size <= rtol * scale
        is_linear = is_near & (curvature <= _MOST_CURVATURE * error)
        # A residual that is merely small could be that of a flat or a wavy `f` with no root.
        signs_of_a_root = {
            _Look.GUESS: error <= rtol * relative(value),
            _Look.ALONG_X: stretch <= rtol**2,
            _Look.INWARDS: is_linear & seen.was_linear,
        }
        # Beside a root at 0, `x` has no size by which to judge. Either the guess is that root, or
        # larger terms of `f` round away a small change in `x`.
        signs_of_zero = {
            _Look.GUESS: (guess_size == 0) & (size <= rtol) & (relative(value) < rtol * error),
            _Look.NEARBY: (curvature > nudge * (relative(along_x) / 4 + 1 / 30))
            & (error * scale <= math.sqrt(eps))
            & ~xp.any(unexplained & (terms == 0)),
        }
        accepted = ~xp.any(unexplained) | (is_close & _at(look, signs_of_a_root))
        accepted |= _at(look, signs_of_zero)
        stretch = xp.where(is_close & is_near, stretch, 0)  # `f` is not tried far from `x`
        is_linear &= shift != 0
        return _Evidence(look + 1, accepted, terms, along_x, stretch, is_linear)

    first_probe = spans * _noise(x, xp.asarray(0))
    residual, change = evaluate(x, first_probe)
    # An `x` that is not finite is returned as it is: nobody will take it for a root.
    is_finite, is_defined = xp.all(xp.isfinite(x)), xp.all(xp.isfinite(residual))
    accepted = ~(is_finite & is_defined & xp.any(beyond_rounding(abs(change))))
    if not prims.surely_none(~accepted):
        no = xp.asarray(False)
        seen = _Evidence(xp.asarray(0), accepted, abs(change), xp.zeros_like(x), xp.zeros(()), no)
        seen = loops.while_loop(lambda s: ~s.accepted & (s.look < len(_Look)), examine, seen)
        accepted = seen.accepted
    accepted = accepted & ~_is_pole(flat, x, first_probe, residual, change)
    return _provided(accepted, _NO_ROOT, _where(is_finite & ~is_defined, math.nan, root))


def _is_pole(
    f: Callable[[Array], Array], x: Array, direction: Array, residual: Array, change: Array
) -> Array:
    """Bisection ends at a pole as it does at a root, and Newton's step is as short there.

    But many such steps from a pole `f` is smaller, and from a root it is larger.
    """
    # Beside a pole the derivative may overflow, to infinity or to NaN.
    steps = xp.where(abs(change) > 0, abs(residual) / abs(change), 0)
    step = xp.maximum(xp.max(steps, initial=0), _ROUNDINGS * _eps([x]))
    distance = xp.minimum(100 * step, _FARTHEST)
    value = abs(f(xp.where(_FEWEST_STEPS * step <= distance, x + distance * direction, x)))
    return xp.any((change != 0) & (value > 0) & (value < abs(residual) / 10))


def _at(look: Array, signs: dict[_Look, Array]) -> Array:
    return xp.select([look == each for each in signs], list(signs.values()), False)
