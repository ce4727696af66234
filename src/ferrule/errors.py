"""Ferrule's exceptions, and what an extension needs to report bad input as Ferrule does."""

from __future__ import annotations

from ferrule import numpy as xp
from ferrule.core.array import Array, ArrayLike
from ferrule.core.errors import ConcretizationError, EscapedTracerError, ShapeError
from ferrule.core.source import located
from ferrule.primitives.checks import require_kind
from ferrule.primitives.value_checks import checked

__all__ = ["ConcretizationError", "EscapedTracerError", "ShapeError", "located", "require"]


def require(
    x: ArrayLike, condition: ArrayLike, message: str, error: type[Exception] = ValueError
) -> Array:
    """The floating `x`, provided that all of `condition` is true, which may be traced.

    Otherwise this raises `error(message)` at the user's line, in compiled code too. Like the check
    of an index, it is dropped if the result is unused, and ignores switched-off examples.
    """
    x, condition = xp.asarray(x), xp.asarray(condition)
    require_kind("require", x.type, "fc")
    require_kind("the condition of require", condition.type, "b")
    if not (isinstance(error, type) and issubclass(error, Exception)):
        raise TypeError(located(f"error cannot be {error!r}. Give a class, such as ValueError."))
    return checked(lambda _, holds: holds, str(message), x, condition, error=error)
