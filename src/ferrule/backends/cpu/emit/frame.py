"""One LLVM function under construction: where its buffers are, and its counters' values."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ferrule.backends.cpu.emit.polling import Poller
from ferrule.backends.cpu.ir import expressions as ex
from ferrule.backends.cpu.ir.buffers import Buffer
from ferrule.backends.cpu.ir.expressions import Expr
from ferrule.backends.cpu.ir.statements import Nest
from ferrule.backends.llvm.builder import I64, PTR, Function, Value, constant, scalar_type
from ferrule.core.dims import Dim, Size
from ferrule.primitives.native import LibraryFunction

# A function stands for its address, which is not known until it has been compiled.
Word: TypeAlias = "Size | LibraryFunction"


def stored_type(dtype: np.dtype[Any]) -> str:
    return "i8" if dtype.kind == "b" else scalar_type(dtype)


def record(f: Function, words: Sequence[Value]) -> Value:
    """A pointer to `words`, laid out eight bytes apart, for the call that comes next."""
    start = f.spare(len(words))
    for number, word in enumerate(words):
        f.store(word, f.offset(start, "i64", number))
    return start


class Tile(NamedTuple):
    start: Value
    stop: Value
    chunk_start: Value


class Frame:
    """`words` numbers the symbolic sizes and the addresses that Python is to put in `table`.

    `header` is the start of the arena, where a statement that fails leaves its details.
    Only the entry point `gives_status`.
    """

    def __init__(
        self,
        function: Function,
        table: Value,
        header: Value,
        words: dict[Word, int],
        gives_status: bool = False,
    ) -> None:
        self.function, self.table, self.header, self.words = function, table, header, words
        self.poller = Poller(function, header, gives_status)
        self.counters: dict[Expr, Value] = {}
        self.tile: Tile | None = None
        # The length of a tile, and about how many share the work of each statement.
        self.tile_size, self.tiles = 0, 1
        # About how often the code being emitted runs in one call, which says if speed matters.
        self.repeats = 1
        # With thousands of addresses in registers at once, LLVM would take quadratic time.
        self.is_crowded = False
        self._finders: dict[Buffer, Callable[[], Value]] = {}
        self._pointers: dict[Buffer, Value] = {}
        self._cells: dict[Buffer, Value] = {}

    @contextlib.contextmanager
    def repeated(self, times: int) -> Iterator[None]:
        outside, self.repeats = self.repeats, self.repeats * times
        yield
        self.repeats = outside

    @contextlib.contextmanager
    def with_halo(self, nest: Nest) -> Iterator[None]:
        """The tile, as `nest` sees it."""
        f, tile = self.function, self.tile
        if tile and nest.tiled and nest.halo:
            low, high = (constant(shift, I64) for shift in nest.halo)
            shift = f.select(f.compare("icmp eq", tile.start, tile.chunk_start), low, high)
            start = f.intrinsic("smax", f.binary("add", tile.start, shift), constant(0, I64))
            stop = f.binary("add", tile.stop, high)
            stop = f.intrinsic("smin", stop, self.size(nest.tiled.extent))
            self.tile = tile._replace(start=start, stop=stop)
        yield
        self.tile = tile

    def passed_to(self, callee: Function, buffers: Sequence[Buffer]) -> tuple[Frame, Value]:
        """A frame for `callee` that sees `buffers` and all else here, and its first argument."""
        sent = [self.table, self.header, *map(self.pointer, buffers), *self.counters.values()]
        sent += self.tile or ()
        received = (
            callee.load(callee.offset(callee.parameters[0], "i64", number), word.type)
            for number, word in enumerate(sent)
        )
        inner = Frame(callee, next(received), next(received), self.words)
        for buffer in buffers:
            inner.bind(buffer, next(received))
        inner.counters = {counter: next(received) for counter in self.counters}
        inner.tile = self.tile and Tile(*received)
        inner.tile_size, inner.tiles, inner.repeats = self.tile_size, self.tiles, self.repeats
        return inner, record(self.function, sent)

    def bind(self, buffer: Buffer, pointer: Value, movable: bool = False) -> None:
        """Say where `buffer` is. One that is `movable` may be bound again as the code runs."""
        if movable and buffer not in self._cells:
            self._cells[buffer] = self.function.alloca(PTR)
        if buffer in self._cells:
            self.function.do(f"store {self._volatile}{pointer}, {self._cells[buffer]}")
        else:
            self._pointers[buffer] = pointer

    def bind_lazily(self, buffer: Buffer, find: Callable[[], Value]) -> None:
        """`find` emits the code that gives its address: now, or in a crowded frame at each use."""
        if self.is_crowded:
            self._finders[buffer] = find
        else:
            self.bind(buffer, find())

    def pointer(self, buffer: Buffer) -> Value:
        if buffer in self._pointers:
            return self._pointers[buffer]
        if buffer in self._cells:
            return self.function.emit(f"load {self._volatile}ptr, {self._cells[buffer]}", PTR)
        return self._finders[buffer]()

    @property
    def _volatile(self) -> str:
        return "volatile " * self.is_crowded

    @contextlib.contextmanager
    def holding(self, buffers: Iterable[Buffer]) -> Iterator[None]:
        """Find their addresses once, ahead of the loops that use them."""
        found = [b for b in dict.fromkeys(buffers) if b not in self._pointers]
        self._pointers.update({buffer: self.pointer(buffer) for buffer in found})
        yield
        for buffer in found:
            del self._pointers[buffer]

    def range_of(self, counter: Expr, tiled: Expr | None) -> tuple[Value, Value]:
        whole = constant(0, I64), self.size(counter.extent)
        return self.tile[:2] if self.tile and counter is tiled else whole

    def most_trips(self, counter: Expr, tiled: Expr | None) -> Size:
        return self.tile_size if self.tile and counter is tiled else counter.extent

    def size(self, size: Size) -> Value:
        return self.from_table(size) if isinstance(size, Dim) else constant(size, I64)

    def from_table(self, word: Word) -> Value:
        """A number that is kept out of the code, which can then be reused with another."""
        slot = self.words.setdefault(word, len(self.words))
        return self.function.load(self.function.offset(self.table, "i64", slot), I64)

    def linear(self, terms: list[tuple[Value, Size]], offset: Size) -> Value:
        """`sum(value * coefficient) + offset`, for scalar values."""
        f = self.function
        total = None
        for value, coefficient in terms:
            term = value if coefficient == 1 else f.binary("mul", value, self.size(coefficient))
            total = term if total is None else f.binary("add", total, term)
        if total is None:
            return self.size(offset)
        return total if offset == 0 else f.binary("add", total, self.size(offset))

    def index(self, expr: Expr) -> Value:
        """An expression that is linear in the counters of enclosing loops."""
        parts, offset = ex.linear_parts(expr)
        return self.linear([(self.counters[c], scale) for c, scale in parts.items()], offset)
