"""Ferrule's exceptions, and what an extension needs to report bad input as Ferrule does."""

from __future__ import annotations

from collections.abc import Callable

from ferrule import numpy as xp
from ferrule.core.array import Array, ArrayLike, HostArray
from ferrule.core.errors import ConcretizationError, EscapedTracerError, ShapeError
from ferrule.core.source import located
from ferrule.primitives.checks import require_kind
from ferrule.primitives.value_checks import MOST_CODES, Complaint, provided_zero

__all__ = ["ConcretizationError", "EscapedTracerError", "ShapeError", "located", "require"]


def require(
    x: ArrayLike,
    condition: ArrayLike,
    message: str | Callable[[int], str],
    error: type[Exception] = ValueError,
    *,
    detail: ArrayLike = 0,
) -> Array:
    """The floating `x`, provided that all of `condition` is true, which may be traced.

    Otherwise this raises `error(message)` at the user's line, in compiled code too. Like the check
    of an index, it is dropped if the result is unused, and ignores switched-off examples. Under
    `vmap` it names the example. `message` may be a function of the integer `detail`, which may be
    traced, and is clipped to the range from 0 to 16 million.
    """
    x, condition = xp.asarray(x), xp.asarray(condition)
    require_kind("require", x.type, "fc")
    require_kind("the condition of require", condition.type, "b")
    if not (isinstance(error, type) and issubclass(error, Exception)):
        raise TypeError(located(f"error cannot be {error!r}. Give a class, such as ValueError."))
    if isinstance(condition, HostArray) and condition.values.all():
        return x
    code = xp.where(xp.all(condition), 0, 1 + xp.clip(xp.astype(detail, int), 0, MOST_CODES - 2))
    complaint = Complaint(message if callable(message) else str(message), error)
    return provided_zero(x, code, complaint)
