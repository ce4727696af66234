"""Fortran's arrays as flang describes them, by a `CFI_cdesc_t` in memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ferrule.frontends.llvm import access, library
from ferrule.frontends.llvm import integers as ints
from ferrule.frontends.llvm.arithmetic import number
from ferrule.frontends.llvm.graph import INDEX, NeedsValuesError, UnreadableError
from ferrule.frontends.llvm.integers import Comparison, Integer, Truth
from ferrule.frontends.llvm.loops import repeat
from ferrule.frontends.llvm.machine import Machine
from ferrule.frontends.llvm.syntax import POINTER
from ferrule.frontends.llvm.values import (
    NULL,
    Aggregate,
    Choice,
    Dtype,
    Pointer,
    Value,
    moved,
)

Indices: TypeAlias = Sequence[Integer]
# Offsets in a descriptor. Each axis has its lower bound, its extent and its stride in bytes.
_LENGTH, _RANK, _TYPE, ATTRIBUTE, AXES, AXIS = 8, 20, 21, 22, 24, 24
ALLOCATABLE = 2
_REALS, _LAST_INTEGER, _BOOL = (27, 28), 24, 39


class Described(NamedTuple):
    m: Machine
    base: Value
    length: int
    code: int
    lower: Indices
    extents: Indices
    strides: Indices

    @property
    def dtype(self) -> Dtype:
        if self.code in _REALS or self.code <= _LAST_INTEGER or self.code == _BOOL:
            return np.dtype(f"{'f' if self.code in _REALS else 'i'}{self.length}")
        raise UnreadableError(
            "this intrinsic is read only for arrays of reals, integers and logicals. Write a loop"
        )

    def at(self, indices: Indices) -> Value:
        """The address of an element, counted from 0. A scalar stands for every element."""
        pairs = zip(indices, self.strides, strict=False)
        return moved(self.base, sum(ints.product(self.m.g, *pair) for pair in pairs))

    def get(self, indices: Indices = ()) -> Value:
        return number(access.load_scalar(self.m, self.at(indices), self.dtype))

    def set(self, indices: Indices, value: Value) -> None:
        access.store_scalar(self.m, self.at(indices), self.dtype, value)

    def copy(self, indices: Indices, source: Described, origin: Indices) -> None:
        if self.code > max(_REALS) and self.code != _BOOL:
            access.copy(self.m, self.at(indices), source.at(origin), self.length)
        else:
            self.set(indices, access.load_scalar(self.m, source.at(origin), self.dtype))

    @property
    def size(self) -> Integer:
        return strides_of(self.m, 1, self.extents)[-1]

    @property
    def is_contiguous(self) -> Truth:
        wanted = strides_of(self.m, self.length, self.extents)
        return all_of(self.m, [equal(self.m, *x) for x in zip(self.strides, wanted, strict=False)])


def read(m: Machine, descriptor: Value) -> Described:
    def field(offset: int, dtype: Dtype = INDEX) -> Integer:
        return ints.signed(m.g, number(access.load_scalar(m, descriptor, dtype, offset)), 64)

    length, rank, code = field(_LENGTH), field(_RANK, access.BYTE), field(_TYPE, access.BYTE)
    if not (isinstance(length, int) and isinstance(rank, int) and isinstance(code, int)):
        raise NeedsValuesError("the type of an array depends on values. Use one for each type")
    axes = ([field(AXES + AXIS * n + 8 * part) for n in range(rank)] for part in range(3))
    base = access.load_scalar(m, descriptor, POINTER)
    return Described(
        m,
        base if isinstance(base, (Pointer, Choice)) else NULL if base is None else number(base),
        length,
        code,
        *axes,
    )


def write(descriptor: Value, array: Described) -> None:
    m = array.m
    access.store_scalar(m, descriptor, POINTER, array.base)
    access.store_scalar(m, descriptor, INDEX, array.length, _LENGTH)
    access.store_scalar(m, descriptor, access.BYTE, len(array.extents), _RANK)
    access.store_scalar(m, descriptor, access.BYTE, array.code, _TYPE)
    for n, axis in enumerate(zip(array.lower, array.extents, array.strides, strict=True)):
        for part, value in enumerate(axis):
            access.store_scalar(m, descriptor, INDEX, value, AXES + AXIS * n + 8 * part)


def strides_of(m: Machine, length: int, extents: Indices) -> list[Integer]:
    """Of a contiguous array, and then its size."""
    strides: list[Integer] = [length]
    for extent in extents:
        strides.append(ints.product(m.g, strides[-1], extent))
    return strides


def new(like: Described, extents: Indices, descriptor: Value = None) -> Described:
    *strides, size = strides_of(like.m, like.length, extents)
    base = library.allocate(like.m, size)
    array = like._replace(base=base, lower=[1] * len(extents), extents=extents, strides=strides)
    if descriptor is not None:
        write(descriptor, array)
    return array


def of_integers(like: Described, kind: int) -> Described:
    return like._replace(length=kind, code=6 + kind.bit_length())


def each(
    m: Machine, extents: Indices, body: Callable[[Indices], object], outer: Indices = ()
) -> None:
    if extents:
        repeat(m, extents[-1], lambda i: each(m, extents[:-1], body, (i, *outer)))
    else:
        body(outer)


def equal(m: Machine, a: Integer, b: Integer) -> Truth:
    return ints.compare(m.g, Comparison("eq", False, 64, a, b))


def all_of(m: Machine, tests: Sequence[Truth]) -> Truth:
    return functools.reduce(functools.partial(ints.conjunction, m.g), [True, *tests])


def chosen(m: Machine, test: Truth, a: Sequence[Value], b: Sequence[Value]) -> list[Value]:
    both = m.choose(test, lambda: Aggregate(enumerate(a)), lambda: Aggregate(enumerate(b)))
    return [both[n] for n in range(len(a))]


def is_true(array: Described, indices: Indices) -> Truth:
    return ints.compare(array.m.g, Comparison("ne", False, 8 * array.length, array.get(indices), 0))


def require_conforming(m: Machine, a: Indices, b: Indices) -> None:
    error = m.failure(IndexError, "the shapes of two arrays do not agree")
    m.require(all_of(m, [equal(m, *pair) for pair in zip(a, b, strict=False)]), error)


def constant(x: Value, what: str) -> int:
    if not isinstance(x := number(x), int):
        raise NeedsValuesError(f"{what} depends on values. Make it a constant")
    return x


# Offsets in flang 19's description of a derived type, and in that of one of its components.
_COMPONENTS, _COMPONENT_BYTES = 232, 256
_GENRE, _OFFSET, _DERIVED, _INITIAL = 24, 32, 56, 248
_DATA = 1


def set_defaults(m: Machine, address: Value, type: Value) -> None:
    """Give a variable of a derived type its default values, and leave its arrays unallocated."""
    components = read(m, moved(type, _COMPONENTS))
    for n in range(constant(components.extents[0], "a type")):
        component = components.at([n])
        genre, category, kind, rank = (
            access.load_scalar(m, component, access.BYTE, _GENRE + k) for k in range(4)
        )
        member = moved(address, access.load_scalar(m, component, INDEX, _OFFSET))
        inner = access.load_scalar(m, component, POINTER, _DERIVED)
        initial = access.load_scalar(m, component, INDEX, _INITIAL)
        is_plain = category in (0, 1) if genre != _DATA else inner == NULL or not rank
        if components.length != _COMPONENT_BYTES or not is_plain:
            raise UnreadableError("this derived type's default values cannot be read. Set them")
        if genre != _DATA:
            code = _REALS[kind == 8] if category else 6 + kind.bit_length()
            write(member, Described(m, NULL, kind, code, *[[0] * rank] * 3))
            access.store_scalar(m, member, access.BYTE, ALLOCATABLE if genre > 2 else 1, ATTRIBUTE)
        elif isinstance(initial, Pointer) and initial.block is not None:
            access.copy(m, member, initial, initial.block.size)
        elif inner != NULL:
            set_defaults(m, member, inner)
