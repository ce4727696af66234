"""The trace that hands each operation to an `Interpreter`, and checks what comes back."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeAlias

import numpy as np

from ferrule.arguments import as_arrays
from ferrule.core.array import Array, with_weak
from ferrule.core.dims import Size
from ferrule.core.primitive import Operands, Params, Primitive, result_types
from ferrule.core.program import Program
from ferrule.core.source import Source, at_source, current_source, located
from ferrule.core.trace import EAGER, PythonCall, Trace, Tracer, escaped, under
from ferrule.core.types import ShapedArray
from ferrule.interpreting.markers import Marker, listened, listening_for
from ferrule.interpreting.notes import Noted, Value, note_arrays, plain
from ferrule.primitives.logic import length_p
from ferrule.transforms.custom.call import custom_jvp_p
from ferrule.transforms.weak import adopt

# Gives the results of an operation that holds programs, or None if that is for `apply`.
Enter: TypeAlias = "Callable[[Scope, Primitive, list[Value], Params], list[Value] | None]"


class Hooks(Protocol):
    """What the trace asks of an `Interpreter`, which explains each of them."""

    check_types: bool
    accepts_padding: bool
    markers: Sequence[Marker]
    note: Any

    def apply(self, primitive: Primitive, operands: list[Value], params: Params) -> object: ...
    def join(self, first: object, second: object) -> object: ...
    def unset(self, key: Hashable, like: object, construct: str) -> object: ...
    def enters(self, primitive: Primitive) -> bool: ...


@dataclass(frozen=True)
class Loop:
    """A loop that is being entered. A `while_loop` has no `length`.

    Those that take a loop's gradient from checkpoints have no `step` either.
    """

    length: Size | None
    step: Array | None = field(default=None, compare=False)
    source: Source = field(default_factory=current_source, compare=False)


@dataclass
class Scope:
    """What one run of an interpreter has done so far, along one path through the program."""

    interpreter: Hooks
    name: str
    enter: Enter
    outer_markers: frozenset[Marker] = field(default_factory=listened.get)
    state: dict[Hashable, Any] = field(default_factory=dict)
    collected: list[tuple[Hashable, Any]] = field(default_factory=list)
    loops: tuple[Loop, ...] = ()
    # Inside a loop that is run from checkpoints, the tests of the user's own `while` loops.
    users_tests: set[Program] | None = None

    @property
    def markers(self) -> frozenset[Marker]:
        return self.outer_markers.union(self.interpreter.markers)

    def fork(self) -> Scope:
        return replace(self, state=dict(self.state), collected=list(self.collected))

    def interpret(self, function: Callable[..., Operands], values: Sequence[Value]) -> list[Value]:
        """Run a flat `function` in this scope."""
        with InterpreterTrace(self) as trace, listening_for(self.markers):
            results = function(*map(trace.pack, values))
        return list(map(trace.unpack, results))


# The scope and the user's line of the operation that `apply` is working on.
applying: ContextVar[tuple[Scope, Source]] = ContextVar("applying")


class NotedTracer(Tracer):
    """An array with a note.

    An interpreter that keeps no notes still wraps concrete arrays, so that it sees `np.sin(x)`.
    """

    __slots__ = ("noted",)

    def __init__(self, trace: Trace, noted: Noted, weak: bool = False) -> None:
        self.owner, self.noted, self.type, self.weak = trace, noted, noted.array.type, weak

    def _wrapped(self) -> Array:
        return self.noted.array

    def _concrete(self, purpose: str) -> np.ndarray:
        if self.owner.ended:
            raise escaped(self)
        return self.noted.array._concrete(purpose)

    def _constant(self, purpose: str) -> np.ndarray:
        if self.owner.ended:
            raise escaped(self)
        return self.noted.array._constant(purpose)

    def __str__(self) -> str:
        return str(self.noted.array)

    def __format__(self, spec: str) -> str:
        return format(self.noted.array, spec)


class InterpreterTrace(Trace):
    runs_users_rules = True

    def __init__(self, scope: Scope) -> None:
        super().__init__(scope.name)
        self.scope = scope

    def pack(self, value: Value) -> Array:
        if isinstance(value, Tracer):
            return value
        if not isinstance(value, Noted):
            make_note = self.scope.interpreter.note
            value = Noted(value, None if make_note is None else make_note(with_weak(value, False)))
        for array in note_arrays(value):
            if array.shape != value.array.shape:
                raise TypeError(
                    located(
                        f"in {self.name}, the note of a {value.array.type} holds an array of shape "
                        f"{array.shape}. Broadcast it to {value.array.shape}, or use a number."
                    )
                )
        return NotedTracer(self, Noted(with_weak(value.array, False), value.note), value.array.weak)

    def unpack(self, array: Array) -> Value:
        """The strong array, with its note if the interpreter keeps them."""
        make_note = self.scope.interpreter.note
        if type(array) is NotedTracer and array.owner is self:
            return array.noted.array if make_note is None else array.noted
        array = with_weak(array, False)
        return array if make_note is None else Noted(array, make_note(array))

    def process(self, primitive: Primitive, operands: Operands, params: Params) -> list[Array]:
        scope, source = self.scope, current_source()
        if primitive is length_p and not scope.interpreter.accepts_padding:
            raise NotImplementedError(
                located(
                    f"{self.name} cannot take an array whose length depends on traced values. "
                    "Call it within `with ferrule.disable_jit():`, on one example at a time."
                )
            )
        with under(self.parent), at_source(source), listening_for(scope.outer_markers):
            values = list(map(self.unpack, operands))
            results = scope.enter(scope, primitive, values, params)
            if results is None:
                token = applying.set((scope, source))
                try:
                    returned = scope.interpreter.apply(primitive, values, dict(params))
                finally:
                    applying.reset(token)
                results = self._checked(returned, primitive, operands, params)
            return list(map(self.pack, results))

    def process_call(self, call: PythonCall, operands: Operands) -> list[Array]:
        # If nothing further out can differentiate the call, its Python may branch on values.
        outer = self.parent
        while isinstance(outer, InterpreterTrace):
            outer = outer.parent
        if outer is EAGER and self.scope.interpreter.enters(custom_jvp_p):
            return call.run(operands)
        return call.stage(operands)

    def _checked(
        self, returned: object, primitive: Primitive, operands: Operands, params: Params
    ) -> list[Value]:
        if not isinstance(returned, (list, tuple)):
            raise TypeError(
                located(
                    f"{self.name} gave a {type(returned).__name__} for {primitive.name}. "
                    "Return a list with an entry for each result."
                )
            )
        what = f"what {self.name} gave for {primitive.name}"
        arrays = as_arrays(list(map(plain, returned)), lambda _: what, "Return the result.")
        if self.scope.interpreter.check_types and "abstract_eval" in primitive.rules:
            types = result_types(primitive, [x.type for x in operands], params)
            arrays = _of_types(arrays, types, what)
        return [
            Noted(with_weak(array, False), x.note)
            if isinstance(x, Noted)
            else with_weak(array, False)
            for array, x in zip(arrays, returned, strict=True)
        ]


def _of_types(arrays: list[Array], types: Sequence[ShapedArray], what: str) -> list[Array]:
    if len(arrays) == len(types):
        arrays = [adopt(x, type.dtype) for x, type in zip(arrays, types, strict=True)]
    if [x.type for x in arrays] != list(types):
        raise TypeError(
            located(
                f"{what} is ({', '.join(str(x.type) for x in arrays)}), but the operation's type "
                f"is ({', '.join(map(str, types))}). Keep each result's shape and dtype."
            )
        )
    return arrays
