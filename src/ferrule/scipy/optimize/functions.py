"""Tracing a user's function, which may have been written for NumPy's arrays alone.

Plain tracing is tried before `imperative`: it is quicker, needs no source, and takes any operation.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, cast

import ferrule
from ferrule import Array
from ferrule.errors import ConcretizationError
from ferrule.extend import Closure, Size, close_over, require_callable
from ferrule.scipy.optimize.operands import shaped


class _TraceAgainError(Exception):
    """The trace holds part of a call, perhaps with effects, so it has to be abandoned."""


class UserFunction:
    """`function(*leading, *args, **kwargs)`, for `traced` to call.

    One that cannot be traced, as with `np.array([...])`, `out[i] = ...` or an `if`, is converted.
    """

    def __init__(self, solver: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any):
        require_callable(solver, function)
        self._function, self._args, self._kwargs = function, args, kwargs
        self._first_error: Exception | None = None

    def __call__(self, *leading: object) -> Any:
        try:
            return self._function(*leading, *self._args, **self._kwargs)
        except (TypeError, ValueError) as error:
            if self._first_error is None:
                self._function, self._first_error = ferrule.imperative(self._function), error
                raise _TraceAgainError from None
            if isinstance(error, ConcretizationError):  # it may only say that there is no source
                error.add_note(f"Before it was converted, it raised: {self._first_error}")
            raise


def with_args(solver: str, function: Callable[..., Any], args: object) -> UserFunction:
    """For SciPy's solvers that take anything but a tuple as one argument."""
    return UserFunction(solver, function, *(args if isinstance(args, tuple) else (args,)))


def with_sequence(solver: str, function: Callable[..., Any], args: object) -> UserFunction:
    """For those that unpack a list or a vector too."""
    is_sequence = isinstance(args, list) or getattr(args, "ndim", 0) > 0
    return with_args(solver, function, tuple(cast(Iterable[object], args)) if is_sequence else args)


def traced(function: Callable[..., Any], *like: object, name: str) -> Closure:
    """`close_over`, for what calls a `UserFunction`."""
    while True:
        with contextlib.suppress(_TraceAgainError):
            return close_over(function, *like, name=name)


def closure(
    what: str, function: Callable[[Array], Any], x: Array, shape: tuple[Size, ...]
) -> Closure:
    """`function` of arrays like `x`, whose result must have `shape`."""
    return traced(lambda x: shaped(f"the result of {what}", function(x), shape, x), x, name=what)
