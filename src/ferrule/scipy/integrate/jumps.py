"""Finding a jump of the field whose time depends on what is being differentiated.

Derivatives that follow the steps would miss how such a jump moves, so they are refused.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from ferrule import Array, lax
from ferrule import numpy as xp
from ferrule.scipy.integrate.methods import like
from ferrule.scipy.integrate.stepping import Limits, allowed_error

NudgedField = Callable[[Array, Array, Array], Array]

_HALVINGS = 30
# Smaller jumps, such as an inner iterative solve makes, are taken for noise.
_LEAST_JUMP = 1e-3
# A jump in a step adds at least 1.2e-3 of itself, times the length, to the estimated error.
_LEAST_ERROR = 2e-4


class Step(NamedTuple):
    """An attempt at a step, with the field at both its ends, and its estimated error."""

    y: Array
    after: Array
    t: Array
    length: Array
    first: Array
    last: Array
    error: Array


class _Bracket(NamedTuple):
    """Two fractions of a step, with the field at each."""

    halvings: Array
    low: Array
    high: Array
    below: Array
    above: Array


def crosses_moving_jump(
    field: NudgedField,
    step: Step,
    accepted: Array,
    probe: Array,
    fastest: Array,
    limits: Limits,
) -> Array:
    """`field(y, t, amount)` has its inputs changed by `amount` of what moves `y` by `probe`.

    `fastest` is the largest that each element of the field has been.
    """
    change = abs(step.last - step.first)
    is_rough = abs(step.error) > change * like(_LEAST_ERROR * abs(step.length), change)
    return lax.cond(
        accepted & xp.any(is_rough & (change > _LEAST_JUMP * fastest)),
        lambda: _search(field, step, probe, limits),
        lambda: xp.asarray(False),
    )


def _search(field: NudgedField, step: Step, probe: Array, limits: Limits) -> Array:
    """Closes in on a jump by bisection, and then tries whether the probe moves it."""
    weights = 1 / allowed_error(xp.maximum(abs(step.y), abs(step.after)), limits)

    def size(change: Array) -> Array:
        return xp.max(abs(change) * weights, initial=0)

    def on_chord(fraction: Array) -> tuple[Array, Array]:
        y = step.y + like(fraction, step.y) * (step.after - step.y)
        return y, step.t + fraction * step.length

    change = size(step.last - step.first)

    # The change of a continuous field shrinks with the bracket, and that of a jump does not.
    def persists(bracket: _Bracket) -> Array:
        return size(bracket.above - bracket.below) > change / 2

    def halve(bracket: _Bracket) -> _Bracket:
        halvings, low, high, below, above = bracket
        middle = (low + high) / 2
        there = field(*on_chord(middle), xp.zeros(()))
        is_early = size(there - below) > size(above - there)
        low, below = xp.where(is_early, low, middle), xp.where(is_early, below, there)
        high, above = xp.where(is_early, middle, high), xp.where(is_early, there, above)
        return _Bracket(halvings + 1, low, high, below, above)

    found = lax.while_loop(
        lambda bracket: persists(bracket) & (bracket.halvings < _HALVINGS),
        halve,
        _Bracket(xp.asarray(0), xp.zeros(()), xp.ones(()), step.first, step.last),
    )
    (y, t), near = on_chord(found.low), size(found.above - found.below) / 4
    nudge = math.sqrt(xp.finfo(y.dtype).eps)

    # Three points are tried, just before the jump: `y` less a little of the probe, `y` slightly
    # scaled, and `y` plus a little of the probe. Each may stay on this side of the jump, or cross.
    def look(number: Array, sides: tuple[Array, Array]) -> tuple[Array, Array]:
        amount = (number - 1) * nudge
        there = field(y + xp.where(number == 1, nudge * y, like(amount, y) * probe), t, amount)
        is_this = xp.arange(3) == number
        stays, crosses = (is_this & (size(there - x) < near) for x in (found.below, found.above))
        return sides[0] | stays, sides[1] | crosses

    none = xp.zeros(3, bool)
    stays, crosses = lax.fori_loop(0, xp.where(persists(found), 3, 0), look, (none, none))
    # If the scaled point matches neither side, what was found is rounding noise. A true jump moves
    # with the probe if the field crosses it in one direction and stays in the other.
    return (stays[1] | crosses[1]) & ((stays[0] & crosses[2]) | (crosses[0] & stays[2]))
