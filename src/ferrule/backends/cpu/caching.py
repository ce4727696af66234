"""What the loop passes made of a program, kept on disk so that another process can skip them.

The key is the simplified program, since simplifying runs users' lowerings, which may do anything.
What the passes only hand on (lines, callbacks, addresses, large constants) is numbered, and stands
as its number in the key and in the entry. A hit takes those from the program at hand, so it calls
this process's functions and names today's lines. A program with anything else in it is not kept.
"""

from __future__ import annotations

import dataclasses
import hashlib
import io
import marshal
import pickle
import sys
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from ferrule.backends.cpu.emit.routine import Emitted
from ferrule.backends.cpu.ir.buffers import Buffer, is_small
from ferrule.backends.cpu.ir.statements import Check, NativeCall
from ferrule.backends.cpu.lowering.tensors import index_facts
from ferrule.backends.cpu.passes.memory import MemoryPlan
from ferrule.backends.llvm.target import target
from ferrule.core.dims import Dim, Factor
from ferrule.core.primitive import Builtin, Primitive
from ferrule.core.program import Atom, Constant, Equation, Program
from ferrule.core.source import Source
from ferrule.core.types import ShapedArray
from ferrule.primitives.native import LibraryFunction, NativeFunction, Pointer
from ferrule.primitives.value_checks import check_bounds_p
from ferrule.system import disk_cache
from ferrule.system.sources import source_stamp

# The compiler's own package, and those below it.
_LAYERS = ("backends", "control", "transforms", "primitives", "core", "system")
_PLAIN = frozenset([int, bool, float, complex, str, type(None)])


class Compilation(NamedTuple):
    emitted: Emitted
    plan: MemoryPlan


def cached(program: Program, compile: Callable[[Program], Compilation]) -> Compilation:
    """`compile(program)`. From the disk, it has only what is needed to run the code."""
    if not (source := source_stamp(*_LAYERS)):
        return compile(program)
    key = _Key(program)
    if not key.is_complete:
        return compile(program)
    fresh: list[Compilation] = []

    def make() -> bytes:
        fresh.append(compile(program))
        return _stored(fresh[0], key)

    processor, *figures = target()
    machine = *processor[:2], sorted(processor.features), figures
    versions = f"{source} {sys.version} {np.__version__}"
    entry = disk_cache.cached(f"{versions} {machine} {key.digest}", make)
    return fresh[0] if fresh else _restored(entry, key)


class _Key:
    """A digest of all that decides the code, and the numbered objects that do not."""

    def __init__(self, program: Program) -> None:
        self.objects: list[Any] = []
        self.numbers: dict[int, int] = {}  # by id
        self.addresses: dict[int, int] = {}  # their own numbers
        self.is_complete = True
        self._equal: dict[Hashable, int] = {}
        self._names: dict[Atom | Program, int] = {}
        self.digest = self._program(program)

    def _number(self, value: object, by_equality: bool = False) -> int:
        """A pass may take equal objects for one another, so those that are must share a number."""
        if (number := self.numbers.get(id(value))) is None:
            number = len(self.objects)
            number = self._equal.setdefault((type(value), value), number) if by_equality else number
            self.numbers[id(value)] = number
            self.objects.append(value)
        return number

    def _program(self, program: Program) -> int | str:
        """Each has a digest of its own, since programs may nest more deeply than `marshal` can."""
        if program in self._names:
            return self._names[program]
        self._names[program] = len(self._names)
        inputs, equations = self._atoms(program.inputs), map(self._equation, program.equations)
        form = inputs, list(equations), self._atoms(program.outputs)
        # Later formats of `marshal` also record which objects are shared.
        return hashlib.sha256(marshal.dumps(form, 2)).hexdigest()

    def _equation(self, equation: Equation) -> object:
        primitive, params = equation.primitive, equation.params
        form: list[object] = [
            *(f"{primitive.name}", type(primitive).__name__, bool(equation.effects)),
            *("impl" in primitive.rules, self._number(primitive), self._number(params)),
            self._number(equation.source, by_equality=True),
            *(self._atoms(equation.inputs), self._atoms(equation.outputs)),
        ]
        if isinstance(primitive, Builtin):  # any other is a call of its impl, whatever its params
            for name, value in params.items():
                is_error = primitive is check_bounds_p and name == "axis" and callable(value)
                form += name, [self._number(value, True)] if is_error else self._value(value)
        return form

    def _atoms(self, atoms: tuple[Atom, ...]) -> list[object]:
        """A number for each that has been met, and otherwise what it is."""
        names, forms = self._names, list[object]()
        for atom in atoms:
            if (name := names.get(atom)) is not None:
                forms.append(name)
                continue
            names[atom] = len(names)
            form = self._value(atom.type.shape), atom.type.dtype.char
            forms.append((form, self._constant(atom)) if isinstance(atom, Constant) else form)
        return forms

    def _constant(self, constant: Constant) -> object:
        values = constant.array.values
        if values.size and not any(values.strides):
            return values.flat[0].tobytes()
        return self._number(values), values.tobytes() if is_small(values) else index_facts(values)

    def _value(self, value: Any) -> object:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if kind is Pointer:
            return "Pointer", self._number(value), self._address(value.address)
        if isinstance(value, (tuple, list)):
            return kind.__name__, *map(self._value, value)
        if isinstance(value, Program):
            return "Program", self._program(value)
        if isinstance(value, (np.dtype, np.number, np.bool_)):
            return kind.__name__, value.str if isinstance(value, np.dtype) else value.tobytes()
        if kind is ShapedArray or kind is Dim:
            return kind.__name__, self._value(
                value.terms if kind is Dim else (value.shape, value.dtype)
            )
        if kind is Factor:
            return "Factor", self._value([*vars(value).values()])
        if kind is LibraryFunction:  # whose address may not be known yet
            return kind.__name__, self._number(value), value.name, value.work, value.lanes
        if isinstance(value, NativeFunction):
            facts = [
                x for name, x in vars(value).items() if name not in ("address", "error", "owner")
            ]
            numbers = self._number(value), self._address(value.address)
            return kind.__name__, numbers, self._value(facts)
        self.is_complete = False
        return None

    def _address(self, address: int) -> int:
        return self.addresses.setdefault(address, len(self.addresses))


