"""Newton's method, which ends with the factors of the Jacobian at the very point that it returns.

Progress is measured by the size of steps, not of residuals, so the equations' units do not matter.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ferrule.errors import located
from ferrule.science.fenics.factorisation import Factors, Unsolvable

_DAMPINGS = 0.5 ** np.arange(1, 31)


class Settings(NamedTuple):
    rtol: float
    atol: float
    max_iterations: int


class _Failure(Exception):
    """Says why an attempt did not converge."""


class _Point(NamedTuple):
    """An iterate, and the step from it by the factors that led to it."""

    u: np.ndarray
    residual: np.ndarray
    step: np.ndarray


@dataclass
class Newton:
    """Finds the `u` that has `values` at the `fixed` entries, and a `residual` of 0 at the others.

    Each of the `fields`, such as velocity and pressure, must converge on its own scale.
    """

    residual: Callable[[np.ndarray], np.ndarray]
    factorise: Callable[[np.ndarray], Factors]
    jacobian_is_fixed: bool
    fixed: np.ndarray
    values: np.ndarray
    fields: Sequence[np.ndarray | slice]
    settings: Settings

    def solve(self, start: np.ndarray) -> tuple[np.ndarray, Factors]:
        with np.errstate(all="ignore"):
            residual = self._residual(start)
            factors = self._first_factors(start, residual)
            point = _Point(start, residual, -factors.solve(residual))
            # Damping rescues a smooth problem from a poor start, but crawls at a kink, as in
            # contact, where whole steps do well. So it is the second attempt.
            for damped in (False, True):
                try:
                    return self._iterate(point, factors, damped)
                except _Failure as failure:
                    reason = str(failure)
        raise RuntimeError(
            located(
                f"Newton's method did not converge, with or without damping: {reason}. Check that "
                "a solution exists; start nearer to it with guess=, or apply the load in stages. "
                "If such a change in u is negligible, say so with atol=."
            )
        )

    def _first_factors(self, start: np.ndarray, residual: np.ndarray) -> Factors:
        try:
            if not np.isfinite(residual).all():
                raise Unsolvable("not finite")
            return self.factorise(start)
        except Unsolvable as fault:
            raise fault.for_user(depends_on_start=not self.jacobian_is_fixed) from None

    def _iterate(self, point: _Point, factors: Factors, damped: bool) -> tuple[np.ndarray, Factors]:
        start, rtol = self._sizes(point.u), self.settings.rtol
        for iteration in range(self.settings.max_iterations + 1):
            u, residual, step = point
            # The start gives the scale of a solution that is zero.
            sizes = np.maximum(self._sizes(u), rtol * start)
            settled = self._sizes(step) <= np.maximum(rtol * sizes, self.settings.atol)
            meets_boundary = not residual[self.fixed].any()
            if meets_boundary and settled.all():
                # Where that keeps the factors valid, the last step is free iterative refinement.
                return u + step if self.jacobian_is_fixed else u, factors
            following = self._step_from(point, factors, 1.0)
            if meets_boundary:
                settled |= self._is_rounding(point, following, factors, start)
                if settled.all():
                    return u, factors
            if iteration < self.settings.max_iterations:
                point = self._accepted(point, following, factors, damped)
                if not self.jacobian_is_fixed:
                    try:
                        factors = self.factorise(point.u)
                    except Unsolvable as fault:
                        raise _Failure(f"step {iteration + 1} left the Jacobian {fault}") from None
                    point = point._replace(step=-factors.solve(point.residual))
        raise _Failure(
            f"after max_iterations={self.settings.max_iterations} steps, the next would still "
            f"change u by {np.abs(step).max():.2g}, where u reaches {np.abs(u).max():.2g}"
        )

    def _is_rounding(
        self, point: _Point, following: _Point, factors: Factors, start: np.ndarray
    ) -> np.ndarray:
        """For each field, whether its step is noise: tiny, and yet not followed by a smaller."""
        epsilon = np.finfo(point.u.dtype).eps
        step, sizes = self._sizes(point.step), self._sizes(point.u)
        stalled = self._sizes(following.step) >= step / 2
        tiny = step <= np.sqrt(epsilon) * sizes
        # Noise may also come from a larger field, from a larger term, as in I + grad(u), or from
        # ill-conditioning. A step that looks like those may equally be a real one that overshoots;
        # but then the residual is far from linear over a hundred such steps.
        suspect = step <= max(np.sqrt(epsilon) * sizes.max(), epsilon**0.75 * max(1, *start))
        suspect |= factors.backward_error(point.residual, point.u) <= 64 * epsilon
        if (stalled & suspect & ~tiny).any():
            far = self._step_from(point, factors, 101.0)
            tiny |= suspect & (self._sizes(far.step + 100 * point.step) <= 10 * step)
        return stalled & tiny

    def _accepted(self, point: _Point, whole: _Point, factors: Factors, damped: bool) -> _Point:
        """The next iterate. If `damped`, the step from it must be shorter (Deuflhard's test)."""
        length = np.linalg.norm(point.step)

        def is_progress(candidate: _Point, damping: float) -> bool:
            following = np.linalg.norm(candidate.step)
            return bool(following <= (1 - damping / 4) * length if damped else following < np.inf)

        if is_progress(whole, 1.0):
            return whole
        for damping in _DAMPINGS.tolist():
            if is_progress(candidate := self._step_from(point, factors, damping), damping):
                return candidate
        raise _Failure(
            f"the next step would change u by {np.abs(point.step).max():.2g}, but no part of it "
            "comes nearer to a solution"
        )

    def _step_from(self, point: _Point, factors: Factors, damping: float) -> _Point:
        u = point.u + damping * point.step
        if damping == 1:
            u[self.fixed] = self.values
        residual = self._residual(u)
        return _Point(u, residual, -factors.solve(residual))

    def _residual(self, u: np.ndarray) -> np.ndarray:
        residual = self.residual(u)
        residual[self.fixed] = u[self.fixed] - self.values
        return residual

    def _sizes(self, x: np.ndarray) -> np.ndarray:
        return np.array([np.abs(x[field]).max() for field in self.fields])
