"""Rejection sampling, with the same draws in eager code and under `jit` and `vmap`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from ferrule import lax
from ferrule import numpy as xp
from ferrule.core.array import Array, ArrayLike
from ferrule.jitting.function import disable_jit
from ferrule.random.keys import fold_in

State = TypeVar("State")


def repeat_while(
    test: Callable[[State], Array], step: Callable[[State], State], state: State
) -> State:
    """A `while_loop` that eager code runs in Python, since it is too short to repay compiling."""
    with disable_jit():
        return lax.while_loop(test, step, state)


def until_accepted(
    key: ArrayLike, propose: Callable[[Array], tuple[Array, Array]], like: Array
) -> Array:
    """For each element of `like`, the first value of `propose(key) -> (value, rejected)` to pass.

    Round `r` has the key `fold_in(key, r)`, so no element depends on how many rounds another
    takes. A test that meets NaN must not reject, or the loop would never end.
    """

    def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        number, values, pending = state
        proposal, rejected = propose(fold_in(key, number))
        return number + 1, xp.where(pending, proposal, values), pending & rejected

    start = xp.asarray(0), xp.zeros_like(like), xp.ones(like.shape, bool)
    return repeat_while(lambda state: xp.any(state[2]), step, start)[1]
