"""From a call with another framework's trees of tensors, to a piece and its operands."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ferrule.arguments import FlatFunction, function_name, require_callable
from ferrule.bridges.pieces import Piece
from ferrule.core.array import Array, as_array, is_weak
from ferrule.core.errors import ConcretizationError
from ferrule.core.flags import Flags, marked, merge, unmarked
from ferrule.core.program import Program
from ferrule.core.source import located
from ferrule.core.trace import EAGER, under
from ferrule.core.types import ShapedArray
from ferrule.jitting.guards import Guards, trace_guarded
from ferrule.jitting.keys import exactly, structure_key
from ferrule.transforms.stage import stage
from ferrule.tree_util import PyTreeDef

Record: TypeAlias = Callable[[Sequence[ShapedArray]], Program]


class Operand(NamedTuple):
    """One of a framework's tensors, and what Ferrule makes of it."""

    tensor: Any
    type: ShapedArray
    weak: bool = False


class Call(NamedTuple):
    piece: Piece
    tensors: list[Any]
    out_tree: PyTreeDef


class Framework(NamedTuple):
    """What differs between the bridges, until a call has become a piece."""

    bridge: str
    # The `Operand` of one of its tensors, or None for anything else.
    describe: Callable[[Any], Operand | None]
    from_numpy: Callable[[np.ndarray], Any]
    # Surrounds the user's Python, which may close over tensors.
    tracing: Callable[[], AbstractContextManager[None]]


class Unfit(Exception):
    """A leaf that cannot cross. The message goes on from its name: "is on the device cuda"."""


_INTEGERS = (int, np.integer, np.bool_)
_NUMBERS = (*_INTEGERS, float, complex, np.inexact)
# Plain numbers are traced if they can be, so that a new value needs no new compilation. If the
# function needs their values, as for a size, the integers are fixed, and failing that all of them.
_FIXED_KINDS: Sequence[tuple[type, ...]] = ((), _INTEGERS, _NUMBERS)


class Bridged:
    """A function and its traced forms, one for each structure and set of argument types."""

    def __init__(self, framework: Framework, function: Callable[..., Any]) -> None:
        require_callable(framework.bridge, function)
        self._framework, self._function = framework, function
        self._name = f"{framework.bridge}({function_name(function)})"
        self._fixed_kinds: dict[Hashable, tuple[type, ...]] = {}
        self._traced: dict[Hashable, tuple[Piece, PyTreeDef, Guards]] = {}

    def call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        flat = FlatFunction(self._function, args, kwargs)
        outline: Any = (flat.in_tree, *(type(x) for x in flat.leaves if isinstance(x, _NUMBERS)))
        start = _FIXED_KINDS.index(self._fixed_kinds.get(outline, ()))
        choices = {
            tuple(_is_fixed(leaf, kinds) for leaf in flat.leaves): kinds
            for kinds in _FIXED_KINDS[start:]
        }
        while True:
            fixed = next(iter(choices))
            kinds = choices.pop(fixed)
            try:
                call = self._call_with(flat, fixed)
            except TypeError as error:
                if not _wants_values(error):
                    raise
                if not choices:
                    error.add_note(
                        f"{self._name} can be compiled for the value of a Python number, but not "
                        "for that of a tensor."
                    )
                    raise
            else:
                if any(isinstance(x, _NUMBERS) for x in marked(flat.leaves, fixed)):
                    self._fixed_kinds[outline] = kinds
                return call

    def trace(self, record: Record, types: Sequence[ShapedArray]) -> Program:
        return record(types)

    def _call_with(self, flat: FlatFunction, fixed: Flags) -> Call:
        constants = marked(flat.leaves, fixed)
        places = unmarked(range(len(fixed)), fixed)
        operands = [self._operand(flat, place) for place in places]
        signature = *map(exactly, constants), *(x[1:] for x in operands)
        key = (structure_key(flat.in_tree), fixed, *signature)
        if key not in self._traced or not self._traced[key][2].hold():

            def record(types: Sequence[ShapedArray]) -> Program:
                with under(EAGER), self._framework.tracing():
                    program, captures = stage(
                        lambda *inputs: flat(*merge(fixed, constants, inputs)),
                        types,
                        self._name,
                        [x.weak for x in operands],
                        lambda number: flat.describe_input(places[number]),
                    )
                if captures:
                    raise TypeError(
                        located(f"{self._name} closes over a traced value. Make it an argument.")
                    )
                return program

            types = [x.type for x in operands]
            again = key in self._traced
            program, _, guards = trace_guarded(flat, lambda: (self.trace(record, types), []), again)
            self._traced[key] = Piece.of(flat.name, program), flat.out_tree, guards
        piece, out_tree, _ = self._traced[key]
        return Call(piece, [x.tensor for x in operands], out_tree)

    def _operand(self, flat: FlatFunction, place: int) -> Operand:
        leaf, describe = flat.leaves[place], self._framework.describe
        try:
            operand = describe(leaf)
            if operand is None and isinstance(leaf, (Array, np.ndarray, *_NUMBERS)):
                made = describe(self._framework.from_numpy(np.array(as_array(leaf))))
                operand = made and made._replace(weak=is_weak(leaf))
            if operand is None:
                raise Unfit(
                    f"is {leaf!r:.60} (of type {type(leaf).__name__}), which is not a tensor, a "
                    "number or a string. Pass what it holds in a plain tuple, list or dict, or "
                    "close over it if it holds no tensors."
                )
        except Unfit as problem:
            raise TypeError(located(f"{flat.describe_input(place)} {problem}")) from None
        return operand


def _is_fixed(leaf: Any, kinds: tuple[type, ...]) -> bool:
    return isinstance(leaf, (str, *kinds))


def _wants_values(error: TypeError) -> bool:
    """A static argument of `jit`, or a key of a dict, fails as an array that cannot be hashed."""
    return isinstance(error, ConcretizationError) or "hashable" in str(error)


def closed_over(bridge: str, tensor: str) -> Exception:
    # Not a TypeError, which a framework's operators take to mean that they should try another way.
    return NotImplementedError(
        located(
            f"a function under {bridge} cannot close over {tensor}: that would become a constant, "
            "with no gradient and no later value. Pass it as an argument."
        )
    )


def lacking(dtype: Any, conversion: str) -> Unfit:
    return Unfit(
        f"has the dtype {dtype}, which Ferrule does not have. Convert it with {conversion} to "
        "booleans, integers, float16, float32, float64, complex64 or complex128."
    )
