"""Python's floats as arguments of an interpreted function.

The function may need the number itself, as a static argument or a size, and yet an interpreter
should see `x * x`. So it gets a true float, whose arithmetic is interpreted and gives another.
In the body of a loop, branch or `jit` the result would be traced, so operators are Python's own.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex, TypeVar

import numpy as np

from ferrule.core.array import Array, as_array
from ferrule.core.trace import EAGER, Trace, active_trace
from ferrule.interpreting.tracing import InterpreterTrace
from ferrule.transforms.stage import StagingTrace

T = TypeVar("T", bound=Trace)

_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")


class WatchedNumber:
    """Mixed into `float`, `complex` or one of NumPy's scalar types."""

    number: Any

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return type(self.number), (self.number,)

    def __getattr__(self, name: str) -> Any:
        """`x.shape` and `x.sum()` work, as on a number that any other transformation is given."""
        return getattr(self.number if name.startswith("_") else as_array(self.number), name)

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: object, **options: object
    ) -> Any:
        # An array that NumPy is to write into must stay NumPy's.
        interpreters = [] if "out" in options else _in_force(InterpreterTrace)
        operands = _operands(inputs, next(iter(interpreters), None))
        return getattr(ufunc, method)(*operands, **options)


def watched(number: complex | np.inexact[Any]) -> WatchedNumber:
    """A float or complex `number`, as one whose arithmetic an interpreter sees."""
    if isinstance(number, WatchedNumber):
        return number
    base: type = type(number)
    result = _watched_type(base)(number)
    result.number = number
    return result


@functools.cache
def _watched_type(base: type) -> type:
    methods = {"__neg__": _method(operator.neg), "__abs__": _method(operator.abs)}
    for name in _OPERATORS:
        methods[f"__{name}__"] = _method(getattr(operator, name))
        methods[f"__r{name}__"] = _method(getattr(operator, name), reflected=True)
    # NumPy finds a scalar's dtype from its first base.
    own = {"__reduce_ex__": WatchedNumber.__reduce_ex__}
    return type(base.__name__, (base, WatchedNumber), methods | own)


def _method(operation: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(*given: object) -> Any:
        numeric = all(isinstance(x, (int, float, complex, np.number, np.ndarray)) for x in given)
        trace = _interpreter_at_hand() if numeric else None
        result = operation(*_operands(given[::-1] if reflected else given, trace))
        notes = [each.scope.interpreter.note for each in _in_force(InterpreterTrace)]
        return result if trace is None or any(notes) else _as_number(result)

    return method


def _operands(given: Sequence[object], trace: InterpreterTrace | None) -> list[Any]:
    def operand(x: object) -> object:
        if not isinstance(x, WatchedNumber):
            return x
        return x.number if trace is None else trace.pack(as_array(x.number))

    return list(map(operand, given))


def _as_number(x: Array) -> Array | WatchedNumber:
    if x.shape:
        return x
    try:
        value = np.asarray(x).flat[0]
    except TypeError:  # a rule has mixed in a traced value
        return x
    return watched(value.item() if x.weak else value)


def _in_force(kind: type[T]) -> list[T]:
    """The traces of this `kind`, innermost first."""
    traces: list[Trace] = [active_trace.get()]
    while traces[-1] is not EAGER:
        traces.append(traces[-1].parent)
    return [trace for trace in traces if isinstance(trace, kind)]


def _interpreter_at_hand() -> InterpreterTrace | None:
    """The interpreter that gets an operation now, and not later from a recorded program."""
    for trace in _in_force(Trace):
        if isinstance(trace, (InterpreterTrace, StagingTrace)):
            return trace if isinstance(trace, InterpreterTrace) else None
    return None
