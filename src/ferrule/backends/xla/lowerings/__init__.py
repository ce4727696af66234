"""How each built-in primitive is written in StableHLO, by the primitive's name.

A rule takes what the primitive takes, as `rule(*operands, **params)`. A built-in that is not in
`LOWERINGS` has a lowering of its own into other operations, or else runs on the host.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ferrule.backends.xla.lowerings import (
    arithmetic,
    control_flow,
    elementary,
    moving,
    reducing,
)
from ferrule.core.primitive import Primitive

LOWERINGS: dict[str, Callable[..., Any]] = {
    **arithmetic.LOWERINGS,
    **elementary.LOWERINGS,
    **moving.LOWERINGS,
    **reducing.LOWERINGS,
    **control_flow.LOWERINGS,
}


def written_for(primitive: Primitive, platform: str | None) -> Callable[..., Any] | None:
    return None
