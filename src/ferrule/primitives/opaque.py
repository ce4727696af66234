"""Python objects as the elements of an array, such as a factorisation kept for a backward pass.

The dtype is `OPAQUE`, and an element is an `Opaque`, a `Stack` or 0, which stands for nothing.
Eager code holds them in NumPy's arrays of objects. Compiled code holds a word for each, and the
`Lifetime` of its run keeps them alive.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import weakref
from collections.abc import Hashable, Iterable
from contextvars import ContextVar
from typing import Literal

import numpy as np

from ferrule.core.array import Array, HostArray
from ferrule.core.types import INDEX, OPAQUE, ShapedArray

# The rest of the stack; and 256 times the row's bytes, plus its dtype's character.
HEADER = REST, TAG = range(2)

_odd_numbers = itertools.count(1, 2)
_by_word: weakref.WeakValueDictionary[int, Opaque] = weakref.WeakValueDictionary()
_lifetime: ContextVar[Lifetime | None] = ContextVar("lifetime", default=None)


class Opaque:
    """Any `value`. Its word is a new odd number, which cannot be taken for a stack's address."""

    __slots__ = ("__weakref__", "value", "word")

    def __init__(self, value: object) -> None:
        self.value, self.word = value, next(_odd_numbers)
        _by_word[self.word] = self


class Stack:
    """A chain of cells that never change, each with the words of `HEADER` and then a row.

    Its word is the address of the first, which stays valid while `owner` lives.
    """

    __slots__ = ("owner", "word")

    def __init__(self, word: int, owner: object) -> None:
        self.word, self.owner = word, owner

    @staticmethod
    def pushed(rest: Stack | Literal[0], row: np.ndarray) -> Stack:
        is_opaque = row.dtype == OPAQUE
        data = (to_words(row) if is_opaque else row).tobytes()
        header = np.array([rest and rest.word, 256 * len(data) + ord(row.dtype.char)], INDEX)
        cell = np.frombuffer(header.tobytes() + data, np.uint8).copy()
        return Stack(cell.ctypes.data, (cell, rest, row if is_opaque else None))

    def popped(self) -> tuple[Stack | Literal[0], np.ndarray]:
        """The rest, and the elements of the top row."""
        header = (ctypes.c_int64 * len(HEADER)).from_address(self.word)
        rest, (size, character) = header[REST], divmod(header[TAG], 256)
        data, dtype = ctypes.string_at(self.word + ctypes.sizeof(header), size), chr(character)
        row = np.frombuffer(data, INDEX if dtype == OPAQUE.char else dtype)
        row = from_words(row, self.owner) if dtype == OPAQUE.char else row
        return Stack(rest, self.owner) if rest else 0, row

    def __add__(self, other: Stack | Literal[0]) -> Stack | Literal[0]:
        """Row by row, from the top. This sums the cotangents of a stack that is read twice."""
        first: Stack | Literal[0] = self
        sums = []
        while first and other:
            (first, row), (other, other_row) = first.popped(), other.popped()
            sums.append(row + other_row)
        return functools.reduce(Stack.pushed, reversed(sums), first or other)

    __radd__ = __add__


def as_opaque(element: object) -> Array:
    values = np.empty((), OPAQUE)
    values[()] = element
    return HostArray(values)


def has_opaque(types: Iterable[ShapedArray]) -> bool:
    return any(type.dtype is OPAQUE for type in types)


def word_type(type: ShapedArray) -> ShapedArray:
    return ShapedArray(type.shape, INDEX) if type.dtype is OPAQUE else type


def to_words(values: np.ndarray) -> np.ndarray:
    return np.array([x and x.word for x in values.flat], INDEX).reshape(values.shape)


def from_words(words: np.ndarray, owner: object) -> np.ndarray:
    """An `Opaque` that has been freed becomes 0. `owner` keeps the addresses valid."""
    values = np.empty(words.shape, OPAQUE)
    values.flat[:] = [
        _by_word.get(word, 0) if word % 2 or not word else Stack(word, owner)
        for word in words.ravel().tolist()
    ]
    return values


class Lifetime:
    """Holds the objects that one run of compiled code may reach by their words."""

    def __init__(self) -> None:
        self._held: dict[int, object] = {}
        self._finished: dict[Hashable, list[int]] = {}

    def __enter__(self) -> Lifetime:
        self._token = _lifetime.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _lifetime.reset(self._token)
        self._held = {}  # only the stacks among the results still own it

    def words(self, arrays: Iterable[np.ndarray], types: Iterable[ShapedArray]) -> list[np.ndarray]:
        """`arrays`, with words in place of the opaque ones, whose objects this now holds."""
        pairs = zip(arrays, types, strict=True)
        return [self._holding(x) if type.dtype is OPAQUE else x for x, type in pairs]

    def objects(
        self, arrays: Iterable[np.ndarray], types: Iterable[ShapedArray]
    ) -> list[np.ndarray]:
        """The inverse of `words`."""
        pairs = zip(arrays, types, strict=True)
        return [from_words(x, self._held) if type.dtype is OPAQUE else x for x, type in pairs]

    def _holding(self, values: np.ndarray) -> np.ndarray:
        for x in values.flat:
            if x and not (isinstance(x, Stack) and x.owner is self._held):
                self._held[x.word] = x
        return to_words(values)


def current_lifetime() -> Lifetime:
    lifetime = _lifetime.get()
    assert lifetime is not None
    return lifetime


def finish_with(element: Opaque, site: Hashable) -> None:
    """Say that `element`, which `site` made, is probably not needed again."""
    if (lifetime := _lifetime.get()) is not None:
        lifetime._finished.setdefault(site, []).append(element.word)


def free_finished(site: Hashable) -> None:
    """Free what `finish_with` marked, so that loops do not pile it up. A later use finds 0."""
    if (lifetime := _lifetime.get()) is not None:
        for word in lifetime._finished.pop(site, ()):
            lifetime._held.pop(word, None)
