"""What registers and memory hold besides numbers, and how any value splits into numbers.

A float is a NumPy scalar or a node. Where two paths meet, only numbers and arrays can pass, so a
value is taken apart into `leaves`, and put together again by `assembled`.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ferrule.extend import Size
from ferrule.frontends.llvm.graph import NeedsValuesError, Node, Scope, Term, UnreadableError
from ferrule.frontends.llvm.integers import Integer, Sum, Truth

Value: TypeAlias = Any
Dtype: TypeAlias = np.dtype[Any]


class Slot(NamedTuple):
    """A scalar in memory."""

    dtype: Dtype
    value: Value


class Contents(NamedTuple):
    """What a block holds: scalars at offsets in bytes, over an array for each dtype, over zeros.

    No two slots overlap. Neither dict is ever changed.
    """

    slots: Mapping[Integer, Slot]
    arrays: Mapping[Dtype, Term]


EMPTY = Contents({}, {})


class Span(NamedTuple):
    """Numbers of one dtype, at offsets from `low` to `high` that are `stride` apart."""

    dtype: Dtype
    low: int
    high: int
    stride: int


@dataclass(eq=False)
class Block:
    """An array or a variable of `size` bytes, which is `capacity` as the length of an array.

    A global has `initial` contents, and any other block is born in a `scope`. A global that some
    routine changes has `stale`, a block whose bytes are 1 until this call writes them.
    """

    name: str
    size: Integer = 0
    capacity: Size = 0
    scope: Scope | None = None
    initial: Contents | None = None
    function: str | None = None
    stale: Block | None = None
    is_read_only: bool = False
    is_on_heap: bool = False
    is_result: bool = False
    may_be_unset: bool = False
    # The dtypes that it is declared or used with, and where in its arrays each of those lies.
    dtypes: set[Dtype] = field(default_factory=set)
    spans: set[Span] = field(default_factory=set)
    points: dict[int, Dtype] = field(default_factory=dict)
    # Of a struct of several types: where its members of one dtype follow each other.
    runs: list[Span] = field(default_factory=list)
    number: int = field(default_factory=itertools.count().__next__)


class Pointer(NamedTuple):
    """An offset into a block. A null pointer has none."""

    block: Block | None
    offset: Integer = 0


NULL = Pointer(None)


class Choice(NamedTuple):
    """A pointer into one of several blocks. Exactly one of the tests is true."""

    options: tuple[tuple[Truth, Pointer], ...]


def options_of(pointer: Pointer | Choice) -> tuple[tuple[Truth, Pointer], ...]:
    return pointer.options if isinstance(pointer, Choice) else ((True, pointer),)


def moved(pointer: Pointer | Choice, offset: Integer) -> Pointer | Choice:
    if isinstance(pointer, Pointer):
        return Pointer(pointer.block, pointer.offset + offset)
    return Choice(tuple((test, Pointer(x.block, x.offset + offset)) for test, x in pointer.options))


class Aggregate(dict[int, Value]):
    """The scalars of a struct, an array or a vector, by their offsets."""


class Bytes(NamedTuple):
    """Memory that was loaded as another type than it holds, as when a struct is passed in an
    integer. It can be stored again, but is a number only if all its `pieces` are constants.
    """

    pieces: tuple[tuple[int, Slot], ...]
    dtype: Dtype

    def constant(self) -> Value | None:
        data = bytearray(self.dtype.itemsize + 16)  # a piece may stick out at either end
        for offset, (dtype, value) in self.pieces:
            if not isinstance(value, (int, np.generic)):
                return None
            data[8 + offset : 8 + offset + dtype.itemsize] = as_numpy(value, dtype).tobytes()
        number = np.frombuffer(data, self.dtype, 1, 8)[0]
        return number if self.dtype.kind == "f" else int(number)


def as_numpy(value: int | np.generic, dtype: Dtype) -> np.generic:
    return np.uint64(value % 2**64).astype(dtype) if isinstance(value, int) else value


class Poison(NamedTuple):
    """A value that has no translation, which matters only if it is used."""

    reason: str
    needs_values: bool = False

    def error(self) -> UnreadableError:
        return (NeedsValuesError if self.needs_values else UnreadableError)(self.reason)

    @staticmethod
    def of(error: UnreadableError) -> Poison:
        return Poison(str(error), isinstance(error, NeedsValuesError))


HIDDEN_FLOAT = (
    "a cast or a union reads the bits of a number as another type, which would hide a float from "
    "its derivative. Use frexp, ldexp, copysign or signbit instead"
)
MIXED = Poison(
    "a variable holds values of different types, depending on the path. Use one for each"
)


def error_if_unset(value: Value) -> Callable[[], Exception] | None:
    node = value.terms[0][0] if isinstance(value, Sum) and len(value.terms) == 1 else value
    return node.unset if isinstance(node, Node) else None


def is_unset(value: Value) -> bool:
    return value is None or error_if_unset(value) is not None


def same(a: Value, b: Value) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, (np.generic, np.ndarray)):
        return a.tobytes() == b.tobytes()
    if isinstance(a, Aggregate):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    return isinstance(a, (int, Sum, Pointer, Choice, Poison)) and a == b


# The offsets of the aggregates around a leaf; for a pointer, then its block and "is" or "at".
Path: TypeAlias = tuple[Any, ...]


def leaves(value: Value, path: Path = ()) -> dict[Path, Value]:
    """Raises if it has no such form. What is not set has no leaves."""
    if isinstance(value, Aggregate):
        return {
            k: x for key, member in value.items() for k, x in leaves(member, (*path, key)).items()
        }
    if isinstance(value, (Pointer, Choice)):
        return {
            (*path, x.block, part): leaf
            for test, x in options_of(value)
            for part, leaf in (("is", test), ("at", x.offset))
        }
    if isinstance(value, Bytes):
        if any(offset < 0 for offset, _ in value.pieces):
            raise UnreadableError(HIDDEN_FLOAT)
        return {
            (*path, value.dtype.str, offset, dtype.str, *inner): leaf
            for offset, (dtype, piece) in value.pieces
            for inner, leaf in leaves(piece).items()
        }
    if isinstance(value, Poison):
        raise value.error()
    return {} if is_unset(value) else {path: value}


def leaf_at(found: Mapping[Path, Value], path: Path) -> Value:
    """None if it does not matter."""
    return found.get(path, False if path[-1:] == ("is",) else None)


def assembled(found: Mapping[Path, Value]) -> Value:
    """The value with these leaves. Raises if they are those of different kinds of value."""
    if len({path and (isinstance(path[0], int), isinstance(path[0], str)) for path in found}) > 1:
        raise UnreadableError(MIXED.reason)
    if not found or () in found:
        return found.get(())
    groups: dict[Any, dict[Path, Value]] = defaultdict(dict)
    for path, leaf in found.items():
        groups[path[0]][path[1:]] = leaf
    first = next(iter(groups))
    if isinstance(first, int):
        return Aggregate((offset, assembled(group)) for offset, group in groups.items())
    if isinstance(first, str):
        return _assembled_bytes(np.dtype(first), groups[first])
    options = [
        (group["is",], Pointer(block, group["at",] or 0))
        for block, group in sorted(groups.items(), key=lambda x: x[0].number if x[0] else -1)
        if group["is",] is not False
    ]
    return Choice(tuple(options)) if len(options) > 1 else options[0][1] if options else None


def _assembled_bytes(dtype: Dtype, found: Mapping[Path, Value]) -> Bytes:
    groups: dict[tuple[int, str], dict[Path, Value]] = defaultdict(dict)
    for (offset, name, *path), leaf in found.items():
        groups[offset, name][tuple(path)] = leaf
    pieces = [(at, Slot(np.dtype(name), assembled(x))) for (at, name), x in sorted(groups.items())]
    if any(at + x.dtype.itemsize > after for (at, x), (after, _) in itertools.pairwise(pieces)):
        raise UnreadableError(MIXED.reason)
    return Bytes(tuple(pieces), dtype)