class _Writer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, key: _Key) -> None:
        super().__init__(file)
        self._key, self.is_complete = key, True

    def persistent_id(self, value: object) -> int | None:
        if (number := self._key.numbers.get(id(value))) is not None:
            return number
        is_large = isinstance(value, np.ndarray) and not is_small(value)
        if is_large or isinstance(value, (Source, Primitive, NativeFunction, Pointer)):
            self.is_complete = False  # a pass has made it, from what the key may not cover
            return -1
        return None


def _stored(compilation: Compilation, key: _Key) -> bytes:
    """Empty if it holds anything of this process that `key` has no number for."""
    emitted, plan = compilation
    words = [
        word if isinstance(word, (Dim, LibraryFunction)) else key.addresses.get(word)
        for word in emitted.words
    ]
    if any(word is None for word in words):
        return b""
    if any(id(call.params) not in key.numbers for call in emitted.calls):
        return b""
    bare = dataclasses.replace(
        emitted,
        words={},
        fallible=list(map(_bare, emitted.fallible)),
        calls=list(map(dataclasses.replace, emitted.calls)),  # which drops cached properties
    )
    writer = _Writer(file := io.BytesIO(), key)
    writer.dump((bare, words, plan.shared_bytes, plan.thread_bytes))
    return file.getvalue() if writer.is_complete else b""


def _bare(statement: Check | NativeCall) -> Check | NativeCall:
    """With no more than it takes to report its failure, or to export its function."""
    if isinstance(statement, NativeCall):
        places: dict[str, Any] = dict.fromkeys(("counters", "operands", "results", "scratch"), ())
        return dataclasses.replace(statement, tiled=None, **places)
    nowhere = Buffer((), np.dtype(int))
    return dataclasses.replace(statement, extremes=(nowhere, nowhere), position=None)


class _Reader(pickle.Unpickler):
    """An entry is trusted as far as machine code is: `disk_cache` has checked owner and digest."""

    def __init__(self, entry: bytes, key: _Key) -> None:
        super().__init__(io.BytesIO(entry))
        self._key = key

    def persistent_load(self, number: int) -> object:
        return self._key.objects[number]


def _restored(entry: bytes, key: _Key) -> Compilation:
    emitted, words, shared_bytes, thread_bytes = _Reader(entry, key).load()
    addresses = list(key.addresses)
    for slot, word in enumerate(words):
        emitted.words[addresses[word] if isinstance(word, int) else word] = slot
    return Compilation(emitted, MemoryPlan({}, shared_bytes, thread_bytes))
