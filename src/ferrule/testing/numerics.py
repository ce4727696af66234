"""What the checkers measure with: random directions, finite differences and comparisons."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ferrule.core.array import Array, ArrayLike
from ferrule.core.types import is_inexact

Arrays = Sequence[np.ndarray]
Value: TypeAlias = Array | np.ndarray

_STEP_RATIO = 4
_LARGEST_STEP = 2.0**-5


class Estimate(NamedTuple):
    """Values, and how far any one of them may be from the truth."""

    values: np.ndarray
    error: float = 0.0


def precision(arrays: Iterable[Value]) -> float:
    """The machine epsilon of the coarsest floating dtype among `arrays`."""
    found = [float(np.finfo(x.dtype).eps) for x in arrays if is_inexact(x.dtype)]
    return max(found, default=float(np.finfo(float).eps))


def tolerance(arrays: Iterable[Value]) -> float:
    """The relative difference that two correct computations may show."""
    return precision(arrays) ** 0.4


def largest(x: np.ndarray) -> float:
    """The largest finite magnitude."""
    return float(np.abs(x[np.isfinite(x)]).max(initial=0))


def random_like(random: np.random.Generator, x: Value) -> np.ndarray:
    """Values of the type of `x`, with magnitudes near 1 so that none hides a fault."""
    if not is_inexact(x.dtype):
        return np.zeros(x.shape, x.dtype)
    values = random.uniform(0.5, 1.5, x.shape) * random.choice([-1, 1], x.shape)
    if x.dtype.kind == "c":
        values = values * np.exp(1j * random.uniform(0, np.pi, x.shape))
    return np.asarray(values, x.dtype)


def direction(random: np.random.Generator, x: np.ndarray) -> np.ndarray:
    """A random tangent on the scale of `x`, so that one step suits operands of any size."""
    if not is_inexact(x.dtype):
        return np.zeros_like(x)
    # A geometric mean: small elements stay within their domain, yet move enough to be noticed.
    scale = np.sqrt(largest(x) or 1)
    own = np.where(np.isfinite(x) & (x != 0), np.sqrt(np.abs(x)), scale)
    return np.asarray(random_like(random, x) * own * scale, x.dtype)


def finite_differences(
    function: Callable[..., Sequence[Value]],
    point: Arrays,
    tangents: Arrays,
    step: float | None = None,
) -> list[Estimate]:
    """The derivative of each result along `tangents`, from the steps that agree best.

    No step suits every function, so a ladder of them is tried. The choice never looks at the
    derivative that is being checked.
    """
    center = [np.asarray(y) for y in function(*point)]
    eps = precision([*point, *center])
    rungs = math.ceil(math.log(_LARGEST_STEP / eps**0.7, _STEP_RATIO))
    steps = [(step or _LARGEST_STEP) / _STEP_RATIO**rung for rung in range(max(rungs, 3))]

    def moved(by: float) -> list[np.ndarray]:
        pairs = zip(point, tangents, strict=True)
        there = [np.asarray(x + by * t, x.dtype) if is_inexact(x.dtype) else x for x, t in pairs]
        try:
            return [_widened(y) for y in function(*there)]
        except Exception:  # a large step may leave the function's domain
            return [np.full(y.shape, np.nan) for y in center]

    with np.errstate(all="ignore"):
        ladder = [
            [(ahead - behind) / (2 * h) for ahead, behind in zip(moved(h), moved(-h), strict=True)]
            for h in steps
        ]
        return [
            _best(column, [eps * largest(_widened(y)) / h for h in steps])
            for y, column in zip(center, zip(*ladder, strict=True), strict=True)
        ]


def _widened(x: ArrayLike) -> np.ndarray:
    return np.asarray(x, np.result_type(np.asarray(x).dtype, float))


def _best(derivatives: Arrays, rounding: Sequence[float]) -> Estimate:
    # Richardson's extrapolation removes the error of second order.
    weight = _STEP_RATIO**2
    refined = [
        (weight * fine - coarse) / (weight - 1) for coarse, fine in itertools.pairwise(derivatives)
    ]
    estimates = [
        Estimate(np.asarray(fine), float(np.abs(fine - coarse).max(initial=0)) + noise)
        for (coarse, fine), noise in zip(itertools.pairwise(refined), rounding[2:], strict=True)
    ]
    usable = [estimate for estimate in estimates if math.isfinite(estimate.error)]
    if not usable:
        raise AssertionError(
            "finite differences are not finite at these arguments, so derivatives cannot be "
            "checked there. Choose arguments around which the function is smooth."
        )
    values, error = min(usable, key=lambda estimate: estimate.error)
    return Estimate(values, 4 * error)


def mismatch(
    found: ArrayLike, expected: Estimate, rtol: float, labels: tuple[str, str]
) -> str | None:
    """Where `found` is furthest from `expected`, with both shown; None if they agree."""
    found, wanted = np.asarray(found), np.asarray(expected.values)
    if is_inexact(found.dtype):
        with np.errstate(all="ignore"):
            # Cancellation leaves small elements with the rounding errors of large ones.
            allowed = expected.error + rtol * (np.abs(wanted) + largest(wanted) / 100)
            excess = np.nan_to_num(np.abs(found - wanted) - allowed, nan=np.inf)
        excess = np.where((found == wanted) | (np.isnan(found) & np.isnan(wanted)), 0, excess)
    else:
        excess = np.asarray(found != wanted)
    if not (excess > 0).any():
        return None
    worst = tuple(map(int, np.unravel_index(np.argmax(excess), found.shape)))
    width = max(map(len, labels)) + 1
    lines = [
        f"  {label + ':':<{width}} "
        + np.array2string(x, threshold=24, precision=8, prefix=" " * (width + 3))
        for label, x in zip(labels, (found, wanted), strict=True)
    ]
    if worst:
        lines.append(f"  at index {list(worst)}, {found[worst]:.8g} against {wanted[worst]:.8g}")
    return "\n".join(lines)


def adjoint_mismatch(
    cotangents: Arrays,
    derivatives: Sequence[Estimate],
    pulled_back: Sequence[ArrayLike],
    tangents: Arrays,
    rtol: float,
    atol: float = 0.0,
) -> str | None:
    """Tests that <g, J t> = <J' g, t>, given the `derivatives` J t and `pulled_back`, J' g."""
    forward = [_widened(g) * d.values for g, d in zip(cotangents, derivatives, strict=True)]
    backward = [_widened(g) * t for g, t in zip(pulled_back, tangents, strict=True)]
    expected, found = (sum(float(x.sum().real) for x in side) for side in (forward, backward))
    # Errors in the terms have random signs, so they add up as a Euclidean length does.
    scale = math.hypot(*(np.linalg.norm(x.ravel()) for x in forward + backward))
    errors = [
        np.linalg.norm(g.ravel()) * d.error for g, d in zip(cotangents, derivatives, strict=True)
    ]
    if math.isfinite(found) and abs(found - expected) <= atol + rtol * scale + sum(errors):
        return None
    return (
        "  for a tangent t and a cotangent g, these must be equal:\n"
        f"  <what g pulls back to, t>:    {found:.10g}\n"
        f"  <g, the derivative along t>:  {expected:.10g}"
    )
