"""Writes LLVM IR as text.

Building an object for each instruction, as `llvmlite.ir` does, takes longer than LLVM takes to
compile the result. Here an instruction is a line in a list, and LLVM's verifier is the only check.
"""

from __future__ import annotations

import functools
import re
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ferrule.backends.llvm.target import target

BITS = {
    "i1": 1,
    "i8": 8,
    "i16": 16,
    "i32": 32,
    "i64": 64,
    "half": 16,
    "float": 32,
    "double": 64,
    "ptr": 64,
}
_FLOAT_DTYPES = {"half": np.float16, "float": np.float32, "double": np.float64}
_FLOAT_SCALARS = {2: "half", 4: "float", 8: "double"}
_TERMINATORS = ("br ", "ret ", "switch ", "unreachable")
_RARELY_TAKEN = ', !prof !{!"branch_weights", i32 1, i32 2000}'
_DECLARED_NAME = re.compile(r"(?:declare [^@]*)?@([\w.$]+)")

# Without the widths, LLVM splits 512-bit vectors in two on most processors that have them.
_ATTRIBUTES = 'nounwind "prefer-vector-width"="512" "min-legal-vector-width"="512"'


class Type(NamedTuple):
    """A scalar, or a vector of `lanes` of them."""

    scalar: str
    lanes: int = 1

    def __str__(self) -> str:
        return self.scalar if self.lanes == 1 else f"<{self.lanes} x {self.scalar}>"

    @property
    def bits(self) -> int:
        """The width of one lane."""
        return BITS[self.scalar]

    @property
    def suffix(self) -> str:
        """How the name of an intrinsic spells this type: `f64`, `v8i32`."""
        kind = "f" if self.scalar in _FLOAT_DTYPES else "i"
        element = "p0" if self.scalar == "ptr" else f"{kind}{self.bits}"
        return element if self.lanes == 1 else f"v{self.lanes}{element}"


class Value(NamedTuple):
    """A register or a constant."""

    text: str
    type: Type

    def __str__(self) -> str:
        scalar, lanes = self.type  # as in `Type`, since this is the builder's most frequent call
        return f"{scalar} {self.text}" if lanes == 1 else f"<{lanes} x {scalar}> {self.text}"


I1, I8, I32, I64, PTR = Type("i1"), Type("i8"), Type("i32"), Type("i64"), Type("ptr")
_NOTHING = Value("", Type("void"))


