"""The step of a least-squares fit: the least of `|J p + r|` within a ball and a box."""

from __future__ import annotations

from ferrule import Array, lax
from ferrule import numpy as xp
from ferrule.scipy.optimize.operands import Box, epsilon, length

_SECULAR_STEPS = 10


def step_in_ball(jacobian: Array, residual: Array, radius: Array) -> tuple[Array, Array]:
    """The step, which is the shortest of any that are equally good; and whether it is damped."""
    u, values, vt = xp.linalg.svd(jacobian, full_matrices=False)
    # In units of the largest singular value, and of the radius, no square overflows.
    counts = values > epsilon(values) * sum(jacobian.shape) * values[0]
    along = xp.where(counts, xp.sum(u * residual[:, None], 0) / values[0] / radius, 0)
    values = xp.where(counts, values / values[0], 1)

    def components(damping: Array) -> Array:
        return -along * values / (values**2 + damping)

    # One over the step's length is concave in the damping, so Newton's method never overshoots.
    def refine(_: Array, damping: Array) -> Array:
        step = components(damping)
        size = length(step)
        more = (size - 1) / xp.sum((step / size) ** 2 / (values**2 + damping))
        return xp.where(size > 1, damping + more, damping)

    damping = lax.fori_loop(0, _SECULAR_STEPS, refine, xp.zeros_like(radius))
    step = components(damping)
    return xp.sum(vt * step[:, None], 0) * (radius / xp.maximum(length(step), 1)), damping > 0


def step_in_box(
    jacobian: Array, residual: Array, radius: Array, box: Box, held: Array
) -> tuple[Array, Array]:
    """As `step_in_ball`, within `box` too, and with the `held` elements at 0.

    It moves towards the best step until an element meets a bound, holds that there, and repeats.
    """

    def advance(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        step, held, _, _ = state
        left = residual + xp.sum(jacobian * xp.where(held, step, 0), 1)
        best, is_damped = step_in_ball(xp.where(held, 0, jacobian), left, radius)
        move = xp.where(held, 0, best - step)
        edge = xp.where(move > 0, box.upper, box.lower)
        room = xp.where(move != 0, (edge - step) / move, xp.inf)
        fraction = xp.min(room, initial=1)
        meets = room <= fraction
        return xp.where(meets, edge, step + fraction * move), held | meets, is_damped, fraction < 1

    start = xp.zeros_like(box.lower), held, xp.asarray(False), xp.asarray(True)
    step, _, is_damped, _ = lax.while_loop(lambda state: state[3], advance, start)
    return step, is_damped
