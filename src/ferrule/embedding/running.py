"""Running a compiled program on the memory of another framework's tensors.

A framework cannot hold a Python object, so an opaque residual crosses as an integer handle. The
object lives as long as the NumPy array that its handle was written to. If the framework keeps only
a copy of that array, a pullback is computed again, but a loop's stack cannot be.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import numpy as np

from ferrule.core.errors import ShapeError
from ferrule.core.evaluate import specialize
from ferrule.core.program import Program
from ferrule.core.source import located
from ferrule.core.types import OPAQUE, ShapedArray
from ferrule.embedding.unknown_sizes import places_of_names
from ferrule.jitting.runner import contiguous, executable_of
from ferrule.primitives.opaque import Opaque, Stack, from_words, has_opaque, to_words, word_type
from ferrule.transforms.sized import Sizes


class Runner:
    """`program`, compiled for the CPU. Machine code trusts its arrays, so each call checks them."""

    def __init__(self, name: str, program: Program) -> None:
        self._name, self._executable = name, executable_of(program)
        self._inputs = list(map(word_type, program.input_types))
        self._outputs = list(map(word_type, program.output_types))
        self._places = places_of_names(self._inputs)
        self._is_handle = [type.dtype is OPAQUE for type in program.input_types]
        self._has_handles = has_opaque([*program.input_types, *program.output_types])

    def __call__(
        self, operands: Sequence[np.ndarray], out: list[np.ndarray] | None = None
    ) -> list[np.ndarray]:
        inputs, outputs = self._inputs, self._outputs
        sizes: Sizes = ()
        if self._places:
            sizes = self._sizes(operands)
            inputs, outputs = specialize((inputs, outputs), dict(sizes))
        if not _fit(operands, inputs):
            raise self._mismatch("operands", operands, inputs)
        if out is not None:
            if not _fit(out, outputs):
                raise self._mismatch("results", out, outputs)
            if not all(x.flags.carray for x in out):
                raise ValueError(
                    located(f"the results of {self._name} need writable, contiguous arrays.")
                )
        return self.unchecked(operands, out, sizes)

    def unchecked(
        self, operands: Sequence[np.ndarray], out: list[np.ndarray] | None = None, sizes: Sizes = ()
    ) -> list[np.ndarray]:
        """A call without the checks, for a caller that chose the program by its arrays' types."""
        arrays = []
        for x in operands:  # this is quicker than `map` or a comprehension
            arrays.append(x if x.flags.carray else contiguous(x))
        if not self._has_handles:
            return self._executable(arrays, sizes, out)[0]
        pairs = zip(arrays, self._is_handle, strict=True)
        values, _ = self._executable([_objects(x) if flag else x for x, flag in pairs], sizes, out)
        results = zip(values, out or values, strict=True)
        return [_handles(x, target) if x.dtype == OPAQUE else x for x, target in results]

    def _sizes(self, operands: Sequence[np.ndarray]) -> Sizes:
        if [x.ndim for x in operands] != [type.ndim for type in self._inputs]:
            raise self._mismatch("operands", operands, self._inputs)
        places = self._places.items()
        return tuple((name, operands[number].shape[axis]) for name, ((number, axis), *_) in places)

    def _mismatch(
        self, what: str, arrays: Sequence[np.ndarray], types: Sequence[ShapedArray]
    ) -> ShapeError:
        given = ", ".join(f"{x.dtype}{list(x.shape)}" for x in arrays)
        expected = ", ".join(map(str, types))
        return ShapeError(located(f"the {what} of {self._name} are ({expected}), not ({given})."))


def _fit(arrays: Sequence[np.ndarray], types: Sequence[ShapedArray]) -> bool:
    return [(x.shape, x.dtype) for x in arrays] == [(type.shape, type.dtype) for type in types]


def _handles(values: np.ndarray, target: np.ndarray) -> np.ndarray:
    """A stack's handle is negative, and is that of an object that holds the stack."""
    is_stack = np.frompyfunc(lambda x: isinstance(x, Stack), 1, 1)(values)
    held = np.array([Opaque(x) if isinstance(x, Stack) else x for x in values.flat], OPAQUE)
    handles = np.empty(values.shape, np.int64) if target is values else target
    handles[...] = np.where(is_stack, -1, 1) * to_words(held).reshape(values.shape)
    weakref.finalize(handles, held.fill, 0)
    return handles


def _objects(handles: np.ndarray) -> np.ndarray:
    values = from_words(np.asarray(abs(handles)), None)
    for place in map(tuple, np.argwhere(handles < 0)):
        if not values[place]:
            raise RuntimeError(
                located(
                    "what a while_loop saved for its derivative is gone, and its effects cannot be "
                    "run again. Take the derivative inside the bridged function."
                )
            )
        values[place] = values[place].value
    return values
