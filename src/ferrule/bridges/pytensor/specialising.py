"""Calling a graph: one compiled program for each set of shapes, and of values that decide shapes.

A value that decides a shape is found in one of two ways. If it comes from integer inputs alone,
those inputs are *pinned*: they become constants of the program. Otherwise the trace so far becomes
a *probe*, a program that computes the value, and its answer picks the next.

Once such a value changes, the graph is traced with lengths that stay traced, if it can be. Programs
of exact shapes come first since they are quicker, and most graphs need only one.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from ferrule import Array, ShapedArray
from ferrule import numpy as xp
from ferrule.bridges.pytensor.graph import Graph
from ferrule.bridges.pytensor.performing import is_numeric
from ferrule.bridges.pytensor.values import Trace, Unknown, Value, WrongGuess, cast, current_trace
from ferrule.extend.embedding import Piece, padded

# An array in a form that can be hashed.
Frozen = tuple[bytes, np.dtype, tuple[int, ...]]
Type = tuple[tuple[int, ...], np.dtype]

_MOST_PROGRAMS = 512


class _MorePinned(Exception):
    """The trace found inputs to pin, and must start again."""


class Specialiser:
    """The graph as a function of NumPy arrays."""

    def __init__(self, graph: Graph, pads: bool = False) -> None:
        self._graph, self._pads = graph, pads
        self._padding = None if pads else Specialiser(graph, pads=True)
        self._pinned: list[int] = []
        self._may_guess = True
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._program = functools.lru_cache(_MOST_PROGRAMS)(self._new_program)
        # The values that each set of types came with at first, or None once they have changed.
        self._first_values: dict[Hashable, tuple[Frozen, ...] | None] = {}

    def __call__(self, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The results share memory with nothing."""
        arrays, types = [], []
        for operand in operands:
            array = np.asarray(operand)
            if not array.dtype.isnative:
                array = array.astype(array.dtype.newbyteorder("="))
            arrays.append(array)
            types.append((array.shape, array.dtype))
        if self._padding is None or self._first_values.get(tuple(types), ()) is not None:
            return self._run(arrays, tuple(types))
        with contextlib.suppress(Exception):
            return self._padding._run(arrays, tuple(types))
        # Either the call is at fault and this raises, or some operation cannot work with padding.
        padding, self._padding = self._padding, None
        try:
            return self._run(arrays, tuple(types))
        except Exception:
            self._padding = padding
            raise

    def _run(self, arrays: list[np.ndarray], types: tuple[Type, ...]) -> list[np.ndarray]:
        values: tuple[Frozen, ...] = ()
        for position in self._pinned:
            values += (_freeze(arrays[position]),)
        try:
            while not (values and self._padding and self._have_changed(values, types)):
                run, is_probe = self._program(values, *types)
                results = run(arrays)
                if not is_probe:
                    if values and self._padding:
                        self._first_values[types] = values
                    return results
                values += (_freeze(*results),)
            self._first_values[types] = None
            return self(arrays)
        except _MorePinned:
            pass
        except WrongGuess:
            self._may_guess = False
        self._start_afresh()
        return self._run(arrays, types)

    def _have_changed(self, values: tuple[Frozen, ...], types: tuple[Type, ...]) -> bool:
        return values != (self._first_values.get(types) or values)[: len(values)]

    def _new_program(
        self, values: Sequence[Frozen], *types: Type
    ) -> tuple[Callable[[list[np.ndarray]], list[np.ndarray]], bool]:
        """A compiled program, and whether it is a probe.

        `values` are those of the pinned inputs, and then the answers of the probes so far.
        """
        thawed = map(_thaw, values)
        pinned = {position: next(thawed) for position in self._pinned}
        trace = Trace(thawed, self._may_guess, self._pads)

        def function(*operands: Array) -> list[Value]:
            inputs = [
                cast(pinned.get(position, x), variable.dtype) if is_numeric(variable) else x
                for position, (variable, x) in enumerate(
                    zip(self._graph.inputs, operands, strict=True)
                )
            ]
            results = self._trace(inputs, trace)
            if not self._pads:
                return results
            sizes = [xp.asarray(size, np.int64) for x in results for size in np.shape(x)]
            return [*map(padded, results), xp.stack([np.int64(0), *sizes])]

        shaped = [ShapedArray(shape, dtype) for shape, dtype in types]
        piece = Piece.trace("a PyTensor graph", function, shaped)
        run = piece.run.unchecked
        return (lambda arrays: _trimmed(*run(arrays))) if self._pads else run, trace.is_probe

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


def _trimmed(*results: np.ndarray) -> list[np.ndarray]:
    """The last of `results` has a 0, and then the size of each axis of the others."""
    sizes = iter(results[-1][1:].tolist())
    return [np.asarray(x[tuple(slice(next(sizes)) for _ in x.shape)]) for x in results[:-1]]


def _freeze(value: np.ndarray) -> Frozen:
    return value.tobytes(), value.dtype, value.shape


def _thaw(frozen: Frozen) -> np.ndarray:
    content, dtype, shape = frozen
    return np.frombuffer(content, dtype).reshape(shape)
