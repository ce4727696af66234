"""Products of rows and columns that a loop takes in turn, as parts of one product of matrices.

`a[i] @ b[:, i:]` is `(a @ b)[i, i:]`. If the loop changes neither array and needs much of that
product, it is computed before the loop, in blocks that stay in the cache. So is its derivative.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ferrule import Array
from ferrule.frontends.python import mixed
from ferrule.frontends.python.arrays import Buffer, Step, View, holds_traced, lifted
from ferrule.frontends.python.state import this_run

_WHOLE = slice(None)
_LEAST_SIDE = 16
_MOST_EXCESS = 4  # of its elements over those that the loop needs, and over those of its factors


class _Factor(NamedTuple):
    """An operand is the `entry` of some `rows`, which run along the axis `summed` of a matrix."""

    buffer: Buffer
    steps: Sequence[Step]  # to that matrix
    fixed: tuple[slice, ...]
    summed: int
    entry: Any
    shape: tuple[int, int]
    taken: int  # about how many rows `entry` picks

    def rows(self) -> Array:
        values = View(self.buffer, self.steps).read(True)[self.fixed]
        return values if self.summed else values.T


def _factor(x: object, is_left: bool) -> _Factor | None:
    if not isinstance(x := lifted(x), View) or x.ndim not in (1, 2) or x.dtype.kind not in "fc":
        return None
    by_axis = x.steps[-1].by_axis if x.steps else None
    steps, (entries, shape) = (
        (x.steps[:-1], by_axis) if by_axis else (x.steps, ((_WHOLE,) * 2, x.shape))
    )
    if len(shape) != 2 or holds_traced(shape) or any(step.is_traced for step in steps):
        return None
    summed = [axis for axis in (0, 1) if isinstance(entries[axis], slice)][-is_left]
    entry, is_traced = entries[1 - summed], holds_traced(entries[1 - summed])
    if holds_traced(entries[summed]) or mixed.is_mixed(x.buffer.value):
        return None
    if not is_traced and not isinstance(entry, slice):
        return None
    fixed = tuple(_WHOLE if holds_traced(each) else each for each in entries)
    sizes = [len(range(int(size))[each]) for size, each in zip(shape, fixed, strict=True)]
    taken = 1 if x.ndim == 1 else x.shape[not is_left]
    if not isinstance(taken, int):  # a triangle's rows are long, and a window may be short
        taken = 1 if holds_traced(entry.start) and holds_traced(entry.stop) else sizes[1 - summed]
    return _Factor(
        x.buffer,
        steps,
        fixed,
        summed,
        entry if is_traced else _WHOLE,
        (sizes[1 - summed], sizes[summed]),
        taken,
    )


def hoisted(operands: Sequence[object]) -> Array | None:
    """`left @ right`, if it is better taken from a product that is computed before some loops."""
    run = this_run()
    if len(operands) != 2 or not run.bodies:
        return None
    left, right = _factor(operands[0], True), _factor(operands[1], False)
    if left is None or right is None or left.entry is right.entry is _WHOLE:
        return None
    (m, k), (n, other) = left.shape, right.shape
    if k != other or min(m, k, n) < _LEAST_SIDE or m * n > _MOST_EXCESS * (m + n) * k:
        return None
    loops = run.loops_that_keep([left.buffer, right.buffer])
    needed = math.prod(steps for _, steps in loops) * left.taken * right.taken
    if not loops or _MOST_EXCESS * needed < m * n:
        return None
    with loops[-1][0].before():
        product = left.rows() @ right.rows().T
    return product[left.entry, right.entry]
