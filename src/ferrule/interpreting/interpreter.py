"""`Interpreter`: a transformation, written as what one primitive does."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar, cast

import numpy as np

from ferrule import primitives as prims
from ferrule.arguments import function_name, require_callable, wraps
from ferrule.core.array import Array, as_array, with_weak
from ferrule.core.primitive import Params, Primitive, as_list
from ferrule.core.source import Source, located
from ferrule.interpreting.entering import enter
from ferrule.interpreting.markers import Marker, listening_for
from ferrule.interpreting.notes import Noted, plain
from ferrule.interpreting.numbers import WatchedNumber, watched
from ferrule.interpreting.tracing import InterpreterTrace, Loop, Scope, applying
from ferrule.tree_util import tree_map

T = TypeVar("T")


class Run(NamedTuple):
    """What a function returned, and the interpreter's `state` and `collected` at its end."""

    result: Any
    state: dict[Hashable, Any]
    collected: list[tuple[Hashable, Any]]


class _Shadowable(Generic[T]):
    """A property that gives way if a subclass has an attribute of its own by that name."""

    def __init__(self, read: Callable[[Interpreter], T]) -> None:
        self._read, self.__doc__ = read, read.__doc__

    def __get__(self, instance: Interpreter | None, owner: type | None = None) -> T:
        return cast(T, self) if instance is None else self._read(instance)


class Interpreter:
    """Subclass it and override `apply`. An instance maps a function to a function.

    Calls, loops, branches, `checkpoint` and functions with custom derivatives are entered, so
    `apply` sees only what is inside them. It is called while their bodies are traced, perhaps
    more than once: keep what must follow the running program in `state`, `collected` or notes.
    """

    #: Whether each result of `apply` must have the type that the shape rule gives.
    check_types: bool = True
    #: Whether it may be shown padding, as it is where a `jit`, loop or `vmap` inside it has
    #: computed a length from values. If not, meeting such a length raises.
    accepts_padding: bool = False
    #: The markers that `apply` is to be sent.
    markers: Sequence[Marker] = ()
    #: Define `note(self, array)` to keep a value beside each array. It makes the note of a constant
    #: or an argument that has none. Operands, and the function's results, are then `Noted`.
    note: Any = None

    def apply(self, primitive: Primitive, operands: list[Any], params: Params) -> list[Any]:
        """A list of the results of one operation. By default, the usual arrays."""
        return as_list(primitive, primitive.bind(*map(plain, operands), **params))

    def join(self, first: Any, second: Any) -> Any:
        """A note that holds wherever either does, for where branches or a loop's steps meet.

        Ferrule arrays in a note follow the path that the program takes, and appear here as `...`.
        """
        raise TypeError(
            located(
                f"{self.name} has the notes {first!r} and {second!r} for one value of this loop "
                "or branch. Make them agree, or define join(first, second)."
            )
        )

    def unset(self, key: Hashable, like: object, construct: str) -> Any:
        """`state[key]` before the "loop" or "branch" that first sets it. By default, zeros.

        `like` has the structure, shapes and dtypes that it is set to.
        """
        return tree_map(prims.zeros_like, like)

    def enters(self, primitive: Primitive) -> bool:
        """Whether to go inside this loop, branch or call. If not, `apply` is given it whole."""
        return True

    @_Shadowable
    def name(self) -> str:
        """What errors call this transformation."""
        return type(self).__name__

    @_Shadowable
    def state(self) -> dict[Hashable, Any]:
        """Trees of arrays that `apply` may read and replace, carried through loops and branches."""
        return self._applying()[0].state

    @_Shadowable
    def collected(self) -> list[tuple[Hashable, Any]]:
        """`(label, tree)` pairs that `apply` may append to. A scan stacks each over its steps."""
        return self._applying()[0].collected

    @_Shadowable
    def loops(self) -> tuple[Loop, ...]:
        """The loops around the operation, outermost first, with a `length`, `step` and `source`."""
        return self._applying()[0].loops

    @_Shadowable
    def source(self) -> Source:
        """The `file` and `line` at which the user wrote the operation."""
        return self._applying()[1]

    def _applying(self) -> tuple[Scope, Source]:
        current = applying.get(None)
        if current is None or current[0].interpreter is not self:
            raise AttributeError(
                located(
                    f"state, collected, loops and source exist only inside {self.name}'s apply(). "
                    "Call run(f, *args) to get the first two afterwards."
                )
            )
        return current

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        require_callable(self.name, function)

        @wraps(function)
        def interpreted(*args: object, **kwargs: object) -> Any:
            return self.run(function, *args, **kwargs).result

        return interpreted

    def run(self, function: Callable[..., Any], /, *args: object, **kwargs: object) -> Run:
        """Interpret one call. NumPy's arrays become Ferrule's, and numbers stay numbers."""
        require_callable(self.name, function)
        scope = Scope(self, f"{self.name}({function_name(function)})", enter)
        trace, keeps_notes = InterpreterTrace(scope), self.note is not None

        def entering(leaf: object) -> object:
            if isinstance(leaf, Noted):
                return trace.pack(Noted(as_array(leaf.array), leaf.note))
            if isinstance(leaf, (float, complex, np.inexact)):
                return watched(leaf)
            if not _is_numeric(leaf) or not isinstance(leaf, (Array, np.ndarray)):
                return leaf
            array = as_array(leaf)
            return trace.pack(Noted(array, self.note(array)) if keeps_notes else array)

        def leaving(leaf: object) -> object:
            if not (_is_numeric(leaf) if keeps_notes else isinstance(leaf, (Array, WatchedNumber))):
                return leaf
            array = as_array(leaf)
            value = trace.unpack(array)
            array = with_weak(plain(value), array.weak)
            return Noted(array, value.note) if isinstance(value, Noted) else array

        args, kwargs = tree_map(
            entering, (args, kwargs), is_leaf=lambda x: keeps_notes and isinstance(x, Noted)
        )
        with trace, listening_for(scope.markers):
            result = function(*args, **kwargs)
        return Run(tree_map(leaving, result), scope.state, scope.collected)


def _is_numeric(leaf: object) -> bool:
    if isinstance(leaf, (np.ndarray, np.generic)):
        return leaf.dtype.kind in "biufc"
    return isinstance(leaf, (Array, int, float, complex)) and not isinstance(leaf, bool)
