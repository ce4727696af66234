"""`lenient_indexing`: JAX's treatment of an index out of range, for programs that rely on it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

from ferrule.core import hooks

P = ParamSpec("P")
R = TypeVar("R")

is_lenient: ContextVar[bool] = ContextVar("lenient_indexing", default=False)
hooks.trace_settings.append(is_lenient)


def lenient_indexing(fun: Callable[P, R]) -> Callable[P, R]:
    """`fun`, in which an index out of range raises nothing, unless its `mode` asks for that.

    `x[i]` reads the nearest element, `take` and `take_along_axis` fill, and a write is dropped.
    This holds in every function that `fun` calls, compiled ones included.
    """
    from ferrule.arguments import require_callable  # too slow to load with arrays

    require_callable("lenient_indexing", fun)

    @functools.wraps(fun, updated=())
    def lenient(*args: P.args, **kwargs: P.kwargs) -> R:
        token = is_lenient.set(True)
        try:
            return fun(*args, **kwargs)
        finally:
            is_lenient.reset(token)

    return lenient
