"""The linear recurrence in the derivative of `cumprod`, as a loop, which `ops` cannot write."""

from __future__ import annotations

from collections.abc import Sequence

from ferrule import ops
from ferrule.control.loops import scan
from ferrule.core.array import Array
from ferrule.ops.sequences import recurrence_p


@recurrence_p.def_lowering
def _recurrence_as_a_loop(a: Array, b: Array, *, axis: int, reverse: bool) -> Array:
    def step(previous: Array, row: Sequence[Array]) -> tuple[Array, Array]:
        return (row[0] * previous + row[1],) * 2

    # The first factor has nothing to multiply, and so must not make NaN of an infinity.
    first = a.shape[axis] - 1 if reverse else 0
    a = ops.select(ops.eq(ops.iota(a.shape, axis), first), 0, a)
    rows = [ops.moveaxis(x, axis, 0) for x in (a, b)]
    start = ops.full(rows[0].shape[1:], 0, a.dtype)
    return ops.moveaxis(scan(step, start, rows, reverse=reverse)[1], 0, axis)
