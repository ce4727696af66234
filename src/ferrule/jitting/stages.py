"""`jit(f).lower(*args)` and its `compile()`: the steps of a first call, taken one at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from ferrule.arguments import FlatFunction
from ferrule.core.array import Array
from ferrule.core.program import Program
from ferrule.core.source import located
from ferrule.core.trace import EAGER, Tracer, active_trace
from ferrule.core.types import ShapedArray
from ferrule.jitting.changes import listed
from ferrule.jitting.guards import Guards
from ferrule.jitting.history import Compilation
from ferrule.jitting.keys import structure_key
from ferrule.ragged.results import OutTree
from ferrule.transforms.sized import Sizes
from ferrule.tree_util import format_structure

_FIX = "Lower it again for these arguments, or call what jit returned."


class Traced(NamedTuple):
    program: Program
    captures: list[Array | np.ndarray]
    guards: Guards
    out_tree: OutTree
    compilation: Compilation

    @property
    def closes_over_tracers(self) -> bool:
        return any(isinstance(x, Tracer) for x in self.captures)


# Gives the program for a call with inputs of these types, in place of tracing.
Chooser: TypeAlias = Callable[[FlatFunction, list[ShapedArray]], Traced]


class Compiler(Protocol):
    """What the stages ask of the function that `jit` returned."""

    def _text(self, program: Program, sizes: Sizes, platform: str | None) -> str: ...
    def _compile(self, program: Program, sizes: Sizes) -> None: ...
    def _restricted(self, choose: Chooser) -> Callable[..., Any]: ...


class Lowered:
    """A function traced for particular arguments, on its way to machine code."""

    def __init__(self, jitted: Compiler, call: FlatFunction, traced: Traced, sizes: Sizes) -> None:
        self._jitted, self.traced, self._sizes = jitted, traced, sizes
        self._name, self.in_tree, self._static = call.name, call.in_tree, call.static
        self.function = call.function
        self._structure = structure_key(call.in_tree)

    def as_text(self, platform: str | None = None) -> str:
        """For "cpu", the loop IR after fusion, tiling and vectorisation; for "xla", StableHLO.

        That is for the device that would run it, or for a `platform` that this machine may lack.
        """
        if platform not in (None, "cpu", "cuda", "tpu"):
            raise ValueError(
                located(f'{platform!r} is not a platform. Use "cpu", "cuda" or "tpu".')
            )
        return self._jitted._text(self.traced.program, self._sizes, platform)

    def compile(self) -> Compiled:
        """Make the machine code now, without running it."""
        with self.traced.compilation.timed():
            self._jitted._compile(self.traced.program, self._sizes)
        return Compiled(self)

    def _traced_for(self, call: FlatFunction, inputs: Sequence[ShapedArray]) -> Traced:
        """The one trace that there is, if it suits `call`."""
        if structure_key(call.in_tree) != self._structure:
            raise TypeError(
                located(
                    f"{self._name}() was compiled for the arguments and keywords "
                    f"{format_structure(self.in_tree)}, but got {format_structure(call.in_tree)}. "
                    "Static ones, shown as None, are left out of the call. The order of a dict and "
                    f"the types of static data count too. {_FIX}"
                )
            )
        if not self.traced.guards.hold():
            raise RuntimeError(
                located(
                    f"something that {self._name}() reads from outside itself has changed since it "
                    f"was lowered: {listed(self.traced.guards.changes())}. {_FIX}"
                )
            )
        wanted = self.traced.program.input_types[len(self.traced.captures) :]
        for number, (given, expected) in enumerate(zip(inputs, wanted, strict=True)):
            if given != expected:
                raise TypeError(
                    located(
                        f"{call.describe_input(number)} is {given}, but the function was compiled "
                        f"for {expected}. {_FIX}"
                    )
                )
        return self.traced


class Compiled:
    """Takes the arguments that are not static, of the types it was lowered for. It never traces."""

    def __init__(self, lowered: Lowered) -> None:
        self._lowered = lowered
        self._run = lowered._jitted._restricted(lowered._traced_for)
        static = lowered._static.items()
        self._by_position = sorted((key, x) for key, x in static if isinstance(key, int))
        self._by_name = {key: x for key, x in static if isinstance(key, str)}

    def as_text(self) -> str:
        return self._lowered.as_text()

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        if active_trace.get() is not EAGER:
            raise TypeError(
                located("what compile() returns cannot be transformed. Use what jit returned.")
            )
        for position, value in self._by_position:
            args = (*args[:position], value, *args[position:])
        for name in self._by_name.keys() & kwargs.keys() if kwargs else ():
            raise TypeError(located(f"{name} is static, and lower() has fixed it. Leave it out."))
        return self._run(*args, **kwargs, **self._by_name)
