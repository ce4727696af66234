"""The times of events, found on the curves through the steps in which their functions cross 0."""

from __future__ import annotations

from typing import NamedTuple

import ferrule
from ferrule import Array, lax
from ferrule import numpy as xp
from ferrule.extend import Closure
from ferrule.scipy.integrate.marching import Event, Segment
from ferrule.scipy.integrate.stepping import Clock
from ferrule.scipy.optimize.implicit import elementwise, solution
from ferrule.scipy.optimize.scalar import Sample, Stop, brent
from ferrule.tree_util import tree_map


class Occurrences(NamedTuple):
    """The times and the states of an event. `number` may be more than they have room for."""

    t: Array
    y: Array
    number: Array


def _level(operands: tuple[Closure, Segment, Clock], t: Array) -> Array:
    function, segment, clock = operands
    return function(segment.at(t), clock.reading(t))


def locate(
    event: Event, levels: Array, segments: Segment, steps: Array, clock: Clock, room: int
) -> Occurrences:
    """`levels` has the function at the start and after each slot, of which `steps` are used."""
    slots = xp.arange(levels.size - 1)
    crossed = event.is_crossed(levels[:-1], levels[1:], slots == 0) & (slots < steps)

    def find(slot: Array) -> tuple[Array, Array]:
        segment = tree_map(lambda x: x[slot], segments)
        operands = event.function, segment, clock
        fixed, start, end = lax.stop_gradient((operands, segment.start, segment.end))
        # The ends keep the signs that the steps saw, whatever rounding does to the curve.
        ends = Sample(start, levels[slot]), Sample(end, levels[slot + 1])
        stop = Stop(abs(end - start) * 2.0**-52, xp.zeros(()), xp.asarray(200))
        found = brent(lambda t: _level(fixed, t), *ends, stop)
        t = solution(_level, elementwise, operands, found.best.x)
        return t, segment.at(t)

    def if_there(slot: Array) -> tuple[Array, Array]:
        nothing = xp.zeros(()), xp.zeros_like(segments.curve[0][0])
        return lax.cond(slot >= 0, find, lambda _: nothing, slot)

    t, y = ferrule.vmap(if_there)(xp.flatnonzero(crossed, size=room, fill_value=-1))
    return Occurrences(t, y, xp.sum(crossed))
