"""Writing a routine as a textbook does, with `for` loops over the entries of matrices.

An entry is a vector, whose lanes belong to different matrices of a stack. A routine copies those
into its scratch, side by side, and copies its results back. Sizes are arguments, so it is compiled
once. No lane's result depends on its neighbours, or on how many lanes there are.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

from ferrule.backends.cpu.library.small.numbers import Number, choose
from ferrule.backends.cpu.math.lanes import Lanes, where
from ferrule.backends.llvm import link
from ferrule.backends.llvm.builder import I32, I64, PTR, Function, Module, Type, Value, constant
from ferrule.backends.llvm.target import host, targeting

Index: TypeAlias = "Lanes | int"

_COPIED_TOGETHER = 4  # lanes


class Variable:
    def __init__(self, start: Lanes) -> None:
        self._model, self._place = start, start.function.alloca(start.type)
        self.value = start

    @property
    def value(self) -> Lanes:
        return self._model.wrap(self._model.function.load(self._place, self._model.type))

    @value.setter
    def value(self, new: Lanes) -> None:
        new.function.store(new.value, self._place)


class Line(NamedTuple):
    """A row or a column, whose entries lie `step` apart. Each is `parts` values of type `held`.

    If that is a scalar, every lane reads the same one.
    """

    routine: Routine
    start: Value
    step: Index
    held: Type
    parts: int

    def place(self, i: Index, part: int = 0) -> Value:
        f = self.routine.f
        at = self.routine.index(i) if self.step == 1 else self.routine.index(i) * self.step
        entry = f"[{self.parts} x {self.held}], {self.start}, {at.value}, i64 {part}"
        return f.emit(f"getelementptr {entry}", PTR)

    def get(self, i: Index) -> Number:
        f, lanes = self.routine.f, self.routine.type.lanes
        values = (f.load(self.place(i, part), self.held) for part in range(self.parts))
        return Number(*(Lanes(f, f.splat(value, lanes)) for value in values))

    def set(self, i: Index, x: Number | Lanes) -> None:
        parts = [*(x.parts if isinstance(x, Number) else [x]), self.routine.real(0)]
        for part in range(self.parts):
            self.routine.f.store(parts[part].value, self.place(i, part))


class Matrix(NamedTuple):
    top: Line
    down: Index
    height: Lanes
    width: Lanes

    def row(self, i: Index) -> Line:
        return self.top._replace(start=self.top._replace(step=self.down).place(i))

    def column(self, j: Index) -> Line:
        return self.top._replace(start=self.top.place(j), step=self.down)


class Stack(NamedTuple):
    """An operand or a result: where its first item is, and the bytes from one to the next."""

    start: Value
    stride: Value


class Routine:
    """A function being written, with the arguments that a `LibraryFunction` gets.

    It takes `items` matrices at a time: one for each lane of `type`, or else just one.
    """

    def __init__(self, type: Type, parts: int, items: int, stacks: int, sizes: int) -> None:
        words = sizes + (1 + stacks if items > 1 else 0)
        f = Module().function("run", "i32", [PTR] * (stacks + 1) + [I64] * words, internal=False)
        self.f, self.type, self.parts, self.items = f, type, parts, items
        self._scratch, *numbers = f.parameters[stacks:]
        self._count, *strides = numbers[sizes:] or [constant(n, I64) for n in [1] + [0] * stacks]
        self.sizes = [Lanes(f, size) for size in numbers[:sizes]]
        self.stacks = list(map(Stack, f.parameters[:stacks], strides))

    def loaded(self, **imports: int) -> Callable[[], link.Library]:
        """It is kept for the whole process, so it is for this machine, whatever the target."""
        self.f.ret(constant(0, I32))
        with targeting(host()):
            return link.load_later(self.f.module.text(), imports, ["run"])

    def index(self, i: Index) -> Lanes:
        return i if isinstance(i, Lanes) else Lanes(self.f, constant(i, I64))

    def real(self, number: float) -> Lanes:
        return Lanes(self.f, constant(number, self.type))

    def range(self, start: Index, stop: Index, step: int = 1) -> Iterator[Lanes]:
        """A `for` statement over this writes a loop."""
        with self.f.count(self.index(start).value, self.index(stop).value, step) as counter:
            yield Lanes(self.f, counter)

    def when_any(self, mask: Lanes, rare: bool = False) -> contextlib.AbstractContextManager[None]:
        return self.f.when(self.f.any_lane(mask.value), rare)

    # Matrices

    def matrix(self, height: Index, width: Index, parts: int | None = None) -> Matrix:
        """The next piece of the scratch."""
        height, width = self.index(height), self.index(width)
        top = Line(self, self._scratch, 1, self.type, parts or self.parts)
        self._scratch = top.place(height * width)
        return Matrix(top, width, height, width)

    def identity(self, height: Lanes, width: Lanes) -> Matrix:
        a = self.matrix(height, width)
        for i in self.range(0, height):
            row = a.row(i)
            for j in self.range(0, width):
                row.set(j, where(i.equals(j), self.real(1), 0))
        return a

    def read(self, stack: Stack, height: Index, width: Index, parts: int | None = None) -> Matrix:
        a = self.matrix(height, width, parts)
        self._copy("interleave", stack, a)
        return a

    def write(
        self, stack: Stack, a: Matrix, factor: Lanes | None = None, zero: float = -0.0
    ) -> None:
        """It writes `a * factor + zero`, so a positive `zero` leaves no negative ones."""
        self._copy("deinterleave", stack, a, factor or self.real(1), self.real(zero))

    def item(self, stack: Stack, lane: Lanes) -> Value:
        return _item(stack, lane, self._count)

    def _copy(self, name: str, stack: Stack, a: Matrix, *factor: Lanes) -> None:
        numbers = a.height * a.width * a.top.parts
        arguments = [*stack, self._count, a.top.start, numbers.value, *(x.value for x in factor)]
        if name not in self.f.module.functions:
            types = [x.type for x in arguments]
            _write_copy(self.f.module.function(name, "void", types), self.type)
        self.f.call(name, None, *arguments)

    # Steps that several routines share

    def largest(self, line: Line, start: Index, stop: Index) -> Lanes:
        """The largest magnitude of any part, or NaN if there is one, whose bits are larger."""
        bits = Variable(self.real(0).as_bits())
        for i in self.range(start, stop):
            for part in line.get(i).parts:
                bits.value = bits.value.intrinsic("smax", abs(part).as_bits())
        return bits.value.as_float()

    def scale(self, line: Line, start: Index, stop: Index, factor: Lanes) -> None:
        for i in self.range(start, stop):
            line.set(i, line.get(i) * factor)

    def keep_triangle(self, a: Matrix, lower: bool, factor: Lanes) -> None:
        for i in self.range(0, a.height):
            row = a.row(i)
            for j in self.range(0, a.width):
                row.set(j, choose(j <= i if lower else j >= i, row.get(j) * factor, 0))

    def exchange_rows(self, a: Matrix, i: Lanes, j: Lanes, lane: Lanes) -> None:
        """In one lane, or in all if they belong to one matrix."""
        with self.when_any(i.differs(j)):
            numbers = self.lane_numbers()
            moves = numbers.equals(self.spread(lane)) if self.items > 1 else lane.equals(lane)
            first, second = a.row(i), a.row(j)
            for column in self.range(0, a.width):
                x, y = first.get(column), second.get(column)
                first.set(column, choose(moves, y, x))
                second.set(column, choose(moves, x, y))

    def lane_numbers(self) -> Lanes:
        return Lanes(self.f, constant(range(self.type.lanes), self.real(0).as_bits().type))

    def spread(self, i: Lanes) -> Lanes:
        """An index in every lane, as wide as a number."""
        narrow = i.cast("trunc", f"i{self.type.bits}")
        return i.wrap(self.f.splat(narrow.value, self.type.lanes))


def _item(stack: Stack, lane: Lanes, count: Value) -> Value:
    """Lanes past the end of the stack repeat its last matrix, and so need no masks."""
    number = lane.intrinsic("smin", lane.wrap(count) - 1)
    return lane.function.offset(stack.start, "i8", (number * lane.wrap(stack.stride)).value)


def _write_copy(f: Function, type: Type) -> None:
    """From a stack into the lanes of the scratch; or, given a factor and an addend, back."""
    start, stride, count, scratch, numbers, *factor = f.parameters
    scalar, piece = type.scalar, Type(type.scalar, min(type.lanes, _COPIED_TOGETHER))
    if factor:
        factors, addend = f.alloca(type), f.shuffle(factor[1], None, range(piece.lanes))
        f.store(factor[0], factors)
    with f.count(0, type.lanes, piece.lanes) as first:
        items = [
            _item(Stack(start, stride), Lanes(f, first) + n, count) for n in range(piece.lanes)
        ]
        lanes = f.offset(scratch, scalar, first)
        times = f.load(f.offset(factors, scalar, first), piece) if factor else None
        with f.count(0, numbers) as n:
            place = f.offset(lanes, scalar, (Lanes(f, n) * type.lanes).value)
            if times:
                vector = f.intrinsic("fmuladd", f.load(place, piece), times, addend)
                for lane, item in enumerate(items):
                    f.store(f.extract(vector, lane), f.offset(item, scalar, n))
            else:
                vector = Value("poison", piece)
                for lane, item in enumerate(items):
                    vector = f.insert(vector, f.load(f.offset(item, scalar, n), Type(scalar)), lane)
                f.store(vector, place)
