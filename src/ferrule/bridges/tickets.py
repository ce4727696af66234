"""Opaque residuals as integer tickets, which another framework can hold between its two passes.

An object lives as long as the NumPy array that its ticket was written to. If the framework keeps
only a copy, a pullback is made again, but a stack cannot be.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import numpy as np

from ferrule.core.program import Program
from ferrule.core.source import located
from ferrule.core.types import OPAQUE
from ferrule.jitting.runner import executable_of
from ferrule.primitives.opaque import Opaque, Stack, from_words, to_words
from ferrule.transforms.sized import Sizes


def run_on_arrays(
    program: Program,
    operands: Sequence[np.ndarray],
    sizes: Sizes = (),
    results: list[np.ndarray] | None = None,
) -> list[np.ndarray]:
    """Run `program`, writing into `results` if they are given."""
    pairs = zip(operands, program.input_types, strict=True)
    given = [_redeemed(x) if type.dtype is OPAQUE else x for x, type in pairs]
    values, _ = executable_of(program)(given, sizes, results)
    outputs = zip(values, results or values, strict=True)
    return [_issued(x, target) if x.dtype == OPAQUE else x for x, target in outputs]


def _issued(values: np.ndarray, target: np.ndarray) -> np.ndarray:
    """A stack's ticket is negative, and names an object that holds it."""
    is_stack = np.frompyfunc(lambda x: isinstance(x, Stack), 1, 1)(values)
    held = np.array([Opaque(x) if isinstance(x, Stack) else x for x in values.flat], OPAQUE)
    tickets = np.empty(values.shape, np.int64) if target is values else target
    tickets[...] = np.where(is_stack, -1, 1) * to_words(held).reshape(values.shape)
    weakref.finalize(tickets, held.fill, 0)
    return tickets


def _redeemed(tickets: np.ndarray) -> np.ndarray:
    values = from_words(np.asarray(abs(tickets)), None)
    for place in map(tuple, np.argwhere(tickets < 0)):
        if not values[place]:
            raise RuntimeError(
                located(
                    "what a while_loop saved for its derivative is gone, and its effects cannot be "
                    "run again. Take the derivative inside the bridged function."
                )
            )
        values[place] = values[place].value
    return values
