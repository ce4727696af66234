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
    factorising,
    jacobi,
    moving,
    reducing,
    special,
)
from ferrule.core.primitive import Builtin, Primitive

# The CPU has LAPACK and SciPy for these, so there they are computed as on our own back end.
_AWAY_FROM_THE_HOST = factorising.LOWERINGS | jacobi.LOWERINGS | special.LOWERINGS

LOWERINGS: dict[str, Callable[..., Any]] = {
    **arithmetic.LOWERINGS,
    **elementary.LOWERINGS,
    **moving.LOWERINGS,
    **reducing.LOWERINGS,
    **control_flow.LOWERINGS,
    **_AWAY_FROM_THE_HOST,
}


def in_table(primitive: Primitive, platform: str | None) -> bool:
    """Whether `platform` uses the rule in `LOWERINGS`, which a user's primitive never has."""
    if platform == "cpu" and primitive.name in _AWAY_FROM_THE_HOST:
        return False
    return isinstance(primitive, Builtin) and primitive.name in LOWERINGS
