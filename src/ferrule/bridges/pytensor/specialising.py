"""Calling a graph: one compiled program for each set of shapes, and of values that decide shapes.

A value that decides a shape is found in one of two ways. If it comes from integer inputs alone,
those inputs are *pinned*: they become constants of the program. Otherwise the trace so far becomes
a *probe*, a program that computes the value, and its answer picks the next.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from ferrule import Array, ShapedArray
from ferrule.bridges.pytensor.graph import Graph
from ferrule.bridges.pytensor.performing import is_numeric
from ferrule.bridges.pytensor.values import Trace, Unknown, Value, WrongGuess, cast, current_trace
from ferrule.extend.embedding import Piece

# An array in a form that can be hashed.
Frozen = tuple[bytes, np.dtype, tuple[int, ...]]

_MOST_PROGRAMS = 512


class _MorePinned(Exception):
    """The trace found inputs to pin, and must start again."""


class Specialiser:
    """The graph as a function of NumPy arrays."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._pinned: list[int] = []
        self._may_guess = True
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._program = functools.lru_cache(_MOST_PROGRAMS)(self._new_program)

    def __call__(self, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The results share memory with nothing."""
        arrays, types = [], []
        for operand in operands:
            array = np.asarray(operand)
            if not array.dtype.isnative:
                array = array.astype(array.dtype.newbyteorder("="))
            arrays.append(array)
            types.append((array.shape, array.dtype))
        values: tuple[Frozen, ...] = ()
        for position in self._pinned:
            values += (_freeze(arrays[position]),)
        try:
            while True:
                run, is_probe = self._program(values, *types)
                results = run(arrays)
                if not is_probe:
                    return results
                values += (_freeze(*results),)
        except _MorePinned:
            pass
        except WrongGuess:
            self._may_guess = False
        self._start_afresh()
        return self(operands)

    def _new_program(
        self, values: Sequence[Frozen], *types: tuple[tuple[int, ...], np.dtype]
    ) -> tuple[Callable[[list[np.ndarray]], list[np.ndarray]], bool]:
        """A compiled program, and whether it is a probe.

        `values` are those of the pinned inputs, and then the answers of the probes so far.
        """
        thawed = map(_thaw, values)
        pinned = {position: next(thawed) for position in self._pinned}
        trace = Trace(thawed, self._may_guess)

        def function(*operands: Array) -> list[Value]:
            inputs = [
                cast(pinned.get(position, x), variable.dtype) if is_numeric(variable) else x
                for position, (variable, x) in enumerate(
                    zip(self._graph.inputs, operands, strict=True)
                )
            ]
            return self._trace(inputs, trace)

        shaped = [ShapedArray(shape, dtype) for shape, dtype in types]
        piece = Piece.trace("a PyTensor graph", function, shaped)
        return piece.run.unchecked, trace.is_probe

    def _trace(self, inputs: Sequence[Value], trace: Trace) -> list[Value]:
        """The outputs, or else the one array that a probe answers with."""
        token = current_trace.set(trace)
        try:
            with np.errstate(all="ignore"):
                return self._graph(*inputs)
        except Unknown as unknown:
            if unknown.by_sources and (sizes := unknown.sizes_among(inputs)):
                self._pinned += sorted(sizes)
                raise _MorePinned from None
            trace.is_probe = True
            assert unknown.value is not None
            return [unknown.value]
        finally:
            current_trace.reset(token)


def _freeze(value: np.ndarray) -> Frozen:
    return value.tobytes(), value.dtype, value.shape


def _thaw(frozen: Frozen) -> np.ndarray:
    content, dtype, shape = frozen
    return np.frombuffer(content, dtype).reshape(shape)
