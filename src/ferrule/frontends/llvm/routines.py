"""A whole routine, with arrays for its arguments, as a function of Ferrule's arrays."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ferrule import Array
from ferrule import numpy as xp
from ferrule.errors import located
from ferrule.extend import Dim, Size
from ferrule.frontends.llvm import integers as ints
from ferrule.frontends.llvm import ties
from ferrule.frontends.llvm.arithmetic import number
from ferrule.frontends.llvm.graph import (
    INDEX,
    WHERE,
    Node,
    Operation,
    Routine,
    Term,
    UnreadableError,
)
from ferrule.frontends.llvm.integers import Integer
from ferrule.frontends.llvm.memory import Place
from ferrule.frontends.llvm.reader import Reader, Source, Stopped
from ferrule.frontends.llvm.values import (
    HIDDEN_FLOAT,
    Block,
    Dtype,
    Pointer,
    Span,
    Value,
    error_if_unset,
)

__all__ = ["LARGEST_SYMBOLIC_SIZE", "Call", "Source", "Translation"]

# Up to this, a symbolic size and its near neighbours fit in an `int`.
LARGEST_SYMBOLIC_SIZE = 2**30
_SIZE = Operation(lambda size: xp.asarray(size, INDEX))


class Buffer(NamedTuple):
    pointer: Pointer
    dtype: Dtype


class Translation(NamedTuple):
    """`run` takes the operands of one item."""

    run: Callable[..., list[Array]]
    may_raise: bool


class Call:
    """Make the arguments, `run` the function, and `finish` with the buffers that are its results.

    Every array is flat, of floats or of signed integers.
    """

    def __init__(self, source: Source, stopped: Stopped) -> None:
        self._source, self._reader = source, Reader(source, stopped)
        self._m = self._reader.m
        self._inputs: list[Node] = []
        self._sizes: dict[str, Integer] = {}

    def size(self, size: Size) -> Integer:
        """A number, or an integer that stands for a named size."""
        if not isinstance(size, Dim):
            return size
        if str(size) not in self._sizes:
            node = Node(self._m.g.root, _SIZE, [size], INDEX)
            node.bounds, node.size = (0, LARGEST_SYMBOLIC_SIZE), size
            self._m.g.root.nodes.append(node)
            self._sizes[str(size)] = ints.Sum(((node, 1),))
        return self._sizes[str(size)]

    def buffer(self, name: str, dtype: Dtype, count: Size, role: str) -> Buffer:
        """An "operand", which is the next input of the routine; or a "result" or "scratch"."""
        m = self._m
        block = m.allocate(name, self.size(count) * dtype.itemsize, may_be_unset=False)
        block.is_result = role == "result"
        if role != "scratch":
            block.dtypes.add(dtype)
            last = ints.highest(m.g, block.size) - dtype.itemsize
            block.spans.add(Span(dtype, 0, last, dtype.itemsize))
        if role == "operand":
            self._inputs.append(node := Node(m.g.root, None, (), dtype, (count,)))
            m.put(Place(block, dtype, None), node)
        return Buffer(Pointer(block), dtype)

    def reference(self, value: Value, dtype: Dtype) -> Buffer:
        buffer = self.buffer("an argument", dtype, 1, "result")
        self.store(buffer, value)
        return buffer

    def load(self, buffer: Buffer) -> Value:
        return self._m.memory.load(_block(buffer), 0, buffer.dtype)

    def store(self, buffer: Buffer, value: Value) -> None:
        is_truth = isinstance(value, bool) or (isinstance(value, Node) and value.dtype.kind == "b")
        value = ints.from_truth(self._m.g, value) if is_truth else value
        self._m.memory.store(_block(buffer), 0, buffer.dtype, value)

    def run(self, symbol: str, arguments: Sequence[Value]) -> Value:
        function = self._source.module.function(symbol)
        if function is None:
            raise NotImplementedError(
                located(f'derivatives="source" needs the source of {symbol}, which is not given.')
            )
        given: list[Value] = [x.pointer if isinstance(x, Buffer) else x for x in arguments]
        for n, name in enumerate(function.parameters):
            if name in function.booleans:
                given[n] = ints.against_zero(self._m.g, "ne", given[n], 8)
        self._last = (next(iter(function.blocks.values()))[-1],)
        with self._locating():
            return self._reader.call(symbol, given)

    def require_success(self, status: Value, bits: int, error: Callable[[int], Exception]) -> None:
        """The routine raises `error(status)` unless that is 0."""
        with self._locating():
            g, status = self._m.g, ints.signed(self._m.g, number(status), bits)
            is_zero = ints.against_zero(g, "eq", status)
            code = (ints.unsigned(g, status, 32) or 0) + 1
            self._m.require(is_zero, lambda code: error(ints.wrapped(code - 1, 32) or -1), code)

    def finish(self, results: Sequence[Buffer]) -> Translation:
        with self._locating():
            routine = Routine(self._m.g, self._inputs, list(map(self._final, results)))
        return Translation(ties.with_known_derivatives(routine), routine.may_raise)

    def _final(self, buffer: Buffer) -> Term:
        m, block, dtype = self._m, _block(buffer), buffer.dtype
        if any(slot.dtype != dtype for slot in m.memory.of(block).slots.values()):
            raise UnreadableError(HIDDEN_FLOAT)
        for slot in m.memory.of(block).slots.values():
            if error := error_if_unset(slot.value):
                raise error()
        m.memory.flush(block, dtype)
        array, passed = m.memory.array(block, dtype), m.get(m.passed)
        if dtype.kind == "f" and isinstance(tied := m.get(m.ties), Node):
            array = m.g.apply(ties.TIED, dtype, array, tied, *self._inputs, shape=array.shape)
        if passed is True:
            return array
        return m.g.apply(WHERE, dtype, passed, array, dtype.type(0), shape=array.shape)

    @contextlib.contextmanager
    def _locating(self) -> Iterator[None]:
        try:
            yield
        except UnreadableError as error:
            where = self._source.describe(error.site or self._last)
            raise NotImplementedError(located(f"{where}: {error}.")) from None


def _block(buffer: Buffer) -> Block:
    assert buffer.pointer.block is not None
    return buffer.pointer.block