def scalar_type(dtype: DTypeLike) -> str:
    """The type that holds `dtype` in a register. NumPy stores a bool as `i8`, not as this `i1`."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return "i1"
    if dtype.kind in "iu":
        return f"i{8 * dtype.itemsize}"
    if dtype.kind == "f" and dtype.itemsize in _FLOAT_SCALARS:
        return _FLOAT_SCALARS[dtype.itemsize]
    raise TypeError(f"{dtype} has no LLVM scalar type")


def constant(value: Any, type: Type) -> Value:
    """One number for all lanes, or a sequence with one number for each."""
    if isinstance(value, (int, float)) or not (isinstance(value, (list, range)) or np.ndim(value)):
        literal = _literal(value, type.scalar)
        return Value(literal if type.lanes == 1 else f"splat ({type.scalar} {literal})", type)
    if len(value) != type.lanes:
        raise ValueError(f"{len(value)} numbers cannot fill a {type}")
    if type.lanes == 1:
        return constant(value[0], type)
    scalar = type.scalar
    return Value(f"<{', '.join([f'{scalar} {_literal(x, scalar)}' for x in value])}>", type)


def constant_number(value: Value) -> int | float | None:
    """The number in every lane of a uniform constant (signed, if an integer), or else None."""
    literal = value.text
    if literal.startswith("splat"):
        literal = literal[literal.rindex(" ") + 1 : -1]
    if literal.startswith("0xH"):
        return struct.unpack(">e", bytes.fromhex(literal[3:]))[0]
    if literal.startswith("0x"):
        return struct.unpack(">d", bytes.fromhex(literal[2:]))[0]
    if literal.lstrip("-").isdigit():
        return int(literal)
    return {"true": 1, "false": 0}.get(literal)


def in_powers_of_two(lanes: int) -> list[tuple[int, int]]:
    """The start and length of vectors that make up so many lanes. LLVM pads any other vector."""
    lengths = [1 << bit for bit in reversed(range(lanes.bit_length())) if lanes >> bit & 1]
    return [(sum(lengths[:n]), length) for n, length in enumerate(lengths)]


def _literal(number: Any, scalar: str) -> str:
    if scalar in ("i32", "i64") and isinstance(number, int) and -(2**31) <= number < 2**31:
        return f"{number:d}"
    if scalar == "float" and isinstance(number, float) and abs(number) < 1e38:
        return "0x" + struct.pack(">d", *struct.unpack("f", struct.pack("f", number))).hex()
    if scalar == "i1":
        return "true" if number else "false"
    if scalar == "ptr":
        return f"inttoptr (i64 {int(number)} to ptr)" if number else "null"
    if scalar not in _FLOAT_DTYPES:
        half_range = 1 << (BITS[scalar] - 1)
        return str((int(number) + half_range) % (2 * half_range) - half_range)
    if scalar != "double":
        with np.errstate(over="ignore"):
            number = _FLOAT_DTYPES[scalar](number)
    if scalar == "half":
        return f"0xH{int(number.view(np.uint16)):04X}"
    # LLVM spells a float as the bits of the double that equals it.
    return "0x" + struct.pack(">d", float(number)).hex()


def _index(value: Value | int) -> Value:
    return value if isinstance(value, Value) else constant(value, I64)


@functools.lru_cache(maxsize=256)
def _shuffle_mask(numbers: tuple[int, ...]) -> Value:
    return constant(list(numbers) if any(numbers) else 0, Type("i32", len(numbers)))


@functools.cache
def _alignment(type: Type) -> int:
    return max(1, type.bits // 8)


class Module:
    """Functions and declarations that are compiled together."""

    def __init__(self) -> None:
        self.functions: dict[str, Function] = {}
        self._declarations: dict[str, str] = {}
        self._finished: dict[str, Function] = {}

    def function(
        self,
        name: str,
        result: str,
        parameters: Sequence[Type],
        internal: bool = True,
        attributes: str = "",
    ) -> Function:
        """Begin a function. Only those that are not `internal` can be exported."""
        if name in self.functions:
            raise ValueError(f"the module already has a function named {name}")
        self.functions[name] = Function(self, name, result, parameters, internal, attributes)
        return self.functions[name]

    def declare(self, line: str) -> None:
        """Add a top-level line, unless the name that it introduces is already taken."""
        named = _DECLARED_NAME.match(line)
        self._declarations.setdefault(named[1] if named else line, line)

    def has(self, name: str) -> bool:
        return name in self._declarations

    def merged(self, function: Function) -> Function:
        """A finished function; or, in its place, an earlier one given to this that is the same."""
        same = self._finished.setdefault(function.text().replace(function.name, "", 1), function)
        if same is not function:
            del self.functions[function.name]
        return same

    def text(self, only: Sequence[Function] | None = None) -> str:
        """With `only`, those functions, as one of several modules that are linked together.

        Each of them has its own copy of any internal variable.
        """
        parts = [line for name, line in self._declarations.items() if name not in self.functions]
        if only is None:
            parts += [function.text() for function in self.functions.values()]
        else:
            own = set(only)
            parts += [f"declare {f.signature}" for f in self.functions.values() if f not in own]
            parts += [f.text(exported=True) for f in self.functions.values() if f in own]
        parts.append(f"attributes #0 = {{ {_ATTRIBUTES} }}\n")
        return "\n".join(parts)


class Function:
    """A function being written. Instructions go at the end of the block named `label`."""

    def __init__(
        self,
        module: Module,
        name: str,
        result: str,
        parameters: Sequence[Type],
        internal: bool,
        attributes: str,
    ) -> None:
        self.module = module
        self.name = name
        self.parameters = [Value(f"%p{i}", type) for i, type in enumerate(parameters)]
        self.label = "entry"
        self.signature = f"{result} @{name}({', '.join(map(str, self.parameters))})"
        self.attributes, self._internal = attributes, internal
        self._last_resort = "ret void" if result == "void" else "unreachable"
        self._allocas: list[str] = []
        self._spare_words = 0
        self._lines: list[str] = []
        self._names = 0

    @property
    def length(self) -> int:
        return len(self._lines)

    def text(self, exported: bool = False) -> str:
        linkage = "internal " if self._internal and not exported else ""
        header = f"define {linkage}{self.signature} {self.attributes} #0 {{"
        ending = [] if self._block_has_ended() else [self._last_resort]
        spare = [f"%spare = alloca [{self._spare_words} x i64]"] if self._spare_words else []
        lines = [header, "entry:", *spare, *self._allocas, *self._lines, *ending, "}"]
        return "\n".join(lines)

    def lacks_return(self) -> bool:
        """Whether it must return a value, and yet may run to its end without doing so."""
        if self._last_resort != "unreachable" or self._block_has_ended():
            return False
        jump = re.compile(rf"label %{re.escape(self.label)}\b")
        return self.label == "entry" or any(map(jump.search, self._lines))

    # Instructions

    def emit(self, instruction: str, type: Type) -> Value:
        """Append an instruction, and name its result."""
        name = self._new_register()
        self._lines.append(f"{name} = {instruction}")
        return Value(name, type)

    def do(self, instruction: str) -> None:
        """Append an instruction that has no result."""
        self._lines.append(instruction)

    def binary(self, op: str, a: Value, b: Value) -> Value:
        return self.emit(f"{op} {a}, {b.text}", a.type)

    def compare(self, predicate: str, a: Value, b: Value) -> Value:
        return self.emit(f"{predicate} {a}, {b.text}", Type("i1", a.type.lanes))

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        return self.emit(f"select {condition}, {a}, {b}", a.type)

    def cast(self, op: str, value: Value, scalar: str) -> Value:
        """Convert each lane to `scalar`, if it is not one already."""
        if value.type.scalar == scalar:
            return value
        type = Type(scalar, value.type.lanes)
        return self.emit(f"{op} {value} to {type}", type)

    def call(self, name: str | Value, result: Type | None, *arguments: Value) -> Value:
        """Call a function by name, declaring it if need be, or through a pointer."""
        if isinstance(name, Value):
            callee = name.text
        else:
            callee = f"@{name}"
            if not self.module.has(name):
                types = ", ".join(str(argument.type) for argument in arguments)
                self.module.declare(f"declare {result or 'void'} {callee}({types})")
        instruction = f"call {result or 'void'} {callee}({', '.join(map(str, arguments))})"
        if result is not None:
            return self.emit(instruction, result)
        self.do(instruction)
        return _NOTHING

    def as_argument(self, value: Value, dtype: np.dtype[Any]) -> Value:
        """For a C function that takes a `dtype`. If that is narrow, `value` is widened to i32."""
        if dtype.itemsize >= 4 or not target().processor.packs_arguments:
            return value
        narrow = self.cast("trunc", value, f"i{8 * dtype.itemsize}")
        return Value(f"{'signext' if dtype.kind == 'i' else 'zeroext'} {narrow.text}", narrow.type)

    def intrinsic(self, name: str, first: Value, *rest: Value) -> Value:
        """Call `llvm.<name>`, whose result has the type of its first argument."""
        return self.call(f"llvm.{name}.{first.type.suffix}", first.type, first, *rest)

    # Vectors

    def splat(self, value: Value, lanes: int) -> Value:
        """Repeat a scalar in every lane."""
        if value.type.lanes == lanes:
            return value
        type = Type(value.type.scalar, lanes)
        if not value.text.startswith("%"):
            return Value(f"splat ({value})", type)
        first = self.emit(f"insertelement {type} poison, {value}, i32 0", type)
        return self.shuffle(first, None, [0] * lanes)

    def shuffle(self, a: Value, b: Value | None, lane_numbers: Iterable[int]) -> Value:
        """Pick lanes from those of `a` followed by those of `b`. One lane is a scalar."""
        numbers = list(lane_numbers)
        type = Type(a.type.scalar, len(numbers))
        if type.lanes == 1:
            source, lane = divmod(numbers[0], a.type.lanes)
            return self.extract(b if source and b else a, lane)
        if a.type.lanes == 1:
            pair = self.splat(a, 2)
            return self.shuffle(self.insert(pair, b, 1) if b else pair, None, numbers)
        mask = _shuffle_mask(tuple(numbers))
        return self.emit(f"shufflevector {a}, {b or Value('poison', a.type)}, {mask}", type)

    def transposed(self, rows: Sequence[Value]) -> list[Value]:
        """Each round exchanges the off-diagonal corners of squares twice as large as before."""
        side, rows, corner = len(rows), list(rows), 1
        while corner < side:
            upper = [side + n - corner if n & corner else n for n in range(side)]
            lower = [side + n if n & corner else n + corner for n in range(side)]
            for first in (n for n in range(side) if not n & corner):
                a, b = rows[first], rows[first + corner]
                rows[first], rows[first + corner] = (
                    self.shuffle(a, b, upper),
                    self.shuffle(a, b, lower),
                )
            corner *= 2
        return rows

    def extract(self, vector: Value, lane: Value | int) -> Value:
        if vector.type.lanes == 1:
            return vector
        return self.emit(f"extractelement {vector}, {_index(lane)}", Type(vector.type.scalar))

    def insert(self, vector: Value, element: Value, lane: Value | int) -> Value:
        if vector.type.lanes == 1:
            return element
        return self.emit(f"insertelement {vector}, {element}, {_index(lane)}", vector.type)

    def any_lane(self, mask: Value) -> Value:
        if mask.type.lanes == 1:
            return mask
        return self.call(f"llvm.vector.reduce.or.{mask.type.suffix}", I1, mask)

    # Memory

    def alloca(self, type: Type, count: int = 1) -> Value:
        """Stack space. It is reserved in the entry block, where LLVM can turn it into registers."""
        name = self._new_register()
        self._allocas.append(f"{name} = alloca {type if count == 1 else f'[{count} x {type}]'}")
        return Value(name, PTR)

    def spare(self, words: int) -> Value:
        """Stack space that every use shares, so that a long function needs no large frame."""
        self._spare_words = max(self._spare_words, words, 1)
        return Value("%spare", PTR)

    def load(self, pointer: Value, type: Type) -> Value:
        return self.emit(f"load {type}, {pointer}, align {_alignment(type)}", type)

    def store(self, value: Value, pointer: Value) -> None:
        self.do(f"store {value}, {pointer}, align {_alignment(value.type)}")

    def offset(self, pointer: Value, scalar: str, index: Value | int) -> Value:
        """The address `index` scalars past `pointer`. A vector of indices gives one of pointers."""
        index = _index(index)
        type = Type("ptr", max(pointer.type.lanes, index.type.lanes))
        return self.emit(f"getelementptr {scalar}, {pointer}, {index}", type)

    # Control flow. Labels are written without their `%`.

    def new_label(self) -> str:
        self._names += 1
        return f"b{self._names}"

    def start(self, label: str) -> None:
        """Begin a block. The one before falls through to it, unless it has ended."""
        if not self._block_has_ended():
            self.jump(label)
        self._lines.append(f"{label}:")
        self.label = label

    def jump(self, label: str) -> None:
        self.do(f"br label %{label}")

    def branch(self, condition: Value, on_true: str, on_false: str, rare: bool = False) -> None:
        weights = _RARELY_TAKEN if rare else ""
        self.do(f"br {condition}, label %{on_true}, label %{on_false}{weights}")

    def ret(self, value: Value | None = None) -> None:
        self.do(f"ret {value or 'void'}")

    def phi(self, incoming: dict[str, Value]) -> Value:
        """The value that belongs to the block from which control arrived."""
        type = next(iter(incoming.values())).type
        pairs = ", ".join(f"[{value.text}, %{label}]" for label, value in incoming.items())
        return self.emit(f"phi {type} {pairs}", type)

    @contextmanager
    def when(self, condition: Value, rare: bool = False) -> Iterator[None]:
        """Run the body only if `condition` holds."""
        body, after = self.new_label(), self.new_label()
        self.branch(condition, body, after, rare)
        self.start(body)
        yield
        self.start(after)

    @contextmanager
    def count(
        self, start: Value | int, stop: Value | int, step: Value | int = 1
    ) -> Iterator[Value]:
        """Run the body for each i64 in `range(start, stop, step)`.

        A step that is not a constant must be positive.
        """
        start, stop, step = _index(start), _index(stop), _index(step)
        before_stop = "icmp sgt" if step.text.startswith("-") else "icmp slt"
        body, latch, after = self.new_label(), self.new_label(), self.new_label()
        following = Value(self._new_register(), I64)
        incoming = {self.label: start, latch: following}
        self.branch(self.compare(before_stop, start, stop), body, after)
        self.start(body)
        index = self.phi(incoming)
        yield index
        self.start(latch)
        self.do(f"{following.text} = add nsw {index}, {step.text}")
        self.branch(self.compare(before_stop, following, stop), body, after)
        self.start(after)

    @contextmanager
    def loop(self) -> Iterator[str]:
        """Repeat the body until it jumps to the label that this yields."""
        body, after = self.new_label(), self.new_label()
        self.start(body)
        yield after
        if not self._block_has_ended():
            self.jump(body)
        self.start(after)

    def leave_if(self, condition: Value, label: str) -> None:
        """Jump to `label` if `condition` holds, and otherwise carry on."""
        onward = self.new_label()
        self.branch(condition, label, onward)
        self.start(onward)

    def _new_register(self) -> str:
        self._names += 1
        return f"%v{self._names}"

    def _block_has_ended(self) -> bool:
        return bool(self._lines) and self._lines[-1].startswith(_TERMINATORS)
