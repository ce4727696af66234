"""Checking that both ends of a batched message have the same lanes switched on.

Inside a batched branch or loop, one message serves all the lanes that are on. If the peer has
others on, its lanes would silently meet zeros, so the masks are compared first.
"""

from __future__ import annotations

from typing import NoReturn

from ferrule import lax
from ferrule.core.array import Array
from ferrule.core.source import located
from ferrule.effects import io_callback


def raise_if_lanes_differ(differ: Array) -> None:
    lax.cond(differ, lambda: io_callback(_complain, None), lambda: None)


def _complain() -> NoReturn:
    raise ValueError(
        located(
            "under vmap, this message is in a cond or while_loop that different examples reach on "
            "different ranks. Make the ranks agree on the predicate, as allreduce does; or move "
            "the message outside, or use lax.map in place of vmap."
        )
    )
