"""Traces: each transformation is an interpreter of primitives, stacked on a parent.

There is one current trace. `bind` hands it every operation, traced operands or not, and its rule
for the operation runs under its parent. At the bottom, the eager trace runs NumPy.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from typing import Any, NoReturn, Protocol, Self

from ferrule.core import early_exits
from ferrule.core.array import Array
from ferrule.core.errors import EscapedTracerError, explain_refusal
from ferrule.core.nesting import explain_recursion, require_depth
from ferrule.core.source import Source, current_source, located
from ferrule.core.updates import Update, storage_of

# A `Primitive` calls its trace and the trace calls it back, so this module cannot name that class.


class PythonCall(Protocol):
    """An operation that holds Python functions, as a custom derivative does, and not programs."""

    def run(self, operands: Sequence[Array]) -> list[Array]:
        """Compute the results outside any trace."""

    def stage(self, operands: Sequence[Array]) -> list[Array]:
        """Record the functions, and bind a primitive that holds them as programs."""


class Trace:
    """Says what each primitive does. As a context manager it is current, and then ended."""

    # Whether it leaves a compiled call to run as one, and neither records nor looks inside it.
    passes_calls_on = False
    # Whether it runs a user's rules for operations, which must not see padding.
    runs_users_rules = False

    def __init__(self, name: str) -> None:
        """`name` is the transformation as the user knows it, such as "grad(loss)"."""
        self.name = name
        self.parent: Trace = active_trace.get()
        self.depth: int = self.parent.depth + 1
        require_depth(self.depth)
        self.source: Source = current_source()
        self.ended = False
        self.updates: list[Update] = []  # the user's augmented assignments
        self.obligations: list[Any] = []  # of `core/obligations.py`

    def process(
        self, primitive: Any, operands: Sequence[Array], params: dict[str, Any]
    ) -> list[Array]:
        """Apply `primitive`. An operand that is not this trace's tracer is a constant to it."""
        raise NotImplementedError

    def process_call(self, call: PythonCall, operands: Sequence[Array]) -> list[Array]:
        """Apply `call`. Only a trace that lets its functions see values needs to override this."""
        return call.stage(operands)

    def __enter__(self) -> Self:
        self._token = active_trace.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        active_trace.reset(self._token)
        self.ended = True
        if self.obligations:
            early_exits.note()
        if self.depth == 1:
            explain_recursion(exception[1])
        for update in self.updates:
            if exception[0] is None:
                update.require_kept()
            else:
                update.forget()
            if update.is_unused and self.parent is not EAGER:
                self.parent.updates.append(update)
        if self.obligations and exception[0] is None:
            raise self.obligations[0].unmet()
        if exception[0] is not None:
            explain_refusal(exception[1])


def calls_run_at_once() -> bool:
    """Whether a compiled call that is bound here, or what its rules make of it, runs now."""
    trace = active_trace.get()
    while trace.passes_calls_on:
        trace = trace.parent
    return trace is EAGER


class Tracer(Array):
    """Stands for an array inside one trace. Subclasses set `owner`, `type` and `weak`."""

    __slots__ = ("owner",)

    owner: Trace

    def _wrapped(self) -> Array | None:
        """The array of an outer trace that has this one's value, if this only adds to it."""
        return None

    def __repr__(self) -> str:
        return f"Traced<{self.type} in {self.owner.name}>"

    def __format__(self, spec: str) -> str:
        return format(self._concrete(f"the format {spec!r}"), spec) if spec else str(self)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            located(f"{self!r} has no values to pickle. Return it, and pickle the result.")
        )


def mark_arguments(values: Iterable[object]) -> None:
    """These are what the current trace calls its function with."""
    trace = active_trace.get()
    for x in values:
        if isinstance(x, Tracer) and x.owner is trace and x.type.shape:
            storage_of(x).is_argument = True


def escaped(tracer: Tracer) -> EscapedTracerError:
    """The error for a tracer that is used where its trace cannot see it."""
    state = "has ended" if tracer.owner.ended else "is not in force here"
    return EscapedTracerError(
        located(
            f"a traced {tracer.type} has escaped from {tracer.owner.name} "
            f"({tracer.owner.source}), which {state}. Return the value from the function "
            "instead of keeping it in a global, a list or an attribute."
        )
    )


class under:
    """Make `trace` current for a while, without ending it afterwards."""

    __slots__ = ("_token", "_trace")

    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    def __enter__(self) -> None:
        self._token = active_trace.set(self._trace)

    def __exit__(self, *exception: object) -> None:
        active_trace.reset(self._token)


class _EagerTrace(Trace):
    def __init__(self) -> None:
        self.name, self.parent, self.ended, self.depth = "eager code", self, False, 0

    def process(
        self, primitive: Any, operands: Sequence[Array], params: dict[str, Any]
    ) -> list[Array]:
        for operand in operands:
            if isinstance(operand, Tracer):
                raise escaped(operand)
        return primitive._evaluate(operands, params)

    def process_call(self, call: PythonCall, operands: Sequence[Array]) -> list[Array]:
        return call.run(operands)


EAGER: Trace = _EagerTrace()
active_trace: ContextVar[Trace] = ContextVar("active_trace", default=EAGER)
